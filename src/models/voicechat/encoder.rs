//! The cache-aware FastConformer (Noroozi et al., <https://arxiv.org/abs/2312.17279>): a row for each frame, which
//! depends on no later sound.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::features::{COLUMNS, Features};
use crate::compute::{
    Activation, Backend, CarrySpan, Depthwise, MAX_RELATIVE_DIM, Merge, Norm, Precision, Query, RelativeAttention,
    Shape, Weights,
};
use crate::models::carried::{self, zeros};
use crate::models::conformer::distance_waves;
use crate::models::files::{Tensors, conv_weights, depthwise_rows};
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Scratch};

const NAME: &str = "stt_model.perception.encoder";
/// The moments that a frame's row depends on, before each of the three halvings and after the last.
const MOMENTS: [usize; 4] = [COLUMNS, 7, 3, 1];

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub feat_in: usize,
    pub d_model: usize,
    n_layers: usize,
    n_heads: usize,
    ff_expansion_factor: usize,
    subsampling_conv_channels: usize,
    conv_kernel_size: usize,
    /// The frames that it attends to before its own, and after.
    att_context_size: [usize; 2],
}

impl Default for Config {
    fn default() -> Self {
        Self {
            feat_in: 128,
            d_model: 1024,
            n_layers: 24,
            n_heads: 8,
            ff_expansion_factor: 4,
            subsampling_conv_channels: 256,
            conv_kernel_size: 9,
            att_context_size: [70, 0],
        }
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        let Self { d_model: width, n_heads: heads, att_context_size: [before, after], .. } = *self;
        let (channels, taps) = (self.subsampling_conv_channels, self.conv_kernel_size.saturating_sub(1));
        ensure_in_range(
            "encoder",
            &[self.feat_in, width, heads, self.n_layers, self.ff_expansion_factor, channels, taps, before],
        )?;
        ensure!(width.is_multiple_of(heads) && width / heads <= MAX_RELATIVE_DIM, "the encoder's heads do not fit");
        ensure!(after == 0, "its encoder looks ahead, which a live conversation cannot");
        Ok(())
    }

    /// Each halving pads two bins before and one after.
    fn bins(&self, halvings: usize) -> usize {
        (0..halvings).fold(self.feat_in, |bins, _| bins / 2 + 1)
    }

    /// What a sequence carries.
    pub fn slot_values(&self) -> usize {
        self.n_layers * self.d_model * (3 * self.att_context_size[0] + self.conv_kernel_size - 1)
    }
}

pub struct Encoder<B: Backend> {
    config: Config,
    first: B::Matrix,
    separable: Vec<(Depthwise<B::Tensor>, B::Matrix)>,
    projection: B::Matrix,
    layers: Vec<Layer<B>>,
}

struct Layer<B: Backend> {
    feed_forwards: [Block<B>; 2],
    attention: Block<B>,
    position_keys: B::Matrix,
    query_biases: B::Tensor,
    convolution: Block<B>,
    filters: Depthwise<B::Tensor>,
    filtered_norm: Norm<B::Tensor>,
    norm: Norm<B::Tensor>,
}

pub struct Memory<B: Backend> {
    /// For each layer: its embedding of every distance, and each slot's rows for attention and for the convolution.
    layers: Vec<[B::Tensor; 3]>,
    scratch: Scratch<B>,
    joined: B::Tensor,
    taps: B::Indices,
    /// The output.
    pub x: B::Tensor,
}

impl<B: Backend> Layer<B> {
    fn load(b: &mut B, config: &Config, tensors: &Tensors, name: &str, precision: Precision) -> Result<Self> {
        let Config { d_model: width, n_heads: heads, conv_kernel_size: taps, .. } = *config;
        let norm = |b: &mut B, part: &str| tensors.norm(b, &format!("{name}.{part}"), width, 1e-5);
        let matrix = |b: &mut B, part: &str, shape: &[usize], activation, scale: f32| {
            let read = || tensors.unbiased(&format!("{name}.{part}"), shape);
            tensors.matrix(b, part, precision, || Ok(read()?.scaled(&vec![scale; shape[0]]).with(activation)))
        };
        let (square, hidden) = ([width, width], config.ff_expansion_factor * width);
        let feed_forward = |b: &mut B, part: &str| {
            anyhow::Ok(Block::new(
                norm(b, &format!("norm_{part}"))?,
                matrix(b, &format!("{part}.linear1"), &[hidden, width], Activation::Silu, 1.0)?,
                matrix(b, &format!("{part}.linear2"), &[width, hidden], Activation::None, 0.5)?,
            ))
        };
        let qkv = ["self_attn.linear_q", "self_attn.linear_k", "self_attn.linear_v"].map(|part| (part, width));
        let bias = |letter| tensors.values(&format!("{name}.self_attn.pos_bias_{letter}"), &[heads, width / heads]);
        let filters = tensors.unbiased(&format!("{name}.conv.depthwise_conv"), &[width, 1, taps])?.values;
        Ok(Self {
            feed_forwards: [feed_forward(b, "feed_forward1")?, feed_forward(b, "feed_forward2")?],
            attention: Block::new(
                norm(b, "norm_self_att")?,
                tensors.stacked(b, (name, &qkv), width, Activation::None, precision)?,
                matrix(b, "self_attn.linear_out", &square, Activation::None, 1.0)?,
            ),
            position_keys: matrix(b, "self_attn.linear_pos", &square, Activation::None, 1.0)?,
            query_biases: b.tensor(&[bias('u')?, bias('v')?].concat(), width),
            convolution: Block::new(
                norm(b, "norm_conv")?,
                matrix(b, "conv.pointwise_conv1", &[2 * width, width, 1], Activation::Glu, 1.0)?,
                matrix(b, "conv.pointwise_conv2", &[width, width, 1], Activation::None, 1.0)?,
            ),
            filters: Depthwise {
                weights: b.tensor(&depthwise_rows(&filters, &vec![0.0; width], taps), width),
                activation: Activation::None,
            },
            // It is a layer norm, despite its name.
            filtered_norm: norm(b, "conv.batch_norm")?,
            norm: norm(b, "norm_out")?,
        })
    }
}

impl<B: Backend> Encoder<B> {
    pub fn new(b: &mut B, config: &Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        config.check()?;
        let (channels, precision) = (config.subsampling_conv_channels, precision.at_least_int16());
        let read = |index: usize, [inputs, side]: [usize; 2]| {
            tensors.biased(&format!("{NAME}.pre_encode.conv.{index}"), &[channels, inputs, side, side])
        };
        let dense = |b: &mut B, index: usize, shape: [usize; 2]| {
            tensors.matrix(b, NAME, precision.at_least_f32(), || Ok(read(index, shape)?.with(Activation::Relu)))
        };
        let mut separable = Vec::new();
        for index in [2, 5] {
            let Weights { values, bias, .. } = read(index, [1, 3])?;
            let weights = b.tensor(&depthwise_rows(&values, &bias.unwrap_or_default(), 9), channels);
            separable.push((Depthwise { weights, activation: Activation::None }, dense(b, index + 1, [channels, 1])?));
        }
        let projection = tensors.matrix(b, NAME, precision, || {
            let shape = [config.d_model, channels * config.bins(3)];
            let Weights { values, bias, inputs, .. } = tensors.biased(&format!("{NAME}.pre_encode.out"), &shape)?;
            // The checkpoint has each channel's bins together.
            Ok(Weights { inputs, taps: 1, ..conv_weights(&values, bias, channels, config.bins(3)) })
        })?;
        let first = dense(b, 0, [1, 3])?;
        let layer = |index| Layer::load(b, config, tensors, &format!("{NAME}.layers.{index}"), precision);
        let layers = (0..config.n_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config: config.clone(), first, separable, projection, layers })
    }

    pub fn memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        let Config { d_model: width, att_context_size: [reach, _], conv_kernel_size: taps, .. } = self.config;
        let waves = distance_waves(b, reach, width);
        let own = |layer: &Layer<B>| {
            let mut positions = B::Tensor::default();
            b.linear(&waves, &layer.position_keys, &mut positions, Merge::SET);
            [positions, zeros(b, slots * reach, 3 * width), zeros(b, slots * (taps - 1), width)]
        };
        let (layers, (scratch, joined, taps, x)) = (self.layers.iter().map(own).collect(), Default::default());
        Memory { layers, scratch, joined, taps, x }
    }

    /// What the 3x3 convolution that makes this level reads, as [`Backend::depthwise`] takes it. In a stream's first
    /// frame only the last moment of each level exists.
    fn taps(&self, spans: &[CarrySpan], level: usize) -> Vec<u32> {
        let (bins, moments) = (self.config.bins(level - 1), MOMENTS[level - 1]);
        let mut taps = Vec::new();
        for (index, span) in spans.iter().enumerate() {
            for at in 0..MOMENTS[level] * self.config.bins(level) {
                let (moment, bin) = (at / self.config.bins(level), at % self.config.bins(level));
                taps.extend((0..9).map(|tap| {
                    let (moment, bin) = (2 * moment + tap / 3, (2 * bin + tap % 3).wrapping_sub(2));
                    let exists = bin < bins && (!span.is_new || moment + 1 == moments);
                    if exists { (1 + (index * moments + moment) * bins + bin) as u32 } else { 0 }
                }));
            }
        }
        taps
    }

    fn subsample(&self, b: &mut B, spans: &[CarrySpan], features: &[&Features], m: &mut Memory<B>) {
        let Scratch { spare, wide, .. } = &mut m.scratch;
        // The first has one channel, so its taps can stand side by side as the inputs of a product.
        let inputs = Vec::from_iter([&0.0].into_iter().chain(features.iter().flat_map(|own| &own.values)).copied());
        b.write(&Vec::from_iter(self.taps(spans, 1).into_iter().map(|at| inputs[at as usize])), 9, spare);
        b.linear(spare, &self.first, wide, Merge::SET);
        for (level, (filters, pointwise)) in (2..).zip(&self.separable) {
            b.write_indices(&self.taps(spans, level), &mut m.taps);
            b.depthwise(wide, filters, &m.taps, spare);
            b.linear(spare, pointwise, wide, Merge::SET);
        }
        wide.reshape(wide.cols() * self.config.bins(3));
        b.linear(wide, &self.projection, &mut m.x, Merge::SET);
    }

    /// Fills [`Memory::x`]. Each sequence has had this many `frames` before.
    pub fn run(&self, b: &mut B, spans: &[CarrySpan], frames: &[usize], features: &[&Features], m: &mut Memory<B>) {
        self.subsample(b, spans, features, m);
        let (Memory { layers, scratch: s, joined, taps, x }, reach) = (m, self.config.att_context_size[0]);
        let query = |((start, _), frames): ((usize, _), &usize)| Query {
            row: start + reach,
            keys: start + reach.saturating_sub(*frames)..start + reach + 1,
        };
        let queries = Vec::from_iter(carried::starts(spans, reach).zip(frames).map(query));
        carried::write_taps(b, spans, self.config.conv_kernel_size, taps);
        for (layer, [positions, attended, convolved]) in self.layers.iter().zip(layers) {
            layer.feed_forwards[0].feed_forward(b, x, s);

            layer.attention.open(b, x, s);
            b.carry(&s.wide, spans, reach, attended, joined);
            let attention = RelativeAttention { heads: self.config.n_heads, positions, biases: &layer.query_biases };
            b.attend_relative(joined, &attention, &queries, &mut s.inner);
            layer.attention.close(b, x, s);

            layer.convolution.open(b, x, s);
            carried::convolve(b, &s.wide, &layer.filters, (spans, taps), [convolved, joined, &mut s.spare]);
            b.norm(&s.spare, &layer.filtered_norm, Activation::Silu, &mut s.inner, false);
            layer.convolution.close(b, x, s);

            layer.feed_forwards[1].feed_forward(b, x, s);
            b.norm(x, &layer.norm, Activation::None, &mut s.spare, false);
            std::mem::swap(x, &mut s.spare);
        }
    }
}
