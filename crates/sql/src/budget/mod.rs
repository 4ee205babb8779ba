//! This module holds all of a node's queries to one budget of memory, disk and turns. Start at [`Budget`].
//!
//! DataFusion counts only what its sorts, joins and groups reserve, and it can be stopped only where it waits. So:
//!
//! - `pool` answers its reservations, and makes it spill to the files of `spill`.
//! - `allocator` counts what a query really allocates, and `account` keeps the sum.
//! - Under `ulimit -d`, `process_limit` ends a query before an allocation can fail, and `arena` gives the room back.
//! - A query passes *checkpoints*, where it stops if it has been ended or is over the budget. There is one after each
//!   operator (`operators`), before each function that makes text or lists (`expressions`), and at each row of a window
//!   (`windows`). While it is planned, there is one at each rule, and wherever the type of a checked function is asked for.
//!   A query that one rule would take too far is refused, or is planned without that rule (`planning` and `expansion`).
//! - One step between two checkpoints works on one batch. If that would be too large, the query starts again with
//!   fewer rows in a batch. If it could be too slow, as matching `patterns` can, it is cut into `slices`.
//!   While a long step holds a thread, one of the `stand_ins` runs the other queries.
//! - A query with many tasks runs only a few at a time, in `task_slots`.

mod account;
mod allocator;
mod arena;
mod expansion;
mod expressions;
mod functions;
mod operators;
mod pattern_costs;
mod patterns;
mod planning;
mod pool;
mod process_limit;
mod sizes;
mod slices;
mod spill;
mod stand_ins;
mod task_slots;
mod windows;

use std::path::PathBuf;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

pub use self::account::{Account, check, check_running, fail, meter_spawned_tasks, unmetered};
pub use self::allocator::CountingAllocator;
pub use self::expansion::Survey;
pub use self::expressions::{add_checkpoints, checkpoint_arguments};
pub use self::functions::{bound_functions, bound_planned_function};
pub use self::operators::{pass_checkpoint, with_checkpoints};
pub use self::patterns::bound_operator;
pub use self::planning::{are_key_bounds_kept_in_place, batch_rows_for, bound_planning_cost, keep_key_bounds_in_place};
pub use self::process_limit::check_room_in_process;
pub use self::sizes::{bytes_of_largest_row, texts};
use self::spill::SpillSpace;
pub use self::stand_ins::{STACK_BYTES, poll_with_stand_in, run_step, stand_in_threads};

/// The rows in a batch, unless a query needs smaller ones.
pub const BATCH_ROWS: usize = 8192;
/// So many queries run at once for as long as they need.
const LONG_TURNS: usize = 16;
/// When those are taken, so many more may start. Each makes way for the next after [`QUICK_TURN_TIME`].
const QUICK_TURNS: usize = 4;
const QUICK_TURN_TIME: Duration = Duration::from_millis(100);
/// Queries may allocate this much beyond their budget, for plans and for the batches that pass between operators.
const WORKING_BYTES: usize = 64 << 20;
/// One step on one batch should take no more than a sixteenth of the budget, or this much if that is more.
const LEAST_STEP_BYTES: usize = 8 << 20;
/// A step that makes this much can take a tenth of a second.
const LONG_STEP_BYTES: usize = 16 << 20;
/// Freed memory is returned whenever the queries' use has risen or fallen by this much. One that is steady reuses its own.
const RETURN_EVERY_BYTES: usize = 32 << 20;

/// What all the queries of one node may take together.
pub struct Budget {
    memory: usize,
    spill: Arc<SpillSpace>,
    /// These are the sums over all accounts.
    allocated: AtomicIsize,
    reserved: AtomicUsize,
    /// The part of `allocated` that steps under way have only announced.
    expected: AtomicIsize,
    /// What `allocated` was when freed memory was last returned.
    allocated_at_return: AtomicIsize,
    accounts: Mutex<Vec<Weak<Account>>>,
    long_turns: Arc<Semaphore>,
    quick_turns: Arc<Semaphore>,
}

/// A query's right to run. Dropping it lets another query start.
pub enum Turn {
    Long { _permit: OwnedSemaphorePermit },
    Quick { _timer: AbortOnDropHandle<()> },
}

impl Budget {
    /// Makes a budget of `memory` bytes, and of `spill_bytes` in unnamed files in `spill_folder`.
    pub fn new(memory: usize, spill_folder: PathBuf, spill_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            memory,
            spill: Arc::new(SpillSpace::new(spill_folder, spill_bytes)),
            allocated: AtomicIsize::new(0),
            reserved: AtomicUsize::new(0),
            expected: AtomicIsize::new(0),
            allocated_at_return: AtomicIsize::new(0),
            accounts: Mutex::default(),
            long_turns: Arc::new(Semaphore::new(LONG_TURNS)),
            quick_turns: Arc::new(Semaphore::new(QUICK_TURNS)),
        })
    }

    pub(crate) fn memory(&self) -> usize {
        self.memory
    }

    /// The most that queries may really allocate.
    fn ceiling(&self) -> usize {
        self.memory.saturating_add(WORKING_BYTES)
    }

    fn add_allocated(&self, bytes: isize) {
        let allocated = self.allocated.fetch_add(bytes, Relaxed) + bytes;
        if allocated.abs_diff(self.allocated_at_return.load(Relaxed)) > RETURN_EVERY_BYTES {
            self.allocated_at_return.store(allocated, Relaxed);
            allocator::return_free_memory();
        }
    }

    fn step_bytes(&self) -> usize {
        (self.memory / 16).max(LEAST_STEP_BYTES)
    }

    fn running_accounts(&self) -> Vec<Arc<Account>> {
        let accounts = Vec::from_iter(self.accounts.lock().iter().filter_map(Weak::upgrade));
        accounts.into_iter().filter(|account| account.failure().is_none()).collect()
    }

    pub(crate) async fn wait_for_turn(&self) -> Turn {
        tokio::select! {
            biased;
            Ok(permit) = self.long_turns.clone().acquire_owned() => Turn::Long { _permit: permit },
            permit = self.quick_turns.clone().acquire_owned() => {
                let timer = weirgate_tasks::spawn("end a query's quick turn", async move {
                    tokio::time::sleep(QUICK_TURN_TIME).await;
                    drop(permit);
                });
                Turn::Quick { _timer: AbortOnDropHandle::new(timer) }
            }
        }
    }
}
