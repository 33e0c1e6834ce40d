//! Adaptive instance norm: one pass over a tensor measures its columns, and a second scales and activates them.

use std::ops::Range;

use super::Scratch;
use super::math::{load_or, snake_vector, store_into};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, Simd, dispatch};
use crate::compute::host::HostTensor;
use crate::compute::{Modulation, Shape};

pub fn modulate(
    (isa, pool): (Isa, &mut Pool<Scratch>),
    x: &HostTensor,
    modulation: &Modulation<HostTensor>,
    out: &mut HostTensor,
) {
    assert!(modulation.fits(x));
    let (cols, blocks) = (x.cols(), Vec::from_iter(modulation.blocks()));
    let values = |rows: &Range<usize>| &x[rows.start * cols..rows.end * cols];
    // For each sequence, a row of factors and a row of offsets.
    let mut lines = modulation.affine.to_vec();
    if let Some(epsilon) = modulation.epsilon {
        let mut moments = vec![0.0; blocks.len() * 2 * cols];
        let parts = Disjoint::new(&mut moments);
        pool.run(blocks.len(), &|task, _| {
            // SAFETY: each task has its own part.
            let own = unsafe { parts.part(task * 2 * cols, 2 * cols) };
            dispatch!(isa, _s => measure(values(&blocks[task].1), own));
        });
        let mut moments = moments.chunks(2 * cols);
        for own in blocks.chunk_by(|a, b| a.0 == b.0) {
            let measured = own.iter().map(|(_, rows)| rows.len()).zip(&mut moments);
            normalise(measured, epsilon, &mut lines[own[0].0 * 2 * cols..][..2 * cols]);
        }
    }
    out.resize(x.rows(), cols);
    let out = Disjoint::new(out);
    pool.run(blocks.len(), &|task, _| {
        let (sequence, rows) = &blocks[task];
        // SAFETY: each task has its own rows.
        let out = unsafe { out.part(rows.start * cols, rows.len() * cols) };
        let line = &lines[sequence * 2 * cols..][..2 * cols];
        dispatch!(isa, s => apply(s, values(rows), line, modulation, out));
    });
}

/// Each column's mean, and then each one's sum of squared deviations. Values are taken from the first row's, so that a
/// large mean costs no precision.
#[inline(always)]
fn measure(block: &[f32], moments: &mut [f32]) {
    let (sums, squares) = moments.split_at_mut(moments.len() / 2);
    let (first, count) = (&block[..sums.len()], (block.len() / sums.len()) as f32);
    for row in block.chunks_exact(first.len()) {
        for (((sum, square), value), first) in sums.iter_mut().zip(&mut *squares).zip(row).zip(first) {
            *sum += value - first;
            *square += (value - first) * (value - first);
        }
    }
    for ((sum, square), first) in sums.iter_mut().zip(squares).zip(first) {
        (*sum, *square) = (first + *sum / count, *square - *sum * *sum / count);
    }
}

/// Folds a sequence's norm into its `line`, from the rows and moments of each of its blocks.
fn normalise<'a>(blocks: impl Iterator<Item = (usize, &'a [f32])>, epsilon: f32, line: &mut [f32]) {
    let (factors, offsets) = line.split_at_mut(line.len() / 2);
    let (mut count, mut totals) = (0.0, vec![[0.0_f64; 2]; factors.len()]);
    for (rows, moments) in blocks {
        let ((means, squares), rows) = (moments.split_at(factors.len()), rows as f64);
        for (([sum, square_sum], &mean), &square) in totals.iter_mut().zip(means).zip(squares) {
            *sum += rows * f64::from(mean);
            *square_sum += f64::from(square) + rows * f64::from(mean) * f64::from(mean);
        }
        count += rows;
    }
    for ((factor, offset), [sum, square_sum]) in factors.iter_mut().zip(offsets).zip(totals) {
        let mean = sum / count;
        *factor /= ((square_sum / count - mean * mean).max(0.0) as f32 + epsilon).sqrt();
        *offset -= mean as f32 * *factor;
    }
}

#[inline(always)]
fn apply<S: Simd>(s: S, block: &[f32], line: &[f32], modulation: &Modulation<HostTensor>, out: &mut [f32]) {
    let (factors, offsets) = line.split_at(line.len() / 2);
    let waves = modulation.waves.map(|waves| waves.split_at(factors.len()));
    for (row, out) in block.chunks_exact(factors.len()).zip(out.chunks_exact_mut(factors.len())) {
        for (at, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
            let (factor, offset) = (load_or(s, &factors[at..], 0.0), load_or(s, &offsets[at..], 0.0));
            let mut value = s.fma(load_or(s, &row[at..], 0.0), factor, offset);
            value = s.max(value, s.mul(value, s.splat(modulation.leak)));
            if let Some((frequencies, heights)) = waves {
                value = snake_vector(s, value, load_or(s, &frequencies[at..], 0.0), load_or(s, &heights[at..], 0.0));
            }
            store_into(s, value, out);
        }
    }
}
