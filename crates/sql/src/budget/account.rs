//! Keeps the sum of what one query has allocated, and ends the query when it must stop.
//!
//! While a thread polls one of a query's tasks, that query's [`Account`] is the thread's *current* one. The free functions
//! here work on the current account, so that code deep inside DataFusion can be a checkpoint.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion::common::{DataFusionError, Result};
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, Reason, text};

use super::allocator::{NOTABLE_BLOCK_BYTES, take_largest_block, take_net_bytes};
use super::process_limit::check_room_in_process;
use super::task_slots::TaskSlots;
use super::{BATCH_ROWS, Budget, LONG_STEP_BYTES};
use crate::errors::external;

/// A task that has run this long lets the others on its thread run.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// A query that runs alone waits this long for those that were ended before it to free their memory.
const WAIT_FOR_ENDED_QUERIES: Duration = Duration::from_secs(2);
/// A large block may be followed by one of twice its size, and on another thread too.
const ROOM_FOR_A_BLOCK: usize = 4;
/// A sort reserves twice the bytes of its rows, and spills at half the budget or, beside other operators, sooner.
const SORT_GROWTH: usize = 8;
/// A sort that spills needs its share of the budget to hold so many batches.
const BATCHES_IN_A_SORT: usize = 32;

thread_local! {
    /// The current account, and when this thread began to work for it.
    static CURRENT: RefCell<Option<(Arc<Account>, Instant)>> = const { RefCell::new(None) };
    /// The bytes that the last checkpoint counted in advance, for the step that follows it.
    static EXPECTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// One query's share of a [`Budget`].
pub struct Account {
    pub(crate) budget: Arc<Budget>,
    allocated: AtomicIsize,
    /// This is what `allocated` was when the limit on the process was last looked at.
    allocated_at_last_look: AtomicUsize,
    pub(super) reserved: AtomicUsize,
    /// The most rows in a batch.
    batch_rows: AtomicUsize,
    /// Whether a checkpoint has lowered `batch_rows`, and failed, to make the query start again.
    must_restart: AtomicBool,
    is_planning: AtomicBool,
    has_sent_rows: AtomicBool,
    failure: OnceLock<Error>,
    ended: CancellationToken,
    task_slots: TaskSlots,
}

impl Account {
    pub fn open(budget: &Arc<Budget>) -> Arc<Self> {
        let account = Arc::new(Self {
            budget: budget.clone(),
            allocated: AtomicIsize::new(0),
            allocated_at_last_look: AtomicUsize::new(0),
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

    /// Stops the query at its next checkpoint. The first cause is the one that its caller gets.
    pub fn end(&self, cause: Error) {
        let _ = self.failure.set(cause);
        self.ended.cancel();
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Waits until the query is ended, and gives the cause.
    pub async fn ended(&self) -> &Error {
        self.ended.cancelled().await;
        self.failure.wait()
    }

    pub fn batch_rows(&self) -> usize {
        self.batch_rows.load(Relaxed)
    }

    pub fn limit_batch_rows(&self, rows: usize) {
        self.batch_rows.fetch_min(rows.max(1), Relaxed);
    }

    /// Makes the query start again with smaller batches, if it still can, and a full batch of rows of this size would have
    /// more than `batch_bytes`.
    fn fit_batches(&self, row_bytes: usize, batch_bytes: usize) -> Result<()> {
        let rows = self.batch_rows();
        if rows == 1 || self.has_sent_rows() || row_bytes.saturating_mul(rows) <= batch_bytes {
            return Ok(());
        }
        // With room to spare, so that rows which are a little larger do not make it start yet again.
        self.limit_batch_rows(batch_bytes / row_bytes / 4);
        self.must_restart.store(true, Relaxed);
        Err(DataFusionError::ResourcesExhausted("a batch is too large".into()))
    }

    /// Tells, once, whether the query was stopped so that it starts again with smaller batches, and still can.
    pub fn take_restart(&self) -> bool {
        let must_restart = self.must_restart.swap(false, Relaxed);
        must_restart && !self.has_sent_rows()
    }

    pub fn set_planning(&self, is_planning: bool) {
        self.is_planning.store(is_planning, Relaxed);
    }

    /// Notes that the query can no longer start again.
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

    fn allocated(&self) -> usize {
        self.allocated.load(Relaxed).max(0) as usize
    }

    /// Takes in what this thread has allocated, and counts `expected` more bytes in place of those expected before.
    fn settle(&self, expected: usize) {
        let more_expected = expected as isize - EXPECTED_BYTES.replace(expected) as isize;
        if more_expected != 0 {
            self.budget.expected.fetch_add(more_expected, Relaxed);
        }
        let change = take_net_bytes() + more_expected;
        if change != 0 {
            self.add_bytes(change);
        }
    }

    pub fn over_budget(&self) -> Error {
        let limit = text::size(self.budget.memory as u64);
        let advice = "narrow it, or raise the server's --query-memory";
        Error::new(
            Reason::LimitReached,
            format!("the query needs more than the {limit} of memory that queries share; {advice}"),
        )
    }

    pub(super) fn end_for_others(&self) {
        let limit = text::size(self.budget.memory as u64);
        let message = format!(
            "this node's queries needed more than their {limit} of memory together, and this one was among the largest; \
             run fewer at once, or raise the server's --query-memory"
        );
        self.end(Error::new(Reason::LimitReached, message));
    }

    fn check(&self, expected: usize) -> Result<()> {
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

    /// Queries that were ended keep their memory until their steps end, so large steps could pile up meanwhile. This
    /// ends the query if its own step would add to such a pile. A query that runs alone first waits for the pile to go.
    fn check_no_pile_up(&self) {
        let ceiling = self.budget.ceiling();
        let began = Instant::now();
        while self.failure().is_none() && self.budget.allocated.load(Relaxed) > (ceiling + ceiling / 4) as isize {
            if self.allocated() > ceiling {
                self.end(self.over_budget());
            } else if self.budget.running_accounts().len() > 1 || began.elapsed() > WAIT_FOR_ENDED_QUERIES {
                self.end_for_others();
            } else {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    /// Fails if the query's next blocks might not be had. A block that cannot be allocated ends the process.
    fn check_process_limit(&self, expected: usize) -> Result<(), Error> {
        let for_blocks = ROOM_FOR_A_BLOCK * take_largest_block();
        let change = self.allocated().abs_diff(self.allocated_at_last_look.load(Relaxed));
        if for_blocks.max(expected).max(change) < NOTABLE_BLOCK_BYTES {
            return Ok(());
        }
        self.allocated_at_last_look.store(self.allocated(), Relaxed);
        let needed = for_blocks + self.budget.expected.load(Relaxed).max(0) as usize;
        // One step, such as a spill, may also copy all that the query holds.
        check_room_in_process(needed.max(self.allocated()))
    }

    /// Makes `future` count as part of this query.
    pub fn meter<F: Future>(self: &Arc<Self>, future: F) -> Metered<F> {
        Metered { account: self.clone(), future: Some(Box::pin(future)) }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.add_allocated(-*self.allocated.get_mut());
    }
}

/// Ends queries, from the largest down, until the rest fit. Those that were ended before are about to free theirs.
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

/// While this lives, another account is the current one, or none is.
struct Entered {
    previous: Option<(Arc<Account>, Instant)>,
}

fn swap_current(next: Option<(Arc<Account>, Instant)>) -> Option<(Arc<Account>, Instant)> {
    let previous = CURRENT.replace(next);
    match &previous {
        Some((account, _)) => account.settle(0),
        None => {
            take_net_bytes();
            take_largest_block();
        }
    }
    previous
}

impl Entered {
    fn new(account: Option<&Arc<Account>>) -> Self {
        Self { previous: swap_current(account.map(|account| (account.clone(), Instant::now()))) }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        swap_current(self.previous.take());
    }
}

/// A future whose allocations count in an account.
pub struct Metered<F> {
    account: Arc<Account>,
    /// It is taken only to be dropped, which must count too.
    future: Option<Pin<Box<F>>>,
}

impl<F: Future> Future for Metered<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let _entered = Entered::new(Some(&self.account));
        self.future.as_mut().map_or(Poll::Pending, |future| future.as_mut().poll(context))
    }
}

impl<F> Drop for Metered<F> {
    fn drop(&mut self) {
        let _entered = Entered::new(Some(&self.account));
        self.future = None;
    }
}

fn current() -> Option<Arc<Account>> {
    CURRENT.with_borrow(|current| current.as_ref().map(|(account, _)| account.clone()))
}

/// Runs `work` outside any account. It is for memory that one side of a channel allocates and the other frees.
pub fn unmetered<T>(work: impl FnOnce() -> T) -> T {
    let _entered = Entered::new(None);
    work()
}

/// Ends the current query with an error that DataFusion might otherwise turn into text.
pub fn fail(cause: Error) -> DataFusionError {
    if let Some(account) = current() {
        account.end(cause.clone());
    }
    external(cause)
}

/// Fails if the current query has been ended, or has no room for `expected` more bytes.
pub fn check(expected: usize) -> Result<()> {
    current().map_or(Ok(()), |account| account.check(expected))
}

/// This is the checkpoint of work that expects no more bytes, such as planning.
pub fn check_running() -> Result<()> {
    check_more(0)
}

/// Does what [`check`] does, and adds `more` to the bytes that were expected at the last checkpoint.
pub fn check_more(more: usize) -> Result<()> {
    check(EXPECTED_BYTES.get().saturating_add(more))
}

/// Makes the current query start again with smaller batches, if it still can, and a full batch of rows of this size
/// would be too much for one step.
pub fn check_row_bytes(row_bytes: usize) -> Result<()> {
    current().map_or(Ok(()), |account| account.fit_batches(row_bytes, account.budget.step_bytes()))
}

/// Does what [`check_row_bytes`] does, for a step that can have no more than `total_bytes` of such rows. A few large rows,
/// such as the lists of an aggregate, are no reason to read all other rows in small batches.
pub fn check_row_bytes_within(row_bytes: usize, total_bytes: usize) -> Result<()> {
    match current() {
        Some(account) if total_bytes > account.budget.step_bytes() => check_row_bytes(row_bytes),
        _ => Ok(()),
    }
}

/// Does what [`check_row_bytes`] does, for one of so many `sorts` that run side by side, which has been given
/// `total_bytes` of such rows. A sort that spills must hold several batches at once to merge its files.
pub fn check_sorted_row_bytes(row_bytes: usize, total_bytes: usize, sorts: usize) -> Result<()> {
    let Some(account) = current() else { return Ok(()) };
    let share = account.budget.memory / sorts;
    let may_spill = total_bytes > share / SORT_GROWTH;
    if may_spill { account.fit_batches(row_bytes, share / BATCHES_IN_A_SORT) } else { Ok(()) }
}

/// Gives what the current query has allocated, if it is being planned. A function is then called only to fold a constant.
pub fn bytes_of_planning() -> Option<usize> {
    current().filter(|account| account.is_planning.load(Relaxed)).map(|account| account.allocated())
}

pub fn is_time_slice_over() -> bool {
    CURRENT.with_borrow(|current| current.as_ref().is_some_and(|(_, since)| since.elapsed() > TIME_SLICE))
}

/// Passes the current account on to each task that DataFusion spawns, and has the task share its query's slots.
struct Tracer;

type Output = Box<dyn Any + Send>;

impl JoinSetTracer for Tracer {
    fn trace_future(&self, future: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        match current() {
            Some(account) => Box::pin(account.meter(account.task_slots.admit(future))),
            None => future,
        }
    }

    fn trace_block(&self, work: Box<dyn FnOnce() -> Output + Send>) -> Box<dyn FnOnce() -> Output + Send> {
        let account = current();
        Box::new(move || {
            let _entered = Entered::new(account.as_ref());
            work()
        })
    }
}

/// Makes the tasks that DataFusion spawns count as part of the query that spawns them. Call it once.
pub fn meter_spawned_tasks() -> Result<()> {
    set_join_set_tracer(&Tracer).map_err(|error| DataFusionError::External(error.into()))
}
