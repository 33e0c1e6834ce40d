//! Vector maths over any instruction set.

use super::simd::{LANES, Simd};
use crate::compute::Activation;
use crate::compute::rounding::{EXP2_FLOOR, EXP2_SERIES};

/// Adding this leaves a float no bits for a fraction, which rounds it to the nearest whole number.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The first [`LANES`] values, with `fill` in place of any that are missing.
#[inline(always)]
pub fn load_or<S: Simd>(s: S, values: &[f32], fill: f32) -> S::V {
    match values.first_chunk() {
        Some(whole) => s.load(whole),
        None => s.load(&padded(values, fill)),
    }
}

/// After a leaky ReLU, and with zeros for any that are missing.
#[inline(always)]
pub fn load_leaky<S: Simd>(s: S, values: &[f32], leak: f32) -> S::V {
    let loaded = load_or(s, values, 0.0);
    s.max(loaded, s.mul(loaded, s.splat(leak)))
}

#[cold]
fn padded(values: &[f32], fill: f32) -> [f32; LANES] {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(fill))
}

/// Stores as many lanes as fit.
#[inline(always)]
pub fn store_into<S: Simd>(s: S, v: S::V, out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = s.store(v),
        None => out.copy_from_slice(&s.store(v)[..out.len()]),
    }
}

#[inline(always)]
pub fn abs<S: Simd>(s: S, x: S::V) -> S::V {
    s.max(x, s.sub(s.splat(0.0), x))
}

/// Coefficients from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::V, coefficients: [f32; N]) -> S::V {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.fma(sum, x, s.splat(coefficient));
    }
    sum
}

/// `2^n * e^r` with a Taylor series for the small remainder `r`; relative error under 3e-6. The input is held
/// within ±60, so that products of results stay clear of the slow subnormal range.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    let x = s.min(s.max(x, s.splat(-60.0)), s.splat(60.0));
    let exponent_bias = s.splat(ROUNDER + 127.0);
    let biased = s.fma(x, s.splat(std::f32::consts::LOG2_E), exponent_bias);
    let r = s.fma(s.sub(biased, exponent_bias), s.splat(-std::f32::consts::LN_2), x);
    let series = polynomial(s, r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    s.mul(series, s.shift_to_exponent(biased))
}

/// `2^x` for attention's weights, where `x` is at most zero. Every instruction set gives the same bits. The vectors
/// go through each stage together, because one alone would wait on its own results.
#[inline(always)]
pub fn exp2<S: Simd, const N: usize>(s: S, mut x: [S::V; N]) -> [S::V; N] {
    let exponent_bias = s.splat(ROUNDER + 127.0);
    let (mut biased, mut series) = (x, [s.splat(EXP2_SERIES[0]); N]);
    for n in 0..N {
        x[n] = s.max(x[n], s.splat(EXP2_FLOOR));
        biased[n] = s.add(x[n], exponent_bias);
    }
    for n in 0..N {
        x[n] = s.sub(x[n], s.sub(biased[n], exponent_bias));
    }
    for &coefficient in &EXP2_SERIES[1..] {
        for n in 0..N {
            series[n] = s.exact_fma(series[n], x[n], s.splat(coefficient));
        }
    }
    for n in 0..N {
        series[n] = s.fma(series[n], s.shift_to_exponent(biased[n]), s.splat(-EXP2_FLOOR.exp2()));
    }
    series
}

/// `numerator * sigmoid(x)`
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, numerator: S::V, x: S::V) -> S::V {
    s.div(numerator, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

#[inline(always)]
fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    s.sub(times_sigmoid(s, s.splat(2.0), s.add(x, x)), s.splat(1.0))
}

/// `numerator` times the normal distribution at `x`, as that is approximated with `tanh`.
#[inline(always)]
fn times_gelu_gate<S: Simd>(s: S, numerator: S::V, x: S::V) -> S::V {
    let (linear, cubic) = (s.splat(1.595_769), s.splat(0.071_354_816));
    times_sigmoid(s, numerator, s.mul(x, s.fma(s.mul(x, x), cubic, linear)))
}

/// With the normal tail of Abramowitz and Stegun 26.2.17, which is within 7.5e-8.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::V) -> S::V {
    let size = abs(s, x);
    let t = s.div(s.splat(1.0), s.fma(size, s.splat(0.231_641_9), s.splat(1.0)));
    let series = s.mul(t, polynomial(s, t, [1.330_274_4, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53]));
    let density = s.mul(exp(s, s.mul(s.mul(x, x), s.splat(-0.5))), s.splat(0.398_942_3));
    s.sub(s.max(x, s.splat(0.0)), s.mul(size, s.mul(density, series)))
}

/// Only a gated activation reads `b`.
#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, a: S::V, b: S::V) -> S::V {
    match activation {
        Activation::None => a,
        Activation::Relu => s.max(a, s.splat(0.0)),
        Activation::Gelu => gelu(s, a),
        Activation::GeluTanh => times_gelu_gate(s, a, a),
        Activation::GeGlu => times_gelu_gate(s, s.mul(a, b), a),
        Activation::Relu2 => s.mul(a, s.max(a, s.splat(0.0))),
        Activation::Elu => s.max(a, s.sub(exp(s, s.min(a, s.splat(0.0))), s.splat(1.0))),
        Activation::Tanh => tanh(s, a),
        Activation::Silu => times_sigmoid(s, a, a),
        Activation::Glu => times_sigmoid(s, a, b),
        Activation::SwiGlu => times_sigmoid(s, s.mul(a, b), a),
        Activation::TanhSigmoid => times_sigmoid(s, tanh(s, a), b),
    }
}

#[inline(always)]
pub fn activate_all<S: Simd>(s: S, activation: Activation, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
        let x = load_or(s, x, 0.0);
        store_into(s, activate(s, activation, x, x), out);
    }
}

#[inline(always)]
pub fn lstm_cell<S: Simd>(s: S, gates: &[f32], cell: &mut [f32], hidden: &mut [f32]) {
    let cols = cell.len();
    for at in (0..cols).step_by(LANES) {
        let kept = times_sigmoid(s, load_or(s, &cell[at..], 0.0), load_or(s, &gates[cols + at..], 0.0));
        let new = tanh(s, load_or(s, &gates[2 * cols + at..], 0.0));
        let sum = s.add(kept, times_sigmoid(s, new, load_or(s, &gates[at..], 0.0)));
        store_into(s, sum, &mut cell[at..]);
        store_into(s, times_sigmoid(s, tanh(s, sum), load_or(s, &gates[3 * cols + at..], 0.0)), &mut hidden[at..]);
    }
}

/// `x + height * sin(frequency * x)²`. The square repeats every half turn, so a Taylor series need only reach a
/// quarter, where it is within 6e-8.
#[inline(always)]
pub fn snake_vector<S: Simd>(s: S, x: S::V, frequency: S::V, height: S::V) -> S::V {
    use std::f32::consts::{FRAC_1_PI, PI};
    let half_turns = s.mul(s.mul(x, frequency), s.splat(FRAC_1_PI));
    let whole = s.sub(s.add(half_turns, s.splat(ROUNDER)), s.splat(ROUNDER));
    let angle = s.mul(s.sub(half_turns, whole), s.splat(PI));
    let series = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    let wave = s.mul(angle, polynomial(s, s.mul(angle, angle), series));
    s.fma(s.mul(wave, wave), height, x)
}

#[inline(always)]
pub fn snake<S: Simd>(s: S, x: &[f32], frequencies: &[f32], heights: &[f32], out: &mut [f32]) {
    for (at, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
        let (frequency, height) = (load_or(s, &frequencies[at..], 0.0), load_or(s, &heights[at..], 0.0));
        store_into(s, snake_vector(s, load_or(s, &x[at..], 0.0), frequency, height), out);
    }
}

#[inline(always)]
pub fn largest<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut top = s.splat(f32::MIN);
    for chunk in values.chunks(LANES) {
        top = s.max(top, load_or(s, chunk, f32::MIN));
    }
    s.max_lane(top)
}

#[inline(always)]
pub fn log_sum_exp<S: Simd>(s: S, values: &[f32]) -> f32 {
    let top = largest(s, values);
    let mut sum = s.splat(0.0);
    for chunk in values.chunks(LANES) {
        sum = s.add(sum, exp(s, s.sub(load_or(s, chunk, f32::MIN), s.splat(top))));
    }
    top + s.sum_lanes(sum).ln()
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sum = s.fma(load_or(s, a, 0.0), load_or(s, b, 0.0), sum);
    }
    s.sum_lanes(sum)
}
