//! Finds a GPU, and loads the embedded kernels onto it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use super::driver::{self, CudaError};

/// It runs on the rest of its generation too.
const SM_80: &[u8] = include_bytes!("../../../kernels/built/sm_80.cubin.zst");
const SM_90: &[u8] = include_bytes!("../../../kernels/built/sm_90.cubin.zst");
/// For later generations, whose drivers compile it. It also declares the kernels' parameters.
const PTX: &[u8] = include_bytes!("../../../kernels/built/compute_80.ptx.zst");
/// What a block may have on every GPU from sm_80, and on sm_90.
const MAX_SHARED_BYTES: i32 = 99 << 10;
const SM_90_SHARED_BYTES: i32 = 227 << 10;
/// The first driver whose graphs have programmatic edges.
const EARLY_START_VERSION: i32 = 12_030;

/// What can be learnt of a usable GPU without opening it.
pub struct Card {
    pub ordinal: usize,
    pub name: String,
    /// 90 for sm_90.
    pub capability: i32,
    pub processors: usize,
    pub memory_bytes: usize,
    device: sys::CUdevice,
    driver_version: i32,
}

/// Its context and kernels last as long as the process.
pub struct Gpu {
    pub card: Card,
    /// It has loaded the kernels for sm_90, which alone have `wgmma` and can wait for the kernel before them.
    pub is_sm_90: bool,
    /// A kernel of a graph may start while the one before it still runs.
    pub starts_early: bool,
    /// Whether it has `wgmma`, and that has given the right result.
    pub(super) has_wgmma: OnceLock<bool>,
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

impl Card {
    /// How many there are, if there are any.
    pub fn count() -> Result<usize, CudaError> {
        Ok(driver::load()?.1)
    }

    pub fn find(ordinal: usize) -> Result<Self, CudaError> {
        let (driver_version, count) = driver::load()?;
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
        let memory_bytes = unsafe { result::device::total_mem(device) }?;
        Ok(Self { ordinal, name, capability, processors, memory_bytes, device, driver_version })
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self, CudaError> {
        let card = Card::find(ordinal)?;
        // SAFETY: the driver has just given us the device.
        let context = unsafe { result::primary_ctx::retain(card.device) }?;
        let (has_wgmma, kernels) = (OnceLock::new(), HashMap::new());
        let mut gpu = Self { card, is_sm_90: false, starts_early: false, has_wgmma, context, kernels };
        gpu.bind()?;
        gpu.load_kernels()?;
        Ok(gpu)
    }

    fn load_kernels(&mut self) -> Result<(), DriverError> {
        let (ptx, capability) = (unpack(PTX), self.card.capability);
        // SAFETY: a cubin says how long it is, and the PTX ends with a zero.
        let load = |image: &[u8]| unsafe { result::module::load_data(image.as_ptr().cast()) };
        let cubin = (capability <= 90).then(|| unpack(if capability == 90 { SM_90 } else { SM_80 }));
        let native = cubin.and_then(|cubin| load(&cubin).ok());
        self.is_sm_90 = native.is_some() && capability == 90;
        self.starts_early = self.is_sm_90 && self.card.driver_version >= EARLY_START_VERSION;
        let module = native.map_or_else(|| load(&ptx), Ok)?;
        let ptx = CStr::from_bytes_until_nul(&ptx).expect("the compiler ends PTX with a zero").to_string_lossy();
        for (name, parameters) in signatures(&ptx) {
            // SAFETY: the module is loaded for good.
            let function = unsafe { result::module::get_function(module, CString::new(name).unwrap_or_default()) }?;
            if ["gemm", "wgmma", "decode"].iter().any(|family| name.starts_with(family)) {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let bytes = if self.is_sm_90 { SM_90_SHARED_BYTES } else { MAX_SHARED_BYTES };
                // SAFETY: as above.
                unsafe { result::function::set_function_attribute(function, limit, bytes) }?;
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
