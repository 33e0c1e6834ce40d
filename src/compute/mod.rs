//! The arithmetic of the models.
//!
//! A model is written once, over the operations of [`Backend`]. [`Cpu`] and [`Cuda`] are the fast implementations,
//! and [`Reference`] is the plain scalar twin that both are held to.
//!
//! Tensors are matrices with one row for each token, frame or sample, so several sequences share a step by
//! stacking their rows. An operation gives its output the right shape and reuses its memory, so a step that
//! repeats allocates nothing. No row's result depends on the rows beside it: batched equals alone, on a CPU
//! bit for bit.

#[cfg(test)]
pub mod allocations;
mod cpu;
mod cuda;
pub mod heap;
mod host;
mod ops;
mod pages;
mod reference;
mod rounding;
mod sampling;
mod scalar;
#[cfg(test)]
mod tests;
pub mod twins;

use std::io::{self, Read, Write};

pub use cpu::Cpu;
pub use cuda::{Card, Cuda, CudaError, Gpu, exit_past_driver};
pub use ops::*;
pub use pages::{Layout, PAGE_TOKENS, PageTable, Pages};
pub use reference::Reference;
pub use sampling::{Sampled, Samples, SamplingParams, TokenMask};

/// One device's memory and operations. Its types are opaque, so that they can live on a GPU.
///
/// Shapes are checked when a model loads; an operation panics on operands that do not fit.
pub trait Backend: Sized + Send + 'static {
    type Tensor: Shape + Default + Send + Sync;
    type Indices: Default + Send;
    /// A layer's weights, bias and activation, in whatever form the device multiplies fastest.
    type Matrix: Send + Sync;
    /// Matrices of one shape, among which rows choose.
    type Experts: Send + Sync;
    /// Keys and values, in pages of [`PAGE_TOKENS`] tokens.
    type Kv: Send;
    /// A [`Layout`] on the device.
    type Batch: Default + Send;
    /// [`SamplingParams`] on the device, and what has been chosen by them.
    type Sampler: Default + Send;

    fn write(&mut self, values: &[f32], cols: usize, out: &mut Self::Tensor);
    /// Replaces whole rows.
    fn overwrite(&mut self, values: &[f32], first_row: usize, x: &mut Self::Tensor);
    fn read(&mut self, x: &Self::Tensor, out: &mut Vec<f32>);
    fn write_indices(&mut self, indices: &[u32], out: &mut Self::Indices);
    fn write_batch(&mut self, layout: &Layout, out: &mut Self::Batch);
    fn matrix(&mut self, weights: &Weights, precision: Precision) -> Self::Matrix;
    /// At most [`MAX_EXPERTS`], each with one tap and whole blocks of [`QUANT_BLOCK`] inputs.
    fn experts(&mut self, matrices: Vec<Self::Matrix>) -> Self::Experts;
    fn kv(&mut self, shape: KvShape, pages: usize) -> Self::Kv;
    /// Makes it at least this large, and keeps what it holds.
    fn grow_kv(&mut self, kv: &mut Self::Kv, pages: usize);
    fn copy_page(&mut self, kv: &mut Self::Kv, from: u32, to: u32);

    /// Looks up rows of a matrix's weights, so that tied embeddings are stored once.
    fn embed(&mut self, table: &Self::Matrix, rows: &Self::Indices, out: &mut Self::Tensor);
    /// Copies rows of `x` to `out`, or adds them to it.
    fn gather(&mut self, x: &Self::Tensor, rows: &Self::Indices, out: &mut Self::Tensor, accumulate: bool);
    /// Copies each row of `x` to the indexed row of `out`. No index may come twice. It cannot be padded.
    fn scatter(&mut self, x: &Self::Tensor, rows: &Self::Indices, out: &mut Self::Tensor);
    /// Each row of `out` is the sum of the next `terms` indexed rows of `x`. It cannot be padded, but a padded step
    /// may read its result.
    fn sum_rows(&mut self, x: &Self::Tensor, rows: &Self::Indices, terms: usize, out: &mut Self::Tensor);
    /// Carries a streaming convolution's input from step to step. `x` stacks each sequence's new rows, and `slots` has
    /// `kept` rows for each slot. `out` stacks each sequence's kept rows and then its new ones, of which the last `kept`
    /// stay in its slot. It cannot be padded.
    fn carry(
        &mut self,
        x: &Self::Tensor,
        spans: &[CarrySpan],
        kept: usize,
        slots: &mut Self::Tensor,
        out: &mut Self::Tensor,
    );
    /// Convolves along the rows of each span, at the same cost in launches for any number of them.
    fn conv(
        &mut self,
        x: &Self::Tensor,
        matrix: &Self::Matrix,
        conv: &Conv,
        out: &mut Self::Tensor,
        merge: Merge<Self::Tensor>,
    );
    /// A depthwise convolution of any shape. `taps` has, for each row of `out`, the row of `x` that each tap reads,
    /// counted from one. Zero reads zeros. It cannot be padded.
    fn depthwise(
        &mut self,
        x: &Self::Tensor,
        filters: &Depthwise<Self::Tensor>,
        taps: &Self::Indices,
        out: &mut Self::Tensor,
    );
    /// Takes each sequence's rows in turn. A row of `x` is every channel's input, every group's `B` and every group's `C`.
    /// A row of `gates` is every channel's `z` and every head's `dt`. `states` has a row for each slot. It cannot be
    /// padded.
    fn scan(
        &mut self,
        x_and_gates: [&Self::Tensor; 2],
        scan: &Scan<Self::Tensor>,
        spans: &[CarrySpan],
        states: &mut Self::Tensor,
        out: &mut Self::Tensor,
    );
    /// It must not be gated.
    fn activate(&mut self, x: &Self::Tensor, activation: Activation, out: &mut Self::Tensor);
    /// One step of an LSTM for each row. `gates` has the sums of the input, forget, cell and output gates side by side.
    fn lstm_cell(&mut self, gates: &Self::Tensor, cell: &mut Self::Tensor, hidden: &mut Self::Tensor);
    /// Normalises each row, then applies `activation`, which must not be gated.
    fn norm(
        &mut self,
        x: &Self::Tensor,
        norm: &Norm<Self::Tensor>,
        activation: Activation,
        out: &mut Self::Tensor,
        accumulate: bool,
    );
    /// An RMS norm of each head that starts a row, in place. The norm's weight has a row for each of those heads.
    fn norm_heads(&mut self, x: &mut Self::Tensor, norm: &Norm<Self::Tensor>);
    /// Passes each row of `x` through the experts that its row of `scores` chooses, and adds their weighted sum to `out`.
    fn mix_experts(
        &mut self,
        x: &Self::Tensor,
        scores: &Self::Tensor,
        mixture: &Mixture<Self::Experts>,
        out: &mut Self::Tensor,
    );
    /// Files the keys and values that end each row of `x` under that row's position in its sequence.
    ///
    /// With `rotary`, the keys are rotated, and so are any queries before them, in place. It holds the cosines and then
    /// the sines for each row of `x`; they pair each head's first half with its second.
    fn store_kv(
        &mut self,
        x: &mut Self::Tensor,
        rotary: Option<&Self::Tensor>,
        batch: &Self::Batch,
        kv: &mut Self::Kv,
        layer: usize,
    );
    /// Closes a gap in each of these sequences, in every layer. The keys that move are rotated by the sequence's row of
    /// `rotary`, which is as [`Self::store_kv`] takes it. It cannot be padded.
    fn shift_kv(&mut self, shifts: &[Shift], rotary: &Self::Tensor, kv: &mut Self::Kv);
    /// Scaled dot-product attention for the queries that start each row of `x`.
    fn attend(
        &mut self,
        x: &Self::Tensor,
        attention: &Attention<Self::Tensor>,
        batch: &Self::Batch,
        kv: &Self::Kv,
        out: &mut Self::Tensor,
    );
    /// Gives a row for each query. Each row of `x` is a query, a key and a value, and there is no cache. It cannot be
    /// padded.
    fn attend_relative(
        &mut self,
        x: &Self::Tensor,
        attention: &RelativeAttention<Self::Tensor>,
        queries: &[Query],
        out: &mut Self::Tensor,
    );
    /// Chooses a token for each row of `logits`, with one wait for the device.
    fn sample<'a>(&mut self, logits: &Self::Tensor, rules: impl Iterator<Item = SamplingParams<'a>>, out: &mut Samples);
    /// For tokens that depend on one another within a step. `rules` has one for each row, in each of `rounds` in turn.
    fn write_sampler<'a>(
        &mut self,
        rules: impl Iterator<Item = SamplingParams<'a>>,
        rounds: usize,
        out: &mut Self::Sampler,
    );
    /// Chooses one round's tokens with no wait. `rows` gets each plus `first_row`, to look up its embedding by.
    fn draw(
        &mut self,
        logits: &Self::Tensor,
        sampler: &mut Self::Sampler,
        round: usize,
        first_row: u32,
        rows: &mut Self::Indices,
    );
    /// Sets each of `rows` to `with` where the same one of `keys` is `key`, so that a step can act on what it has drawn.
    fn replace_where(&mut self, keys: &Self::Indices, key: u32, with: u32, rows: &mut Self::Indices);
    /// The tokens of every round in turn, once all have been drawn.
    fn read_samples(&mut self, sampler: &Self::Sampler, out: &mut Samples);
    /// Passes one column of `x` backwards through a rational-quadratic spline on `[-bound, bound]`. Each row of
    /// `knots` holds that row's raw bin widths, bin heights and inner slopes.
    fn invert_spline(&mut self, knots: &Self::Tensor, bound: f32, x: &mut Self::Tensor, col: usize);
    /// Turns each row of `noise` into a sample of the Gaussian in the indexed row of `stats`, which holds the
    /// means and then the logarithms of the deviations.
    fn sample_gaussians(&mut self, stats: &Self::Tensor, rows: &Self::Indices, noise: &mut Self::Tensor);
    /// `x + height * sin(frequency * x)²` (Ziyin et al., <https://arxiv.org/abs/2006.08195>). `waves` has a row of each
    /// column's frequency, and a row of heights.
    fn snake(&mut self, x: &Self::Tensor, waves: &Self::Tensor, out: &mut Self::Tensor);
    /// Scales and shifts each column of each sequence by that sequence's own amounts. It cannot be padded.
    fn modulate(&mut self, x: &Self::Tensor, modulation: &Modulation<Self::Tensor>, out: &mut Self::Tensor);

    /// Queues a copy of `x` for [`Self::finish_read`], so that one wait covers both it and the rest of the step.
    fn begin_read(&mut self, _x: &Self::Tensor) {}

    /// `x` was given to [`Self::begin_read`] in this step, and has not changed since.
    fn finish_read(&mut self, x: &Self::Tensor, out: &mut Vec<f32>) {
        self.read(x, out);
    }

    /// The name of its int8 format, if it can save and restore matrices in it.
    fn packing(&self) -> Option<String> {
        None
    }

    fn save(&self, _matrix: &Self::Matrix, _out: &mut dyn Write) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Fails on bytes that are damaged or cut short.
    fn restore(&mut self, _from: &mut dyn Read) -> io::Result<Self::Matrix> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// A step is over, and the next may come from another thread. After a fault, its results are nonsense. It waits
    /// only if work has been queued since the last read.
    fn synchronize(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Another handle on the same memory, if the device can do the work of several at once.
    fn new_stream(&self, _can_wait: bool) -> Result<Option<Self>, Fault> {
        Ok(None)
    }

    /// The memory that it has left, if it can tell.
    fn room(&self) -> Option<Room> {
        None
    }

    /// How many pages of a cache would fit in the memory that is free, if it has memory of its own.
    fn free_pages(&self, _shape: KvShape) -> Option<usize> {
        None
    }

    /// With `is_padded`, the step will come again with about as many rows, so a device may round their number up and
    /// replay just the same work. It must work on each row by itself, make all the tensors that it reads, and neither
    /// write to the device nor read from it.
    fn padded(&mut self, _is_padded: bool, step: impl FnOnce(&mut Self)) {
        step(self);
    }

    fn prepare_and_store(
        &mut self,
        x: &mut Self::Tensor,
        preparation: &HeadPreparation<Self::Tensor>,
        batch: &Self::Batch,
        kv: &mut Self::Kv,
        layer: usize,
    ) {
        preparation.norm.into_iter().for_each(|norm| self.norm_heads(x, norm));
        self.store_kv(x, preparation.rotary, batch, kv, layer);
    }

    /// Each row of `x` is its queries, keys and values, which are stored and attended to. A device may fuse all that, so
    /// nothing is to read `x` afterwards.
    fn self_attend(
        &mut self,
        x: &mut Self::Tensor,
        preparation: &HeadPreparation<Self::Tensor>,
        attention: &Attention<Self::Tensor>,
        (batch, kv): (&Self::Batch, &mut Self::Kv),
        out: &mut Self::Tensor,
    ) {
        self.prepare_and_store(x, preparation, batch, kv, attention.layer);
        self.attend(x, attention, batch, kv, out);
    }

    /// `normed` is scratch memory, for a device that does not fuse the two.
    fn normed_linear(
        &mut self,
        x: &Self::Tensor,
        norm: &Norm<Self::Tensor>,
        normed: &mut Self::Tensor,
        matrix: &Self::Matrix,
        out: &mut Self::Tensor,
    ) {
        self.norm(x, norm, Activation::None, normed, false);
        self.linear(normed, matrix, out, Merge::SET);
    }

    fn linear(&mut self, x: &Self::Tensor, matrix: &Self::Matrix, out: &mut Self::Tensor, merge: Merge<Self::Tensor>) {
        self.conv(x, matrix, &Conv::over(&[ConvSpan::same(0..x.rows(), 1, 1)]), out, merge);
    }

    fn tensor(&mut self, values: &[f32], cols: usize) -> Self::Tensor {
        let mut tensor = Self::Tensor::default();
        self.write(values, cols, &mut tensor);
        tensor
    }
}

pub struct Room {
    pub free_bytes: usize,
    /// The GPU whose memory it is, unless it is the machine's.
    pub gpu: Option<usize>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    pub cause: String,
    /// The device can do nothing more in this process.
    pub is_fatal: bool,
}

/// What it takes to check a backend against [`Reference`].
pub trait Instrument: Backend {
    /// How far its rounding may take a result, by [`twins::distance`].
    const TOLERANCE: f32;
    /// Integer weights are multiplied by integer inputs, and attention is in 16-bit integers, not f16.
    const ROUNDS_INPUTS: bool;
    /// The name and bytes of a weight that is not int8.
    const FULL_PRECISION: (&str, usize) = ("f32", 4);

    /// How many large tiles it works on at once.
    fn breadth(&self) -> usize {
        1
    }

    /// What it has asked of its driver so far, if it has one.
    #[cfg(any(test, fuzzing))]
    fn driver_calls(&self) -> Option<DriverCalls> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DriverCalls {
    /// Kernels, those within graphs too, and copies.
    pub launches: usize,
    pub waits: usize,
    /// Those that were built.
    pub graphs: usize,
    /// Launches of graphs.
    pub replays: usize,
    /// Kernels that were launched by themselves.
    pub ungraphed: usize,
}

/// The two limits that a device's speed is measured against.
pub trait Peaks: Backend {
    type Stock;

    fn stock(&mut self, bytes: usize) -> Self::Stock;
    /// Moves that many bytes to or from memory, as fast as it can.
    fn move_bytes(&mut self, stock: &Self::Stock);
    /// Does nothing but arithmetic, and gives the number of operations.
    fn multiply_flat_out(&mut self, rounds: usize) -> f64;
}

pub trait Shape {
    fn rows(&self) -> usize;
    fn cols(&self) -> usize;
    /// Reads the same values as rows of another width.
    fn reshape(&mut self, cols: usize);
}
