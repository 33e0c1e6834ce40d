//! Against a mock hub on loopback, and once against the real one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Instant, SystemTime};

use crossbeam_channel::Receiver;
use tempfile::TempDir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const CONTENTS: &str = "hello world\n";
/// From `git hash-object` and `sha256sum`.
const GIT_ID: &str = "3b18e512dba79e4c8300dd08aeb37f8e728b8dad";
const SHA256: &str = "a948904f2f0f479b8f8197694b30184b0d2ed1c1cd2a1ec0fb85d299a192a447";

/// Answers each request head with raw text. Gives its address and the heads it has seen.
fn serve(answer: impl Fn(&str) -> String + Send + 'static) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let (seen, requests) = crossbeam_channel::bounded(100);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n");
            let _ = seen.send(head.clone());
            let _ = stream.write_all(answer(&head).as_bytes());
        }
    });
    (address, requests)
}

fn reply(head: &str, status: u16, headers: &str, body: &str) -> String {
    let sent = if head.starts_with("HEAD") { "" } else { body };
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n{sent}", body.len())
}

fn ranged(head: &str) -> String {
    match head.lines().find_map(|line| line.strip_prefix("range: bytes=")) {
        Some(range) => reply(head, 206, "", &CONTENTS[range.trim_end_matches('-').parse().unwrap()..]),
        None => reply(head, 200, "", CONTENTS),
    }
}

fn commit(head: &str) -> String {
    reply(head, 200, "", &format!(r#"{{"sha":"{COMMIT}"}}"#))
}

/// A hub with the model `a/b`, whose `large/weights` lie on a storage host.
struct Hub {
    settings: Settings,
    requests: Receiver<String>,
    storage_requests: Receiver<String>,
    cache: TempDir,
}

impl Hub {
    fn new(storage: impl Fn(&str) -> String + Send + 'static) -> Self {
        let (storage, storage_requests) = serve(storage);
        let (endpoint, requests) = serve(move |head| match &*head.split(' ').nth(1).unwrap().replace(COMMIT, "C") {
            "/api/models/a/b/revision/main"
            | "/api/models/a/b/revision/refs%2Fpr%2F1"
            | "/api/models/a/b/revision/C" => commit(head),
            path if path.starts_with("/api/models/a/b/") => reply(head, 404, "x-error-code: RevisionNotFound\r\n", ""),
            "/a/b/resolve/C/config.json" => reply(head, 307, "location: /moved\r\n", "elsewhere"),
            "/moved" => reply(head, 200, &format!("etag: W/\"{GIT_ID}\"\r\n"), CONTENTS),
            "/a/b/resolve/C/large/weights" => {
                let headers = format!("location: {storage}/x\r\nx-linked-etag: \"{SHA256}\"\r\nx-linked-size: 12\r\n");
                reply(head, 302, &headers, "")
            }
            "/a/b/resolve/C/gated" => reply(head, 403, "x-error-code: GatedRepo\r\n", ""),
            "/a/b/resolve/C/untagged" => reply(head, 200, "", CONTENTS),
            path if path.starts_with("/a/b/") => reply(head, 404, "x-error-code: EntryNotFound\r\n", ""),
            _ => reply(head, 401, "x-error-code: RepoNotFound\r\n", ""),
        });
        let cache = TempDir::new().unwrap();
        let settings = Settings {
            cache: cache.path().into(),
            endpoint,
            token: Some("secret".into()),
            ..Settings::from_env(|_| None)
        };
        Self { settings, requests, storage_requests, cache }
    }

    /// One that answers for every file as `files` does.
    fn mirror(files: impl Fn(&str) -> String + Send + 'static) -> Self {
        let mut hub = Self::new(ranged);
        (hub.settings.endpoint, hub.requests) =
            serve(move |head| if head.contains(" /api/") { commit(head) } else { files(head) });
        hub
    }

    fn has(&self, file: &str) -> bool {
        Checkpoint::open_with("a/b", &self.settings).unwrap().optional_file(file).unwrap().is_some()
    }

    fn read(&self, name: &str, file: &str) -> Result<String, String> {
        let path = Checkpoint::open_with(name, &self.settings).and_then(|checkpoint| checkpoint.file(file));
        path.map(|path| fs::read_to_string(path).unwrap()).map_err(|error| error.to_string())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--a--b").join(path)
    }

    fn leave_partial(&self, contents: &str) {
        fs::create_dir_all(self.path("blobs")).unwrap();
        fs::write(self.path(&format!("blobs/{SHA256}.incomplete")), contents).unwrap();
    }
}

#[test]
fn files_land_in_the_standard_layout_and_a_warm_start_asks_nothing() {
    let hub = Hub::new(ranged);
    for warm in [false, true] {
        assert_eq!(hub.read("a/b", "config.json").unwrap(), CONTENTS);
        assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS);
        assert!(!hub.has("no such#file"));
        assert_eq!(hub.requests.try_iter().count() == 0, warm);
    }
    assert_eq!(hub.read("a/b", "no such#file").unwrap_err(), "a/b has no file no such#file");
    assert_eq!(fs::read_to_string(hub.path("refs/main")).unwrap(), COMMIT);
    assert!(hub.path(&format!(".no_exist/{COMMIT}/no such#file")).is_file());
    let link = fs::read_link(hub.path(&format!("snapshots/{COMMIT}/large/weights"))).unwrap();
    assert_eq!(link, Path::new("../../../blobs").join(SHA256));

    fs::remove_file(hub.path("blobs").join(SHA256)).unwrap();
    assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let hub = Hub::new(ranged);
    hub.read("a/b", "large/weights").unwrap();
    assert_eq!(hub.requests.try_iter().filter(|head| head.contains("Bearer secret")).count(), 3);
    assert!(!hub.storage_requests.try_recv().unwrap().contains("secret"));
}

#[test]
fn a_download_resumes_as_long_as_it_advances() {
    // Each answer breaks off after one byte.
    let hub = Hub::new(|head| {
        let answer = ranged(head);
        answer[..answer.find("\r\n\r\n").unwrap() + 5].into()
    });
    hub.leave_partial("hello");
    assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS);
    assert_eq!(hub.storage_requests.len(), 7);
}

#[test]
fn a_useless_partial_file_is_replaced() {
    let ignores_ranges = |head: &str| reply(head, 200, "", CONTENTS);
    for (hub, partial) in
        [(Hub::new(ranged), "jello"), (Hub::new(ranged), "hello world\nand more"), (Hub::new(ignores_ranges), "hel")]
    {
        hub.leave_partial(partial);
        assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS);
    }
}

#[test]
fn wrong_contents_never_enter_the_cache() {
    let hub = Hub::new(|head| reply(head, 200, "", "jello world\n"));
    assert!(hub.read("a/b", "large/weights").unwrap_err().contains("do not match their hash"));
    assert!(!hub.path("blobs").join(SHA256).exists());
}

#[test]
fn a_busy_server_is_tried_again() {
    let tries = AtomicUsize::new(0);
    let busy = move |head: &str| {
        if tries.fetch_add(1, Ordering::Relaxed) == 0 { reply(head, 503, "", "") } else { ranged(head) }
    };
    assert_eq!(Hub::new(busy).read("a/b", "large/weights").unwrap(), CONTENTS);
}

fn tagged(head: &str) -> String {
    reply(head, 200, &format!("etag: \"{GIT_ID}\"\r\n"), CONTENTS)
}

/// Answers its first request with `first`, and is sound from then on.
fn mirror_after(first: impl Fn(&str) -> String + Send + 'static) -> Hub {
    let tries = AtomicUsize::new(0);
    Hub::mirror(move |head| if tries.fetch_add(1, Ordering::Relaxed) == 0 { first(head) } else { tagged(head) })
}

#[test]
fn a_question_is_asked_again_when_the_hub_says() {
    let headers: [fn() -> String; 3] = [
        || "retry-after: 1\r\n".into(),
        || format!("retry-after: {}\r\n", httpdate::fmt_http_date(SystemTime::now() + Duration::from_millis(2200))),
        || "ratelimit: \"api\";r=0;t=1\r\n".into(),
    ];
    for header in headers {
        let (hub, start) = (mirror_after(move |head| reply(head, 429, &header(), "")), Instant::now());
        assert_eq!(hub.read("a/b", "file").unwrap(), CONTENTS);
        assert!(start.elapsed() >= Duration::from_secs(1));
    }
    assert_eq!(mirror_after(|_| String::new()).read("a/b", "file").unwrap(), CONTENTS);
    let hub = mirror_after(|head| reply(head, 503, "retry-after: 86400\r\n", ""));
    assert!(hub.read("a/b", "file").unwrap_err().ends_with("try again in 86400 s"));
}

#[test]
fn a_bare_404_is_asked_about_again_but_holds_up_no_start() {
    let hub = mirror_after(|head| reply(head, 404, "", ""));
    assert!(!hub.has("file") && !hub.path(".no_exist").exists());
    assert!(hub.has("file"));

    // As earlier versions marked any 404.
    fs::create_dir_all(hub.path(&format!(".no_exist/{COMMIT}"))).unwrap();
    fs::write(hub.path(&format!(".no_exist/{COMMIT}/old")), "").unwrap();
    assert!(hub.has("old") && !hub.path(&format!(".no_exist/{COMMIT}/old")).exists());

    let mut hub = Hub::mirror(|head| reply(head, 404, "", ""));
    let files = ["one", "two", "three", "four"];
    assert!(!files.iter().any(|file| hub.has(file)));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.settings.endpoint = format!("http://{}", silent.local_addr().unwrap());
    let (checkpoint, start) = (Checkpoint::open_with("a/b", &hub.settings).unwrap(), Instant::now());
    assert!(files.iter().all(|file| checkpoint.optional_file(file).unwrap().is_none()));
    assert!(start.elapsed() < Duration::from_secs(6));
}

#[test]
fn a_revision_is_kept_apart_and_opens_offline() {
    let (mut hub, pinned) = (Hub::new(ranged), format!("a/b@{COMMIT}"));
    for offline in [false, true] {
        hub.settings.offline = offline;
        for name in [&pinned, "a/b@refs/pr/1"] {
            assert_eq!(hub.read(name, "config.json").unwrap(), CONTENTS);
        }
    }
    assert_eq!(fs::read_to_string(hub.path("refs/refs/pr/1")).unwrap(), COMMIT);
    assert_eq!(fs::read_dir(hub.path("refs")).unwrap().count(), 1);
}

#[test]
fn any_etag_will_do() {
    // The last is from `sha1sum`.
    for tag in ["../../x", "W/\"5f3a-c\"", "\"22596363b3de40b06f981fb85d82312e8c0ed511\""] {
        let hub = Hub::mirror(move |head| reply(head, 200, &format!("etag: {tag}\r\n"), CONTENTS));
        assert_eq!(hub.read("a/b", "file").unwrap(), CONTENTS);
        fs::write(hub.path(&format!("snapshots/{COMMIT}/file")), "jello world\n").unwrap();
        assert_eq!(hub.read("a/b", "file").unwrap(), CONTENTS);
        assert_eq!(fs::read_dir(hub.path("blobs")).unwrap().count(), 1);
    }
    let hub = Hub::mirror(|head| reply(head, 200, "etag: same\r\n", if head.contains("/one") { "1" } else { "2" }));
    assert_eq!(["one", "two"].map(|file| hub.read("a/b", file).unwrap()), ["1", "2"]);
}

#[test]
fn a_damaged_file_is_fetched_again_or_named() {
    let mut hub = Hub::new(ranged);
    hub.read("a/b", "large/weights").unwrap();
    for (damage, is_recorded) in [("hello", true), ("", false), ("hello\0\0\0\0\0\0\0", true), ("hello", false)] {
        fs::write(hub.path("blobs").join(SHA256), damage).unwrap();
        if !is_recorded {
            fs::remove_dir_all(hub.path(".checked")).unwrap();
        }
        hub.settings.offline = true;
        assert!(hub.read("a/b", "large/weights").unwrap_err().contains("large/weights is damaged"));
        hub.settings.offline = false;
        assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS);
    }
}

#[test]
fn a_cut_file_that_has_no_hash_is_known_by_its_size() {
    let hub = Hub::mirror(|head| reply(head, 200, "etag: x\r\n", CONTENTS));
    Checkpoint::open_with("a/b", &hub.settings).unwrap();
    fs::write(hub.path(&format!("snapshots/{COMMIT}/file")), "hello").unwrap();
    assert_eq!(hub.read("a/b", "file").unwrap(), CONTENTS);
}

#[test]
fn only_a_thorough_check_hashes_a_file_that_looks_unchanged() {
    let contents = "x".repeat(1 << 20);
    let served = contents.clone();
    let mut hub = Hub::mirror(move |head| reply(head, 200, "etag: x\r\n", &served));
    hub.read("a/b", "file").unwrap();
    let path = hub.path(&format!("snapshots/{COMMIT}/file"));
    let damaged = format!("{}\0", &contents[1..]);
    let damage = |later: u64| {
        let time = path.metadata().unwrap().modified().unwrap() + Duration::from_secs(later);
        fs::write(&path, &damaged).unwrap();
        fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
    };
    damage(1);
    assert!(hub.read("a/b", "file").unwrap() == contents);
    damage(0);
    assert!(hub.read("a/b", "file").unwrap() == damaged);
    hub.settings.is_thorough = true;
    assert!(hub.read("a/b", "file").unwrap() == contents);
}

#[test]
fn a_download_may_start_on_a_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(async { Hub::new(ranged).read("a/b", "large/weights") }).unwrap(), CONTENTS);
}

#[test]
fn simultaneous_starts_download_once() {
    let hub = Hub::new(|head| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        ranged(head)
    });
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(hub.read("a/b", "large/weights").unwrap(), CONTENTS));
        }
    });
    assert_eq!(hub.storage_requests.len(), 1);
}

#[test]
fn refusals_name_their_cause() {
    let mut hub = Hub::new(ranged);
    let refusal = |hub: &Hub, name, file, cause| {
        let message = hub.read(name, file).unwrap_err();
        assert!(message.contains(cause), "{message}");
    };
    refusal(&hub, "a/typo", "config.json", "is wrong or has expired");
    hub.settings.token = None;
    refusal(&hub, "a/typo", "config.json", "a/typo is neither a folder nor on the hub");
    refusal(&hub, "a/b@typo", "config.json", "no such branch, tag or commit");
    for name in ["a/b@", "a/b@../x", "a/b@/x", "a/b@x//y"] {
        refusal(&hub, name, "config.json", "neither a folder nor a hub id");
    }
    refusal(&hub, "./no/folder", "config.json", "neither a folder nor a hub id");
    refusal(&hub, "a/b", "gated", "accept its terms");
    refusal(&hub, "a/b", "untagged", "lacks the file's ETag");
    refusal(&hub, "a/b", "../secret", "not a file name");

    hub.settings.endpoint = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    refusal(&hub, "a/b", "config.json", "cannot download a/b/config.json from http://127.0.0.1");
    hub.settings.offline = true;
    refusal(&hub, "a/b", "config.json", "HF_HUB_OFFLINE");
    refusal(&hub, "a/c", "config.json", "HF_HUB_OFFLINE");
}

#[test]
fn a_folder_is_a_checkpoint() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    assert_eq!(checkpoint.file("config.json").unwrap(), folder.path().join("config.json"));
    assert_eq!(checkpoint.optional_file("other.json").unwrap(), None);
}

#[test]
fn settings_follow_the_environment() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
    let with = |vars: &[(&str, &str)]| {
        Settings::from_env(|key| match key {
            "HF_HOME" => Some(home.path().to_str().unwrap().into()),
            _ => vars.iter().find(|var| var.0 == key).map(|var| var.1.into()),
        })
    };
    let plain = with(&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]);
    assert_eq!((plain.cache, plain.token.as_deref(), plain.offline), (home.path().join("hub"), Some("saved"), false));
    assert_eq!([plain.etag_timeout, plain.download_timeout].map(|timeout| timeout.as_secs()), [10, 30]);
    let timed = with(&[("HF_HUB_ETAG_TIMEOUT", "1500000000"), ("HF_HUB_DOWNLOAD_TIMEOUT", " 2.5")]);
    assert_eq!([timed.etag_timeout, timed.download_timeout].map(|timeout| timeout.as_secs_f64()), [1.5e9, 2.5]);
    let set =
        with(&[("HF_TOKEN", "t"), ("HF_HUB_CACHE", "/c"), ("HF_HUB_OFFLINE", "True"), ("HF_ENDPOINT", "http://m/")]);
    assert_eq!(
        (set.cache, set.token.as_deref(), set.offline, &*set.endpoint),
        ("/c".into(), Some("t"), true, "http://m")
    );
}

#[test]
fn the_real_hub_serves_a_file_and_denies_another() {
    let cache = TempDir::new().unwrap();
    let settings = Settings { cache: cache.path().into(), ..settings() };
    let checkpoint = Checkpoint::open_with("openai/whisper-tiny", &settings).unwrap();
    assert!(fs::read_to_string(checkpoint.file("config.json").unwrap()).unwrap().contains("num_mel_bins"));
    assert_eq!(checkpoint.optional_file("chat_template.jinja").unwrap(), None);
}
