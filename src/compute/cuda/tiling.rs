//! Which kernel multiplies a product of some shape, and among how many blocks its inputs are split.

use std::fmt;

use super::matrix::{Form, Format, TILE};
use crate::compute::QUANT_BLOCK;

/// Up to this many rows, a product is bound by reading the weights.
const GEMV_ROWS: usize = 32;
/// A split is worth making for this many blocks of inputs. A GEMV that would leave processors idle makes smaller ones.
const SPLIT_DEPTH: usize = 4;
/// A GEMM's parts are large, and one block adds them all.
const MAX_GEMM_SPLITS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Gemv,
    Gemm,
    Wgmma,
}

/// The kernels whose blocks have one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub family: Family,
    pub rows: usize,
    pub cols: usize,
    /// How many of its blocks keep a processor busy.
    per_processor: usize,
    /// By format.
    kernels: &'static [&'static str],
}

macro_rules! tile {
    ($family:ident $prefix:literal, $rows:literal by $cols:literal, $per_processor:literal, $($format:literal)*) => {
        Tile {
            family: Family::$family,
            rows: $rows,
            cols: $cols,
            per_processor: $per_processor,
            kernels: &[$(concat!($prefix, "_", $format, "_", $rows, "x", $cols)),*],
        }
    };
}

const GEMV: Tile = tile!(Gemv "gemv", 8 by 64, 4, "int8" "f16" "bf16");
const LARGE_GEMV: Tile = tile!(Gemv "gemv", 32 by 128, 2, "int8" "f16" "bf16");
const GEMM: Tile = tile!(Gemm "gemm", 64 by 64, 2, "int8" "f16" "bf16" "f32");
const LARGE_GEMM: Tile = tile!(Gemm "gemm", 128 by 128, 1, "int8" "f16" "bf16");
const WGMMA: Tile = tile!(Wgmma "wgmma", 128 by 128, 1, "int8" "f16" "bf16");
const LARGE_WGMMA: Tile = tile!(Wgmma "wgmma", 128 by 256, 1, "int8" "f16" "bf16");

impl Tile {
    pub const ALL: [Self; 6] = [GEMV, LARGE_GEMV, GEMM, LARGE_GEMM, WGMMA, LARGE_WGMMA];

    pub(super) fn kernel(&self, format: Format) -> &'static str {
        self.kernels[format as usize]
    }

    pub(super) fn threads(&self) -> usize {
        2 * self.cols
    }

    /// The size of `GemmShared` in `kernels/gemm.cu`.
    pub(super) fn shared_bytes(&self, format: Format) -> usize {
        let stages = match self.family {
            Family::Gemv => return 0,
            Family::Gemm => 3,
            Family::Wgmma => 4,
        };
        let stage = self.rows * 128 + self.cols * (format.run_bytes() + size_of::<u16>());
        (stages * stage).max(self.part_bytes() + 3 * self.rows * size_of::<u32>() + 16)
    }

    /// Of one split's sums.
    pub(super) fn part_bytes(&self) -> usize {
        self.rows * (self.cols + 4) * size_of::<f32>()
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} x {}", format!("{:?}", self.family).to_uppercase(), self.rows, self.cols)
    }
}

/// The rows of a product.
#[derive(Clone, Copy)]
pub enum Rows {
    /// Each is read as it stands, so a GEMV can take them.
    Plain(usize),
    Convolved(usize),
    /// Slots, among this many experts.
    Routed(usize, usize),
}

impl Rows {
    /// That meet one matrix, on average.
    fn each(self) -> usize {
        match self {
            Self::Plain(rows) | Self::Convolved(rows) => rows,
            Self::Routed(slots, experts) => slots.div_ceil(experts),
        }
    }

    /// The most groups of `size` that they can fall in. Only an expert's last group can be short.
    pub fn groups(self, size: usize) -> usize {
        match self {
            Self::Plain(rows) | Self::Convolved(rows) => rows.div_ceil(size),
            Self::Routed(slots, experts) => slots.min(experts + slots / size),
        }
    }
}

/// Chooses for one GPU.
#[derive(Clone, Copy)]
pub struct Tiler {
    pub processors: usize,
    pub has_wgmma: bool,
    /// For checking a kernel: it is taken wherever it can be, with this many splits.
    pub forced: Option<(Tile, usize)>,
}

impl Tiler {
    pub fn tile(&self, rows: Rows, form: &Form) -> Tile {
        let is_direct = !matches!(rows, Rows::Convolved(_)) && form.inputs.is_multiple_of(QUANT_BLOCK);
        let blocks = |tile: Tile| grid(tile, rows, form).iter().product::<usize>();
        // Large tiles reuse more, but only pay if there are enough to fill the GPU, perhaps once they are split.
        let fills = |tile: Tile, splits: usize| blocks(tile) * splits.max(1) >= self.processors;
        let waves = |tile: Tile| blocks(tile).div_ceil(self.processors);
        let (outputs, depth) = (form.tiles * TILE, form.taps * form.blocks());
        match self.forced {
            _ if form.format == Format::F32 => GEMM,
            Some((tile, _)) if is_direct || tile.family != Family::Gemv => tile,
            _ if is_direct && rows.each() <= GEMV_ROWS => {
                if rows.each() > GEMV.rows && fills(LARGE_GEMV, depth / 2) {
                    LARGE_GEMV
                } else {
                    GEMV
                }
            }
            _ if rows.each().min(outputs) <= GEMM.rows => GEMM,
            _ if self.has_wgmma && fills(LARGE_WGMMA, 1) && 2 * waves(LARGE_WGMMA) <= waves(WGMMA) => LARGE_WGMMA,
            _ if self.has_wgmma && fills(WGMMA, (depth / SPLIT_DEPTH).min(SPLIT_DEPTH)) => WGMMA,
            _ if fills(LARGE_GEMM, 1) => LARGE_GEMM,
            _ => GEMM,
        }
    }

    /// Groups of rows, groups of outputs, and splits.
    pub fn grid(&self, tile: Tile, rows: Rows, form: &Form) -> [usize; 3] {
        let ([down, across], depth) = (grid(tile, rows, form), form.taps * form.blocks());
        let blocks = (down * across).max(1);
        let useful = (tile.per_processor * self.processors / blocks).min(depth / SPLIT_DEPTH);
        let splits = match (self.forced, tile.family) {
            (Some((_, splits)), _) => splits,
            (None, Family::Gemv) => useful.max(self.processors.div_ceil(blocks)),
            (None, _) => useful.min(MAX_GEMM_SPLITS),
        };
        [down, across, splits.min(depth).max(1)]
    }
}

fn grid(tile: Tile, rows: Rows, form: &Form) -> [usize; 2] {
    [rows.groups(tile.rows), (form.tiles * TILE).div_ceil(tile.cols)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::Activation;

    const H100: Tiler = Tiler { processors: 132, has_wgmma: true, forced: None };

    fn plan(tiler: Tiler, rows: Rows, format: Format, [inputs, cols]: [usize; 2]) -> (Tile, usize) {
        let form = Form { format, inputs, taps: 1, cols, tiles: cols.div_ceil(TILE), activation: Activation::None };
        let tile = tiler.tile(rows, &form);
        (tile, tiler.grid(tile, rows, &form).iter().product())
    }

    /// The default thinker's narrowest matrix is 960 by 960, and Qwen3-Omni's is 1,024 by 1,024, routers aside.
    #[test]
    fn every_decode_gemv_from_768_by_768_fills_an_h100() {
        let sides = || (768..4096).step_by(64).chain([6144, 9728, 19_456, 49_280, 151_936]);
        for (shape, rows) in sides().flat_map(|a| sides().map(move |b| [a, b])).zip((1..=32).cycle()) {
            for (format, rows) in [(Format::Int8, 1), (Format::Int8, rows), (Format::F16, rows)] {
                let (tile, blocks) = plan(H100, Rows::Plain(rows), format, shape);
                assert!(tile.family == Family::Gemv && blocks >= 132, "{rows} rows of {shape:?}: {blocks} blocks");
            }
        }
    }

    /// Those of Qwen3-Omni's thinker and talker. One row takes eight, so each group is at work.
    #[test]
    fn one_rows_experts_fill_an_h100() {
        for shape in [[2048, 1536], [768, 2048], [1024, 768], [384, 1024]] {
            let (tile, blocks) = plan(H100, Rows::Routed(8, 128), Format::Int8, shape);
            assert!(tile == GEMV && blocks >= 132, "{shape:?}: {blocks} blocks");
        }
    }

    #[test]
    fn tiles_grow_with_the_rows() {
        let tile = |tiler, rows| plan(tiler, rows, Format::Int8, [2560, 6144]).0;
        let dense = [1, 32, 64, 256, 2048].map(Rows::Plain);
        assert_eq!(dense.map(|rows| tile(H100, rows)), [GEMV, LARGE_GEMV, GEMM, WGMMA, LARGE_WGMMA]);
        assert_eq!(dense.map(|rows| tile(Tiler { has_wgmma: false, ..H100 }, rows))[3..], [GEMM, LARGE_GEMM]);
        let routed = [32, 512, 1024, 4096].map(|rows| Rows::Routed(8 * rows, 128));
        assert_eq!(routed.map(|rows| tile(H100, rows)), [GEMV, LARGE_GEMV, GEMM, LARGE_WGMMA]);
    }
}
