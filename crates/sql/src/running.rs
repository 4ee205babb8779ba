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

const WAITING_MESSAGES: usize = 2;
/// A query whose caller has taken nothing for this long gives its turn up.
const CALLER_PATIENCE: Duration = Duration::from_millis(100);
/// About so many messages can be on their way to the caller, so the last ones count as the query's memory.
const MESSAGES_UNDER_WAY: usize = 8;

/// Where a query sends its messages.
pub struct Output<T> {
    pub account: Arc<Account>,
    pub turn: Option<Turn>,
    sender: mpsc::Sender<T>,
    bytes_under_way: VecDeque<usize>,
}

impl<T> Output<T> {
    /// Sends a message of about so many bytes. Make it in [`unmetered`], since the caller frees it.
    pub async fn send(&mut self, message: T, bytes: usize) {
        self.count_under_way(bytes);
        let room = match timeout(CALLER_PATIENCE, self.sender.reserve()).await {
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

    fn count_under_way(&mut self, bytes: usize) {
        self.bytes_under_way.push_back(bytes);
        let has_arrived = self.bytes_under_way.len() > MESSAGES_UNDER_WAY;
        let arrived_bytes = if has_arrived { self.bytes_under_way.pop_front() } else { None };
        self.account.add_bytes(bytes as isize - arrived_bytes.unwrap_or(0) as isize);
    }
}

/// One try at running a query, with batches of some size.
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

/// Makes the session's batches as small as its account wants them.
pub fn set_batch_rows(session: &mut SessionState, account: &Account) {
    *session.config_mut() = session.config().clone().with_batch_size(account.batch_rows());
    if account.batch_rows() < BATCH_ROWS {
        // A sort would join small batches together again, and work out all their keys in one step.
        session.config_mut().options_mut().execution.sort_in_place_threshold_bytes = 0;
    }
}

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

/// Stops a query's steps that are under way on any thread, however its caller's side ends.
struct EndOnDrop(Arc<Account>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end(Error::new(Reason::Interrupted, "the query was stopped"));
    }
}

pub fn too_long(limit: Duration) -> Error {
    let limit = text::duration(text::millis(limit));
    Error::new(
        Reason::TimedOut,
        format!("the query did not end within {limit}; narrow it, or allow more with --timeout"),
    )
}

/// Runs a query on the engine's threads, and gives its messages. It stops when they are dropped, or after `time_limit`.
pub fn run<T: Send + 'static>(
    attempt: impl Attempt<T>,
    budget: &Arc<Budget>,
    time_limit: Duration,
) -> Result<BoxStream<'static, Result<T>>> {
    let (engine, account) = (Engine::get()?, Account::open(budget));
    let (sender, mut messages) = mpsc::channel(WAITING_MESSAGES);
    let output = Output { account: account.clone(), turn: None, sender, bytes_under_way: VecDeque::new() };
    let work = engine.spawn(account.meter(run_until_it_fits(attempt, engine, output)));
    // This runs on the caller's threads, so that it holds whether the query yields or its caller reads, or neither.
    let ender = EndOnDrop(account);
    let watching = weirgate_tasks::spawn("watch a query", async move {
        let ender = ender;
        tokio::select! {
            biased;
            result = timeout(time_limit, work) => result.unwrap_or_else(|_| Err(too_long(time_limit))),
            cause = ender.0.ended() => Err(cause.clone()),
        }
    });
    let ending = AbortOnDropHandle::new(watching).map(|result| result.map_err(weirgate_table::unexpected)?);
    let failures = ending.into_stream().try_filter_map(async |()| Ok(None));
    let messages = futures::stream::poll_fn(move |context| messages.poll_recv(context)).map(Ok);
    Ok(futures::stream::select(messages, failures).boxed())
}
