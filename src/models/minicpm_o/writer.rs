//! Chooses the tokens of a unit, and follows the model's turns through them.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::compute::{SamplingParams, TokenMask};
use crate::models::error::ModelError;
use crate::models::files::read_json;
use crate::models::hub::Checkpoint;
use crate::models::llama::{Chat, Detokenizer};
use crate::models::roles::{DuplexFrame, DuplexUnit, Turn};

/// In one unit, with the token that ends it.
pub const MAX_WRITTEN: usize = 20;
/// A unit ends before it would have this many characters, which is about a second of speech.
const MAX_CHARACTERS: usize = 28;
const PENALISED_WORDS: usize = 512;
const TEMPERATURE: f32 = 0.7;
/// What it was trained with.
const USUAL_INSTRUCTIONS: &str = "Streaming Omni Conversation.";

pub struct Vocabulary {
    chat: Chat,
    /// These each open and close.
    pub unit: [u32; 2],
    pub image: [u32; 2],
    pub slice: [u32; 2],
    message: [u32; 2],
    listen: u32,
    tts_bos: u32,
    turn_eos: u32,
    chunk_eos: u32,
    chunk_tts_eos: u32,
    /// Stands before the words of dropped units, in the prompt.
    pub previous: Vec<u32>,
    /// What the second draw may give, and those of them that are text.
    allowed: TokenMask,
    words: TokenMask,
}

impl Vocabulary {
    pub fn new(checkpoint: &Checkpoint, chat: Chat) -> Result<Self> {
        let tokenizer = chat.tokenizer();
        let id = |name: &str| tokenizer.token_to_id(name).with_context(|| format!("its tokenizer has no {name}"));
        let pair = |name: &str| anyhow::Ok([id(&format!("<{name}>"))?, id(&format!("</{name}>"))?]);
        let settings: Option<Value> =
            checkpoint.optional_file("tokenizer_config.json")?.map(|path| read_json(&path)).transpose()?;
        let listed: Option<Vec<u32>> = serde_json::from_value(settings.unwrap_or_default()["bad_token_ids"].clone())
            .context("cannot understand bad_token_ids")?;
        let barred = [listed.unwrap_or_default(), vec![id("<|chunk_eos|>")?, id("<|tts_pad|>")?]].concat();
        let (size, added) = (chat.vocabulary as usize, tokenizer.get_added_tokens_decoder());
        let allowed = TokenMask::new(size, |token| !barred.contains(&token) && tokenizer.id_to_token(token).is_some());
        Ok(Self {
            unit: pair("unit")?,
            image: pair("image")?,
            slice: pair("slice")?,
            message: [id("<|im_start|>")?, id("<|im_end|>")?],
            listen: id("<|listen|>")?,
            tts_bos: id("<|tts_bos|>")?,
            turn_eos: id("<|turn_eos|>")?,
            chunk_eos: id("<|chunk_eos|>")?,
            chunk_tts_eos: id("<|chunk_tts_eos|>")?,
            previous: chat.encode("\n\nprevious: ")?,
            words: TokenMask::new(size, |token| allowed.allows(token as usize) && !added.contains_key(&token)),
            allowed,
            chat,
        })
    }

    pub fn prompt(&self, instructions: &str) -> Result<Vec<u32>, ModelError> {
        let text = format!("system\n{}", if instructions.is_empty() { USUAL_INSTRUCTIONS } else { instructions });
        let text = self.chat.encode_text(&text).map_err(|cause| ModelError::Prompt(cause.to_string()))?;
        Ok([&self.message[..1], &text, &self.message[1..]].concat())
    }

    pub fn ends_unit(&self, token: u32) -> bool {
        [self.listen, self.chunk_eos, self.chunk_tts_eos].contains(&token)
    }
}

#[derive(Default)]
pub struct Writer {
    unit: Unit,
    /// It has written something since its last turn ended, so it may not listen.
    is_in_turn: bool,
    /// As the session is to see it, for which a turn begins with its first word.
    turn: Turn,
    recent: Vec<u32>,
    detokenizer: Detokenizer,
    random: fastrand::Rng,
}

#[derive(Default)]
struct Unit {
    must_listen: bool,
    must_speak: bool,
    temperature: Option<f32>,
    written: usize,
    words: Vec<u32>,
    /// How many of those belong to a turn that has ended.
    earlier_words: usize,
    text: String,
}

impl Writer {
    pub fn begin_unit(&mut self, &DuplexUnit { must_yield, must_listen, must_speak, temperature, .. }: &DuplexUnit) {
        self.unit = Unit { must_listen: must_listen || must_yield, must_speak, temperature, ..Unit::default() };
        if must_yield || self.turn == Turn::Ending {
            (self.turn, self.detokenizer) = (Turn::Listening, Detokenizer::default());
        }
    }

    /// The first draw is from the model's own distribution, and decides only whether the unit ends. The second chooses.
    pub fn draws<'a>(&'a mut self, vocabulary: &'a Vocabulary) -> [SamplingParams<'a>; 2] {
        let temperature = self.unit.temperature.unwrap_or(TEMPERATURE);
        let raw = SamplingParams {
            temperature: f32::from(temperature > 0.0),
            draw: self.random.f32(),
            min_p: 0.0,
            ..SamplingParams::default()
        };
        let shaped = SamplingParams {
            temperature,
            draw: self.random.f32(),
            mask: Some(if self.unit.must_speak { &vocabulary.words } else { &vocabulary.allowed }),
            repetition_penalty: 1.05,
            divides_negatives: true,
            earlier: &self.recent,
            top_k: 20,
            top_p: 0.8,
            ..raw
        };
        [raw, shaped]
    }

    /// Gives the token that the draws come to.
    pub fn take(&mut self, [raw, shaped]: [u32; 2], vocabulary: &Vocabulary) -> u32 {
        self.unit.written += 1;
        let token = if self.unit.must_listen {
            self.end_turn();
            vocabulary.listen
        } else if self.unit.written == MAX_WRITTEN || (raw == vocabulary.chunk_eos && !self.unit.must_speak) {
            vocabulary.chunk_eos
        } else if vocabulary.words.allows(shaped as usize) {
            self.say(shaped, vocabulary)
        } else if shaped == vocabulary.listen && self.is_in_turn {
            vocabulary.tts_bos
        } else {
            shaped
        };
        if token == vocabulary.turn_eos {
            self.end_turn();
        } else if !vocabulary.ends_unit(token) {
            self.is_in_turn = true;
        }
        token
    }

    /// Gives the word back, or ends the unit if that has no room for it.
    fn say(&mut self, word: u32, Vocabulary { chat, chunk_eos, .. }: &Vocabulary) -> u32 {
        self.recent.push(word);
        self.recent.drain(..self.recent.len().saturating_sub(PENALISED_WORDS));
        let longer = chat.tokenizer().decode(&[&self.unit.words[self.unit.earlier_words..], &[word]].concat(), true);
        if longer.is_ok_and(|text| text.chars().count() >= MAX_CHARACTERS) {
            return *chunk_eos;
        }
        self.unit.words.push(word);
        let piece = self.detokenizer.push(chat, word);
        // Two turns within a unit are one to the session.
        let needs_space = self.turn == Turn::Ending && piece.starts_with(|c: char| c.is_ascii_alphanumeric());
        self.unit.text.extend([if needs_space { " " } else { "" }, &piece]);
        if self.turn == Turn::Ending || !self.unit.text.is_empty() {
            self.turn = Turn::Speaking;
        }
        word
    }

    fn end_turn(&mut self) {
        (self.is_in_turn, self.unit.earlier_words) = (false, self.unit.words.len());
        if self.turn == Turn::Speaking {
            self.turn = Turn::Ending;
        }
    }

    /// With the number of tokens that it wrote, and those that were words.
    pub fn end_unit(&mut self) -> (DuplexFrame, usize, Vec<u32>) {
        let Unit { written, words, text, .. } = std::mem::take(&mut self.unit);
        (DuplexFrame { turn: self.turn, text, ..DuplexFrame::default() }, written, words)
    }
}
