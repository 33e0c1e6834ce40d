//! Kokoro-82M, which is a StyleTTS 2 model (Li et al., <https://arxiv.org/abs/2306.07691>), from its ONNX export.
//!
//! The talker gives each frame of a clause a token, a pitch and an energy. The [`Vocoder`] turns a whole clause of them
//! into sound. All the voices share one set of weights.

mod builder;
mod decoder;
mod entry;
mod graph;
mod lstm;
mod op;
mod phonemes;
mod predictor;
mod program;
mod signal;
mod talker;
#[cfg(test)]
mod tests;
pub mod untrained;
mod vocoder;
mod voices;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::files::read_json;
use super::hub::Checkpoint;
use crate::compute::{Backend, Precision};
use builder::Builder;
use decoder::Decoder;
pub use entry::Entry;
use graph::Graph;
use predictor::{Predictor, SYMBOLS};
use program::Pass;
use vocoder::Vocoder;
use voices::Speaker;

const SAMPLE_RATE: u32 = 24_000;
const WEIGHTS: &str = "onnx/model.onnx";
const VOCABULARY: &str = "tokenizer.json";

/// The export's `config.json` gives none of these.
#[derive(Clone, Copy)]
struct Sizes {
    /// Of the predictor's style, and of the decoder's.
    style: usize,
    embedding: usize,
    albert: usize,
    heads: usize,
    feed_forward: usize,
    layers: usize,
    hidden: usize,
    decoder: usize,
    narrow_text: usize,
    strides: [usize; 2],
    /// Of each stage's residual blocks.
    taps: [usize; 3],
}

const PUBLISHED: Sizes = Sizes {
    style: 128,
    embedding: 128,
    albert: 768,
    heads: 12,
    feed_forward: 2048,
    layers: 12,
    hidden: 512,
    decoder: 1024,
    narrow_text: 64,
    strides: [10, 6],
    taps: [3, 7, 11],
};

pub struct Kokoro<B: Backend> {
    vocabulary: HashMap<char, usize>,
    speakers: Vec<Speaker>,
    predictor: Predictor<B>,
    decoder: Decoder<B>,
}

/// What the talker makes of a clause.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frames {
    /// A row for each token.
    text: Vec<f32>,
    /// The token of each frame.
    tokens: Vec<usize>,
    /// The pitch in hertz and the energy, twice for each frame.
    curves: Vec<[f32; 2]>,
    /// The decoder's.
    style: Vec<f32>,
    /// The punctuation that it ends with.
    mark: Option<char>,
}

impl<B: Backend> Kokoro<B> {
    /// With random weights, no file is read.
    fn load(b: &mut B, checkpoint: &Checkpoint, voices: &[String], precision: Precision) -> Result<Self> {
        if checkpoint.is_random {
            return Self::untrained(b, &PUBLISHED, voices, precision);
        }
        let speaker = |voice: &String| {
            let speaker = Speaker::load(checkpoint, voice, 2 * PUBLISHED.style);
            speaker.with_context(|| format!("cannot load the voice {voice:?}"))
        };
        let (speakers, vocabulary) = (voices.iter().map(speaker).collect::<Result<_>>()?, vocabulary(checkpoint)?);
        let graph = Graph::read(&checkpoint.file(WEIGHTS)?)?;
        Self::new(&mut Builder::new(b, &graph, &PUBLISHED, precision), vocabulary, speakers)
    }

    fn new(net: &mut Builder<B>, vocabulary: HashMap<char, usize>, speakers: Vec<Speaker>) -> Result<Self> {
        Ok(Self { vocabulary, speakers, predictor: Predictor::load(net)?, decoder: Decoder::load(net)? })
    }

    fn decoder_pass(&self, frames: &Frames) -> Pass<B> {
        self.decoder.pass(frames, signal::spectrogram(&self.decoder.excitation.sound(&frames.pitch(), 1.0)))
    }
}

impl Frames {
    fn pitch(&self) -> Vec<f32> {
        self.curves.iter().map(|[pitch, _]| *pitch).collect()
    }
}

fn vocabulary(checkpoint: &Checkpoint) -> Result<HashMap<char, usize>> {
    let mut tokenizer: Value = read_json(&checkpoint.file(VOCABULARY)?)?;
    let letters = tokenizer.pointer_mut("/model/vocab").map(Value::take).unwrap_or_default();
    let letters: HashMap<char, usize> =
        serde_json::from_value(letters).with_context(|| format!("its {VOCABULARY} has no vocabulary of letters"))?;
    ensure!(letters.values().all(|id| *id < SYMBOLS), "its {VOCABULARY} does not fit its weights");
    Ok(letters)
}
