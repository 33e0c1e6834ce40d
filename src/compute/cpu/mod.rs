//! The CPU backend: SIMD chosen at run time, int8 or f32 weights, and a pool of threads.

mod attention;
mod conv;
mod depthwise;
mod experts;
mod int16;
mod int8;
mod kv;
mod math;
mod matrix;
mod memory;
mod modulate;
mod norm;
mod pool;
mod probes;
mod relative;
#[cfg(target_os = "linux")]
mod room;
mod scan;
mod simd;
mod staged;
mod stored;
mod tile;

use super::host::HostTensor;
use super::sampling::HostSampler;
use super::*;
use kv::Kv;
use matrix::Matrix;
use memory::Arena;
use pool::{Disjoint, Pool, share};
use simd::{Isa, dispatch};
use std::io::{self, Read, Write};

pub struct Cpu {
    isa: Isa,
    pool: Pool<Scratch>,
    arena: Arena,
    mixer: experts::Mixer,
    sampler: HostSampler,
}

/// One thread's working memory.
#[derive(Default)]
struct Scratch {
    staged: staged::Staged,
    attention: attention::Memory,
    relative: relative::Memory,
}

#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    #[error("this CPU cannot run the instruction set {wanted:?}; it can run {}", supported.join(", "))]
    Unsupported { wanted: String, supported: Vec<&'static str> },
    #[error("cannot start a compute thread: {0}")]
    Thread(#[from] std::io::Error),
}

impl Cpu {
    /// `instructions` is one of [`Self::supported`], or `auto` for the fastest.
    pub fn new(threads: usize, instructions: &str) -> Result<Self, CpuError> {
        let is_wanted = |isa: &Isa| ["auto", isa.name()].iter().any(|name| name.eq_ignore_ascii_case(instructions));
        let unsupported = || CpuError::Unsupported { wanted: instructions.into(), supported: Self::supported() };
        let isa = Isa::supported().find(is_wanted).ok_or_else(unsupported)?;
        Ok(Self {
            isa,
            pool: Pool::new(threads)?,
            arena: Arena::default(),
            mixer: Default::default(),
            sampler: HostSampler::default(),
        })
    }

    /// For a small model that runs on whichever thread has its input.
    pub fn on_this_thread() -> Self {
        Self::new(1, "auto").expect("it starts no thread, and every CPU has some instruction set")
    }

    pub fn supported() -> Vec<&'static str> {
        Isa::supported().map(Isa::name).collect()
    }

    pub fn instructions(&self) -> &'static str {
        self.isa.name()
    }
}

impl Backend for Cpu {
    type Tensor = HostTensor;
    type Indices = Vec<u32>;
    type Matrix = Matrix;
    type Experts = Vec<Matrix>;
    type Kv = Kv;
    type Batch = Layout;
    type Sampler = HostSampler;

    fn synchronize(&mut self) -> Result<(), Fault> {
        self.pool.rest();
        Ok(())
    }

    fn write(&mut self, values: &[f32], cols: usize, out: &mut HostTensor) {
        out.assign(values, cols);
    }

    fn overwrite(&mut self, values: &[f32], first_row: usize, x: &mut HostTensor) {
        x.overwrite(values, first_row);
    }

    fn read(&mut self, x: &HostTensor, out: &mut Vec<f32>) {
        x[..].clone_into(out);
    }

    fn write_indices(&mut self, indices: &[u32], out: &mut Vec<u32>) {
        indices.clone_into(out);
    }

    fn write_batch(&mut self, layout: &Layout, out: &mut Layout) {
        out.copy_from(layout);
    }

    fn matrix(&mut self, weights: &Weights, precision: Precision) -> Matrix {
        Matrix::pack(self.isa, &mut self.pool, &mut self.arena, weights, precision)
    }

    fn experts(&mut self, matrices: Vec<Matrix>) -> Vec<Matrix> {
        matrices
    }

    fn room(&self) -> Option<Room> {
        cfg_select! {
            target_os = "linux" => room::free_bytes().map(|free_bytes| Room { free_bytes, gpu: None }),
            _ => None,
        }
    }

    fn packing(&self) -> Option<String> {
        Some(format!("{}-{}", self.isa.name(), stored::VERSION))
    }

    fn save(&self, matrix: &Matrix, out: &mut dyn Write) -> io::Result<()> {
        matrix.save(out)
    }

    fn restore(&mut self, from: &mut dyn Read) -> io::Result<Matrix> {
        Matrix::restore(self.isa, &mut self.arena, from)
    }

    fn kv(&mut self, shape: KvShape, pages: usize) -> Kv {
        Kv::new(shape, pages)
    }

    fn grow_kv(&mut self, kv: &mut Kv, pages: usize) {
        kv.grow(pages);
    }

    fn copy_page(&mut self, kv: &mut Kv, from: u32, to: u32) {
        kv.copy_page(from, to);
    }

    fn embed(&mut self, table: &Matrix, rows: &Vec<u32>, out: &mut HostTensor) {
        table.embed(rows, out);
    }

    fn gather(&mut self, x: &HostTensor, rows: &Vec<u32>, out: &mut HostTensor, accumulate: bool) {
        scalar::gather(x, rows, out, accumulate);
    }

    fn scatter(&mut self, x: &HostTensor, rows: &Vec<u32>, out: &mut HostTensor) {
        scalar::scatter(x, rows, out);
    }

    fn sum_rows(&mut self, x: &HostTensor, rows: &Vec<u32>, terms: usize, out: &mut HostTensor) {
        scalar::sum_rows(x, rows, terms, out);
    }

    fn carry(
        &mut self,
        x: &HostTensor,
        spans: &[CarrySpan],
        kept: usize,
        slots: &mut HostTensor,
        out: &mut HostTensor,
    ) {
        scalar::carry(x, spans, kept, slots, out);
    }

    fn conv(&mut self, x: &HostTensor, matrix: &Matrix, conv: &Conv, out: &mut HostTensor, merge: Merge<HostTensor>) {
        conv::conv(&mut self.pool, x, matrix, conv, out, merge);
    }

    fn depthwise(&mut self, x: &HostTensor, filters: &Depthwise<HostTensor>, taps: &Vec<u32>, out: &mut HostTensor) {
        depthwise::depthwise((self.isa, &mut self.pool), x, filters, taps, out);
    }

    fn scan(
        &mut self,
        [x, gates]: [&HostTensor; 2],
        scan: &Scan<HostTensor>,
        spans: &[CarrySpan],
        states: &mut HostTensor,
        out: &mut HostTensor,
    ) {
        scan::scan((self.isa, &mut self.pool), [x, gates], scan, spans, states, out);
    }

    fn activate(&mut self, x: &HostTensor, activation: Activation, out: &mut HostTensor) {
        out.resize(x.rows(), x.cols());
        let (isa, tasks, out) = (self.isa, (x.len() / 8192).clamp(1, self.pool.threads()), Disjoint::new(out));
        self.pool.run(tasks, &|task, _| {
            let own = share(x.len(), tasks, task);
            // SAFETY: each task has its own values.
            let out = unsafe { out.part(own.start, own.len()) };
            dispatch!(isa, s => math::activate_all(s, activation, &x[own], out));
        });
    }

    fn lstm_cell(&mut self, gates: &HostTensor, cell: &mut HostTensor, hidden: &mut HostTensor) {
        assert_eq!((gates.rows(), gates.cols()), (cell.rows(), 4 * cell.cols()));
        hidden.resize(cell.rows(), cell.cols());
        for row in 0..gates.rows() {
            dispatch!(self.isa, s => math::lstm_cell(s, gates.row(row), cell.row_mut(row), hidden.row_mut(row)));
        }
    }

    fn norm(
        &mut self,
        x: &HostTensor,
        norm: &Norm<HostTensor>,
        activation: Activation,
        out: &mut HostTensor,
        accumulate: bool,
    ) {
        assert!(norm.weight.len() == x.cols() && !activation.is_gated());
        out.prepare(x.rows(), x.cols(), accumulate);
        let (isa, out) = (self.isa, Disjoint::new(out));
        let tasks = (x.len() / 8192).clamp(1, self.pool.threads());
        self.pool.run(tasks, &|task, _| {
            for row in share(x.rows(), tasks, task) {
                // SAFETY: each task has its own rows.
                let out = unsafe { out.part(row * x.cols(), x.cols()) };
                dispatch!(isa, s => norm::norm_row(s, x.row(row), norm, activation, out, accumulate));
            }
        });
    }

    fn norm_heads(&mut self, x: &mut HostTensor, norm: &Norm<HostTensor>) {
        assert!(norm.weight.len() <= x.cols());
        for row in 0..x.rows() {
            dispatch!(self.isa, s => norm::norm_heads(s, x.row_mut(row), norm));
        }
    }

    fn mix_experts(
        &mut self,
        x: &HostTensor,
        scores: &HostTensor,
        mixture: &Mixture<Vec<Matrix>>,
        out: &mut HostTensor,
    ) {
        self.mixer.mix(&mut self.pool, x, scores, mixture, out);
    }

    fn store_kv(&mut self, x: &mut HostTensor, rotary: Option<&HostTensor>, batch: &Layout, kv: &mut Kv, layer: usize) {
        kv.store((self.isa, &mut self.pool), x, rotary, batch, layer);
    }

    fn shift_kv(&mut self, shifts: &[Shift], rotary: &HostTensor, kv: &mut Kv) {
        kv.shift((self.isa, &mut self.pool), shifts, rotary);
    }

    fn attend(
        &mut self,
        x: &HostTensor,
        attention: &Attention<HostTensor>,
        batch: &Layout,
        kv: &Kv,
        out: &mut HostTensor,
    ) {
        attention::attend((self.isa, &mut self.pool), x, attention, batch, kv, out);
    }

    fn attend_relative(
        &mut self,
        x: &HostTensor,
        attention: &RelativeAttention<HostTensor>,
        queries: &[Query],
        out: &mut HostTensor,
    ) {
        relative::attend((self.isa, &mut self.pool), x, attention, queries, out);
    }

    fn sample<'a>(&mut self, logits: &HostTensor, rules: impl Iterator<Item = SamplingParams<'a>>, out: &mut Samples) {
        let sampler = &mut self.sampler;
        sampler.write(rules.take(logits.rows()), 1);
        sampler.draw(logits, 0, |row| dispatch!(self.isa, s => math::log_sum_exp(s, row)), drop);
        sampler.read(out);
    }

    fn write_sampler<'a>(
        &mut self,
        rules: impl Iterator<Item = SamplingParams<'a>>,
        rounds: usize,
        out: &mut HostSampler,
    ) {
        out.write(rules, rounds);
    }

    fn draw(
        &mut self,
        logits: &HostTensor,
        sampler: &mut HostSampler,
        round: usize,
        first_row: u32,
        rows: &mut Vec<u32>,
    ) {
        rows.clear();
        sampler.draw(
            logits,
            round,
            |row| dispatch!(self.isa, s => math::log_sum_exp(s, row)),
            |token| rows.push(first_row + token),
        );
    }

    fn replace_where(&mut self, keys: &Vec<u32>, key: u32, with: u32, rows: &mut Vec<u32>) {
        scalar::replace_where(keys, key, with, rows);
    }

    fn read_samples(&mut self, sampler: &HostSampler, out: &mut Samples) {
        sampler.read(out);
    }

    fn invert_spline(&mut self, knots: &HostTensor, bound: f32, x: &mut HostTensor, col: usize) {
        scalar::invert_spline(knots, bound, x, col);
    }

    fn sample_gaussians(&mut self, stats: &HostTensor, rows: &Vec<u32>, noise: &mut HostTensor) {
        scalar::sample_gaussians(stats, rows, noise);
    }

    fn modulate(&mut self, x: &HostTensor, modulation: &Modulation<HostTensor>, out: &mut HostTensor) {
        modulate::modulate((self.isa, &mut self.pool), x, modulation, out);
    }

    fn snake(&mut self, x: &HostTensor, waves: &HostTensor, out: &mut HostTensor) {
        assert_eq!((waves.rows(), waves.cols()), (2, x.cols()));
        out.resize(x.rows(), x.cols());
        for row in 0..x.rows() {
            dispatch!(self.isa, s => math::snake(s, x.row(row), waves.row(0), waves.row(1), out.row_mut(row)));
        }
    }
}
