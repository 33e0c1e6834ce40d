//! How long a caller waits for the first sound of an answer.

use std::cell::Cell;
use std::fmt;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::json;

use super::{Detection, Spread, ms};
use crate::client::{Answer, Server};

pub use super::script::QUESTIONS;

/// The same on every server, so that they write comparable replies.
const INSTRUCTIONS: &str = "You are a helpful voice assistant. Answer in one or two short, plain sentences.";
const MAX_TOKENS: usize = 48;

pub struct Plan {
    pub server: Server,
    pub questions: Vec<Vec<f32>>,
    /// For each caller.
    pub turns: usize,
    pub callers: usize,
    pub detection: Detection,
}

#[derive(Serialize)]
pub struct Report {
    measured_from: &'static str,
    random_weights: bool,
    callers: usize,
    first_audio_ms: Spread,
    first_sound_ms: Spread,
    /// For each reply, how long playback ran dry in all.
    gaps_ms: Spread,
    turns: Vec<Turn>,
}

#[derive(Serialize)]
struct Turn {
    heard: String,
    reply: String,
    first_audio_ms: Option<f64>,
    first_sound_ms: Option<f64>,
    gaps_ms: f64,
}

/// Each turn is a session of its own, so none gains from the one before.
pub async fn run(plan: &Plan) -> Result<Report> {
    let is_random = &Cell::new(false);
    let caller = |caller: usize| async move {
        let mut turns = Vec::new();
        for question in plan.questions.iter().cycle().skip(caller).take(plan.turns) {
            let transcription = json!({"input": {"transcription": {"model": "whisper-1"}}});
            let session =
                json!({"instructions": INSTRUCTIONS, "max_output_tokens": MAX_TOKENS, "audio": transcription});
            let mut connection = plan.server.connect(session, plan.detection.wire()).await?;
            is_random.set(connection.has_random_weights);
            let Answer { heard, text: reply, asked, player, .. } =
                connection.ask_in_real_time(question, plan.detection == Detection::Commit).await?;
            let [first_audio_ms, first_sound_ms] =
                [player.first_audio, player.first_sound].map(|at| Some(ms(at? - asked)));
            turns.push(Turn { heard, reply, first_audio_ms, first_sound_ms, gaps_ms: ms(player.stalled) });
        }
        anyhow::Ok(turns)
    };
    let turns: Vec<Turn> = try_join_all((0..plan.callers).map(caller)).await?.into_iter().flatten().collect();
    let spread = |figure: fn(&Turn) -> Option<f64>| {
        Spread::of(turns.iter().filter_map(figure)).context("no reply had any sound")
    };
    Ok(Report {
        measured_from: if plan.detection == Detection::Commit { "commit" } else { "end of speech" },
        random_weights: is_random.get(),
        callers: plan.callers,
        first_audio_ms: spread(|turn| turn.first_audio_ms)?,
        first_sound_ms: spread(|turn| turn.first_sound_ms)?,
        gaps_ms: spread(|turn| Some(turn.gaps_ms))?,
        turns,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (turns, from) = (self.turns.len(), self.measured_from);
        if self.random_weights {
            writeln!(f, "The server has random weights.")?;
        }
        writeln!(f, "{turns} turns, {} at a time; {} had no sound", self.callers, turns - self.first_sound_ms.count)?;
        writeln!(f, "{from} to first audio: {}", self.first_audio_ms)?;
        writeln!(f, "{from} to first sound: {}", self.first_sound_ms)?;
        write!(f, "gaps in playback: {}", self.gaps_ms)
    }
}
