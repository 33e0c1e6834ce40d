//! Holds the times of Parakeet's words to the sound. Its own reach a quarter of a second into a pause.

use crate::models::roles::TimedWord;
use crate::models::segments::{ROW, SECOND, loud_rows};

const ROW_MS: u32 = (ROW * 1000 / SECOND) as u32;

/// `samples` are the window's, which begins at `start_ms`.
pub fn leave_out(words: &mut [TimedWord], samples: &[f32], start_ms: u32) {
    let is_loud = loud_rows(samples);
    let sound = |word: &TimedWord| {
        let [first, end] = [word.start_ms, word.end_ms].map(|time| time.saturating_sub(start_ms) / ROW_MS);
        (first..end).filter(|row| is_loud.get(*row as usize) == Some(&true)).map(|row| start_ms + row * ROW_MS)
    };
    for word in words {
        if let Some((first, last)) = sound(word).next().zip(sound(word).next_back()) {
            (word.start_ms, word.end_ms) = (first.max(word.start_ms), (last + ROW_MS).min(word.end_ms));
        }
    }
}
