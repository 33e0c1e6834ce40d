//! Residual vector quantisation, with no wait for the device between one codebook and the next.

use std::ops::Range;

use crate::compute::{Activation, Backend, Merge, Precision, Weights};

pub struct Codebook<B: Backend> {
    pub vectors: B::Tensor,
    /// Scores each vector by its nearness to the negative of a row.
    finder: B::Matrix,
}

impl<B: Backend> Codebook<B> {
    pub fn new(b: &mut B, vectors: &[f32], width: usize) -> Self {
        let bias = vectors.chunks(width).map(|vector| -0.5 * vector.iter().map(|value| value * value).sum::<f32>());
        let values = vectors.iter().map(|value| -value).collect();
        let finder =
            Weights { values, bias: Some(bias.collect()), inputs: width, taps: 1, activation: Activation::None };
        // A rounded score would choose another vector.
        Self { vectors: b.tensor(vectors, width), finder: b.matrix(&finder, Precision::TrueF32) }
    }
}

/// Gives each codebook's codes for the negative of `shortfall`, to which their vectors are added. It takes these rounds
/// of the sampler, which must be greedy.
pub fn quantise<B: Backend>(
    b: &mut B,
    books: &[Codebook<B>],
    [shortfall, scores]: [&mut B::Tensor; 2],
    (sampler, rounds): (&mut B::Sampler, Range<usize>),
    codes: &mut [B::Indices],
) {
    for ((book, round), codes) in books.iter().zip(rounds).zip(codes) {
        b.linear(shortfall, &book.finder, scores, Merge::SET);
        b.draw(scores, sampler, round, 0, codes);
        b.gather(&book.vectors, codes, shortfall, true);
    }
}
