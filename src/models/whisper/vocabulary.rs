//! Whisper's control tokens, and the tokens that a transcript may hold.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::compute::TokenMask;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::tokenizer::read_tokenizer;

/// A hint may take this many of the decoder's positions, and the transcript has the rest.
const MAX_HINT_TOKENS: usize = 200;

#[derive(Deserialize)]
struct Generation {
    /// Absent from the English-only models.
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    suppress_tokens: Vec<u32>,
}

pub struct Vocabulary {
    tokenizer: Tokenizer,
    previous: u32,
    start: u32,
    transcribe: u32,
    no_timestamps: u32,
    pub end: u32,
    pub languages: Vec<String>,
    /// The token of each language, if the model has them, and then the token for no speech.
    pub verdicts: Vec<u32>,
    pub words: TokenMask,
    /// It goes with random weights, whose transcripts have to be forced to a length.
    pub is_stand_in: bool,
}

impl Vocabulary {
    pub fn load(checkpoint: &Checkpoint, size: usize) -> Result<Self> {
        let tokenizer = read_tokenizer(checkpoint)?;
        if checkpoint.is_random {
            return Self::stand_in(tokenizer, size);
        }
        let generation: Generation = read_json(&checkpoint.file("generation_config.json")?)?;
        let id = |name: &str| {
            let token = tokenizer.token_to_id(&format!("<|{name}|>")).filter(|&token| (token as usize) < size);
            token.with_context(|| format!("its tokenizer has no <|{name}|>"))
        };
        let code = |token: &String| token.trim_matches(['<', '|', '>']).to_owned();
        let mut languages: Vec<String> = generation.lang_to_id.keys().map(code).collect();
        let mut verdicts: Vec<u32> = generation.lang_to_id.into_values().collect();
        ensure!(verdicts.iter().all(|&token| (token as usize) < size), "a language's token is not in its vocabulary");
        verdicts.push(id("nospeech").or_else(|_| id("nocaptions"))?);
        if languages.is_empty() {
            languages.push("en".into());
        }
        let end = id("endoftext")?;
        Ok(Self {
            previous: id("startofprev")?,
            start: id("startoftranscript")?,
            transcribe: id("transcribe")?,
            no_timestamps: id("notimestamps")?,
            words: TokenMask::new(size, |token| token <= end && !generation.suppress_tokens.contains(&token)),
            end,
            languages,
            verdicts,
            tokenizer,
            is_stand_in: false,
        })
    }

    /// Its last tokens serve as the control tokens, and its transcripts hold only plain words.
    pub fn stand_in(tokenizer: Tokenizer, size: usize) -> Result<Self> {
        let end = size.saturating_sub(6) as u32;
        let is_plain = |text: String| text.contains(|letter: char| letter.is_ascii_alphabetic());
        let words = TokenMask::new(size, |token| token < end && tokenizer.decode(&[token], true).is_ok_and(is_plain));
        ensure!((0..size).any(|token| words.allows(token)), "a vocabulary of {size} leaves no room for words");
        Ok(Self {
            previous: end + 1,
            start: end + 2,
            transcribe: end + 3,
            no_timestamps: end + 4,
            verdicts: vec![end + 5],
            languages: vec!["en".into()],
            end,
            words,
            tokenizer,
            is_stand_in: true,
        })
    }

    /// The tokens after which the model says what language it hears, if any.
    pub fn opening(&self, hint: Option<&str>) -> Vec<u32> {
        let hint = hint.map(str::trim).filter(|hint| !hint.is_empty());
        let encoded = hint.and_then(|hint| {
            let tail = hint.char_indices().rev().nth(8 * MAX_HINT_TOKENS).map_or(hint, |(start, _)| &hint[start..]);
            self.tokenizer.encode_fast(format!(" {tail}"), false).ok()
        });
        let Some(encoded) = encoded else { return vec![self.start] };
        let words: Vec<u32> = encoded.get_ids().iter().copied().filter(|&token| token < self.end).collect();
        [&[self.previous], &words[words.len().saturating_sub(MAX_HINT_TOKENS)..], &[self.start]].concat()
    }

    /// The tokens that follow the opening, for an index into `languages`.
    pub fn task(&self, language: usize) -> Vec<u32> {
        match self.verdicts.len() {
            1 => vec![self.no_timestamps],
            _ => vec![self.verdicts[language], self.transcribe, self.no_timestamps],
        }
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens, true).unwrap_or_default()
    }
}
