//! Counts each thread's allocations in the account of the query that it works for.
//!
//! While a thread polls one of a query's tasks, that query's [`Account`] is the thread's *current* one. The free
//! functions here work on the current account, so that code deep inside DataFusion can be a checkpoint. If a thread has
//! no current account, every check passes.

use std::any::Any;
use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion::common::{DataFusionError, Result};
use futures::future::BoxFuture;
use weirgate_api::Error;

use super::account::{Account, expected_bytes};
use super::allocator::{take_largest_block, take_net_bytes};
use crate::errors::external;

/// A task that has run this long lets the others on its thread run.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// A sort may spill once its rows exceed its share of the budget divided by this. It reserves twice the bytes of its
/// rows, and spills at half the budget or, beside other operators, sooner.
const SORT_SPILL_DIVISOR: usize = 8;
/// A sort that spills needs its share of the budget to hold this many batches.
const BATCHES_IN_A_SORT: usize = 32;

thread_local! {
    static CURRENT: RefCell<Option<CurrentAccount>> = const { RefCell::new(None) };
}

/// The account that a thread is working for.
struct CurrentAccount {
    account: Arc<Account>,
    /// The time at which the thread began this stretch of work for the account.
    since: Instant,
}

/// Makes `next` this thread's current account, and returns the previous one. What the thread has allocated so far is
/// counted in the previous account, or is forgotten if there was none.
fn swap_current(next: Option<CurrentAccount>) -> Option<CurrentAccount> {
    let previous = CURRENT.replace(next);
    match &previous {
        Some(current) => current.account.settle(0),
        None => {
            take_net_bytes();
            take_largest_block();
        }
    }
    previous
}

/// A guard that sets this thread's current account, and restores the previous one when it is dropped.
struct AccountScope {
    previous: Option<CurrentAccount>,
}

impl AccountScope {
    /// Makes `account` the current one. With `None`, the thread's allocations count nowhere.
    fn new(account: Option<&Arc<Account>>) -> Self {
        let next = account.map(|account| CurrentAccount { account: account.clone(), since: Instant::now() });
        Self { previous: swap_current(next) }
    }
}

impl Drop for AccountScope {
    fn drop(&mut self) {
        swap_current(self.previous.take());
    }
}

impl Account {
    /// Makes the allocations of `future` count as part of this query.
    pub fn meter<F: Future>(self: &Arc<Self>, future: F) -> Metered<F> {
        Metered { account: self.clone(), future: Some(Box::pin(future)) }
    }
}

/// A future whose allocations count in an account.
pub struct Metered<F> {
    account: Arc<Account>,
    /// This is an `Option` so that `drop` can free the future while the account is still current.
    future: Option<Pin<Box<F>>>,
}

impl<F: Future> Future for Metered<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let _scope = AccountScope::new(Some(&self.account));
        self.future.as_mut().map_or(Poll::Pending, |future| future.as_mut().poll(context))
    }
}

impl<F> Drop for Metered<F> {
    fn drop(&mut self) {
        let _scope = AccountScope::new(Some(&self.account));
        self.future = None;
    }
}

fn current() -> Option<Arc<Account>> {
    CURRENT.with_borrow(|current| current.as_ref().map(|current| current.account.clone()))
}

/// Runs `work` outside any account. It is for memory that one side of a channel allocates and the other frees.
pub fn unmetered<T>(work: impl FnOnce() -> T) -> T {
    let _scope = AccountScope::new(None);
    work()
}

/// Ends the current query with `cause`, and returns the same error for DataFusion. The account keeps the cause, so it
/// reaches the caller even if DataFusion turns its copy into text.
pub fn fail(cause: Error) -> DataFusionError {
    if let Some(account) = current() {
        account.end(cause.clone());
    }
    external(cause)
}

/// Passes a checkpoint. Fails if the current query has been ended, or has no room for `expected` more bytes.
pub fn check(expected: usize) -> Result<()> {
    current().map_or(Ok(()), |account| account.check(expected))
}

/// Passes a checkpoint in work that expects to allocate no more than was already announced, such as planning.
pub fn check_running() -> Result<()> {
    check_more(0)
}

/// Does what [`check`] does, and adds `more` to the bytes that were expected at the last checkpoint.
pub fn check_more(more: usize) -> Result<()> {
    check(expected_bytes().saturating_add(more))
}

/// Makes the current query start again with smaller batches, if it still can, and a full batch of rows of this size
/// would be too much for one step.
pub fn check_row_bytes(row_bytes: usize) -> Result<()> {
    current().map_or(Ok(()), |account| account.fit_batches(row_bytes, account.budget.step_bytes()))
}

/// Does what [`check_row_bytes`] does, for a step that can have no more than `total_bytes` of such rows. A few large
/// rows, such as the lists of an aggregate, are no reason to read all other rows in small batches.
pub fn check_row_bytes_within(row_bytes: usize, total_bytes: usize) -> Result<()> {
    match current() {
        Some(account) if total_bytes > account.budget.step_bytes() => check_row_bytes(row_bytes),
        _ => Ok(()),
    }
}

/// Does what [`check_row_bytes`] does, for a sort that has been given `total_bytes` of such rows. `sorts` is the number
/// of sorts that run side by side and share the budget. A sort that spills must hold several batches at once to merge
/// its files.
pub fn check_sorted_row_bytes(row_bytes: usize, total_bytes: usize, sorts: usize) -> Result<()> {
    let Some(account) = current() else { return Ok(()) };
    let share = account.budget.memory_bytes / sorts;
    let may_spill = total_bytes > share / SORT_SPILL_DIVISOR;
    if may_spill { account.fit_batches(row_bytes, share / BATCHES_IN_A_SORT) } else { Ok(()) }
}

/// Returns the bytes that the current query has allocated, or `None` if it is not being planned. During planning, a
/// function is called only to fold a constant.
pub fn bytes_of_planning() -> Option<usize> {
    current().filter(|account| account.is_planning()).map(|account| account.allocated())
}

/// Returns true if the current task has run for [`TIME_SLICE`] without yielding its thread.
pub fn is_time_slice_over() -> bool {
    CURRENT.with_borrow(|current| current.as_ref().is_some_and(|current| current.since.elapsed() > TIME_SLICE))
}

/// Passes the current account on to each task that DataFusion spawns, and has the task share its query's slots.
struct TaskMeter;

type TaskOutput = Box<dyn Any + Send>;

impl JoinSetTracer for TaskMeter {
    fn trace_future(&self, future: BoxFuture<'static, TaskOutput>) -> BoxFuture<'static, TaskOutput> {
        match current() {
            Some(account) => Box::pin(account.meter(account.task_slots.admit(future))),
            None => future,
        }
    }

    fn trace_block(&self, work: Box<dyn FnOnce() -> TaskOutput + Send>) -> Box<dyn FnOnce() -> TaskOutput + Send> {
        let account = current();
        Box::new(move || {
            let _scope = AccountScope::new(account.as_ref());
            work()
        })
    }
}

/// Makes the tasks that DataFusion spawns count as part of the query that spawns them. Call it once.
pub fn meter_spawned_tasks() -> Result<()> {
    set_join_set_tracer(&TaskMeter).map_err(|error| DataFusionError::External(error.into()))
}
