//! Attention over the paged cache.
//!
//! The queries that share a key head are taken a tile at a time, so grouped heads read the cache once. A tile's
//! scores fit in the nearest caches, which makes a plain two-pass softmax as fast here as an online one.

use super::Scratch;
use super::kv::Kv;
use super::math::{dot, exp, largest};
use super::pool::{Disjoint, Pool, share};
use super::simd::{Isa, LANES, Simd, dispatch};
use super::tile::{PANEL, Prefetch, TILE_ROWS, Tile, float_tile};
use crate::compute::host::HostTensor;
use crate::compute::pages::Span;
use crate::compute::{Attention, Layout, PAGE_TOKENS, Shape};

struct Step<'a> {
    x: &'a HostTensor,
    attention: &'a Attention<'a, HostTensor>,
    batch: &'a Layout,
    kv: &'a Kv,
    out: Disjoint<'a, f32>,
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    /// How many positions it attends to.
    seen: usize,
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
    let group = attention.heads / heads;
    let longest = batch.spans().iter().map(|span| span.rows.len()).max().unwrap_or(0);
    let parts = (longest * group / (4 * TILE_ROWS)).clamp(1, pool.threads());
    let step = Step { x, attention, batch, kv, out: Disjoint::new(out) };
    pool.run(batch.spans().len() * heads * parts, &|task, scratch| {
        let (span, kv_head) = (&batch.spans()[task / parts / heads], task / parts % heads);
        let count = span.rows.len() * group;
        for tile in share(count.div_ceil(TILE_ROWS), parts, task % parts) {
            let mut queries = [Query::default(); TILE_ROWS];
            let indices = tile * TILE_ROWS..count.min((tile + 1) * TILE_ROWS);
            for (query, index) in queries.iter_mut().zip(indices.clone()) {
                let row = span.rows.start + index / group;
                let seen = if attention.causal { span.position(row) + 1 } else { span.len };
                *query = Query { row, head: kv_head * group + index % group, seen };
            }
            dispatch!(isa, s => step.run(s, span, kv_head, &queries[..indices.len()], scratch));
        }
    });
}

impl Step<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, span: &Span, kv_head: usize, queries: &[Query], scratch: &mut Scratch) {
        let Self { attention, kv, .. } = *self;
        let (dim, layer, height) = (kv.shape.head_dim, attention.layer, queries.len());
        let seen = queries[height - 1].seen;
        let pages = &self.batch.pages(span)[..seen.div_ceil(PAGE_TOKENS)];
        let following = |index: usize| pages[(index + 1).min(pages.len() - 1)];
        // The extra vector keeps rows from falling on the same cache sets.
        let stride = pages.len() * PAGE_TOKENS + LANES;
        scratch.floats.resize(TILE_ROWS, stride + dim);
        let (scores, scaled) = scratch.floats.split_at_mut(TILE_ROWS * stride);

        let scale = 1.0 / (dim as f32).sqrt();
        for (query, scaled) in queries.iter().zip(scaled.chunks_mut(dim)) {
            for (scaled, value) in scaled.iter_mut().zip(&self.x.row(query.row)[query.head * dim..]) {
                *scaled = value * scale;
            }
        }
        let mut tile = Tile::ZERO;
        for (index, &page) in pages.iter().enumerate() {
            tile.0 = Tile::ZERO.0;
            let mut ahead = Prefetch::new(kv.keys(following(index), layer, kv_head), dim);
            float_tile(s, height, (scaled, dim), kv.keys(page, layer, kv_head), &mut ahead, &mut tile);
            for (r, sums) in tile.0[..height].iter().enumerate() {
                scores[r * stride + index * PAGE_TOKENS..][..PAGE_TOKENS].copy_from_slice(sums.as_flattened());
            }
        }

        let mut totals = [0.0; TILE_ROWS];
        for (r, query) in queries.iter().enumerate() {
            let scores = &mut scores[r * stride..][..stride];
            if let Some((keys, _)) = attention.relative {
                for (at, embedding) in nearby(keys, span.position(query.row), query.seen) {
                    scores[at] += dot(s, &scaled[r * dim..][..dim], embedding);
                }
            }
            totals[r] = exponentiate(s, scores, query.seen);
        }

        for panel in 0..dim.div_ceil(PANEL) {
            tile.0 = Tile::ZERO.0;
            for (index, &page) in pages.iter().enumerate() {
                let first = index * PAGE_TOKENS;
                let values = &kv.values(page, layer, kv_head, panel)[..(seen - first).min(PAGE_TOKENS) * PANEL];
                let mut ahead = Prefetch::new(kv.values(following(index), layer, kv_head, panel), PAGE_TOKENS);
                float_tile(s, height, (&scores[first..], stride), values, &mut ahead, &mut tile);
            }
            for (r, query) in queries.iter().enumerate() {
                let (first, sums) = (panel * PANEL, tile.0[r].as_flattened_mut());
                if let Some((_, values)) = attention.relative {
                    for (at, embedding) in nearby(values, span.position(query.row), query.seen) {
                        for (sum, value) in sums.iter_mut().zip(&embedding[first..]) {
                            *sum += scores[r * stride + at] * value;
                        }
                    }
                }
                let start = (query.row * attention.heads + query.head) * dim + first;
                // SAFETY: each head of each row belongs to one task.
                let out = unsafe { self.out.part(start, PANEL.min(dim - first)) };
                let inverse = 1.0 / totals[r];
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum * inverse);
            }
        }
    }
}

/// The positions around `position` that have a row in `table`, with that row.
fn nearby(table: &HostTensor, position: usize, seen: usize) -> impl Iterator<Item = (usize, &[f32])> {
    let reach = table.rows() / 2;
    let near = position.saturating_sub(reach)..seen.min(position + reach + 1);
    near.map(move |at| (at, table.row(at + reach - position)))
}

/// Turns the first `seen` scores into unnormalised weights and the rest into zeros, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32], seen: usize) -> f32 {
    let padded = &mut scores[..seen.next_multiple_of(LANES)];
    padded[seen..].fill(f32::MIN);
    let top = s.splat(largest(s, padded));
    let mut sum = s.splat(0.0);
    for run in padded.as_chunks_mut().0 {
        let weights = exp(s, s.sub(s.load(run), top));
        sum = s.add(sum, weights);
        *run = s.store(weights);
    }
    scores[seen..].fill(0.0);
    s.sum_lanes(sum)
}
