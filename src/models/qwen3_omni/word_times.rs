//! The talker does not say when it says each word, so their times are guessed from a steady pace.

use crate::models::roles::{Clause, WordMark};

const MS_PER_BYTE: usize = 65;

#[derive(Default)]
pub struct WordTimes {
    /// The text that is not yet thought to have been said, and the bytes before it.
    unsaid: String,
    said: usize,
    /// No more text will come, so the last word is whole.
    is_written: bool,
    /// Of the sound so far.
    samples: usize,
}

impl WordTimes {
    pub fn add_text(&mut self, text: &str, is_written: bool) {
        self.unsaid += text;
        self.is_written = is_written;
    }

    /// The whole words that begin before the end of this much more sound.
    pub fn add_sound(&mut self, samples: usize, sample_rate: u32) -> Option<Clause> {
        let words = self.words_before(self.samples + samples, sample_rate);
        self.samples += samples;
        self.take(words.last()?.text_end, words, samples)
    }

    /// All the text that is left when the sound has ended.
    pub fn finish(mut self, sample_rate: u32) -> Option<Clause> {
        self.take(self.unsaid.len(), self.words_before(usize::MAX, sample_rate), 0)
    }

    fn words_before(&self, until: usize, sample_rate: u32) -> Vec<WordMark> {
        let sample_at = |byte: usize| MS_PER_BYTE * (self.said + byte) * sample_rate as usize / 1000;
        let mut words: Vec<WordMark> = Vec::new();
        for text_end in word_ends(&self.unsaid, self.is_written) {
            if sample_at(words.last().map_or(0, |word| word.text_end)) >= until {
                break;
            }
            words.push(WordMark { text_end, sample_end: sample_at(text_end).saturating_sub(self.samples) });
        }
        words
    }

    fn take(&mut self, bytes: usize, words: Vec<WordMark>, samples: usize) -> Option<Clause> {
        self.said += bytes;
        (bytes > 0).then(|| Clause { text: self.unsaid.drain(..bytes).collect(), words, samples })
    }
}

/// In scripts that have no spaces, each character counts as a word.
fn word_ends(text: &str, is_whole: bool) -> impl Iterator<Item = usize> {
    let stands_alone = |letter: char| ('\u{2e80}'..'\u{ac00}').contains(&letter);
    let following = text.chars().skip(1).map(Some).chain([None]);
    text.char_indices().zip(following).filter_map(move |((at, letter), after)| {
        let ends = !letter.is_whitespace() && (stands_alone(letter) || after.map_or(is_whole, char::is_whitespace));
        ends.then(|| at + letter.len_utf8())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_keep_pace_with_sound() {
        let short = |clause: Option<Clause>| {
            let Clause { text, words, samples } = clause.unwrap();
            format!("{text:?}{:?} {samples}", Vec::from_iter(words.iter().map(|word| word.sample_end)))
        };
        let mut times = WordTimes::default();
        times.add_text("One two three", false);
        assert_eq!(short(times.add_sound(300, 1000)), "\"One two\"[195, 455] 300");
        times.add_text(" 你好", true);
        assert_eq!(short(times.add_sound(300, 1000)), "\" three\"[545] 300");
        assert_eq!(short(times.finish(1000)), "\" 你好\"[505, 700] 0");
    }

    #[test]
    fn a_word_that_may_go_on_waits_but_its_sound_is_counted() {
        let mut times = WordTimes::default();
        times.add_text("Won", false);
        assert_eq!(times.add_sound(300, 1000), None);
        times.add_text("derful", true);
        assert_eq!(times.add_sound(300, 1000).unwrap().words, [WordMark { text_end: 9, sample_end: 285 }]);
    }
}
