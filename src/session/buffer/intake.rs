//! The append buffer's state machine. Every command passes through it, so that the session gets them in one order.
//!
//! It hands on one input at a time. While the session waits for a verdict or for the scheduler, audio waits here.
//!
//! [`Intake::next`] converts as much audio as it needs to. On a thread that is shared, first call [`Intake::convert`]
//! elsewhere for as long as [`Intake::backlog`] names a priority. The inputs are the same either way.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::packetizer::Reservation;
use super::quota::Quota;
use super::stream::Stream;
use super::{pixels, recordings};
use crate::config;
use crate::engine::Capabilities;
use crate::media::{Encoding, FRAME, MODEL_RATE, Picture};
use crate::pool::Priority;
use crate::protocol::{Append, Code, Codec, Command, Error, Hints, Mode, Request, Settings};
use crate::session::audio;
use crate::session::input::{Input, Receipt, SAMPLES_PER_MS};
use crate::session::settings::{check, detection};

/// The strict contract's frame: 80 ms.
const STRICT_FRAME: usize = 1280;
/// An offer holds about a second, so that a cancel never waits behind much.
const OFFER_SAMPLES: usize = 16_384;
/// A turn cannot still be open this long after its last speech.
const LONGEST_PAUSE: u64 = 11_000 * SAMPLES_PER_MS;
const USUAL_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(5);
const NETWORK_JITTER: Duration = Duration::from_millis(150);

// The cost of conversion is counted in samples. A second at 24 kHz takes about a millisecond.
/// The most that is converted on a shared thread, and about the most in one call of [`Intake::convert`].
const STEP_COST: usize = 32_000;
/// With more than half a minute waiting, the audio is an upload and not a live turn.
const LIVE_COST: usize = 720_000;
const PACKET_COST: usize = 64;
/// Making the filters for a new rate.
const RATE_COST: usize = 48_000;

pub struct Intake {
    config: Arc<config::Session>,
    capabilities: Arc<Capabilities>,
    settings: Settings,
    /// Checked audio that has not gone into the stream yet.
    unfed: VecDeque<Packet>,
    unfed_bytes: usize,
    unfed_cost: usize,
    /// How many of those packets, from the first, have been cancelled.
    dropped: usize,
    /// The first bytes of a sample that the latest packet ended in. A commit leaves them, since the stream goes on.
    partial_sample: Vec<u8>,
    /// Of the latest packet.
    rate: Option<u32>,
    /// The frames of the packet that is being fed, until the session has them.
    frames: Vec<Picture>,
    quota: Quota,
    last_arrival: Instant,
    stream: Stream,
    /// Commands that wait for the audio before them, and whatever came after those.
    queue: VecDeque<Request>,
    offered: Vec<Reservation>,
    session: Session,
    stall: Stall,
}

struct Packet {
    audio: Vec<u8>,
    /// In bytes.
    fed: usize,
    encoding: Encoding,
    rate: u32,
    /// Of converting the rest.
    cost: usize,
    hints: Hints,
    frames: Vec<Picture>,
    /// When the packet after it should have come.
    next_due: Instant,
}

impl Packet {
    fn samples_left(&self) -> usize {
        (self.audio.len() - self.fed) / self.encoding.sample_bytes()
    }
}

fn file_bytes(frames: &[Picture]) -> usize {
    frames.iter().map(|frame| frame.file().len()).sum()
}

/// Resampling goes by the input's rate, and voice activity by the models'.
fn cost(samples: usize, rate: u32) -> usize {
    samples * MODEL_RATE.div_ceil(rate) as usize
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Session {
    Ready,
    HasAudio,
    HasCommand,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stall {
    Unarmed,
    At(Instant),
    Due,
}

impl Intake {
    pub fn new(
        settings: Settings,
        config: Arc<config::Session>,
        capabilities: Arc<Capabilities>,
        now: Instant,
    ) -> Self {
        let (stream, queue, offered) = (Stream::new(), VecDeque::new(), Vec::new());
        Self {
            config,
            capabilities,
            settings,
            unfed: VecDeque::new(),
            unfed_bytes: 0,
            unfed_cost: 0,
            dropped: 0,
            partial_sample: Vec::new(),
            rate: None,
            frames: Vec::new(),
            quota: Quota::default(),
            last_arrival: now,
            stream,
            queue,
            offered,
            session: Session::Ready,
            stall: Stall::Unarmed,
        }
    }

    /// Takes a client's command, and gives it straight back if it need not wait its turn.
    pub fn push(&mut self, mut request: Request, now: Instant) -> Option<Input> {
        pixels::limit(&mut request.command, self.config.max_pixels.get().into());
        if self.settings.chat.is_some() {
            let commands = self.quota.pass(request.command);
            self.queue.extend(commands.into_iter().map(|command| Request { event_id: None, command }));
            self.take_audio(now);
            return None;
        }
        // Cancels pass audio, but never another command: they may be meant for the response that it asks for.
        let only_audio_waits = self.queue.is_empty() && self.session != Session::HasCommand;
        match &request.command {
            Command::Heartbeat | Command::AckEvents { .. } => return Some(Input::Passing(request)),
            Command::CancelResponse { .. }
            | Command::ClearOutput { .. }
            | Command::AckPlayback(_)
            | Command::TruncateItem { .. }
            | Command::Close { .. }
                if only_audio_waits =>
            {
                return Some(Input::Passing(request));
            }
            Command::BargeIn | Command::CancelInput if only_audio_waits => {
                self.clear();
                return Some(Input::Passing(request));
            }
            _ => {}
        }
        self.queue.push_back(request);
        self.take_audio(now);
        None
    }

    pub fn receive(&mut self, receipt: Receipt) {
        match receipt {
            Receipt::Taken(count) => {
                self.offered.iter().take(count).for_each(|&taken| self.stream.packetizer.commit(taken));
                if let Some(&refused) = self.offered.get(count) {
                    self.stream.packetizer.roll_back(refused);
                }
                self.offered.clear();
                self.stream.release();
            }
            Receipt::Ready => self.session = Session::Ready,
        }
    }

    /// How many of the latest commands wait whole, and the bytes of the audio that waits before them.
    pub fn waiting(&self) -> (usize, usize) {
        (self.queue.len(), self.unfed_bytes + self.unfed.len() * size_of::<Packet>())
    }

    /// When [`Self::next`] has something to do without being sent anything.
    pub fn deadline(&self) -> Option<Instant> {
        match self.stall {
            Stall::At(deadline) if self.session == Session::Ready => Some(deadline),
            _ => None,
        }
    }

    /// Where the conversion that [`Self::next`] would do belongs, unless it is short enough for any thread.
    pub fn backlog(&mut self, now: Instant) -> Option<Priority> {
        if self.session != Session::Ready {
            return None;
        }
        self.take_audio(now);
        let encoded = self.queue.front_mut().and_then(|request| recordings::encoded_bytes(&mut request.command));
        let cost = encoded.map_or(0, |bytes| bytes / 2 + RATE_COST) + if self.can_feed() { self.unfed_cost } else { 0 };
        (cost > STEP_COST).then_some(if cost > LIVE_COST { Priority::Bulk } else { Priority::Live })
    }

    /// Converts the next command's recordings, and the next second or two of the stream.
    pub fn convert(&mut self) {
        self.decode_recordings();
        self.feed(STEP_COST);
    }

    pub fn next(&mut self, now: Instant) -> Option<Input> {
        let input = (self.session == Session::Ready).then(|| self.prepare(now)).flatten()?;
        self.session = if matches!(input, Input::Units(_) | Input::Frames(_) | Input::Stalled) {
            Session::HasAudio
        } else {
            Session::HasCommand
        };
        Some(input)
    }

    fn prepare(&mut self, now: Instant) -> Option<Input> {
        self.take_audio(now);
        self.decode_recordings();
        self.feed(usize::MAX);
        if !self.frames.is_empty() {
            return Some(Input::Frames(std::mem::take(&mut self.frames)));
        }
        if self.has_whole_unit() {
            return Some(self.offer(false));
        }
        let Some(mut request) = self.queue.pop_front() else { return self.report_stall(now) };
        let refusal =
            |error| Input::Request(Request { event_id: request.event_id.clone(), command: Command::Refuse(error) });
        let is_acknowledged = matches!(request.command, Command::Update(_));
        match request.command {
            Command::Update(patch) | Command::Adopt(patch) => {
                let settings = self.settings.patched(*patch);
                Some(check(&settings, &self.capabilities).map_or_else(refusal, |()| {
                    if settings.input_format != self.settings.input_format {
                        self.partial_sample.clear();
                    }
                    self.settings = settings.clone();
                    Input::Settings { settings: settings.into(), is_acknowledged }
                }))
            }
            Command::Commit(_) | Command::Query { .. } => {
                self.stream.flush();
                if self.is_strict() && !self.emits() && self.stream.packetizer.holds(STRICT_FRAME + 1) {
                    let message = "a commit may hold one frame of 1280 samples at most; longer input needs native mode";
                    return Some(refusal(Error::new(Code::CommitTooLong, message)));
                }
                if self.stream.packetizer.is_empty() {
                    self.stall = Stall::Unarmed;
                    if let Command::Commit(commit) = &mut request.command {
                        commit.transcript = self.stream.take_last_words();
                    }
                    return Some(Input::Request(request));
                }
                self.queue.push_front(request);
                Some(self.offer(!self.stream.packetizer.holds(self.unit() + 1)))
            }
            Command::ClearInput | Command::BargeIn | Command::CancelInput | Command::DropSpeech => {
                self.clear();
                Some(Input::Request(request))
            }
            _ => Some(Input::Request(request)),
        }
    }

    /// Dropped audio is still scored, so that nothing later depends on how much of it had been when it was dropped.
    fn clear(&mut self) {
        self.dropped = self.unfed.len();
        self.partial_sample.clear();
        self.discard_fed();
    }

    fn discard_fed(&mut self) {
        self.stall = Stall::Unarmed;
        if self.dropped == 0 { self.stream.clear() } else { self.stream.packetizer.clear() }
    }

    /// Only at the head of the queue are the settings those that the command was sent under.
    fn decode_recordings(&mut self) {
        if let Some(request) = self.queue.front_mut() {
            recordings::decode(&mut request.command, self.settings.input_format, &self.config);
        }
    }

    /// Moves the appends at the head of the queue on. A bad one stays there, as its refusal.
    fn take_audio(&mut self, now: Instant) {
        while let Some(Request { command: Command::Append(append), .. }) = self.queue.front_mut() {
            let append = std::mem::take(append);
            match self.append(append, now) {
                Ok(()) => drop(self.queue.pop_front()),
                Err(error) => self.queue[0].command = Command::Refuse(error),
            }
        }
    }

    fn append(&mut self, mut append: Append, now: Instant) -> Result<(), Error> {
        if !append.frames.is_empty() && self.capabilities.max_pictures == 0 {
            return Err(Error::new(Code::InvalidModality, "this server cannot see video").at("video_frames"));
        }
        let format = audio::input_format(self.settings.input_format, append.codec, append.rate);
        if self.is_strict() {
            self.check_strictly(&append.audio, format.codec, format.rate)?;
        }
        // In the duplex dialect and in a call, a packet may have a format of its own, so it must hold whole samples.
        let is_continuous = !self.settings.conduct.decisions && append.codec.is_none();
        let partial_sample = is_continuous.then(|| {
            append.audio.splice(..0, self.partial_sample.iter().copied());
            let length = append.audio.len();
            append.audio.drain(length - length % audio::encoding(format.codec).sample_bytes()..).collect()
        });
        let bad_packet =
            |error: Error| Error { code: if self.is_strict() { Code::BadPacket } else { error.code }, ..error };
        let encoding = audio::check(&append.audio, format, &self.config).map_err(bad_packet)?;
        if let Some(partial_sample) = partial_sample {
            self.partial_sample = partial_sample;
        }
        let samples = append.audio.len() / encoding.sample_bytes();
        // The next packet may be as long as this one, and may take as long to come as this one did.
        let length = Duration::from_secs_f64(samples as f64 / f64::from(format.rate));
        let gap = (now - self.last_arrival).clamp(USUAL_GAP, LONGEST_GAP);
        self.last_arrival = if samples == 0 { self.last_arrival } else { now };
        self.unfed_bytes += append.audio.len() + file_bytes(&append.frames);
        let is_new_rate = self.rate.replace(format.rate).is_some_and(|rate| rate != format.rate);
        let cost = PACKET_COST + cost(samples, format.rate) + if is_new_rate { RATE_COST } else { 0 };
        self.unfed_cost += cost;
        self.unfed.push_back(Packet {
            audio: append.audio,
            fed: 0,
            encoding,
            rate: format.rate,
            cost,
            hints: append.hints,
            frames: append.frames,
            next_due: now + length.min(gap),
        });
        Ok(())
    }

    /// Not once an offer is buffered. A frame waits for the frame and the whole units before it.
    fn can_feed(&self) -> bool {
        let Some(packet) = self.unfed.front() else { return false };
        let is_early = !packet.frames.is_empty() && (!self.frames.is_empty() || self.has_whole_unit());
        self.dropped > 0 || !(is_early || self.emits() && self.stream.packetizer.holds(OFFER_SAMPLES))
    }

    /// Decodes, resamples and scores, at most a second at a time, until it has spent `budget`.
    fn feed(&mut self, budget: usize) {
        let (detection, enough) = (detection(&self.settings), self.unfed_cost.saturating_sub(budget));
        self.stream.quiet_below = detection.map_or(1.0, |detection| detection.quiet_below());
        while self.unfed_cost > enough
            && self.can_feed()
            && let Some(mut packet) = self.unfed.pop_front()
        {
            let count = packet.samples_left().min(packet.rate as usize);
            let is_last = count == packet.samples_left();
            let spent = if is_last { packet.cost } else { cost(count, packet.rate) };
            (packet.cost, self.unfed_cost) = (packet.cost - spent, self.unfed_cost - spent);
            if !packet.frames.is_empty() {
                self.frames = std::mem::take(&mut packet.frames);
                self.unfed_bytes -= file_bytes(&self.frames);
            }
            // A frame alone is no sign that the microphone is still there.
            if count > 0 || packet.hints != Hints::default() {
                self.feed_samples(&mut packet, count, is_last);
            }
            if !is_last {
                self.unfed.push_front(packet);
            }
            if self.dropped > 0 {
                self.dropped -= usize::from(is_last);
                self.discard_fed();
            }
        }
    }

    fn feed_samples(&mut self, packet: &mut Packet, count: usize, is_last: bool) {
        let slice = packet.fed..packet.fed + count * packet.encoding.sample_bytes();
        (packet.fed, self.unfed_bytes) = (slice.end, self.unfed_bytes - slice.len());
        let hints = Hints { transcript: packet.hints.transcript.take_if(|_| is_last), ..packet.hints };
        self.stream.append(&packet.encoding.samples(&packet.audio[slice]), packet.rate, hints);

        let end = self.stream.packetizer.pending().end;
        let was_speaking = self.stream.last_speech.is_some_and(|speech| end - speech < LONGEST_PAUSE);
        self.stall = detection(&self.settings).filter(|_| was_speaking).map_or(Stall::Unarmed, |detection| {
            let pause = Duration::from_millis(detection.semantic.map_or(detection.silence_ms.into(), |_| 1000));
            Stall::At(packet.next_due + pause + NETWORK_JITTER)
        });
    }

    /// Integer formats are converted first, so for them only the length counts.
    fn check_strictly(&self, audio: &[u8], codec: Codec, rate: u32) -> Result<(), Error> {
        let samples = (audio.len() / audio::encoding(codec).sample_bytes()) as u64 * u64::from(MODEL_RATE);
        let samples = samples.div_ceil(rate.max(1).into());
        let fault = if self.settings.unit_ms != 80 {
            format!("this server takes frames of 80 ms, and the session's are {} ms", self.settings.unit_ms)
        } else if codec == Codec::F32 && rate != MODEL_RATE {
            format!("this server takes pcm_f32le at 16000 Hz, and the packet is at {rate} Hz")
        } else if samples > STRICT_FRAME as u64 {
            format!("a packet may hold one frame of 1280 samples at most, and this one has {samples}")
        } else if !self.emits()
            && self.stream.packetizer.holds((self.config.max_turn_s.get() as usize) * MODEL_RATE as usize)
        {
            "the buffer is full; clear it".into()
        } else {
            return Ok(());
        };
        Err(Error::new(Code::BadPacket, fault).at("audio"))
    }

    /// Flushes the last partial unit, and then tells the session.
    fn report_stall(&mut self, now: Instant) -> Option<Input> {
        if matches!(self.stall, Stall::At(deadline) if deadline <= now) {
            self.stall = if self.emits() { Stall::Due } else { Stall::Unarmed };
        }
        if self.stall != Stall::Due {
            return None;
        }
        self.stream.flush();
        if !self.stream.packetizer.is_empty() {
            return Some(self.offer(false));
        }
        self.stall = Stall::Unarmed;
        Some(Input::Stalled)
    }

    /// Reserves at least one unit, whole or not.
    fn offer(&mut self, is_final: bool) -> Input {
        let (size, mut units) = (self.unit(), Vec::new());
        while units.is_empty() || (self.has_whole_unit() && units.len() * size < OFFER_SAMPLES) {
            let (reservation, payload) = self.stream.packetizer.reserve(size);
            self.offered.push(reservation);
            units.push(self.stream.unit(payload, is_final));
        }
        Input::Units(units)
    }

    fn is_strict(&self) -> bool {
        self.config.strict_packets && self.settings.conduct.decisions
    }

    /// Under the strict contract, only a commit releases audio outside native mode.
    fn emits(&self) -> bool {
        !self.is_strict() || self.settings.mode == Mode::Native
    }

    fn has_whole_unit(&self) -> bool {
        self.emits() && self.stream.packetizer.holds(self.unit())
    }

    fn unit(&self) -> usize {
        match self.settings.mode {
            Mode::Native => self.settings.unit_ms as usize * SAMPLES_PER_MS as usize,
            _ if self.is_strict() => STRICT_FRAME,
            // As short as can be, since a unit's length is added to every turn's latency.
            _ => FRAME,
        }
    }
}
