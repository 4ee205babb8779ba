//! Detects that a query is nearing the process's `ulimit -d`. At that limit an allocation would fail, and end the node.

use rustix::process::{Resource, getrlimit};
use weirgate_api::{Error, Reason};

use super::allocator::return_free_memory;

/// This much of the limit is kept for the rest of the node.
const SPARE_BYTES: usize = 96 << 20;
/// The index of the field of `/proc/self/statm` that counts the pages of data and stack.
const STATM_DATA_FIELD: usize = 5;

/// Returns the bytes that count against the limit, or `None` if they cannot be read.
fn data_bytes() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let data_pages: usize = sizes.split(' ').nth(STATM_DATA_FIELD)?.parse().ok()?;
    Some(data_pages * rustix::param::page_size())
}

/// Returns the limit, if there is one.
pub fn limit_bytes() -> Option<usize> {
    getrlimit(Resource::Data).current.map(|bytes| bytes as usize)
}

fn has_room(bytes: usize) -> bool {
    let Some(limit) = limit_bytes() else { return true };
    data_bytes().is_none_or(|used| (used + SPARE_BYTES).saturating_add(bytes) <= limit)
}

/// Fails unless the limit leaves room for `bytes` more. It returns freed memory to the system before it gives up.
pub fn check_room_in_process(bytes: usize) -> Result<(), Error> {
    if has_room(bytes) {
        return Ok(());
    }
    return_free_memory();
    if has_room(bytes) {
        return Ok(());
    }
    let message = "the query needs more memory than the server's `ulimit -d` leaves; narrow it, or raise that";
    Err(Error::new(Reason::LimitReached, message))
}
