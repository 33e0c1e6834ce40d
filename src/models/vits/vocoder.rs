//! Piper's vocoder: it makes each clause's frames sound, a chunk at a time.

use std::collections::VecDeque;
use std::time::Duration;

use super::hifigan::Chunk;
use super::{Codes, SHARED_STEP_FLOPS, Scratch, Voices};
use crate::compute::Backend;
use crate::config;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::roles::{self, Clause, Speech};

/// -50 dBFS. A reply starts with its first run of samples that is louder.
const SILENCE: f32 = 0.003;
const RUN: usize = 128;

pub struct Vocoder<B: Backend> {
    voices: Voices<B>,
    config: config::Code2wav,
}

#[derive(Default)]
pub struct VocoderState {
    /// The first is being made. A reply's length bounds them.
    clauses: VecDeque<Waiting>,
    next_frame: usize,
    /// A reply has begun, and has made no sound yet.
    is_opening: bool,
}

struct Waiting {
    /// Until it is passed on, which is with its first sound.
    clause: Option<Clause>,
    frames: Vec<f32>,
    frame_count: usize,
    voice: usize,
    opens_reply: bool,
}

type Sounding = Sequence<VocoderState, Speech>;

impl<B: Backend> Vocoder<B> {
    pub fn new(voices: Voices<B>, config: &config::Code2wav) -> Self {
        Self { voices, config: config.clone() }
    }

    /// With its voice.
    fn next_chunk<'a>(&self, state: &'a VocoderState) -> Option<(usize, Chunk<'a>)> {
        let (waiting, start) = (state.clauses.front()?, state.next_frame);
        let vits = &self.voices[waiting.voice].vits;
        let ms = if state.is_opening && start == 0 { self.config.first_chunk_ms } else { self.config.chunk_ms };
        let size = (ms.get().saturating_mul(vits.sample_rate() as usize) / 1000).div_ceil(vits.hop());
        let left = waiting.frame_count - start;
        // Every chunk pays for its margins, so a short remainder joins the chunk before it.
        let end = start + if left <= size + size / 4 { left } else { size };
        Some((waiting.voice, Chunk { frames: &waiting.frames, wanted: start..end }))
    }
}

/// Passes on the sound of the next `frames`, less any silence that a reply starts with.
pub(super) fn pass_on(sequence: &mut Sounding, frames: usize, mut samples: Vec<f32>) {
    let Sequence { state, outputs, .. } = sequence;
    let Some(waiting) = state.clauses.front_mut() else { return };
    if let Some(clause) = waiting.clause.as_mut().filter(|_| state.is_opening) {
        let onset = samples.chunks(RUN).position(|run| run.iter().any(|sample| sample.abs() > SILENCE));
        let silence = onset.map_or(samples.len(), |run| run * RUN);
        samples.drain(..silence);
        clause.samples = clause.samples.saturating_sub(silence);
        clause.words.iter_mut().for_each(|word| word.sample_end = word.sample_end.saturating_sub(silence));
    }
    if !samples.is_empty() {
        state.is_opening = false;
        outputs.extend(waiting.clause.take().map(Speech::Clause));
        outputs.push(Speech::Audio(samples));
    }
    state.next_frame += frames;
    drop_finished(sequence);
}

/// Moves on to the first clause that has frames left.
fn drop_finished(Sequence { state, outputs, .. }: &mut Sounding) {
    while let Some(waiting) = state.clauses.front_mut() {
        state.is_opening |= std::mem::take(&mut waiting.opens_reply);
        if state.next_frame < waiting.frame_count {
            return;
        }
        outputs.extend(waiting.clause.take().map(Speech::Clause));
        state.clauses.pop_front();
        state.next_frame = 0;
    }
}

impl<B: Backend> Model<B> for Vocoder<B> {
    type Input = Codes;
    type Output = Speech;
    type State = VocoderState;
    type Memory = Scratch<B>;

    fn memory(&self, _: &mut B, _: Limits) -> Scratch<B> {
        Scratch::default()
    }

    fn status(&self, state: &VocoderState) -> Status {
        if state.clauses.is_empty() { Status::Idle } else { Status::Ready }
    }

    fn accepts(&self, _: &VocoderState) -> bool {
        true
    }

    fn push(&self, sequence: &mut Sounding, Codes { clause, frames, voice, opens_reply }: Codes) {
        let frame_count = frames.len() / self.voices[voice].vits.text.latent;
        sequence.state.clauses.push_back(Waiting { clause: Some(clause), frames, frame_count, voice, opens_reply });
        drop_finished(sequence);
    }

    fn step(&self, b: &mut B, batch: Batch<VocoderState, Speech>, scratch: &mut Scratch<B>) {
        let Some((voice, _)) = self.next_chunk(&batch.ready[0].state) else { return };
        let (hifigan, mut frames) = (&self.voices[voice].vits.hifigan, 0);
        let room = if batch.limits.is_shared { SHARED_STEP_FLOPS / hifigan.frame_flops() } else { usize::MAX };
        let chosen = batch.select(Bound::Compute, |sequence| {
            let Some((own_voice, chunk)) = self.next_chunk(&sequence.state) else { return false };
            let joins = own_voice == voice && (frames == 0 || frames + chunk.wanted.len() <= room);
            frames += if joins { chunk.wanted.len() } else { 0 };
            joins
        });
        let chunks: Vec<_> = chosen.iter().filter_map(|sequence| Some(self.next_chunk(&sequence.state)?.1)).collect();
        let sounds = hifigan.decode(b, &chunks, scratch);
        for (sequence, samples) in chosen.into_iter().zip(sounds) {
            pass_on(sequence, samples.len() / hifigan.hop(), samples);
        }
    }

    fn backlog(&self, state: &VocoderState) -> Duration {
        let made = std::iter::once(state.next_frame).chain(std::iter::repeat(0));
        let length = |(waiting, made): (&Waiting, usize)| {
            let vits = &self.voices[waiting.voice].vits;
            Duration::from_secs(((waiting.frame_count - made) * vits.hop()) as u64) / vits.sample_rate()
        };
        state.clauses.iter().zip(made).map(length).sum()
    }
}

impl<B: Backend> roles::Vocoder<B> for Vocoder<B> {}
