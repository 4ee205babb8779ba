//! Moves a subscription's cursor in the background, so that reading never waits for the server to sync a write.
//!
//! Each set tells the server where the cursor was last seen. The server refuses the set if the cursor has since been
//! moved back or deleted, so a subscription never undoes an operator's seek or delete.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio_util::task::AbortOnDropHandle;
use weirgate_ids::Offset;

use crate::dial::{PAUSES_BEFORE_WARNING, RETRY_BACKOFF};
use crate::tasks::fail_on_panic;
use crate::{Cursor, Error, Reason, Result};

/// The cursor is set in at most this many partitions at once.
const MAX_CONCURRENT_SETS: usize = 64;
/// A flush waits this long for a server that is away.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// A cursor that has a time to live is set this many times within that time, even if it has not moved.
const RENEWALS_PER_TTL: u32 = 3;

/// A subscription's handle to the task that moves its cursor. Dropping the handle ends that task without a last save.
pub struct Checkpoints {
    saver: Arc<CursorSaver>,
    _task: AbortOnDropHandle<()>,
}

/// Saves a cursor's positions. The subscription shares it with the task in the background.
struct CursorSaver {
    cursor: Cursor,
    ttl: Option<Duration>,
    /// For each partition, the position up to which records are finished, if that is not yet known to be durable.
    unsaved: Mutex<BTreeMap<u32, Offset>>,
    /// For each partition, the latest position that the server has reported for the cursor.
    last_seen: Mutex<BTreeMap<u32, SeenPosition>>,
    /// For each partition in which something else has moved the cursor ahead of the subscription, its new position.
    seeks: Mutex<BTreeMap<u32, Offset>>,
    /// Wakes the task in the background when `unsaved` has changed.
    wake_task: Notify,
    /// The error that ended the task in the background.
    failure: SetOnce<Error>,
}

/// A position at which the server has said that the cursor was.
#[derive(Clone, Copy)]
struct SeenPosition {
    position: Offset,
    /// The time at which the request was sent. The cursor's time to live started again no earlier than this.
    asked_at: Instant,
}

impl Checkpoints {
    /// Starts the task. `positions` has the cursor's position in each partition, as of some time after `asked_at`.
    pub fn start(cursor: Cursor, ttl: Option<Duration>, positions: BTreeMap<u32, Offset>, asked_at: Instant) -> Self {
        let last_seen = positions
            .into_iter()
            .map(|(partition, position)| (partition, SeenPosition { position, asked_at }))
            .collect();
        let saver = Arc::new(CursorSaver {
            cursor,
            ttl,
            unsaved: Mutex::default(),
            last_seen: Mutex::new(last_seen),
            seeks: Mutex::default(),
            wake_task: Notify::new(),
            failure: SetOnce::new(),
        });
        let task = tokio::spawn(saver.clone().run());
        Self { saver, _task: AbortOnDropHandle::new(task) }
    }

    /// Has the cursor moved forward to `position` in the background, because the records before that are finished.
    pub fn advance(&self, partition: u32, position: Offset) {
        self.saver.mark_unsaved(partition, position);
        self.saver.wake_task.notify_one();
    }

    /// Returns, by partition, the positions that seeks have moved the cursor forward to since this was last called.
    pub fn take_seeks(&self) -> BTreeMap<u32, Offset> {
        std::mem::take(&mut self.saver.seeks.lock())
    }

    /// Waits for an error after which the cursor can no longer be moved.
    pub async fn failure(&self) -> Error {
        self.saver.failure.wait().await.clone()
    }

    /// Saves all the positions that are not yet durable, and waits until they are. This method is cancel-safe.
    pub async fn flush(&self) -> Result<()> {
        if let Some(failure) = self.saver.failure.get() {
            return Err(failure.clone());
        }
        tokio::time::timeout(FLUSH_TIMEOUT, self.saver.save_all()).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the cursor's last position, so some records may come again";
            Err(Error::new(Reason::Interrupted, message))
        })
    }
}

impl CursorSaver {
    /// Queues `position` to be saved, unless a later position is already queued for the partition.
    fn mark_unsaved(&self, partition: u32, position: Offset) {
        let mut unsaved = self.unsaved.lock();
        let queued = unsaved.entry(partition).or_default();
        *queued = position.max(*queued);
    }

    /// Saves positions until that fails for good, and then tells the subscription why.
    async fn run(self: Arc<Self>) {
        if let Err(error) = fail_on_panic("save a cursor", self.keep_saving()).await {
            let _ = self.failure.set(error);
        }
    }

    /// Saves each new position, and keeps the cursor from expiring. It returns only with an error.
    async fn keep_saving(&self) -> Result<()> {
        let renewal_interval = self.ttl.map_or(Duration::MAX, |ttl| ttl / RENEWALS_PER_TTL);
        let mut renewed_at = Instant::now();
        loop {
            let until_renewal = renewal_interval.saturating_sub(renewed_at.elapsed());
            let _ = tokio::time::timeout(until_renewal, self.wake_task.notified()).await;
            if renewed_at.elapsed() >= renewal_interval {
                renewed_at = Instant::now();
                self.queue_renewal();
            }
            self.save_all().await?;
        }
    }

    /// Queues the cursor's present positions to be set again, which starts its time to live anew.
    ///
    /// The server renews a cursor while a call reads from it. That is not enough, because a drain's call can end long
    /// before a slow subscriber has finished its records.
    fn queue_renewal(&self) {
        let last_seen = self.last_seen.lock().clone();
        for (partition, seen) in last_seen {
            self.mark_unsaved(partition, seen.position);
        }
    }

    /// Saves each partition's unsaved position. It waits for them all, and then returns the first error, if any.
    async fn save_all(&self) -> Result<()> {
        let unsaved = self.unsaved.lock().clone();
        let saves = futures::stream::iter(unsaved).map(|(partition, position)| self.save_one(partition, position));
        let results: Vec<Result<()>> = saves.buffer_unordered(MAX_CONCURRENT_SETS).collect().await;
        results.into_iter().collect()
    }

    /// Saves one position, and tries again for as long as the error may pass. A set only ever moves a cursor forward,
    /// so it is safe to repeat.
    async fn save_one(&self, partition: u32, position: Offset) -> Result<()> {
        let mut backoff = RETRY_BACKOFF;
        while let Err(error) = self.set_cursor(partition, position).await {
            if !error.may_pass() {
                return Err(error);
            }
            // The subscription's own reading warns of a server that is away, so only other causes are logged here.
            if backoff.pauses_taken() == PAUSES_BEFORE_WARNING && !error.is_transient() {
                tracing::warn!("the cursor cannot be moved for now: {error}");
            }
            backoff.wait_with_jitter().await;
        }
        let mut unsaved = self.unsaved.lock();
        // A later position may have been queued meanwhile, and that one is still unsaved.
        if unsaved.get(&partition) == Some(&position) {
            unsaved.remove(&partition);
        }
        Ok(())
    }

    /// Sets the cursor in one partition, and records where the server says that it now is.
    async fn set_cursor(&self, partition: u32, position: Offset) -> Result<()> {
        let cursor = self.cursor.clone().partition(partition);
        let asked_at = Instant::now();
        let last_seen = self.last_seen.lock().get(&partition).copied();
        let new_position = match cursor.set_from(last_seen.map(|seen| seen.position), position).await {
            Ok(new_position) => new_position,
            Err(error) => {
                // A missing cursor is created again only if it may have expired. Otherwise an operator deleted it.
                let has_expired = error.reason() == Reason::CursorMoved
                    && self.may_have_expired(last_seen)
                    && cursor.get().await?.is_none();
                if !has_expired {
                    return Err(error);
                }
                tracing::warn!("the cursor expired while the server was away, and is made again");
                cursor.set(position).await?
            }
        };
        if new_position > position {
            self.seeks.lock().insert(partition, new_position);
        }
        self.last_seen.lock().insert(partition, SeenPosition { position: new_position, asked_at });
        Ok(())
    }

    /// Returns true if the cursor's whole time to live has passed since it was last seen.
    fn may_have_expired(&self, last_seen: Option<SeenPosition>) -> bool {
        self.ttl.zip(last_seen).is_some_and(|(ttl, seen)| seen.asked_at.elapsed() >= ttl)
    }
}
