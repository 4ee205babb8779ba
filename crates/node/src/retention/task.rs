//! The one task that applies streams' retention by interest, age and size. It sleeps while nothing is due.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use weirgate_api::{Consumer, ConsumerKind, Error, Reason};
use weirgate_log::StreamInfo;

use super::requests::{Reach, Truncate};
use super::{Retention, Truncated};
use crate::error::Result;
use crate::partition_key::PartitionKey;
use crate::retention_queue::RetentionQueue;
use crate::tasks::{self, Lifecycle};

/// A pause follows each pass, which bounds what a busy stream pays for retention.
const PAUSE: Duration = Duration::from_secs(1);
/// Where other programs have groups, each pass asks about all of those, so it costs more.
const PAUSE_WITH_OTHER_CLIENTS: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A remote log's refusal, such as for want of a right, is not likely to end soon.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(60);
/// A start waits this long for the first pass, so that a short command does not see records that are past a limit.
const FIRST_PASS_WAIT: Duration = Duration::from_secs(1);
/// A broker that is behind can make a stream seem to be replaced, so its cursors are kept for this long.
const FORGET_REPLACED_AFTER: Duration = Duration::from_secs(300);
const LOOK_FOR_REPLACED_EVERY: Duration = Duration::from_secs(2);

struct RetentionTask {
    retention: Arc<Retention>,
    queue: Arc<RetentionQueue>,
    lifecycle: Lifecycle,
}

impl Retention {
    /// Starts the task, and waits a moment for its first pass. The task ends once the node has stopped serving.
    pub async fn start(self: &Arc<Self>, queue: Arc<RetentionQueue>, lifecycle: Lifecycle) -> RetentionHandle {
        if self.log.capabilities.has_other_clients {
            lifecycle.spawn("forget replaced streams", self.clone().keep_forgetting_replaced_streams());
        }
        let (first_pass_done, first_pass) = oneshot::channel();
        let task = RetentionTask { retention: self.clone(), queue, lifecycle };
        let task = tasks::spawn("apply retention", task.run(first_pass_done));
        let _ = timeout(FIRST_PASS_WAIT, first_pass).await;
        RetentionHandle(task)
    }

    async fn keep_forgetting_replaced_streams(self: Arc<Self>) {
        loop {
            sleep(LOOK_FOR_REPLACED_EVERY).await;
            for earlier in self.log.take_replaced_streams(FORGET_REPLACED_AFTER) {
                if self.log.engine.stream(&earlier.name).await.is_ok_and(|stream| stream.id != earlier.id) {
                    self.forget_stream(&earlier).await;
                }
            }
        }
    }
}

/// This is the running task.
pub struct RetentionHandle(JoinHandle<()>);

impl RetentionHandle {
    pub async fn wait_for_last_pass(self) {
        // A panic in the task has ended the process already.
        let _ = self.0.await;
    }
}

impl RetentionTask {
    async fn run(self, first_pass_done: oneshot::Sender<()>) {
        let Retention { catalog, log, .. } = &*self.retention;
        if !log.capabilities.applies_limits {
            let streams = catalog.seen_stream_ids().into_iter().filter_map(|id| catalog.seen_stream(id));
            for stream in streams.filter(|stream| stream.layout.has_limits()) {
                self.queue.push_stream(&stream);
            }
        }
        let pause = if log.capabilities.has_other_clients { PAUSE_WITH_OTHER_CLIENTS } else { PAUSE };
        let mut was_busy = self.pass().await;
        let _ = first_pass_done.send(());
        while !self.lifecycle.stopped_serving.is_cancelled() {
            let rest = async {
                if was_busy {
                    sleep(pause).await;
                }
                self.queue.wait().await;
            };
            self.lifecycle.stopped_serving.run_until_cancelled(rest).await;
            was_busy = self.pass().await;
        }
        // A last pass means that a short command leaves no space unfreed.
        self.pass().await;
    }

    /// Truncates the partitions that are due, and returns true if there were any.
    async fn pass(&self) -> bool {
        let due = self.queue.take_due();
        for partitions in due.chunk_by(|one, other| one.stream_id == other.stream_id) {
            if let Some(stream) = self.retention.catalog.seen_stream(partitions[0].stream_id) {
                self.apply_to(&stream, partitions).await;
            }
        }
        !due.is_empty()
    }

    async fn apply_to(&self, stream: &StreamInfo, partitions: &[PartitionKey]) {
        let mut failure = None;
        for result in self.truncate(stream, partitions).await.unwrap_or_else(|error| vec![Err(error)]) {
            match result {
                Ok(truncated) => self.plan_next_look(stream, &truncated),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure
            && error.reason() != Reason::NoSuchStream
        {
            tracing::warn!("retention cannot free the space of stream {}, and tries again: {error}", stream.name);
            for partition in partitions {
                self.queue.push_after(*partition, self.pause_after(&error));
            }
        }
    }

    async fn truncate(&self, seen: &StreamInfo, partitions: &[PartitionKey]) -> Result<Vec<Result<Truncated>>> {
        let reach =
            if self.retention.catalog.follows_interest(seen.id) { Reach::EarliestConsumer } else { Reach::Limits };
        // Another stream may have taken the name meanwhile.
        let stream = self.retention.log.stream(&seen.name).await?;
        let existing =
            partitions.iter().filter(|key| key.stream_id == stream.id && key.index < stream.layout.partitions);
        let indexes = existing.map(|key| key.index).collect();
        self.retention.truncate(&stream, indexes, Truncate { reach, dry_run: false }).await
    }

    fn plan_next_look(&self, stream: &StreamInfo, Truncated { truncation, next_expiry }: &Truncated) {
        let mut wait = *next_expiry;
        // Nothing says when another program's group moves, or when a dead letter is no longer needed.
        if let Some(ConsumerKind::KafkaGroup | ConsumerKind::DeadLetters) =
            truncation.held_by.as_ref().map(Consumer::kind)
        {
            wait = Some(wait.map_or(RETRY_AFTER, |wait| wait.min(RETRY_AFTER)));
        }
        if let Some(wait) = wait {
            self.queue.push_after(PartitionKey::new(stream.id, truncation.partition), wait);
        }
    }

    fn pause_after(&self, error: &Error) -> Duration {
        let is_refusal = self.retention.log.capabilities.is_remote && !error.is_transient();
        if is_refusal { RETRY_AFTER_REFUSAL } else { RETRY_AFTER }
    }
}
