//! SmolVLM's vision tower, a SigLIP encoder, and the connector that makes its patches into the thinker's tokens.

mod entry;
#[cfg(test)]
pub(super) mod tests;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::embeddings::Embeddings;
use super::encoder::{
    Embedder, Encoder, FLOAT_COST, FeedForward, Layer, MediaEncoder, Outline, Part, Piece, Scratch, SelfAttention,
    Stack, Tile,
};
use super::error::ModelError;
use super::files::Tensors;
use super::roles::VisionEncoder;
use crate::compute::{Activation, Backend, Merge, Norm, Precision, Shape, Weights};
use crate::media::{Framing, Pixels};
pub use entry::Entry;

pub type Siglip<B> = MediaEncoder<Tower<B>>;

/// The defaults are those of `SmolVLMVisionConfig` in transformers.
#[derive(Deserialize)]
#[serde(default)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    image_size: usize,
    patch_size: usize,
    hidden_act: String,
    layer_norm_eps: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hidden_size: 1152,
            intermediate_size: 3072,
            num_hidden_layers: 12,
            num_attention_heads: 16,
            image_size: 224,
            patch_size: 32,
            hidden_act: "gelu_pytorch_tanh".into(),
            layer_norm_eps: 1e-6,
        }
    }
}

pub struct Tower<B: Backend> {
    config: Config,
    outline: Outline,
    /// Squares of this many patches a side become one token.
    scale: usize,
    patches: B::Matrix,
    positions: B::Tensor,
    layers: Vec<Layer<B>>,
    norm: Norm<B::Tensor>,
    connector: B::Matrix,
}

impl<B: Backend> Siglip<B> {
    /// `token_width` is the thinker's.
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision, token_width: usize) -> Result<Self> {
        let config: Config =
            serde_path_to_error::deserialize(&json["vision_config"]).context("cannot understand vision_config")?;
        let Config { hidden_size: width, intermediate_size: hidden, patch_size: patch, image_size, .. } = config;
        let scale = json["scale_factor"].as_u64().unwrap_or(2) as usize;
        let sizes = [width, hidden, patch, image_size, scale, config.num_attention_heads, config.num_hidden_layers];
        ensure!(sizes.iter().all(|size| (1..1 << 16).contains(size)), "vision_config has a size that is out of range");
        ensure!(width.is_multiple_of(config.num_attention_heads), "the tower's width does not divide into its heads");
        let side = image_size / patch;
        ensure!(side > 0 && side.is_multiple_of(scale), "{side} patches do not divide into squares of {scale}");
        let activation = match config.hidden_act.as_str() {
            "gelu_pytorch_tanh" => Activation::GeluTanh,
            "gelu" => Activation::Gelu,
            other => bail!("the tower's activation {other:?} is not supported"),
        };

        let epsilon = config.layer_norm_eps;
        let stack = Stack { tensors, width, hidden, epsilon, activation, precision };
        let name = |part: &str| format!("model.vision_model.{part}");
        let mut layer = |index: usize| -> Result<_> {
            let part = |part: &str| name(&format!("encoder.layers.{index}.{part}"));
            Ok((
                SelfAttention::load(b, stack, &part("layer_norm1"), &part("self_attn"))?,
                FeedForward::load(b, stack, &part("layer_norm2"), &part("mlp"))?,
            ))
        };
        let layers: Vec<_> = (0..config.num_hidden_layers).map(&mut layer).collect::<Result<_>>()?;
        let patches = Weights {
            values: tensors.values(&name("embeddings.patch_embedding.weight"), &[width, 3, patch, patch])?,
            bias: Some(tensors.values(&name("embeddings.patch_embedding.bias"), &[width])?),
            inputs: 3 * patch * patch,
            taps: 1,
            activation: Activation::None,
        };
        let positions = tensors.values(&name("embeddings.position_embedding.weight"), &[side * side, width])?;
        let connector = [("model.connector.modality_projection.proj".into(), token_width)];
        Ok(Self(Tower {
            outline: Outline {
                width,
                hidden,
                heads: config.num_attention_heads,
                // A row of tokens.
                granule: side * scale,
                stem_cost: 2 * patches.inputs * width * FLOAT_COST,
                splits_stem: false,
                outputs: vec![layers.len() - 1],
                output_cost: 2 * width * token_width,
                is_read: true,
                max_windows: usize::MAX,
            },
            // Faint edges are small differences between large pixel values, which int8 would round away.
            patches: b.matrix(&patches, precision.at_least_f32()),
            positions: b.tensor(&positions, width),
            norm: tensors.norm(b, &name("post_layernorm"), width, epsilon)?,
            connector: tensors.joined(b, &connector, width * scale * scale, Activation::None, precision)?,
            layers,
            config,
            scale,
        }))
    }
}

impl<B: Backend> VisionEncoder<B> for Siglip<B> {
    fn framing(&self) -> Framing {
        Framing::Square(self.0.config.image_size as u32)
    }

    fn tokens(&self) -> usize {
        self.0.tokens()
    }
}

impl<B: Backend> Tower<B> {
    /// In patches.
    fn side(&self) -> usize {
        self.config.image_size / self.config.patch_size
    }

    fn tokens(&self) -> usize {
        (self.side() / self.scale).pow(2)
    }

    fn patch_values(&self) -> usize {
        3 * self.config.patch_size.pow(2)
    }
}

impl<B: Backend> Embedder<B> for Tower<B> {
    type Input = Pixels;

    fn windows(&self, Pixels { width, height, rgb }: &Pixels) -> Result<Vec<Vec<f32>>, ModelError> {
        let (side, size, pixels) = (self.side(), self.config.patch_size, self.config.image_size);
        if width != height || rgb.len() != 3 * pixels * pixels {
            return Err(ModelError::Prompt(format!("a picture of {width} by {height} does not suit the vision tower")));
        }
        let mut patches = Vec::with_capacity(rgb.len());
        for patch in 0..side * side {
            let corner = (patch / side * pixels + patch % side) * size;
            for line in 0..3 * size {
                let first = 3 * (corner + line % size * pixels) + line / size;
                patches.extend(rgb[first..].iter().step_by(3).take(size).map(|&level| f32::from(level) / 127.5 - 1.0));
            }
        }
        Ok(vec![patches])
    }

    fn embeddings(&self, _: &Vec<f32>, values: Vec<f32>) -> Embeddings {
        Embeddings::new(values, self.tokens())
    }
}

impl<B: Backend> Encoder<B> for Tower<B> {
    /// A picture's patches, row by row.
    type Window = Vec<f32>;
    type Target = ();

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn layers(&self) -> &[Layer<B>] {
        &self.layers
    }

    fn rows(&self, _: &Vec<f32>) -> usize {
        self.side().pow(2)
    }

    fn stem(&self, b: &mut B, pieces: &[Piece<Vec<f32>>], _: Part, tile: &mut Tile<B>, s: &mut Scratch<B>) {
        Piece::upload(b, pieces, |patches| patches, self.patch_values(), &mut s.wide);
        b.linear(&s.wide, &self.patches, &mut tile.x, Merge::SET);
        let places: Vec<u32> = pieces.iter().flat_map(|piece| piece.rows.clone()).map(|row| row as u32).collect();
        b.write_indices(&places, &mut s.indices);
        b.gather(&self.positions, &s.indices, &mut tile.x, true);
    }

    fn output(&self, b: &mut B, _: usize, _: &[Piece<Vec<f32>>], tile: &mut Tile<B>, s: &mut Scratch<B>, (): &mut ()) {
        let (side, scale) = (self.side() as u32, self.scale as u32);
        // Puts each token's patches side by side.
        let mut order: Vec<u32> = (0..tile.x.rows() as u32).collect();
        order.sort_by_key(|patch| (patch / side / scale, patch % side / scale));
        b.write_indices(&order, &mut s.indices);
        b.norm(&tile.x, &self.norm, Activation::None, &mut s.normed, false);
        b.gather(&s.normed, &s.indices, &mut s.wide, false);
        s.wide.reshape(self.config.hidden_size * self.scale * self.scale);
        b.linear(&s.wide, &self.connector, &mut tile.out, Merge::SET);
    }
}
