//! Tensors and indices on a GPU, and the padding of their rows.

use super::memory::Buffer;
use super::stream::Stream;
use crate::compute::{Norm, Shape};

/// A padded step has one of these numbers of rows, so that a few graphs serve every batch.
const LADDER: [usize; 17] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512];

pub fn rung(rows: usize) -> usize {
    LADDER.into_iter().find(|&rung| rung >= rows && rows > 0).unwrap_or(rows)
}

#[derive(Default)]
pub struct Tensor {
    pub(super) buffer: Buffer,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

#[derive(Default)]
pub struct Indices {
    /// Padded with zeros to a rung.
    pub(super) buffer: Buffer,
    pub(super) count: usize,
    pub(super) largest: usize,
}

impl Tensor {
    /// How many rows the kernels are to run over. Those past its own hold nonsense, which no other row reads.
    pub(super) fn padded_rows(&self, stream: &Stream) -> usize {
        let rows = if stream.is_padded { rung(self.rows) } else { self.rows };
        // It has no buffer after a failure, when nothing is launched.
        let fits = self.buffer.address == 0 || rows * self.cols * size_of::<f32>() <= self.buffer.bytes;
        assert!(fits, "made outside its step");
        rows
    }

    /// Shapes an operation's output, and gives the rows to run over.
    pub(super) fn prepare(&mut self, stream: &mut Stream, rows: usize, cols: usize, accumulate: bool) -> usize {
        if accumulate {
            assert_eq!((self.rows, self.cols), (rows, cols), "adding to a tensor of another shape");
        } else {
            (self.rows, self.cols) = (rows, cols);
            let padded = if stream.is_padded { rung(rows) } else { rows };
            stream.reserve(&mut self.buffer, padded * cols * size_of::<f32>());
        }
        self.padded_rows(stream)
    }
}

impl Shape for Tensor {
    fn rows(&self) -> usize {
        self.rows
    }

    fn cols(&self) -> usize {
        self.cols
    }

    fn reshape(&mut self, cols: usize) {
        assert!((self.rows * self.cols).is_multiple_of(cols));
        (self.rows, self.cols) = (self.rows * self.cols / cols, cols);
    }
}

impl Norm<Tensor> {
    pub(super) fn fits(&self, cols: usize) -> bool {
        [Some(&self.weight), self.bias.as_ref()].into_iter().flatten().all(|part| part.rows * part.cols == cols)
    }
}
