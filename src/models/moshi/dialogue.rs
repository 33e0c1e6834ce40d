//! Moshi and PersonaPlex in conversation.

use std::sync::Arc;

use super::PADDING;
use super::depformer::{self, Depformer};
use super::network::{self, Network, Row, Seat, Upsampler};
use super::pieces::Pieces;
use super::turns::Turns;
use super::voices::VoicePrompt;
use crate::compute::{Backend, SamplingParams, TokenMask};
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::mimi;
use crate::models::roles::{Duplex, DuplexFrame, DuplexUnit, Opening, Voice};
use crate::models::transformer::Context;

/// PersonaPlex's prompt has the model's silence and the caller's tone, and this many frames of padding at either end.
const SILENCE: [u32; 8] = [948, 243, 1178, 546, 1736, 1030, 1978, 2008];
const TONE: [u32; 8] = [430, 1268, 381, 1611, 1095, 1495, 56, 472];
const PROMPT_PADDING: usize = 6;
/// Kyutai's temperatures and top-k.
const TEXT_SAMPLING: (f32, usize) = (0.7, 25);
const CODE_SAMPLING: (f32, usize) = (0.8, 250);

pub struct Moshi<B: Backend> {
    pub network: Network<B>,
    pub depformer: Depformer<B>,
    pub pieces: Pieces,
    /// Empty unless it is PersonaPlex.
    pub voices: Vec<VoicePrompt>,
    /// Scales the temperatures.
    pub noise: f32,
    /// The most rows of a prompt in one step.
    pub chunk: usize,
}

/// A voice, and the text that follows its rows.
type Prompt = (usize, Arc<[u32]>);

#[derive(Default)]
pub struct State {
    given: Option<DuplexUnit>,
    /// The next frame at Mimi's rate.
    pub(super) samples: Option<Vec<f32>>,
    upsampler: Upsampler,
    prompt: Prompt,
    seat: Option<(Seat, Context)>,
    frames: usize,
    /// The last text and codes that it drew.
    said: Vec<u32>,
    /// The caller's codes of the last frame, and of the one before.
    heard: [Vec<u32>; 2],
    partial: Vec<u8>,
    turns: Turns,
    random: fastrand::Rng,
}

pub struct Memory<B: Backend> {
    pub(super) network: network::Memory<B>,
    depformer: depformer::Memory<B>,
    decoder: mimi::Memory<B>,
    /// The latest prompt, which the sequences that have the same one share.
    shared: (Prompt, Context),
    only_padding: TokenMask,
    sound: Vec<f32>,
}

impl<B: Backend> Moshi<B> {
    /// What each stream is taken to have held before the first frame.
    fn earlier_tokens(&self) -> Vec<u32> {
        let (config, count) = (&self.network.config, self.network.config.spoken());
        let codes = [SILENCE, TONE].into_iter().flat_map(|codes| codes.into_iter().cycle().take(count));
        match config.is_personaplex() {
            true => [PADDING].into_iter().chain(codes.map(|code| code % config.card as u32)).collect(),
            false => self.network.start_tokens(),
        }
    }

    fn voice_rows(&self, voice: usize) -> &[f32] {
        self.voices.get(voice).map_or(&[], |voice| &voice.rows)
    }

    fn prompt_len(&self, (voice, text): &Prompt) -> usize {
        self.voice_rows(*voice).len() / self.network.config.dim + text.len()
    }

    fn open(&self, state: &mut State, Opening { instructions, voice, .. }: Opening) -> Result<(), ModelError> {
        let mut earlier = self.earlier_tokens();
        state.heard = [(); 2].map(|()| earlier[1 + self.network.config.spoken()..].to_vec());
        earlier.truncate(1 + self.network.config.spoken());
        state.said = earlier;
        if !self.network.config.is_personaplex() {
            return Ok(());
        }
        let persona = match instructions.trim() {
            text if text.is_empty() || text.starts_with("<system>") => self.pieces.encode(text),
            text => self.pieces.encode(&format!("<system> {text} <system>")),
        };
        state.prompt = (voice, [&[PADDING; PROMPT_PADDING][..], &persona, &[PADDING; PROMPT_PADDING]].concat().into());
        let (len, window) = (self.prompt_len(&state.prompt), self.network.transformer.window);
        if len > window {
            return Err(ModelError::TooLong(format!(
                "the voice and the instructions take {len} positions, and the model's window is {window}"
            )));
        }
        Ok(())
    }

    /// Takes the next chunk of a prompt, unless all of it can be shared.
    fn prefill(&self, b: &mut B, prompt: &Prompt, context: &mut Context, memory: &mut Memory<B>) {
        let (width, rows) = (self.network.config.dim, self.voice_rows(prompt.0));
        match context.len.checked_sub(rows.len() / width) {
            None => {
                let rest = &rows[context.len * width..];
                self.network.prefill_rows(b, &rest[..rest.len().min(self.chunk * width)], context, &mut memory.network);
            }
            Some(read) => {
                let text = &prompt.1[read..prompt.1.len().min(read + self.chunk)];
                self.network.prefill(b, text, &self.earlier_tokens()[1..], context, &mut memory.network);
            }
        }
        if context.len == self.prompt_len(prompt) {
            memory.shared.0 = prompt.clone();
            memory.network.transformer.cache.fork(context, &mut memory.shared.1);
        }
    }

    /// PersonaPlex reads the caller's codes a frame later than Moshi does.
    fn tokens(&self, state: &State) -> Vec<Option<u32>> {
        let config = &self.network.config;
        let heard = config.delays[state.said.len()..].iter().enumerate().map(|(book, delay)| {
            match delay + usize::from(config.is_personaplex()) {
                0 => (state.frames == 0).then_some(config.card as u32),
                lag => Some(state.heard[lag - 1][book]),
            }
        });
        state.said.iter().copied().map(Some).chain(heard).collect()
    }

    /// The rounds are the caller's codes, the text, and its own codes.
    fn write_sampler(&self, b: &mut B, states: &mut [&mut State], memory: &mut Memory<B>) -> usize {
        let (books, mut rules) = (self.network.mimi.books(), Vec::new());
        rules.resize(books * states.len(), SamplingParams::default());
        for round in 0..=books {
            let (temperature, top_k) = if round == 0 { TEXT_SAMPLING } else { CODE_SAMPLING };
            rules.extend(states.iter_mut().map(|state| SamplingParams {
                temperature: temperature * self.noise,
                draw: state.random.f32(),
                mask: (round == 0 && state.turns.is_yielding()).then_some(&memory.only_padding),
                min_p: 0.0,
                top_k,
                ..SamplingParams::default()
            }));
        }
        b.write_sampler(rules.into_iter(), 2 * books + 1, &mut memory.network.sampler);
        books
    }

    fn speak(&self, b: &mut B, states: &mut [&mut State], memory: &mut Memory<B>) -> Vec<DuplexFrame> {
        let (books, count, delays) = (self.write_sampler(b, states, memory), states.len(), &self.network.config.delays);
        let Memory { network, depformer, decoder, sound, .. } = memory;
        let rows = states.iter_mut().filter_map(|state| {
            let tokens = self.tokens(state);
            Some(Row { seat: &mut state.seat.as_mut()?.0, samples: state.samples.as_ref()?, tokens })
        });
        self.network.step(b, &mut Vec::from_iter(rows), network);
        self.depformer.run(b, (&network.hidden, &network.text, count), (&mut network.sampler, books + 1), depformer);
        // A frame of sound has the codes that lag from this step, and the others from the one before.
        for (book, codes) in depformer.codes.iter_mut().enumerate().filter(|(book, _)| delays[1 + book] == 0) {
            let last = |state: &&mut State| if state.frames == 0 { 0 } else { state.said[1 + book] };
            b.write_indices(&Vec::from_iter(states.iter().map(last)), codes);
        }
        let seats = states.iter_mut().filter_map(|state| state.seat.as_mut());
        let streams = seats.map(|(seat, context)| mimi::Stream { slot: seat.slot, context }).collect();
        let made = self.network.mimi.decode(b, streams, &depformer.codes, decoder);
        b.begin_read(made);
        b.read_samples(&network.sampler, &mut network.samples);
        b.finish_read(made, sound);

        let frame = |(index, (state, sound)): (usize, (&mut &mut State, &[f32]))| {
            let drawn = Vec::from_iter(network.samples.iter().skip(index).step_by(count).map(|own| own.token));
            let (is_first, mut sound) = (state.frames == 0, sound.to_vec());
            // What lags has nothing to say of the time before the first frame.
            if !is_first || self.network.config.is_personaplex() {
                state.heard = [drawn[..books].to_vec(), std::mem::take(&mut state.heard[0])];
            }
            let said = state.said.iter_mut().zip(&drawn[books..]).zip(delays);
            said.filter(|(_, delay)| !is_first || **delay == 0).for_each(|((said, drawn), _)| *said = *drawn);
            if let Some((_, spoken)) = state.seat.as_mut().filter(|_| is_first) {
                decoder.transformer.cache.clear(spoken);
                sound.fill(0.0);
            }
            (state.frames, state.samples) = (state.frames + 1, None);
            let text = self.pieces.write(state.said[0], &mut state.partial);
            DuplexFrame { turn: state.turns.follow(&text, &sound), text, sound, ..DuplexFrame::default() }
        };
        states.iter_mut().zip(sound.chunks(mimi::FRAME)).enumerate().map(frame).collect()
    }
}

impl<B: Backend> Model<B> for Moshi<B> {
    type Input = DuplexUnit;
    type Output = DuplexFrame;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, Limits { batch, .. }: Limits) -> Memory<B> {
        Memory {
            network: self.network.memory(b, batch, self.network.config.is_personaplex().into()),
            depformer: self.depformer.memory(b, batch),
            decoder: self.network.mimi.decoder_memory(b, batch).expect("a model that speaks has Mimi's decoder"),
            shared: Default::default(),
            only_padding: TokenMask::new(self.network.config.text_card, |token| token == PADDING),
            sound: Vec::new(),
        }
    }

    fn status(&self, state: &State) -> Status {
        match state {
            State { given: Some(_), .. } => Status::NeedsCpu,
            State { samples: Some(_), .. } => Status::Ready,
            _ => Status::Idle,
        }
    }

    fn push(&self, sequence: &mut Sequence<State, DuplexFrame>, unit: DuplexUnit) {
        sequence.state.given = Some(unit);
    }

    fn prepare(&self, Sequence { state, failure, .. }: &mut Sequence<State, DuplexFrame>) {
        let Some(unit) = state.given.take() else { return };
        if state.said.is_empty() {
            *failure = self.open(state, unit.opening.unwrap_or_default()).err();
        }
        if unit.must_yield || unit.must_listen {
            state.turns.yield_now();
        }
        state.samples = Some(state.upsampler.frame(&unit.samples));
    }

    /// One sequence reads a chunk of its prompt, and all that are past theirs take a frame.
    fn step(&self, b: &mut B, mut batch: Batch<State, DuplexFrame>, memory: &mut Memory<B>) {
        let mut has_prefilled = false;
        for State { seat, prompt, .. } in batch.ready.iter_mut().map(|sequence| &mut sequence.state) {
            if seat.is_none() {
                *seat = memory.network.take_seat().map(|seat| (seat, Context::default()));
            }
            let Some((Seat { context, .. }, _)) =
                seat.as_mut().filter(|own| own.0.context.len < self.prompt_len(prompt))
            else {
                continue;
            };
            if memory.shared.0 == *prompt {
                memory.network.transformer.cache.fork(&memory.shared.1, context);
            } else if !std::mem::replace(&mut has_prefilled, true) {
                self.prefill(b, prompt, context, memory);
            }
        }
        let is_past_prompt = |State { seat, prompt, .. }: &State| {
            seat.as_ref().is_some_and(|(seat, _)| seat.context.len >= self.prompt_len(prompt))
        };
        let mut chosen = batch.select(Bound::Memory, |sequence| is_past_prompt(&sequence.state));
        if !chosen.is_empty() {
            let frames = self.speak(b, &mut Vec::from_iter(chosen.iter_mut().map(|own| &mut own.state)), memory);
            chosen.into_iter().zip(frames).for_each(|(sequence, frame)| sequence.outputs.push(frame));
        }
    }

    fn close(&self, state: State, memory: &mut Memory<B>) {
        if let Some((seat, mut spoken)) = state.seat {
            memory.decoder.transformer.cache.clear(&mut spoken);
            memory.network.free(seat);
        }
    }
}

impl<B: Backend> Duplex<B> for Moshi<B> {
    fn voices(&self) -> Vec<Voice> {
        let names =
            self.voices.iter().map(|voice| voice.name.as_str()).chain(self.voices.is_empty().then_some("moshi"));
        let language = Some("en".to_string());
        names
            .map(|name| Voice {
                name: name.into(),
                sample_rate: mimi::RATE,
                language: language.clone(),
                is_untimed: false,
            })
            .collect()
    }

    fn max_tools(&self) -> usize {
        0
    }

    fn sequence_bytes(&self) -> usize {
        self.network.sequence_bytes()
    }
}
