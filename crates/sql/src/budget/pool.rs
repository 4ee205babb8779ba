//! Grants or refuses DataFusion's reservations of memory, and so decides when an operator spills.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};

use super::Account;

/// A query is granted this much whatever the others hold, so that a small one always runs.
const ALWAYS_GRANTED_BYTES: usize = 1 << 20;
/// An operator whose spill is costly spills once it holds the budget divided by this.
const COSTLY_SPILL_DIVISOR: usize = 16;
/// Even when over half the budget is taken, any other operator may keep the budget divided by this, as long as the
/// budget is not used up.
const MIN_BUFFER_DIVISOR: usize = 8;

thread_local! {
    /// True if the operator that this thread is running must spill early, because its spill is costly.
    static SPILLS_EARLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs one step of an operator, and tells the pool meanwhile whether that operator `spills_early`. One does if its
/// spill takes several times the memory that it has reserved. [`note_end_of_input`] clears the flag.
pub fn run_operator<T>(spills_early: &mut bool, step: impl FnOnce() -> T) -> T {
    let consumer_spills_early = SPILLS_EARLY.replace(*spills_early);
    let result = step();
    *spills_early = SPILLS_EARLY.replace(consumer_spills_early);
    result
}

/// Notes that the running operator has had all its input, so that it no longer spills early. It may now need room to
/// read back a large group that it has spilled.
pub fn note_end_of_input() {
    SPILLS_EARLY.set(false);
}

/// The memory pool of one query. Its reservations count in the budget that all queries share.
struct QueryPool {
    account: Arc<Account>,
}

impl Account {
    /// Makes the environment in which this query reserves memory and spills. It has the caches of `shared`.
    pub fn environment(self: &Arc<Self>, shared: &RuntimeEnv) -> Result<Arc<RuntimeEnv>> {
        let disk = DiskManagerBuilder::default().with_temp_file_factory(Arc::new(self.budget.spill.files()));
        let pool = Arc::new(QueryPool { account: self.clone() });
        let mut builder = RuntimeEnvBuilder::from_runtime_env(shared).with_memory_pool(pool);
        builder.disk_manager = None;
        builder.with_disk_manager_builder(disk).build_arc()
    }
}

impl QueryPool {
    /// Returns true if an operator that can spill may hold `own_bytes`, when all queries would then have reserved
    /// `total`.
    ///
    /// Such an operator spills once half the budget is taken, because spilling needs memory too, and so do operators
    /// that cannot spill. But it may keep a small share, or it would spill every batch alone.
    fn has_room_to_buffer(&self, own_bytes: usize, total: usize) -> bool {
        let memory = self.account.budget.memory_bytes;
        if SPILLS_EARLY.get() {
            return own_bytes <= memory / COSTLY_SPILL_DIVISOR && total <= memory;
        }
        let is_small_share = own_bytes <= memory / MIN_BUFFER_DIVISOR;
        total <= memory / 2 || (is_small_share && total <= memory)
    }

    /// Tries to make room for this query to reserve `query_bytes` in all. Returns true if that fits beside the queries
    /// that have not been ended. Otherwise, if the largest of those has reserved more than `query_bytes`, ends it and
    /// returns true.
    fn make_room(&self, query_bytes: usize) -> bool {
        let memory = self.account.budget.memory_bytes;
        let running = self.account.budget.running_accounts();
        let others = running.iter().filter(|account| !Arc::ptr_eq(account, &self.account));
        let others = Vec::from_iter(others.map(|account| (account.reserved.load(Relaxed), account)));
        if query_bytes + others.iter().map(|(bytes, _)| bytes).sum::<usize>() <= memory {
            return true;
        }
        match others.into_iter().max_by_key(|(bytes, _)| *bytes) {
            Some((bytes, largest)) if bytes > query_bytes => {
                largest.end_for_others();
                true
            }
            _ => false,
        }
    }
}

impl MemoryPool for QueryPool {
    fn name(&self) -> &str {
        "query memory"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.account.reserved.fetch_add(bytes, Relaxed);
        self.account.budget.reserved.fetch_add(bytes, Relaxed);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.account.reserved.fetch_sub(bytes, Relaxed);
        self.account.budget.reserved.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let query_bytes = self.reserved().saturating_add(bytes);
        let total = self.account.budget.reserved.load(Relaxed).saturating_add(bytes);
        let is_granted = if self.account.failure().is_some() {
            // An ended query's room has been promised to others, and it could ask many more times before its next
            // checkpoint, as the merge of a sort does.
            false
        } else if query_bytes <= ALWAYS_GRANTED_BYTES {
            true
        } else if reservation.consumer().can_spill() {
            self.has_room_to_buffer(reservation.size().saturating_add(bytes), total)
        } else if total <= self.account.budget.memory_bytes {
            true
        } else if query_bytes <= self.account.budget.memory_bytes {
            self.make_room(query_bytes)
        } else {
            false
        };
        if !is_granted {
            let name = reservation.consumer().name();
            return Err(DataFusionError::ResourcesExhausted(format!("{name} cannot have {bytes} more bytes")));
        }
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.account.reserved.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.account.budget.memory_bytes)
    }
}

impl fmt::Debug for QueryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for QueryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::MemoryConsumer;

    use super::*;
    use crate::budget::Budget;

    #[test]
    fn a_query_that_was_ended_to_make_room_is_granted_no_more() {
        let budget = Budget::new(100 << 20, "unused".into(), 0);
        let [large, small] = [(); 2].map(|()| {
            let pool: Arc<dyn MemoryPool> = Arc::new(QueryPool { account: Account::open(&budget) });
            MemoryConsumer::new("merge").register(&pool)
        });
        large.try_grow(70 << 20).unwrap();
        small.try_grow(40 << 20).unwrap();
        drop(small);
        assert!(large.try_grow(1 << 20).is_err());
    }
}
