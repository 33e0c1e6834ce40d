//! One reply at the talker: the text that it has yet to read, and the frames that it has yet to send.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use super::MAX_FRAMES;
use super::network::Row;
use crate::models::batch::Status;
use crate::models::qwen3_omni::code2wav::Codes;
use crate::models::roles::Prompt;

#[derive(Default)]
pub enum Phase {
    /// For something to say, in this voice and in answer to this prompt.
    Waiting(usize, Arc<Prompt>),
    Speaking,
    /// Any more text is cut.
    #[default]
    Finished,
}

#[derive(Default)]
pub struct SpokenReply {
    pub phase: Phase,
    /// The rows of its prompt that are not yet in the cache.
    pub prompt: VecDeque<Row>,
    pub has_begun: bool,
    /// The text after `tokens`.
    pub pieces: Vec<String>,
    pub tokens: VecDeque<u32>,
    /// The text that code2wav has not been sent.
    unsent: String,
    pub is_written: bool,
    pub has_read_end: bool,
    /// The codes that the next word is added to.
    pub latest: Vec<u32>,
    pub position: f32,
    /// Of every frame so far.
    pub first_codes: Vec<u32>,
    pub chunk: Vec<Vec<u32>>,
    pub frames_left: usize,
    pub random: fastrand::Rng,
}

impl SpokenReply {
    pub fn new(voice: usize, prompt: Arc<Prompt>, seed: u64) -> Self {
        Self { phase: Phase::Waiting(voice, prompt), random: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    /// Pieces wait until the tokens have run out, since a reply misses steps while it is on the CPU pool.
    pub fn status(&self) -> Status {
        match self.phase {
            Phase::Waiting(..) if !self.unsent.trim().is_empty() => Status::NeedsCpu,
            Phase::Speaking if !self.prompt.is_empty() || !self.tokens.is_empty() => Status::Ready,
            Phase::Speaking if !self.pieces.is_empty() => Status::NeedsCpu,
            Phase::Speaking if self.is_written => Status::Ready,
            _ => Status::Idle,
        }
    }

    pub fn add_piece(&mut self, piece: String) {
        self.unsent += &piece;
        if !piece.is_empty() && !matches!(self.phase, Phase::Finished) {
            self.pieces.push(piece);
        }
    }

    /// Gives the last output, if there is nothing more to say.
    pub fn end_text(&mut self) -> Option<Codes> {
        self.is_written = true;
        (self.status() == Status::Idle).then(|| self.finish()).flatten()
    }

    pub fn add_frame(&mut self, codes: Vec<u32>) {
        self.first_codes.push(codes[0]);
        self.latest.clone_from(&codes);
        self.chunk.push(codes);
        self.frames_left -= 1;
    }

    /// The speech is over, though the text may not be. Gives what is left to send.
    pub fn finish(&mut self) -> Option<Codes> {
        self.phase = Phase::Finished;
        (self.is_written || !self.chunk.is_empty()).then(|| Codes { is_last: self.is_written, ..self.send() })
    }

    pub fn send(&mut self) -> Codes {
        Codes {
            frames: take(&mut self.chunk),
            text: take(&mut self.unsent),
            is_written: self.is_written,
            is_last: false,
            is_cut_short: self.has_begun && !self.has_read_end || self.first_codes.len() == MAX_FRAMES,
        }
    }
}
