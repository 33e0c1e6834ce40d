//! Convolutions and matrix products, which are convolutions with one tap.
//!
//! A task copies the input rows that it needs into its thread's scratch memory, padded and quantised, and then
//! multiplies them by a run of panels. Taps are offsets into those rows, so nothing is unfolded. Bias,
//! activation and residual are applied to each tile while it is still in the nearest cache.

use std::ops::Range;

use super::Scratch;
use super::int8::{InputBlock, Int8Rows, WeightBlock};
use super::math::{activate, load_or, store_into};
use super::matrix::{Matrix, Panels};
use super::pool::{Disjoint, Pool, share};
use super::simd::{LANES, Simd, dispatch};
use super::tile::{PANEL, Prefetch, TILE_ROWS, Tile, float_tile, with_rows};
use crate::compute::host::HostTensor;
use crate::compute::{Conv, Merge, QUANT_BLOCK, Shape};

/// Below this many multiplications, waking another core costs more than it saves.
const PARALLEL_FROM: usize = 64 << 10;

struct Product<'a> {
    x: &'a HostTensor,
    matrix: &'a Matrix,
    conv: &'a Conv,
    merge: Merge<'a, HostTensor>,
    out: Disjoint<'a, f32>,
}

pub fn conv(
    pool: &mut Pool<Scratch>,
    x: &HostTensor,
    matrix: &Matrix,
    conv: &Conv,
    out: &mut HostTensor,
    merge: Merge<HostTensor>,
) {
    assert_eq!(x.cols(), matrix.inputs);
    assert!(merge.skip.is_none_or(|(skip, _)| skip.cols() == matrix.cols));
    out.prepare(conv.rows, matrix.cols, merge.accumulate);
    if conv.rows == 0 {
        return;
    }
    let (tiles, panels) = (conv.rows.div_ceil(TILE_ROWS), matrix.bias.len());
    let work = conv.rows * matrix.inputs * matrix.taps * panels * PANEL;
    let threads = if work < PARALLEL_FROM { 1 } else { pool.threads() };
    // A band of rows stays in the second-level cache while the weights stream past it. With few rows the threads
    // divide the weights instead, so that each is read from memory once.
    let band_rows = (16_384 / matrix.inputs).clamp(128, 512);
    let bands = conv.rows.div_ceil(band_rows);
    let bands = if bands >= threads { bands.next_multiple_of(threads).min(tiles) } else { bands };
    let strips = threads.div_ceil(bands).min(panels);

    let product = Product { x, matrix, conv, merge, out: Disjoint::new(out) };
    pool.run(bands * strips, &|task, scratch| {
        let tiles = share(tiles, bands, task / strips);
        let rows = tiles.start * TILE_ROWS..(tiles.end * TILE_ROWS).min(conv.rows);
        let panels = share(panels, strips, task % strips);
        dispatch!(matrix.isa, s => product.run(s, rows, panels, scratch));
    });
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, rows: Range<usize>, panels: Range<usize>, scratch: &mut Scratch) {
        let Self { matrix, conv, .. } = *self;
        self.stage(s, &rows, scratch);
        let tiles = rows.len().div_ceil(TILE_ROWS);
        let mut tile = Tile::ZERO;
        for panel in panels.clone() {
            // The last panel has no next, and fetches itself again, which costs nothing.
            let next = (panel + 1).min(panels.end - 1);
            let blocks = matrix.inputs.div_ceil(QUANT_BLOCK);
            let mut ahead = match &matrix.panels {
                Panels::Int8(all) => {
                    let len = matrix.taps * blocks;
                    Prefetch::new(&all[next * len..][..len], tiles * len * QUANT_BLOCK / 4)
                }
                Panels::F32(all) => {
                    let len = matrix.taps * matrix.inputs;
                    Prefetch::new(&all[next * len * PANEL..][..len * PANEL], tiles * len)
                }
            };
            for first in (0..rows.len()).step_by(TILE_ROWS) {
                let height = (rows.len() - first).min(TILE_ROWS);
                tile.0 = [matrix.bias[panel]; TILE_ROWS];
                for tap in 0..matrix.taps {
                    let (staged, filter) = (first * conv.stride + tap * conv.dilation, panel * matrix.taps + tap);
                    match &matrix.panels {
                        Panels::Int8(all) => {
                            let left =
                                Int8Rows { blocks: &scratch.blocks[staged * blocks..], stride: conv.stride * blocks };
                            let right = &all[filter * blocks..][..blocks];
                            with_rows!(height, R => int8_tile::<S, R>(s, left, right, &mut ahead, &mut tile));
                        }
                        Panels::F32(all) => {
                            let width = scratch.floats.cols();
                            let left = (&scratch.floats[staged * width..], conv.stride * width);
                            let right = &all[filter * matrix.inputs * PANEL..][..matrix.inputs * PANEL];
                            float_tile(s, height, left, right, &mut ahead, &mut tile);
                        }
                    }
                }
                self.finish(s, &tile.0[..height], rows.start + first, panel);
            }
        }
    }

    /// Copies what the output `rows` read into `scratch`.
    #[inline(always)]
    fn stage<S: Simd>(&self, s: S, rows: &Range<usize>, scratch: &mut Scratch) {
        let Self { x, matrix, conv, .. } = *self;
        let count = (rows.len() - 1) * conv.stride + (matrix.taps - 1) * conv.dilation + 1;
        let sources = (0..count).map(|offset| conv.source(rows.start * conv.stride + offset));
        match matrix.panels {
            Panels::Int8(_) => {
                scratch.blocks.clear();
                for source in sources {
                    let Some(source) = source else {
                        scratch.blocks.extend(std::iter::repeat_n(InputBlock::ZERO, x.cols().div_ceil(QUANT_BLOCK)));
                        continue;
                    };
                    for run in x.row(source).chunks(QUANT_BLOCK) {
                        scratch.blocks.push(InputBlock::quantise(s, run, conv.leak));
                    }
                }
            }
            Panels::F32(_) => {
                scratch.floats.resize(count, x.cols().next_multiple_of(LANES));
                for (row, source) in sources.enumerate() {
                    let staged = scratch.floats.row_mut(row);
                    let Some(source) = source else {
                        staged.fill(0.0);
                        continue;
                    };
                    for (out, run) in staged.as_chunks_mut().0.iter_mut().zip(x.row(source).chunks(LANES)) {
                        let values = load_or(s, run, 0.0);
                        *out = s.store(s.max(values, s.mul(values, s.splat(conv.leak))));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, sums: &[[[f32; LANES]; 2]], first_row: usize, panel: usize) {
        let Matrix { cols, activation, .. } = *self.matrix;
        let width = if activation.is_gated() { LANES } else { PANEL };
        let first_col = panel * width;
        for (row, sums) in (first_row..).zip(sums) {
            // SAFETY: no other task has both this row and this panel.
            let out = unsafe { self.out.part(row * cols + first_col, width.min(cols - first_col)) };
            for (half, out) in out.chunks_mut(LANES).enumerate() {
                let mut value = activate(s, activation, s.load(&sums[half]), s.load(&sums[1]));
                if let Some((skip, first)) = self.merge.skip {
                    value = s.add(value, load_or(s, &skip.row(first + row)[first_col + half * LANES..], 0.0));
                }
                if self.merge.accumulate {
                    value = s.add(value, load_or(s, out, 0.0));
                }
                store_into(s, value, out);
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
