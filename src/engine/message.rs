//! What the scheduler and the workers say to each other.
//!
//! All of these are sent past a mailbox's capacity, so that they keep their order. The jobs that are admitted bound them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Message, Recipient};

use super::deadline::{Due, Timing};
use super::job::{Embeddings, JobError, JobId, Progress, Report, Voice};
use super::priority::{Class, Priority};
use crate::compute::Fault;
use crate::models::batch::{Bound, SessionId};

/// Names a job across the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobKey {
    pub session: SessionId,
    pub job: JobId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub usize);

/// What one worker on a job's route knows of it.
#[derive(Clone)]
pub struct JobSpec {
    pub key: JobKey,
    pub timing: Timing,
    pub previous: Option<Recipient<Control>>,
    /// With none, results go to the session.
    pub next: Option<WorkerId>,
    pub session: Recipient<Progress>,
    pub voice: Option<Voice>,
    /// What the audio encoder is to be given, after the recogniser.
    pub sound: Option<Arc<[f32]>>,
    /// What it has made of that, for the transcript that follows.
    pub sounds: Vec<Embeddings>,
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum Control {
    /// Comes before any of the job's input.
    Open(Box<JobSpec>),
    /// Harmless for a job that has ended.
    Cancel(JobKey),
    Hasten(JobKey, Timing),
    Forget(SessionId),
    /// From the next stage: when it needs more of these jobs.
    Due(Dues),
    /// Whether callers compete for this worker's device.
    Contended(bool),
}

pub type Dues = Vec<(JobKey, Due)>;

/// More of a job, for its next stage.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Push<T: 'static>(pub JobKey, pub Item<T>);

#[derive(Debug, PartialEq)]
pub enum Item<T> {
    Unit(T),
    /// For the session. Later stages pass it on once they have finished.
    Report(Report),
    /// Nothing follows.
    End,
}

/// The workers of one stage, by the input that they take.
pub type Inlets<T> = Vec<(WorkerId, Recipient<Push<T>>)>;

pub fn push<T: Send>(inlets: &Inlets<T>, worker: WorkerId, key: JobKey, item: Item<T>) {
    if let Some((_, inlet)) = inlets.iter().find(|(own, _)| *own == worker) {
        inlet.do_send(Push(key, item));
    }
}

/// A worker's account of itself. It holds no results, and on a GPU nothing waits for it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Update {
    pub worker: WorkerId,
    pub step: Option<StepRecord>,
    pub events: Vec<(JobKey, JobEvent)>,
    pub demand: Demand,
    /// The worker that is being sent urgent input.
    pub wakes: Option<WorkerId>,
    /// Its device can do nothing more.
    pub lost: Option<Fault>,
}

impl Update {
    pub fn of(worker: WorkerId) -> Self {
        Self { worker, step: None, events: Vec::new(), demand: Demand::default(), wakes: None, lost: None }
    }
}

/// What a worker would use a device for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    /// Its first task of each class.
    pub ready: [Option<Priority>; 3],
    /// An urgent task is on the CPU pool.
    pub is_preparing: bool,
}

pub struct StepRecord {
    pub took: Duration,
    /// Of the task that it was taken for.
    pub priority: Priority,
    pub members: Vec<Member>,
}

pub struct Member {
    pub key: JobKey,
    pub bound: Bound,
    pub has_begun: bool,
}

#[derive(Debug, PartialEq)]
pub enum JobEvent {
    /// The session has been sent this much speech or text, which the caller will have had by then.
    Delivered {
        length: Duration,
        until: Instant,
    },
    /// A worker that takes no steps has been at work on it for this much longer.
    Worked(Duration),
    /// A full-duplex model has taken longer over a unit than that lasts.
    LateFrame,
    /// This worker has done its part.
    Done,
    Failed(JobError),
}

/// A shared device, for one step of this class.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Lease<B: 'static>(pub B, pub Class);

#[derive(Message)]
#[rtype(result = "()")]
pub struct Returned<B: 'static>(pub B, pub Update);
