//! Finds a GPU, and loads the embedded kernels onto it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

/// From the newest. A cubin runs on its own generation, from its own minor version up.
const CUBINS: [(i32, &[u8]); 3] = [
    (90, include_bytes!("../../../kernels/built/sm_90.cubin.zst")),
    (89, include_bytes!("../../../kernels/built/sm_89.cubin.zst")),
    (80, include_bytes!("../../../kernels/built/sm_80.cubin.zst")),
];
/// For later generations, whose drivers compile it. It also declares the kernels' parameters.
const PTX: &[u8] = include_bytes!("../../../kernels/built/compute_80.ptx.zst");
/// What a block may have on every GPU from sm_80.
pub const MAX_SHARED_BYTES: usize = 99 << 10;

#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    #[error("NVIDIA's driver (libcuda) is not installed")]
    NoDriver,
    #[error("the libcuda that was found is the toolkit's stub, and not NVIDIA's driver")]
    Stub,
    #[error("NVIDIA's driver finds no GPU")]
    NoGpu,
    #[error("NVIDIA's driver is for CUDA {0}, and 12 or later is needed")]
    OldDriver(i32),
    #[error("there is no GPU {ordinal}; the driver finds {count}, numbered from 0")]
    NoSuchGpu { ordinal: usize, count: i32 },
    #[error("{name} is sm_{capability}, and sm_80 or later is needed")]
    OldGpu { name: String, capability: i32 },
    #[error("the process is exiting")]
    Exiting,
    #[error("NVIDIA's driver failed with {}", name_of(*.0))]
    Driver(CUresult),
}

impl From<DriverError> for CudaError {
    fn from(DriverError(code): DriverError) -> Self {
        Self::Driver(code)
    }
}

/// Its context and kernels last as long as the process.
pub struct Gpu {
    pub ordinal: usize,
    pub name: String,
    /// 90 for sm_90.
    pub capability: i32,
    pub processors: usize,
    context: sys::CUcontext,
    kernels: HashMap<String, Kernel>,
}

// SAFETY: the driver's handles are never changed here, and may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

pub struct Kernel {
    pub function: sys::CUfunction,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    Pointer,
    Int,
    Float,
}

impl Gpu {
    /// How many there are, if there are any.
    pub fn count() -> Result<usize, CudaError> {
        if !super::exit::may_load_driver() {
            return Err(CudaError::Exiting);
        }
        // SAFETY: it loads NVIDIA's library, whose initialisers we have to trust. Without the check cudarc would panic.
        if !unsafe { sys::is_culib_present() } {
            return Err(CudaError::NoDriver);
        }
        result::init().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_STUB_LIBRARY => CudaError::Stub,
            CUresult::CUDA_ERROR_NO_DEVICE => CudaError::NoGpu,
            _ => error.into(),
        })?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        match (version / 1000, result::device::get_count()?) {
            (major @ ..12, _) => Err(CudaError::OldDriver(major)),
            (_, ..1) => Err(CudaError::NoGpu),
            (_, count) => Ok(count as usize),
        }
    }

    pub fn open(ordinal: usize) -> Result<Self, CudaError> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(CudaError::NoSuchGpu { ordinal, count: count as i32 });
        }
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the driver has just given us the device.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = result::device::get_name(device)?;
        if capability < 80 {
            return Err(CudaError::OldGpu { name, capability });
        }
        let processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: as above.
        let context = unsafe { result::primary_ctx::retain(device) }?;
        let mut gpu = Self { ordinal, name, capability, processors, context, kernels: HashMap::new() };
        gpu.bind()?;
        gpu.load_kernels()?;
        Ok(gpu)
    }

    fn load_kernels(&mut self) -> Result<(), DriverError> {
        let ptx = unpack(PTX);
        let fits = |(built, _): &(i32, _)| built / 10 == self.capability / 10 && *built <= self.capability;
        let cubin = CUBINS.into_iter().find(fits).map(|(_, cubin)| unpack(cubin));
        // SAFETY: a cubin says how long it is, and the PTX ends with a zero.
        let load = |image: &[u8]| unsafe { result::module::load_data(image.as_ptr().cast()) };
        let module = cubin.and_then(|cubin| load(&cubin).ok()).map_or_else(|| load(&ptx), Ok)?;
        let ptx = CStr::from_bytes_until_nul(&ptx).expect("the compiler ends PTX with a zero").to_string_lossy();
        for (name, parameters) in signatures(&ptx) {
            // SAFETY: the module is loaded for good.
            let function = unsafe { result::module::get_function(module, CString::new(name).unwrap_or_default()) }?;
            if name.starts_with("gemm") {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: as above.
                unsafe { result::function::set_function_attribute(function, limit, MAX_SHARED_BYTES as i32) }?;
            }
            self.kernels.insert(name.into(), Kernel { function, parameters });
        }
        Ok(())
    }

    /// Makes it this thread's GPU.
    pub fn bind(&self) -> Result<(), DriverError> {
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(self.context) }
    }

    pub fn kernel(&self, name: &str) -> &Kernel {
        &self.kernels[name]
    }

    /// Free and total, in bytes.
    pub fn memory(&self) -> Result<(usize, usize), DriverError> {
        self.bind().and_then(|()| result::mem_get_info())
    }
}

/// Asks the driver, since a new one has codes that cudarc does not know.
pub fn name_of(code: CUresult) -> String {
    let mut name = std::ptr::null();
    // SAFETY: it writes one pointer, which is null or a string that lasts.
    unsafe {
        _ = sys::cuGetErrorName(code, &mut name);
        if name.is_null() { format!("code {}", code as u32) } else { CStr::from_ptr(name).to_string_lossy().into() }
    }
}

fn unpack(file: &[u8]) -> Vec<u8> {
    zstd::decode_all(file).expect("an embedded file is whole")
}

fn signatures(ptx: &str) -> impl Iterator<Item = (&str, Vec<Parameter>)> {
    ptx.split(".entry ").skip(1).filter_map(|entry| {
        let (name, list) = entry.split_once(')')?.0.split_once('(')?;
        let parameter = |declaration: &str| match declaration.split_whitespace().nth(1) {
            Some(".u64") => Parameter::Pointer,
            Some(".u32") => Parameter::Int,
            Some(".f32") => Parameter::Float,
            other => panic!("{name} has a parameter of type {other:?}, which cannot be passed"),
        };
        Some((name, list.split(',').map(parameter).collect()))
    })
}

#[cfg(test)]
mod tests {
    use super::Parameter::*;
    use super::*;

    #[test]
    fn the_parameters_of_each_kernel_are_read_from_its_ptx() {
        let ptx = String::from_utf8(unpack(PTX)).unwrap();
        let kernels: HashMap<_, _> = signatures(&ptx).collect();
        assert_eq!(kernels["invert_spline"], [Pointer, Int, Float, Pointer, Int, Int]);
    }
}
