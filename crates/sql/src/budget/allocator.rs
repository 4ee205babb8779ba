//! Counts the bytes that each thread allocates and frees, and gives freed memory back to the system.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

/// After a block of this size or more has been allocated, the next checkpoint checks the process's `ulimit -d`.
pub const NOTABLE_BLOCK_BYTES: usize = 1 << 20;

thread_local! {
    // These two have no destructor and need no allocation, so the allocator can use them at any time.
    static NET_BYTES: Cell<isize> = const { Cell::new(0) };
    static LARGEST_BLOCK: Cell<usize> = const { Cell::new(0) };
}

/// Wraps mimalloc, and counts the bytes that pass through it. A program that runs queries must make it the global
/// allocator. Otherwise the budget covers only the memory that DataFusion reserves.
pub struct CountingAllocator;

/// Returns the bytes that this thread has allocated, less those that it has freed, since the last call.
pub fn take_net_bytes() -> isize {
    NET_BYTES.replace(0)
}

/// Returns the size of the largest block that this thread has allocated since the last call, or 0 if none had at least
/// [`NOTABLE_BLOCK_BYTES`].
pub fn take_largest_block() -> usize {
    LARGEST_BLOCK.replace(0)
}

/// Returns free memory to the system. mimalloc would otherwise keep it for a second or more.
#[allow(unsafe_code, reason = "FFI: mimalloc has no safe form of this call")]
pub fn return_free_memory() {
    // SAFETY: it has no preconditions, and any thread may call it at any time.
    unsafe { mimalloc::sys::mi_collect(true) }
}

#[inline(always)]
fn count(bytes: isize) {
    NET_BYTES.set(NET_BYTES.get().wrapping_add(bytes));
}

#[inline(always)]
fn note_block(bytes: usize) {
    if bytes >= NOTABLE_BLOCK_BYTES {
        LARGEST_BLOCK.set(LARGEST_BLOCK.get().max(bytes));
    }
}

#[allow(unsafe_code, reason = "process control: the trait of the process's allocator is unsafe")]
// SAFETY: each method passes its arguments to mimalloc as they are, and the counting cannot allocate or unwind.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        note_block(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        note_block(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size as isize - layout.size() as isize);
        note_block(new_size);
        // SAFETY: the caller keeps the same contract.
        unsafe { MiMalloc.realloc(pointer, layout, new_size) }
    }
}
