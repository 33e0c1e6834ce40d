//! What the families of voices share that read a reply's phonemes a clause at a time: Piper's, and Kokoro's.

mod attention;
pub mod layer;
mod talker;

use std::ops::Range;

pub use attention::SelfAttention;
pub use talker::{Acoustics, Codes, Manner, Talker, TalkerState, Talking, Timed};

/// The rows that sequences of these lengths have in a tensor that stacks them.
pub fn stacked(lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
}

/// By the Box-Muller transform.
pub fn gaussians(random: &mut fastrand::Rng, count: usize, deviation: f32) -> impl Iterator<Item = f32> {
    let pair = move || {
        let radius = deviation * (-2.0 * (1.0 - random.f32()).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * random.f32()).sin_cos();
        [radius * sin, radius * cos]
    };
    std::iter::repeat_with(pair).flatten().take(count)
}
