//! One worker's queue of work on a GPU.
//!
//! Launches are gathered until something needs their results, and then go to the driver together, as a graph if they
//! can. After a failure it does nothing, and reads give zeros, until [`Stream::finish`] has reported that.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};

use super::gpu::Gpu;
use super::graphs::Graphs;
use super::launch::{Argument, Grid, Launch, arguments};
use super::memory::{Buffer, Pool};
use super::staging::{BLOCK_BYTES, Staging};
use crate::compute::{DriverCalls, Fault};

const MAX_STAGING_BLOCKS: usize = 32;
/// Weights may wait for room, and so pin less memory.
const LOADING_BLOCKS: usize = 4;
const MAX_GATHERED: usize = 4096;
/// The room for one step's tables. An upload that is larger ends the graph before it.
const TABLE_BYTES: usize = 4 << 20;
/// There are this many counters for the tickets of split kernels, and as many for the tally of a mixture.
pub const COUNTERS: usize = 4096;

pub struct Stream {
    pub gpu: Arc<Gpu>,
    handle: sys::CUstream,
    pool: Arc<Pool>,
    /// Every buffer is made at its own size, so that a tool which checks bounds can see an overrun.
    pub is_exact: bool,
    /// Rows are padded to a rung.
    pub is_padded: bool,
    staging: Staging,
    /// For downloads that are under way. They share one block.
    ahead: Staging,
    /// The address of each of those, and its values' place in the block.
    begun: Vec<(u64, Range<usize>)>,
    /// Those that wait for the gathered launches, so that a graph is not cut in two for them.
    unsent: Vec<(u64, Range<usize>)>,
    /// Work has been queued since the last wait.
    is_busy: bool,
    calls: DriverCalls,
    gathered: Vec<Launch>,
    /// What gathered launches read from the host, in one upload before them all.
    tables: Buffer,
    table_bytes: Vec<u8>,
    /// How many of those bytes have been uploaded.
    tables_sent: usize,
    counters: Buffer,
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
        Ok(Self {
            handle: result::stream::create_with_priority(result::stream::StreamKind::NonBlocking, priority)?,
            pool: Pool::new(Arc::clone(&gpu)),
            is_exact: false,
            is_padded: false,
            staging: Staging::default(),
            ahead: Staging::default(),
            begun: Vec::new(),
            unsent: Vec::new(),
            is_busy: false,
            calls: DriverCalls::default(),
            gathered: Vec::new(),
            tables: Buffer::default(),
            table_bytes: Vec::new(),
            tables_sent: 0,
            counters: Buffer::default(),
            graphs: Graphs::new(gpu.starts_early),
            fault: None,
            gpu,
        })
    }

    /// Calls the driver, unless it has already failed.
    fn attempt(&mut self, call: impl FnOnce(&mut Self) -> Result<(), DriverError>) {
        if self.fault.is_none()
            && let Err(DriverError(code)) = self.gpu.bind().and_then(|()| call(self))
        {
            self.fail(match code {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => "is out of memory".into(),
                code => format!("failed with {}", super::driver::name_of(code)),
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
        let Graphs { built, replayed, ungraphed, .. } = self.graphs;
        DriverCalls { graphs: built, replays: replayed, ungraphed, ..self.calls }
    }

    pub fn fail(&mut self, what_happened: String) {
        self.fault.get_or_insert(format!("GPU {} {what_happened}", self.gpu.card.ordinal));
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

    /// Two sets of [`COUNTERS`], which are zero between operations.
    pub fn counters(&mut self) -> [Argument; 2] {
        let bytes = COUNTERS * size_of::<u32>();
        if self.counters.bytes == 0 {
            self.counters = self.allocate(2 * bytes, true);
            // SAFETY: it has just been made this large, and no gathered launch knows of it.
            self.enqueue(0, |own| unsafe { result::memset_d8_async(own.counters.address, 0, 2 * bytes, own.handle) });
        }
        [0, bytes].map(|offset| Argument::at(&self.counters, offset))
    }

    /// Puts words on the device for the launches of one operation, which must not ask for another.
    pub fn table(&mut self, words: &[u32]) -> Argument {
        let bytes = size_of_val(words).next_multiple_of(16);
        if !self.table_bytes.is_empty() && self.table_bytes.len() + bytes > self.tables.bytes {
            self.flush();
        }
        if self.tables.bytes < bytes {
            // Not from the pool: tables are written before the gathered launches, which may still read a pooled buffer.
            self.tables = self.allocate(bytes.max(TABLE_BYTES), true);
        }
        let start = self.table_bytes.len();
        self.table_bytes.extend(cast_slice::<_, u8>(words));
        self.table_bytes.resize(start + bytes, 0);
        Argument::at(&self.tables, start)
    }

    /// # Safety
    /// With these arguments and this grid, the kernel must stay within the buffers that it is given.
    pub unsafe fn launch(&mut self, name: &str, grid: Grid, arguments: &[Argument]) {
        if !grid.blocks.contains(&0) {
            self.gathered.push(Launch::new(&self.gpu, name, grid, arguments, self.is_padded));
        }
        if self.gathered.len() == MAX_GATHERED {
            self.submit();
        }
    }

    /// Queues the gathered launches. Their tables stay, since an operation may have more launches to come.
    fn submit(&mut self) {
        let (tables, sent) = (std::mem::take(&mut self.table_bytes), self.tables_sent);
        self.copy_in(&tables[sent..], self.tables.address + sent as u64);
        (self.tables_sent, self.table_bytes) = (tables.len(), tables);
        if !self.gathered.is_empty() {
            // SAFETY: by the promises made to `launch`. No buffer is freed while a launch is waiting here.
            self.enqueue(self.gathered.len(), |stream| unsafe { stream.graphs.run(&stream.gathered, stream.handle) });
            self.gathered.clear();
        }
        for (address, place) in std::mem::take(&mut self.unsent) {
            self.enqueue(1, |stream| {
                let (to, bytes) = (stream.ahead.block(0)?.cast::<f32>(), place.len() * size_of::<f32>());
                // SAFETY: both ranges fitted when it was begun, and no buffer is freed while a launch is gathered.
                unsafe { sys::cuMemcpyDtoHAsync_v2(to.add(place.start).cast(), address, bytes, stream.handle) }.result()
            });
        }
    }

    /// The same, between two operations.
    fn flush(&mut self) {
        self.submit();
        self.table_bytes.clear();
        self.tables_sent = 0;
    }

    /// Waits for what has been queued, but not for what is only gathered.
    fn wait(&mut self) {
        self.attempt(|stream| {
            if stream.is_busy {
                stream.calls.waits += 1;
                // SAFETY: the stream is ours.
                unsafe { result::stream::synchronize(stream.handle) }?;
            }
            stream.is_busy = false;
            // SAFETY: the stream has no work left, and with nothing gathered no launch has a retired buffer.
            unsafe {
                stream.staging.release();
                if stream.gathered.is_empty() {
                    stream.pool.free(false);
                }
            }
            Ok(())
        });
    }

    /// Queues a copy of the `bytes` that `fill` writes, which are at most a block. There must be room at `address`.
    fn stage(&mut self, most_blocks: usize, bytes: usize, address: u64, fill: impl FnOnce(&mut [u8])) {
        if !self.staging.has_room(bytes, most_blocks) {
            self.wait();
        }
        self.enqueue(1, |stream| {
            let place = stream.staging.take(bytes)?;
            fill(place);
            // SAFETY: the place is not given out again until the stream has been waited for.
            unsafe { sys::cuMemcpyHtoDAsync_v2(address, place.as_ptr().cast(), bytes, stream.handle) }.result()
        });
    }

    fn copy_in(&mut self, bytes: &[u8], address: u64) {
        for (part, address) in bytes.chunks(BLOCK_BYTES).zip((address..).step_by(BLOCK_BYTES)) {
            self.stage(MAX_STAGING_BLOCKS, part.len(), address, |place| place.copy_from_slice(part));
        }
    }

    /// After gathered launches it is a kernel among them, so that the graph can go on.
    pub fn upload<T: Pod>(&mut self, values: &[T], to: &Buffer, offset_bytes: usize) {
        let words: &[u32] = cast_slice(values);
        assert!(self.fault.is_some() || offset_bytes + size_of_val(words) <= to.bytes);
        if self.gathered.is_empty() || size_of_val(words) > TABLE_BYTES {
            self.flush();
            return self.copy_in(cast_slice(words), to.address + offset_bytes as u64);
        }
        let arguments = arguments![self.table(words), words.len(), Argument::at(to, offset_bytes)];
        // SAFETY: both have room for the words.
        unsafe { self.launch("copy_words", Grid::thread_per_item(words.len()), arguments) }
    }

    /// Writes `count` units of `unit_bytes` each to a new buffer, from `offset_bytes` on. `fill` is given runs of them in
    /// pinned memory, each with the number of its first, and one run is copied while it fills the next.
    pub fn load(
        &mut self,
        (to, offset_bytes): (&Buffer, usize),
        [count, unit_bytes]: [usize; 2],
        mut fill: impl FnMut(usize, &mut [u8]),
    ) {
        assert!(self.fault.is_some() || offset_bytes + count * unit_bytes <= to.bytes);
        let most = BLOCK_BYTES / unit_bytes;
        for first in (0..count).step_by(most) {
            let address = to.address + (offset_bytes + first * unit_bytes) as u64;
            self.stage(LOADING_BLOCKS, most.min(count - first) * unit_bytes, address, |place| fill(first, place));
        }
    }

    /// Waits for all the work so far.
    pub fn download<T: Pod>(&mut self, from: &Buffer, count: usize, out: &mut Vec<T>) {
        self.flush();
        out.clear();
        out.resize(count, T::zeroed());
        let (per_block, mut offset) = (BLOCK_BYTES / size_of::<T>(), 0);
        for parts in out.chunks_mut(MAX_STAGING_BLOCKS * per_block) {
            for (block, bytes) in parts.chunks(per_block).map(size_of_val).enumerate() {
                self.enqueue(1, |stream| {
                    assert!(offset + bytes <= from.bytes);
                    let (place, address) = (stream.staging.block(block)?.cast(), from.address + offset as u64);
                    // SAFETY: both ranges fit. Queued uploads read the staging memory before this copy writes it.
                    unsafe { sys::cuMemcpyDtoHAsync_v2(place, address, bytes, stream.handle) }.result()
                });
                offset += bytes;
            }
            self.wait();
            for (block, part) in parts.chunks_mut(per_block).enumerate() {
                self.attempt(|stream| {
                    let place = stream.staging.block(block)?;
                    // SAFETY: the copy has finished, and any bytes are a `T`.
                    unsafe { place.copy_to_nonoverlapping(part.as_mut_ptr().cast(), size_of_val(part)) };
                    Ok(())
                });
            }
        }
    }

    /// Does nothing if they would not fit in what is left of the block.
    pub fn begin_download(&mut self, from: &Buffer, count: usize) {
        assert!(self.fault.is_some() || count * size_of::<f32>() <= from.bytes);
        self.begun.retain(|(address, _)| *address != from.address);
        let first = self.begun.last().map_or(0, |(_, place)| place.end);
        if (first + count) * size_of::<f32>() <= BLOCK_BYTES {
            self.begun.push((from.address, first..first + count));
            self.unsent.push((from.address, first..first + count));
        }
        if self.gathered.is_empty() {
            self.flush();
        }
    }

    pub fn finish_download(&mut self, from: &Buffer, count: usize, out: &mut Vec<f32>) {
        let index = self.begun.iter().position(|(address, place)| (*address, place.len()) == (from.address, count));
        let Some((_, place)) = index.map(|index| self.begun.remove(index)) else {
            return self.download(from, count, out);
        };
        self.flush();
        self.wait();
        out.clear();
        out.resize(count, 0.0);
        self.attempt(|stream| {
            let block = stream.ahead.block(0)?.cast::<f32>();
            // SAFETY: a copy of this many values to that place in the block has finished.
            unsafe { block.add(place.start).copy_to_nonoverlapping(out.as_mut_ptr(), count) };
            Ok(())
        });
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
        self.is_padded = false;
        self.begun.clear();
        self.flush();
        self.wait();
        let Some(cause) = self.fault.take() else { return Ok(()) };
        // A fault in a kernel stays with the context for good. Running out of memory does not.
        self.is_busy = true;
        // An operation that was cut short may have left them counting.
        self.counters = Buffer::default();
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
        // SAFETY: it is ours, and no work is left. It fails only on a lost GPU.
        unsafe { result::stream::destroy(self.handle) }.ok();
    }
}
