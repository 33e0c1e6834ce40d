//! The search for one window's tokens. It needs no device.
//!
//! It is greedy unless there are phrases to favour. Then it keeps a small beam, in which each hypothesis takes one token
//! or blank in a step, so that a phrase that was begun in vain can lose to the plain reading.

use super::phrases::{Match, Phrases};
use super::transducer::{LstmState, Row};
use super::vocabulary::Vocabulary;
use crate::compute::{Samples, SamplingParams, TokenMask};

const BEAM: usize = 6;
/// A hypothesis is dropped when its score is this far below the best.
const MARGIN: f32 = 12.0;
/// The pace of ordinary speech, which random weights are held to.
const FORCED_DURATION: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Emission {
    pub token: u32,
    pub frame: usize,
    pub duration: usize,
    /// That of the likeliest token in its place, since a hint that changes a spelling is no doubt about the sound.
    pub log_prob: f32,
}

#[derive(Clone, Default)]
struct Hypothesis {
    emissions: Vec<Emission>,
    /// From before the last of those.
    state: LstmState,
    frame: usize,
    log_prob: f32,
    matched: Match,
    /// The durations, and then the tokens that it may take besides the likeliest.
    scored: Vec<u32>,
}

/// What a search goes by.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub vocabulary: &'a Vocabulary,
    pub phrases: &'a Phrases,
}

pub struct Search {
    frames: Vec<f32>,
    width: usize,
    /// The best comes first.
    beam: Vec<Hypothesis>,
}

impl Search {
    pub fn new(rules: Rules, frames: Vec<f32>, width: usize) -> Self {
        let mut first = Hypothesis::default();
        first.plan(rules);
        Self { frames, width, beam: vec![first] }
    }

    fn length(&self) -> usize {
        self.frames.len() / self.width
    }

    /// One for each hypothesis that has not reached the end.
    pub fn rows<'a>(&'a self, blank: u32, mask: &'a TokenMask) -> impl Iterator<Item = Row<'a>> {
        self.beam.iter().filter(|own| own.frame < self.length()).map(move |own| Row {
            state: &own.state,
            token: own.emissions.last().map_or(blank, |last| last.token),
            frame: &self.frames[own.frame * self.width..][..self.width],
            sampling: SamplingParams { mask: Some(mask), scored: &own.scored, ..SamplingParams::default() },
        })
    }

    /// Takes the results of its rows from `results`: each one's place among the samples, and its state. Gives the best
    /// tokens once every hypothesis has reached the end.
    pub fn accept(
        &mut self,
        rules: Rules,
        samples: &Samples,
        results: &mut impl Iterator<Item = (usize, LstmState)>,
    ) -> Option<Vec<Emission>> {
        let (Rules { vocabulary, phrases }, length, mut next) = (rules, self.length(), Vec::new());
        for own in std::mem::take(&mut self.beam) {
            let Some((row, state)) = (own.frame < length).then(|| results.next()).flatten() else {
                next.push(own);
                continue;
            };
            let (durations, others) = samples.scores(row).split_at(vocabulary.durations.len());
            let likeliest = vocabulary.durations.iter().zip(durations).rev().max_by(|a, b| a.1.total_cmp(b.1));
            let duration = likeliest.filter(|_| !vocabulary.is_stand_in).map_or(FORCED_DURATION, |(frames, _)| *frames);
            let best = (samples[row].token, samples[row].log_prob);
            let others = own.scored[durations.len()..].iter().copied().zip(others.iter().copied());
            let near = others.filter(|&(token, log_prob)| token != best.0 && log_prob > best.1 - 2.0 * MARGIN);
            for (token, log_prob) in [best].into_iter().chain(near) {
                let mut child =
                    own.after(rules, Emission { token, frame: own.frame, duration, log_prob: best.1 }, &state);
                child.log_prob += log_prob;
                if child.frame >= length {
                    child.matched = phrases.advance(&child.matched, "");
                }
                next.push(child);
            }
        }
        self.keep_best(next);
        self.beam.iter_mut().for_each(|own| own.plan(rules));
        self.beam.iter().all(|own| own.frame >= length).then(|| self.beam.swap_remove(0).emissions)
    }

    fn keep_best(&mut self, mut all: Vec<Hypothesis>) {
        all.sort_by(|a, b| b.score().total_cmp(&a.score()));
        // What is only promised may be lost, so the best without it is always kept.
        let safest = all.iter().map(Hypothesis::sure_score).fold(f32::MIN, f32::max);
        for own in all {
            let is_same = |other: &Hypothesis| other.frame == own.frame && other.tokens().eq(own.tokens());
            let has_room = self.beam.len() < BEAM && own.score() > safest - MARGIN;
            if (has_room || own.sure_score() >= safest || self.beam.is_empty())
                && self.beam.len() <= BEAM
                && !self.beam.iter().any(is_same)
            {
                self.beam.push(own);
            }
        }
    }
}

impl Hypothesis {
    fn sure_score(&self) -> f32 {
        self.log_prob + self.matched.earned
    }

    fn score(&self) -> f32 {
        self.sure_score() + self.matched.promised
    }

    fn tokens(&self) -> impl Iterator<Item = u32> {
        self.emissions.iter().map(|emission| emission.token)
    }

    fn plan(&mut self, Rules { vocabulary, phrases }: Rules) {
        self.scored = (vocabulary.size() as u32..).take(vocabulary.durations.len()).collect();
        if !phrases.is_empty() && !vocabulary.is_stand_in {
            self.scored.push(vocabulary.blank);
            self.scored.extend(phrases.candidates(vocabulary, &self.matched));
        }
    }

    /// `state` is the one that follows its own last token.
    fn after(&self, Rules { vocabulary, phrases }: Rules, emission: Emission, state: &LstmState) -> Self {
        let mut child = self.clone();
        let here = self.emissions.iter().rev().take_while(|earlier| earlier.frame == self.frame).count();
        let must_move = emission.token == vocabulary.blank || here + 1 >= vocabulary.max_symbols;
        child.frame += emission.duration.max(must_move.into());
        if emission.token != vocabulary.blank {
            child.emissions.push(emission);
            child.state = LstmState::clone(state);
            child.matched = phrases.advance(&self.matched, vocabulary.piece(emission.token));
        }
        child
    }
}
