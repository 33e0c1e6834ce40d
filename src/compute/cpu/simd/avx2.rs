//! AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::transmute;

use super::{Int8Rows, LANES, Pair, Prefetch, Simd, Tile, WeightBlock, intrinsics};
use crate::compute::cpu::int8::InputBlock;

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

type V = [__m256; 2];
type I = [__m256i; 2];

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type V = V;
    type I = I;
    type Pairs = I;
    const WIDE: bool = false;
    const INT16_ROWS: usize = 4;
    const WEIGHT_BIAS: u8 = 0;
    const SPLITS_SIGNS: bool = true;

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { black_box(enter as unsafe fn(_) -> T)(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> V { [_mm256_set1_ps(value); 2] }
        fn load(from: &[f32; LANES]) -> V { [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())] }
        fn load_f16(from: &[u16; LANES]) -> V {
            let [low, high] = transmute::<[u16; LANES], [__m128i; 2]>(*from);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
        fn store(v: V) -> [f32; LANES] { transmute::<V, [f32; LANES]>(v) }
        fn store_i16(v: V) -> [i16; LANES] {
            // Packing works within each 128-bit half, so the middle quarters change places.
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
            transmute::<__m256i, [i16; LANES]>(_mm256_permute4x64_epi64::<0b11_01_10_00>(words))
        }
        fn store_i8(v: V) -> [i8; LANES] {
            let [low, high] = transmute::<[i16; LANES], [__m128i; 2]>(Self(()).store_i16(v));
            transmute::<__m128i, [i8; LANES]>(_mm_packs_epi16(low, high))
        }
        fn add(a: V, b: V) -> V { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
        fn sub(a: V, b: V) -> V { [_mm256_sub_ps(a[0], b[0]), _mm256_sub_ps(a[1], b[1])] }
        fn mul(a: V, b: V) -> V { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
        fn div(a: V, b: V) -> V { [_mm256_div_ps(a[0], b[0]), _mm256_div_ps(a[1], b[1])] }
        fn max(a: V, b: V) -> V { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
        fn min(a: V, b: V) -> V { [_mm256_min_ps(a[0], b[0]), _mm256_min_ps(a[1], b[1])] }
        fn fma(a: V, b: V, c: V) -> V { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
        fn shift_to_exponent(v: V) -> V {
            let [low, high] = transmute::<V, [__m256i; 2]>(v);
            transmute::<[__m256i; 2], V>([_mm256_slli_epi32::<23>(low), _mm256_slli_epi32::<23>(high)])
        }
        fn sum_lanes(v: V) -> f32 {
            let [low, high] = transmute::<__m256, [__m128; 2]>(_mm256_add_ps(v[0], v[1]));
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(v: V) -> f32 {
            let [low, high] = transmute::<__m256, [__m128; 2]>(_mm256_max_ps(v[0], v[1]));
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn zero_sums() -> I { [_mm256_setzero_si256(); 2] }
        fn splat_pair(pair: Pair) -> I { [_mm256_set1_epi32(transmute::<Pair, i32>(pair)); 2] }
        fn load_pairs(from: &[Pair; LANES]) -> I {
            [_mm256_loadu_si256(from.as_ptr().cast()), _mm256_loadu_si256(from[8..].as_ptr().cast())]
        }
        fn dot_pairs(a: I, b: I, sum: I) -> I {
            let products = [_mm256_madd_epi16(a[0], b[0]), _mm256_madd_epi16(a[1], b[1])];
            [_mm256_add_epi32(sum[0], products[0]), _mm256_add_epi32(sum[1], products[1])]
        }
        fn to_float(v: I) -> V { [_mm256_cvtepi32_ps(v[0]), _mm256_cvtepi32_ps(v[1])] }
    }

    #[inline(always)]
    fn int8_tile<const R: usize>(self, rows: Int8Rows, panel: &[WeightBlock], ahead: &mut Prefetch, tile: &mut Tile) {
        let rows = rows.take::<R>(panel.len());
        for (at, block) in panel.iter().enumerate() {
            if R == 1 {
                self.int8_rows([&rows[0][at]], block, Some((&mut *ahead, true)), &mut tile.0);
                continue;
            }
            self.int8_rows([&rows[0][at], &rows[1][at]], block, Some((&mut *ahead, R <= 4)), &mut tile.0);
            for first in (2..R - 1).step_by(2) {
                self.int8_rows([&rows[first][at], &rows[first + 1][at]], block, None, &mut tile.0[first..]);
            }
            if R % 2 == 1 {
                self.int8_rows([&rows[R - 1][at]], block, None, &mut tile.0[R - 1..]);
            }
        }
    }
}

impl Avx2 {
    /// One block of up to two rows, by all the columns: as many sums as the registers hold.
    ///
    /// `vpmaddubsw` multiplies unsigned by signed bytes and saturates at 16 bits, where two products of 127 by 128 fit.
    /// So each input's sign moves to its weight. Inverting the weight's bits leaves the multipliers' ports free, which
    /// `vpsignb` would not, and gives one less than its negative, which the block's correction makes up for.
    #[inline(always)]
    fn int8_rows<const H: usize>(
        self,
        rows: [&InputBlock; H],
        block: &WeightBlock,
        mut ahead: Option<(&mut Prefetch, bool)>,
        totals: &mut [[[f32; LANES]; 2]],
    ) {
        // SAFETY: `self` proves that the CPU has the instructions, and each load covers eight of a panel's columns.
        unsafe {
            let mut sums = [[_mm256_setzero_si256(); 4]; H];
            for r in 0..H {
                sums[r] = [_mm256_set1_epi32(rows[r].correction); 4];
            }
            for (quad, columns) in block.quads.iter().enumerate() {
                if let Some((ahead, is_near)) = &mut ahead {
                    ahead.advance(*is_near);
                }
                for r in 0..H {
                    let (sizes, signs) =
                        (_mm256_set1_epi32(rows[r].quad(quad)), _mm256_set1_epi32(rows[r].quad_signs(quad)));
                    for (sum, weights) in sums[r].iter_mut().zip(columns.as_chunks::<8>().0) {
                        let signed = _mm256_xor_si256(signs, _mm256_loadu_si256(weights.as_ptr().cast()));
                        let pairs = _mm256_maddubs_epi16(sizes, signed);
                        *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    }
                }
            }
            for (half, steps) in block.steps.iter().enumerate() {
                let steps = self.load_f16(steps);
                for r in 0..H {
                    let sum = self.to_float([sums[r][2 * half], sums[r][2 * half + 1]]);
                    let scale = self.mul(steps, self.splat(rows[r].step));
                    totals[r][half] = self.store(self.fma(sum, scale, self.load(&totals[r][half])));
                }
            }
        }
    }
}
