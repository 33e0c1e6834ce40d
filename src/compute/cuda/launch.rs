//! A kernel launch as plain data.

use std::ffi::c_void;
use std::hash::Hash;
use std::ptr::null_mut;

use cudarc::driver::{DriverError, sys};

use super::gpu::{Gpu, Parameter};
use super::memory::Buffer;

const MAX_ARGUMENTS: usize = 25;
const ROW_THREADS: usize = 128;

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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn of(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0 }
    }

    /// For the kernels of `kernels/rows.cu` and their like.
    pub fn block_per_row(rows: usize) -> Self {
        Self::of(rows, ROW_THREADS)
    }

    pub fn warp_per_row(rows: usize) -> Self {
        Self::of(rows.div_ceil(ROW_THREADS / 32), ROW_THREADS)
    }

    pub fn thread_per_item(count: usize) -> Self {
        Self::of(count.div_ceil(ROW_THREADS), ROW_THREADS)
    }

    pub fn thread_per_column(rows: usize, cols: usize) -> Self {
        Self { blocks: [rows, cols.div_ceil(ROW_THREADS), 1], ..Self::block_per_row(0) }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Launch {
    function: sys::CUfunction,
    grid: Grid,
    /// The driver reads a 32-bit argument from the low end of its place.
    values: [u64; MAX_ARGUMENTS],
    /// It is part of a step whose rows are padded, so its grid will come again.
    pub is_padded: bool,
}

impl Launch {
    /// The driver takes arguments as untyped bytes, so they are checked here against the kernel's own list.
    pub fn new(gpu: &Gpu, name: &str, grid: Grid, arguments: &[Argument], is_padded: bool) -> Self {
        let (kernel, mut values) = (gpu.kernel(name), [0; MAX_ARGUMENTS]);
        let kinds = arguments.iter().map(|Argument(kind, _)| kind);
        assert!(kinds.eq(&kernel.parameters), "{name} takes {:?}", kernel.parameters);
        values[..arguments.len()].iter_mut().zip(arguments).for_each(|(value, argument)| *value = argument.1);
        Self { function: kernel.function, grid, values, is_padded }
    }

    /// Lists whose launches have the same shapes share a graph.
    pub fn shape(&self) -> impl Hash {
        (self.function, self.is_padded.then_some(self.grid))
    }

    /// What `call` is given is valid only until it returns.
    pub fn as_node<T>(&self, call: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let ([x, y, z], mut pointers) = (self.grid.blocks.map(|count| count as u32), self.pointers());
        call(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.grid.shared_bytes as u32,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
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
