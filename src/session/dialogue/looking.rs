//! From pictures to the embeddings in a prompt. They are encoded ahead of the question, while nothing is urgent.

use std::time::{Duration, Instant};

use super::Dialogue;
use crate::engine::{Embeddings, JobError, Message, Report, Role, Urgency};
use crate::media::{Picture, PictureError, Pixels, Thumbnail};
use crate::protocol::*;
use crate::session::jobs::Order;
use crate::session::vision::{EmbeddingCache, Feed, FrameBuffer};

/// A camera that has sent nothing for this long is taken to be off.
const LAST_FRAME_LASTS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct VisionInput {
    pub embeddings: EmbeddingCache,
    pub feed: Feed,
    pub frame_buffer: FrameBuffer,
    /// The session has had a picture. Until then there is nothing to do here.
    pub is_open: bool,
    /// When the feed's latest picture came, and whether it was a frame of live video or an item's image.
    last_shown: Option<(Instant, bool)>,
}

/// The frames that a reply is shown.
pub enum Frames {
    /// Whatever stands for the live frame with this number.
    UpTo(u64),
    Chosen(Vec<Picture>),
}

impl Dialogue {
    pub(super) fn take_frame(&mut self, picture: Picture, is_video: bool) {
        (self.vision.is_open, self.vision.last_shown) = (true, Some((self.now, is_video)));
        self.vision.feed.show(picture);
    }

    pub(super) fn has_fresh_picture(&self) -> bool {
        self.vision.last_shown.is_some_and(|(when, _)| self.now - when < LAST_FRAME_LASTS)
    }

    fn camera_is_on(&self) -> bool {
        self.has_fresh_picture() && matches!(self.vision.last_shown, Some((_, true)))
    }

    pub(super) fn frames_for_reply(&self) -> Frames {
        if self.camera_is_on() { Frames::UpTo(self.vision.feed.counts.received) } else { Frames::Chosen(Vec::new()) }
    }

    /// The frames that a question would be shown if it came now.
    pub(super) fn likely_frames(&self) -> Vec<Picture> {
        let live = self.vision.feed.current.iter().filter(|_| self.camera_is_on()).map(|still| &still.picture);
        live.chain(self.sampled_frames().map(|(picture, _)| picture)).cloned().collect()
    }

    /// Decides which frame gets a thumbnail, and which picture is encoded.
    pub(super) fn look(&mut self) {
        if !self.vision.is_open {
            return;
        }
        let VisionInput { feed, embeddings, .. } = &mut self.vision;
        if feed.coming.as_ref().is_some_and(|still| embeddings.get(&still.picture).is_some()) {
            feed.arrive(true);
        }
        let mut is_undecided = false;
        for reply in &mut self.replies {
            if let Frames::UpTo(number) = reply.frames {
                reply.frames = feed.choose(number).map_or(Frames::UpTo(number), Frames::Chosen);
                is_undecided |= matches!(reply.frames, Frames::UpTo(_));
            }
        }
        self.jobs.orders.extend(feed.next_to_compare(is_undecided).map(Order::Thumbnail));

        let awaited = (0..self.replies.len()).flat_map(|index| self.pictures_of_reply(index));
        let live = if self.watch.needs_frames() { Urgency::Watching } else { Urgency::Ahead };
        let coming = self.vision.feed.coming.iter().map(|still| (still.picture.clone(), live));
        let ahead = [self.conversation.pictures(None), self.likely_frames()].concat();
        let ahead = ahead.into_iter().rev().map(|picture| (picture, Urgency::Ahead));
        let wanted: Vec<_> = awaited.map(|picture| (picture, Urgency::Awaited)).chain(coming).chain(ahead).collect();
        self.vision.embeddings.attend(
            wanted.iter().map(|(picture, urgency)| (picture, *urgency)),
            &self.capabilities,
            &mut self.jobs,
        );
    }

    /// All that a reply has to see before it can start.
    fn pictures_of_reply(&self, index: usize) -> Vec<Picture> {
        let reply = &self.replies[index];
        match (&reply.input, &reply.frames) {
            _ if reply.job.is_some() || reply.script.is_some() => Vec::new(),
            (Some(input), _) => input.pictures(None),
            (None, Frames::UpTo(_)) => self.conversation.pictures(Some(&reply.response.item.id)),
            (None, Frames::Chosen(frames)) => {
                [&self.conversation.pictures(Some(&reply.response.item.id)), &frames[..]].concat()
            }
        }
    }

    pub(super) fn awaits_embeddings(&self, index: usize) -> bool {
        let is_unseen = |picture: &Picture| self.vision.embeddings.get(picture).is_none();
        let is_undecided = matches!(self.replies[index].frames, Frames::UpTo(_));
        self.vision.is_open && (is_undecided || self.pictures_of_reply(index).iter().any(is_unseen))
    }

    /// The thumbnail that an [`Order::Thumbnail`] asked for.
    pub fn take_thumbnail(&mut self, thumbnail: Result<Thumbnail, PictureError>, now: Instant) {
        self.now = now;
        if self.settings.chat.is_some() {
            self.filter_frame(thumbnail.ok());
        } else {
            // A damaged image in an item is reported when it is encoded.
            if let Some(cause) = thumbnail.as_ref().err().filter(|_| self.camera_is_on()) {
                self.emit(Event::Error(Error::new(Code::InvalidVideoFrames, cause.to_string()).at("video_frames")));
            }
            self.vision.feed.take_thumbnail(thumbnail.ok());
        }
        self.settle();
    }

    /// The pixels that an [`Order::Decode`] asked for.
    pub fn decoded(&mut self, pixels: Result<Pixels, PictureError>, now: Instant) {
        self.now = now;
        match pixels {
            Ok(pixels) => self.vision.embeddings.decoded(pixels, &mut self.jobs),
            Err(cause) => self.seen(Report::Failed(JobError::Picture(cause.to_string()))),
        }
        self.settle();
    }

    /// The file that an [`Order::Shrink`] asked for.
    pub fn shrunk(&mut self, file: Result<Picture, PictureError>, now: Instant) {
        self.now = now;
        self.seen(file.map_or_else(
            |cause| Report::Failed(JobError::Picture(cause.to_string())),
            |file| Report::Seen(Embeddings::of_file(file)),
        ));
        self.settle();
    }

    pub(super) fn seen(&mut self, report: Report) {
        let VisionInput { feed, frame_buffer, .. } = &self.vision;
        let stills = feed.current.iter().chain(&feed.coming).map(|still| &still.picture);
        let mut held: Vec<_> =
            stills.cloned().chain(self.likely_frames()).chain(self.conversation.pictures(None)).collect();
        let spare: Vec<_> = frame_buffer.pictures().cloned().collect();
        held.extend((0..self.replies.len()).flat_map(|index| self.pictures_of_reply(index)));
        match report {
            Report::Seen(embeddings) => drop(self.vision.embeddings.finish(Some(embeddings), &held, &spare)),
            Report::Failed(cause) => {
                self.vision
                    .embeddings
                    .finish(None, &held, &spare)
                    .into_iter()
                    .for_each(|picture| self.discard(&picture));
                let error = Error::new(Code::InvalidImage, cause.to_string());
                self.emit(Event::Error(if self.settings.chat.is_some() { decode_failed() } else { error }));
            }
            _ => {}
        }
    }

    fn discard(&mut self, picture: &Picture) {
        self.vision.frame_buffer.remove(picture);
        self.conversation.forget(picture);
        if self.vision.feed.coming.as_ref().is_some_and(|still| still.picture == *picture) {
            self.vision.feed.arrive(false);
        }
        for reply in &mut self.replies {
            reply.input.iter_mut().for_each(|input| input.forget(picture));
            reply.consumed.iter_mut().for_each(|frames| frames.retain(|(other, _)| other != picture));
            if let Frames::Chosen(frames) = &mut reply.frames {
                frames.retain(|other| other != picture);
            }
        }
    }

    /// Puts frames before the user's last words, where they leave the cache of the history as it is.
    pub(super) fn show_frames(&self, messages: &mut Vec<Message>, frames: &[Picture]) {
        let mut shown: Vec<Embeddings> =
            frames.iter().filter_map(|picture| self.vision.embeddings.get(picture)).cloned().collect();
        let is_question = |message: &Message| matches!(message.role, Role::User | Role::Tool);
        let question = messages.iter().rposition(|message| !is_question(message)).map_or(0, |last| last + 1);
        if !shown.is_empty() {
            if self.settings.chat.as_ref().is_some_and(|chat| chat.interleaves) {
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
}

pub(super) fn decode_failed() -> Error {
    Error::in_chat("Frame decode failed")
}
