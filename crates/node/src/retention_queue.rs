//! The partitions that retention has to look at. Writes and shards add to it, and `retention`'s task takes from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use weirgate_log::StreamInfo;

use crate::partition_key::PartitionKey;

/// No partition waits for longer than this. Ages go by the time of day, which can jump.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// This is a queue that holds each partition at most twice: once for now, and once for a later time.
#[derive(Default)]
pub struct RetentionQueue {
    due_now: Mutex<BTreeSet<PartitionKey>>,
    due_later: Mutex<BTreeMap<PartitionKey, Instant>>,
    changed: Notify,
}

impl RetentionQueue {
    /// Has retention look at a partition in its next pass.
    pub fn push(&self, partition: PartitionKey) {
        let is_new = self.due_now.lock().insert(partition);
        if is_new {
            self.changed.notify_one();
        }
    }

    pub fn push_stream(&self, stream: &StreamInfo) {
        for index in 0..stream.layout.partitions {
            self.push(PartitionKey::new(stream.id, index));
        }
    }

    /// Has retention look at a partition after `wait`. This replaces the time of any earlier call for that partition.
    pub fn push_after(&self, partition: PartitionKey, wait: Duration) {
        self.due_later.lock().insert(partition, Instant::now() + wait.min(LONGEST_WAIT));
        self.changed.notify_one();
    }

    /// Takes the partitions that are due, in order.
    pub fn take_due(&self) -> Vec<PartitionKey> {
        let mut due = std::mem::take(&mut *self.due_now.lock());
        let now = Instant::now();
        due.extend(self.due_later.lock().extract_if(.., |_, time| *time <= now).map(|(partition, _)| partition));
        due.into_iter().collect()
    }

    /// Waits until a partition may be due.
    pub async fn wait(&self) {
        let next = self.due_later.lock().values().min().copied();
        tokio::select! {
            () = self.changed.notified() => {}
            Some(()) = OptionFuture::from(next.map(sleep_until)) => {}
        }
    }
}
