//! What the fuzz targets share: splitting an input into chunks, and a limit on heap use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Splits bytes into chunks of two alternating sizes, as a network or a growing file would deliver them.
#[derive(Clone, Copy)]
pub struct Chunker([u8; 2]);

impl Chunker {
    /// Takes the sizes from the front of an input, so that the fuzzer chooses them too. Also returns the rest.
    pub fn from_input(input: &[u8]) -> Option<(Self, &[u8])> {
        input.split_first_chunk().map(|(sizes, rest)| (Self(*sizes), rest))
    }

    /// Long input gets longer chunks, or it would take up the whole run.
    pub fn split(self, mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        let scale = 1 + bytes.len() / 1024;
        let sizes = self.0.into_iter().cycle().map(move |size| (usize::from(size) + 1) * scale);
        sizes.map_while(move |size| bytes.split_off(..size.min(bytes.len())).filter(|chunk| !chunk.is_empty()))
    }
}

/// Fails if `work` ever holds more than `limit` bytes of the heap.
#[track_caller]
pub fn with_heap_limit<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let result = work();
    let used = PEAK.load(Relaxed) - before;
    assert!(used <= limit, "{used} bytes of the heap were in use, and the limit is {limit}");
    result
}

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call is passed unchanged to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract that `System.alloc` has.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the pointer came from `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
