//! Nemotron VoiceChat. Every 80 ms the encoder hears a frame, the thinker chooses a token of text and one for function
//! calls, the talker chooses codes for the text, and the codec makes their sound. [`VoiceChat::speak`] is that step.

mod channels;
mod codec;
mod config;
mod encoder;
mod entry;
mod features;
mod gemma;
mod mixture;
mod spelling;
mod talker;
#[cfg(test)]
mod tests;
mod thinker;
mod transducer;

use std::sync::Arc;

use super::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use super::conformer::Frontend;
use super::error::ModelError;
use super::roles::{Duplex, DuplexFrame, DuplexUnit, Opening, Voice};
use super::transformer::Context;
use crate::compute::{Backend, CarrySpan, Sampled, Samples, SamplingParams, TokenMask};
use channels::{CLOSE_CALL, Channels, EOS, OPEN_CALL, PAD, Vocabulary};
use config::Config;
pub use entry::Entry;

/// It was trained with no more.
const MAX_TOOLS: usize = 5;

struct Networks<B: Backend> {
    encoder: encoder::Encoder<B>,
    transducer: transducer::Transducer,
    thinker: thinker::Thinker<B>,
    talker: talker::Talker<B>,
    codec: codec::Codec<B>,
}

pub struct VoiceChat<B: Backend> {
    config: Config,
    networks: Networks<B>,
    frontend: Frontend,
    vocabulary: Vocabulary,
    /// The positions of a sequence: its prompt's tokens, and then its frames.
    context: usize,
    /// The most tokens of a prompt in one step.
    chunk: usize,
    /// Scales the talker's randomness.
    noise: f32,
}

#[derive(Default)]
pub struct State {
    phase: Phase,
    prompt: Arc<[u32]>,
    seat: Option<Seat>,
    frames: usize,
    features: features::Features,
    channels: Channels,
    hearing: transducer::State,
    overlap: Vec<f32>,
    random: fastrand::Rng,
}

/// A frame goes to the CPU pool both before its step and after.
#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Given(DuplexUnit),
    Ready,
    Made(Made),
}

struct Made {
    encoded: Vec<f32>,
    /// By round of the sampler: the function token, the text, and then the talker's.
    drawn: Vec<Sampled>,
    spectra: Vec<f32>,
}

/// One sequence's place on the device.
#[derive(Default)]
struct Seat {
    slot: usize,
    thinker: Context,
    talker: Context,
}

pub struct Memory<B: Backend> {
    free_slots: Vec<usize>,
    /// The latest prompt, and what the thinker has made of it. Sequences that have the same one start from there.
    shared: (Arc<[u32]>, Seat),
    encoder: encoder::Memory<B>,
    thinker: thinker::Memory<B>,
    talker: talker::Memory<B>,
    codec: codec::Memory<B>,
    sampler: B::Sampler,
    samples: Samples,
    indices: [B::Indices; 3],
    /// They allow only padding, and only the end of a turn.
    masks: [TokenMask; 2],
}

impl<B: Backend> VoiceChat<B> {
    fn take(&self, state: &mut State, mut unit: DuplexUnit) -> Result<(), ModelError> {
        if state.prompt.is_empty() {
            let Opening { instructions, tools, .. } = unit.opening.take().unwrap_or_default();
            state.prompt = self.vocabulary.prompt(&instructions, tools.offered())?.into();
        }
        if state.prompt.len() + state.frames >= self.context {
            let seconds = (state.frames as u32 * DuplexUnit::PERIOD).as_secs();
            return Err(ModelError::TooLong(format!("the context of {} is full after {seconds} s", self.context)));
        }
        state.channels.instruct(&self.vocabulary, &unit)?;
        state.features.push(&self.frontend, &unit.samples);
        state.phase = Phase::Ready;
        Ok(())
    }

    /// Seats the sequences that are new, and gives one of them the next chunk of its prompt.
    fn prefill<'a>(&self, b: &mut B, states: impl Iterator<Item = &'a mut State>, memory: &mut Memory<B>) {
        let (thinker, Memory { free_slots, shared: (latest, shared), thinker: m, .. }) =
            (&self.networks.thinker, memory);
        let mut has_prefilled = false;
        for State { seat, prompt, .. } in states {
            if seat.is_none() {
                *seat = free_slots.pop().map(|slot| Seat { slot, ..Seat::default() });
            }
            let Some(seat) = seat.as_mut().filter(|seat| seat.thinker.len < prompt.len()) else { continue };
            if prompt == latest {
                thinker.copy(b, (shared.slot, &shared.thinker), (seat.slot, &mut seat.thinker), m);
            } else if !std::mem::replace(&mut has_prefilled, true) {
                let rest = &prompt[seat.thinker.len..];
                thinker.prefill(b, &rest[..rest.len().min(self.chunk)], seat.slot, &mut seat.thinker, m);
                if seat.thinker.len == prompt.len() {
                    thinker.copy(b, (seat.slot, &seat.thinker), (shared.slot, &mut shared.thinker), m);
                    *latest = Arc::clone(prompt);
                }
            }
        }
    }

    /// Gives the talker's noise.
    fn write_sampler(&self, b: &mut B, states: &mut [&mut State], m: &mut Memory<B>) -> Vec<f32> {
        let (greedy, count) = (SamplingParams::default(), states.len());
        let mut randoms = Vec::from_iter(states.iter_mut().map(|state| &mut state.random));
        let (of_talker, noise) = self.networks.talker.mixture.randomness(&mut randoms, self.noise);
        let masks =
            states.iter().map(|state| state.channels.forced_text().map(|own| &m.masks[usize::from(own == EOS)]));
        let rules = std::iter::repeat_n(None, count).chain(masks).map(|mask| SamplingParams { mask, ..greedy });
        b.write_sampler(rules.chain(of_talker.iter().copied()), 2 + of_talker.len() / count, &mut m.sampler);
        noise
    }

    /// One frame of every sequence, with one wait for the device.
    fn speak(&self, b: &mut B, states: &mut [&mut State], m: &mut Memory<B>) {
        let (Networks { encoder, thinker, talker, codec, .. }, count) = (&self.networks, states.len());
        let (noise, [function, text, in_call]) = (self.write_sampler(b, states, m), &mut m.indices);
        let span = |state: &&mut State| {
            Some(CarrySpan { rows: 1, slot: state.seat.as_ref()?.slot, is_new: state.frames == 0 })
        };
        let spans = Vec::from_iter(states.iter().filter_map(span));
        let frames = Vec::from_iter(states.iter().map(|state| state.frames));
        encoder.run(b, &spans, &frames, &Vec::from_iter(states.iter().map(|state| &state.features)), &mut m.encoder);

        let last = Vec::from_iter(states.iter().map(|state| state.channels.last));
        b.write_indices(&Vec::from_iter(states.iter().map(|state| u32::from(state.channels.is_in_call()))), in_call);
        let seats = states.iter_mut().filter_map(|state| state.seat.as_mut());
        let (mut thought, mut spoken): (Vec<_>, Vec<_>) = seats.map(|own| (&mut own.thinker, &mut own.talker)).unzip();
        thinker.step(
            b,
            (&m.encoder.x, &last),
            (&spans, &mut thought),
            (&mut m.sampler, [function, text]),
            &mut m.thinker,
        );
        b.replace_where(function, OPEN_CALL, 1, in_call);
        b.replace_where(function, CLOSE_CALL, 0, in_call);
        b.replace_where(in_call, 1, PAD, text);

        let slots = Vec::from_iter(spans.iter().map(|span| span.slot as u32));
        talker.step(b, (text, &noise), (&slots, &mut spoken), (&mut m.sampler, 2), &mut m.talker);
        let (made, [mut encoded, mut spectra]) =
            (codec.run(b, &m.talker.mixture.codes, &spans, &mut m.codec), Default::default());

        b.begin_read(&m.encoder.x);
        b.begin_read(made);
        b.read_samples(&m.sampler, &mut m.samples);
        b.finish_read(&m.encoder.x, &mut encoded);
        b.finish_read(made, &mut spectra);
        for (index, state) in states.iter_mut().enumerate() {
            let [encoded, spectra] =
                [&encoded, &spectra].map(|all| all[all.len() / count * index..][..all.len() / count].to_vec());
            let drawn = m.samples.iter().skip(index).step_by(count).copied().collect();
            (state.phase, state.frames) = (Phase::Made(Made { encoded, drawn, spectra }), state.frames + 1);
        }
    }
}

impl<B: Backend> Model<B> for VoiceChat<B> {
    type Input = DuplexUnit;
    type Output = DuplexFrame;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, Limits { batch: slots, .. }: Limits) -> Memory<B> {
        let Networks { encoder, thinker, talker, codec, .. } = &self.networks;
        Memory {
            free_slots: (0..slots).rev().collect(),
            shared: (Arc::default(), Seat { slot: slots, ..Seat::default() }),
            encoder: encoder.memory(b, slots),
            thinker: thinker.memory(b, slots + 1, self.context),
            talker: talker.memory(b, slots, self.context),
            codec: codec.memory(b, slots),
            sampler: Default::default(),
            samples: Samples::default(),
            indices: Default::default(),
            masks: [PAD, EOS].map(|only| TokenMask::new(self.config.thinker.vocab_size, |token| token == only)),
        }
    }

    fn status(&self, state: &State) -> Status {
        match state.phase {
            Phase::Idle => Status::Idle,
            Phase::Given(_) | Phase::Made(_) => Status::NeedsCpu,
            Phase::Ready => Status::Ready,
        }
    }

    fn push(&self, sequence: &mut Sequence<State, DuplexFrame>, unit: DuplexUnit) {
        sequence.state.phase = Phase::Given(unit);
    }

    fn prepare(&self, Sequence { state, outputs, failure, .. }: &mut Sequence<State, DuplexFrame>) {
        match std::mem::take(&mut state.phase) {
            Phase::Given(unit) => *failure = self.take(state, unit).err(),
            Phase::Made(Made { encoded, drawn, spectra }) => outputs.push(DuplexFrame {
                heard: self.networks.transducer.hear(&encoded, &mut state.hearing),
                sound: self.networks.codec.sound(&spectra, &mut state.overlap),
                ..state.channels.follow(&self.vocabulary, drawn[0].token, drawn[1].token)
            }),
            other => state.phase = other,
        }
    }

    fn step(&self, b: &mut B, mut batch: Batch<State, DuplexFrame>, memory: &mut Memory<B>) {
        self.prefill(b, batch.ready.iter_mut().map(|sequence| &mut sequence.state), memory);
        let is_past_prompt =
            |state: &State| state.seat.as_ref().is_some_and(|own| own.thinker.len >= state.prompt.len());
        let chosen = batch.select(Bound::Memory, |sequence| is_past_prompt(&sequence.state));
        if !chosen.is_empty() {
            self.speak(b, &mut Vec::from_iter(chosen.into_iter().map(|sequence| &mut sequence.state)), memory);
        }
    }

    fn close(&self, state: State, memory: &mut Memory<B>) {
        if let Some(Seat { slot, mut thinker, mut talker }) = state.seat {
            memory.thinker.cache.clear(&mut thinker);
            memory.talker.cache.clear(&mut talker);
            memory.free_slots.push(slot);
        }
    }
}

impl<B: Backend> Duplex<B> for VoiceChat<B> {
    fn voices(&self) -> Vec<Voice> {
        let sample_rate = (self.networks.codec.frame as f64 / DuplexUnit::PERIOD.as_secs_f64()).round() as u32;
        // Its text runs ahead of its sound.
        vec![Voice { name: self.config.voice.clone(), sample_rate, language: Some("en".into()), is_untimed: true }]
    }

    fn max_tools(&self) -> usize {
        MAX_TOOLS
    }

    fn sequence_bytes(&self) -> usize {
        self.config.sequence_bytes(self.context)
    }
}
