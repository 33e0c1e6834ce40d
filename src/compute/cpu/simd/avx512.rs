//! AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.

use std::arch::asm;
use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::transmute;

use super::{Int8Rows, LANES, Pair, Prefetch, Simd, Tile, WeightBlock, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type V = __m512;
    type I = __m512i;
    type Pairs = __m512i;
    const WIDE: bool = true;
    const INT16_ROWS: usize = 8;
    const WEIGHT_BIAS: u8 = 128;

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { black_box(enter as unsafe fn(_) -> T)(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(from.as_ptr()) }
        fn load_f16(from: &[u16; LANES]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
        fn store(v: __m512) -> [f32; LANES] { transmute::<__m512, [f32; LANES]>(v) }
        fn store_i16(v: __m512) -> [i16; LANES] {
            transmute::<__m256i, [i16; LANES]>(_mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)))
        }
        fn store_i8(v: __m512) -> [i8; LANES] {
            transmute::<__m128i, [i8; LANES]>(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v)))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn shift_to_exponent(v: __m512) -> __m512 { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v))) }
        fn sum_lanes(v: __m512) -> f32 { _mm512_reduce_add_ps(v) }
        fn max_lane(v: __m512) -> f32 { _mm512_reduce_max_ps(v) }
        fn zero_sums() -> __m512i { _mm512_setzero_si512() }
        fn splat_pair(pair: Pair) -> __m512i { _mm512_set1_epi32(transmute::<Pair, i32>(pair)) }
        fn load_pairs(from: &[Pair; LANES]) -> __m512i { _mm512_loadu_si512(from.as_ptr().cast()) }
        fn dot_pairs(a: __m512i, b: __m512i, sum: __m512i) -> __m512i { vpdpwssd(a, b, sum) }
        fn to_float(v: __m512i) -> __m512 { _mm512_cvtepi32_ps(v) }
    }

    /// `vpdpbusd` multiplies unsigned by signed bytes. The weights are stored 128 too high, and each sum starts
    /// from the block's correction for that.
    #[inline(always)]
    fn int8_tile<const R: usize>(self, rows: Int8Rows, panel: &[WeightBlock], ahead: &mut Prefetch, tile: &mut Tile) {
        let rows = rows.take::<R>(panel.len());
        for (at, block) in panel.iter().enumerate() {
            // SAFETY: `self` proves that the CPU has the instructions, and each load is one half of an array of 128 bytes.
            unsafe {
                let mut sums = [[_mm512_setzero_si512(); 2]; R];
                for r in 0..R {
                    sums[r] = [_mm512_set1_epi32(rows[r][at].correction); 2];
                }
                for (quad, weights) in block.quads.iter().enumerate() {
                    ahead.advance(true);
                    let low = _mm512_loadu_si512(weights.as_ptr().cast());
                    let high = _mm512_loadu_si512(weights[LANES..].as_ptr().cast());
                    for r in 0..R {
                        let inputs = _mm512_set1_epi32(rows[r][at].quad(quad));
                        sums[r] = [
                            _mm512_dpbusd_epi32(sums[r][0], low, inputs),
                            _mm512_dpbusd_epi32(sums[r][1], high, inputs),
                        ];
                    }
                }
                for (half, steps) in block.steps.iter().enumerate() {
                    let steps = self.load_f16(steps);
                    for r in 0..R {
                        let scale = self.mul(steps, self.splat(rows[r][at].step));
                        let total = self.fma(_mm512_cvtepi32_ps(sums[r][half]), scale, self.load(&tile.0[r][half]));
                        tile.0[r][half] = self.store(total);
                    }
                }
            }
        }
    }
}

/// Given the intrinsic, the compiler often splits this into a multiply and an add, which takes half as long again.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn vpdpwssd(a: __m512i, b: __m512i, mut sum: __m512i) -> __m512i {
    // SAFETY: it touches only these registers, and this function has the features that it needs.
    unsafe {
        asm!(
            "vpdpwssd {sum}, {a}, {b}",
            sum = inout(zmm_reg) sum,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
