//! The jobs that have been accepted: where each runs, what it has cost, and when it has waited too long. It is told
//! the time, and sees none of their data.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::admission::{Admission, Full};
use super::duplex::Overruns;
use super::job::{JobError, Stage, Urgency};
use super::message::{JobEvent, JobKey, StepRecord, WorkerId};
use super::plan::Plan;
use super::priority::Class;
use crate::models::batch::{Bound, SessionId};

/// One long prompt says little of what the next caller will cost, so a first result counts for at most this many short turns.
const DEAREST_TURNS: u32 = 2;
/// An upload may also wait this many times its own length, since it shares what live turns leave with other uploads.
const UPLOAD_PATIENCE: u32 = 10;

pub struct Jobs {
    pub admission: Admission,
    /// Each worker's stage, and the most jobs that it may hold.
    workers: Vec<(Stage, usize)>,
    /// How many each holds.
    held: Vec<usize>,
    /// The worker that has each session's prefix cache.
    thinkers: HashMap<SessionId, WorkerId>,
    /// The sessions that have been let in to a full-duplex model.
    conversing: HashSet<SessionId>,
    running: BTreeMap<JobKey, Running>,
    /// When each job that has been refused was first submitted.
    refused: BTreeMap<JobKey, Instant>,
    timeout_s: u32,
    pub overruns: Overruns,
}

struct Running {
    plan: Plan,
    /// The workers that have yet to finish with it.
    route: Vec<WorkerId>,
    /// The time of the steps that it has been part of.
    worked: Duration,
    delivered: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Rejection {
    QueueFull(Stage),
    Busy(Full),
    Failed(JobError),
}

impl Jobs {
    pub fn new(admission: Admission, workers: Vec<(Stage, usize)>, timeout_s: u32) -> Self {
        let held = vec![0; workers.len()];
        Self {
            admission,
            workers,
            held,
            thinkers: HashMap::new(),
            conversing: HashSet::new(),
            running: BTreeMap::new(),
            refused: BTreeMap::new(),
            timeout_s,
            overruns: Overruns::default(),
        }
    }

    pub fn has_stage(&self, stage: Stage) -> bool {
        self.workers.iter().any(|(own, _)| *own == stage)
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    /// A job that was refused keeps its place in time.
    pub fn first_submitted(&self, key: JobKey, now: Instant) -> Instant {
        self.refused.get(&key).copied().unwrap_or(now)
    }

    /// Gives the job a worker at each of its stages. A reply cannot be refused in mid-sentence, so it holds its place
    /// at all of them from the start.
    pub fn place(&mut self, key: JobKey, plan: &Plan, now: Instant) -> Result<Vec<WorkerId>, Rejection> {
        self.refused.remove(&key);
        let mut route = Vec::new();
        for &stage in &plan.stages {
            let worker = self.worker_for(key.session, stage).ok_or(Rejection::Failed(JobError::NoStage(stage)))?;
            // Half of every queue is kept for live turns.
            let (places, is_live) = (self.workers[worker.0].1, plan.timing.class == Class::Live);
            let held = self.held[worker.0];
            // A conversation keeps its place until it ends, so none is worth waiting for.
            let is_too_slow = held > 0 && self.overruns.is_recent(now) && !self.conversing.contains(&key.session);
            if stage == Stage::Duplex && (held >= places || is_too_slow) {
                let all = self.workers.iter().zip(&self.held).filter(|((own, _), _)| *own == stage);
                return Err(Rejection::Busy(Full::Talking(all.map(|(_, held)| held).sum())));
            }
            if held < if is_live && plan.timing.is_awaited() { places } else { places.div_ceil(2) } {
                route.push(worker);
            } else if self.has_timed_out(plan, Duration::ZERO, now) {
                return Err(Rejection::Failed(JobError::TimedOut(self.timeout_s)));
            } else {
                self.refused.insert(key, plan.timing.since);
                return Err(Rejection::QueueFull(stage));
            }
        }
        if plan.is_talk {
            self.admission.begin_turn(key.session, now).map_err(Rejection::Busy)?;
        }
        for (worker, stage) in route.iter().zip(&plan.stages) {
            self.held[worker.0] += 1;
            self.thinkers.extend((*stage == Stage::Thinker).then_some((key.session, *worker)));
            self.conversing.extend((*stage == Stage::Duplex).then_some(key.session));
        }
        let running =
            Running { plan: plan.clone(), route: route.clone(), worked: Duration::ZERO, delivered: Duration::ZERO };
        self.running.extend((!route.is_empty()).then_some((key, running)));
        Ok(route)
    }

    /// A session stays with its thinker. At any other stage a job goes to the worker with the fewest.
    fn worker_for(&self, session: SessionId, stage: Stage) -> Option<WorkerId> {
        let pool = (0..self.workers.len()).filter(|&worker| self.workers[worker].0 == stage).map(WorkerId);
        if stage != Stage::Thinker {
            return pool.min_by_key(|worker| self.held[worker.0]);
        }
        let sessions = |worker: &WorkerId| self.thinkers.values().filter(|thinker| *thinker == worker).count();
        self.thinkers.get(&session).copied().or_else(|| pool.min_by_key(sessions))
    }

    pub fn running(&self, key: JobKey) -> Option<(&Plan, &[WorkerId])> {
        self.running.get(&key).map(|job| (&job.plan, &job.route[..]))
    }

    pub fn hasten(&mut self, key: JobKey, urgency: Urgency, now: Instant) {
        self.refused.entry(key).and_modify(|since| *since = now);
        self.running.entry(key).and_modify(|job| job.plan.hasten(urgency, now));
    }

    /// Gives the workers that still have it.
    pub fn remove(&mut self, key: JobKey) -> Vec<WorkerId> {
        self.refused.remove(&key);
        let route = self.running.remove(&key).map(|job| job.route).unwrap_or_default();
        route.iter().for_each(|worker| self.held[worker.0] -= 1);
        route
    }

    pub fn keys(&self) -> impl Iterator<Item = JobKey> {
        self.running.keys().chain(self.refused.keys()).copied()
    }

    /// Once its jobs have been removed.
    pub fn leave(&mut self, session: SessionId) {
        self.thinkers.remove(&session);
        self.conversing.remove(&session);
        self.admission.leave(session);
    }

    /// Only time spent waiting for others counts, so a slow model alone never times out.
    fn has_timed_out(&self, plan: &Plan, excused: Duration, now: Instant) -> bool {
        let patience = if plan.timing.class == Class::Bulk { UPLOAD_PATIENCE } else { 1 };
        let limit = Duration::from_secs(self.timeout_s.into()) + patience * plan.listens + excused;
        self.timeout_s > 0 && plan.timing.is_awaited() && !plan.timing.is_periodic && now - plan.timing.since > limit
    }

    pub fn timed_out(&self, now: Instant) -> Vec<(JobKey, JobError)> {
        let late =
            self.running.iter().filter(|(_, job)| self.has_timed_out(&job.plan, job.worked + job.delivered, now));
        late.map(|(key, _)| (*key, JobError::TimedOut(self.timeout_s))).collect()
    }

    pub fn stepped(&mut self, worker: WorkerId, StepRecord { took, members, .. }: &StepRecord, now: Instant) {
        if self.workers[worker.0].0 == Stage::Duplex {
            self.overruns.note(*took, now);
        }
        let computing = members.iter().filter(|member| member.bound == Bound::Compute).count();
        let unbegun = members.iter().filter(|member| !member.has_begun).count();
        let dearest = DEAREST_TURNS * self.admission.capacity.short_turn(worker);
        self.admission.capacity.stepped(
            worker,
            *took,
            (computing == 0 && !members.is_empty()).then_some(members.len()),
            now,
        );
        for member in members {
            let Some(job) = self.running.get_mut(&member.key) else { continue };
            let (session, is_odd) = (member.key.session, !member.has_begun && job.worked > dearest);
            job.worked += *took;
            if !job.plan.is_talk || job.plan.timing.class != Class::Live || is_odd {
                continue;
            }
            // A first result cannot wait for a batch to gather, so the step is taken for it.
            let capacity = &mut self.admission.capacity;
            match member.bound {
                Bound::Compute => capacity.charge(session, worker, *took / computing as u32, now),
                Bound::Memory if !member.has_begun && computing == 0 => {
                    capacity.charge(session, worker, *took / unbegun as u32, now)
                }
                Bound::Memory => capacity.charge_shared_step(session, worker, now),
            }
        }
    }

    /// Gives the job's error, if it has failed.
    pub fn record(&mut self, worker: WorkerId, key: JobKey, event: JobEvent, now: Instant) -> Option<JobError> {
        // The job may have been cancelled meanwhile.
        let Running { plan, route, worked, delivered } = self.running.get_mut(&key)?;
        match event {
            JobEvent::Failed(error) => return Some(error),
            JobEvent::Delivered { length, until } => {
                *delivered += length;
                self.admission.talks_until(key.session, until);
                if plan.is_talk && plan.timing.class == Class::Live {
                    self.admission.capacity.add_conversation(key.session, length, now);
                }
            }
            JobEvent::LateFrame => self.overruns.note(Duration::MAX, now),
            JobEvent::Worked(took) => *worked += took,
            JobEvent::Done => {
                route.retain(|other| *other != worker);
                self.held[worker.0] -= 1;
                if route.is_empty() {
                    plan.turn.inspect(|turn| self.admission.heard(key.session, *turn, plan.timing.is_speculative, now));
                    self.running.remove(&key);
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests;
