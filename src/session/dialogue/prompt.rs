//! A prompt's messages, as a pure function of the conversation, what was heard of it, and the pictures seen.

use super::context::Context;
use super::vision::Vision;
use crate::engine::{Completion, Embeddings, Message, Role, Sampling};
use crate::media::Picture;
use crate::session::conversation::Conversation;
use crate::session::history::{recent, within};
use crate::session::playback::PlaybackLog;

#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub conversation: &'a Conversation,
    pub playback: &'a PlaybackLog,
    pub vision: &'a Vision,
    /// Whether a reply that is still playing counts whole even if the client has acknowledged only a part.
    pub despite_acks: bool,
}

impl Prompt<'_> {
    /// The conversation up to the item `before`, as it will be when playback ends, which is when the next reply is
    /// heard. A thinker that was shown less would answer the last question again.
    pub fn history(
        &self,
        cx: &Context,
        instructions: Option<&str>,
        before: Option<&str>,
        next: Option<Message>,
    ) -> Vec<Message> {
        let heard = self.playback.heard_once_played(cx.settings.history, self.despite_acks, cx.now);
        let instructions = instructions.unwrap_or(cx.instructions());
        let messages = self.conversation.messages(instructions, before, &heard, self.vision.embeddings(), next);
        let is_spoken = cx.policy().shortens_history() && matches!(cx.delivery(&cx.settings), Ok(Some(_)));
        let spoken = Some(cx.config.spoken_history_tokens as usize).filter(|limit| is_spoken && *limit > 0);
        // Only a remote thinker can count its own tokens, so much of its context is left spare.
        match (cx.capabilities.remote_context, spoken) {
            (Some(context), _) => within(recent(messages, spoken.unwrap_or(context).min(context / 2)), context / 4 * 3),
            (None, Some(limit)) => recent(messages, limit),
            (None, None) => messages,
        }
    }

    /// The job for the reply that would follow if the user now added these words.
    pub fn likely_reply(&self, cx: &Context, words: Option<Message>) -> Completion {
        let mut messages = self.history(cx, None, None, words);
        self.show_frames(cx, &mut messages, &self.vision.likely_frames(cx));
        let seed = cx.settings.chat.as_ref().and_then(|chat| chat.seed);
        Completion {
            messages,
            tools: cx.settings.tools.clone(),
            sampling: Sampling { temperature: cx.settings.temperature, seed, ..Sampling::default() },
            max_tokens: cx.max_tokens(cx.settings.max_tokens),
            delivery: cx.delivery(&cx.settings).ok().flatten(),
            aside: false,
        }
    }

    /// Puts frames before the user's last words, where they leave the cache of the history as it is.
    pub fn show_frames(&self, cx: &Context, messages: &mut Vec<Message>, frames: &[Picture]) {
        let mut shown: Vec<Embeddings> =
            frames.iter().filter_map(|picture| self.vision.embeddings().get(picture)).cloned().collect();
        if shown.is_empty() {
            return;
        }
        let is_question = |message: &Message| matches!(message.role, Role::User | Role::Tool);
        let question = messages.iter().rposition(|message| !is_question(message)).map_or(0, |last| last + 1);
        if cx.settings.chat.as_ref().is_some_and(|chat| chat.interleaves) && shown[0].can_interleave() {
            let asked = messages[question..].iter_mut();
            let sounds: Vec<Embeddings> =
                asked.flat_map(|own| own.media.extract_if(.., |own| own.is_sound())).collect();
            // Pauses have been cut from the speech, so the frames are spread evenly over what is left.
            let gap = sounds.iter().map(|sound| sound.rows).sum::<usize>() as f32 / shown.len() as f32;
            if !sounds.is_empty() {
                shown = vec![Embeddings::video(&shown, gap, &sounds)];
            }
        }
        messages.insert(question, Message::showing(shown, ""));
    }
}
