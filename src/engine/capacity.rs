//! How many callers the devices can hold, from what their steps have taken. It is told the time.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::fading::Fading;
use super::message::WorkerId;
use crate::models::batch::SessionId;

/// The seconds that a caller's cost, and a device's busy share, are averaged over.
const COST_MEMORY: f64 = 120.0;
const BUSY_MEMORY: f64 = 3.0;
/// The warm-up is about this many seconds of conversation.
const WARM_UP_LASTS: f64 = 6.0;
/// It stands for this many callers, each with this many seconds behind them.
const WARM_UP_CALLERS: usize = 2;
const WARM_UP_WEIGHT: f64 = 15.0;
/// No caller counts for more than this many seconds, or as dearer than this many times the median caller.
const MAX_WEIGHT: f64 = 20.0;
const MAX_OVER_MEDIAN: f64 = 1.25;
/// A caller with fewer seconds than this has no say in the median.
const LEAST_SECONDS: f64 = 4.0;
const MAX_PAST_CALLERS: usize = 128;
/// On a full server, about one caller in this many is at a stage that decodes.
const CALLERS_PER_ROW: f64 = 3.0;

/// Workers that take turns on some devices: all those of a CPU, or one on its own stream.
struct DeviceGroup {
    devices: f64,
    warm_up: f64,
    busy: Fading,
}

struct Worker {
    group: usize,
    max_batch: f64,
    step_times: StepTimes,
}

/// What one session's conversation has taken.
struct Usage {
    seconds: Fading,
    /// By worker: the seconds of steps that were taken for it, and the number that it only joined.
    work: Vec<[Fading; 2]>,
}

#[derive(Default)]
pub struct Capacity {
    groups: Vec<DeviceGroup>,
    workers: Vec<Worker>,
    callers: HashMap<SessionId, Usage>,
    past: VecDeque<Usage>,
}

impl Capacity {
    /// Gives the new group's number.
    pub fn add_group(&mut self, devices: usize) -> usize {
        self.groups.push(DeviceGroup { devices: devices as f64, warm_up: 0.0, busy: Fading::over(BUSY_MEMORY) });
        self.groups.len() - 1
    }

    /// Workers are added in the order of their ids. `warm_up` is its part of one short turn.
    pub fn add_worker(&mut self, group: usize, max_batch: usize, warm_up: Duration) {
        self.groups[group].warm_up += warm_up.as_secs_f64();
        self.workers.push(Worker { group, max_batch: max_batch as f64, step_times: StepTimes::default() });
    }

    /// What a short turn took on this worker's devices while they warmed up.
    pub fn short_turn(&self, worker: WorkerId) -> Duration {
        Duration::from_secs_f64(self.groups[self.workers[worker.0].group].warm_up)
    }

    /// `decoded` is the batch size of a step that only decoded.
    pub fn stepped(&mut self, worker: WorkerId, took: Duration, decoded: Option<usize>, now: Instant) {
        let worker = &mut self.workers[worker.0];
        self.groups[worker.group].busy.add(took.as_secs_f64(), now);
        decoded.into_iter().for_each(|batch| worker.step_times.add(batch as f64, took.as_secs_f64()));
    }

    fn usage(&mut self, session: SessionId) -> &mut Usage {
        let (fading, workers) = (Fading::over(COST_MEMORY), self.workers.len());
        self.callers.entry(session).or_insert_with(|| Usage { seconds: fading, work: vec![[fading; 2]; workers] })
    }

    /// Every further caller would add as much.
    pub fn charge(&mut self, session: SessionId, worker: WorkerId, took: Duration, now: Instant) {
        self.usage(session).work[worker.0][0].add(took.as_secs_f64(), now);
    }

    /// For a step that costs each caller less, the more callers there are.
    pub fn charge_shared_step(&mut self, session: SessionId, worker: WorkerId, now: Instant) {
        self.usage(session).work[worker.0][1].add(1.0, now);
    }

    pub fn add_conversation(&mut self, session: SessionId, length: Duration, now: Instant) {
        self.usage(session).seconds.add(length.as_secs_f64(), now);
    }

    pub fn leave(&mut self, session: SessionId) {
        self.past.extend(self.callers.remove(&session));
        self.past.drain(..self.past.len().saturating_sub(MAX_PAST_CALLERS));
    }

    pub fn is_busy(&self, worker: WorkerId, now: Instant) -> bool {
        let DeviceGroup { devices, busy, .. } = &self.groups[self.workers[worker.0].group];
        busy.at(now) > 0.5 * BUSY_MEMORY * devices
    }

    /// The most callers that leave no device busier than `max_load`.
    pub fn callers(&self, max_load: f64, now: Instant) -> usize {
        let room = |(index, group): (usize, &DeviceGroup)| {
            // More callers make larger batches, which make room for more.
            (0..4).fold(1.0, |callers: f64, _| (max_load * group.devices / self.cost(index, callers, now)).min(1e9))
        };
        (self.groups.iter().enumerate().map(room).fold(f64::INFINITY, f64::min) as usize).max(1)
    }

    /// The share of a device that a usual caller takes, among this many.
    fn cost(&self, group: usize, callers: f64, now: Instant) -> f64 {
        let own = self.workers.iter().enumerate().filter(|(_, worker)| worker.group == group);
        let per_row =
            |worker: &Worker| worker.step_times.per_row((callers / CALLERS_PER_ROW).clamp(1.0, worker.max_batch));
        let prices: Vec<(usize, f64)> = own.map(|(index, worker)| (index, per_row(worker))).collect();
        let caller = |Usage { seconds, work }: &Usage| {
            let spent = prices.iter().map(|&(worker, price)| work[worker][0].at(now) + work[worker][1].at(now) * price);
            let seconds = Some(seconds.at(now)).filter(|seconds| *seconds > 0.1)?;
            Some((spent.sum::<f64>() / seconds, seconds.min(MAX_WEIGHT)))
        };
        let mut all: Vec<(f64, f64)> = self.callers.values().chain(&self.past).filter_map(caller).collect();
        all.extend([(self.groups[group].warm_up / WARM_UP_LASTS, WARM_UP_WEIGHT); WARM_UP_CALLERS]);
        let mut votes: Vec<f64> =
            all.iter().filter(|(_, weight)| *weight >= LEAST_SECONDS).map(|(cost, _)| *cost).collect();
        votes.sort_by(f64::total_cmp);
        let most = MAX_OVER_MEDIAN * votes[(votes.len() - 1) / 2];
        let total: f64 = all.iter().map(|(cost, weight)| cost.min(most) * weight).sum();
        total / all.iter().map(|(_, weight)| weight).sum::<f64>()
    }
}

/// A line through a worker's recent decode steps: their time against their batch size.
#[derive(Default)]
struct StepTimes {
    count: f64,
    batch: f64,
    time: f64,
    batch_squared: f64,
    product: f64,
}

impl StepTimes {
    /// Until batches have varied, this many more rows are taken to double a step.
    const ROWS_TO_DOUBLE: f64 = 8.0;
    const PRIOR_VARIANCE: f64 = 0.25;

    fn add(&mut self, batch: f64, time: f64) {
        let Self { count, batch: batches, time: times, batch_squared, product } = self;
        for (sum, term) in
            [(count, 1.0), (batches, batch), (times, time), (batch_squared, batch * batch), (product, batch * time)]
        {
            *sum = 0.999 * *sum + term;
        }
    }

    fn per_row(&self, batch: f64) -> f64 {
        if self.count == 0.0 {
            return 0.0;
        }
        let (mean_batch, mean_time) = (self.batch / self.count, self.time / self.count);
        let variance = self.batch_squared / self.count - mean_batch * mean_batch;
        let covariance = self.product / self.count - mean_batch * mean_time;
        let prior = mean_time / (mean_batch + Self::ROWS_TO_DOUBLE - 1.0);
        let slope = (covariance + Self::PRIOR_VARIANCE * prior) / (variance + Self::PRIOR_VARIANCE);
        (mean_time + slope.clamp(0.0, mean_time / mean_batch) * (batch - mean_batch)) / batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const WORKER: WorkerId = WorkerId(0);

    /// With a warm-up that makes room for 20.
    fn capacity() -> Capacity {
        let mut capacity = Capacity::default();
        for devices in [1, 4] {
            let group = capacity.add_group(devices);
            capacity.add_worker(group, 16, 239 * MS);
        }
        capacity
    }

    fn talk(capacity: &mut Capacity, sessions: std::ops::Range<u64>, ms_each_second: u32, now: Instant) {
        for session in sessions.map(SessionId) {
            (0..2).for_each(|worker| capacity.charge(session, WorkerId(worker), 60 * ms_each_second * MS, now));
            capacity.add_conversation(session, 60_000 * MS, now);
        }
    }

    #[test]
    fn the_limit_follows_what_most_callers_cost_on_the_busiest_device() {
        for (cost, expected) in [(19, 41), (75, 10), (220, 3), (5000, 1)] {
            let (mut capacity, now) = (capacity(), Instant::now());
            talk(&mut capacity, 0..50, cost, now);
            (0..25).for_each(|session| capacity.leave(SessionId(session)));
            assert_eq!(capacity.callers(0.8, now), expected);
            // Whatever it was is forgotten, and the warm-up's is left.
            assert_eq!(capacity.callers(0.8, now + 3_600_000 * MS), 20);
        }
    }

    #[test]
    fn one_caller_whose_turns_are_dear_hardly_moves_the_limit() {
        for others in [0, 1, 2, 10] {
            let (mut capacity, now) = (capacity(), Instant::now());
            talk(&mut capacity, 0..others, 40, now);
            talk(&mut capacity, 99..100, 5000, now);
            assert!((17..=20).contains(&capacity.callers(0.8, now)), "beside {others}");
        }
    }

    #[test]
    fn the_limit_follows_step_time_against_batch_size() {
        let limit = |each_row: Duration| {
            let (mut capacity, now) = (capacity(), Instant::now());
            for batch in (1..=8).cycle().take(800) {
                capacity.stepped(WORKER, 10 * MS + each_row * (batch - 1), Some(batch as usize), now);
            }
            talk(&mut capacity, 0..100, 10, now);
            for session in (0..100).flat_map(|session| [SessionId(session); 300]) {
                capacity.charge_shared_step(session, WORKER, now);
            }
            capacity.callers(0.8, now)
        };
        // Five steps a second, in batches of 16 that take 10, 25 and 160 ms.
        assert_eq!([0, 1, 10].map(|ms| limit(ms * MS)), [60, 43, 13]);
    }
}
