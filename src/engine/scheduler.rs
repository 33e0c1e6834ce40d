//! The scheduler actor. It admits sessions, places jobs on workers and sets their deadlines, and lends out a CPU.
//! No result passes through it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{oneshot, watch};

use super::admission::{Applicant, Full};
use super::job::{DuplexUnit, Ending, Job, JobError, Progress, Report, Stage, Urgency, Utterance, Voice};
use super::jobs::{Jobs, Rejection};
use super::leases::{Decision, Leases};
use super::message::{Control, Inlets, Item, JobKey, JobSpec, Lease, Returned, Update, WorkerId, push};
use super::plan::{Input, Plan, Setting};
use super::priority::Class;
use super::thinker::Question;
use crate::compute::Backend;
use crate::media::Pixels;
use crate::metrics::METRICS;
use crate::models::batch::SessionId;
use crate::models::roles::Text;

/// How often it looks for jobs that have waited too long, and at how busy the devices are.
const REVIEW: Duration = Duration::from_millis(250);

/// Sent past the mailbox's capacity, so that it keeps its order. A session has only a few jobs at a time.
#[derive(Message)]
#[rtype(result = "()")]
pub enum Request {
    Submit(JobKey, Job, Recipient<Progress>),
    /// The next unit of a stream, or with none its end.
    Push(JobKey, Option<Utterance>),
    Feed(JobKey, DuplexUnit),
    Hasten(JobKey, Urgency),
    Cancel(JobKey),
    Leave(SessionId),
    /// Admit nobody from now on.
    Close,
    /// Bring the gauges up to date, and tell how many sessions there are.
    Survey(oneshot::Sender<usize>),
}

#[derive(Message)]
#[rtype(result = "Result<super::SessionHandle, Full>")]
pub struct Admit(pub Applicant);

pub struct WorkerHandle<B: Backend> {
    pub control: Recipient<Control>,
    /// For a worker on a shared device.
    pub lease: Option<Recipient<Lease<B>>>,
}

/// The stages at which a job can begin.
#[derive(Default)]
pub struct FirstStages {
    pub hearing: Inlets<Utterance>,
    pub sight: Inlets<Pixels>,
    pub thinker: Inlets<Question>,
    pub talker: Inlets<Text>,
    pub duplex: Inlets<DuplexUnit>,
}

/// The workers, as the scheduler is given them.
pub struct Workers<B: Backend> {
    /// By id.
    pub handles: Vec<WorkerHandle<B>>,
    pub first_stages: FirstStages,
    pub leases: Leases,
    /// The shared devices that are free.
    pub devices: Vec<B>,
    pub voices: Vec<Voice>,
}

pub struct Scheduler<B: Backend> {
    jobs: Jobs,
    workers: Workers<B>,
    sessions: HashMap<SessionId, Recipient<Progress>>,
    /// What each worker was last told.
    contended: Vec<bool>,
    /// Why a device can do no more, once one cannot.
    lost: watch::Sender<Option<String>>,
    alarm: Option<SpawnHandle>,
}

impl<B: Backend> Unpin for Scheduler<B> {}

impl<B: Backend> Scheduler<B> {
    pub fn new(jobs: Jobs, workers: Workers<B>, lost: watch::Sender<Option<String>>) -> Self {
        let contended = vec![false; workers.handles.len()];
        Self { jobs, workers, sessions: HashMap::new(), contended, lost, alarm: None }
    }

    fn report(&self, key: JobKey, report: Report) {
        self.sessions.get(&key.session).inspect(|session| session.do_send(Progress { job: key.job, report }));
    }

    fn tell(&self, worker: WorkerId, control: Control) {
        self.workers.handles[worker.0].control.do_send(control);
    }

    fn submit(&mut self, key: JobKey, job: Job, session: Recipient<Progress>, now: Instant) -> Result<(), Rejection> {
        if let Some(cause) = &*self.lost.borrow() {
            return Err(Rejection::Failed(JobError::Device(cause.clone())));
        }
        let setting = Setting {
            voices: &self.workers.voices,
            has_audio_encoder: self.jobs.has_stage(Stage::AudioEncoder),
            is_request: self.jobs.admission.is_request(key.session),
            is_caller: self.jobs.admission.is_caller(key.session, now),
        };
        let (plan, input) = Plan::new(job, &setting, self.jobs.first_submitted(key, now)).map_err(Rejection::Failed)?;
        let route = self.jobs.place(key, &plan, now)?;
        self.report(key, Report::Accepted);
        // Every worker knows of the job before any has input to work on.
        for (place, &worker) in route.iter().enumerate() {
            let spec = JobSpec {
                key,
                timing: plan.timing,
                previous: route[..place].last().map(|previous| self.workers.handles[previous.0].control.clone()),
                next: route.get(place + 1).copied(),
                session: session.clone(),
                voice: plan.voice.clone(),
                sound: plan.sound.clone(),
                sounds: Vec::new(),
            };
            self.tell(worker, Control::Open(spec.into()));
        }
        let (FirstStages { hearing, sight, thinker, talker, .. }, first) =
            (&self.workers.first_stages, route.first().copied());
        match input {
            Input::Hearing(utterance) => feed(hearing, first, key, [Item::Unit(utterance)]),
            Input::Sight(pixels) => feed(sight, first, key, [Item::Unit(pixels)]),
            Input::Thinker(question) => feed(thinker, first, key, [Item::Unit(question)]),
            Input::Talker(text, last) => {
                feed(talker, first, key, text.map(Item::Unit).into_iter().chain([Item::Report(last)]))
            }
            Input::Answered(reports) => reports.into_iter().for_each(|report| self.report(key, report)),
            Input::Stream => return Ok(()),
        }
        if let Some(first) = first.filter(|_| plan.timing.class == Class::Live) {
            self.workers.leases.expect(first, now);
        }
        Ok(())
    }

    fn reject(&self, key: JobKey, rejection: Rejection) {
        let last = match rejection {
            Rejection::QueueFull(stage) => return self.report(key, Report::Refused(stage)),
            Rejection::Failed(error) => Report::Failed(error),
            Rejection::Busy(full) => {
                METRICS.refusals.of(full.name()).inc();
                Report::Busy(full)
            }
        };
        self.report(key, Report::Accepted);
        self.report(key, last);
    }

    fn cancel(&mut self, key: JobKey) {
        self.jobs.remove(key).into_iter().for_each(|worker| self.tell(worker, Control::Cancel(key)));
    }

    fn fail(&mut self, key: JobKey, error: JobError) {
        self.cancel(key);
        self.report(key, Report::Failed(error));
    }

    fn take(&mut self, update: Update, returns_lease: bool) {
        let now = Instant::now();
        self.workers.leases.update(&update, returns_lease, now);
        update.step.inspect(|step| self.jobs.stepped(update.worker, step, now));
        for (key, event) in update.events {
            self.jobs.record(update.worker, key, event, now).into_iter().for_each(|error| self.fail(key, error));
        }
        if let Some(fault) = update.lost {
            let all: Vec<JobKey> = self.jobs.keys().collect();
            all.into_iter().for_each(|key| self.fail(key, JobError::Device(fault.cause.clone())));
            self.lost.send_replace(Some(fault.cause));
        }
    }

    /// Gives out the shared devices that are free.
    fn lend(&mut self, ctx: &mut Context<Self>) {
        let Workers { handles, leases, devices, .. } = &mut self.workers;
        self.alarm.take().map(|alarm| ctx.cancel_future(alarm));
        loop {
            let now = Instant::now();
            match leases.decide(devices.len(), now) {
                Decision::Idle => return,
                Decision::WaitUntil(until) => return self.alarm = Some(ctx.run_later(until - now, Self::lend)),
                Decision::Lend(worker, class) => {
                    let (Some(lessee), Some(device)) = (&handles[worker.0].lease, devices.pop()) else { return };
                    lessee.do_send(Lease(device, class));
                }
            }
        }
    }

    fn review(&mut self, _: &mut Context<Self>) {
        let now = Instant::now();
        self.jobs.timed_out(now).into_iter().for_each(|(key, error)| self.fail(key, error));
        let has_rivals = self.jobs.admission.talking(now) > 1;
        for worker in (0..self.contended.len()).map(WorkerId) {
            let is_contended = has_rivals && self.jobs.admission.capacity.is_busy(worker, now);
            if std::mem::replace(&mut self.contended[worker.0], is_contended) != is_contended {
                self.tell(worker, Control::Contended(is_contended));
            }
        }
    }

    fn survey(&self, now: Instant) -> usize {
        let admission = &self.jobs.admission;
        METRICS.sessions.set(admission.sessions() as i64);
        METRICS.sessions_talking.set(admission.talking(now) as i64);
        METRICS.talking_limit.set(admission.talking_limit(now).try_into().unwrap_or(i64::MAX));
        METRICS.jobs.set(self.jobs.count() as i64);
        admission.sessions()
    }
}

/// Gives a job's first worker all of its input.
fn feed<T: Send>(inlets: &Inlets<T>, first: Option<WorkerId>, key: JobKey, items: impl IntoIterator<Item = Item<T>>) {
    let Some(first) = first else { return };
    items.into_iter().chain([Item::End]).for_each(|item| push(inlets, first, key, item));
}

impl<B: Backend> Actor for Scheduler<B> {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(REVIEW, Self::review);
    }
}

impl<B: Backend> Handler<Admit> for Scheduler<B> {
    type Result = Result<super::SessionHandle, Full>;

    fn handle(&mut self, Admit(applicant): Admit, ctx: &mut Context<Self>) -> Self::Result {
        let id = self.jobs.admission.admit(applicant, Instant::now());
        let id = id.inspect_err(|full| _ = METRICS.refusals.of(full.name()).inc());
        id.map(|id| super::SessionHandle { id, scheduler: ctx.address().recipient() })
    }
}

impl<B: Backend> Handler<Request> for Scheduler<B> {
    type Result = ();

    fn handle(&mut self, request: Request, ctx: &mut Context<Self>) {
        let now = Instant::now();
        match request {
            Request::Submit(key, job, session) => {
                self.sessions.insert(key.session, session.clone());
                self.submit(key, job, session, now).unwrap_or_else(|rejection| self.reject(key, rejection));
            }
            Request::Push(key, unit) => {
                let Some((_, &[worker])) = self.jobs.running(key).filter(|(plan, _)| plan.timing.is_periodic) else {
                    return;
                };
                let hearing = &self.workers.first_stages.hearing;
                match unit {
                    Some(unit) => push(hearing, worker, key, Item::Unit(unit)),
                    None => feed(hearing, Some(worker), key, [Item::Report(Report::Finished(Ending::default()))]),
                }
                self.jobs.admission.talks_until(key.session, now);
            }
            Request::Feed(key, unit) => {
                let Some((_, &[worker])) = self.jobs.running(key) else { return };
                push(&self.workers.first_stages.duplex, worker, key, Item::Unit(unit));
                self.jobs.admission.talks_until(key.session, now);
            }
            Request::Hasten(key, urgency) => {
                self.jobs.hasten(key, urgency, now);
                let Some((plan, route)) = self.jobs.running(key) else { return };
                route.iter().for_each(|&worker| self.tell(worker, Control::Hasten(key, plan.timing)));
            }
            Request::Cancel(key) => self.cancel(key),
            Request::Leave(session) => {
                let own: Vec<JobKey> = self.jobs.keys().filter(|key| key.session == session).collect();
                own.into_iter().for_each(|key| self.cancel(key));
                self.jobs.leave(session);
                if self.sessions.remove(&session).is_some() {
                    self.workers.handles.iter().for_each(|worker| worker.control.do_send(Control::Forget(session)));
                }
            }
            Request::Close => self.jobs.admission.is_closed = true,
            Request::Survey(answer) => drop(answer.send(self.survey(now))),
        }
        self.lend(ctx);
    }
}

impl<B: Backend> Handler<Update> for Scheduler<B> {
    type Result = ();

    fn handle(&mut self, update: Update, ctx: &mut Context<Self>) {
        self.take(update, false);
        self.lend(ctx);
    }
}

impl<B: Backend> Handler<Returned<B>> for Scheduler<B> {
    type Result = ();

    fn handle(&mut self, Returned(device, update): Returned<B>, ctx: &mut Context<Self>) {
        self.workers.devices.push(device);
        self.take(update, true);
        self.lend(ctx);
    }
}
