//! `antiphon bench thinker`, `hearing`, `streams`, `speech`, `duplex` and `codec`: one model's speed on this machine, with no server.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::bench::Spread;
use crate::config::Config;
use crate::engine::{
    CodecTrial, Delivery, Engine, Job, Machine, Opening, ThinkerTrial, Utterance, time_conversations, time_job,
    time_streams,
};
use crate::media::{MODEL_RATE, Picture, read_audio, wav_bytes};
use crate::models::mimi;
use crate::session::window;

#[derive(clap::Subcommand)]
pub enum Command {
    /// How fast the thinker prefills and decodes on this machine
    Thinker {
        /// Tokens to prefill
        #[arg(long, default_value = "128")]
        prompt: NonZeroUsize,
        /// Tokens to decode, for each sequence
        #[arg(long, default_value = "64")]
        reply: NonZeroUsize,
        /// Sequences to decode at once
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=512))]
        batch: u16,
        #[command(flatten)]
        trial: Trial,
    },
    /// How long this machine takes to transcribe a recording
    Hearing {
        file: PathBuf,
        #[command(flatten)]
        trial: Trial,
    },
    /// Whether this machine keeps up with streams that each bring a recording to transcribe in every period
    Streams {
        file: PathBuf,
        /// Streams at once
        #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=4096))]
        streams: u32,
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=60_000))]
        period_ms: u32,
        #[command(flatten)]
        trial: Trial,
    },
    /// How soon and how fast this machine speaks a text, as it would a reply
    Speech {
        text: String,
        #[command(flatten)]
        trial: Trial,
    },
    /// Whether this machine keeps up with conversations with a full-duplex model, which each hear a recording
    Duplex {
        file: PathBuf,
        /// Conversations at once
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
        sessions: u32,
        /// How long each lasts
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=3600))]
        seconds: u32,
        /// A picture that comes with every unit, for a model that watches
        #[arg(long, value_name = "FILE")]
        picture: Option<PathBuf>,
        #[command(flatten)]
        trial: Trial,
    },
    /// How fast Mimi streams a recording to its codes and back on this machine
    Codec {
        file: PathBuf,
        /// Streams at once
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=512))]
        streams: u16,
        /// A hub id or folder with the published Mimi as its model.safetensors
        #[arg(long, default_value = "kyutai/mimi")]
        model: String,
        /// Write what comes back to this WAV file
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        trial: Trial,
    },
}

#[derive(clap::Args)]
pub struct Trial {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The figures are the medians of this many rounds
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// Make each model from its config.json alone, with no large download
    #[arg(long)]
    random_weights: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::Thinker { trial, .. }
    | Command::Hearing { trial, .. }
    | Command::Streams { trial, .. }
    | Command::Duplex { trial, .. }
    | Command::Codec { trial, .. }
    | Command::Speech { trial, .. }) = &command;
    let (mut config, rounds, as_json) = (Config::load(trial.config.as_deref())?, trial.rounds.get(), trial.json);
    Machine::suit(&mut config);
    config.sight.enabled = false;
    config.compute.random_weights |= trial.random_weights;
    let is_random = config.compute.random_weights;
    let ms = |duration: Duration| duration.as_secs_f64() * 1000.0;
    let (mut figures, mut line): (Value, _) = match command {
        Command::Thinker { prompt, reply, batch, .. } => {
            let speed = ThinkerTrial { prompt, reply, batch: batch.into(), rounds }.run(config)?;
            let (prefill, decode) = (median(speed.prefill), median(speed.decode));
            (
                json!({"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}),
                format!("prefill {prefill:.1} tokens/s, decode {decode:.1} tokens/s"),
            )
        }
        Command::Hearing { file, .. } => {
            config.thinker.enabled = false;
            let job = Job::Hear(utterance(&file)?);
            let laps = time_job(&Engine::start(&config)?, &job, rounds).await?;
            let took = median(laps.iter().map(|lap| ms(lap.total)));
            (json!({"transcript_ms": took}), format!("transcribed in {took:.0} ms"))
        }
        Command::Streams { file, streams, period_ms, .. } => {
            let (unit, period) = (utterance(&file)?, Duration::from_millis(period_ms.into()));
            config.thinker.enabled = false;
            (config.server.max_sessions, config.server.max_talking) = (streams as usize, streams as usize);
            let took = time_streams(&Engine::start(&config)?, &unit, period, streams, rounds.try_into()?).await?;
            let (late, usual) =
                (took.iter().filter(|took| **took > period).count(), median(took.iter().copied().map(ms)));
            (
                json!({"unit_ms": usual, "units": took.len(), "late_units": late}),
                format!("a unit is transcribed in {usual:.0} ms, and {late} of {} were late", took.len()),
            )
        }
        Command::Duplex { file, sessions, seconds, picture, .. } => {
            let (sound, count) = (read_audio(&file, MODEL_RATE)?, sessions as usize);
            ensure!(!sound.is_empty(), "{} holds no sound", file.display());
            (config.server.max_sessions, config.server.max_talking) = (count, count);
            config.thinker.batch = NonZeroUsize::try_from(count)?;
            config.sight.enabled = picture.is_some();
            let engine = Engine::start(&config)?;
            let period = engine.capabilities().duplex.context("thinker.model is not a full-duplex model")?.period;
            let frame = |path: PathBuf| {
                ensure!(engine.capabilities().max_pictures > 0, "thinker.model does not watch");
                let read = || {
                    anyhow::Ok(
                        Picture::open(std::fs::read(&path)?)?.framed(engine.capabilities().framing.with_slices(1))?,
                    )
                };
                read().with_context(|| format!("cannot read {}", path.display()))
            };
            let (picture, frames) =
                (picture.map(frame).transpose()?, (1000 * seconds).div_ceil(period.as_millis() as u32));
            let opening = Opening {
                instructions: config.session.instructions,
                window: window(Default::default()),
                ..Opening::default()
            };
            let took =
                time_conversations(&engine, (&opening, period), (&sound, picture.as_ref()), [sessions, frames]).await?;
            let (late, usual) =
                (took.iter().filter(|own| **own > period).count(), median(took.iter().copied().map(ms)));
            let slowest = took.iter().copied().map(ms).fold(0.0, f64::max);
            (
                json!({"frame_ms": usual, "slowest_frame_ms": slowest, "frames": took.len(), "late_frames": late}),
                format!(
                    "a frame takes {usual:.1} ms, the slowest took {slowest:.1}, and {late} of {} were late",
                    took.len()
                ),
            )
        }
        Command::Codec { file, streams, model, output, .. } => {
            let trial = CodecTrial { model, samples: read_audio(&file, mimi::RATE)?, streams: streams.into(), rounds };
            let (took, sound) = trial.run(&config)?;
            if let Some(path) = output {
                std::fs::write(&path, wav_bytes(&sound, mimi::RATE))
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            let usual = median(took.into_iter().map(ms));
            (json!({"frame_ms": usual}), format!("80 ms of every stream go both ways in {usual:.1} ms"))
        }
        Command::Speech { text, .. } => {
            let engine = Engine::start(&config)?;
            let rate = f64::from(engine.capabilities().voices.first().context("this config has no voice")?.sample_rate);
            let laps = time_job(&engine, &Job::Say(text, Some(Delivery { voice: 0, speed: 1.0 })), rounds).await?;
            let firsts: Option<Vec<_>> = laps.iter().map(|lap| lap.first_audio.map(ms)).collect();
            let first = median(firsts.context("the text has nothing that can be spoken")?);
            let pace = median(laps.iter().map(|lap| lap.samples as f64 / rate / lap.total.as_secs_f64()));
            (
                json!({"first_chunk_ms": first, "speech_s_per_s": pace}),
                format!("first chunk after {first:.0} ms, {pace:.1} s of speech a second"),
            )
        }
    };
    if is_random {
        figures["random_weights"] = true.into();
        line += ", with random weights";
    }
    println!("{}", if as_json { figures.to_string() } else { line });
    Ok(())
}

fn utterance(file: &Path) -> Result<Utterance> {
    Ok(Utterance { samples: read_audio(file, MODEL_RATE)?.into(), ..Utterance::default() })
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Spread::of(values).map_or(0.0, |spread| spread.median)
}
