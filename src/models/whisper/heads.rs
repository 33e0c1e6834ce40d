//! The alignment heads: those of the decoder's cross-attention that look at the sound of the token that comes next.
//!
//! Attention keeps no weights, so these heads' queries and keys are made a second time, and read back.

use anyhow::Result;
use serde::Deserialize;

use super::network::{Network, Spectrogram};
use crate::compute::{Activation, Backend, Merge, Precision, Weights};
use crate::models::encoder::{Encoder, Layer, Outline, Part, Piece, Scratch, Tile};
use crate::models::files::{Tensors, read_json};
use crate::models::hub::Checkpoint;

/// It bounds what is read back. No published checkpoint names more.
const MAX_HEADS: usize = 24;

/// Each as a layer and a head, if the checkpoint names any.
pub fn named(checkpoint: &Checkpoint) -> Result<Vec<(usize, usize)>> {
    #[derive(Deserialize)]
    struct Generation {
        alignment_heads: Option<Vec<(usize, usize)>>,
    }
    if checkpoint.is_random {
        return Ok(Vec::new());
    }
    Ok(read_json::<Generation>(&checkpoint.file("generation_config.json")?)?.alignment_heads.unwrap_or_default())
}

/// A row of their queries or keys holds each head's in turn.
pub struct AlignmentHeads<B: Backend> {
    pub count: usize,
    pub head_dim: usize,
    /// For each layer that has any, ascending. The outputs for other layers' heads are zero.
    pub queries: Vec<(usize, B::Matrix)>,
    keys: B::Matrix,
    outline: Outline,
}

impl<B: Backend> AlignmentHeads<B> {
    pub fn new(
        b: &mut B,
        network: &Network<B>,
        tensors: &Tensors,
        mut heads: Vec<(usize, usize)>,
        precision: Precision,
    ) -> Result<Self> {
        let (width, shape) = (network.config.d_model, network.config.kv_shape());
        // A distilled checkpoint may still name its teacher's.
        heads.retain(|&(layer, head)| layer < shape.layers && head < shape.heads);
        if heads.is_empty() {
            heads.extend((0..shape.heads).map(|head| (shape.layers * 3 / 4, head)));
        }
        heads.truncate(MAX_HEADS);
        heads.sort_unstable();

        let (head_dim, outputs) = (shape.head_dim, heads.len() * shape.head_dim);
        let zeros = || Weights {
            values: vec![0.0; outputs * width],
            bias: Some(vec![0.0; outputs]),
            inputs: width,
            taps: 1,
            activation: Activation::None,
        };
        let (mut keys, mut queries, mut first) = (zeros(), Vec::new(), 0);
        for own in heads.chunk_by(|a, b| a.0 == b.0) {
            let (layer, mut query) = (own[0].0, zeros());
            for (name, to) in [("q", &mut query), ("k", &mut keys)] {
                let from =
                    tensors.linear(&format!("model.decoder.layers.{layer}.encoder_attn.{name}_proj"), width, width)?;
                for (place, &(_, head)) in (first..).zip(own) {
                    let copy = |from: &[f32], to: &mut [f32], length: usize| {
                        to[place * length..][..length].copy_from_slice(&from[head * length..][..length]);
                    };
                    copy(&from.values, &mut to.values, head_dim * width);
                    if let (Some(from), Some(to)) = (&from.bias, &mut to.bias) {
                        copy(from, to, head_dim);
                    }
                }
            }
            queries.push((layer, b.matrix(&query, precision)));
            first += own.len();
        }
        let usual = network.outline();
        let outputs = usual.outputs.iter().chain(usual.outputs.last()).copied().collect();
        let outline = Outline { outputs, is_read: true, ..*usual };
        Ok(Self { count: heads.len(), head_dim, queries, keys: b.matrix(&keys, precision), outline })
    }
}

/// The network's encoder, with one more output, which is read back: the alignment heads' keys.
pub struct WithKeys<'a, B: Backend>(pub &'a Network<B>, pub &'a AlignmentHeads<B>);

impl<B: Backend> Encoder<B> for WithKeys<'_, B> {
    type Window = Spectrogram;
    type Target = B::Kv;

    fn outline(&self) -> &Outline {
        &self.1.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        self.0.layers()
    }

    fn rows(&self, window: &Spectrogram) -> usize {
        window.rows()
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Spectrogram>], part: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        self.0.stem(b, pieces, part, tile, s);
    }

    fn output(
        &self,
        b: &mut B,
        index: usize,
        pieces: &[Piece<Spectrogram>],
        tile: &mut Tile<B>,
        s: &mut Scratch<B>,
        kv: &mut B::Kv,
    ) {
        if index < self.0.outline().outputs.len() {
            return self.0.output(b, index, pieces, tile, s, kv);
        }
        // Nothing reads `x` again, and unlike the scratch tensors it is of about this size.
        b.linear(&tile.out, &self.1.keys, &mut tile.x, Merge::SET);
        std::mem::swap(&mut tile.out, &mut tile.x);
    }
}
