//! Attention with relative positions, in f32. Its windows are short, so it is a small part of a layer's work.

use super::Scratch;
use super::math::{exp, largest, load_or, store_into};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, Simd, dispatch};
use crate::compute::host::HostTensor;
use crate::compute::{Query, RelativeAttention, Shape};

type Vector = [f32; LANES];

/// One head's rows, side by side and padded to whole vectors. In their tensors they would share a few cache sets.
#[derive(Default)]
pub struct Memory {
    keys: Vec<Vector>,
    values: Vec<Vector>,
    positions: Vec<Vector>,
    /// With each of its two biases.
    query: [Vec<Vector>; 2],
    scores: Vec<f32>,
}

pub fn attend(
    (isa, pool): (Isa, &mut Pool<Scratch>),
    x: &HostTensor,
    attention: &RelativeAttention<HostTensor>,
    queries: &[Query],
    out: &mut HostTensor,
) {
    let (width, dim) = (attention.positions.cols(), attention.positions.cols() / attention.heads);
    assert!(x.cols() == 3 * width && attention.biases.len() == 2 * width);
    out.resize(queries.len(), width);
    let reach = queries.iter().map(|Query { row, keys }| row.abs_diff(keys.start).max(row.abs_diff(keys.end - 1)));
    let (reach, middle, out) = (reach.max().unwrap_or(0), attention.positions.rows() / 2, Disjoint::new(out));
    pool.run(attention.heads, &|head, Scratch { relative: memory, .. }| {
        let own = head * dim..(head + 1) * dim;
        pack((0..x.rows()).map(|row| &x.row(row)[width..][own.clone()]), &mut memory.keys);
        pack((0..x.rows()).map(|row| &x.row(row)[2 * width..][own.clone()]), &mut memory.values);
        // Backwards, so that they run as the keys do.
        let distances = (middle - reach..=middle + reach).rev();
        pack(distances.map(|row| &attention.positions.row(row)[own.clone()]), &mut memory.positions);
        for (index, query) in queries.iter().enumerate() {
            for (bias, biased) in memory.query.iter_mut().enumerate() {
                pack([&x.row(query.row)[own.clone()]].into_iter(), biased);
                let terms = biased.as_flattened_mut().iter_mut().zip(&attention.biases.row(bias)[own.clone()]);
                terms.for_each(|(value, bias)| *value = (*value + bias) / (dim as f32).sqrt());
            }
            // SAFETY: each task has its own head.
            let out = unsafe { out.part(index * width + own.start, dim) };
            dispatch!(isa, s => memory.attend(s, query, reach, out));
        }
    });
}

fn pack<'a>(rows: impl Iterator<Item = &'a [f32]>, out: &mut Vec<Vector>) {
    out.clear();
    for row in rows {
        let first = out.len();
        out.resize(first + row.len().div_ceil(LANES), [0.0; LANES]);
        out[first..].as_flattened_mut()[..row.len()].copy_from_slice(row);
    }
}

impl Memory {
    #[inline(always)]
    fn attend<S: Simd>(&mut self, s: S, Query { row, keys }: &Query, reach: usize, out: &mut [f32]) {
        let len = self.query[0].len();
        let positions = self.positions[(reach + keys.start - row) * len..].chunks_exact(len);
        self.scores.clear();
        for (key, position) in self.keys[keys.start * len..keys.end * len].chunks_exact(len).zip(positions) {
            let [mut by_content, mut by_position] = [s.splat(0.0); 2];
            for at in 0..len {
                by_content = s.fma(s.load(&self.query[0][at]), s.load(&key[at]), by_content);
                by_position = s.fma(s.load(&self.query[1][at]), s.load(&position[at]), by_position);
            }
            self.scores.push(s.sum_lanes(s.add(by_content, by_position)));
        }
        let (top, mut total) = (s.splat(largest(s, &self.scores)), s.splat(0.0));
        for scores in self.scores.chunks_mut(LANES) {
            let weights = exp(s, s.sub(load_or(s, scores, f32::MIN), top));
            total = s.add(total, weights);
            store_into(s, weights, scores);
        }
        let (scale, values) = (s.splat(1.0 / s.sum_lanes(total)), &self.values[keys.start * len..keys.end * len]);
        // Four vectors at a time, so that no sum waits for its last term.
        for (first, out) in (0..).step_by(4).zip(out.chunks_mut(4 * LANES)) {
            let mut sums = [s.splat(0.0); 4];
            for (&weight, value) in self.scores.iter().zip(values.chunks_exact(len)) {
                for (at, sum) in (first..).zip(&mut sums) {
                    *sum = s.fma(s.splat(weight), s.load(&value[at.min(len - 1)]), *sum);
                }
            }
            for (sum, out) in sums.into_iter().zip(out.chunks_mut(LANES)) {
                store_into(s, s.mul(sum, scale), out);
            }
        }
    }
}
