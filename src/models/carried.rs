//! The rows that a streaming layer carries from one step to the next, in a slot for each sequence.

use crate::compute::{Backend, CarrySpan, Depthwise, Shape};

pub fn zeros<B: Backend>(b: &mut B, rows: usize, cols: usize) -> B::Tensor {
    b.tensor(&vec![0.0; rows * cols], cols)
}

/// Where each sequence's rows start in the output of [`Backend::carry`].
pub fn starts(spans: &[CarrySpan], kept: usize) -> impl Iterator<Item = (usize, &CarrySpan)> {
    spans.iter().scan(0, move |next, span| Some((std::mem::replace(next, *next + kept + span.rows), span)))
}

/// The same sequences, at a rate that is this many times higher.
pub fn with_rows(spans: &[CarrySpan], rows: usize) -> Vec<CarrySpan> {
    spans.iter().map(|span| CarrySpan { rows, ..*span }).collect()
}

/// What [`convolve`] reads, for filters of this many taps.
pub fn write_taps<B: Backend>(b: &mut B, spans: &[CarrySpan], taps: usize, out: &mut B::Indices) {
    let firsts = starts(spans, taps - 1).flat_map(|(start, span)| start..start + span.rows);
    b.write_indices(&Vec::from_iter(firsts.flat_map(|first| first as u32 + 1..=(first + taps) as u32)), out);
}

/// A causal depthwise convolution. `slots` has a row fewer than the filters have taps, for each slot.
pub fn convolve<B: Backend>(
    b: &mut B,
    x: &B::Tensor,
    filters: &Depthwise<B::Tensor>,
    (spans, taps): (&[CarrySpan], &B::Indices),
    [slots, joined, out]: [&mut B::Tensor; 3],
) {
    b.carry(x, spans, filters.weights.rows() - 2, slots, joined);
    b.depthwise(joined, filters, taps, out);
}
