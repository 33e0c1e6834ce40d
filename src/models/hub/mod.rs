//! A checkpoint's files, from a folder or from the Hugging Face hub.
//!
//! Downloads go to the cache that `huggingface_hub` uses, so each finds what the other fetched. A cached checkpoint
//! stays at its commit and is opened without the network; `hf download NAME` moves it to the newest.

mod cache;
mod download;
mod remote;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};

use cache::Cache;
use remote::Remote;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{0:?} is neither a folder nor a hub id such as \"openai/whisper-base\"")]
    Name(String),
    #[error("{0:?} is not a file name inside a model")]
    FileName(String),
    #[error("{name} has no file {file}")]
    NoFile { name: String, file: String },
    #[error("{name} is neither a folder nor on the hub (HTTP {status}); if it is private, set HF_TOKEN")]
    Unknown { name: String, status: u16 },
    #[error("{name} is gated: accept its terms at {endpoint}/{name} and set HF_TOKEN")]
    Gated { name: String, endpoint: String },
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE forbids downloading it; `antiphon pull` fetches it")]
    Offline(String),
    #[error("cannot download {what} from {endpoint}: {cause}")]
    Network { what: String, endpoint: String, cause: String },
    #[error("cannot write to the model cache at {}: {cause}", path.display())]
    Cache { path: PathBuf, cause: std::io::Error },
}

pub struct Checkpoint {
    name: String,
    source: Source,
    /// Where its weights may be kept once they are packed.
    pub weight_cache: Option<PathBuf>,
    /// Only its `config.json` is read. Its weights are random, and its tokenizer a stand-in.
    pub is_random: bool,
}

enum Source {
    Folder(PathBuf),
    Hub { cache: Cache, remote: Option<Box<Remote>>, commit: String },
}

impl Checkpoint {
    /// `name` is an existing folder or a hub id ("owner/name").
    pub fn open(name: &str) -> Result<Self, HubError> {
        Self::open_with(name, &Settings::from_env(|key| std::env::var(key).ok()))
    }

    /// The same for a data set, which the hub files apart from models.
    pub fn open_data_set(name: &str) -> Result<Self, HubError> {
        Self::open_with(name, &Settings { kind: "datasets", ..Settings::from_env(|key| std::env::var(key).ok()) })
    }

    fn open_with(name: &str, settings: &Settings) -> Result<Self, HubError> {
        let folder = expand_home(name);
        if folder.is_dir() {
            return Ok(Self {
                name: name.into(),
                source: Source::Folder(folder),
                weight_cache: None,
                is_random: false,
            });
        }
        if !is_hub_id(name) {
            return Err(HubError::Name(name.into()));
        }
        let cache = Cache::new(&settings.cache, settings.kind, name);
        let remote = (!settings.offline).then(|| Remote::new(settings, name)).transpose()?.map(Box::new);
        let commit = match cache.commit() {
            Some(commit) => commit,
            None => {
                let commit = remote.as_ref().ok_or_else(|| HubError::Offline(name.into()))?.newest_commit()?;
                cache.set_commit(&commit)?;
                commit
            }
        };
        Ok(Self {
            name: name.into(),
            source: Source::Hub { cache, remote, commit },
            weight_cache: None,
            is_random: false,
        })
    }

    /// One that its config names, with the same settings. That may be a folder within its own.
    pub fn open_named(&self, name: &str) -> Result<Self, HubError> {
        let within = if let Source::Folder(root) = &self.source { Some(root.join(name)) } else { None };
        let other =
            Self::open(within.as_ref().filter(|path| path.is_dir()).and_then(|path| path.to_str()).unwrap_or(name));
        Ok(Self { weight_cache: self.weight_cache.clone(), is_random: self.is_random, ..other? })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names of the files in one of its folders, in order. Offline, those that have been downloaded.
    pub fn list(&self, folder: &str) -> Result<Vec<String>, HubError> {
        let local = |path: PathBuf| {
            let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
            entries.filter_map(|entry| Some(format!("{folder}/{}", entry.file_name().to_str()?))).collect()
        };
        let mut files: Vec<String> = match &self.source {
            Source::Folder(root) => local(root.join(folder)),
            Source::Hub { cache, remote: None, commit } => local(cache.snapshot(commit, folder)),
            Source::Hub { remote: Some(remote), commit, .. } => remote.files(commit)?,
        };
        files.retain(|file| Path::new(file).parent() == Some(Path::new(folder)));
        files.sort();
        Ok(files)
    }

    /// The local path of a file (its name may hold slashes), downloaded if need be.
    pub fn file(&self, file: &str) -> Result<PathBuf, HubError> {
        self.optional_file(file)?.ok_or_else(|| match &self.source {
            Source::Hub { cache, remote: None, commit } if !cache.is_absent(commit, file) => {
                HubError::Offline(format!("{}/{file}", self.name))
            }
            _ => HubError::NoFile { name: self.name.clone(), file: file.into() },
        })
    }

    /// `None` if the checkpoint has no such file. Offline, the cache is all that a checkpoint has.
    pub fn optional_file(&self, file: &str) -> Result<Option<PathBuf>, HubError> {
        // Names can come from a checkpoint's own index, which must not lead out of its folder.
        if file.is_empty() || !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(HubError::FileName(file.into()));
        }
        let (cache, remote, commit) = match &self.source {
            Source::Folder(folder) => return Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Source::Hub { cache, remote, commit } => (cache, remote, commit),
        };
        let path = cache.snapshot(commit, file);
        if path.is_file() {
            return Ok(Some(path));
        }
        let Some(remote) = remote.as_ref().filter(|_| !cache.is_absent(commit, file)) else { return Ok(None) };
        let Some(blob) = remote.describe(commit, file)? else {
            cache.set_absent(commit, file);
            return Ok(None);
        };
        let _lock = cache.lock(&blob.hash)?;
        // Another process may have fetched it while this one waited for the lock.
        if !path.is_file() {
            download::fetch(remote, &blob, &cache.blob(&blob.hash)?)?;
            cache.link(commit, file, &blob.hash)?;
        }
        Ok(Some(path))
    }
}

/// What the environment says about the hub, read as `huggingface_hub` reads it.
struct Settings {
    /// "models" or "datasets".
    kind: &'static str,
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Settings {
    fn from_env(var: impl Fn(&str) -> Option<String>) -> Self {
        let var = |key: &str| var(key).filter(|value| !value.trim().is_empty());
        let path = |key: &str| var(key).map(|value| expand_home(&value));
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
        }
    }
}

fn expand_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

fn is_hub_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// Whether `text` is a SHA-1 or SHA-256 in hex, and so safe as a file name.
fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
