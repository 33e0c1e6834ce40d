//! A thinker on another server, behind an OpenAI-compatible chat endpoint.
//!
//! To the scheduler it is a worker with no device: it sends each job's request at once, and passes the reply on as it
//! comes. Cancelling a job drops its request, which closes the connection.

mod calls;
mod endpoint;
mod request;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Instant;

use actix::prelude::*;

use super::job::{JobError, Stage};
use super::message::{Control, Inlets, Item, JobEvent, JobKey, Push, Update, WorkerId};
use super::outlet::{Assignment, Outlet};
use super::telemetry::Telemetry;
use super::thinker::Question;
use crate::models::roles::Text;
pub use endpoint::{Endpoint, PICTURE_SIDE};

pub struct Remote {
    id: WorkerId,
    endpoint: Rc<Endpoint>,
    jobs: HashMap<JobKey, Request>,
    outlet: Outlet<Text>,
    updates: Recipient<Update>,
    telemetry: Telemetry,
}

struct Request {
    job: Assignment,
    future: Option<SpawnHandle>,
    last_heard: Instant,
}

/// From a request to its actor, which it waits for.
#[derive(Message)]
#[rtype(result = "()")]
struct Received(JobKey, Result<Vec<Item<Text>>, JobError>);

impl Remote {
    pub fn new(id: WorkerId, endpoint: Endpoint, talkers: Inlets<Text>, updates: Recipient<Update>) -> Self {
        let (outlet, telemetry) = (Outlet::new(Stage::Thinker, talkers), Telemetry::new(Stage::Thinker));
        Self { id, endpoint: endpoint.into(), jobs: HashMap::new(), outlet, updates, telemetry }
    }

    fn close(&mut self, key: JobKey, ctx: &mut Context<Self>) {
        if let Some(future) = self.jobs.remove(&key).and_then(|request| request.future) {
            ctx.cancel_future(future);
        }
        self.telemetry.holds(self.jobs.len(), [0; 3]);
    }
}

impl Actor for Remote {
    type Context = Context<Self>;
}

impl Handler<Control> for Remote {
    type Result = ();

    fn handle(&mut self, control: Control, ctx: &mut Context<Self>) {
        match control {
            Control::Open(spec) => {
                self.jobs.insert(
                    spec.key,
                    Request { job: Assignment::new(*spec), future: None, last_heard: Instant::now() },
                );
                self.telemetry.holds(self.jobs.len(), [0; 3]);
            }
            Control::Cancel(key) => self.close(key, ctx),
            Control::Hasten(key, timing) => {
                self.jobs.entry(key).and_modify(|own| own.job.deadline.hasten(timing));
            }
            Control::Due(dues) => {
                for (key, due) in dues {
                    self.jobs.entry(key).and_modify(|own| own.job.deadline.follow(due));
                }
            }
            Control::Forget(_) | Control::Contended(_) => {}
        }
    }
}

impl Handler<Push<Question>> for Remote {
    type Result = ();

    fn handle(&mut self, Push(key, item): Push<Question>, ctx: &mut Context<Self>) {
        let (Item::Unit(question), Some(request)) = (item, self.jobs.get_mut(&key)) else { return };
        let (endpoint, remote) = (Rc::clone(&self.endpoint), ctx.address());
        let answering = async move {
            let last = endpoint.answer(question, async |items| _ = remote.send(Received(key, Ok(items))).await).await;
            remote.do_send(Received(key, last.map(|items| items.into_iter().chain([Item::End]).collect())));
        };
        request.future = Some(ctx.spawn(actix::fut::wrap_future(answering)));
    }
}

impl Handler<Received> for Remote {
    type Result = ();

    fn handle(&mut self, Received(key, received): Received, ctx: &mut Context<Self>) {
        let Some(Request { job, last_heard, .. }) = self.jobs.get_mut(&key) else { return };
        let (mut update, now) = (Update::of(self.id), Instant::now());
        update.events.push((key, JobEvent::Worked(now - std::mem::replace(last_heard, now))));
        match received {
            Ok(items) => items.into_iter().for_each(|item| self.outlet.add(job, item, &mut update, now)),
            Err(error) => update.events.push((key, JobEvent::Failed(error))),
        }
        if matches!(update.events.last(), Some((_, JobEvent::Done | JobEvent::Failed(_)))) {
            self.close(key, ctx);
        }
        self.updates.do_send(update);
        self.outlet.flush();
    }
}
