//! The signal processing on either side of the decoder, which needs no device: the excitation that a pitch gives, its
//! spectrogram, and the sound of the spectrogram that the decoder makes.

use std::f32::consts::TAU;

use anyhow::Result;
use realfft::RealFftPlanner;
use realfft::num_complex::Complex32;

use super::SAMPLE_RATE;
use super::graph::Graph;
use crate::models::tts::gaussians;

const WINDOW: usize = 20;
pub const STFT_HOP: usize = 5;
const BINS: usize = WINDOW / 2 + 1;
/// A row of a spectrogram has each bin's magnitude, and then each one's phase.
pub const FEATURES: usize = 2 * BINS;

const HARMONICS: usize = 9;
const AMPLITUDE: f32 = 0.1;
/// A pitch of this many hertz or less stands for no voice.
const UNVOICED: f32 = 10.0;
/// The deviation of each harmonic's noise, without a voice and with one.
const NOISE: [f32; 2] = [AMPLITUDE / 3.0, 0.003];

/// A harmonic-plus-noise source (Wang and Yamagishi, <https://arxiv.org/abs/1908.10256>).
pub struct Excitation {
    /// Samples to a value of the pitch.
    pub hop: usize,
    weights: Vec<f32>,
    bias: f32,
}

impl Excitation {
    pub fn load(graph: &Graph, hop: usize) -> Result<Self> {
        let layer = "/decoder/decoder/generator/m_source/l_linear";
        let weights = graph.input(&format!("{layer}/MatMul"), 1, &[HARMONICS, 1])?;
        Ok(Self { hop, weights, bias: graph.input(&format!("{layer}/Add"), 0, &[1])?[0] })
    }

    /// The model was trained with a `noise` of 1, and its ONNX file has 0. The noise is the same each time.
    pub fn sound(&self, pitch: &[f32], noise: f32) -> Vec<f32> {
        let (hop, voiced) = (self.hop, |index: usize| pitch[index] > UNVOICED);
        // The harmonics' noises are independent, so their weighted sum is one Gaussian.
        let deviation = noise * self.weights.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
        let mut random = fastrand::Rng::with_seed(0);
        let noises = gaussians(&mut random, pitch.len() * hop, deviation).enumerate();
        let mut sums = Vec::from_iter(noises.map(|(at, value)| value * NOISE[usize::from(voiced(at / hop))]));
        for (harmonic, weight) in (1..).zip(&self.weights) {
            let turns =
                |hertz: &f32| (f64::from(*hertz) * f64::from(harmonic) / f64::from(SAMPLE_RATE)).rem_euclid(1.0);
            // In turns for each sample. The phase changes its pace in the middle of a value's samples, and stands
            // still before the first middle and after the last.
            let (paces, mut middle) = (Vec::from_iter(pitch.iter().map(turns)), 0.0);
            for (index, own) in sums.chunks_mut(hop).enumerate() {
                middle = (middle + paces[index] * hop as f64).fract();
                let (before, after) =
                    (if index > 0 { paces[index] } else { 0.0 }, paces.get(index + 1).unwrap_or(&0.0));
                for (at, sum) in own.iter_mut().enumerate().filter(|_| voiced(index)) {
                    let offset = at as f64 + 0.5 - hop as f64 / 2.0;
                    let phase = middle + offset * if offset < 0.0 { before } else { *after };
                    *sum += weight * AMPLITUDE * (TAU * (phase - phase as i64 as f64) as f32).sin();
                }
            }
        }
        sums.into_iter().map(|sum| (sum + self.bias).tanh()).collect()
    }
}

fn hann() -> [f32; WINDOW] {
    std::array::from_fn(|at| 0.5 - 0.5 * (TAU * at as f32 / WINDOW as f32).cos())
}

/// A row for every hop, and one more. The sound must be longer than a window.
pub fn spectrogram(samples: &[f32]) -> Vec<f32> {
    let (transform, window, last) = (RealFftPlanner::new().plan_fft_forward(WINDOW), hann(), samples.len() - 1);
    let (mut bins, mut scratch) = (transform.make_output_vec(), transform.make_scratch_vec());
    let mut rows = Vec::with_capacity((samples.len() / STFT_HOP + 1) * FEATURES);
    for middle in (0..=samples.len()).step_by(STFT_HOP) {
        let reflected = |at: usize| last - last.abs_diff((middle + at).abs_diff(WINDOW / 2));
        let mut frame: [f32; WINDOW] = std::array::from_fn(|at| window[at] * samples[reflected(at)]);
        transform.process_with_scratch(&mut frame, &mut bins, &mut scratch).expect("the sizes are the plan's");
        rows.extend(bins.iter().map(|bin| bin.norm_sqr().sqrt()));
        // The outer bins are real, as is all of the first row. Rounding must not decide between π and -π for them.
        let is_real = |bin: usize| middle == 0 || bin.is_multiple_of(BINS - 1);
        rows.extend(bins.iter().enumerate().map(|(at, bin)| if is_real(at) { 0.0 } else { bin.im }.atan2(bin.re)));
    }
    rows
}

/// The decoder gives the logarithms of magnitudes, and values whose sines are phases. As in the ONNX file, the sum of
/// the windows is not divided out.
pub fn sound(spectrogram: &[f32]) -> Vec<f32> {
    let (transform, window) = (RealFftPlanner::new().plan_fft_inverse(WINDOW), hann());
    let (mut frame, mut scratch) = (transform.make_output_vec(), transform.make_scratch_vec());
    let length = (spectrogram.len() / FEATURES - 1) * STFT_HOP;
    let mut samples = vec![0.0; length + WINDOW];
    for (row, start) in spectrogram.chunks(FEATURES).zip((0..).step_by(STFT_HOP)) {
        let mut bins: [_; BINS] = std::array::from_fn(|at| Complex32::from_polar(row[at].exp(), row[BINS + at].sin()));
        (bins[0].im, bins[BINS - 1].im) = (0.0, 0.0);
        transform.process_with_scratch(&mut bins, &mut frame, &mut scratch).expect("the outer bins are real");
        for ((sample, value), weight) in samples[start..].iter_mut().zip(&frame).zip(window) {
            *sample += value * weight / WINDOW as f32;
        }
    }
    let bounded = |sample: &f32| if sample.is_nan() { 0.0 } else { sample.clamp(-1.0, 1.0) };
    samples[WINDOW / 2..][..length].iter().map(bounded).collect()
}
