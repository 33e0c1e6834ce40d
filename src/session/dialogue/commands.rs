//! What each of a client's commands asks of the components. Nothing here has state.

use super::audio_input::Commitment;
use super::policy::Answer;
use super::responses::Cause;
use super::{Dialogue, items};
use crate::protocol::*;
use crate::session::input::SAMPLES_PER_MS;
use crate::session::settings::detection;

impl Dialogue {
    pub(super) fn obey(&mut self, Request { event_id, command }: Request) {
        if let Err(error) = self.carry_out(command) {
            self.cx.emit(Error { event_id, ..error });
        }
    }

    fn carry_out(&mut self, command: Command) -> Result<(), Error> {
        let Self { cx, conversation, responses, .. } = self;
        match command {
            Command::Commit(commit) => self.commit(commit)?,
            Command::ClearInput => {
                self.clear_input();
                self.cx.emit(Event::InputCleared);
            }
            Command::EndVideo => self.vision.handle_video_end(),
            Command::CreateResponse(options) => self.create_response(*options)?,
            Command::Say(text) => self.open_response(ResponseOptions::default(), Cause::Remark(text))?,
            Command::CancelResponse { response_id } => self.cancel_response(response_id.as_deref())?,
            Command::ClearOutput { response_id } => {
                if responses.handle_clear(cx, response_id) {
                    self.interrupt(CancelReason::OutputCleared);
                }
            }
            Command::BargeIn => {
                self.clear_input();
                if !self.interrupt(CancelReason::BargeIn) {
                    self.cx.emit(Event::InputCleared);
                }
            }
            Command::CancelInput => {
                self.clear_input();
                self.interrupt(CancelReason::Client);
                self.cx.emit(Event::InputCleared);
            }
            Command::CreateItem { item, place } => self.create_item(item, &place)?,
            Command::RetrieveItem { item_id } => {
                cx.emit(Event::ItemRetrieved(items::retrieve(cx, conversation, responses.playback(), &item_id)?))
            }
            Command::DeleteItem { item_id } => {
                conversation.remove(&item_id)?;
                self.watch.end(Some(&item_id));
                cx.emit(Event::ItemDeleted { item_id });
            }
            Command::TruncateItem { item_id, content_index, audio_end_ms } => {
                responses.handle_truncate(cx, conversation, item_id, content_index, audio_end_ms)?
            }
            Command::AckPlayback(ack) => responses.handle_ack(cx, conversation, ack)?,
            Command::SignalTurn { name, state } => {
                self.cx.emit(Event::TurnSignal { name, state: state.unwrap_or(self.turn_state()) })
            }
            Command::Heartbeat => cx.emit(Event::HeartbeatAck),
            Command::Close { reason } => cx.emit(Event::Closed { reason }),
            Command::Frame(frame) => self.vision.handle_chat_frame(cx, *frame)?,
            Command::Query { text, .. } => self.query(text)?,
            Command::DropSpeech => {
                self.clear_input();
                self.conversation.withdraw_question(None);
                return Err(Error::in_chat("Audio buffer overflow"));
            }
            Command::Finish => self.is_finishing = true,
            Command::Refuse(error) => return Err(error),
            // The append buffer takes the first three, and the journal the last.
            Command::Append(_) | Command::Update(_) | Command::Adopt(_) | Command::AckEvents { .. } => {}
        }
        Ok(())
    }

    pub(super) fn change_settings(&mut self, new: Settings) {
        let cx = &mut self.cx;
        if detection(&new).is_some() != cx.ends_turns() {
            self.transcriber.abandon_turn(cx);
            self.audio.restart_detection();
        }
        if !cx.ends_turns() && new.transcription != cx.settings.transcription {
            self.transcriber.drop_drafts(cx);
        }
        if new.instructions != cx.settings.instructions || new.tools != cx.settings.tools {
            self.speculator.forget_prefix();
        }
        cx.settings = new;
        if self.duplex.handle_settings(cx) {
            self.end_responses(ResponseStatus::Cancelled(CancelReason::Client));
        }
    }

    fn commit(&mut self, commit: Commit) -> Result<(), Error> {
        let can_defer = self.responses.is_generating() && self.cx.reports_decisions();
        let (answer, outcome) = self.cx.policy().answer_to_commit(commit.create_response, can_defer);
        let commitment = self.audio.handle_commit(&self.cx, commit)?;
        self.commits.handle_commit(self.audio.position() / SAMPLES_PER_MS, self.vision.feed().counts.received);
        self.responses.handle_commit();
        match commitment {
            Commitment::NoSpeech(span, outcome) => {
                let item = self.audio.stop_speech(&mut self.cx, &span);
                self.commits.discard_turn(&mut self.cx, &self.conversation, item, outcome);
                self.drop_audio();
            }
            Commitment::Repeated => self.drop_audio(),
            Commitment::Turn(span) => {
                self.end_turn(span, matches!(answer, Answer::WhenFree), outcome);
                if let Answer::Now = answer {
                    self.create_response(ResponseOptions::default())?;
                }
            }
        }
        Ok(())
    }

    fn drop_audio(&mut self) {
        self.transcriber.abandon_turn(&mut self.cx);
        self.audio.consume(self.audio.position());
    }

    /// Drops the audio that is not yet a turn and, in the duplex dialect, any reply that has not opened.
    fn clear_input(&mut self) {
        self.backlog.drop_audio();
        self.drop_audio();
        if self.cx.reports_decisions() {
            self.waive_reply();
        }
    }

    fn create_response(&mut self, options: ResponseOptions) -> Result<(), Error> {
        let (is_plain, has_input) = (options == ResponseOptions::default(), self.commits.is_unanswered());
        if self.cx.policy().model_decides() && !options.out_of_band && options.input.is_none() {
            self.duplex.expect_turn(&self.cx, true);
            Ok(())
        } else if self.cx.settings.conduct.response_needs_input && !has_input && !self.responses.is_generating() {
            self.cx.policy().respond_to_nothing()
        } else if is_plain && !has_input && self.responses.handle_request() {
            Ok(())
        } else if is_plain && self.responses.is_remarking() {
            // No client can foresee a remark, so its request waits for that to end.
            self.commits.owe_reply(self.cx.now);
            Ok(())
        } else {
            self.open_response(options, Cause::Request)
        }
    }

    fn cancel_response(&mut self, response_id: Option<&str>) -> Result<(), Error> {
        // OpenAI's clients cancel to make way for the caller's next question, which must still be answered.
        let discards_turn = self.cx.reports_decisions();
        match self.responses.to_cancel(response_id).map(|response| (response.id.clone(), response.out_of_band)) {
            Some((id, out_of_band)) => {
                if !out_of_band && discards_turn {
                    self.waive_reply();
                }
                self.responses.stop(&mut self.cx, &mut self.conversation, &self.vision, &[id], CancelReason::Client);
            }
            None if response_id.is_none() && self.duplex.awaits_turn() => self.duplex.handle_interruption(),
            None if response_id.is_none() && discards_turn && self.waive_reply() => {}
            None => return Err(Error::new(Code::ResponseNotActive, "there is no such active response to cancel")),
        }
        Ok(())
    }

    fn create_item(&mut self, new: NewItem, place: &Place) -> Result<(), Error> {
        let (item, recordings) = items::read_item(&self.cx, new)?;
        let call_id = if let ItemKind::FunctionCallOutput { call_id, .. } = &item.kind { Some(call_id) } else { None };
        call_id.map_or(Ok(()), |id| self.calls.check_result(&self.conversation, id))?;
        let for_model = match &item.kind {
            ItemKind::FunctionCallOutput { output, .. } if self.cx.policy().model_decides() => Some(output),
            _ => None,
        };
        for_model.map_or(Ok(()), |output| self.duplex.check_result(output))?;
        let previous_item_id = self.conversation.insert(item.clone(), place)?;
        for_model.into_iter().for_each(|output| self.duplex.handle_result(&self.cx, output.clone()));
        if call_id.is_some_and(|id| self.calls.handle_result(id)) && self.cx.policy().continues_after_calls() {
            self.commits.owe_reply(self.cx.now);
        }
        self.responses.open_messages(&mut self.cx);
        self.conversation.trim(&self.cx.config);
        self.commits.handle_item();
        if item.kind == ItemKind::Message(Role::User) {
            self.heed_words(&item.id, &self.conversation.words(&item.id), false);
        }
        self.vision.handle_item(&self.cx, &item);
        self.cx.emit(Event::ItemCreated { item, previous_item_id });
        recordings.into_iter().for_each(|(samples, to)| self.transcriber.handle_recording(&mut self.cx, samples, to));
        Ok(())
    }

    /// A video chat's query is a commit, an item and a response.
    fn query(&mut self, text: String) -> Result<(), Error> {
        self.end_responses(ResponseStatus::Cancelled(CancelReason::Client));
        match self.audio.handle_query(!text.is_empty()) {
            Some(span) => self.end_turn(span, false, CommitOutcome::Taken),
            None => self.audio.consume(self.audio.position()),
        }
        let (frames, reports_frames) = self.vision.frames_for_query(&self.cx)?;
        let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Text(text)] };
        self.create_item(item, &Place::End)?;
        self.open_response(ResponseOptions::default(), Cause::Query { frames, reports_frames })
    }
}
