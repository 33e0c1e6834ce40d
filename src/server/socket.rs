//! The socket actor: framing and one dialect, and nothing else. It is the only user of actix-web-actors.

#![allow(deprecated)]

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use actix_http::ws::Item;
use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use actix_web_actors::ws;

use super::access::Caller;
use super::handshake::Handshake;
use super::message::{Parsed, Parser};
use super::refusal::Refusal;
use super::state::{Line, Phase, State, Warm};
use super::throttle::Throttle;
use super::watchdog::Watchdog;
use crate::engine::{Applicant, Full};
use crate::pool;
use crate::protocol::{Code, Command, Dialect, Error, Event, Reading, Request, SettingsPatch, Stamp, Wire};
use crate::session::{Commands, Output, Outputs, Render, SHUTDOWN, Sessions};

const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A close frame's reason has to fit in a control frame.
const MAX_REASON_BYTES: usize = 120;

struct Socket {
    state: web::Data<State>,
    caller: Caller,
    sessions: Sessions,
    handshake: Handshake,
    wire: Wire,
    commands: Option<Commands>,
    /// The call that it is a sideband of, until the actor has started.
    joined: Option<(Commands, Outputs)>,
    /// The start of a message that comes in several frames, unless it is already over the limit.
    fragments: Option<Vec<u8>>,
    /// What waits for an earlier message. No bytes are read meanwhile, so it holds one read's frames at most.
    inbox: VecDeque<Frame>,
    throttle: Rc<Throttle>,
    watchdog: Watchdog,
    idle_timeout: Option<Duration>,
    last_message: Instant,
    /// The client has said that it is done, and whatever else it sends is ignored.
    is_done: bool,
    _line: Line,
}

/// What is dealt with in the client's order.
enum Frame {
    Text(Bytes),
    Fragment(Item),
    Binary,
    TooLarge,
    Close(ws::CloseCode),
    /// The client will send no more.
    End,
}

type Context = ws::WebsocketContext<Socket>;

pub async fn upgrade(
    caller: Caller,
    request: HttpRequest,
    payload: web::Payload,
    state: web::Data<State>,
) -> actix_web::Result<HttpResponse> {
    ws::handshake(&request)?;
    let line = state.take_line(caller.tenant)?;
    state.phase.clone().wait_for(|phase| !matches!(phase, Phase::Loading)).await.ok();
    // Before the upgrade, so that a proxy can still pass the caller on.
    if matches!(*state.phase.borrow(), Phase::Draining(..)) {
        return Err(Refusal::from(Error::new(Code::ServerFull, Full::Closed.to_string())).into());
    }
    let (Warm { sessions, facts, .. }, mut handshake) = (state.warm()?, Handshake::read(&request));
    if handshake.call_id.is_some() {
        handshake.dialect = Some(handshake.call_dialect());
    }
    let wire =
        Wire { dialect: handshake.dialect.unwrap_or(Dialect::Ga), extensions: handshake.extensions, server: facts };
    let joined = match &handshake.call_id {
        Some(id) => {
            let joined = sessions.join(caller.key_holder()?.0, id, render(&wire)).await;
            Some(joined.ok_or_else(Refusal::no_such_call)?.map_err(Refusal::from)?)
        }
        None => None,
    };
    let (throttle, frame_size) = (Throttle::new(&state.config), state.config.max_message_bytes.get());
    let socket = Socket {
        caller,
        sessions,
        wire,
        joined,
        handshake,
        commands: None,
        fragments: None,
        throttle: Rc::clone(&throttle),
        inbox: VecDeque::new(),
        watchdog: Watchdog::start(&request, state.config.peer_timeout()),
        idle_timeout: None,
        last_message: Instant::now(),
        is_done: false,
        state,
        _line: line,
    };
    let payload = throttle.govern(payload);
    ws::WsResponseBuilder::new(socket, &request, payload).frame_size(frame_size).protocols(&["realtime"]).start()
}

fn render(wire: &Wire) -> Render {
    let wire = wire.clone();
    Box::new(move |event, stamp, number| wire.write(event, stamp, number))
}

impl Socket {
    /// Holds later input back until `work` is done. Unlike `ctx.wait`, it leaves the output and the timers running.
    fn pause_for<T: 'static>(
        &self,
        work: impl Future<Output = T> + 'static,
        ctx: &mut Context,
        then: impl FnOnce(&mut Self, T, &mut Context) + 'static,
    ) {
        self.throttle.pause();
        ctx.spawn(work.into_actor(self).map(|result, socket, ctx| {
            socket.throttle.resume();
            then(socket, result, ctx);
            socket.read_inbox(ctx);
        }));
    }

    fn read_inbox(&mut self, ctx: &mut Context) {
        while !self.throttle.is_paused() && ctx.state().alive() {
            match self.inbox.pop_front() {
                Some(Frame::Text(bytes)) => self.receive(bytes, ctx),
                Some(Frame::Fragment(fragment)) => self.join(fragment, ctx),
                Some(Frame::Binary) => {
                    let message =
                        "a message must be JSON in a text frame; audio goes in input_audio_buffer.append, as base64";
                    self.refuse(Error::new(Code::Wire("invalid_json"), message), ctx);
                }
                Some(Frame::TooLarge) => {
                    self.fragments = None;
                    self.refuse(self.too_large(), ctx);
                }
                Some(Frame::Close(code)) => close(code, "", ctx),
                Some(Frame::End) => ctx.stop(),
                // One burst must not set the socket's size for good.
                None => return self.inbox.shrink_to(16),
            }
        }
    }

    fn receive(&mut self, message: Bytes, ctx: &mut Context) {
        self.last_message = Instant::now();
        let parser = Parser {
            dialect: self.wire.dialect,
            is_dialect_known: self.handshake.dialect.is_some(),
            has_session: self.commands.is_some(),
            max_depth: self.state.config.max_json_depth,
        };
        let bytes = message.len();
        let Some(priority) = pool::priority_for(bytes) else { return self.act(parser.parse(&message), bytes, ctx) };
        self.pause_for(pool::run(priority, move || parser.parse(&message)), ctx, move |socket, parsed, ctx| {
            let unreadable = |_| Err(Error::new(Code::Wire("invalid_json"), "the message could not be read"));
            socket.act(parsed.unwrap_or_else(unreadable), bytes, ctx);
        });
    }

    fn act(&mut self, parsed: Result<Parsed, Error>, bytes: usize, ctx: &mut Context) {
        match parsed {
            Err(error) => self.refuse(error, ctx),
            Ok(Parsed::ChatConfig(patch)) => self.open(*patch, None, ctx),
            Ok(Parsed::Chat(None)) => {}
            Ok(Parsed::Chat(Some(request))) => {
                let is_last = request.command == Command::Finish;
                self.forward(request, bytes, ctx);
                self.is_done |= is_last;
            }
            Ok(Parsed::Realtime { reading, recognised, is_update, opening_words }) => {
                if let Some(dialect) = recognised {
                    (self.wire.dialect, self.handshake.dialect) = (dialect, recognised);
                    self.commands.iter().for_each(|to| to.adopt(render(&self.wire), self.wire.own_defaults(false)));
                }
                self.obey(reading, is_update, opening_words.map(|words| *words), bytes, ctx);
            }
        }
    }

    fn obey(
        &mut self,
        reading: Reading,
        is_update: bool,
        opening_words: Option<Request>,
        bytes: usize,
        ctx: &mut Context,
    ) {
        let request = match reading {
            Reading::Request(request) => request,
            Reading::Resume(_) if self.commands.is_some() => {
                return self
                    .refuse(Error::new(Code::ResumeUnsupported, "only a socket's first message can resume"), ctx);
            }
            Reading::Resume(resume) => {
                let (sessions, session_id) = (self.sessions.clone(), resume.session_id.as_str().into());
                let (stamp, tenant) = (Stamp { session_id, ..Stamp::default() }, self.caller.tenant);
                return self.attach(async move { sessions.resume(tenant, resume).await }, stamp, None, ctx);
            }
        };
        if let Command::Update(patch) = &request.command {
            self.idle_timeout = patch.idle_timeout.unwrap_or(self.idle_timeout);
        }
        match request.command {
            _ if self.commands.is_some() => self.forward(request, bytes, ctx),
            Command::Update(patch) => self.open(*patch, opening_words, ctx),
            Command::Refuse(error) if is_update || error.code == Code::Wire("invalid_session_resume") => {
                self.fail(Error { event_id: request.event_id, ..error }, &Stamp::default(), ctx);
            }
            _ => self.open(SettingsPatch::default(), Some(request), ctx),
        }
    }

    /// Nothing more is read from the client until the session has room for this.
    fn forward(&self, request: Request, bytes: usize, ctx: &mut Context) {
        if let Some(commands) = self.commands.clone().filter(|_| !self.is_done) {
            self.pause_for(async move { commands.send(request, bytes).await }, ctx, |_, (), _| {});
        }
    }

    fn refuse(&self, error: Error, ctx: &mut Context) {
        match self.commands {
            Some(_) => self.forward(Request { event_id: None, command: Command::Refuse(error) }, 0, ctx),
            None if self.wire.dialect == Dialect::VideoChat
                && matches!(error.code, Code::Wire("invalid_json" | "invalid_event")) =>
            {
                self.fail(Error::in_chat("Invalid JSON in session.config"), &Stamp::default(), ctx);
            }
            None => self.fail(error, &Stamp::default(), ctx),
        }
    }

    fn open(&self, patch: SettingsPatch, first: Option<Request>, ctx: &mut Context) {
        let settings = self.handshake.settings(self.wire.default_settings());
        let settings = settings.patched(self.caller.settings.clone()).patched(patch);
        let applicant = Applicant { tenant: self.caller.tenant, talks_at_once: false };
        let (sessions, render) = (self.sessions.clone(), Some(render(&self.wire)));
        self.attach(async move { sessions.open(applicant, settings, render).await }, Stamp::default(), first, ctx);
    }

    fn attach(
        &self,
        attaching: impl Future<Output = Result<(Commands, Outputs), Error>> + 'static,
        stamp: Stamp,
        first: Option<Request>,
        ctx: &mut Context,
    ) {
        self.pause_for(attaching, ctx, move |socket, attached, ctx| match attached {
            Ok((commands, outputs)) => {
                socket.commands = Some(commands);
                ctx.add_stream(outputs);
                first.into_iter().for_each(|request| socket.forward(request, 0, ctx));
            }
            Err(error) => socket.fail(error, &stamp, ctx),
        });
    }

    /// An error with no session to go on in.
    fn fail(&self, mut error: Error, stamp: &Stamp, ctx: &mut Context) {
        let code = match error.code {
            Code::ServerFull => ws::CloseCode::Again,
            Code::Wire("event_too_large") => ws::CloseCode::Size,
            _ => ws::CloseCode::Policy,
        };
        if matches!(error.code, Code::InvalidValue | Code::UnsupportedAudioFormat | Code::UnsupportedTurnDetection) {
            error.code = Code::Wire("invalid_session_config");
        }
        let reason = error.message.clone();
        self.wire.write(&Event::Error(error), stamp, None).into_iter().for_each(|message| ctx.text(message));
        close(code, &reason, ctx);
    }

    fn max_bytes(&self) -> usize {
        self.state.config.max_message_bytes.get()
    }

    fn too_large(&self) -> Error {
        Error::new(Code::Wire("event_too_large"), format!("a message may be {} bytes long at most", self.max_bytes()))
    }

    fn join(&mut self, fragment: Item, ctx: &mut Context) {
        let is_last = matches!(fragment, Item::Last(_));
        let (Item::FirstText(bytes) | Item::FirstBinary(bytes) | Item::Continue(bytes) | Item::Last(bytes)) = &fragment;
        if matches!(fragment, Item::FirstText(_) | Item::FirstBinary(_)) {
            self.fragments = Some(Vec::new());
        }
        let limit = self.max_bytes();
        if self.fragments.take_if(|joined| joined.len() + bytes.len() > limit).is_some() {
            self.refuse(self.too_large(), ctx);
        }
        self.fragments.iter_mut().for_each(|joined| joined.extend_from_slice(bytes));
        if let Some(joined) = self.fragments.take_if(|_| is_last) {
            self.receive(joined.into(), ctx);
        }
    }
}

fn close(code: ws::CloseCode, reason: &str, ctx: &mut Context) {
    let fits = |(index, letter): &(usize, char)| index + letter.len_utf8() <= MAX_REASON_BYTES;
    let description = Some(reason.char_indices().take_while(fits).map(|(_, letter)| letter).collect());
    ctx.close(Some(ws::CloseReason { code, description }));
    ctx.stop();
}

impl Actor for Socket {
    type Context = Context;

    fn started(&mut self, ctx: &mut Context) {
        ctx.run_interval(self.state.config.peer_timeout() / 3, |_, ctx| ctx.ping(b""));
        ctx.run_interval(Duration::from_secs(1), |socket, ctx| {
            // A client that is not being read cannot be blamed for its silence.
            if socket.throttle.is_paused() {
                socket.watchdog.reset();
                socket.last_message = Instant::now();
            }
            let silence = socket.last_message.elapsed();
            if socket.commands.is_none() && silence >= FIRST_MESSAGE_TIMEOUT {
                socket.refuse(Error::new(Code::Wire("config_timeout"), "no first message came within 10 s"), ctx);
            } else if socket.idle_timeout.is_some_and(|timeout| silence >= timeout) {
                close(ws::CloseCode::Normal, "idle_timeout", ctx);
            }
        });
        // A session closes its own socket at a shutdown.
        let mut phase = self.state.phase.clone();
        let draining = async move { phase.wait_for(|phase| matches!(phase, Phase::Draining(..))).await.is_ok() };
        ctx.spawn(draining.into_actor(self).map(|_, socket, ctx| {
            if socket.commands.is_none() {
                socket.fail(Error::new(Code::ServerFull, Full::Closed.to_string()), &Stamp::default(), ctx);
            }
        }));
        if let Some((commands, outputs)) = self.joined.take() {
            self.commands = Some(commands);
            ctx.add_stream(outputs);
        } else if self.wire.dialect == Dialect::VideoChat && !self.wire.server.can_see {
            self.refuse(Error::in_chat("Streaming video chat is not available"), ctx);
        } else if self.handshake.autostart {
            self.open(SettingsPatch::default(), None, ctx);
        }
    }
}

impl StreamHandler<Result<ws::Message, ws::ProtocolError>> for Socket {
    fn handle(&mut self, frame: Result<ws::Message, ws::ProtocolError>, ctx: &mut Context) {
        self.watchdog.reset();
        let unframed = self.throttle.framed();
        let frame = match frame {
            Ok(ws::Message::Text(text)) => Frame::Text(text.into_bytes()),
            Ok(ws::Message::Continuation(fragment)) => Frame::Fragment(fragment),
            Ok(ws::Message::Binary(_)) => Frame::Binary,
            Ok(ws::Message::Ping(bytes)) => return ctx.pong(&bytes),
            Ok(ws::Message::Pong(_) | ws::Message::Nop) => return,
            Ok(ws::Message::Close(reason)) => Frame::Close(reason.map_or(ws::CloseCode::Normal, |reason| reason.code)),
            // The codec has skipped the frame, and the next one can be read.
            Err(ws::ProtocolError::Overflow) => Frame::TooLarge,
            Err(_) if unframed > self.max_bytes() => return self.fail(self.too_large(), &Stamp::default(), ctx),
            Err(cause) => return close(ws::CloseCode::Protocol, &cause.to_string(), ctx),
        };
        self.inbox.push_back(frame);
        self.read_inbox(ctx);
    }

    fn finished(&mut self, ctx: &mut Context) {
        self.inbox.push_back(Frame::End);
        self.read_inbox(ctx);
    }
}

impl StreamHandler<Output> for Socket {
    fn handle(&mut self, output: Output, ctx: &mut Context) {
        match output {
            Output::Message(message) => ctx.text(&*message),
            Output::Event(..) => {}
            Output::Close(reason) if reason == SHUTDOWN => close(ws::CloseCode::Away, &reason, ctx),
            Output::Close(reason) => close(ws::CloseCode::Normal, &reason, ctx),
        }
    }
}
