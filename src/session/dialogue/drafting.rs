//! Transcribes a turn before it has ended: at every pause, in case that is the end, and a long one piece by piece.

use std::ops::Range;

use super::Dialogue;
use crate::engine::{Job, JobId, Message, Report, Role, Transcript, Urgency, Utterance};
use crate::media::Vad;
use crate::protocol::Eagerness;
use crate::session::conversation::spoken;
use crate::session::input::SAMPLES_PER_MS;
use crate::session::turns::{DRAFT_PAUSE, has_words, patience_ms};

/// A draft this long is kept when the caller goes on, if the pause was long enough to lie between two phrases.
const SHORTEST_PIECE: u64 = 8000 * SAMPLES_PER_MS;
const PIECE_PAUSE: u64 = 256 * SAMPLES_PER_MS;
/// Whisper invents words for a piece that is mostly silence, and for a breath that is all that follows one.
const PIECE_VOICE: u64 = 3000 * SAMPLES_PER_MS;
const SEQUEL_VOICE: u64 = 400 * SAMPLES_PER_MS;
/// 25 dB. Sound after a draft that is this far below its loudest frame is taken to hold no words.
const QUIET: f32 = 1.0 / 300.0;

#[derive(Default)]
pub struct Drafts {
    latest: Option<Draft>,
    pieces: Vec<Piece>,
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
    voiced: u64,
    transcript: Option<Transcript>,
    is_speculative: bool,
    /// The caller has gone on, and it is to be kept.
    is_piece: bool,
}

/// What a turn that has ended says.
pub enum Words {
    Known(Transcript),
    /// This job's result, after these words.
    Coming(JobId, Transcript),
}

impl Drafts {
    /// Later audio waits for a piece, since the next is transcribed as its continuation.
    pub fn is_settling(&self) -> bool {
        self.latest.as_ref().is_some_and(|draft| draft.is_piece)
    }

    fn settled_words(&self) -> Transcript {
        self.pieces.last().map(|piece| piece.transcript.clone()).unwrap_or_default()
    }
}

pub fn join(Transcript { text: earlier, sounds, .. }: Transcript, later: Transcript) -> Transcript {
    let text = if has_words(&later.text) { format!("{earlier} {}", later.text).trim().into() } else { earlier };
    // A turn is heard whole or not at all.
    let sounds = if later.sounds.is_empty() { Vec::new() } else { [sounds, later.sounds].concat() };
    Transcript { text, sounds, ..later }
}

impl Dialogue {
    /// The part of a turn that is not settled yet.
    fn rest_of(&mut self, turn: Range<u64>) -> (Range<u64>, Utterance) {
        self.audio.drafts.pieces.pop_if(|piece| self.audio.voiced < piece.voiced + SEQUEL_VOICE);
        let Some(Piece { transcript: earlier, end, .. }) = self.audio.drafts.pieces.last() else {
            return (turn.clone(), self.utterance(turn));
        };
        let Utterance { samples, language, prompt, is_glimpse } = self.utterance(*end..turn.end);
        let language =
            language.or(Some(earlier.language.clone()).filter(|_| earlier.text.split_whitespace().count() > 2));
        let prompt = Some(format!("{} {}", prompt.unwrap_or_default(), earlier.text));
        (*end..turn.end, Utterance { samples, language, prompt, is_glimpse })
    }

    pub(super) fn draft(&mut self, turn: Range<u64>) {
        self.drop_latest_draft();
        let (span, utterance) = self.rest_of(turn);
        let job = self.jobs.submit(Job::Speculative(Job::Hear(utterance).into()));
        let voiced = self.audio.voiced;
        self.audio.drafts.latest =
            Some(Draft { job, span, voiced, transcript: None, is_speculative: true, is_piece: false });
    }

    /// With no detector, a pause is drafted in case a commit follows it. `pause` ends with the latest frame.
    pub(super) fn draft_for_commit(&mut self, pause: Range<u64>) {
        if pause.is_empty() {
            self.caller_went_on();
        } else if (DRAFT_PAUSE..DRAFT_PAUSE + Vad::FRAME as u64).contains(&(pause.end - pause.start))
            && pause.start > self.audio.untaken().start
            && self.audio.hinted_words.is_empty()
        {
            self.draft(self.audio.untaken().start..pause.end);
        }
    }

    pub(super) fn caller_went_on(&mut self) {
        let Some(draft) = &mut self.audio.drafts.latest else { return };
        let pause = (self.audio.last_voice + DRAFT_PAUSE).saturating_sub(draft.span.end);
        let has_voice = draft.voiced >= self.audio.drafts.pieces.last().map_or(0, |piece| piece.voiced) + PIECE_VOICE;
        draft.is_piece = draft.span.end >= draft.span.start + SHORTEST_PIECE && pause >= PIECE_PAUSE && has_voice;
        match (draft.is_piece, draft.transcript.take()) {
            (true, None) => return,
            (true, Some(transcript)) => {
                self.audio.drafts.pieces.push(Piece { transcript, end: draft.span.end, voiced: draft.voiced })
            }
            (false, _) => {}
        }
        self.drop_latest_draft();
        self.drop_speculation();
    }

    /// The turn cannot go on without it.
    pub(super) fn await_draft(&mut self) {
        if let Some(draft) = self.audio.drafts.latest.as_mut().filter(|draft| draft.is_speculative) {
            draft.is_speculative = false;
            self.jobs.hasten(draft.job, Urgency::Awaited);
        }
    }

    /// The result of a draft, or of weighing it. A failure is a verdict too, or the turn would hang.
    pub(super) fn drafted(&mut self, job: JobId, report: Report) {
        let Some(mut draft) = self.audio.drafts.latest.take_if(|draft| draft.job == job) else { return };
        let semantic = self.settings.turn_detection.and_then(|detection| detection.semantic);
        let ending = match report {
            Report::Heard(transcript) => {
                let transcript = join(self.audio.drafts.settled_words(), transcript);
                if draft.is_piece {
                    return self.audio.drafts.pieces.push(Piece {
                        transcript,
                        end: draft.span.end,
                        voiced: draft.voiced,
                    });
                }
                let text = draft.transcript.insert(transcript).text.clone();
                if self.ends_turns() {
                    self.watch.overhear(&text);
                }
                if semantic.is_some() && has_words(&text) && self.capabilities.thinks_here() {
                    let weigh = Job::WeighTurnEnd(self.likely_reply(Some(Message::new(Role::User, text))));
                    draft.job =
                        self.jobs.submit(if draft.is_speculative { Job::Speculative(weigh.into()) } else { weigh });
                    self.audio.drafts.latest = Some(draft);
                    return;
                }
                None
            }
            Report::TurnEnd(probability) => Some(probability),
            _ => None,
        };
        let text = draft.transcript.as_ref().map_or("", |transcript| &transcript.text);
        let patience = patience_ms(text, ending, semantic.unwrap_or(Eagerness::Auto));
        tracing::debug!(ending, patience, "weighed a pause");
        self.audio.turns.weighed(patience);
        if let Some(Transcript { text, sounds, .. }) = draft.transcript.as_ref().filter(|_| has_words(text)) {
            self.speculate(spoken(Role::User, text, sounds));
        }
        self.audio.drafts.latest = draft.transcript.is_some().then_some(Draft { is_speculative: false, ..draft });
    }

    /// Takes the drafts of a turn that has ended.
    pub(super) fn words_of(&mut self, turn: Range<u64>) -> Words {
        let loudest = |span: Range<u64>| {
            let frame = |start: u64| self.audio.recording.samples(start..span.end.min(start + Vad::FRAME as u64));
            let power = |start: u64| frame(start).map(|sample| sample * sample).sum::<f32>();
            span.clone().step_by(Vad::FRAME).map(power).fold(0.0, f32::max)
        };
        // A caller who commits means all of it, whatever the detector made of the end.
        let is_whole = |draft: &Draft| {
            let is_vouched_for = self.ends_turns() && self.audio.last_voice <= draft.span.end;
            !draft.is_piece
                && (is_vouched_for || loudest(draft.span.end..turn.end) < QUIET * loudest(draft.span.clone()))
        };
        if !self.audio.drafts.latest.as_ref().is_some_and(is_whole) {
            self.drop_latest_draft();
        }
        self.await_draft();
        let words = match self.audio.drafts.latest.take() {
            Some(Draft { job, transcript: Some(transcript), .. }) => {
                self.jobs.cancel(job);
                Words::Known(transcript)
            }
            Some(Draft { job, .. }) => Words::Coming(job, self.audio.drafts.settled_words()),
            None => {
                let (_, rest) = self.rest_of(turn);
                Words::Coming(self.jobs.submit(Job::Hear(rest)), self.audio.drafts.settled_words())
            }
        };
        self.audio.drafts.pieces.clear();
        words
    }

    fn drop_latest_draft(&mut self) {
        self.audio.drafts.latest.take().into_iter().for_each(|draft| self.jobs.cancel(draft.job));
    }

    pub(super) fn drop_drafts(&mut self) {
        self.drop_latest_draft();
        self.drop_speculation();
        self.audio.drafts.pieces.clear();
    }
}
