//! The talker: it cuts a reply's text into clauses, has a family's model make each one's frames, and times its words.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::Duration;

use derive_where::derive_where;

use crate::compute::Backend;
use crate::config;
use crate::models::batch::{Batch, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::roles::{self, Clause, Delivery, TalkerOptions, Text, Voice, WordMark};
use crate::speech::{self, Clauses, Pace, Phonemes, Phonemizer, WordEnd};

/// A brisk pace, to guess how long unspoken text will last.
const SPEECH_PER_BYTE: Duration = Duration::from_millis(45);

/// A family's voices, and its way from a clause's phonemes to the frames that its vocoder takes.
pub trait Acoustics<B: Backend>: Send + Sync + 'static {
    /// A clause on that way.
    type Draft: Send + 'static;
    /// The default is no sound.
    type Frames: Default + Send + 'static;
    type Memory: Send + 'static;

    /// How soon each of a reply's clauses is cut. With none, the usual ones hold.
    const PACES: &'static [Pace] = &[];

    fn voices(&self) -> Vec<Voice>;

    fn phonemizer(&self, voice: usize) -> &Phonemizer;

    /// A clause with more is said in parts.
    fn max_symbols(&self, _speed: f32) -> usize {
        usize::MAX
    }

    fn memory(&self, b: &mut B, limits: Limits) -> Self::Memory;

    /// This runs on the CPU pool.
    fn begin(&self, voice: usize, symbols: &[char], manner: Manner) -> Self::Draft;

    /// A draft is idle once it can be finished.
    fn status(&self, draft: &Self::Draft) -> Status;

    fn prepare(&self, _draft: &mut Self::Draft) {}

    /// As [`Model::step`]. Gives the sequences that it chose.
    fn step<'a>(
        &self,
        b: &mut B,
        batch: Batch<'a, TalkerState<Self::Draft>, Codes<Self::Frames>>,
        memory: &mut Self::Memory,
    ) -> Vec<&'a mut Talking<Self::Draft, Self::Frames>>;

    fn finish(&self, voice: usize, draft: Self::Draft) -> Timed<Self::Frames>;
}

/// How to say something.
#[derive(Clone, Copy)]
pub struct Manner {
    pub speed: f32,
    /// Scales the voice's own randomness.
    pub noise: f32,
    pub seed: u64,
}

pub struct Timed<F> {
    pub frames: F,
    /// In frames.
    pub length: usize,
    /// The frame at which each symbol has been said.
    pub symbol_ends: Vec<usize>,
    /// Samples to a frame.
    pub hop: usize,
}

/// What the talker makes of a clause.
#[derive(Clone, Debug, PartialEq)]
pub struct Codes<F> {
    pub clause: Clause,
    /// Empty if nothing in it can be spoken.
    pub frames: F,
    pub voice: usize,
    /// The silence from here to the next sound is cut off, and that sound's chunk is a short one.
    pub opens_reply: bool,
}

pub struct Talker<B, A> {
    acoustics: A,
    voice_count: usize,
    noise: f32,
    pub options: TalkerOptions,
    backend: PhantomData<fn(B)>,
}

#[derive_where(Default)]
pub struct TalkerState<D> {
    /// That of the latest [`Text::Start`].
    delivery: Option<Delivery>,
    cutter: Clauses,
    /// The clauses that the reply has had.
    count: u64,
    /// The complete clauses that have not been passed on. A reply's length bounds them.
    clauses: VecDeque<Written>,
    /// The first of those, once it has phonemes.
    current: Option<(D, Vec<WordEnd>)>,
}

struct Written {
    clause: speech::Clause,
    /// Only if it is the rest of a clause that was too long.
    phonemes: Option<Phonemes>,
    delivery: Delivery,
    /// Its place in its reply.
    index: u64,
}

pub type Talking<D, F> = Sequence<TalkerState<D>, Codes<F>>;

impl<D> TalkerState<D> {
    /// With its voice.
    pub fn draft(&self) -> Option<(usize, &D)> {
        Some((self.clauses.front()?.delivery.voice, &self.current.as_ref()?.0))
    }

    pub fn draft_mut(&mut self) -> Option<&mut D> {
        self.current.as_mut().map(|(draft, _)| draft)
    }
}

impl Written {
    /// Leaves it and its `phonemes` at most `limit` symbols, cut at a late pause or else at a space, and gives the rest.
    fn split_off(&mut self, phonemes: &mut Phonemes, limit: usize) -> Option<Self> {
        let head = phonemes.symbols.get(..=limit)?;
        let pause = (limit / 2..limit).rfind(|&at| head[at].is_ascii_punctuation() && head[at + 1] == ' ');
        let cut = pause.map(|at| at + 1).or((1..=limit).rfind(|&at| head[at] == ' ')).unwrap_or(limit);
        let start = cut + usize::from(head[cut] == ' ');
        let symbols = phonemes.symbols.split_off(start);
        phonemes.symbols.truncate(cut);
        let later = phonemes.words.split_off(phonemes.words.partition_point(|word| word.symbols_end <= cut));
        if later.is_empty() {
            return None;
        }
        let text_cut = phonemes.words.last().map_or(0, |word| word.text_end);
        let moved =
            |word: &WordEnd| WordEnd { text_end: word.text_end - text_cut, symbols_end: word.symbols_end - start };
        let phonemes = Some(Phonemes { symbols, words: later.iter().map(moved).collect() });
        let clause = speech::Clause::whole(self.clause.text.split_off(text_cut));
        Some(Self { clause, phonemes, delivery: self.delivery, index: self.index + 1 })
    }
}

impl<B: Backend, A: Acoustics<B>> Talker<B, A> {
    pub fn new(acoustics: A, config: &config::Talker) -> Self {
        let (voice_count, options) = (acoustics.voices().len(), TalkerOptions::default());
        Self { acoustics, voice_count, noise: config.noise, options, backend: PhantomData }
    }

    /// Gives the first clause a draft, unless there is nothing in it to say.
    fn begin(&self, state: &mut TalkerState<A::Draft>) -> Result<(), ModelError> {
        let Some(written) = state.clauses.front_mut() else { return Ok(()) };
        let Delivery { voice, speed } = written.delivery;
        let phonemes = written.phonemes.take();
        let phonemes = phonemes.map_or_else(|| self.acoustics.phonemizer(voice).phonemize(&written.clause), Ok);
        let mut phonemes = phonemes.map_err(|cause| ModelError::Phonemes(cause.to_string()))?;
        let seed = self.options.seed.map_or_else(|| fastrand::u64(..), |seed| seed.wrapping_add(written.index));
        if let Some(rest) = written.split_off(&mut phonemes, self.acoustics.max_symbols(speed)) {
            state.clauses.insert(1, rest);
        }
        if !phonemes.symbols.is_empty() {
            let draft = self.acoustics.begin(voice, &phonemes.symbols, Manner { speed, noise: self.noise, seed });
            state.current = Some((draft, phonemes.words));
        }
        Ok(())
    }

    /// Passes on the first clause, with its frames if it has any.
    fn pass_on(&self, sequence: &mut Talking<A::Draft, A::Frames>) {
        let Some(Written { clause, delivery, index, .. }) = sequence.state.clauses.pop_front() else { return };
        let mut codes = Codes {
            clause: Clause { text: clause.text, ..Clause::default() },
            frames: A::Frames::default(),
            voice: delivery.voice,
            opens_reply: index == 0 && !self.options.keeps_silence,
        };
        if let Some((draft, words)) = sequence.state.current.take() {
            let Timed { frames, length, symbol_ends, hop } = self.acoustics.finish(delivery.voice, draft);
            let frame_after = |symbols: usize| symbols.checked_sub(1).map_or(0, |last| symbol_ends[last]);
            let mark =
                |word: &WordEnd| WordMark { text_end: word.text_end, sample_end: frame_after(word.symbols_end) * hop };
            codes.clause.words = words.iter().map(mark).collect();
            (codes.clause.samples, codes.frames) = (length * hop, frames);
        }
        sequence.outputs.push(codes);
    }

    fn pass_on_silent(&self, sequence: &mut Talking<A::Draft, A::Frames>) {
        while sequence.state.clauses.front().is_some_and(|written| written.clause.silent) {
            self.pass_on(sequence);
        }
    }
}

impl<B: Backend, A: Acoustics<B>> Model<B> for Talker<B, A> {
    type Input = Text;
    type Output = Codes<A::Frames>;
    type State = TalkerState<A::Draft>;
    type Memory = A::Memory;

    fn memory(&self, b: &mut B, limits: Limits) -> A::Memory {
        self.acoustics.memory(b, limits)
    }

    fn status(&self, state: &Self::State) -> Status {
        match &state.current {
            Some((draft, _)) => self.acoustics.status(draft),
            None if state.clauses.is_empty() => Status::Idle,
            None => Status::NeedsCpu,
        }
    }

    fn accepts(&self, _: &Self::State) -> bool {
        true
    }

    fn push(&self, sequence: &mut Talking<A::Draft, A::Frames>, input: Text) {
        let state = &mut sequence.state;
        let complete = match input {
            Text::Start(delivery, _) => {
                (state.delivery, state.cutter, state.count) = (Some(delivery), Clauses::new(A::PACES), 0);
                return;
            }
            Text::Piece(text) if self.options.is_one_clause => vec![speech::Clause::whole(text)],
            Text::Piece(text) => state.cutter.push(&text),
            Text::End => state.cutter.finish(),
        };
        let Some(delivery) = state.delivery.filter(|delivery| delivery.voice < self.voice_count) else {
            sequence.failure = Some(ModelError::Phonemes("the reply names none of the talker's voices".into()));
            return;
        };
        for clause in complete {
            state.clauses.push_back(Written { clause, phonemes: None, delivery, index: state.count });
            state.count += 1;
        }
        self.pass_on_silent(sequence);
    }

    fn prepare(&self, sequence: &mut Talking<A::Draft, A::Frames>) {
        if let Some(draft) = sequence.state.draft_mut() {
            return self.acoustics.prepare(draft);
        }
        while sequence.state.current.is_none() && !sequence.state.clauses.is_empty() {
            if let Err(failure) = self.begin(&mut sequence.state) {
                sequence.state.clauses.clear();
                sequence.failure = Some(failure);
            } else if sequence.state.current.is_none() {
                self.pass_on(sequence);
                self.pass_on_silent(sequence);
            }
        }
    }

    fn step(&self, b: &mut B, batch: Batch<Self::State, Self::Output>, memory: &mut A::Memory) {
        for sequence in self.acoustics.step(b, batch, memory) {
            if self.status(&sequence.state) == Status::Idle {
                self.pass_on(sequence);
                self.pass_on_silent(sequence);
            }
        }
    }

    fn backlog(&self, state: &Self::State) -> Duration {
        let spoken = state.clauses.iter().filter(|written| !written.clause.silent);
        SPEECH_PER_BYTE * spoken.map(|written| written.clause.text.len()).sum::<usize>() as u32
    }
}

impl<B: Backend, A: Acoustics<B>> roles::Talker<B> for Talker<B, A> {
    fn voices(&self) -> Vec<Voice> {
        self.acoustics.voices()
    }

    fn set_options(&mut self, options: TalkerOptions) {
        self.options = options;
    }
}
