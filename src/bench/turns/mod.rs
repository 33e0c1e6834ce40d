//! Plays pauses, interruptions, backchannels, noise and echo at a server, and reports how it takes turns.
//!
//! Takeovers and latencies are those of Full-Duplex-Bench (<https://arxiv.org/abs/2503.04721>, <https://arxiv.org/abs/2507.23159>).

pub mod folder;
mod report;
mod scene;
mod sounds;
mod trial;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::Narrate;
use crate::client::{Line, Server};
use report::Report;
use scene::Script;
pub use scene::{Recording, Scene};

pub struct Plan {
    pub server: Server,
    pub line: Line,
    pub turn_detection: Value,
    pub scenes: Vec<Scene>,
    /// If there are any, they stand in for the scenes' own sounds.
    pub recordings: Vec<Recording>,
    pub trials: usize,
    pub callers: usize,
    pub seed: u64,
}

pub async fn run(plan: &Plan, narrate: Narrate<'_>) -> Result<Report> {
    // All the speech is made first, so that making it takes no time from a server on the same machine.
    let mut scripts = Vec::new();
    for (&scene, index) in plan.scenes.iter().flat_map(|scene| (0..plan.trials).map(move |index| (scene, index))) {
        scripts.push(Script::new(scene, index, plan.seed, &plan.recordings, narrate)?);
    }
    let play = |script| trial::play(script, &plan.server, plan.line, &plan.turn_detection);
    let outcomes: Vec<_> = stream::iter(scripts).map(play).buffered(plan.callers).try_collect().await?;
    Ok(Report::new(&plan.scenes, outcomes.into_iter().flatten().collect()))
}
