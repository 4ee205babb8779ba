//! Runs one pipeline: takes tasks from its group's reader, and settles them with the workers' verdicts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirgate_api::{Join, text};
use weirgate_client::internal::{Inbox, Reader};
use weirgate_client::{Client, Verdict};

use crate::handlers::Output;
use crate::sink::{self, Refusals, Sink};
use crate::task::Task;
use crate::{Pipeline, PipelineStatus, Settings};

/// If a group has a backlog when the pool starts, room is kept for up to this long while its first grant is on its way.
const FIRST_GRANT_WAIT_MS: u64 = 500;
/// A batch that waits to fill is checked again this often.
const BATCH_RECHECK_INTERVAL: Duration = Duration::from_millis(25);
/// The keys of an abandoned task wait this long. It equals the default lease, which is how long they would wait if the
/// pool had been killed.
const ABANDONED_TASK_DELAY: Duration = Duration::from_secs(30);
/// A worker goes on to other records while up to this many of its timed-out HTTP requests are still open. Beyond that,
/// each open request takes up a worker.
const OPEN_REQUESTS_PER_WORKER: usize = 10;

/// Holds one pipeline's reader, its unfinished tasks that no worker has, and its counters.
pub struct PipelineRunner {
    pub pipeline: Arc<Pipeline>,
    pub reader: Reader,
    /// The tasks that have been taken and have more to run, such as a batch that was halved. They go before new tasks.
    pub resumable: VecDeque<Task>,
    pub sink: Sink,
    pub status: PipelineStatus,
    /// The number of tasks that have timed out, and wait for their HTTP requests to close.
    open_requests: usize,
    /// The reader asks for other records in place of at most this many of the `open_requests`.
    max_open_requests: usize,
}

/// Says what a pipeline wants of the workers at one moment. The default is to want nothing.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// Whether the pipeline has a task that can start now.
    pub is_ready: bool,
    /// The number of tasks to keep room for, because their records are likely to arrive soon.
    pub expected_tasks: usize,
    /// The earliest time at which the demand may change with no event, such as when a batch has waited long enough.
    pub recheck_at: Option<Instant>,
}

impl PipelineRunner {
    /// Joins the pipeline's group. The reader notifies `reader_changed` when it may have records, and when it connects,
    /// disconnects or stops.
    pub async fn join(
        client: &Client,
        settings: &Settings,
        pipeline: &Arc<Pipeline>,
        reader_changed: &Arc<Notify>,
    ) -> weirgate_client::Result<Self> {
        let workers = settings.workers.min(pipeline.max_workers.unwrap_or(usize::MAX));
        let max_running_tasks = workers * settings.window;
        // The reader still holds a record while its output is written, when its worker is already free for another.
        let concurrency = if pipeline.output.is_some() { 2 * max_running_tasks } else { max_running_tasks };
        let mut inbox = Inbox::new(&pipeline.stream, concurrency);
        inbox.set_batch(pipeline.batch.unwrap_or(1), text::millis(pipeline.batch_wait));
        if pipeline.has_backlog {
            // The reader's clock starts at 0, and the size of the backlog is not known.
            inbox.expect(0, usize::MAX, FIRST_GRANT_WAIT_MS);
        }
        let join = Join {
            stream: pipeline.stream.clone(),
            group: pipeline.group.clone(),
            reader: settings.reader,
            decoding: pipeline.decoding.clone(),
            wants_key_texts: true,
        };
        let reader = Reader::join_with(client, inbox, join, reader_changed.clone()).await?;
        Ok(Self {
            pipeline: pipeline.clone(),
            reader,
            resumable: VecDeque::new(),
            sink: Sink::default(),
            status: PipelineStatus::default(),
            open_requests: 0,
            max_open_requests: OPEN_REQUESTS_PER_WORKER * max_running_tasks,
        })
    }

    /// Returns what the pipeline wants of the workers now.
    ///
    /// It also drops the resumable tasks that have been withdrawn, and starts or ends the pipeline's measured wait.
    pub fn refresh_demand(&mut self, now: Instant) -> Demand {
        self.resumable.retain(|task| !task.is_withdrawn());
        let forecast = self.reader.forecast(now);
        let imminent_acks = self.sink.imminent_acks(now);
        let expected_tasks = forecast.expected.saturating_add(imminent_acks.map_or(0, |acks| acks.tasks));
        let can_resume = self.resumable.iter().any(|task| !task.is_paused(now));
        let has_records = forecast.ready > 0;
        if has_records || can_resume {
            self.status.waiting_since.get_or_insert(now);
        } else if expected_tasks == 0 {
            self.status.waiting_since = None;
        }

        if self.sink.is_full() {
            return Demand::default();
        }
        let batch_due_at = self.status.waiting_since.and_then(|since| since.checked_add(self.pipeline.batch_wait));
        let is_batch_complete = forecast.is_all || batch_due_at.is_some_and(|time| time <= now);
        if can_resume || (has_records && is_batch_complete) {
            return Demand { is_ready: true, ..Demand::default() };
        }

        // Every resumable task is paused, or the pipeline would be ready.
        let first_pause_ends_at = self.resumable.iter().filter_map(|task| task.paused_until).min();
        if has_records {
            // The pipeline has part of a batch, and waits for the rest without keeping any room.
            let recheck_at = earliest([batch_due_at, Some(now + BATCH_RECHECK_INTERVAL), first_pause_ends_at]);
            return Demand { is_ready: false, expected_tasks: 0, recheck_at };
        }
        let acks_expected_until = imminent_acks.map(|acks| acks.expected_until);
        let grant_expected_until = (forecast.expected > 0).then(|| now + Duration::from_millis(forecast.expected_for));
        let recheck_at = earliest([acks_expected_until, grant_expected_until, first_pause_ends_at]);
        Demand { is_ready: false, expected_tasks, recheck_at }
    }

    /// Takes the pipeline's next task, and ends its measured wait. Returns `None` if no task can start now.
    pub fn take_task(&mut self, now: Instant) -> Option<Task> {
        let task = match self.take_resumable(now) {
            Some(task) => task,
            None => Task::take(&self.reader, self.pipeline.batch.unwrap_or(1), &mut self.status)?,
        };
        if let Some(waiting_since) = self.status.waiting_since.take() {
            self.status.longest_wait = self.status.longest_wait.max(now - waiting_since);
        }
        Some(task)
    }

    /// Takes the first resumable task that is not paused. Tasks that turn out to have lost their lease are dropped.
    fn take_resumable(&mut self, now: Instant) -> Option<Task> {
        loop {
            let index = self.resumable.iter().position(|task| !task.is_paused(now))?;
            let task = self.resumable.remove(index)?;
            if task.lease_ends_at().is_some_and(|ends_at| ends_at > now) {
                return Some(task);
            }
        }
    }

    /// Settles a task with a worker's verdict. If the worker gave outputs, the ack waits until they are written.
    pub fn handle_reply(&mut self, task: Task, verdict: Verdict, outputs: Vec<Output>) {
        if outputs.is_empty() {
            self.settle(task, verdict);
        } else if self.pipeline.output.is_some()
            && let Err(error) = sink::check_output_sizes(&task, &outputs)
        {
            self.settle(task, sink::cannot_write(error));
        } else {
            self.sink.add(task, outputs);
        }
    }

    /// Applies one verdict to all the records that the task has just run.
    pub fn settle(&mut self, task: Task, verdict: Verdict) {
        let rest = task.settle(verdict, &mut self.status);
        self.resume_later(rest);
    }

    /// Acks a task whose outputs have been written, apart from the records whose outputs are in `refusals`.
    pub fn settle_written(&mut self, task: Task, refusals: Refusals) {
        let rest = match refusals.of_whole_task {
            Some(verdict) => task.settle(verdict, &mut self.status),
            None => task.settle_each(refusals.of_records, &mut self.status),
        };
        self.resume_later(rest);
    }

    /// Fails a task whose HTTP request is still open as the pool ends.
    ///
    /// The retry is delayed, so that another pool does not send the URL more of these keys while it may still be busy.
    pub fn abandon(&mut self, task: Task) {
        let verdict = Verdict::retry_after(ABANDONED_TASK_DELAY, "the pool stopped while the URL had not answered");
        let failures = (0..task.records().len()).map(|index| (index, verdict.clone())).collect();
        let rest = task.settle_each(failures, &mut self.status);
        self.resume_later(rest);
    }

    /// Lets a task that got no verdict run again, without using up an attempt.
    pub fn put_back(&mut self, task: Task) {
        self.resume_later(task.put_back());
    }

    /// Queues what is left of a task, if anything is.
    fn resume_later(&mut self, rest: Option<Task>) {
        if let Some(task) = rest {
            self.resumable.push_back(task);
        }
    }

    /// Counts one more task that has timed out and waits for its HTTP request to close.
    pub fn note_request_left_open(&mut self) {
        self.set_open_requests(self.open_requests.saturating_add(1));
    }

    /// Counts one fewer task that waits for its HTTP request to close.
    pub fn note_request_closed(&mut self) {
        self.set_open_requests(self.open_requests.saturating_sub(1));
    }

    /// Tells the reader how many of its runs take up no worker, so that it asks for others to run in their place.
    fn set_open_requests(&mut self, open_requests: usize) {
        self.open_requests = open_requests;
        self.reader.set_aside(open_requests.min(self.max_open_requests));
    }
}

/// Returns the earliest of the times that are given, or `None` if none is.
fn earliest(times: [Option<Instant>; 3]) -> Option<Instant> {
    times.into_iter().flatten().min()
}
