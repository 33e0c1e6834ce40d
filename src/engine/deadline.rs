//! When a job's next result is due at one stage.
//!
//! The last stage knows how much the caller has in hand. Each stage tells the one before it its own deadline, put back
//! by the speech that it is still holding.

use std::time::{Duration, Instant};

use super::priority::{Class, Priority};

/// The next audio is due this long before the caller's playback would run dry.
const PLAYBACK_MARGIN: Duration = Duration::from_millis(300);
/// A stage that holds this much speech is sent no more.
const MAX_BACKLOG: Duration = Duration::from_secs(30);

/// What the scheduler decides of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub class: Class,
    pub is_speculative: bool,
    /// When it was first submitted, or hastened.
    pub since: Instant,
    /// How long its first result may take, or each result of a stream.
    pub allowance: Duration,
    pub is_periodic: bool,
}

impl Timing {
    pub fn is_awaited(&self) -> bool {
        self.class != Class::Background && !self.is_speculative
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Due {
    pub at: Instant,
    /// The session has been sent some of the result.
    pub has_begun: bool,
    /// Nothing more is wanted for now.
    pub is_held: bool,
}

impl Due {
    /// Whether the difference is worth a message.
    pub fn differs(&self, other: &Self) -> bool {
        let gap = self.at.max(other.at) - self.at.min(other.at);
        gap > Duration::from_millis(20) || (self.has_begun, self.is_held) != (other.has_begun, other.is_held)
    }
}

pub struct Deadline {
    timing: Timing,
    /// At the last stage: when the caller will have had all that was sent, and how long before that more is due.
    runs_dry: Option<(Instant, Duration)>,
    /// At any other.
    downstream: Option<Due>,
    /// Of the unit of a stream that is being worked on.
    unit_due: Option<Instant>,
}

impl Deadline {
    pub fn new(timing: Timing) -> Self {
        Self { timing, runs_dry: None, downstream: None, unit_due: None }
    }

    pub fn timing(&self) -> &Timing {
        &self.timing
    }

    pub fn due(&self) -> Due {
        self.downstream.unwrap_or_else(|| {
            let first = self.unit_due.unwrap_or(self.timing.since + self.timing.allowance);
            let at = self.runs_dry.map_or(first, |(dry, margin)| dry.checked_sub(margin).unwrap_or(dry));
            Due {
                at,
                has_begun: self.runs_dry.is_some(),
                is_held: self.timing.is_speculative && self.runs_dry.is_some(),
            }
        })
    }

    /// For the stage before one that holds this much speech.
    pub fn upstream(&self, backlog: Duration) -> Due {
        let own = self.due();
        Due { at: own.at + backlog, is_held: own.is_held || backlog > MAX_BACKLOG, ..own }
    }

    pub fn priority(&self, used: Duration) -> Priority {
        let Due { at, has_begun, .. } = self.due();
        Priority::new(self.timing.class, at, self.timing.is_speculative, has_begun, used)
    }

    /// As its caller sees it: being put back in the queue excuses nothing.
    pub fn is_late(&self, now: Instant) -> bool {
        self.timing.is_awaited() && now > self.due().at
    }

    pub fn has_run_dry(&self, now: Instant) -> bool {
        self.timing.is_awaited() && self.runs_dry.is_some_and(|(dry, _)| dry < now)
    }

    pub fn follow(&mut self, downstream: Due) {
        self.downstream = Some(downstream);
    }

    pub fn hasten(&mut self, timing: Timing) {
        if let Some((dry, _)) = &mut self.runs_dry {
            *dry = timing.since + dry.saturating_duration_since(self.timing.since);
        }
        self.timing = timing;
    }

    /// Work starts on an input that came at this time. A stream gains nothing by coming in bursts, or by stalling.
    pub fn begin_unit(&mut self, arrived: Instant) {
        if self.timing.is_periodic {
            self.unit_due = Some(self.unit_due.map_or(arrived, |last| last.max(arrived)) + self.timing.allowance);
        }
    }

    /// The session has been sent this much more. Gives the time by which the caller will have had it.
    pub fn deliver(&mut self, length: Duration, is_audio: bool, now: Instant) -> Instant {
        // A speculative reply is not being played, so it is counted from its start.
        let earliest = if self.timing.is_speculative { self.timing.since } else { now };
        let dry = self.runs_dry.map_or(earliest, |(dry, _)| dry.max(earliest)) + length;
        self.runs_dry = Some((dry, if is_audio { PLAYBACK_MARGIN } else { Duration::ZERO }));
        dry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn timing(since: Instant) -> Timing {
        Timing { class: Class::Live, is_speculative: false, since, allowance: 500 * MS, is_periodic: false }
    }

    #[test]
    fn each_stage_is_due_later_by_the_speech_that_those_after_it_hold() {
        let now = Instant::now();
        let [mut talker, mut vocoder] = [(); 2].map(|()| Deadline::new(timing(now)));
        assert_eq!([talker.due().at, vocoder.due().at], [now + 500 * MS; 2]);
        vocoder.deliver(2000 * MS, true, now + 100 * MS);
        talker.follow(vocoder.upstream(700 * MS));
        let all = [vocoder.due(), talker.due(), talker.upstream(1000 * MS)];
        assert_eq!(all.map(|due| (due.at - now).as_millis()), [1800, 2500, 3500]);
        assert!(!vocoder.is_late(now + 1800 * MS) && vocoder.is_late(now + 1801 * MS));
        assert!(!vocoder.has_run_dry(now + 2100 * MS) && vocoder.has_run_dry(now + 2101 * MS));
        assert!(!talker.upstream(MAX_BACKLOG).is_held && talker.upstream(MAX_BACKLOG + MS).is_held);
    }

    #[test]
    fn a_speculation_is_held_at_every_stage_from_its_first_sound_until_it_is_wanted() {
        let now = Instant::now();
        let mut vocoder = Deadline::new(Timing { is_speculative: true, ..timing(now) });
        assert!(!vocoder.due().is_held);
        vocoder.deliver(400 * MS, true, now + 200 * MS);
        assert!(vocoder.due().is_held && vocoder.upstream(MS).is_held && !vocoder.is_late(now + 9000 * MS));
        vocoder.hasten(timing(now + 2000 * MS));
        assert_eq!(vocoder.due(), Due { at: now + 2100 * MS, has_begun: true, is_held: false });
    }

    #[test]
    fn a_stream_is_due_once_in_each_period_however_its_units_come() {
        let now = Instant::now();
        let mut stream = Deadline::new(Timing { allowance: 80 * MS, is_periodic: true, ..timing(now) });
        let dues = [0, 80, 100, 100, 100, 1000].map(|arrived| {
            stream.begin_unit(now + arrived * MS);
            (stream.due().at - now).as_millis()
        });
        assert_eq!(dues, [80, 160, 240, 320, 400, 1080]);
    }
}
