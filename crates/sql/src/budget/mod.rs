//! Holds all of a node's queries to one budget of memory, disk and turns. Start at [`Budget`].
//!
//! DataFusion counts only the memory that its sorts, joins and groups reserve, and it can be stopped only where it
//! waits. This module makes up for both:
//!
//! - `pool` grants or refuses DataFusion's reservations. A refusal makes an operator spill to the files of `spill`.
//! - `allocator` counts what each thread really allocates, `metering` says for which query, and `account` keeps the
//!   sum.
//! - Under `ulimit -d`, `process_limit` ends a query before an allocation can fail, and `arena` makes freed memory stop
//!   counting against that limit.
//! - A query passes *checkpoints*, where it stops if it has been ended or is over the budget. There is one after each
//!   operator (`operators`), before each function that makes text or lists (`expressions`), and at each row of a window
//!   (`windows`). While a query is planned, there is one at each optimizer rule, and wherever DataFusion asks for the
//!   type of a checked function. If one rule would make a plan too large, the query is refused, or is planned without
//!   that rule (`planning` and `expansion`).
//! - A *step* is the work between two checkpoints, and handles one batch. If a step would take too much memory, the
//!   query starts again with fewer rows in a batch. If it could be too slow, as matching `patterns` can, it is cut into
//!   `slices`. While a long step holds a thread, a spare thread runs the other queries (`stand_ins`).
//! - A query with many tasks runs only a few of them at a time (`task_slots`).

mod account;
mod allocator;
mod arena;
mod expansion;
mod expressions;
mod functions;
mod metering;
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

pub use self::account::Account;
pub use self::allocator::CountingAllocator;
pub use self::expansion::ExpansionSurvey;
pub use self::expressions::{add_checkpoints, checkpoint_arguments};
pub use self::functions::{bound_functions, bound_planned_function};
pub use self::metering::{check, check_running, fail, meter_spawned_tasks, unmetered};
pub use self::operators::{pass_checkpoint, with_checkpoints};
pub use self::patterns::bound_operator;
pub use self::planning::{
    are_key_bounds_kept_in_place, bound_planning_cost, estimate_batch_size, keep_key_bounds_in_place,
};
pub use self::process_limit::check_room_in_process;
pub use self::sizes::{bytes_of_largest_row, texts};
use self::spill::SpillSpace;
pub use self::stand_ins::{STACK_BYTES, poll_with_stand_in, run_step, stand_in_threads};

/// The rows in a batch, unless a query needs smaller ones.
pub const BATCH_ROWS: usize = 8192;
/// This many queries may run at once, each for as long as it needs.
const LONG_TURNS: usize = 16;
/// When all long turns are taken, this many more queries may start. After [`QUICK_TURN_TIME`] each of those lets
/// another start, even if it is still running itself.
const QUICK_TURNS: usize = 4;
const QUICK_TURN_TIME: Duration = Duration::from_millis(100);
/// Queries may allocate this much beyond their budget, for plans and for the batches that pass between operators.
const WORKING_BYTES: usize = 64 << 20;
/// One step on one batch should take no more than the budget divided by this, or [`MIN_STEP_BYTES`] if that is more.
const STEP_BUDGET_DIVISOR: usize = 16;
const MIN_STEP_BYTES: usize = 8 << 20;
/// A step that produces this many bytes counts as long, because it can take a tenth of a second.
const LONG_STEP_BYTES: usize = 16 << 20;
/// Freed memory is returned to the system whenever the queries' use has risen or fallen by this much. A query whose use
/// is steady reuses the memory that it frees.
const RETURN_EVERY_BYTES: usize = 32 << 20;

/// The memory, disk space and turns that all the queries of one node share.
pub struct Budget {
    memory_bytes: usize,
    spill: Arc<SpillSpace>,
    /// The bytes that all accounts have allocated.
    allocated: AtomicIsize,
    /// The bytes that DataFusion has reserved for all accounts.
    reserved: AtomicUsize,
    /// The part of `allocated` that checkpoints have counted in advance, for steps that are still running.
    expected: AtomicIsize,
    /// The value of `allocated` when freed memory was last returned to the system.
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
    /// Makes a budget of `memory_bytes` in memory, and of `spill_bytes` in unnamed files in `spill_folder`.
    pub fn new(memory_bytes: usize, spill_folder: PathBuf, spill_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            memory_bytes,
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

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Returns the most bytes that all queries together may really allocate.
    fn ceiling(&self) -> usize {
        self.memory_bytes.saturating_add(WORKING_BYTES)
    }

    /// Adds `bytes`, which may be negative, to the total. Returns freed memory to the system if the total has moved far
    /// enough.
    fn add_allocated(&self, bytes: isize) {
        let allocated = self.allocated.fetch_add(bytes, Relaxed) + bytes;
        if allocated.abs_diff(self.allocated_at_return.load(Relaxed)) > RETURN_EVERY_BYTES {
            self.allocated_at_return.store(allocated, Relaxed);
            allocator::return_free_memory();
        }
    }

    /// Returns the most bytes that one step on one batch should take.
    fn step_bytes(&self) -> usize {
        (self.memory_bytes / STEP_BUDGET_DIVISOR).max(MIN_STEP_BYTES)
    }

    /// Returns the accounts of the queries that have not been ended.
    fn running_accounts(&self) -> Vec<Arc<Account>> {
        let accounts = Vec::from_iter(self.accounts.lock().iter().filter_map(Weak::upgrade));
        accounts.into_iter().filter(|account| account.failure().is_none()).collect()
    }

    /// Waits for a turn, and takes a long one if both kinds are free.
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
