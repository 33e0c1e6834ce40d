//! Whisper's encoder up to its last norm, which MiniCPM-o has too.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::compute::{Activation, Backend, Conv, ConvSpan, Merge, Norm, Precision};
use crate::models::encoder::{FLOAT_COST, FeedForward, Layer, Outline, Scratch, SelfAttention, Stack};
use crate::models::files::Tensors;
use crate::models::sections::ensure_in_range;

/// In its full window of 30 seconds.
pub const AUDIO_POSITIONS: usize = 1500;
pub(super) const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct TrunkConfig {
    #[serde(default = "usual_bins")]
    pub num_mel_bins: usize,
    pub d_model: usize,
    pub encoder_layers: usize,
    pub encoder_attention_heads: usize,
    pub encoder_ffn_dim: usize,
}

fn usual_bins() -> usize {
    80
}

pub struct Trunk<B: Backend> {
    pub config: TrunkConfig,
    convs: [B::Matrix; 2],
    positions: B::Tensor,
    pub layers: Vec<Layer<B>>,
    pub norm: Norm<B::Tensor>,
}

/// Some of the rows that a spectrogram gives, at one for each two frames.
pub struct Excerpt<'a> {
    pub mel: &'a [f32],
    pub rows: Range<usize>,
    /// That of the first row.
    pub position: usize,
}

/// A layer of the encoder, or two thirds of one of the decoder.
pub(super) fn layer<B: Backend>(b: &mut B, stack: Stack, name: &str) -> Result<Layer<B>> {
    Ok((
        SelfAttention::load(b, stack, &format!("{name}.self_attn_layer_norm"), &format!("{name}.self_attn"))?,
        FeedForward::load(b, stack, &format!("{name}.final_layer_norm"), name)?,
    ))
}

impl<B: Backend> Trunk<B> {
    pub fn new(
        b: &mut B,
        config: TrunkConfig,
        (tensors, prefix): (&Tensors, &str),
        precision: Precision,
    ) -> Result<Self> {
        let TrunkConfig { num_mel_bins: bins, d_model: width, encoder_ffn_dim: hidden, .. } = config;
        let (layers, heads) = (config.encoder_layers, config.encoder_attention_heads);
        ensure_in_range("audio encoder", &[bins, width, hidden, layers, heads])?;
        ensure!(width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
        let stack = Stack { tensors, width, hidden, epsilon: EPSILON, activation: Activation::Gelu, precision };
        let name = |part: &str| format!("{prefix}.{part}");
        let conv = |part, inputs| tensors.conv(&name(part), width, inputs, 3).map(|conv| conv.with(Activation::Gelu));
        Ok(Self {
            config,
            convs: [
                // Small, and its inputs are not yet normalised.
                b.matrix(&conv("conv1", bins)?, precision.at_least_f32()),
                tensors.matrix(b, &name("conv2"), precision, || conv("conv2", width))?,
            ],
            positions: b.tensor(&tensors.values(&name("embed_positions.weight"), &[AUDIO_POSITIONS, width])?, width),
            layers: (0..layers)
                .map(|index| layer(b, stack, &name(&format!("layers.{index}"))))
                .collect::<Result<_>>()?,
            norm: tensors.norm(b, &name("layer_norm"), width, EPSILON)?,
        })
    }

    /// For this many outputs after the last layer, none of which is read back.
    pub fn outline(&self, outputs: usize, output_cost: usize) -> Outline {
        let width = self.config.d_model;
        Outline {
            width,
            hidden: self.config.encoder_ffn_dim,
            heads: self.config.encoder_attention_heads,
            granule: 1,
            stem_cost: 6 * width * (2 * self.config.num_mel_bins * FLOAT_COST + width),
            splits_stem: false,
            outputs: vec![self.layers.len() - 1; outputs],
            output_cost,
            is_read: false,
            max_windows: usize::MAX,
        }
    }

    /// Makes the input of the first layer.
    pub fn stem<'a>(
        &self,
        b: &mut B,
        excerpts: impl Iterator<Item = Excerpt<'a>>,
        x: &mut B::Tensor,
        s: &mut Scratch<B>,
    ) {
        let (bins, mut stacked, mut frames) = (self.config.num_mel_bins, Vec::new(), 0);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        for Excerpt { mel, rows, position } in excerpts {
            // Each convolution reads one row to either side, and the second has a stride of two.
            let made = (2 * rows.start).saturating_sub(1)..(2 * rows.end).min(mel.len() / bins);
            let read = made.start.saturating_sub(1)..(made.end + 1).min(mel.len() / bins);
            let span = |top: usize, held: &Range<usize>, centre: usize, rows: usize, skip: usize| ConvSpan {
                first: (top + centre - held.start).cast_signed() - 1,
                valid: top..top + held.len(),
                rows,
                skip,
            };
            first.push(span(stacked.len() / bins, &read, made.start, made.len(), 0));
            second.push(span(frames, &made, 2 * rows.start, rows.len(), position));
            stacked.extend(&mel[read.start * bins..read.end * bins]);
            frames += made.len();
        }
        b.write(&stacked, bins, &mut s.normed);
        b.conv(&s.normed, &self.convs[0], &Conv::over(&first), &mut s.wide, Merge::SET);
        let halving = Conv { stride: 2, ..Conv::over(&second) };
        b.conv(&s.wide, &self.convs[1], &halving, x, Merge::plus(&self.positions));
    }
}
