//! Which worker gets a shared device next. It is told the time.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::job::Stage;
use super::message::{Demand, Update, WorkerId};
use super::priority::{Class, Priority, Shares};

/// A step cannot be interrupted, so a device is kept free this long for urgent work that is about to be ready.
const ANTICIPATION: Duration = Duration::from_millis(2);
/// For this long after urgent work, whose session is likely to submit more, only live work is started.
const LIVE_ONLY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Leases {
    workers: Vec<Lessee>,
    shares: Shares,
    live_only_until: Option<Instant>,
    /// Since the last lease, however many workers have been expected.
    waiting_since: Option<Instant>,
}

struct Lessee {
    id: WorkerId,
    stage: Stage,
    demand: Demand,
    has_lease: bool,
    expected_until: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Lend(WorkerId, Class),
    WaitUntil(Instant),
    Idle,
}

impl Leases {
    pub fn enrol(&mut self, id: WorkerId, stage: Stage) {
        self.workers.push(Lessee { id, stage, demand: Demand::default(), has_lease: false, expected_until: None });
    }

    pub fn update(&mut self, update: &Update, returns_lease: bool, now: Instant) {
        let Some(worker) = self.workers.iter_mut().find(|worker| worker.id == update.worker) else { return };
        worker.has_lease &= !returns_lease;
        worker.expected_until = match (worker.demand.is_preparing, update.demand.is_preparing) {
            (false, true) => Some(now + ANTICIPATION),
            (true, true) => worker.expected_until,
            (_, false) => None,
        };
        worker.demand = update.demand.clone();
        if update.demand.is_preparing || update.step.as_ref().is_some_and(|step| step.priority.is_urgent) {
            self.live_only_until = Some(now + LIVE_ONLY);
        }
        update.step.iter().for_each(|step| self.shares.charge(step.priority.class, step.took, now));
        update.wakes.into_iter().for_each(|next| self.expect(next, now));
    }

    /// This worker has just been sent urgent input.
    pub fn expect(&mut self, id: WorkerId, now: Instant) {
        let idle = self.workers.iter_mut().filter(|worker| worker.id == id && !worker.has_lease);
        idle.for_each(|worker| worker.expected_until = Some(now + ANTICIPATION));
    }

    /// For one of the `free` devices: the earliest deadline, and on a tie the later stage.
    pub fn decide(&mut self, free: usize, now: Instant) -> Decision {
        let demands = self.workers.iter().enumerate().filter(|(_, worker)| !worker.has_lease);
        let demands =
            demands.flat_map(|(index, worker)| worker.demand.ready.iter().flatten().map(move |own| (index, *own)));
        let is_live_only = self.live_only_until.filter(|until| now < *until && free == 1);
        let waits =
            |own: &Priority| is_live_only.is_some() && own.class != Class::Live && !self.shares.is_starved(own, now);
        let rank = |(index, own): &(usize, Priority)| {
            let (is_fed, (effective, due)) = self.shares.rank(own, now);
            (waits(own), is_fed, effective, due, Reverse(self.workers[*index].stage))
        };
        let Some((index, first)) = demands.min_by_key(rank).filter(|_| free > 0) else {
            self.waiting_since = None;
            return Decision::Idle;
        };
        let latest = *self.waiting_since.get_or_insert(now) + 2 * ANTICIPATION;
        let expected =
            self.workers.iter().filter_map(|worker| worker.expected_until).max().map(|until| until.min(latest));
        if let Some(until) =
            expected.filter(|until| now < *until && free == 1).or(is_live_only.filter(|_| waits(&first)))
        {
            return Decision::WaitUntil(until);
        }
        (self.workers[index].has_lease, self.waiting_since) = (true, None);
        Decision::Lend(self.workers[index].id, first.class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::message::StepRecord;

    const MS: Duration = Duration::from_millis(1);
    const HEARING: WorkerId = WorkerId(0);
    const THINKER: WorkerId = WorkerId(1);
    const TALKER: WorkerId = WorkerId(2);

    fn leases() -> Leases {
        let mut leases = Leases::default();
        for (id, stage) in [(HEARING, Stage::Hearing), (THINKER, Stage::Thinker), (TALKER, Stage::Talker)] {
            leases.enrol(id, stage);
        }
        leases
    }

    fn wants(worker: WorkerId, class: Class, due: Instant) -> Update {
        let mut update = Update::of(worker);
        update.demand.ready[class as usize] = Some(Priority::new(class, due, false, false, Duration::ZERO));
        update
    }

    fn after_a_step(mut update: Update, class: Class, now: Instant) -> Update {
        let priority = Priority::new(class, now, false, false, Duration::ZERO);
        update.step = Some(StepRecord { took: 10 * MS, priority, members: Vec::new() });
        update
    }

    #[test]
    fn the_earliest_deadline_goes_first_then_the_later_stage_and_no_worker_has_two_devices() {
        let (mut leases, now) = (leases(), Instant::now());
        for (worker, due) in [(HEARING, 150), (THINKER, 500), (TALKER, 500)] {
            leases.update(&wants(worker, Class::Live, now + due * MS), false, now);
        }
        assert_eq!(leases.decide(0, now), Decision::Idle);
        let lent = [HEARING, TALKER, THINKER].map(|worker| Decision::Lend(worker, Class::Live));
        assert_eq!([4, 3, 2].map(|free| leases.decide(free, now)), lent);
        assert_eq!(leases.decide(1, now), Decision::Idle);
    }

    #[test]
    fn the_device_waits_a_moment_for_the_stage_that_was_just_given_a_first_clause() {
        for (answers_after, first) in [(MS, TALKER), (3 * MS, THINKER)] {
            let (mut leases, now) = (leases(), Instant::now());
            leases.update(&Update { wakes: Some(TALKER), ..wants(THINKER, Class::Live, now) }, true, now);
            assert_eq!(leases.decide(1, now), Decision::WaitUntil(now + ANTICIPATION));
            let mut preparing = Update::of(TALKER);
            preparing.demand.is_preparing = true;
            leases.update(&preparing, false, now);
            assert_eq!(leases.decide(1, now), Decision::WaitUntil(now + ANTICIPATION));
            if answers_after < ANTICIPATION {
                leases.update(&wants(TALKER, Class::Live, now), false, now + answers_after);
            }
            assert_eq!(leases.decide(1, now + answers_after), Decision::Lend(first, Class::Live));
        }
    }

    #[test]
    fn a_stream_of_submissions_cannot_keep_the_device_waiting() {
        let (mut leases, now) = (leases(), Instant::now());
        leases.update(&wants(TALKER, Class::Live, now), false, now);
        let lent = (0..100).position(|ms| {
            leases.expect(THINKER, now + ms * MS);
            leases.decide(1, now + ms * MS) == Decision::Lend(TALKER, Class::Live)
        });
        assert_eq!(lent, Some(4));
    }

    #[test]
    fn an_upload_does_not_slip_in_between_the_stages_of_a_turn_unless_it_is_starved() {
        let (mut leases, now) = (leases(), Instant::now());
        leases.update(&after_a_step(wants(HEARING, Class::Bulk, now), Class::Bulk, now), true, now);
        for (at, decision) in [(20, Decision::WaitUntil(now + 30 * MS)), (91, Decision::Lend(HEARING, Class::Bulk))] {
            leases.update(&after_a_step(Update::of(THINKER), Class::Live, now), true, now + at * MS);
            assert_eq!(leases.decide(1, now + at * MS), decision);
        }
    }
}
