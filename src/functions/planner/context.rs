//! What every part of the planner reads from.

use std::ops::Range;

use crate::functions::reading::Text;
use crate::functions::reading::words::{Word, sentences};
use crate::functions::record::{Record, Speaker};
use crate::functions::{Call, Similarity};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub record: &'a Record,
    pub similarity: &'a dyn Similarity,
    /// The caller's last turn.
    pub turn: usize,
}

/// The words that belong to one request.
#[derive(Clone, Debug)]
pub struct Scope {
    /// Its first turn.
    pub start: usize,
    /// Its part of the last turn, which may ask for other things too.
    pub focus: Range<usize>,
}

impl<'a> Context<'a> {
    pub fn text(&self, turn: usize) -> &'a Text {
        &self.record.turns[turn].text
    }

    /// Those of the last turn.
    pub fn words(&self) -> &'a [Word] {
        &self.text(self.turn).words
    }

    /// The caller's turns in a scope, each with its words that count.
    pub fn said(self, scope: &Scope) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let turns = (scope.start..=self.turn).filter(move |turn| self.record.turns[*turn].speaker == Speaker::Caller);
        turns.map(move |turn| {
            (turn, if turn == self.turn { scope.focus.clone() } else { 0..self.text(turn).words.len() })
        })
    }

    pub fn calls(self, turns: Range<usize>) -> impl DoubleEndedIterator<Item = &'a Call> {
        self.record.turns[turns].iter().filter_map(|turn| turn.call.as_ref())
    }

    /// Those that have been made since the last turn.
    pub fn new_calls(self) -> impl Iterator<Item = &'a Call> {
        self.calls(self.turn..self.record.turns.len())
    }
}

/// The places of the sentences among some words, which are cut at the edges of `within`.
pub fn sentence_places(words: &[Word], within: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    sentences(&words[within.clone()]).scan(within.start, |next, sentence| {
        *next += sentence.len();
        Some(*next - sentence.len()..*next)
    })
}
