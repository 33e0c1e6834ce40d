//! Plain loops over arrays, for any CPU. The compiler vectorises them as far as the target allows.

use std::array::from_fn;

use half::f16;

use super::{Int8Rows, LANES, Pair, Prefetch, Simd, Tile, WeightBlock};
use crate::compute::cpu::int8::InputBlock;
use crate::compute::cpu::math::ROUNDER;

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type V = [f32; LANES];
type I = [i32; LANES];

macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident),*) { $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: V),*) -> V {
            from_fn(|lane| {
                $(let $arg = $arg[lane];)*
                $body
            })
        }
    )*};
}

impl Simd for Portable {
    type V = V;
    type I = I;
    type Pairs = [Pair; LANES];
    const WIDE: bool = false;
    /// With more, the compiler does not find the target's own instruction for a pair of products.
    const INT16_ROWS: usize = 1;
    const WEIGHT_BIAS: u8 = 0;

    #[inline(never)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> V {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, from: &V) -> V {
        *from
    }

    fn load_f16(self, from: &[u16; LANES]) -> V {
        from.map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    fn store(self, v: V) -> V {
        v
    }

    #[inline(always)]
    fn store_i16(self, v: V) -> [i16; LANES] {
        from_fn(|lane| (v[lane].min(i16::MAX.into()) + ROUNDER).to_bits() as i16)
    }

    fn store_i8(self, v: V) -> [i8; LANES] {
        v.map(|value| value as i8)
    }

    lanewise! {
        fn add(a, b) { a + b }
        fn sub(a, b) { a - b }
        fn mul(a, b) { a * b }
        fn div(a, b) { a / b }
        fn max(a, b) { if a > b { a } else { b } }
        fn min(a, b) { if a < b { a } else { b } }
        fn fma(a, b, c) { if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c } }
        fn exact_fma(a, b, c) {
            if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { (f64::from(a) * f64::from(b) + f64::from(c)) as f32 }
        }
        fn shift_to_exponent(v) { f32::from_bits(v.to_bits() << 23) }
    }

    fn sum_lanes(self, v: V) -> f32 {
        v.iter().sum()
    }

    fn max_lane(self, v: V) -> f32 {
        v.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn zero_sums(self) -> I {
        [0; LANES]
    }

    #[inline(always)]
    fn splat_pair(self, pair: Pair) -> Self::Pairs {
        [pair; LANES]
    }

    #[inline(always)]
    fn load_pairs(self, from: &[Pair; LANES]) -> Self::Pairs {
        *from
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Pairs, b: Self::Pairs, sum: I) -> I {
        from_fn(|lane| {
            let product = |at: usize| i32::from(a[lane][at]) * i32::from(b[lane][at]);
            sum[lane].wrapping_add(product(0).wrapping_add(product(1)))
        })
    }

    #[inline(always)]
    fn to_float(self, v: I) -> V {
        from_fn(|lane| v[lane] as f32)
    }

    fn int8_tile<const R: usize>(self, rows: Int8Rows, panel: &[WeightBlock], _: &mut Prefetch, tile: &mut Tile) {
        let rows = rows.take::<R>(panel.len());
        for (at, block) in panel.iter().enumerate() {
            let steps = block.steps.each_ref().map(|steps| self.load_f16(steps));
            for (row, totals) in rows.iter().zip(&mut tile.0) {
                add_block(&row[at], block, steps.as_flattened(), totals.as_flattened_mut());
            }
        }
    }
}

#[inline(never)]
fn add_block(inputs: &InputBlock, block: &WeightBlock, steps: &[f32], totals: &mut [f32]) {
    let mut sums = [0; 2 * LANES];
    for (inputs, weights) in inputs.values.as_chunks::<4>().0.iter().zip(&block.quads) {
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum += (0..4).map(|i| i32::from(inputs[i]) * i32::from(weights[i] as i8)).sum::<i32>();
        }
    }
    for ((total, sum), step) in totals.iter_mut().zip(sums).zip(steps) {
        *total += sum as f32 * (step * inputs.step);
    }
}
