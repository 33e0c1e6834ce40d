//! The operands of a backend's operations.

use std::ops::Range;

use super::{PAGE_TOKENS, PageTable, Shape};

/// Weights and activations share one scale for each run of this many inputs.
pub const QUANT_BLOCK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Weights are quantised when loaded. A CPU also quantises activations as they are multiplied.
    Int8,
    /// A CPU rounds weights and activations to 16-bit integers, which it multiplies at twice the rate of f32, with an
    /// error about 70 dB down. A layer with one output stays `F32`, which is then quicker. A GPU treats all as `F32`.
    Int16,
    /// A GPU keeps such weights in f16.
    F32,
    /// A GPU rounds weights and activations to bf16, which has the range of f32. A CPU treats it as `F32`.
    Bf16,
    /// A GPU keeps these in f32 too, and multiplies them to that precision. A CPU treats it as `F32`.
    TrueF32,
}

impl Precision {
    /// For layers whose int8 rounding could be heard.
    pub fn at_least_int16(self) -> Self {
        if self == Self::Int8 { Self::Int16 } else { self }
    }

    /// For layers that are never integers.
    pub fn at_least_f32(self) -> Self {
        if self == Self::TrueF32 { self } else { Self::F32 }
    }
}

/// A layer as a checkpoint gives it.
#[derive(Clone, Debug)]
pub struct Weights {
    /// Indexed by output, then tap, then input.
    pub values: Vec<f32>,
    /// One for each output.
    pub bias: Option<Vec<f32>>,
    pub inputs: usize,
    pub taps: usize,
    pub activation: Activation,
}

impl Weights {
    pub fn outputs(&self) -> usize {
        self.values.len() / (self.inputs * self.taps)
    }

    pub fn with(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Multiplies each output by its own factor.
    pub fn scaled(mut self, factors: &[f32]) -> Self {
        for (filter, factor) in self.values.chunks_mut(self.inputs * self.taps).zip(factors) {
            filter.iter_mut().for_each(|value| *value *= factor);
        }
        self.bias.iter_mut().flatten().zip(factors).for_each(|(bias, factor)| *bias *= factor);
        self
    }

    /// Joins layers that read the same input, so that one product computes them all.
    pub fn stack(mut self, next: Self) -> Self {
        assert_eq!((self.inputs, self.taps), (next.inputs, next.taps));
        if self.bias.is_some() || next.bias.is_some() {
            let mut bias = self.bias.take().unwrap_or_else(|| vec![0.0; self.outputs()]);
            bias.extend(next.bias.clone().unwrap_or_else(|| vec![0.0; next.outputs()]));
            self.bias = Some(bias);
        }
        self.values.extend(next.values);
        self
    }
}

/// In the order that `kernels/common.cuh` has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None,
    Relu,
    Gelu,
    /// GELU as it is approximated with `tanh`.
    GeluTanh,
    Tanh,
    Silu,
    /// Gated: `silu(a) * b`, where `a` is the first half of the outputs and `b` the second.
    SwiGlu,
    /// Gated: `tanh(a) * sigmoid(b)`.
    TanhSigmoid,
    /// Gated: `a * sigmoid(b)`.
    Glu,
    /// Gated: `GeluTanh` of `a`, times `b`.
    GeGlu,
    /// The square of a ReLU.
    Relu2,
    Elu,
}

impl Activation {
    pub const ALL: [Self; 12] = [
        Self::None,
        Self::Relu,
        Self::Gelu,
        Self::GeluTanh,
        Self::Tanh,
        Self::Silu,
        Self::SwiGlu,
        Self::TanhSigmoid,
        Self::Glu,
        Self::GeGlu,
        Self::Relu2,
        Self::Elu,
    ];

    pub fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::TanhSigmoid | Self::Glu | Self::GeGlu)
    }
}

/// A convolution along the rows of one or more sequences. Their outputs are stacked in the order of `spans`.
#[derive(Clone, Copy, Debug)]
pub struct Conv<'a> {
    pub spans: &'a [ConvSpan],
    pub stride: usize,
    pub dilation: usize,
    /// Multiplies negative inputs: a leaky ReLU before the convolution, or none at 1.
    pub leak: f32,
}

impl<'a> Conv<'a> {
    /// With no stride, dilation or leak.
    pub fn over(spans: &'a [ConvSpan]) -> Self {
        Self { spans, stride: 1, dilation: 1, leak: 1.0 }
    }

    /// Of the output.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.rows).sum()
    }

    /// Each span that has any rows, with its first row of the output.
    pub fn placed(&self) -> impl Iterator<Item = (&'a ConvSpan, usize)> + use<'a> {
        let spans = self.spans.iter().filter(|span| span.rows > 0);
        spans.scan(0, |next, span| Some((span, std::mem::replace(next, *next + span.rows))))
    }

    /// How far the input reaches that `rows` neighbouring outputs read. There must be at least one.
    pub fn extent(&self, rows: usize, taps: usize) -> usize {
        (rows - 1) * self.stride + (taps - 1) * self.dilation + 1
    }
}

/// One sequence of a [`Conv`]. Tap `t` of its output row `r` reads input row `first + r * stride + t * dilation`.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvSpan {
    pub first: isize,
    pub rows: usize,
    /// Input rows outside this range read as zeros.
    pub valid: Range<usize>,
    /// The row of [`Merge::skip`] that is added to its first output.
    pub skip: usize,
}

impl ConvSpan {
    /// Zero-padded, so that these rows of the input give as many outputs, to which the same rows of a skip are added.
    pub fn same(rows: Range<usize>, taps: usize, dilation: usize) -> Self {
        let first = rows.start.cast_signed() - ((taps - 1) / 2 * dilation).cast_signed();
        Self { first, rows: rows.len(), skip: rows.start, valid: rows }
    }

    /// The input row at `offset` from the first, unless it reads as zeros.
    pub fn source(&self, offset: usize) -> Option<usize> {
        offset.checked_add_signed(self.first).filter(|row| self.valid.contains(row))
    }
}

/// The filters of a convolution in which no column reads another.
pub struct Depthwise<T> {
    /// A row for each tap, and then a row of biases.
    pub weights: T,
    /// It must not be gated.
    pub activation: Activation,
}

/// One sequence of [`Backend::carry`](super::Backend::carry) or of a [`Scan`].
#[derive(Clone, Copy, Debug)]
pub struct CarrySpan {
    /// Its new rows: at least one.
    pub rows: usize,
    /// No other sequence of the step may have the same.
    pub slot: usize,
    /// These are its first rows, so zeros come before them, whatever the slot holds.
    pub is_new: bool,
}

/// The largest state of a channel of a [`Scan`], as `kernels/scan.cu` has it.
pub const MAX_SCAN_STATE: usize = 128;

/// The state-space layer of Mamba-2 (Dao and Gu, <https://arxiv.org/abs/2405.21060>). With `d = softplus(dt + bias)`, a
/// channel's state becomes `exp(-d * rate) * state + d * x * B`, and it gives `(state · C + skip * x) * silu(z)`.
pub struct Scan<T> {
    /// A column for each head, and the rows `bias`, `rate` and `skip`.
    pub constants: T,
    /// The channels of a head: a multiple of four.
    pub head_dim: usize,
    /// Runs of heads that share `B` and `C`.
    pub groups: usize,
    /// Of a channel: a multiple of four.
    pub state_size: usize,
}

impl<T: Shape> Scan<T> {
    pub fn channels(&self) -> usize {
        self.constants.cols() * self.head_dim
    }

    pub fn fits(&self, [x, gates, states]: [&T; 3], spans: &[CarrySpan]) -> bool {
        let (heads, channels, size) = (self.constants.cols(), self.channels(), self.state_size);
        let widths = [channels + 2 * self.groups * size, channels + heads, channels * size];
        [x.cols(), gates.cols(), states.cols()] == widths
            && [gates.rows(), spans.iter().map(|span| span.rows).sum()] == [x.rows(); 2]
            && spans.iter().all(|span| span.slot < states.rows())
            && [self.head_dim % 4, size % 4, heads % self.groups] == [0; 3]
            && size <= MAX_SCAN_STATE
            && self.constants.rows() == 3
    }
}

/// What is added to a product after its activation.
pub struct Merge<'a, T> {
    /// The output's own values.
    pub accumulate: bool,
    /// Another tensor's, from each span's [`ConvSpan::skip`] on.
    pub skip: Option<&'a T>,
}

impl<'a, T> Merge<'a, T> {
    pub const SET: Self = Self { accumulate: false, skip: None };
    pub const ADD: Self = Self { accumulate: true, skip: None };

    pub fn plus(skip: &'a T) -> Self {
        Self { accumulate: false, skip: Some(skip) }
    }
}

pub struct Norm<T> {
    pub weight: T,
    /// A layer norm has one, and centres its input. An RMS norm does neither.
    pub bias: Option<T>,
    pub epsilon: f32,
}

/// With `epsilon`, it is adaptive instance norm (Huang and Belongie, <https://arxiv.org/abs/1703.06868>).
pub struct Modulation<'a, T> {
    /// The rows of each sequence: at least one.
    pub lengths: &'a [usize],
    /// A row for each sequence: every column's factor, and then every column's offset.
    pub affine: &'a T,
    /// Each column is first normalised over its sequence's rows, with this added to its variance.
    pub epsilon: Option<f32>,
    /// Multiplies negative results: a leaky ReLU, or none at 1.
    pub leak: f32,
    /// Those of a [snake](super::Backend::snake) that comes last.
    pub waves: Option<&'a T>,
}

impl<T: Shape> Modulation<'_, T> {
    const BLOCK_ROWS: usize = 256;

    pub fn fits(&self, x: &T) -> bool {
        (self.affine.rows(), self.affine.cols()) == (self.lengths.len(), 2 * x.cols())
            && self.lengths.iter().sum::<usize>() == x.rows()
            && self.waves.is_none_or(|waves| (waves.rows(), waves.cols()) == (2, x.cols()))
    }

    /// The runs of rows that are measured apart, each with its sequence. They are counted from the start of that, so no
    /// sum depends on a sequence's place in a batch.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let sequences = self.lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
        sequences.enumerate().flat_map(|(sequence, Range { start, end })| {
            (start..end).step_by(Self::BLOCK_ROWS).map(move |row| (sequence, row..end.min(row + Self::BLOCK_ROWS)))
        })
    }
}

/// As `kernels/experts.cu` has it.
pub const MAX_EXPERTS: usize = 1024;

/// Each expert is a layer of `up` and then the same layer of `down`.
pub struct Mixture<E> {
    pub up: E,
    pub down: E,
    pub routing: Routing,
}

/// A row takes the experts with its highest scores, the first of equals, in shares that are the softmax of the scores.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    pub chosen: usize,
    /// The softmax is over the chosen alone.
    pub renormalises: bool,
    /// This many further experts take every row. The share of each is the sigmoid of one further score.
    pub shared: usize,
}

impl Routing {
    pub fn scores(&self) -> usize {
        self.experts + usize::from(self.shared > 0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
}

/// One sequence of [`Backend::shift_kv`](super::Backend::shift_kv). Its tokens from `first` on move back by `distance`.
pub struct Shift {
    /// No other sequence may share the pages that are written.
    pub table: PageTable,
    pub first: usize,
    /// From one to `first`.
    pub distance: usize,
}

impl Shift {
    /// The page and the slot that each token leaves, and those that it takes, in an order that overwrites none too soon.
    pub fn moves(&self) -> impl Iterator<Item = [(u32, usize); 2]> {
        let place = |position: usize| (self.table.pages()[position / PAGE_TOKENS], position % PAGE_TOKENS);
        (self.first..self.table.len()).map(move |from| [place(from), place(from - self.distance)])
    }
}

pub struct Attention<'a, T> {
    pub layer: usize,
    /// Query heads: a multiple of the cache's.
    pub heads: usize,
    /// Each row sees only the positions up to its own.
    pub causal: bool,
    /// Embeddings added to the keys and to the values of nearby positions, one row for each distance from
    /// `-w` to `w` (Shaw et al., <https://arxiv.org/abs/1803.02155>).
    pub relative: Option<(&'a T, &'a T)>,
}

/// What is done to queries and keys between their projection and attention.
pub struct HeadPreparation<'a, T> {
    /// As [`Backend::norm_heads`](super::Backend::norm_heads) takes it, with a row for every query head and key head.
    pub norm: Option<&'a Norm<T>>,
    /// As [`Backend::store_kv`](super::Backend::store_kv) takes it.
    pub rotary: Option<&'a T>,
}

impl<T> HeadPreparation<'_, T> {
    pub const NONE: Self = Self { norm: None, rotary: None };
}

/// The widest head of a [`RelativeAttention`], as `kernels/conformer.cu` has it.
pub const MAX_RELATIVE_DIM: usize = 128;

/// Attention with the positions of Transformer-XL (Dai et al., <https://arxiv.org/abs/1901.02860>). A key's score is
/// `(query + u) · key + (query + v) · position`, over the root of a head's width.
pub struct RelativeAttention<'a, T> {
    pub heads: usize,
    /// A row for each distance from `-w` to `w`, which is a query's row less its key's.
    pub positions: &'a T,
    /// The rows `u` and `v`.
    pub biases: &'a T,
}

/// A row that attends, and the rows that it sees. There is at least one of those.
#[derive(Clone, Debug)]
pub struct Query {
    pub row: usize,
    pub keys: Range<usize>,
}
