//! Plays scripted callers at any Realtime server, and checks that the right functions get the right values.
//!
//! `scenario` reads the scripts, and `caller` plays one while `progress` makes a `transcript` of the events. `score`
//! marks that, with `evidence` to tell what was invented, and `report` shows the marks.

mod caller;
mod evidence;
mod numbers;
mod progress;
mod report;
mod scenario;
mod score;
#[cfg(test)]
mod tests;
mod transcript;

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::client::{Line, Server};
use report::Outcome;
pub use report::Report;
pub use scenario::Scenario;
use scenario::Script;
use score::Score;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The server detects turns, and speaks its replies.
    RealTime,
    /// Each line's speech is sent at once and committed, and replies are text.
    Quick,
    Typed,
}

pub struct Settings {
    pub server: Server,
    pub mode: Mode,
    pub line: Line,
    /// The type of turn detection, in real time.
    pub detection: String,
    /// For each response.
    pub timeout: Duration,
}

/// One call, ready to be played.
pub struct Case<'a> {
    pub file: &'a str,
    /// In its file, from 1.
    pub number: usize,
    pub scenario: &'a Scenario,
    pub script: &'a Script,
    /// Each of the caller's lines, unless they are typed.
    pub speech: Vec<Vec<f32>>,
}

impl Case<'_> {
    pub async fn play(&self, settings: &Settings) -> Outcome {
        let start = Instant::now();
        let (transcript, ending) = caller::play(self, settings).await;
        let score = Score::new(self.scenario, self.script, &transcript);
        Outcome {
            file: self.file.into(),
            number: self.number,
            about: self.script.about.clone(),
            passed: ending.is_ok() && score.passes(),
            error: ending.err().map(|error| format!("{error:#}")),
            seconds: super::rounded(start.elapsed().as_secs_f64(), 1),
            wanted: self.script.wanted.clone(),
            score,
            transcript,
        }
    }
}
