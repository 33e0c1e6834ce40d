//! Runs the models for every session.
//!
//! A session submits a [`Job`]. The `scheduler` admits it, places it on a `worker` at each of its stages, and sets its
//! deadline. Each worker steps its model over a batch of its most urgent jobs, and sends the results straight to the
//! next stage, or to the session. On a CPU the workers take turns, by the scheduler's `leases`.

mod admission;
mod capacity;
mod deadline;
mod devices;
mod direct;
mod duplex;
mod fading;
mod inbox;
mod job;
mod jobs;
mod leases;
mod message;
mod outlet;
mod pipeline;
mod plan;
mod priority;
mod queue;
mod remote;
mod scheduler;
mod sequences;
mod stopwatch;
mod telemetry;
#[cfg(test)]
mod tests;
mod thinker;
mod worker;
mod worker_pool;

use std::sync::Arc;

use actix::{AsyncContext, Recipient, System};
use anyhow::Context;
use tokio::sync::{oneshot, watch};

use crate::compute::Backend;
use crate::config::Config;
use crate::models::batch::SessionId;
pub use admission::{Applicant, Tenant};
use devices::Devices;
pub use devices::Machine;
pub use direct::{CodecTrial, Narrator, ThinkerTrial};
pub use inbox::Inbox;
pub use job::*;
use message::JobKey;
use pipeline::Pipeline;
use scheduler::{Admit, Request, Scheduler};
pub use stopwatch::{time_conversations, time_job, time_streams};

/// A handle on the scheduler and its stage workers.
#[derive(Clone)]
pub struct Engine {
    capabilities: Arc<Capabilities>,
    door: Recipient<Admit>,
    scheduler: Recipient<Request>,
    lost: watch::Receiver<Option<String>>,
}

impl Engine {
    /// Downloads, loads and warms up the models, and starts the actors on threads of their own.
    /// Blocks until they are ready. Needs no running actix system.
    pub fn start(config: &Config) -> anyhow::Result<Self> {
        if config.compute.random_weights {
            tracing::warn!(
                "the weights are random: speed and memory are the models' own, but all that is heard or said is nonsense"
            );
        }
        match Machine::choose(config)? {
            Machine::Cpu(devices) => Self::start_on(devices, config.clone()),
            Machine::Cuda(devices) => Self::start_on(devices, config.clone()),
        }
    }

    fn start_on<B: Backend>(devices: Devices<B>, config: Config) -> anyhow::Result<Self> {
        let load = async move || {
            // Workers are given the scheduler's address before it runs.
            let (context, (report_loss, lost)) = (actix::Context::new(), watch::channel(None));
            let (capabilities, jobs, workers) = Pipeline::load(devices, &config, context.address())?.finish();
            let scheduler = context.run(Scheduler::new(jobs, workers, report_loss));
            Ok(Self {
                capabilities: capabilities.into(),
                door: scheduler.clone().recipient(),
                scheduler: scheduler.recipient(),
                lost,
            })
        };
        let (loaded, engine) = std::sync::mpsc::sync_channel(1);
        let run = move || {
            let system = System::new();
            loaded.send(system.block_on(load())).ok();
            system.run()
        };
        std::thread::Builder::new().name("scheduler".into()).spawn(run).context("cannot start the scheduler")?;
        engine.recv().context("cannot start the stage workers")?
    }

    pub fn capabilities(&self) -> &Arc<Capabilities> {
        &self.capabilities
    }

    /// Waits until a device has failed for good, and gives the cause. Every job fails from then on.
    pub async fn lost(mut self) -> String {
        let cause = self.lost.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or_else(|| "the scheduler has stopped".into())
    }

    /// Takes one of the server's session slots.
    pub async fn admit(&self, applicant: Applicant) -> Result<SessionHandle, Full> {
        self.door.send(Admit(applicant)).await.unwrap_or(Err(Full::Closed))
    }

    /// Admits nobody from now on. The sessions that are open go on.
    pub fn close(&self) {
        self.scheduler.do_send(Request::Close);
    }

    /// Brings the gauges up to date, and gives the number of sessions. `None` if the engine can work no more.
    pub async fn survey(&self) -> Option<usize> {
        let (answer, answered) = oneshot::channel();
        self.scheduler.do_send(Request::Survey(answer));
        answered.await.ok().filter(|_| self.lost.borrow().is_none())
    }
}

/// A session's slot. Dropping it cancels the session's jobs, and frees its cache and the slot.
pub struct SessionHandle {
    id: SessionId,
    scheduler: Recipient<Request>,
}

impl SessionHandle {
    fn key(&self, job: JobId) -> JobKey {
        JobKey { session: self.id, job }
    }

    /// Submissions and cancels take effect in the order of the calls.
    pub fn submit(&self, id: JobId, job: Job, results: Recipient<Progress>) {
        self.scheduler.do_send(Request::Submit(self.key(id), job, results));
    }

    pub fn hasten(&self, id: JobId, urgency: Urgency) {
        self.scheduler.do_send(Request::Hasten(self.key(id), urgency));
    }

    /// Gives a stream its next unit.
    pub fn push(&self, id: JobId, unit: Utterance) {
        self.scheduler.do_send(Request::Push(self.key(id), Some(unit)));
    }

    /// The same for a [`Job::Converse`].
    pub fn feed(&self, id: JobId, unit: DuplexUnit) {
        self.scheduler.do_send(Request::Feed(self.key(id), unit));
    }

    /// Ends a stream, after the units that it has been given.
    pub fn close(&self, id: JobId) {
        self.scheduler.do_send(Request::Push(self.key(id), None));
    }

    /// Harmless for a job that has ended.
    pub fn cancel(&self, id: JobId) {
        self.scheduler.do_send(Request::Cancel(self.key(id)));
    }
}

impl Drop for SessionHandle {
    fn drop(&mut self) {
        self.scheduler.do_send(Request::Leave(self.id));
    }
}
