//! The coupling layers that turn frames drawn from the text's Gaussians into the vocoder's input.

use anyhow::{Result, ensure};

use super::Scratch;
use super::graph::Graph;
use crate::compute::{Activation, Backend, Merge, Precision};
use crate::models::tts::layer::{Layer, spread_inputs, spread_outputs};

/// Subtracts from one half of the channels what a WaveNet makes of the other half.
pub struct Coupling<B: Backend> {
    pre: Layer<B>,
    blocks: Vec<Block<B>>,
    post: Layer<B>,
}

struct Block<B: Backend> {
    gate: Layer<B>,
    /// The last block has none.
    residual: Option<Layer<B>>,
    skip: Layer<B>,
}

/// In the order that inference runs them.
pub fn load<B: Backend>(b: &mut B, precision: Precision, graph: &Graph, channels: usize) -> Result<Vec<Coupling<B>>> {
    let count = graph.count(|index| format!("flow.flows.{}.pre", 2 * index));
    ensure!(count > 0 && count.is_multiple_of(2), "its flow has {count} couplings, and must have an even number");
    let coupling =
        |index| Coupling::load(b, precision, graph, &format!("flow.flows.{}", 2 * index), channels, index % 2 == 1);
    (0..count).rev().map(coupling).collect()
}

impl<B: Backend> Coupling<B> {
    /// The model reverses the channels before each coupling. Here they stay put, and every other coupling has its
    /// weights `flipped`.
    fn load(
        b: &mut B,
        precision: Precision,
        graph: &Graph,
        name: &str,
        channels: usize,
        flipped: bool,
    ) -> Result<Self> {
        let half = channels / 2;
        let seen_as = |channel: usize| if flipped { channels - 1 - channel } else { channel };
        let pre = graph.linear(&format!("{name}.pre"), half, None)?;
        let width = pre.outputs();
        let post = graph.linear(&format!("{name}.post"), width, Some(half))?;
        let count = graph.count(|index| format!("{name}.enc.in_layers.{index}"));
        ensure!(count > 0, "{name} has no layers");
        let block = |index: usize| {
            let gate = graph.conv(&format!("{name}.enc.in_layers.{index}"), width, Some(2 * width))?;
            let skip_start = if index + 1 < count { width } else { 0 };
            let both = graph.linear(&format!("{name}.enc.res_skip_layers.{index}"), width, Some(skip_start + width))?;
            let mut part =
                |start: usize| Layer::linear(b, precision, spread_outputs(&both, width, |c| Some((start + c, 1.0))));
            let (residual, skip) = ((skip_start > 0).then(|| part(0)), part(skip_start));
            Ok(Block { gate: Layer::new(b, precision, gate, Activation::TanhSigmoid), residual, skip })
        };
        Ok(Self {
            blocks: (0..count).map(block).collect::<Result<_>>()?,
            pre: Layer::linear(b, precision, spread_inputs(&pre, channels, |c| Some(seen_as(c)).filter(|&c| c < half))),
            post: Layer::linear(
                b,
                precision,
                spread_outputs(&post, channels, |c| Some((seen_as(c).checked_sub(half)?, -1.0))),
            ),
        })
    }

    /// For one frame.
    pub fn flops(&self) -> usize {
        let layers = self.blocks.iter().flat_map(|block| block.residual.iter().chain([&block.gate, &block.skip]));
        layers.chain([&self.pre, &self.post]).map(|layer| layer.flops).sum()
    }

    /// Changes the frames in `s.x`, those of clauses with these `lengths`.
    pub fn invert(&self, b: &mut B, lengths: &[usize], s: &mut Scratch<B>) {
        let (frames, [x, gated, sum, ..]) = (&mut s.x, &mut s.tensors);
        self.pre.apply(b, frames, lengths, x, Merge::SET);
        for (index, block) in self.blocks.iter().enumerate() {
            block.gate.apply(b, x, lengths, gated, Merge::SET);
            block.skip.apply(b, gated, lengths, sum, Merge { accumulate: index > 0, skip: None });
            if let Some(residual) = &block.residual {
                residual.apply(b, gated, lengths, x, Merge::ADD);
            }
        }
        self.post.apply(b, sum, lengths, frames, Merge::ADD);
    }
}
