//! The session's stream to a full-duplex model, one frame at a time.
//!
//! The model runs on the caller's clock. When the caller's audio stops while something is still to come from the model,
//! silence keeps that clock going.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::context::Context;
use super::unit_frames::UnitFrames;
use crate::engine::{DuplexFrame, DuplexUnit, Job, JobId, Opening, Report, Turn};
use crate::media::{MODEL_RATE, Picture, PictureError, Pixels};
use crate::protocol::{Code, Error, FrameCounts};
use crate::session::jobs::{Order, Owner, failure};
use crate::session::settings::{voice, window};

/// Audio that is this late has stopped.
const GRACE: Duration = Duration::from_millis(240);
/// However fast audio has come, no more than this of it is taken to be still playing out.
const LONGEST_PACKET: Duration = Duration::from_millis(1200);
/// The caller's last words take this long to be written down.
const LAST_WORDS: Duration = Duration::from_millis(320);
/// A model that has not begun to speak by now has nothing to say.
const PATIENCE: Duration = Duration::from_millis(5120);
/// A turn that is spoken to no audio at all is ended after this.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const MAX_RESULTS: usize = 16;
const MAX_RESULT_BYTES: usize = 4096;

#[derive(Default)]
pub struct Duplex {
    stream: Option<Stream>,
    /// Less than a frame of it, unless a frame is on its way.
    unsent: Vec<f32>,
    pictures: UnitFrames,
    results: Vec<String>,
    is_speaking: bool,
    /// The client has stopped its turn, and it has yet to be told.
    must_yield: bool,
    /// The client forbids it to speak.
    must_listen: bool,
    wait: Option<Wait>,
    /// When silence is to be fed in place of the caller's audio, if the model has more to say.
    silence_due: Option<Instant>,
    /// How many frames it has spoken to that silence.
    silent_frames: usize,
    events: VecDeque<DuplexEvent>,
}

struct Stream {
    job: JobId,
    opening: Opening,
    has_begun: bool,
    is_stepping: bool,
}

/// For the model's next turn.
struct Wait {
    frames_left: usize,
    /// The client has asked for a response, so it gets one in any case.
    is_asked: bool,
}

pub enum DuplexEvent {
    Frame(DuplexFrame),
    /// A response was asked for, and the model has kept silent.
    Unanswered,
    /// The model has forgotten the conversation, and starts afresh with the next audio.
    Lost(Error),
    /// The stream could not be opened, and another would fare no better.
    Refused(Error),
}

impl DuplexEvent {
    fn speaks(&self) -> bool {
        matches!(self, Self::Frame(frame) if frame.turn != Turn::Listening)
    }
}

fn opening(cx: &Context) -> Opening {
    // The talker's voice can change without the model's knowing.
    let has_voice = cx.duplex_model().is_some_and(|model| model.has_voice);
    Opening {
        instructions: cx.instructions().into(),
        tools: cx.settings.tools.clone(),
        voice: voice(&cx.settings, &cx.capabilities).ok().filter(|_| has_voice).unwrap_or(0),
        window: window(cx.settings.window),
    }
}

fn period(cx: &Context) -> Duration {
    cx.capabilities.duplex.map_or(DuplexUnit::PERIOD, |model| model.period)
}

/// The fewest units that last this long.
fn units(cx: &Context, length: Duration) -> usize {
    length.as_millis().div_ceil(period(cx).as_millis()) as usize
}

fn unit_samples(cx: &Context) -> usize {
    DuplexUnit::samples_in(period(cx))
}

impl Stream {
    fn open(cx: &mut Context) -> Self {
        let job = cx.jobs.submit(Owner::Duplex, Job::Converse { period: period(cx) });
        Self { job, opening: opening(cx), has_begun: false, is_stepping: false }
    }
}

impl Duplex {
    pub fn handle_sound(&mut self, cx: &mut Context, samples: &[f32], must_listen: bool) {
        let length = Duration::from_secs_f64(samples.len() as f64 / f64::from(MODEL_RATE));
        let start = self.silence_due.map_or(cx.now + GRACE, |due| due.max(cx.now + GRACE));
        self.silence_due = Some((start + length).min(cx.now + GRACE + LONGEST_PACKET));
        (self.must_listen, self.silent_frames) = (must_listen, 0);
        self.unsent.extend(samples);
        self.send(cx);
    }

    pub fn handle_frames(&mut self, pictures: Vec<Picture>) {
        self.pictures.handle_frames(pictures);
    }

    pub fn handle_pixels(&mut self, cx: &mut Context, pixels: Result<Pixels, PictureError>) {
        self.pictures.handle_pixels(cx, pixels);
        self.send(cx);
    }

    pub fn handle_embeddings(&mut self, cx: &mut Context, report: Report) {
        self.pictures.handle_report(cx, report);
        self.send(cx);
    }

    /// The caller has stopped, by a commit or by sending no more.
    pub fn handle_stop(&mut self, cx: &mut Context) {
        if self.stream.is_some() || !self.unsent.is_empty() {
            // The rest of a unit is as its beginning was told to be.
            (self.must_listen, self.silence_due) = (self.must_listen && !self.unsent.is_empty(), Some(cx.now + GRACE));
            self.unsent.resize(units(cx, LAST_WORDS) * unit_samples(cx), 0.0);
            self.expect_turn(cx, false);
            self.send(cx);
        }
    }

    pub fn expect_turn(&mut self, cx: &Context, is_asked: bool) {
        let earlier = self.wait.take().unwrap_or(Wait { frames_left: 0, is_asked });
        let wait =
            Wait { frames_left: earlier.frames_left.max(units(cx, PATIENCE)), is_asked: is_asked || earlier.is_asked };
        self.wait = (!self.is_speaking).then_some(wait);
        self.silence_due = Some(self.silence_due.map_or(cx.now, |due| due.max(cx.now)));
        self.silent_frames = 0;
    }

    pub fn check_result(&self, output: &str) -> Result<(), Error> {
        let problem = if output.len() > MAX_RESULT_BYTES {
            format!("this model reads 12 tokens a second, so a result may have at most {MAX_RESULT_BYTES} bytes")
        } else if self.results.len() >= MAX_RESULTS {
            "the model has not yet been given the earlier results".into()
        } else {
            return Ok(());
        };
        Err(Error::new(Code::InputBackpressure, problem).at("item.output"))
    }

    /// The model reads a token of it in each frame, so it is waited for that much longer.
    pub fn handle_result(&mut self, cx: &Context, output: String) {
        self.expect_turn(cx, false);
        self.wait.iter_mut().for_each(|wait| wait.frames_left += output.len());
        self.results.push(output);
    }

    pub fn handle_interruption(&mut self) {
        self.events.extend(self.wait.take().filter(|wait| wait.is_asked).map(|_| DuplexEvent::Unanswered));
        (self.must_yield, self.is_speaking) = (self.stream.is_some(), false);
        self.events.retain(|event| !event.speaks());
    }

    /// A model reads its instructions, tools and voice only at its start. Says whether it has had to start again.
    pub fn handle_settings(&mut self, cx: &mut Context) -> bool {
        let is_outdated = |stream: &mut Stream| !cx.policy().model_decides() || stream.opening != opening(cx);
        let Some(stream) = self.stream.take_if(is_outdated) else { return false };
        cx.jobs.cancel(stream.job);
        self.restart(cx);
        true
    }

    /// At once, so that no other caller takes its place.
    fn restart(&mut self, cx: &mut Context) {
        let Self { wait, silence_due, pictures, .. } = std::mem::take(self);
        self.pictures = pictures;
        if cx.policy().model_decides() {
            (self.stream, self.wait, self.silence_due) = (Some(Stream::open(cx)), wait, silence_due);
        }
    }

    pub fn handle_report(&mut self, cx: &mut Context, report: Report) {
        let Some(stream) = &mut self.stream else { return };
        let Report::Frame(mut frame) = report else {
            let event = if stream.has_begun { DuplexEvent::Lost } else { DuplexEvent::Refused };
            match stream.has_begun {
                true => self.restart(cx),
                false => *self = Self::default(),
            }
            return self.events.extend(failure(report).map(event));
        };
        (stream.has_begun, stream.is_stepping) = (true, false);
        if self.must_yield {
            (frame.turn, frame.calls) = (Turn::Listening, None);
        } else if frame.turn == Turn::Speaking && self.silent_frames >= units(cx, LONGEST_SILENCE) {
            (frame.turn, self.must_yield) = (Turn::Ending, true);
        }
        self.is_speaking = frame.turn == Turn::Speaking;
        self.wait = self.wait.take().filter(|_| frame.turn == Turn::Listening && !matches!(frame.calls, Some(Ok(_))));
        self.events.push_back(DuplexEvent::Frame(frame));
        self.wait.iter_mut().for_each(|wait| wait.frames_left -= 1);
        if self.wait.take_if(|wait| wait.frames_left == 0).is_some_and(|wait| wait.is_asked) {
            self.events.push_back(DuplexEvent::Unanswered);
        }
        self.send(cx);
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) {
        if let Some(due) = self.poll_timeout().filter(|due| *due <= cx.now) {
            // After a pause it goes on from now, and does not catch up.
            self.silence_due = Some(due.max(cx.now - GRACE) + period(cx));
            (self.must_listen, self.silent_frames) = (false, self.silent_frames + usize::from(self.is_speaking));
            self.unsent.resize(unit_samples(cx), 0.0);
            self.send(cx);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.silence_due.filter(|_| (self.is_speaking || self.wait.is_some()) && !self.is_busy())
    }

    /// Unless the responses have room for more of its words, those wait.
    pub fn poll_event(&mut self, has_room: bool) -> Option<DuplexEvent> {
        self.events.front().filter(|event| has_room || !event.speaks())?;
        self.events.pop_front()
    }

    /// Further input waits for the frame that is on its way.
    pub fn is_busy(&self) -> bool {
        self.is_stepping() || self.pictures.is_seeing() || !self.events.is_empty()
    }

    fn is_stepping(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_stepping)
    }

    pub fn frame_counts(&self) -> FrameCounts {
        self.pictures.counts()
    }

    pub fn awaits_turn(&self) -> bool {
        self.wait.is_some()
    }

    fn send(&mut self, cx: &mut Context) {
        if self.is_stepping() || self.unsent.len() < unit_samples(cx) {
            return;
        }
        let Some(pictures) = self.pictures.take(cx) else { return };
        // A voice of its own would be stopped in mid-word.
        let must_finish = self.is_speaking && cx.duplex_model().is_some_and(|model| model.has_voice);
        let stream = self.stream.get_or_insert_with(|| Stream::open(cx));
        stream.is_stepping = true;
        let unit = DuplexUnit {
            opening: (!stream.has_begun).then(|| stream.opening.clone()),
            samples: self.unsent.drain(..unit_samples(cx)).collect(),
            pictures,
            must_yield: std::mem::take(&mut self.must_yield),
            must_listen: self.must_listen && !must_finish,
            must_speak: false,
            temperature: cx.settings.temperature,
            results: std::mem::take(&mut self.results),
        };
        cx.jobs.order(Order::Feed(stream.job, unit));
    }
}
