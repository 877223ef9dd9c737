//! Keeps a long-running process from holding on to memory that it has freed. Only glibc needs it.

/// Call before any thread starts. By default threads spread over eight heaps a core, each of which keeps its own peak.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "the allocator has no safe interface")]
    // SAFETY: it takes no pointer, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Gives free pages back to the system. It walks the heap, so call it after a burst of work and not during one.
pub fn release() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "the allocator has no safe interface")]
    // SAFETY: it takes no pointer, and locks each heap while it works.
    unsafe {
        libc::malloc_trim(0);
    }
}
