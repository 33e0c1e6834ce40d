//! What a conversation's context holds, and which units its window drops. It only counts; the loop moves the cache.

use std::collections::VecDeque;
use std::ops::Range;

use super::writer::{MAX_WRITTEN, Vocabulary};
use crate::models::error::ModelError;
use crate::models::roles::Window;

#[derive(Default)]
pub struct History {
    window: Window,
    /// The instructions, any words from dropped units, and the token that ends the message.
    prompt: Vec<u32>,
    instructions: usize,
    previous: Vec<u32>,
    /// Each one's length with its closing tokens, and what the model said in it.
    units: VecDeque<(usize, Vec<u32>)>,
}

/// The tokens from `first` on move back by `distance`, and this part of the prompt has to be read again.
#[derive(Debug, PartialEq)]
pub struct Cut {
    pub first: usize,
    pub distance: usize,
    pub changed: Range<usize>,
}

impl History {
    pub fn new(prompt: Vec<u32>, window: Window) -> Self {
        Self { window, instructions: prompt.len() - 1, prompt, ..Self::default() }
    }

    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Begins a unit whose input is this long, in a context of `room`. The latest unit is never dropped, since its
    /// closing tokens are read with this one.
    pub fn begin_unit(
        &mut self,
        input: usize,
        room: usize,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Cut>, ModelError> {
        let (most, old) = (room.saturating_sub(MAX_WRITTEN + 1), self.prompt.clone());
        let (mut held, mut dropped) = (input + self.units.iter().map(|(length, _)| length).sum::<usize>(), 0);
        let (wanted, units) = match self.window {
            Window::Basic { high, low } if old.len() + held > high.min(most) => {
                (if high <= most { low } else { low.min(most / 4 * 3) }, usize::MAX)
            }
            Window::Context { units, .. } => (most, units),
            Window::Basic { .. } | Window::Off => (usize::MAX, usize::MAX),
        };
        while (self.prompt.len() + held > wanted || self.units.len() > units)
            && self.units.len() > 1
            && let Some((length, words)) = self.units.pop_front()
        {
            (held, dropped) = (held - length, dropped + length);
            self.remember(&words, &vocabulary.previous, room);
        }
        if self.prompt.len() + held > most {
            return Err(ModelError::TooLong(format!("the model's context of {room} is full")));
        }
        self.units.push_back((input, Vec::new()));
        let (same, end) = (old.iter().zip(&self.prompt).take_while(|(a, b)| a == b).count(), self.prompt.len());
        // A unit is longer than all that it adds to the prompt.
        Ok((dropped > 0).then(|| Cut {
            first: old.len() + dropped,
            distance: old.len() + dropped - end,
            changed: same..end,
        }))
    }

    /// It wrote this many tokens, of which these were words.
    pub fn end_unit(&mut self, written: usize, words: Vec<u32>) {
        if let Some((length, own)) = self.units.back_mut() {
            (*length, *own) = (*length + written + 1, words);
        }
    }

    fn remember(&mut self, words: &[u32], heading: &[u32], room: usize) {
        let (Window::Context { tokens, .. }, [_, ..]) = (self.window, words) else { return };
        self.previous.extend(words);
        self.previous.drain(..self.previous.len().saturating_sub(tokens.min(room / 4)));
        self.prompt.splice(self.instructions..self.prompt.len() - 1, heading.iter().chain(&self.previous).copied());
    }
}
