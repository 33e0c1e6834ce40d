//! Holds a word or two to English, by putting a little English speech before them.
//!
//! Alone, a short word is easily taken for one of another language: "nine" for "nein", and "two" for "tu".

use std::sync::LazyLock;

use crate::media::{Encoding, MODEL_RATE, resample};
use crate::models::roles::TimedWord;
use crate::models::segments::SECOND;

/// "The answer is", in Piper's en_US-john-medium, as 8 kHz mu-law. After a whole sentence, more words were missed.
static SOUND: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let samples = Encoding::Ulaw.samples(include_bytes!("lead_in.ulaw"));
    resample(&samples, 8000, MODEL_RATE).expect("both rates are supported")
});
/// Longer sound has context enough of its own.
pub const LONGEST: usize = 5 * SECOND / 2;
/// These need no second look.
const SHORT_ANSWERS: &str = "zero one two three four five six seven eight nine ten bye correct hello hi mm-hmm no nope \
    okay please right sorry stop sure thank thanks uh-huh wait what why yeah yep yes you";

pub fn is_short_answer(words: &[TimedWord]) -> bool {
    let is_listed = |word: &TimedWord| {
        let bare = word.text.trim_matches(|letter: char| !letter.is_alphanumeric());
        SHORT_ANSWERS.split(' ').any(|listed| listed.eq_ignore_ascii_case(bare))
    };
    (1..=2).contains(&words.len()) && words.iter().all(is_listed)
}

/// The lead-in at the level of `samples`, and then those.
pub fn before(samples: &[f32]) -> Vec<f32> {
    let peak = |samples: &[f32]| samples.iter().fold(0.0, |top: f32, sample| top.max(sample.abs()));
    let gain = peak(samples) / peak(&SOUND);
    SOUND.iter().map(|sample| sample * gain).chain(samples.iter().copied()).collect()
}

/// The words that follow the lead-in, as if it had not been there.
pub fn words_after(mut words: Vec<TimedWord>) -> Vec<TimedWord> {
    let length_ms = (SOUND.len() * 1000 / SECOND) as u32;
    let spoken = Vec::from_iter(
        words.iter().take(3).map(|word| word.text.trim_matches(|c: char| !c.is_alphabetic()).to_lowercase()),
    );
    words.drain(..if spoken == ["the", "answer", "is"] { 3 } else { words.len() });
    for word in &mut words {
        (word.start_ms, word.end_ms) = (word.start_ms.saturating_sub(length_ms), word.end_ms.saturating_sub(length_ms));
    }
    if let Some(letter) = words.first_mut().and_then(|first| first.text.get_mut(..2)) {
        letter.make_ascii_uppercase();
    }
    words
}
