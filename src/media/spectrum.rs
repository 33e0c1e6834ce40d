//! The spectrum of a short window.

use std::f32::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex;
use realfft::{RealFftPlanner, RealToComplex};

pub struct Spectrum {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    input: Vec<f32>,
    output: Vec<Complex<f32>>,
    scratch: Vec<Complex<f32>>,
}

impl Spectrum {
    pub fn new(window: usize) -> Self {
        let fft = RealFftPlanner::new().plan_fft_forward(window);
        let hann = (0..window).map(|n| 0.5 - 0.5 * (TAU * n as f32 / window as f32).cos()).collect();
        Self { hann, input: fft.make_input_vec(), output: fft.make_output_vec(), scratch: fft.make_scratch_vec(), fft }
    }

    /// Of one window's samples, under a Hann window.
    pub fn magnitudes(&mut self, samples: &[f32]) -> impl Iterator<Item = f32> {
        let Self { fft, hann, input, output, scratch } = self;
        input.iter_mut().zip(samples.iter().zip(hann)).for_each(|(value, (sample, hann))| *value = sample * *hann);
        fft.process_with_scratch(input, output, scratch).expect("the plan sized the buffers");
        output.iter().map(|bin| bin.norm_sqr().sqrt())
    }
}
