//! Every way that a reply is stopped, and the account of what was heard of it.

use std::time::Instant;

use super::Dialogue;
use crate::protocol::*;
use crate::session::conversation::not_found;
use crate::session::playback::Spoken;

impl Dialogue {
    pub(super) fn is_replying(&self) -> bool {
        self.is_replying_at(self.now)
    }

    /// Generation ends long before playback, so a reply that is done may still hold the floor.
    pub(super) fn is_replying_at(&self, moment: Instant) -> bool {
        self.replies.iter().any(|reply| reply.holds_floor()) || self.playback_end().is_some_and(|end| end > moment)
    }

    pub(super) fn playback_end(&self) -> Option<Instant> {
        self.spoken.iter().filter_map(Spoken::ends).max()
    }

    /// Stops whatever holds the floor, and says whether anything did.
    pub(super) fn interrupt(&mut self, reason: CancelReason) -> bool {
        let playing =
            self.spoken.iter().filter(|spoken| spoken.is_audible(self.now)).map(|spoken| &spoken.ids.response_id);
        let open = self.replies.iter().filter(|reply| reply.holds_floor()).map(|reply| &reply.response.id);
        let mut ids: Vec<String> = Vec::new();
        for id in playing.chain(open) {
            ids.extend((!ids.contains(id)).then(|| id.clone()));
        }
        self.stop(&ids, reason);
        !ids.is_empty()
    }

    fn stop(&mut self, response_ids: &[String], reason: CancelReason) {
        if !response_ids.is_empty() {
            self.stamp.epoch += 1;
            self.calls.cancel();
        }
        for id in response_ids {
            let open = self.replies.iter().position(|reply| reply.response.id == *id);
            let spoken = self.spoken.iter_mut().rfind(|spoken| spoken.ids.response_id == *id);
            let cut = spoken.map(|spoken| {
                spoken.stop(self.now);
                let (policy, response) = (self.settings.history, spoken.ids.clone());
                let heard = spoken.heard(policy, self.now).into();
                Event::ReplyCut { response, audio_end_ms: spoken.heard_ms(policy, self.now), heard }
            });
            match open {
                Some(index) => self.end_reply(index, ResponseStatus::Cancelled(reason)),
                None if reason == CancelReason::OutputCleared => {}
                None => self.emit_decision(Event::OutputCleared { response_id: Some(id.clone()) }),
            }
            if let Some(cut) = cut {
                self.audio.echo.stop(self.audio.position());
                self.emit(cut);
            }
        }
        self.record_what_was_heard();
    }

    pub(super) fn cancel_response(&mut self, response_id: Option<String>) -> Result<(), Error> {
        // OpenAI's clients cancel to make way for the caller's next question, which must still be answered.
        let discards_turn = self.settings.conduct.decisions;
        let is_meant =
            |response: &&Response| response_id.as_ref().map_or(!response.out_of_band, |id| *id == response.id);
        let mut open = self.replies.iter().map(|reply| &reply.response);
        let meant = open.clone().find(is_meant).or(open.next().filter(|_| response_id.is_none()));
        match meant.map(|response| (response.id.clone(), response.out_of_band)) {
            Some((id, out_of_band)) => {
                if !out_of_band && discards_turn {
                    self.forgive();
                }
                self.stop(&[id], CancelReason::Client);
            }
            None if response_id.is_none() && discards_turn && self.forgive() => {}
            None => return Err(Error::new(Code::ResponseNotActive, "there is no such active response to cancel")),
        }
        Ok(())
    }

    pub(super) fn clear_output(&mut self, response_id: Option<String>) {
        let open = self.replies.iter().rfind(|reply| reply.holds_floor()).map(|reply| &reply.response.id);
        let latest = open.or(self.spoken.back().map(|spoken| &spoken.ids.response_id)).cloned();
        let is_current = response_id.is_none() || response_id == latest;
        self.emit(Event::OutputCleared { response_id: response_id.or(latest) });
        if is_current {
            self.interrupt(CancelReason::OutputCleared);
        }
    }

    pub(super) fn barge_in(&mut self) {
        self.clear_input();
        if !self.interrupt(CancelReason::BargeIn) {
            self.emit(Event::InputCleared);
        }
    }

    pub(super) fn cancel_input(&mut self) {
        self.clear_input();
        self.interrupt(CancelReason::Client);
        self.emit(Event::InputCleared);
    }

    /// Clients measure with wall clocks, so a time past the audio's end is clamped and never refused.
    pub(super) fn truncate_item(
        &mut self,
        item_id: String,
        content_index: u32,
        audio_end_ms: u64,
    ) -> Result<(), Error> {
        let spoken = self.spoken.iter().rposition(|spoken| spoken.ids.item_id == item_id);
        if spoken.is_none()
            && self.conversation.get(&item_id).ok_or_else(|| not_found(&item_id))?.kind
                != ItemKind::Message(Role::Assistant)
        {
            return Err(Error::new(Code::InvalidValue, "only an assistant's message can be truncated").at("item_id"));
        }
        if content_index != 0 {
            return Err(
                Error::new(Code::InvalidValue, "a reply has one part, so content_index must be 0").at("content_index")
            );
        }
        let audio_end_ms = spoken.map_or(0, |index| self.spoken[index].truncate(audio_end_ms, self.now));
        self.emit(Event::ItemTruncated { item_id, content_index, audio_end_ms });
        spoken.into_iter().for_each(|index| self.acknowledged(index, true));
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, ack: PlaybackAck) -> Result<(), Error> {
        let PlaybackAck { response_id, item_id, played_ms, committed_ms, truncate } = ack;
        if response_id
            .as_ref()
            .zip(item_id.as_ref())
            .is_some_and(|(response, item)| *item != format!("item_{response}"))
        {
            return Err(Error::new(Code::PlaybackItemMismatch, "item_id is not the item of response_id").at("item_id"));
        }
        let is_meant = |spoken: &Spoken| {
            response_id.as_ref().is_none_or(|id| *id == spoken.ids.response_id)
                && item_id.as_ref().is_none_or(|id| *id == spoken.ids.item_id)
        };
        let missing = || Error::new(Code::PlaybackItemNotFound, "there is no such spoken response");
        let index = self.spoken.iter().rposition(is_meant).ok_or_else(missing)?;
        self.spoken[index].acknowledge(played_ms, committed_ms, self.now);
        if truncate {
            self.spoken[index].truncate(committed_ms, self.now);
        }
        self.acknowledged(index, truncate);
        Ok(())
    }

    fn acknowledged(&mut self, index: usize, truncate: bool) {
        self.record_what_was_heard();
        let spoken = &self.spoken[index];
        let item_id = spoken.ids.item_id.clone();
        let is_stored = self.conversation.get(&item_id).is_some_and(|item| item.status != ItemStatus::InProgress);
        let history_committed = is_stored && !spoken.heard(self.settings.history, self.now).is_empty();
        self.emit_decision(Event::PlaybackAcknowledged {
            item_id,
            playback: spoken.cursor(),
            truncate,
            history_committed,
        });
    }

    /// Makes each spoken reply's item hold just the words that were heard.
    pub(super) fn record_what_was_heard(&mut self) {
        for spoken in &self.spoken {
            self.conversation.set_transcript(&spoken.ids.item_id, 0, spoken.heard(self.settings.history, self.now));
        }
    }

    /// Reads the conversation as it will be when playback ends, which is when the next reply is heard. A thinker that
    /// was shown less would answer the last question again.
    pub(super) fn once_played<T>(&mut self, despite_acks: bool, read: impl FnOnce(&Self) -> T) -> T {
        self.record_what_was_heard();
        for spoken in self.spoken.iter().filter(|spoken| spoken.is_playing_out(despite_acks, self.now)) {
            self.conversation.set_transcript(&spoken.ids.item_id, 0, &spoken.text);
        }
        let result = read(self);
        self.record_what_was_heard();
        result
    }
}
