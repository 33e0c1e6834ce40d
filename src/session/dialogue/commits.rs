//! What the caller is owed for the input so far: a reply, word that a commit has settled, or a prompt after silence.

use std::time::{Duration, Instant};

use super::context::Context;
use crate::protocol::{CommitOutcome, Committed, Event, Item};
use crate::session::conversation::Conversation;

#[derive(Default)]
pub struct Commits {
    /// A reply is owed, since this moment. It opens once nothing is in its way.
    reply_due: Option<Instant>,
    /// The conversation has input that no response has seen.
    is_unanswered: bool,
    /// The client's latest commit, until everything up to it has been dealt with.
    unsettled: Option<Unsettled>,
    /// The end of the last reply or turn, once there has been a reply.
    quiet_since: Option<Instant>,
}

struct Unsettled {
    audio_end_ms: u64,
    /// How many frames came before it.
    frames: u64,
    /// A response that opened after it has run its course, and no turn has been added since.
    is_answered: bool,
}

impl Commits {
    pub fn handle_commit(&mut self, audio_end_ms: u64, frames: u64) {
        self.unsettled = Some(Unsettled { audio_end_ms, frames, is_answered: false });
    }

    pub fn add_turn(&mut self, cx: &mut Context, conversation: &mut Conversation, item: Item, outcome: CommitOutcome) {
        let previous_item_id = conversation.push(item.clone());
        conversation.trim(&cx.config);
        cx.stamp.turn_id += 1;
        self.is_unanswered = true;
        self.quiet_since = self.quiet_since.map(|_| cx.now);
        if let Some(commit) = &mut self.unsettled {
            commit.is_answered = false;
        }
        cx.emit(Event::Committed(Committed { item, previous_item_id, history_len: conversation.len(), outcome }));
    }

    /// Reports a turn that is not kept.
    pub fn discard_turn(&self, cx: &mut Context, conversation: &Conversation, item: Item, outcome: CommitOutcome) {
        cx.emit(Event::Committed(Committed { item, previous_item_id: None, history_len: conversation.len(), outcome }));
        if let Some(reason) = cx.policy().decision_on_silence() {
            cx.emit(Event::Listen(reason));
        }
    }

    /// The client has added an item.
    pub fn handle_item(&mut self) {
        self.is_unanswered = true;
    }

    pub fn owe_reply(&mut self, since: Instant) {
        self.reply_due = Some(since);
    }

    pub fn take_reply_due(&mut self) -> Option<Instant> {
        self.reply_due.take()
    }

    /// A response to all the input so far has opened.
    pub fn handle_answer(&mut self) {
        self.is_unanswered = false;
    }

    pub fn handle_response_end(&mut self, now: Instant, is_in_conversation: bool, answers_commit: bool) {
        if is_in_conversation {
            self.quiet_since = Some(now);
        }
        if let Some(commit) = &mut self.unsettled {
            commit.is_answered |= answers_commit;
        }
    }

    pub fn handle_idle_timeout(&mut self, now: Instant) {
        (self.quiet_since, self.reply_due) = (None, Some(now));
    }

    /// Says that all input up to the client's commit has been dealt with.
    pub fn settle(&mut self, cx: &mut Context) {
        let Some(Unsettled { audio_end_ms, is_answered, .. }) = self.unsettled.take() else { return };
        if let Some(reason) = cx.policy().decision_on_unanswered_commit().filter(|_| !is_answered) {
            cx.emit(Event::Listen(reason));
        }
        if cx.settings.report_settled {
            cx.emit(Event::InputSettled { audio_end_ms });
        }
    }

    /// How many frames came before the commit that has not settled, if there is one.
    pub fn unsettled_frames(&self) -> Option<u64> {
        self.unsettled.as_ref().map(|commit| commit.frames)
    }

    pub fn is_reply_due(&self) -> bool {
        self.reply_due.is_some()
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered
    }

    /// When a caller who stays silent is to be prompted.
    pub fn idle_deadline(&self, cx: &Context, playback_end: Option<Instant>) -> Option<Instant> {
        let timeout = Duration::from_millis(cx.settings.turn_detection?.idle_timeout_ms?.into());
        let since = self.quiet_since?;
        Some(playback_end.map_or(since, |end| end.max(since)) + timeout)
    }
}
