//! A session's pictures: which it has seen, and which it should look at next.
//!
//! A live session's frames pass through a [`Feed`], and a video chat's wait in a [`FrameBuffer`].

mod feed;
mod frame_buffer;

use super::jobs::{Jobs, Order, Owner};
use crate::engine::{Capabilities, Embeddings, Job, JobId, Urgency};
use crate::media::{Framing, Picture, Pixels};
pub use feed::{Feed, Still};
pub use frame_buffer::FrameBuffer;

/// For the embeddings of buffered frames that no question would be shown now.
const SPARE_BYTES: usize = 32 << 20;

/// Equal pictures share their embeddings. One picture is encoded at a time, so that the next can be chosen late.
#[derive(Default)]
pub struct EmbeddingCache {
    seen: Vec<(Picture, Embeddings)>,
    seeing: Option<Seeing>,
}

struct Seeing {
    /// `None` while it is being decoded.
    job: Option<JobId>,
    picture: Picture,
    urgency: Urgency,
}

impl EmbeddingCache {
    pub fn get(&self, picture: &Picture) -> Option<&Embeddings> {
        self.seen.iter().find(|(other, _)| other == picture).map(|(_, embeddings)| embeddings)
    }

    /// Works on the first of `wanted` that it has not seen. They come most urgent first.
    pub fn attend<'a>(
        &mut self,
        wanted: impl Iterator<Item = (&'a Picture, Urgency)> + Clone,
        capabilities: &Capabilities,
        jobs: &mut Jobs,
    ) {
        let Some((picture, urgency)) = wanted.clone().find(|(picture, _)| self.get(picture).is_none()) else { return };
        if let Some(seeing) = &mut self.seeing {
            let Some(job) = seeing.job else { return };
            let own = wanted.filter(|(picture, _)| **picture == seeing.picture).map(|(_, urgency)| urgency).max();
            // Work that has begun is given up only for something more urgent.
            if own.unwrap_or(Urgency::Ahead) >= urgency {
                if urgency > seeing.urgency {
                    seeing.urgency = urgency;
                    jobs.hasten(job, urgency);
                }
                return;
            }
            jobs.cancel(job);
        }
        jobs.order(match capabilities.framing {
            Framing::Square(side) if !capabilities.thinks_here() => Order::Shrink(picture.clone(), side),
            framing => Order::Decode(Owner::Vision, picture.clone(), framing),
        });
        self.seeing = Some(Seeing { job: None, picture: picture.clone(), urgency });
    }

    pub fn decoded(&mut self, pixels: Pixels, jobs: &mut Jobs) {
        if let Some(seeing) = &mut self.seeing {
            seeing.job = Some(jobs.submit(Owner::Vision, Job::See(pixels, seeing.urgency)));
        }
    }

    /// Ends the job, and gives its picture. Of the earlier ones it keeps those that are `needed`, and the first few
    /// that are `spare`, since a question's sample of frames leans to the oldest.
    pub fn finish(&mut self, embeddings: Option<Embeddings>, needed: &[Picture], spare: &[Picture]) -> Option<Picture> {
        let (picture, mut room) = (self.seeing.take()?.picture, SPARE_BYTES);
        self.seen.retain(|(other, embeddings)| {
            needed.contains(other)
                || (spare.contains(other) && room.checked_sub(embeddings.bytes()).map(|left| room = left).is_some())
        });
        self.seen.extend(embeddings.map(|embeddings| (picture.clone(), embeddings)));
        Some(picture)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::media::picture::tests::grey;

    #[test]
    fn large_embeddings_are_kept_only_if_they_are_needed_or_few() {
        let (mut cache, pictures) = (EmbeddingCache::default(), Vec::from_iter((0..6).map(grey)));
        for picture in &pictures {
            cache.seeing = Some(Seeing { job: None, picture: picture.clone(), urgency: Urgency::Ahead });
            cache.finish(Some(Embeddings::new(vec![0.0; SPARE_BYTES / 8], 1)), &pictures[3..4], &pictures);
        }
        assert_eq!(Vec::from_iter((0..6).filter(|&index| cache.get(&pictures[index]).is_some())), [0, 1, 3, 5]);
    }
}
