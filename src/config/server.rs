//! Where the server listens, whom it lets in, and how much they may send. `configs/default.toml` explains each.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

/// Whoever holds a client secret can test guesses at its key, so a key has to be hard to guess.
const MIN_KEY_LENGTH: usize = 16;

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub host: String,
    /// Zero takes any free port.
    pub port: u16,
    pub api_keys: Vec<Secret>,
    /// Serve other machines although there are no keys.
    pub allow_anonymous: bool,
    pub allowed_origins: Vec<String>,
    /// PEM files. Empty, the server speaks plain HTTP.
    pub tls_cert: String,
    pub tls_key: String,
    pub max_sessions: usize,
    /// Zero is no limit of its own.
    pub max_sessions_per_key: usize,
    /// The most sessions that may be talking at once. Zero follows what conversation has cost.
    pub max_talking: usize,
    /// The share of a device that a measured limit plans to fill.
    pub max_load: f32,
    /// The largest message or request body that a client may send, whether in one frame or in many.
    pub max_message_bytes: NonZeroUsize,
    /// A recording to transcribe or translate: its request's body, and its length. See [`Self::upload_limits`].
    pub max_upload_bytes: u64,
    pub max_upload_s: u32,
    pub max_json_depth: usize,
    /// Past this, a socket is read more slowly.
    pub max_events_per_s: NonZeroU32,
    /// A client that sends nothing for this long, not even an answer to a ping, is disconnected.
    pub peer_timeout_s: NonZeroU64,
    /// How long a job may wait for the models before it fails. Zero is for ever.
    pub job_timeout_s: u32,
    /// How long replies have to finish after a signal to stop.
    pub drain_s: u32,
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            api_keys: Vec::new(),
            allow_anonymous: false,
            allowed_origins: Vec::new(),
            tls_cert: String::new(),
            tls_key: String::new(),
            max_sessions: 256,
            max_sessions_per_key: 0,
            max_talking: 0,
            max_load: 0.8,
            max_message_bytes: const { NonZeroUsize::new(15 << 20).unwrap() },
            max_upload_bytes: 0,
            max_upload_s: 0,
            max_json_depth: 64,
            max_events_per_s: const { NonZeroU32::new(2000).unwrap() },
            peer_timeout_s: const { NonZeroU64::new(60).unwrap() },
            job_timeout_s: 120,
            drain_s: 20,
            log_format: LogFormat::Text,
        }
    }
}

impl Server {
    pub fn peer_timeout(&self) -> Duration {
        Duration::from_secs(self.peer_timeout_s.get().min(u32::MAX.into()))
    }

    /// In bytes and seconds. Zero is 1 GiB or two hours, or what a message or a turn may be if that is more.
    pub fn upload_limits(&self, max_turn_s: u32) -> (u64, u32) {
        let bytes = NonZeroU64::new(self.max_upload_bytes).map(NonZeroU64::get);
        let seconds = NonZeroU32::new(self.max_upload_s).map(NonZeroU32::get);
        (bytes.unwrap_or((self.max_message_bytes.get() as u64).max(1 << 30)), seconds.unwrap_or(max_turn_s.max(7200)))
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let is_origin = |origin: &&String| *origin == "*" || canonical_origin(origin).is_some();
        if let Some(origin) = self.allowed_origins.iter().find(|origin| !is_origin(origin)) {
            Err(format!("server.allowed_origins: {origin:?} is neither \"*\" nor like \"https://example.com\""))
        } else if self.tls_cert.is_empty() != self.tls_key.is_empty() {
            Err("server.tls_cert and server.tls_key: set both or neither".into())
        } else if !(0.01..=10.0).contains(&self.max_load) {
            Err(format!("server.max_load: {} is not between 0.01 and 10", self.max_load))
        } else {
            check_keys(&self.api_keys).map_err(|problem| format!("server.api_keys: {problem}"))
        }
    }
}

pub(super) fn check_keys(keys: &[Secret]) -> Result<(), String> {
    let is_sound = |key: &Secret| key.0.len() >= MIN_KEY_LENGTH && key.0.bytes().all(|byte| byte.is_ascii_graphic());
    match keys.iter().position(|key| !is_sound(key)) {
        Some(index) => Err(format!(
            "key {} must be {MIN_KEY_LENGTH} or more ASCII characters, with no spaces; `openssl rand -hex 24` makes one",
            index + 1
        )),
        None => Ok(()),
    }
}

/// As a browser would write it: in lower case, with no path and no default port.
pub fn canonical_origin(written: &str) -> Option<String> {
    let url = url::Url::parse(written).ok().filter(|url| matches!(url.path(), "" | "/") && !written.contains('*'))?;
    let port = url.port().map_or(String::new(), |port| format!(":{port}"));
    Some(format!("{}://{}{port}", url.scheme(), url.host_str()?))
}

/// A setting that is never printed.
#[derive(Clone, Default, Deserialize, PartialEq, Eq)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.0.is_empty() { "" } else { "(hidden)" })
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}
