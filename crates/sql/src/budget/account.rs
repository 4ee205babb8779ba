//! Keeps the sum of what one query has allocated, and ends the query when it must stop. `metering` decides which
//! account a thread's allocations count in.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, Result};
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, Reason, text};

use super::allocator::{NOTABLE_BLOCK_BYTES, take_largest_block, take_net_bytes};
use super::process_limit::check_room_in_process;
use super::task_slots::TaskSlots;
use super::{BATCH_ROWS, Budget, LONG_STEP_BYTES};
use crate::errors::external;

/// A query that runs alone waits this long for those that were ended before it to free their memory.
const WAIT_FOR_ENDED_QUERIES: Duration = Duration::from_secs(2);
const PILE_UP_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The process needs room for this many times the largest recent block. Such a block may be followed by one of twice
/// its size, and the same may happen on another thread.
const LARGEST_BLOCK_FACTOR: usize = 4;
/// A query that starts again takes batches this many times smaller than would just fit. So rows that are a little
/// larger do not make it start yet again.
const RESTART_MARGIN: usize = 4;

thread_local! {
    /// The bytes that the last checkpoint counted in advance, for the step that follows it.
    static EXPECTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Returns the bytes that this thread's last checkpoint counted in advance.
pub(super) fn expected_bytes() -> usize {
    EXPECTED_BYTES.get()
}

/// Counts one query's use of a [`Budget`], and says whether the query must stop or start again.
pub struct Account {
    pub(crate) budget: Arc<Budget>,
    /// The bytes that the query has allocated and not freed, with those counted in advance for its running steps.
    allocated: AtomicIsize,
    /// The value of `allocated` when the process's `ulimit -d` was last checked.
    allocated_at_limit_check: AtomicUsize,
    /// The bytes that DataFusion has reserved for the query.
    pub(super) reserved: AtomicUsize,
    /// The most rows that a batch may have.
    batch_rows: AtomicUsize,
    /// True if a checkpoint has lowered `batch_rows`, and has returned an error to make the query start again.
    must_restart: AtomicBool,
    is_planning: AtomicBool,
    has_sent_rows: AtomicBool,
    /// The first cause for which the query was ended.
    failure: OnceLock<Error>,
    /// This is cancelled once `failure` is set.
    ended: CancellationToken,
    pub(super) task_slots: TaskSlots,
}

impl Account {
    pub fn open(budget: &Arc<Budget>) -> Arc<Self> {
        let account = Arc::new(Self {
            budget: budget.clone(),
            allocated: AtomicIsize::new(0),
            allocated_at_limit_check: AtomicUsize::new(0),
            reserved: AtomicUsize::new(0),
            batch_rows: AtomicUsize::new(BATCH_ROWS),
            must_restart: AtomicBool::new(false),
            is_planning: AtomicBool::new(false),
            has_sent_rows: AtomicBool::new(false),
            failure: OnceLock::new(),
            ended: CancellationToken::new(),
            task_slots: TaskSlots::new(),
        });
        let mut accounts = budget.accounts.lock();
        accounts.retain(|account| account.strong_count() > 0);
        accounts.push(Arc::downgrade(&account));
        account
    }

    /// Stops the query at its next checkpoint. If it is ended more than once, the query's caller gets the first cause.
    pub fn end(&self, cause: Error) {
        let _ = self.failure.set(cause);
        self.ended.cancel();
    }

    /// Returns the cause for which the query was ended, or `None` if it may go on.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Waits until the query is ended, and returns the cause.
    pub async fn ended(&self) -> &Error {
        self.ended.cancelled().await;
        self.failure.wait()
    }

    pub fn batch_rows(&self) -> usize {
        self.batch_rows.load(Relaxed)
    }

    /// Lowers the size of the query's batches to `rows`, but not below one row. It never raises the size.
    pub fn limit_batch_rows(&self, rows: usize) {
        self.batch_rows.fetch_min(rows.max(1), Relaxed);
    }

    /// Checks that a full batch of rows of `row_bytes` each would fit in `batch_bytes`. If not, it lowers the batch
    /// size, and returns an error that makes the query start again. It does nothing if the query has already sent rows,
    /// or if a batch has only one row.
    pub(super) fn fit_batches(&self, row_bytes: usize, batch_bytes: usize) -> Result<()> {
        let rows = self.batch_rows();
        if rows == 1 || self.has_sent_rows() || row_bytes.saturating_mul(rows) <= batch_bytes {
            return Ok(());
        }
        self.limit_batch_rows(batch_bytes / row_bytes / RESTART_MARGIN);
        self.must_restart.store(true, Relaxed);
        Err(DataFusionError::ResourcesExhausted("a batch is too large".into()))
    }

    /// Returns true if the query was stopped in order to start again with smaller batches, and has sent no rows since.
    /// It clears that request.
    pub fn take_restart(&self) -> bool {
        let must_restart = self.must_restart.swap(false, Relaxed);
        must_restart && !self.has_sent_rows()
    }

    pub(super) fn is_planning(&self) -> bool {
        self.is_planning.load(Relaxed)
    }

    pub fn set_planning(&self, is_planning: bool) {
        self.is_planning.store(is_planning, Relaxed);
    }

    /// Notes that the query has produced rows, after which it can no longer start again.
    pub fn note_rows_sent(&self) {
        self.has_sent_rows.store(true, Relaxed);
    }

    fn has_sent_rows(&self) -> bool {
        self.has_sent_rows.load(Relaxed)
    }

    /// Counts memory that the query holds, though it was allocated elsewhere. A negative number gives it back.
    pub fn add_bytes(&self, bytes: isize) {
        self.allocated.fetch_add(bytes, Relaxed);
        self.budget.add_allocated(bytes);
    }

    pub(super) fn allocated(&self) -> usize {
        self.allocated.load(Relaxed).max(0) as usize
    }

    /// Adds to the account what this thread has allocated since it last settled. It also counts `expected` bytes in
    /// advance for the next step, in place of those that it counted for the last one.
    pub(super) fn settle(&self, expected: usize) {
        let more_expected = expected as isize - EXPECTED_BYTES.replace(expected) as isize;
        if more_expected != 0 {
            self.budget.expected.fetch_add(more_expected, Relaxed);
        }
        let change = take_net_bytes() + more_expected;
        if change != 0 {
            self.add_bytes(change);
        }
    }

    /// Returns the error for a query that needs more than the whole budget by itself.
    pub fn over_budget(&self) -> Error {
        let limit = text::size(self.budget.memory_bytes as u64);
        let advice = "narrow it, or raise the server's --query-memory";
        Error::new(
            Reason::LimitReached,
            format!("the query needs more than the {limit} of memory that queries share; {advice}"),
        )
    }

    /// Ends the query to make room for the others.
    pub(super) fn end_for_others(&self) {
        let limit = text::size(self.budget.memory_bytes as u64);
        let message = format!(
            "this node's queries needed more than their {limit} of memory together, and this one was among the largest; \
             run fewer at once, or raise the server's --query-memory"
        );
        self.end(Error::new(Reason::LimitReached, message));
    }

    /// Passes a checkpoint before a step that will allocate up to `expected` bytes. If memory is short, it ends this
    /// query or larger ones. Fails if this query has been ended, for any cause.
    pub(super) fn check(&self, expected: usize) -> Result<()> {
        let ceiling = self.budget.ceiling();
        self.settle(expected.min(ceiling));
        if expected > ceiling || self.allocated() > ceiling {
            self.end(self.over_budget());
        } else if self.budget.allocated.load(Relaxed) > ceiling as isize {
            end_the_largest(&self.budget);
            if expected >= LONG_STEP_BYTES {
                self.check_no_pile_up();
            }
        }
        if let Err(cause) = self.check_process_limit(expected) {
            self.end(cause);
        }
        self.failure().map_or(Ok(()), |cause| Err(external(cause.clone())))
    }

    /// Ends this query if its next step would add to a pile-up, in which all queries together are more than a quarter
    /// over the ceiling. Queries that were ended keep their memory until their steps end, so large steps could
    /// otherwise pile up meanwhile. If no other query is running, this one first waits for that memory to be freed.
    fn check_no_pile_up(&self) {
        let ceiling = self.budget.ceiling();
        let pile_up_bytes = (ceiling + ceiling / 4) as isize;
        let began = Instant::now();
        while self.failure().is_none() && self.budget.allocated.load(Relaxed) > pile_up_bytes {
            if self.allocated() > ceiling {
                self.end(self.over_budget());
            } else if self.budget.running_accounts().len() > 1 || began.elapsed() > WAIT_FOR_ENDED_QUERIES {
                self.end_for_others();
            } else {
                std::thread::sleep(PILE_UP_POLL_INTERVAL);
            }
        }
    }

    /// Fails if `ulimit -d` may leave no room for the query's next blocks. A block that cannot be allocated would end
    /// the process. The check reads a file, so it is skipped while the query's use changes little.
    fn check_process_limit(&self, expected: usize) -> Result<(), Error> {
        let for_blocks = LARGEST_BLOCK_FACTOR * take_largest_block();
        let change = self.allocated().abs_diff(self.allocated_at_limit_check.load(Relaxed));
        if for_blocks.max(expected).max(change) < NOTABLE_BLOCK_BYTES {
            return Ok(());
        }
        self.allocated_at_limit_check.store(self.allocated(), Relaxed);
        let needed = for_blocks + self.budget.expected.load(Relaxed).max(0) as usize;
        // One step, such as a spill, may also copy all that the query holds.
        check_room_in_process(needed.max(self.allocated()))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.add_allocated(-*self.allocated.get_mut());
    }
}

/// Ends the largest queries, until the rest fit the budget. Queries that were already ended are not counted, since they
/// are about to free their memory.
fn end_the_largest(budget: &Budget) {
    let mut sized = Vec::from_iter(budget.running_accounts().into_iter().map(|account| (account.allocated(), account)));
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut total = 0;
    for (bytes, account) in sized {
        total += bytes;
        if bytes > budget.ceiling() {
            account.end(account.over_budget());
        } else if total > budget.ceiling() {
            account.end_for_others();
        }
    }
}
