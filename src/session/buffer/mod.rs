//! The append buffer actor: a shell around [`Intake`].

mod intake;
mod packetizer;
mod pixels;
mod quota;
mod recordings;
mod stream;

use std::collections::VecDeque;
use std::time::Instant;

use actix::prelude::*;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::yield_now;

use super::input::{Input, Receipt};
use crate::metrics::{Counted, METRICS};
use crate::pool::{self, Priority};
use crate::protocol::{Command, Request};
pub use intake::Intake;

pub struct AppendBuffer {
    /// `None` while the CPU pool has it.
    intake: Option<Box<Intake>>,
    /// The commands that have come meanwhile. Their permits bound them.
    deferred: Vec<Incoming>,
    session: Recipient<Input>,
    /// The room that waiting commands take in the session's bounded input.
    room: Option<OwnedSemaphorePermit>,
    /// For each of the commands that wait whole, the room taken by all that came before it.
    marks: VecDeque<usize>,
    taken: usize,
    /// Only the newest socket is listened to.
    generation: u64,
    timer: Option<SpawnHandle>,
    _counted: Counted,
}

/// A client's command. Its permit bounds this actor's mailbox.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Incoming {
    pub request: Request,
    pub room: Option<OwnedSemaphorePermit>,
    pub generation: u64,
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum FromSession {
    Receipt(Receipt),
    Attached { generation: u64 },
    Ended,
}

impl AppendBuffer {
    pub fn new(intake: Intake, session: Recipient<Input>) -> Self {
        Self {
            intake: Some(Box::new(intake)),
            deferred: Vec::new(),
            session,
            room: None,
            marks: VecDeque::new(),
            taken: 0,
            generation: 0,
            timer: None,
            _counted: Counted::among(METRICS.actors.of("append_buffer")),
        }
    }

    fn push(&mut self, incoming: Incoming) {
        let Some(intake) = &mut self.intake else { return self.deferred.push(incoming) };
        let Incoming { request, room, .. } = incoming;
        match intake.push(request, Instant::now()) {
            Some(passing) => self.session.do_send(passing),
            None => {
                self.marks.push_back(self.taken);
                self.taken += room.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
                match (&mut self.room, room) {
                    (Some(held), Some(room)) => held.merge(room),
                    (Some(_), None) => {}
                    (held, room) => *held = room,
                }
            }
        }
    }

    fn pump(&mut self, ctx: &mut Context<Self>) {
        let (Some(intake), now) = (&mut self.intake, Instant::now()) else { return };
        if let Some(priority) = intake.backlog(now) {
            return self.convert(priority, ctx);
        }
        if let Some(input) = intake.next(now) {
            self.session.do_send(input);
        }
        let (commands, audio) = intake.waiting();
        self.marks.drain(..self.marks.len().saturating_sub(commands));
        if let Some(room) = &mut self.room {
            let needed = audio + self.marks.front().map_or(0, |before| self.taken - before);
            drop(room.split(room.num_permits().saturating_sub(needed)));
        }
        let timer = intake.deadline().map(|due| ctx.run_later(due.saturating_duration_since(now), Self::pump));
        if let Some(old) = std::mem::replace(&mut self.timer, timer) {
            ctx.cancel_future(old);
        }
    }

    /// Has the CPU pool take one step of a long conversion. No receipt is due meanwhile, since the session is ready.
    fn convert(&mut self, priority: Priority, ctx: &mut Context<Self>) {
        let Some(mut intake) = self.intake.take() else { return };
        let converting = pool::run(priority, move || {
            intake.convert();
            intake
        });
        ctx.spawn(converting.into_actor(self).map(|converted, buffer, ctx| match converted {
            Ok(intake) => {
                buffer.intake = Some(intake);
                std::mem::take(&mut buffer.deferred).into_iter().for_each(|incoming| buffer.push(incoming));
                buffer.pump(ctx);
            }
            Err(pool::Panicked) => {
                let command = Command::Close { reason: "internal_error".into() };
                buffer.session.do_send(Input::Passing(Request { event_id: None, command }));
            }
        }));
    }
}

impl Actor for AppendBuffer {
    type Context = Context<Self>;
}

impl Handler<Incoming> for AppendBuffer {
    type Result = ();

    fn handle(&mut self, incoming: Incoming, ctx: &mut Context<Self>) {
        if incoming.generation >= self.generation {
            self.push(incoming);
            self.pump(ctx);
        }
    }
}

impl Handler<FromSession> for AppendBuffer {
    type Result = ();

    fn handle(&mut self, message: FromSession, ctx: &mut Context<Self>) {
        match message {
            FromSession::Receipt(receipt) => {
                let Some(intake) = &mut self.intake else { return };
                intake.receive(receipt);
                // Otherwise this actor and the session would work off a queue of commands before any socket was read.
                if receipt == Receipt::Ready && intake.waiting().0 > 0 {
                    return ctx.wait(yield_now().into_actor(self).map(|(), buffer, ctx| buffer.pump(ctx)));
                }
            }
            FromSession::Attached { generation } => self.generation = generation,
            FromSession::Ended => return ctx.stop(),
        }
        self.pump(ctx);
    }
}
