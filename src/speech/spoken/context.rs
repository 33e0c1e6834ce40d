//! A written word among its neighbours.

use super::markup::Written;
use super::tables::is_among;

/// No rule looks further than this many words.
pub const REACH: usize = 12;

/// A rule may look back past punctuation, since a clause comes with the text before it. It may not look ahead past
/// punctuation, where the clause may have been cut.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    words: &'a [Written],
    at: usize,
    pub word: &'a Written,
    /// The words on either side, which are empty where punctuation intervenes.
    pub previous: &'a str,
    pub next: &'a str,
    pub in_equation: bool,
}

impl<'a> Context<'a> {
    pub fn new(words: &'a [Written], at: usize, in_equation: bool) -> Self {
        let word = &words[at];
        let previous = words[..at].last().filter(|word| word.pause.is_none()).map_or("", |word| &word.core);
        let next = words.get(at + 1).filter(|_| word.pause.is_none()).map_or("", |word| &word.core);
        Self { words, at, word, previous, next, in_equation }
    }

    /// The words before this one, nearest first, whatever the punctuation.
    pub fn behind(self) -> impl Iterator<Item = Self> {
        (0..self.at).rev().take(REACH).map(move |at| Self::new(self.words, at, self.in_equation))
    }

    /// The words after this one, up to the next punctuation.
    pub fn ahead(self) -> impl Iterator<Item = Self> {
        let places = (self.at + 1..self.words.len()).take(REACH);
        let unbroken = places.take_while(move |&at| self.words[at - 1].pause.is_none());
        unbroken.map(move |at| Self::new(self.words, at, self.in_equation))
    }

    /// The word `count` places back, whatever the punctuation.
    pub fn back(self, count: usize) -> &'a str {
        self.at.checked_sub(count).map_or("", |at| &self.words[at].core)
    }

    pub fn is_after(self, mark: char) -> bool {
        self.words[..self.at].last().is_some_and(|word| word.pause == Some(mark))
    }

    pub fn starts_sentence(self) -> bool {
        self.at == 0 || self.word.starts_line || ['.', '!', '?'].into_iter().any(|mark| self.is_after(mark))
    }

    /// The first item of the list or range that this word is in, as in "3/9, 3/10 or 3/12". That may be the word itself.
    pub fn first_in_list(self, is_item: impl Fn(&str) -> bool) -> Self {
        let (mut first, mut is_joined) = (self, false);
        for earlier in self.behind().take_while(|earlier| matches!(earlier.word.pause, None | Some(','))) {
            if is_among("and & or not to through thru - –", &earlier.word.core) {
                is_joined = true;
            } else if is_item(&earlier.word.core) && (is_joined || earlier.word.pause.is_some()) {
                (first, is_joined) = (earlier, false);
            } else {
                break;
            }
        }
        first
    }
}
