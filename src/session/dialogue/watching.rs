//! Speaking first: gives [`Watch`](crate::session::watch::Watch) the user's words and the frames, and says its remarks.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Dialogue;
use crate::protocol::{Event, ResponseOptions};
use crate::session::watch::{View, is_addressed};

/// A caption takes about this long, so it is begun before the last one has been played to its end.
const CAPTION_LEAD: Duration = Duration::from_millis(1200);

impl Dialogue {
    /// Takes in a user's item, and says whether it deserves an answer.
    pub(super) fn heed_words(&mut self, item_id: &str, text: &str, is_spoken: bool) -> bool {
        if !self.settings.speaks_first() || self.capabilities.thinker_model.is_none() {
            return true;
        }
        let was_listened_for = is_spoken && {
            self.watch.overhear(text);
            self.watch.end_turn()
        };
        let view = match self.capabilities.max_pictures {
            0 => View::Blind,
            _ if self.has_fresh_picture() => View::Video,
            _ => View::NoVideoYet,
        };
        // A pause may have cut the request in two.
        let question = self.conversation.question(Some(item_id));
        let joined = question.first().map(|earlier| format!("{} {text}", self.conversation.words(earlier)));
        let is_request = self.watch.heed(item_id, text, is_spoken, view)
            || joined
                .filter(|_| !self.watch.has_taken(question.first()) && !self.watch.has_taken(Some(&item_id.into())))
                .is_some_and(|joined| self.watch.heed(item_id, &joined, is_spoken, view));
        // While a request stands, most of what the microphone picks up is the scene's own talk.
        is_request || !(was_listened_for || self.watch.is_active(view)) || is_addressed(text)
    }

    /// The words of a reply that the thinker is not to write: a remark, or the answer to a request.
    pub(super) fn script_for(&mut self, index: usize) -> Option<String> {
        let reply = &self.replies[index];
        if reply.script.is_some() || reply.input.is_some() || reply.response.out_of_band {
            return reply.script.clone();
        }
        let (item_id, words) = self.watch.acknowledgement.as_ref()?;
        let question = self.conversation.question(Some(&reply.response.item.id));
        // Talk in the room may have followed the request, but no other question.
        let later = question.iter().position(|id| id == item_id).map(|place| &question[..place])?;
        (!later.iter().any(|id| is_addressed(&self.conversation.words(id)))).then(|| (*words).into())
    }

    pub(super) fn keep_watch(&mut self) {
        if !self.settings.speaks_first() {
            return self.watch.end(None);
        }
        let is_quiet = !self.is_replying_at(self.now + CAPTION_LEAD);
        if let Some(still) = self.vision.feed.current.as_ref().filter(|_| self.has_fresh_picture())
            && let Some(embeddings) = self.vision.embeddings.get(&still.picture)
        {
            self.watch.check(still, embeddings, is_quiet, &mut self.jobs);
        }
        // A remark does not wait for a pause, since a soundtrack may never make one. An answer that can open goes first.
        let is_answering =
            self.commits.owed.is_some() && !self.caller_may_be_speaking() && self.transcribing.is_empty();
        if !self.has_open_reply()
            && !is_answering
            && !self.must_listen()
            && let Some(remark) = self.watch.remarks.pop_front()
        {
            let options = ResponseOptions { metadata: Some(json!({"antiphon": "remark"})), ..Default::default() };
            if let Err(error) = self.open_reply(options, self.now, Some(remark)).map(drop) {
                self.emit(Event::Error(error));
            }
        }
    }

    /// When the last sentence will have been played far enough to begin the next.
    pub(super) fn caption_deadline(&self) -> Option<Instant> {
        let due = self.playback_end()?.checked_sub(CAPTION_LEAD).filter(|due| *due > self.now)?;
        self.vision.feed.current.as_ref().is_some_and(|still| self.watch.would_describe(still)).then_some(due)
    }

    /// Whether the frames up to this number may still bring a remark.
    pub(super) fn may_yet_remark(&self, frame: u64) -> bool {
        let is_current = self.vision.feed.current.as_ref().is_some_and(|still| still.number <= frame);
        (is_current && self.caption_deadline().is_some())
            || (self.watch.is_behind(frame) && !self.must_listen())
            || (self.watch.needs_frames() && self.vision.feed.is_behind(frame))
    }
}
