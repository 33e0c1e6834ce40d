//! MiniCPM-o in conversation. A unit takes one step to read, and one more for each token that it writes before its
//! last. Those that read and those that write share each step.

use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;

use super::audio::{self, TOKENS_PER_SECOND};
use super::features::Features;
use super::history::{Cut, History};
use super::writer::{Vocabulary, Writer};
use crate::compute::{Backend, KvShape, PAGE_TOKENS, PageTable, Samples, Shift};
use crate::media::MODEL_RATE;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::embeddings::Embeddings;
use crate::models::error::ModelError;
use crate::models::llama::{self, Llama};
use crate::models::roles::{Duplex, DuplexFrame, DuplexUnit, Opening, Voice};
use crate::models::tokens::TokenBatch;
use crate::models::transformer::context_bytes;
use crate::models::whisper::AUDIO_POSITIONS;

pub struct Dialogue<B: Backend> {
    pub thinker: Arc<Llama<B>>,
    pub hearing: audio::Tower<B>,
    pub vocabulary: Vocabulary,
    /// The tokens of a picture, or of a slice.
    pub picture_rows: usize,
    pub context: usize,
    /// The most tokens of prompts in one step.
    pub chunk: usize,
}

#[derive(Default)]
pub struct State {
    given: Option<DuplexUnit>,
    unread: Option<Unread>,
    is_writing: bool,
    /// What it has written and not yet read. A unit's closing tokens wait for the next, which saves a step.
    pub(super) pending: Vec<u32>,
    slot: Option<usize>,
    /// The tokens in its cache.
    len: usize,
    features: Features,
    history: History,
    writer: Writer,
}

struct Unread {
    mel: Vec<f32>,
    pictures: Vec<Embeddings>,
    cut: Option<Cut>,
}

pub struct Memory<B: Backend> {
    kv: B::Kv,
    pub(super) streams: audio::Streams<B>,
    free_slots: Vec<usize>,
    pub(super) tensors: Working<B>,
}

#[derive_where(Default)]
pub struct Working<B: Backend> {
    pub thinker: llama::Scratch<B>,
    pictures: B::Tensor,
    /// Those of the step that are sound, and pictures.
    rows: [B::Indices; 2],
    rotary: B::Tensor,
    sampler: B::Sampler,
    drawn: B::Indices,
    samples: Samples,
}

/// What the sequences of one step add up to.
#[derive(Default)]
struct Step {
    batch: TokenBatch,
    shifts: Vec<Shift>,
    /// Each with its slot.
    seconds: Vec<(usize, Vec<f32>)>,
    pictures: Vec<f32>,
    /// The rows that are sound, and pictures.
    rows: [Vec<u32>; 2],
}

impl Step {
    /// Makes room for embeddings of sound, at 0, or of a picture.
    fn reserve(&mut self, kind: usize, count: usize) {
        let first = self.batch.tokens.len();
        self.rows[kind].extend(first as u32..(first + count) as u32);
        self.batch.tokens.resize(first + count, 0);
    }

    /// The tokens since the last span are the last of this table.
    fn end_span(&mut self, table: &PageTable) {
        self.batch.layout.push(self.batch.tokens.len() - self.batch.layout.rows(), table);
    }
}

/// For the thinker's cache and the audio encoder's.
pub fn sequence_bytes([thinker, hearing]: [KvShape; 2], context: usize) -> usize {
    context_bytes(thinker, context) + context_bytes(hearing, AUDIO_POSITIONS)
}

impl<B: Backend> Dialogue<B> {
    fn open(&self, Opening { instructions, window, .. }: &Opening) -> Result<History, ModelError> {
        let prompt = self.vocabulary.prompt(instructions)?;
        if prompt.len() > self.context / 2 {
            return Err(ModelError::TooLong(format!(
                "the instructions take {} tokens, and may have half of the context of {}",
                prompt.len(),
                self.context
            )));
        }
        Ok(History::new(prompt, *window))
    }

    fn begin_unit(&self, state: &mut State, unit: DuplexUnit) -> Result<(), ModelError> {
        if state.history.prompt().is_empty() {
            state.history = self.open(&unit.opening.clone().unwrap_or_default())?;
        }
        let blocks: usize = unit.pictures.iter().map(|picture| picture.rows / self.picture_rows).sum();
        let input = 1 + blocks * (self.picture_rows + 2) + TOKENS_PER_SECOND;
        let cut = state.history.begin_unit(input, self.context, &self.vocabulary)?;
        state.writer.begin_unit(&unit);
        let mel = state.features.next(&self.hearing.mel, &unit.samples);
        state.unread = Some(Unread { mel, pictures: unit.pictures, cut });
        Ok(())
    }

    /// Adds a sequence's next tokens to the step, and says whether it is to draw one. `budget` is for prompts.
    fn add(&self, state: &mut State, slot: usize, budget: &mut usize, step: &mut Step) -> bool {
        let table = |len| PageTable::contiguous(slot * self.context.div_ceil(PAGE_TOKENS), len);
        let prompt = state.history.prompt();
        if let Some(Cut { first, distance, changed }) = state.unread.as_mut().and_then(|unit| unit.cut.take()) {
            step.shifts.push(Shift { table: table(state.len), first, distance });
            state.len -= distance;
            if !changed.is_empty() {
                step.batch.tokens.extend(&prompt[changed.clone()]);
                step.end_span(&table(changed.end));
            }
        }
        let start = step.batch.tokens.len();
        let rest = prompt.get(state.len..).unwrap_or_default();
        let (read, is_past_prompt) = (rest.len().min(*budget), rest.len() <= *budget);
        *budget -= read;
        step.batch.tokens.extend(rest[..read].iter().copied().chain(state.pending.drain(..)));
        if let Some(Unread { mel, pictures, .. }) = state.unread.take_if(|_| is_past_prompt) {
            step.batch.tokens.push(self.vocabulary.unit[0]);
            pictures.iter().for_each(|picture| self.add_picture(picture, step));
            step.reserve(0, TOKENS_PER_SECOND);
            step.seconds.push((slot, mel));
        }
        if step.batch.tokens.len() > start {
            state.len += step.batch.tokens.len() - start;
            step.end_span(&table(state.len));
        }
        step.batch.wanted.extend(is_past_prompt.then(|| step.batch.tokens.len() as u32 - 1));
        is_past_prompt
    }

    fn add_picture(&self, picture: &Embeddings, step: &mut Step) {
        for block in 0..picture.rows / self.picture_rows {
            let [opening, closing] = if block == 0 { self.vocabulary.image } else { self.vocabulary.slice };
            step.batch.tokens.push(opening);
            step.reserve(1, self.picture_rows);
            step.batch.tokens.push(closing);
        }
        (0..picture.rows).for_each(|row| step.pictures.extend_from_slice(picture.row(row)));
    }

    fn forward(&self, b: &mut B, step: &Step, Memory { kv, streams, tensors: t, .. }: &mut Memory<B>) {
        let (config, mut given) = (&self.thinker.config, Vec::new());
        if !step.shifts.is_empty() {
            let mut angles = Vec::new();
            step.shifts.iter().for_each(|shift| config.rotary.extend(&mut angles, [-(shift.distance as f32); 3]));
            b.write(&angles, config.head_dim, &mut t.rotary);
            b.shift_kv(&step.shifts, &t.rotary, kv);
        }
        let [sound_rows, picture_rows] = &mut t.rows;
        if !step.seconds.is_empty() {
            self.hearing.hear(b, &Vec::from_iter(step.seconds.iter().map(|(slot, mel)| (*slot, &mel[..]))), streams);
            b.write_indices(&step.rows[0], sound_rows);
            given.push((streams.heard(), &*sound_rows));
        }
        if !step.pictures.is_empty() {
            b.write(&step.pictures, config.width, &mut t.pictures);
            b.write_indices(&step.rows[1], picture_rows);
            given.push((&t.pictures, &*picture_rows));
        }
        self.thinker.forward_with(b, &step.batch, &given, kv, &mut t.thinker);
    }

    fn write(&self, b: &mut B, mut writing: Vec<&mut Sequence<State, DuplexFrame>>, t: &mut Working<B>) {
        let draws = Vec::from_iter(writing.iter_mut().map(|own| own.state.writer.draws(&self.vocabulary)));
        b.write_sampler((0..2).flat_map(|round| draws.iter().map(move |own| own[round])), 2, &mut t.sampler);
        (0..2).for_each(|round| b.draw(&t.thinker.logits, &mut t.sampler, round, 0, &mut t.drawn));
        b.read_samples(&t.sampler, &mut t.samples);
        let (raw, shaped) = t.samples.split_at(writing.len());
        for (Sequence { state, outputs, .. }, (raw, shaped)) in writing.into_iter().zip(raw.iter().zip(shaped)) {
            let token = state.writer.take([raw.token, shaped.token], &self.vocabulary);
            state.pending.push(token);
            state.is_writing = !self.vocabulary.ends_unit(token);
            if !state.is_writing {
                let (frame, written, words) = state.writer.end_unit();
                state.pending.push(self.vocabulary.unit[1]);
                state.history.end_unit(written, words);
                outputs.push(frame);
            }
        }
    }
}

impl<B: Backend> Model<B> for Dialogue<B> {
    type Input = DuplexUnit;
    type Output = DuplexFrame;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, Limits { batch, .. }: Limits) -> Memory<B> {
        Memory {
            kv: b.kv(self.thinker.kv_shape(), batch * self.context.div_ceil(PAGE_TOKENS)),
            streams: self.hearing.streams(b, batch),
            free_slots: (0..batch).rev().collect(),
            tensors: Working::default(),
        }
    }

    fn status(&self, state: &State) -> Status {
        match state {
            State { given: Some(_), .. } => Status::NeedsCpu,
            State { unread: Some(_), .. } | State { is_writing: true, .. } => Status::Ready,
            _ => Status::Idle,
        }
    }

    fn push(&self, sequence: &mut Sequence<State, DuplexFrame>, unit: DuplexUnit) {
        sequence.state.given = Some(unit);
    }

    fn prepare(&self, Sequence { state, failure, .. }: &mut Sequence<State, DuplexFrame>) {
        *failure = state.given.take().and_then(|unit| self.begin_unit(state, unit).err());
    }

    fn step(&self, b: &mut B, mut batch: Batch<State, DuplexFrame>, memory: &mut Memory<B>) {
        for State { slot, .. } in batch.ready.iter_mut().map(|sequence| &mut sequence.state) {
            *slot = slot.or_else(|| memory.free_slots.pop());
        }
        let bound = if batch.ready.iter().all(|own| own.state.is_writing) { Bound::Memory } else { Bound::Compute };
        let mut chosen = batch.select(bound, |sequence| sequence.state.slot.is_some());
        let (mut step, mut budget) = (Step::default(), self.chunk);
        chosen.retain_mut(|Sequence { state, .. }| {
            state.slot.is_some_and(|slot| self.add(state, slot, &mut budget, &mut step))
        });
        if !step.batch.tokens.is_empty() {
            self.forward(b, &step, memory);
        }
        if !chosen.is_empty() {
            self.write(b, chosen, &mut memory.tensors);
        }
    }

    fn close(&self, state: State, memory: &mut Memory<B>) {
        state.slot.inspect(|&slot| memory.streams.clear(slot));
        memory.free_slots.extend(state.slot);
    }
}

impl<B: Backend> Duplex<B> for Dialogue<B> {
    fn voices(&self) -> Vec<Voice> {
        Vec::new()
    }

    fn max_tools(&self) -> usize {
        0
    }

    fn sequence_bytes(&self) -> usize {
        sequence_bytes([self.thinker.kv_shape(), self.hearing.kv_shape()], self.context)
    }

    fn period(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn trial_unit(&self) -> DuplexUnit {
        let picture = Embeddings::new(vec![0.0; self.picture_rows * self.thinker.config.width], self.picture_rows);
        DuplexUnit {
            samples: vec![0.0; MODEL_RATE as usize],
            pictures: vec![picture],
            must_speak: true,
            ..DuplexUnit::default()
        }
    }
}
