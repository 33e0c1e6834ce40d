//! Parakeet TDT: a FastConformer, and a transducer that gives each token a duration (Xu et al.,
//! <https://arxiv.org/abs/2304.06795>).

mod entry;
mod languages;
mod lead_in;
mod margins;
mod phrases;
mod router;
mod routes;
mod search;
mod silences;
#[cfg(test)]
mod tests;
mod transcription;
mod transducer;
pub mod trial;
mod vocabulary;

use anyhow::{Context, Result, ensure};
use derive_where::derive_where;
use serde::Deserialize;
use serde_json::Value;
use whatlang::Script;

use super::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use super::conformer::{self, Conformer, Features, Frontend, Pass};
use super::files::{Tensors, read_json};
use super::hub::Checkpoint;
use super::roles::{Transcript, Utterance};
use crate::compute::{Backend, Precision};
pub use entry::Entry;
use search::Search;
use transcription::Transcription;
use transducer::Transducer;
use vocabulary::Vocabulary;

#[derive(Debug, Deserialize)]
pub struct Config {
    encoder_config: conformer::Config,
    vocab_size: usize,
    blank_token_id: u32,
    decoder_hidden_size: usize,
    num_decoder_layers: usize,
    durations: Vec<usize>,
    max_symbols_per_step: usize,
}

impl Config {
    fn from_json(json: &Value) -> Result<Self> {
        let config: Self = serde_path_to_error::deserialize(json).context("cannot understand config.json")?;
        config.encoder_config.check()?;
        ensure!((config.blank_token_id as usize) < config.vocab_size, "its blank_token_id is not in its vocabulary");
        let sizes =
            [config.vocab_size / 16 + 1, config.decoder_hidden_size, config.num_decoder_layers, config.durations.len()];
        let is_sound =
            sizes.iter().all(|size| (1..1 << 16).contains(size)) && config.durations.iter().all(|frames| *frames < 100);
        ensure!(is_sound && config.max_symbols_per_step <= 100, "a size of its transducer is out of range");
        Ok(config)
    }
}

pub struct Parakeet<B: Backend> {
    frontend: Frontend,
    encoder: Conformer<B>,
    transducer: Transducer<B>,
    vocabulary: Vocabulary,
    languages: Vec<String>,
}

pub struct Memory<B: Backend> {
    encoder: conformer::Memory<B>,
    transducer: transducer::Scratch<B>,
}

#[derive_where(Default)]
pub enum State<B: Backend> {
    #[derive_where(default)]
    Idle,
    Given(Utterance),
    BetweenWindows(Transcription),
    Encoding(Transcription, Features, Pass<B>),
    Searching(Transcription, Search),
}

impl<B: Backend> Parakeet<B> {
    fn new(
        b: &mut B,
        config: &Config,
        tensors: &Tensors,
        vocabulary: Vocabulary,
        precision: Precision,
    ) -> Result<Self> {
        Ok(Self {
            frontend: Frontend::new(config.encoder_config.num_mel_bins),
            encoder: Conformer::new(b, &config.encoder_config, tensors, "encoder", precision)?,
            transducer: Transducer::new(b, config, tensors, precision)?,
            languages: languages::codes(vocabulary.has_script(Script::Cyrillic)),
            vocabulary,
        })
    }

    fn load(b: &mut B, checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        let config = Config::from_json(&read_json(&checkpoint.file("config.json")?)?)?;
        Self::new(b, &config, &Tensors::open(checkpoint)?, Vocabulary::load(checkpoint, &config)?, precision)
    }

    /// On a shared device stacking saves no arithmetic, so one window goes alone, in as many short steps as it takes.
    fn encode(&self, b: &mut B, mut batch: Batch<State<B>, Transcript>, memory: &mut Memory<B>) {
        let is_shared = batch.limits.is_shared;
        batch.ready.truncate(if is_shared { 1 } else { usize::MAX });
        let mut chosen = batch.select(Bound::Compute, |own| matches!(own.state, State::Encoding(..)));
        let (windows, mut passes): (Vec<&Features>, Vec<&mut Pass<B>>) = (chosen.iter_mut())
            .filter_map(|own| {
                if let State::Encoding(_, window, pass) = &mut own.state { Some((&*window, pass)) } else { None }
            })
            .unzip();
        let Some(encoded) = self.encoder.advance(b, passes[0], &windows, is_shared, &mut memory.encoder) else {
            return;
        };
        let (frames, width) = (self.transducer.frames(b, encoded, &mut memory.transducer), self.transducer.width());
        let spans = conformer::stack(windows.iter().map(|window| window.rows() * width));
        for (Sequence { state, .. }, span) in chosen.into_iter().zip(spans) {
            if let State::Encoding(transcription, ..) = std::mem::take(state) {
                let search = Search::new(transcription.rules(&self.vocabulary), frames[span].to_vec(), width);
                *state = State::Searching(transcription, search);
            }
        }
    }

    /// Gives a token or a blank to each hypothesis of each search.
    fn decode(&self, b: &mut B, batch: Batch<State<B>, Transcript>, scratch: &mut transducer::Scratch<B>) {
        let chosen = batch.select(Bound::Memory, |own| matches!(own.state, State::Searching(..)));
        let mut rows = Vec::new();
        for own in &chosen {
            if let State::Searching(transcription, search) = &own.state {
                rows.extend(search.rows(self.vocabulary.blank, &transcription.mask));
            }
        }
        let mut results = self.transducer.step(b, &rows, scratch).into_iter().enumerate();
        for Sequence { state, .. } in chosen {
            let State::Searching(mut transcription, mut search) = std::mem::take(state) else { continue };
            *state = match search.accept(transcription.rules(&self.vocabulary), &scratch.samples, &mut results) {
                None => State::Searching(transcription, search),
                Some(emissions) => {
                    transcription.add(&self.vocabulary, &emissions);
                    State::BetweenWindows(transcription)
                }
            };
        }
    }
}

impl<B: Backend> Model<B> for Parakeet<B> {
    type Input = Utterance;
    type Output = Transcript;
    type State = State<B>;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, _: Limits) -> Memory<B> {
        Memory { encoder: self.encoder.memory(b), transducer: Default::default() }
    }

    fn status(&self, state: &State<B>) -> Status {
        match state {
            State::Idle => Status::Idle,
            State::Given(_) | State::BetweenWindows(_) => Status::NeedsCpu,
            State::Encoding(..) | State::Searching(..) => Status::Ready,
        }
    }

    fn push(&self, sequence: &mut Sequence<State<B>, Transcript>, utterance: Utterance) {
        sequence.state = State::Given(utterance);
    }

    fn prepare(&self, Sequence { state, outputs, .. }: &mut Sequence<State<B>, Transcript>) {
        let mut transcription = match std::mem::take(state) {
            State::Given(utterance) => Transcription::new(&self.vocabulary, &self.languages, utterance),
            State::BetweenWindows(transcription) => transcription,
            other => return *state = other,
        };
        match transcription.next_window(&self.vocabulary, &self.frontend) {
            Some(window) => *state = State::Encoding(transcription, window, Pass::default()),
            None => outputs.push(transcription.finish()),
        }
    }

    /// The most urgent sequence decides whether this step encodes or decodes.
    fn step(&self, b: &mut B, batch: Batch<State<B>, Transcript>, memory: &mut Memory<B>) {
        match batch.ready[0].state {
            State::Encoding(..) => self.encode(b, batch, memory),
            _ => self.decode(b, batch, &mut memory.transducer),
        }
    }
}
