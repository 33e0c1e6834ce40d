//! The open responses, and what has been played of the spoken ones.
//!
//! A response opens, waits for its transcripts, its pictures and its turn to speak, streams, and ends exactly once.

mod open;
mod script;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::calls::settle_once;
use super::context::Context;
use super::floor::Caller;
use super::prompt::Prompt;
use super::speculator::Speculator;
use super::transcriber::Transcriber;
use super::vision::Vision;
use crate::engine::{Job, JobId, Report, Transcript};
use crate::media::Picture;
use crate::protocol::*;
use crate::session::conversation::{Conversation, not_found};
use crate::session::jobs::{Owner, failure};
use crate::session::playback::{MAX_SPOKEN, PlaybackLog};
use crate::session::turns::Over;
use crate::session::watch::Watch;
pub use open::{Cause, Ended, Options};
use open::{OpenResponse, is_whole};

const MAX_OPEN: usize = 8;
/// Speech that starts this near a reply's end is an answer to it.
const LAST_WORD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Responses {
    /// Oldest first.
    open: Vec<OpenResponse>,
    playback: PlaybackLog,
    events: VecDeque<ResponseEvent>,
}

pub enum ResponseEvent {
    /// A response's job has been submitted.
    Started,
    /// Sound has been sent. These are its samples at the models' rate.
    Played(Vec<f32>),
    /// The caller or the client has stopped some responses.
    Interrupted,
    /// The client is to play no more of what it has been sent.
    PlaybackCut,
    Ended(Box<Ended>),
}

/// What a response waits for, and takes its job from.
pub struct Sources<'a> {
    pub caller: Caller,
    pub transcriber: &'a Transcriber,
    pub vision: &'a Vision,
    pub watch: &'a Watch,
    pub speculator: &'a mut Speculator,
}

impl Responses {
    /// Whether a response with these options can open now.
    pub fn admit(&self, cx: &Context, options: ResponseOptions) -> Result<Options, Error> {
        if !cx.can_reply() {
            return Err(Error::new(Code::Unsupported, "this session only transcribes, and cannot respond"));
        }
        if (!options.out_of_band && self.is_generating()) || self.open.len() >= MAX_OPEN {
            let message = format!("the conversation already has an active response, {}", self.open[0].response().id);
            return Err(Error::new(Code::ResponseAlreadyActive, message));
        }
        Options::new(cx, options)
    }

    /// `place` puts the response's item in the conversation, and gives the id of the item before it.
    pub fn open(
        &mut self,
        cx: &mut Context,
        vision: &Vision,
        options: Options,
        input: Option<Conversation>,
        cause: Cause,
        place: impl FnOnce(Item) -> Option<String>,
    ) {
        let mut open = OpenResponse::new(cx, vision, options, input, cause);
        let previous_item_id = if open.response().out_of_band { None } else { place(open.response().item.clone()) };
        open.announce(cx, &mut self.playback, previous_item_id);
        self.open.push(open);
    }

    /// Starts each response that has all that it needs, and sends on what the engine has made.
    pub fn advance(&mut self, cx: &mut Context, conversation: &mut Conversation, mut sources: Sources) {
        let mut index = 0;
        while index < self.open.len() {
            self.open[index].relink(conversation);
            self.start(cx, conversation, &mut sources, index);
            match self.stream(cx, conversation, sources.caller, index) {
                Some(status) => self.end(cx, conversation, sources.vision, index, status),
                None => index += 1,
            }
        }
    }

    fn start(&mut self, cx: &mut Context, conversation: &Conversation, sources: &mut Sources, index: usize) {
        let (open, vision) = (&self.open[index], sources.vision);
        let awaits_words = open.remark().is_none() && sources.transcriber.is_transcribing_up_to(open.last_input());
        let is_spoken = |open: &OpenResponse| open.delivery().is_some();
        let awaits_floor = is_spoken(open) && self.open[..index].iter().any(is_spoken);
        let awaits_reading = open.remark().is_none() && open.answers_conversation() && sources.watch.is_reading();
        if open.has_started() || awaits_words || awaits_reading || awaits_floor {
            return;
        }
        let acknowledgement = || sources.watch.acknowledgement(conversation, &open.response().item.id);
        let script = open.remark().or_else(|| acknowledgement().filter(|_| open.answers_conversation()));
        let (job, reports) = match script {
            Some(words) => (cx.jobs.submit(Owner::Responses, Job::Say(words.into(), open.delivery())), VecDeque::new()),
            None if open.awaits_embeddings(conversation, vision) => return,
            None => {
                // A turn that the server answers by itself has left the last reply playing, or has stopped it.
                let prompt = Prompt { conversation, playback: &self.playback, vision, despite_acks: open.is_unasked() };
                let completion = open.completion(cx, prompt, sources.transcriber.caller_language(cx).as_deref());
                self.open[index].change_voice(cx, &mut self.playback, completion.delivery);
                let speculation = sources.speculator.claim(cx, &completion);
                speculation
                    .unwrap_or_else(|| (cx.jobs.submit(Owner::Responses, Job::Reply(completion)), VecDeque::new()))
            }
        };
        self.open[index].start(cx, vision, job, reports);
        self.events.push_back(ResponseEvent::Started);
    }

    /// Gives the status to end the response with, once it has no more to send.
    fn stream(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        caller: Caller,
        index: usize,
    ) -> Option<ResponseStatus> {
        let (open, playback) = (&mut self.open[index], &mut self.playback);
        // It does not start over someone who may be taking the turn back.
        if open.delivery().is_some() && !open.has_begun() && caller == Caller::Doubtful && !cx.policy().model_decides()
        {
            return None;
        }
        loop {
            match open.poll_report(cx)? {
                Report::Text(text) => open.send_text(cx, text),
                Report::Clause(clause) => {
                    if let Some(spoken) = playback.of_response_mut(&open.response().id) {
                        spoken.add_clause(&clause);
                    }
                    open.send_text(cx, clause.text);
                }
                Report::Audio(samples) => {
                    self.events.extend(open.send_audio(cx, playback, Some(samples)).map(ResponseEvent::Played));
                }
                Report::Call(piece) => open.send_call(cx, conversation, playback, piece),
                Report::Finished(ending) => return Some(open.finish(cx, playback, ending)),
                report => {
                    if let Some(error) = failure(report) {
                        return Some(ResponseStatus::Failed(error));
                    }
                }
            }
        }
    }

    /// The one way that a response ends.
    fn end(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        vision: &Vision,
        index: usize,
        status: ResponseStatus,
    ) {
        self.open[index].relink(conversation);
        let mut ended = self.open.remove(index).end(cx, &mut self.playback, status);
        let response = &mut ended.response;
        response.frames = vision.feed().counts;
        conversation.replace(response.item.clone());
        if !is_whole(response) && !cx.policy().keeps_unanswered_question() {
            conversation.withdraw_question(Some(&response.item.id));
        }
        for call in &response.calls {
            if settle_once(cx, response) && !response.makes_calls() {
                // This dialect's client was never told of it.
                conversation.remove(&call.item_id).ok();
            } else {
                conversation.replace(call.item(response.call_status()));
            }
        }
        self.record_what_was_heard(cx, conversation);
        conversation.trim(&cx.config);
        cx.emit(Event::ResponseDone(response.clone().into()));
        self.events.push_back(ResponseEvent::Ended(ended.into()));
    }

    pub fn end_all(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        vision: &Vision,
        status: ResponseStatus,
    ) {
        while !self.open.is_empty() {
            self.end(cx, conversation, vision, 0, status.clone());
        }
    }

    /// Ends these responses if they are open, and cuts them where playback has got to.
    pub fn stop(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        vision: &Vision,
        response_ids: &[String],
        reason: CancelReason,
    ) {
        if !response_ids.is_empty() {
            cx.stamp.epoch += 1;
            self.events.push_back(ResponseEvent::Interrupted);
        }
        for id in response_ids {
            let cut = self.playback.of_response_mut(id).map(|spoken| {
                spoken.stop(cx.now);
                let (policy, response) = (cx.settings.history, spoken.ids.clone());
                let heard = spoken.heard(policy, cx.now).into();
                Event::ReplyCut { response, audio_end_ms: spoken.heard_ms(policy, cx.now), heard }
            });
            match self.open.iter().position(|open| open.response().id == *id) {
                Some(index) => self.end(cx, conversation, vision, index, ResponseStatus::Cancelled(reason)),
                None if reason == CancelReason::OutputCleared => {}
                None => cx.emit_decision(Event::OutputCleared { response_id: Some(id.clone()) }),
            }
            if let Some(cut) = cut {
                self.events.push_back(ResponseEvent::PlaybackCut);
                cx.emit(cut);
            }
        }
        self.record_what_was_heard(cx, conversation);
    }

    /// Answers a client's clearing of its output, and says whether it meant the latest reply.
    pub fn handle_clear(&self, cx: &mut Context, response_id: Option<String>) -> bool {
        let open = self.open.iter().rfind(|open| open.holds_floor()).map(|open| &open.response().id);
        let latest = open.or(self.playback.latest().map(|spoken| &spoken.ids.response_id)).cloned();
        let is_latest = response_id.is_none() || response_id == latest;
        cx.emit(Event::OutputCleared { response_id: response_id.or(latest) });
        is_latest
    }

    /// Clients measure with wall clocks, so a time past the audio's end is clamped and never refused.
    pub fn handle_truncate(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        item_id: String,
        content_index: u32,
        audio_end_ms: u64,
    ) -> Result<(), Error> {
        let spoken = self.playback.find_mut(|ids| ids.item_id == item_id);
        if spoken.is_none() {
            let item = conversation.get(&item_id).ok_or_else(|| not_found(&item_id))?;
            let refusal = |message: String| Err(Error::new(Code::InvalidValue, message).at("item_id"));
            if item.kind != ItemKind::Message(Role::Assistant) {
                return refusal("only an assistant's message can be truncated".into());
            }
            if matches!(item.content[..], [Part::Audio { duration_ms: 1.., .. }]) {
                return refusal(format!(
                    "only the latest {MAX_SPOKEN} spoken replies can be truncated; delete it instead"
                ));
            }
        }
        if content_index != 0 {
            let message = "a reply has one part, so content_index must be 0";
            return Err(Error::new(Code::InvalidValue, message).at("content_index"));
        }
        let audio_end_ms = spoken.map_or(0, |spoken| spoken.truncate(audio_end_ms, cx.now));
        cx.emit(Event::ItemTruncated { item_id: item_id.clone(), content_index, audio_end_ms });
        self.confirm_position(cx, conversation, item_id, true);
        Ok(())
    }

    pub fn handle_ack(
        &mut self,
        cx: &mut Context,
        conversation: &mut Conversation,
        ack: PlaybackAck,
    ) -> Result<(), Error> {
        let PlaybackAck { response_id, item_id, played_ms, committed_ms, truncate } = ack;
        if let (Some(response), Some(item)) = (&response_id, &item_id)
            && *item != format!("item_{response}")
        {
            return Err(Error::new(Code::PlaybackItemMismatch, "item_id is not the item of response_id").at("item_id"));
        }
        let is_meant = |ids: &ResponseIds| {
            response_id.as_ref().is_none_or(|id| *id == ids.response_id)
                && item_id.as_ref().is_none_or(|id| *id == ids.item_id)
        };
        let missing = || Error::new(Code::PlaybackItemNotFound, "there is no such spoken response");
        let spoken = self.playback.find_mut(is_meant).ok_or_else(missing)?;
        spoken.acknowledge(played_ms, committed_ms, cx.now);
        if truncate {
            spoken.truncate(committed_ms, cx.now);
        }
        let item_id = spoken.ids.item_id.clone();
        self.confirm_position(cx, conversation, item_id, truncate);
        Ok(())
    }

    fn confirm_position(&self, cx: &mut Context, conversation: &mut Conversation, item_id: String, truncate: bool) {
        let Some(spoken) = self.playback.of_item(&item_id) else { return };
        let heard = spoken.heard(cx.settings.history, cx.now);
        conversation.set_transcript(&item_id, 0, heard);
        let is_stored = conversation.get(&item_id).is_some_and(|item| item.status != ItemStatus::InProgress);
        let (playback, history_committed) = (spoken.cursor(), is_stored && !heard.is_empty());
        cx.emit_decision(Event::PlaybackAcknowledged { item_id, playback, truncate, history_committed });
    }

    /// Makes each spoken reply's item hold just the words that were heard.
    fn record_what_was_heard(&self, cx: &Context, conversation: &mut Conversation) {
        for spoken in self.playback.iter() {
            conversation.set_transcript(&spoken.ids.item_id, 0, spoken.heard(cx.settings.history, cx.now));
        }
    }

    pub fn handle_report(&mut self, job: JobId, report: Report) {
        if let Some(open) = self.open.iter_mut().find(|open| open.job() == Some(job)) {
            open.handle_report(report);
        }
    }

    /// For the response that a full-duplex model has open.
    pub fn relay(&mut self, report: Report) {
        if let Some(open) = self.open.last_mut() {
            open.handle_report(report);
        }
    }

    /// For that of one which has no voice.
    pub fn dictate(&mut self, cx: &Context, text: &str, is_last: bool) {
        self.open.last_mut().into_iter().for_each(|open| open.dictate(cx, &mut self.playback, text, is_last));
    }

    /// Not while the talker is finishing that model's last turn, or is far behind it.
    pub fn takes_words(&self) -> bool {
        self.open.last().is_none_or(OpenResponse::takes_words)
    }

    /// A client has asked for a reply. Says whether one that the server opened by itself can be it.
    pub fn handle_request(&mut self) -> bool {
        self.open.iter_mut().any(OpenResponse::handle_request)
    }

    pub fn handle_commit(&mut self) {
        self.open.iter_mut().for_each(OpenResponse::handle_commit);
    }

    pub fn handle_transcript(&mut self, item_id: &str, index: usize, transcript: &Transcript) {
        self.open.iter_mut().for_each(|open| open.handle_transcript(item_id, index, transcript));
    }

    /// Comes before any new item, which may name a reply's message as the one before it.
    pub fn open_messages(&mut self, cx: &mut Context) {
        self.open.iter_mut().for_each(|open| open.open_message(cx));
    }

    /// Says whether any response is still undecided about which frame it is shown.
    pub fn choose_frames(&mut self, vision: &Vision) -> bool {
        self.open.iter_mut().for_each(|open| open.choose_frames(vision));
        self.open.iter().any(OpenResponse::is_choosing_frames)
    }

    pub fn forget(&mut self, picture: &Picture) {
        self.open.iter_mut().for_each(|open| open.forget(picture));
    }

    pub fn poll_event(&mut self) -> Option<ResponseEvent> {
        self.events.pop_front()
    }

    pub fn awaited_pictures(&self, conversation: &Conversation) -> Vec<Picture> {
        self.open.iter().flat_map(|open| open.pictures(conversation)).collect()
    }

    pub fn playback(&self) -> &PlaybackLog {
        &self.playback
    }

    pub fn oldest(&self) -> Option<&Response> {
        self.open.first().map(OpenResponse::response)
    }

    /// The one that a cancel means. With no id, that is the conversation's if it has one.
    pub fn to_cancel(&self, id: Option<&str>) -> Option<&Response> {
        let is_meant = |response: &&Response| id.map_or(!response.out_of_band, |id| id == response.id);
        self.open.iter().map(OpenResponse::response).find(is_meant).or(self.oldest().filter(|_| id.is_none()))
    }

    /// The ids of those that the caller can talk over.
    pub fn interruptible(&self, now: Instant) -> Vec<String> {
        let playing = self.playback.iter().filter(|spoken| spoken.is_audible(now));
        let mut ids: Vec<String> = playing.map(|spoken| spoken.ids.response_id.clone()).collect();
        for id in self.open.iter().filter(|open| open.holds_floor()).map(|open| &open.response().id) {
            ids.extend((!ids.contains(id)).then(|| id.clone()));
        }
        ids
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether a response in the conversation is open.
    pub fn is_generating(&self) -> bool {
        self.open.iter().any(|open| !open.response().out_of_band)
    }

    pub fn is_remarking(&self) -> bool {
        self.open.iter().any(|open| open.remark().is_some())
    }

    pub fn spoken_over(&self, now: Instant) -> Over {
        match self.is_replying_at(now + LAST_WORD) {
            false => Over::Nothing,
            true if self.playback.is_asking(now) => Over::Question,
            true => Over::Reply,
        }
    }

    /// Generation ends long before playback, so the caller can talk over a reply that is done.
    pub fn is_replying_at(&self, moment: Instant) -> bool {
        self.open.iter().any(OpenResponse::holds_floor) || self.playback.is_audible(moment)
    }
}
