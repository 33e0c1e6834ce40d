//! Fetching one blob: resumed, verified, and shown as it goes.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::HubError;
use super::hashes::sha256;
use super::remote::{Blob, Remote, pause_after};
use crate::http_client::block_on;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Puts the blob in `folder`, unless it is there, and gives the hash that names it. The caller holds its lock.
pub fn fetch(remote: &Remote, blob: &Blob, folder: &Path) -> Result<String, HubError> {
    if let Some(hash) = blob.hash.as_ref().filter(|hash| blob.is_at(&folder.join(hash)).unwrap_or(false)) {
        return Ok(hash.clone());
    }
    let partial = folder.join(format!("{}.incomplete", blob.key));
    let disk = |cause| HubError::Cache { path: partial.clone(), cause };
    let mut file = File::options().read(true).append(true).create(true).open(&partial).map_err(disk)?;
    let mut progress = Progress::start(blob);
    let (mut failures, mut furthest) = (0, 0);
    loop {
        let error = match block_on(complete(remote, blob, &mut file, &mut progress, disk)) {
            Ok(()) if blob.is_at(&partial).map_err(disk)? => break,
            Ok(()) => {
                file.set_len(0).map_err(disk)?;
                remote.broke(&blob.label, "the contents do not match their hash or size")
            }
            Err(error) => error,
        };
        // Only tries that get no further count.
        let length = file.metadata().map_err(disk)?.len();
        if length > furthest {
            (failures, furthest) = (0, length);
        }
        pause_after(error, &mut failures)?;
    }
    progress.bar.finish();
    let hash = blob.hash.clone().map_or_else(|| sha256(&partial), Ok).map_err(disk)?;
    file.sync_all().and_then(|()| fs::rename(&partial, folder.join(&hash))).map_err(disk)?;
    Ok(hash)
}

/// Appends what `file` lacks.
async fn complete(
    remote: &Remote,
    blob: &Blob,
    file: &mut File,
    progress: &mut Progress<'_>,
    disk: impl Fn(io::Error) -> HubError + Copy,
) -> Result<(), HubError> {
    let held = file.metadata().map_err(disk)?.len();
    if held >= blob.size {
        return Ok(());
    }
    let (mut length, mut response) = remote.read(blob, held).await?;
    file.set_len(length).map_err(disk)?;
    while length < blob.size {
        let piece = remote.next_piece(blob, &mut response).await?;
        file.write_all(&piece).map_err(disk)?;
        length += piece.len() as u64;
        progress.show(length);
    }
    Ok(())
}

/// A bar on a terminal, and a log line now and then elsewhere.
struct Progress<'a> {
    blob: &'a Blob,
    bar: ProgressBar,
    logged: Instant,
}

impl<'a> Progress<'a> {
    fn start(blob: &'a Blob) -> Self {
        let bar = if io::stderr().is_terminal() {
            let template = "{wide_msg} {bar:20} {decimal_bytes:>9} / {decimal_total_bytes:9} {eta:>3}";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = ProgressBar::new(blob.size).with_style(style).with_finish(ProgressFinish::Abandon);
            bar.with_message(blob.label.clone())
        } else {
            tracing::info!("downloading {} ({})", blob.label, DecimalBytes(blob.size));
            ProgressBar::hidden()
        };
        Self { blob, bar, logged: Instant::now() }
    }

    fn show(&mut self, length: u64) {
        self.bar.set_position(length);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            tracing::info!("downloading {}: {}%", self.blob.label, 100 * length / self.blob.size);
        }
    }
}
