//! Products of 16-bit integers, at twice the rate of f32. [`crate::compute::rounding`] defines the format.

use super::math::load_leaky;
use super::simd::{LANES, Simd};
use super::tile::{Prefetch, with_rows};
use crate::compute::rounding::int16_step;

/// Two consecutive inputs, which one instruction multiplies and sums.
pub type Pair = [i16; 2];
/// One pair for each of a panel's columns.
pub type PanelPairs = [[Pair; LANES]; 2];

/// The square of the length of `values`, after a leaky ReLU.
#[inline(always)]
pub fn squared_length<S: Simd>(s: S, values: &[f32], leak: f32) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut sum = s.splat(0.0);
    for run in whole {
        let run = load_leaky(s, run, leak);
        sum = s.fma(run, run, sum);
    }
    if !rest.is_empty() {
        let run = load_leaky(s, rest, leak);
        sum = s.fma(run, run, sum);
    }
    s.sum_lanes(sum)
}

/// Rounds `factor` times `values`, after a leaky ReLU, and pads the last vector with zeros.
#[inline(always)]
pub fn round_scaled<S: Simd>(s: S, values: &[f32], leak: f32, factor: f32, out: &mut [[i16; LANES]]) {
    let (whole, rest) = values.as_chunks::<LANES>();
    for (run, out) in whole.iter().zip(&mut *out) {
        *out = s.store_i16(s.mul(load_leaky(s, run, leak), s.splat(factor)));
    }
    if !rest.is_empty() {
        out[whole.len()] = s.store_i16(s.mul(load_leaky(s, rest, leak), s.splat(factor)));
    }
}

#[inline(always)]
pub fn step_of<S: Simd>(s: S, values: &[f32]) -> f32 {
    int16_step(squared_length(s, values, 1.0).sqrt())
}

/// Rounded rows that start `stride` pairs apart.
#[derive(Clone, Copy)]
pub struct Int16Rows<'a> {
    pub pairs: &'a [Pair],
    pub stride: usize,
}

impl<'a> Int16Rows<'a> {
    #[inline(always)]
    pub fn new(vectors: &'a [[i16; LANES]], vectors_in_row: usize) -> Self {
        Self { pairs: vectors.as_flattened().as_chunks().0, stride: vectors_in_row * LANES / 2 }
    }

    /// From the given row and pair on.
    #[inline(always)]
    pub fn skip(self, rows: usize, pairs: usize) -> Self {
        Self { pairs: &self.pairs[rows * self.stride + pairs..], ..self }
    }
}

/// Where a part of a tile starts: at a row, and at one of the panel's two vectors of columns.
#[derive(Clone, Copy)]
pub struct Corner {
    pub row: usize,
    pub half: usize,
}

/// Work on one tile, in parts whose sums fit in the registers.
pub trait TileKernel {
    /// `R` rows by `N` vectors of columns. Must be `#[inline(always)]`.
    fn part<S: Simd, const R: usize, const N: usize>(&mut self, s: S, corner: Corner);
}

/// Runs `kernel` on each part of a tile of `rows` rows.
#[inline(always)]
pub fn run_tile<S: Simd>(s: S, rows: usize, kernel: &mut impl TileKernel) {
    // Its own function, so that the callers' variables do not compete for registers.
    s.vectorize(
        #[inline(always)]
        || {
            if S::WIDE {
                return with_rows!(rows, R => kernel.part::<S, R, 2>(s, Corner { row: 0, half: 0 }));
            }
            for half in 0..2 {
                for row in (0..rows).step_by(S::INT16_ROWS) {
                    let corner = Corner { row, half };
                    match (rows - row).min(S::INT16_ROWS) {
                        1 => kernel.part::<S, 1, 1>(s, corner),
                        2 => kernel.part::<S, 2, 1>(s, corner),
                        3 => kernel.part::<S, 3, 1>(s, corner),
                        _ => kernel.part::<S, 4, 1>(s, corner),
                    }
                }
            }
        },
    );
}

/// Adds one part of the product of `left` and `panel` to `sums`. A tile's first part does all its prefetching.
#[inline(always)]
pub fn add_products<S: Simd, const R: usize, const N: usize>(
    s: S,
    corner: Corner,
    left: Int16Rows,
    panel: &[PanelPairs],
    ahead: &mut Prefetch,
    sums: &mut [[S::I; N]; R],
) {
    assert!(corner.half + N <= 2);
    // One check for all the rows: some panels are so short that a check for each would cost a tenth of the time.
    let pairs =
        &left.pairs[corner.row * left.stride..][..left.stride.saturating_mul(R - 1).saturating_add(panel.len())];
    let mut fetch = *ahead;
    for (at, right) in panel.iter().enumerate() {
        if S::INT16_ROWS > 1 && corner.row == 0 && corner.half == 0 {
            fetch.advance(false);
        }
        let mut columns = [s.splat_pair([0; 2]); N];
        for n in 0..N {
            columns[n] = s.load_pairs(&right[corner.half + n]);
        }
        for (r, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `r < R` and `at < panel.len()`, and `pairs` was cut to the length that those need.
            let pair = s.splat_pair(unsafe { *pairs.get_unchecked(r * left.stride + at) });
            for n in 0..N {
                sums[n] = s.dot_pairs(pair, columns[n], sums[n]);
            }
        }
    }
    *ahead = fetch;
}
