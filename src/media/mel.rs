//! Mel spectrograms.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::MODEL_RATE;

const WINDOW: usize = 400;
/// The decades kept below the loudest value.
const RANGE: f32 = 8.0;

pub struct Mel {
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    bands: Vec<Band>,
}

/// A triangular filter, without the zeros to either side.
struct Band {
    first: usize,
    weights: Vec<f32>,
}

impl Mel {
    /// The samples in a frame of 10 ms.
    pub const HOP: usize = 160;
    /// The logarithm of the least power, which silence gets.
    pub const SILENCE: f32 = -10.0;

    /// Whisper's.
    pub fn new(bins: usize) -> Self {
        Self::with_window(
            bins,
            (0..WINDOW).map(|n| (0.5 - 0.5 * (TAU * n as f64 / WINDOW as f64).cos()) as f32).collect(),
        )
    }

    /// The window is as long as the FFT.
    pub fn with_window(bins: usize, window: Vec<f32>) -> Self {
        let top = hz_to_mel(f64::from(MODEL_RATE) / 2.0);
        let edge = |index: usize| mel_to_hz(top * index as f64 / (bins + 1) as f64);
        let spacing = f64::from(MODEL_RATE) / window.len() as f64;
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(window.len()),
            window,
            bands: (0..bins).map(|bin| Band::new(edge(bin), edge(bin + 1), edge(bin + 2), spacing)).collect(),
        }
    }

    /// The power in each band, as `[frames][bins]`. The first window starts at position zero.
    pub fn powers(&self, frames: usize, sample: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut powers = Vec::with_capacity(frames * self.bands.len());
        let (mut input, mut spectrum) = (self.fft.make_input_vec(), self.fft.make_output_vec());
        let mut scratch = self.fft.make_scratch_vec();
        for frame in 0..frames {
            for (n, (value, weight)) in input.iter_mut().zip(&self.window).enumerate() {
                *value = sample(frame * Self::HOP + n) * weight;
            }
            self.fft.process_with_scratch(&mut input, &mut spectrum, &mut scratch).expect("the plan sized the buffers");
            let power = |band: &Band| {
                band.weights.iter().zip(&spectrum[band.first..]).map(|(w, x)| w * x.norm_sqr()).sum::<f32>()
            };
            powers.extend(self.bands.iter().map(power));
        }
        powers
    }

    /// Whisper's features of 16 kHz `samples`, zero-padded or cut to `frames` frames, as `[frames][bins]`. They equal
    /// those of `WhisperFeatureExtractor` in transformers.
    pub fn compute(&self, samples: &[f32], frames: usize) -> Vec<f32> {
        let length = frames * Self::HOP;
        let samples = &samples[..samples.len().min(length)];
        // Windows are centred on their frame, and the padded signal is mirrored at both ends.
        let sample = |position: usize| {
            let index = position.abs_diff(WINDOW / 2);
            let index = if index < length { index } else { (2 * length - 2).abs_diff(index) };
            samples.get(index).copied().unwrap_or(0.0)
        };
        let sounding = (samples.len() + WINDOW / 2).div_ceil(Self::HOP).min(frames);
        let mut features = self.powers(sounding, sample);
        features.iter_mut().for_each(|power| *power = power.log10().max(Self::SILENCE));
        features.resize(frames * self.bands.len(), Self::SILENCE);
        let peak = features.iter().copied().fold(Self::SILENCE, f32::max);
        Self::normalise(&mut features, peak);
        features
    }

    /// Makes Whisper's features of the logarithms of powers, in a recording whose greatest is `peak`.
    pub fn normalise(values: &mut [f32], peak: f32) {
        values.iter_mut().for_each(|value| *value = (value.max(peak - RANGE) + 4.0) / 4.0);
    }
}

impl Band {
    /// A triangle of unit area between three frequencies, over the lines of a spectrum that are `spacing` apart.
    fn new(low: f64, peak: f64, high: f64, spacing: f64) -> Self {
        let first = (low / spacing).ceil() as usize;
        let weight = |line: usize| {
            let hz = line as f64 * spacing;
            (((hz - low) / (peak - low)).min((high - hz) / (high - peak)) * 2.0 / (high - low)) as f32
        };
        Self { first, weights: (first..=(high / spacing) as usize).map(weight).collect() }
    }
}

// Slaney's scale is linear up to 1 kHz (15 mels), then rises by 27 mels for each factor of 6.4.

fn hz_to_mel(hz: f64) -> f64 {
    if hz < 1000.0 { hz * 0.015 } else { 15.0 + 27.0 * (hz / 1000.0).log(6.4) }
}

fn mel_to_hz(mel: f64) -> f64 {
    if mel < 15.0 { mel / 0.015 } else { 1000.0 * 6.4_f64.powf((mel - 15.0) / 27.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_equal_those_of_transformers() {
        let bytes = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/mel.safetensors")).unwrap();
        let fixture = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let floats = |name: &str| -> Vec<f32> {
            fixture.tensor(name).unwrap().data().as_chunks().0.iter().map(|&quad| f32::from_le_bytes(quad)).collect()
        };
        for (case, bins, frames) in [("padded", 80, 40), ("cut", 80, 20), ("wide", 128, 26)] {
            let (got, want) = (Mel::new(bins).compute(&floats("samples"), frames), floats(case));
            assert_eq!(got.len(), want.len());
            assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 2e-4), "{case}");
        }
    }

    #[test]
    fn no_samples_are_silence() {
        assert_eq!(Mel::new(80).compute(&[], 2), [-1.5; 160]);
        assert!(Mel::new(80).compute(&[0.5; 10], 0).is_empty());
    }
}
