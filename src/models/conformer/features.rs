//! NeMo's log-mel spectrogram, equal to `ParakeetFeatureExtractor` of transformers.

use std::f64::consts::TAU;

use crate::media::Mel;

pub const FFT: usize = 512;
const WINDOW: usize = 400;
pub const PRE_EMPHASIS: f32 = 0.97;
const LEAST_POWER: f32 = 1.0 / (1 << 24) as f32;

pub struct Frontend(Mel);

/// By frame of 10 ms, and then by bin.
pub struct Features {
    pub values: Vec<f32>,
    pub frames: usize,
}

impl Features {
    /// What the encoder makes of them.
    pub fn rows(&self) -> usize {
        self.frames.div_ceil(8)
    }
}

impl Frontend {
    pub fn new(bins: usize) -> Self {
        let hann = (0..WINDOW).map(|n| (0.5 - 0.5 * (TAU * n as f64 / (WINDOW - 1) as f64).cos()) as f32);
        let margin = || std::iter::repeat_n(0.0, (FFT - WINDOW) / 2);
        Self(Mel::with_window(bins, margin().chain(hann).chain(margin()).collect()))
    }

    /// Of sound that has had its pre-emphasis. The first window starts at position zero.
    pub fn log_powers(&self, frames: usize, sample: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut values = self.0.powers(frames, sample);
        values.iter_mut().for_each(|power| *power = (*power + LEAST_POWER).ln());
        values
    }

    /// Each bin has a mean of zero and a deviation of one. There is at least one frame.
    pub fn compute(&self, samples: &[f32]) -> Features {
        let frames = (samples.len() / Mel::HOP).max(1);
        let emphasised =
            |at: usize| Some(samples.get(at)? - PRE_EMPHASIS * at.checked_sub(1).map_or(0.0, |at| samples[at]));
        let mut values =
            self.log_powers(frames, |position| position.checked_sub(FFT / 2).and_then(emphasised).unwrap_or(0.0));
        let bins = values.len() / frames;
        for bin in 0..bins {
            let own = values[bin..].iter().step_by(bins).map(|&value| f64::from(value));
            let mean = own.clone().sum::<f64>() / frames as f64;
            let variance = own.map(|value| (value - mean).powi(2)).sum::<f64>() / (frames - 1).max(1) as f64;
            let scale = 1.0 / (variance.sqrt() as f32 + 1e-5);
            values[bin..].iter_mut().step_by(bins).for_each(|value| *value = (*value - mean as f32) * scale);
        }
        Features { values, frames }
    }
}
