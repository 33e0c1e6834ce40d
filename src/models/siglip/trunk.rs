//! A SigLIP encoder up to its last norm, which SmolVLM and MiniCPM-o both have.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{Activation, Backend, Merge, Norm, Precision};
use crate::media::Pixels;
use crate::models::encoder::{FLOAT_COST, FeedForward, Layer, Outline, Scratch, SelfAttention, Stack};
use crate::models::files::Tensors;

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

pub struct Trunk<B: Backend> {
    config: Config,
    patches: B::Matrix,
    positions: B::Tensor,
    pub layers: Vec<Layer<B>>,
    pub norm: Norm<B::Tensor>,
}

impl<B: Backend> Trunk<B> {
    pub fn new(b: &mut B, json: &Value, (tensors, prefix): (&Tensors, &str), precision: Precision) -> Result<Self> {
        let config: Config =
            serde_path_to_error::deserialize(&json["vision_config"]).context("cannot understand vision_config")?;
        let Config { hidden_size: width, intermediate_size: hidden, patch_size: patch, image_size, .. } = config;
        let sizes = [width, hidden, patch, image_size, config.num_attention_heads, config.num_hidden_layers];
        let is_in_range = sizes.iter().all(|size| (1..1 << 16).contains(size)) && patch <= image_size;
        ensure!(is_in_range, "vision_config has a size that is out of range");
        ensure!(width.is_multiple_of(config.num_attention_heads), "the tower's width does not divide into its heads");
        let activation = match config.hidden_act.as_str() {
            "gelu_pytorch_tanh" => Activation::GeluTanh,
            "gelu" => Activation::Gelu,
            other => bail!("the tower's activation {other:?} is not supported"),
        };

        let (epsilon, places) = (config.layer_norm_eps, (image_size / patch).pow(2));
        let stack = Stack { tensors, width, hidden, epsilon, activation, precision };
        let name = |part: &str| format!("{prefix}.{part}");
        let mut layer = |index: usize| -> Result<_> {
            let part = |part: &str| name(&format!("encoder.layers.{index}.{part}"));
            Ok((
                SelfAttention::load(b, stack, &part("layer_norm1"), &part("self_attn"))?,
                FeedForward::load(b, stack, &part("layer_norm2"), &part("mlp"))?,
            ))
        };
        let layers = (0..config.num_hidden_layers).map(&mut layer).collect::<Result<_>>()?;
        let patches = tensors.biased(&name("embeddings.patch_embedding"), &[width, 3, patch, patch])?;
        Ok(Self {
            // Faint edges are small differences between large pixel values, which int8 would round away.
            patches: b.matrix(&patches, precision.at_least_f32()),
            positions: b
                .tensor(&tensors.values(&name("embeddings.position_embedding.weight"), &[places, width])?, width),
            norm: tensors.norm(b, &name("post_layernorm"), width, epsilon)?,
            layers,
            config,
        })
    }

    pub fn width(&self) -> usize {
        self.config.hidden_size
    }

    /// In pixels.
    pub fn patch_side(&self) -> usize {
        self.config.patch_size
    }

    /// Of its table of positions, in patches.
    pub fn side(&self) -> usize {
        self.config.image_size / self.config.patch_size
    }

    pub fn patch_values(&self) -> usize {
        3 * self.config.patch_size.pow(2)
    }

    /// For one output after the last layer, which is read back.
    pub fn outline(&self, granule: usize, output_cost: usize) -> Outline {
        Outline {
            width: self.width(),
            hidden: self.config.intermediate_size,
            heads: self.config.num_attention_heads,
            granule,
            stem_cost: 2 * self.patch_values() * self.width() * FLOAT_COST,
            splits_stem: false,
            outputs: vec![self.layers.len() - 1],
            output_cost,
            is_read: true,
            max_windows: usize::MAX,
        }
    }

    /// A picture's whole patches, row by row.
    pub fn patches(&self, Pixels { width, height, rgb, .. }: &Pixels) -> Vec<f32> {
        let (size, width, mut patches) = (self.patch_side(), *width as usize, Vec::with_capacity(rgb.len()));
        let across = width / size;
        for patch in 0..across * (*height as usize / size) {
            let corner = (patch / across * width + patch % across) * size;
            for line in 0..3 * size {
                let first = 3 * (corner + line % size * width) + line / size;
                patches.extend(rgb[first..].iter().step_by(3).take(size).map(|&level| f32::from(level) / 127.5 - 1.0));
            }
        }
        patches
    }

    /// Makes the input of the first layer from the patches in [`Scratch::wide`], and their places in the table.
    pub fn stem(&self, b: &mut B, places: &[u32], x: &mut B::Tensor, s: &mut Scratch<B>) {
        b.linear(&s.wide, &self.patches, x, Merge::SET);
        b.write_indices(places, &mut s.indices);
        b.gather(&self.positions, &s.indices, x, true);
    }
}
