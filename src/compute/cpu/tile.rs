//! The register tile that every product is built from: up to [`TILE_ROWS`] rows by [`PANEL`] columns.
//!
//! The right operand is stored in panels, so that a kernel reads it straight through while broadcasting the left.
//! Every element sums its terms in one order, whatever the tile's height.

use super::simd::{LANES, Simd};

pub const PANEL: usize = 2 * LANES;
/// Sixteen independent sums cover the multiplier's latency on both of its ports.
pub const TILE_ROWS: usize = 8;

#[repr(C, align(64))]
pub struct Tile(pub [[[f32; LANES]; 2]; TILE_ROWS]);

impl Tile {
    pub const ZERO: Self = Self([[[0.0; LANES]; 2]; TILE_ROWS]);
}

/// Evaluates `$kernel` with the constant `$R` equal to `$rows`, which is from 1 to [`TILE_ROWS`].
macro_rules! with_rows {
    ($rows:expr, $R:ident => $kernel:expr) => {
        with_rows!(@arms $rows, $R, $kernel, 1 2 3 4 5 6 7 8)
    };
    (@arms $rows:expr, $R:ident, $kernel:expr, $($n:literal)*) => {
        match $rows {
            $($n => {
                const $R: usize = $n;
                $kernel
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(super) use with_rows;

/// Asks for a cache line. `is_near` fetches it into the first-level cache, and otherwise the second.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch(address: usize, is_near: bool) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = std::ptr::without_provenance(address);
        // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
        unsafe { if is_near { _mm_prefetch::<_MM_HINT_T0>(address) } else { _mm_prefetch::<_MM_HINT_T1>(address) } }
    }
}

/// Fetches the next panel while this one is multiplied, spread evenly over the work, so that memory and the
/// multipliers are busy at the same time. It reads all four quarters at once, since a core has more requests in
/// flight over several streams than over one.
#[derive(Clone, Copy)]
pub struct Prefetch {
    address: usize,
    /// To the other quarter of this half, and back and onwards.
    hops: [usize; 2],
    half: usize,
}

impl Prefetch {
    /// `next` is fetched over `steps` calls of [`Self::advance`]. A kernel makes one call for each 128 bytes of
    /// weights that it multiplies.
    #[inline(always)]
    pub fn new<T>(next: &[T], steps: usize) -> Self {
        let quarter = size_of_val(next) / 4;
        let hops = [quarter, (2 * quarter).div_ceil(steps).wrapping_sub(quarter)];
        Self { address: next.as_ptr().addr(), hops, half: 2 * quarter }
    }

    /// As much memory as is being multiplied, which is `steps` times 128 bytes.
    #[inline(always)]
    pub fn in_step<T>(next: *const T, steps: usize) -> Self {
        let quarter = steps * 32;
        Self { address: next.addr(), hops: [quarter, 64_usize.wrapping_sub(quarter)], half: 2 * quarter }
    }

    /// `is_near` fetches into the first-level cache, which is quicker where a panel is small enough to fit.
    #[inline(always)]
    pub fn advance(&mut self, is_near: bool) {
        prefetch(self.address, is_near);
        prefetch(self.address.wrapping_add(self.half), is_near);
        self.address = self.address.wrapping_add(self.hops[0]);
        self.hops.reverse();
    }
}

/// Adds the product of `rows` rows of `left`, which start `stride` apart, and `panel` to `tile`.
#[inline(always)]
pub fn float_tile<S: Simd>(
    s: S,
    rows: usize,
    (left, stride): (&[f32], usize),
    panel: &[f32],
    ahead: &mut Prefetch,
    tile: &mut Tile,
) {
    // Its own function, so that the callers' variables do not compete for registers and the code is not repeated.
    s.vectorize(
        #[inline(always)]
        || {
            let panel = panel.as_chunks::<LANES>().0.as_chunks::<2>().0;
            if S::WIDE {
                return with_rows!(rows, R => add_products::<S, R, 2>(s, (left, stride), panel, 0, ahead, &mut tile.0));
            }
            for half in 0..2 {
                for first in (0..rows).step_by(4) {
                    let (left, sums) = ((&left[first * stride..], stride), &mut tile.0[first..]);
                    match rows - first {
                        1 => add_products::<S, 1, 1>(s, left, panel, half, ahead, sums),
                        2 => add_products::<S, 2, 1>(s, left, panel, half, ahead, sums),
                        3 => add_products::<S, 3, 1>(s, left, panel, half, ahead, sums),
                        _ => add_products::<S, 4, 1>(s, left, panel, half, ahead, sums),
                    }
                }
            }
        },
    );
}

/// `R` rows by `N` vectors of columns, from vector `first` of the panel.
#[inline(always)]
fn add_products<S: Simd, const R: usize, const N: usize>(
    s: S,
    (left, stride): (&[f32], usize),
    panel: &[[[f32; LANES]; 2]],
    first: usize,
    ahead: &mut Prefetch,
    tile: &mut [[[f32; LANES]; 2]],
) {
    assert!(first + N <= 2);
    let tile = &mut tile[..R];
    let mut rows = [left; R];
    let mut sums = [[s.splat(0.0); N]; R];
    for r in 0..R {
        rows[r] = &left[r * stride..][..panel.len()];
        for n in 0..N {
            sums[r][n] = s.load(&tile[r][first + n]);
        }
    }
    let mut fetch = *ahead;
    for (at, right) in panel.iter().enumerate() {
        // A narrow set passes over the panel four times, and is slow enough for the hardware's own prefetcher.
        if S::WIDE {
            fetch.advance(false);
        }
        let mut columns = [s.splat(0.0); N];
        for n in 0..N {
            columns[n] = s.load(&right[first + n]);
        }
        for r in 0..R {
            let value = s.splat(rows[r][at]);
            for n in 0..N {
                sums[r][n] = s.fma(value, columns[n], sums[r][n]);
            }
        }
    }
    *ahead = fetch;
    for r in 0..R {
        for n in 0..N {
            tile[r][first + n] = s.store(sums[r][n]);
        }
    }
}
