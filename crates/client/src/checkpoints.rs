//! Moves a subscription's cursor in the background, so that reading never waits for a sync.
//!
//! Each set says where the cursor was last seen, so it never undoes a seek or a delete.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio_util::task::AbortOnDropHandle;

use crate::dial::RETRY_BACKOFF;
use crate::tasks::fail_on_panic;
use crate::{Cursor, Error, Reason, Result};

const SETS_AT_ONCE: usize = 64;
/// How long the last save waits for a server that is away.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Checkpoints {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    cursor: Cursor,
    ttl: Option<Duration>,
    /// By partition, the positions that are finished and not known to be durable.
    unsaved: Mutex<BTreeMap<u32, u64>>,
    /// By partition, where the cursor was last seen, and when that was asked.
    seen: Mutex<BTreeMap<u32, (u64, Instant)>>,
    /// By partition, where something else has moved the cursor on to.
    jumps: Mutex<BTreeMap<u32, u64>>,
    news: Notify,
    failure: SetOnce<Error>,
}

impl Checkpoints {
    /// The cursor was at `positions` at some time after `asked_at`.
    pub fn start(cursor: Cursor, ttl: Option<Duration>, positions: BTreeMap<u32, u64>, asked_at: Instant) -> Self {
        let seen = positions.into_iter().map(|(partition, position)| (partition, (position, asked_at))).collect();
        let shared = Arc::new(Shared {
            cursor,
            ttl,
            unsaved: Mutex::default(),
            seen: Mutex::new(seen),
            jumps: Mutex::default(),
            news: Notify::new(),
            failure: SetOnce::new(),
        });
        Self { _task: AbortOnDropHandle::new(tokio::spawn(shared.clone().run())), shared }
    }

    pub fn reach(&self, partition: u32, position: u64) {
        self.shared.reach(partition, position);
        self.shared.news.notify_one();
    }

    /// Gives the positions that a seek has moved the cursor forward to, since this was last called.
    pub fn take_jumps(&self) -> BTreeMap<u32, u64> {
        std::mem::take(&mut self.shared.jumps.lock())
    }

    /// Waits for an error after which the cursor can no longer be moved.
    pub async fn failure(&self) -> Error {
        self.shared.failure.wait().await.clone()
    }

    /// Safe to cancel.
    pub async fn flush(&self) -> Result<()> {
        if let Some(failure) = self.shared.failure.get() {
            return Err(failure.clone());
        }
        tokio::time::timeout(LAST_SAVE_TIMEOUT, self.shared.save()).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the cursor's last position, so some records may come again";
            Err(Error::new(Reason::Interrupted, message))
        })
    }
}

impl Shared {
    fn reach(&self, partition: u32, position: u64) {
        let mut unsaved = self.unsaved.lock();
        let reached = unsaved.entry(partition).or_default();
        *reached = position.max(*reached);
    }

    /// Saves positions until that fails for good, and then tells the subscriber why.
    async fn run(self: Arc<Self>) {
        if let Err(error) = fail_on_panic("save a cursor", self.keep_saving()).await {
            let _ = self.failure.set(error);
        }
    }

    async fn keep_saving(&self) -> Result<()> {
        let renew_every = self.ttl.map_or(Duration::MAX, |ttl| ttl / 3);
        let mut renewed_at = Instant::now();
        loop {
            let _ = tokio::time::timeout(renew_every.saturating_sub(renewed_at.elapsed()), self.news.notified()).await;
            // A drain's call ends long before a slow reader does, so the server cannot keep the cursor alive alone.
            if renewed_at.elapsed() >= renew_every {
                renewed_at = Instant::now();
                let seen = self.seen.lock().clone();
                seen.into_iter().for_each(|(partition, (position, _))| self.reach(partition, position));
            }
            self.save().await?;
        }
    }

    async fn save(&self) -> Result<()> {
        let unsaved = self.unsaved.lock().clone();
        let sets = futures::stream::iter(unsaved).map(|(partition, position)| self.save_one(partition, position));
        sets.buffer_unordered(SETS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }

    /// A cursor only moves forward, so a set can be repeated.
    async fn save_one(&self, partition: u32, position: u64) -> Result<()> {
        let mut backoff = RETRY_BACKOFF;
        while let Err(error) = self.set(partition, position).await {
            if !error.may_pass() {
                return Err(error);
            }
            if backoff.pauses_taken() == 3 && !error.is_transient() {
                tracing::warn!("the cursor cannot be moved for now: {error}");
            }
            backoff.wait_with_jitter().await;
        }
        let mut unsaved = self.unsaved.lock();
        if unsaved.get(&partition) == Some(&position) {
            unsaved.remove(&partition);
        }
        Ok(())
    }

    async fn set(&self, partition: u32, position: u64) -> Result<()> {
        let (cursor, asked_at) = (self.cursor.clone().partition(partition), Instant::now());
        let (last_seen, seen_at) = self.seen.lock().get(&partition).copied().unzip();
        let may_have_expired = || self.ttl.zip(seen_at).is_some_and(|(ttl, seen_at)| seen_at.elapsed() >= ttl);
        let now_at = match cursor.set_from(last_seen, position).await {
            Err(error)
                if error.reason() == Reason::CursorMoved && may_have_expired() && cursor.get().await?.is_none() =>
            {
                tracing::warn!("the cursor expired while the server was away, and is made again");
                cursor.set(position).await?
            }
            set => set?,
        };
        if now_at > position {
            self.jumps.lock().insert(partition, now_at);
        }
        self.seen.lock().insert(partition, (now_at, asked_at));
        Ok(())
    }
}
