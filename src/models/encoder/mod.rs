//! What the encoders of speech and pictures share: their layers, and the way that a worker runs them.
//!
//! An [`Encoder`] takes a window, whose rows all attend to one another, through a stem, its layers and its outputs.
//! That is a pass. On a device of its own, one step is a whole pass over the stacked rows of several windows. On a
//! shared device, where stacking saves no arithmetic, only windows that all fit in one short step are stacked, and a
//! longer one goes alone in many. So a pass that outlasts a step belongs to one sequence, and any other can overtake it.

mod layer;
mod media;
mod pass;
mod slots;
#[cfg(test)]
pub mod tests;

use std::ops::Range;

use crate::compute::Backend;
pub use layer::{FeedForward, Layer, LayerKv, Scratch, SelfAttention, Stack};
pub use media::{Embedder, MediaEncoder};
pub use pass::Tile;
pub use slots::{Encoding, Slots};

/// The work of a step on a shared device, in operations on int8: about 10 ms on two cores.
pub const STEP_COST: usize = 2_200_000_000;
/// What an operation on floats counts for.
pub const FLOAT_COST: usize = 2;

pub trait Encoder<B: Backend> {
    /// As the CPU pool has prepared it.
    type Window: Send + 'static;
    /// What its outputs may write to, besides [`Tile::out`].
    type Target;

    fn outline(&self) -> &Outline;
    fn layers(&self) -> &[Layer<B>];
    fn rows(&self, window: &Self::Window) -> usize;

    /// With a number, a window's rows stand in chunks of so many, and none attends past the end of its own. The
    /// granule must be a multiple of it.
    fn chunk_rows(&self) -> Option<usize> {
        None
    }

    /// A window's part of what is read back, in any unit.
    fn read_share(&self, window: &Self::Window) -> usize {
        self.rows(window)
    }

    /// Of a whole pass over one window.
    fn pass_cost(&self, rows: usize) -> usize {
        self.outline().pass_cost(self.layers().len(), rows)
    }

    /// Makes [`Tile::x`] of these pieces, and [`Tile::rotary`] if its layers take that.
    fn stem(&self, b: &mut B, pieces: &[Piece<Self::Window>], part: Part, tile: &mut Tile<B>, s: &mut Scratch<B>);

    /// Makes one of [`Outline::outputs`], which come in order.
    fn output(
        &self,
        b: &mut B,
        index: usize,
        pieces: &[Piece<Self::Window>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        target: &mut Self::Target,
    );
}

/// What it takes to plan an encoder's pass. Costs are for one row, in the units of [`STEP_COST`].
pub struct Outline {
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    /// A window may be cut only at multiples of this many rows.
    pub granule: usize,
    pub stem_cost: usize,
    /// Its stem can do one [`Part`] of a tile at a time. Otherwise it is always asked for the whole.
    pub splits_stem: bool,
    /// The layer that each output follows, ascending.
    pub outputs: Vec<usize>,
    pub output_cost: usize,
    /// [`Tile::out`] is read back after the last output.
    pub is_read: bool,
    /// The most windows in one pass, which bounds its scratch memory.
    pub max_windows: usize,
}

/// Some of a window's rows.
pub struct Piece<'a, W> {
    pub window: &'a W,
    pub rows: Range<usize>,
    /// Its sequence's place in [`Slots`].
    pub slot: usize,
}

impl<W> Piece<'_, W> {
    /// Stacks the pieces' rows of a table that each window has, in one copy to the device.
    pub fn upload<B: Backend>(b: &mut B, pieces: &[Self], table: fn(&W) -> &[f32], cols: usize, out: &mut B::Tensor) {
        let own = pieces.iter().map(|Piece { window, rows, .. }| &table(window)[rows.start * cols..rows.end * cols]);
        b.write(&own.collect::<Vec<_>>().concat(), cols, out);
    }
}

#[derive(Clone, Copy)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}
