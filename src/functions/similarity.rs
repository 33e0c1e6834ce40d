//! How alike two short texts are in meaning.

use std::collections::HashSet;

use super::reading::words::{Word, split};

pub trait Similarity: Send + Sync {
    /// A cosine: near 0 for texts that have nothing in common, and over 0.5 for a paraphrase.
    fn between(&self, first: &str, second: &str) -> f32;
}

/// For a server with no sentence encoder: the cosine of the two sets of words.
pub struct WordsAlone;

impl Similarity for WordsAlone {
    fn between(&self, first: &str, second: &str) -> f32 {
        let stems =
            |text| HashSet::<_>::from_iter(split(text).into_iter().filter(Word::is_content).map(|word| word.stem));
        let (first, second) = (stems(first), stems(second));
        first.intersection(&second).count() as f32 / ((first.len() * second.len()).max(1) as f32).sqrt()
    }
}
