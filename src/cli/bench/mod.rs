//! `antiphon bench`

mod clips;
mod load;
mod models;

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use super::voices::{VOICES, narrator, questions, recording};
use crate::bench::turns::{Recording, Scene, folder};
use crate::bench::{Detection, latency, turns};
use crate::client::{Line, Server};

#[derive(clap::Subcommand)]
pub enum Command {
    /// How long any Realtime server takes to start answering
    Latency {
        /// Recordings of questions [default: ten synthetic ones]
        files: Vec<PathBuf>,
        /// Turns for each caller
        #[arg(long, default_value = "10")]
        turns: NonZeroUsize,
        /// What ends a turn
        #[arg(long, value_enum, default_value = "commit")]
        detection: Detection,
        #[command(flatten)]
        target: Target,
    },
    /// How any Realtime server deals with pauses, interruptions, backchannels, noise and echo
    Turns {
        /// Recordings to play in turn, in place of the scenes' own words and sounds
        #[arg(requires = "scenes")]
        files: Vec<PathBuf>,
        /// Play only these scenes
        #[arg(long, value_delimiter = ',')]
        scenes: Vec<Scene>,
        /// Trials of each scene
        #[arg(long, default_value = "10")]
        trials: NonZeroUsize,
        /// The turn detection to ask for
        #[arg(long, default_value = "semantic_vad", value_parser = ["semantic_vad", "server_vad"])]
        detection: String,
        /// How audio travels, in both directions
        #[arg(long, value_enum, default_value = "pcm")]
        line: Line,
        /// In place of the scenes, play every input.wav under this folder, and write an output.wav beside it
        #[arg(long, value_name = "FOLDER", conflicts_with_all = ["files", "scenes", "trials", "seed"])]
        dataset: Option<PathBuf>,
        /// Chooses the callers' intonation, levels, timing and rooms
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[command(flatten)]
        target: Target,
    },
    /// How many callers in real time any Realtime server holds
    Load(Box<load::Args>),
    #[command(flatten)]
    Model(models::Command),
}

#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    server: Server,
    /// Sessions at once
    #[arg(long, default_value = "1")]
    callers: NonZeroUsize,
    /// Print JSON, with every turn
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Latency { files, turns, detection, target } => {
            let (questions, callers) = (questions(&files, &latency::QUESTIONS)?, target.callers.get());
            let plan = latency::Plan { server: target.server, questions, turns: turns.get(), callers, detection };
            print(&latency::run(&plan).await?, target.json)
        }
        Command::Turns { files, scenes, trials, detection, line, dataset, seed, target } => {
            let is_wanted = |scene: &Scene| scenes.is_empty() || scenes.contains(scene);
            let read = |file: &PathBuf| Ok(Recording { name: file.display().to_string(), samples: recording(file)? });
            let plan = turns::Plan {
                server: target.server,
                line,
                recordings: files.iter().map(read).collect::<Result<_>>()?,
                turn_detection: json!({"type": detection}),
                scenes: Scene::value_variants().iter().copied().filter(is_wanted).collect(),
                trials: trials.get(),
                callers: target.callers.get(),
                seed,
            };
            let Some(dataset) = dataset else {
                return print(&turns::run(&plan, &mut narrator(&VOICES, seed)?).await?, target.json);
            };
            let written = folder::run(&dataset, &plan).await?;
            println!(
                "{}",
                if target.json { json!({"written": written}).to_string() } else { format!("wrote {written} files") }
            );
            Ok(())
        }
        Command::Load(args) => load::run(*args).await,
        Command::Model(command) => models::run(command).await,
    }
}

fn print(report: &(impl Display + Serialize), as_json: bool) -> Result<()> {
    println!("{}", if as_json { serde_json::to_string_pretty(report)? } else { report.to_string() });
    Ok(())
}
