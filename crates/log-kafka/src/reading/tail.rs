//! Runs tails. A tail is a task that fetches a watched partition's new records as they are written, tells the watchers,
//! and keeps the records until they are read.

use std::sync::{Arc, Weak};

use tokio_util::task::AbortOnDropHandle;
use weirgate_ids::Offset;
use weirgate_log::{PartitionId, READ_BYTES};

use super::{FAR_BEHIND_OFFSETS, Reading};
use crate::consumer::{Consumer, Feed, Fetched};
use crate::partition::{Partition, PartitionState, Tail};
use crate::topics::Topics;

/// The consumer that all tails share has these settings.
///
/// A new feed waits for up to `fetch.wait.max.ms`, behind the fetch that is in flight for idle partitions. librdkafka's
/// queue needs no limit here, because a tail keeps it empty and is limited by its unread records: see `partition`.
const TAIL_SETTINGS: [(&str, &str); 3] =
    [("fetch.wait.max.ms", "250"), ("fetch.max.bytes", "9000000"), ("fetch.queue.backoff.ms", "5")];

impl Reading {
    /// Starts a tail at the known end of a watched partition. If the partition has a tail already, that one is kept
    /// unless it is far behind the end.
    pub(super) fn start_tail(self: &Arc<Self>, partition: &Partition, state: &mut PartitionState) {
        let next = state.bounds.end;
        state.wants_tail = false;
        if !state.is_watched() {
            return;
        }
        let needs_new_tail = state.tail.as_ref().is_none_or(|tail| tail.next + FAR_BEHIND_OFFSETS < next);
        if needs_new_tail {
            let run = run_tail(Arc::downgrade(self), partition.id.clone(), next);
            let task = weirgate_tasks::spawn("follow a partition's tail", run);
            state.tail = Some(Tail { next, task: AbortOnDropHandle::new(task) });
        }
    }

    /// Returns the consumer that all tails share, which the first call creates. If that fails, the error is logged once
    /// and every call returns `None`.
    fn tail_consumer(&self) -> Option<Arc<Consumer>> {
        let create = || {
            let extra_settings = self.extra_settings.iter().map(|(name, value)| (*name, value.as_str()));
            let settings = Vec::from_iter(TAIL_SETTINGS.into_iter().chain(extra_settings));
            match Consumer::new(&self.cluster, &settings) {
                Ok(consumer) => Some(consumer),
                Err(error) => {
                    tracing::error!("new records are found only once a second: {error}");
                    None
                }
            }
        };
        self.tail_consumer.get_or_init(create).clone()
    }

    /// Takes in what the calling tail has fetched from the offset `from` on.
    ///
    /// Returns the offset of the tail's next fetch, or `None` if the tail must end because it has been stopped or
    /// replaced, or because too much is unread.
    fn handle_tail_fetch(&self, id: &PartitionId, from: Offset, fetched: Fetched) -> Option<Offset> {
        let Fetched { fetch, watermarks } = fetched;
        let next = fetch.next;
        let partition = self.partition(id);
        let mut state = partition.state.lock();
        let tail = state.tail.as_mut().filter(|tail| is_this_task(tail))?;
        tail.next = next;
        state.note_fetch(next, watermarks);
        partition.tail_moved.notify_waiters();
        let has_room = state.keep_unread(from, fetch, &self.total_unread_bytes);
        if !has_room {
            state.stop_tail();
            return None;
        }
        Some(next)
    }

    /// Stops the calling tail after it has failed, and asks for a new one to start at the next measurement.
    ///
    /// The fault is not reported here, because a read will meet it too and will say what it is.
    fn handle_tail_failure(&self, id: &PartitionId, consumer: Option<&Consumer>) {
        let partition = self.partition(id);
        let mut state = partition.state.lock();
        let is_current_tail = state.tail.as_ref().is_some_and(is_this_task);
        if !is_current_tail {
            return;
        }
        if let Some(consumer) = consumer {
            consumer.refresh_before_next_feed(id);
        }
        state.stop_tail();
        state.wants_tail = true;
    }
}

/// Returns true if the calling task is the one that runs `tail`. A task that has been aborted goes on until it next
/// waits, and meanwhile must not change the state of the tail that has replaced it.
fn is_this_task(tail: &Tail) -> bool {
    tail.task.abort_handle().id() == tokio::task::id()
}

/// Runs a partition's tail from the offset `from` on, until it fails, is stopped, or has too many unread records.
///
/// Takes a `Weak`, because `Reading` owns this task and a strong reference would be a cycle. For the same reason it
/// holds neither the `Reading` nor the `Partition` while it waits.
async fn run_tail(reading: Weak<Reading>, id: PartitionId, mut from: Offset) {
    let (consumer, topics) = {
        let Some(reading) = reading.upgrade() else { return };
        (reading.tail_consumer(), reading.topics.clone())
    };
    let mut feed = match &consumer {
        Some(consumer) => start_feed(consumer, &topics, &id, from).await,
        None => None,
    };
    loop {
        let fetched = match &mut feed {
            Some(feed) => fetch_next(feed, &topics, &id).await,
            None => None,
        };
        {
            let Some(reading) = reading.upgrade() else { return };
            let Some(fetched) = fetched else {
                reading.handle_tail_failure(&id, consumer.as_deref());
                return;
            };
            let Some(next) = reading.handle_tail_fetch(&id, from, fetched) else { return };
            from = next;
        }
        tokio::task::coop::consume_budget().await;
    }
}

/// Starts a tail's feed, once the feed of any earlier tail of the partition has stopped. Returns `None` if that fails.
async fn start_feed(consumer: &Consumer, topics: &Arc<Topics>, id: &PartitionId, from: Offset) -> Option<Feed> {
    let partition_count = topics.get_for(id).await.ok()?.info.layout.partitions;
    let permit = consumer.feed_lock(id).lock_owned().await;
    consumer.start_feed(permit, id, partition_count, from).await.ok()
}

/// Waits for a tail's next records. Returns `None` if the fetch fails, or if the topic has been deleted: the records
/// could then be those of a new topic of the same name.
async fn fetch_next(feed: &mut Feed, topics: &Topics, id: &PartitionId) -> Option<Fetched> {
    let fetched = feed.next(READ_BYTES).await.ok()?;
    if topics.is_deleted(id.stream_id) {
        return None;
    }
    Some(fetched)
}
