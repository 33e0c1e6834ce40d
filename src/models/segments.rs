//! Where to cut long speech, and which parts are worth transcribing.

use std::ops::Range;

use super::vad::has_speech;
use crate::media::MODEL_RATE;

pub const SECOND: usize = MODEL_RATE as usize;
/// The samples whose loudness is taken together: 20 ms.
pub const ROW: usize = SECOND / 50;
/// -66 dBFS. Whisper invents words for digital silence.
const QUIETEST_PEAK: f32 = 0.0005;

/// The samples from `start` that go in one window: the rest, or up to the quietest moment of its last third.
pub fn next_segment(samples: &[f32], start: usize, window_s: usize) -> Range<usize> {
    let (limit, span) = (start + window_s * SECOND, SECOND / 5);
    if samples.len() <= limit {
        return start..samples.len();
    }
    let energy = |at: usize| samples[at..at + span].iter().map(|sample| sample * sample).sum::<f32>();
    let moments = (limit - window_s * SECOND / 3..=limit - span).step_by(span / 4).map(|at| (at, energy(at)));
    let quietest = moments.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(limit, |(at, _)| at + span / 2);
    start..quietest
}

pub fn is_audible(samples: &[f32], needs_vad: bool) -> bool {
    samples.iter().any(|sample| sample.abs() >= QUIETEST_PEAK) && (!needs_vad || has_speech(samples))
}

/// Those within 35 dB of the speech and 3 dB over the noise, and any within 10 dB of the speech.
pub fn loud_rows(samples: &[f32]) -> Vec<bool> {
    let powers: Vec<f32> = samples.chunks(ROW).map(|row| row.iter().map(|sample| sample * sample).sum()).collect();
    let mut sorted = powers.clone();
    sorted.sort_unstable_by(f32::total_cmp);
    let [noise, speech] = [10, 98].map(|percent| sorted.get(sorted.len() * percent / 100).copied().unwrap_or(0.0));
    let threshold = (speech / 3000.0).max(2.0 * noise).min(speech / 10.0);
    powers.into_iter().map(|power| power > threshold).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_speech_is_cut_in_its_pause() {
        let mut samples = vec![0.3; 70 * SECOND];
        samples[24 * SECOND..24 * SECOND + SECOND / 4].fill(0.0);
        let first = next_segment(&samples, 0, 30);
        assert!((24 * SECOND..24 * SECOND + SECOND / 4).contains(&first.end), "{first:?}");
        assert_eq!(next_segment(&samples, 40 * SECOND, 30), 40 * SECOND..70 * SECOND);
    }
}
