//! What a load test found. A failed turn stays in every percentile, as one that took for ever.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::{Plan, Settings};

/// A packet that leaves later than this means that the driver, not the server, is short of time.
const LATE: Duration = Duration::from_millis(20);

#[derive(Default, Serialize)]
pub struct Turn {
    pub caller: u16,
    /// When the question ended, from the start of the run.
    pub at_s: f64,
    pub first_sound_ms: Option<f64>,
    pub longest_stall_ms: Option<f64>,
    /// If the question interrupted an answer, how long that played on.
    pub stop_ms: Option<f64>,
    pub answer_s: Option<f64>,
    pub answer_tokens: Option<u64>,
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct Log {
    pub turns: Vec<Turn>,
    pub lost_listeners: Vec<String>,
    packets: u64,
    late_packets: u64,
}

#[derive(Serialize)]
pub struct Report {
    /// Goes up if a field is ever removed or changes its meaning.
    format: u32,
    url: String,
    pub settings: Settings,
    has_video: bool,
    random_weights: bool,
    /// The most callers with which a run met the goals.
    callers_held: u16,
    pub runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Run {
    pub callers: u16,
    pub meets_goals: bool,
    pub first_sound_ms: Percentiles,
    longest_stall_ms: Percentiles,
    stop_ms: Percentiles,
    mean_answer_s: Option<f64>,
    mean_answer_tokens: Option<f64>,
    failed_turns: usize,
    lost_listeners: usize,
    /// How often each cause ended a turn or a listener.
    failures: BTreeMap<String, usize>,
    late_packet_share: f64,
    pub turns: Vec<Turn>,
}

/// By nearest rank. `None` where that rank is a failure, or there are no values.
#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    count: usize,
    pub median: Option<f64>,
    pub p90: Option<f64>,
    max: Option<f64>,
}

impl Percentiles {
    fn of(values: impl Iterator<Item = Option<f64>>) -> Self {
        let mut sorted: Vec<f64> = values.map(|value| value.unwrap_or(f64::INFINITY)).collect();
        sorted.sort_by(f64::total_cmp);
        let at = |percent| crate::bench::nearest_rank(&sorted, percent);
        let [median, p90, max] = [50, 90, 100].map(|percent| at(percent).filter(|value| value.is_finite()));
        Self { count: sorted.len(), median, p90, max }
    }
}

impl Log {
    pub fn count_packet(&mut self, lateness: Duration) {
        self.packets += 1;
        self.late_packets += u64::from(lateness > LATE);
    }
}

impl Run {
    pub fn new(callers: u16, goals: &Settings, log: Log) -> Self {
        let Log { mut turns, lost_listeners, packets, late_packets } = log;
        turns.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
        // An answer during the ramp had the server partly to itself.
        let judged = || turns.iter().filter(|turn| turn.at_s >= goals.ramp.into() || turn.failure.is_some());
        let first_sound_ms = Percentiles::of(judged().map(|turn| turn.first_sound_ms));
        let longest_stall_ms = Percentiles::of(judged().map(|turn| turn.longest_stall_ms));
        let meets = |figure: &Percentiles, goal: u32| callers == 0 || figure.p90.is_some_and(|p90| p90 <= goal.into());
        let mean = |values: Vec<f64>| (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
        let mut failures = BTreeMap::new();
        for cause in turns.iter().filter_map(|turn| turn.failure.as_ref()).chain(&lost_listeners) {
            *failures.entry(cause.clone()).or_default() += 1;
        }
        Self {
            callers,
            meets_goals: meets(&first_sound_ms, goals.goal_ms)
                && meets(&longest_stall_ms, goals.stall_ms)
                && failures.is_empty(),
            first_sound_ms,
            longest_stall_ms,
            stop_ms: Percentiles::of(turns.iter().map(|turn| turn.stop_ms).filter(Option::is_some)),
            mean_answer_s: mean(turns.iter().filter_map(|turn| turn.answer_s).collect()),
            mean_answer_tokens: mean(turns.iter().filter_map(|turn| Some(turn.answer_tokens? as f64)).collect()),
            failed_turns: turns.iter().filter(|turn| turn.failure.is_some()).count(),
            lost_listeners: lost_listeners.len(),
            failures,
            late_packet_share: late_packets as f64 / packets.max(1) as f64,
            turns,
        }
    }
}

impl Report {
    pub fn new(plan: &Plan, mut runs: Vec<Run>) -> Self {
        runs.sort_by_key(|run| run.callers);
        Self {
            format: 1,
            url: plan.server.public_url(),
            settings: plan.settings.clone(),
            has_video: !plan.frames.is_empty(),
            random_weights: plan.has_random_weights,
            callers_held: runs.iter().filter(|run| run.meets_goals).map(|run| run.callers).max().unwrap_or(0),
            runs,
        }
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [median, p90, max] =
            [self.median, self.p90, self.max].map(|value| value.map_or("failed".into(), |ms| format!("{ms:.0} ms")));
        write!(f, "median {median}, p90 {p90}, worst {max}")
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let failed = self.turns.iter().filter(|turn| turn.failure.is_some()).count();
        write!(f, "{} turns, {failed} failed", self.turns.len())?;
        if self.turns.len() > failed {
            write!(f, "; first sound {}", Percentiles::of(self.turns.iter().map(|turn| turn.first_sound_ms)))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Settings { listeners, goal_ms, stall_ms, search, .. } = self.settings;
        if self.random_weights {
            writeln!(f, "The server has random weights.")?;
        }
        for run in &self.runs {
            writeln!(
                f,
                "{} callers and {listeners} listeners: {} turns, {} failed",
                run.callers,
                run.turns.len(),
                run.failed_turns
            )?;
            let figures = [
                ("end of speech to first sound", &run.first_sound_ms),
                ("an answer's longest stall", &run.longest_stall_ms),
                ("barge-in to silence", &run.stop_ms),
            ];
            for (name, figure) in figures.into_iter().filter(|(_, figure)| figure.count > 0) {
                writeln!(f, "  {name}: {figure}")?;
            }
            for (cause, count) in &run.failures {
                writeln!(f, "  {count} times: {}", cause.replace(char::is_control, " "))?;
            }
            if run.late_packet_share > 0.05 {
                writeln!(
                    f,
                    "  the driver sent {:.0}% of its packets late; give it more CPU",
                    100.0 * run.late_packet_share
                )?;
            }
        }
        let goals = format!("the goals (p90 first sound {goal_ms} ms, p90 stall {stall_ms} ms)");
        match (search, self.runs.iter().all(|run| run.meets_goals)) {
            (true, true) => write!(f, "At least {} callers met {goals}.", self.callers_held),
            (true, false) => write!(f, "At most {} callers met {goals}.", self.callers_held),
            (false, has_met) => write!(f, "It {} {goals}.", if has_met { "met" } else { "missed" }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_count_as_the_slowest_turns() {
        let with_failures = |failed: usize| Percentiles::of((1..=20).map(|n| (n > failed).then_some(n as f64)));
        assert_eq!(with_failures(0), Percentiles { count: 20, median: Some(10.0), p90: Some(18.0), max: Some(20.0) });
        assert_eq!(with_failures(2), Percentiles { count: 20, median: Some(12.0), p90: Some(20.0), max: None });
        assert_eq!((with_failures(3).p90, Percentiles::of([].into_iter()).median), (None, None));
    }
}
