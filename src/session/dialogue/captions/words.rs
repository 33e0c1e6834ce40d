//! One turn's words, pieced together from passes over windows that overlap.
//!
//! A word is settled without the punctuation after it, since a pass closes whatever its window cuts off. That comes with
//! the next word, from the pass that also chose that word's capital.

use std::collections::VecDeque;
use std::ops::Range;

use crate::engine::TimedWord;
use crate::session::input::SAMPLES_PER_MS as MS;
use crate::session::turns::has_words;
use crate::text::is_unspaced;

/// Two passes may place one word this far apart.
const JITTER: u64 = 320 * MS;
/// No word is taken to be longer, so that none can hold a window open.
const LONGEST_WORD: u64 = 1500 * MS;
/// The same for a number in figures, which may be a whole telephone number.
const LONGEST_NUMBER: u64 = 8000 * MS;
/// More of the settled words than any window reaches back over.
const RECENT_WORDS: usize = 48;
/// A word this likely needs no second pass.
const SURE: f32 = -0.05;
const CLOSING_MARKS: [char; 14] = ['.', ',', '!', '?', ';', ':', '…', '。', '，', '、', '！', '？', '；', '：'];

#[derive(Default)]
pub struct Words {
    /// It only grows.
    settled: String,
    /// The punctuation after it, according to the latest pass.
    closing: String,
    /// The last of its words, each with its offset in it.
    recent: VecDeque<(usize, Word)>,
    tentative: Vec<Word>,
}

struct Word {
    text: String,
    /// On the audio's clock.
    span: Range<u64>,
    is_trusted: bool,
}

impl Word {
    fn is(&self, other: &Self) -> bool {
        self.distance(other) <= JITTER && letters(&self.text) == letters(&other.text)
    }

    /// By the nearer end, since either may be stretched into a pause.
    fn distance(&self, other: &Self) -> u64 {
        self.span.start.abs_diff(other.span.start).min(self.span.end.abs_diff(other.span.end))
    }

    fn is_number(&self) -> bool {
        self.text.contains(char::is_numeric)
    }
}

impl Words {
    /// Begins with a text that was heard without times, up to `end`.
    pub fn after(text: &str, end: u64) -> Self {
        let mut words = Self::default();
        words.hear(&(end..end), vec![TimedWord { text: text.into(), ..TimedWord::default() }]);
        words.settle_all();
        words
    }

    /// Takes what a pass has heard after the settled words, in place of what the last pass heard there.
    pub fn hear(&mut self, window: &Range<u64>, heard: Vec<TimedWord>) {
        let last = self.recent.back().map(|(_, last)| last);
        // A pass that misses even the settled words is no evidence against the others.
        if heard.is_empty() && last.is_some_and(|last| last.span.start >= window.start) {
            return;
        }
        let place = |ms: u32| window.end.min(window.start + u64::from(ms) * MS);
        let read = |TimedWord { text, start_ms, end_ms, log_prob, .. }| {
            let word = Word { text, span: place(start_ms)..place(end_ms.max(start_ms)), is_trusted: log_prob >= SURE };
            Word { is_trusted: word.is_trusted || self.tentative.iter().any(|earlier| earlier.is(&word)), ..word }
        };
        let mut words: Vec<Word> = heard.into_iter().map(read).collect();
        if let Some(last) = last {
            let known = self.count_repeated(window.start, &words);
            let ends_alike = words[..known].last().is_some_and(|own| letters(&own.text) == letters(&last.text));
            let grown = words.iter().enumerate().find_map(|(at, word)| Some((at, self.growth(word)?)));
            if let Some((at, growth)) = grown.filter(|_| !ends_alike) {
                words.splice(..=at, [growth]);
                self.closing.clear();
            } else {
                // The last settled word may have been written as several: "415 555" for "415-555".
                let is_part = |word: &&Word| !ends_alike && word.span.start.midpoint(word.span.end) <= last.span.end;
                let parts = words[known..].iter().take_while(is_part).count();
                let repeated = words.drain(..known + parts).next_back();
                match repeated {
                    Some(own) => self.closing = own.text[own.text.trim_end_matches(CLOSING_MARKS).len()..].into(),
                    None => words.iter_mut().take(1).for_each(|first| put_space_before(&mut first.text)),
                }
            }
        } else {
            words.drain(..words.iter().take_while(|word| !has_words(&word.text)).count());
            words.iter_mut().take(1).for_each(|first| first.text = first.text.trim_start().into());
        }
        self.tentative = words;
    }

    /// How many of a window's words are the settled ones again. The text decides, and times only break ties, since a
    /// word near a window's edge may be placed far from where the next pass places it.
    fn count_repeated(&self, start: u64, words: &[Word]) -> usize {
        let settled = Vec::from_iter(self.recent.iter().map(|(_, word)| word).filter(|word| word.span.end > start));
        let Some(last) = settled.last() else { return 0 };
        let expected = Vec::from_iter(settled.iter().map(|word| letters(&word.text)));
        let heard = Vec::from_iter(words.iter().take(2 * settled.len() + 2).map(|word| letters(&word.text)));
        let misfit = |count: usize| {
            let too_early = words.get(count).map_or(0, |next| last.span.end.saturating_sub(next.span.start));
            let too_late = words[..count].last().map_or(0, |own| own.span.start.saturating_sub(last.span.start));
            (strsim::generic_levenshtein(&expected, &heard[..count].to_vec()), too_early + too_late)
        };
        (0..=heard.len()).min_by_key(|count| misfit(*count)).unwrap_or(0)
    }

    /// What a word adds to the last settled ones, if it begins with them, as "415-555" does with "415".
    fn growth(&self, word: &Word) -> Option<Word> {
        let mut starts = self.recent.iter().filter(|(_, own)| own.span.start.abs_diff(word.span.start) <= JITTER);
        let rest = starts.find_map(|(offset, _)| {
            let known = letters(&self.settled[*offset..]);
            let (at, _) = word.text.char_indices().find(|(at, _)| letters(&word.text[..*at]) == known)?;
            Some(&word.text[at..]).filter(|rest| at > 0 && has_words(rest))
        })?;
        let span = self.settled_end().min(word.span.end)..word.span.end;
        Some(Word { text: rest.into(), span, is_trusted: word.is_trusted })
    }

    /// Settles the trusted words that end `least` before a window's edge, and any that ends `most` before it.
    pub fn settle(&mut self, edge: u64, least: u64, most: u64) {
        let is_ready = |&(at, word): &(usize, &Word)| {
            let longest = if word.is_number() { LONGEST_NUMBER } else { LONGEST_WORD };
            let age = edge.saturating_sub(word.span.end.min(word.span.start + longest));
            // The last word may be the start of a longer one, and a number's digits are regrouped as it goes on.
            let is_whole = self.tentative[at + 1..].iter().any(|later| !(word.is_number() && later.is_number()));
            age >= most || (age >= least && word.is_trusted && is_whole)
        };
        self.take(self.tentative.iter().enumerate().take_while(is_ready).count());
    }

    pub fn settle_all(&mut self) {
        self.take(self.tentative.len());
    }

    fn take(&mut self, count: usize) {
        for word in self.tentative.drain(..count) {
            let body = word.text.trim_end_matches(CLOSING_MARKS);
            self.settled += &std::mem::replace(&mut self.closing, word.text[body.len()..].into());
            let offset = self.settled.len();
            self.settled += body;
            self.recent.push_back((offset, word));
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_WORDS));
    }

    pub fn settled(&self) -> &str {
        &self.settled
    }

    /// The whole turn, if it ends with the latest pass. It begins with what is settled.
    pub fn text(&self) -> String {
        let tentative: String = self.tentative.iter().map(|word| word.text.as_str()).collect();
        format!("{}{}{tentative}", self.settled, self.closing)
    }

    pub fn settled_end(&self) -> u64 {
        self.recent.back().map_or(0, |(_, word)| word.span.end)
    }

    pub fn tentative_start(&self) -> Option<u64> {
        self.tentative.first().map(|word| word.span.start)
    }

    /// This position, or the start of the settled word that it would cut.
    pub fn word_boundary(&self, position: u64) -> u64 {
        let cut = self.recent.iter().find(|(_, word)| word.span.contains(&position));
        cut.map_or(position, |(_, word)| word.span.start.max(position.saturating_sub(LONGEST_WORD)))
    }

    /// The settled words that a window from this position does not hold.
    pub fn before(&self, position: u64) -> String {
        match self.recent.iter().find(|(_, word)| word.span.end > position) {
            Some((offset, _)) => self.settled[..*offset].into(),
            None => format!("{}{}", self.settled, self.closing),
        }
    }
}

fn letters(text: &str) -> String {
    text.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "")
}

fn put_space_before(text: &mut String) {
    if !text.starts_with(|first: char| first.is_whitespace() || is_unspaced(first)) {
        text.insert(0, ' ');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pass whose words each last 300 ms. A star marks one that is unlikely. Gives what is settled after it.
    fn pass(words: &mut Words, start_ms: u64, text: &str) -> String {
        let word = |(at, text): (u32, &str)| TimedWord {
            text: format!(" {}", text.replace('*', "")),
            start_ms: at * 300,
            end_ms: at * 300 + 300,
            log_prob: if text.contains('*') { -1.0 } else { 0.0 },
            ..TimedWord::default()
        };
        let heard: Vec<TimedWord> = (0..).zip(text.split_whitespace()).map(word).collect();
        let window = start_ms * MS..(start_ms + 300 * heard.len() as u64) * MS;
        words.hear(&window, heard);
        words.settle(window.end, 300 * MS, 1500 * MS);
        words.settled().into()
    }

    #[test]
    fn the_edges_of_a_window_leave_no_capitals_or_full_stops() {
        let mut words = Words::default();
        assert_eq!(pass(&mut words, 0, "We went to. The."), "We went to");
        assert_eq!(pass(&mut words, 380, "Went to the shop. It."), "We went to the shop");
        assert_eq!(pass(&mut words, 850, "The shop, it was shut."), "We went to the shop, it was");
        assert_eq!(pass(&mut words, 1500, ""), "We went to the shop, it was");
        assert_eq!(words.text(), "We went to the shop, it was shut.");
        assert_eq!((words.word_boundary(1000 * MS), words.before(980 * MS)), (980 * MS, "We went to".into()));
    }

    #[test]
    fn an_unlikely_word_waits_for_a_second_pass_or_for_time() {
        let mut words = Words::default();
        assert_eq!(pass(&mut words, 0, "I *sea a"), "I");
        assert_eq!(pass(&mut words, 0, "I *see a *bee in"), "I");
        assert_eq!(pass(&mut words, 0, "I *see a *pea in it"), "I see a");
        assert_eq!(pass(&mut words, 0, "I see a *key in it and so on"), "I see a key in it and so");
    }

    #[test]
    fn words_that_are_repeated_or_heard_anew_are_matched_by_their_times() {
        let mut words = Words::default();
        assert_eq!(pass(&mut words, 0, "- ..."), "");
        assert_eq!(pass(&mut words, 0, "no no no"), "no no");
        assert_eq!(pass(&mut words, 80, "no no no no way"), "no no no no");
        assert_eq!(pass(&mut words, 600, "know know way out"), "no no no no way");
    }

    #[test]
    fn a_word_that_moves_or_is_spelled_anew_is_not_sent_twice() {
        let mut words = Words::default();
        assert_eq!(pass(&mut words, 0, "they all appear to"), "they all appear");
        assert_eq!(pass(&mut words, 80, "they all apparently agree with it"), "they all appear agree with");
        assert_eq!(pass(&mut words, 1200, "apparently agree with us now"), "they all appear agree with us");
    }

    #[test]
    fn a_word_that_is_later_written_as_two_is_not_sent_twice() {
        let mut words = Words::default();
        words.hear(&(0..900 * MS), vec![TimedWord { text: " alright".into(), end_ms: 600, ..TimedWord::default() }]);
        words.settle_all();
        assert_eq!(pass(&mut words, 0, "all right then we go"), "alright then we");
    }

    #[test]
    fn a_number_that_goes_on_after_a_part_has_settled_loses_and_repeats_nothing() {
        let mut words = Words::default();
        for (text, end_ms, expected) in
            [(" 415.", 1000, "415"), (" 415-555", 2400, "415-555"), (" 4155550132.", 4200, "415-5550132")]
        {
            words.hear(&(0..5000 * MS), vec![TimedWord { text: text.into(), end_ms, ..TimedWord::default() }]);
            let before = words.settled().to_owned();
            words.settle(u64::from(end_ms) * MS, 300 * MS, 1500 * MS);
            assert_eq!(words.settled(), before, "it reaches the window's edge");
            words.settle_all();
            assert_eq!(words.settled(), expected);
        }
        assert_eq!(words.text(), "415-5550132.");
    }

    #[test]
    fn a_number_waits_for_its_end_and_a_piece_is_continued() {
        let mut words = Words::after("Call me.", 900 * MS);
        assert_eq!(pass(&mut words, 900, "On 415 5"), "Call me. On");
        assert_eq!(pass(&mut words, 900, "On 415-555 0132 now"), "Call me. On 415-555 0132");
    }
}
