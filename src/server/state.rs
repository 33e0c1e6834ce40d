//! What the routes share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::access::Access;
use super::calls::Port;
use super::refusal::Refusal;
use crate::config::{self, Config};
use crate::engine::{Applicant, SessionHandle, Tenant};
use crate::metrics::{Counted, METRICS};
use crate::protocol::{Code, Error, ServerFacts};
use crate::session::Sessions;

pub struct State {
    pub config: config::Server,
    pub max_turn_s: u32,
    pub max_upload_bytes: u64,
    pub max_upload_s: u32,
    pub access: Access,
    pub phase: watch::Receiver<Phase>,
    lines: Arc<Semaphore>,
    /// Each key's share of them.
    shares: Vec<Arc<Semaphore>>,
    lines_taken: AtomicU64,
}

#[derive(Clone)]
pub enum Phase {
    Loading,
    Serving(Warm),
    /// With the time at which what is still open fails.
    Draining(Warm, Instant),
}

#[derive(Clone)]
pub struct Warm {
    pub sessions: Sessions,
    pub facts: Arc<ServerFacts>,
    pub webrtc: Option<Port>,
}

/// A connection's leave to buffer a message, which it needs before it has a session.
pub struct Line {
    _place: (OwnedSemaphorePermit, OwnedSemaphorePermit, Counted),
}

impl State {
    pub fn new(config: &Config, phase: watch::Receiver<Phase>) -> Self {
        let config::Server { max_sessions, max_sessions_per_key: per_key, api_keys, .. } = &config.server;
        // Room for every session, for as many that are resuming or being refused, and for a few more.
        let lines = 2 * max_sessions + 64;
        let share = if (1..*max_sessions).contains(per_key) { lines * per_key / max_sessions } else { lines };
        let (max_upload_bytes, max_upload_s) = config.server.upload_limits(config.session.max_turn_s.get());
        Self {
            max_upload_bytes,
            max_upload_s,
            config: config.server.clone(),
            max_turn_s: config.session.max_turn_s.get(),
            access: Access::new(&config.server),
            phase,
            lines: Semaphore::new(lines).into(),
            shares: (0..api_keys.len().max(1)).map(|_| Semaphore::new(share).into()).collect(),
            lines_taken: AtomicU64::new(0),
        }
    }

    pub fn warm(&self) -> Result<Warm, Refusal> {
        match &*self.phase.borrow() {
            Phase::Loading => Err(Error::new(Code::ServerFull, "the models are loading; try again later").into()),
            Phase::Serving(warm) | Phase::Draining(warm, _) => Ok(warm.clone()),
        }
    }

    /// For a request that submits its own jobs.
    pub async fn admit_request(&self, tenant: Tenant) -> Result<SessionHandle, Refusal> {
        let admitted = self.warm()?.sessions.engine.admit(Applicant { tenant, talks_at_once: true }).await;
        Ok(admitted.map_err(|full| Error::new(Code::ServerFull, full.to_string()))?)
    }

    /// Waits until the server is stopping, and its work has had its time to finish.
    pub async fn drained(&self) {
        let mut phase = self.phase.clone();
        loop {
            let deadline =
                if let Phase::Draining(_, deadline) = *phase.borrow_and_update() { Some(deadline) } else { None };
            let has_changed = match deadline {
                Some(deadline) => matches!(tokio::time::timeout_at(deadline.into(), phase.changed()).await, Ok(Ok(()))),
                None => phase.changed().await.is_ok(),
            };
            if !has_changed {
                return;
            }
        }
    }

    /// Since the server started.
    pub fn lines_taken(&self) -> u64 {
        self.lines_taken.load(Ordering::Relaxed)
    }

    pub fn take_line(&self, tenant: Tenant) -> Result<Line, Refusal> {
        let take = |lines: &Arc<Semaphore>, whose: &str| {
            Arc::clone(lines).try_acquire_owned().map_err(|_| {
                METRICS.refusals.of("connections").inc();
                Error::new(Code::ServerFull, format!("{whose} has too many connections; try again later"))
            })
        };
        let (place, share) = (take(&self.lines, "the server")?, take(&self.shares[tenant.0], "this API key")?);
        self.lines_taken.fetch_add(1, Ordering::Relaxed);
        Ok(Line { _place: (place, share, Counted::among(METRICS.connections.clone())) })
    }
}
