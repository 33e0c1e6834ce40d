//! One worker's queue of work on a GPU, with its pinned staging memory.
//!
//! After a failure it does nothing, and reads give zeros, until [`Stream::finish`] has reported that.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};

use super::gpu::Gpu;
use super::launch::{Argument, Graphs, Grid, Launch};
use super::memory::{Buffer, Pool};
use crate::compute::{DriverCalls, Fault};

/// Staging memory grows by blocks of this size, so that a step need not wait for its own copies to make room.
const STAGING_BYTES: usize = 8 << 20;
const MAX_STAGING_BLOCKS: usize = 32;

/// # Safety
/// It must have no padding, and every bit pattern must be a value.
pub unsafe trait Plain: Copy + Default {}
// SAFETY: true of every integer and float, and of arrays of them.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for u16 {}
// SAFETY: as above.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for f32 {}

pub struct Stream {
    pub gpu: Arc<Gpu>,
    handle: sys::CUstream,
    pool: Arc<Pool>,
    /// Every buffer is made at its own size, so that a tool which checks bounds can see an overrun.
    pub is_exact: bool,
    staging: Vec<*mut u8>,
    /// The bytes of it that queued copies may still use, counted across its blocks.
    staged: usize,
    /// A block for a download that is under way, and the number of values in that.
    ahead: Option<(*mut f32, usize)>,
    /// Work has been queued since the last wait.
    is_busy: bool,
    calls: DriverCalls,
    /// Launches are gathered, to be replayed as a graph.
    pub is_recording: bool,
    recorded: Vec<Launch>,
    graphs: Graphs,
    fault: Option<String>,
}

// SAFETY: it owns its handles and its staging memory, and binds its GPU on whichever thread uses it.
unsafe impl Send for Stream {}

impl Stream {
    /// The GPU takes the blocks of other streams before those of one that `can_wait`.
    pub fn new(gpu: Arc<Gpu>, can_wait: bool) -> Result<Self, DriverError> {
        gpu.bind()?;
        let (least, greatest) = result::stream::get_priority_range()?;
        let priority = if can_wait { least } else { greatest };
        let handle = result::stream::create_with_priority(result::stream::StreamKind::NonBlocking, priority)?;
        // SAFETY: only bytes that a copy has written are ever read from it.
        let staging = vec![unsafe { result::malloc_host(STAGING_BYTES, 0) }?.cast()];
        let (pool, recorded, graphs) = (Pool::new(Arc::clone(&gpu)), Vec::new(), Graphs::default());
        Ok(Self {
            gpu,
            handle,
            pool,
            is_exact: false,
            staging,
            staged: 0,
            ahead: None,
            is_busy: false,
            calls: DriverCalls::default(),
            is_recording: false,
            recorded,
            graphs,
            fault: None,
        })
    }

    /// Calls the driver, unless it has already failed.
    fn attempt(&mut self, call: impl FnOnce(&mut Self) -> Result<(), DriverError>) {
        if self.fault.is_none()
            && let Err(DriverError(code)) = self.gpu.bind().and_then(|()| call(self))
        {
            self.fail(match code {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => "is out of memory".into(),
                code => format!("failed with {}", super::gpu::name_of(code)),
            });
        }
    }

    /// Attempts a call that puts this many kernels or copies on the stream.
    fn enqueue(&mut self, launches: usize, call: impl FnOnce(&mut Self) -> Result<(), DriverError>) {
        self.is_busy = true;
        self.calls.launches += launches;
        self.attempt(call);
    }

    #[cfg(any(test, fuzzing))]
    pub fn calls(&self) -> DriverCalls {
        DriverCalls { graphs: self.graphs.built, ..self.calls }
    }

    pub fn fail(&mut self, what_happened: String) {
        self.fault.get_or_insert(format!("GPU {} {what_happened}", self.gpu.ordinal));
    }

    /// Gives `buffer` room for `bytes`. If it has to grow, what it held is lost.
    pub fn reserve(&mut self, buffer: &mut Buffer, bytes: usize) {
        if buffer.bytes < bytes {
            *buffer = self.allocate(bytes, self.is_exact);
        }
    }

    /// For what is made once and keeps its size.
    pub fn allocate(&mut self, bytes: usize, is_exact: bool) -> Buffer {
        let mut buffer = Buffer::default();
        self.attempt(|stream| stream.pool.take(bytes, is_exact).map(|taken| buffer = taken));
        buffer
    }

    /// # Safety
    /// With these arguments and this grid, the kernel must stay within the buffers that it is given.
    pub unsafe fn launch(&mut self, name: &str, grid: Grid, arguments: &[Argument]) {
        let launch = Launch::new(&self.gpu, name, grid, arguments);
        if grid.blocks.contains(&0) {
        } else if self.is_recording {
            self.recorded.push(launch);
        } else {
            // SAFETY: by the caller's promise, and `attempt` binds the GPU.
            self.enqueue(1, |stream| unsafe { launch.issue(stream.handle) });
        }
    }

    /// Queues the recorded launches.
    pub fn flush(&mut self) {
        if !self.recorded.is_empty() {
            // SAFETY: by the promises made to `launch`. No buffer is freed while a launch is waiting here.
            self.enqueue(self.recorded.len(), |stream| unsafe {
                stream.graphs.replay(&stream.recorded, stream.handle)
            });
            self.recorded.clear();
        }
    }

    fn wait(&mut self) {
        self.flush();
        self.attempt(|stream| {
            if stream.is_busy {
                stream.calls.waits += 1;
                // SAFETY: the stream is ours.
                unsafe { result::stream::synchronize(stream.handle) }?;
            }
            (stream.is_busy, stream.staged) = (false, 0);
            // SAFETY: it has no work left.
            unsafe { stream.pool.free(false) };
            Ok(())
        });
    }

    /// Gives it this many blocks of staging memory, unless it fails.
    fn grow_staging(&mut self, blocks: usize) {
        while self.staging.len() < blocks && self.fault.is_none() {
            self.attempt(|stream| {
                // SAFETY: only bytes that have been written are ever read from it.
                stream.staging.push(unsafe { result::malloc_host(STAGING_BYTES, 0) }?.cast());
                Ok(())
            });
        }
    }

    pub fn upload<T: Plain>(&mut self, values: &[T], to: &Buffer, offset_bytes: usize) {
        self.upload_through(MAX_STAGING_BLOCKS, values, to, offset_bytes);
    }

    /// For weights, which may wait for room, and so pin no more memory.
    pub fn load<T: Plain>(&mut self, values: &[T], to: &Buffer) {
        self.upload_through(self.staging.len(), values, to, 0);
    }

    fn upload_through<T: Plain>(&mut self, most_blocks: usize, values: &[T], to: &Buffer, offset_bytes: usize) {
        self.flush();
        for (index, part) in values.chunks(STAGING_BYTES / size_of::<T>()).enumerate() {
            let (bytes, offset) = (size_of_val(part), offset_bytes + index * STAGING_BYTES);
            if self.staged % STAGING_BYTES + bytes > STAGING_BYTES {
                self.staged = self.staged.next_multiple_of(STAGING_BYTES);
            }
            if self.staged / STAGING_BYTES >= most_blocks {
                self.wait();
            }
            self.grow_staging(self.staged / STAGING_BYTES + 1);
            self.enqueue(1, |stream| {
                assert!(offset + bytes <= to.bytes);
                // SAFETY: both ranges have been checked, and no queued copy uses this part of the staging memory.
                unsafe {
                    let place = stream.staging[stream.staged / STAGING_BYTES].add(stream.staged % STAGING_BYTES);
                    place.copy_from_nonoverlapping(part.as_ptr().cast(), bytes);
                    stream.staged += bytes.next_multiple_of(256);
                    sys::cuMemcpyHtoDAsync_v2(to.address + offset as u64, place.cast(), bytes, stream.handle).result()
                }
            });
        }
    }

    /// Waits for all the work so far.
    pub fn download<T: Plain>(&mut self, from: &Buffer, count: usize, out: &mut Vec<T>) {
        self.flush();
        out.clear();
        out.resize(count, T::default());
        let (per_block, mut offset) = (STAGING_BYTES / size_of::<T>(), 0);
        for parts in out.chunks_mut(MAX_STAGING_BLOCKS * per_block) {
            self.grow_staging(parts.len().div_ceil(per_block));
            for (block, bytes) in parts.chunks(per_block).map(size_of_val).enumerate() {
                self.enqueue(1, |stream| {
                    assert!(offset + bytes <= from.bytes);
                    let (place, address) = (stream.staging[block].cast(), from.address + offset as u64);
                    // SAFETY: both ranges fit. Queued uploads read the staging memory before this copy writes it.
                    unsafe { sys::cuMemcpyDtoHAsync_v2(place, address, bytes, stream.handle) }.result()
                });
                offset += bytes;
            }
            self.wait();
            for (part, block) in parts.chunks_mut(per_block).zip(&self.staging).filter(|_| self.fault.is_none()) {
                // SAFETY: the copy has finished, and any bytes are a `T`.
                unsafe { block.copy_to_nonoverlapping(part.as_mut_ptr().cast(), size_of_val(part)) };
            }
        }
    }

    /// Does nothing if they would not fit in one block.
    pub fn begin_download(&mut self, from: &Buffer, count: usize) {
        self.flush();
        let bytes = count * size_of::<f32>();
        self.ahead.iter_mut().for_each(|(_, queued)| *queued = 0);
        if bytes > STAGING_BYTES {
            return;
        }
        self.enqueue(1, |stream| {
            assert!(bytes <= from.bytes);
            let block = match stream.ahead {
                Some((block, _)) => block,
                // SAFETY: only bytes that a copy has written are ever read from it.
                None => unsafe { result::malloc_host(STAGING_BYTES, 0) }?.cast(),
            };
            stream.ahead = Some((block, count));
            // SAFETY: both ranges fit.
            unsafe { sys::cuMemcpyDtoHAsync_v2(block.cast(), from.address, bytes, stream.handle) }.result()
        });
    }

    pub fn finish_download(&mut self, from: &Buffer, count: usize, out: &mut Vec<f32>) {
        let Some((block, _)) = self.ahead.filter(|(_, queued)| *queued == count) else {
            return self.download(from, count, out);
        };
        self.wait();
        out.clear();
        out.resize(count, 0.0);
        if self.fault.is_none() {
            // SAFETY: a copy of this many values to the block has finished.
            unsafe { block.copy_to_nonoverlapping(out.as_mut_ptr(), count) };
        }
    }

    /// Gives `buffer` room for `bytes`, and keeps what it holds.
    pub fn grow(&mut self, buffer: &mut Buffer, bytes: usize) {
        self.flush();
        if buffer.bytes < bytes {
            let old = std::mem::replace(buffer, self.allocate(bytes, true));
            if old.bytes > 0 {
                // SAFETY: the new one is the larger. After a failure to make it, nothing is attempted.
                self.enqueue(1, |stream| unsafe {
                    result::memcpy_dtod_async(buffer.address, old.address, old.bytes, stream.handle)
                });
            }
        }
    }

    /// The two ranges must not overlap.
    pub fn copy_within(&mut self, buffer: &Buffer, from: usize, to: usize, bytes: usize) {
        self.flush();
        self.enqueue(1, |stream| {
            assert!(from.max(to) + bytes <= buffer.bytes);
            let [from, to] = [from, to].map(|offset| buffer.address + offset as u64);
            // SAFETY: both ranges are within the buffer.
            unsafe { result::memcpy_dtod_async(to, from, bytes, stream.handle) }
        });
    }

    /// A new buffer that holds all of each part in turn.
    pub fn concatenate<'a>(&mut self, parts: impl Iterator<Item = &'a Buffer> + Clone) -> Buffer {
        let (whole, mut offset) = (self.allocate(parts.clone().map(|part| part.bytes).sum(), true), 0);
        for part in parts {
            // SAFETY: it was made with room for them all. After a failure to make any of them, nothing is attempted.
            self.enqueue(1, |stream| unsafe {
                result::memcpy_dtod_async(whole.address + offset, part.address, part.bytes, stream.handle)
            });
            offset += part.bytes as u64;
        }
        whole
    }

    /// Waits for all the work so far, and reports any failure since the last call.
    pub fn finish(&mut self) -> Result<(), Fault> {
        self.is_recording = false;
        self.wait();
        let Some(cause) = self.fault.take() else { return Ok(()) };
        // A fault in a kernel stays with the context for good. Running out of memory does not.
        self.is_busy = true;
        self.wait();
        let is_fatal = self.fault.take().is_some();
        if !is_fatal {
            // SAFETY: the stream has just been waited for.
            unsafe { self.pool.free(true) };
        }
        Err(Fault { cause, is_fatal })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.finish().ok();
        // SAFETY: all are ours, and no work is left. They fail only on a lost GPU.
        unsafe {
            result::stream::destroy(self.handle).ok();
            self.staging.iter().for_each(|block| _ = result::free_host(block.cast()));
            self.ahead.iter().for_each(|(block, _)| _ = result::free_host(block.cast()));
        }
    }
}
