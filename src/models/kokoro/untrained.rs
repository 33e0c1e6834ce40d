//! Kokoro with random weights.

use anyhow::Result;

use super::builder::Builder;
use super::graph::Graph;
use super::predictor::SYMBOLS;
use super::voices::Speaker;
use super::{Kokoro, Sizes};
use crate::compute::{Backend, Precision};
use crate::models::files::random_values;
use crate::models::trial::Trial;

pub(super) const TINY: Sizes = Sizes {
    style: 6,
    embedding: 10,
    albert: 24,
    heads: 2,
    feed_forward: 20,
    layers: 2,
    hidden: 28,
    decoder: 18,
    narrow_text: 3,
    strides: [2, 2],
    taps: [1, 3, 3],
};

/// Every token lasts close to two frames, so that rounding cannot change a clause's length. The pitch is a voice's, and
/// the sound is quiet.
fn values(name: &str, shape: &[usize]) -> Vec<f32> {
    let (middle, size) = match name {
        _ if name.ends_with("duration_proj/linear_layer/MatMul#1") => (0.0, 0.05),
        _ if name.ends_with("duration_proj.linear_layer.bias") => (-3.2, 0.0),
        _ if name.ends_with("F0_proj/Conv#2") => (150.0, 0.0),
        _ if name.ends_with("F0_conv/Conv#1") => (0.0, 0.01),
        _ if name.ends_with("conv_post/Conv#1") || name.contains("noise_convs") => (0.0, 0.1),
        _ if name.ends_with("conv_post/Conv#2") => (-2.0, 1.0),
        _ if name.contains("LSTM") && shape.len() == 3 => (0.0, (shape[1] as f32).sqrt()),
        _ if name.contains(".alpha") || name.ends_with("LayerNormalization#1") => (1.0, 1.0),
        _ => (0.0, 1.0),
    };
    random_values(name, shape).into_iter().map(|value| middle + size * value).collect()
}

impl<B: Backend> Kokoro<B> {
    pub(super) fn untrained(b: &mut B, sizes: &Sizes, voices: &[String], precision: Precision) -> Result<Self> {
        let speaker = |name: &String| Speaker::new(name, vec![random_values(name, &[2 * sizes.style, 1])]);
        let speakers = voices.iter().map(speaker).collect::<Result<_>>()?;
        let vocabulary = (' '..='χ').chain(['ᵊ', 'ᵻ']).map(|letter| (letter, letter as usize % SYMBOLS)).collect();
        Self::new(&mut Builder::new(b, &Graph::Random(values), sizes, precision), vocabulary, speakers)
    }
}

/// A tiny model says a short clause.
pub fn trial<B: Backend>(b: &mut B) -> Result<Trial<B>> {
    let kokoro = Kokoro::untrained(b, &TINY, &["tiny".into()], Precision::F32)?;
    Ok(Box::new(move |b| {
        let mut frames = kokoro.frames(b, 0, "Hi.");
        let energy = frames.curves.iter().map(|[_, energy]| *energy).collect();
        // The last bit of a pitch can turn a phase of the excitation from π to -π.
        frames.curves.iter_mut().for_each(|[pitch, _]| *pitch = 150.0);
        let spectrogram = kokoro.decoder.program.run(b, kokoro.decoder_pass(&frames));
        vec![frames.text, energy, spectrogram]
    }))
}
