//! The caller's audio that is not a turn yet: it is recorded, cleared of echo and the room, and fed to [`Turns`].

use std::ops::Range;

use super::backlog::{Backlog, Pending};
use super::context::Context;
use super::floor::Caller;
use crate::engine::{DuplexUnit, Transcript};
use crate::media::{Echo, FRAME};
use crate::models::vad::{FAINT_SPEECH, SHORTEST_WORD};
use crate::protocol::*;
use crate::session::conversation::{new_id, user_speech};
use crate::session::input::{Frame, SAMPLES_PER_MS, Unit};
use crate::session::recording::Recording;
use crate::session::settings::detection;
use crate::session::turns::{Closing, Cue, DRAFT_PAUSE, Foreground, Over, Overlapping, Rules, Turns, Voice, judge};

/// Between turns, this much is kept for a commit of speech that the detector missed.
const IDLE_RECORDING: u64 = 10_000 * SAMPLES_PER_MS;
/// When that holds nothing like speech, only this much is kept beyond what a new turn reaches back for.
const SILENT_RECORDING: u64 = 1000 * SAMPLES_PER_MS;
const MAX_HINTED_BYTES: usize = 64 << 10;
/// -40 dBFS.
const AUDIBLE: f32 = 0.01;

#[derive(Default)]
pub struct AudioInput {
    turns: Turns,
    /// With no detector, a pause is drafted all the same, in case a commit follows it.
    manual_cue: Option<Cue>,
    recording: Recording,
    echo: Echo,
    foreground: Foreground,
    /// While the open turn has only the room in it, how far that has been muted.
    muted_to: Option<u64>,
    /// The client's word on the current unit.
    hints: Hints,
    units: u64,
    /// The end of the latest frame that may have been speech.
    last_voice: u64,
    /// The detector has ended a turn since the client last did.
    has_detected_end: bool,
    uncommitted: Uncommitted,
}

/// The audio that no turn has taken.
#[derive(Default)]
struct Uncommitted {
    start: u64,
    /// The item that it will become, once the caller has the floor.
    item_id: Option<String>,
    /// How much of it may be speech.
    voiced: u64,
    may_hold_speech: bool,
    hinted_words: String,
    has_dismissed_sound: bool,
    is_overflowing: bool,
}

/// What a client's commit holds.
pub enum Commitment {
    Turn(Range<u64>),
    /// No speech, in a dialect that discards such a commit.
    NoSpeech(Range<u64>, CommitOutcome),
    /// Only the silence after a turn that the detector has ended.
    Repeated,
}

fn rules(cx: &Context) -> Rules {
    // A full-duplex model's audio waits for no verdict on a turn's end, and only that model stops its own voice.
    let plain = |own: TurnDetection| {
        let interrupt_response = own.interrupt_response && cx.policy().speech_may_interrupt();
        TurnDetection { semantic: None, interrupt_response, ..own }
    };
    let detection = detection(&cx.settings).map(|own| if cx.policy().model_decides() { plain(own) } else { own });
    let manual = TurnDetection { min_speech_ms: 0, interrupt_response: false, ..TurnDetection::default() };
    Rules {
        detection: detection.unwrap_or(manual),
        ends_turns: detection.is_some(),
        filters_backchannels: cx.config.backchannel_filter,
        longest_turn: u64::from(cx.config.max_turn_s.get()) * 1000 * SAMPLES_PER_MS,
    }
}

fn report_overlap(cx: &mut Context, action: OverlapAction, reason: OverlapReason, voiced: u64) {
    let (policy, speech_ms) = (cx.settings.overlap.policy, voiced / SAMPLES_PER_MS);
    cx.emit_decision(Event::Overlap(OverlapDecision { policy, action, reason, speech_ms }));
}

impl AudioInput {
    /// Records a unit, and queues its frames to be heard one by one.
    pub fn handle_unit(&mut self, cx: &mut Context, unit: Unit, is_replying: bool, backlog: &mut Backlog) {
        let (Unit { span, mut samples, frames, hints, is_final }, rules) = (unit, rules(cx));
        if cx.policy().model_decides() && self.untaken().count() as u64 >= rules.longest_turn && !rules.ends_turns {
            // The model has heard it, and a client need never commit.
            self.consume(self.position());
        }
        if !rules.ends_turns && self.untaken().count() as u64 >= rules.longest_turn {
            if !std::mem::replace(&mut self.uncommitted.is_overflowing, true) {
                let limit = cx.config.max_turn_s;
                let message =
                    format!("a turn may last {limit} s; audio is dropped until you commit or clear the buffer");
                cx.emit(Error::new(Code::InputBackpressure, message));
            }
            return;
        }
        let is_dropped = hints.overlap_action == Some(OverlapAction::Drop) && is_replying;
        if is_dropped {
            samples.fill(0.0);
        }
        if rules.ends_turns || cx.reports_decisions() {
            let TurnDetection { prefix_padding_ms, min_speech_ms, .. } = rules.detection;
            let is_silent = rules.ends_turns && self.last_voice <= self.recording.span().start;
            let reach = u64::from(prefix_padding_ms + min_speech_ms) * SAMPLES_PER_MS + SILENT_RECORDING;
            let kept = if is_silent { reach } else { IDLE_RECORDING };
            self.recording.release(self.turns.start().unwrap_or(span.start.saturating_sub(kept)));
        }
        self.recording.append(span.start, &samples[..(span.end - span.start) as usize]);
        backlog.push(Pending::Hints(hints));
        // A full-duplex model keeps pace with the detector, so that a turn has its words by the time that it ends.
        let heard = if cx.policy().model_decides() { &samples[..(span.end - span.start) as usize] } else { &[] };
        let mut sounds = heard.chunks(DuplexUnit::SAMPLES).zip((span.start..).step_by(DuplexUnit::SAMPLES)).peekable();
        for frame in frames {
            while let Some((sound, _)) = sounds.next_if(|(sound, start)| start + (sound.len() as u64) < frame.end) {
                backlog.push(Pending::Sound(sound.into()));
            }
            backlog.push(Pending::Frame(Frame { score: if is_dropped { 0.0 } else { frame.score }, ..frame }));
        }
        sounds.for_each(|(sound, _)| backlog.push(Pending::Sound(sound.into())));
        if cx.policy().decides_each_unit() {
            let [audio_start_ms, audio_end_ms] = [span.start, span.end].map(|position| position / SAMPLES_PER_MS);
            cx.stamp.unit = Some(UnitMark { index: self.units, audio_start_ms, audio_end_ms });
            self.units += 1;
            backlog.push(Pending::UnitEnd { is_final });
        }
    }

    /// Says whether the hints stop the reply.
    pub fn handle_hints(&mut self, cx: &mut Context, mut hints: Hints, is_replying: bool) -> bool {
        let hinted_words = &mut self.uncommitted.hinted_words;
        if let Some(words) = hints.transcript.take().filter(|_| hinted_words.len() < MAX_HINTED_BYTES) {
            hinted_words.extend(words.chars().take(MAX_HINTED_BYTES));
        }
        if hints.is_speech == Some(true) {
            (self.uncommitted.may_hold_speech, self.last_voice) = (true, self.position());
        }
        let ruling = |hints: &Hints| match hints.overlap_action {
            Some(action) => Some((action, OverlapReason::ClientAction)),
            None if hints.force_barge_in => Some((OverlapAction::BargeIn, OverlapReason::ClientForceBargeIn)),
            None => hints.force_listen.then_some((OverlapAction::Listen, OverlapReason::ClientForceListen)),
        };
        let previous = ruling(&std::mem::replace(&mut self.hints, hints));
        let Some((action, reason)) = ruling(&self.hints).filter(|_| is_replying) else { return false };
        let barges_in = action == OverlapAction::BargeIn;
        if barges_in || previous != Some((action, reason)) {
            report_overlap(cx, action, reason, 0);
        }
        if barges_in {
            self.turns.overrule(OverlapReason::Speech);
        }
        barges_in
    }

    /// More of the caller's words, from a model that transcribes as it listens.
    pub fn handle_words(&mut self, words: &str) {
        if self.uncommitted.hinted_words.len() < MAX_HINTED_BYTES {
            self.uncommitted.hinted_words += words;
        }
    }

    pub fn handle_frame(&mut self, cx: &Context, Frame { end, score: detected }: Frame, over: Over) {
        let rules = rules(cx);
        let frame = self.recording.samples(end.saturating_sub(FRAME as u64)..end);
        let power = frame.map(|sample| sample * sample).sum::<f32>() / FRAME as f32;
        let score = match (cx.settings.turn_detection, self.hints.is_speech, rules.ends_turns) {
            (None, Some(false), _) => 0.0,
            (None, hint, false) => f32::from(hint.unwrap_or(power.sqrt() >= cx.settings.overlap.silence_rms)),
            _ => detected,
        };
        let score = if self.is_echo(end) { 0.0 } else { score };
        let is_room = rules.ends_turns && self.is_room(end, power, score >= rules.detection.threshold.max(0.02));
        // Between turns the room's voice is kept, since a client that commits it knows better.
        let is_kept = !is_room || self.turns.start().is_none();
        if is_kept && detected >= FAINT_SPEECH.min(rules.detection.threshold) {
            self.last_voice = end;
            self.uncommitted.voiced += FRAME as u64;
            self.uncommitted.may_hold_speech |= self.uncommitted.voiced >= SHORTEST_WORD as u64;
        }
        let over = if rules.ends_turns && cx.policy().speech_may_interrupt() { over } else { Over::Nothing };
        self.turns.hear(Frame { end, score: if is_room { 0.0 } else { score } }, &rules, over);
        if !rules.ends_turns {
            self.manual_cue = self.cue_for_pause(self.last_voice..end);
        }
    }

    fn is_echo(&mut self, end: u64) -> bool {
        let was_locked = self.echo.is_locked();
        let latest = || Vec::from_iter(self.recording.samples(end.saturating_sub(Echo::WINDOW as u64)..end));
        let is_echo = self.echo.is_possible(end) && self.echo.explains(&latest(), end);
        // What started the doubt was the same echo, before there was enough of it to recognise.
        if is_echo && !was_locked {
            self.turns.overrule(OverlapReason::Echo);
        }
        is_echo
    }

    fn is_room(&mut self, end: u64, power: f32, is_speech: bool) -> bool {
        let voice = self.foreground.hear(power, is_speech);
        if let Voice::RoomFor(length) = voice {
            let start = end.saturating_sub(length);
            self.turns.pause_from(start);
            self.last_voice = self.last_voice.min(start);
            self.muted_to = Some(start);
        }
        self.muted_to = self.muted_to.filter(|_| voice != Voice::Caller && self.turns.start().is_some());
        // The pause that ends a turn is part of it, and hearing would transcribe the room's words there.
        if let Some(start) = &mut self.muted_to {
            self.recording.mute(std::mem::replace(start, end)..end);
        }
        voice != Voice::Caller
    }

    fn cue_for_pause(&self, pause: Range<u64>) -> Option<Cue> {
        if pause.is_empty() {
            return Some(Cue::Resumed);
        }
        let is_due = (DRAFT_PAUSE..DRAFT_PAUSE + FRAME as u64).contains(&(pause.end - pause.start));
        let start = self.untaken().start;
        (is_due && pause.start > start && !self.has_hinted_words()).then_some(Cue::Draft(start..pause.end))
    }

    /// Call until it gives nothing, after every frame and every verdict.
    pub fn poll_cue(&mut self, cx: &mut Context) -> Option<Cue> {
        let cue = self.manual_cue.take().or_else(|| self.turns.next_cue(&rules(cx)))?;
        match cue {
            Cue::Started { start, .. } => {
                if cx.ends_turns() {
                    // Echo and backchannels that came before the turn are no part of it.
                    self.uncommitted.voiced = self.uncommitted.voiced.min(self.last_voice.saturating_sub(start));
                }
                let item_id = self.uncommitted.item_id.get_or_insert_with(|| new_id("item")).clone();
                if cx.ends_turns() || cx.reports_decisions() {
                    cx.emit(Event::SpeechStarted { item_id, audio_start_ms: start / SAMPLES_PER_MS });
                }
            }
            Cue::Dismissed { reason, voiced } => {
                self.uncommitted.has_dismissed_sound = true;
                self.uncommitted.hinted_words.clear();
                report_overlap(cx, OverlapAction::Drop, reason, voiced);
            }
            Cue::Ended(_) => self.has_detected_end = true,
            Cue::Check(_) | Cue::Draft(_) | Cue::Resumed => {}
        }
        Some(cue)
    }

    /// A turn has started over a reply, with this much speech. Says whether it may stop the reply.
    pub fn handle_overlap(&self, cx: &mut Context, voiced: u64) -> bool {
        let Hints { force_listen, overlap_action, .. } = self.hints;
        let interrupts = rules(cx).detection.interrupt_response && !force_listen && overlap_action.is_none();
        match interrupts {
            true => report_overlap(cx, OverlapAction::BargeIn, OverlapReason::Speech, voiced),
            false => report_overlap(cx, OverlapAction::Listen, OverlapReason::ListenOnly, voiced),
        }
        interrupts
    }

    /// The answer to a [`Cue::Check`]. A failure is a verdict too, or the turn would hang.
    pub fn handle_check(&mut self, cx: &Context, heard: Option<Transcript>, reply: &str) {
        let Some((voiced, has_ended)) = self.turns.checked() else { return };
        let is_long = voiced > u64::from(cx.settings.overlap.short_ack_ms) * SAMPLES_PER_MS;
        let is_answer = self.turns.is_over_question();
        let reason = heard.map_or(OverlapReason::Speech, |Transcript { text, confidence, .. }| {
            judge(&Overlapping { transcript: &text, confidence, reply, is_answer, has_ended, is_long })
        });
        tracing::debug!(voiced_ms = voiced / SAMPLES_PER_MS, has_ended, ?reason, "checked a sound");
        self.turns.judged(reason);
    }

    /// The answer to a [`Cue::Draft`].
    pub fn handle_patience(&mut self, patience_ms: u64) {
        self.turns.weighed(patience_ms);
    }

    /// Sound that has been sent to the caller, and so may come back.
    pub fn handle_playback(&mut self, samples: &[f32]) {
        self.echo.play(samples, self.position());
    }

    pub fn handle_playback_stop(&mut self) {
        self.echo.stop(self.position());
    }

    pub fn handle_close(&mut self, closing: Closing) {
        self.turns.close(closing, self.position());
    }

    /// Ends any turn at the last frame that the detector has heard.
    pub fn handle_answer(&mut self) {
        self.turns.close(Closing::Stall, self.turns.now());
    }

    /// The detector has been switched on or off.
    pub fn restart_detection(&mut self) {
        self.turns.reset(self.uncommitted.start);
        self.has_detected_end = false;
    }

    pub fn handle_commit(&mut self, cx: &Context, commit: Commit) -> Result<Commitment, Error> {
        let turn = self.turns.start();
        let span = turn.filter(|_| cx.ends_turns()).unwrap_or(self.untaken().start)..self.position();
        let Uncommitted { hinted_words, may_hold_speech, has_dismissed_sound, .. } = &mut self.uncommitted;
        let is_repeated = std::mem::take(&mut self.has_detected_end) && turn.is_none() && !*may_hold_speech;
        hinted_words.extend(commit.transcript);
        if span.is_empty() && !is_repeated && cx.policy().commit_needs_audio() {
            return Err(Error::new(Code::InputEmpty, "there is no audio in the input buffer to commit"));
        }
        let is_speech = commit.is_speech.unwrap_or(turn.is_some() || !hinted_words.is_empty());
        Ok(if cx.reports_decisions() && (!is_speech || span.is_empty()) {
            let outcome = if *has_dismissed_sound { CommitOutcome::Backchannel } else { CommitOutcome::Empty };
            Commitment::NoSpeech(span, outcome)
        } else if is_repeated {
            Commitment::Repeated
        } else {
            Commitment::Turn(span)
        })
    }

    /// The turn that a query ends. Sound that the detector passed over counts only if it is all that there is.
    pub fn handle_query(&mut self, has_text: bool) -> Option<Range<u64>> {
        let has_turns = std::mem::take(&mut self.has_detected_end);
        let is_all = !has_text && !has_turns && self.uncommitted.may_hold_speech;
        Some(self.turns.start().or(is_all.then_some(self.untaken().start))?..self.position())
    }

    /// Gives the turn's item, with no transcript yet.
    pub fn stop_speech(&mut self, cx: &mut Context, span: &Range<u64>) -> Item {
        let announced = self.uncommitted.item_id.take();
        let is_reported = cx.settings.turn_detection.is_some() || cx.reports_decisions();
        if let Some(item_id) = announced.clone().filter(|_| is_reported) {
            cx.emit(Event::SpeechStopped { item_id, audio_end_ms: span.end / SAMPLES_PER_MS });
        }
        let duration_ms = span.end.saturating_sub(span.start) / SAMPLES_PER_MS;
        user_speech(announced.unwrap_or_else(|| new_id("item")), duration_ms)
    }

    /// Makes an item of the silence since the last turn.
    pub fn handle_idle_timeout(&mut self, cx: &mut Context) -> Item {
        let (item_id, end) = (new_id("item"), self.position());
        let [audio_start_ms, audio_end_ms] = [self.uncommitted.start, end].map(|position| position / SAMPLES_PER_MS);
        cx.emit(Event::IdleTimeout { item_id: item_id.clone(), audio_start_ms, audio_end_ms });
        self.consume(end);
        user_speech(item_id, audio_end_ms - audio_start_ms)
    }

    /// The audio before `end` has become a turn, or been dropped.
    pub fn consume(&mut self, end: u64) {
        self.turns.reset(end);
        self.recording.release(end.saturating_sub(Echo::WINDOW as u64));
        self.uncommitted = Uncommitted { start: end, ..Uncommitted::default() };
    }

    pub fn caller(&self, cx: &Context) -> Caller {
        match self.turns.start().filter(|_| cx.ends_turns()) {
            None => Caller::Silent,
            Some(_) if self.turns.is_doubtful() => Caller::Doubtful,
            Some(_) => Caller::Speaking,
        }
    }

    /// Whether a turn has started, with or without a detector to end it.
    pub fn is_in_turn(&self) -> bool {
        self.uncommitted.item_id.is_some()
    }

    /// The item that the open turn will become.
    pub fn item_id(&self) -> Option<&str> {
        self.uncommitted.item_id.as_deref()
    }

    /// The first of the open turn's audio that is still held, or of all that no turn has taken.
    pub fn turn_start(&self, cx: &Context) -> u64 {
        self.turns.start().filter(|_| cx.ends_turns()).unwrap_or(0).max(self.untaken().start)
    }

    /// A little before the open turn's first sound.
    pub fn speech_start(&self) -> Option<u64> {
        self.turns.start()
    }

    pub fn has_hinted_words(&self) -> bool {
        !self.uncommitted.hinted_words.is_empty()
    }

    pub fn awaits_verdict(&self, cx: &Context) -> bool {
        self.turns.is_waiting(&rules(cx))
    }

    /// Whether the client forbids speaking over the current unit.
    pub fn must_listen(&self, cx: &Context) -> bool {
        let forced = cx.settings.force_listen_units;
        cx.policy().decides_each_unit() && (self.hints.force_listen || (forced > 0 && self.units <= forced.into()))
    }

    /// The turn's words, if there is no need to transcribe it: the client has given them, or there was no speech.
    pub fn known_words(&self, cx: &Context) -> Option<&str> {
        let hinted = self.uncommitted.hinted_words.trim();
        // A thinker that hears can be asked about any sound.
        let is_sound = || cx.capabilities.thinker_hears && self.samples(self.untaken()).any(|own| own.abs() > AUDIBLE);
        (!hinted.is_empty() || !(self.uncommitted.may_hold_speech || is_sound())).then_some(hinted)
    }

    pub fn may_hold_speech(&self) -> bool {
        self.uncommitted.may_hold_speech
    }

    pub fn samples(&self, span: Range<u64>) -> impl Iterator<Item = f32> {
        self.recording.samples(span)
    }

    pub fn position(&self) -> u64 {
        self.recording.span().end
    }

    pub fn last_voice(&self) -> u64 {
        self.last_voice
    }

    /// How much may have been speech since the last turn.
    pub fn voiced(&self) -> u64 {
        self.uncommitted.voiced
    }

    /// The audio that a commit would take.
    fn untaken(&self) -> Range<u64> {
        self.uncommitted.start.max(self.recording.span().start)..self.position()
    }
}
