//! Weights, packed into panels of [`PANEL`] outputs.

use super::int8::WeightBlock;
use super::memory::{Arena, Block};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, dispatch};
use super::tile::PANEL;
use crate::compute::host::HostTensor;
use crate::compute::{Activation, Precision, QUANT_BLOCK, Weights};

pub struct Matrix {
    pub(super) panels: Panels,
    /// For each panel.
    pub(super) bias: Vec<[[f32; LANES]; 2]>,
    pub(super) inputs: usize,
    pub(super) taps: usize,
    /// The output's width, after any gate.
    pub(super) cols: usize,
    pub(super) activation: Activation,
    /// The set that it was packed for.
    pub(super) isa: Isa,
}

pub(super) enum Panels {
    /// By panel, tap and block of inputs.
    Int8(Block<WeightBlock>),
    /// By panel, tap, input and column.
    F32(Block<f32>),
}

impl Matrix {
    pub(super) fn pack<T: Default>(
        isa: Isa,
        pool: &mut Pool<T>,
        arena: &mut Arena,
        weights: &Weights,
        precision: Precision,
    ) -> Self {
        let Weights { inputs, taps, activation, .. } = *weights;
        let gated = activation.is_gated();
        let cols = weights.outputs() / if gated { 2 } else { 1 };
        let count = cols.div_ceil(if gated { LANES } else { PANEL });
        // Each column of a panel, and the output that it computes. A gate sits beside the value that it scales.
        let columns = |panel: usize| {
            (0..PANEL).filter_map(move |col| {
                let (half, at) =
                    if gated { (col / LANES, panel * LANES + col % LANES) } else { (0, panel * PANEL + col) };
                (at < cols).then_some((col, half * cols + at))
            })
        };
        let filter = |output: usize| &weights.values[output * taps * inputs..][..taps * inputs];

        let mut bias = vec![[[0.0; LANES]; 2]; count];
        if let Some(values) = &weights.bias {
            for (panel, bias) in bias.iter_mut().enumerate() {
                columns(panel).for_each(|(col, output)| bias.as_flattened_mut()[col] = values[output]);
            }
        }
        let panels = match precision {
            Precision::Int8 => {
                let len = taps * inputs.div_ceil(QUANT_BLOCK);
                let mut blocks = arena.allocate::<WeightBlock>(count * len);
                let parts = Disjoint::new(&mut blocks);
                pool.run(count, &|panel, _| {
                    // SAFETY: each task packs its own panel.
                    let blocks = unsafe { parts.part(panel * len, len) };
                    for (col, output) in columns(panel) {
                        let runs = filter(output).chunks(inputs).flat_map(|tap| tap.chunks(QUANT_BLOCK));
                        dispatch!(isa, s => for (block, run) in blocks.iter_mut().zip(runs) {
                            block.set_column(s, col, run);
                        });
                    }
                });
                Panels::Int8(blocks)
            }
            Precision::F32 => {
                let len = taps * inputs * PANEL;
                let mut values = arena.allocate::<f32>(count * len);
                let parts = Disjoint::new(&mut values);
                pool.run(count, &|panel, _| {
                    // SAFETY: each task packs its own panel.
                    let rows = unsafe { parts.part(panel * len, len) }.as_chunks_mut::<PANEL>().0;
                    for (col, output) in columns(panel) {
                        rows.iter_mut().zip(filter(output)).for_each(|(row, &weight)| row[col] = weight);
                    }
                });
                Panels::F32(values)
            }
        };
        Self { panels, bias, inputs, taps, cols, activation, isa }
    }

    pub(super) fn embed(&self, rows: &[u32], out: &mut HostTensor) {
        assert!(self.taps == 1 && !self.activation.is_gated());
        out.resize(rows.len(), self.inputs);
        for (&row, out) in rows.iter().zip(out.chunks_mut(self.inputs)) {
            assert!((row as usize) < self.cols, "token {row} is outside the vocabulary");
            let (panel, col) = (row as usize / PANEL, row as usize % PANEL);
            match &self.panels {
                Panels::Int8(blocks) => {
                    let blocks = &blocks[panel * self.inputs.div_ceil(QUANT_BLOCK)..];
                    for (block, out) in blocks.iter().zip(out.chunks_mut(QUANT_BLOCK)) {
                        dispatch!(self.isa, s => block.get_column(s, col, out));
                    }
                }
                Panels::F32(values) => {
                    let column = values[panel * self.inputs * PANEL + col..].iter().step_by(PANEL);
                    out.iter_mut().zip(column).for_each(|(out, &weight)| *out = weight);
                }
            }
        }
    }
}
