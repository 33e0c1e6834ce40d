//! `antiphon bench`

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

use crate::bench::turns::Scene;
use crate::bench::{Clip, Spread, folder, latency, turns};
use crate::client::{RATE, Server};
use crate::config::Config;
use crate::engine::{Narrator, thinker_speed};
use crate::media::{read_audio, resample};

/// The callers' voices, taken in turn.
const VOICES: [&str; 2] = ["en_US-john-medium", "en_US-ljspeech-medium"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// How long any Realtime server takes to start answering
    Latency {
        /// Recordings of questions, each ending with its last word [default: ten synthetic ones]
        files: Vec<PathBuf>,
        /// Turns for each caller
        #[arg(long, default_value = "10")]
        turns: NonZeroUsize,
        /// Speak in real time and let the server end each turn, in place of committing it
        #[arg(long)]
        vad: bool,
        #[command(flatten)]
        load: Load,
    },
    /// How any Realtime server deals with pauses, interruptions, backchannels, noise and echo
    Turns {
        /// Play only these scenes
        #[arg(long, value_delimiter = ',')]
        scenes: Vec<Scene>,
        /// Trials of each scene
        #[arg(long, default_value = "10")]
        trials: NonZeroUsize,
        /// The turn detection to ask for
        #[arg(long, default_value = "semantic_vad", value_parser = ["semantic_vad", "server_vad"])]
        detection: String,
        /// In place of the scenes, play every input.wav under this folder, and write an output.wav beside it
        #[arg(long, value_name = "FOLDER", conflicts_with_all = ["scenes", "trials", "seed"])]
        dataset: Option<PathBuf>,
        /// Chooses the callers' intonation, levels, timing and rooms
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[command(flatten)]
        load: Load,
    },
    /// How fast the thinker reads and writes on this machine, with no server
    Thinker {
        /// A TOML file of settings
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Tokens to read
        #[arg(long, default_value = "128")]
        prompt: NonZeroUsize,
        /// Tokens to write
        #[arg(long, default_value = "64")]
        reply: NonZeroUsize,
        /// The figures are the medians of this many rounds
        #[arg(long, default_value = "5")]
        rounds: NonZeroUsize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Load {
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
        Command::Latency { files, turns, vad, load } => {
            let questions = if files.is_empty() {
                let mut narrate = narrator(1)?;
                latency::QUESTIONS.iter().map(|question| Ok(narrate(question, 0)?.samples)).collect::<Result<_>>()?
            } else {
                files.iter().map(|file| read_audio(file, RATE)).collect::<Result<_, _>>()?
            };
            let plan =
                latency::Plan { server: load.server, questions, turns: turns.get(), callers: load.callers.get(), vad };
            print(&latency::run(&plan).await?, load.json)
        }
        Command::Turns { scenes, trials, detection, dataset, seed, load } => {
            let is_wanted = |scene: &Scene| scenes.is_empty() || scenes.contains(scene);
            let plan = turns::Plan {
                server: load.server,
                turn_detection: json!({"type": detection}),
                scenes: Scene::value_variants().iter().copied().filter(is_wanted).collect(),
                trials: trials.get(),
                callers: load.callers.get(),
                seed,
            };
            let Some(dataset) = dataset else {
                return print(&turns::run(&plan, &mut narrator(seed)?).await?, load.json);
            };
            let written = folder::run(&dataset, &plan).await?;
            println!(
                "{}",
                if load.json { json!({"written": written}).to_string() } else { format!("wrote {written} files") }
            );
            Ok(())
        }
        Command::Thinker { config, prompt, reply, rounds, json } => {
            let speed = thinker_speed(&Config::load(config.as_deref())?, prompt.get(), reply.get(), rounds.get())?;
            let [prefill, decode] =
                [speed.prefill, speed.decode].map(|rates| Spread::of(rates).map_or(0.0, |rates| rates.median));
            match json {
                true => println!("{}", json!({"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode})),
                false => println!("prefill {prefill:.1} tokens/s, decode {decode:.1} tokens/s"),
            }
            Ok(())
        }
    }
}

fn print(report: &(impl Display + Serialize), as_json: bool) -> Result<()> {
    println!("{}", if as_json { serde_json::to_string_pretty(report)? } else { report.to_string() });
    Ok(())
}

fn narrator(seed: u64) -> Result<impl FnMut(&str, usize) -> Result<Clip>> {
    let mut config = Config::default();
    config.talker.voices = VOICES.map(Into::into).into();
    let mut narrator = Narrator::load(&config, seed).context("cannot make the callers' speech")?;
    Ok(move |text: &str, voice| {
        let said = narrator.say(text, voice, true)?;
        let samples = resample(&said.samples, said.sample_rate, RATE)?;
        // Latencies count from the first or last sound that is within 30 dB of the loudest.
        let floor = samples.iter().fold(0.0, |top, sample| sample.abs().max(top)) / 32.0;
        let start = samples.iter().position(|sample| sample.abs() > floor).unwrap_or(0);
        let end = samples.iter().rposition(|sample| sample.abs() > floor).unwrap_or(0);
        let place = |sample: usize| (sample * RATE as usize / said.sample_rate as usize).clamp(start, end) - start;
        Ok(Clip {
            words: said.words.iter().map(|&(byte, sample)| (byte, place(sample))).collect(),
            samples: samples[start..end].into(),
        })
    })
}
