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

/// Bounds the free memory at the end of each thread's arena, which [`trim`] does not reach. Left to itself, glibc
/// raises that bound to twice the largest block that has been freed.
pub fn limit_slack() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and changes the allocator's settings under its lock.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        // The first call fixes this one too, and its default would map every turn's audio afresh.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}
