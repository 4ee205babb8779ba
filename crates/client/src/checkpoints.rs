//! Moves a subscription's cursor in the background, so that reading never waits for a sync.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::dial::Backoff;
use crate::{Cursor, Error, Reason, Result};

const SETS_AT_ONCE: usize = 64;
/// How long the last save waits for a server that is away.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Checkpoints {
    shared: Arc<Shared>,
    task: AbortHandle,
}

struct Shared {
    cursor: Cursor,
    /// By partition, the positions that are finished and not known to be durable.
    unsaved: Mutex<BTreeMap<u32, u64>>,
    saved: Mutex<BTreeMap<u32, u64>>,
    news: Notify,
}

impl Checkpoints {
    pub fn start(cursor: Cursor, saved: BTreeMap<u32, u64>) -> Self {
        let shared = Arc::new(Shared { cursor, saved: saved.into(), unsaved: Mutex::default(), news: Notify::new() });
        let saver = shared.clone();
        let task = tokio::spawn(async move {
            let mut has_warned = false;
            loop {
                saver.news.notified().await;
                let failure = saver.save().await.err();
                if !std::mem::replace(&mut has_warned, failure.is_some()) {
                    failure.inspect(|error| tracing::warn!("the cursor cannot be moved: {error}"));
                }
            }
        });
        Self { shared, task: task.abort_handle() }
    }

    pub fn reach(&self, partition: u32, position: u64) {
        let mut unsaved = self.shared.unsaved.lock();
        let reached = unsaved.entry(partition).or_default();
        *reached = position.max(*reached);
        self.shared.news.notify_one();
    }

    /// Makes the cursor again, in case it expired while the server was away.
    pub fn restore(&self) {
        let saved = self.shared.saved.lock().clone();
        saved.into_iter().for_each(|(partition, position)| self.reach(partition, position));
    }

    /// Safe to cancel.
    pub async fn flush(&self) -> Result<()> {
        tokio::time::timeout(LAST_SAVE_TIMEOUT, self.shared.save()).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the cursor's last position, so some records may come again";
            Err(Error::new(Reason::Interrupted, message))
        })
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    async fn save(&self) -> Result<()> {
        let unsaved = self.unsaved.lock().clone();
        let sets = futures::stream::iter(unsaved).map(|(partition, position)| self.save_one(partition, position));
        sets.buffer_unordered(SETS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// A cursor only moves forward, so a set can be repeated.
    async fn save_one(&self, partition: u32, position: u64) -> Result<()> {
        let (cursor, mut backoff) = (self.cursor.clone().partition(partition), Backoff::default());
        while let Err(error) = cursor.set(position).await {
            if !error.is_transient() {
                return Err(error);
            }
            backoff.wait().await;
        }
        self.saved.lock().insert(partition, position);
        let mut unsaved = self.unsaved.lock();
        if unsaved.get(&partition) == Some(&position) {
            unsaved.remove(&partition);
        }
        Ok(())
    }
}
