//! One pipeline at work: its reader, and what it has ready for a worker.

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

/// How long, in milliseconds, a backlog that was there at the start is waited for.
const FIRST_GRANT_WAIT: u64 = 500;
const LOOK_AT_BATCH_EVERY: Duration = Duration::from_millis(25);
/// This is the default lease, which the keys of a pool that is killed wait for.
const ABANDONED_WAIT: Duration = Duration::from_secs(30);
/// Beyond this many requests that have timed out and are still open, each takes up a worker.
const OPEN_REQUESTS_FOR_A_WORKER: usize = 10;

pub struct Lane {
    pub pipeline: Arc<Pipeline>,
    pub reader: Reader,
    /// Tasks that have begun and have more to run. They go first.
    pub resumed: VecDeque<Task>,
    pub sink: Sink,
    pub status: PipelineStatus,
    open_requests: usize,
    most_open_requests: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub is_ready: bool,
    /// Places to keep free for records that are on their way.
    pub expected: usize,
    /// When this may change with no news.
    pub until: Option<Instant>,
}

impl Lane {
    pub async fn join(
        client: &Client,
        settings: &Settings,
        pipeline: &Arc<Pipeline>,
        work: &Arc<Notify>,
    ) -> weirgate_client::Result<Self> {
        let places = settings.workers.min(pipeline.max_workers.unwrap_or(usize::MAX)) * settings.window;
        // A record is still held while its output is written, and its worker is not.
        let mut inbox = Inbox::new(&pipeline.stream, if pipeline.output.is_some() { 2 * places } else { places });
        inbox.set_batch(pipeline.batch.unwrap_or(1), text::millis(pipeline.batch_wait));
        inbox.expect(
            0,
            if pipeline.has_backlog { usize::MAX } else { 0 },
            FIRST_GRANT_WAIT * u64::from(pipeline.has_backlog),
        );
        let join = Join { stream: pipeline.stream.clone(), group: pipeline.group.clone(), reader: settings.reader };
        let reader = Reader::join_with(client, inbox, join, work.clone()).await?;
        Ok(Self {
            pipeline: pipeline.clone(),
            reader,
            resumed: VecDeque::new(),
            sink: Sink::default(),
            status: PipelineStatus::default(),
            open_requests: 0,
            most_open_requests: OPEN_REQUESTS_FOR_A_WORKER * places,
        })
    }

    pub fn demand(&mut self, now: Instant) -> Demand {
        self.resumed.retain(|task| !task.is_withdrawn());
        let (forecast, (ending, ends_by)) = (self.reader.forecast(now), self.sink.ending_soon(now).unzip());
        let expected = forecast.expected.saturating_add(ending.unwrap_or(0));
        let pauses = || self.resumed.iter().map(|task| task.not_before.filter(|time| *time > now));
        let (can_resume, since) = (pauses().any(|pause| pause.is_none()), &mut self.status.waiting_since);
        if forecast.ready > 0 || can_resume {
            since.get_or_insert(now);
        } else if expected == 0 {
            *since = None;
        }
        let filled_at = since.and_then(|since| since.checked_add(self.pipeline.batch_wait));
        let is_filled = forecast.ready > 0 && (forecast.is_all || filled_at.is_some_and(|time| time <= now));
        let (expected, changes) = match forecast.ready {
            _ if self.sink.is_full() => return Demand::default(),
            _ if can_resume || is_filled => return Demand { is_ready: true, ..Demand::default() },
            0 => (
                expected,
                [ends_by, (forecast.expected > 0).then(|| now + Duration::from_millis(forecast.expected_for))],
            ),
            _ => (0, [filled_at, Some(now + LOOK_AT_BATCH_EVERY)]),
        };
        Demand { is_ready: false, expected, until: changes.into_iter().chain(pauses()).flatten().min() }
    }

    pub fn take(&mut self, now: Instant) -> Option<Task> {
        let is_due = |task: &Task| task.not_before <= Some(now);
        let due = || self.resumed.iter().position(is_due).and_then(|place| self.resumed.remove(place));
        let resumed = std::iter::from_fn(due).find(|task| task.lease_ends_at() > Some(now));
        let task = resumed.or_else(|| Task::take(&self.reader, self.pipeline.batch.unwrap_or(1)))?;
        let waited = self.status.waiting_since.take().map_or(Duration::ZERO, |since| now - since);
        self.status.longest_wait = self.status.longest_wait.max(waited);
        Some(task)
    }

    pub fn answer(&mut self, task: Task, verdict: Verdict, outputs: Vec<Output>) {
        match self.pipeline.output.as_ref().map(|_| sink::check(&task, &outputs)) {
            _ if outputs.is_empty() => self.settle(task, verdict),
            Some(Err(error)) => self.settle(task, sink::cannot_write(error)),
            _ => self.sink.add(task, outputs),
        }
    }

    pub fn settle(&mut self, task: Task, verdict: Verdict) {
        self.resumed.extend(task.settle(verdict, &mut self.status));
    }

    /// Settles a task whose output has been written, apart from `refusals`.
    pub fn settle_written(&mut self, task: Task, refusals: Refusals) {
        match refusals.of_all {
            Some(verdict) => self.settle(task, verdict),
            None => self.resumed.extend(task.settle_each(refusals.of_records, &mut self.status)),
        }
    }

    /// Fails a task whose request is still open as the pool ends, so that its keys wait before another pool sends more.
    pub fn abandon(&mut self, task: Task) {
        let verdict = Verdict::retry_after(ABANDONED_WAIT, "the pool stopped while the URL had not answered");
        let failures = (0..task.records().len()).map(|place| (place, verdict.clone())).collect();
        self.resumed.extend(task.settle_each(failures, &mut self.status));
    }

    /// Counts the tasks that wait for a request to close, by one more or one fewer. Others run in their place.
    pub fn count_open_requests(&mut self, change: isize) {
        self.open_requests = self.open_requests.saturating_add_signed(change);
        self.reader.set_aside(self.open_requests.min(self.most_open_requests));
    }

    pub fn put_back(&mut self, task: Task) {
        self.resumed.extend(task.put_back());
    }
}
