//! Shares the node's memory for records, errors and keys among the dispatchers that use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use weirgate_dispatch::Budget;

/// An allowance is some memory of which each busy dispatcher gets an equal share, within two bounds.
struct Allowance {
    total_bytes: usize,
    min_share_bytes: usize,
    max_share_bytes: usize,
}

/// This allowance is for records that have been read and not yet granted.
const RECORDS: Allowance = Allowance { total_bytes: 64 << 20, min_share_bytes: 16 << 10, max_share_bytes: 8 << 20 };
/// This allowance is for the error texts of failed records.
const ERRORS: Allowance = Allowance { total_bytes: 16 << 20, min_share_bytes: 16 << 10, max_share_bytes: 16 << 20 };
/// A dispatcher's waiting keys may take all of this memory that the other dispatchers' keys leave free.
const KEY_BYTES: usize = 192 << 20;
/// Each dispatcher gets its share of this allowance for keys even if the others have taken all of [`KEY_BYTES`].
const GUARANTEED_KEYS: Allowance =
    Allowance { total_bytes: KEY_BYTES / 8, min_share_bytes: 64 << 10, max_share_bytes: KEY_BYTES };

/// These are the totals over all of a node's dispatchers, from which the budget of each is worked out.
#[derive(Default)]
pub struct Memory {
    busy_dispatchers: AtomicUsize,
    key_bytes: AtomicUsize,
}

impl Memory {
    /// Returns the budget of a dispatcher whose own keys take `own_key_bytes` now.
    pub fn budget(&self, own_key_bytes: usize) -> Budget {
        let key_bytes_of_others = self.key_bytes.load(Relaxed).saturating_sub(own_key_bytes);
        let free_key_bytes = KEY_BYTES.saturating_sub(key_bytes_of_others);
        Budget {
            records: self.share_of(&RECORDS),
            errors: self.share_of(&ERRORS),
            keys: free_key_bytes.max(self.share_of(&GUARANTEED_KEYS)),
        }
    }

    fn share_of(&self, allowance: &Allowance) -> usize {
        let sharers = self.busy_dispatchers.load(Relaxed).max(1);
        (allowance.total_bytes / sharers).clamp(allowance.min_share_bytes, allowance.max_share_bytes)
    }
}

/// This is what one dispatcher adds to the node's [`Memory`]. Dropping it takes that out of the totals again.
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

    /// Brings the node's totals up to date with whether this dispatcher is busy, and with what its keys take.
    pub fn set(&mut self, is_busy: bool, key_bytes: usize) {
        if is_busy != self.is_busy {
            if is_busy {
                self.memory.busy_dispatchers.fetch_add(1, Relaxed);
            } else {
                self.memory.busy_dispatchers.fetch_sub(1, Relaxed);
            }
            self.is_busy = is_busy;
        }
        if key_bytes != self.key_bytes {
            // Both the difference and the sum wrap around, so this subtracts if the keys have shrunk.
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
