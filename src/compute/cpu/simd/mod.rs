//! Instruction sets. A kernel is written once over [`Simd`], and [`dispatch!`] picks the set at run time.
//!
//! Everything that a kernel calls must be `#[inline(always)]`, closures too: only code that ends up inside
//! [`Simd::vectorize`] is compiled with the set's features.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use super::int8::{Int8Rows, WeightBlock};
use super::int16::Pair;
use super::tile::{Prefetch, Tile};

pub const LANES: usize = 16;

/// Holding a value proves that this CPU has the instructions.
pub trait Simd: Copy + Send + Sync {
    /// [`LANES`] floats, in however many registers that takes.
    type V: Copy;
    /// [`LANES`] 32-bit integers.
    type I: Copy;
    /// [`LANES`] pairs of 16-bit integers.
    type Pairs: Copy;
    /// The registers hold a whole [`Tile`], not just a quarter of one.
    const WIDE: bool;
    /// How many rows of a 16-bit product it is best to multiply at once.
    const INT16_ROWS: usize;
    /// Added to each int8 weight, where the multiply wants them unsigned.
    const WEIGHT_BIAS: u8;
    /// The multiply wants the inputs unsigned instead, so their sizes and signs are kept apart.
    const SPLITS_SIGNS: bool = false;

    /// Runs `kernel` as a function of its own, with all the registers to itself. The call is through an opaque
    /// pointer, because `#[inline(never)]` is not honoured between functions that have the same target features.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::V;
    fn load(self, from: &[f32; LANES]) -> Self::V;
    fn load_f16(self, from: &[u16; LANES]) -> Self::V;
    fn store(self, v: Self::V) -> [f32; LANES];
    /// Rounds to the nearest, and saturates at the top.
    fn store_i16(self, v: Self::V) -> [i16; LANES];
    /// The lanes must be whole numbers within range.
    fn store_i8(self, v: Self::V) -> [i8; LANES];

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The same, rounded only once, even where that is slow.
    #[inline(always)]
    fn exact_fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        self.fma(a, b, c)
    }
    /// Shifts each lane's bits left by 23, from the end of the mantissa into the exponent.
    fn shift_to_exponent(self, v: Self::V) -> Self::V;
    fn sum_lanes(self, v: Self::V) -> f32;
    fn max_lane(self, v: Self::V) -> f32;

    fn zero_sums(self) -> Self::I;
    fn splat_pair(self, pair: Pair) -> Self::Pairs;
    fn load_pairs(self, from: &[Pair; LANES]) -> Self::Pairs;
    /// `a[0] * b[0] + a[1] * b[1] + sum` in each lane, wrapping.
    fn dot_pairs(self, a: Self::Pairs, b: Self::Pairs, sum: Self::I) -> Self::I;
    fn to_float(self, v: Self::I) -> Self::V;

    /// Adds the products of `R` rows with a panel's blocks to the first `R` rows of `tile`.
    fn int8_tile<const R: usize>(self, rows: Int8Rows, panel: &[WeightBlock], ahead: &mut Prefetch, tile: &mut Tile);
}

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable),
}

impl Isa {
    /// What this CPU can run, fastest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let native = [avx512::Avx512::detect().map(Self::Avx512), avx2::Avx2::detect().map(Self::Avx2)];
        #[cfg(not(target_arch = "x86_64"))]
        let native: [Option<Self>; 0] = [];
        native.into_iter().flatten().chain([Self::Portable(portable::Portable)])
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable(_) => "portable",
        }
    }
}

/// Evaluates `$kernel` with `$simd` bound to the instruction set in `$isa`.
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $kernel:expr) => {{
        use $crate::compute::cpu::simd::{Isa, Simd};
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $kernel,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                || $kernel,
            ),
            Isa::Portable($simd) => $simd.vectorize(
                #[inline(always)]
                || $kernel,
            ),
        }
    }};
}
pub(super) use dispatch;

/// Defines methods of [`Simd`] whose bodies call the set's intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty { $($body:tt)* })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $out {
            // SAFETY: `self` proves that the CPU has the instructions. Pointers come from references to arrays
            // of the size that is read, and transmutes are between plain vectors of one size.
            unsafe { $($body)* }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
