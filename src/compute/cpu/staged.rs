//! A task's input rows in the format of its matrix, and their products with that matrix's panels.
//!
//! Rows are padded, passed through their leaky ReLU and rounded once, and then serve every tap of every panel.

use super::int8::{InputBlock, Int8Rows, WeightBlock, quantise_row};
use super::int16::{Corner, Int16Rows, PanelPairs, TileKernel, add_products, round_scaled, run_tile, squared_length};
use super::math::load_leaky;
use super::matrix::{Matrix, Panels};
use super::simd::{LANES, Simd};
use super::tile::{PANEL, Prefetch, TILE_ROWS, Tile, float_tile, with_rows};
use crate::compute::host::HostTensor;
use crate::compute::rounding::int16_step;
use crate::compute::{Conv, QUANT_BLOCK, Shape};

/// One thread's working memory. Only the part for the matrix's format is in use.
pub struct Staged {
    blocks: Vec<InputBlock>,
    rounded: Vec<[i16; LANES]>,
    /// One for each row of `rounded`.
    steps: Vec<f32>,
    floats: HostTensor,
}

impl Default for Staged {
    /// Large enough that decoding never grows it.
    fn default() -> Self {
        let mut floats = HostTensor::default();
        floats.resize(TILE_ROWS, 16_384);
        Self { blocks: Vec::with_capacity(8192), rounded: Vec::new(), steps: Vec::new(), floats }
    }
}

/// Which outputs a tile holds.
#[derive(Clone, Copy)]
pub struct TilePlace {
    /// The staged row that its first tap starts from.
    pub first: usize,
    pub height: usize,
    pub panel: usize,
}

fn grow<T: Clone>(items: &mut Vec<T>, len: usize, fill: T) {
    items.resize(items.len().max(len), fill);
}

impl Staged {
    /// Makes room for `count` rows.
    pub fn reserve(&mut self, matrix: &Matrix, count: usize) {
        match matrix.panels {
            Panels::Int8(_) => grow(&mut self.blocks, count * matrix.inputs.div_ceil(QUANT_BLOCK), InputBlock::ZERO),
            Panels::Int16(..) => {
                grow(&mut self.rounded, count * matrix.inputs.div_ceil(LANES), [0; LANES]);
                grow(&mut self.steps, count, 0.0);
            }
            Panels::F32(_) | Panels::Column(_) => self.floats.resize(count, matrix.inputs.next_multiple_of(LANES)),
        }
    }

    /// Sets up to [`LANES`] rows from `first` on. An empty one is all zeros.
    #[inline(always)]
    pub fn set_rows<S: Simd>(&mut self, s: S, matrix: &Matrix, first: usize, rows: &[&[f32]], leak: f32) {
        match matrix.panels {
            Panels::Int8(_) => {
                let len = matrix.inputs.div_ceil(QUANT_BLOCK);
                for (row, blocks) in rows.iter().zip(self.blocks[first * len..].chunks_mut(len)) {
                    if row.is_empty() { blocks.fill(InputBlock::ZERO) } else { quantise_row(s, row, leak, blocks) }
                }
            }
            // On narrow rows the loops cost more than their bodies, unless the width is a constant.
            Panels::Int16(..) => match matrix.inputs {
                32 => self.round_rows(s, 32, first, rows, leak),
                64 => self.round_rows(s, 64, first, rows, leak),
                width => self.round_rows(s, width, first, rows, leak),
            },
            Panels::F32(_) | Panels::Column(_) => {
                for (at, row) in (first..).zip(rows) {
                    let staged = self.floats.row_mut(at);
                    if row.is_empty() {
                        staged.fill(0.0);
                    }
                    for (out, run) in staged.as_chunks_mut().0.iter_mut().zip(row.chunks(LANES)) {
                        *out = s.store(load_leaky(s, run, leak));
                    }
                }
            }
        }
    }

    /// In three passes, so that no row waits for its reduction, root and quotient in turn.
    #[inline(always)]
    fn round_rows<S: Simd>(&mut self, s: S, width: usize, first: usize, rows: &[&[f32]], leak: f32) {
        let (len, mut steps, mut factors) = (width.div_ceil(LANES), [0.0; LANES], [0.0; LANES]);
        for (row, squared) in rows.iter().zip(&mut steps) {
            if let Some(row) = row.get(..width) {
                *squared = squared_length(s, row, leak);
            }
        }
        for (step, factor) in steps.iter_mut().zip(&mut factors) {
            *step = int16_step(step.sqrt());
            *factor = 1.0 / *step;
        }
        self.steps[first..][..rows.len()].copy_from_slice(&steps[..rows.len()]);
        for ((row, factor), rounded) in rows.iter().zip(factors).zip(self.rounded[first * len..].chunks_exact_mut(len))
        {
            match row.get(..width) {
                Some(row) => round_scaled(s, row, leak, factor, rounded),
                None => rounded.fill([0; LANES]),
            }
        }
    }

    /// Sets `tile` to the bias plus the products of every tap.
    #[inline(always)]
    pub fn multiply<S: Simd>(
        &self,
        s: S,
        matrix: &Matrix,
        conv: &Conv,
        TilePlace { first, height, panel }: TilePlace,
        ahead: &mut Prefetch,
        tile: &mut Tile,
    ) {
        let (bias, Conv { stride, dilation, .. }) = (&matrix.bias[panel], *conv);
        // Each tap's first row, and its place among the taps of all the panels.
        let taps = (0..matrix.taps).map(|tap| (first + tap * dilation, panel * matrix.taps + tap));
        match &matrix.panels {
            Panels::Int8(all) => {
                let len = matrix.inputs.div_ceil(QUANT_BLOCK);
                tile.0.fill(*bias);
                for (row, filter) in taps {
                    let left = Int8Rows { blocks: &self.blocks[row * len..], stride: stride * len };
                    with_rows!(height, R => int8_tile::<S, R>(s, left, &all[filter * len..][..len], ahead, tile));
                }
            }
            Panels::Int16(all, steps) => {
                let len = matrix.inputs.div_ceil(2);
                let kernel = &mut Int16Taps {
                    rows: Int16Rows::new(&self.rounded, matrix.inputs.div_ceil(LANES)).skip(first, 0),
                    row_steps: &self.steps[first..],
                    stride,
                    dilation,
                    panel: &all[panel * matrix.taps * len..][..matrix.taps * len],
                    pairs_in_tap: len,
                    column_steps: &steps[panel],
                    bias,
                    ahead,
                    tile,
                };
                run_tile(s, height, kernel);
            }
            Panels::F32(all) => {
                let (width, len) = (self.floats.cols(), matrix.inputs * PANEL);
                tile.0.fill(*bias);
                for (row, filter) in taps {
                    let left = (&self.floats[row * width..], stride * width);
                    float_tile(s, height, left, &all[filter * len..][..len], ahead, tile);
                }
            }
            Panels::Column(all) => {
                let (len, vectors) = (matrix.inputs.div_ceil(LANES), self.floats.as_chunks::<LANES>().0);
                let mut sums = [s.splat(0.0); TILE_ROWS];
                for (row, filter) in taps {
                    for (at, weights) in (row * len..).zip(&all[filter * len..][..len]) {
                        for (r, sum) in sums.iter_mut().enumerate() {
                            let inputs = &vectors[at + r.min(height - 1) * stride * len];
                            *sum = s.fma(s.load(inputs), s.load(weights), *sum);
                        }
                    }
                }
                for (row, sum) in tile.0.iter_mut().zip(sums) {
                    row[0] = s.store(s.splat(s.sum_lanes(sum) + bias[0][0]));
                }
            }
        }
    }
}

/// Its own function, with its own copy of `ahead`, so that the loop's variables all stay in registers.
#[inline(always)]
fn int8_tile<S: Simd, const R: usize>(
    s: S,
    left: Int8Rows,
    right: &[WeightBlock],
    ahead: &mut Prefetch,
    tile: &mut Tile,
) {
    let mut fetch = *ahead;
    *ahead = s.vectorize(
        #[inline(always)]
        move || {
            s.int8_tile::<R>(left, right, &mut fetch, tile);
            fetch
        },
    );
}

/// All the taps of one tile. Each input row has its own step, so each tap's sums join the totals as floats.
struct Int16Taps<'a> {
    rows: Int16Rows<'a>,
    row_steps: &'a [f32],
    stride: usize,
    dilation: usize,
    panel: &'a [PanelPairs],
    pairs_in_tap: usize,
    column_steps: &'a [[f32; LANES]; 2],
    bias: &'a [[f32; LANES]; 2],
    ahead: &'a mut Prefetch,
    tile: &'a mut Tile,
}

impl TileKernel for Int16Taps<'_> {
    #[inline(always)]
    fn part<S: Simd, const R: usize, const N: usize>(&mut self, s: S, corner: Corner) {
        let mut totals = [[s.splat(0.0); N]; R];
        for (tap, weights) in self.panel.chunks(self.pairs_in_tap).enumerate() {
            let rows = Int16Rows { stride: self.stride * self.rows.stride, ..self.rows.skip(tap * self.dilation, 0) };
            let mut sums = [[s.zero_sums(); N]; R];
            add_products(s, corner, rows, weights, self.ahead, &mut sums);
            for r in 0..R {
                let step = s.splat(self.row_steps[(corner.row + r) * self.stride + tap * self.dilation]);
                for n in 0..N {
                    totals[r][n] = s.fma(s.to_float(sums[r][n]), step, totals[r][n]);
                }
            }
        }
        for (half, n) in (corner.half..).zip(0..N) {
            let (steps, bias) = (s.load(&self.column_steps[half]), s.load(&self.bias[half]));
            for (r, totals) in totals.iter().enumerate() {
                self.tile.0[corner.row + r][half] = s.store(s.fma(totals[n], steps, bias));
            }
        }
    }
}
