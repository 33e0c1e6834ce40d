//! Large zeroed allocations, straight from the system. A page costs nothing until it is touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;
const CHUNK: usize = 64 << 20;

/// # Safety
/// Every bit pattern must be a value, there must be no padding, and the alignment must be at most 64.
pub unsafe trait Plain: Copy + Send + Sync {}
// SAFETY: true of every integer and float.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for i16 {}
// SAFETY: as above.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for f32 {}
// SAFETY: an array adds no padding and no alignment.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// The same bytes as items of another type, for which they must be aligned.
#[inline(always)]
pub fn cast<T: Plain, U: Plain>(items: &[T]) -> &[U] {
    let start = items.as_ptr().cast::<U>();
    assert!(start.is_aligned());
    // SAFETY: aligned by the check and within `items`. With no padding every byte is initialised, and any are a `U`.
    unsafe { std::slice::from_raw_parts(start, size_of_val(items) / size_of::<U>()) }
}

#[inline(always)]
pub fn cast_mut<T: Plain, U: Plain>(items: &mut [T]) -> &mut [U] {
    let start = items.as_mut_ptr().cast::<U>();
    assert!(start.is_aligned());
    // SAFETY: as above, and whatever is written leaves values.
    unsafe { std::slice::from_raw_parts_mut(start, size_of_val(items) / size_of::<U>()) }
}

/// Packs allocations into huge pages. A decode step streams all the weights, and on small pages it would miss
/// the TLB every 4 KiB. A chunk goes back to the system when all its blocks are dropped.
#[derive(Default)]
pub struct Arena {
    chunk: Option<Arc<MmapRaw>>,
    used: usize,
}

pub struct Block<T> {
    chunk: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    items: PhantomData<T>,
}

impl Arena {
    pub fn allocate<T: Plain>(&mut self, len: usize) -> Block<T> {
        let bytes = (len * size_of::<T>()).next_multiple_of(64);
        let chunk = self.chunk.take().filter(|chunk| self.used + bytes <= chunk.len()).unwrap_or_else(|| {
            let size = bytes.max(CHUNK) + HUGE_PAGE;
            let map = memmap2::MmapOptions::new().len(size).no_reserve_swap().map_anon();
            let map: MmapMut = map.unwrap_or_else(|error| panic!("cannot reserve {} MiB: {error}", size >> 20));
            // Only a hint, which a system without huge pages refuses.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            self.used = map.as_ptr().align_offset(HUGE_PAGE);
            Arc::new(map.into())
        });
        let block = Block { chunk: Arc::clone(&chunk), offset: self.used, len, items: PhantomData };
        (self.chunk, self.used) = (Some(chunk), self.used + bytes);
        block
    }
}

impl<T: Plain> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave this aligned range of the chunk to this block alone, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.offset).cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow of the block is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.offset).cast(), self.len) }
    }
}
