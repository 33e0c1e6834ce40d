//! The pictures that go with a full-duplex model's next unit. The newest frame wins, and is encoded once its unit is whole.

use std::collections::VecDeque;

use super::context::Context;
use crate::engine::{Embeddings, Job, Report, Urgency};
use crate::media::{Picture, PictureError, Pixels};
use crate::protocol::{Code, Error, FrameCounts};
use crate::session::jobs::{Order, Owner, failure};

#[derive(Default)]
pub struct UnitFrames {
    counts: FrameCounts,
    /// A frame, and any mosaic after it.
    unseen: VecDeque<Picture>,
    /// While a picture is being decoded or encoded, whether it is the frame.
    seeing: Option<bool>,
    seen: Vec<Embeddings>,
}

impl UnitFrames {
    pub fn handle_frames(&mut self, pictures: Vec<Picture>) {
        self.counts.received += 1;
        self.counts.dropped += u64::from(!self.unseen.is_empty());
        self.unseen = pictures.into();
    }

    /// Gives the unit's pictures once all have been encoded, and until then works on the next.
    pub fn take(&mut self, cx: &mut Context) -> Option<Vec<Embeddings>> {
        if self.seeing.is_none()
            && let Some(picture) = self.unseen.pop_front()
        {
            // As the model's makers have it, a frame is sliced only if a mosaic comes with it.
            let framing = cx.capabilities.framing.with_slices(1 + self.unseen.len() as u32);
            cx.jobs.order(Order::Decode(Owner::UnitFrames, picture, framing));
            self.seeing = Some(self.seen.is_empty());
        }
        self.seeing.is_none().then(|| std::mem::take(&mut self.seen))
    }

    pub fn handle_pixels(&mut self, cx: &mut Context, pixels: Result<Pixels, PictureError>) {
        match pixels {
            Ok(pixels) => drop(cx.jobs.submit(Owner::UnitFrames, Job::See(pixels, Urgency::Awaited))),
            Err(cause) => {
                self.fail(cx, Some(Error::new(Code::InvalidVideoFrames, cause.to_string()).at("video_frames")))
            }
        }
    }

    pub fn handle_report(&mut self, cx: &mut Context, report: Report) {
        let Report::Seen(embeddings) = report else { return self.fail(cx, failure(report)) };
        self.counts.seen += u64::from(self.seeing.take() == Some(true));
        self.seen.push(embeddings);
    }

    /// The unit goes on without it.
    fn fail(&mut self, cx: &mut Context, error: Option<Error>) {
        self.counts.dropped += u64::from(self.seeing.take() == Some(true));
        self.unseen.clear();
        error.into_iter().for_each(|error| cx.emit(error));
    }

    pub fn is_seeing(&self) -> bool {
        self.seeing.is_some()
    }

    pub fn counts(&self) -> FrameCounts {
        self.counts
    }
}
