//! The pinned memory that a stream's copies go through.

use cudarc::driver::{DriverError, result};

/// It grows by blocks of this size, so that a step need not wait for its own copies to make room.
pub const BLOCK_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Staging {
    blocks: Vec<*mut u8>,
    /// The bytes that queued copies may still use, counted across the blocks.
    used: usize,
}

impl Staging {
    /// A block has [`BLOCK_BYTES`]. The GPU must be bound.
    pub fn block(&mut self, index: usize) -> Result<*mut u8, DriverError> {
        while self.blocks.len() <= index {
            // SAFETY: it is plain bytes.
            self.blocks.push(unsafe { result::malloc_host(BLOCK_BYTES, 0) }?.cast());
        }
        Ok(self.blocks[index])
    }

    /// Where the next `bytes` would go. They are at most a block.
    fn next(&self, bytes: usize) -> usize {
        if self.used % BLOCK_BYTES + bytes > BLOCK_BYTES { self.used.next_multiple_of(BLOCK_BYTES) } else { self.used }
    }

    pub fn has_room(&self, bytes: usize, most_blocks: usize) -> bool {
        self.next(bytes) / BLOCK_BYTES < most_blocks
    }

    /// Bytes that no queued copy uses.
    pub fn take(&mut self, bytes: usize) -> Result<&mut [u8], DriverError> {
        assert!(bytes <= BLOCK_BYTES);
        let start = self.next(bytes);
        let block = self.block(start / BLOCK_BYTES)?;
        self.used = start + bytes.next_multiple_of(256);
        // SAFETY: they are within the block, and have not been given out since the last `release`.
        Ok(unsafe { std::slice::from_raw_parts_mut(block.add(start % BLOCK_BYTES), bytes) })
    }

    /// # Safety
    /// Every copy that uses it must have finished.
    pub unsafe fn release(&mut self) {
        self.used = 0;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: they are ours, and a stream waits for its work when it is dropped. It fails only on a lost GPU.
        self.blocks.iter().for_each(|block| _ = unsafe { result::free_host(block.cast()) });
    }
}
