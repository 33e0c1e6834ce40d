//! The text encoder: from phonemes to the Gaussian that each one's frames are drawn from.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Scratch;
use super::graph::Graph;
use crate::compute::{Activation, Backend, KvShape, Merge, Norm, Precision};
use crate::models::tts::layer::Layer;

pub struct TextEncoder<B: Backend> {
    pub symbols: usize,
    pub width: usize,
    /// The channels of a frame.
    pub latent: usize,
    embeddings: B::Tensor,
    pub kv_shape: KvShape,
    blocks: Vec<Block<B>>,
    stats: Layer<B>,
}

struct Block<B: Backend> {
    qkv: Layer<B>,
    relative: [B::Tensor; 2],
    out: Layer<B>,
    up: Layer<B>,
    down: Layer<B>,
    norms: [Norm<B::Tensor>; 2],
}

impl<B: Backend> TextEncoder<B> {
    pub fn load(b: &mut B, precision: Precision, graph: &Graph) -> Result<Self> {
        let (mut embeddings, [symbols, width]) = graph.weight("enc_p.emb")?;
        embeddings.iter_mut().for_each(|value| *value *= (width as f32).sqrt());
        let (_, [_, _, head_dim]) = graph.tensor("enc_p.encoder.attn_layers.0.emb_rel_k")?;
        ensure!(width.is_multiple_of(head_dim), "its text encoder does not divide into heads");
        let count = graph.count(|index| format!("enc_p.encoder.attn_layers.{index}.conv_q"));
        let blocks =
            (0..count).map(|index| Block::load(b, precision, graph, index, width, head_dim)).collect::<Result<_>>()?;
        let stats = graph.linear("enc_p.proj", width, None)?;
        ensure!(stats.outputs().is_multiple_of(4), "its latent channels do not divide in two");
        Ok(Self {
            symbols,
            width,
            latent: stats.outputs() / 2,
            embeddings: b.tensor(&embeddings, width),
            kv_shape: KvShape { layers: 1, heads: width / head_dim, head_dim },
            blocks,
            stats: Layer::linear(b, precision, stats),
        })
    }

    pub fn layers(&self) -> usize {
        self.blocks.len()
    }

    /// For one id, not counting attention.
    pub fn layer_flops(&self) -> usize {
        self.blocks.first().map_or(0, |block| block.qkv.flops + block.out.flops + block.up.flops + block.down.flops)
    }

    pub fn embed(&self, b: &mut B, ids: &[u32], s: &mut Scratch<B>) {
        b.write_indices(ids, &mut s.indices);
        b.gather(&self.embeddings, &s.indices, &mut s.x, false);
    }

    /// Passes the hidden states in `s.x`, those of clauses with these `lengths`, through some of its layers.
    pub fn encode(&self, b: &mut B, lengths: &[usize], layers: Range<usize>, s: &mut Scratch<B>) {
        s.attention.lay_out(b, self.kv_shape, lengths);
        let (x, [wide, narrow, ..]) = (&mut s.x, &mut s.tensors);
        for block in &self.blocks[layers] {
            block.qkv.apply(b, x, lengths, wide, Merge::SET);
            s.attention.attend(b, self.kv_shape, wide, Some((&block.relative[0], &block.relative[1])), narrow);
            block.out.apply(b, narrow, lengths, wide, Merge::plus(x));
            b.norm(wide, &block.norms[0], Activation::None, x, false);
            block.up.apply(b, x, lengths, wide, Merge::SET);
            block.down.apply(b, wide, lengths, narrow, Merge::plus(x));
            b.norm(narrow, &block.norms[1], Activation::None, x, false);
        }
    }

    /// The means and log-deviations for each row of hidden states.
    pub fn gaussians(&self, b: &mut B, hidden: &B::Tensor, out: &mut B::Tensor) {
        b.linear(hidden, &self.stats.matrix, out, Merge::SET);
    }
}

impl<B: Backend> Block<B> {
    fn load(
        b: &mut B,
        precision: Precision,
        graph: &Graph,
        index: usize,
        width: usize,
        head_dim: usize,
    ) -> Result<Self> {
        let part = |name| graph.linear(&format!("enc_p.encoder.attn_layers.{index}.conv_{name}"), width, Some(width));
        let mut relative = |name: &str| {
            let name = format!("enc_p.encoder.attn_layers.{index}.emb_rel_{name}");
            let (values, [tables, distances, dim]) = graph.tensor(&name)?;
            ensure!(tables == 1 && distances % 2 == 1 && dim == head_dim, "{name} does not fit its layer");
            Ok(b.tensor(&values, dim))
        };
        let relative = [relative("k")?, relative("v")?];
        let up = graph.conv(&format!("enc_p.encoder.ffn_layers.{index}.conv_1"), width, None)?;
        let down =
            graph.conv(&format!("enc_p.encoder.ffn_layers.{index}.conv_2"), up.weights.outputs(), Some(width))?;
        let mut norm = |which: u8| graph.norm(b, &format!("enc_p.encoder.norm_layers_{which}.{index}"), width);
        Ok(Self {
            norms: [norm(1)?, norm(2)?],
            qkv: Layer::linear(b, precision, part("q")?.stack(part("k")?).stack(part("v")?)),
            relative,
            out: Layer::linear(b, precision, part("o")?),
            up: Layer::new(b, precision, up, Activation::Relu),
            down: Layer::new(b, precision, down, Activation::None),
        })
    }
}
