//! Many callers in real time, and the search for the most that a server holds.

mod caller;
mod page;
mod report;

use std::cell::RefCell;
use std::num::{NonZeroU16, NonZeroU32};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::Detection;
use crate::client::Server;
use crate::media::Picture;
use caller::Caller;
pub use page::render;
pub use report::Report;
use report::{Log, Run};

pub use super::script::OPEN_QUESTIONS;

#[derive(Clone, clap::Args, Serialize)]
pub struct Settings {
    /// Callers who ask, hear the answer out, and ask again
    #[arg(long, alias = "max-concurrency", default_value_t = 1)]
    pub callers: u16,
    /// Further sessions that only stream a quiet room
    #[arg(long, default_value_t = 0)]
    pub listeners: u16,
    /// The callers arrive evenly over this many seconds
    #[arg(long, default_value_t = 15, value_name = "SECONDS")]
    pub ramp: u16,
    /// How long they all go on asking after that
    #[arg(long, default_value = "60")]
    pub seconds: NonZeroU32,
    /// From the end of an answer to the next question
    #[arg(long, default_value_t = 1000)]
    pub pause_ms: u32,
    /// The length that answers are cut to
    #[arg(long, default_value = "40")]
    pub max_tokens: NonZeroU16,
    /// What ends a turn
    #[arg(long, value_enum, default_value = "server_vad")]
    pub detection: Detection,
    /// The percentage of answers that the next question interrupts
    #[arg(long, default_value_t = 0, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    pub barge_ins: u8,
    /// The goal for the 90th percentile of the time from the end of speech to the first sound
    #[arg(long, default_value_t = 2000)]
    pub goal_ms: u32,
    /// The goal for the 90th percentile of an answer's longest stall
    #[arg(long, default_value_t = 250)]
    pub stall_ms: u32,
    /// Starting from --callers, find the most that meet both goals
    #[arg(long)]
    pub search: bool,
    /// Where a search gives up
    #[arg(long, default_value = "256")]
    pub max_callers: NonZeroU16,
}

pub struct Plan {
    pub has_random_weights: bool,
    pub server: Server,
    pub settings: Settings,
    pub questions: Vec<Vec<f32>>,
    /// Each caller's camera shows these in a loop.
    pub frames: Vec<Picture>,
}

pub async fn run(plan: &Plan) -> Report {
    let (mut runs, mut next) = (Vec::<Run>::new(), Some(plan.settings.callers));
    while let Some(callers) = next {
        runs.push(hold(plan, callers).await);
        let tried: Vec<_> = runs.iter().map(|run| (run.callers, run.meets_goals)).collect();
        next = next_level(&tried, plan.settings.max_callers.get()).filter(|_| plan.settings.search);
    }
    Report::new(plan, runs)
}

/// Doubles until the goals are missed, and then halves the gap.
fn next_level(tried: &[(u16, bool)], most: u16) -> Option<u16> {
    let levels = |met: bool| tried.iter().filter(move |(_, own)| *own == met).map(|(callers, _)| *callers);
    let held = levels(true).max().unwrap_or(0);
    let next = levels(false).min().map_or(held.saturating_mul(2).min(most), |missed| held.midpoint(missed));
    (next > held).then_some(next)
}

async fn hold(plan: &Plan, callers: u16) -> Run {
    let Settings { listeners, ramp, seconds, .. } = plan.settings;
    let (start, ramp, log) = (Instant::now(), Duration::from_secs(ramp.into()), RefCell::new(Log::default()));
    let end = start + ramp + Duration::from_secs(seconds.get().into());
    let arrival = |index: u16, count: u16| start + ramp * u32::from(index) / u32::from(count);
    let caller = |number: u16| Caller { plan, number, start, end, log: &log };
    let talking = join_all((0..callers).map(|number| caller(number).converse(arrival(number, callers))));
    let listening = join_all((0..listeners).map(|number| caller(number).listen(arrival(number, listeners))));
    tokio::select! {
        _ = async { tokio::join!(talking, listening) } => {}
        () = show_progress(callers, start, end, &log) => {}
    }
    let run = Run::new(callers, &plan.settings, log.take());
    if plan.settings.search {
        eprintln!("{callers} callers {} the goals", if run.meets_goals { "meet" } else { "miss" });
    }
    run
}

/// A bar on a terminal, and otherwise a line every ten seconds.
async fn show_progress(callers: u16, start: Instant, end: Instant, log: &RefCell<Log>) {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} s  {msg}").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new((end - start).as_secs()).with_style(style);
    for second in 1.. {
        tokio::time::sleep_until((start + Duration::from_secs(second)).into()).await;
        let message = format!("{callers} callers: {}", log.borrow());
        if bar.is_hidden() && second.is_multiple_of(10) {
            eprintln!("{second} s, {message}");
        }
        bar.set_position(second);
        bar.set_message(message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_any_capacity_in_a_few_runs() {
        for capacity in 0..=70 {
            let mut tried = vec![(4, 4 <= capacity)];
            while let Some(callers) = next_level(&tried, 50) {
                tried.push((callers, callers <= capacity));
            }
            let held = tried.iter().filter(|(_, met)| *met).map(|(callers, _)| *callers).max().unwrap_or(0);
            assert!(held == capacity.min(50) && tried.len() <= 10, "{tried:?}");
        }
    }
}
