//! Bounds the page cache of a file that is appended to. The writer's memory cgroup is charged for cached pages, and
//! cannot reclaim the dirty ones.

use std::fs::File;
use std::os::fd::AsRawFd;

const FLUSH_EVERY: u64 = 512 << 10;

/// Whether a file that has grown from `before` to `after` bytes should now be flushed.
pub fn flush_is_due(before: u64, after: u64) -> bool {
    before / FLUSH_EVERY != after / FLUSH_EVERY
}

/// Writes the file's pages out and drops them. It blocks, which slows a writer down to the speed of the disk.
pub fn flush(file: &File) {
    let write_and_wait =
        libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    #[allow(unsafe_code)]
    // SAFETY: neither call takes a pointer, and the descriptor is open. After a failure the pages merely stay.
    unsafe {
        libc::sync_file_range(file.as_raw_fd(), 0, 0, write_and_wait);
        libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED);
    }
}
