//! A layer's experts on a GPU, and the launches of `kernels/experts.cu`.

use super::launch::{Grid, arguments};
use super::matrix::{Format, Matrix};
use super::memory::Buffer;
use super::product::{Multiplier, Product, Routes};
use super::stream::Stream;
use super::tensor::Tensor;
use super::tiling::Rows;
use crate::compute::{MAX_EXPERTS, Mixture, QUANT_BLOCK, Routing};

/// One after another in the buffer of a single matrix. Apart, each would be rounded up to the driver's large pages.
pub struct Experts {
    all: Matrix,
    count: usize,
}

impl Experts {
    pub(super) fn join(stream: &mut Stream, matrices: Vec<Matrix>) -> Self {
        let (form, count) = (matrices[0].form, matrices.len());
        assert!(count <= MAX_EXPERTS && form.taps == 1 && form.inputs.is_multiple_of(QUANT_BLOCK));
        assert!(matrices.iter().all(|own| own.form == form));
        Self { all: Matrix { buffer: stream.concatenate(matrices.iter().map(|own| &own.buffer)), form }, count }
    }
}

/// Its buffers are scratch memory within one mixture.
#[derive(Default)]
pub struct Mixer {
    slots: Buffer,
    groups: Buffer,
    shares: Buffer,
    hidden: Buffer,
    results: Buffer,
}

impl Mixer {
    pub fn mix(
        &mut self,
        (stream, multiplier): (&mut Stream, &mut Multiplier),
        [x, scores]: [&Tensor; 2],
        Mixture { up, down, routing }: &Mixture<Experts>,
        out: &mut Tensor,
    ) {
        let (Routing { experts, shared, chosen, renormalises }, cols) = (*routing, down.all.form.cols);
        assert!((scores.rows, scores.cols) == (x.rows, routing.scores()) && (1..=experts).contains(&chosen));
        assert!(up.count == experts + shared && down.count == up.count);
        assert!(x.cols == up.all.form.inputs && up.all.form.cols == down.all.form.inputs);
        let count = out.prepare(stream, x.rows, cols, true).min(x.padded_rows(stream)).min(scores.padded_rows(stream));
        let (per_row, slot_count) = (chosen + shared, count * (chosen + shared));
        if slot_count == 0 {
            return;
        }
        // The groups are made once, so one tile serves both layers. Only that of true f32 takes every format.
        let rows = Rows::Routed(slot_count, up.count);
        let tile = multiplier.tiler.tile(rows, &if down.all.form.format == Format::F32 { down } else { up }.all.form);
        let size = tile.rows;
        let Self { slots, groups, shares, hidden, results } = self;
        for (buffer, words) in [
            (&mut *slots, up.count * count),
            (&mut *groups, rows.groups(size)),
            (&mut *shares, slot_count),
            (&mut *hidden, slot_count * up.all.form.cols),
            (&mut *results, slot_count * cols),
        ] {
            stream.reserve(buffer, words * size_of::<u32>());
        }
        let (Self { slots, groups, shares, hidden, results }, [_, tally]) = (&*self, stream.counters());
        let routing =
            arguments![&scores.buffer, experts, shared, chosen, renormalises, size, tally, groups, slots, shares];
        let layers = [(&x.buffer, per_row, up, hidden), (hidden, 1, down, results)];
        let sum = arguments![results, shares, per_row, cols, &out.buffer, tally, up.count];
        // SAFETY: the shapes have been checked, the scratch has room for every slot, and routing names only experts
        // that exist, whatever the scores.
        unsafe {
            stream.launch("route_rows", Grid::block_per_row(count), routing);
            for (x, slots_per_row, layer, out) in layers {
                let routes = Routes { tally, groups: groups.into(), slots: slots.into(), slots_per_row, rows: count };
                let product = Product {
                    x,
                    input_rows: slot_count / slots_per_row,
                    norm: None,
                    matrix: &layer.all,
                    rows,
                    tile,
                    conv: None,
                    routes: Some(routes),
                    out,
                    skip: None,
                    accumulate: false,
                };
                multiplier.launch(stream, &product);
            }
            stream.launch("add_slots", Grid::thread_per_column(count, cols), sum);
        }
    }
}
