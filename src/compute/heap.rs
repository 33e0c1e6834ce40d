//! The process's heap.

/// Gives the heap's free pages back to the system. By itself glibc gives back only those at an arena's end, so one
/// small allocation can keep all that was freed below it resident. Each arena is locked while it is trimmed.
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, touches only free memory, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}
