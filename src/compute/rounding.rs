//! How a CPU rounds the operands of its 16-bit products. Its kernels and their scalar twin share these definitions.
//!
//! A vector is divided by a step and rounded to whole numbers. The step brings its Euclidean length under 2^15, so
//! each number fits in 16 bits and, by the Cauchy-Schwarz inequality, the dot product of two such vectors fits in 32,
//! however long they are. The error of 64 numbers is about 80 dB below them, a little less than f16's. Steps are
//! powers of two, so that nothing else is rounded.

use super::{Layout, PAGE_TOKENS};

pub const ATTENTION_BLOCK: usize = 4 * PAGE_TOKENS;

/// Attention's weights share a step for each run of this many positions, counted from the start of the sequence.
/// Under a sliding window that start moves by pages, which must change no result.
pub fn attention_block(batch: &Layout) -> usize {
    if batch.window.is_some() { PAGE_TOKENS } else { ATTENTION_BLOCK }
}

/// `2^r` for `r` within ±1/2, from the highest power down. The relative error is under 3e-6.
pub const EXP2_SERIES: [f32; 5] = [0.009_582_887, 0.055_906_51, 0.240_240_99, 0.693_124_2, 1.0];
/// A lower power of two counts as zero, which keeps its products clear of the slow subnormal range.
pub const EXP2_FLOOR: f32 = -60.0;

/// The smallest power of two that divides `size` to less than 2^15. It is never so small that the product of two is
/// subnormal, and it is finite even if `size` is not.
#[inline(always)]
pub fn int16_step(size: f32) -> f32 {
    let exponent = (size.to_bits() >> 23 & 0xff).max(127 - 48);
    f32::from_bits((exponent - 14) << 23)
}

/// What turns a query's dot products into the base-2 logarithms of its weights.
pub fn query_scale(head_dim: usize) -> f32 {
    std::f32::consts::LOG2_E / (head_dim as f32).sqrt()
}

/// Summed in f64, so that the order of its terms does not decide how a later result is rounded.
#[inline(always)]
pub fn precise_dot(a: &[f32], b: &[f32]) -> f64 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    let mut add = |a: &[f32], b: &[f32]| {
        for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
            *sum += f64::from(a) * f64::from(b);
        }
    };
    a_runs.iter().zip(b_runs).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.iter().sum()
}
