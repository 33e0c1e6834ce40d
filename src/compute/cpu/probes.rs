//! A CPU's limits, for `antiphon doctor`.

use std::hint::black_box;

use super::Cpu;
use super::memory::{Arena, Block};
use super::pool::share;
use super::simd::{LANES, Simd, dispatch};
use crate::compute::{Instrument, Peaks};

/// Independent sums: enough to hide a multiplier's latency, and few enough for the registers.
const CHAINS: usize = 6;
const WIDE_CHAINS: usize = 12;
/// One stream of reads does not keep memory busy.
const STREAMS: usize = 8;

impl Instrument for Cpu {
    /// Room for another order of summation, and for nothing else.
    const TOLERANCE: f32 = 2e-5;
    const ROUNDS_INPUTS: bool = true;
}

impl Peaks for Cpu {
    type Stock = Block<f32>;

    fn stock(&mut self, bytes: usize) -> Block<f32> {
        let mut stock = Arena::default().allocate(bytes / size_of::<f32>());
        stock.fill(1.0);
        stock
    }

    /// Only reads, as a decode step does.
    fn move_bytes(&mut self, stock: &Block<f32>) {
        let (isa, threads, runs) =
            (self.isa, self.pool.threads(), stock.as_chunks::<LANES>().0.as_chunks::<CHAINS>().0);
        self.pool.run(threads, &|task, _| dispatch!(isa, s => add_up(s, &runs[share(runs.len(), threads, task)])));
    }

    /// In f32. Int8 products can go past this.
    fn multiply_flat_out(&mut self, rounds: usize) -> f64 {
        let (isa, threads, rounds) = (self.isa, self.pool.threads(), 64 * rounds);
        self.pool.run(threads, &|_, _| dispatch!(isa, s => multiply(s, rounds)));
        (threads * rounds * WIDE_CHAINS * LANES * 2) as f64
    }
}

#[inline(always)]
fn add_up<S: Simd>(s: S, runs: &[[[f32; LANES]; CHAINS]]) {
    let mut sums = [s.splat(0.0); CHAINS];
    let part = runs.len() / STREAMS;
    for at in 0..part {
        for stream in 0..STREAMS {
            for (sum, values) in sums.iter_mut().zip(&runs[stream * part + at]) {
                *sum = s.add(*sum, s.load(values));
            }
        }
    }
    black_box(sums);
}

#[inline(always)]
fn multiply<S: Simd>(s: S, rounds: usize) {
    if S::WIDE { spin::<S, WIDE_CHAINS>(s, rounds) } else { spin::<S, CHAINS>(s, rounds * WIDE_CHAINS / CHAINS) }
}

#[inline(always)]
fn spin<S: Simd, const N: usize>(s: S, rounds: usize) {
    let (factor, mut sums) = (s.splat(black_box(0.5)), black_box([s.splat(1.0); N]));
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = s.fma(*sum, factor, factor);
        }
    }
    black_box(sums);
}
