//! Where to cut long speech, and how to tell that the decoder is going round in circles.

use std::ops::Range;

use crate::media::MODEL_RATE;

pub const SECOND: usize = MODEL_RATE as usize;
pub const FULL_WINDOW_S: usize = 30;

/// The samples from `start` that go in one window: the rest, or up to the quietest moment of its last third.
pub fn next_segment(samples: &[f32], start: usize) -> Range<usize> {
    let (limit, span) = (start + FULL_WINDOW_S * SECOND, SECOND / 5);
    if samples.len() <= limit {
        return start..samples.len();
    }
    let energy = |at: usize| samples[at..at + span].iter().map(|sample| sample * sample).sum::<f32>();
    let moments = (limit - 10 * SECOND..=limit - span).step_by(span / 4).map(|at| (at, energy(at)));
    let quietest = moments.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(limit, |(at, _)| at + span / 2);
    start..quietest
}

/// If `tokens` end in at least `repeats` copies of one phrase, together at least `span` tokens long, their length
/// up to the end of the first copy.
pub fn before_repetition(tokens: &[u32], repeats: usize, span: usize) -> Option<usize> {
    (1..=tokens.len() / repeats).find_map(|period| {
        let echoed = tokens.iter().rev().zip(tokens.iter().rev().skip(period)).take_while(|(a, b)| a == b).count();
        (echoed + period >= span.max(repeats * period)).then_some(tokens.len() - echoed)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_speech_is_cut_in_its_pause() {
        let mut samples = vec![0.3; 70 * SECOND];
        samples[24 * SECOND..24 * SECOND + SECOND / 4].fill(0.0);
        let first = next_segment(&samples, 0);
        assert!((24 * SECOND..24 * SECOND + SECOND / 4).contains(&first.end), "{first:?}");
        assert_eq!(next_segment(&samples, 40 * SECOND), 40 * SECOND..70 * SECOND);
    }

    #[test]
    fn a_loop_is_cut_after_its_first_round() {
        assert_eq!(before_repetition(&[9, 1, 2, 3, 1, 2, 3, 1, 2, 3], 3, 6), Some(4));
        assert_eq!(before_repetition(&[9, 1, 2, 3, 1, 2, 3], 3, 6), None);
        assert_eq!(before_repetition(&[9, 1, 1, 1], 3, 6), None);
    }
}
