//! From units of audio to turns: feeds [`Turns`], gets it the verdicts that it asks for, and acts on its cues.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::drafting::Drafts;
use super::{Dialogue, Pending};
use crate::engine::{Job, JobId, Report, Transcript, Utterance};
use crate::media::{Echo, Vad};
use crate::protocol::*;
use crate::session::conversation::new_id;
use crate::session::input::{Frame, SAMPLES_PER_MS, Unit};
use crate::session::recording::Recording;
use crate::session::settings::{detection, language};
use crate::session::turns::{Closing, Cue, EXPECTED_WORDS, Overlapping, Rules, Turns, judge};

/// Between turns, this much is kept for a commit of speech that the detector missed.
const IDLE_RECORDING: u64 = 10_000 * SAMPLES_PER_MS;
/// When that holds nothing like speech, only this much is kept beyond what a new turn reaches back for.
const SILENT_RECORDING: u64 = 1000 * SAMPLES_PER_MS;
/// Speech that starts this near a reply's end is an answer to it.
const LAST_WORD: Duration = Duration::from_millis(250);
const MAX_HINTED_BYTES: usize = 64 << 10;
/// A frame that scores this much may be speech. Audio with none is not worth transcribing.
const FAINT_SPEECH: f32 = 0.3;

#[derive(Default)]
pub struct AudioInput {
    pub turns: Turns,
    pub recording: Recording,
    pub echo: Echo,
    /// Where the audio that no turn has taken begins.
    pub uncommitted: u64,
    /// The item that the caller's turn will become, once they have the floor.
    pub item_id: Option<String>,
    pub drafts: Drafts,
    pub check: Option<JobId>,
    /// The end of the latest frame that may have been speech.
    pub last_voice: u64,
    /// How much there has been of such frames since the last commit.
    pub voiced: u64,
    /// The client's word on the current unit.
    hints: Hints,
    pub hinted_words: String,
    /// Since the last commit: whether any frame may have been speech, and whether a sound was dismissed.
    pub may_hold_speech: bool,
    pub has_dismissed: bool,
    is_overflowing: bool,
    units: u64,
    /// The language of the last turn, since a word or two is too little to tell it from.
    pub language: Option<String>,
}

impl AudioInput {
    pub fn position(&self) -> u64 {
        self.recording.span().end
    }

    /// The audio that a commit would take.
    pub fn untaken(&self) -> Range<u64> {
        self.uncommitted.max(self.recording.span().start)..self.position()
    }

    pub fn close(&mut self, closing: Closing) {
        self.turns.close(closing, self.position());
    }

    /// The audio before `end` has become a turn, or been dropped.
    pub fn consume(&mut self, end: u64) {
        self.turns.reset(end);
        self.recording.release(end.saturating_sub(Echo::WINDOW as u64));
        self.hinted_words.clear();
        (self.uncommitted, self.item_id) = (end, None);
        (self.may_hold_speech, self.has_dismissed, self.is_overflowing, self.voiced) = (false, false, false, 0);
    }
}

impl Dialogue {
    fn rules(&self) -> Rules {
        let detection = detection(&self.settings);
        let manual = TurnDetection { min_speech_ms: 0, interrupt_response: false, ..TurnDetection::default() };
        Rules {
            detection: detection.unwrap_or(manual),
            ends_turns: detection.is_some(),
            filters_backchannels: self.config.backchannel_filter,
            longest_turn: u64::from(self.config.max_turn_s.get()) * 1000 * SAMPLES_PER_MS,
        }
    }

    pub(super) fn ends_turns(&self) -> bool {
        self.rules().ends_turns
    }

    pub(super) fn awaits_verdict(&self) -> bool {
        self.audio.turns.is_waiting(&self.rules())
            || self.audio.drafts.is_settling()
            || self.vision.frame_buffer.held.is_some()
    }

    /// Whether a reply that has not begun should wait.
    pub(super) fn caller_may_be_speaking(&self) -> bool {
        self.rules().ends_turns && self.audio.turns.start().is_some()
    }

    pub(super) fn must_listen(&self) -> bool {
        let is_early =
            self.audio.units <= self.settings.force_listen_units.into() && self.settings.force_listen_units > 0;
        self.settings.mode == Mode::Native && (self.audio.hints.force_listen || is_early)
    }

    pub(super) fn retune(&mut self, settings: Settings) {
        if detection(&settings).is_some() != self.rules().ends_turns {
            self.drop_verdicts();
            self.audio.turns.reset(self.audio.uncommitted);
            self.commits.by_detector = false;
        }
        if !self.ends_turns() && settings.transcription != self.settings.transcription {
            self.drop_drafts();
        }
        if settings.instructions != self.settings.instructions || settings.tools != self.settings.tools {
            self.speculator.forget_prefix();
        }
        self.settings = settings;
    }

    pub(super) fn take_unit(&mut self, Unit { span, mut samples, frames, hints, is_final }: Unit) {
        let rules = self.rules();
        let held = self.audio.untaken().count() as u64;
        if !rules.ends_turns && held >= rules.longest_turn {
            if !std::mem::replace(&mut self.audio.is_overflowing, true) {
                let limit = self.config.max_turn_s;
                let message =
                    format!("a turn may last {limit} s; audio is dropped until you commit or clear the buffer");
                self.emit(Event::Error(Error::new(Code::InputBackpressure, message)));
            }
            return;
        }
        let is_dropped = hints.overlap_action == Some(OverlapAction::Drop) && self.is_replying();
        if is_dropped {
            samples.fill(0.0);
        }
        if rules.ends_turns || self.settings.conduct.decisions {
            let TurnDetection { prefix_padding_ms, min_speech_ms, .. } = rules.detection;
            let is_silent = rules.ends_turns && self.audio.last_voice <= self.audio.recording.span().start;
            let reach = u64::from(prefix_padding_ms + min_speech_ms) * SAMPLES_PER_MS + SILENT_RECORDING;
            let kept = if is_silent { reach } else { IDLE_RECORDING };
            let needed = self.audio.turns.start().unwrap_or(span.start.saturating_sub(kept));
            self.audio.recording.release(needed);
        }
        self.audio.recording.append(span.start, &samples[..(span.end - span.start) as usize]);
        self.backlog.push_back(Pending::Hints(hints));
        let heard =
            frames.into_iter().map(|frame| Frame { score: if is_dropped { 0.0 } else { frame.score }, ..frame });
        self.backlog.extend(heard.map(Pending::Frame));
        if self.settings.mode == Mode::Native {
            let [audio_start_ms, audio_end_ms] = [span.start, span.end].map(|position| position / SAMPLES_PER_MS);
            let mark = UnitMark { index: self.audio.units, audio_start_ms, audio_end_ms };
            self.audio.units += 1;
            self.stamp.unit = Some(mark);
            self.backlog.push_back(Pending::Decide(is_final));
        }
    }

    pub(super) fn heed(&mut self, mut hints: Hints) {
        if let Some(words) = hints.transcript.take().filter(|_| self.audio.hinted_words.len() < MAX_HINTED_BYTES) {
            self.audio.hinted_words.extend(words.chars().take(MAX_HINTED_BYTES));
        }
        if hints.is_speech == Some(true) {
            (self.audio.may_hold_speech, self.audio.last_voice) = (true, self.audio.position());
        }
        let ruling = |hints: &Hints| match hints.overlap_action {
            Some(action) => Some((action, OverlapReason::ClientAction)),
            None if hints.force_barge_in => Some((OverlapAction::BargeIn, OverlapReason::ClientForceBargeIn)),
            None => hints.force_listen.then_some((OverlapAction::Listen, OverlapReason::ClientForceListen)),
        };
        let previous = ruling(&std::mem::replace(&mut self.audio.hints, hints));
        match ruling(&self.audio.hints).filter(|_| self.is_replying()) {
            Some((OverlapAction::BargeIn, reason)) => {
                self.report_overlap(OverlapAction::BargeIn, reason, 0);
                self.interrupt(CancelReason::BargeIn);
                self.audio.turns.overrule(OverlapReason::Speech);
            }
            Some((action, reason)) if previous != Some((action, reason)) => self.report_overlap(action, reason, 0),
            _ => {}
        }
    }

    pub(super) fn hear_frame(&mut self, Frame { end, mut score }: Frame) {
        let (rules, audio) = (self.rules(), &mut self.audio);
        let latest = |samples: usize| audio.recording.samples(end.saturating_sub(samples as u64)..end);
        if score >= FAINT_SPEECH.min(rules.detection.threshold) {
            (audio.may_hold_speech, audio.last_voice, audio.voiced) = (true, end, audio.voiced + Vad::FRAME as u64);
        }
        if self.settings.turn_detection.is_none() {
            let is_loud = || {
                let power = latest(Vad::FRAME).map(|sample| sample * sample).sum::<f32>() / Vad::FRAME as f32;
                power.sqrt() >= self.settings.overlap.silence_rms
            };
            score = match (audio.hints.is_speech, rules.ends_turns) {
                (Some(false), _) => 0.0,
                (_, true) => score,
                (hint, false) => f32::from(hint.unwrap_or_else(is_loud)),
            };
        }
        if audio.echo.is_possible(end) {
            let was_locked = audio.echo.is_locked();
            if audio.echo.explains(&Vec::from_iter(latest(Echo::WINDOW)), end) {
                score = 0.0;
                // What started the doubt was the same echo, before there was enough of it to recognise.
                if !was_locked {
                    audio.turns.overrule(OverlapReason::Echo);
                }
            }
        }
        // In a video chat only a query interrupts, so there is nothing to check.
        let may_interrupt = rules.ends_turns && self.settings.chat.is_none();
        let over_reply = may_interrupt && self.is_replying_at(self.now + LAST_WORD);
        self.audio.turns.hear(Frame { end, score }, &rules, over_reply);
        if !rules.ends_turns {
            self.draft_for_commit(self.audio.last_voice..end);
        }
    }

    /// In native mode each unit is either spoken over or listened to.
    pub(super) fn decide(&mut self, is_final: bool) {
        self.advance_replies();
        // A final unit's decision comes after its commit.
        if !is_final && self.replies.is_empty() {
            self.emit_decision(Event::Listen(ListenReason::Decided));
        }
    }

    pub(super) fn follow_cues(&mut self) {
        let rules = self.rules();
        while let Some(cue) = self.audio.turns.next_cue(&rules) {
            match cue {
                Cue::Started { start, over_reply } => self.give_floor(start, over_reply, &rules),
                Cue::Check(span) => {
                    let language = language(&self.settings).or(self.audio.language.clone());
                    let prompt = language.as_ref().is_none_or(|code| code == "en").then(|| EXPECTED_WORDS.into());
                    let glimpse = Utterance { language, prompt, is_glimpse: true, ..self.utterance(span) };
                    self.audio.check = Some(self.jobs.submit(Job::Hear(glimpse)));
                }
                Cue::Dismissed { reason, voiced } => {
                    self.audio.has_dismissed = true;
                    self.audio.hinted_words.clear();
                    self.report_overlap(OverlapAction::Drop, reason, voiced);
                }
                Cue::Draft(span) => self.draft(span),
                Cue::Resumed => self.caller_went_on(),
                Cue::Ended(span) => self.end_turn(span, rules.detection.create_response),
            }
        }
    }

    fn give_floor(&mut self, start: u64, over_reply: Option<u64>, rules: &Rules) {
        let item_id = self.audio.item_id.get_or_insert_with(|| new_id("item")).clone();
        self.vision.feed.onset = Some(self.vision.feed.counts.received + 1);
        if rules.ends_turns || self.settings.conduct.decisions {
            self.emit(Event::SpeechStarted { item_id, audio_start_ms: start / SAMPLES_PER_MS });
        }
        if self.is_replying() {
            let Hints { force_listen, overlap_action, .. } = self.audio.hints;
            if rules.detection.interrupt_response && !force_listen && overlap_action.is_none() {
                self.report_overlap(OverlapAction::BargeIn, OverlapReason::Speech, over_reply.unwrap_or(0));
                // A reply in its last word has been heard.
                if over_reply.is_some() || !self.replies.is_empty() {
                    self.interrupt(CancelReason::TurnDetected);
                }
            } else {
                self.report_overlap(OverlapAction::Listen, OverlapReason::ListenOnly, over_reply.unwrap_or(0));
            }
        }
    }

    fn report_overlap(&mut self, action: OverlapAction, reason: OverlapReason, voiced: u64) {
        let (policy, speech_ms) = (self.settings.overlap.policy, voiced / SAMPLES_PER_MS);
        self.emit_decision(Event::Overlap(OverlapDecision { policy, action, reason, speech_ms }));
    }

    pub(super) fn utterance(&self, span: Range<u64>) -> Utterance {
        self.utterance_of(self.audio.recording.samples(span).collect())
    }

    pub(super) fn utterance_of(&self, samples: Arc<[f32]>) -> Utterance {
        let prompt = self.settings.transcription.as_ref().and_then(|transcription| transcription.prompt.clone());
        Utterance { samples, language: language(&self.settings), prompt, is_glimpse: false }
    }

    /// A failure is a verdict too, or the turn would hang.
    pub(super) fn checked(&mut self, report: Report) {
        self.audio.check = None;
        let Some((voiced, has_ended)) = self.audio.turns.checked() else { return };
        let is_long = voiced > u64::from(self.settings.overlap.short_ack_ms) * SAMPLES_PER_MS;
        let reply = self.spoken.back().map_or("", |spoken| &spoken.text);
        let reason = match &report {
            Report::Heard(Transcript { text, confidence, .. }) => {
                judge(&Overlapping { transcript: text, confidence: *confidence, reply, has_ended, is_long })
            }
            _ => OverlapReason::Speech,
        };
        tracing::debug!(voiced_ms = voiced / SAMPLES_PER_MS, has_ended, ?reason, "checked a sound");
        self.audio.turns.judged(reason);
    }

    pub(super) fn drop_verdicts(&mut self) {
        self.drop_drafts();
        self.drop_check();
    }

    pub(super) fn drop_check(&mut self) {
        self.audio.check.take().into_iter().for_each(|job| self.jobs.cancel(job));
    }
}
