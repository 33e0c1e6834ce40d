//! Kokoro's part of the talker: a clause goes through each of the predictor's networks in turn.

use std::sync::Arc;

use super::phonemes::spell;
use super::predictor::{DURATION_LOGITS, rows};
use super::program::{Memory, Pass};
use super::{Frames, Kokoro};
use crate::compute::Backend;
use crate::models::batch::{Batch, Bound, Limits, Status};
use crate::models::roles::Voice;
use crate::models::tts::{Acoustics, Codes, Manner, TalkerState, Talking, Timed};
use crate::speech::{Pace, Phonemizer};

/// Twice this many letters, and a mark at either end, fit ALBERT's 512 positions.
const MAX_SYMBOLS: f32 = 250.0;
/// 30 s. It bounds the memory that a broken voice can ask for.
const MAX_FRAMES: f32 = 1200.0;
/// Begins and ends every clause.
const MARK: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Text,
    Context,
    Durations,
    Curves,
    Done,
}

pub struct Draft<B: Backend> {
    phase: Phase,
    pass: Pass<B>,
    ids: Vec<usize>,
    /// The ids that have been said once each symbol has.
    id_ends: Vec<usize>,
    speed: f32,
    /// The predictor's.
    style: Vec<f32>,
    context: Vec<f32>,
    frames: Frames,
}

impl<B: Backend> Kokoro<B> {
    /// `letters` are in Kokoro's own alphabet, each with the number of symbols that it completes.
    pub(super) fn draft(&self, voice: usize, letters: &[(char, usize)], speed: f32) -> Draft<B> {
        let known = letters.iter().filter_map(|(letter, read)| Some((*self.vocabulary.get(letter)?, *read)));
        let (ids, reads): (Vec<usize>, Vec<usize>) = known.unzip();
        let (decoder_style, style) = self.speakers[voice].styles(ids.len());
        let symbols = 1..=letters.last().map_or(0, |(_, read)| *read);
        let id_ends = symbols.map(|symbol| 1 + reads.partition_point(|read| *read <= symbol)).collect();
        let ids = [&[MARK], &ids[..], &[MARK]].concat();
        let (pass, frames) =
            (self.predictor.text_pass(&ids), Frames { style: decoder_style.into(), ..Frames::default() });
        Draft { phase: Phase::Text, pass, ids, id_ends, speed, style: style.into(), context: Vec::new(), frames }
    }

    /// One step for drafts that are all at one phase.
    pub(super) fn advance(&self, b: &mut B, drafts: &mut [&mut Draft<B>], memory: &mut Memory<B>) {
        let predictor = &self.predictor;
        let program = match drafts.first().map(|draft| draft.phase) {
            Some(Phase::Text) => &predictor.text,
            Some(Phase::Context) => &predictor.context,
            Some(Phase::Durations) => &predictor.durations,
            Some(Phase::Curves) => &predictor.curves,
            Some(Phase::Done) | None => return,
        };
        program.advance(b, &mut Vec::from_iter(drafts.iter_mut().map(|draft| &mut draft.pass)), memory);
        for Draft { phase, pass, ids, speed, style, context, frames, .. } in drafts {
            let Some(output) = pass.output.take() else { continue };
            match phase {
                Phase::Text => {
                    frames.text = output;
                    (*phase, *pass) = (Phase::Context, predictor.context_pass(ids, style));
                }
                Phase::Context => {
                    context.clone_from(&output);
                    (*phase, *pass) = (Phase::Durations, predictor.styled_pass(output, style));
                }
                Phase::Durations => {
                    frames.tokens = align(&output, *speed);
                    let context = rows(context, context.len() / ids.len(), &frames.tokens);
                    (*phase, *pass) = (Phase::Curves, predictor.styled_pass(context, style));
                }
                Phase::Curves | Phase::Done => (*phase, frames.curves) = (Phase::Done, output.as_chunks().0.into()),
            }
        }
    }

    /// Takes one clause through every phase.
    pub(super) fn frames(&self, b: &mut B, voice: usize, letters: &str) -> Frames {
        let mut draft = self.draft(voice, &Vec::from_iter(letters.chars().zip(1..)), 1.0);
        let mut memory = Memory::default();
        while draft.phase != Phase::Done {
            self.advance(b, &mut [&mut draft], &mut memory);
        }
        draft.frames
    }
}

/// The token that each frame belongs to. Every token has at least one.
fn align(logits: &[f32], speed: f32) -> Vec<usize> {
    let frames = |logits: &[f32]| logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).sum::<f32>().max(0.0);
    let lengths = Vec::from_iter(logits.chunks(DURATION_LOGITS).map(frames));
    let speed = speed.max(lengths.iter().sum::<f32>() / MAX_FRAMES);
    let rounded = lengths.iter().map(|length| (length / speed).round_ties_even().max(1.0) as usize);
    rounded.enumerate().flat_map(|(token, frames)| std::iter::repeat_n(token, frames)).collect()
}

impl<B: Backend> Acoustics<B> for Arc<Kokoro<B>> {
    type Draft = Draft<B>;
    type Frames = Frames;
    type Memory = Memory<B>;

    /// None of a clause is heard until all of it is made, so each must be made while those before it play.
    const PACES: &'static [Pace] = &[
        Pace { comma: 1, joining_word: 4, any_space: 7 },
        Pace { comma: 2, joining_word: 5, any_space: 8 },
        Pace { comma: 4, joining_word: 10, any_space: 16 },
        Pace { comma: 8, joining_word: 18, any_space: usize::MAX },
    ];

    fn voices(&self) -> Vec<Voice> {
        self.speakers.iter().map(|speaker| speaker.voice.clone()).collect()
    }

    fn phonemizer(&self, voice: usize) -> &Phonemizer {
        &self.speakers[voice].phonemizer
    }

    fn max_symbols(&self, speed: f32) -> usize {
        (MAX_SYMBOLS * speed.clamp(0.1, 1.0)) as usize
    }

    fn memory(&self, _: &mut B, limits: Limits) -> Memory<B> {
        Memory::new(limits)
    }

    fn begin(&self, voice: usize, symbols: &[char], manner: Manner) -> Draft<B> {
        let mut draft = self.draft(voice, &spell(symbols, self.speakers[voice].dialect), manner.speed);
        draft.id_ends.resize(symbols.len(), draft.ids.len() - 1);
        draft.frames.mark = symbols.last().copied().filter(|last| ".!?…,;:—".contains(*last));
        draft
    }

    fn status(&self, draft: &Draft<B>) -> Status {
        if draft.phase == Phase::Done { Status::Idle } else { Status::Ready }
    }

    fn step<'a>(
        &self,
        b: &mut B,
        batch: Batch<'a, TalkerState<Draft<B>>, Codes<Frames>>,
        memory: &mut Memory<B>,
    ) -> Vec<&'a mut Talking<Draft<B>, Frames>> {
        let (phase, mut admits) = (batch.ready[0].state.draft().map(|(_, draft)| draft.phase), memory.admission());
        let mut chosen = batch.select(Bound::Compute, |sequence| {
            sequence.state.draft().is_some_and(|(_, draft)| Some(draft.phase) == phase && admits(&draft.pass))
        });
        self.advance(b, &mut Vec::from_iter(chosen.iter_mut().filter_map(|own| own.state.draft_mut())), memory);
        chosen
    }

    fn finish(&self, _: usize, Draft { id_ends, frames, .. }: Draft<B>) -> Timed<Frames> {
        // The sound runs about a frame ahead of its tokens.
        let end = |ids: &usize| frames.tokens.partition_point(|token| token < ids).saturating_sub(1);
        let (symbol_ends, length) = (id_ends.iter().map(end).collect(), frames.tokens.len());
        Timed { frames, length, symbol_ends, hop: self.decoder.hop() }
    }
}
