//! The session actor: a shell around [`Dialogue`] that adds the socket, its audio format, the journal and the lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::buffer::{AppendBuffer, FromSession};
use super::compiler::Compiler;
use super::dialogue::Dialogue;
use super::input::Input;
use super::jobs::{Order, without_cancelled};
use super::journal::Journal;
use super::link::{Commands, FromSocket, Outlet, Output, Outputs, Render};
use super::output::Encoder;
use super::random::random_bytes;
use super::recorder::Recorder;
use super::sidebands::Sidebands;
use super::telemetry::Telemetry;
use crate::config;
use crate::engine::{Progress, SessionHandle};
use crate::media::{Picture, PictureError};
use crate::metrics::{Counted, METRICS};
use crate::models::smart_turn;
use crate::pool::{self, Priority};
use crate::protocol::{Code, Command, Error, Event, Expiry, Request, Resume, Stamp};

/// How often a session that is winding down looks for a quiet moment.
const LULL_CHECK: Duration = Duration::from_millis(50);
/// A camera's frame, up to full HD, may be what a caller is waiting for. Anything larger is bulk work.
const LIVE_PIXELS: u64 = 1920 * 1080;

pub struct Session {
    config: Arc<config::Session>,
    dialogue: Dialogue,
    /// Given up the moment that the session ends, whatever becomes of the socket.
    handle: Option<SessionHandle>,
    buffer: Addr<AppendBuffer>,
    input_room: Arc<Semaphore>,
    compiler: Compiler,
    encoder: Encoder,
    render: Option<Render>,
    outlet: Option<Outlet>,
    sidebands: Sidebands,
    recorder: Option<Recorder>,
    /// How many sockets it has had.
    generation: u64,
    /// `None` unless it can be resumed.
    journal: Option<Journal>,
    token: String,
    last_use: Instant,
    detached_at: Option<Instant>,
    timer: Option<(Instant, SpawnHandle)>,
    telemetry: Telemetry,
    _counted: Counted,
}

/// Gives the session its first socket, or with a [`Resume`] a new one.
#[derive(Message)]
#[rtype(result = "Result<(Commands, Outputs), Error>")]
pub struct Attach(pub Option<Resume>);

/// Gives a call's session a sideband socket.
#[derive(Message)]
#[rtype(result = "Result<(Commands, Outputs), Error>")]
pub struct Join(pub Render);

#[derive(Message)]
#[rtype(result = "()")]
pub struct HangUp;

/// What becomes of the events and the sound.
pub struct Sinks {
    pub render: Option<Render>,
    pub encoder: Encoder,
    pub recorder: Option<Recorder>,
}

/// The server is shutting down, and the session has to end by this time.
#[derive(Clone, Copy, Message)]
#[rtype(result = "()")]
pub struct WindDown(pub Instant);

impl Session {
    pub fn new(
        config: Arc<config::Session>,
        dialogue: Dialogue,
        handle: SessionHandle,
        buffer: Addr<AppendBuffer>,
        Sinks { render, encoder, recorder }: Sinks,
        compiler: Compiler,
    ) -> Self {
        Self {
            input_room: Arc::new(Semaphore::new(config.max_pending_input_bytes.get() as usize)),
            journal: dialogue.settings().conduct.resumable.then(|| Journal::new(&config)),
            config,
            dialogue,
            handle: Some(handle),
            buffer,
            compiler,
            encoder,
            render,
            outlet: None,
            sidebands: Sidebands::default(),
            recorder,
            generation: 0,
            token: String::new(),
            last_use: Instant::now(),
            detached_at: None,
            timer: None,
            telemetry: Telemetry::default(),
            _counted: Counted::among(METRICS.actors.of("session")),
        }
    }

    /// Carries out what the dialogue has decided.
    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some(handle) = &self.handle else { return };
        for order in without_cancelled(self.dialogue.poll_orders()) {
            match order {
                Order::Submit(id, job) => handle.submit(id, job, ctx.address().recipient()),
                Order::Hasten(id, urgency) => handle.hasten(id, urgency),
                Order::Feed(id, unit) => handle.feed(id, unit),
                Order::Cancel(id) => handle.cancel(id),
                Order::Thumbnail(picture) => self.decode(picture, Picture::thumbnail, Dialogue::handle_thumbnail, ctx),
                Order::Decode(owner, picture, framing) => {
                    let deliver =
                        move |dialogue: &mut Dialogue, pixels, now| dialogue.handle_decoded(owner, pixels, now);
                    self.decode(picture, move |picture| picture.framed(framing), deliver, ctx);
                }
                Order::Intonation(draft, samples) => {
                    let hearing = pool::run(Priority::Live, move || smart_turn::sounds_finished(&samples));
                    ctx.spawn(hearing.into_actor(self).map(move |probability, session, ctx| {
                        session.dialogue.handle_intonation(draft, probability.unwrap_or(1.0), Instant::now());
                        session.flush(ctx);
                    }));
                }
                Order::Shrink(picture, side) => {
                    self.decode(picture, move |picture| picture.shrunk(side), Dialogue::handle_shrunk, ctx);
                }
            }
        }
        while let Some((emitted, stamp)) = self.dialogue.poll_emitted() {
            self.recorder.iter_mut().for_each(|recorder| recorder.handle_emitted(&emitted, Instant::now()));
            let Some(event) = self.encoder.encode(emitted) else { continue };
            self.telemetry.note(&event, &stamp);
            if let Event::Closed { reason } = &event {
                return self.end(std::slice::from_ref(&event), reason, ctx);
            }
            if !self.publish(&event, &stamp) {
                let (limit, reason) = (self.config.max_pending_output_bytes, "output_backpressure");
                tracing::warn!(session = &*stamp.session_id, "closed: the client left {limit} bytes of events unread");
                METRICS.refusals.of("slow_reader").inc();
                let error =
                    Error::new(Code::OutputBackpressure, format!("more than {limit} bytes of events were not read"));
                return self.end(&[Event::Error(error), Event::Closed { reason: reason.into() }], reason, ctx);
            }
        }
        self.recorder.take_if(|recorder| !recorder.write(|item_id| self.dialogue.words(item_id), Instant::now()));
        while let Some(receipt) = self.dialogue.poll_receipt() {
            self.buffer.do_send(FromSession::Receipt(receipt));
        }
        self.arm_timer(ctx);
    }

    /// Off this thread, which other sessions' audio shares.
    fn decode<T: Send + 'static>(
        &self,
        picture: Picture,
        decode: impl FnOnce(&Picture) -> Result<T, PictureError> + Send + 'static,
        deliver: impl FnOnce(&mut Dialogue, Result<T, PictureError>, Instant) + 'static,
        ctx: &mut Context<Self>,
    ) {
        let priority = if picture.pixel_count() <= LIVE_PIXELS { Priority::Live } else { Priority::Bulk };
        let decoding = pool::run(priority, move || decode(&picture));
        ctx.spawn(decoding.into_actor(self).map(move |decoded, session, ctx| {
            let pixels = decoded.unwrap_or_else(|_| Err(PictureError::Damaged("the decoder failed on it".into())));
            deliver(&mut session.dialogue, pixels, Instant::now());
            session.flush(ctx);
        }));
    }

    fn spell(&self, event: &Event, stamp: &Stamp, number: Option<u64>) -> Vec<Output> {
        match &self.render {
            Some(render) => render(event, stamp, number).into_iter().map(|text| Output::Message(text.into())).collect(),
            None => vec![Output::Event(event.clone().into(), stamp.clone())],
        }
    }

    /// Says whether the socket had room.
    fn publish(&mut self, event: &Event, stamp: &Stamp) -> bool {
        self.sidebands.publish(event, stamp);
        let number = self.journal.as_ref().filter(|_| !event.is_attachment()).map(Journal::next_number);
        let (mut is_sent, mut is_kept) = (true, true);
        for output in self.spell(event, stamp, number) {
            if let (Some(journal), Some(_), Output::Message(message)) = (&mut self.journal, number, &output) {
                is_kept &= journal.record(Arc::clone(message), Instant::now());
            }
            is_sent = is_sent && self.outlet.as_ref().is_none_or(|outlet| outlet.send(output));
        }
        if !is_kept {
            self.journal = None;
            return is_sent && self.publish(&Event::JournalOverflowed, stamp);
        }
        is_sent
    }

    fn end(&mut self, last_events: &[Event], reason: &str, ctx: &mut Context<Self>) {
        self.handle = None;
        self.input_room.close();
        self.buffer.do_send(FromSession::Ended);
        self.sidebands.close(last_events, self.dialogue.stamp(), reason);
        if let Some(recorder) = self.recorder.take() {
            recorder.finish(|item_id| self.dialogue.words(item_id), Instant::now());
        }
        let mut last_words = Vec::new();
        for event in last_events {
            let number = self.journal.as_ref().map(|journal| journal.next_number() + last_words.len() as u64);
            last_words.extend(self.spell(event, self.dialogue.stamp(), number));
        }
        if let Some(outlet) = self.outlet.take() {
            outlet.close(last_words, reason);
        }
        ctx.stop();
    }

    fn expiry(&self) -> Option<(Instant, Expiry)> {
        let after = |since: Instant, seconds: std::num::NonZeroU32| since + Duration::from_secs(seconds.get().into());
        let grace = self.detached_at.map(|since| (after(since, self.config.resume_grace_s), Expiry::Disconnected));
        let lease =
            self.dialogue.settings().conduct.leased.then(|| (after(self.last_use, self.config.lease_s), Expiry::Idle));
        let chat = self.dialogue.chat_expiry(self.last_use).map(|due| (due, Expiry::Idle));
        grace.into_iter().chain(lease).chain(chat).min_by_key(|(due, _)| *due)
    }

    /// A timer that is early does no harm, so one is replaced only by an earlier one.
    fn arm_timer(&mut self, ctx: &mut Context<Self>) {
        let due = self.dialogue.poll_timeout().into_iter().chain(self.expiry().map(|(due, _)| due)).min();
        if let Some(due) = due.filter(|due| self.timer.is_none_or(|(armed, _)| *due < armed)) {
            let timer = ctx.run_later(due.saturating_duration_since(Instant::now()), Self::wake);
            if let Some((_, later)) = self.timer.replace((due, timer)) {
                ctx.cancel_future(later);
            }
        }
    }

    fn wake(&mut self, ctx: &mut Context<Self>) {
        self.timer = None;
        match self.expiry().filter(|(due, _)| *due <= Instant::now()) {
            Some((_, expiry)) => self.end(&[Event::Expired(expiry)], "session_expired", ctx),
            None => {
                self.dialogue.handle_timeout(Instant::now());
                self.flush(ctx);
            }
        }
    }

    fn commands(&self, ctx: &Context<Self>) -> Commands {
        Commands {
            buffer: self.buffer.clone(),
            session: ctx.address().recipient(),
            room: Arc::clone(&self.input_room),
            capacity: self.config.max_pending_input_bytes.get(),
            generation: self.generation,
            compiler: self.compiler.clone(),
        }
    }

    fn replay_for(&self, resume: &Resume) -> Result<Vec<Arc<str>>, Error> {
        if !self.dialogue.settings().conduct.resumable {
            return Err(Error::new(Code::ResumeUnsupported, "this session cannot be resumed"));
        }
        // Comparing digests keeps the time that it takes from saying how much of a guess was right.
        if Sha256::digest(&resume.token) != Sha256::digest(&self.token) {
            return Err(Error::new(Code::InvalidResumeToken, "the resume token is not this session's latest"));
        }
        let overflowed = || Error::new(Code::JournalGap, "the session's journal has overflowed");
        self.journal.as_ref().ok_or_else(overflowed)?.replay(resume.last_seq)
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        // If whoever opened it has gone before attaching, it expires like any other detached session.
        self.detached_at = Some(Instant::now());
        self.arm_timer(ctx);
    }
}

impl Handler<Attach> for Session {
    type Result = Result<(Commands, Outputs), Error>;

    fn handle(&mut self, Attach(resume): Attach, ctx: &mut Context<Self>) -> Self::Result {
        let replay = resume.as_ref().map(|resume| self.replay_for(resume)).transpose()?;
        let secret = random_bytes::<32>()?;
        let stamp = self.dialogue.stamp().clone();
        if let Some(old) = self.outlet.take() {
            old.close(self.spell(&Event::Replaced { generation: self.generation }, &stamp, None), "session_replaced");
        }
        self.generation += 1;
        (self.token, self.detached_at, self.last_use) = (URL_SAFE_NO_PAD.encode(secret), None, Instant::now());
        self.buffer.do_send(FromSession::Attached { generation: self.generation });

        let (session, resume_token, generation) = (self.dialogue.view().into(), self.token.clone(), self.generation);
        let greeting = match replay {
            Some(_) => Event::Resumed { session, resume_token, generation },
            None => Event::Created { session, resume_token: self.journal.is_some().then_some(resume_token) },
        };
        // A replay is bounded by the journal, so it is given room of its own.
        let replay = replay.unwrap_or_default();
        let replayed: usize = replay.iter().map(|message| message.len() + 256).sum();
        let capacity =
            self.config.max_pending_output_bytes.get().saturating_add(replayed.try_into().unwrap_or(u32::MAX));
        let (outlet, outputs) = Outlet::new(capacity, ctx.address().recipient(), generation);
        let greeting = self.spell(&greeting, &stamp, None).into_iter();
        greeting.chain(replay.into_iter().map(Output::Message)).for_each(|output| _ = outlet.send(output));
        self.outlet = Some(outlet);
        if resume.is_none() && self.dialogue.settings().conduct.decisions {
            self.publish(&Event::Updated(self.dialogue.view().into()), &stamp);
        }
        self.arm_timer(ctx);
        Ok((self.commands(ctx), outputs))
    }
}

impl Handler<Join> for Session {
    type Result = Result<(Commands, Outputs), Error>;

    fn handle(&mut self, Join(render): Join, ctx: &mut Context<Self>) -> Self::Result {
        // No generation is zero, so the session outlives this socket.
        let (outlet, outputs) = Outlet::new(self.config.max_pending_output_bytes.get(), ctx.address().recipient(), 0);
        let greeting = Event::Created { session: self.dialogue.view().into(), resume_token: None };
        self.sidebands.add(outlet, render, &greeting, self.dialogue.stamp())?;
        Ok((self.commands(ctx), outputs))
    }
}

impl Handler<HangUp> for Session {
    type Result = ();

    fn handle(&mut self, _: HangUp, ctx: &mut Context<Self>) {
        self.end(&[], "hangup", ctx);
    }
}

impl Handler<FromSocket> for Session {
    type Result = ();

    fn handle(&mut self, message: FromSocket, ctx: &mut Context<Self>) {
        match message {
            FromSocket::Render(render) => self.render = Some(render),
            FromSocket::Announce(event) => _ = self.publish(&event, &self.dialogue.stamp().clone()),
            FromSocket::Detached { generation } if generation != self.generation => {}
            FromSocket::Detached { .. } if self.journal.is_none() => self.end(&[], "disconnected", ctx),
            FromSocket::Detached { .. } => {
                (self.outlet, self.detached_at) = (None, Some(Instant::now()));
                self.arm_timer(ctx);
            }
        }
    }
}

impl Handler<WindDown> for Session {
    type Result = ();

    fn handle(&mut self, WindDown(deadline): WindDown, ctx: &mut Context<Self>) {
        ctx.run_interval(LULL_CHECK, move |session, ctx| {
            // With no socket, nobody is there to hear the answer out.
            let now = Instant::now();
            session.dialogue.handle_shutdown(if session.outlet.is_some() { deadline } else { now }, now);
            session.flush(ctx);
        });
    }
}

impl Handler<Input> for Session {
    type Result = ();

    fn handle(&mut self, mut input: Input, ctx: &mut Context<Self>) {
        if let Input::Passing(Request { command, .. }) = &mut input
            && let Command::AckEvents { seq } = *command
        {
            match self.journal.as_mut().map(|journal| journal.acknowledge(seq)) {
                Some(Err(error)) => *command = Command::Refuse(error),
                _ => return,
            }
        }
        self.last_use = Instant::now();
        if let (Some(recorder), Input::Units(units)) = (&mut self.recorder, &input) {
            recorder.handle_units(units, self.last_use);
        }
        self.telemetry.span().in_scope(|| self.dialogue.handle_input(input, self.last_use));
        self.flush(ctx);
    }
}

impl Handler<Progress> for Session {
    type Result = ();

    fn handle(&mut self, progress: Progress, ctx: &mut Context<Self>) {
        let now = Instant::now();
        // Work that is done ahead does not keep a video chat alive.
        if self.dialogue.chat_expiry(now).is_none() {
            self.last_use = now;
        }
        self.telemetry.span().in_scope(|| self.dialogue.handle_progress(progress, now));
        self.flush(ctx);
    }
}
