//! One commit of a model or data set: what the cache has of it, and what must be asked of the hub.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::cache::{Cache, State};
use super::remote::{Absence, Blob, Remote};
use super::{HubError, Settings, download};

pub struct Repository {
    name: String,
    cache: Cache,
    /// `None` offline.
    remote: Option<Remote>,
    commit: String,
    is_thorough: bool,
    /// The answers so far, so that no file is hashed or asked for twice.
    found: Mutex<HashMap<String, Option<PathBuf>>>,
}

impl Repository {
    /// `name` is "owner/name", perhaps with "@revision".
    pub fn open(name: &str, settings: &Settings) -> Result<Self, HubError> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        if !is_id(id) || !is_revision(revision) {
            return Err(HubError::Name(name.into()));
        }
        let cache = Cache::new(&settings.cache, settings.kind, id);
        let remote = (!settings.offline).then(|| Remote::new(settings, id)).transpose()?;
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let commit = remote.as_ref().ok_or_else(|| HubError::Offline(name.into()))?.commit(revision)?;
                cache.set_commit(revision, &commit)?;
                commit
            }
        };
        Ok(Self {
            name: name.into(),
            cache,
            remote,
            commit,
            is_thorough: settings.is_thorough,
            found: Mutex::default(),
        })
    }

    /// The folder of the files that have been downloaded.
    pub fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.commit, "")
    }

    /// Every file's name. `None` offline.
    pub fn files(&self) -> Result<Option<Vec<String>>, HubError> {
        self.remote.as_ref().map(|remote| remote.files(&self.commit)).transpose()
    }

    /// A file that `is_needed` is asked for again, whatever the hub has said of it before.
    pub fn find(&self, file: &str, is_needed: bool) -> Result<Option<PathBuf>, HubError> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(path) = found.get(file).filter(|path| path.is_some() || !is_needed) {
            return Ok(path.clone());
        }
        let is_there = match self.examine(file)? {
            State::Sound => true,
            State::Unknown if self.agrees_with_hub(file) => true,
            State::Unknown | State::Damaged => self.mend(file).map(|()| true)?,
            State::Missing => self.fetch(file, is_needed)?,
        };
        let path = is_there.then(|| self.cache.snapshot(&self.commit, file));
        found.insert(file.into(), path.clone());
        Ok(path)
    }

    fn examine(&self, file: &str) -> Result<State, HubError> {
        let state = self.cache.examine(&self.commit, file, self.is_thorough);
        state.map_err(|cause| HubError::Cache { path: self.cache.snapshot(&self.commit, file), cause })
    }

    /// It is taken to if the hub cannot be asked.
    fn agrees_with_hub(&self, file: &str) -> bool {
        let answer = self.remote.as_ref().and_then(|remote| remote.describe_if_reachable(&self.commit, file));
        let Some(Ok(blob)) = answer else { return true };
        let agrees = blob.is_at(&self.cache.snapshot(&self.commit, file)).unwrap_or(false);
        if agrees {
            self.cache.set_checked(&self.commit, file);
        }
        agrees
    }

    fn mend(&self, file: &str) -> Result<(), HubError> {
        let path = self.cache.snapshot(&self.commit, file);
        let damaged = |cause: String| HubError::Damaged { path: path.clone(), cause };
        let offline = || damaged("HF_HUB_OFFLINE forbids downloading it; `antiphon pull` fetches it".into());
        let remote = self.remote.as_ref().ok_or_else(offline)?;
        let blob = remote.describe(&self.commit, file).map_err(|error| damaged(error.to_string()))?;
        let blob = blob.map_err(|_| damaged("the hub does not have it".into()))?;
        tracing::warn!("{} is damaged, and is downloaded again", path.display());
        self.download(remote, &blob, file).map_err(|error| damaged(error.to_string()))
    }

    /// Whether there is such a file.
    fn fetch(&self, file: &str, is_needed: bool) -> Result<bool, HubError> {
        let Self { cache, commit, .. } = self;
        let absence = cache.absence(commit, file);
        let Some(remote) = &self.remote else {
            let is_lacking = is_needed && absence.is_none();
            return if is_lacking { Err(HubError::Offline(format!("{}/{file}", self.name))) } else { Ok(false) };
        };
        let answer = match absence.filter(|_| !is_needed) {
            None => Some(remote.describe(commit, file)?),
            Some(Absence::Doubtful) => remote.describe_if_reachable(commit, file),
            Some(Absence::Certain) => None,
        };
        match &answer {
            Some(Ok(blob)) => {
                match self.download(remote, blob, file) {
                    // It has started without the file before, as from a read-only cache.
                    Err(error) if absence.is_some() && !is_needed => {
                        tracing::warn!("{error}; going on without {}", blob.label);
                        return Ok(false);
                    }
                    done => done.map(|()| cache.set_present(commit, file))?,
                }
            }
            Some(Err(absence)) => cache.set_absent(commit, file, *absence),
            None => {}
        }
        Ok(matches!(answer, Some(Ok(_))))
    }

    fn download(&self, remote: &Remote, blob: &Blob, file: &str) -> Result<(), HubError> {
        let _lock = self.cache.lock(&blob.key)?;
        // Another process may have fetched it while this one waited for the lock.
        if self.examine(file)? != State::Sound {
            self.cache.link(&self.commit, file, &download::fetch(remote, blob, &self.cache.blobs()?)?)?;
            self.cache.set_checked(&self.commit, file);
        }
        Ok(())
    }
}

fn is_id(id: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// It names a file under `refs`, and git forbids all that could lead out of that folder.
fn is_revision(revision: &str) -> bool {
    let is_forbidden = |c: char| c.is_control() || " :\\".contains(c);
    revision.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.contains(is_forbidden))
}
