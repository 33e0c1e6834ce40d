//! Kyutai's transformer, with rotary positions and a sliding window. Mimi has two, and Moshi is a third.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::compute::{Activation, Backend, HeadPreparation, KvShape, Precision, Shape, Weights};
use crate::models::files::Tensors;
use crate::models::llama::Rotary;
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Cache, Context, Scratch};

/// Whose names a checkpoint's tensors have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Names {
    Kyutai,
    Transformers,
}

/// The defaults are Mimi's.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub d_model: usize,
    pub num_heads: usize,
    pub num_layers: usize,
    pub dim_feedforward: usize,
    pub context: usize,
    pub max_period: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { d_model: 512, num_heads: 8, num_layers: 8, dim_feedforward: 2048, context: 250, max_period: 1e4 }
    }
}

impl Config {
    pub fn shape(&self) -> Result<KvShape> {
        let Self { d_model: width, num_heads: heads, num_layers: layers, .. } = *self;
        ensure_in_range("transformer", &[width, heads, layers, self.dim_feedforward, self.context])?;
        ensure!(width.is_multiple_of(2 * heads), "a width of {width} does not divide into {heads} rotary heads");
        Ok(KvShape { layers, heads, head_dim: width / heads })
    }
}

pub struct Transformer<B: Backend> {
    /// Attention, and a feed-forward.
    layers: Vec<[Block<B>; 2]>,
    shape: KvShape,
    rotary: Rotary,
    pub window: usize,
}

pub struct Memory<B: Backend> {
    pub cache: Cache<B>,
    batch: B::Batch,
    angles: B::Tensor,
    scratch: Scratch<B>,
}

/// Kyutai rotates neighbouring columns. With the even ones first in each head of the queries and keys, it is the usual
/// rotation of one half against the other.
pub fn split_pairs(mut qkv: Weights, head_dim: usize) -> Weights {
    let width = qkv.inputs;
    for head in qkv.values.chunks_mut(head_dim * width).take(2 * width / head_dim) {
        let halves = (0..2).flat_map(|parity| head.chunks(width).skip(parity).step_by(2));
        let reordered = Vec::from_iter(halves.flatten().copied());
        head.copy_from_slice(&reordered);
    }
    qkv
}

impl<B: Backend> Transformer<B> {
    pub fn new(config: &Config, layer: impl FnMut(usize) -> Result<[Block<B>; 2]>) -> Result<Self> {
        let shape = config.shape()?;
        let rotary = Rotary::new(shape.head_dim, config.max_period, &Value::Null)?;
        Ok(Self { layers: (0..shape.layers).map(layer).collect::<Result<_>>()?, shape, rotary, window: config.context })
    }

    /// With layer norms, GELU and layer scales.
    pub fn of_codec(
        b: &mut B,
        config: &Config,
        (tensors, names): (&Tensors, Names),
        side: &str,
        precision: Precision,
    ) -> Result<Self> {
        let (width, hidden, head_dim) = (config.d_model, config.dim_feedforward, config.shape()?.head_dim);
        let (layers, [norm1, out, scale1, norm2, up, down, scale2]) = match names {
            Names::Kyutai => (
                "transformer.layers",
                ["norm1", "self_attn.out_proj", "layer_scale_1", "norm2", "linear1", "linear2", "layer_scale_2"],
            ),
            Names::Transformers => (
                "layers",
                [
                    "input_layernorm",
                    "self_attn.o_proj",
                    "self_attn_layer_scale",
                    "post_attention_layernorm",
                    "mlp.fc1",
                    "mlp.fc2",
                    "mlp_layer_scale",
                ],
            ),
        };
        Self::new(config, |index| {
            let name = |part: &str| format!("{side}_transformer.{layers}.{index}.{part}");
            let own = |letter: &str| tensors.unbiased(&name(&format!("self_attn.{letter}_proj")), &[width, width]);
            let qkv = tensors.matrix(b, &name("qkv"), precision, || match names {
                Names::Kyutai => {
                    let all = tensors.part(&name("self_attn.in_proj_weight"), [3 * width, width], 0..3 * width)?;
                    Ok(split_pairs(all, head_dim))
                }
                Names::Transformers => Ok(own("q")?.stack(own("k")?).stack(own("v")?)),
            })?;
            let widen = || Ok(tensors.unbiased(&name(up), &[hidden, width])?.with(Activation::Gelu));
            let widen = tensors.matrix(b, &name(up), precision, widen)?;
            let mut block = |norm: &str, first, last: &str, scale: &str, inputs: usize| {
                let last = tensors.matrix(b, &name(last), precision, || {
                    let scales = tensors.values(&format!("{}.scale", name(scale)), &[width])?;
                    Ok(tensors.unbiased(&name(last), &[width, inputs])?.scaled(&scales))
                })?;
                anyhow::Ok(Block::new(tensors.norm(b, &name(norm), width, 1e-5)?, first, last))
            };
            Ok([block(norm1, qkv, out, scale1, width)?, block(norm2, widen, down, scale2, hidden)?])
        })
    }

    pub fn shape(&self) -> KvShape {
        self.shape
    }

    /// For this many sequences, each of which may get `rows` in a step once its window is full.
    pub fn memory(&self, b: &mut B, sequences: usize, rows: usize) -> Memory<B> {
        let cache = Cache::new(b, self.shape, sequences, self.window + rows);
        Memory { cache, batch: Default::default(), angles: Default::default(), scratch: Default::default() }
    }

    /// `x` has the same number of rows for each context.
    pub fn run(&self, b: &mut B, x: &mut B::Tensor, contexts: &mut [&mut Context], memory: &mut Memory<B>) {
        let Memory { cache, batch, angles, scratch } = memory;
        cache.extend(b, contexts, x.rows() / contexts.len(), self.window - 1);
        cache.write_batch(b, Some(self.window), batch);
        cache.write_angles(b, contexts, &self.rotary, angles);
        let preparation = HeadPreparation { norm: None, rotary: Some(&*angles) };
        for (index, [attention, feed_forward]) in self.layers.iter().enumerate() {
            attention.attend(b, x, ([index, self.shape.heads], &preparation), (batch, &mut cache.kv), scratch);
            feed_forward.feed_forward(b, x, scratch);
        }
    }
}
