//! A convolution on the device, and the rearrangements that fold splits, flips and joins into weights.

use super::stacked;
use crate::compute::{Activation, Backend, Conv, ConvSpan, Merge, Precision, Weights};

/// A layer's weights, and the spacing of its taps.
pub struct Convolution {
    pub weights: Weights,
    pub dilation: usize,
}

pub struct Layer<B: Backend> {
    pub matrix: B::Matrix,
    pub taps: usize,
    pub dilation: usize,
    /// The operations that one row takes.
    pub flops: usize,
}

impl<B: Backend> Layer<B> {
    pub fn new(b: &mut B, precision: Precision, conv: Convolution, activation: Activation) -> Self {
        let Convolution { weights, dilation } = conv;
        let (taps, flops) = (weights.taps, 2 * weights.values.len());
        Self { taps, dilation, flops, matrix: b.matrix(&weights.with(activation), precision) }
    }

    pub fn linear(b: &mut B, precision: Precision, weights: Weights) -> Self {
        Self::new(b, precision, Convolution { weights, dilation: 1 }, Activation::None)
    }

    /// How many rows it reads to either side.
    pub fn reach(&self) -> usize {
        (self.taps - 1) / 2 * self.dilation
    }

    /// `x` stacks sequences of these `lengths`, each of which is padded with zeros.
    pub fn apply(&self, b: &mut B, x: &B::Tensor, lengths: &[usize], out: &mut B::Tensor, merge: Merge<B::Tensor>) {
        if self.taps == 1 {
            return b.linear(x, &self.matrix, out, merge);
        }
        let rows = stacked(lengths.iter().copied());
        let spans: Vec<_> = rows.map(|rows| ConvSpan::same(rows, self.taps, self.dilation)).collect();
        self.apply_to_spans(b, x, &spans, 1.0, out, merge);
    }

    pub fn apply_to_spans(
        &self,
        b: &mut B,
        x: &B::Tensor,
        spans: &[ConvSpan],
        leak: f32,
        out: &mut B::Tensor,
        merge: Merge<B::Tensor>,
    ) {
        b.conv(x, &self.matrix, &Conv { dilation: self.dilation, leak, ..Conv::over(spans) }, out, merge);
    }
}

/// Makes a layer read `width` channels, of which channel `c` is its old input `source(c)`, or unused.
pub fn spread_inputs(weights: &Weights, width: usize, source: impl Fn(usize) -> Option<usize>) -> Weights {
    let spread = |tap: &[f32]| (0..width).map(|c| source(c).map_or(0.0, |input| tap[input])).collect::<Vec<_>>();
    Weights {
        values: weights.values.chunks(weights.inputs).flat_map(spread).collect(),
        inputs: width,
        ..weights.clone()
    }
}

/// Makes a layer write `width` channels, of which channel `c` is a multiple of an old output, or zero.
pub fn spread_outputs(weights: &Weights, width: usize, source: impl Fn(usize) -> Option<(usize, f32)>) -> Weights {
    let spread = |values: &[f32], size: usize| {
        let filter = |c| source(c).unwrap_or((0, 0.0));
        (0..width)
            .map(filter)
            .flat_map(|(at, scale)| values[at * size..][..size].iter().map(move |v| v * scale))
            .collect()
    };
    let bias = weights.bias.as_ref().map(|bias| spread(bias, 1));
    Weights { values: spread(&weights.values, weights.inputs * weights.taps), bias, ..weights.clone() }
}

/// A transposed convolution, as an ordinary one that writes `stride` rows side by side. The size of its `kernel` is a
/// multiple of that.
pub fn upsampling(kernel: &[f32], bias: Option<Vec<f32>>, [inputs, channels]: [usize; 2], stride: usize) -> Weights {
    let size = kernel.len() / (inputs * channels);
    let (taps, mut values) = (size / stride, Vec::with_capacity(kernel.len()));
    for (phase, channel) in (0..stride).flat_map(|phase| (0..channels).map(move |channel| (phase, channel))) {
        for age in (0..taps).rev() {
            values.extend((0..inputs).map(|input| kernel[(input * channels + channel) * size + phase + age * stride]));
        }
    }
    Weights { values, bias: bias.map(|bias| bias.repeat(stride)), inputs, taps, activation: Activation::None }
}
