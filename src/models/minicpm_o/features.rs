//! The spectrogram of a live stream, a second at a time.

use std::collections::VecDeque;

use crate::media::Mel;

/// The stream starts with 560 zeros, and a unit's first window reaches 520 samples further back.
const CARRIED: usize = 1080;
const FRAMES: usize = 100;
/// On either side, for the convolutions.
const MARGIN: usize = 2;
/// With this many seconds in its buffer, the floor follows the loudest of them.
const SETTLED: usize = 5;
/// The buffer is then cut back to twenty.
const FULL: usize = 30;

pub struct Features {
    tail: Vec<f32>,
    /// The loudest value of each second in the buffer.
    peaks: VecDeque<f32>,
}

impl Default for Features {
    fn default() -> Self {
        Self { tail: vec![0.0; CARRIED], peaks: VecDeque::new() }
    }
}

impl Features {
    /// The frames of the next second, with their margins. The first second has none before it.
    pub fn next(&mut self, mel: &Mel, samples: &[f32]) -> Vec<f32> {
        self.tail.extend(samples);
        self.tail.resize(CARRIED + FRAMES * Mel::HOP, 0.0);
        let mut values = mel.powers(FRAMES + 2 * MARGIN, |at| self.tail[at]);
        self.tail.drain(..FRAMES * Mel::HOP);
        values.iter_mut().for_each(|power| *power = power.log10().max(Mel::SILENCE));
        let margin = MARGIN * values.len() / (FRAMES + 2 * MARGIN);
        self.peaks.push_back(values[margin..].iter().copied().fold(Mel::SILENCE, f32::max));
        match self.peaks.len() {
            1 => drop(values.drain(..margin)),
            FULL => drop(self.peaks.drain(..FULL / 3)),
            _ => {}
        }
        let heard = self.peaks.iter().copied().filter(|_| self.peaks.len() >= SETTLED);
        Mel::normalise(&mut values, heard.fold(Mel::SILENCE, f32::max));
        values
    }
}
