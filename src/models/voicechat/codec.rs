//! The codec's decoder: ConvNeXt blocks make a short spectrum for every few samples, and an inverse FFT makes the sound.

use std::f32::consts::TAU;
use std::sync::Arc;

use anyhow::{Result, ensure};
use realfft::num_complex::Complex;
use realfft::{ComplexToReal, RealFftPlanner};
use serde::Deserialize;

use super::mixture::Codes;
use crate::compute::{Activation, Backend, CarrySpan, Depthwise, Merge, Precision, Shape, Weights};
use crate::models::carried::{self, with_rows, zeros};
use crate::models::files::{Tensors, depthwise_rows, transposed_weights};
use crate::models::sections::ensure_in_range;
use crate::models::transformer::{Block, Scratch};

const NAME: &str = "tts_model.audio_codec";
const LARGEST_MAGNITUDE: f32 = 100.0;

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    base_hidden_size: usize,
    /// These two are from the sound's side.
    channel_mult: Vec<usize>,
    rates: Vec<usize>,
    num_blocks: usize,
    kernel_size: usize,
    n_fft: usize,
    hop_length: usize,
}

impl Default for Config {
    fn default() -> Self {
        let (channel_mult, rates) = (vec![1, 2, 4], vec![7, 7, 9]);
        Self { base_hidden_size: 384, channel_mult, rates, num_blocks: 3, kernel_size: 7, n_fft: 16, hop_length: 4 }
    }
}

pub struct Codec<B: Backend> {
    config: Config,
    books: Vec<B::Tensor>,
    stages: Vec<Stage<B>>,
    last: B::Matrix,
    fft: Arc<dyn ComplexToReal<f32>>,
    window: Vec<f32>,
    /// The samples of a frame.
    pub frame: usize,
}

struct Stage<B: Backend> {
    stretch: B::Matrix,
    rate: usize,
    width: usize,
    blocks: Vec<(Depthwise<B::Tensor>, Block<B>)>,
}

pub struct Memory<B: Backend> {
    /// For each block of each stage.
    carried: Vec<Vec<B::Tensor>>,
    scratch: Scratch<B>,
    tensors: [B::Tensor; 2],
    taps: B::Indices,
}

impl<B: Backend> Codec<B> {
    pub fn new(b: &mut B, config: &Config, codes: &Codes, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let Config { base_hidden_size: base, num_blocks, kernel_size: taps, n_fft, hop_length: hop, .. } = *config;
        let frame = config.rates.iter().fold(hop, |frame, &rate| frame.saturating_mul(rate));
        ensure_in_range(
            "codec",
            &[&[base, num_blocks, taps.saturating_sub(1), n_fft, frame][..], &config.channel_mult].concat(),
        )?;
        ensure!(
            n_fft.is_multiple_of(2 * hop) && frame.is_multiple_of(2) && config.rates.len() == config.channel_mult.len(),
            "the codec's sizes do not fit together"
        );
        let (precision, mut stages, mut inputs) = (precision.at_least_f32(), Vec::new(), codes.latent_size);
        let layer = |stage: usize, place: usize| format!("{NAME}.decoder.layers.{}", stage * (num_blocks + 1) + place);
        for (index, (&rate, multiple)) in config.rates.iter().zip(&config.channel_mult).rev().enumerate() {
            let width = base * multiple;
            let stretch = tensors.matrix(b, NAME, precision, || {
                let values = tensors.unbiased(&layer(index, 0), &[inputs, width, rate])?.values;
                Ok(transposed_weights(&values, None, [inputs, rate, 1]))
            })?;
            let block = |place: usize| {
                let name = layer(index, place);
                let mut pointwise = |part: &str, shape: [usize; 3], activation| {
                    tensors.matrix(b, NAME, precision, || {
                        Ok(tensors.biased(&format!("{name}.{part}"), &shape)?.with(activation))
                    })
                };
                let widen = pointwise("pwconv1", [4 * width, width, 1], Activation::Gelu)?;
                let narrow = pointwise("pwconv2", [width, 4 * width, 1], Activation::None)?;
                let Weights { values, bias, .. } = tensors.biased(&format!("{name}.dwconv"), &[width, 1, taps])?;
                let weights = b.tensor(&depthwise_rows(&values, &bias.unwrap_or_default(), taps), width);
                let norm = tensors.norm(b, &format!("{name}.norm"), width, 1e-6)?;
                anyhow::Ok((Depthwise { weights, activation: Activation::None }, Block::new(norm, widen, narrow)))
            };
            stages.push(Stage { stretch, rate, width, blocks: (1..=num_blocks).map(block).collect::<Result<_>>()? });
            inputs = width;
        }
        let last = tensors
            .matrix(b, NAME, precision, || tensors.unbiased(&layer(stages.len(), 0), &[n_fft + 2, inputs, 1]))?;
        let book = |index| {
            let vectors =
                tensors.values(&format!("{NAME}.prvq.mus_list.{index}"), &[codes.codebook_size, codes.latent_size]);
            anyhow::Ok(b.tensor(&vectors?, codes.latent_size))
        };
        Ok(Self {
            config: config.clone(),
            books: (0..codes.num_quantizers).map(book).collect::<Result<_>>()?,
            stages,
            last,
            fft: RealFftPlanner::new().plan_fft_inverse(n_fft),
            window: (0..n_fft).map(|at| 0.5 - 0.5 * (TAU * at as f32 / n_fft as f32).cos()).collect(),
            frame,
        })
    }

    pub fn memory(&self, b: &mut B, slots: usize) -> Memory<B> {
        let rows = slots * (self.config.kernel_size - 1);
        let own = |stage: &Stage<B>| stage.blocks.iter().map(|_| zeros(b, rows, stage.width)).collect();
        let (carried, (scratch, tensors, taps)) = (self.stages.iter().map(own).collect(), Default::default());
        Memory { carried, scratch, tensors, taps }
    }

    /// Gives each sequence's spectra, one after another.
    pub fn run<'a>(&self, b: &mut B, codes: &[B::Indices], spans: &[CarrySpan], m: &'a mut Memory<B>) -> &'a B::Tensor {
        let (Memory { carried, scratch: s, tensors: [x, joined], taps }, mut spans) = (m, spans.to_vec());
        for (index, (book, codes)) in self.books.iter().zip(codes).enumerate() {
            b.gather(book, codes, x, index > 0);
        }
        for (stage, carried) in self.stages.iter().zip(carried) {
            b.linear(x, &stage.stretch, joined, Merge::SET);
            std::mem::swap(x, joined);
            x.reshape(stage.width);
            spans = with_rows(&spans, spans[0].rows * stage.rate);
            carried::write_taps(b, &spans, self.config.kernel_size, taps);
            for ((filters, block), carried) in stage.blocks.iter().zip(carried) {
                carried::convolve(b, x, filters, (&spans, taps), [carried, joined, &mut s.wide]);
                b.normed_linear(&s.wide, &block.norm, &mut s.spare, &block.first, &mut s.inner);
                block.close(b, x, s);
            }
        }
        b.linear(x, &self.last, &mut s.wide, Merge::SET);
        &s.wide
    }

    /// One frame's sound. `overlap` is what its last windows add to the next.
    pub fn sound(&self, spectra: &[f32], overlap: &mut Vec<f32>) -> Vec<f32> {
        let (size, hop, mut sound) = (self.config.n_fft, self.config.hop_length, std::mem::take(overlap));
        let (mut bins, mut wave, mut scratch) =
            (self.fft.make_input_vec(), self.fft.make_output_vec(), self.fft.make_scratch_vec());
        sound.resize(self.frame + size - hop, 0.0);
        for (start, spectrum) in (0..).step_by(hop).zip(spectra.chunks(size + 2)) {
            for (bin, (raw, &phase)) in bins.iter_mut().zip(spectrum.iter().zip(&spectrum[size / 2 + 1..])) {
                *bin = Complex::from_polar(LARGEST_MAGNITUDE / (1.0 + LARGEST_MAGNITUDE * (-raw).exp()), phase);
            }
            (bins[0].im, bins[size / 2].im) = (0.0, 0.0);
            self.fft.process_with_scratch(&mut bins, &mut wave, &mut scratch).expect("the plan sized the buffers");
            for ((sum, sample), &window) in sound[start..].iter_mut().zip(&wave).zip(&self.window) {
                *sum += (sample / size as f32).clamp(-window, window) * window;
            }
        }
        *overlap = sound.split_off(self.frame);
        let envelope = |at: usize| self.window[at..].iter().step_by(hop).map(|window| window * window).sum::<f32>();
        let envelope = Vec::from_iter((0..hop).map(envelope));
        sound.iter_mut().zip(envelope.iter().cycle()).for_each(|(sample, envelope)| *sample /= envelope);
        sound
    }
}
