//! Shares out the node's memory for records and keys among the partitions that use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use weirgate_dispatch::Budget;

/// Each busy partition gets an equal part of these, within the bounds that follow each.
const RECORD_BYTES: usize = 64 << 20;
const RECORD_BYTES_EACH: (usize, usize) = (16 << 10, 8 << 20);
const ERROR_BYTES: usize = 16 << 20;
const ERROR_BYTES_EACH: (usize, usize) = (16 << 10, ERROR_BYTES);
/// Keys that wait may have all that other partitions leave of this, and a little in any case.
const KEY_BYTES: usize = 192 << 20;
const LEAST_KEY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Memory {
    busy_partitions: AtomicUsize,
    key_bytes: AtomicUsize,
}

impl Memory {
    /// The budget of a partition whose keys take `own_key_bytes`.
    pub fn budget(&self, own_key_bytes: usize) -> Budget {
        let share =
            |total: usize, (least, most)| (total / self.busy_partitions.load(Relaxed).max(1)).clamp(least, most);
        let of_others = self.key_bytes.load(Relaxed).saturating_sub(own_key_bytes);
        Budget {
            records: share(RECORD_BYTES, RECORD_BYTES_EACH),
            errors: share(ERROR_BYTES, ERROR_BYTES_EACH),
            keys: KEY_BYTES.saturating_sub(of_others).max(share(KEY_BYTES / 8, (LEAST_KEY_BYTES, KEY_BYTES))),
        }
    }
}

/// This is one partition's part in the node's memory.
pub struct MemoryShare {
    memory: Arc<Memory>,
    is_busy: bool,
    key_bytes: usize,
}

impl MemoryShare {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self { memory, is_busy: false, key_bytes: 0 }
    }

    pub fn budget(&self) -> Budget {
        self.memory.budget(self.key_bytes)
    }

    pub fn set(&mut self, is_busy: bool, key_bytes: usize) {
        match (std::mem::replace(&mut self.is_busy, is_busy), is_busy) {
            (false, true) => _ = self.memory.busy_partitions.fetch_add(1, Relaxed),
            (true, false) => _ = self.memory.busy_partitions.fetch_sub(1, Relaxed),
            _ => {}
        }
        if key_bytes != self.key_bytes {
            // The sum wraps, so this also subtracts.
            self.memory.key_bytes.fetch_add(key_bytes.wrapping_sub(self.key_bytes), Relaxed);
            self.key_bytes = key_bytes;
        }
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.set(false, 0);
    }
}
