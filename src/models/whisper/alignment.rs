//! The times of a window's words, by dynamic time warping over the alignment heads' attention. It needs no device.

use std::ops::Range;

use super::transcription::Rules;
use crate::models::roles::TimedWord;
use crate::models::segments::{ROW, SECOND, loud_rows};
use crate::text::is_unspaced;

// All these lengths are in the encoder's rows, which are as long as those of `loud_rows`.
/// Attention moves on to a token this long before its sound does, by `benches/run times` on whisper-base.
const LEAD: usize = 4;
/// A word reaches no further before its first token's strongest attention, or after its last's.
const REACH: (usize, usize) = (15, 30);
/// A longer silence is not within a word.
const LONGEST_CLOSURE: usize = 5;

/// What a window's decoding leaves.
pub struct Alignment {
    pub tokens: Vec<u32>,
    pub log_probs: Vec<f32>,
    /// For each of the window's rows.
    pub keys: Vec<f32>,
    /// For the choice of each token, and of any that came after them.
    pub queries: Vec<f32>,
}

impl Alignment {
    /// The window began with this `segment` of the samples.
    pub fn words(&self, rules: &Rules, samples: &[f32], segment: Range<usize>) -> Vec<TimedWord> {
        let words = into_words(rules.vocabulary.pieces(&self.tokens));
        if words.is_empty() {
            return Vec::new();
        }
        let attention = self.attention(rules.head_shape, segment.len().div_ceil(ROW));
        let (spans, is_loud) = (warp(&attention), loud_rows(&samples[segment.clone()]));
        // A head with nothing to look at rests on the window's first rows, or on other silence.
        let peak = |token: usize| {
            let weight =
                |row: &usize| if is_loud.get(row + LEAD) == Some(&true) { attention[token][*row] } else { 0.0 };
            let strongest = spans[token].clone().max_by(|a, b| weight(a).total_cmp(&weight(b)));
            strongest.unwrap_or(spans[token].start) + LEAD
        };
        let ms = |row: usize| ((segment.start + row * ROW).min(segment.end) / (SECOND / 1000)) as u32;
        let timed = |Word { text, tokens, last_spoken }: Word| {
            let start = if tokens.start == 0 { 0 } else { spans[tokens.start].start + LEAD };
            let start = start.max(peak(tokens.start).saturating_sub(REACH.0));
            let end = (spans[tokens.end - 1].end + LEAD).min(peak(last_spoken) + REACH.1);
            let rows = longest_sound(&is_loud, start..end);
            let log_prob = self.log_probs[tokens.clone()].iter().sum::<f32>() / tokens.len() as f32;
            TimedWord {
                text,
                start_ms: ms(rows.start),
                end_ms: ms(rows.end),
                tokens: self.tokens[tokens].into(),
                log_prob,
            }
        };
        words.into_iter().map(timed).collect()
    }

    /// The heads' weights together, for each token and the one that ended them, over the rows that hold sound.
    fn attention(&self, (heads, head_dim): (usize, usize), rows: usize) -> Vec<Vec<f32>> {
        let (width, scale) = (heads * head_dim, (head_dim as f32).sqrt().recip());
        // Every token gets a row, however short the sound.
        let keys = self.keys.chunks_exact(width).take(rows.max(self.tokens.len() + 1));
        let of_token = |query: &[f32]| {
            let mut sums = vec![0.0; keys.len()];
            for (head, query) in query.chunks_exact(head_dim).enumerate() {
                let mut weights: Vec<f32> =
                    keys.clone().map(|key| scale * dot(query, &key[head * head_dim..])).collect();
                let most = weights.iter().copied().fold(f32::MIN, f32::max);
                weights.iter_mut().for_each(|weight| *weight = (*weight - most).exp());
                let total: f32 = weights.iter().sum();
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight / total);
            }
            sums
        };
        self.queries.chunks_exact(width).take(self.tokens.len() + 1).map(of_token).collect()
    }
}

/// Over the length of `a`. Separate sums let the compiler use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((whole, rest), mut sums) = (a.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in whole.iter().zip(b.as_chunks::<8>().0) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + rest.iter().zip(&b[a.len() - rest.len()..]).map(|(a, b)| a * b).sum::<f32>()
}

/// Deals the rows out to the tokens in order, at least one to each, so that they have the most attention in all. Each
/// row counts alike, since some draw every token's attention.
fn warp(attention: &[Vec<f32>]) -> Vec<Range<usize>> {
    let (tokens, rows) = (attention.len(), attention.first().map_or(0, Vec::len));
    // The best total so far of a path that has come to each token, and for each row whether that began there.
    let (mut best, mut begins) = (vec![f32::NEG_INFINITY; tokens], vec![false; rows * tokens]);
    for row in 0..rows {
        let norm = attention.iter().map(|weights| weights[row].powi(2)).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        for token in (0..tokens.min(row + 1)).rev() {
            let is_new = token == row || (token > 0 && best[token - 1] > best[token]);
            let before = if row == 0 { 0.0 } else { best[token - usize::from(is_new)] };
            (best[token], begins[row * tokens + token]) = (before + attention[token][row] / norm, is_new);
        }
    }
    let (mut spans, mut end) = (vec![0..0; tokens], rows);
    for (token, span) in spans.iter_mut().enumerate().rev() {
        *span = (0..end).rfind(|row| begins[row * tokens + token]).unwrap_or(0)..end;
        end = span.start;
    }
    spans
}

/// Warping gives every pause to some word. This leaves it out again.
fn longest_sound(is_loud: &[bool], rows: Range<usize>) -> Range<usize> {
    let loud: Vec<usize> = rows.clone().filter(|&row| is_loud.get(row) == Some(&true)).collect();
    let longest = loud.chunk_by(|a, b| b - a <= LONGEST_CLOSURE + 1).max_by_key(|sound| sound.len());
    longest.map_or(rows, |sound| sound[0]..sound[sound.len() - 1] + 1)
}

struct Word {
    text: String,
    tokens: Range<usize>,
    /// Its last token that is not punctuation.
    last_spoken: usize,
}

/// A word begins at a space. In a script that has none, each piece is a word.
fn into_words(pieces: Vec<(String, Range<usize>)>) -> Vec<Word> {
    let mut words: Vec<Word> = Vec::new();
    for (text, tokens) in pieces {
        let (is_spoken, last) = (text.contains(char::is_alphanumeric), tokens.end - 1);
        let begins = |word: &Word| match text.chars().next() {
            Some(first) if first.is_whitespace() => !word.text.trim().is_empty(),
            Some(first) if first.is_alphanumeric() && word.text.contains(char::is_alphanumeric) => {
                is_unspaced(first) || word.text.ends_with(is_unspaced)
            }
            _ => false,
        };
        match words.last_mut().filter(|word| !begins(word)) {
            Some(word) => {
                word.text += &text;
                word.tokens.end = tokens.end;
                word.last_spoken = if is_spoken { last } else { word.last_spoken };
            }
            None => words.push(Word { text, tokens, last_spoken: last }),
        }
    }
    if let Some(space) = words.pop_if(|word| word.text.trim().is_empty()) {
        words.last_mut().into_iter().for_each(|word| word.text += &space.text);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warping_keeps_the_order_and_gives_every_token_a_row() {
        let attention =
            [[9., 9., 0., 0., 0., 1.], [0., 0., 1., 0., 0., 0.], [5., 0., 1., 9., 0., 0.], [0., 0., 0., 0., 9., 9.]];
        assert_eq!(warp(&attention.map(Vec::from)), [0..2, 2..3, 3..4, 4..6]);
    }

    #[test]
    fn words_begin_at_spaces_or_at_each_piece_of_a_script_with_none() {
        let pieces = [" \"", "Go", "od", ",\"", " ", "é", "「", "東京", "は", "。", "OK", " "];
        let words = into_words((0..).zip(pieces).map(|(index, text)| (text.into(), index..index + 1)).collect());
        let texts = Vec::from_iter(words.iter().map(|word| &word.text));
        assert_eq!(texts, [" \"Good,\"", " é「", "東京", "は。", "OK "]);
        assert_eq!((words[0].tokens.clone(), words[0].last_spoken), (0..4, 2));
    }
}
