//! From pictures to the embeddings in a prompt. They are encoded ahead of the question, while nothing is urgent.

use std::time::{Duration, Instant};

use super::context::Context;
use crate::engine::{Embeddings, Report, Urgency};
use crate::media::{Picture, PictureError, Pixels, Thumbnail};
use crate::protocol::*;
use crate::session::conversation::Conversation;
use crate::session::jobs::Order;
use crate::session::vision::{EmbeddingCache, Feed, FrameBuffer, Still};
use crate::session::watch::View;

/// A camera that has sent nothing for this long is taken to be off.
const LAST_FRAME_LASTS: Duration = Duration::from_secs(30);

pub struct Vision {
    embeddings: EmbeddingCache,
    feed: Feed,
    frame_buffer: FrameBuffer,
    /// The session has had a picture. Until then there is nothing to do here.
    is_in_use: bool,
    /// When the feed's latest picture came, and whether it was a frame of live video or an item's image.
    last_shown: Option<(Instant, bool)>,
    opened: Instant,
}

/// The frames that a reply is shown.
pub enum Frames {
    /// Whatever stands for the live frame with this number.
    UpTo(u64),
    Chosen(Vec<Picture>),
}

impl Vision {
    pub fn new(now: Instant) -> Self {
        Self {
            embeddings: EmbeddingCache::default(),
            feed: Feed::default(),
            frame_buffer: FrameBuffer::default(),
            is_in_use: false,
            last_shown: None,
            opened: now,
        }
    }

    pub fn handle_live_frame(&mut self, now: Instant, picture: Picture) {
        (self.is_in_use, self.last_shown) = (true, Some((now, true)));
        self.feed.show(picture);
    }

    pub fn handle_video_end(&mut self) {
        self.last_shown = None;
        self.feed.end();
    }

    /// A full-duplex model's frames pass the feed by, and are only counted there.
    pub fn handle_counts(&mut self, counts: FrameCounts) {
        self.feed.counts = if self.is_in_use { self.feed.counts } else { counts };
    }

    /// The client has added an item to the conversation.
    pub fn handle_item(&mut self, cx: &Context, item: &Item) {
        self.feed.onset = None;
        let Some(Part::Image(Some(picture))) = item.content.iter().rfind(|part| matches!(part, Part::Image(_))) else {
            return;
        };
        self.is_in_use = true;
        // For a client that has no other way to send video.
        if cx.settings.speaks_first() {
            self.last_shown = Some((cx.now, false));
            self.feed.show(picture.clone());
        }
    }

    /// A response has come with input of its own.
    pub fn handle_input(&mut self, input: &Conversation) {
        self.is_in_use |= !input.pictures(None).is_empty();
    }

    pub fn handle_question_start(&mut self) {
        self.feed.onset = Some(self.feed.counts.received + 1);
    }

    pub fn handle_question_end(&mut self) {
        self.feed.onset = None;
    }

    pub fn handle_chat_frame(&mut self, cx: &mut Context, frame: ChatFrame) -> Result<(), Error> {
        let (picture, frame) = (frame.picture, FrameRecord { label: frame.label, received_ms: self.clock_ms(cx.now) });
        self.is_in_use = true;
        match (picture, cx.settings.chat.as_ref().and_then(|chat| chat.filter)) {
            (Ok(picture), None) => self.buffer_frame(cx, picture, frame),
            (Ok(picture), Some(_)) => {
                cx.jobs.order(Order::Thumbnail(picture.clone()));
                self.frame_buffer.held = Some((picture, frame));
            }
            (Err(_), Some(_)) => return Err(invalid_image()),
            // With no filter, clients expect their ack before they hear that the frame is useless.
            (Err(cause), None) => {
                acknowledge(cx, self.frame_buffer.acknowledge(frame, true));
                return Err(cx.policy().picture_error(cause.to_string()));
            }
        }
        Ok(())
    }

    pub fn handle_thumbnail(&mut self, cx: &mut Context, thumbnail: Result<Thumbnail, PictureError>) {
        let threshold = cx.settings.chat.as_ref().and_then(|chat| chat.filter);
        if let Some(((picture, frame), threshold)) = self.frame_buffer.held.take().zip(threshold) {
            return match thumbnail.map(|thumbnail| self.frame_buffer.passes_filter(thumbnail, threshold)) {
                Ok(true) => self.buffer_frame(cx, picture, frame),
                Ok(false) => acknowledge(cx, self.frame_buffer.acknowledge(frame, false)),
                Err(_) => cx.emit(invalid_image()),
            };
        }
        // A damaged image in an item is reported when it is encoded.
        if let Some(cause) = thumbnail.as_ref().err().filter(|_| self.camera_is_on(cx.now)) {
            cx.emit(Error::new(Code::InvalidVideoFrames, cause.to_string()).at("video_frames"));
        }
        self.feed.take_thumbnail(thumbnail.ok());
    }

    fn buffer_frame(&mut self, cx: &mut Context, picture: Picture, frame: FrameRecord) {
        let max_frames = cx.settings.chat.as_ref().map_or(1, |chat| chat.max_frames);
        let ack = self.frame_buffer.push(picture, frame, max_frames, cx.config.max_frame_bytes.get() as usize);
        acknowledge(cx, ack);
    }

    pub fn handle_pixels(&mut self, cx: &mut Context, pixels: Pixels) {
        self.embeddings.decoded(pixels, &mut cx.jobs);
    }

    /// Replies wait for the `awaited` pictures. Gives the picture back if it cannot be seen, to be forgotten.
    pub fn handle_report(
        &mut self,
        cx: &mut Context,
        conversation: &Conversation,
        awaited: Vec<Picture>,
        report: Report,
    ) -> Option<Picture> {
        let stills = self.feed.current.iter().chain(&self.feed.coming).map(|still| still.picture.clone());
        let needed: Vec<_> = stills.chain(self.likely_pictures(cx, conversation)).chain(awaited).collect();
        let spare: Vec<_> = self.frame_buffer.pictures().cloned().collect();
        match report {
            Report::Seen(embeddings) => {
                self.embeddings.finish(Some(embeddings), &needed, &spare);
                None
            }
            Report::Failed(cause) => {
                cx.emit(cx.policy().picture_error(cause.to_string()));
                let picture = self.embeddings.finish(None, &needed, &spare)?;
                self.frame_buffer.remove(&picture);
                if self.feed.coming.as_ref().is_some_and(|still| still.picture == picture) {
                    self.feed.arrive(false);
                }
                Some(picture)
            }
            _ => None,
        }
    }

    /// Makes the coming frame the current one, if it has been encoded.
    pub fn update_feed(&mut self) {
        if self.feed.coming.as_ref().is_some_and(|still| self.embeddings.get(&still.picture).is_some()) {
            self.feed.arrive(true);
        }
    }

    /// Orders the next thumbnail. It is urgent if a reply `is_undecided` about which frame it is shown.
    pub fn compare_next(&mut self, cx: &mut Context, is_undecided: bool) {
        if let Some(picture) = self.feed.next_to_compare(is_undecided) {
            cx.jobs.order(Order::Thumbnail(picture));
        }
    }

    /// Has the most urgent picture encoded: one that a reply awaits, then the live frame, then the next prompt's.
    pub fn encode_next(&mut self, cx: &mut Context, conversation: &Conversation, awaited: Vec<Picture>, live: Urgency) {
        let awaited = awaited.into_iter().map(|picture| (picture, Urgency::Awaited));
        let coming = self.feed.coming.iter().map(|still| (still.picture.clone(), live));
        let ahead = self.likely_pictures(cx, conversation).into_iter().rev().map(|picture| (picture, Urgency::Ahead));
        let wanted: Vec<_> = awaited.chain(coming).chain(ahead).collect();
        let wanted = wanted.iter().map(|(picture, urgency)| (picture, *urgency));
        self.embeddings.attend(wanted, &cx.capabilities, &mut cx.jobs);
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// All later input waits for a frame that the filter has not passed yet.
    pub fn awaits_filter(&self) -> bool {
        self.frame_buffer.held.is_some()
    }

    pub fn embeddings(&self) -> &EmbeddingCache {
        &self.embeddings
    }

    pub fn feed(&self) -> &Feed {
        &self.feed
    }

    pub fn view(&self, cx: &Context) -> View {
        match cx.capabilities.max_pictures {
            0 => View::Blind,
            _ if self.has_fresh_picture(cx.now) => View::Video,
            _ => View::NoVideoYet,
        }
    }

    /// The frame that standing requests are checked against.
    pub fn current_frame(&self, now: Instant) -> Option<(&Still, &Embeddings)> {
        let still = self.feed.live().filter(|_| self.has_fresh_picture(now))?;
        Some((still, self.embeddings.get(&still.picture)?))
    }

    pub fn frames_for_reply(&self, now: Instant) -> Frames {
        if self.camera_is_on(now) { Frames::UpTo(self.feed.counts.received) } else { Frames::Chosen(Vec::new()) }
    }

    /// The frames for a video chat's query, and whether its client is told which they are.
    pub fn frames_for_query(&self, cx: &Context) -> Result<(Vec<(Picture, FrameRecord)>, bool), Error> {
        let frames: Vec<_> = self.sampled_frames(cx).cloned().collect();
        if frames.is_empty() {
            return Err(Error::in_chat("No frames buffered"));
        }
        match cx.settings.chat.as_ref().and_then(|chat| chat.fault.as_ref()) {
            Some(fault) => Err(Error::in_chat(format!("Failed to build request: {fault}"))),
            None => Ok((frames, self.frame_buffer.has_ids())),
        }
    }

    /// The frames that a question would be shown if it came now.
    pub fn likely_frames(&self, cx: &Context) -> Vec<Picture> {
        let live = self.feed.live().filter(|_| self.camera_is_on(cx.now)).map(|still| &still.picture);
        live.into_iter().chain(self.sampled_frames(cx).map(|(picture, _)| picture)).cloned().collect()
    }

    /// The same, after the conversation's images.
    pub fn likely_pictures(&self, cx: &Context, conversation: &Conversation) -> Vec<Picture> {
        if self.is_in_use { [conversation.pictures(None), self.likely_frames(cx)].concat() } else { Vec::new() }
    }

    /// The time since the session opened, as a video chat reports it.
    pub fn clock_ms(&self, now: Instant) -> f64 {
        (now - self.opened).as_micros() as f64 / 1000.0
    }

    fn sampled_frames(&self, cx: &Context) -> impl Iterator<Item = &(Picture, FrameRecord)> + use<'_> {
        let wanted = cx.settings.chat.as_ref().map_or(0, |chat| chat.num_frames);
        self.frame_buffer.sample(wanted.min(cx.capabilities.max_pictures))
    }

    fn has_fresh_picture(&self, now: Instant) -> bool {
        self.last_shown.is_some_and(|(when, _)| now - when < LAST_FRAME_LASTS)
    }

    fn camera_is_on(&self, now: Instant) -> bool {
        self.has_fresh_picture(now) && matches!(self.last_shown, Some((_, true)))
    }
}

fn acknowledge(cx: &mut Context, ack: FrameAck) {
    if ack.frame.label.id.is_some() {
        cx.emit(Event::FrameAck(ack.into()));
    }
}

fn invalid_image() -> Error {
    Error::in_chat("Invalid image data")
}
