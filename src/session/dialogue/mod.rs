//! The session's state machine. It is told the time, and gives back events, receipts and orders for the engine.
//!
//! `listening` turns audio into turns, `committing` turns into items, and `replying` items into responses.
//! `calling` adds function calls to responses, and takes their results.
//! `drafting` and `speculating` do what they can of that before a turn has ended.
//! `looking` adds pictures to prompts, `watching` keeps standing requests, and `querying` runs a video chat.

mod calling;
mod closing;
mod committing;
mod drafting;
mod editing;
mod interrupting;
mod listening;
mod looking;
mod querying;
mod replying;
mod speculating;
mod watching;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::conversation::Conversation;
use super::input::{Frame, Input, Receipt};
use super::jobs::Jobs;
use super::playback::Spoken;
use super::turns::Closing;
use super::watch::Watch;
use crate::config;
use crate::engine::{Capabilities, Progress};
use crate::protocol::{Code, Command, Error, Event, Hints, Request, SessionView, Settings, Stamp, TurnState};
use calling::Calls;
pub use closing::SHUTDOWN;
use committing::{Commits, Transcribing};
use listening::AudioInput;
use looking::VisionInput;
use replying::OpenResponse;
use speculating::Speculator;

/// With this many turns waiting to be transcribed, further input waits too.
const MAX_TRANSCRIBING: usize = 4;

pub struct Dialogue {
    config: Arc<config::Session>,
    capabilities: Arc<Capabilities>,
    pub settings: Settings,
    pub stamp: Stamp,
    opened: Instant,
    now: Instant,
    /// It closes once its answer is complete.
    is_finishing: bool,

    /// The rest of the one input in hand, while the turn waits for a verdict.
    backlog: VecDeque<Pending>,
    owes_receipt: bool,
    audio: AudioInput,
    vision: VisionInput,
    watch: Watch,
    speculator: Speculator,
    commits: Commits,
    calls: Calls,
    conversation: Conversation,
    transcribing: Vec<Transcribing>,
    /// The open responses, oldest first.
    replies: Vec<OpenResponse>,
    /// The latest spoken replies, open or not.
    spoken: VecDeque<Spoken>,

    pub jobs: Jobs,
    pub events: Vec<(Event, Stamp)>,
    pub receipts: Vec<Receipt>,
}

enum Pending {
    Hints(Hints),
    Frame(Frame),
    /// The end of a unit, and whether a commit follows it.
    Decide(bool),
    Close(Closing),
    Settings {
        settings: Box<Settings>,
        is_acknowledged: bool,
    },
    Request(Request),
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
            config,
            capabilities,
            settings,
            stamp: Stamp { session_id: id, ..Stamp::default() },
            opened: now,
            now,
            is_finishing: false,
            backlog: VecDeque::new(),
            owes_receipt: false,
            audio: AudioInput::default(),
            vision: VisionInput::default(),
            watch: Watch::default(),
            speculator: Speculator::default(),
            commits: Commits::default(),
            calls: Calls::default(),
            conversation: Conversation::default(),
            transcribing: Vec::new(),
            replies: Vec::new(),
            spoken: VecDeque::new(),
            jobs: Jobs::default(),
            events: Vec::new(),
            receipts: Vec::new(),
        }
    }

    pub fn input(&mut self, input: Input, now: Instant) {
        self.now = now;
        self.owes_receipt |= !matches!(input, Input::Passing(_));
        match input {
            Input::Units(units) => {
                let mut taken = 0;
                for unit in units {
                    if !self.is_ready() {
                        break;
                    }
                    self.take_unit(unit);
                    self.advance();
                    taken += 1;
                }
                self.receipts.push(Receipt::Taken(taken));
            }
            Input::Frame(picture) => self.take_frame(picture, true),
            Input::Stalled => self.backlog.push_back(Pending::Close(Closing::Stall)),
            Input::Settings { settings, is_acknowledged } => {
                self.backlog.push_back(Pending::Settings { settings, is_acknowledged })
            }
            Input::Request(request) => {
                if let Command::Commit(_) | Command::Query { .. } = request.command {
                    self.backlog.push_back(Pending::Close(Closing::Commit));
                }
                self.backlog.push_back(Pending::Request(request));
            }
            Input::Passing(request) => self.obey(request),
        }
        self.settle();
    }

    pub fn progress(&mut self, Progress { job, report }: Progress, now: Instant) {
        self.now = now;
        if let Some(report) = self.jobs.filter(job, report, now) {
            if self.transcribing.iter().any(|transcribing| transcribing.job == job) {
                self.transcribed(job, report);
            } else if let Some(index) = self.replies.iter().position(|reply| reply.job == Some(job)) {
                self.replies[index].reports.push_back(report);
            } else if self.vision.embeddings.job() == Some(job) {
                self.seen(report);
            } else if self.watch.job() == Some(job) {
                if let Err(cause) = self.watch.report(report) {
                    self.emit(Event::Error(Error::new(Code::Engine, cause)));
                }
            } else if self.speculator.owns(job) {
                self.speculator.report(job, report);
            } else if self.audio.check == Some(job) {
                self.checked(report);
            } else {
                self.drafted(job, report);
            }
        }
        self.settle();
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        [
            self.jobs.next_retry(),
            self.idle_deadline(),
            self.caption_deadline(),
            self.speculator.deadline(),
            self.calls.deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        self.jobs.retry(now);
        self.time_calls_out();
        if self.idle_deadline().is_some_and(|deadline| deadline <= now) {
            self.prompt_idle_caller();
        }
        self.settle();
    }

    /// Does all that the latest news has made possible.
    fn advance(&mut self) {
        self.work_off_backlog();
        // Twice, since a reply that opens wants its pictures, and one that ends makes way for a remark.
        for _ in 0..2 {
            self.look();
            self.keep_watch();
            self.advance_replies();
        }
        self.work_ahead();
        self.answer_commit();
        self.finish_chat();
    }

    fn settle(&mut self) {
        self.advance();
        if self.owes_receipt && self.is_ready() {
            self.owes_receipt = false;
            self.receipts.push(Receipt::Ready);
        }
    }

    fn is_ready(&self) -> bool {
        let engine_has_room = !self.jobs.hearing_is_refused() && self.transcribing.len() < MAX_TRANSCRIBING;
        self.backlog.is_empty() && !self.awaits_verdict() && engine_has_room
    }

    fn work_off_backlog(&mut self) {
        loop {
            self.follow_cues();
            if self.awaits_verdict() {
                return self.await_draft();
            }
            let Some(pending) = self.backlog.pop_front() else { return };
            match pending {
                Pending::Hints(hints) => self.heed(hints),
                Pending::Frame(frame) => self.hear_frame(frame),
                Pending::Decide(is_final) => self.decide(is_final),
                Pending::Close(closing) => self.audio.close(closing),
                Pending::Settings { settings, is_acknowledged } => {
                    self.retune(*settings);
                    if is_acknowledged {
                        self.emit(Event::Updated(self.view().into()));
                    }
                }
                Pending::Request(request) => self.obey(request),
            }
        }
    }

    fn obey(&mut self, Request { event_id, command }: Request) {
        if let Err(error) = self.carry_out(command) {
            self.emit(Event::Error(Error { event_id, ..error }));
        }
    }

    fn carry_out(&mut self, command: Command) -> Result<(), Error> {
        match command {
            Command::Commit(commit) => self.commit(commit)?,
            Command::ClearInput => {
                self.clear_input();
                self.emit(Event::InputCleared);
            }
            Command::CreateResponse(options) => self.create_response(*options)?,
            Command::Say(text) => drop(self.open_reply(Default::default(), self.now, Some(text))?),
            Command::CancelResponse { response_id } => self.cancel_response(response_id)?,
            Command::ClearOutput { response_id } => self.clear_output(response_id),
            Command::BargeIn => self.barge_in(),
            Command::CancelInput => self.cancel_input(),
            Command::CreateItem { item, place } => self.create_item(item, &place)?,
            Command::RetrieveItem { item_id } => self.retrieve_item(&item_id)?,
            Command::DeleteItem { item_id } => self.delete_item(item_id)?,
            Command::TruncateItem { item_id, content_index, audio_end_ms } => {
                self.truncate_item(item_id, content_index, audio_end_ms)?;
            }
            Command::AckPlayback(ack) => self.acknowledge(ack)?,
            Command::SignalTurn { name, state } => {
                self.emit(Event::TurnSignal { name, state: state.unwrap_or(self.turn_state()) });
            }
            Command::Heartbeat => self.emit(Event::HeartbeatAck),
            Command::Close { reason } => self.emit(Event::Closed { reason }),
            Command::Frame(frame) => self.offer_frame(*frame)?,
            Command::Query { text, .. } => self.query(text)?,
            Command::DropSpeech => return Err(self.drop_speech()),
            Command::Finish => self.is_finishing = true,
            Command::Refuse(error) => return Err(error),
            // The append buffer takes the first three, and the journal the last.
            Command::Append(_) | Command::Update(_) | Command::Adopt(_) | Command::AckEvents { .. } => {}
        }
        Ok(())
    }

    fn emit(&mut self, event: Event) {
        self.events.push((event, self.stamp.clone()));
    }

    /// For what only some dialects can say.
    fn emit_decision(&mut self, event: Event) {
        if self.settings.conduct.decisions {
            self.emit(event);
        }
    }

    pub fn view(&self) -> SessionView {
        SessionView {
            settings: self.settings.clone(),
            instructions: self.settings.instructions.clone().unwrap_or_else(|| self.config.instructions.clone()),
            voice: self.voice_name(&self.settings),
            turn_state: self.turn_state(),
            active_response_id: self.replies.first().map(|reply| reply.response.id.clone()),
            playback: self.spoken.back().map(Spoken::cursor).unwrap_or_default(),
        }
    }

    fn voice_name(&self, settings: &Settings) -> Option<String> {
        settings.voice.clone().or_else(|| Some(self.capabilities.voices.first()?.name.clone()))
    }

    fn turn_state(&self) -> TurnState {
        if self.audio.item_id.is_some() {
            TurnState::UserSpeaking
        } else if !self.replies.is_empty() {
            TurnState::AssistantGenerating
        } else if self.is_replying() {
            TurnState::AssistantPlaying
        } else if self.commits.is_unanswered {
            TurnState::UserCommitted
        } else {
            TurnState::Idle
        }
    }
}
