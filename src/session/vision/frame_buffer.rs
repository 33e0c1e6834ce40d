//! A video chat's buffer of frames.

use std::collections::VecDeque;

use crate::media::{Picture, Thumbnail};
use crate::protocol::{FrameAck, FrameRecord};

#[derive(Default)]
pub struct FrameBuffer {
    frames: VecDeque<(Picture, FrameRecord)>,
    /// Of the last frame that the filter kept, whether or not that is still here.
    reference: Option<Thumbnail>,
    /// A frame whose thumbnail the filter is waiting for. All later input waits with it.
    pub held: Option<(Picture, FrameRecord)>,
}

impl FrameBuffer {
    /// Whether a frame is less similar than `threshold` to the last one that was.
    pub fn passes_filter(&mut self, thumbnail: Thumbnail, threshold: f64) -> bool {
        let passes = self.reference.as_ref().is_none_or(|kept| kept.similarity(&thumbnail) < threshold);
        if passes {
            self.reference = Some(thumbnail);
        }
        passes
    }

    pub fn push(&mut self, picture: Picture, frame: FrameRecord, max_frames: usize, max_bytes: usize) -> FrameAck {
        let mut bytes = self.pictures().chain([&picture]).map(|picture| picture.file().len()).sum::<usize>();
        let mut evicted = None;
        while self.frames.len() >= max_frames || bytes > max_bytes {
            let Some((oldest, record)) = self.frames.pop_front() else { break };
            (bytes, evicted) = (bytes - oldest.file().len(), evicted.or(record.label.id));
        }
        self.frames.push_back((picture, frame.clone()));
        FrameAck { evicted, ..self.acknowledge(frame, true) }
    }

    pub fn acknowledge(&self, frame: FrameRecord, is_accepted: bool) -> FrameAck {
        FrameAck { frame, is_accepted, buffered: self.frames.len(), evicted: None }
    }

    pub fn remove(&mut self, picture: &Picture) {
        self.frames.retain(|(other, _)| other != picture);
    }

    pub fn pictures(&self) -> impl Iterator<Item = &Picture> {
        self.frames.iter().map(|(picture, _)| picture)
    }

    pub fn has_ids(&self) -> bool {
        self.frames.iter().any(|(_, frame)| frame.label.id.is_some())
    }

    /// At most `count` frames, oldest first: evenly spaced from the oldest, and then the newest.
    pub fn sample(&self, count: usize) -> impl Iterator<Item = &(Picture, FrameRecord)> {
        let count = count.clamp(1, self.frames.len().max(1));
        self.frames.iter().step_by((self.frames.len() / count).max(1)).take(count - 1).chain(self.frames.back())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::media::picture::tests::grey;
    use crate::protocol::FrameLabel;

    fn record(index: usize) -> FrameRecord {
        FrameRecord {
            label: FrameLabel { id: Some(index.to_string()), ..Default::default() },
            received_ms: index as f64,
        }
    }

    #[test]
    fn samples_are_a_stride_apart_and_end_with_the_newest() {
        for (buffered, count, expected) in [
            (0, 4, &[][..]),
            (3, 4, &[0, 1, 2]),
            (7, 4, &[0, 1, 2, 6]),
            (10, 4, &[0, 2, 4, 9]),
            (50, 4, &[0, 12, 24, 49]),
            (50, 1, &[49]),
        ] {
            let mut frame_buffer = FrameBuffer::default();
            (0..buffered).for_each(|index| drop(frame_buffer.push(grey(0), record(index), 50, usize::MAX)));
            assert_eq!(
                frame_buffer.sample(count).map(|(_, frame)| frame.received_ms as u8).collect::<Vec<_>>(),
                expected
            );
        }
    }

    #[test]
    fn large_frames_leave_before_the_count_is_reached() {
        let (mut frame_buffer, room) = (FrameBuffer::default(), 2 * grey(0).file().len());
        let acks: Vec<_> = (0..3).map(|index| frame_buffer.push(grey(0), record(index), 50, room)).collect();
        assert_eq!((acks[1].evicted.as_deref(), acks[2].evicted.as_deref(), acks[2].buffered), (None, Some("0"), 2));
    }
}
