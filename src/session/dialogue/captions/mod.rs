//! Live captions: a turn's words, sent while it is still being spoken.
//!
//! The recogniser does not stream, so each pass hears a short window that begins a little before the first word that is
//! not settled. Once a turn is captioned, its drafts and its final transcript are passes too.

mod pace;
mod words;

use std::ops::Range;
use std::time::{Duration, Instant};

use super::audio_input::AudioInput;
use super::context::Context;
use crate::engine::{Job, JobId, Report, Transcript, Utterance};
use crate::protocol::{Delay, Event};
use crate::session::input::SAMPLES_PER_MS as MS;
use crate::session::jobs::Owner;
use crate::session::turns::is_sentence;
use pace::Pace;
use words::Words;

/// A turn that was sent all at once has ended by now, and is heard whole.
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A turn's first word cannot settle in less.
const SHORTEST_WINDOW: u64 = 1000 * MS;
/// Captions that have fallen behind catch up in windows of this length.
const LONGEST_WINDOW: u64 = 12_000 * MS;
/// A pause that lasts this long after its draft settles all of that draft's words.
const SETTLING_PAUSE: u64 = 288 * MS;
/// Speech may begin this long before the detector notices.
const ONSET: u64 = 400 * MS;
/// A window this long fixes the turn's language.
const LANGUAGE_WINDOW: u64 = 2500 * MS;

/// In samples.
struct Timing {
    /// The least new audio that is worth a pass.
    hop: u64,
    /// How much that is settled a window begins with.
    context: u64,
    /// How much is heard after a word before it may be settled, and before it must be.
    least_after: u64,
    most_after: u64,
}

impl Timing {
    fn of(delay: Delay) -> Self {
        let [hop, context, least_after, most_after] = match delay {
            Delay::Minimal => [320, 1000, 240, 1000],
            Delay::Low => [480, 1800, 400, 1600],
            Delay::Medium => [480, 3000, 520, 2000],
            Delay::High => [1000, 4000, 1200, 3000],
            Delay::Highest => [2000, 6000, 2000, 3500],
        }
        .map(|ms| ms * MS);
        Self { hop, context, least_after, most_after }
    }
}

#[derive(Default)]
pub struct Captions {
    /// `None` in a session that has not asked for captions.
    pace: Option<Pace>,
    /// When the open turn was first seen, until it is captioned.
    opened: Option<Instant>,
    turn: Option<Turn>,
    pass: Option<Pass>,
}

/// A job that hears a window.
pub struct Pass {
    pub job: JobId,
    pub window: Range<u64>,
    pub started: Instant,
}

/// A turn that is captioned.
pub struct Turn {
    item_id: String,
    timing: Timing,
    words: Words,
    /// How many bytes of the settled words the client has.
    sent: usize,
    /// No window begins before this.
    earliest: u64,
    /// No speech before this is left to settle.
    settled_to: u64,
    /// The end of the latest window that has been heard.
    heard_to: u64,
    language: Option<String>,
    /// A pass has failed, so the rest is left to the drafts and the final transcript.
    has_failed: bool,
}

impl Captions {
    /// Keeps up with the audio and the settings. Call it before the others, whenever either may have changed.
    pub fn follow(&mut self, cx: &mut Context, audio: &AudioInput) {
        if self.turn.as_ref().is_some_and(|turn| audio.item_id() != Some(&turn.item_id)) {
            self.end_turn(cx);
        }
        let Some(delay) = cx.caption_delay() else {
            self.cancel_pass(cx);
            return (self.pace, self.opened) = (None, None);
        };
        let position = audio.position();
        self.pace.get_or_insert_with(|| Pace::new(position, cx.now)).handle_audio(position, cx.now);
        self.opened = audio.item_id().and(self.opened.or(Some(cx.now)));
        self.turn.iter_mut().for_each(|turn| turn.timing = Timing::of(delay));
    }

    /// Captions the open turn from now on, if it is being spoken live, and says whether it has just begun to. `piece` is
    /// the words that the turn has already, and their end.
    pub fn begin_turn(&mut self, cx: &Context, audio: &AudioInput, piece: Option<(&str, u64)>) -> bool {
        let is_due = self.turn.is_none() && self.poll_timeout().is_some_and(|due| due <= cx.now);
        let (Some(item_id), Some(delay)) = (audio.item_id(), cx.caption_delay()) else { return false };
        if !is_due || audio.has_hinted_words() {
            return false;
        }
        let earliest = piece.map_or(audio.turn_start(cx), |(_, end)| end);
        let start = earliest.max(audio.speech_start().unwrap_or(0));
        self.turn = Some(Turn {
            item_id: item_id.into(),
            timing: Timing::of(delay),
            words: piece.map(|(text, end)| Words::after(text, end)).unwrap_or_default(),
            sent: 0,
            earliest,
            settled_to: start,
            heard_to: start,
            language: None,
            has_failed: false,
        });
        true
    }

    pub fn turn(&self) -> Option<&Turn> {
        self.turn.as_ref()
    }

    /// The window that is to be heard now, if any is.
    pub fn due_window(&self, cx: &Context, audio: &AudioInput) -> Option<Range<u64>> {
        let turn = self.turn.as_ref().filter(|turn| !turn.is_idle(audio))?;
        let is_due = audio.position() >= turn.heard_to + turn.timing.hop && self.poll_timeout()? <= cx.now;
        let start = turn.window_start(cx, audio);
        let start = (is_due && audio.position() >= start + SHORTEST_WINDOW).then_some(start)?;
        Some(start..audio.position().min(start + LONGEST_WINDOW))
    }

    pub fn submit(&mut self, cx: &mut Context, window: Range<u64>, utterance: Utterance) {
        let job = cx.jobs.submit(Owner::Transcriber, Job::Caption(utterance));
        self.pass = Some(Pass { job, window, started: cx.now });
    }

    /// Takes over the job of a draft that the caller has talked past, and says whether it did.
    pub fn adopt(&mut self, cx: &Context, draft: Pass) -> bool {
        let is_live = self.pace.as_ref().is_some_and(|pace| pace.live_from() <= cx.now);
        let is_short = draft.window.end <= draft.window.start + LONGEST_WINDOW;
        let is_wanted = self.turn.is_some() && self.pass.is_none() && is_live && is_short;
        if is_wanted {
            self.pass = Some(draft);
        }
        is_wanted
    }

    pub fn cancel_pass(&mut self, cx: &mut Context) {
        if let Some(Pass { job, started, .. }) = self.pass.take() {
            cx.jobs.cancel(job);
            self.pace.iter_mut().for_each(|pace| pace.handle_pass(started, cx.now));
        }
    }

    pub fn handle_report(&mut self, cx: &Context, job: JobId, report: Report) {
        let Some(pass) = self.pass.take_if(|pass| pass.job == job) else { return };
        match report {
            Report::Heard(transcript) => drop(self.hear(cx, pass, transcript)),
            _ => self.turn.iter_mut().for_each(|turn| turn.has_failed = true),
        }
    }

    /// Gives the transcript that the turn has if it ends with this pass.
    pub fn hear(&mut self, cx: &Context, Pass { window, started, .. }: Pass, heard: Transcript) -> Transcript {
        self.pace.iter_mut().for_each(|pace| pace.handle_pass(started, cx.now));
        match &mut self.turn {
            Some(turn) => turn.hear(window, heard),
            None => heard,
        }
    }

    /// Sends the words that have settled. `drafted_to` is the end of the draft that was heard last, while its pause lasts.
    pub fn send(&mut self, cx: &mut Context, audio: &AudioInput, drafted_to: Option<u64>) {
        let Some(turn) = self.turn.as_mut().filter(|_| self.pace.is_some()) else { return };
        if drafted_to.is_some_and(|end| audio.position() >= end + SETTLING_PAUSE) {
            turn.words.settle_all();
        }
        if turn.is_idle(audio) {
            turn.settled_to = turn.settled_to.max(audio.position().saturating_sub(ONSET));
        }
        let delta = &turn.words.settled()[turn.sent..];
        if !delta.is_empty() {
            turn.sent += delta.len();
            cx.emit(Event::TranscriptDelta { item_id: turn.item_id.clone(), content_index: 0, delta: delta.into() });
        }
    }

    /// Gives the turn, if it was captioned.
    pub fn end_turn(&mut self, cx: &mut Context) -> Option<Turn> {
        self.cancel_pass(cx);
        self.opened = None;
        self.turn.take()
    }

    /// From when the turn may be captioned, or its next pass may start.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let pace = self.pace.as_ref()?;
        match &self.turn {
            Some(turn) => (self.pass.is_none() && !turn.has_failed).then(|| pace.next_pass()),
            None => Some(pace.live_from().max(self.opened? + FIRST_WAIT)),
        }
    }
}

impl Turn {
    pub fn window_start(&self, cx: &Context, audio: &AudioInput) -> u64 {
        let start = self.words.word_boundary(self.settled_to.saturating_sub(self.timing.context));
        start.max(self.earliest).max(audio.turn_start(cx))
    }

    /// Makes an utterance of the audio from `start` on into a pass.
    pub fn prepare(&self, start: u64, utterance: Utterance) -> Utterance {
        let is_excerpt = start > self.earliest;
        let mut pass = Utterance { earlier: self.words.before(start), needs_times: true, is_excerpt, ..utterance };
        // A caller who is said to speak several languages may change in mid-turn.
        if pass.languages.len() > 1 {
            pass.likely_language = self.language.clone().or(pass.likely_language);
        } else {
            pass.language = pass.language.or(self.language.clone());
        }
        pass
    }

    /// Gives the transcript that the turn has if it ends with this window. It begins with all that has been sent.
    pub fn hear(&mut self, window: Range<u64>, mut heard: Transcript) -> Transcript {
        if window.end >= window.start + LANGUAGE_WINDOW && is_sentence(&heard.text) && !heard.language.is_empty() {
            self.language.get_or_insert(heard.language.clone());
        }
        let Timing { least_after, most_after, .. } = self.timing;
        self.words.hear(&window, std::mem::take(&mut heard.words));
        self.words.settle(window.end, least_after, most_after);
        let unsettled = self.words.tentative_start().unwrap_or(u64::MAX).min(window.end.saturating_sub(most_after));
        self.settled_to = self.settled_to.max(self.words.settled_end()).max(unsettled);
        self.heard_to = window.end;
        Transcript { text: self.words.text(), language: self.language.clone().unwrap_or(heard.language), ..heard }
    }

    /// How many bytes of the transcript the client has.
    pub fn sent(&self) -> usize {
        self.sent
    }

    /// Whether all that has been said is settled.
    fn is_idle(&self, audio: &AudioInput) -> bool {
        audio.last_voice() <= self.heard_to && self.words.tentative_start().is_none()
    }
}
