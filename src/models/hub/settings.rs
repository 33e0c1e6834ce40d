//! What the environment says about the hub, read as `huggingface_hub` reads it.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone)]
pub struct Settings {
    /// "models" or "datasets".
    pub kind: &'static str,
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// For an answer about a model or a file.
    pub etag_timeout: Duration,
    /// For each piece of a file.
    pub download_timeout: Duration,
    /// Whether cached files are hashed even if they look unchanged.
    pub is_thorough: bool,
}

impl Settings {
    pub fn from_env(var: impl Fn(&str) -> Option<String>) -> Self {
        let var = |key: &str| var(key).filter(|value| !value.trim().is_empty());
        let path = |key: &str| var(key).map(|value| expand_home(&value));
        let seconds = |key: &str, default: u64| {
            let timeout = var(key).and_then(|value| Duration::try_from_secs_f64(value.trim().parse().ok()?).ok());
            timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::from_secs(default))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| expand_home("~/.cache")).join("huggingface"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        Self {
            kind: "models",
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            endpoint: var("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: var("HF_TOKEN")
                .or_else(saved_token)
                .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty()),
            offline: var("HF_HUB_OFFLINE")
                .is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase())),
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            is_thorough: false,
        }
    }
}

pub fn expand_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
