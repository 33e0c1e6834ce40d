//! The int8 block formats. A value is its byte times its block's step.

use half::f16;

use super::math::{ROUNDER, abs, load_leaky};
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
        let step = f16::from_f32(largest_size(s, weights, 1.0) / 127.0);
        let block = round_block(s, weights, 1.0, step.to_f32(), inverse(step.to_f32()), false);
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
    /// Cancels what [`Simd::WEIGHT_BIAS`] adds to a sum of products, or what inverted weights take from it.
    pub correction: i32,
    /// With [`Simd::SPLITS_SIGNS`], all ones for each negative input, whose value is then its size.
    pub signs: [i8; QUANT_BLOCK],
}

impl InputBlock {
    pub const ZERO: Self = Self { values: [0; QUANT_BLOCK], step: 0.0, correction: 0, signs: [0; QUANT_BLOCK] };

    /// Four values as one word, to be broadcast.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn quad(&self, index: usize) -> i32 {
        i32::from_le_bytes(self.values.as_chunks::<4>().0[index].map(|value| value as u8))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn quad_signs(&self, index: usize) -> i32 {
        i32::from_le_bytes(self.signs.as_chunks::<4>().0[index].map(|sign| sign as u8))
    }
}

/// Rounds a row after a leaky ReLU. In three passes, so that no block waits for its reduction and quotients in turn.
#[inline(always)]
pub fn quantise_row<S: Simd>(s: S, row: &[f32], leak: f32, out: &mut [InputBlock]) {
    for (run, out) in row.chunks(LANES * QUANT_BLOCK).zip(out.chunks_mut(LANES)) {
        let (mut steps, mut inverses) = ([0.0; LANES], [0.0; LANES]);
        for (size, values) in steps.iter_mut().zip(run.chunks(QUANT_BLOCK)) {
            *size = match values.first_chunk::<QUANT_BLOCK>() {
                Some(whole) => largest_size(s, whole, leak),
                None => largest_size(s, values, leak),
            };
        }
        for (step, out) in steps.iter_mut().zip(&mut inverses) {
            *step /= 127.0;
            *out = inverse(*step);
        }
        for (at, (values, out)) in (0..LANES).zip(run.chunks(QUANT_BLOCK).zip(out)) {
            *out = match values.first_chunk::<QUANT_BLOCK>() {
                Some(whole) => round_block(s, whole, leak, steps[at], inverses[at], S::SPLITS_SIGNS),
                None => round_block(s, values, leak, steps[at], inverses[at], S::SPLITS_SIGNS),
            };
        }
    }
}

#[inline(always)]
fn inverse(step: f32) -> f32 {
    if step > f32::MIN_POSITIVE { 1.0 / step } else { 0.0 }
}

/// Of up to a block of values, after a leaky ReLU.
#[inline(always)]
fn largest_size<S: Simd>(s: S, values: &[f32], leak: f32) -> f32 {
    let mut top = s.splat(0.0);
    for run in values.chunks(LANES) {
        top = s.max(top, abs(s, load_leaky(s, run, leak)));
    }
    s.max_lane(top)
}

#[inline(always)]
fn round_block<S: Simd>(s: S, inputs: &[f32], leak: f32, step: f32, inverse: f32, splits_signs: bool) -> InputBlock {
    let (mut block, mut sum) = (InputBlock { step, ..InputBlock::ZERO }, s.splat(0.0));
    let outputs = block.values.as_chunks_mut().0.iter_mut().zip(block.signs.as_chunks_mut().0);
    for (run, (values, signs)) in inputs.chunks(LANES).zip(outputs) {
        let scaled = s.mul(load_leaky(s, run, leak), s.splat(inverse));
        let clamped = s.min(s.max(scaled, s.splat(-127.0)), s.splat(127.0));
        let rounded = s.sub(s.add(clamped, s.splat(ROUNDER)), s.splat(ROUNDER));
        if splits_signs {
            let negative = s.min(rounded, s.splat(0.0));
            sum = s.sub(sum, negative);
            (*values, *signs) = (s.store_i8(abs(s, rounded)), s.store_i8(s.max(negative, s.splat(-1.0))));
        } else {
            sum = s.fma(rounded, s.splat(-f32::from(S::WEIGHT_BIAS)), sum);
            *values = s.store_i8(rounded);
        }
    }
    block.correction = s.sum_lanes(sum) as i32;
    block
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
