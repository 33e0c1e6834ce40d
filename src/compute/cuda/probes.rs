//! Checks of a GPU's instructions and kernels, and the host's side of `kernels/probes.cu`.

use std::sync::Arc;

use half::f16;

use super::launch::{Grid, arguments};
use super::memory::Buffer;
use super::tiling::{Family, Tile};
use super::{Cuda, Gpu};
use crate::compute::twins::{distance, tiled_product};
use crate::compute::{Backend, Instrument, Peaks, Precision};

/// Whether `wgmma` gives what `mma.sync` does. A GPU on which it does not is slower, and not wrong.
pub fn wgmma_is_right(gpu: &Arc<Gpu>) -> bool {
    let Ok(mut cuda) = Cuda::with(Arc::clone(gpu), false, false) else { return false };
    let [expected, found] = [Family::Gemm, Family::Wgmma].map(|family| {
        cuda.force_tile(Tile::ALL.into_iter().find(|tile| tile.family == family).map(|tile| (tile, 1)));
        tiled_product(&mut cuda, &mut fastrand::Rng::with_seed(1), [128, 128], Precision::Int8)
    });
    let (has_run, agrees) = (cuda.synchronize().is_ok(), distance(&found, &expected) < Cuda::TOLERANCE);
    if has_run && !agrees {
        tracing::warn!("wgmma gave a wrong result on GPU {}, so long prompts will be slower", gpu.card.ordinal);
    }
    has_run && agrees
}

impl Cuda {
    /// From now on no buffer is larger than it has to be, or used twice.
    pub fn allocate_exactly(&mut self, is_exact: bool) {
        self.stream.is_exact = is_exact;
    }

    /// The sizes of block that its products can have.
    pub fn tiles(&self) -> Vec<Tile> {
        Tile::ALL.into_iter().filter(|tile| tile.family != Family::Wgmma || self.gpu().is_sm_90).collect()
    }

    /// From now on every product that can has this one of [`Self::tiles`], and this many splits of its inputs.
    pub fn force_tile(&mut self, choice: Option<(Tile, usize)>) {
        self.multiplier.tiler.forced = choice;
    }

    /// Each wrapper of inline PTX by name, and whether it did exactly what the kernels take it to do.
    pub fn check_wrappers(&mut self) -> Vec<(&'static str, bool)> {
        // Small whole numbers, which no format rounds. No two rows or columns are alike.
        let at = |row: usize, col: usize| ((row * row + 3 * col + row * col * col) % 23) as f32 - 11.0;
        let copied = |row, col| if row < 15 { at(row, col) } else { 0.0 };
        let product = |row, col| (0..16).map(|k| at(row, k) * at(col, k)).sum();
        let expected: [(_, &dyn Fn(usize, usize) -> f32); 11] = [
            ("cvt.f16", &at),
            ("sub, mul.f16x2", &|row, col| (at(row, col) - 1.0) * 2.0),
            ("ld.global.nc", &at),
            ("cp.async", &copied),
            ("ldmatrix", &copied),
            ("ldmatrix.trans", &|row, col| copied(col, row)),
            ("mma.f16", &product),
            ("cvt, mma.tf32", &product),
            ("cvt, mma.bf16", &product),
            ("redux", &|row, _| (0..32).map(|i| at(row / 2 * 2 + i / 16, i % 16) + 16.0).fold(0.0, f32::max)),
            ("atom.inc", &|_, col| (col % 4) as f32),
        ];
        let matrix = |value: &dyn Fn(usize, usize) -> f32| {
            (0..256).map(|index| value(index / 16, index % 16)).collect::<Vec<_>>()
        };
        let halves = matrix(&at).into_iter().map(|value| u32::from(f16::from_f32(value).to_bits()));
        let halves: Vec<u32> = Vec::from_iter(halves).chunks(2).map(|pair| pair[0] | pair[1] << 16).collect();
        let (floats, packed) = (self.tensor(&matrix(&at), 16), self.stream.allocate(512, true));
        let (out, mut found) = (self.tensor(&[f32::NAN; 11 * 256], 256), Vec::new());
        self.stream.upload(&halves, &packed, 0);
        let arguments = arguments![&floats.buffer, &packed, self.stream.counters()[0], &out.buffer];
        // SAFETY: it reads 256 values of each input, and writes eleven times as many. The counter ends at zero.
        unsafe { self.stream.launch("probe_wrappers", Grid::of(1, 32), arguments) };
        self.read(&out, &mut found);
        expected
            .into_iter()
            .zip(found.chunks(256))
            .map(|((name, value), found)| (name, found == matrix(value)))
            .collect()
    }
}

impl Instrument for Cuda {
    /// Both operands of a product keep eleven bits.
    const TOLERANCE: f32 = 4e-3;
    const ROUNDS_INPUTS: bool = false;
    const FULL_PRECISION: (&str, usize) = ("f16", 2);

    #[cfg(any(test, fuzzing))]
    fn driver_calls(&self) -> Option<crate::compute::DriverCalls> {
        Some(self.stream.calls())
    }

    fn breadth(&self) -> usize {
        self.gpu().card.processors
    }
}

impl Peaks for Cuda {
    type Stock = Buffer;

    fn stock(&mut self, bytes: usize) -> Buffer {
        self.stream.allocate(bytes, true)
    }

    /// Copies one half onto the other, which reads and writes.
    fn move_bytes(&mut self, stock: &Buffer) {
        self.stream.copy_within(stock, 0, stock.bytes / 2, stock.bytes / 2);
    }

    fn multiply_flat_out(&mut self, rounds: usize) -> f64 {
        let blocks = 4 * self.gpu().card.processors;
        self.stream.reserve(&mut self.moments, blocks * 256 * size_of::<f32>());
        // SAFETY: each thread writes one float.
        unsafe { self.stream.launch("probe_peak", Grid::of(blocks, 256), arguments![rounds, &self.moments]) };
        // Eight warps, each with eight products of 16 by 8 by 16 in a round.
        (blocks * 8 * rounds * 8) as f64 * 4096.0
    }
}
