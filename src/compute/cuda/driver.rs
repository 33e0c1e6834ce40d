//! Loading NVIDIA's driver, and leaving a process that has loaded it.

use std::ffi::CStr;
use std::io::Write;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// Set in a process that has started again without a stub.
const FOUND_STUB: &str = "ANTIPHON_FOUND_CUDA_STUB";

/// Settled by whichever comes first: the loading of the driver, or the end of the command.
static USES_DRIVER: OnceLock<bool> = OnceLock::new();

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

/// Gives the driver's version, as 12030 for 12.3, and how many GPUs it finds. The first call may start the process
/// again, so it comes before the command has any other effect.
pub fn load() -> Result<(i32, usize), CudaError> {
    if !*USES_DRIVER.get_or_init(|| true) {
        return Err(CudaError::Exiting);
    }
    // SAFETY: it loads NVIDIA's library, whose initialisers we have to trust. Without the check cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(if std::env::var_os(FOUND_STUB).is_some() { CudaError::Stub } else { CudaError::NoDriver });
    }
    result::init().map_err(|error| match error.0 {
        CUresult::CUDA_ERROR_STUB_LIBRARY => restart_without_stub(),
        CUresult::CUDA_ERROR_NO_DEVICE => CudaError::NoGpu,
        _ => error.into(),
    })?;
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    match (version / 1000, result::device::get_count()?) {
        (major @ ..12, _) => Err(CudaError::OldDriver(major)),
        (_, ..1) => Err(CudaError::NoGpu),
        (_, count) => Ok((version, count as usize)),
    }
}

/// cudarc keeps the first `libcuda.so` that the loader finds, and the loader reads its path only when a process starts.
/// So the way past the toolkit's stub is to start again without its folder. It returns only if that cannot be done.
fn restart_without_stub() -> CudaError {
    let mut folders = Vec::from_iter(std::env::var_os(LIBRARY_PATH).iter().flat_map(std::env::split_paths));
    // In the order that cudarc tries them.
    let holder = |name| folders.iter().position(|folder| folder.join(name).exists());
    if let Some(index) = ["libcuda.so", "libcuda.so.1"].into_iter().find_map(holder) {
        folders.remove(index);
        #[cfg(unix)]
        if let (Ok(program), Ok(path)) = (std::env::current_exe(), std::env::join_paths(folders)) {
            let mut command = std::process::Command::new(program);
            command.args(std::env::args_os().skip(1)).env(LIBRARY_PATH, path).env(FOUND_STUB, "1");
            _ = std::os::unix::process::CommandExt::exec(&mut command);
        }
    }
    CudaError::Stub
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

/// Ends the process at once if the driver has been loaded. Otherwise it returns, and the driver never will be.
///
/// The driver tears itself down in exit handlers, and a worker or a loader may still be inside it then. Neither can be
/// stopped in mid-step, so the handlers must not run. The system frees all that they would.
pub fn exit_past_driver(status: u8) {
    if *USES_DRIVER.get_or_init(|| false) {
        std::io::stdout().flush().ok();
        // SAFETY: it takes any status, and runs none of the process's code.
        unsafe { libc::_exit(status.into()) }
    }
}
