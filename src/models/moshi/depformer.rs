//! The small transformer that draws a frame's codes one after another. Each step has matrices of its own.

use anyhow::Result;

use super::config::Config;
use super::network::{layer, table};
use crate::compute::{Backend, HeadPreparation, KvShape, Layout, Merge, PageTable, Precision};
use crate::models::files::Tensors;
use crate::models::transformer::{Block, Scratch};

pub struct Depformer<B: Backend> {
    steps: Vec<Step<B>>,
    shape: KvShape,
}

struct Step<B: Backend> {
    /// Of the token before, which for the first step is the text.
    table: B::Tensor,
    from_hidden: B::Matrix,
    layers: Vec<[Block<B>; 2]>,
    head: B::Matrix,
}

pub struct Memory<B: Backend> {
    /// A page for each row of a step.
    kv: B::Kv,
    batch: B::Batch,
    x: B::Tensor,
    scratch: Scratch<B>,
    /// Those of each step.
    pub codes: Vec<B::Indices>,
}

impl<B: Backend> Depformer<B> {
    pub fn new(b: &mut B, config: &Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let own = config.depformer();
        let (shape, width) = (own.shape()?, own.d_model);
        let step = |step: usize| {
            let layers = (0..shape.layers).map(|index| {
                layer(b, &own, (tensors, &format!("depformer.layers.{index}")), Some([step, config.dep_q]), precision)
            });
            let layers = layers.collect::<Result<_>>()?;
            let mut linear = |name: String, shape: [usize; 2]| {
                tensors.matrix(b, &name, precision, || tensors.unbiased(&name, &shape))
            };
            let from_hidden = linear(format!("depformer_in.{step}"), [width, config.dim])?;
            let head = linear(format!("linears.{step}"), [config.card, width])?;
            let table = match step {
                0 => table(b, tensors, "depformer_text_emb", [config.text_card, width])?,
                _ => table(b, tensors, &format!("depformer_emb.{}", step - 1), [config.card, width])?,
            };
            Ok(Step { table, from_hidden, layers, head })
        };
        Ok(Self { steps: (0..config.spoken()).map(step).collect::<Result<_>>()?, shape })
    }

    pub fn memory(&self, b: &mut B, rows: usize) -> Memory<B> {
        let codes = self.steps.iter().map(|_| Default::default()).collect();
        let (batch, x, scratch) = Default::default();
        Memory { kv: b.kv(self.shape, rows), batch, x, scratch, codes }
    }

    /// It takes a round of the sampler for each step, from `first_round` on.
    pub fn run(
        &self,
        b: &mut B,
        (hidden, text, rows): (&B::Tensor, &B::Indices, usize),
        (sampler, first_round): (&mut B::Sampler, usize),
        memory: &mut Memory<B>,
    ) {
        let (Memory { kv, batch, x, scratch, codes }, mut layout) = (memory, Layout::default());
        for (index, step) in self.steps.iter().enumerate() {
            layout.clear();
            (0..rows).for_each(|row| layout.push(1, &PageTable::contiguous(row, index + 1)));
            b.write_batch(&layout, batch);
            b.gather(&step.table, codes[..index].last().unwrap_or(text), x, false);
            b.linear(hidden, &step.from_hidden, x, Merge::ADD);
            for (layer, [attention, feed_forward]) in step.layers.iter().enumerate() {
                attention.attend(b, x, ([layer, self.shape.heads], &HeadPreparation::NONE), (batch, kv), scratch);
                feed_forward.feed_forward(b, x, scratch);
            }
            b.linear(x, &step.head, &mut scratch.wide, Merge::SET);
            b.draw(&scratch.wide, sampler, first_round + index, 0, &mut codes[index]);
        }
    }
}
