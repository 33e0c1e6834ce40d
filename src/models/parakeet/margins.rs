//! Gives a window the quiet edges of a recording.
//!
//! Parakeet writes nothing at all for about one in five windows that are cut out of running speech. For those and for
//! short phrases that are trimmed closely, it often invents an end, such as "he said". With a little room noise on either
//! side, it seldom does either.

use crate::models::roles::TimedWord;
use crate::models::segments::{ROW, SECOND, loud_rows};
use crate::models::vad::has_speech;

const MARGIN: usize = SECOND * 240 / 1000;
const FADE: usize = SECOND * 60 / 1000;
/// The noise's peak against the sound's. After digital silence, some windows were still lost.
const NOISE: f32 = 0.0035;

/// In samples.
#[derive(Clone, Copy, Default)]
pub struct Margins {
    before: usize,
    after: usize,
    fade: usize,
}

impl Margins {
    /// For a window that may begin and end inside a word.
    pub const EXCERPT: Self = Self { before: MARGIN, after: MARGIN, fade: FADE };

    /// What the window's own quiet lacks. Noise gets none, since between margins it is taken for a word.
    pub fn missing_from(window: &[f32]) -> Self {
        let is_loud = loud_rows(window);
        let missing = |quiet: Option<usize>| quiet.map_or(0, |rows| MARGIN.saturating_sub(rows * ROW));
        let [before, after] = [is_loud.iter().position(|is| *is), is_loud.iter().rev().position(|is| *is)].map(missing);
        if before + after > 0 && has_speech(window) { Self { before, after, fade: 0 } } else { Self::default() }
    }

    pub fn around(self, window: &[f32]) -> Vec<f32> {
        let level = NOISE * window.iter().fold(0.0, |top: f32, sample| top.max(sample.abs()));
        let mut random = fastrand::Rng::with_seed(0);
        let mut margin = |length| Vec::from_iter((0..length).map(|_| level * (2.0 * random.f32() - 1.0)));
        let gain = |at: usize| match at.min(window.len() - 1 - at) {
            inside if inside < self.fade => (inside as f32 / self.fade as f32).powi(2),
            _ => 1.0,
        };
        let faded = window.iter().enumerate().map(|(at, sample)| sample * gain(at));
        [margin(self.before), faded.collect(), margin(self.after)].concat()
    }

    /// Puts the words of such a window back on its own clock, which runs from `start_ms` to `end_ms`.
    pub fn remove(self, words: &mut [TimedWord], start_ms: u32, end_ms: u32) {
        for time in words.iter_mut().flat_map(|word| [&mut word.start_ms, &mut word.end_ms]) {
            *time = time.saturating_sub((self.before * 1000 / SECOND) as u32).clamp(start_ms, end_ms);
        }
    }
}
