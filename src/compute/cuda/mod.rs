//! The CUDA backend: a stream on one GPU, which launches the kernels of `kernels/`.
//!
//! Tensors are f32, so the residual stream cannot overflow. Weights and the cache are narrower, and products are summed
//! in f32. Each operation checks its operands' shapes, which is what keeps its kernels within their buffers.

mod attention;
mod driver;
mod experts;
mod gpu;
mod graphs;
mod launch;
mod matrix;
mod memory;
mod probes;
mod product;
mod sampling;
mod staging;
mod stream;
mod tensor;
#[cfg(test)]
mod tests;
mod tiling;

use std::sync::Arc;

use super::*;
use attention::{Attender, Batch, Kv};
pub use driver::{CudaError, exit_past_driver};
use experts::{Experts, Mixer};
pub use gpu::{Card, Gpu};
use launch::{Argument, Grid, arguments};
use matrix::Matrix;
use memory::Buffer;
use product::Multiplier;
use sampling::Sampler;
use stream::Stream;
use tensor::{Indices, Tensor, rung};
use tiling::Tiler;

pub struct Cuda {
    stream: Stream,
    multiplier: Multiplier,
    attender: Attender,
    mixer: Mixer,
    /// Scratch memory within one operation.
    moments: Buffer,
    sampler: Sampler,
    drawn: Indices,
    words: Vec<u32>,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, can_wait: bool) -> Result<Self, CudaError> {
        let has_wgmma = *gpu.has_wgmma.get_or_init(|| gpu.is_sm_90 && probes::wgmma_is_right(&gpu));
        Self::with(gpu, can_wait, has_wgmma)
    }

    fn with(gpu: Arc<Gpu>, can_wait: bool, has_wgmma: bool) -> Result<Self, CudaError> {
        Ok(Self {
            multiplier: Multiplier::new(Tiler { processors: gpu.card.processors, has_wgmma, forced: None }),
            stream: Stream::new(gpu, can_wait)?,
            attender: Attender::default(),
            mixer: Mixer::default(),
            moments: Buffer::default(),
            sampler: Sampler::default(),
            drawn: Indices::default(),
            words: Vec::new(),
        })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.stream.gpu
    }

    /// The table `CarrySpan` of `kernels/rows.cu`.
    fn carry_spans(&mut self, spans: &[CarrySpan], kept: usize) -> Argument {
        assert!(!self.stream.is_padded);
        let mut first = 0;
        self.words.clear();
        for (index, &CarrySpan { rows, slot, is_new }) in spans.iter().enumerate() {
            self.words.extend([first, first + index * kept, rows, slot, is_new.into()].map(|word| word as u32));
            first += rows;
        }
        self.stream.table(&self.words)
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
        Some(Room { free_bytes: self.gpu().memory().map_or(0, |(free, _)| free), gpu: Some(self.gpu().card.ordinal) })
    }

    fn free_pages(&self, shape: KvShape) -> Option<usize> {
        Some(self.room()?.free_bytes / attention::page_bytes(shape))
    }

    fn padded(&mut self, is_padded: bool, step: impl FnOnce(&mut Self)) {
        self.stream.is_padded = is_padded;
        step(self);
        self.stream.is_padded = false;
    }

    fn write(&mut self, values: &[f32], cols: usize, out: &mut Tensor) {
        out.prepare(&mut self.stream, values.len() / cols, cols, false);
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
        let (form, [weights, steps, _]) = (table.form, table.parts());
        assert!(form.taps == 1 && rows.largest < form.cols, "token {} is outside the vocabulary", rows.largest);
        let grid = Grid::thread_per_column(out.prepare(&mut self.stream, rows.count, form.inputs, false), form.inputs);
        let arguments =
            arguments![weights, steps, form.format as usize, form.blocks(), &rows.buffer, form.inputs, &out.buffer];
        // SAFETY: every token is in the table.
        unsafe { self.stream.launch("embed_rows", grid, arguments) }
    }

    fn gather(&mut self, x: &Tensor, rows: &Indices, out: &mut Tensor, accumulate: bool) {
        assert!(rows.count == 0 || rows.largest < x.rows);
        let grid = Grid::thread_per_column(out.prepare(&mut self.stream, rows.count, x.cols, accumulate), x.cols);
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
        assert!(!self.stream.is_padded && (x.rows, x.cols) == (rows.count, out.cols));
        assert!(rows.count == 0 || rows.largest < out.rows);
        let arguments = arguments![&x.buffer, &rows.buffer, x.cols, &out.buffer];
        // SAFETY: every index is a row of `out`.
        unsafe { self.stream.launch("scatter_rows", Grid::thread_per_column(x.rows, x.cols), arguments) }
    }

    fn sum_rows(&mut self, x: &Tensor, rows: &Indices, terms: usize, out: &mut Tensor) {
        assert!(!self.stream.is_padded && rows.count.is_multiple_of(terms));
        assert!(rows.count == 0 || rows.largest < x.rows);
        (out.rows, out.cols) = (rows.count / terms, x.cols);
        self.stream.reserve(&mut out.buffer, rung(out.rows) * x.cols * size_of::<f32>());
        let grid = Grid::thread_per_column(out.rows, x.cols);
        // SAFETY: every index is a row of `x`.
        unsafe { self.stream.launch("sum_rows", grid, arguments![&x.buffer, &rows.buffer, terms, x.cols, &out.buffer]) }
    }

    fn carry(&mut self, x: &Tensor, spans: &[CarrySpan], kept: usize, slots: &mut Tensor, out: &mut Tensor) {
        assert!(spans.iter().all(|span| span.rows > 0 && (span.slot + 1) * kept <= slots.rows));
        assert_eq!((spans.iter().map(|span| span.rows).sum(), slots.cols), (x.rows, x.cols));
        let table = self.carry_spans(spans, kept);
        out.prepare(&mut self.stream, x.rows + spans.len() * kept, x.cols, false);
        let mut grid = Grid::thread_per_item(spans.iter().map(|span| span.rows).max().unwrap_or(0) * x.cols);
        grid.blocks[1] = spans.len();
        let arguments = arguments![&x.buffer, x.cols, table, kept, &slots.buffer, &out.buffer];
        // SAFETY: every sequence's rows and slot have been checked.
        unsafe { self.stream.launch("carry_rows", grid, arguments) }
    }

    fn conv(&mut self, x: &Tensor, matrix: &Matrix, conv: &Conv, out: &mut Tensor, merge: Merge<Tensor>) {
        self.multiplier.convolve(&mut self.stream, (x, None), (matrix, conv), out, merge);
    }

    fn depthwise(&mut self, x: &Tensor, filters: &Depthwise<Tensor>, taps: &Indices, out: &mut Tensor) {
        let (Depthwise { weights, activation }, count) = (filters, filters.weights.rows - 1);
        assert!(!self.stream.is_padded && weights.cols == x.cols && taps.largest <= x.rows && !activation.is_gated());
        let grid = Grid::thread_per_column(out.prepare(&mut self.stream, taps.count / count, x.cols, false), x.cols);
        let arguments =
            arguments![&x.buffer, x.cols, &taps.buffer, count, &weights.buffer, *activation as usize, &out.buffer];
        // SAFETY: every tap is a row of `x`, and all three have these columns.
        unsafe { self.stream.launch("depthwise", grid, arguments) }
    }

    fn scan(
        &mut self,
        [x, gates]: [&Tensor; 2],
        scan: &Scan<Tensor>,
        spans: &[CarrySpan],
        states: &mut Tensor,
        out: &mut Tensor,
    ) {
        assert!(scan.fits([x, gates, states], spans));
        let table = self.carry_spans(spans, 0);
        out.prepare(&mut self.stream, x.rows, scan.channels(), false);
        let mut grid = Grid::warp_per_row(scan.channels() / 4);
        grid.blocks[1] = spans.len();
        let Scan { ref constants, head_dim, groups, state_size } = *scan;
        let inputs = arguments![&x.buffer, &gates.buffer, table, constants.cols, head_dim, groups, state_size];
        let arguments = [&inputs[..], arguments![&constants.buffer, &states.buffer, &out.buffer]].concat();
        // SAFETY: the shapes and slots have been checked.
        unsafe { self.stream.launch("scan", grid, &arguments) }
    }

    fn activate(&mut self, x: &Tensor, activation: Activation, out: &mut Tensor) {
        let count = out.prepare(&mut self.stream, x.rows, x.cols, false).min(x.padded_rows(&self.stream)) * x.cols;
        let arguments = arguments![&x.buffer, count, activation as usize, &out.buffer];
        // SAFETY: both have this many values.
        unsafe { self.stream.launch("activate_values", Grid::thread_per_item(count), arguments) }
    }

    fn lstm_cell(&mut self, gates: &Tensor, cell: &mut Tensor, hidden: &mut Tensor) {
        assert_eq!((gates.rows, gates.cols), (cell.rows, 4 * cell.cols));
        let rows = hidden
            .prepare(&mut self.stream, cell.rows, cell.cols, false)
            .min(gates.padded_rows(&self.stream))
            .min(cell.padded_rows(&self.stream));
        let arguments = arguments![&gates.buffer, cell.cols, &cell.buffer, &hidden.buffer];
        // SAFETY: all three have these rows.
        unsafe { self.stream.launch("lstm_cell", Grid::block_per_row(rows), arguments) }
    }

    fn normed_linear(
        &mut self,
        x: &Tensor,
        norm: &Norm<Tensor>,
        normed: &mut Tensor,
        matrix: &Matrix,
        out: &mut Tensor,
    ) {
        if norm.bias.is_some() && self.multiplier.is_direct(x.padded_rows(&self.stream), matrix) {
            self.norm(x, norm, Activation::None, normed, false);
            return self.linear(normed, matrix, out, Merge::SET);
        }
        let span = [ConvSpan::same(0..x.rows, 1, 1)];
        self.multiplier.convolve(&mut self.stream, (x, Some(norm)), (matrix, &Conv::over(&span)), out, Merge::SET);
    }

    fn norm(&mut self, x: &Tensor, norm: &Norm<Tensor>, activation: Activation, out: &mut Tensor, accumulate: bool) {
        assert!(norm.fits(x.cols) && !activation.is_gated());
        let rows = out.prepare(&mut self.stream, x.rows, x.cols, accumulate).min(x.padded_rows(&self.stream));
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
        unsafe { self.stream.launch("norm_rows", Grid::warp_per_row(rows), arguments) }
    }

    fn norm_heads(&mut self, x: &mut Tensor, norm: &Norm<Tensor>) {
        let (rows, Tensor { buffer: weight, rows: heads, cols: dim }) = (x.padded_rows(&self.stream), &norm.weight);
        assert!(heads * dim <= x.cols);
        let grid = Grid::warp_per_row(rows * heads);
        let arguments = arguments![&x.buffer, rows, x.cols, weight, *heads, *dim, norm.epsilon];
        // SAFETY: each row holds these heads.
        unsafe { self.stream.launch("norm_heads", grid, arguments) }
    }

    fn mix_experts(&mut self, x: &Tensor, scores: &Tensor, mixture: &Mixture<Experts>, out: &mut Tensor) {
        self.mixer.mix((&mut self.stream, &mut self.multiplier), [x, scores], mixture, out);
    }

    fn store_kv(&mut self, x: &mut Tensor, rotary: Option<&Tensor>, batch: &Batch, kv: &mut Kv, layer: usize) {
        kv.store(&mut self.stream, x, rotary, batch, layer);
    }

    fn shift_kv(&mut self, shifts: &[Shift], rotary: &Tensor, kv: &mut Kv) {
        kv.shift(&mut self.stream, shifts, rotary, &mut self.words);
    }

    fn attend(&mut self, x: &Tensor, attention: &Attention<Tensor>, batch: &Batch, kv: &Kv, out: &mut Tensor) {
        self.attender.attend(&mut self.stream, (x, None), attention, (batch, kv), out);
    }

    fn self_attend(
        &mut self,
        x: &mut Tensor,
        preparation: &HeadPreparation<Tensor>,
        attention: &Attention<Tensor>,
        (batch, kv): (&Batch, &mut Kv),
        out: &mut Tensor,
    ) {
        let fused = (batch.only_decodes() && attention.relative.is_none()).then_some(preparation);
        if fused.is_none() {
            self.prepare_and_store(x, preparation, batch, kv, attention.layer);
        }
        self.attender.attend(&mut self.stream, (x, fused), attention, (batch, kv), out);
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
        assert!(!self.stream.is_padded && x.cols == 3 * heads * dim && dim <= MAX_RELATIVE_DIM);
        assert!(positions.rows > 0 && positions.cols == heads * dim && (biases.rows, biases.cols) == (2, heads * dim));
        self.words.clear();
        for &Query { row, ref keys } in queries {
            assert!(row < x.rows && !keys.is_empty() && keys.end <= x.rows);
            assert!(row.abs_diff(keys.start).max(row.abs_diff(keys.end - 1)) <= reach);
            self.words.extend([row, keys.start, keys.end].map(|word| word as u32));
        }
        let table = self.stream.table(&self.words);
        let rows = out.prepare(&mut self.stream, queries.len(), heads * dim, false);
        let grid = Grid::warp_per_row(rows * heads);
        let (positions, biases) =
            (Argument::at(&positions.buffer, reach * heads * dim * size_of::<f32>()), &biases.buffer);
        let arguments = arguments![&x.buffer, table, rows, heads, dim, positions, biases, &out.buffer];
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

    fn replace_where(&mut self, keys: &Indices, key: u32, with: u32, rows: &mut Indices) {
        assert_eq!(keys.count, rows.count);
        rows.largest = rows.largest.max(with as usize);
        let arguments = arguments![&keys.buffer, keys.count, key as usize, with as usize, &rows.buffer];
        // SAFETY: both have this many.
        unsafe { self.stream.launch("replace_where", Grid::thread_per_item(keys.count), arguments) }
    }

    fn read_samples(&mut self, sampler: &Sampler, out: &mut Samples) {
        sampler.read(&mut self.stream, &mut self.words, out);
    }

    fn invert_spline(&mut self, knots: &Tensor, bound: f32, x: &mut Tensor, col: usize) {
        assert!(knots.rows == x.rows && col < x.cols && knots.cols % 3 == 2);
        let column = Argument::at(&x.buffer, col * size_of::<f32>());
        let arguments = arguments![&knots.buffer, knots.cols.div_ceil(3), bound, column, x.rows, x.cols];
        // SAFETY: each row has its knots, and that column.
        unsafe { self.stream.launch("invert_spline", Grid::thread_per_item(x.rows), arguments) }
    }

    fn sample_gaussians(&mut self, stats: &Tensor, rows: &Indices, noise: &mut Tensor) {
        assert!((noise.rows, 2 * noise.cols) == (rows.count, stats.cols) && rows.largest < stats.rows);
        let arguments = arguments![&stats.buffer, &rows.buffer, noise.cols, &noise.buffer];
        // SAFETY: the shapes and indices have been checked.
        unsafe { self.stream.launch("sample_gaussians", Grid::block_per_row(noise.rows), arguments) }
    }

    fn modulate(&mut self, x: &Tensor, modulation: &Modulation<Tensor>, out: &mut Tensor) {
        assert!(!self.stream.is_padded && modulation.fits(x));
        let (blocks, mut first) = (Vec::from_iter(modulation.blocks()), 0);
        self.words.clear();
        for own in blocks.chunk_by(|a, b| a.0 == b.0) {
            for (sequence, rows) in own {
                self.words.extend([rows.start, rows.len(), *sequence, first, own.len()].map(|word| word as u32));
            }
            first += own.len();
        }
        let table = self.stream.table(&self.words);
        out.prepare(&mut self.stream, x.rows, x.cols, false);
        let grid = Grid::thread_per_column(blocks.len(), x.cols);
        let Modulation { affine, epsilon, leak, waves, .. } = *modulation;
        if epsilon.is_some() {
            self.stream.reserve(&mut self.moments, blocks.len() * 2 * x.cols * size_of::<f32>());
            let arguments = arguments![&x.buffer, x.cols, table, &self.moments];
            // SAFETY: the blocks are rows of `x`, and each has room for its moments.
            unsafe { self.stream.launch("measure_columns", grid, arguments) }
        }
        let (moments, waves) = (epsilon.map(|_| &self.moments), waves.map(|waves| &waves.buffer));
        let epsilon = epsilon.unwrap_or_default();
        let arguments =
            arguments![&x.buffer, x.cols, table, moments, epsilon, &affine.buffer, leak, waves, &out.buffer];
        // SAFETY: the same, and the other shapes have been checked.
        unsafe { self.stream.launch("modulate", grid, arguments) }
    }

    fn snake(&mut self, x: &Tensor, waves: &Tensor, out: &mut Tensor) {
        assert_eq!((waves.rows, waves.cols), (2, x.cols));
        let rows = out.prepare(&mut self.stream, x.rows, x.cols, false).min(x.padded_rows(&self.stream));
        let grid = Grid::thread_per_item(rows * x.cols);
        // SAFETY: all three have these columns.
        unsafe { self.stream.launch("snake", grid, arguments![&x.buffer, rows, x.cols, &waves.buffer, &out.buffer]) }
    }
}
