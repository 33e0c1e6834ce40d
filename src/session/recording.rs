//! The caller's audio that may still be needed, by position.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Default)]
pub struct Recording {
    samples: VecDeque<f32>,
    start: u64,
}

impl Recording {
    pub fn span(&self) -> Range<u64> {
        self.start..self.start + self.samples.len() as u64
    }

    /// After a gap, the recording starts afresh.
    pub fn append(&mut self, at: u64, samples: &[f32]) {
        if at != self.span().end {
            *self = Self { samples: VecDeque::new(), start: at };
        }
        // Doubling would cost an idle session more than all else that it holds.
        if self.samples.len() + samples.len() > self.samples.capacity() {
            self.samples.reserve_exact(samples.len() + self.samples.len() / 4);
        }
        self.samples.extend(samples);
    }

    /// As much of `span` as is still held.
    pub fn samples(&self, span: Range<u64>) -> impl Iterator<Item = f32> {
        self.samples.range(self.index(span.start)..self.index(span.end.max(span.start))).copied()
    }

    pub fn mute(&mut self, span: Range<u64>) {
        self.samples.range_mut(self.index(span.start)..self.index(span.end)).for_each(|sample| *sample = 0.0);
    }

    pub fn release(&mut self, before: u64) {
        let count = self.index(before);
        self.samples.drain(..count);
        self.start += count as u64;
        if self.samples.len() < self.samples.capacity() / 4 {
            self.samples.shrink_to(self.samples.capacity() / 3);
        }
    }

    fn index(&self, position: u64) -> usize {
        position.saturating_sub(self.start).min(self.samples.len() as u64) as usize
    }
}
