//! A stage worker: an actor on a thread of its own, which runs any [`Model`] for all the jobs that are placed on it.
//!
//! With a device of its own it steps for as long as a job is ready, and reads its mailbox between steps. On a shared
//! device it tells the scheduler what it has ready, and takes one step for each lease.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;

use super::job::{JobError, Stage};
use super::message::{
    Control, Demand, Dues, Inlets, Item, JobEvent, JobKey, JobSpec, Lease, Member, Push, Returned, StepRecord, Update,
    WorkerId,
};
use super::outlet::Outlet;
use super::priority::{Class, Shares};
use super::queue::RunQueue;
use super::sequences::{Change, SequenceOf, Sequences};
use super::telemetry::Telemetry;
use crate::compute::Backend;
use crate::models::batch::{Limits, Model};
use crate::pool;

/// Makes a model's output into items for the stage after it, whose input is `N`.
pub type Convert<O, N> = fn(O, &mut JobSpec) -> Vec<Item<N>>;

/// All that makes a worker, but for its model.
pub struct WorkerSpec<B: Backend, O, N: Send + 'static> {
    pub id: WorkerId,
    pub stage: Stage,
    pub limits: Limits,
    pub lead: Duration,
    /// `None` on a shared device.
    pub device: Option<B>,
    pub next: Inlets<N>,
    pub convert: Convert<O, N>,
    pub updates: Recipient<Update>,
    pub returns: Recipient<Returned<B>>,
}

pub struct Worker<B: Backend, M: Model<B>, N: Send + 'static> {
    stage: Stage,
    model: Arc<M>,
    sequences: Sequences<B, M>,
    queue: RunQueue,
    convert: Convert<M::Output, N>,
    outlet: Outlet<N>,
    /// For the stages before this one.
    dues: Vec<(Recipient<Control>, Dues)>,
    /// What the scheduler has yet to be told.
    update: Update,
    told: Option<Demand>,
    updates: Recipient<Update>,
    returns: Recipient<Returned<B>>,
    own_device: Option<(B, Shares)>,
    is_step_queued: bool,
    alarm: Option<(Instant, SpawnHandle)>,
    telemetry: Telemetry,
}

impl<B: Backend, M: Model<B>, N: Send> Unpin for Worker<B, M, N> {}

/// A worker's message to itself, which comes after all that is already in its mailbox.
#[derive(Message)]
#[rtype(result = "()")]
struct TakeStep;

/// From the CPU pool, with whether the model panicked there.
#[derive(Message)]
#[rtype(result = "()")]
struct Prepared<S: 'static>(JobKey, S, bool);

impl<B: Backend, M: Model<B>, N: Send> Worker<B, M, N> {
    pub fn new(spec: WorkerSpec<B, M::Output, N>, model: Arc<M>, memory: M::Memory) -> Self {
        Self {
            stage: spec.stage,
            sequences: Sequences::new(Arc::clone(&model), spec.limits, memory),
            model,
            queue: RunQueue::new(spec.lead),
            convert: spec.convert,
            outlet: Outlet::new(spec.stage, spec.next),
            dues: Vec::new(),
            update: Update::of(spec.id),
            told: None,
            updates: spec.updates,
            returns: spec.returns,
            own_device: spec.device.map(|device| (device, Shares::default())),
            is_step_queued: false,
            alarm: None,
            telemetry: Telemetry::new(spec.stage),
        }
    }

    /// One step for the first job of this class, and for all that can share it.
    fn step(&mut self, device: &mut B, class: Class, ctx: &mut Context<Self>) {
        let began = Instant::now();
        let order = self.queue.order(&self.sequences.ready(), class, began);
        let Some(first) = order.first() else { return };
        let stepped = catch_unwind(AssertUnwindSafe(|| self.sequences.step(device, &order)));
        let stepped = match (stepped, device.synchronize()) {
            (Ok(stepped), Ok(())) => stepped,
            (Err(_), Ok(())) => return self.restart(JobError::Panicked(self.stage)),
            (_, Err(fault)) if fault.is_fatal => {
                self.restart(JobError::Device(fault.cause.clone()));
                return self.update.lost = Some(fault);
            }
            (_, Err(fault)) => {
                tracing::warn!("the {} lost its work: {fault}", self.stage.name());
                self.restart(JobError::Device(fault.cause));
                // Its memory is given back before the next step makes it again.
                return self.update.lost = device.synchronize().err();
            }
        };
        let (now, mut members) = (Instant::now(), Vec::new());
        let took = now - began;
        self.telemetry.stepped(took, stepped.len());
        for &(key, bound) in &stepped {
            self.queue.charge(key.session, took / stepped.len() as u32, now);
            let has_begun = self.queue.job(key).is_some_and(|job| job.deadline.due().has_begun);
            members.push(Member { key, bound, has_begun });
        }
        self.update.step = Some(StepRecord { took, priority: first.priority, members });
        order.iter().for_each(|place| self.advance(place.key, ctx));
    }

    /// A panic or a passing fault costs this worker's jobs and caches, not the server.
    fn restart(&mut self, error: JobError) {
        self.telemetry.restarted();
        for key in self.sequences.reset() {
            self.fail(key, error.clone());
        }
    }

    /// For whatever calls the model between steps.
    fn guarded<T>(&mut self, call: impl FnOnce(&mut Sequences<B, M>) -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut self.sequences)));
        outcome.inspect_err(|_| self.restart(JobError::Panicked(self.stage))).ok()
    }

    fn fail(&mut self, key: JobKey, error: JobError) {
        self.queue.close(key);
        self.update.events.push((key, JobEvent::Failed(error)));
    }

    /// Feeds a job's sequence, and passes on what it has made.
    fn advance(&mut self, key: JobKey, ctx: &mut Context<Self>) {
        let is_live = self.queue.job(key).is_some_and(|job| job.deadline.timing().class == Class::Live);
        let Some(changes) = self.guarded(|sequences| sequences.advance(key, is_live)) else { return };
        let now = Instant::now();
        for change in changes {
            let Some(job) = self.queue.job(key) else { return };
            match change {
                Change::Began(arrived) => job.deadline.begin_unit(arrived),
                Change::Output(output) => {
                    for item in (self.convert)(output, &mut job.spec) {
                        self.outlet.add(job, item, &mut self.update, now);
                    }
                }
                Change::Holds(backlog) => {
                    let Some((previous, due)) = job.tell_previous(backlog) else { continue };
                    match self.dues.iter_mut().find(|(other, _)| other == previous) {
                        Some((_, dues)) => dues.push((key, due)),
                        None => self.dues.push((previous.clone(), vec![(key, due)])),
                    }
                }
                Change::NeedsCpu(mut sequence) => {
                    let (model, worker) = (Arc::clone(&self.model), ctx.address());
                    pool::spawn(if is_live { pool::Priority::Live } else { pool::Priority::Bulk }, move || {
                        let has_panicked = catch_unwind(AssertUnwindSafe(|| model.prepare(&mut sequence))).is_err();
                        worker.do_send(Prepared(key, sequence, has_panicked));
                    });
                }
                Change::Calls(reports) => {
                    for item in reports.into_iter().map(Item::Report) {
                        self.outlet.add(job, item, &mut self.update, now);
                    }
                }
                Change::Finished(reports) => {
                    for item in reports.into_iter().map(Item::Report).chain([Item::End]) {
                        self.outlet.add(job, item, &mut self.update, now);
                    }
                    self.queue.close(key);
                }
                Change::Failed(error) => self.fail(key, error),
            }
        }
    }

    /// Ends every message: tells the scheduler, sends the results on, and sees to the next step.
    fn settle(&mut self, leased: Option<B>, ctx: &mut Context<Self>) {
        let (now, ready, preparing) = (Instant::now(), self.sequences.ready(), self.sequences.preparing());
        let (firsts, wake) = self.queue.demand(&ready, now);
        self.telemetry.holds(ready.len() + preparing.len(), self.sequences.page_counts());
        if self.own_device.is_none() {
            let is_urgent = |&key: &JobKey| self.queue.priority(key, now).is_some_and(|priority| priority.is_urgent);
            self.update.demand = Demand { ready: firsts, is_preparing: preparing.iter().any(is_urgent) };
        } else if firsts.iter().any(Option::is_some) && !std::mem::replace(&mut self.is_step_queued, true) {
            ctx.address().do_send(TakeStep);
        }
        let empty = Update::of(self.update.worker);
        let update = std::mem::replace(&mut self.update, empty);
        let is_news = self.told.replace(update.demand.clone()).as_ref() != Some(&update.demand)
            || update.step.is_some()
            || update.lost.is_some()
            || !update.events.is_empty();
        match leased {
            Some(device) => self.returns.do_send(Returned(device, update)),
            None if is_news => self.updates.do_send(update),
            None => {}
        }
        self.outlet.flush();
        self.dues.drain(..).for_each(|(previous, dues)| previous.do_send(Control::Due(dues)));
        if let Some(wake) = wake.filter(|wake| self.alarm.is_none_or(|(set, _)| *wake < set)) {
            let ring = |worker: &mut Self, ctx: &mut Context<Self>| {
                worker.alarm = None;
                worker.settle(None, ctx);
            };
            if let Some((_, later)) = self.alarm.replace((wake, ctx.run_later(wake - now, ring))) {
                ctx.cancel_future(later);
            }
        }
    }
}

impl<B: Backend, M: Model<B>, N: Send> Actor for Worker<B, M, N> {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.telemetry.holds(0, self.sequences.page_counts());
    }
}

impl<B: Backend, M: Model<B>, N: Send> Handler<Control> for Worker<B, M, N> {
    type Result = ();

    fn handle(&mut self, control: Control, ctx: &mut Context<Self>) {
        match control {
            Control::Open(spec) => {
                self.sequences.open(spec.key);
                return self.queue.open(*spec);
            }
            Control::Cancel(key) => {
                self.guarded(|sequences| sequences.close(key));
                self.queue.close(key);
            }
            Control::Hasten(key, timing) => {
                self.queue.job(key).into_iter().for_each(|job| job.deadline.hasten(timing));
                self.advance(key, ctx);
            }
            Control::Forget(session) => {
                self.guarded(|sequences| sequences.forget(session));
                self.queue.forget(session);
            }
            Control::Due(dues) => {
                for (key, due) in dues {
                    self.queue.job(key).into_iter().for_each(|job| job.deadline.follow(due));
                    self.advance(key, ctx);
                }
            }
            Control::Contended(is_contended) => self.queue.is_contended = is_contended,
        }
        self.settle(None, ctx);
    }
}

impl<B: Backend, M: Model<B>, N: Send> Handler<Push<M::Input>> for Worker<B, M, N> {
    type Result = ();

    fn handle(&mut self, Push(key, item): Push<M::Input>, ctx: &mut Context<Self>) {
        let now = Instant::now();
        // The scheduler may be keeping a shared device free until it hears what this input has led to.
        if self.own_device.is_none() && self.queue.priority(key, now).is_none_or(|priority| priority.is_urgent) {
            self.told = None;
        }
        self.sequences.push(key, item, now);
        self.advance(key, ctx);
        self.settle(None, ctx);
    }
}

impl<B: Backend, M: Model<B>, N: Send> Handler<Prepared<SequenceOf<B, M>>> for Worker<B, M, N> {
    type Result = ();

    fn handle(&mut self, Prepared(key, sequence, has_panicked): Prepared<SequenceOf<B, M>>, ctx: &mut Context<Self>) {
        let waiting = self.guarded(|sequences| sequences.prepared(key, sequence)).unwrap_or_default();
        if has_panicked {
            self.guarded(|sequences| sequences.close(key));
            self.fail(key, JobError::Panicked(self.stage));
        }
        // A job that has just had its turn goes last.
        waiting.into_iter().filter(|other| *other != key).chain([key]).for_each(|key| self.advance(key, ctx));
        self.settle(None, ctx);
    }
}

impl<B: Backend, M: Model<B>, N: Send> Handler<Lease<B>> for Worker<B, M, N> {
    type Result = ();

    fn handle(&mut self, Lease(mut device, class): Lease<B>, ctx: &mut Context<Self>) {
        self.step(&mut device, class, ctx);
        self.settle(Some(device), ctx);
    }
}

impl<B: Backend, M: Model<B>, N: Send> Handler<TakeStep> for Worker<B, M, N> {
    type Result = ();

    fn handle(&mut self, _: TakeStep, ctx: &mut Context<Self>) {
        self.is_step_queued = false;
        let Some((mut device, mut shares)) = self.own_device.take() else { return };
        let began = Instant::now();
        let (firsts, _) = self.queue.demand(&self.sequences.ready(), began);
        if let Some(first) = firsts.into_iter().flatten().min_by_key(|first| shares.rank(first, began)) {
            self.step(&mut device, first.class, ctx);
            shares.charge(first.class, began.elapsed(), Instant::now());
        }
        self.own_device = Some((device, shares));
        self.settle(None, ctx);
    }
}

#[cfg(test)]
mod tests;
