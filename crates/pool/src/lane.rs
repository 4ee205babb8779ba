//! One pipeline at work: its reader, and what it has ready for a worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use weirgate_api::Join;
use weirgate_client::internal::{Inbox, Reader};
use weirgate_client::{Client, Verdict};

use crate::handlers::Output;
use crate::sink::{self, Sink};
use crate::task::Task;
use crate::{Pipeline, PipelineStatus, Settings};

/// How long, in milliseconds, a backlog that was there at the start is waited for.
const FIRST_GRANT_WAIT: u64 = 500;
const LOOK_AT_BATCH_EVERY: Duration = Duration::from_millis(25);

pub struct Lane {
    pub pipeline: Arc<Pipeline>,
    pub reader: Reader,
    /// Tasks that have begun and have more to run. They go first.
    pub resumed: VecDeque<Task>,
    pub sink: Sink,
    pub status: PipelineStatus,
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
        inbox.set_batch(pipeline.batch.unwrap_or(1));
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
        })
    }

    pub fn demand(&mut self, now: Instant) -> Demand {
        let (outlook, since) = (self.reader.outlook(now), &mut self.status.waiting_since);
        if outlook.ready > 0 || !self.resumed.is_empty() {
            since.get_or_insert(now);
        } else if outlook.expected == 0 {
            *since = None;
        }
        let filled_at = since.and_then(|since| since.checked_add(self.pipeline.batch_wait));
        match outlook.ready {
            _ if self.sink.is_full() => Demand::default(),
            _ if !self.resumed.is_empty() => Demand { is_ready: true, ..Demand::default() },
            0 => {
                let until = (outlook.expected > 0).then(|| now + Duration::from_millis(outlook.expected_for));
                Demand { is_ready: false, expected: outlook.expected, until }
            }
            _ if outlook.is_all || filled_at.is_some_and(|time| time <= now) => {
                Demand { is_ready: true, ..Demand::default() }
            }
            _ => Demand { until: filled_at.into_iter().chain([now + LOOK_AT_BATCH_EVERY]).min(), ..Demand::default() },
        }
    }

    pub fn take(&mut self, now: Instant) -> Option<Task> {
        let resumed = std::iter::from_fn(|| self.resumed.pop_front()).find(|task| task.lease_ends_at() > Some(now));
        let task = resumed.or_else(|| Task::take(&self.reader, self.pipeline.batch.unwrap_or(1)))?;
        let waited = self.status.waiting_since.take().map_or(Duration::ZERO, |since| now - since);
        self.status.longest_wait = self.status.longest_wait.max(waited);
        Some(task)
    }

    pub fn answer(&mut self, task: Task, verdict: Verdict, outputs: Vec<Output>) {
        match self.pipeline.output.as_ref().map(|_| sink::check(&task, &outputs)) {
            _ if outputs.is_empty() => self.settle(task, verdict),
            Some(Err(error)) => {
                self.settle(task, Verdict::crash(format_args!("the output cannot be written: {error}")))
            }
            _ => self.sink.add(task, outputs),
        }
    }

    pub fn settle(&mut self, task: Task, verdict: Verdict) {
        self.resumed.extend(task.settle(verdict, &mut self.status));
    }

    pub fn put_back(&mut self, task: Task) {
        self.resumed.extend(task.put_back());
    }
}
