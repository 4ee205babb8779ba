//! Runs a plan within its account, and passes its output to a caller on other threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Error, Reason, text};

use crate::Result;
use crate::budget::{Account, BATCH_ROWS, Budget, Turn, unmetered, with_checkpoints};
use crate::engine::Engine;
use crate::errors::explain;

/// The channel from a query to its caller holds this many messages.
const MAX_QUEUED_MESSAGES: usize = 2;
/// A query whose caller has taken no message for this long gives up its turn.
const MAX_WAIT_WITH_TURN: Duration = Duration::from_millis(100);
/// About this many messages can be on their way to the caller, so the latest ones still count as the query's memory.
const MESSAGES_IN_FLIGHT: usize = 8;

/// The sending end of a query's messages, with the account and the turn that the query runs under.
pub struct Output<T> {
    pub account: Arc<Account>,
    /// The query's turn, or `None` before it gets one and after it has given it up. A fragment never has one.
    pub turn: Option<Turn>,
    sender: mpsc::Sender<T>,
    /// The sizes of the latest messages, oldest first.
    bytes_in_flight: VecDeque<usize>,
}

impl<T> Output<T> {
    /// Sends a message whose size is about `bytes`. Allocate the message in [`unmetered`], since the caller frees it.
    pub async fn send(&mut self, message: T, bytes: usize) {
        self.count_in_flight(bytes);
        let room = match timeout(MAX_WAIT_WITH_TURN, self.sender.reserve()).await {
            Ok(room) => room,
            Err(_) => {
                self.turn = None;
                self.sender.reserve().await
            }
        };
        // If the caller has left, the query is being stopped.
        if let Ok(room) = room {
            unmetered(|| room.send(message));
        }
    }

    /// Counts a new message as the query's memory, and stops counting the oldest one once that has probably arrived.
    fn count_in_flight(&mut self, bytes: usize) {
        self.bytes_in_flight.push_back(bytes);
        let has_arrived = self.bytes_in_flight.len() > MESSAGES_IN_FLIGHT;
        let arrived_bytes = if has_arrived { self.bytes_in_flight.pop_front() } else { None };
        self.account.add_bytes(bytes as isize - arrived_bytes.unwrap_or(0) as isize);
    }
}

/// A query or a fragment that can be run from its start. If a batch proves too large before any rows have been sent,
/// `run` is called again, and the account then asks for smaller batches.
pub trait Attempt<T>: Send + 'static {
    fn run(
        &mut self,
        engine: &'static Engine,
        output: &mut Output<T>,
    ) -> impl Future<Output = Result<(), DataFusionError>> + Send;
}

/// Starts a plan with its checkpoints. `expression_bytes` is the most that its expressions take for one row.
pub fn start(
    plan: Arc<dyn ExecutionPlan>,
    session: &SessionState,
    account: &Arc<Account>,
    expression_bytes: usize,
) -> Result<BoxStream<'static, Result<RecordBatch, DataFusionError>>, DataFusionError> {
    let account = account.clone();
    let batches = execute_stream(with_checkpoints(plan, expression_bytes)?, session.task_ctx())?;
    Ok(batches.inspect_ok(move |_| account.note_rows_sent()).boxed())
}

/// Sets the session's batch size to the one that `account` allows.
pub fn set_batch_rows(session: &mut SessionState, account: &Account) {
    *session.config_mut() = session.config().clone().with_batch_size(account.batch_rows());
    if account.batch_rows() < BATCH_ROWS {
        // A sort would join small batches together again, and work out all their keys in one step.
        session.config_mut().options_mut().execution.sort_in_place_threshold_bytes = 0;
    }
}

/// Runs `attempt`, and runs it again each time that a checkpoint asks for smaller batches.
async fn run_until_it_fits<T>(
    mut attempt: impl Attempt<T>,
    engine: &'static Engine,
    mut output: Output<T>,
) -> Result<()> {
    let account = output.account.clone();
    loop {
        let Err(error) = attempt.run(engine, &mut output).await else { return Ok(()) };
        if let Some(cause) = account.failure() {
            return Err(cause.clone());
        }
        let is_out_of_memory = matches!(error.find_root(), DataFusionError::ResourcesExhausted(_));
        if !is_out_of_memory {
            return Err(explain(error));
        }
        if !account.take_restart() {
            return Err(account.over_budget());
        }
    }
}

/// Ends a query when it is dropped. That stops the query's work on every thread, however the caller's side ends.
struct EndOnDrop {
    account: Arc<Account>,
}

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.account.end(Error::new(Reason::Interrupted, "the query was stopped"));
    }
}

/// Returns the error for a query that has not ended within `limit`.
pub fn too_long(limit: Duration) -> Error {
    let limit = text::duration(text::millis(limit));
    Error::new(
        Reason::TimedOut,
        format!("the query did not end within {limit}; narrow it, or allow more with --timeout"),
    )
}

/// Runs a query on the engine's threads, and returns a stream of its messages. The query stops when the stream is
/// dropped, or after `time_limit`.
pub fn run<T: Send + 'static>(
    attempt: impl Attempt<T>,
    budget: &Arc<Budget>,
    time_limit: Duration,
) -> Result<BoxStream<'static, Result<T>>> {
    let engine = Engine::get()?;
    let account = Account::open(budget);
    let (sender, mut messages) = mpsc::channel(MAX_QUEUED_MESSAGES);
    let output = Output { account: account.clone(), turn: None, sender, bytes_in_flight: VecDeque::new() };
    let work = engine.spawn(account.meter(run_until_it_fits(attempt, engine, output)));
    let end_on_drop = EndOnDrop { account };
    // This task runs on the caller's threads, so the time limit holds even if the query never yields its thread, or the
    // caller never reads.
    let watching = weirgate_tasks::spawn("watch a query", async move {
        // The task owns the whole guard, so the query is ended when the task ends or is aborted.
        let end_on_drop = end_on_drop;
        tokio::select! {
            biased;
            result = timeout(time_limit, work) => result.unwrap_or_else(|_| Err(too_long(time_limit))),
            cause = end_on_drop.account.ended() => Err(cause.clone()),
        }
    });
    let ending = AbortOnDropHandle::new(watching).map(|result| result.map_err(weirgate_table::unexpected)?);
    // This stream yields the query's error, or nothing if the query succeeds.
    let failures = ending.into_stream().try_filter_map(async |()| Ok(None));
    let messages = futures::stream::poll_fn(move |context| messages.poll_recv(context)).map(Ok);
    Ok(futures::stream::select(messages, failures).boxed())
}
