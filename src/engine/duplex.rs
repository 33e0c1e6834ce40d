//! How many conversations a worker can hold with a full-duplex model before their frames would be late.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::compute::Backend;
use crate::models::batch::{Batch, Limits, Sequence, Status};
use crate::models::roles::Duplex;

/// The first of these frames read a prompt and build a graph, so the quickest is the one that counts.
const TRIAL_FRAMES: usize = 5;
const OVERRUN_MEMORY: Duration = Duration::from_secs(5);

/// How many of `wanted` conversations fit in this share of the device's free memory. There is also room for the prompt
/// that they share.
pub fn fit_memory<B: Backend>(b: &B, model: &impl Duplex<B>, share: f64, wanted: usize) -> usize {
    let room = b.room().map(|room| (room.free_bytes as f64 * share) as usize / model.sequence_bytes());
    room.map_or(wanted, |room| wanted.min(room.saturating_sub(1))).max(1)
}

/// The same for time, by trial. At worst a frame comes just after a step has begun for one other, so it waits for that
/// and then shares a step with all the rest.
pub fn fit_time<B: Backend>(b: &mut B, model: &impl Duplex<B>, budget: Duration, wanted: usize) -> Result<usize> {
    let mut time = |count: usize| time_step(b, model, count);
    let one = time(1)?;
    let (allowed, mut fits) = (budget.saturating_sub(one), (1, one));
    if one > allowed {
        tracing::warn!("a frame of {:?} takes {one:.0?} here, so conversations will fall behind", model.period());
    }
    while fits.0 < wanted && fits.1 <= allowed {
        let count = wanted.min(4 * fits.0);
        let took = time(count)?;
        if took > allowed {
            let share = (allowed - fits.1).div_duration_f64(took - fits.1);
            return Ok(fits.0 + (share * (count - fits.0) as f64) as usize);
        }
        fits = (count, took);
    }
    Ok(fits.0)
}

/// Of one frame of this many conversations, without their work on the CPU pool.
fn time_step<B: Backend>(b: &mut B, model: &impl Duplex<B>, count: usize) -> Result<Duration> {
    let (limits, mut quickest) = (Limits { batch: count, is_shared: false }, Duration::MAX);
    let (mut memory, mut all) = (model.memory(b, limits), Vec::from_iter((0..count).map(|_| Sequence::default())));
    for _ in 0..TRIAL_FRAMES {
        for sequence in &mut all {
            while model.status(&sequence.state) != Status::Ready {
                match model.status(&sequence.state) {
                    Status::Idle => model.push(sequence, model.trial_unit()),
                    _ => model.prepare(sequence),
                }
                sequence.failure.take().map_or(Ok(()), Err)?;
            }
        }
        let began = Instant::now();
        while all.iter().any(|sequence| model.status(&sequence.state) == Status::Ready) {
            let ready = all.iter_mut().filter(|sequence| model.status(&sequence.state) == Status::Ready).collect();
            model.step(b, Batch { ready, limits }, &mut memory);
            b.synchronize()?;
        }
        quickest = quickest.min(began.elapsed());
    }
    drop(memory);
    b.synchronize()?;
    Ok(quickest)
}

/// The trial had short contexts and the device to itself. While steps are slower than it found, nobody more is let in.
#[derive(Default)]
pub struct Overruns {
    /// `None` where the operator has fixed the limit.
    pub budget: Option<Duration>,
    /// The latest two, of which one step is at most one. One alone may be a graph that was being built.
    latest: [Option<Instant>; 2],
}

impl Overruns {
    pub fn note(&mut self, took: Duration, now: Instant) {
        if self.budget.is_some_and(|budget| took > budget) && self.latest[1] != Some(now) {
            self.latest = [self.latest[1], Some(now)];
        }
    }

    pub fn is_recent(&self, now: Instant) -> bool {
        self.latest[0].is_some_and(|earlier| now < earlier + OVERRUN_MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_slow_steps_keep_newcomers_out_for_a_while() {
        let (ms, now) = (Duration::from_millis, Instant::now());
        let mut overruns = Overruns { budget: Some(ms(64)), ..Overruns::default() };
        let closed = [(70, 0), (60, 80), (70, 160), (60, 4900), (60, 5100)].map(|(took, at)| {
            overruns.note(ms(took), now + ms(at));
            overruns.is_recent(now + ms(at))
        });
        assert_eq!(closed, [false, false, true, true, false]);
    }
}
