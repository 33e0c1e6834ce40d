//! Parakeet's tokens: their text, the alphabets that they belong to, and the words that they add up to.

use std::collections::HashMap;

use anyhow::Result;
use whatlang::Script;

use super::Config;
use super::search::Emission;
use crate::compute::TokenMask;
use crate::models::conformer::ROW_MS;
use crate::models::hub::Checkpoint;
use crate::models::roles::TimedWord;
use crate::models::tokenizer::read_tokenizer;

pub struct Vocabulary {
    /// With a space before those that start a word. A control token has no text.
    pieces: Vec<String>,
    tokens: HashMap<String, u32>,
    /// Those of the pieces that have letters.
    scripts: Vec<Option<Script>>,
    pub blank: u32,
    /// How many frames each of the joint's last outputs moves on by.
    pub durations: Vec<usize>,
    pub max_symbols: usize,
    /// It goes with random weights, whose transcripts have to be forced to a length.
    pub is_stand_in: bool,
}

impl Vocabulary {
    pub fn load(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        let tokenizer = read_tokenizer(checkpoint)?;
        let piece = |token: u32| {
            let piece = tokenizer.id_to_token(token).filter(|piece| !(piece.starts_with('<') && piece.ends_with('>')));
            piece.unwrap_or_default().replace(if checkpoint.is_random { 'Ġ' } else { '▁' }, " ")
        };
        Ok(Self::new((0..config.vocab_size as u32).map(piece).collect(), config, checkpoint.is_random))
    }

    pub fn new(pieces: Vec<String>, config: &Config, is_stand_in: bool) -> Self {
        Self {
            tokens: pieces.iter().cloned().zip(0..).collect(),
            scripts: pieces.iter().map(|piece| whatlang::detect_script(piece)).collect(),
            pieces,
            blank: config.blank_token_id,
            durations: config.durations.clone(),
            max_symbols: config.max_symbols_per_step,
            is_stand_in,
        }
    }

    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, token: u32) -> &str {
        self.pieces.get(token as usize).map_or("", String::as_str)
    }

    pub fn has_script(&self, script: Script) -> bool {
        self.scripts.contains(&Some(script))
    }

    /// The tokens that `text` may begin with.
    pub fn beginnings<'a>(&'a self, text: &'a str) -> impl Iterator<Item = u32> + 'a {
        let ends = text.char_indices().map(|(at, letter)| at + letter.len_utf8()).take(16);
        ends.filter_map(|end| self.tokens.get(&text[..end]).copied())
    }

    /// Leaves out the letters of other scripts.
    pub fn mask(&self, scripts: &[Script]) -> TokenMask {
        TokenMask::new(self.size() + self.durations.len(), |token| match self.scripts.get(token as usize) {
            _ if self.is_stand_in => {
                token != self.blank
                    && self.piece(token).strip_prefix(' ').is_some_and(|word| word.starts_with(char::is_alphabetic))
            }
            Some(script) => script.is_none_or(|script| scripts.contains(&script)),
            None => false,
        })
    }

    /// `start_ms` is the time of the first frame.
    pub fn words(&self, emissions: &[Emission], start_ms: u32) -> Vec<TimedWord> {
        let time = |frame: usize| start_ms + frame as u32 * ROW_MS;
        let written = Vec::from_iter(emissions.iter().filter(|own| !self.piece(own.token).is_empty()));
        let mut words: Vec<TimedWord> = Vec::new();
        for tokens in written.chunk_by(|_, next| !self.piece(next.token).starts_with(' ')) {
            let text: String = tokens.iter().map(|own| self.piece(own.token)).collect();
            // Punctuation may come long after its word, and a lone space before it.
            let mut spoken = tokens.iter().filter(|own| self.piece(own.token).contains(char::is_alphanumeric));
            let first = spoken.next().unwrap_or(&tokens[0]);
            let last = spoken.next_back().unwrap_or(first);
            let (start_ms, end_ms) = (time(first.frame), time(last.frame + last.duration.max(1)));
            if text.trim().is_empty() {
                continue;
            } else if let Some(before) = words.last_mut() {
                before.end_ms = before.end_ms.min(start_ms);
            }
            let log_prob = tokens.iter().map(|own| own.log_prob).sum::<f32>() / tokens.len() as f32;
            words.push(TimedWord {
                text: format!(" {}", text.trim()),
                start_ms,
                end_ms,
                log_prob,
                tokens: tokens.iter().map(|own| own.token).collect(),
            });
        }
        words
    }
}
