//! `antiphon bench load`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::clips::{self, Clips};
use crate::bench::{Detection, load};
use crate::cli::voices::questions;
use crate::client::{FRAME_RATE, Server};
use crate::media::read_frames;

#[derive(clap::Args)]
pub struct Args {
    /// Recordings of questions [default: eleven synthetic ones]
    files: Vec<PathBuf>,
    #[command(flatten)]
    settings: load::Settings,
    /// Every caller's camera plays this clip in a loop, at two frames a second; needs ffmpeg
    #[arg(long, value_name = "FILE")]
    video: Option<PathBuf>,
    /// Write NAME.json and NAME.html
    #[arg(short, long, value_name = "NAME", default_value = "load")]
    output: PathBuf,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    clips: Clips,
}

pub async fn run(Args { files, settings, video, output, server, mut clips }: Args) -> Result<()> {
    ensure!(settings.callers > 0 || (settings.listeners > 0 && !settings.search), "--callers must be at least 1");
    if let Some(dataset) = clips.dataset.take() {
        return clips::run(clips, &dataset, &server, settings.callers.into(), &report_paths(output)?).await;
    }
    let can_interrupt = settings.detection != Detection::Commit;
    ensure!(can_interrupt || settings.barge_ins == 0, "--barge-ins needs the server to detect speech");
    let frames = video.map(|file| read_frames(&file, FRAME_RATE)).transpose()?.unwrap_or_default();
    let questions = if settings.callers == 0 { Vec::new() } else { questions(&files, &load::OPEN_QUESTIONS)? };
    // A wrong address or folder should not take a whole run to show.
    let paths = report_paths(output)?;
    let has_random_weights = server.connect(json!({}), settings.detection.wire()).await?.has_random_weights;

    let report = load::run(&load::Plan { server, settings, questions, frames, has_random_weights }).await;
    println!("{report}");
    for (path, text) in paths.iter().zip([serde_json::to_string_pretty(&report)?, load::render(&report)?]) {
        std::fs::write(path, text + "\n").with_context(|| format!("cannot write {}", path.display()))?;
    }
    println!("Wrote {} and {}.", paths[0].display(), paths[1].display());
    Ok(())
}

/// Of the JSON and the page, once it is known that their folder can be written to.
fn report_paths(output: PathBuf) -> Result<[PathBuf; 2]> {
    let is_named =
        output.extension().is_some_and(|end| ["json", "html"].iter().any(|own| end.eq_ignore_ascii_case(own)));
    let [json, html, trial] = [".json", ".html", ".json.part"].map(|end| {
        let mut name = if is_named { output.with_extension("") } else { output.clone() }.into_os_string();
        name.push(end);
        PathBuf::from(name)
    });
    let tried = std::fs::write(&trial, "").and_then(|()| std::fs::remove_file(&trial));
    tried.with_context(|| format!("cannot write {}", json.display()))?;
    Ok([json, html])
}
