//! Makes freed memory stop counting against a limit of `ulimit -d`. Without such a limit, it does nothing.
//!
//! That limit counts every page that can be written, and mimalloc leaves its own arenas writable for good. One heavy
//! query would use the limit up until a restart. So mimalloc is given an arena whose pages are writable only while it
//! uses them.

#![allow(unsafe_code, reason = "FFI and process control: this gives the process's allocator its memory")]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::process_limit::limit_bytes;

/// The largest size that one arena of mimalloc can have. Mapping it takes only address space, and no memory.
const ARENA_BYTES: usize = 16 << 30;
const MAP_FLAGS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const ANY_NUMA_NODE: c_int = -1;

/// Has the loader call [`give_arena`] before `main`. By the start of `main`, mimalloc would have taken an arena of its
/// own, of up to 1 GiB.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = give_arena;

/// Maps the arena and hands it to mimalloc, if `ulimit -d` is set. If that fails, mimalloc makes its own arenas as
/// usual.
extern "C" fn give_arena() {
    if limit_bytes().is_none() {
        return;
    }
    // SAFETY: it maps new addresses, which nothing else uses.
    let start = unsafe { libc::mmap(null_mut(), ARENA_BYTES, libc::PROT_NONE, MAP_FLAGS, -1, 0) };
    if start == libc::MAP_FAILED {
        return;
    }
    let is_committed = false;
    let is_pinned = false;
    let is_zero = true;
    let is_exclusive = false;
    // SAFETY: the range is never unmapped, is as those flags say, and is mimalloc's alone from now on.
    unsafe {
        mimalloc::sys::mi_manage_memory(
            start,
            ARENA_BYTES,
            is_committed,
            is_pinned,
            is_zero,
            ANY_NUMA_NODE,
            is_exclusive,
            Some(set_in_use),
            null_mut(),
            null_mut(),
        );
    }
}

/// Makes a range of the arena writable if it `is_in_use`, and otherwise gives its pages back to the system. mimalloc
/// calls this. Returns true on success.
unsafe extern "C" fn set_in_use(
    is_in_use: bool,
    start: *mut c_void,
    bytes: usize,
    _: *mut bool,
    _: *mut c_void,
) -> bool {
    if is_in_use {
        // SAFETY: mimalloc names whole pages of the arena, and this leaves their content as it is.
        unsafe { libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_WRITE) == 0 }
    } else {
        // SAFETY: mimalloc names whole pages of the arena, in which no block is live.
        unsafe { libc::mmap(start, bytes, libc::PROT_NONE, MAP_FLAGS | libc::MAP_FIXED, -1, 0) != libc::MAP_FAILED }
    }
}
