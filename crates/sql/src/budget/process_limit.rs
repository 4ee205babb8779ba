//! Tells when a query nears a limit of `ulimit -d` on the process, at which a failed allocation would end the node.
//!
//! That limit counts what is mapped. Large blocks are mapped by themselves. Small ones come from mimalloc's arenas, which
//! stay mapped once they are free, so the room for those is judged by what is resident.

use rustix::process::{Resource, getrlimit};

/// So much of the limit is kept unmapped, for the rest of the node.
const UNMAPPED_BYTES: usize = 48 << 20;
/// So much is allowed for what is mapped and neither resident nor of use: stacks, and gaps in the arenas.
const IDLE_BYTES: usize = 320 << 20;

/// Gives the bytes that the process has mapped for data, and those of them that are resident.
fn mapped_and_resident() -> Option<(usize, usize)> {
    let line = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages = line.split_whitespace().map(|count| count.parse().ok()).collect::<Option<Vec<usize>>>()?;
    let [_, resident, of_files, _, _, data, _] = pages[..] else { return None };
    let page_bytes = rustix::param::page_size();
    Some((data * page_bytes, resident.saturating_sub(of_files) * page_bytes))
}

/// Whether the limit leaves too little for so many more bytes in large blocks, or for so many in small ones.
pub fn lacks_room(large_bytes: usize, small_bytes: usize) -> bool {
    let Some(limit) = getrlimit(Resource::Data).current else { return false };
    let Some((mapped, resident)) = mapped_and_resident() else { return false };
    let needed_for_large = (mapped + UNMAPPED_BYTES).saturating_add(large_bytes);
    let needed_for_small = (resident + IDLE_BYTES).min(mapped + UNMAPPED_BYTES).saturating_add(small_bytes);
    needed_for_large.max(needed_for_small) as u64 > limit
}
