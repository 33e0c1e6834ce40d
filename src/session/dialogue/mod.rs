//! The session's state machine. It does no I/O and reads no clock.
//!
//! [`Dialogue`] only carries news between components, each of which keeps its own state. Start at
//! [`Dialogue::advance`]. `commands` lists what each of a client's commands asks of them.

mod audio_input;
mod backlog;
mod calls;
mod captions;
mod commands;
mod commits;
mod context;
mod duplex;
mod floor;
mod items;
mod language;
mod policy;
mod prompt;
mod relay;
mod responses;
mod speculator;
mod transcriber;
mod unit_frames;
mod vision;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::conversation::Conversation;
use super::input::{Input, Receipt, SAMPLES_PER_MS};
use super::jobs::{Order, Owner};
use super::output::Emitted;
use super::playback::Spoken;
use super::settings::detection;
use super::turns::{Closing, Cue};
use super::watch::Watch;
use crate::config;
use crate::engine::{Capabilities, Embeddings, Full, JobError, JobId, Progress, Report, Transcript, Turn, Urgency};
use crate::media::{Picture, PictureError, Pixels, Thumbnail};
use crate::protocol::*;
use audio_input::AudioInput;
use backlog::{Backlog, Pending};
use calls::Calls;
use commits::Commits;
use context::Context;
use duplex::{Duplex, DuplexEvent};
use floor::{Caller, Floor};
use prompt::Prompt;
use relay::Relay;
use responses::{Cause, ResponseEvent, Responses, Sources};
use speculator::Speculator;
use transcriber::{Destination, Transcriber, TranscriptEvent};
use vision::Vision;

/// The reason that a session is closed with when the server shuts down.
pub const SHUTDOWN: &str = "server_shutdown";
/// A sentence of narration takes about this long, so it is begun before the last one has been played to its end.
const NARRATION_LEAD: Duration = Duration::from_millis(1200);
const IDLE_PROMPT: &str = "(I have said nothing for a while. Ask me briefly whether I am still there.)";

/// After each call of a `handle_*` method, take the results of [`Self::poll_orders`], [`Self::poll_emitted`] and
/// [`Self::poll_receipt`], and have [`Self::handle_timeout`] called at [`Self::poll_timeout`].
pub struct Dialogue {
    cx: Context,
    conversation: Conversation,
    backlog: Backlog,
    audio: AudioInput,
    transcriber: Transcriber,
    commits: Commits,
    responses: Responses,
    calls: Calls,
    duplex: Duplex,
    speculator: Speculator,
    vision: Vision,
    watch: Watch,
    /// It closes once its answer is complete.
    is_finishing: bool,
}

impl Dialogue {
    pub fn new(
        id: Arc<str>,
        settings: Settings,
        config: Arc<config::Session>,
        capabilities: Arc<Capabilities>,
        now: Instant,
    ) -> Self {
        Self {
            cx: Context::new(id, settings, config, capabilities, now),
            conversation: Conversation::default(),
            backlog: Backlog::default(),
            audio: AudioInput::default(),
            transcriber: Transcriber::default(),
            commits: Commits::default(),
            responses: Responses::default(),
            calls: Calls::default(),
            duplex: Duplex::default(),
            speculator: Speculator::default(),
            vision: Vision::new(now),
            watch: Watch::default(),
            is_finishing: false,
        }
    }

    /// Does all that the latest news has made possible.
    fn advance(&mut self) {
        if !self.responses.takes_words() {
            // A full-duplex model's next turn may be waiting for its last to end.
            self.run_responses();
        }
        self.work_off_backlog();
        self.look();
        self.check_standing_requests();
        self.run_responses();
        while self.open_due_reply() || self.open_remark() {
            self.look();
            self.run_responses();
        }
        self.work_ahead();
        self.transcriber.caption(&mut self.cx, &self.audio, self.backlog.is_empty());
        self.settle();
    }

    fn floor(&self) -> Floor {
        if self.responses.is_generating() {
            Floor::Generating
        } else if self.transcriber.is_transcribing() {
            Floor::AwaitingTranscript
        } else if self.audio.caller(&self.cx) != Caller::Silent {
            Floor::CallerSpeaking
        } else if self.commits.is_reply_due() {
            Floor::ReplyDue
        } else if self.responses.playback().is_audible(self.cx.now) {
            Floor::Playing
        } else {
            Floor::Idle
        }
    }

    /// Whether the client waits for the engine, in the conversation or for a response outside it.
    fn is_working(&self) -> bool {
        self.floor().awaits_engine() || !self.responses.is_empty() || self.duplex.awaits_turn()
    }

    pub fn handle_input(&mut self, input: Input, now: Instant) {
        self.cx.now = now;
        let mut taken = None;
        match input {
            Input::Passing(request) => {
                self.obey(request);
                return self.advance();
            }
            Input::Units(units) => {
                let count = taken.insert(0);
                for unit in units {
                    if !self.is_ready() {
                        break;
                    }
                    self.audio.handle_unit(&mut self.cx, unit, self.responses.is_replying_at(now), &mut self.backlog);
                    self.advance();
                    *count += 1;
                }
            }
            Input::Frames(pictures) if self.cx.policy().model_decides() => self.duplex.handle_frames(pictures),
            Input::Frames(pictures) => {
                pictures.into_iter().take(1).for_each(|own| self.vision.handle_live_frame(now, own))
            }
            Input::Stalled => self.close_turn(Closing::Stall),
            Input::Settings { settings, is_acknowledged } => {
                self.backlog.push(Pending::Settings { settings, is_acknowledged })
            }
            Input::Request(request) => {
                if let Command::Commit(_) | Command::Query { .. } = request.command {
                    self.close_turn(Closing::Commit);
                }
                self.backlog.push(Pending::Request(request));
            }
        }
        self.backlog.owe_receipt(taken);
        self.advance();
    }

    pub fn handle_progress(&mut self, Progress { job, report }: Progress, now: Instant) {
        self.cx.now = now;
        match self.cx.jobs.filter(job, report, now) {
            Some((Owner::Transcriber, report)) => self.transcriber.handle_report(&mut self.cx, job, report),
            Some((Owner::Responses, report)) => self.responses.handle_report(job, report),
            Some((Owner::Speculator, report)) => self.speculator.handle_report(job, report),
            Some((Owner::Duplex, report)) => self.duplex.handle_report(&mut self.cx, report),
            Some((Owner::UnitFrames, report)) => self.duplex.handle_embeddings(&mut self.cx, report),
            Some((Owner::Vision, report)) => self.take_embeddings(report),
            Some((Owner::Watch, report)) => {
                if let Err(cause) = self.watch.report(job, report) {
                    self.cx.emit(Error::new(Code::Engine, cause));
                }
            }
            None => {}
        }
        self.advance();
    }

    /// The probability that an [`Order::Intonation`] asked for.
    pub fn handle_intonation(&mut self, draft: JobId, probability: f32, now: Instant) {
        self.cx.now = now;
        self.transcriber.handle_intonation(&self.cx, draft, probability);
        self.advance();
    }

    /// The thumbnail that an [`Order::Thumbnail`] asked for.
    pub fn handle_thumbnail(&mut self, thumbnail: Result<Thumbnail, PictureError>, now: Instant) {
        self.cx.now = now;
        self.vision.handle_thumbnail(&mut self.cx, thumbnail);
        self.advance();
    }

    /// The pixels that an [`Order::Decode`] asked for.
    pub fn handle_decoded(&mut self, owner: Owner, pixels: Result<Pixels, PictureError>, now: Instant) {
        self.cx.now = now;
        match pixels {
            pixels if owner == Owner::UnitFrames => self.duplex.handle_pixels(&mut self.cx, pixels),
            Ok(pixels) => self.vision.handle_pixels(&mut self.cx, pixels),
            Err(cause) => self.take_embeddings(Report::Failed(JobError::Picture(cause.to_string()))),
        }
        self.advance();
    }

    /// The file that an [`Order::Shrink`] asked for.
    pub fn handle_shrunk(&mut self, file: Result<Picture, PictureError>, now: Instant) {
        self.cx.now = now;
        self.take_embeddings(match file {
            Ok(file) => Report::Seen(Embeddings::of_file(file)),
            Err(cause) => Report::Failed(JobError::Picture(cause.to_string())),
        });
        self.advance();
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.jobs.retry(now);
        self.duplex.handle_timeout(&mut self.cx);
        if self.calls.handle_timeout(&mut self.cx) && self.cx.policy().continues_after_calls() {
            self.commits.owe_reply(now);
        }
        if self.idle_deadline().is_some_and(|deadline| deadline <= now) {
            let item = self.audio.handle_idle_timeout(&mut self.cx);
            self.commits.handle_idle_timeout(now);
            self.commits.add_turn(&mut self.cx, &mut self.conversation, item.clone(), CommitOutcome::Taken);
            self.conversation.set_transcript(&item.id, 0, IDLE_PROMPT);
        }
        self.advance();
    }

    /// Closes it if nobody is speaking or waiting for an answer, and from `deadline` on whatever is going on.
    pub fn handle_shutdown(&mut self, deadline: Instant, now: Instant) {
        self.cx.now = now;
        if now < deadline && (self.floor() != Floor::Idle || self.is_working()) {
            return;
        }
        let error = Error::new(Code::ServerFull, Full::Closed.to_string());
        self.end_responses(ResponseStatus::Failed(error.clone()));
        if !self.cx.policy().can_give_close_reason() {
            self.cx.emit(error);
        }
        self.cx.emit(Event::Closed { reason: SHUTDOWN.into() });
    }

    /// For the engine and the CPU pool.
    pub fn poll_orders(&mut self) -> Vec<Order> {
        self.cx.jobs.take_orders()
    }

    /// For the client.
    pub fn poll_emitted(&mut self) -> Option<(Emitted, Stamp)> {
        self.cx.poll_emitted()
    }

    /// For the append buffer.
    pub fn poll_receipt(&mut self) -> Option<Receipt> {
        self.backlog.poll_receipt(self.is_ready())
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let own = [self.idle_deadline(), self.narration_deadline(), self.transcriber.poll_timeout(&self.cx)];
        let others = [self.cx.jobs.next_retry(), self.speculator.poll_timeout(), self.calls.poll_timeout()];
        own.into_iter().chain(others).chain([self.duplex.poll_timeout()]).flatten().min()
    }

    pub fn settings(&self) -> &Settings {
        &self.cx.settings
    }

    /// An item's text or transcript, as far as that is known.
    pub fn words(&self, item_id: &str) -> String {
        self.conversation.words(item_id)
    }

    pub fn stamp(&self) -> &Stamp {
        &self.cx.stamp
    }

    pub fn view(&self) -> SessionView {
        SessionView {
            settings: self.cx.settings.clone(),
            instructions: self.cx.instructions().into(),
            voice: self.cx.voice_name(&self.cx.settings),
            turn_state: self.turn_state(),
            active_response_id: self.responses.oldest().map(|response| response.id.clone()),
            playback: self.responses.playback().latest().map(Spoken::cursor).unwrap_or_default(),
        }
    }

    /// When a video chat that was last used at `last_use` ends. It never does in mid-answer.
    pub fn chat_expiry(&self, last_use: Instant) -> Option<Instant> {
        let patience = Duration::from_secs(self.cx.config.video_idle_s.get().into());
        (self.cx.settings.chat.is_some() && self.responses.is_empty()).then(|| last_use + patience)
    }

    /// The floor as the duplex dialect defines it.
    fn turn_state(&self) -> TurnState {
        match self.responses.is_empty() {
            _ if self.audio.is_in_turn() => TurnState::UserSpeaking,
            false => TurnState::AssistantGenerating,
            true if self.responses.is_replying_at(self.cx.now) => TurnState::AssistantPlaying,
            true if self.commits.is_unanswered() => TurnState::UserCommitted,
            true => TurnState::Idle,
        }
    }

    // From input to turns.

    fn close_turn(&mut self, closing: Closing) {
        if self.cx.policy().model_decides() {
            self.backlog.push(Pending::Stop);
        }
        self.backlog.push(Pending::Close(closing));
    }

    fn is_ready(&self) -> bool {
        self.backlog.is_empty() && !self.awaits_verdict() && self.transcriber.has_room(&self.cx)
    }

    fn awaits_verdict(&self) -> bool {
        let awaits_hearing = self.audio.awaits_verdict(&self.cx) || self.transcriber.awaits_piece();
        awaits_hearing || self.vision.awaits_filter() || self.duplex.is_busy()
    }

    fn work_off_backlog(&mut self) {
        loop {
            self.route_events();
            if let Some(cue) = self.audio.poll_cue(&mut self.cx) {
                self.follow(cue);
            } else if let Some(event) = self.duplex.poll_event(self.responses.takes_words()) {
                self.follow_model(event);
            } else if self.awaits_verdict() {
                return self.transcriber.hasten_draft(&mut self.cx);
            } else if let Some(pending) = self.backlog.pop() {
                self.take(pending);
            } else {
                return;
            }
        }
    }

    fn take(&mut self, pending: Pending) {
        let Self { cx, audio, responses, .. } = self;
        match pending {
            Pending::Hints(hints) => {
                if audio.handle_hints(cx, hints, responses.is_replying_at(cx.now)) {
                    self.interrupt(CancelReason::BargeIn);
                }
            }
            Pending::Frame(frame) => audio.handle_frame(cx, frame, responses.spoken_over(cx.now)),
            Pending::Sound(samples) => {
                let must_listen = audio.must_listen(cx);
                self.duplex.handle_sound(cx, &samples, must_listen);
            }
            Pending::Stop => self.duplex.handle_stop(cx),
            Pending::UnitEnd { is_final } => {
                self.run_responses();
                self.open_due_reply();
                if !is_final && self.responses.is_empty() {
                    self.cx.emit_decision(Event::Listen(ListenReason::Decided));
                }
            }
            Pending::Close(closing) => audio.handle_close(closing),
            Pending::Settings { settings, is_acknowledged } => {
                self.change_settings(*settings);
                if is_acknowledged {
                    self.cx.emit(Event::Updated(self.view().into()));
                }
            }
            Pending::Request(request) => self.obey(request),
        }
    }

    fn follow(&mut self, cue: Cue) {
        let Self { cx, audio, transcriber, responses, .. } = self;
        match cue {
            Cue::Started { over_reply, .. } => {
                self.vision.handle_question_start();
                let interrupts = responses.is_replying_at(cx.now) && audio.handle_overlap(cx, over_reply.unwrap_or(0));
                // A reply in its last word has been heard.
                if interrupts && (over_reply.is_some() || !responses.is_empty()) {
                    self.interrupt(CancelReason::TurnDetected);
                }
            }
            Cue::Check(span) => transcriber.check(cx, audio, span),
            Cue::Dismissed { .. } => {}
            // A draft only hastens a reply, and a full-duplex model's waits for no transcript.
            Cue::Draft(_) if cx.policy().model_decides() => {}
            Cue::Draft(span) => transcriber.handle_pause(cx, audio, span),
            Cue::Resumed => transcriber.handle_resume(cx, audio),
            Cue::Ended(span) => {
                let is_answered =
                    detection(&cx.settings).is_some_and(|own| own.create_response) && cx.policy().replies();
                let is_answered = is_answered && !cx.policy().model_decides();
                self.end_turn(span, is_answered, CommitOutcome::Taken);
            }
        }
    }

    fn follow_model(&mut self, event: DuplexEvent) {
        if let DuplexEvent::Frame(frame) = &event {
            self.audio.handle_words(&frame.heard);
            self.vision.handle_counts(self.duplex.frame_counts());
            // The model may answer before the detector has ended the caller's turn, which belongs before the answer.
            if frame.turn != Turn::Listening && !self.responses.is_generating() && self.cx.ends_turns() {
                self.audio.handle_answer();
                while let Some(cue) = self.audio.poll_cue(&mut self.cx) {
                    self.follow(cue);
                }
            }
        }
        let Self { cx, conversation, responses, commits, vision, .. } = self;
        let mut relay = Relay { cx, conversation, responses, commits, vision };
        let outcome = match event {
            DuplexEvent::Frame(frame) => relay.pass_on(frame),
            DuplexEvent::Unanswered => relay.say_nothing(),
            DuplexEvent::Lost(error) => {
                self.end_responses(ResponseStatus::Failed(error.clone()));
                Err(Error { message: format!("{}; the model starts afresh", error.message), ..error })
            }
            DuplexEvent::Refused(error) => {
                self.cx.emit(error);
                return self.cx.emit(Event::Closed { reason: "refused".into() });
            }
        };
        outcome.unwrap_or_else(|error| self.cx.emit(error));
        self.run_responses();
    }

    fn end_turn(&mut self, span: Range<u64>, is_answered: bool, outcome: CommitOutcome) {
        let Self { cx, audio, .. } = self;
        let item = audio.stop_speech(cx, &span);
        let (audio_ms, answer) = ((span.end - span.start) / SAMPLES_PER_MS, is_answered.then_some(cx.now));
        let destination = Destination { item_id: item.id.clone(), index: 0, audio_ms, answer, captioned: None };
        self.responses.open_messages(cx);
        self.commits.add_turn(cx, &mut self.conversation, item, outcome);
        self.transcriber.handle_turn_end(cx, audio, span.clone(), destination);
        audio.consume(span.end);
        self.route_events();
    }

    /// Passes on what the responses and the transcriber have to tell the other components.
    fn route_events(&mut self) {
        while let Some(event) = self.responses.poll_event() {
            match event {
                ResponseEvent::Started if self.audio.is_in_turn() => {}
                ResponseEvent::Started => self.vision.handle_question_end(),
                ResponseEvent::Played(samples) => self.audio.handle_playback(&samples),
                ResponseEvent::Interrupted => {
                    self.calls.handle_interruption();
                    self.duplex.handle_interruption();
                }
                ResponseEvent::PlaybackCut => self.audio.handle_playback_stop(),
                ResponseEvent::Ended(ended) => {
                    self.calls.handle_response_end(&self.cx, &ended.response);
                    self.commits.handle_response_end(self.cx.now, !ended.response.out_of_band, ended.answers_commit);
                    ended.unsaid_remark.into_iter().for_each(|remark| self.watch.put_back(remark));
                }
            }
        }
        while let Some(event) = self.transcriber.poll_event() {
            let is_free = !self.floor().awaits_engine() && !self.audio.must_listen(&self.cx);
            let Self { cx, conversation, vision, .. } = self;
            let playback = self.responses.playback();
            let prompt = Prompt { conversation, playback, vision, despite_acks: cx.ends_turns() };
            match event {
                TranscriptEvent::Checked(heard) => {
                    self.audio.handle_check(cx, heard, playback.latest().map_or("", |spoken| &spoken.text))
                }
                TranscriptEvent::Partial(words) => self.watch.overhear(&words),
                TranscriptEvent::NeedsWeighing(words) => {
                    let reply = prompt.likely_reply(cx, Some(words));
                    self.transcriber.weigh(cx, reply);
                }
                TranscriptEvent::Likely { words, language } => {
                    self.speculator.handle_words(cx, prompt, words, language, is_free)
                }
                TranscriptEvent::Weighed { patience_ms } => self.audio.handle_patience(patience_ms),
                TranscriptEvent::Outdated => self.speculator.drop_speculation(cx),
                TranscriptEvent::Final(destination, transcript) => self.file_transcript(destination, transcript),
                TranscriptEvent::Failed(destination, error) => self.report_failure(destination, error),
            }
        }
    }

    fn file_transcript(&mut self, destination: Destination, heard: Transcript) {
        let Destination { item_id, index, audio_ms, answer, captioned } = destination;
        self.responses.handle_transcript(&item_id, index, &heard);
        if self.conversation.get(&item_id).is_none() {
            return;
        }
        self.conversation.set_speech(&item_id, index, &heard);
        let Transcript { text: transcript, language, .. } = heard;
        let (is_wordless, is_for_us) = (transcript.is_empty(), self.heed_words(&item_id, &transcript, true));
        if self.cx.reports_transcripts() {
            // The duplex dialect has deltas only as captions.
            let has_deltas = !self.cx.reports_decisions() || captioned.is_some() || self.cx.caption_delay().is_some();
            let (content_index, rest) = (index as u32, transcript.get(captioned.unwrap_or(0)..).unwrap_or_default());
            if has_deltas && !rest.is_empty() {
                self.cx.emit(Event::TranscriptDelta { item_id: item_id.clone(), content_index, delta: rest.into() });
            }
            self.cx.emit(Event::Transcribed { item_id, content_index, transcript, language, audio_ms });
        }
        match (answer, self.cx.policy().decision_on_silence()) {
            (Some(_), Some(reason)) if is_wordless && self.cx.policy().replies() => {
                self.cx.emit_decision(Event::Listen(reason))
            }
            (Some(since), _) if !is_wordless && is_for_us => self.commits.owe_reply(since),
            _ => {}
        }
    }

    fn report_failure(&mut self, Destination { item_id, index, .. }: Destination, error: Error) {
        // Clients look for a refusal among the errors.
        if error.code == Code::ServerFull || !self.cx.reports_transcripts() {
            self.cx.emit(error.clone());
        }
        if self.cx.reports_transcripts() {
            self.cx.emit(Event::TranscriptionFailed { item_id, content_index: index as u32, error });
        }
    }

    // From turns to responses.

    fn run_responses(&mut self) {
        let Self { cx, transcriber, vision, watch, speculator, .. } = self;
        let sources = Sources { caller: self.audio.caller(cx), transcriber, vision, watch, speculator };
        self.responses.advance(cx, &mut self.conversation, sources);
        self.route_events();
    }

    /// Starts it too, unless it needs a picture. Says whether one was due.
    fn open_due_reply(&mut self) -> bool {
        let may_open = self.floor() == Floor::ReplyDue && !self.audio.must_listen(&self.cx);
        let Some(since) = may_open.then(|| self.commits.take_reply_due()).flatten() else { return false };
        // A server that only transcribes owes nothing, and a full-duplex model cannot be made to speak.
        if self.cx.can_reply()
            && !self.cx.policy().model_decides()
            && let Err(error) = self.open_response(ResponseOptions::default(), Cause::Turn(since))
        {
            self.cx.emit(error);
        }
        self.run_responses();
        true
    }

    /// Says whether one was due.
    fn open_remark(&mut self) -> bool {
        let may_open = self.floor().allows_remark() && !self.audio.must_listen(&self.cx);
        let Some(remark) = may_open.then(|| self.watch.poll_remark()).flatten() else { return false };
        let options =
            ResponseOptions { metadata: Some(serde_json::json!({"antiphon": "remark"})), ..Default::default() };
        if let Err(error) = self.open_response(options, Cause::Remark(remark)) {
            self.cx.emit(error);
        }
        true
    }

    fn open_response(&mut self, mut options: ResponseOptions, cause: Cause) -> Result<(), Error> {
        let Self { cx, conversation, responses, vision, transcriber, commits, .. } = self;
        if cx.takes_only_speech() {
            return Err(items::speech_only());
        }
        let (is_remark, items) = (matches!(cause, Cause::Remark(_)), options.input.take());
        let is_answer = !is_remark && !options.out_of_band;
        let options = responses.admit(cx, options)?;
        let mut input = None;
        if let Some(items) = items {
            let (own, recordings) = items::read_input(cx, conversation, responses.playback(), items)?;
            recordings.into_iter().for_each(|(samples, to)| transcriber.handle_recording(cx, samples, to));
            vision.handle_input(input.insert(own));
        }
        let precedes_question = is_remark && (commits.is_reply_due() || transcriber.is_transcribing());
        responses.open(cx, vision, options, input, cause, |item| match precedes_question {
            true => conversation.insert_before_question(item),
            false => conversation.push(item),
        });
        if is_answer {
            commits.handle_answer();
            self.waive_reply();
        }
        Ok(())
    }

    /// No reply is owed for what has been said so far. Says whether one was.
    fn waive_reply(&mut self) -> bool {
        self.transcriber.waive_replies() | self.commits.take_reply_due().is_some()
    }

    /// Stops whatever the caller can talk over, and says whether there was anything.
    fn interrupt(&mut self, reason: CancelReason) -> bool {
        let ids = self.responses.interruptible(self.cx.now);
        // A full-duplex model has no response open while it writes a call.
        self.duplex.handle_interruption();
        self.responses.stop(&mut self.cx, &mut self.conversation, &self.vision, &ids, reason);
        !ids.is_empty()
    }

    fn end_responses(&mut self, status: ResponseStatus) {
        self.responses.end_all(&mut self.cx, &mut self.conversation, &self.vision, status);
        self.route_events();
    }

    fn work_ahead(&mut self) {
        // A response that has just ended may have made way for narration.
        self.check_standing_requests();
        let is_working = self.is_working() || self.cx.policy().model_decides();
        let Self { cx, conversation, vision, .. } = self;
        let prompt = Prompt { conversation, playback: self.responses.playback(), vision, despite_acks: true };
        self.speculator.work_ahead(cx, prompt, is_working);
    }

    /// Tells the client once all input up to its commit, or all that it will send, has been dealt with.
    fn settle(&mut self) {
        // A reply that is still due is put off by speech or a forced listen, for as long as the client likes.
        if self.commits.unsettled_frames().is_some_and(|frames| !self.is_working() && !self.may_yet_remark(frames)) {
            self.commits.settle(&mut self.cx);
        }
        if self.responses.is_empty() && std::mem::take(&mut self.is_finishing) {
            self.cx.emit(Event::Closed { reason: "done".into() });
        }
    }

    fn idle_deadline(&self) -> Option<Instant> {
        let deadline = self.commits.idle_deadline(&self.cx, self.responses.playback().end());
        deadline.filter(|_| self.floor().is_at_rest() && !self.is_working() && !self.cx.policy().model_decides())
    }

    // Pictures and standing requests.

    fn look(&mut self) {
        let Self { cx, conversation, responses, vision, .. } = self;
        if vision.is_in_use() {
            vision.update_feed();
            let is_undecided = responses.choose_frames(vision);
            vision.compare_next(cx, is_undecided);
            let live = if self.watch.needs_frames() { Urgency::Watching } else { Urgency::Ahead };
            vision.encode_next(cx, conversation, responses.awaited_pictures(conversation), live);
        }
    }

    fn take_embeddings(&mut self, report: Report) {
        let awaited = self.responses.awaited_pictures(&self.conversation);
        if let Some(unusable) = self.vision.handle_report(&mut self.cx, &self.conversation, awaited, report) {
            self.conversation.forget(&unusable);
            self.responses.forget(&unusable);
        }
    }

    /// Takes up any standing request in a user's item, and says whether the item deserves an answer.
    fn heed_words(&mut self, item_id: &str, text: &str, is_spoken: bool) -> bool {
        let takes_requests =
            self.cx.settings.speaks_first() && self.cx.can_reply() && !self.cx.policy().model_decides();
        let view = self.vision.view(&self.cx);
        !takes_requests || self.watch.handle_words(&self.conversation, item_id, text, is_spoken, view)
    }

    fn check_standing_requests(&mut self) {
        if !self.cx.settings.speaks_first() {
            return self.watch.end(None);
        }
        self.watch.read(&mut self.cx.jobs);
        if let Some((still, embeddings)) = self.vision.current_frame(self.cx.now) {
            let is_quiet = !self.responses.is_replying_at(self.cx.now + NARRATION_LEAD);
            self.watch.check(still, embeddings, is_quiet, &mut self.cx.jobs);
        }
    }

    /// When the last sentence will have been played far enough to begin the next.
    fn narration_deadline(&self) -> Option<Instant> {
        let due = self.responses.playback().end()?.checked_sub(NARRATION_LEAD).filter(|due| *due > self.cx.now)?;
        self.vision.feed().current.as_ref().is_some_and(|still| self.watch.would_describe(still)).then_some(due)
    }

    /// Whether the frames up to this number may still bring a remark.
    fn may_yet_remark(&self, frame: u64) -> bool {
        let feed = self.vision.feed();
        (feed.current.as_ref().is_some_and(|still| still.number <= frame) && self.narration_deadline().is_some())
            || (self.watch.is_behind(frame) && !self.audio.must_listen(&self.cx))
            || (self.watch.needs_frames() && feed.is_behind(frame))
    }
}
