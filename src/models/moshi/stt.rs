//! Kyutai STT: a token of text for every frame, a fixed time after the speech.
//!
//! A session's stream is kept between its utterances, as a thinker's prefix is. One that begins with the sound that the
//! stream has had goes on from there, so a turn that was heard as it was spoken needs only its last moments at its end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::network::{self, Network, Row, Seat, Upsampler};
use super::pieces::Pieces;
use super::{END_OF_PADDING, PADDING};
use crate::compute::{Backend, Sampled, SamplingParams};
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, SessionId, Status};
use crate::models::error::ModelError;
use crate::models::roles::{DuplexUnit, Recogniser, TimedWord, Transcript, Utterance};
use crate::models::vad::has_speech;

const UNIT: usize = DuplexUnit::SAMPLES;
const FRAME_MS: u32 = 80;
/// Past the text's delay, the frames in which a last word is spelled out.
const LAST_WORD: usize = 6;
/// There are this many streams for each sequence of a step.
pub const STREAMS_PER_SEQUENCE: usize = 4;

pub struct Stt<B: Backend> {
    network: Network<B>,
    pieces: Pieces,
    languages: Vec<String>,
    /// In frames: the silence that it expects before speech, and how far its text lags.
    lead: usize,
    delay: usize,
}

#[derive(Default)]
pub struct State {
    utterance: Option<Utterance>,
    stream: Option<Stream>,
}

#[derive(Default)]
struct Stream {
    /// It is kept for this session afterwards.
    session: Option<SessionId>,
    seat: Seat,
    upsampler: Upsampler,
    /// It has had this many of these samples, and then this many frames of silence.
    sound: Arc<[f32]>,
    taken: usize,
    silence: usize,
    frames: usize,
    /// Where each of the latest frames began in the utterance, back to the one that the text is about.
    times_ms: VecDeque<u32>,
    last_token: Option<u32>,
    partial: Vec<u8>,
    words: Vec<TimedWord>,
    is_in_word: bool,
}

pub struct Memory<B: Backend> {
    network: network::Memory<B>,
    /// The least recently used comes first.
    kept: VecDeque<Stream>,
}

impl<B: Backend> Stt<B> {
    pub fn new(network: Network<B>, pieces: Pieces) -> Self {
        let config = &network.config;
        let [lead, delay] = [config.stt_config.audio_silence_prefix_seconds, config.stt_config.audio_delay_seconds]
            .map(|seconds| (seconds * 1000.0 / f64::from(FRAME_MS)).round() as usize);
        // The config does not say. Of the published models, the one with the larger vocabulary has French.
        let languages = ["en", "fr"][..if config.text_card >= 8000 { 2 } else { 1 }].iter().map(|&own| own.into());
        Self { languages: languages.collect(), network, pieces, lead, delay }
    }

    /// The session's own if the utterance continues it, and otherwise a new one.
    fn stream_for(&self, session: SessionId, utterance: &Utterance, memory: &mut Memory<B>) -> Option<Stream> {
        let (session, sound) = ((!utterance.is_glimpse).then_some(session), Arc::clone(&utterance.samples));
        let own = memory.kept.iter().position(|stream| stream.session == session);
        match own.and_then(|index| memory.kept.remove(index)) {
            Some(own) if sound.starts_with(&own.sound[..own.taken]) => return Some(Stream { sound, ..own }),
            Some(own) => memory.network.free(own.seat),
            None if memory.network.free_slots.is_empty() => memory.network.free(memory.kept.pop_front()?.seat),
            None => {}
        }
        Some(Stream { session, sound, seat: memory.network.take_seat()?, ..Stream::default() })
    }

    fn is_done(&self, stream: &Stream, utterance: &Utterance) -> bool {
        match utterance.is_unfinished {
            true => stream.sound.len() - stream.taken < UNIT,
            false => stream.taken == stream.sound.len() && stream.silence >= self.delay + LAST_WORD,
        }
    }

    /// The first step reads only start tokens, so it too is given silence.
    fn next_frame(&self, stream: &mut Stream) -> Vec<f32> {
        let count = if stream.frames > self.lead { UNIT.min(stream.sound.len() - stream.taken) } else { 0 };
        let mut samples = stream.sound[stream.taken..][..count].to_vec();
        samples.resize(UNIT, 0.0);
        stream.times_ms.push_back((stream.taken * FRAME_MS as usize / UNIT) as u32);
        stream.times_ms.drain(..stream.times_ms.len().saturating_sub(self.delay + 1));
        (stream.taken, stream.frames) = (stream.taken + count, stream.frames + 1);
        stream.silence = if count == 0 { stream.silence + 1 } else { 0 };
        stream.upsampler.frame(&samples)
    }

    /// A word lasts until the next is announced.
    fn write(&self, stream: &mut Stream, Sampled { token, log_prob }: Sampled) {
        let (text, now) = (self.pieces.write(token, &mut stream.partial), stream.times_ms[0]);
        stream.last_token = Some(token);
        if [PADDING, END_OF_PADDING].contains(&token) {
            stream.is_in_word &= token == PADDING;
        } else {
            if text.starts_with(' ') || stream.words.is_empty() {
                stream.words.push(TimedWord { start_ms: now, ..TimedWord::default() });
            }
            let word = stream.words.last_mut().expect("there is at least one");
            word.text += &text;
            word.tokens.push(token);
            word.log_prob += (log_prob - word.log_prob) / word.tokens.len() as f32;
            stream.is_in_word = true;
        }
        let longest = |word: &TimedWord| word.start_ms + 3 * FRAME_MS * word.tokens.len() as u32;
        if let Some(word) = stream.words.last_mut().filter(|_| stream.is_in_word) {
            word.end_ms = now.min(longest(word));
        }
    }

    fn transcript(&self, utterance: Utterance, words: &[TimedWord]) -> Transcript {
        let mut words = if utterance.is_unfinished { Vec::new() } else { words.to_vec() };
        let length = (utterance.samples.len() * FRAME_MS as usize / UNIT) as u32;
        let mut next = length;
        for word in words.iter_mut().rev() {
            word.end_ms = (word.end_ms + FRAME_MS).min(next);
            next = word.start_ms;
        }
        Transcript {
            text: String::from_iter(words.iter().map(|word| word.text.as_str())).trim_start().into(),
            language: utterance.language.or(utterance.likely_language).unwrap_or("en".into()),
            confidence: words.first().map_or(0.0, |word| word.log_prob.exp()),
            words,
            sounds: Vec::new(),
        }
    }

    fn keep(stream: Stream, memory: &mut Memory<B>) {
        match stream.session.filter(|_| memory.kept.iter().all(|other| other.session != stream.session)) {
            Some(_) => memory.kept.push_back(stream),
            None => memory.network.free(stream.seat),
        }
    }
}

impl<B: Backend> Model<B> for Stt<B> {
    type Input = Utterance;
    type Output = Transcript;
    type State = State;
    type Memory = Memory<B>;

    fn memory(&self, b: &mut B, limits: Limits) -> Memory<B> {
        Memory { network: self.network.memory(b, STREAMS_PER_SEQUENCE * limits.batch, 0), kept: VecDeque::new() }
    }

    fn status(&self, state: &State) -> Status {
        state
            .utterance
            .as_ref()
            .map_or(Status::Idle, |own| if own.needs_vad { Status::NeedsCpu } else { Status::Ready })
    }

    fn push(&self, sequence: &mut Sequence<State, Transcript>, utterance: Utterance) {
        if utterance.translates {
            sequence.failure = Some(ModelError::Unsupported("this recogniser does not translate"));
        }
        sequence.state.utterance = Some(utterance);
    }

    fn prepare(&self, Sequence { state, outputs, .. }: &mut Sequence<State, Transcript>) {
        match state.utterance.take() {
            Some(own) if has_speech(&own.samples) => state.utterance = Some(Utterance { needs_vad: false, ..own }),
            own => outputs.extend(own.map(|own| self.transcript(own, &[]))),
        }
    }

    fn step(&self, b: &mut B, mut batch: Batch<State, Transcript>, memory: &mut Memory<B>) {
        for Sequence { state, session, .. } in batch.ready.iter_mut().take(batch.limits.batch).map(|own| &mut **own) {
            if let (None, Some(utterance)) = (&state.stream, &state.utterance) {
                state.stream = self.stream_for(*session, utterance, memory);
            }
        }
        let mut chosen = batch.select(Bound::Memory, |sequence| sequence.state.stream.is_some());
        let parts = chosen.iter_mut().filter_map(|own| own.state.stream.as_mut().zip(own.state.utterance.as_ref()));
        let mut streams = Vec::from_iter(parts.filter(|own| !self.is_done(own.0, own.1)).map(|(stream, _)| stream));
        if !streams.is_empty() {
            let (books, frames) =
                (self.network.mimi.books(), Vec::from_iter(streams.iter_mut().map(|own| self.next_frame(own))));
            let rules = std::iter::repeat_n(SamplingParams::default(), (books + 1) * frames.len());
            b.write_sampler(rules, books + 1, &mut memory.network.sampler);
            let rows = streams.iter_mut().zip(&frames).map(|(stream, samples)| {
                let tokens = match stream.last_token {
                    Some(token) => [vec![Some(token)], vec![None; books]].concat(),
                    None => self.network.start_tokens().into_iter().map(Some).collect(),
                };
                Row { seat: &mut stream.seat, samples, tokens }
            });
            self.network.step(b, &mut Vec::from_iter(rows), &mut memory.network);
            b.read_samples(&memory.network.sampler, &mut memory.network.samples);
            let texts = &memory.network.samples[books * frames.len()..];
            streams.into_iter().zip(texts).for_each(|(stream, text)| self.write(stream, *text));
        }
        for Sequence { state, outputs, .. } in chosen {
            let is_done = |stream: &mut Stream| state.utterance.as_ref().is_some_and(|own| self.is_done(stream, own));
            if let Some(stream) = state.stream.take_if(is_done) {
                outputs.extend(state.utterance.take().map(|own| self.transcript(own, &stream.words)));
                Self::keep(stream, memory);
            }
        }
    }

    fn close(&self, state: State, memory: &mut Memory<B>) {
        state.stream.into_iter().for_each(|stream| Self::keep(stream, memory));
    }

    fn forget(&self, session: SessionId, memory: &mut Memory<B>) {
        let own = memory.kept.iter().position(|stream| stream.session == Some(session));
        own.and_then(|index| memory.kept.remove(index)).into_iter().for_each(|own| memory.network.free(own.seat));
    }
}

impl<B: Backend> Recogniser<B> for Stt<B> {
    fn languages(&self) -> &[String] {
        &self.languages
    }

    fn streams(&self) -> bool {
        true
    }
}
