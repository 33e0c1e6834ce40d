//! The operations that Kokoro's networks are lists of, and the tensors that they work on.

use std::ops::Range;
use std::sync::Arc;

use derive_where::derive_where;

use super::lstm::Lstm;
use crate::compute::{Activation, Backend, Conv, ConvSpan, Depthwise, KvShape, Merge, Modulation, Norm, Shape};
use crate::models::tts::layer::Layer;
use crate::models::tts::{SelfAttention, stacked};

/// A tensor of a [`Workspace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// A row for each clause.
    Style,
    /// These two hold what is read again much later.
    Source,
    Kept,
    X,
    Y,
    Z,
    /// These two are within a block.
    Normed,
    Inner,
}

/// A clause of length `n` has `n * per + extra` rows in a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub per: usize,
    pub extra: usize,
}

impl Rate {
    pub const ONE: Self = Self::of(1);

    pub const fn of(per: usize) -> Self {
        Self { per, extra: 0 }
    }

    pub fn rows(self, length: usize) -> usize {
        length * self.per + self.extra
    }

    fn spans(self, lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
        stacked(lengths.iter().map(move |&length| self.rows(length)))
    }
}

pub struct Op<B: Backend> {
    pub from: Slot,
    pub to: Slot,
    /// Those of `from` and `to`.
    pub rates: [Rate; 2],
    pub kind: Kind<B>,
}

pub enum Kind<B: Backend> {
    Conv(Convolve<B>),
    /// Of each row.
    Norm(Arc<Norm<B::Tensor>>),
    /// `affine` reads the style.
    Modulate {
        affine: B::Matrix,
        epsilon: Option<f32>,
        leak: f32,
        waves: Option<B::Tensor>,
    },
    Attend(KvShape),
    Lstm(Lstm<B>),
    /// A transposed depthwise convolution of three taps, which doubles the rate.
    Double(Depthwise<B::Tensor>),
    /// Adds the rows from `skipped` on. With `reflects`, a copy of the second of them comes before the first.
    Add {
        skipped: usize,
        reflects: bool,
    },
}

pub struct Convolve<B: Backend> {
    pub layer: Arc<Layer<B>>,
    /// The rows of zeros before a clause.
    pub padding: usize,
    pub stride: usize,
    pub leak: f32,
    /// Added to the result. It may be the slot that is written.
    pub plus: Option<Slot>,
    /// Each row that it makes is this many, side by side.
    pub unfolds: usize,
}

#[derive_where(Default)]
pub struct Workspace<B: Backend> {
    slots: [B::Tensor; 8],
    /// Within one operation.
    scratch: [B::Tensor; 4],
    indices: B::Indices,
    attention: SelfAttention<B>,
}

impl<B: Backend> Workspace<B> {
    pub fn slot(&mut self, slot: Slot) -> &mut B::Tensor {
        &mut self.slots[slot as usize]
    }
}

impl<B: Backend> Op<B> {
    /// For a clause of this length. Only products are counted.
    pub fn flops(&self, length: usize) -> usize {
        let rows = self.rates[1].rows(length);
        match &self.kind {
            Kind::Conv(conv) => conv.layer.flops * rows,
            Kind::Lstm(lstm) => lstm.flops * rows,
            _ => 0,
        }
    }

    /// The parts that it can be done in for one clause, so that each takes about `flops` at most.
    pub fn parts(&self, length: usize, flops: usize) -> usize {
        let divides = matches!(self.kind, Kind::Conv(Convolve { unfolds: 1, .. }));
        if divides { self.flops(length).div_ceil(flops).min(self.rates[1].rows(length)) } else { 1 }
    }

    /// Does one of its [parts](Self::parts), which must be taken in order.
    pub fn apply(&self, b: &mut B, lengths: &[usize], [part, parts]: [usize; 2], w: &mut Workspace<B>) {
        let mut out = std::mem::take(w.slot(self.to));
        let Workspace { slots, scratch, indices, attention } = w;
        let (x, styles) = (&slots[self.from as usize], &slots[Slot::Style as usize]);
        let spans = self.rates[0].spans(lengths).zip(self.rates[1].spans(lengths));
        match &self.kind {
            Kind::Conv(Convolve { layer, padding, stride, leak, plus, unfolds }) => {
                let span = |(valid, own): (Range<usize>, Range<usize>)| {
                    let first = valid.start.cast_signed() - padding.cast_signed();
                    ConvSpan { first, rows: own.len(), valid, skip: own.start }
                };
                let (mut spans, is_in_place) = (Vec::from_iter(spans.map(span)), *plus == Some(self.to));
                let skip = plus.filter(|_| !is_in_place).map(|slot| &slots[slot as usize]);
                let shape = Conv { spans: &[], stride: *stride, dilation: layer.dilation, leak: *leak };
                if parts == 1 {
                    let merge = Merge { accumulate: is_in_place, skip };
                    b.conv(x, &layer.matrix, &Conv { spans: &spans, ..shape }, &mut out, merge);
                    out.reshape(out.cols() / unfolds);
                } else {
                    let (total, [piece, ..]) = (spans[0].rows, scratch);
                    let rows = total * part / parts..total * (part + 1) / parts;
                    spans[0].first += (rows.start * stride).cast_signed();
                    (spans[0].rows, spans[0].skip) = (rows.len(), rows.start);
                    let merge = Merge { accumulate: false, skip: if is_in_place { Some(&out) } else { skip } };
                    b.conv(x, &layer.matrix, &Conv { spans: &spans, ..shape }, piece, merge);
                    if (out.rows(), out.cols()) != (total, piece.cols()) {
                        b.write(&vec![0.0; total * piece.cols()], piece.cols(), &mut out);
                    }
                    b.write_indices(&Vec::from_iter(rows.map(|row| row as u32)), indices);
                    b.scatter(piece, indices, &mut out);
                }
            }
            Kind::Norm(norm) => b.norm(x, norm, Activation::None, &mut out, false),
            Kind::Modulate { affine, epsilon, leak, waves } => {
                b.linear(styles, affine, &mut scratch[0], Merge::SET);
                let (lengths, waves) = (&Vec::from_iter(spans.map(|(own, _)| own.len())), waves.as_ref());
                b.modulate(
                    x,
                    &Modulation { lengths, affine: &scratch[0], epsilon: *epsilon, leak: *leak, waves },
                    &mut out,
                );
            }
            Kind::Attend(shape) => {
                attention.lay_out(b, *shape, lengths);
                attention.attend(b, *shape, &mut slots[self.from as usize], None, &mut out);
            }
            Kind::Lstm(lstm) => lstm.apply(b, [x, styles], lengths, &mut out, (scratch, indices)),
            Kind::Double(filters) => {
                // Rows count from one here. An even row takes the middle tap, and an odd one those to either side.
                let taps = spans.flat_map(|(Range { start, end }, _)| {
                    (start + 1..=end).flat_map(move |row| [0, row, 0, if row < end { row + 1 } else { 0 }, 0, row])
                });
                b.write_indices(&Vec::from_iter(taps.map(|row| row as u32)), indices);
                b.depthwise(x, filters, indices, &mut out);
            }
            &Kind::Add { skipped, reflects } => {
                let rows = spans.flat_map(|(from, to)| {
                    (0..to.len()).map(move |row| (from.start + skipped + row.abs_diff(reflects.into())) as u32)
                });
                b.write_indices(&Vec::from_iter(rows), indices);
                b.gather(x, indices, &mut out, true);
            }
        }
        *w.slot(self.to) = out;
    }
}
