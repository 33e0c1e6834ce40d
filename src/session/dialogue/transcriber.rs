//! Partial and final transcripts of the caller's speech.
//!
//! A turn is drafted at every pause, in case that is its end, and a long one is transcribed piece by piece. A turn
//! that has [`Captions`] needs no pieces, since only its last few words are ever heard again.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::audio_input::AudioInput;
use super::captions::{self, Captions, Pass};
use super::context::Context;
use crate::engine::{Completion, Job, JobId, Message, Report, Role, Transcript, Urgency, Utterance};
use crate::media::FRAME;
use crate::protocol::{Eagerness, Error, Transcription};
use crate::session::conversation::spoken;
use crate::session::input::SAMPLES_PER_MS;
use crate::session::jobs::{Order, Owner, failure};
use crate::session::settings::{language, languages};
use crate::session::turns::{Completeness, DRAFT_PAUSE, EXPECTED_WORDS, completeness, has_words, is_sentence};

/// With this many turns waiting to be transcribed, further input waits too.
const MAX_AWAITED: usize = 4;
/// A draft this long is kept when the caller goes on, if the pause was long enough to lie between two phrases.
const SHORTEST_PIECE: u64 = 8000 * SAMPLES_PER_MS;
const PIECE_PAUSE: u64 = 256 * SAMPLES_PER_MS;
/// Whisper invents words for a piece that is mostly silence, and for a breath that is all that follows one.
const PIECE_VOICE: u64 = 3000 * SAMPLES_PER_MS;
const SEQUEL_VOICE: u64 = 400 * SAMPLES_PER_MS;
/// A turn with less speech than this is too short to change the call's language.
const LANGUAGE_VOICE: u64 = 1200 * SAMPLES_PER_MS;
/// Longer audio may be heard in several windows, and some of those may have no speech.
const ONE_WINDOW: u64 = 20_000 * SAMPLES_PER_MS;
/// A recogniser that streams is given the open turn whenever it has grown by this much.
const AHEAD_STEP: u64 = 240 * SAMPLES_PER_MS;
/// 25 dB. Sound after a draft that is this far below its loudest frame is taken to hold no words.
const QUIET: f32 = 1.0 / 300.0;

#[derive(Default)]
pub struct Transcriber {
    /// Of a sound over a reply.
    check: Option<JobId>,
    draft: Option<Draft>,
    pieces: Vec<Piece>,
    captions: Captions,
    /// For a recogniser that streams: the job that is hearing the open turn so far, and where the latest such ended.
    ahead: (Option<JobId>, u64),
    /// Oldest first, which is the order that they complete in.
    awaited: VecDeque<Awaited>,
    /// The call's language: that of the last turn that was a sentence.
    language: Option<String>,
    events: VecDeque<TranscriptEvent>,
}

pub enum TranscriptEvent {
    /// The first words of a sound over a reply, unless they could not be heard.
    Checked(Option<Transcript>),
    /// The turn's words up to a pause.
    Partial(String),
    /// Call [`Transcriber::weigh`] with the reply that would follow these words.
    NeedsWeighing(Message),
    /// The words that the turn will have if the pause ends it, and the caller's language then.
    Likely {
        words: Message,
        language: Option<String>,
    },
    /// How long the pause may last.
    Weighed {
        patience_ms: u64,
    },
    /// The turn will not end with the words of the last pause.
    Outdated,
    Final(Destination, Transcript),
    Failed(Destination, Error),
}

/// The part of an item that a transcript is for.
pub struct Destination {
    pub item_id: String,
    pub index: usize,
    pub audio_ms: u64,
    /// If it holds words, they are owed a reply from this moment.
    pub answer: Option<Instant>,
    /// If it has live captions, how many of its bytes they have given.
    pub captioned: Option<usize>,
}

struct Awaited {
    job: JobId,
    earlier: Earlier,
    destination: Destination,
    /// It waits here for those before it.
    outcome: Option<Result<Transcript, Error>>,
}

/// The words that a turn had before its last job.
#[derive(Default)]
enum Earlier {
    #[default]
    None,
    Pieces(Transcript),
    /// With that job's window.
    Captions(Box<captions::Turn>, Range<u64>),
}

struct Piece {
    /// With the words of the pieces before it.
    transcript: Transcript,
    end: u64,
    /// The turn's voice up to its end.
    voiced: u64,
}

struct Draft {
    /// Its transcription, and after that the weighing of its words.
    job: JobId,
    span: Range<u64>,
    samples: Arc<[f32]>,
    started: Instant,
    voiced: u64,
    transcript: Option<Transcript>,
    is_speculative: bool,
    /// The caller has gone on, and it is to be kept.
    is_piece: bool,
}

impl Transcriber {
    pub fn check(&mut self, cx: &mut Context, audio: &AudioInput, span: Range<u64>) {
        let language = self.caller_language(cx);
        let prompt = language.as_ref().is_none_or(|code| code == "en").then(|| EXPECTED_WORDS.into());
        let glimpse = Utterance {
            samples: audio.samples(span).collect(),
            language,
            languages: languages(&cx.settings),
            prompt,
            is_glimpse: true,
            ..Utterance::default()
        };
        self.check = Some(cx.jobs.submit(Owner::Transcriber, Job::Hear(glimpse)));
    }

    pub fn handle_pause(&mut self, cx: &mut Context, audio: &AudioInput, turn: Range<u64>) {
        self.drop_draft(cx);
        self.captions.cancel_pass(cx);
        let (span, utterance) = self.rest_of(cx, audio, turn);
        let (samples, started, voiced) = (Arc::clone(&utterance.samples), cx.now, audio.voiced());
        let job = cx.jobs.submit(Owner::Transcriber, Job::Speculative(Job::Hear(utterance).into()));
        self.draft = Some(Draft {
            job,
            span,
            samples,
            started,
            voiced,
            transcript: None,
            is_speculative: true,
            is_piece: false,
        });
    }

    /// The caller has gone on after a pause.
    pub fn handle_resume(&mut self, cx: &mut Context, audio: &AudioInput) {
        let Some(draft) = &mut self.draft else { return };
        if self.captions.turn().is_some() {
            self.draft.take_if(|draft| draft.transcript.is_none() && self.captions.adopt(cx, draft.pass()));
            return self.drop_drafts(cx);
        }
        let pause = (audio.last_voice() + DRAFT_PAUSE).saturating_sub(draft.span.end);
        let has_voice = draft.voiced >= self.pieces.last().map_or(0, |piece| piece.voiced) + PIECE_VOICE;
        draft.is_piece = draft.span.end >= draft.span.start + SHORTEST_PIECE && pause >= PIECE_PAUSE && has_voice;
        match (draft.is_piece, draft.transcript.take()) {
            (true, None) => return,
            (true, Some(transcript)) => {
                self.pieces.push(Piece { transcript, end: draft.span.end, voiced: draft.voiced })
            }
            (false, _) => {}
        }
        self.drop_draft(cx);
        self.events.push_back(TranscriptEvent::Outdated);
    }

    pub fn handle_turn_end(&mut self, cx: &mut Context, audio: &AudioInput, turn: Range<u64>, mut to: Destination) {
        to.captioned = self.captions.turn().map(captions::Turn::sent).filter(|sent| *sent > 0);
        if let Some(words) = audio.known_words(cx).filter(|_| to.captioned.is_none()) {
            self.captions.end_turn(cx);
            self.abandon_turn(cx);
            return self.complete(cx, to, Transcript { text: words.into(), ..Transcript::default() });
        }
        if !self.draft.as_ref().is_some_and(|draft| draft.is_all_of(cx, audio, &turn)) {
            self.drop_draft(cx);
        }
        self.hasten_draft(cx);
        match self.draft.take() {
            Some(Draft { job, transcript: Some(transcript), .. }) => {
                cx.jobs.cancel(job);
                self.captions.end_turn(cx);
                self.complete(cx, to, transcript);
            }
            draft => {
                let (job, window) = draft.map(|draft| (draft.job, draft.span)).unwrap_or_else(|| {
                    let (window, rest) = self.rest_of(cx, audio, turn);
                    (cx.jobs.submit(Owner::Transcriber, Job::Hear(rest)), window)
                });
                let earlier = match self.captions.end_turn(cx) {
                    Some(captioned) => Earlier::Captions(captioned.into(), window),
                    None => Earlier::Pieces(self.settled_words()),
                };
                self.awaited.push_back(Awaited { job, earlier, destination: to, outcome: None });
            }
        }
        self.pieces.clear();
        self.drop_check(cx);
    }

    /// Audio that came in an item.
    pub fn handle_recording(&mut self, cx: &mut Context, samples: Arc<[f32]>, destination: Destination) {
        let job = cx
            .jobs
            .submit(Owner::Transcriber, Job::Upload(Utterance { needs_vad: true, ..self.utterance(cx, samples) }));
        self.awaited.push_back(Awaited { job, earlier: Earlier::None, destination, outcome: None });
    }

    pub fn handle_report(&mut self, cx: &mut Context, job: JobId, report: Report) {
        if self.ahead.0 == Some(job) {
            self.ahead.0 = None;
        } else if self.check.take_if(|check| *check == job).is_some() {
            let heard = if let Report::Heard(transcript) = report { Some(transcript) } else { None };
            self.events.push_back(TranscriptEvent::Checked(heard));
        } else if let Some(draft) = self.draft.take_if(|draft| draft.job == job) {
            self.handle_draft(cx, draft, report);
        } else if let Some(awaited) = self.awaited.iter_mut().find(|own| own.job == job && own.outcome.is_none()) {
            awaited.outcome = match report {
                Report::Heard(transcript) => Some(Ok(std::mem::take(&mut awaited.earlier).followed_by(transcript))),
                report => failure(report).map(Err),
            };
            self.release();
        } else {
            self.captions.handle_report(cx, job, report);
        }
    }

    /// The result of a draft, or of weighing it. A failure is a verdict too, or the turn would hang.
    fn handle_draft(&mut self, cx: &mut Context, mut draft: Draft, report: Report) {
        let ending = match report {
            Report::Heard(transcript) => {
                let transcript = join(self.settled_words(), self.captions.hear(cx, draft.pass(), transcript));
                if draft.is_piece {
                    return self.pieces.push(Piece { transcript, end: draft.span.end, voiced: draft.voiced });
                }
                let text = draft.transcript.insert(transcript).text.clone();
                if cx.ends_turns() {
                    self.events.push_back(TranscriptEvent::Partial(text.clone()));
                }
                if eagerness(cx).is_some() && has_words(&text) && cx.capabilities.thinks_here() {
                    self.draft = Some(draft);
                    return self.events.push_back(TranscriptEvent::NeedsWeighing(Message::new(Role::User, text)));
                }
                None
            }
            Report::TurnEnd(probability) => Some(probability),
            _ => None,
        };
        let text = draft.transcript.as_ref().map_or("", |transcript| &transcript.text);
        let heard = draft.transcript.as_ref().filter(|_| has_words(text));
        let likely = heard.map(|heard| TranscriptEvent::Likely {
            words: spoken(Role::User, &heard.text, &heard.sounds),
            language: language(&cx.settings).or(language_of(heard)).or(self.detected_language(cx)),
        });
        tracing::debug!(ending, "weighed a pause's words");
        match completeness(text, ending) {
            Completeness::Plausible if eagerness(cx).is_some() => {
                cx.jobs.order(Order::Intonation(draft.job, Arc::clone(&draft.samples)))
            }
            verdict => self.give_verdict(cx, verdict),
        }
        self.events.extend(likely);
        self.draft = draft.transcript.is_some().then_some(Draft { is_speculative: false, ..draft });
    }

    pub fn handle_intonation(&mut self, cx: &Context, draft: JobId, probability: f32) {
        if self.draft.as_ref().is_some_and(|own| own.job == draft) {
            tracing::debug!(probability, "weighed a pause's intonation");
            self.give_verdict(cx, Completeness::of_intonation(probability));
        }
    }

    fn give_verdict(&mut self, cx: &Context, verdict: Completeness) {
        let patience_ms = verdict.patience_ms(eagerness(cx).unwrap_or(Eagerness::Auto));
        self.events.push_back(TranscriptEvent::Weighed { patience_ms });
    }

    /// Asks the thinker whether the draft is a finished turn.
    pub fn weigh(&mut self, cx: &mut Context, reply: Completion) {
        let Some(draft) = &mut self.draft else { return };
        let job = Job::WeighTurnEnd(reply);
        let job = if draft.is_speculative { Job::Speculative(job.into()) } else { job };
        draft.job = cx.jobs.submit(Owner::Transcriber, job);
    }

    /// Sends the captions that are ready, and starts a pass if one is due. `is_current` once all the audio has been scored.
    pub fn caption(&mut self, cx: &mut Context, audio: &AudioInput, is_current: bool) {
        self.captions.follow(cx, audio);
        if !is_current {
            return;
        }
        if self.draft.is_none() && self.awaited.is_empty() {
            let piece = self.pieces.last().map(|piece| (piece.transcript.text.as_str(), piece.end));
            if self.captions.begin_turn(cx, audio, piece) {
                self.pieces.clear();
            }
            if let Some(window) = self.captions.due_window(cx, audio) {
                let utterance = self.part_of_turn(cx, audio, window.clone());
                self.captions.submit(cx, window, utterance);
            }
            self.hear_ahead(cx, audio);
        }
        let heard = self.draft.as_ref().filter(|draft| draft.transcript.is_some());
        self.captions.send(cx, audio, heard.map(|draft| draft.span.end));
    }

    fn hear_ahead(&mut self, cx: &mut Context, audio: &AudioInput) {
        let is_free = self.ahead.0.is_none() && self.check.is_none() && self.captions.turn().is_none();
        let is_wanted = cx.capabilities.hearing_streams && audio.is_in_turn() && !audio.has_hinted_words();
        if is_wanted && is_free && audio.position() >= self.ahead.1 + AHEAD_STEP {
            let start = self.pieces.last().map_or(audio.turn_start(cx), |piece| piece.end);
            let so_far = self.utterance(cx, audio.samples(start..audio.position()).collect());
            let job = cx.jobs.submit(Owner::Transcriber, Job::Caption(Utterance { is_unfinished: true, ..so_far }));
            self.ahead = (Some(job), audio.position());
        }
    }

    pub fn poll_timeout(&self, cx: &Context) -> Option<Instant> {
        self.captions.poll_timeout().filter(|due| *due > cx.now)
    }

    pub fn poll_event(&mut self) -> Option<TranscriptEvent> {
        self.events.pop_front()
    }

    /// The turn cannot go on without it.
    pub fn hasten_draft(&mut self, cx: &mut Context) {
        if let Some(draft) = self.draft.as_mut().filter(|draft| draft.is_speculative) {
            draft.is_speculative = false;
            cx.jobs.hasten(draft.job, Urgency::Awaited);
        }
    }

    /// Drops all work on the audio that is not a turn yet.
    pub fn abandon_turn(&mut self, cx: &mut Context) {
        self.drop_drafts(cx);
        self.drop_check(cx);
    }

    pub fn drop_drafts(&mut self, cx: &mut Context) {
        self.drop_draft(cx);
        self.pieces.clear();
        self.events.push_back(TranscriptEvent::Outdated);
    }

    /// The transcripts on their way are to get no reply. Says whether any was to.
    pub fn waive_replies(&mut self) -> bool {
        self.awaited.iter_mut().filter_map(|awaited| awaited.destination.answer.take()).count() > 0
    }

    pub fn caller_language(&self, cx: &Context) -> Option<String> {
        language(&cx.settings).or(self.detected_language(cx))
    }

    /// Whether an item is waiting for its words.
    pub fn is_transcribing(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// The same, for the jobs up to this one.
    pub fn is_transcribing_up_to(&self, job: JobId) -> bool {
        self.awaited.iter().any(|awaited| awaited.job <= job)
    }

    pub fn has_room(&self, cx: &Context) -> bool {
        !cx.jobs.hearing_is_refused() && self.awaited.len() < MAX_AWAITED
    }

    /// Later audio waits for a piece, since the next is transcribed as its continuation.
    pub fn awaits_piece(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| draft.is_piece)
    }

    /// For a turn whose words need no further job.
    fn complete(&mut self, cx: &Context, destination: Destination, transcript: Transcript) {
        let (job, earlier, outcome) = (cx.jobs.latest(), Earlier::None, Some(Ok(transcript)));
        self.awaited.push_back(Awaited { job, earlier, destination, outcome });
        self.release();
    }

    /// Passes on the outcomes that no earlier item is holding up.
    fn release(&mut self) {
        while let Some(outcome) = self.awaited.front_mut().and_then(|first| first.outcome.take())
            && let Some(Awaited { destination, .. }) = self.awaited.pop_front()
        {
            match outcome {
                Ok(transcript) => self.finish(destination, transcript),
                Err(error) => self.events.push_back(TranscriptEvent::Failed(destination, error)),
            }
        }
    }

    fn finish(&mut self, destination: Destination, mut transcript: Transcript) {
        if !has_words(&transcript.text) {
            transcript.text.clear();
        }
        self.language = language_of(&transcript).or(self.language.take());
        self.events.push_back(TranscriptEvent::Final(destination, transcript));
    }

    /// The part of a turn that is not settled yet.
    fn rest_of(&mut self, cx: &Context, audio: &AudioInput, turn: Range<u64>) -> (Range<u64>, Utterance) {
        self.pieces.pop_if(|piece| audio.voiced() < piece.voiced + SEQUEL_VOICE);
        let start = match self.captions.turn() {
            None => self.pieces.last().map_or(turn.start, |piece| piece.end),
            // Such a thinker reads the sound of the whole turn.
            Some(_) if cx.capabilities.thinker_hears && cx.can_reply() => turn.start.max(audio.turn_start(cx)),
            Some(captioned) => turn.start.max(captioned.window_start(cx, audio)),
        };
        let span = start.min(turn.end)..turn.end;
        let mut rest = self.part_of_turn(cx, audio, span.clone());
        if audio.voiced() < LANGUAGE_VOICE {
            rest.language = rest.language.or(self.detected_language(cx));
        }
        if let Some(Piece { transcript: earlier, .. }) = self.pieces.last() {
            rest.language = rest.language.or(language_of(earlier));
            rest.earlier = earlier.text.clone();
        }
        (span, rest)
    }

    fn part_of_turn(&self, cx: &Context, audio: &AudioInput, span: Range<u64>) -> Utterance {
        let needs_vad = !audio.may_hold_speech() || span.end > span.start + ONE_WINDOW;
        let part = Utterance { needs_vad, ..self.utterance(cx, audio.samples(span.clone()).collect()) };
        match self.captions.turn() {
            Some(captioned) => captioned.prepare(span.start, part),
            None => part,
        }
    }

    fn utterance(&self, cx: &Context, samples: Arc<[f32]>) -> Utterance {
        let Transcription { prompt, keywords, .. } = cx.settings.transcription.clone().unwrap_or_default();
        let (language, languages) = (language(&cx.settings), languages(&cx.settings));
        let likely_language = self.detected_language(cx).or(languages.first().cloned());
        Utterance { samples, language, likely_language, languages, prompt, keywords, ..Utterance::default() }
    }

    /// The config's language or else the call's, unless the client has ruled it out.
    fn detected_language(&self, cx: &Context) -> Option<String> {
        let allowed = languages(&cx.settings);
        let configured = cx.capabilities.default_language.clone().filter(|_| allowed.is_empty());
        configured.or(self.language.clone().filter(|code| allowed.is_empty() || allowed.contains(code)))
    }

    fn settled_words(&self) -> Transcript {
        self.pieces.last().map(|piece| piece.transcript.clone()).unwrap_or_default()
    }

    /// The recogniser keeps what it has heard ahead for the next job, which cannot have that while another is at work.
    fn drop_draft(&mut self, cx: &mut Context) {
        self.ahead.0.take().into_iter().for_each(|job| cx.jobs.cancel(job));
        if let Some(draft) = self.draft.take() {
            cx.jobs.cancel(draft.job);
        }
    }

    fn drop_check(&mut self, cx: &mut Context) {
        if let Some(job) = self.check.take() {
            cx.jobs.cancel(job);
        }
    }
}

impl Earlier {
    fn followed_by(self, last: Transcript) -> Transcript {
        match self {
            Self::None => last,
            Self::Pieces(pieces) => join(pieces, last),
            Self::Captions(mut turn, window) => turn.hear(window, last),
        }
    }
}

impl Draft {
    fn pass(&self) -> Pass {
        Pass { job: self.job, window: self.span.clone(), started: self.started }
    }

    /// A caller who commits means all of the turn, whatever the detector made of its end.
    fn is_all_of(&self, cx: &Context, audio: &AudioInput, turn: &Range<u64>) -> bool {
        let loudest = |span: Range<u64>| {
            let frame = |start: u64| audio.samples(start..span.end.min(start + FRAME as u64));
            let power = |start: u64| frame(start).map(|sample| sample * sample).sum::<f32>();
            span.clone().step_by(FRAME).map(power).fold(0.0, f32::max)
        };
        let is_vouched_for = cx.ends_turns() && audio.last_voice() <= self.span.end;
        !self.is_piece && (is_vouched_for || loudest(self.span.end..turn.end) < QUIET * loudest(self.span.clone()))
    }
}

/// `None` unless the session uses `semantic_vad`.
fn eagerness(cx: &Context) -> Option<Eagerness> {
    cx.settings.turn_detection?.semantic
}

/// Anything less than a sentence says too little about it.
fn language_of(Transcript { text, language, .. }: &Transcript) -> Option<String> {
    (is_sentence(text) && !language.is_empty()).then(|| language.clone())
}

fn join(Transcript { text: earlier, sounds, .. }: Transcript, later: Transcript) -> Transcript {
    let text = if has_words(&later.text) { format!("{earlier} {}", later.text).trim().into() } else { earlier };
    // A turn is heard whole or not at all.
    let sounds = if later.sounds.is_empty() { Vec::new() } else { [sounds, later.sounds].concat() };
    Transcript { text, sounds, ..later }
}
