//! A conformer layer: half a feed-forward, attention, a convolution, half a feed-forward, and a norm.

use anyhow::Result;
use derive_where::derive_where;

use super::Config;
use crate::compute::{Activation, Backend, Depthwise, Merge, Norm, Precision, Query, RelativeAttention};
use crate::models::files::{Tensors, depthwise_rows};

/// A layer is applied in this many parts, none of which costs more than one product of a feed-forward.
pub const PARTS: usize = 7;
const EPSILON: f32 = 1e-5;

pub struct Layer<B: Backend> {
    feed_forwards: [Branch<B>; 2],
    attention: Branch<B>,
    heads: usize,
    position_keys: B::Matrix,
    query_biases: B::Tensor,
    convolution: Branch<B>,
    /// With its batch norm folded in.
    filters: Depthwise<B::Tensor>,
    norm: Norm<B::Tensor>,
}

/// The two ends of a residual branch.
struct Branch<B: Backend> {
    norm: Norm<B::Tensor>,
    first: B::Matrix,
    last: B::Matrix,
}

/// All that lasts from one part to the next.
#[derive_where(Default)]
pub struct Rows<B: Backend> {
    pub x: B::Tensor,
    pub queries: Vec<Query>,
    pub taps: B::Indices,
    inner: B::Tensor,
}

#[derive_where(Default)]
pub struct Scratch<B: Backend>(B::Tensor);

impl<B: Backend> Layer<B> {
    pub fn load(b: &mut B, config: &Config, tensors: &Tensors, name: &str, precision: Precision) -> Result<Self> {
        let Config { hidden_size: width, intermediate_size: hidden, num_attention_heads: heads, .. } = *config;
        let norm = |b: &mut B, part: &str| tensors.norm(b, &format!("{name}.norm_{part}"), width, EPSILON);
        let joined = |b: &mut B, parts: &[&str], outputs: usize, activation| {
            let layers = Vec::from_iter(parts.iter().map(|part| (format!("{name}.{part}"), outputs)));
            tensors.joined(b, &layers, width, activation, precision)
        };
        let feed_forward = |b: &mut B, part: &str| {
            let down = format!("{name}.{part}.linear2");
            anyhow::Ok(Branch {
                norm: norm(b, part)?,
                first: joined(b, &[&format!("{part}.linear1")], hidden, Activation::Silu)?,
                last: tensors.matrix(b, &down, precision, || {
                    Ok(tensors.linear(&down, width, hidden)?.scaled(&vec![0.5; width]))
                })?,
            })
        };
        let pointwise = |b: &mut B, index: usize, outputs: usize, activation| {
            let layer = format!("{name}.conv.pointwise_conv{index}");
            tensors.matrix(b, &layer, precision, || Ok(tensors.conv(&layer, outputs, width, 1)?.with(activation)))
        };
        let bias = |letter| tensors.values(&format!("{name}.self_attn.bias_{letter}"), &[heads, width / heads]);
        Ok(Self {
            feed_forwards: [feed_forward(b, "feed_forward1")?, feed_forward(b, "feed_forward2")?],
            attention: Branch {
                norm: norm(b, "self_att")?,
                first: joined(
                    b,
                    &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                    width,
                    Activation::None,
                )?,
                last: joined(b, &["self_attn.o_proj"], width, Activation::None)?,
            },
            heads,
            position_keys: joined(b, &["self_attn.relative_k_proj"], width, Activation::None)?,
            query_biases: b.tensor(&[bias('u')?, bias('v')?].concat(), width),
            convolution: Branch {
                norm: norm(b, "conv")?,
                first: pointwise(b, 1, 2 * width, Activation::Glu)?,
                last: pointwise(b, 2, width, Activation::None)?,
            },
            filters: Depthwise {
                weights: b.tensor(&normed_filters(config, tensors, &format!("{name}.conv"))?, width),
                activation: Activation::Silu,
            },
            norm: norm(b, "out")?,
        })
    }

    /// From the sinusoids of each distance.
    pub fn positions(&self, b: &mut B, waves: &B::Tensor) -> B::Tensor {
        let mut positions = B::Tensor::default();
        b.linear(waves, &self.position_keys, &mut positions, Merge::SET);
        positions
    }

    pub fn apply(
        &self,
        b: &mut B,
        part: usize,
        positions: &B::Tensor,
        rows: &mut Rows<B>,
        Scratch(spare): &mut Scratch<B>,
    ) {
        let (Rows { x, queries, taps, inner }, [before, after]) = (rows, &self.feed_forwards);
        let mut begin = |branch: &Branch<B>| b.normed_linear(x, &branch.norm, spare, &branch.first, inner);
        match part {
            0 => begin(before),
            1 => b.linear(inner, &before.last, x, Merge::ADD),
            2 => begin(&self.attention),
            3 => {
                let attention = RelativeAttention { heads: self.heads, positions, biases: &self.query_biases };
                b.attend_relative(inner, &attention, queries, spare);
                b.linear(spare, &self.attention.last, x, Merge::ADD);
            }
            4 => {
                begin(&self.convolution);
                b.depthwise(inner, &self.filters, taps, spare);
                b.linear(spare, &self.convolution.last, x, Merge::ADD);
            }
            5 => begin(after),
            _ => {
                b.linear(inner, &after.last, x, Merge::ADD);
                b.norm(x, &self.norm, Activation::None, spare, false);
                std::mem::swap(x, spare);
            }
        }
    }
}

fn normed_filters(config: &Config, tensors: &Tensors, name: &str) -> Result<Vec<f32>> {
    let Config { hidden_size: width, conv_kernel_size: taps, .. } = *config;
    let part = |part: &str| tensors.values(&format!("{name}.norm.{part}"), &[width]);
    // A made-up variance may be negative.
    let deviations = part("running_var")?.into_iter().map(|variance| (variance.abs() + EPSILON).sqrt());
    let gains = Vec::from_iter(part("weight")?.into_iter().zip(deviations).map(|(gain, deviation)| gain / deviation));
    let filters = tensors.conv(&format!("{name}.depthwise_conv"), width, 1, taps)?.scaled(&gains);
    let mut bias = part("bias")?;
    for (at, (bias, mean)) in bias.iter_mut().zip(part("running_mean")?).enumerate() {
        *bias += filters.bias.as_ref().map_or(0.0, |own| own[at]) - mean * gains[at];
    }
    Ok(depthwise_rows(&filters.values, &bias, taps))
}
