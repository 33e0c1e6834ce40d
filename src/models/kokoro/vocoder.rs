//! Kokoro's vocoder: it makes each clause's sound whole, cuts the silence around it, and passes it on in chunks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;

use super::program::{Memory, Pass};
use super::{Frames, Kokoro, SAMPLE_RATE, signal};
use crate::compute::Backend;
use crate::config;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::roles::{self, Clause, Speech};
use crate::models::tts::Codes;

const SAMPLES_PER_MS: usize = SAMPLE_RATE as usize / 1000;
/// -46 dBFS. The model begins and ends every clause with some 400 ms that are quieter.
const SILENCE: f32 = 0.005;
/// What is kept of that before a clause, for a soft first sound.
const LEAD_MS: usize = 15;

pub struct Vocoder<B: Backend> {
    kokoro: Arc<Kokoro<B>>,
    chunk: usize,
}

#[derive_where(Default)]
pub struct VocoderState<B: Backend> {
    /// A reply's length bounds them.
    clauses: VecDeque<Codes<Frames>>,
    /// That of the first, once it has its excitation.
    pass: Option<Pass<B>>,
}

type Sounding<B> = Sequence<VocoderState<B>, Speech>;

impl<B: Backend> Vocoder<B> {
    pub fn new(kokoro: Arc<Kokoro<B>>, config: &config::Code2wav) -> Self {
        Self { kokoro, chunk: config.chunk_ms.get().saturating_mul(SAMPLES_PER_MS) }
    }
}

/// Gives the part of a clause's sound that is played, and moves its words' times to suit. It ends with a pause that fits
/// its last `mark`.
pub(super) fn trim<'a>(clause: &mut Clause, samples: &'a [f32], mark: Option<char>) -> &'a [f32] {
    let pause_ms = match mark {
        Some('.' | '!' | '?' | '…') => 350,
        Some(_) => 200,
        None => 30,
    };
    let is_loud = |sample: &f32| sample.abs() > SILENCE;
    let start = samples.iter().position(is_loud).unwrap_or(0).saturating_sub(LEAD_MS * SAMPLES_PER_MS);
    let end = samples.iter().rposition(is_loud).map_or(samples.len(), |last| last + 1);
    let kept = &samples[start..samples.len().min(end + pause_ms * SAMPLES_PER_MS)];
    clause.words.iter_mut().for_each(|word| word.sample_end = word.sample_end.min(end).saturating_sub(start));
    clause.samples = kept.len();
    kept
}

/// Passes on the clauses that have nothing to say, up to the next that has.
fn pass_on_silent<B: Backend>(Sequence { state, outputs, .. }: &mut Sounding<B>) {
    while state.clauses.front().is_some_and(|codes| codes.frames.tokens.is_empty()) {
        outputs.extend(state.clauses.pop_front().map(|codes| Speech::Clause(codes.clause)));
    }
}

impl<B: Backend> Model<B> for Vocoder<B> {
    type Input = Codes<Frames>;
    type Output = Speech;
    type State = VocoderState<B>;
    type Memory = Memory<B>;

    fn memory(&self, _: &mut B, limits: Limits) -> Memory<B> {
        Memory::new(limits)
    }

    fn status(&self, state: &VocoderState<B>) -> Status {
        match &state.pass {
            Some(pass) if pass.output.is_none() => Status::Ready,
            None if state.clauses.is_empty() => Status::Idle,
            _ => Status::NeedsCpu,
        }
    }

    fn accepts(&self, _: &VocoderState<B>) -> bool {
        true
    }

    fn push(&self, sequence: &mut Sounding<B>, codes: Codes<Frames>) {
        sequence.state.clauses.push_back(codes);
        pass_on_silent(sequence);
    }

    fn prepare(&self, sequence: &mut Sounding<B>) {
        if let Some(spectrogram) = sequence.state.pass.take().and_then(|pass| pass.output)
            && let Some(Codes { mut clause, frames, .. }) = sequence.state.clauses.pop_front()
        {
            let samples = signal::sound(&spectrogram);
            let chunks = trim(&mut clause, &samples, frames.mark).chunks(self.chunk);
            sequence.outputs.push(Speech::Clause(clause));
            sequence.outputs.extend(chunks.map(|chunk| Speech::Audio(chunk.into())));
            pass_on_silent(sequence);
        }
        sequence.state.pass = sequence.state.clauses.front().map(|codes| self.kokoro.decoder_pass(&codes.frames));
    }

    fn step(&self, b: &mut B, batch: Batch<VocoderState<B>, Speech>, memory: &mut Memory<B>) {
        let mut admits = memory.admission();
        let chosen = batch.select(Bound::Compute, |sequence| sequence.state.pass.as_ref().is_some_and(&mut admits));
        let mut passes = Vec::from_iter(chosen.into_iter().filter_map(|sequence| sequence.state.pass.as_mut()));
        self.kokoro.decoder.program.advance(b, &mut passes, memory);
    }

    fn backlog(&self, state: &VocoderState<B>) -> Duration {
        Duration::from_secs(state.clauses.iter().map(|codes| codes.clause.samples as u64).sum()) / SAMPLE_RATE
    }
}

impl<B: Backend> roles::Vocoder<B> for Vocoder<B> {}
