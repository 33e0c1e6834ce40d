//! The talker as a [`Model`]: a reply's text goes in token by token, and each step makes a frame of codes for every reply.

mod network;
mod reply;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::code2wav::{Codes, SAMPLE_RATE};
use super::{Sampling, vocoder};
use crate::compute::{Backend, KvShape, Layout, PAGE_TOKENS, PageTable, Pages, Precision, SamplingParams, TokenMask};
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::llama::PromptError;
use crate::models::roles::{self, Text, Voice};
use crate::models::sections::section;
use network::{Network, Row, Scratch};
use reply::{Phase, SpokenReply};

/// The reference's limit, which is over five minutes.
pub const MAX_FRAMES: usize = 4096;
/// The rows between the user's and the first frame.
const OPENING_ROWS: usize = 9;
/// The cache has this many tokens for each reply that it may be given at once.
const USUAL_SPEECH: usize = 2048;
const USUAL_FRAMES_PER_TOKEN: usize = 4;
/// A talker that has lost its way is stopped after this many frames, and this many more for each token of its text.
const SPARE_FRAMES: usize = 50;
const MAX_FRAMES_PER_TOKEN: usize = 12;

/// Text to the thinker's tokens, with no control tokens among them.
pub type Tokenise = Arc<dyn Fn(&str) -> Result<Vec<u32>, PromptError> + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    /// Names of its speakers, in any case.
    pub voices: Vec<String>,
    /// For the talker, and for the code predictor.
    pub sampling: [Sampling; 2],
    /// On the talker's own earlier codes.
    pub repetition_penalty: f32,
    /// Every reply's. `None` gives each its own.
    pub seed: Option<u64>,
    /// The length of a reply's first chunk, and of the rest.
    pub chunk_ms: [usize; 2],
    pub cache: CacheSize,
    /// The most rows of prompts in one step.
    pub prefill_chunk: usize,
    /// Random weights do not know when to end, so each reply is given a usual length.
    pub is_random: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub tokens: usize,
    /// The tokens that no prompt may take, so that a newcomer fails before a reply that is being heard.
    pub reserve: usize,
}

impl CacheSize {
    /// For this many usual replies at once, or for the longest reply to the longest prompt.
    pub fn new(context_tokens: usize, replies: usize) -> Self {
        let tokens = context_tokens.saturating_add(OPENING_ROWS + MAX_FRAMES).max(replies.saturating_mul(USUAL_SPEECH));
        Self { tokens, reserve: (tokens - context_tokens) / 4 }
    }
}

pub struct Talker<B: Backend> {
    network: Network<B>,
    tokenise: Tokenise,
    pub(super) settings: Settings,
    /// The code of each voice.
    speakers: Vec<u32>,
    first_codes: TokenMask,
    /// The samples of a frame.
    hop: usize,
}

#[derive(Default)]
pub struct State {
    reply: SpokenReply,
    table: PageTable,
}

pub struct Memory<B: Backend> {
    kv: B::Kv,
    pages: Pages,
    scratch: Scratch<B>,
}

impl<B: Backend> Memory<B> {
    /// The latest of the talker, and of the predictor.
    pub(super) fn logits(&self) -> &[B::Tensor; 2] {
        &self.scratch.logits
    }
}

impl<B: Backend> Talker<B> {
    /// `tokenise` is not called until there is a reply.
    pub fn new(
        b: &mut B,
        json: &Value,
        tensors: &Tensors,
        precision: Precision,
        settings: Settings,
        tokenise: Tokenise,
    ) -> Result<Self> {
        let network = Network::new(b, json, tensors, precision)?;
        let known = &network.config.speaker_id;
        let find = |name: &String| {
            known.get(&name.to_lowercase()).copied().with_context(|| {
                let names = Vec::from_iter(known.keys().map(String::as_str)).join(", ");
                format!("talker.voices has {name:?}, and its speakers are {names}")
            })
        };
        Ok(Self {
            speakers: settings.voices.iter().map(find).collect::<Result<_>>()?,
            first_codes: network.first_codes(!settings.is_random),
            hop: section::<vocoder::Config>(json, "/code2wav_config")?.hop()?,
            network,
            tokenise,
            settings,
        })
    }

    /// The shape of a worker's KV cache, and its tokens.
    pub fn cache(&self) -> (KvShape, usize) {
        (self.network.kv_shape(), self.settings.cache.tokens)
    }

    fn read_text(&self, reply: &mut SpokenReply) -> Result<(), ModelError> {
        if let Phase::Waiting(voice, asked) = &reply.phase {
            let speaker = *self.speakers.get(*voice).ok_or(ModelError::Prompt("there is no such voice".into()))?;
            let no_newline = ModelError::Prompt("the tokenizer has no token for a new line".into());
            let newline = *(self.tokenise)("\n")?.first().ok_or(no_newline)?;
            reply.prompt = self.network.prompt(asked, speaker, newline);
            reply.position = reply.prompt.back().map_or(0.0, |row| row.position[0] + 1.0);
            reply.latest = vec![self.network.config.codec_bos_id];
            reply.frames_left = if self.settings.is_random { 1 } else { SPARE_FRAMES };
            reply.phase = Phase::Speaking;
        }
        // One at a time, so that they are the thinker's own tokens again.
        for piece in std::mem::take(&mut reply.pieces) {
            let tokens = (self.tokenise)(&piece)?;
            let each = if self.settings.is_random { USUAL_FRAMES_PER_TOKEN } else { MAX_FRAMES_PER_TOKEN };
            reply.frames_left += each * tokens.len();
            reply.tokens.extend(tokens);
        }
        Ok(())
    }

    /// The input for the next frame, unless it has to wait for more text. After the text come one mark to say that it
    /// has ended, and then padding.
    fn next_row(&self, reply: &mut SpokenReply) -> Option<Row> {
        let word = match reply.tokens.pop_front() {
            Some(token) => token,
            None if !reply.is_written || !reply.pieces.is_empty() => return None,
            None if std::mem::replace(&mut reply.has_read_end, true) => self.network.marks.tts_pad_token_id,
            None => self.network.marks.tts_eos_token_id,
        };
        let row = Row { word, state: None, codes: std::mem::take(&mut reply.latest), position: [reply.position; 3] };
        reply.position += 1.0;
        Some(row)
    }

    /// For each of these replies, for one group after another.
    fn rules<'a>(&'a self, speaking: &'a mut [&mut Sequence<State, Codes>]) -> Vec<SamplingParams<'a>> {
        let Settings { sampling: [own, predictor], repetition_penalty, .. } = self.settings;
        let mut draws = Vec::new();
        for _ in 0..self.network.config.num_code_groups {
            draws.extend(speaking.iter_mut().map(|sequence| sequence.state.reply.random.f32()));
        }
        let first = speaking.iter().zip(&draws).map(|(sequence, &draw)| SamplingParams {
            mask: Some(&self.first_codes),
            repetition_penalty,
            earlier: &sequence.state.reply.first_codes,
            ..own.params(draw)
        });
        first.chain(draws[speaking.len()..].iter().map(|&draw| predictor.params(draw))).collect()
    }

    fn take_frame(&self, sequence: &mut Sequence<State, Codes>, codes: Vec<u32>, pages: &mut Pages) {
        let State { reply, table } = &mut sequence.state;
        let has_ended = codes[0] == self.network.config.codec_eos_token_id;
        if !has_ended {
            reply.add_frame(codes);
        }
        let is_first = reply.first_codes.len() == reply.chunk.len();
        let samples = self.settings.chunk_ms[usize::from(!is_first)].saturating_mul(SAMPLE_RATE as usize) / 1000;
        if has_ended || reply.frames_left == 0 || reply.first_codes.len() == MAX_FRAMES {
            pages.truncate(table, 0);
            sequence.outputs.extend(reply.finish());
        } else if reply.chunk.len() >= samples.div_ceil(self.hop) {
            sequence.outputs.push(reply.send());
        }
    }
}

impl<B: Backend> Model<B> for Talker<B> {
    type Input = Text;
    type Output = Codes;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, limits: Limits) -> Memory<B> {
        let pages = self.settings.cache.tokens.div_ceil(PAGE_TOKENS);
        let kv = b.kv(self.network.kv_shape(), pages);
        Memory { kv, pages: Pages::new(pages), scratch: self.network.scratch(b, limits.batch) }
    }

    fn status(&self, state: &State) -> Status {
        state.reply.status()
    }

    /// Only the next reply has to wait.
    fn accepts(&self, State { reply, .. }: &State) -> bool {
        !reply.is_written || reply.status() == Status::Idle
    }

    fn push(&self, sequence: &mut Sequence<State, Codes>, input: Text) {
        let reply = &mut sequence.state.reply;
        match input {
            Text::Start(delivery, prompt) => {
                *reply =
                    SpokenReply::new(delivery.voice, prompt, self.settings.seed.unwrap_or_else(|| fastrand::u64(..)));
            }
            Text::Piece(piece) => reply.add_piece(piece),
            Text::End => sequence.outputs.extend(reply.end_text()),
        }
    }

    fn prepare(&self, sequence: &mut Sequence<State, Codes>) {
        if let Err(error) = self.read_text(&mut sequence.state.reply) {
            sequence.state.reply.phase = Phase::Finished;
            sequence.failure = Some(error);
        }
    }

    fn step(&self, b: &mut B, batch: Batch<State, Codes>, m: &mut Memory<B>) {
        let unread = |sequence: &Sequence<State, Codes>| sequence.state.reply.prompt.len();
        let mut due =
            batch.ready.iter().enumerate().filter(|(at, own)| *at == 0 || !(batch.limits.is_shared && own.can_wait));
        let (bound, mut prompt_rows) = match due.any(|(_, sequence)| unread(sequence) > 0) {
            true => (Bound::Compute, self.settings.prefill_chunk.max(1)),
            false => (Bound::Memory, 0),
        };
        let mut unclaimed = prompt_rows;
        let chosen = batch.select(bound, |sequence| {
            let joins = unread(sequence) == 0 || unclaimed > 0;
            unclaimed = unclaimed.saturating_sub(unread(sequence));
            joins
        });

        let (mut rows, mut layout, mut wanted, mut speaking) = (Vec::new(), Layout::default(), Vec::new(), Vec::new());
        for sequence in chosen {
            let State { reply, table } = &mut sequence.state;
            if !std::mem::replace(&mut reply.has_begun, true) {
                // The reply before may have been cut short.
                m.pages.truncate(table, 0);
            }
            let (before, count) = (rows.len(), reply.prompt.len().min(prompt_rows));
            let is_crowding =
                count > 0 && m.pages.free() * PAGE_TOKENS < self.settings.cache.reserve + reply.prompt.len();
            prompt_rows -= count;
            rows.extend(reply.prompt.drain(..count));
            rows.extend(reply.prompt.is_empty().then(|| self.next_row(reply)).flatten());
            if is_crowding || m.pages.extend(table, rows.len() - before, |_, _| {}).is_err() {
                rows.truncate(before);
                reply.phase = Phase::Finished;
                sequence.outputs.extend((!reply.chunk.is_empty()).then(|| reply.send()));
                sequence.failure = Some(ModelError::CacheFull("talker"));
                continue;
            }
            layout.push(rows.len() - before, table);
            if rows.len() > before + count {
                wanted.push(rows.len() as u32 - 1);
                speaking.push(sequence);
            }
        }
        if !rows.is_empty() {
            self.network.forward(b, &rows, &layout, &wanted, &mut m.kv, &mut m.scratch);
        }
        if !speaking.is_empty() {
            let frames = self.network.frames(b, &self.rules(&mut speaking), &mut m.scratch);
            for (sequence, codes) in speaking.into_iter().zip(frames) {
                self.take_frame(sequence, codes, &mut m.pages);
            }
        }
    }

    fn close(&self, mut state: State, memory: &mut Memory<B>) {
        memory.pages.truncate(&mut state.table, 0);
    }

    /// It reads a token for each frame. One that waits for text has none, or its thinker might never write more.
    fn backlog(&self, State { reply, .. }: &State) -> Duration {
        let frames = reply.pieces.len() + reply.tokens.len() + reply.chunk.len();
        let frames = if reply.status() == Status::Idle { 0 } else { frames };
        Duration::from_secs((frames * self.hop) as u64) / SAMPLE_RATE
    }
}

impl<B: Backend> roles::Talker<B> for Talker<B> {
    fn voices(&self) -> Vec<Voice> {
        let voice = |name: &String| Voice {
            name: name.to_lowercase(),
            sample_rate: SAMPLE_RATE,
            language: None,
            is_untimed: true,
        };
        self.settings.voices.iter().map(voice).collect()
    }
}
