//! From a reply's text to the phonemes a voice reads.
//!
//! [`Clauses`] cuts the streamed reply into pieces, leaving the text as written. [`Phonemizer`] turns one piece into
//! espeak-style IPA, which Piper voices were trained on, and says where each written word ends in it.

mod clauses;
mod english;
mod espeak;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod hidden;
mod spoken;
#[cfg(test)]
mod tests;

pub use clauses::{Clause, Clauses, Pace};
pub use english::english_words;
pub use hidden::HiddenSpans;

use english::{Accent, English};
use espeak::Espeak;

#[derive(Debug, thiserror::Error)]
pub enum SpeechError {
    #[error("the voice's language {0:?} is not an espeak-ng voice name")]
    BadVoice(String),
    #[error("the voice's language {0:?} needs the espeak-ng program: install it, or choose an English voice")]
    EspeakMissing(String),
    #[error("espeak-ng failed for the language {voice:?}: {cause}")]
    Espeak { voice: String, cause: String },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Phonemes {
    /// IPA code points as Piper's `phoneme_id_map` keys them (NFD; stress marks, spaces, punctuation), without
    /// `^`, `_` and `$`. Empty if there is nothing to say.
    pub symbols: Vec<char>,
    /// One per written word that is spoken, ascending: history is cut at the last word the caller heard.
    pub words: Vec<WordEnd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WordEnd {
    /// Byte offset in the clause, after the word and its trailing punctuation.
    pub text_end: usize,
    /// Offset in [`Phonemes::symbols`] after the word's last sound. Its pause is not included.
    pub symbols_end: usize,
}

/// The code by which Whisper knows the language of an espeak-ng voice.
pub fn language_code(espeak_voice: &str) -> String {
    let voice = espeak_voice.to_ascii_lowercase();
    match voice.split(['-', '_', '+']).collect::<Vec<_>>()[..] {
        ["zh", "yue", ..] => "yue",
        ["cmn" | "hak", ..] => "zh",
        ["nb", ..] => "no",
        ["hyw", ..] => "hy",
        ["jv", ..] => "jw",
        [language, ..] => language,
        [] => "",
    }
    .into()
}

pub struct Phonemizer(Language);

enum Language {
    English(English),
    Other(Espeak),
}

impl Phonemizer {
    /// `espeak_voice` is `espeak.voice` from a Piper voice's JSON. English is built in; any other language needs the
    /// espeak-ng program, which is tried here so that a missing one is reported at start.
    pub fn new(espeak_voice: &str) -> Result<Self, SpeechError> {
        let voice = espeak_voice.to_ascii_lowercase().replace('_', "-");
        let language = match voice.split('-').collect::<Vec<_>>()[..] {
            ["en", "us", ..] => Language::English(English::new(Accent::American)),
            ["en", ..] => Language::English(English::new(Accent::British)),
            _ => Language::Other(Espeak::new(espeak_voice)?),
        };
        Ok(Self(language))
    }

    pub fn phonemize(&self, clause: &Clause) -> Result<Phonemes, SpeechError> {
        match &self.0 {
            Language::English(english) => Ok(english.phonemize(&spoken::words(&clause.before, &clause.text))),
            Language::Other(espeak) => espeak.phonemize(&clause.text),
        }
    }
}
