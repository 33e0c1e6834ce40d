//! When a pass may start: not while audio comes much faster than it is spoken, and at most half of the time.

use std::time::{Duration, Instant};

use crate::media::MODEL_RATE;

/// Audio counts for half its length, so a caller who has sent a burst catches up again.
const FAST_RATE: f64 = 2.0 * MODEL_RATE as f64;
/// A lead that large packets or the network can explain.
const USUAL_LEAD: Duration = Duration::from_secs(1);
const LONGEST_LEAD: Duration = Duration::from_secs(4);
/// A pass that took longer than this was mostly waiting for other work.
const LONGEST_REST: Duration = Duration::from_secs(2);

pub struct Pace {
    position: u64,
    /// When the audio so far would have come, at twice the speed of speech.
    caught_up: Instant,
    rested: Instant,
}

impl Pace {
    pub fn new(position: u64, now: Instant) -> Self {
        Self { position, caught_up: now, rested: now }
    }

    pub fn handle_audio(&mut self, position: u64, now: Instant) {
        let samples = position.saturating_sub(std::mem::replace(&mut self.position, position));
        let caught_up = self.caught_up.max(now) + Duration::from_secs_f64(samples as f64 / FAST_RATE);
        self.caught_up = caught_up.min(now + LONGEST_LEAD);
    }

    pub fn handle_pass(&mut self, started: Instant, now: Instant) {
        self.rested = (self.rested.max(started) + 2 * (now - started)).min(now + LONGEST_REST);
    }

    /// From when the audio counts as live, if no more comes.
    pub fn live_from(&self) -> Instant {
        self.caught_up.checked_sub(USUAL_LEAD).unwrap_or(self.caught_up)
    }

    pub fn next_pass(&self) -> Instant {
        self.live_from().max(self.rested)
    }
}
