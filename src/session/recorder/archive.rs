//! The folder of recordings: writing them, and deleting those that are too old or too many.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hound::{SampleFormat, WavSpec, WavWriter};
use regex_lite::Regex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::Recorder;
use super::timeline::{Stretch, Timeline};
use crate::config;
use crate::media::MODEL_RATE;
use crate::metrics::{Counted, METRICS};

/// About a minute of a call may wait for the disk.
const MAX_WAITING: usize = 64;
const SWEEP_PERIOD: Duration = Duration::from_secs(60);
const HEADER_BYTES: u32 = 44;
/// Nothing else in the folder is ever deleted.
const OWN_NAMES: &str = r"^\d{8}T\d{6}Z-sess_[0-9a-f]{32}(-\w+)?\.(wav|jsonl)$";

#[derive(Clone)]
pub struct Archive(Arc<config::Recording>);

struct Files {
    sound: WavWriter<BufWriter<File>>,
    transcript: File,
    /// In frames.
    room: usize,
}

impl Archive {
    /// `None` unless recording is on.
    pub fn open(config: &config::Recording) -> Result<Option<Self>> {
        if config.folder.is_empty() {
            return Ok(None);
        }
        let usable = fs::create_dir_all(&config.folder).and_then(|()| tempfile::tempfile_in(&config.folder));
        let is_full = |kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        if let Some(cause) = usable.err().filter(|cause| !is_full(cause.kind())) {
            return Err(cause).with_context(|| format!("recording.folder: cannot write to {}", config.folder));
        }
        // With no handler, a write past `ulimit -f` would kill the server. The handler outlives its listener.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let archive = Self(config.clone().into());
        let sweeper = archive.clone();
        std::thread::spawn(move || {
            loop {
                sweeper.sweep().unwrap_or_else(|cause| tracing::warn!("cannot delete old recordings: {cause:#}"));
                std::thread::sleep(SWEEP_PERIOD);
            }
        });
        Ok(Some(archive))
    }

    pub(in crate::session) fn recorder(&self, session_id: &str, call_id: Option<&str>) -> Recorder {
        let (time, call) =
            (chrono::Utc::now().format("%Y%m%dT%H%M%SZ"), call_id.map_or(String::new(), |id| format!("-{id}")));
        let stem = Path::new(&self.0.folder).join(format!("{time}-{session_id}{call}"));
        let (files, stretches) = mpsc::channel(MAX_WAITING);
        let (room, counted) =
            ((self.0.max_file_bytes - HEADER_BYTES) as usize / 4, Counted::among(METRICS.actors.of("recording")));
        actix::spawn(async move {
            match write(stem.clone(), room, stretches).await {
                Ok(status) => status.into_iter().for_each(|status| _ = METRICS.recordings.of(status).inc()),
                Err(cause) => {
                    METRICS.recordings.of("failed").inc();
                    tracing::warn!("the recording {} has stopped, and its call goes on: {cause:#}", stem.display());
                }
            }
            drop(counted);
        });
        Recorder { timeline: Timeline::default(), files }
    }

    /// A recording's two files go together, the oldest first.
    fn sweep(&self) -> Result<()> {
        let (own, config::Recording { folder, max_total_bytes, keep_days, .. }) = (Regex::new(OWN_NAMES)?, &*self.0);
        let mut recordings = std::collections::BTreeMap::<PathBuf, (SystemTime, u64)>::new();
        for entry in fs::read_dir(folder)?.flatten().filter(|entry| own.is_match(&entry.file_name().to_string_lossy()))
        {
            let Ok(facts) = entry.metadata() else { continue };
            let found = recordings.entry(entry.path().with_extension("")).or_insert((SystemTime::UNIX_EPOCH, 0));
            *found = (found.0.max(facts.modified()?), found.1 + facts.len());
        }
        let (mut newest_first, mut total) = (Vec::from_iter(recordings), 0);
        newest_first.sort_by_key(|(_, (changed, _))| std::cmp::Reverse(*changed));
        for (stem, (changed, bytes)) in newest_first {
            total += bytes;
            let days = changed.elapsed().unwrap_or_default().as_secs() / 86_400;
            if (1..=days).contains(&u64::from(*keep_days)) || (1..total).contains(max_total_bytes) {
                for path in ["wav", "jsonl"].map(|extension| stem.with_extension(extension)) {
                    if let Some(cause) =
                        fs::remove_file(&path).err().filter(|cause| cause.kind() != ErrorKind::NotFound)
                    {
                        tracing::warn!("cannot delete {}: {cause}", path.display());
                    }
                }
            }
        }
        Ok(())
    }
}

/// Gives how the recording ended, unless the session had no sound.
async fn write(stem: PathBuf, room: usize, mut stretches: mpsc::Receiver<Stretch>) -> Result<Option<&'static str>> {
    let mut open = None;
    loop {
        let stretch = stretches.recv().await.context("the disk is too slow")?;
        let (stem, is_last) = (stem.clone(), stretch.is_last);
        if open.is_none() && stretch.frames.is_empty() {
            return Ok(None);
        }
        // The files are closed there too, which also writes.
        let append = move || {
            let mut files = open.map_or_else(|| Files::create(&stem, room), Ok)?;
            files.append(stretch)?;
            anyhow::Ok((files.room, Some(files).filter(|files| !is_last && files.room > 0)))
        };
        match spawn_blocking(append).await?? {
            (0, _) => return Ok(Some("size_limit")),
            (_, None) => return Ok(Some("completed")),
            (_, files) => open = files,
        }
    }
}

impl Files {
    fn create(stem: &Path, room: usize) -> Result<Self> {
        let create =
            |extension| File::options().write(true).create_new(true).mode(0o600).open(stem.with_extension(extension));
        let spec =
            WavSpec { channels: 2, sample_rate: MODEL_RATE, bits_per_sample: 16, sample_format: SampleFormat::Int };
        Ok(Self { sound: WavWriter::new(BufWriter::new(create("wav")?), spec)?, transcript: create("jsonl")?, room })
    }

    /// Leaves both files whole, in case the server stops.
    fn append(&mut self, Stretch { mut frames, lines, .. }: Stretch) -> Result<()> {
        frames.truncate(self.room);
        self.room -= frames.len();
        frames.into_iter().flatten().try_for_each(|sample| self.sound.write_sample(sample))?;
        self.sound.flush()?;
        let seconds = f64::from(self.sound.duration()) / f64::from(MODEL_RATE);
        for line in lines.iter().filter(|line| line.start < seconds) {
            self.transcript.write_all(format!("{}\n", serde_json::to_string(line)?).as_bytes())?;
        }
        Ok(())
    }
}
