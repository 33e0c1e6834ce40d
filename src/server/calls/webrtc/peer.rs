//! One WebRTC call: an actor between str0m and the call's session.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::stream;
use str0m::channel::ChannelId;
use str0m::media::{Frequency, MediaKind, MediaTime, Mid};
use str0m::net::{Protocol, Receive};
use str0m::{Input, Rtc, RtcError};
use tokio::sync::mpsc;

use super::inbox::{Entry, Inbox};
use super::opus::{BYTES_PER_MS, Decoder, FRAME_MS, Player, TICKS_PER_MS};
use super::port::{Datagram, Link};
use crate::config;
use crate::media::{Encoding, MODEL_RATE};
use crate::metrics::{Counted, METRICS};
use crate::protocol::{Append, Code, Codec, Command, Error, Event, Stamp, Wire};
use crate::server::calls::output_buffer::{Action, OutputBuffer};
use crate::server::state::Line;
use crate::session::{Commands, Output, Outputs};

/// The most that browsers take in one message.
pub const MAX_EVENT_BYTES: usize = 256 << 10;
const MAX_UNSENT_BYTES: usize = 4 << 20;
const MAX_UNPLAYED_MS: usize = 20 * 60_000;
/// A peer checks its consent to send about every five seconds, even when it is muted.
const PEER_TIMEOUT: Duration = Duration::from_secs(15);
/// For the last events to be delivered.
const LINGER: Duration = Duration::from_millis(300);
const FRAME: Duration = Duration::from_millis(FRAME_MS as u64);
/// After a longer stall, the frames that are overdue are not all sent at once.
const MAX_BURST: u32 = 5;

pub struct Peer {
    rtc: Rtc,
    link: Link,
    track: Option<Mid>,
    decoder: Decoder,
    player: Player,
    output: OutputBuffer,
    events: EventChannel,
    commands: Commands,
    inbox: Inbox,
    /// The session's, which ends once this stream has been dropped.
    outputs: Option<SpawnHandle>,
    started: Instant,
    /// The frames that have been due since then.
    frames: u32,
    last_heard: Instant,
    patience: Duration,
    _held: (Line, Counted),
}

/// Events wait here until the data channel has opened, and while it is full.
struct EventChannel {
    wire: Wire,
    stamp: Stamp,
    id: Option<ChannelId>,
    unsent: VecDeque<String>,
    bytes: usize,
}

impl EventChannel {
    fn push(&mut self, event: &Event) -> Result<(), Error> {
        for message in self.wire.write(event, &self.stamp, None) {
            self.bytes += message.len();
            self.unsent.push_back(message);
        }
        match self.id {
            _ if self.bytes <= MAX_UNSENT_BYTES => {}
            // A call that only a sideband follows needs no channel.
            None => (self.unsent, self.bytes) = (VecDeque::new(), 0),
            Some(_) => {
                let message = format!("more than {MAX_UNSENT_BYTES} bytes of events were not read");
                return Err(Error::new(Code::OutputBackpressure, message));
            }
        }
        Ok(())
    }

    /// Says whether it has written one.
    fn write_next(&mut self, rtc: &mut Rtc) -> bool {
        let Some((mut channel, message)) =
            self.unsent.front().and_then(|message| Some((rtc.channel(self.id?)?, message)))
        else {
            return false;
        };
        let length = message.len();
        match (length <= MAX_EVENT_BYTES).then(|| channel.write(false, message.as_bytes())) {
            Some(Ok(false)) => return false,
            Some(Ok(true)) => {}
            None | Some(Err(_)) => {
                let cause = format!("an event of {length} bytes was too large for the data channel, and was left out");
                let error = Event::Error(Error::new(Code::Wire("event_too_large"), cause));
                self.wire
                    .write(&error, &self.stamp, None)
                    .iter()
                    .for_each(|own| _ = channel.write(false, own.as_bytes()));
            }
        }
        self.bytes -= length;
        self.unsent.pop_front().is_some()
    }
}

impl Peer {
    pub fn start(
        rtc: Rtc,
        (link, mut datagrams): (Link, mpsc::Receiver<Datagram>),
        (commands, outputs): (Commands, Outputs),
        (wire, config): (Wire, &config::Server),
        line: Line,
    ) -> Result<(), Error> {
        let no_codec = |cause| Error::new(Code::Engine, format!("Opus did not start: {cause}"));
        let (decoder, player) = (Decoder::new().map_err(no_codec)?, Player::new().map_err(no_codec)?);
        let (inbox, now) = (Inbox::open(commands.clone(), wire.dialect, config), Instant::now());
        Self::create(|ctx| {
            ctx.add_stream(stream::poll_fn(move |task| datagrams.poll_recv(task)));
            Self {
                rtc,
                link,
                track: None,
                decoder,
                player,
                output: OutputBuffer::new(BYTES_PER_MS),
                events: EventChannel { wire, stamp: Stamp::default(), id: None, unsent: VecDeque::new(), bytes: 0 },
                commands,
                inbox,
                outputs: Some(ctx.add_stream(outputs)),
                started: now,
                frames: 0,
                last_heard: now,
                patience: config.peer_timeout().min(PEER_TIMEOUT),
                _held: (line, Counted::among(METRICS.actors.of("webrtc"))),
            }
        });
        Ok(())
    }

    /// Ends every message: does all that the output buffer and str0m have for it.
    fn settle(&mut self, outcome: Result<(), Error>, ctx: &mut Context<Self>) {
        if let Err(error) = outcome.and_then(|()| self.act()).and_then(|()| self.drain()) {
            self.fail(error, ctx);
        }
        if !self.rtc.is_alive() {
            ctx.stop();
        }
    }

    fn act(&mut self) -> Result<(), Error> {
        while let Some(action) = self.output.poll_action() {
            match action {
                Action::Announce(event) => self.commands.announce(event),
                Action::Send(command) => self.inbox.push(Entry::Command(command), 0)?,
                Action::Clear => self.player.clear(),
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Error> {
        let (now, mut has_ticked) = (Instant::now(), false);
        loop {
            match self.rtc.poll_output().map_err(broken)? {
                str0m::Output::Transmit(datagram) => self.link.send(&datagram.contents, datagram.destination),
                str0m::Output::Event(event) => self.receive(event, now)?,
                // Any later timeout is soon enough at the next frame.
                str0m::Output::Timeout(due) if due <= now && !std::mem::replace(&mut has_ticked, true) => {
                    self.rtc.handle_input(Input::Timeout(now)).map_err(broken)?
                }
                str0m::Output::Timeout(_) if self.events.write_next(&mut self.rtc) => has_ticked = false,
                str0m::Output::Timeout(_) => return Ok(()),
            }
        }
    }

    fn receive(&mut self, event: str0m::Event, now: Instant) -> Result<(), Error> {
        match event {
            str0m::Event::MediaAdded(media) if media.kind == MediaKind::Audio => {
                _ = self.track.get_or_insert(media.mid)
            }
            str0m::Event::MediaData(packet) if Some(packet.mid) == self.track => {
                let audio = Encoding::F32.encode(&self.decoder.decode(&packet.data, packet.time.numer(), now));
                let (bytes, codec, rate) = (audio.len(), Some(Codec::F32), Some(MODEL_RATE));
                self.inbox
                    .push(Entry::Command(Command::Append(Append { audio, codec, rate, ..Append::default() })), bytes)?;
            }
            // OpenAI's clients call it `oai-events`.
            str0m::Event::ChannelOpen(id, _) => _ = self.events.id.get_or_insert(id),
            str0m::Event::ChannelClose(id) => _ = self.events.id.take_if(|own| *own == id),
            str0m::Event::ChannelData(message) if Some(message.id) == self.events.id => {
                let bytes = message.data.len();
                self.inbox.push(Entry::Message(message.data.into()), bytes)?;
            }
            str0m::Event::Closed => self.rtc.disconnect(),
            _ => {}
        }
        Ok(())
    }

    /// Plays the frames that are due, and waits for the next.
    fn tick(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        let due = ((now - self.started).as_millis() / FRAME.as_millis()) as u32 + 1;
        let overdue = self.frames.max(due.saturating_sub(MAX_BURST))..due;
        let played = overdue.into_iter().try_for_each(|frame| self.play(frame, now));
        self.frames = due;
        let outcome = played.and_then(|()| self.check_peer(now));
        self.settle(outcome, ctx);
        ctx.run_later((self.started + FRAME * due).saturating_duration_since(Instant::now()), Self::tick);
    }

    fn play(&mut self, frame: u32, now: Instant) -> Result<(), Error> {
        let Some(track) = self.track.filter(|_| self.rtc.is_connected()) else { return Ok(()) };
        let (packet, played) = self.player.next_frame();
        self.output.handle_played(played);
        // A caller that only sends is not played to.
        let is_listening = self.rtc.media(track).is_some_and(|media| media.direction().is_sending());
        if let Some(writer) = is_listening.then(|| self.rtc.writer(track)).flatten()
            && let Some(payload_type) = { writer.payload_params().next().map(|opus| opus.pt()) }
        {
            let time = MediaTime::new(u64::from(frame) * FRAME_MS as u64 * TICKS_PER_MS, Frequency::FORTY_EIGHT_KHZ);
            writer.write(payload_type, now, time, packet).map_err(broken)?;
        }
        self.drain()
    }

    fn check_peer(&self, now: Instant) -> Result<(), Error> {
        let (patience, has_connected) = (self.patience, self.last_heard > self.started);
        if now < self.last_heard + patience || self.outputs.is_none() {
            return Ok(());
        }
        METRICS.refusals.of("peer_timeout").inc();
        let message = match has_connected {
            true => format!("nothing came from the caller for {patience:?}"),
            false => format!("the caller did not connect to UDP {} within {patience:?}", self.link.address),
        };
        Err(Error::new(Code::Wire("peer_timeout"), message))
    }

    /// Tells whoever can still be told.
    fn fail(&mut self, error: Error, ctx: &mut Context<Self>) {
        if self.outputs.is_some() {
            tracing::warn!(session = &*self.events.stamp.session_id, "a WebRTC call has ended: {error}");
            self.events.push(&Event::Error(error.clone())).ok();
            self.commands.announce(Event::Error(error));
            self.hang_up(ctx);
        }
    }

    fn hang_up(&mut self, ctx: &mut Context<Self>) {
        let Some(outputs) = self.outputs.take() else { return };
        ctx.cancel_future(outputs);
        self.player.clear();
        ctx.run_later(LINGER, |peer, ctx| {
            peer.rtc.close().ok();
            peer.drain().ok();
            ctx.run_later(LINGER, |_, ctx| ctx.stop());
        });
    }
}

fn broken(cause: RtcError) -> Error {
    Error::new(Code::Wire("connection_failed"), format!("the connection failed: {cause}"))
}

impl Actor for Peer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.tick(ctx);
    }
}

impl StreamHandler<Datagram> for Peer {
    fn handle(&mut self, (source, datagram): Datagram, ctx: &mut Context<Self>) {
        let now = Instant::now();
        let received = Receive::new(Protocol::Udp, source, self.link.address, &datagram).ok();
        let Some(input) = received.map(|own| Input::Receive(now, own)).filter(|input| self.rtc.accepts(input)) else {
            return;
        };
        self.link.trust(source);
        // A damaged datagram ends a handshake, but in a call it is only lost.
        let outcome = match self.rtc.handle_input(input) {
            Err(cause) if !self.rtc.is_connected() => Err(broken(cause)),
            _ => Ok(()),
        };
        self.last_heard = if self.rtc.is_connected() { now } else { self.last_heard };
        self.settle(outcome, ctx);
    }
}

impl StreamHandler<Output> for Peer {
    fn handle(&mut self, output: Output, ctx: &mut Context<Self>) {
        let Output::Event(event, stamp) = output else { return self.hang_up(ctx) };
        self.events.stamp = stamp;
        self.output.handle_event(&event);
        let outcome = match &*event {
            Event::Audio(_) if self.player.waiting_ms() > MAX_UNPLAYED_MS => {
                Err(Error::new(Code::OutputBackpressure, "more than 20 minutes of speech were waiting to be played"))
            }
            Event::Audio(delta) => {
                self.player.push(&delta.audio);
                Ok(())
            }
            event => self.events.push(event),
        };
        self.settle(outcome, ctx);
    }

    fn finished(&mut self, ctx: &mut Context<Self>) {
        self.hang_up(ctx);
    }
}
