//! A session's jobs in the engine. One that the scheduler refuses is submitted again, and a cancelled one says no more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::{DuplexUnit, Job, JobError, JobId, ModelError, Report, Urgency};
use crate::media::{Framing, Picture};
use crate::protocol::{Code, Error};

const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Submit(JobId, Job),
    Hasten(JobId, Urgency),
    Feed(JobId, DuplexUnit),
    Cancel(JobId),
    /// Make a thumbnail. Decoding needs no device and cannot pause, so the session's actor sees to it.
    Thumbnail(Picture),
    /// The same, for pixels in this framing.
    Decode(Owner, Picture, Framing),
    /// The same, for a file that fits within a square of this side.
    Shrink(Picture, u32),
    /// Say whether this speech, which that job has transcribed, sounds finished.
    Intonation(JobId, Arc<[f32]>),
}

/// Leaves out the jobs that these same orders cancel.
pub fn without_cancelled(mut orders: Vec<Order>) -> Vec<Order> {
    let cancelled = orders.iter().filter_map(|order| if let Order::Cancel(id) = order { Some(*id) } else { None });
    let cancelled: Vec<JobId> = cancelled.collect();
    orders.retain(|order| !matches!(order, Order::Submit(id, _) if cancelled.contains(id)));
    orders
}

/// The component that a job's results go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Transcriber,
    Responses,
    Speculator,
    Vision,
    Watch,
    Duplex,
    UnitFrames,
}

#[derive(Default)]
pub struct Jobs {
    live: BTreeMap<JobId, (Owner, State)>,
    count: u64,
    /// For the engine, in order.
    orders: Vec<Order>,
}

enum State {
    Submitted(Job),
    /// With the time of the next try, unless that is under way.
    Refused(Job, Option<Instant>),
    Running,
}

impl Jobs {
    pub fn submit(&mut self, owner: Owner, job: Job) -> JobId {
        self.count += 1;
        let id = JobId(self.count);
        self.live.insert(id, (owner, State::Submitted(job.clone())));
        self.orders.push(Order::Submit(id, job));
        id
    }

    /// For a stream's next unit, or for work on the CPU pool, which is no job of the engine's.
    pub fn order(&mut self, order: Order) {
        self.orders.push(order);
    }

    pub fn hand_over(&mut self, id: JobId, to: Owner) {
        if let Some((owner, _)) = self.live.get_mut(&id) {
            *owner = to;
        }
    }

    /// Every job that has been submitted has this id or a smaller one.
    pub fn latest(&self) -> JobId {
        JobId(self.count)
    }

    pub fn hasten(&mut self, id: JobId, urgency: Urgency) {
        // The engine may refuse the job yet, and it is then submitted again as it now stands.
        if let Some((_, State::Submitted(job) | State::Refused(job, _))) = self.live.get_mut(&id) {
            match job {
                Job::See(_, own) => *own = urgency,
                Job::Speculative(wanted) => *job = Job::clone(wanted),
                _ => {}
            }
        }
        self.orders.push(Order::Hasten(id, urgency));
    }

    pub fn take_orders(&mut self) -> Vec<Order> {
        std::mem::take(&mut self.orders)
    }

    pub fn cancel(&mut self, id: JobId) {
        if self.live.remove(&id).is_some() {
            self.orders.push(Order::Cancel(id));
        }
    }

    /// Passes a report on if it is a result of a job that is still wanted.
    pub fn filter(&mut self, id: JobId, report: Report, now: Instant) -> Option<(Owner, Report)> {
        let (owner, state) = self.live.remove(&id)?;
        let (state, result) = match (report, state) {
            (Report::Refused(_), State::Submitted(job) | State::Refused(job, _)) => {
                (State::Refused(job, Some(now + RETRY)), None)
            }
            (Report::Accepted | Report::Refused(_), _) => (State::Running, None),
            (
                report @ (Report::Text(_) | Report::Clause(_) | Report::Audio(_) | Report::Call(_) | Report::Frame(_)),
                _,
            ) => (State::Running, Some(report)),
            (last, _) => return Some((owner, last)),
        };
        self.live.insert(id, (owner, state));
        Some((owner, result?))
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.refused().filter_map(|(_, due)| due).min()
    }

    /// Whether the scheduler has no room for this session's audio.
    pub fn hearing_is_refused(&self) -> bool {
        self.refused().any(|(job, _)| matches!(job, Job::Hear(_) | Job::Upload(_)))
    }

    fn refused(&self) -> impl Iterator<Item = (&Job, Option<Instant>)> {
        self.live.values().filter_map(|(_, state)| match state {
            State::Refused(job, due) => Some((job, *due)),
            State::Submitted(_) | State::Running => None,
        })
    }

    pub fn retry(&mut self, now: Instant) {
        for (id, (_, state)) in &mut self.live {
            if let State::Refused(job, due) = state
                && due.take_if(|due| *due <= now).is_some()
            {
                self.orders.push(Order::Submit(*id, job.clone()));
            }
        }
    }
}

/// What to tell the client of a job that gave no result.
pub fn failure(report: Report) -> Option<Error> {
    match report {
        Report::Failed(error) => {
            let code = match error {
                JobError::TimedOut(_) | JobError::Model(ModelError::CacheFull(_)) => Code::ServerFull,
                JobError::Model(ModelError::TooLong(_)) => Code::PromptTooLong,
                JobError::Model(ModelError::Unsupported(_)) => Code::Unsupported,
                _ => Code::Engine,
            };
            Some(Error::new(code, error.to_string()))
        }
        Report::Busy(full) => Some(Error::new(Code::ServerFull, full.to_string())),
        _ => None,
    }
}
