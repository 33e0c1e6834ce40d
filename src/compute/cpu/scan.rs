//! The state-space layer of Mamba-2.

use super::Scratch;
use super::math::{activate, load_or, store_into};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, Simd, dispatch};
use crate::compute::host::HostTensor;
use crate::compute::{Activation, CarrySpan, Scan, Shape};

pub fn scan(
    (isa, pool): (Isa, &mut Pool<Scratch>),
    [x, gates]: [&HostTensor; 2],
    scan: &Scan<HostTensor>,
    spans: &[CarrySpan],
    states: &mut HostTensor,
    out: &mut HostTensor,
) {
    assert!(scan.fits([x, gates, states], spans));
    let (heads, dim, size) = (scan.constants.cols(), scan.head_dim, scan.head_dim * scan.state_size);
    out.resize(x.rows(), heads * dim);
    let (states, out) = (Disjoint::new(states), Disjoint::new(out));
    pool.run(heads, &|head, _| {
        let mut rows = 0..x.rows();
        for span in spans {
            // SAFETY: each task has its own head.
            let state = unsafe { states.part((span.slot * heads + head) * size, size) };
            if span.is_new {
                state.fill(0.0);
            }
            for row in rows.by_ref().take(span.rows) {
                // SAFETY: the same.
                let out = unsafe { out.part((row * heads + head) * dim, dim) };
                dispatch!(isa, s => advance(s, [x.row(row), gates.row(row)], scan, head, state, out));
            }
        }
    });
}

/// One head, by one row.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    [x, gates]: [&[f32]; 2],
    scan: &Scan<HostTensor>,
    head: usize,
    state: &mut [f32],
    out: &mut [f32],
) {
    let (channels, size, first) = (scan.channels(), scan.state_size, head * scan.head_dim);
    let group = head * scan.groups / scan.constants.cols();
    let [bias, rate, skip] = [0, 1, 2].map(|which| scan.constants.row(which)[head]);
    let [b, c] = [group, scan.groups + group].map(|at| &x[channels + at * size..][..size]);
    let raw = gates[channels + head] + bias;
    let step = raw.max(0.0) + (-raw.abs()).exp().ln_1p();
    // A state that only decays would sink into the slow subnormal range.
    let (decay, floor) = (s.splat((-step * rate).max(-30.0).exp()), s.splat(1e-20));
    for ((state, out), input) in state.chunks_mut(size).zip(&mut *out).zip(&x[first..]) {
        let (push, mut sum) = (s.splat(step * input), s.splat(0.0));
        for ((state, b), c) in state.chunks_mut(LANES).zip(b.chunks(LANES)).zip(c.chunks(LANES)) {
            let new = s.fma(decay, load_or(s, state, 0.0), s.fma(push, load_or(s, b, 0.0), floor));
            sum = s.fma(new, load_or(s, c, 0.0), sum);
            store_into(s, new, state);
        }
        *out = s.sum_lanes(sum) + skip * input;
    }
    for (out, gates) in out.chunks_mut(LANES).zip(gates[first..].chunks(LANES)) {
        store_into(s, activate(s, Activation::SwiGlu, load_or(s, gates, 0.0), load_or(s, out, 0.0)), out);
    }
}
