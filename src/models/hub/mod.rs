//! A checkpoint's files, from a folder or from the Hugging Face hub.
//!
//! Downloads go to the cache that `huggingface_hub` uses, so each finds what the other fetched. A cached checkpoint
//! stays at its commit and opens with no network; `hf download NAME` moves it to the newest.
//!
//! The `hf-hub` crate (1.0) does not serve: it neither resumes a download nor checks its hash, and it cannot be built
//! without the Xet client.

mod cache;
mod download;
mod hashes;
mod remote;
mod repository;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub use hashes::hash_samples;
use repository::Repository;
use settings::{Settings, expand_home};

static IS_THOROUGH: AtomicBool = AtomicBool::new(false);

/// From now on, this process hashes each cached file that it opens, even one that looks unchanged.
pub fn check_every_file() {
    IS_THOROUGH.store(true, Relaxed);
}

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{0:?} is neither a folder nor a hub id such as \"openai/whisper-base\" or \"openai/whisper-base@main\"")]
    Name(String),
    #[error("{0:?} is not a file name inside a model")]
    FileName(String),
    #[error("{name} has no file {file}")]
    NoFile { name: String, file: String },
    #[error(
        "{name} is neither a folder nor on the hub (HTTP {status}); if it is private, set HF_TOKEN to a token that may read it"
    )]
    Unknown { name: String, status: u16 },
    #[error("{name} is gated: accept its terms at {endpoint}/{name} and set HF_TOKEN")]
    Gated { name: String, endpoint: String },
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE forbids downloading it; `antiphon pull` fetches it")]
    Offline(String),
    #[error("cannot download {what} from {endpoint}: {cause}")]
    Network {
        what: String,
        endpoint: String,
        cause: String,
        /// `None` if another try would fail too.
        retry_after: Option<Duration>,
    },
    #[error("{} is damaged, and cannot be fetched again: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot use the model cache at {}: {cause}", path.display())]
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
    Hub(Box<Repository>),
}

impl Checkpoint {
    /// `name` is an existing folder or a hub id: "owner/name", perhaps with "@" and a branch, a tag or a commit.
    pub fn open(name: &str) -> Result<Self, HubError> {
        Self::open_with(name, &settings())
    }

    /// The same for a data set, which the hub files apart from models.
    pub fn open_data_set(name: &str) -> Result<Self, HubError> {
        Self::open_with(name, &Settings { kind: "datasets", ..settings() })
    }

    fn open_with(name: &str, settings: &Settings) -> Result<Self, HubError> {
        let source = match expand_home(name) {
            folder if folder.is_dir() => Source::Folder(folder),
            _ => Source::Hub(Repository::open(name, settings)?.into()),
        };
        Ok(Self { name: name.into(), source, weight_cache: None, is_random: false })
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
            Source::Hub(hub) => hub.files()?.unwrap_or_else(|| local(hub.snapshot().join(folder))),
        };
        files.retain(|file| Path::new(file).parent() == Some(Path::new(folder)));
        files.sort();
        Ok(files)
    }

    /// The local path of a file (its name may hold slashes), downloaded if need be.
    pub fn file(&self, file: &str) -> Result<PathBuf, HubError> {
        self.find(file, true)?.ok_or_else(|| HubError::NoFile { name: self.name.clone(), file: file.into() })
    }

    /// `None` if the checkpoint has no such file. Offline, the cache is all that a checkpoint has.
    pub fn optional_file(&self, file: &str) -> Result<Option<PathBuf>, HubError> {
        self.find(file, false)
    }

    fn find(&self, file: &str, is_needed: bool) -> Result<Option<PathBuf>, HubError> {
        // Names can come from a checkpoint's own index, which must not lead out of its folder.
        if file.is_empty() || !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(HubError::FileName(file.into()));
        }
        match &self.source {
            Source::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Source::Hub(hub) => hub.find(file, is_needed),
        }
    }
}

fn settings() -> Settings {
    Settings { is_thorough: IS_THOROUGH.load(Relaxed), ..Settings::from_env(|key| std::env::var(key).ok()) }
}
