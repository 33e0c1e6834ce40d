//! The int8 block formats. A value is its byte times its block's step.

use half::f16;

use super::math::{ROUNDER, abs, load_or};
use super::memory::Plain;
use super::simd::{LANES, Simd};
use super::tile::PANEL;
use crate::compute::QUANT_BLOCK;

/// One block of inputs for each of a panel's columns, in the order that a kernel reads them.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct WeightBlock {
    /// Four consecutive inputs of each column, which one instruction multiplies and sums.
    pub quads: [[[u8; 4]; PANEL]; QUANT_BLOCK / 4],
    /// As f16.
    pub steps: [[u16; LANES]; 2],
}

// SAFETY: it holds only integers, has no padding, and is aligned to 64.
unsafe impl Plain for WeightBlock {}

impl WeightBlock {
    #[inline(always)]
    pub fn set_column<S: Simd>(&mut self, s: S, col: usize, weights: &[f32]) {
        let (vectors, step) = load_block(s, weights, 1.0);
        let step = f16::from_f32(step);
        let block = round_block(s, vectors, step.to_f32());
        self.steps[col / LANES][col % LANES] = step.to_bits();
        for (quad, values) in self.quads.iter_mut().zip(block.values.as_chunks::<4>().0) {
            quad[col] = values.map(|value| (value as u8).wrapping_add(S::WEIGHT_BIAS));
        }
    }

    #[inline(always)]
    pub fn get_column<S: Simd>(&self, _: S, col: usize, out: &mut [f32]) {
        let step = f16::from_bits(self.steps[col / LANES][col % LANES]).to_f32();
        for (at, out) in out.iter_mut().enumerate() {
            *out = f32::from(self.quads[at / 4][col][at % 4].wrapping_sub(S::WEIGHT_BIAS) as i8) * step;
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct InputBlock {
    pub values: [i8; QUANT_BLOCK],
    pub step: f32,
    /// Cancels what [`Simd::WEIGHT_BIAS`] adds to a sum of products.
    pub correction: i32,
}

impl InputBlock {
    pub const ZERO: Self = Self { values: [0; QUANT_BLOCK], step: 0.0, correction: 0 };

    #[inline(always)]
    pub fn quantise<S: Simd>(s: S, inputs: &[f32], leak: f32) -> Self {
        let (vectors, step) = load_block(s, inputs, leak);
        round_block(s, vectors, step)
    }

    /// Four values as one word, to be broadcast.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn quad(&self, index: usize) -> i32 {
        i32::from_le_bytes(self.values.as_chunks::<4>().0[index].map(|value| value as u8))
    }
}

/// Up to a block of values after a leaky ReLU, and the step that spans them.
#[inline(always)]
fn load_block<S: Simd>(s: S, values: &[f32], leak: f32) -> ([S::V; QUANT_BLOCK / LANES], f32) {
    let mut vectors = [s.splat(0.0); QUANT_BLOCK / LANES];
    let mut top = s.splat(0.0);
    for (index, vector) in vectors.iter_mut().enumerate() {
        let loaded = load_or(s, values.get(index * LANES..).unwrap_or_default(), 0.0);
        *vector = s.max(loaded, s.mul(loaded, s.splat(leak)));
        top = s.max(top, abs(s, *vector));
    }
    (vectors, s.max_lane(top) / 127.0)
}

#[inline(always)]
fn round_block<S: Simd>(s: S, vectors: [S::V; QUANT_BLOCK / LANES], step: f32) -> InputBlock {
    let inverse = s.splat(if step > f32::MIN_POSITIVE { 1.0 / step } else { 0.0 });
    let mut values = [0; QUANT_BLOCK];
    let mut sum = s.splat(0.0);
    for (vector, out) in vectors.into_iter().zip(values.as_chunks_mut().0) {
        let scaled = s.min(s.max(s.mul(vector, inverse), s.splat(-127.0)), s.splat(127.0));
        let rounded = s.sub(s.add(scaled, s.splat(ROUNDER)), s.splat(ROUNDER));
        sum = s.add(sum, rounded);
        *out = s.store_i8(rounded);
    }
    let correction = if S::WEIGHT_BIAS == 0 { 0 } else { -i32::from(S::WEIGHT_BIAS) * s.sum_lanes(sum) as i32 };
    InputBlock { values, step, correction }
}

/// Quantised rows that start `stride` blocks apart.
#[derive(Clone, Copy)]
pub struct Int8Rows<'a> {
    pub blocks: &'a [InputBlock],
    pub stride: usize,
}

impl<'a> Int8Rows<'a> {
    /// The first `len` blocks of `R` rows, checked here so that the inner loop need not.
    #[inline(always)]
    pub fn take<const R: usize>(self, len: usize) -> [&'a [InputBlock]; R] {
        let mut rows = [&self.blocks[..len]; R];
        for (r, row) in rows.iter_mut().enumerate() {
            *row = &self.blocks[r * self.stride..][..len];
        }
        rows
    }
}
