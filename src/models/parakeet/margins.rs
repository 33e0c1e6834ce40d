//! Gives an excerpt the edges of a recording.
//!
//! Parakeet writes nothing at all for about one in five windows that are cut out of running speech, and invents an end for
//! many others. Faded, and with a little room noise on either side, they are seldom lost.

use crate::models::roles::TimedWord;
use crate::models::segments::SECOND;

const MARGIN_MS: u32 = 240;
const FADE: usize = SECOND * 60 / 1000;
/// The noise's peak against the sound's. After digital silence, some windows were still lost.
const NOISE: f32 = 0.0035;

pub fn around(samples: &[f32]) -> Vec<f32> {
    let level = NOISE * samples.iter().fold(0.0, |top: f32, sample| top.max(sample.abs()));
    let (mut random, length) = (fastrand::Rng::with_seed(0), MARGIN_MS as usize * SECOND / 1000);
    let mut margin = || Vec::from_iter((0..length).map(|_| level * (2.0 * random.f32() - 1.0)));
    let gain = |at: usize| (at.min(samples.len() - 1 - at).min(FADE) as f32 / FADE as f32).powi(2);
    let faded = samples.iter().enumerate().map(|(at, sample)| sample * gain(at));
    [margin(), faded.collect(), margin()].concat()
}

/// Puts the words of such a window back on its own clock, which runs from `start_ms` to `end_ms`.
pub fn remove(words: &mut [TimedWord], start_ms: u32, end_ms: u32) {
    for time in words.iter_mut().flat_map(|word| [&mut word.start_ms, &mut word.end_ms]) {
        *time = time.saturating_sub(MARGIN_MS).clamp(start_ms, end_ms);
    }
}
