//! Depthwise convolutions.

use super::Scratch;
use super::math::{activate, load_or, store_into};
use super::pool::{Disjoint, Pool, share};
use super::simd::{Isa, LANES, Simd, dispatch};
use crate::compute::host::HostTensor;
use crate::compute::{Depthwise, Shape};

pub fn depthwise(
    (isa, pool): (Isa, &mut Pool<Scratch>),
    x: &HostTensor,
    filters: &Depthwise<HostTensor>,
    taps: &[u32],
    out: &mut HostTensor,
) {
    assert!(filters.weights.cols() == x.cols() && !filters.activation.is_gated());
    let count = filters.weights.rows() - 1;
    out.resize(taps.len() / count, x.cols());
    let (rows, tasks, out) = (out.rows(), (out.len() / 8192).clamp(1, pool.threads()), Disjoint::new(out));
    pool.run(tasks, &|task, _| {
        for row in share(rows, tasks, task) {
            // SAFETY: each task has its own rows.
            let out = unsafe { out.part(row * x.cols(), x.cols()) };
            dispatch!(isa, s => convolve_row(s, x, filters, &taps[row * count..][..count], out));
        }
    });
}

#[inline(always)]
fn convolve_row<S: Simd>(s: S, x: &HostTensor, filters: &Depthwise<HostTensor>, taps: &[u32], out: &mut [f32]) {
    out.copy_from_slice(filters.weights.row(taps.len()));
    for (tap, &source) in taps.iter().enumerate() {
        let Some(row) = source.checked_sub(1) else { continue };
        let terms = x.row(row as usize).chunks(LANES).zip(filters.weights.row(tap).chunks(LANES));
        for ((inputs, weights), out) in terms.zip(out.chunks_mut(LANES)) {
            store_into(s, s.fma(load_or(s, inputs, 0.0), load_or(s, weights, 0.0), load_or(s, out, 0.0)), out);
        }
    }
    for out in out.chunks_mut(LANES) {
        let sum = load_or(s, out, 0.0);
        store_into(s, activate(s, filters.activation, sum, sum), out);
    }
}
