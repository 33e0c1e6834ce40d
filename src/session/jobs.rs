//! A session's jobs in the engine. One that the scheduler refuses is submitted again, and a cancelled one says no more.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::engine::{Job, JobId, Report, Urgency};
use crate::media::{Framing, Picture};

const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Submit(JobId, Job),
    Hasten(JobId, Urgency),
    Cancel(JobId),
    /// Make a thumbnail. Decoding needs no device and cannot pause, so the session's actor sees to it.
    Thumbnail(Picture),
    /// The same, for pixels in this framing.
    Decode(Picture, Framing),
    /// The same, for a file that fits within a square of this side.
    Shrink(Picture, u32),
}

#[derive(Default)]
pub struct Jobs {
    live: BTreeMap<JobId, State>,
    count: u64,
    /// For the engine, in order.
    pub orders: Vec<Order>,
}

enum State {
    Submitted(Job),
    /// With the time of the next try, unless that is under way.
    Refused(Job, Option<Instant>),
    Running,
}

impl Jobs {
    pub fn submit(&mut self, job: Job) -> JobId {
        self.count += 1;
        let id = JobId(self.count);
        self.live.insert(id, State::Submitted(job.clone()));
        self.orders.push(Order::Submit(id, job));
        id
    }

    /// Every job that has been submitted has this id or a smaller one.
    pub fn latest(&self) -> JobId {
        JobId(self.count)
    }

    pub fn hasten(&mut self, id: JobId, urgency: Urgency) {
        // The engine may refuse the job yet, and it is then submitted again as it now stands.
        if let Some(State::Submitted(job) | State::Refused(job, _)) = self.live.get_mut(&id) {
            match job {
                Job::See(_, own) => *own = urgency,
                Job::Speculative(wanted) => *job = Job::clone(wanted),
                _ => {}
            }
        }
        self.orders.push(Order::Hasten(id, urgency));
    }

    /// The orders so far, without the jobs that they would cancel as well.
    pub fn take_orders(&mut self) -> Vec<Order> {
        let mut orders = std::mem::take(&mut self.orders);
        orders.retain(|order| !matches!(order, Order::Submit(id, _) if !self.live.contains_key(id)));
        orders
    }

    pub fn cancel(&mut self, id: JobId) {
        if self.live.remove(&id).is_some() {
            self.orders.push(Order::Cancel(id));
        }
    }

    /// Passes a report on if it is a result of a job that is still wanted.
    pub fn filter(&mut self, id: JobId, report: Report, now: Instant) -> Option<Report> {
        let state = self.live.remove(&id)?;
        let (state, result) = match (report, state) {
            (Report::Refused(_), State::Submitted(job) | State::Refused(job, _)) => {
                (State::Refused(job, Some(now + RETRY)), None)
            }
            (Report::Accepted | Report::Refused(_), _) => (State::Running, None),
            (report @ (Report::Text(_) | Report::Clause(_) | Report::Audio(_) | Report::Call(_)), _) => {
                (State::Running, Some(report))
            }
            (last, _) => return Some(last),
        };
        self.live.insert(id, state);
        result
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.refused().filter_map(|(_, due)| due).min()
    }

    /// Whether the scheduler has no room for this session's audio.
    pub fn hearing_is_refused(&self) -> bool {
        self.refused().any(|(job, _)| matches!(job, Job::Hear(_) | Job::Upload(_)))
    }

    fn refused(&self) -> impl Iterator<Item = (&Job, Option<Instant>)> {
        self.live.values().filter_map(|state| match state {
            State::Refused(job, due) => Some((job, *due)),
            State::Submitted(_) | State::Running => None,
        })
    }

    pub fn retry(&mut self, now: Instant) {
        for (id, state) in &mut self.live {
            if let State::Refused(job, due) = state
                && due.take_if(|due| *due <= now).is_some()
            {
                self.orders.push(Order::Submit(*id, job.clone()));
            }
        }
    }
}
