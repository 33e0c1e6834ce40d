//! Weights, packed into panels of [`PANEL`] outputs.

use super::int8::WeightBlock;
use super::int16::{PanelPairs, round_scaled, step_of};
use super::memory::{Arena, Block};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, LANES, Simd, dispatch};
use super::tile::{PANEL, Prefetch};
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
    /// By panel, tap and pair of inputs, with a step for each column.
    Int16(Block<PanelPairs>, Vec<[[f32; LANES]; 2]>),
    /// By panel, tap, input and column.
    F32(Block<f32>),
    /// A lone output in f32, which would leave a panel all but empty. By tap and vector of inputs.
    Column(Block<[f32; LANES]>),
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
            _ if weights.outputs() == 1 => {
                let mut vectors = arena.allocate::<[f32; LANES]>(taps * inputs.div_ceil(LANES));
                for (padded, tap) in vectors.chunks_mut(inputs.div_ceil(LANES)).zip(weights.values.chunks(inputs)) {
                    padded.as_flattened_mut()[..inputs].copy_from_slice(tap);
                }
                Panels::Column(vectors)
            }
            Precision::Int16 => {
                let (pairs_in_tap, mut steps) = (inputs.div_ceil(2), vec![[[0.0; LANES]; 2]; count]);
                let len = taps * pairs_in_tap;
                let mut pairs = arena.allocate::<PanelPairs>(count * len);
                let parts = (Disjoint::new(&mut pairs), Disjoint::new(&mut steps));
                pool.run(count, &|panel, _| {
                    // SAFETY: each task packs its own panel.
                    let (pairs, steps) = unsafe { (parts.0.part(panel * len, len), &mut parts.1.part(panel, 1)[0]) };
                    for (col, output) in columns(panel) {
                        steps.as_flattened_mut()[col] =
                            dispatch!(isa, s => set_int16_column(s, filter(output), inputs, col, pairs));
                    }
                });
                Panels::Int16(pairs, steps)
            }
            Precision::F32 | Precision::Bf16 | Precision::TrueF32 => {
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

    /// Fetches a panel while `tiles` tiles are multiplied by another.
    #[inline(always)]
    pub(super) fn prefetch(&self, panel: usize, tiles: usize) -> Prefetch {
        match &self.panels {
            Panels::Int8(all) => {
                let len = self.taps * self.inputs.div_ceil(QUANT_BLOCK);
                Prefetch::new(&all[panel * len..][..len], tiles * len * QUANT_BLOCK / 4)
            }
            Panels::Int16(all, _) => {
                let len = self.taps * self.inputs.div_ceil(2);
                Prefetch::new(&all[panel * len..][..len], tiles * len)
            }
            Panels::F32(all) => {
                let len = self.taps * self.inputs;
                Prefetch::new(&all[panel * len * PANEL..][..len * PANEL], tiles * len)
            }
            Panels::Column(all) => Prefetch::new(all, tiles),
        }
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
                Panels::Int16(pairs, steps) => {
                    let (pairs, step) = (&pairs[panel * self.inputs.div_ceil(2)..], steps[panel].as_flattened()[col]);
                    let column = pairs.iter().flat_map(|pairs| pairs.as_flattened()[col]);
                    out.iter_mut().zip(column).for_each(|(out, weight)| *out = f32::from(weight) * step);
                }
                Panels::Column(vectors) => out.copy_from_slice(&vectors.as_flattened()[..self.inputs]),
                Panels::F32(values) => {
                    let column = values[panel * self.inputs * PANEL + col..].iter().step_by(PANEL);
                    out.iter_mut().zip(column).for_each(|(out, &weight)| *out = weight);
                }
            }
        }
    }
}

/// Rounds one output's taps into a column of its panel, and gives their step.
#[inline(always)]
fn set_int16_column<S: Simd>(s: S, filter: &[f32], inputs: usize, col: usize, panel: &mut [PanelPairs]) -> f32 {
    let mut step = 0.0;
    for tap in filter.chunks(inputs) {
        step = step_of(s, tap).max(step);
    }
    for (tap, pairs) in filter.chunks(inputs).zip(panel.chunks_mut(inputs.div_ceil(2))) {
        for (run, pairs) in tap.chunks(LANES).zip(pairs.chunks_mut(LANES / 2)) {
            let mut rounded = [[0; LANES]];
            round_scaled(s, run, 1.0, 1.0 / step, &mut rounded);
            for (columns, pair) in pairs.iter_mut().zip(rounded[0].as_chunks().0) {
                columns.as_flattened_mut()[col] = *pair;
            }
        }
    }
    step
}
