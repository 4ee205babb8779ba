//! Lets a task hear that a partition has new records.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weirgate_ids::Offset;

use crate::{Log, PartitionId, Result, Watcher};

/// The log announces one partition's new ends for as long as its `EndWatch` is kept.
pub struct EndWatch {
    /// The log has only a `Weak` to the watcher, so dropping this reference ends the announcements.
    _watcher: Arc<dyn Watcher>,
}

/// Makes a [`Watcher`] of a closure.
struct Callback<F>(F);

impl<F: Fn(Offset) + Send + Sync> Watcher for Callback<F> {
    fn moved(&self, end: Offset) {
        (self.0)(end);
    }
}

impl EndWatch {
    /// Has the log call `on_end` with each new end. `on_end` runs on the engine's threads, so it must not block.
    pub fn start(
        log: &dyn Log,
        partition: &PartitionId,
        on_end: impl Fn(Offset) + Send + Sync + 'static,
    ) -> Result<Self> {
        let watcher: Arc<dyn Watcher> = Arc::new(Callback(on_end));
        log.watch(partition, Arc::downgrade(&watcher))?;
        Ok(Self { _watcher: watcher })
    }
}

/// Carries the new ends of some partitions from the engine's threads to one task.
///
/// The task knows each partition by a key of its own. Only the latest end is kept for each key.
pub struct NewEnds<K> {
    by_key: Mutex<HashMap<K, Offset>>,
    has_changed: Notify,
}

impl<K> Default for NewEnds<K> {
    fn default() -> Self {
        Self { by_key: Mutex::default(), has_changed: Notify::new() }
    }
}

impl<K: Copy + Eq + Hash + Send + Sync + 'static> NewEnds<K> {
    /// Collects a partition's new ends under `key`, until the returned watch is dropped.
    pub fn watch(self: &Arc<Self>, log: &dyn Log, partition: &PartitionId, key: K) -> Result<EndWatch> {
        let ends = self.clone();
        EndWatch::start(log, partition, move |end| {
            ends.by_key.lock().insert(key, end);
            ends.has_changed.notify_one();
        })
    }

    /// Takes the ends that have come since the last call.
    pub fn take(&self) -> HashMap<K, Offset> {
        std::mem::take(&mut *self.by_key.lock())
    }

    /// Waits until there may be ends to take. The wait is cancel-safe.
    pub async fn changed(&self) {
        self.has_changed.notified().await;
    }
}
