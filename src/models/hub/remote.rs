//! Requests to the hub about one model or data set.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::{Client, Method, Response, Url, redirect};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::hashes::{has_hash, is_hash};
use super::{HubError, Settings};
use crate::http_client::{self, block_on, root_of};

const MAX_REDIRECTS: usize = 8;
const TRIES: u32 = 5;
/// It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(300);
/// For a question that a start can do without.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Remote {
    /// Made at the first request, since it reads the machine's root certificates.
    client: OnceLock<Result<Client, String>>,
    endpoint: Url,
    settings: Settings,
    id: String,
    has_answered: AtomicBool,
    has_failed: AtomicBool,
}

/// A file's contents on the hub.
pub struct Blob {
    /// The model and file, for messages.
    pub label: String,
    /// Its ETag, if that is a hash. A mirror's may be anything.
    pub hash: Option<String>,
    /// Names its lock and its unfinished download.
    pub key: String,
    pub size: u64,
    url: Url,
}

impl Blob {
    pub fn is_at(&self, path: &Path) -> io::Result<bool> {
        Ok(path.metadata()?.len() == self.size && self.hash.as_ref().map_or(Ok(true), |hash| has_hash(path, hash))?)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    /// The hub says that the commit has no such file.
    Certain,
    /// A bare 404, which a mirror or a proxy also sends for a file that it does not have yet.
    Doubtful,
}

impl Remote {
    pub fn new(settings: &Settings, id: &str) -> Result<Self, HubError> {
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| HubError::Network {
            what: id.into(),
            endpoint: settings.endpoint.clone(),
            cause: "HF_ENDPOINT is not an http or https URL".into(),
            retry_after: None,
        })?;
        let (client, has_answered, has_failed) = Default::default();
        Ok(Self { client, endpoint, settings: settings.clone(), id: id.into(), has_answered, has_failed })
    }

    fn revision(&self, revision: &str) -> Result<Value, HubError> {
        let what = if revision == "main" { self.id.clone() } else { format!("{}@{revision}", self.id) };
        let url =
            self.url(["api", self.settings.kind].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let ask = async || {
            let response = self.send(Method::GET, url.clone(), 0, &what).await?;
            if matches!((response.status().as_u16(), error_code(&response)), (403 | 404, None | Some("RepoNotFound"))) {
                return Err(HubError::Unknown { name: what.clone(), status: response.status().as_u16() });
            }
            let text = http_client::text(self.accept(response, &what)?).await;
            serde_json::from_str(&text.map_err(|cause| self.broke(&what, cause))?)
                .map_err(|_| self.failed(&what, "the answer is not JSON"))
        };
        retried(|| block_on(self.within(self.settings.etag_timeout, &what, ask())))
    }

    pub fn commit(&self, revision: &str) -> Result<String, HubError> {
        let commit = self.revision(revision)?["sha"].as_str().filter(|commit| is_hash(commit)).map(String::from);
        commit.ok_or_else(|| self.failed(&self.id, "the answer names no commit"))
    }

    pub fn files(&self, commit: &str) -> Result<Vec<String>, HubError> {
        let revision = self.revision(commit)?;
        let files =
            revision["siblings"].as_array().ok_or_else(|| self.failed(&self.id, "the answer lists no files"))?;
        Ok(files.iter().filter_map(|file| file["rfilename"].as_str().map(String::from)).collect())
    }

    pub fn describe(&self, commit: &str, file: &str) -> Result<Result<Blob, Absence>, HubError> {
        retried(|| self.head(commit, file, self.settings.etag_timeout))
    }

    /// The same if the hub answers at once. After one failure it is not asked again.
    pub fn describe_if_reachable(&self, commit: &str, file: &str) -> Option<Result<Blob, Absence>> {
        let answer = match self.settings.is_thorough {
            _ if self.has_failed.load(Relaxed) => return None,
            true => self.describe(commit, file),
            false => self.head(commit, file, BRIEF_TIMEOUT.min(self.settings.etag_timeout)),
        };
        self.has_failed.store(answer.is_err(), Relaxed);
        answer.inspect_err(|error| tracing::debug!("{error}; going by the cache")).ok()
    }

    fn head(&self, commit: &str, file: &str, timeout: Duration) -> Result<Result<Blob, Absence>, HubError> {
        let label = format!("{}/{file}", self.id);
        let prefix = Some(self.settings.kind).filter(|kind| *kind != "models").into_iter();
        let url = self.url(prefix.chain(self.id.split('/')).chain(["resolve", commit]).chain(file.split('/')));
        let response = block_on(self.within(timeout, &label, self.send(Method::HEAD, url.clone(), 0, &label)))?;
        let response = match (response.status().as_u16(), error_code(&response)) {
            (404, Some("EntryNotFound")) => return Ok(Err(Absence::Certain)),
            (404, None) => return Ok(Err(Absence::Doubtful)),
            _ => self.accept(response, &label)?,
        };
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let tag = either("x-linked-etag", "etag").map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let (tag, size) =
            tag.zip(size).ok_or_else(|| self.failed(&label, "the answer lacks the file's ETag or size"))?;
        let hash = is_hash(tag).then(|| tag.to_lowercase());
        // Any other ETag may be unsafe as a file name, and the same for two files.
        let key = hash.clone().unwrap_or_else(|| crate::text::hex(&Sha256::digest(format!("{commit}/{file} {tag}"))));
        Ok(Ok(Blob { label, hash, key, size, url }))
    }

    /// The contents from `offset` on, or from the start if the server cannot do that, and which of the two.
    pub async fn read(&self, blob: &Blob, offset: u64) -> Result<(u64, Response), HubError> {
        let request = self.send(Method::GET, blob.url.clone(), offset, &blob.label);
        let response = self.within(self.settings.download_timeout, &blob.label, request).await?;
        Ok((if response.status() == 206 { offset } else { 0 }, self.accept(response, &blob.label)?))
    }

    pub async fn next_piece(&self, blob: &Blob, response: &mut Response) -> Result<Vec<u8>, HubError> {
        let piece = async { response.chunk().await.map_err(|error| self.broke(&blob.label, root_of(error))) };
        let piece = self.within(self.settings.download_timeout, &blob.label, piece).await?;
        piece.map(Vec::from).ok_or_else(|| self.broke(&blob.label, format!("it is shorter than {} bytes", blob.size)))
    }

    async fn within<T>(
        &self,
        timeout: Duration,
        what: &str,
        work: impl Future<Output = Result<T, HubError>>,
    ) -> Result<T, HubError> {
        let result = tokio::time::timeout(timeout, work).await;
        result.map_err(|_| self.broke(what, format!("it timed out after {} s", timeout.as_secs_f64())))?
    }

    /// A failure that another try would not mend.
    fn failed(&self, what: &str, cause: impl Display) -> HubError {
        self.error(what, cause, None)
    }

    /// One that it might.
    pub fn broke(&self, what: &str, cause: impl Display) -> HubError {
        self.error(what, cause, Some(Duration::ZERO))
    }

    fn error(&self, what: &str, cause: impl Display, retry_after: Option<Duration>) -> HubError {
        HubError::Network { what: what.into(), endpoint: self.origin(), cause: cause.to_string(), retry_after }
    }

    /// The endpoint without any password in it.
    fn origin(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    fn url<'a>(&self, path: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url
    }

    fn token_for(&self, url: &Url) -> Option<&String> {
        self.settings.token.as_ref().filter(|_| url.origin() == self.endpoint.origin())
    }

    /// Follows redirects itself, because a large file is described by the headers of the redirect to its storage.
    async fn send(&self, method: Method, mut url: Url, offset: u64, what: &str) -> Result<Response, HubError> {
        let client = self.client.get_or_init(|| {
            let connect_timeout = self.settings.etag_timeout / 2;
            http_client::new(|client| client.redirect(redirect::Policy::none()).connect_timeout(connect_timeout))
                .map_err(root_of)
        });
        let client = client.as_ref().map_err(|cause| self.failed(what, cause))?;
        for _ in 0..MAX_REDIRECTS {
            let mut headers = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
            if let Some(token) = self.token_for(&url) {
                let bearer = format!("Bearer {token}").try_into();
                headers.insert(AUTHORIZATION, bearer.map_err(|_| self.failed(what, "HF_TOKEN cannot be sent"))?);
            }
            let request = client.request(method.clone(), url.clone()).headers(headers);
            let request = if offset > 0 { request.header(RANGE, format!("bytes={offset}-")) } else { request };
            let response = request.send().await.map_err(|error| {
                // A machine with no network is told so at once.
                let is_unreachable = error.is_connect() && !self.has_answered.load(Relaxed);
                self.error(what, root_of(error), (!is_unreachable).then_some(Duration::ZERO))
            })?;
            self.has_answered.store(true, Relaxed);
            let described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if !response.status().is_redirection() || described {
                return Ok(response);
            }
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            url = next.ok_or_else(|| self.failed(what, "a redirect leads nowhere"))?;
        }
        Err(self.failed(what, "too many redirects"))
    }

    fn accept(&self, response: Response, what: &str) -> Result<Response, HubError> {
        let (name, status) = (self.id.clone(), response.status());
        let cause = match (status.as_u16(), error_code(&response)) {
            (200..=399, _) => return Ok(response),
            (401, _) if self.token_for(response.url()).is_some() => {
                "the token is refused (HTTP 401): HF_TOKEN, or the one that `hf auth login` saved, is wrong or has expired"
                    .into()
            }
            (_, Some("GatedRepo")) => return Err(HubError::Gated { name, endpoint: self.origin() }),
            (_, Some("RevisionNotFound")) if what.starts_with(&format!("{name}/")) => {
                format!("its commit is gone; update the cache with `hf download {name}`")
            }
            (_, Some("RevisionNotFound")) => "it has no such branch, tag or commit".into(),
            (401, _) if what == name => return Err(HubError::Unknown { name, status: 401 }),
            (401 | 403, _) => format!("access is refused (HTTP {status}); if it is private, check HF_TOKEN"),
            (408 | 429 | 500.., _) => match retry_after(&response).unwrap_or_default() {
                pause if pause > MAX_PAUSE => format!("HTTP {status}; try again in {} s", pause.as_secs()),
                pause => return Err(self.error(what, format!("HTTP {status}"), Some(pause))),
            },
            _ => format!("HTTP {status}"),
        };
        Err(self.failed(what, cause))
    }
}

fn retried<T>(mut attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(done) => return Ok(done),
            Err(error) => pause_after(error, &mut failures)?,
        }
    }
}

/// Waits for the next try, or gives the error back if there is to be none.
pub fn pause_after(error: HubError, failures: &mut u32) -> Result<(), HubError> {
    *failures += 1;
    let HubError::Network { retry_after: Some(asked), .. } = error else { return Err(error) };
    if *failures >= TRIES {
        return Err(error);
    }
    let pause = asked.max(FIRST_PAUSE * (1 << (*failures - 1)));
    tracing::info!("{error}; trying again in {pause:.1?}");
    std::thread::sleep(pause);
    Ok(())
}

/// From `Retry-After`, in seconds or as a date, or else from the hub's `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let limit = || header(response, "ratelimit").filter(|_| response.status() == 429);
    let reset = || limit()?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let value = header(response, "retry-after").or_else(reset)?;
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn error_code(response: &Response) -> Option<&str> {
    header(response, "x-error-code")
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
