//! The Llama decoder and its descendants: SmolLM2, SmolLM3, Llama 3, Qwen2.5, Qwen3, Qwen3-MoE and Qwen3-VL.

mod chat;
#[cfg(test)]
mod checkpoints;
mod config;
mod decoder;
mod entry;
mod fused_experts;
mod generation_config;
mod rotary;
#[cfg(test)]
mod tests;

use anyhow::Result;
use derive_where::derive_where;

use super::files::Tensors;
use super::hub::Checkpoint;
use super::roles::{self, HiddenStates};
use super::tokens::TokenBatch;
use crate::compute::{Activation, Backend, KvShape, Precision};
pub use chat::{CallStyle, Chat, Detokenizer, FewShot, Message, PromptError, Role};
pub use config::Config;
pub(super) use decoder::{Decoder, Pass};
pub use entry::Entry;
pub use generation_config::GenerationConfig;
pub(super) use rotary::Rotary;

pub struct Llama<B: Backend> {
    pub config: Config,
    embeddings: B::Matrix,
    decoder: Decoder<B>,
    /// `None` when it is tied to the embeddings.
    head: Option<B::Matrix>,
}

#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    tokens: B::Indices,
    pass: Pass<B>,
    /// One row for each of [`TokenBatch::wanted`].
    pub logits: B::Tensor,
    /// For a talker: the rows that are media, and their hidden states.
    media_rows: B::Indices,
    states: B::Tensor,
}

impl<B: Backend> Llama<B> {
    pub fn load(b: &mut B, checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        Self::new(b, Config::read(checkpoint)?, &Tensors::open(checkpoint)?, precision)
    }

    pub fn new(b: &mut B, config: Config, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let decoder = Decoder::load(b, config.clone(), tensors, precision)?;
        let mut table = |name: &str| {
            tensors.joined(b, &[(name.into(), config.vocabulary)], config.width, Activation::None, precision)
        };
        let embeddings = table(&format!("{}.embed_tokens", config.prefix))?;
        Ok(Self { embeddings, decoder, head: config.head.map(table).transpose()?, config })
    }

    pub fn kv_shape(&self) -> KvShape {
        self.config.kv_shape()
    }

    /// Adds the step's tokens to their sequences' pages, and leaves the wanted logits in the scratch.
    pub fn forward(&self, b: &mut B, step: &TokenBatch, kv: &mut B::Kv, s: &mut Scratch<B>) {
        self.forward_with(b, step, &[], kv, s);
    }

    /// The same, with embeddings that are on the device already, and the rows of the step that they stand for.
    pub fn forward_with(
        &self,
        b: &mut B,
        step: &TokenBatch,
        given: &[(&B::Tensor, &B::Indices)],
        kv: &mut B::Kv,
        s: &mut Scratch<B>,
    ) {
        let (Scratch { tokens, pass, logits, media_rows, states }, width) = (s, self.config.width);
        self.decoder.prepare(b, &step.layout, step.positions(), &step.wanted, pass);
        b.write_indices(&step.tokens, tokens);
        b.padded(step.layout.only_decodes() && step.media.is_empty() && given.is_empty(), |b| {
            b.embed(&self.embeddings, tokens, &mut pass.x);
            given.iter().for_each(|(embeddings, rows)| b.scatter(embeddings, rows, &mut pass.x));
            for (first, item, rows) in &step.media {
                let values: Vec<f32> = rows.clone().flat_map(|row| &item.row(row)[..width]).copied().collect();
                b.overwrite(&values, *first, &mut pass.x);
            }
            self.decoder.run(b, kv, pass, |b, layers, x| {
                if self.config.hidden_state_layer == Some(layers) && !step.media.is_empty() {
                    b.write_indices(&Vec::from_iter(step.media_rows().map(|(row, _)| row as u32)), media_rows);
                    b.gather(x, media_rows, states, false);
                    b.begin_read(states);
                }
                self.add_deepstack(b, step, layers, x);
            });
            if !step.wanted.is_empty() {
                let head = self.head.as_ref().unwrap_or(&self.embeddings);
                b.normed_linear(&pass.out, &self.decoder.norm, &mut pass.normed, head, logits);
            }
        });
    }

    /// Adds to the rows of each media item whatever it has for after this many layers.
    fn add_deepstack(&self, b: &mut B, step: &TokenBatch, layers: usize, x: &mut B::Tensor) {
        let width = self.config.width;
        let additions = step.media_rows().filter_map(|(row, values)| Some((row, values.chunks(width).nth(layers)?)));
        let mut additions = additions.peekable();
        if additions.peek().is_none() {
            return;
        }
        // Every other row takes the first, which is zeros.
        let (mut values, mut sources, mut indices) = (vec![0.0; width], vec![0; step.tokens.len()], Default::default());
        for (row, addition) in additions {
            sources[row] = (values.len() / width) as u32;
            values.extend(addition);
        }
        let table = b.tensor(&values, width);
        b.write_indices(&sources, &mut indices);
        b.gather(&table, &indices, x, true);
    }
}

impl<B: Backend> roles::Decoder<B> for Llama<B> {
    type Scratch = Scratch<B>;

    fn kv_shape(&self) -> KvShape {
        self.config.kv_shape()
    }

    fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    fn feeds_talker(&self) -> bool {
        self.config.hidden_state_layer.is_some()
    }

    fn forward<'a>(&self, b: &mut B, batch: &TokenBatch, kv: &mut B::Kv, s: &'a mut Scratch<B>) -> &'a B::Tensor {
        Llama::forward(self, b, batch, kv, s);
        &s.logits
    }

    fn hidden_states(&self, b: &mut B, batch: &TokenBatch, s: &Scratch<B>) -> HiddenStates {
        let mut values = Vec::new();
        if self.config.hidden_state_layer.is_some() && !batch.media.is_empty() {
            b.finish_read(&s.states, &mut values);
        }
        batch.media_rows().zip(values.chunks(self.config.width)).map(|((row, _), state)| (row, state.into())).collect()
    }
}
