//! How much of each reply a caller has heard, and the `output_audio_buffer` events that say so.

use std::collections::VecDeque;

use crate::protocol::{AudioDelta, Command, Event, ResponseIds, ResponseStatus};

pub struct OutputBuffer {
    /// Of the transport's format.
    bytes_per_ms: usize,
    /// Those that are not yet heard to their end, in the order that they play.
    replies: VecDeque<Reply>,
    /// The latest that the session has itself called cleared.
    cleared: Option<String>,
    actions: VecDeque<Action>,
}

struct Reply {
    ids: ResponseIds,
    /// In bytes of the transport's format.
    sent: usize,
    played: usize,
    is_done: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Announce(Event),
    Send(Command),
    /// Drop all the sound that is waiting to be played.
    Clear,
}

impl OutputBuffer {
    pub fn new(bytes_per_ms: usize) -> Self {
        Self { bytes_per_ms, replies: VecDeque::new(), cleared: None, actions: VecDeque::new() }
    }

    pub fn handle_event(&mut self, event: &Event) {
        match event {
            Event::Audio(AudioDelta { response, audio, .. }) => {
                if self.replies.back().is_none_or(|reply| reply.ids != *response) {
                    self.replies.push_back(Reply { ids: response.clone(), sent: 0, played: 0, is_done: false });
                    self.start_if(self.replies.len() == 1);
                }
                self.replies.back_mut().into_iter().for_each(|reply| reply.sent += audio.len());
            }
            Event::ResponseDone(response) => {
                let is_cancelled = matches!(response.status, ResponseStatus::Cancelled(_));
                if let Some(reply) = self.replies.iter_mut().find(|reply| reply.ids.response_id == response.id) {
                    reply.is_done = true;
                }
                // One that is cancelled is about to be cut.
                if !is_cancelled {
                    self.handle_played(0);
                }
            }
            Event::OutputCleared { response_id } => {
                self.cleared.clone_from(response_id);
                // The session cuts none that is over by its own clock, which a caller who connected late is behind.
                let is_meant = |reply: &Reply| response_id.as_ref() == Some(&reply.ids.response_id);
                if self.replies.iter().any(|reply| reply.is_done && is_meant(reply)) {
                    self.clear(None);
                }
            }
            Event::ReplyCut { response: ResponseIds { item_id, .. }, .. } | Event::ItemTruncated { item_id, .. }
                if self.replies.iter().any(|reply| reply.ids.item_id == *item_id) =>
            {
                self.clear(matches!(event, Event::ItemTruncated { .. }).then_some(item_id));
            }
            _ => {}
        }
    }

    /// The caller has heard this many more bytes.
    pub fn handle_played(&mut self, mut bytes: usize) {
        while let Some(reply) = self.replies.front_mut() {
            let own = bytes.min(reply.sent - reply.played);
            (reply.played, bytes) = (reply.played + own, bytes - own);
            if !reply.is_done || reply.played < reply.sent {
                return;
            }
            let response_id = reply.ids.response_id.clone();
            self.replies.pop_front();
            self.actions.push_back(Action::Announce(Event::OutputStopped { response_id }));
            self.start_if(true);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn start_if(&mut self, is_due: bool) {
        let response_id = self.replies.front().filter(|_| is_due).map(|reply| reply.ids.response_id.clone());
        self.actions.extend(response_id.map(|response_id| Action::Announce(Event::OutputStarted { response_id })));
    }

    /// A telephone can only drop all that it holds. The item that the client has `truncated` is left as it said.
    fn clear(&mut self, truncated: Option<&String>) {
        self.actions.push_back(Action::Clear);
        for Reply { ids: ResponseIds { response_id, item_id }, played, .. } in self.replies.drain(..) {
            if self.cleared.as_ref() != Some(&response_id) {
                self.actions.push_back(Action::Announce(Event::OutputCleared { response_id: Some(response_id) }));
            }
            if truncated != Some(&item_id) {
                let audio_end_ms = (played / self.bytes_per_ms) as u64;
                self.actions.push_back(Action::Send(Command::TruncateItem { item_id, content_index: 0, audio_end_ms }));
            }
        }
    }
}
