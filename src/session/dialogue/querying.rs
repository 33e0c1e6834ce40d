//! A video chat: frames and speech pile up, and only a query starts an answer.
//!
//! Its speech is cut into turns and transcribed as it comes, like any other session's, but is never answered alone.

use std::time::Instant;

use super::Dialogue;
use super::looking::{Frames, decode_failed};
use crate::media::{Picture, Thumbnail};
use crate::protocol::*;
use crate::session::jobs::Order;

impl Dialogue {
    fn clock_ms(&self) -> f64 {
        (self.now - self.opened).as_micros() as f64 / 1000.0
    }

    pub(super) fn offer_frame(&mut self, ChatFrame { picture, label }: ChatFrame) -> Result<(), Error> {
        let frame = FrameRecord { label, received_ms: self.clock_ms() };
        self.vision.is_open = true;
        match (picture, self.settings.chat.as_ref().and_then(|chat| chat.filter)) {
            (Ok(picture), None) => self.buffer_frame(picture, frame),
            (Ok(picture), Some(_)) => {
                self.jobs.orders.push(Order::Thumbnail(picture.clone()));
                self.vision.frame_buffer.held = Some((picture, frame));
            }
            (Err(_), Some(_)) => return Err(invalid_image()),
            // With no filter, clients expect their ack before they hear that the frame is useless.
            (Err(_), None) => {
                self.acknowledge_frame(self.vision.frame_buffer.acknowledge(frame, true));
                return Err(decode_failed());
            }
        }
        Ok(())
    }

    pub(super) fn filter_frame(&mut self, thumbnail: Option<Thumbnail>) {
        let threshold = self.settings.chat.as_ref().and_then(|chat| chat.filter);
        let Some(((picture, frame), threshold)) = self.vision.frame_buffer.held.take().zip(threshold) else { return };
        match thumbnail.map(|thumbnail| self.vision.frame_buffer.passes_filter(thumbnail, threshold)) {
            Some(true) => self.buffer_frame(picture, frame),
            Some(false) => self.acknowledge_frame(self.vision.frame_buffer.acknowledge(frame, false)),
            None => self.emit(Event::Error(invalid_image())),
        }
    }

    fn buffer_frame(&mut self, picture: Picture, frame: FrameRecord) {
        let max_frames = self.settings.chat.as_ref().map_or(1, |chat| chat.max_frames);
        let ack = self.vision.frame_buffer.push(picture, frame, max_frames, self.config.max_frame_bytes.get() as usize);
        self.acknowledge_frame(ack);
    }

    fn acknowledge_frame(&mut self, ack: FrameAck) {
        if ack.frame.label.id.is_some() {
            self.emit(Event::FrameAck(ack.into()));
        }
    }

    pub(super) fn sampled_frames(&self) -> impl Iterator<Item = &(Picture, FrameRecord)> {
        let wanted = self.settings.chat.as_ref().map_or(0, |chat| chat.num_frames);
        self.vision.frame_buffer.sample(wanted.min(self.capabilities.max_pictures))
    }

    pub(super) fn query(&mut self, text: String) -> Result<(), Error> {
        while !self.replies.is_empty() {
            self.end_reply(0, ResponseStatus::Cancelled(CancelReason::Client));
        }
        self.file_speech(text.is_empty());
        let frames: Vec<_> = self.sampled_frames().cloned().collect();
        if frames.is_empty() {
            return Err(Error::in_chat("No frames buffered"));
        }
        if let Some(fault) = self.settings.chat.as_ref().and_then(|chat| chat.fault.as_ref()) {
            return Err(Error::in_chat(format!("Failed to build request: {fault}")));
        }
        let item = NewItem { id: None, kind: ItemKind::Message(Role::User), content: vec![NewPart::Text(text)] };
        self.create_item(item, &Place::End)?;
        let has_ids = self.vision.frame_buffer.has_ids();
        let reply = self.open_reply(ResponseOptions::default(), self.now, None)?;
        reply.frames = Frames::Chosen(frames.iter().map(|(picture, _)| picture.clone()).collect());
        reply.consumed = has_ids.then_some(frames);
        Ok(())
    }

    /// Ends the turn that is being spoken. Sound that the detector passed over counts only if it is all that there is.
    fn file_speech(&mut self, has_no_text: bool) {
        let is_all = has_no_text && !std::mem::take(&mut self.commits.by_detector) && self.audio.may_hold_speech;
        self.commits.by_detector = false;
        match self.audio.turns.start().or(is_all.then_some(self.audio.untaken().start)) {
            Some(start) => self.file_turn(start..self.audio.position(), false, CommitOutcome::Taken),
            None => self.audio.consume(self.audio.position()),
        }
    }

    pub(super) fn report_frames(&mut self, index: usize) {
        let Some(frames) = self.replies[index].consumed.take() else { return };
        let (response_id, selected_ms) = (self.replies[index].response.id.clone(), self.clock_ms());
        let frames = frames.into_iter().map(|(_, frame)| frame).collect();
        self.emit(Event::FramesConsumed { response_id, frames, selected_ms });
    }

    pub(super) fn drop_speech(&mut self) -> Error {
        self.clear_input();
        self.conversation.withdraw_question(None);
        Error::in_chat("Audio buffer overflow")
    }

    pub(super) fn finish_chat(&mut self) {
        if self.is_finishing && self.replies.is_empty() {
            self.is_finishing = false;
            self.emit(Event::Closed { reason: "done".into() });
        }
    }

    /// When a video chat that was last used at `last_use` ends. It never does in mid-answer.
    pub fn chat_expiry(&self, last_use: Instant) -> Option<Instant> {
        let patience = std::time::Duration::from_secs(self.config.video_idle_s.get().into());
        (self.settings.chat.is_some() && self.replies.is_empty()).then(|| last_use + patience)
    }
}

fn invalid_image() -> Error {
    Error::in_chat("Invalid image data")
}
