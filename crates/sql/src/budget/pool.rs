//! Answers DataFusion's reservations of memory, and so decides when an operator spills.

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
const GRANTED_BYTES: usize = 1 << 20;
/// An operator whose spill is costly spills once it has this share of the budget.
const COSTLY_SPILL_SHARE: usize = 16;

thread_local! {
    /// Whether the operator that this thread is running spills early.
    static SPILLS_EARLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs one step of an operator. It `spills_early` if its spill takes several times the memory that it has reserved,
/// until [`note_end_of_input`] clears that.
pub fn run_operator<T>(spills_early: &mut bool, step: impl FnOnce() -> T) -> T {
    let of_consumer = SPILLS_EARLY.replace(*spills_early);
    let result = step();
    *spills_early = SPILLS_EARLY.replace(of_consumer);
    result
}

/// Notes that the running operator has had all its input. It may now need room for a large group that it has spilled.
pub fn note_end_of_input() {
    SPILLS_EARLY.set(false);
}

struct Pool(Arc<Account>);

impl Account {
    /// Makes the environment in which this query reserves memory and spills. It has the caches of `shared`.
    pub fn environment(self: &Arc<Self>, shared: &RuntimeEnv) -> Result<Arc<RuntimeEnv>> {
        let disk = DiskManagerBuilder::default().with_temp_file_factory(Arc::new(self.budget.spill.files()));
        let mut builder = RuntimeEnvBuilder::from_runtime_env(shared).with_memory_pool(Arc::new(Pool(self.clone())));
        builder.disk_manager = None;
        builder.with_disk_manager_builder(disk).build_arc()
    }
}

impl Pool {
    /// An operator that can spill does so once half the budget is taken: spilling needs memory too, and so do operators
    /// that cannot spill. It may always keep a small share, or it would spill every batch alone.
    fn has_room_to_buffer(&self, own_bytes: usize, total: usize) -> bool {
        let memory = self.0.budget.memory;
        if SPILLS_EARLY.get() {
            return own_bytes <= memory / COSTLY_SPILL_SHARE && total <= memory;
        }
        total <= memory / 2 || own_bytes <= memory / 8 && total <= memory
    }

    /// Ends a query that has reserved more than this one would, if that makes the room.
    fn make_room(&self, query_bytes: usize) -> bool {
        let memory = self.0.budget.memory;
        let running = self.0.budget.running_accounts();
        let others = running.iter().filter(|account| !Arc::ptr_eq(account, &self.0));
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

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "query memory"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.0.reserved.fetch_add(bytes, Relaxed);
        self.0.budget.reserved.fetch_add(bytes, Relaxed);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.0.reserved.fetch_sub(bytes, Relaxed);
        self.0.budget.reserved.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let query_bytes = self.reserved().saturating_add(bytes);
        let total = self.0.budget.reserved.load(Relaxed).saturating_add(bytes);
        let is_granted = if self.0.failure().is_some() {
            // Its room has been promised to others, and one step, such as the merge of a sort, may ask many times.
            false
        } else if query_bytes <= GRANTED_BYTES {
            true
        } else if reservation.consumer().can_spill() {
            self.has_room_to_buffer(reservation.size().saturating_add(bytes), total)
        } else {
            total <= self.0.budget.memory || query_bytes <= self.0.budget.memory && self.make_room(query_bytes)
        };
        if !is_granted {
            let name = reservation.consumer().name();
            return Err(DataFusionError::ResourcesExhausted(format!("{name} cannot have {bytes} more bytes")));
        }
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.0.reserved.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.0.budget.memory)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for Pool {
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
            let pool: Arc<dyn MemoryPool> = Arc::new(Pool(Account::open(&budget)));
            MemoryConsumer::new("merge").register(&pool)
        });
        large.try_grow(70 << 20).unwrap();
        small.try_grow(40 << 20).unwrap();
        drop(small);
        assert!(large.try_grow(1 << 20).is_err());
    }
}
