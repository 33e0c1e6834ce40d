//! The CUDA backend: a stream on one GPU, which launches the kernels of `kernels/`.
//!
//! Tensors are f32, so the residual stream cannot overflow. Weights and the cache are narrower, and products are summed
//! in f32. Each operation checks its operands' shapes, which is what keeps its kernels within their buffers.

mod attention;
mod exit;
mod experts;
mod gpu;
mod launch;
mod matrix;
mod memory;
mod probes;
mod sampling;
mod stream;

use std::sync::Arc;

use super::*;
use attention::{Batch, Kv};
pub use exit::exit_past_driver;
use experts::Experts;
pub use gpu::{CudaError, Gpu};
use launch::{Argument, Grid, arguments};
use matrix::Matrix;
use memory::Buffer;
use sampling::Sampler;
use stream::Stream;

const ROW_THREADS: usize = 128;
/// A graph's step is padded to one of these numbers of rows, so that a few graphs serve every batch.
const LADDER: [usize; 9] = [1, 2, 4, 8, 16, 24, 32, 48, 64];

fn rung(rows: usize) -> usize {
    LADDER.into_iter().find(|&rung| rung >= rows && rows > 0).unwrap_or(rows)
}

pub struct Cuda {
    stream: Stream,
    /// Scratch memory within one operation.
    staged: Buffer,
    small: Buffer,
    table: Buffer,
    sources: Buffer,
    sampler: Sampler,
    drawn: Indices,
    mixing: experts::Scratch,
    words: Vec<u32>,
}

#[derive(Default)]
pub struct Tensor {
    buffer: Buffer,
    rows: usize,
    cols: usize,
}

#[derive(Default)]
pub struct Indices {
    /// Padded with zeros to a rung.
    buffer: Buffer,
    count: usize,
    largest: usize,
}

impl Shape for Tensor {
    fn rows(&self) -> usize {
        self.rows
    }

    fn cols(&self) -> usize {
        self.cols
    }

    fn reshape(&mut self, cols: usize) {
        assert!((self.rows * self.cols).is_multiple_of(cols));
        (self.rows, self.cols) = (self.rows * self.cols / cols, cols);
    }
}

impl Norm<Tensor> {
    fn fits(&self, cols: usize) -> bool {
        [Some(&self.weight), self.bias.as_ref()].into_iter().flatten().all(|part| part.rows * part.cols == cols)
    }
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, can_wait: bool) -> Result<Self, CudaError> {
        Ok(Self {
            stream: Stream::new(gpu, can_wait)?,
            staged: Buffer::default(),
            small: Buffer::default(),
            table: Buffer::default(),
            sources: Buffer::default(),
            sampler: Sampler::default(),
            drawn: Indices::default(),
            mixing: Default::default(),
            words: Vec::new(),
        })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.stream.gpu
    }

    /// How many rows the kernels are to run over. Those past `rows` hold nonsense, which no other row reads.
    fn padded(&self, rows: usize) -> usize {
        if self.stream.is_recording { rung(rows) } else { rows }
    }

    fn rows_of(&self, x: &Tensor) -> usize {
        let rows = self.padded(x.rows);
        // It has no buffer after a failure, when nothing is launched.
        assert!(x.buffer.address == 0 || rows * x.cols * size_of::<f32>() <= x.buffer.bytes, "made outside its step");
        rows
    }

    /// Shapes an operation's output, and gives the rows to run over.
    fn prepare(&mut self, out: &mut Tensor, rows: usize, cols: usize, accumulate: bool) -> usize {
        if accumulate {
            assert_eq!((out.rows, out.cols), (rows, cols), "adding to a tensor of another shape");
            return self.rows_of(out);
        }
        (out.rows, out.cols) = (rows, cols);
        self.stream.reserve(&mut out.buffer, self.padded(rows) * cols * size_of::<f32>());
        self.padded(rows)
    }

    fn upload_table(&mut self) {
        self.stream.reserve(&mut self.table, size_of_val(&self.words[..]));
        self.stream.upload(&self.words, &self.table, 0);
    }
}

impl Backend for Cuda {
    type Tensor = Tensor;
    type Indices = Indices;
    type Matrix = Matrix;
    type Experts = Experts;
    type Kv = Kv;
    type Batch = Batch;
    type Sampler = Sampler;

    fn synchronize(&mut self) -> Result<(), Fault> {
        self.stream.finish()
    }

    fn new_stream(&self, can_wait: bool) -> Result<Option<Self>, Fault> {
        let own = Self::new(Arc::clone(&self.stream.gpu), can_wait);
        own.map(Some).map_err(|cause| Fault { cause: cause.to_string(), is_fatal: true })
    }

    fn room(&self) -> Option<Room> {
        Some(Room { free_bytes: self.gpu().memory().map_or(0, |(free, _)| free), gpu: Some(self.gpu().ordinal) })
    }

    fn free_pages(&self, shape: KvShape) -> Option<usize> {
        Some(self.room()?.free_bytes / attention::page_bytes(shape))
    }

    fn graph(&mut self, is_graph: bool, step: impl FnOnce(&mut Self)) {
        self.stream.is_recording = is_graph;
        step(self);
        self.stream.is_recording = false;
        self.stream.flush();
    }

    fn write(&mut self, values: &[f32], cols: usize, out: &mut Tensor) {
        self.prepare(out, values.len() / cols, cols, false);
        self.stream.upload(values, &out.buffer, 0);
    }

    fn overwrite(&mut self, values: &[f32], first_row: usize, x: &mut Tensor) {
        self.stream.upload(values, &x.buffer, first_row * x.cols * size_of::<f32>());
    }

    fn read(&mut self, x: &Tensor, out: &mut Vec<f32>) {
        self.stream.download(&x.buffer, x.rows * x.cols, out);
    }

    fn begin_read(&mut self, x: &Tensor) {
        self.stream.begin_download(&x.buffer, x.rows * x.cols);
    }

    fn finish_read(&mut self, x: &Tensor, out: &mut Vec<f32>) {
        self.stream.finish_download(&x.buffer, x.rows * x.cols, out);
    }

    fn write_indices(&mut self, indices: &[u32], out: &mut Indices) {
        (out.count, out.largest) = (indices.len(), indices.iter().max().map_or(0, |largest| *largest as usize));
        indices.clone_into(&mut self.words);
        self.words.resize(rung(indices.len()), 0);
        self.stream.reserve(&mut out.buffer, size_of_val(&self.words[..]));
        self.stream.upload(&self.words, &out.buffer, 0);
    }

    fn write_batch(&mut self, layout: &Layout, out: &mut Batch) {
        out.write(&mut self.stream, layout, &mut self.words);
    }

    fn matrix(&mut self, weights: &Weights, precision: Precision) -> Matrix {
        Matrix::pack(&mut self.stream, weights, precision)
    }

    fn experts(&mut self, matrices: Vec<Matrix>) -> Experts {
        Experts::join(&mut self.stream, matrices)
    }

    fn kv(&mut self, shape: KvShape, pages: usize) -> Kv {
        Kv::new(&mut self.stream, shape, pages)
    }

    fn grow_kv(&mut self, kv: &mut Kv, pages: usize) {
        kv.grow(&mut self.stream, pages);
    }

    fn copy_page(&mut self, kv: &mut Kv, from: u32, to: u32) {
        kv.copy_page(&mut self.stream, from, to);
    }

    fn embed(&mut self, table: &Matrix, rows: &Indices, out: &mut Tensor) {
        assert!(table.taps == 1 && rows.largest < table.cols, "token {} is outside the vocabulary", rows.largest);
        let grid = Grid::of(self.prepare(out, rows.count, table.inputs, false), ROW_THREADS);
        let arguments = arguments![&table.weights, table.steps.as_ref(), &rows.buffer, table.inputs, &out.buffer];
        // SAFETY: every token is in the table.
        unsafe { self.stream.launch("embed_rows", grid, arguments) }
    }

    fn gather(&mut self, x: &Tensor, rows: &Indices, out: &mut Tensor, accumulate: bool) {
        assert!(rows.count == 0 || rows.largest < x.rows);
        let grid = Grid::of(self.prepare(out, rows.count, x.cols, accumulate), ROW_THREADS);
        // SAFETY: every index is a row of `x`.
        unsafe {
            self.stream.launch(
                "gather_rows",
                grid,
                arguments![&x.buffer, &rows.buffer, x.cols, &out.buffer, accumulate],
            )
        }
    }

    fn scatter(&mut self, x: &Tensor, rows: &Indices, out: &mut Tensor) {
        assert!(!self.stream.is_recording && (x.rows, x.cols) == (rows.count, out.cols));
        assert!(rows.count == 0 || rows.largest < out.rows);
        let arguments = arguments![&x.buffer, &rows.buffer, x.cols, &out.buffer];
        // SAFETY: every index is a row of `out`.
        unsafe { self.stream.launch("scatter_rows", Grid::of(x.rows, ROW_THREADS), arguments) }
    }

    fn sum_rows(&mut self, x: &Tensor, rows: &Indices, terms: usize, out: &mut Tensor) {
        assert!(!self.stream.is_recording && rows.count.is_multiple_of(terms));
        assert!(rows.count == 0 || rows.largest < x.rows);
        (out.rows, out.cols) = (rows.count / terms, x.cols);
        self.stream.reserve(&mut out.buffer, rung(out.rows) * x.cols * size_of::<f32>());
        let grid = Grid { blocks: [out.rows, x.cols.div_ceil(ROW_THREADS), 1], ..Grid::of(1, ROW_THREADS) };
        // SAFETY: every index is a row of `x`.
        unsafe { self.stream.launch("sum_rows", grid, arguments![&x.buffer, &rows.buffer, terms, x.cols, &out.buffer]) }
    }

    fn carry(&mut self, x: &Tensor, spans: &[CarrySpan], kept: usize, slots: &mut Tensor, out: &mut Tensor) {
        let (mut first, mut most_rows) = (0, 0);
        self.words.clear();
        for (index, &CarrySpan { rows, slot, is_new }) in spans.iter().enumerate() {
            assert!(rows > 0 && (slot + 1) * kept <= slots.rows);
            self.words.extend([first, first + index * kept, rows, slot, is_new.into()].map(|word| word as u32));
            (first, most_rows) = (first + rows, most_rows.max(rows));
        }
        assert!(!self.stream.is_recording && (first, slots.cols) == (x.rows, x.cols));
        self.upload_table();
        self.prepare(out, x.rows + spans.len() * kept, x.cols, false);
        let grid = Grid { blocks: [most_rows.div_ceil(ROW_THREADS / 32), spans.len(), 1], ..Grid::of(1, ROW_THREADS) };
        let arguments = arguments![&x.buffer, x.cols, &self.table, kept, &slots.buffer, &out.buffer];
        // SAFETY: every sequence's rows and slot have been checked.
        unsafe { self.stream.launch("carry_rows", grid, arguments) }
    }

    fn conv(&mut self, x: &Tensor, matrix: &Matrix, conv: &Conv, out: &mut Tensor, merge: Merge<Tensor>) {
        self.multiply((x, None), matrix, conv, out, merge);
    }

    fn depthwise(&mut self, x: &Tensor, filters: &Depthwise<Tensor>, taps: &Indices, out: &mut Tensor) {
        let (Depthwise { weights, activation }, count) = (filters, filters.weights.rows - 1);
        assert!(
            !self.stream.is_recording && weights.cols == x.cols && taps.largest <= x.rows && !activation.is_gated()
        );
        let grid = Grid::of(self.prepare(out, taps.count / count, x.cols, false), ROW_THREADS);
        let arguments =
            arguments![&x.buffer, x.cols, &taps.buffer, count, &weights.buffer, *activation as usize, &out.buffer];
        // SAFETY: every tap is a row of `x`, and all three have these columns.
        unsafe { self.stream.launch("depthwise", grid, arguments) }
    }

    fn lstm_cell(&mut self, gates: &Tensor, cell: &mut Tensor, hidden: &mut Tensor) {
        assert_eq!((gates.rows, gates.cols), (cell.rows, 4 * cell.cols));
        let rows = self.prepare(hidden, cell.rows, cell.cols, false).min(self.rows_of(gates)).min(self.rows_of(cell));
        let arguments = arguments![&gates.buffer, cell.cols, &cell.buffer, &hidden.buffer];
        // SAFETY: all three have these rows.
        unsafe { self.stream.launch("lstm_cell", Grid::of(rows, ROW_THREADS), arguments) }
    }

    fn normed_linear(
        &mut self,
        x: &Tensor,
        norm: &Norm<Tensor>,
        normed: &mut Tensor,
        matrix: &Matrix,
        out: &mut Tensor,
    ) {
        let span = [ConvSpan::same(0..x.rows, 1, 1)];
        let conv = Conv::over(&span);
        if norm.bias.is_some() && self.is_narrow(self.padded(x.rows), matrix) {
            self.norm(x, norm, Activation::None, normed, false);
            return self.multiply((normed, None), matrix, &conv, out, Merge::SET);
        }
        self.multiply((x, Some(norm)), matrix, &conv, out, Merge::SET);
    }

    fn norm(&mut self, x: &Tensor, norm: &Norm<Tensor>, activation: Activation, out: &mut Tensor, accumulate: bool) {
        assert!(norm.fits(x.cols) && !activation.is_gated());
        let rows = self.prepare(out, x.rows, x.cols, accumulate).min(self.rows_of(x));
        let (weight, bias) = (&norm.weight.buffer, norm.bias.as_ref().map(|bias| &bias.buffer));
        let arguments = arguments![
            &x.buffer,
            rows,
            x.cols,
            weight,
            bias,
            norm.epsilon,
            activation as usize,
            &out.buffer,
            accumulate
        ];
        // SAFETY: all four have these columns.
        unsafe { self.stream.launch("norm_rows", Grid::of(rows.div_ceil(ROW_THREADS / 32), ROW_THREADS), arguments) }
    }

    fn norm_heads(&mut self, x: &mut Tensor, norm: &Norm<Tensor>) {
        let (rows, Tensor { buffer: weight, rows: heads, cols: dim }) = (self.rows_of(x), &norm.weight);
        assert!(heads * dim <= x.cols);
        let grid = Grid::of((rows * heads).div_ceil(ROW_THREADS / 32), ROW_THREADS);
        let arguments = arguments![&x.buffer, rows, x.cols, weight, *heads, *dim, norm.epsilon];
        // SAFETY: each row holds these heads.
        unsafe { self.stream.launch("norm_heads", grid, arguments) }
    }

    fn mix_experts(&mut self, x: &Tensor, scores: &Tensor, mixture: &Mixture<Experts>, out: &mut Tensor) {
        self.mix(x, scores, mixture, out);
    }

    fn store_kv(&mut self, x: &mut Tensor, rotary: Option<&Tensor>, batch: &Batch, kv: &mut Kv, layer: usize) {
        self.write_cache(x, rotary, batch, kv, layer);
    }

    fn attend(&mut self, x: &Tensor, attention: &Attention<Tensor>, batch: &Batch, kv: &Kv, out: &mut Tensor) {
        self.read_cache(x, attention, batch, kv, out);
    }

    fn attend_relative(
        &mut self,
        x: &Tensor,
        attention: &RelativeAttention<Tensor>,
        queries: &[Query],
        out: &mut Tensor,
    ) {
        let RelativeAttention { heads, positions, biases } = *attention;
        let (dim, reach) = (positions.cols / heads, positions.rows.saturating_sub(1) / 2);
        assert!(!self.stream.is_recording && x.cols == 3 * heads * dim && dim <= MAX_RELATIVE_DIM);
        assert!(positions.rows > 0 && positions.cols == heads * dim && (biases.rows, biases.cols) == (2, heads * dim));
        self.words.clear();
        for &Query { row, ref keys } in queries {
            assert!(row < x.rows && !keys.is_empty() && keys.end <= x.rows);
            assert!(row.abs_diff(keys.start).max(row.abs_diff(keys.end - 1)) <= reach);
            self.words.extend([row, keys.start, keys.end].map(|word| word as u32));
        }
        self.upload_table();
        let rows = self.prepare(out, queries.len(), heads * dim, false);
        let grid = Grid::of((rows * heads).div_ceil(ROW_THREADS / 32), ROW_THREADS);
        let (positions, biases) =
            (Argument::at(&positions.buffer, reach * heads * dim * size_of::<f32>()), &biases.buffer);
        let arguments = arguments![&x.buffer, &self.table, rows, heads, dim, positions, biases, &out.buffer];
        // SAFETY: every query's rows and distances have been checked.
        unsafe { self.stream.launch("attend_relative", grid, arguments) }
    }

    fn sample<'a>(&mut self, logits: &Tensor, rules: impl Iterator<Item = SamplingParams<'a>>, out: &mut Samples) {
        let Self { stream, sampler, words, drawn, .. } = self;
        sampler.write(stream, rules.take(logits.rows), 1, words);
        sampler.draw(stream, logits, 0, 0, drawn);
        sampler.read(stream, words, out);
    }

    fn write_sampler<'a>(&mut self, rules: impl Iterator<Item = SamplingParams<'a>>, rounds: usize, out: &mut Sampler) {
        out.write(&mut self.stream, rules, rounds, &mut self.words);
    }

    fn draw(&mut self, logits: &Tensor, sampler: &mut Sampler, round: usize, first_row: u32, rows: &mut Indices) {
        sampler.draw(&mut self.stream, logits, round, first_row, rows);
    }

    fn read_samples(&mut self, sampler: &Sampler, out: &mut Samples) {
        sampler.read(&mut self.stream, &mut self.words, out);
    }

    fn invert_spline(&mut self, knots: &Tensor, bound: f32, x: &mut Tensor, col: usize) {
        assert!(knots.rows == x.rows && col < x.cols && knots.cols % 3 == 2);
        let column = Argument::at(&x.buffer, col * size_of::<f32>());
        let arguments = arguments![&knots.buffer, knots.cols.div_ceil(3), bound, column, x.rows, x.cols];
        // SAFETY: each row has its knots, and that column.
        unsafe { self.stream.launch("invert_spline", Grid::of(x.rows.div_ceil(ROW_THREADS), ROW_THREADS), arguments) }
    }

    fn sample_gaussians(&mut self, stats: &Tensor, rows: &Indices, noise: &mut Tensor) {
        assert!((noise.rows, 2 * noise.cols) == (rows.count, stats.cols) && rows.largest < stats.rows);
        let arguments = arguments![&stats.buffer, &rows.buffer, noise.cols, &noise.buffer];
        // SAFETY: the shapes and indices have been checked.
        unsafe { self.stream.launch("sample_gaussians", Grid::of(noise.rows, ROW_THREADS), arguments) }
    }

    fn modulate(&mut self, x: &Tensor, modulation: &Modulation<Tensor>, out: &mut Tensor) {
        assert!(!self.stream.is_recording && modulation.fits(x));
        let (blocks, mut first) = (Vec::from_iter(modulation.blocks()), 0);
        self.words.clear();
        for own in blocks.chunk_by(|a, b| a.0 == b.0) {
            for (sequence, rows) in own {
                self.words.extend([rows.start, rows.len(), *sequence, first, own.len()].map(|word| word as u32));
            }
            first += own.len();
        }
        self.upload_table();
        self.prepare(out, x.rows, x.cols, false);
        let grid = Grid { blocks: [blocks.len(), x.cols.div_ceil(ROW_THREADS), 1], ..Grid::of(1, ROW_THREADS) };
        let Modulation { affine, epsilon, leak, waves, .. } = *modulation;
        if epsilon.is_some() {
            self.stream.reserve(&mut self.small, blocks.len() * 2 * x.cols * size_of::<f32>());
            let arguments = arguments![&x.buffer, x.cols, &self.table, &self.small];
            // SAFETY: the blocks are rows of `x`, and each has room for its moments.
            unsafe { self.stream.launch("measure_columns", grid, arguments) }
        }
        let (moments, waves) = (epsilon.map(|_| &self.small), waves.map(|waves| &waves.buffer));
        let epsilon = epsilon.unwrap_or_default();
        let arguments =
            arguments![&x.buffer, x.cols, &self.table, moments, epsilon, &affine.buffer, leak, waves, &out.buffer];
        // SAFETY: the same, and the other shapes have been checked.
        unsafe { self.stream.launch("modulate", grid, arguments) }
    }

    fn snake(&mut self, x: &Tensor, waves: &Tensor, out: &mut Tensor) {
        assert_eq!((waves.rows, waves.cols), (2, x.cols));
        let rows = self.prepare(out, x.rows, x.cols, false).min(self.rows_of(x));
        let grid = Grid::of((rows * x.cols).div_ceil(ROW_THREADS), ROW_THREADS);
        // SAFETY: all three have these columns.
        unsafe { self.stream.launch("snake", grid, arguments![&x.buffer, rows, x.cols, &waves.buffer, &out.buffer]) }
    }
}
