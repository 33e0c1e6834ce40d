//! Each kernel and each stage on random weights, as a share of what the device can do at best.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use serde::Serialize;

use crate::compute::twins::{indices, random_norm, random_tensor, weights};
use crate::compute::*;
use crate::models::llama;
use crate::models::parakeet;
use crate::models::trial::{self, Size, Thinker};

/// What bounds a piece of work.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Cost {
    Bytes(usize),
    Operations(usize),
    /// Its rows, inputs and outputs.
    Gemm([usize; 3]),
    Latency,
}

#[derive(Default, Serialize)]
pub struct Timings {
    bytes_per_s: f64,
    operations_per_s: f64,
    rows: Vec<Timing>,
}

#[derive(Serialize)]
struct Timing {
    name: String,
    seconds: f64,
    cost: Cost,
}

struct Bench<'a, B> {
    device: &'a mut B,
    size: Size,
    found: Timings,
}

pub fn run<B: Instrument + Peaks>(device: &mut B, size: Size, precision: Precision) -> Result<Timings> {
    let mut bench = Bench { device, size, found: Timings::default() };
    let (bytes, rounds, mut operations) = (size.choose(1 << 30, 1 << 20), size.choose(4096, 2), 0.0);
    let stock = bench.device.stock(bytes);
    bench.found.bytes_per_s = bytes as f64 / bench.seconds(|b| b.move_bytes(&stock))?;
    drop(stock);
    bench.found.operations_per_s = bench.seconds(|b| operations = b.multiply_flat_out(rounds))?.recip() * operations;
    println!("\nTiming {} random weights.", size.choose("full-size", "tiny"));
    println!(
        "Measured limits: {:.1} GB/s of memory, and a peak of {:.1} GFLOP/s",
        bench.found.bytes_per_s / 1e9,
        bench.found.operations_per_s / 1e9
    );
    bench.products()?;
    bench.experts()?;
    bench.attention()?;
    bench.small_kernels()?;
    bench.stages(precision)?;
    Ok(bench.found)
}

impl<B: Instrument + Peaks> Bench<'_, B> {
    /// The best of three runs, each of as many calls as fill a tenth of a second. On a GPU the last replays a graph.
    fn seconds(&mut self, mut work: impl FnMut(&mut B)) -> Result<f64> {
        let mut run = |calls: u32| -> Result<f64> {
            let start = Instant::now();
            (0..calls).for_each(|_| work(self.device));
            self.device.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / f64::from(calls))
        };
        let once = run(1).and_then(|_| run(1))?;
        let calls = ((self.size.choose(0.1, 0.0) / once) as u32).clamp(1, 2000);
        (0..self.size.choose(3, 0)).try_fold(once, |best, _| Ok(run(calls)?.min(best)))
    }

    fn row(&mut self, name: &str, cost: Cost, work: impl FnMut(&mut B)) -> Result<()> {
        let seconds = self.seconds(work)?;
        let share = |amount: usize, limit: f64, unit: &str, of: &str| {
            let rate = amount as f64 / seconds;
            format!("{:10.1} {unit:8}{:4.0}% of {of}", rate / 1e9, 100.0 * rate / limit)
        };
        let share = match cost {
            Cost::Bytes(bytes) => share(bytes, self.found.bytes_per_s, "GB/s", "memory"),
            Cost::Operations(count) => share(count, self.found.operations_per_s, "GFLOP/s", "the peak"),
            Cost::Gemm(sides) => {
                share(2 * sides.iter().product::<usize>(), self.found.operations_per_s, "GFLOP/s", "the peak")
            }
            Cost::Latency => String::new(),
        };
        println!("{name:48}{:>10.1?}{share}", Duration::from_secs_f64(seconds));
        self.found.rows.push(Timing { name: name.into(), seconds, cost });
        Ok(())
    }

    /// A size that keeps a GPU busy would keep a CPU's user waiting.
    fn scale(&self, gpu: usize, cpu: usize) -> usize {
        self.size.choose(if self.device.breadth() > 1 { gpu } else { cpu }, 64)
    }

    fn products(&mut self) -> Result<()> {
        let (rng, mut out) = (&mut Rng::with_seed(1), B::Tensor::default());
        let (deep, wide) = (self.scale(16_384, 8192), self.scale(16_384, 16_384));
        let large = weights(rng, deep, 1, wide, Activation::None);
        let mut formats = vec![(Precision::Int8, "int8"), (Precision::F32, B::FULL_PRECISION.0)];
        let mut shapes = vec![[self.scale(4096, 256), self.scale(4096, 2048), self.scale(4096, 2048)]];
        if self.device.breadth() > 1 {
            formats.extend([(Precision::Bf16, "bf16"), (Precision::TrueF32, "true f32")]);
            // Those of a thinker of four billion weights, with a chunk of a prompt and with a large batch.
            let layer = [[1024, 2560, 6144], [1024, 2560, 19_456], [1024, 9728, 2560], [128, 2560, 6144]];
            shapes.extend(self.size.choose(&layer[..], &[]));
        }
        for &(precision, name) in &formats {
            let (matrix, cost) =
                (self.device.matrix(&large, precision), Cost::Bytes(weight_bytes::<B>(deep * wide, precision)));
            for rows in [1, 8, 32] {
                let x = random_tensor(self.device, rng, rows, deep);
                self.row(&format!("GEMV {rows} x {deep} x {wide}, {name}"), cost, |b| {
                    b.linear(&x, &matrix, &mut out, Merge::SET)
                })?;
            }
        }
        for shape @ [rows, inputs, cols] in shapes {
            let (layer, x) =
                (weights(rng, inputs, 1, cols, Activation::None), random_tensor(self.device, rng, rows, inputs));
            for &(precision, name) in &formats {
                let matrix = self.device.matrix(&layer, precision);
                self.row(&format!("GEMM {rows} x {inputs} x {cols}, {name}"), Cost::Gemm(shape), |b| {
                    b.linear(&x, &matrix, &mut out, Merge::SET)
                })?;
            }
        }
        let rows = self.scale(65_536, 4096);
        let matrix = self.device.matrix(&weights(rng, 64, 7, 64, Activation::None), Precision::F32);
        let (x, span) = (random_tensor(self.device, rng, rows, 64), [ConvSpan::same(0..rows, 7, 3)]);
        let conv = Conv { dilation: 3, leak: 0.1, ..Conv::over(&span) };
        let cost = Cost::Operations(2 * rows * 7 * 64 * 64);
        self.row(&format!("convolution {rows} x 64, 7 taps"), cost, |b| {
            b.conv(&x, &matrix, &conv, &mut out, Merge::plus(&x))
        })
    }

    /// A layer of Qwen3-Omni's thinker, or on a CPU a part of one.
    fn experts(&mut self) -> Result<()> {
        let (width, hidden) = self.size.choose((2048, 768), (64, 64));
        let (rng, experts) = (&mut Rng::with_seed(1), self.scale(128, 16).min(self.size.choose(128, 8)));
        let [up, down] = [(width, hidden, Activation::SwiGlu), (hidden, width, Activation::None)].map(
            |(inputs, cols, activation)| {
                let layer = weights(rng, inputs, 1, cols, activation);
                let matrices = (0..experts).map(|_| self.device.matrix(&layer, Precision::Int8)).collect();
                self.device.experts(matrices)
            },
        );
        let mixture = Mixture { up, down, routing: Routing { experts, chosen: 8, renormalises: true, shared: 0 } };
        let each = 3 * width * hidden;
        for rows in [experts / 8, self.scale(2048, 64)] {
            // The rows take the experts in turn, so the fewer of the two read every expert once.
            let scores = Vec::from_iter(
                (0..rows * experts).map(|at| f32::from(at % experts / 8 == at / experts % (experts / 8))),
            );
            let (scores, x) = (self.device.tensor(&scores, experts), random_tensor(self.device, rng, rows, width));
            let mut out = random_tensor(self.device, rng, rows, width);
            let cost = match rows == experts / 8 {
                true => Cost::Bytes(weight_bytes::<B>(experts * each, Precision::Int8)),
                false => Cost::Operations(2 * 8 * rows * each),
            };
            self.row(&format!("{rows} rows through 8 of {experts} experts, int8"), cost, |b| {
                b.mix_experts(&x, &scores, &mixture, &mut out)
            })?;
        }
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let (rng, tokens, sequences) = (&mut Rng::with_seed(1), self.scale(4096, 1024), self.size.choose(32, 2));
        let (shape, count) = (KvShape { layers: 1, heads: 5, head_dim: 64 }, sequences * tokens / PAGE_TOKENS);
        let (mut kv, mut pages, mut decoding) = (self.device.kv(shape, count), Pages::new(count), Layout::default());
        let (mut x, rotary) = (
            random_tensor(self.device, rng, tokens, 25 * 64),
            self.device.tensor(&vec![0.5_f32.sqrt(); tokens * 64], 64),
        );
        let (mut batch, mut out) = Default::default();
        for _ in 0..sequences {
            let mut table = PageTable::default();
            pages.extend(&mut table, tokens, |_, _| {}).expect("there are pages for every sequence");
            self.device.write_batch(&Layout::single(&table), &mut batch);
            self.device.store_kv(&mut x, None, &batch, &mut kv, 0);
            decoding.push(1, &table);
        }
        let cost = Cost::Bytes(tokens * 64 * (15 * 8 + 10 * 6));
        self.row(&format!("rotary and cache write, {tokens} tokens"), cost, |b| {
            b.store_kv(&mut x, Some(&rotary), &batch, &mut kv, 0)
        })?;
        let attention = Attention { layer: 0, heads: 15, causal: false, relative: None };
        let cost = Cost::Operations(4 * tokens * tokens * 15 * 64);
        self.row(&format!("attention among {tokens} tokens, 15 heads"), cost, |b| {
            b.attend(&x, &attention, &batch, &kv, &mut out)
        })?;
        self.device.write_batch(&decoding, &mut batch);
        let (x, cost) =
            (random_tensor(self.device, rng, sequences, 15 * 64), Cost::Bytes(sequences * tokens * 10 * 64 * 2));
        self.row(&format!("attention of {sequences} decodes over {tokens} tokens"), cost, |b| {
            b.attend(&x, &attention, &batch, &kv, &mut out)
        })
    }

    fn small_kernels(&mut self) -> Result<()> {
        let (rows, vocabulary) = (self.scale(16_384, 4096), self.size.choose(49_280, 101));
        let (rng, b, mut out) = (&mut Rng::with_seed(1), &mut *self.device, B::Tensor::default());
        let (x, norm, order) = (
            random_tensor(b, rng, rows, 960),
            random_norm(b, rng, 960, true),
            indices(b, &Vec::from_iter(0..rows as u32)),
        );
        let (table, logits) = (
            b.matrix(&weights(rng, 960, 1, 64, Activation::None), Precision::Int8),
            random_tensor(b, rng, 1, vocabulary),
        );
        let (few, knots) = (indices(b, &Vec::from_iter(0..64)), random_tensor(b, rng, 64, 29));
        let (mut pair, mut noise) = (random_tensor(b, rng, 64, 2), random_tensor(b, rng, 64, 480));
        let both_ways = Cost::Bytes(2 * rows * 960 * size_of::<f32>());
        self.row(&format!("norm {rows} x 960"), both_ways, |b| b.norm(&x, &norm, Activation::None, &mut out, false))?;
        self.row(&format!("gather {rows} x 960"), both_ways, |b| b.gather(&x, &order, &mut out, false))?;
        self.row("embed 64 tokens", Cost::Latency, |b| b.embed(&table, &few, &mut out))?;
        let (rule, mut sampled) =
            (SamplingParams { temperature: 0.8, draw: 0.5, ..Default::default() }, Samples::default());
        self.row("sample a token and read it back", Cost::Latency, |b| {
            b.sample(&logits, [rule].into_iter(), &mut sampled)
        })?;
        self.row("spline and gaussians, 64 rows", Cost::Latency, |b| {
            b.invert_spline(&knots, 5.0, &mut pair, 0);
            b.gather(&x, &few, &mut out, false);
            b.sample_gaussians(&out, &few, &mut noise);
        })
    }

    fn stages(&mut self, precision: Precision) -> Result<()> {
        const PROMPT: usize = 128;
        let (size, mut thinker) = (self.size, Thinker::new(self.device, self.size, precision)?);
        let llama::Config { width, hidden, layers, heads, kv_heads, head_dim, vocabulary, .. } = thinker.llama.config;
        let layer = width * ((2 * heads + 2 * kv_heads) * head_dim + 3 * hidden);
        self.row("thinker: prefill 128 tokens", Cost::Operations(2 * PROMPT * layers * layer), |b| {
            thinker.rewind(0);
            thinker.step(b, &[PROMPT]);
        })?;
        thinker.step(self.device, &[1, PROMPT, PROMPT, PROMPT, PROMPT, PROMPT, PROMPT, PROMPT]);
        for batch in [1, 8] {
            let cache = batch * PROMPT * layers * 2 * kv_heads * head_dim * size_of::<u16>();
            let cost = Cost::Bytes(weight_bytes::<B>(layers * layer + vocabulary * width, precision) + cache);
            self.row(&format!("thinker: a decode step for {batch}"), cost, |b| {
                thinker.rewind(PROMPT);
                thinker.step(b, &vec![1; batch]);
            })?;
        }
        let mut sight = trial::sight(self.device, size, precision)?;
        self.row("sight: one frame", Cost::Latency, |b| drop(sight(b)))?;
        let mut whisper = trial::hearing(self.device, size, precision)?;
        self.row("hearing: a 10 s window, and 10 steps", Cost::Latency, |b| drop(whisper(b)))?;
        let (mut hearing, mut voice) =
            (parakeet::trial::hearing(self.device, size, precision)?, trial::voice(self.device, size)?);
        self.row("Parakeet: 3 s, and 20 steps", Cost::Latency, |b| drop(hearing(b)))?;
        self.row("talker and code2wav: a first chunk", Cost::Latency, |b| drop(voice(b)))?;
        self.row("a turn: both, with 20 tokens read and 6 written", Cost::Latency, |b| {
            hearing(b);
            thinker.rewind(24);
            [20, 1, 1, 1, 1, 1].into_iter().for_each(|rows| thinker.step(b, &[rows]));
            voice(b);
        })
    }
}

fn weight_bytes<B: Instrument>(count: usize, precision: Precision) -> usize {
    match precision {
        Precision::Int8 => count + count / QUANT_BLOCK * size_of::<u16>(),
        Precision::Int16 | Precision::Bf16 => count * size_of::<i16>(),
        Precision::TrueF32 => count * size_of::<f32>(),
        Precision::F32 => count * B::FULL_PRECISION.1,
    }
}
