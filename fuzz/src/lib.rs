//! What the fuzz targets share: cutting an input into chunks, and a ceiling on memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Takes the sizes of chunks from the front of an input, so that the fuzzer chooses them too.
pub fn cuts(input: &[u8]) -> Option<(Cuts, &[u8])> {
    input.split_first_chunk().map(|(sizes, rest)| (Cuts(*sizes), rest))
}

#[derive(Clone, Copy)]
pub struct Cuts([u8; 2]);

impl Cuts {
    /// Long input gets longer chunks, or it would take up the whole run.
    pub fn of(self, mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        let scale = 1 + bytes.len() / 1024;
        let sizes = self.0.into_iter().cycle().map(move |size| (usize::from(size) + 1) * scale);
        sizes.map_while(move |size| bytes.split_off(..size.min(bytes.len())).filter(|chunk| !chunk.is_empty()))
    }
}

/// Fails if `work` ever holds more than `limit` bytes of the heap.
#[track_caller]
pub fn within<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    let result = work();
    let used = PEAK.load(Relaxed) - before;
    assert!(used <= limit, "it held {used} bytes, and may hold {limit}");
    result
}

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the pointer came from `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
