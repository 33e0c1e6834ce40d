//! From frames of codes to sound, as they come: a transformer over a sliding window, and then the vocoder. A step takes
//! a chunk of each reply, and what later sound depends on stays on the device.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::vocoder::{self, Part, Vocoder};
use super::word_times::WordTimes;
use crate::compute::{Activation, Backend, Layout, PAGE_TOKENS, PageTable, Pages, Precision};
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::files::Tensors;
use crate::models::llama::{self, Decoder, Pass};
use crate::models::roles::{self, Speech};
use crate::models::sections::{ensure_in_range, section};

/// No config states it.
pub const SAMPLE_RATE: u32 = 24_000;
/// A worker starts with memory for this many replies, and doubles it as it needs to, up to the most.
const FIRST_SLOTS: usize = 8;
const MAX_SLOTS: usize = 1024;
/// The most frames of a step, on a device that is shared and on one that is not. They bound its scratch memory too.
const SHARED_STEP_FRAMES: usize = 8;
const STEP_FRAMES: usize = 256;
/// With more frames than this, steps are seldom of one size, and padding would only add work.
const PADDED_FRAMES: usize = 64;

/// A chunk of a reply, from the talker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Codes {
    /// Each has a code for every group.
    pub frames: Vec<Vec<u32>>,
    /// What has been written since the last chunk. It runs ahead of the sound.
    pub text: String,
    /// No more text will follow.
    pub is_written: bool,
    /// Nothing of this reply will.
    pub is_last: bool,
    /// The speech ended before the text did, so the words that it had no time for were never said.
    pub is_cut_short: bool,
}

#[derive(Deserialize)]
struct Config {
    codebook_size: usize,
    num_quantizers: usize,
    sliding_window: usize,
}

pub struct Code2wav<B: Backend> {
    config: Config,
    /// Each group's in turn, divided by the number of groups, so that a frame's sum is its mean.
    codes: B::Tensor,
    transformer: Decoder<B>,
    vocoder: Vocoder<B>,
}

#[derive(Default)]
pub struct State {
    /// The first always has frames left. A reply's length bounds them.
    chunks: VecDeque<Codes>,
    /// The first chunk's sound so far.
    sound: Vec<f32>,
    /// Those of this reply that have been through a step.
    frames: usize,
    /// The pages that the window still reaches.
    table: PageTable,
    slot: Option<usize>,
    words: WordTimes,
}

pub struct Memory<B: Backend> {
    kv: B::Kv,
    pages: Pages,
    slots: usize,
    free_slots: Vec<usize>,
    codes: B::Indices,
    pass: Pass<B>,
    hidden: B::Tensor,
    vocoder: vocoder::Memory<B>,
}

impl<B: Backend> Code2wav<B> {
    pub fn new(b: &mut B, json: &Value, tensors: &Tensors, precision: Precision) -> Result<Self> {
        let precision = precision.at_least_f32();
        let config: Config = section(json, "/code2wav_config")?;
        ensure_in_range("code2wav", &[config.codebook_size, config.num_quantizers, config.sliding_window])?;
        let layers = llama::Config::of_decoder(&json["code2wav_config"], "code2wav.pre_transformer")?;
        let (width, groups) = (layers.width, config.num_quantizers);
        let mut codes = tensors.values("code2wav.code_embedding.weight", &[groups * config.codebook_size, width])?;
        codes.iter_mut().for_each(|value| *value /= groups as f32);
        Ok(Self {
            codes: b.tensor(&codes, width),
            transformer: Decoder::load(b, llama::Config { scales_layers: true, ..layers }, tensors, precision)?,
            vocoder: Vocoder::new(b, &section(json, "/code2wav_config")?, tensors, precision)?,
            config,
        })
    }

    /// The codes of one frame.
    pub fn groups(&self) -> usize {
        self.config.num_quantizers
    }

    /// The samples of one frame.
    pub fn hop(&self) -> usize {
        self.vocoder.hop()
    }

    /// The tokens that a cache starts with. A window's ends each fall within a page.
    fn first_tokens(&self) -> usize {
        FIRST_SLOTS * (self.config.sliding_window.div_ceil(PAGE_TOKENS) + 2) * PAGE_TOKENS
    }

    /// Gives a reply a slot, and pages for more frames.
    fn make_room(&self, b: &mut B, state: &mut State, frames: usize, m: &mut Memory<B>) -> Option<usize> {
        if state.slot.is_none() && m.free_slots.is_empty() && m.slots < MAX_SLOTS {
            m.free_slots.extend((m.slots..2 * m.slots).rev());
            m.slots *= 2;
            self.vocoder.grow(b, m.slots, &mut m.vocoder);
        }
        state.slot = Some(state.slot.or_else(|| m.free_slots.pop())?);
        if state.frames == 0 {
            m.pages.truncate(&mut state.table, 0);
        }
        while m.pages.extend(&mut state.table, frames, |_, _| {}).is_err() {
            m.pages.grow(2 * m.pages.count());
            b.grow_kv(&mut m.kv, m.pages.count());
        }
        state.slot
    }

    /// Leaves a row of `hidden` for each frame.
    fn transform(&self, b: &mut B, codes: &[u32], layout: &Layout, parts: &[Part], m: &mut Memory<B>) {
        let positions = parts.iter().flat_map(|part| part.rows.clone()).map(|frame| [frame as f32; 3]);
        self.transformer.prepare(b, layout, positions, &Vec::from_iter(0..layout.rows() as u32), &mut m.pass);
        b.write_indices(codes, &mut m.codes);
        b.sum_rows(&self.codes, &m.codes, self.groups(), &mut m.pass.x);
        b.padded(layout.rows() <= PADDED_FRAMES, |b| {
            self.transformer.run(b, &mut m.kv, &mut m.pass, |_, _, _| {});
            b.norm(&m.pass.out, &self.transformer.norm, Activation::None, &mut m.hidden, false);
        });
    }
}

/// Sends on the words and sound of the chunks that have no frames left.
fn send_finished(Sequence { state, outputs, .. }: &mut Sequence<State, Speech>) {
    while state.chunks.front().is_some_and(|chunk| chunk.frames.is_empty()) {
        let Codes { text, is_written, is_last, is_cut_short, .. } = state.chunks.pop_front().unwrap_or_default();
        state.words.add_text(&text, is_written);
        if !state.sound.is_empty() {
            outputs.extend(state.words.add_sound(state.sound.len(), SAMPLE_RATE).map(Speech::Clause));
            outputs.push(Speech::Audio(take(&mut state.sound)));
        }
        if is_last {
            let rest = take(&mut state.words).finish(SAMPLE_RATE);
            outputs.extend(rest.filter(|_| !is_cut_short).map(Speech::Clause));
            state.frames = 0;
        }
    }
}

impl<B: Backend> Model<B> for Code2wav<B> {
    type Input = Codes;
    type Output = Speech;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, _: Limits) -> Memory<B> {
        let pages = self.first_tokens() / PAGE_TOKENS;
        Memory {
            kv: b.kv(self.transformer.config.kv_shape(), pages),
            pages: Pages::new(pages),
            slots: FIRST_SLOTS,
            free_slots: (0..FIRST_SLOTS).rev().collect(),
            codes: Default::default(),
            pass: Pass::default(),
            hidden: Default::default(),
            vocoder: self.vocoder.memory(b, FIRST_SLOTS),
        }
    }

    fn status(&self, state: &State) -> Status {
        if state.chunks.is_empty() { Status::Idle } else { Status::Ready }
    }

    fn accepts(&self, _: &State) -> bool {
        true
    }

    fn push(&self, sequence: &mut Sequence<State, Speech>, input: Codes) {
        sequence.state.chunks.push_back(input);
        send_finished(sequence);
    }

    /// The last few hundred samples of a frame also depend on the next, and so come with that one.
    fn step(&self, b: &mut B, batch: Batch<State, Speech>, m: &mut Memory<B>) {
        let Config { codebook_size, sliding_window, .. } = self.config;
        let most = if batch.limits.is_shared { SHARED_STEP_FRAMES } else { STEP_FRAMES };
        let (count, mut room) = (|state: &State| state.chunks[0].frames.len().min(most), most);
        let mut chosen = batch.select(Bound::Compute, |sequence| {
            room.checked_sub(count(&sequence.state)).map(|left| room = left).is_some()
        });

        let (mut layout, mut codes, mut parts) = (Layout::default(), Vec::new(), Vec::new());
        layout.window = Some(sliding_window);
        chosen.retain_mut(|Sequence { state, failure, .. }| {
            let count = count(state);
            let Some(slot) = self.make_room(b, state, count, m) else {
                *failure = Some(ModelError::CacheFull("vocoder"));
                return false;
            };
            for frame in state.chunks[0].frames.drain(..count) {
                codes.extend(frame.iter().enumerate().map(|(group, code)| (group * codebook_size) as u32 + code));
            }
            layout.push(count, &state.table);
            parts.push(Part { slot, rows: state.frames..state.frames + count });
            state.frames += count;
            true
        });
        if chosen.is_empty() {
            return;
        }
        self.transform(b, &codes, &layout, &parts, m);
        let samples = self.vocoder.sound(b, &m.hidden, &mut parts, &mut m.vocoder);
        let mut samples = samples.into_iter();
        for (sequence, part) in chosen.into_iter().zip(parts) {
            m.pages.keep_last(&mut sequence.state.table, sliding_window - 1);
            sequence.state.sound.extend(samples.by_ref().take(part.rows.len()));
            send_finished(sequence);
        }
    }

    fn close(&self, mut state: State, memory: &mut Memory<B>) {
        memory.pages.truncate(&mut state.table, 0);
        memory.free_slots.extend(state.slot);
    }

    fn backlog(&self, state: &State) -> Duration {
        let frames: usize = state.chunks.iter().map(|chunk| chunk.frames.len()).sum();
        Duration::from_secs((frames * self.hop() + state.sound.len()) as u64) / SAMPLE_RATE
    }
}

impl<B: Backend> roles::Vocoder<B> for Code2wav<B> {}
