//! One model's part of the hub cache:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION           the commit in use
//!                     blobs/HASH              contents
//!                     snapshots/COMMIT/FILE   links to blobs
//!                     .no_exist/COMMIT/FILE   files known not to exist
//!                     .not_found/COMMIT/FILE  files that a mirror did not have when it was last asked
//!                     .checked/COMMIT/FILE    how each file looked when it last matched its hash
//! .locks/models--OWNER--NAME/HASH.lock
//! ```
//!
//! `huggingface_hub` shares all but `.not_found` and `.checked`.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use sha2::{Digest, Sha256};

use super::HubError;
use super::hashes::{has_hash, hash_samples, is_hash};
use super::remote::Absence;

/// Tells our marks in `.no_exist` from empty ones, which earlier versions wrote after any 404.
const CERTAIN: &str = "EntryNotFound";
/// Hashing a file of this size takes long enough to notice.
const LARGE_BYTES: u64 = 100_000_000;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

#[derive(PartialEq)]
pub enum State {
    Missing,
    Sound,
    Damaged,
    /// Another program put it there, under a name that is not its hash.
    Unknown,
}

impl Cache {
    pub fn new(root: &Path, kind: &str, id: &str) -> Self {
        let folder = format!("{kind}--{}", id.replace('/', "--"));
        Self { locks: root.join(".locks").join(&folder), folder: root.join(folder) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let own = revision.to_lowercase();
        if is_hash(&own) && self.snapshot(&own, "").is_dir() {
            return Some(own);
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_hash(text.trim()).then(|| text.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        create(&self.folder.join("snapshots").join(commit), |path| fs::create_dir_all(path))?;
        if revision.eq_ignore_ascii_case(commit) {
            return Ok(());
        }
        // Whoever reads half of it finds no hash, and asks the hub.
        create(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.entry("snapshots", commit, file)
    }

    fn entry(&self, folder: &str, commit: &str, file: &str) -> PathBuf {
        self.folder.join(folder).join(commit).join(file)
    }

    pub fn absence(&self, commit: &str, file: &str) -> Option<Absence> {
        match fs::read_to_string(self.entry(".no_exist", commit, file)) {
            Ok(mark) if mark == CERTAIN => Some(Absence::Certain),
            Ok(_) => Some(Absence::Doubtful),
            Err(_) => self.entry(".not_found", commit, file).is_file().then_some(Absence::Doubtful),
        }
    }

    /// A read-only cache still works: it only costs a request at each start.
    pub fn set_absent(&self, commit: &str, file: &str, absence: Absence) {
        let (folder, mark) = if absence == Absence::Certain { (".no_exist", CERTAIN) } else { (".not_found", "") };
        if let Err(error) = create(&self.entry(folder, commit, file), |path| fs::write(path, mark)) {
            tracing::debug!("{error}");
        }
    }

    pub fn set_present(&self, commit: &str, file: &str) {
        for folder in [".no_exist", ".not_found"] {
            fs::remove_file(self.entry(folder, commit, file)).ok();
        }
    }

    /// Unless `is_thorough`, a file is hashed only if it looks different from when it last matched.
    pub fn examine(&self, commit: &str, file: &str, is_thorough: bool) -> io::Result<State> {
        let (path, record) = (self.snapshot(commit, file), self.entry(".checked", commit, file));
        if !path.is_file() {
            return Ok(State::Missing);
        }
        let ((contents, time), recorded) = (look_of(&path)?, fs::read_to_string(&record).unwrap_or_default());
        let recorded = recorded.split_once('\n');
        if !is_thorough && recorded == Some((&contents, &time)) {
            return Ok(State::Sound);
        }
        let looks_the_same = recorded.map(|(recorded, _)| recorded == contents);
        let blob = fs::read_link(&path).unwrap_or_default();
        let Some(hash) = blob.file_name().and_then(|name| name.to_str()).filter(|name| is_hash(name)) else {
            return Ok(match looks_the_same {
                Some(true) => State::Sound,
                None if !is_blank(&path)? => State::Unknown,
                _ => State::Damaged,
            });
        };
        if path.metadata()?.len() >= LARGE_BYTES {
            // A read-only cache would be hashed at every start.
            let is_read_only = || create(&record, |path| File::options().append(true).create(true).open(path)).is_err();
            if !is_thorough && looks_the_same != Some(false) && is_read_only() && !is_blank(&path)? {
                return Ok(State::Sound);
            }
            tracing::info!("checking {}", path.display());
        }
        if !has_hash(&path, hash)? {
            // Its look may be unchanged, and must not vouch for it at the next start.
            fs::remove_file(record).ok();
            return Ok(State::Damaged);
        }
        self.set_checked(commit, file);
        Ok(State::Sound)
    }

    pub fn set_checked(&self, commit: &str, file: &str) {
        let write = |record: &Path| {
            let (contents, time) = look_of(&self.snapshot(commit, file))?;
            fs::write(record, format!("{contents}\n{time}"))
        };
        if let Err(error) = create(&self.entry(".checked", commit, file), write) {
            tracing::debug!("{error}");
        }
    }

    /// The folder of blobs, which then exists.
    pub fn blobs(&self) -> Result<PathBuf, HubError> {
        create(&self.folder.join("blobs"), |path| fs::create_dir_all(path).map(|()| path.to_owned()))
    }

    /// Keeps other processes, Python ones too, from writing the blob until the result is dropped.
    pub fn lock(&self, hash: &str) -> Result<File, HubError> {
        create(&self.locks.join(format!("{hash}.lock")), |path| {
            let file = File::create(path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another download into {}", self.folder.display());
                    file.lock()?;
                }
                // Some network file systems have no locks. The hash still guards the contents.
                Err(TryLockError::Error(error)) => tracing::debug!("cannot lock {}: {error}", path.display()),
            }
            Ok(file)
        })
    }

    /// Makes a blob appear in a snapshot, by moving it there if the file system has no links.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<(), HubError> {
        let blob = self.blobs()?.join(hash);
        create(&self.snapshot(commit, file), |path| {
            // A link whose blob was deleted or damaged may be in the way.
            let _ = fs::remove_file(path);
            #[cfg(unix)]
            {
                let up = "../".repeat(Path::new(file).components().count() + 1);
                if std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), path).is_ok() {
                    return Ok(());
                }
            }
            fs::rename(&blob, path)
        })
    }
}

/// A file's size with a hash of samples of it, and its time in whole seconds, which is all that a container image keeps.
fn look_of(path: &Path) -> io::Result<(String, String)> {
    let (facts, mut samples) = (path.metadata()?, Sha256::new());
    hash_samples(path, &mut samples)?;
    let time = facts.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok((format!("{} {}", facts.len(), crate::text::hex(&samples.finalize())), time.as_secs().to_string()))
}

/// Whether a file is empty, or starts with nothing but zeros.
fn is_blank(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(4096).read_to_end(&mut start)?;
    Ok(start.iter().all(|byte| *byte == 0))
}

/// Runs `write` once the folder that holds `path` exists.
fn create<T>(path: &Path, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, HubError> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| write(path))
        .map_err(|cause| HubError::Cache { path: path.into(), cause })
}
