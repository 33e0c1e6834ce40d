//! Attention over the paged cache, with 16-bit products and an online softmax (Dao et al.,
//! <https://arxiv.org/abs/2205.14135>).
//!
//! The queries that share a key head go through the cache together, a block of positions at a time, so a block comes
//! from memory once for many tiles of queries. Blocks are counted from the start of the sequence, so a query's result
//! does not depend on the others.

use std::ops::Range;

use super::Scratch;
use super::int16::{Corner, Int16Rows, TileKernel, add_products, round_scaled, run_tile, step_of};
use super::kv::{HeadPage, Kv};
use super::math::exp2;
use super::pool::{Disjoint, Pool, share};
use super::simd::{Isa, LANES, Simd, dispatch};
use super::tile::{PANEL, Prefetch, TILE_ROWS};
use crate::compute::host::HostTensor;
use crate::compute::pages::Span;
use crate::compute::rounding::{ATTENTION_BLOCK as BLOCK, attention_block, int16_step, precise_dot, query_scale};
use crate::compute::{Attention, Layout, PAGE_TOKENS, Shape};

const BLOCK_PAGES: usize = BLOCK / PAGE_TOKENS;
const BLOCK_VECTORS: usize = BLOCK / LANES;
/// The most queries that go through the cache together.
const GROUP: usize = 16 * TILE_ROWS;

/// Past the end of a sequence, its last page is repeated.
type BlockPages<'a> = [HeadPage<'a>; BLOCK_PAGES];

/// One thread's working memory, for a group of queries.
pub struct Memory {
    queries: Vec<Query>,
    /// The queries after [`query_scale`], and the same rounded.
    scaled: HostTensor,
    rounded: Vec<[i16; LANES]>,
    /// Each query's weighted sum of values so far, in whole panels.
    sums: HostTensor,
    tile: Box<TileWeights>,
}

impl Default for Memory {
    /// Large enough that decoding never grows it.
    fn default() -> Self {
        const HEAD_DIM: usize = 256;
        let [scaled, sums] = [(); 2].map(|()| {
            let mut tensor = HostTensor::default();
            tensor.resize(GROUP, HEAD_DIM);
            tensor
        });
        let tile = TileWeights {
            exact: [[[0.0; LANES]; BLOCK_VECTORS]; TILE_ROWS],
            rounded: [[[0; LANES]; BLOCK_VECTORS]; TILE_ROWS],
            steps: [0.0; TILE_ROWS],
        };
        let rounded = Vec::with_capacity(GROUP * HEAD_DIM / LANES);
        Self { queries: Vec::with_capacity(GROUP), scaled, rounded, sums, tile: Box::new(tile) }
    }
}

#[repr(C, align(64))]
struct Query {
    /// The sum of its weights so far, by lane.
    total: [f32; LANES],
    /// A whole number that no score so far is above. A weight is `2^(score - top)`.
    top: f32,
    step: f32,
    row: usize,
    head: usize,
    /// The positions that it attends to.
    seen: Range<usize>,
}

impl Query {
    /// The positions of `block` that it attends to, counted from the first.
    #[inline(always)]
    fn seen_in(&self, block: &Range<usize>) -> Range<usize> {
        let offset = |at: usize| at.max(block.start).min(block.end) - block.start;
        offset(self.seen.start)..offset(self.seen.end)
    }
}

/// Between a tile of queries and a block of positions.
#[repr(C, align(64))]
struct TileWeights {
    /// First the scores in units of the query's step, and then each weight times the step of its position's values.
    exact: [[[f32; LANES]; BLOCK_VECTORS]; TILE_ROWS],
    rounded: [[[i16; LANES]; BLOCK_VECTORS]; TILE_ROWS],
    steps: [f32; TILE_ROWS],
}

struct Operands<'a> {
    x: &'a HostTensor,
    attention: &'a Attention<'a, HostTensor>,
    batch: &'a Layout,
    kv: &'a Kv,
    out: Disjoint<'a, f32>,
}

pub fn attend(
    (isa, pool): (Isa, &mut Pool<Scratch>),
    x: &HostTensor,
    attention: &Attention<HostTensor>,
    batch: &Layout,
    kv: &Kv,
    out: &mut HostTensor,
) {
    let heads = kv.shape.heads;
    assert!(x.rows() == batch.rows() && attention.heads.is_multiple_of(heads) && attention.layer < kv.shape.layers);
    out.resize(x.rows(), attention.heads * kv.shape.head_dim);
    let sharing = attention.heads / heads;
    let longest = batch.spans().iter().map(|span| span.rows.len()).max().unwrap_or(0);
    let parts = (longest * sharing / (4 * TILE_ROWS)).clamp(1, pool.threads());
    let operands = Operands { x, attention, batch, kv, out: Disjoint::new(out) };
    pool.run(batch.spans().len() * heads * parts, &|task, scratch| {
        let (span, kv_head) = (&batch.spans()[task / parts / heads], task / parts % heads);
        let count = span.rows.len() * sharing;
        let tiles = share(count.div_ceil(TILE_ROWS), parts, task % parts);
        let end = count.min(tiles.end * TILE_ROWS);
        for first in (tiles.start * TILE_ROWS..end).step_by(GROUP) {
            let group = first..end.min(first + GROUP);
            dispatch!(isa, s => operands.attend_group(s, span, kv_head, group, &mut scratch.attention));
        }
    });
}

impl Operands<'_> {
    /// `group` counts the span's queries for this key head, by row and then head.
    #[inline(always)]
    fn attend_group<S: Simd>(&self, s: S, span: &Span, kv_head: usize, group: Range<usize>, memory: &mut Memory) {
        self.load_queries(s, span, kv_head, group, memory);
        let Memory { queries, scaled, rounded, sums, tile } = memory;
        let (dim, width) = (self.kv.shape.head_dim, sums.cols());
        let rounded = Int16Rows::new(rounded, dim.div_ceil(LANES));
        let pages = &self.batch.pages(span)[..queries[queries.len() - 1].seen.end.div_ceil(PAGE_TOKENS)];
        let page = |index: usize| self.kv.page(pages[index.min(pages.len() - 1)], self.attention.layer, kv_head);
        let pages_from =
            |start: usize| -> BlockPages { std::array::from_fn(|index| page(start / PAGE_TOKENS + index)) };

        let (block_len, mut next) = (attention_block(self.batch), pages_from(0));
        for start in (0..pages.len() * PAGE_TOKENS).step_by(block_len) {
            let block = start..start + block_len;
            let whole = std::mem::replace(&mut next, pages_from(block.end));
            for (first, queries) in (0..).step_by(TILE_ROWS).zip(queries.chunks_mut(TILE_ROWS)) {
                let height = queries.len();
                let seen = queries[0].seen_in(&block).start..queries[height - 1].seen_in(&block).end;
                if seen.is_empty() {
                    continue;
                }
                let (pages, sums) =
                    (&whole[..seen.end.div_ceil(PAGE_TOKENS)], &mut sums[first * width..][..height * width]);
                run_tile(s, height, &mut Scoring { rounded: rounded.skip(first, 0), pages, tile });
                if let Some((keys, _)) = self.attention.relative {
                    for (r, query) in queries.iter().enumerate() {
                        for (at, embedding) in nearby(keys, span, query, &block) {
                            tile.exact[r].as_flattened_mut()[at] +=
                                precise_dot(scaled.row(first + r), embedding) as f32 / query.step;
                        }
                    }
                }
                s.vectorize(
                    #[inline(always)]
                    || tile.weigh(s, queries, &block, &whole, sums),
                );
                if let Some((_, values)) = self.attention.relative {
                    for (r, query) in queries.iter().enumerate() {
                        for (at, embedding) in nearby(values, span, query, &block) {
                            let step = pages[at / PAGE_TOKENS].value_steps.as_flattened()[at % PAGE_TOKENS];
                            let weight = tile.exact[r].as_flattened()[at] / step;
                            sums[r * width..].iter_mut().zip(embedding).for_each(|(sum, value)| *sum += weight * value);
                        }
                    }
                }
                run_tile(s, height, &mut Averaging { tile, pages, next: &next, sums, width });
            }
        }

        for (query, sums) in queries.iter().zip(sums.chunks(width)) {
            // SAFETY: each head of each row belongs to one task.
            let out = unsafe { self.out.part((query.row * self.attention.heads + query.head) * dim, dim) };
            let inverse = 1.0 / s.sum_lanes(s.load(&query.total));
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * inverse);
        }
    }

    #[inline(always)]
    fn load_queries<S: Simd>(&self, s: S, span: &Span, kv_head: usize, group: Range<usize>, memory: &mut Memory) {
        let (dim, sharing) = (self.kv.shape.head_dim, self.attention.heads / self.kv.shape.heads);
        let (scale, vectors) = (query_scale(dim), dim.div_ceil(LANES));
        memory.queries.clear();
        memory.scaled.resize(group.len(), dim);
        memory.rounded.resize(group.len() * vectors, [0; LANES]);
        memory.sums.resize(group.len(), dim.next_multiple_of(PANEL));
        memory.sums.fill(0.0);
        for (at, index) in group.enumerate() {
            let (row, head) = (span.rows.start + index / sharing, kv_head * sharing + index % sharing);
            let scaled = memory.scaled.row_mut(at);
            scaled.iter_mut().zip(&self.x.row(row)[head * dim..]).for_each(|(scaled, value)| *scaled = value * scale);
            let step = step_of(s, scaled);
            round_scaled(s, scaled, 1.0, 1.0 / step, &mut memory.rounded[at * vectors..]);
            let end = if self.attention.causal { span.position(row) + 1 } else { span.len };
            let seen = self.batch.first_seen(span, row)..end;
            memory.queries.push(Query { total: [0.0; LANES], top: f32::MIN, step, row, head, seen });
        }
    }
}

/// The positions near a query's own that have a row in `table`, counted from the block's first, with that row.
fn nearby<'a>(
    table: &'a HostTensor,
    span: &Span,
    query: &Query,
    block: &Range<usize>,
) -> impl Iterator<Item = (usize, &'a [f32])> + use<'a> {
    let (reach, position) = (table.rows() / 2, span.position(query.row));
    let (start, seen) = (block.start, query.seen_in(block));
    let near = position.saturating_sub(reach).max(start + seen.start)..(position + reach + 1).min(start + seen.end);
    near.map(move |at| (at - start, table.row(at + reach - position)))
}

impl TileWeights {
    /// Turns the scores of a block into rounded weights. Each pass covers all the rows, whose
    /// reductions can then overlap.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        s: S,
        queries: &mut [Query],
        block: &Range<usize>,
        pages: &BlockPages,
        sums: &mut [f32],
    ) {
        let width = sums.len() / queries.len();
        let mut tops = [0.0; TILE_ROWS];
        for ((query, scores), top) in queries.iter().zip(&mut self.exact).zip(&mut tops) {
            let seen = query.seen_in(block);
            if seen.len() < BLOCK {
                scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
                scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
            }
            let mut largest = s.splat(f32::NEG_INFINITY);
            for [low, high] in scores.as_chunks().0 {
                largest = s.max(largest, s.max(s.load(low), s.load(high)));
            }
            *top = (s.max_lane(largest) * query.step).max(query.top).ceil();
        }

        let mut sizes = [s.splat(0.0); TILE_ROWS];
        for (r, (query, top)) in queries.iter_mut().zip(tops).enumerate() {
            if top > query.top && block.start > 0 {
                let [shrink] = exp2(s, [s.splat(query.top - top)]);
                for sum in sums[r * width..][..width].as_chunks_mut().0.iter_mut().chain([&mut query.total]) {
                    *sum = s.store(s.mul(s.load(sum), shrink));
                }
            }
            query.top = top;
            sizes[r] = match S::WIDE {
                true => exponentiate::<S, BLOCK_VECTORS>(s, query, pages, &mut self.exact[r]),
                false => exponentiate::<S, 2>(s, query, pages, &mut self.exact[r]),
            };
        }

        // The values are rounded by position, so here it is the weights' sum that bounds the product.
        for (step, size) in self.steps.iter_mut().zip(sizes) {
            *step = int16_step(s.sum_lanes(size));
        }
        for r in 0..queries.len() {
            let inverse = s.splat(1.0 / self.steps[r]);
            for (rounded, exact) in self.rounded[r].iter_mut().zip(&self.exact[r]) {
                *rounded = s.store_i16(s.mul(s.load(exact), inverse));
            }
        }
    }
}

/// Replaces a query's scores, `N` vectors at a time, with its weights times the values' steps. Gives their sum by lane.
#[inline(always)]
fn exponentiate<S: Simd, const N: usize>(
    s: S,
    query: &mut Query,
    pages: &BlockPages,
    scores: &mut [[f32; LANES]; BLOCK_VECTORS],
) -> S::V {
    let (mut total, mut size) = (s.splat(0.0), s.splat(0.0));
    for first in (0..BLOCK_VECTORS).step_by(N) {
        let mut powers = [s.splat(0.0); N];
        for n in 0..N {
            powers[n] = s.fma(s.load(&scores[first + n]), s.splat(query.step), s.splat(-query.top));
        }
        let weights = exp2(s, powers);
        for (at, n) in (first..).zip(0..N) {
            let stepped = s.mul(weights[n], s.load(&pages[at / 2].value_steps[at % 2]));
            (total, size, scores[at]) = (s.add(total, weights[n]), s.add(size, stepped), s.store(stepped));
        }
    }
    query.total = s.store(s.add(s.load(&query.total), total));
    size
}

/// Multiplies queries by a block's keys, while its values are fetched.
struct Scoring<'a> {
    rounded: Int16Rows<'a>,
    pages: &'a [HeadPage<'a>],
    tile: &'a mut TileWeights,
}

impl TileKernel for Scoring<'_> {
    #[inline(always)]
    fn part<S: Simd, const R: usize, const N: usize>(&mut self, s: S, corner: Corner) {
        let scores = &mut self.tile.exact[corner.row..][..R];
        for (index, page) in self.pages.iter().enumerate().take(BLOCK_PAGES) {
            let mut sums = [[s.zero_sums(); N]; R];
            let mut ahead = Prefetch::in_step(page.values.as_ptr(), page.keys.len());
            add_products(s, corner, self.rounded, page.keys, &mut ahead, &mut sums);
            for n in 0..N {
                let steps = s.load(&page.key_steps[corner.half + n]);
                for r in 0..R {
                    scores[r][2 * index + corner.half + n] = s.store(s.mul(s.to_float(sums[r][n]), steps));
                }
            }
        }
    }
}

/// Multiplies weights by a block's values, while the next block's keys are fetched.
struct Averaging<'a> {
    tile: &'a TileWeights,
    pages: &'a [HeadPage<'a>],
    next: &'a [HeadPage<'a>],
    sums: &'a mut [f32],
    width: usize,
}

impl TileKernel for Averaging<'_> {
    #[inline(always)]
    fn part<S: Simd, const R: usize, const N: usize>(&mut self, s: S, corner: Corner) {
        const PAIRS: usize = PAGE_TOKENS / 2;
        let weights = Int16Rows::new(self.tile.rounded.as_flattened(), BLOCK_VECTORS);
        let (totals, vectors) = (self.sums.as_chunks_mut::<LANES>().0, self.width / LANES);
        for panel in 0..self.width / PANEL {
            let mut sums = [[s.zero_sums(); N]; R];
            for (index, (page, next)) in self.pages.iter().zip(self.next).enumerate() {
                let mut ahead = Prefetch::in_step(next.keys[panel * PAIRS..].as_ptr(), PAIRS);
                let values = &page.values[panel * PAIRS..][..PAIRS];
                add_products(s, corner, weights.skip(0, index * PAIRS), values, &mut ahead, &mut sums);
            }
            for (r, sums) in (corner.row..).zip(sums) {
                let totals = &mut totals[r * vectors + 2 * panel + corner.half..][..N];
                for (total, sum) in totals.iter_mut().zip(sums) {
                    *total = s.store(s.fma(s.to_float(sum), s.splat(self.tile.steps[r]), s.load(total)));
                }
            }
        }
    }
}
