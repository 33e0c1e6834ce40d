//! Whisper (Radford et al., <https://arxiv.org/abs/2212.04356>): the network, and the decoding of speech with it.

mod alignment;
mod entry;
mod heads;
pub mod network;
mod repetition;
#[cfg(test)]
pub(super) mod tests;
mod transcription;
pub(super) mod trunk;
mod vocabulary;

use anyhow::{Result, ensure};

use super::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use super::encoder::{STEP_COST, Slots};
use super::error::ModelError;
use super::files::Tensors;
use super::hub::Checkpoint;
use super::roles::{Recogniser, Transcript, Utterance};
use crate::compute::{Backend, Precision, Samples, SamplingParams};
use crate::config;
use crate::media::Mel;
pub use entry::Entry;
use heads::{AlignmentHeads, WithKeys};
pub(super) use network::Spectrogram;
use network::{Config, DecoderInput, Network};
use transcription::{Rules, Transcription};
pub(super) use trunk::{AUDIO_POSITIONS, Excerpt, Trunk};
use vocabulary::Vocabulary;

/// However long the hints beside it, a transcript may prefill this many tokens in a step: those that name its task.
const LEAST_ROWS: usize = 3;

pub struct Whisper<B: Backend> {
    network: Network<B>,
    heads: AlignmentHeads<B>,
    rules: Rules,
}

pub struct Memory<B: Backend> {
    slots: Slots<B>,
    /// Each slot has its own pages, for a window of audio and its text.
    kv: B::Kv,
    scratch: network::Scratch<B>,
    samples: Samples,
    queries: Vec<f32>,
}

impl<B: Backend> Whisper<B> {
    pub fn load(b: &mut B, checkpoint: &Checkpoint, precision: Precision, settings: &config::Hearing) -> Result<Self> {
        let config = Config::read(checkpoint)?;
        let vocabulary = Vocabulary::load(checkpoint, config.vocab_size)?;
        let tensors = Tensors::open(checkpoint)?;
        let network = Network::new(b, config, &tensors, precision)?;
        let heads = AlignmentHeads::new(b, &network, &tensors, heads::named(checkpoint)?, precision)?;
        Self::new(network, heads, vocabulary, settings)
    }

    fn new(
        network: Network<B>,
        heads: AlignmentHeads<B>,
        mut vocabulary: Vocabulary,
        settings: &config::Hearing,
    ) -> Result<Self> {
        let language = settings.language.to_lowercase();
        if vocabulary.is_stand_in && !["auto", "en"].contains(&language.as_str()) {
            vocabulary.languages.push(language.clone());
        }
        ensure!(
            language == "auto" || vocabulary.languages.contains(&language),
            "hearing.language is {language:?}, which is neither \"auto\" nor a code that the model knows"
        );
        let mel = Mel::new(network.config.num_mel_bins);
        let (min_window_s, head_shape) = (settings.min_window_s.get(), (heads.count, heads.head_dim));
        Ok(Self { network, heads, rules: Rules { vocabulary, mel, language, min_window_s, head_shape } })
    }

    /// Gives a token to each transcription whose window has been encoded, or prefills more of its hint.
    fn decode(&self, b: &mut B, batch: Batch<Transcription, Transcript>, memory: &mut Memory<B>) {
        let Memory { slots, kv, scratch, samples, queries } = memory;
        // The keys of a full window take about half as long to read as the weights do.
        let is_guarded = batch.limits.is_shared && batch.ready[0].is_live;
        let mut budget = if batch.limits.is_shared { STEP_COST } else { usize::MAX };
        let chosen = batch.select(Bound::Memory, |own| {
            slots.encoded(own.state.as_ref()).is_some() && !(is_guarded && own.can_wait && !own.is_live)
        });
        let (mut input, mut sampling) = (DecoderInput::default(), Vec::new());
        for sequence in chosen {
            let Some(slot) = slots.encoded(sequence.state.as_ref()) else { continue };
            let audio_rows = sequence.state.audio_rows();
            let cost = self.network.token_cost(audio_rows);
            let (known, tokens, is_last) = sequence.state.take_tokens((budget / cost).max(LEAST_ROWS));
            budget = budget.saturating_sub(tokens.len() * cost);
            input.push(slot, audio_rows, known, &tokens);
            if is_last {
                input.want_last();
                sampling.push(sequence);
            }
        }
        let needs_times = sampling.iter().any(|own| own.state.needs_times());
        self.network.decode_with_queries(b, &input, if needs_times { &self.heads.queries } else { &[] }, kv, scratch);
        if sampling.is_empty() {
            return;
        } else if needs_times {
            b.begin_read(&scratch.queries);
        }
        let vocabulary = &self.rules.vocabulary;
        let greedy = SamplingParams { mask: Some(&vocabulary.words), ..SamplingParams::default() };
        let scored = |state: &Transcription| if state.is_opening() { &vocabulary.verdicts[..] } else { &[] };
        let rules = sampling.iter().map(|own| SamplingParams { scored: scored(&own.state), ..greedy });
        b.sample(&scratch.logits, rules, samples);
        if needs_times {
            b.finish_read(&scratch.queries, queries);
        }
        let width = self.heads.count * self.heads.head_dim;
        for (row, Sequence { state, outputs, .. }) in sampling.into_iter().enumerate() {
            if state.needs_times() && !state.is_opening() {
                state.keep_query(&queries[input.wanted[row] as usize * width..][..width]);
            }
            if state.accept(&self.rules, samples[row], samples.scores(row)) {
                slots.release(state.as_mut());
                outputs.extend(state.finish(&self.rules));
            }
        }
    }
}

impl<B: Backend> Model<B> for Whisper<B> {
    type Input = Utterance;
    type Output = Transcript;
    type State = Transcription;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, limits: Limits) -> Memory<B> {
        let slots = Slots::new(limits);
        Memory {
            kv: self.network.kv(b, slots.count()),
            slots,
            scratch: Default::default(),
            samples: Samples::default(),
            queries: Vec::new(),
        }
    }

    fn status(&self, state: &Transcription) -> Status {
        state.status()
    }

    fn push(&self, sequence: &mut Sequence<Transcription, Transcript>, utterance: Utterance) {
        if utterance.translates && !self.rules.vocabulary.is_multilingual() {
            let cause = "this server's Whisper knows only English, and cannot translate; it needs a multilingual one";
            return sequence.failure = Some(ModelError::Unsupported(cause));
        }
        sequence.state.begin(&self.rules, utterance);
    }

    fn prepare(&self, Sequence { state, outputs, .. }: &mut Sequence<Transcription, Transcript>) {
        state.prepare(&self.rules);
        outputs.extend(state.finish(&self.rules));
    }

    /// The most urgent sequence that has a slot, or can take one, decides whether this step encodes or decodes.
    fn step(&self, b: &mut B, mut batch: Batch<Transcription, Transcript>, memory: &mut Memory<B>) {
        memory.slots.admit(&mut batch);
        if batch.ready.first().is_some_and(|first| memory.slots.encoded(first.state.as_ref()).is_some()) {
            return self.decode(b, batch, memory);
        }
        // Only a pass for times reads anything back, and the others do not wait for that.
        let needs_times = batch.ready.first().is_some_and(|first| first.state.needs_times());
        batch.ready.retain(|own| own.state.needs_times() == needs_times);
        let encoded = match needs_times {
            true => memory.slots.encode(b, &WithKeys(&self.network, &self.heads), batch, &mut memory.kv),
            false => memory.slots.encode(b, &self.network, batch, &mut memory.kv),
        };
        for (sequence, keys) in encoded {
            sequence.state.begin_decoding(keys);
        }
    }

    fn close(&self, mut state: Transcription, memory: &mut Memory<B>) {
        memory.slots.release(state.as_mut());
    }
}

impl<B: Backend> Recogniser<B> for Whisper<B> {
    fn languages(&self) -> &[String] {
        &self.rules.vocabulary.languages
    }
}
