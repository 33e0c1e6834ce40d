//! Whisper's control tokens, and the tokens that a transcript may hold.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::compute::TokenMask;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::roles::Utterance;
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
    translate: u32,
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
            translate: id("translate")?,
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
            translate: end + 3,
            no_timestamps: end + 4,
            verdicts: vec![end + 5],
            languages: vec!["en".into()],
            end,
            words,
            tokenizer,
            is_stand_in: true,
        })
    }

    pub fn is_multilingual(&self) -> bool {
        self.verdicts.len() > 1
    }

    /// The tokens after which the model says what language it hears, if any. The hint among them is the prompt's end,
    /// the first keywords and the last of the earlier words. Those that do not all fit share the room evenly.
    pub fn opening(&self, Utterance { prompt, keywords, earlier, .. }: &Utterance) -> Vec<u32> {
        // So many characters make more tokens than fit, so the rest need not be encoded.
        let most = 8 * MAX_HINT_TOKENS;
        let tail = |text: &str| {
            let start = text.trim_end().char_indices().rev().nth(most).map_or(0, |(start, _)| start);
            self.encode(&text[start..])
        };
        let listed = keywords.iter().map(|keyword| keyword.trim()).filter(|keyword| !keyword.is_empty());
        let listed: String =
            listed.flat_map(|keyword| ", ".chars().chain(keyword.chars())).skip(2).take(most).collect();
        let listed = if listed.is_empty() { Vec::new() } else { self.encode(&(listed + ".")) };
        let (prompt, earlier) = (tail(prompt.as_deref().unwrap_or_default()), tail(earlier));

        let total = |share: usize| [&prompt, &listed, &earlier].map(|part| part.len().min(share)).iter().sum::<usize>();
        let share = (0..=MAX_HINT_TOKENS).rfind(|&share| total(share) <= MAX_HINT_TOKENS).unwrap_or(0);
        if total(share) == 0 {
            return vec![self.start];
        }
        let [prompt, earlier] = [&prompt, &earlier].map(|part| &part[part.len().saturating_sub(share)..]);
        [&[self.previous], prompt, &listed[..listed.len().min(share)], earlier, &[self.start]].concat()
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        let text = Some(text.trim()).filter(|text| !text.is_empty());
        let encoded = text.and_then(|text| self.tokenizer.encode_fast(format!(" {text}"), false).ok());
        encoded.iter().flat_map(|encoded| encoded.get_ids()).copied().filter(|&token| token < self.end).collect()
    }

    /// The tokens that follow the opening, for an index into `languages`.
    pub fn task(&self, language: usize, translates: bool) -> Vec<u32> {
        let task = if translates { self.translate } else { self.transcribe };
        match self.is_multilingual() {
            true => vec![self.verdicts[language], task, self.no_timestamps],
            false => vec![self.no_timestamps],
        }
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens, true).unwrap_or_default()
    }

    /// Their text, cut wherever a token ends with a whole character. Each piece comes with its tokens.
    pub fn pieces(&self, tokens: &[u32]) -> Vec<(String, Range<usize>)> {
        let (mut pieces, mut first, mut length) = (Vec::new(), 0, 0);
        for end in 1..=tokens.len() {
            let text = self.text(&tokens[..end]);
            if end == tokens.len() || !text.ends_with(char::REPLACEMENT_CHARACTER) {
                pieces.push((text.get(length..).unwrap_or_default().to_owned(), first..end));
                (first, length) = (end, text.len());
            }
        }
        pieces
    }
}
