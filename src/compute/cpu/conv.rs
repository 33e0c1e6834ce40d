//! Convolutions and matrix products, which are convolutions with one tap.
//!
//! A task copies the input rows that it needs into its thread's scratch memory, padded and quantised, and then
//! multiplies them by a run of panels. Taps are offsets into those rows, so nothing is unfolded. Bias,
//! activation and residual are applied to each tile while it is still in the nearest cache.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Scratch;
use super::math::{activate, load_or, store_into};
use super::matrix::Matrix;
use super::pool::{Disjoint, Pool, share};
use super::simd::{LANES, Simd, dispatch};
use super::staged::{Staged, TilePlace};
use super::tile::{PANEL, TILE_ROWS, Tile, prefetch};
use crate::compute::host::HostTensor;
use crate::compute::{Activation, Conv, ConvSpan, Merge, Shape};

/// Below this many multiplications, waking another core costs more than it saves.
const PARALLEL_FROM: usize = 64 << 10;

/// The most pairs of tasks that can share their panels.
const PAIRS: usize = 32;

struct Product<'a> {
    x: &'a HostTensor,
    matrix: &'a Matrix,
    conv: &'a Conv<'a>,
    merge: Merge<'a, HostTensor>,
    out: Disjoint<'a, f32>,
}

/// A task's panels. Two tasks may start from either end of one strip and go on until they meet, so that neither waits
/// for a core that woke late or runs slowly.
struct Strip<'a> {
    panels: Range<usize>,
    is_backwards: bool,
    /// How many the two have taken.
    taken: Option<&'a AtomicUsize>,
}

impl Strip<'_> {
    /// Each panel with the one after it. The last has itself again, which costs nothing to fetch.
    #[inline(always)]
    fn take(&self) -> impl Iterator<Item = (usize, usize)> {
        let (Range { start, end }, len) = (self.panels.clone(), self.panels.len());
        let at = move |index: usize| if self.is_backwards { end - 1 - index } else { start + index };
        let is_free = move |_: &usize| self.taken.is_none_or(|taken| taken.fetch_add(1, Ordering::Relaxed) < len);
        (0..len).take_while(is_free).map(move |index| (at(index), at((index + 1).min(len - 1))))
    }
}

/// The part of one span that falls in a task's rows.
struct Piece<'a> {
    span: &'a ConvSpan,
    /// Counted from the span's first.
    rows: Range<usize>,
    first_out: usize,
    /// Its rows in the scratch memory.
    staged: Range<usize>,
}

/// Where a tile's first row goes in the output, and where it finds its row of the skip.
#[derive(Clone, Copy)]
struct Offsets {
    out: usize,
    skip: usize,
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
    assert!(merge.skip.is_none_or(|skip| skip.cols() == matrix.cols));
    let total = conv.rows();
    out.prepare(total, matrix.cols, merge.accumulate);
    if total == 0 {
        return;
    }
    let (tiles, panels) = (total.div_ceil(TILE_ROWS), matrix.bias.len());
    let work = total * matrix.inputs * matrix.taps * panels * PANEL;
    let threads = if work < PARALLEL_FROM { 1 } else { pool.threads() };
    // A band of rows stays in the second-level cache while the weights stream past it. With few rows the threads
    // divide the weights instead, so that each is read from memory once.
    let band_rows = (16_384 / matrix.inputs).clamp(128, 512);
    let bands = total.div_ceil(band_rows);
    let bands = if bands >= threads { bands.next_multiple_of(threads).min(tiles) } else { bands };
    let strips = threads.div_ceil(bands).min(panels);

    let product = Product { x, matrix, conv, merge, out: Disjoint::new(out) };
    // With few rows a panel is over too soon to be worth a shared count.
    let is_paired = total > TILE_ROWS && strips.is_multiple_of(2) && bands * strips <= 2 * PAIRS;
    let taken = [const { AtomicUsize::new(0) }; PAIRS];
    pool.run(bands * strips, &|task, scratch| {
        let tiles = share(tiles, bands, task / strips);
        let rows = tiles.start * TILE_ROWS..(tiles.end * TILE_ROWS).min(total);
        let sharers = 1 + usize::from(is_paired);
        let strip = Strip {
            panels: share(panels, strips / sharers, task % strips / sharers),
            is_backwards: task % sharers == 1,
            taken: is_paired.then(|| &taken[task / 2]),
        };
        dispatch!(matrix.isa, s => product.run(s, rows, &strip, &mut scratch.staged));
    });
}

impl Product<'_> {
    #[inline(always)]
    fn pieces(&self, rows: &Range<usize>) -> impl Iterator<Item = Piece<'_>> {
        let mut staged = 0..0;
        self.conv.placed().filter_map(move |(span, first)| {
            let own = rows.start.max(first)..rows.end.min(first + span.rows);
            (!own.is_empty()).then(|| {
                staged = staged.end..staged.end + self.conv.extent(own.len(), self.matrix.taps);
                Piece { span, rows: own.start - first..own.end - first, first_out: own.start, staged: staged.clone() }
            })
        })
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, rows: Range<usize>, strip: &Strip, staged: &mut Staged) {
        let Self { matrix, conv, .. } = *self;
        s.vectorize(
            #[inline(always)]
            || self.stage(s, &rows, staged),
        );
        let tiles: usize = self.pieces(&rows).map(|piece| piece.rows.len().div_ceil(TILE_ROWS)).sum();
        let width = if matrix.activation.is_gated() { LANES } else { PANEL };
        let mut tile = Tile::ZERO;
        for (panel, next) in strip.take() {
            let mut ahead = matrix.prefetch(next, tiles);
            let cols = panel * width..matrix.cols.min((panel + 1) * width);
            for piece in self.pieces(&rows) {
                for first in (0..piece.rows.len()).step_by(TILE_ROWS) {
                    let height = (piece.rows.len() - first).min(TILE_ROWS);
                    let offsets = Offsets {
                        out: (piece.first_out + first) * matrix.cols + cols.start,
                        skip: (piece.span.skip + piece.rows.start + first) * matrix.cols + cols.start,
                    };
                    self.prefetch_merge(offsets, height);
                    let place = TilePlace { first: piece.staged.start + first * conv.stride, height, panel };
                    staged.multiply(s, matrix, conv, place, &mut ahead, &mut tile);
                    let sums = &mut tile.0[..height];
                    activate_tile(s, matrix.activation, sums);
                    // A constant width takes the checks out of the usual cases.
                    match cols.len() {
                        PANEL => self.merge_tile(s, sums, offsets, PANEL),
                        LANES => self.merge_tile(s, sums, offsets, LANES),
                        1 => self.merge_tile(s, sums, offsets, 1),
                        width => self.merge_tile(s, sums, offsets, width),
                    }
                }
            }
        }
    }

    /// Copies what the output `rows` read into `staged`.
    #[inline(always)]
    fn stage<S: Simd>(&self, s: S, rows: &Range<usize>, staged: &mut Staged) {
        let Self { x, matrix, conv, .. } = *self;
        staged.reserve(matrix, self.pieces(rows).last().map_or(0, |piece| piece.staged.end));
        for piece in self.pieces(rows) {
            for first in (0..piece.staged.len()).step_by(LANES) {
                let mut inputs = [&[][..]; LANES];
                let inputs = &mut inputs[..LANES.min(piece.staged.len() - first)];
                for (offset, input) in (piece.rows.start * conv.stride + first..).zip(&mut *inputs) {
                    *input = piece.span.source(offset).map_or(&[], |row| x.row(row));
                }
                staged.set_rows(s, matrix, piece.staged.start + first, inputs, conv.leak);
            }
        }
    }

    /// Asks for what [`Self::merge_tile`] will touch, so that it arrives while the tile is multiplied.
    #[inline(always)]
    fn prefetch_merge(&self, offsets: Offsets, height: usize) {
        let fetch = |first: *const f32| {
            for row in 0..height {
                let values = first.wrapping_add(row * self.matrix.cols);
                prefetch(values.addr(), true);
                prefetch(values.wrapping_add(LANES).addr(), true);
            }
        };
        fetch(self.out.as_ptr().wrapping_add(offsets.out));
        if let Some(skip) = self.merge.skip {
            fetch(skip.as_ptr().wrapping_add(offsets.skip));
        }
    }

    #[inline(always)]
    fn merge_tile<S: Simd>(&self, s: S, values: &[[[f32; LANES]; 2]], offsets: Offsets, width: usize) {
        let (cols, accumulate) = (self.matrix.cols, self.merge.accumulate);
        let skip = self.merge.skip.map(|skip| &skip[offsets.skip..]);
        for (row, values) in values.iter().enumerate() {
            // SAFETY: no other task has both this row and this panel.
            let out = unsafe { self.out.part(offsets.out + row * cols, width) };
            let skip = skip.map(|skip| &skip[row * cols..][..width]);
            for half in 0..width.div_ceil(LANES) {
                let (mut value, out) = (s.load(&values[half]), &mut out[half * LANES..]);
                if let Some(skip) = skip {
                    value = s.add(value, load_or(s, &skip[half * LANES..], 0.0));
                }
                if accumulate {
                    value = s.add(value, load_or(s, out, 0.0));
                }
                store_into(s, value, out);
            }
        }
    }
}

/// A gated result takes the place of its first operand.
#[inline(always)]
fn activate_tile<S: Simd>(s: S, activation: Activation, sums: &mut [[[f32; LANES]; 2]]) {
    if activation.is_gated() {
        for [a, b] in sums {
            *a = s.store(activate(s, activation, s.load(a), s.load(b)));
        }
    } else if activation != Activation::None {
        for sum in sums.as_flattened_mut() {
            *sum = s.store(activate(s, activation, s.load(sum), s.load(sum)));
        }
    }
}
