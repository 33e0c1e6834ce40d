//! Piper's talker: it cuts a reply's text into clauses, times each clause's words, and makes its frames.

use std::collections::VecDeque;
use std::time::Duration;

use super::synthesis::{Manner, Phase, Synthesis};
use super::voices::Speaker;
use super::{Codes, SHARED_STEP_FLOPS, Scratch, Voices};
use crate::compute::Backend;
use crate::config;
use crate::models::batch::{Batch, Bound, Limits, Model, Sequence, Status};
use crate::models::error::ModelError;
use crate::models::roles::{self, Clause, Delivery, Text, Voice, WordMark};
use crate::speech::{self, Clauses, WordEnd};

/// A brisk pace, to guess how long unspoken text will last.
const SPEECH_PER_BYTE: Duration = Duration::from_millis(45);
/// The ids of a long clause. The text encoder's cache starts with room for a batch of these.
const CLAUSE_IDS: usize = 512;

pub struct Talker<B: Backend> {
    voices: Voices<B>,
    noise: f32,
    pub options: TalkerOptions,
}

/// For speech that is recorded. The defaults are those of a live reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct TalkerOptions {
    /// Makes the same text sound the same each time.
    pub seed: Option<u64>,
    /// Each piece of text is said as one clause.
    pub is_one_clause: bool,
    /// The silence before the first word is left in.
    pub keeps_silence: bool,
}

#[derive(Default)]
pub struct TalkerState {
    /// That of the latest [`Text::Start`].
    delivery: Option<Delivery>,
    cutter: Clauses,
    /// The clauses that the reply has had.
    count: u64,
    /// The complete clauses that have not been passed on. A reply's length bounds them.
    clauses: VecDeque<Written>,
    /// The first of those, once it has phonemes.
    current: Option<(Synthesis, Vec<WordEnd>)>,
}

struct Written {
    clause: speech::Clause,
    delivery: Delivery,
    /// Its place in its reply.
    index: u64,
}

type Talking = Sequence<TalkerState, Codes>;

impl<B: Backend> Talker<B> {
    pub fn new(voices: Voices<B>, config: &config::Talker) -> Self {
        Self { voices, noise: config.noise, options: TalkerOptions::default() }
    }

    /// Gives `None` if there is nothing in the clause to say.
    fn begin(&self, written: &Written) -> Result<Option<(Synthesis, Vec<WordEnd>)>, ModelError> {
        let speaker = &self.voices[written.delivery.voice];
        let phonemes = speaker.phonemizer.phonemize(&written.clause);
        let phonemes = phonemes.map_err(|cause| ModelError::Phonemes(cause.to_string()))?;
        let seed = self.options.seed.map_or_else(|| fastrand::u64(..), |seed| seed.wrapping_add(written.index));
        let manner = Manner { speed: written.delivery.speed * speaker.pace, noise: self.noise, seed };
        Ok((!phonemes.symbols.is_empty()).then(|| (speaker.vits.begin(&phonemes.symbols, manner), phonemes.words)))
    }

    /// Passes on the first clause, with its frames if it has any.
    fn pass_on(&self, sequence: &mut Talking) {
        let Some(Written { clause, delivery, index }) = sequence.state.clauses.pop_front() else { return };
        let mut codes = Codes {
            clause: Clause { text: clause.text, ..Clause::default() },
            frames: Vec::new(),
            voice: delivery.voice,
            opens_reply: index == 0 && !self.options.keeps_silence,
        };
        if let Some((synthesis, words)) = sequence.state.current.take() {
            let hop = self.voices[delivery.voice].vits.hop();
            let frame_after = |symbols: usize| symbols.checked_sub(1).map_or(0, |last| synthesis.symbol_ends[last]);
            let mark =
                |word: &WordEnd| WordMark { text_end: word.text_end, sample_end: frame_after(word.symbols_end) * hop };
            codes.clause.words = words.iter().map(mark).collect();
            codes.clause.samples = synthesis.frames() * hop;
            codes.frames = synthesis.values;
        }
        sequence.outputs.push(codes);
    }

    fn pass_on_silent(&self, sequence: &mut Talking) {
        while sequence.state.clauses.front().is_some_and(|written| written.clause.silent) {
            self.pass_on(sequence);
        }
    }
}

impl TalkerState {
    /// The voice and phase of its next pass, and its rows in that.
    fn next_pass(&self) -> Option<(usize, Phase, usize)> {
        let (written, (synthesis, _)) = self.clauses.front().zip(self.current.as_ref())?;
        Some((written.delivery.voice, synthesis.phase, synthesis.rows()))
    }
}

impl<B: Backend> Model<B> for Talker<B> {
    type Input = Text;
    type Output = Codes;
    type State = TalkerState;
    type Memory = Scratch<B>;

    fn memory(&self, b: &mut B, limits: Limits) -> Scratch<B> {
        let (mut scratch, clauses) = (Scratch::default(), if limits.is_shared { 2 } else { limits.batch.min(64) });
        self.voices.iter().for_each(|speaker| speaker.vits.text.reserve(b, clauses * CLAUSE_IDS, &mut scratch));
        scratch
    }

    fn status(&self, state: &TalkerState) -> Status {
        match &state.current {
            Some((synthesis, _)) if !synthesis.lacks_noise() => Status::Ready,
            None if state.clauses.is_empty() => Status::Idle,
            _ => Status::NeedsCpu,
        }
    }

    fn accepts(&self, _: &TalkerState) -> bool {
        true
    }

    fn push(&self, sequence: &mut Talking, input: Text) {
        let state = &mut sequence.state;
        let complete = match input {
            Text::Start(delivery, _) => {
                (state.delivery, state.count) = (Some(delivery), 0);
                return;
            }
            Text::Piece(text) if self.options.is_one_clause => vec![speech::Clause::whole(text)],
            Text::Piece(text) => state.cutter.push(&text),
            Text::End => state.cutter.finish(),
        };
        let Some(delivery) = state.delivery.filter(|delivery| delivery.voice < self.voices.len()) else {
            sequence.failure = Some(ModelError::Phonemes("the reply names none of the talker's voices".into()));
            return;
        };
        for clause in complete {
            state.clauses.push_back(Written { clause, delivery, index: state.count });
            state.count += 1;
        }
        self.pass_on_silent(sequence);
    }

    fn prepare(&self, sequence: &mut Talking) {
        if let Some((synthesis, _)) = &mut sequence.state.current {
            return synthesis.draw_noise();
        }
        while let Some(written) = sequence.state.clauses.front().filter(|_| sequence.state.current.is_none()) {
            match self.begin(written) {
                Ok(Some(begun)) => sequence.state.current = Some(begun),
                Ok(None) => {
                    self.pass_on(sequence);
                    self.pass_on_silent(sequence);
                }
                Err(failure) => {
                    sequence.state.clauses.clear();
                    sequence.failure = Some(failure);
                }
            }
        }
    }

    fn step(&self, b: &mut B, batch: Batch<TalkerState, Codes>, scratch: &mut Scratch<B>) {
        let Some((voice, phase, _)) = batch.ready[0].state.next_pass() else { return };
        let (vits, mut rows) = (&self.voices[voice].vits, 0);
        let (layers, row_flops) = vits.work_left(phase);
        // The rows, times their layers, that a step has time for. Others join the first only if all finish the phase.
        let room = if batch.limits.is_shared { SHARED_STEP_FLOPS / row_flops.max(1) } else { usize::MAX };
        let mut chosen = batch.select(Bound::Compute, |sequence| {
            let Some((own_voice, own_phase, own_rows)) = sequence.state.next_pass() else { return false };
            let joins = (own_voice, own_phase) == (voice, phase) && (rows == 0 || (rows + own_rows) * layers <= room);
            rows += if joins { own_rows } else { 0 };
            joins
        });
        let clauses = chosen.iter_mut().filter_map(|sequence| sequence.state.current.as_mut());
        let mut clauses: Vec<_> = clauses.map(|(synthesis, _)| synthesis).collect();
        vits.advance(b, &mut clauses, (room / rows.max(1)).max(1), scratch);
        if clauses.iter().all(|clause| clause.phase == Phase::Done) {
            for sequence in chosen {
                self.pass_on(sequence);
                self.pass_on_silent(sequence);
            }
        }
    }

    fn backlog(&self, state: &TalkerState) -> Duration {
        let spoken = state.clauses.iter().filter(|written| !written.clause.silent);
        SPEECH_PER_BYTE * spoken.map(|written| written.clause.text.len()).sum::<usize>() as u32
    }
}

impl<B: Backend> roles::Talker<B> for Talker<B> {
    fn voices(&self) -> Vec<Voice> {
        self.voices.iter().map(Speaker::describe).collect()
    }
}
