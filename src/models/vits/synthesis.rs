//! From a clause's symbols to its frames: the text encoder, the durations and the flow.
//!
//! A clause is in host memory between passes, so any clauses that are at the same phase can share the next one.

use std::ops::Range;

use super::card::InferenceCard;
use super::{Scratch, Vits};
use crate::compute::Backend;
use crate::models::tts::{Manner, gaussians};

/// About a second. No sound of speech is longer, and it bounds the work that a broken voice can ask for.
const MAX_SYMBOL_FRAMES: f32 = 100.0;
/// Noise for the frames is drawn before their number is known: this many for each id, and some more for a pause.
const LIKELY_ID_FRAMES: usize = 3;
const LIKELY_PAUSE_FRAMES: usize = 48;

/// What a clause goes through next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// This layer of the text encoder.
    Encoder(usize),
    Durations,
    /// This coupling.
    Flow(usize),
    Done,
}

pub struct Synthesis {
    pub phase: Phase,
    /// The ids' hidden states until the flow has begun, and then the frames.
    pub values: Vec<f32>,
    /// The frame at which each symbol has been said, once the durations are known.
    pub symbol_ends: Vec<usize>,
    ids: Vec<u32>,
    /// Where each symbol's ids end.
    id_ends: Vec<usize>,
    /// Which id each frame belongs to.
    sources: Vec<u32>,
    speed: f32,
    duration_noise: Vec<f32>,
    frame_noise: FrameNoise,
}

struct FrameNoise {
    values: Vec<f32>,
    channels: usize,
    deviation: f32,
    random: fastrand::Rng,
}

impl FrameNoise {
    fn extend_to(&mut self, frames: usize) {
        let missing = (frames * self.channels).saturating_sub(self.values.len());
        self.values.extend(gaussians(&mut self.random, missing, self.deviation));
    }
}

impl Synthesis {
    pub fn frames(&self) -> usize {
        self.sources.len()
    }

    /// The rows that it adds to its next pass.
    pub fn rows(&self) -> usize {
        if matches!(self.phase, Phase::Flow(_)) { self.frames() } else { self.ids.len() }
    }

    /// It has turned out longer than was likely, and cannot go on until [`Self::draw_noise`].
    pub fn lacks_noise(&self) -> bool {
        self.frame_noise.values.len() < self.frames() * self.frame_noise.channels
    }

    pub fn draw_noise(&mut self) {
        self.frame_noise.extend_to(self.frames());
    }

    /// Piper rounds each length up. Speed scales those lengths' running sum, or short sounds would not shorten.
    fn set_durations(&mut self, lengths: impl Iterator<Item = f32>) {
        let (mut elapsed, mut frame_ends) = (0.0, Vec::new());
        for (row, length) in lengths.enumerate() {
            elapsed += length.ceil().clamp(1.0, MAX_SYMBOL_FRAMES) / self.speed;
            self.sources.resize((elapsed.round() as usize).max(self.frames()).max(1), row as u32);
            frame_ends.push(self.frames());
        }
        self.symbol_ends = self.id_ends.iter().map(|&end| frame_ends[end - 1]).collect();
    }
}

impl<B: Backend> Vits<B> {
    /// Looks up the symbols and draws the noise, with no device. Unknown symbols are passed over.
    pub fn begin(&self, symbols: &[char], manner: Manner) -> Synthesis {
        let (ids, id_ends) = self.card.ids(symbols);
        let InferenceCard { noise_scale, noise_w, .. } = self.card.inference;
        let mut random = fastrand::Rng::with_seed(manner.seed);
        let duration_noise = gaussians(&mut random, 2 * ids.len(), noise_w * manner.noise).collect();
        let (channels, deviation) = (self.text.latent, noise_scale * manner.noise);
        let mut frame_noise = FrameNoise { values: Vec::new(), channels, deviation, random };
        frame_noise.extend_to(LIKELY_ID_FRAMES * ids.len() + LIKELY_PAUSE_FRAMES);
        Synthesis {
            phase: Phase::Encoder(0),
            values: Vec::new(),
            symbol_ends: Vec::new(),
            ids,
            id_ends,
            sources: Vec::new(),
            speed: manner.speed,
            duration_noise,
            frame_noise,
        }
    }

    /// The layers that are left of a phase, and the operations that each of them takes for one row.
    pub fn work_left(&self, phase: Phase) -> (usize, usize) {
        match phase {
            Phase::Encoder(next) => (self.text.layers() - next, self.text.layer_flops()),
            Phase::Durations => (1, self.durations.flops()),
            Phase::Flow(next) => (self.couplings.len() - next, self.couplings[next].flops()),
            Phase::Done => (0, 0),
        }
    }

    /// Takes clauses that are all at one phase through at most this many of its layers, with one read at the end.
    pub fn advance(&self, b: &mut B, clauses: &mut [&mut Synthesis], layers: usize, s: &mut Scratch<B>) {
        let Some(phase) = clauses.first().map(|clause| clause.phase) else { return };
        let layers = layers.min(self.work_left(phase).0);
        let lengths: Vec<usize> = clauses.iter().map(|clause| clause.rows()).collect();
        let next = match phase {
            Phase::Encoder(first) => self.encode(b, clauses, &lengths, first..first + layers, s),
            Phase::Durations => self.time(b, clauses, &lengths, s),
            Phase::Flow(first) => self.flow(b, clauses, &lengths, first..first + layers, s),
            Phase::Done => Phase::Done,
        };
        clauses.iter_mut().for_each(|clause| clause.phase = next);
    }

    fn encode(
        &self,
        b: &mut B,
        clauses: &mut [&mut Synthesis],
        lengths: &[usize],
        layers: Range<usize>,
        s: &mut Scratch<B>,
    ) -> Phase {
        if layers.start == 0 {
            let ids: Vec<u32> = clauses.iter().flat_map(|clause| &clause.ids).copied().collect();
            self.text.embed(b, &ids, s);
        } else {
            s.upload(b, clauses.iter().map(|clause| &clause.values[..]), self.text.width);
        }
        self.text.encode(b, lengths, layers.clone(), s);
        hand_back(b, clauses, self.text.width, s);
        if layers.end < self.text.layers() { Phase::Encoder(layers.end) } else { Phase::Durations }
    }

    fn time(&self, b: &mut B, clauses: &mut [&mut Synthesis], lengths: &[usize], s: &mut Scratch<B>) -> Phase {
        s.upload(b, clauses.iter().map(|clause| &clause.values[..]), self.text.width);
        let noise: Vec<f32> = clauses.iter().flat_map(|clause| &clause.duration_noise).copied().collect();
        let predicted = self.durations.predict(b, lengths, &noise, s);
        let mut predicted = predicted.into_iter().map(|length| length * self.card.inference.length_scale);
        for (clause, &rows) in clauses.iter_mut().zip(lengths) {
            clause.set_durations(predicted.by_ref().take(rows));
        }
        Phase::Flow(0)
    }

    fn flow(
        &self,
        b: &mut B,
        clauses: &mut [&mut Synthesis],
        lengths: &[usize],
        couplings: Range<usize>,
        s: &mut Scratch<B>,
    ) -> Phase {
        let latent = self.text.latent;
        let width = if couplings.start == 0 { self.text.width } else { latent };
        s.upload(b, clauses.iter().map(|clause| &clause.values[..]), width);
        if couplings.start == 0 {
            self.sample_frames(b, clauses, s);
        }
        self.couplings[couplings.clone()].iter().for_each(|coupling| coupling.invert(b, lengths, s));
        hand_back(b, clauses, latent, s);
        if couplings.end < self.couplings.len() { Phase::Flow(couplings.end) } else { Phase::Done }
    }

    /// Replaces the ids' hidden states with frames, each drawn from the Gaussian of its id.
    fn sample_frames(&self, b: &mut B, clauses: &[&mut Synthesis], s: &mut Scratch<B>) {
        let (latent, mut sources, mut first_id) = (self.text.latent, Vec::new(), 0);
        for clause in clauses {
            sources.extend(clause.sources.iter().map(|id| first_id + id));
            first_id += clause.ids.len() as u32;
        }
        b.write_indices(&sources, &mut s.indices);
        self.text.gaussians(b, &s.x, &mut s.tensors[0]);
        s.upload(b, clauses.iter().map(|clause| &clause.frame_noise.values[..clause.frames() * latent]), latent);
        b.sample_gaussians(&s.tensors[0], &s.indices, &mut s.x);
    }
}

/// Gives each clause its own rows of a pass's result.
fn hand_back<B: Backend>(b: &mut B, clauses: &mut [&mut Synthesis], width: usize, s: &mut Scratch<B>) {
    b.read(&s.x, &mut s.host);
    let mut rest = &s.host[..];
    for clause in clauses {
        let own;
        (own, rest) = rest.split_at(clause.rows() * width);
        own.clone_into(&mut clause.values);
    }
}
