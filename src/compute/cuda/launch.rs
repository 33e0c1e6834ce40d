//! A kernel launch as plain data, and the graphs that replay lists of them.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::{DriverError, sys};

use super::gpu::{Gpu, Parameter};
use super::memory::Buffer;

const MAX_ARGUMENTS: usize = 16;
/// A few for each batch size, since a buffer that grows makes a new list.
const MAX_GRAPHS: usize = 64;
/// A graph gives up its place only when this many lists have been run since it last was.
const STALE_AFTER: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Argument(Parameter, u64);

/// Makes a list of [`Argument`]s.
macro_rules! arguments {
    ($($value:expr),*) => { &[$($crate::compute::cuda::launch::Argument::from($value)),*] };
}
pub(super) use arguments;

impl Argument {
    pub fn at(buffer: &Buffer, offset_bytes: usize) -> Self {
        Self(Parameter::Pointer, buffer.address + offset_bytes as u64)
    }
}

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        Self::at(buffer, 0)
    }
}

/// `None` is a null pointer.
impl<T: Into<Argument>> From<Option<T>> for Argument {
    fn from(pointer: Option<T>) -> Self {
        pointer.map_or(Self(Parameter::Pointer, 0), Into::into)
    }
}

impl From<isize> for Argument {
    fn from(value: isize) -> Self {
        Self(Parameter::Int, i32::try_from(value).expect("a size fits in a kernel's int").cast_unsigned().into())
    }
}

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        value.cast_signed().into()
    }
}

impl From<bool> for Argument {
    fn from(value: bool) -> Self {
        usize::from(value).into()
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self(Parameter::Float, value.to_bits().into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn of(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0 }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Launch {
    function: sys::CUfunction,
    grid: Grid,
    /// The driver reads a 32-bit argument from the low end of its place.
    values: [u64; MAX_ARGUMENTS],
}

impl Launch {
    /// The driver takes arguments as untyped bytes, so they are checked here against the kernel's own list.
    pub fn new(gpu: &Gpu, name: &str, grid: Grid, arguments: &[Argument]) -> Self {
        let (kernel, mut values) = (gpu.kernel(name), [0; MAX_ARGUMENTS]);
        let kinds = arguments.iter().map(|Argument(kind, _)| kind);
        assert!(kinds.eq(&kernel.parameters), "{name} takes {:?}", kernel.parameters);
        values[..arguments.len()].iter_mut().zip(arguments).for_each(|(value, argument)| *value = argument.1);
        Self { function: kernel.function, grid, values }
    }

    /// The driver copies the values before the call that takes these returns.
    fn pointers(&self) -> [*mut c_void; MAX_ARGUMENTS] {
        self.values.each_ref().map(|value| std::ptr::from_ref(value).cast_mut().cast())
    }

    /// # Safety
    /// The stream's GPU must be bound, and be the kernel's. The kernel must stay within the buffers that it is given.
    pub unsafe fn issue(&self, stream: sys::CUstream) -> Result<(), DriverError> {
        let ([x, y, z], threads) = (self.grid.blocks.map(|count| count as u32), self.grid.threads as u32);
        let (shared, mut pointers) = (self.grid.shared_bytes as u32, self.pointers());
        // SAFETY: by the caller's promise, and `new` has checked the arguments.
        unsafe {
            sys::cuLaunchKernel(
                self.function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        }
        .result()
    }
}

/// The least recently used comes first. A graph is found by its whole list, addresses included, so none can be wrong.
#[derive(Default)]
pub struct Graphs {
    known: VecDeque<Recording>,
    /// How many lists have been run.
    clock: u64,
    pub built: usize,
}

struct Recording {
    launches: Vec<Launch>,
    graph: Graph,
    last_run: u64,
}

struct Graph(sys::CUgraphExec);

impl Graphs {
    /// Building a graph costs more than launching its kernels. So while every place is in use a new list is launched
    /// kernel by kernel, and more lists than places cannot keep evicting one another.
    ///
    /// # Safety
    /// As for [`Launch::issue`], of each.
    pub unsafe fn replay(&mut self, launches: &[Launch], stream: sys::CUstream) -> Result<(), DriverError> {
        self.clock += 1;
        let index = self.known.iter().rposition(|own| own.launches == launches);
        let mut recording = match index.and_then(|index| self.known.remove(index)) {
            Some(recording) => recording,
            None if self.known.len() == MAX_GRAPHS && self.clock - self.known[0].last_run < STALE_AFTER => {
                // SAFETY: by the caller's promise.
                return launches.iter().try_for_each(|launch| unsafe { launch.issue(stream) });
            }
            None => {
                self.known.drain(..self.known.len().saturating_sub(MAX_GRAPHS - 1));
                self.built += 1;
                Recording { launches: launches.into(), graph: Graph::new(launches)?, last_run: 0 }
            }
        };
        recording.last_run = self.clock;
        // SAFETY: by the caller's promise, since the graph does just what the list says.
        let launched = unsafe { sys::cuGraphLaunch(recording.graph.0, stream) }.result();
        self.known.push_back(recording);
        launched
    }
}

impl Graph {
    /// Built node by node. A stream capture would forbid calls that other workers make at the same time.
    fn new(launches: &[Launch]) -> Result<Self, DriverError> {
        let (mut graph, mut last, mut ready) = (null_mut(), null_mut(), null_mut());
        // SAFETY: each call gets handles that the one before made, and pointers to locals that outlive it.
        unsafe {
            sys::cuGraphCreate(&mut graph, 0).result()?;
            let built = launches.iter().try_for_each(|launch| {
                let ([x, y, z], mut pointers) = (launch.grid.blocks.map(|count| count as u32), launch.pointers());
                let node = sys::CUDA_KERNEL_NODE_PARAMS {
                    func: launch.function,
                    gridDimX: x,
                    gridDimY: y,
                    gridDimZ: z,
                    blockDimX: launch.grid.threads as u32,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: launch.grid.shared_bytes as u32,
                    kernelParams: pointers.as_mut_ptr(),
                    extra: null_mut(),
                    kern: null_mut(),
                    ctx: null_mut(),
                };
                let before: sys::CUgraphNode = last;
                let (after, count) = if before.is_null() { (std::ptr::null(), 0) } else { (&raw const before, 1) };
                sys::cuGraphAddKernelNode_v2(&mut last, graph, after, count, &node).result()
            });
            let built = built.and_then(|()| sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result());
            sys::cuGraphDestroy(graph).result().and(built).map(|()| Self(ready))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets a launch that is under way finish.
        unsafe { sys::cuGraphExecDestroy(self.0) }.result().ok();
    }
}
