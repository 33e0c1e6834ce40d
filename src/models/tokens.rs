//! What a decoder is given in one step.

use std::ops::Range;

use super::embeddings::{self, Embeddings, Position};
use crate::compute::Layout;

/// The new tokens of several sequences.
#[derive(Default)]
pub struct TokenBatch {
    pub tokens: Vec<u32>,
    pub layout: Layout,
    /// The rows whose logits are wanted.
    pub wanted: Vec<u32>,
    /// The rows that are parts of media, in runs: where each starts, and which rows of that item it is.
    pub media: Vec<(usize, Embeddings, Range<usize>)>,
    /// The rows of sequences that have media, whose positions may not be their places in the sequence.
    moved: Vec<(usize, Position)>,
}

impl TokenBatch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.layout.clear();
        self.wanted.clear();
        self.media.clear();
        self.moved.clear();
    }

    /// Adds the last `rows` tokens of a sequence, whose pictures and sounds are among `media`.
    pub fn push(&mut self, tokens: &[u32], rows: usize, media: &[Embeddings]) {
        let mut position = tokens.len() - rows;
        if !media.is_empty() {
            self.moved.extend((self.tokens.len()..).zip(embeddings::positions(tokens, media).skip(position)));
        }
        for run in tokens[position..].chunk_by(|a, b| a == b) {
            match media.iter().find(|item| item.token == run[0]) {
                Some(item) => {
                    let first = tokens[..position].iter().filter(|&&token| token == item.token).count() % item.rows;
                    self.media.push((self.tokens.len(), item.clone(), first..first + run.len()));
                    self.tokens.extend(run.iter().map(|_| 0));
                }
                None => self.tokens.extend(run),
            }
            position += run.len();
        }
    }

    pub fn positions(&self) -> impl Iterator<Item = Position> {
        let mut moved = self.moved.iter().peekable();
        let places = self.layout.spans().iter().flat_map(|span| span.rows.clone().map(|row| (row, span.position(row))));
        places.map(move |(row, place)| moved.next_if(|(own, _)| *own == row).map_or([place as f32; 3], |(_, own)| *own))
    }

    /// Each row of a picture or sound, with what the media item has for it.
    pub fn media_rows(&self) -> impl Iterator<Item = (usize, &[f32])> {
        self.media.iter().flat_map(|(first, item, rows)| (*first..).zip(rows.clone().map(|row| item.row(row))))
    }
}
