//! Weights on a GPU, in the tiles that `kernels/common.cuh` describes, and the launches that multiply them.

use half::f16;

use super::launch::{Grid, arguments};
use super::memory::Buffer;
use super::stream::{Plain, Stream};
use super::{Cuda, ROW_THREADS, Tensor};
use crate::compute::{Activation, Conv, ConvSpan, Merge, Norm, Precision, QUANT_BLOCK, Weights};

const TILE: usize = 16;
/// Up to this many rows, a product is bound by reading the weights.
const GEMV_ROWS: usize = 32;
const GEMM_STAGES: usize = 3;

pub struct Matrix {
    pub(super) weights: Buffer,
    /// `None` for weights in f16.
    pub(super) steps: Option<Buffer>,
    pub(super) bias: Buffer,
    pub(super) inputs: usize,
    pub(super) taps: usize,
    /// The output's width, after any gate.
    pub(super) cols: usize,
    pub(super) tiles: usize,
    pub(super) activation: Activation,
}

impl Matrix {
    /// Full precision is f16 here.
    pub(super) fn pack(stream: &mut Stream, weights: &Weights, precision: Precision) -> Self {
        let Weights { inputs, taps, activation, .. } = *weights;
        let parts = if activation.is_gated() { 2 } else { 1 };
        let (cols, width, blocks) = (weights.outputs() / parts, TILE / parts, inputs.div_ceil(QUANT_BLOCK));
        let tiles = cols.div_ceil(width);
        let output = |tile: usize, place: usize| {
            let col = tile * width + place % width;
            (col < cols).then_some(place / width * cols + col)
        };
        // Each output's share of each block, in the order that they are stored. Padding is empty.
        let runs = (0..tiles * taps * blocks * TILE).map(|index| {
            let (depth, tile) = (index / TILE % (taps * blocks), index / TILE / (taps * blocks));
            let tap = |output: usize| &weights.values[(output * taps + depth / blocks) * inputs..][..inputs];
            output(tile, index % TILE)
                .and_then(|output| tap(output).chunks(QUANT_BLOCK).nth(depth % blocks))
                .unwrap_or_default()
        });
        let bias = |index: usize| Some(weights.bias.as_ref()?[output(index / TILE, index % TILE)?]);
        let bias: Vec<f32> = (0..tiles * TILE).map(|index| bias(index).unwrap_or(0.0)).collect();

        let (packed, steps) = match precision {
            Precision::Int8 => {
                let (mut bytes, mut steps) = (vec![128; runs.len() * QUANT_BLOCK], Vec::with_capacity(runs.len()));
                for (run, bytes) in runs.zip(bytes.chunks_mut(QUANT_BLOCK)) {
                    let step = f16::from_f32(run.iter().fold(0.0, |top, value| value.abs().max(top)) / 127.0);
                    let inverse = if step.to_f32() > f32::MIN_POSITIVE { step.to_f32().recip() } else { 0.0 };
                    let byte = |value: f32| ((value * inverse).round_ties_even().clamp(-127.0, 127.0) + 128.0) as u8;
                    bytes.iter_mut().zip(run).for_each(|(out, value)| *out = byte(*value));
                    steps.push(step.to_bits());
                }
                (keep(stream, &bytes), Some(keep(stream, &steps)))
            }
            Precision::Int16 | Precision::F32 => {
                let mut halves = vec![0; runs.len() * QUANT_BLOCK];
                let half = |value: f32| f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into())).to_bits();
                for (run, halves) in runs.zip(halves.chunks_mut(QUANT_BLOCK)) {
                    halves.iter_mut().zip(run).for_each(|(out, value)| *out = half(*value));
                }
                (keep(stream, &halves), None)
            }
        };
        Self { weights: packed, steps, bias: keep(stream, &bias), inputs, taps, cols, tiles, activation }
    }
}

fn keep<T: Plain>(stream: &mut Stream, values: &[T]) -> Buffer {
    let buffer = stream.allocate(size_of_val(values), true);
    stream.load(values, &buffer);
    buffer
}

impl Cuda {
    /// Whether a product of this many rows goes straight from `x`, with no staging.
    pub(super) fn is_narrow(&self, rows: usize, matrix: &Matrix) -> bool {
        rows <= GEMV_ROWS && matrix.taps == 1 && matrix.inputs.is_multiple_of(QUANT_BLOCK)
    }

    /// Uploads the table `ConvSpan` of `kernels/rows.cu`, and gives its length and the number of rows to stage.
    fn write_spans(&mut self, x: &Tensor, conv: &Conv, taps: usize) -> (usize, usize) {
        let (mut count, mut staged) = (0, 0);
        self.words.clear();
        for (span, first_out) in conv.placed() {
            let ConvSpan { first, rows, ref valid, skip } = *span;
            let words = [staged, first_out, first.cast_unsigned(), rows, valid.start, valid.end.min(x.rows), skip];
            self.words
                .extend(words.map(|word| i32::try_from(word.cast_signed()).expect("a row fits in an int") as u32));
            (count, staged) = (count + 1, staged + conv.extent(rows, taps));
        }
        self.upload_table();
        self.stream.reserve(&mut self.sources, 2 * conv.rows() * size_of::<u32>());
        (count, staged)
    }

    /// A narrow product takes only an RMS `norm`.
    pub(super) fn multiply(
        &mut self,
        (x, norm): (&Tensor, Option<&Norm<Tensor>>),
        matrix: &Matrix,
        conv: &Conv,
        out: &mut Tensor,
        merge: Merge<Tensor>,
    ) {
        // Each row of the output comes from the same row of the input and of the skip, so no table is needed.
        let is_plain = (matrix.taps, conv.stride, conv.leak, conv.rows()) == (1, 1, 1.0, x.rows)
            && conv.placed().all(|(span, first)| *span == ConvSpan::same(first..first + span.rows, 1, 1));
        assert!(x.cols == matrix.inputs && (is_plain || !self.stream.is_recording));
        assert!(norm.is_none_or(|norm| norm.fits(x.cols)));
        let rows = self.prepare(out, conv.rows(), matrix.cols, merge.accumulate);
        assert!(!is_plain || rows == self.rows_of(x));
        let skip = merge.skip.map(|skip| {
            assert!(skip.cols == matrix.cols && conv.placed().all(|(span, _)| span.skip + span.rows <= skip.rows));
            assert!(!is_plain || rows <= self.rows_of(skip));
            &skip.buffer
        });
        if rows == 0 {
            return;
        }
        let (blocks, is_int8) = (matrix.inputs.div_ceil(QUANT_BLOCK), matrix.steps.is_some());
        let (weight, epsilon) = (norm.map(|norm| &norm.weight.buffer), norm.map_or(0.0, |norm| norm.epsilon));
        let (steps, activation) = (matrix.steps.as_ref(), matrix.activation as usize);

        if is_plain && self.is_narrow(rows, matrix) {
            let arguments = arguments![
                &x.buffer,
                weight,
                epsilon,
                &matrix.weights,
                steps,
                blocks,
                &out.buffer,
                &matrix.bias,
                skip,
                rows,
                matrix.cols,
                activation,
                merge.accumulate
            ];
            let grid = Grid::of(matrix.tiles * rows.div_ceil(8), 128);
            // SAFETY: every operand has the rows and columns that are passed, as checked above.
            return unsafe { self.stream.launch(if is_int8 { "gemv_int8" } else { "gemv_half" }, grid, arguments) };
        }

        let (span_count, staged_rows) = if is_plain { (0, rows) } else { self.write_spans(x, conv, matrix.taps) };
        let (spans, sources) = (!is_plain).then_some((&self.table, &self.sources)).unzip();
        self.stream.reserve(&mut self.staged, staged_rows * blocks * QUANT_BLOCK * size_of::<f16>());
        self.stream.reserve(&mut self.small, staged_rows * size_of::<f32>());
        // A norm bounds its own output. Taps mix rows, which therefore cannot have scales of their own.
        let scales = (norm.is_none() && matrix.taps == 1).then_some(&self.small);
        let bias = norm.and_then(|norm| norm.bias.as_ref()).map(|bias| &bias.buffer);
        let staging = arguments![
            &x.buffer,
            x.cols,
            spans,
            span_count,
            conv.stride,
            sources,
            conv.leak,
            weight,
            bias,
            epsilon,
            is_int8,
            &self.staged,
            scales,
            staged_rows
        ];
        // Large tiles reuse more, but only pay if there are enough to fill the GPU.
        let tiles = |side: usize| [rows.div_ceil(side), (matrix.tiles * TILE).div_ceil(side), 1];
        let is_large =
            rows.min(matrix.tiles * TILE) > 64 && tiles(128).iter().product::<usize>() >= self.stream.gpu.processors;
        let (name, side) = match (is_int8, is_large) {
            (false, false) => ("gemm_half_64", 64),
            (false, true) => ("gemm_half_128", 128),
            (true, false) => ("gemm_int8_64", 64),
            (true, true) => ("gemm_int8_128", 128),
        };
        let stage_bytes = side * (QUANT_BLOCK * if is_int8 { 3 } else { 4 } + size_of::<f16>());
        let grid = Grid { blocks: tiles(side), threads: 2 * side, shared_bytes: GEMM_STAGES * stage_bytes };
        let product = arguments![
            &self.staged,
            scales,
            &matrix.weights,
            steps,
            sources,
            matrix.tiles,
            blocks,
            matrix.taps,
            conv.dilation,
            &out.buffer,
            &matrix.bias,
            skip,
            rows,
            matrix.cols,
            activation,
            merge.accumulate
        ];
        // SAFETY: only valid rows of `x` are read, and the scratch has just been given room for all that are staged.
        unsafe {
            self.stream.launch("stage_rows", Grid::of(staged_rows.div_ceil(ROW_THREADS / 32), ROW_THREADS), staging);
            self.stream.launch(name, grid, product);
        }
    }
}
