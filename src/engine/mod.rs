//! Runs the models for every session.

mod job;

use std::sync::Arc;

use actix::Recipient;

use crate::config::Config;
pub use job::*;

/// A handle on the scheduler and its stage workers.
#[derive(Clone)]
pub struct Engine {
    capabilities: Arc<Capabilities>,
}

/// The server holds as many sessions as it may.
#[derive(Debug, thiserror::Error)]
#[error("the server is at its limit of {limit} sessions; try again later")]
pub struct Full {
    pub limit: usize,
}

impl Engine {
    /// Downloads, loads and warms up the models, and starts the actors on threads of their own.
    /// Blocks until they are ready. Needs no running actix system.
    pub fn start(_config: &Config) -> anyhow::Result<Self> {
        anyhow::bail!("no pipeline is built in yet")
    }

    pub fn capabilities(&self) -> &Arc<Capabilities> {
        &self.capabilities
    }

    /// Takes one of the server's session slots.
    pub async fn admit(&self) -> Result<Seat, Full> {
        Err(Full { limit: 0 })
    }
}

/// A session's slot. Dropping it cancels the session's jobs, and frees its cache and the slot.
pub struct Seat {}

impl Seat {
    /// Submissions and cancels take effect in the order of the calls.
    pub fn submit(&self, _id: JobId, _job: Job, _results: Recipient<Progress>) {}

    /// Harmless for a job that has ended.
    pub fn cancel(&self, _id: JobId) {}
}
