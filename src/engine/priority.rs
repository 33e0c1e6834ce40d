//! Which work goes first: the earliest deadline, with lower classes held back but never starved.

use std::time::{Duration, Instant};

/// A session may have this much of a worker's recent time before it yields to the others. That is enough for an
/// ordinary turn, so those finish in order.
const FAIR_SHARE: Duration = Duration::from_millis(600);
/// Only live work that is due later than this gives way to anything else.
const SOON: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A turn of a call.
    Live,
    /// Uploads, text, and whatever comes over plain HTTP.
    Bulk,
    /// Nobody is waiting for it.
    Background,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Priority {
    pub class: Class,
    pub due: Instant,
    /// It is never treated as due in less than this.
    floor: Option<Duration>,
    /// It is live, and its caller has had nothing of it yet.
    pub is_urgent: bool,
}

impl Priority {
    /// `used` is how much of the worker's recent time its session has had.
    pub fn new(class: Class, due: Instant, is_speculative: bool, has_begun: bool, used: Duration) -> Self {
        // Within a class, the session that has had the least goes first.
        let behind_others = used / 50;
        let floor = match class {
            Class::Live if used > FAIR_SHARE => Some(SOON + behind_others),
            Class::Live => is_speculative.then_some(SOON),
            Class::Bulk => Some(SOON * 5 / 4 + behind_others),
            Class::Background => Some(SOON * 2 + behind_others),
        };
        Self { class, due, floor, is_urgent: class == Class::Live && !has_begun }
    }

    /// The least goes first.
    pub fn rank(&self, now: Instant) -> (Instant, Instant) {
        (self.floor.map_or(self.due, |floor| self.due.max(now + floor)), self.due)
    }
}

/// Keeps a tenth of a device for overdue bulk work, and a twentieth for overdue background work.
#[derive(Default)]
pub struct Shares {
    /// By class, when it may next go ahead of its rank.
    next_turn: [Option<Instant>; 3],
}

impl Shares {
    pub fn is_starved(&self, priority: &Priority, now: Instant) -> bool {
        priority.class != Class::Live && priority.due < now && self.next_turn[priority.class as usize] <= Some(now)
    }

    /// The least goes first.
    pub fn rank(&self, priority: &Priority, now: Instant) -> (bool, (Instant, Instant)) {
        (!self.is_starved(priority, now), priority.rank(now))
    }

    pub fn charge(&mut self, class: Class, took: Duration, now: Instant) {
        self.next_turn[class as usize] = Some(now + took * if class == Class::Bulk { 9 } else { 19 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    #[test]
    fn live_work_goes_first_and_the_other_classes_keep_their_shares() {
        let (start, mut shares, mut steps) = (Instant::now(), Shares::default(), [0; 3]);
        let all = [Class::Background, Class::Bulk, Class::Live];
        let all = all.map(|class| Priority::new(class, start, false, false, Duration::ZERO));
        for now in (1..=1000).map(|step| start + STEP * step) {
            let first = all.iter().min_by_key(|priority| shares.rank(priority, now)).unwrap();
            shares.charge(first.class, STEP, now + STEP);
            steps[first.class as usize] += 1;
        }
        assert_eq!(steps, [850, 100, 50]);
    }

    #[test]
    fn a_session_past_its_share_yields_to_other_callers_but_not_to_uploads() {
        let now = Instant::now();
        let rank = |class, due, used| Priority::new(class, due, false, false, Duration::from_millis(used)).rank(now);
        let later = now + Duration::from_millis(499);
        assert!(rank(Class::Live, now, 500) < rank(Class::Live, later, 0));
        assert!(rank(Class::Live, later, 0) < rank(Class::Live, now, 700));
        assert!(rank(Class::Live, now, 700) < rank(Class::Live, now, 3000));
        assert!(rank(Class::Live, now, 3000) < rank(Class::Bulk, now, 0));
        assert!(rank(Class::Bulk, later, 0) < rank(Class::Bulk, now, 300));
        assert!(rank(Class::Bulk, now, 3000) < rank(Class::Background, now, 0));
    }
}
