//! The spectrogram of a stream, a frame at a time.

use crate::media::Mel;
use crate::models::conformer::{FFT, Frontend, PRE_EMPHASIS};

/// The columns that one row of the encoder depends on. Each frame brings eight, and the last is centred on its start.
pub const COLUMNS: usize = 15;
const NEW_COLUMNS: usize = 8;
/// How far before a frame's start its first new column reads.
const KEPT: usize = (NEW_COLUMNS - 1) * Mel::HOP + FFT / 2;

#[derive(Default)]
pub struct Features {
    last_sample: f32,
    emphasised: Vec<f32>,
    /// By column and then bin. Those from before the stream's start are zeros.
    pub values: Vec<f32>,
}

impl Features {
    pub fn push(&mut self, frontend: &Frontend, samples: &[f32]) {
        let emphasise = |&sample: &f32| sample - PRE_EMPHASIS * std::mem::replace(&mut self.last_sample, sample);
        let (new, is_first) = (Vec::from_iter(samples.iter().map(emphasise)), self.values.is_empty());
        if is_first {
            self.emphasised = (1..=KEPT).rev().map(|mirrored| new.get(mirrored).copied().unwrap_or(0.0)).collect();
        }
        self.emphasised.drain(..self.emphasised.len() - KEPT);
        self.emphasised.extend(new);
        let mut columns = frontend.log_powers(NEW_COLUMNS, |position| self.emphasised[position]);
        let bins = columns.len() / NEW_COLUMNS;
        if is_first {
            self.values = vec![0.0; COLUMNS * bins];
            columns[..(NEW_COLUMNS - 1) * bins].fill(0.0);
        }
        self.values.drain(..columns.len());
        self.values.extend(columns);
    }
}
