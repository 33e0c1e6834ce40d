//! Piper's voices, which are VITS models (Kim et al., <https://arxiv.org/abs/2106.06103>).
//!
//! The [`Talker`] turns text into frames, a clause at a time. The [`Vocoder`] turns any run of those frames into sound.

mod card;
mod duration;
mod entry;
mod flow;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod graph;
mod hifigan;
mod onnx;
mod synthesis;
mod talker;
#[cfg(test)]
mod tests;
mod text;
mod untrained;
mod vocoder;
mod voices;

use anyhow::{Result, ensure};
use derive_where::derive_where;

use super::hub::Checkpoint;
use super::tts::{self, SelfAttention};
use crate::compute::{Backend, Precision};
use card::Card;
pub use card::{Files, public_name};
use duration::DurationPredictor;
pub use entry::Entry;
use flow::Coupling;
use graph::Graph;
use hifigan::HifiGan;
use talker::Talker;
use text::TextEncoder;
use vocoder::Vocoder;
use voices::{Voices, load_voices};

/// About 10 ms on two cores. On a shared device a step takes no more, unless one layer or one chunk does.
const SHARED_STEP_FLOPS: usize = 2_000_000_000;

pub struct Vits<B: Backend> {
    card: Card,
    text: TextEncoder<B>,
    durations: DurationPredictor<B>,
    couplings: Vec<Coupling<B>>,
    hifigan: HifiGan<B>,
}

type Codes = tts::Codes<Vec<f32>>;

/// One worker's memory. It holds nothing from one step to the next.
#[derive_where(Default)]
pub struct Scratch<B: Backend> {
    /// The stacked rows that a pass works on.
    x: B::Tensor,
    tensors: [B::Tensor; 6],
    indices: B::Indices,
    attention: SelfAttention<B>,
    /// Rows on their way to or from the device.
    host: Vec<f32>,
}

impl<B: Backend> Scratch<B> {
    /// Stacks the parts in `x`, with one copy to the device.
    fn upload<'a>(&mut self, b: &mut B, parts: impl Iterator<Item = &'a [f32]>, cols: usize) {
        self.host.clear();
        parts.for_each(|part| self.host.extend_from_slice(part));
        b.write(&self.host, cols, &mut self.x);
    }
}

impl<B: Backend> Vits<B> {
    /// `voice` is a Piper name such as `en_US-ljspeech-medium`, or the path of an `.onnx` file in the checkpoint.
    /// `#` and a speaker's name or number may follow.
    pub fn load(b: &mut B, checkpoint: &Checkpoint, voice: &str, precision: Precision) -> Result<Self> {
        let Files { card, weights, speaker } = Files::find(checkpoint, voice)?;
        let mut graph = onnx::layers(super::onnx::read(&weights)?);
        graph.speak_as(speaker)?;
        Self::new(b, card, &graph, precision)
    }

    fn new(b: &mut B, card: Card, graph: &Graph, precision: Precision) -> Result<Self> {
        let text = TextEncoder::load(b, precision, graph)?;
        let known = |id: &u32| (*id as usize) < text.symbols;
        ensure!(card.phoneme_id_map.values().flatten().all(known), "its phoneme ids do not fit its weights");
        let has_marks =
            ["^", "_", "$"].iter().all(|mark| card.phoneme_id_map.get(*mark).is_some_and(|id| id.len() == 1));
        ensure!(has_marks, "its phoneme_id_map lacks one of ^, _ and $");
        Ok(Self {
            durations: DurationPredictor::load(b, precision, graph, text.width)?,
            couplings: flow::load(b, precision, graph, text.latent)?,
            hifigan: HifiGan::load(b, precision, graph, text.latent)?,
            text,
            card,
        })
    }

    pub fn sample_rate(&self) -> u32 {
        self.card.audio.sample_rate
    }

    /// Samples to a frame.
    pub fn hop(&self) -> usize {
        self.hifigan.hop()
    }
}
