//! The jobs at one worker, and the order that it serves them in. It is told the time, and knows nothing of models.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::fading::Fading;
use super::message::{JobKey, JobSpec};
use super::outlet::Assignment;
use super::priority::{Class, Priority};
use crate::models::batch::SessionId;

/// The seconds that a session's use of a worker is remembered for.
const USE_MEMORY: f64 = 3.0;
/// A job that is due this much later than the first of a batch can wait for a step of its own.
const SLACK: Duration = Duration::from_millis(100);

pub struct RunQueue {
    jobs: BTreeMap<JobKey, Assignment>,
    /// In seconds of the device.
    used: HashMap<SessionId, Fading>,
    lead: Duration,
    pub is_contended: bool,
}

/// A job's place in a step.
#[derive(Debug, PartialEq)]
pub struct Place {
    pub key: JobKey,
    pub priority: Priority,
    pub can_wait: bool,
}

impl RunQueue {
    /// While callers compete, it starts no step for a reply that is due later than `lead`.
    pub fn new(lead: Duration) -> Self {
        Self { jobs: BTreeMap::new(), used: HashMap::new(), lead, is_contended: false }
    }

    pub fn open(&mut self, spec: JobSpec) {
        self.jobs.insert(spec.key, Assignment::new(spec));
    }

    pub fn job(&mut self, key: JobKey) -> Option<&mut Assignment> {
        self.jobs.get_mut(&key)
    }

    pub fn close(&mut self, key: JobKey) {
        self.jobs.remove(&key);
    }

    pub fn forget(&mut self, session: SessionId) {
        self.used.remove(&session);
    }

    pub fn charge(&mut self, session: SessionId, took: Duration, now: Instant) {
        self.used.entry(session).or_insert(Fading::over(USE_MEMORY)).add(took.as_secs_f64(), now);
    }

    /// `None` for a job that is held.
    pub fn priority(&self, key: JobKey, now: Instant) -> Option<Priority> {
        let deadline = &self.jobs.get(&key).filter(|job| !job.deadline.due().is_held)?.deadline;
        let used = self.used.get(&key.session).map_or(0.0, |used| used.at(now));
        Some(deadline.priority(Duration::from_secs_f64(used)))
    }

    /// A reply that is well ahead of its playback waits until this time. Its next token then shares a step with
    /// someone else's, and an interruption wastes less.
    fn waits_until(&self, key: JobKey, now: Instant) -> Option<Instant> {
        let job = self.jobs.get(&key).filter(|job| self.is_contended && job.spec.voice.is_some())?;
        let due = job.deadline.due();
        due.at.checked_sub(self.lead).filter(|start| due.has_begun && *start > now)
    }

    /// Of the jobs that are `ready`: the first of each class that calls for a step, and when another will.
    pub fn demand(&self, ready: &[JobKey], now: Instant) -> ([Option<Priority>; 3], Option<Instant>) {
        let (mut firsts, mut wake) = ([None::<Priority>; 3], None::<Instant>);
        for (key, priority) in ready.iter().filter_map(|&key| Some((key, self.priority(key, now)?))) {
            let first = &mut firsts[priority.class as usize];
            match self.waits_until(key, now) {
                Some(start) => wake = Some(wake.map_or(start, |wake| wake.min(start))),
                None if first.is_none_or(|first| priority.rank(now) < first.rank(now)) => *first = Some(priority),
                None => {}
            }
        }
        (firsts, wake)
    }

    /// The order of a step for this class, or nothing if no job of it calls for one.
    pub fn order(&self, ready: &[JobKey], class: Class, now: Instant) -> Vec<Place> {
        let mut all: Vec<_> = ready.iter().filter_map(|&key| Some((key, self.priority(key, now)?))).collect();
        all.sort_by_key(|(_, priority)| priority.rank(now));
        let leads =
            |(key, priority): &(JobKey, Priority)| priority.class == class && self.waits_until(*key, now).is_none();
        let Some(first) = all.iter().position(leads) else { return Vec::new() };
        all[..=first].rotate_right(1);
        let limit = all[0].1.rank(now).0 + SLACK;
        let place = |(key, priority): (JobKey, Priority)| {
            let can_wait = priority.class != class || priority.rank(now).0 > limit;
            Place { key, priority, can_wait }
        };
        all.into_iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Inbox;
    use crate::engine::deadline::Timing;
    use crate::engine::job::{JobId, Voice};

    const MS: Duration = Duration::from_millis(1);

    /// With a spoken reply for each of these sessions, in order, whose first sound is due in 500 ms. Its lead is 1.5 s.
    fn queue(sessions: &[u64], now: Instant) -> (RunQueue, Vec<JobKey>) {
        let (mut queue, session) = (RunQueue::new(1500 * MS), actix::System::new().block_on(async { Inbox::open().0 }));
        let keys = (0..).zip(sessions).map(|(id, &session)| JobKey { session: SessionId(session), job: JobId(id) });
        let keys: Vec<JobKey> = keys.collect();
        for &key in &keys {
            let since = now + key.job.0 as u32 * MS;
            let timing =
                Timing { class: Class::Live, is_speculative: false, since, allowance: 500 * MS, is_periodic: false };
            let voice = Some(Voice { name: String::new(), sample_rate: 1000, language: None, is_untimed: false });
            queue.open(JobSpec {
                key,
                timing,
                previous: None,
                next: None,
                session: session.clone(),
                voice,
                sound: None,
                sounds: Vec::new(),
            });
        }
        (queue, keys)
    }

    fn order(queue: &RunQueue, ready: &[JobKey], now: Instant) -> Vec<(u64, bool)> {
        queue.order(ready, Class::Live, now).into_iter().map(|place| (place.key.job.0, place.can_wait)).collect()
    }

    #[test]
    fn a_first_word_goes_before_a_reply_with_audio_in_hand_but_not_before_one_that_is_running_dry() {
        let now = Instant::now();
        let (mut queue, keys) = queue(&[0, 1, 2], now);
        for (key, in_hand) in [(keys[0], 3000), (keys[2], 750)] {
            queue.job(key).unwrap().deadline.deliver(in_hand * MS, true, now);
        }
        assert_eq!(order(&queue, &keys, now), [(2, false), (1, false), (0, true)]);
    }

    #[test]
    fn a_session_gains_nothing_by_having_many_jobs() {
        let now = Instant::now();
        let (mut queue, keys) = queue(&[0, 0, 0, 1], now);
        let later = now + 900 * MS;
        assert_eq!(order(&queue, &keys, later)[0].0, 0);
        queue.charge(SessionId(0), 900 * MS, later);
        assert_eq!(order(&queue, &keys, later), [(3, false), (0, true), (1, true), (2, true)]);
    }

    #[test]
    fn while_callers_compete_a_reply_that_is_far_ahead_only_joins_the_steps_of_others() {
        let now = Instant::now();
        let (mut queue, keys) = queue(&[0, 1], now);
        queue.job(keys[0]).unwrap().deadline.deliver(3000 * MS, true, now);
        assert_eq!(order(&queue, &keys[..1], now), [(0, false)]);
        queue.is_contended = true;
        assert_eq!(queue.demand(&keys[..1], now), ([None; 3], Some(now + 1200 * MS)));
        assert_eq!((order(&queue, &keys[..1], now), order(&queue, &keys, now)), (vec![], vec![(1, false), (0, true)]));
        assert_eq!(order(&queue, &keys[..1], now + 1200 * MS), [(0, false)]);
    }
}
