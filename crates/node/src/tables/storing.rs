//! Seals, merges and drops one partition's segments. Each step counts in the journal before the replica takes it in.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::OwnedMutexGuard;
use weirgate_api::{Error, Reason};
use weirgate_table::{Change, Rows, Written};

use super::blocking;
use super::questions::ChangeTable;
use super::replica::{Lane, RETRY_AFTER, Replica};
use crate::Result;
use crate::clock::time_of_day;

/// The time of day can jump, and ages go by it.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

impl Replica {
    pub(super) async fn keep_storing(self: Arc<Self>, lane: Arc<Lane>) {
        // A stop stores segments and does not merge them.
        let storing = lane.storing.lock().await;
        self.merge(&lane).await;
        drop(storing);
        loop {
            let stored = self.store_what_is_due(&lane).await;
            let failure = stored.as_ref().err().map(Error::to_string);
            if let (None, Some(cause)) =
                (std::mem::replace(&mut lane.troubles.lock().sealing, failure.clone()), failure)
            {
                tracing::error!("table {} cannot store a segment, and tries again: {cause}", self.loaded.name);
            }
            match stored {
                Ok(None) => lane.to_store.notified().await,
                Ok(Some(wait)) => _ = tokio::time::timeout(wait.min(LONGEST_SLEEP), lane.to_store.notified()).await,
                Err(_) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    /// Gives the time until more is due.
    async fn store_what_is_due(&self, lane: &Lane) -> Result<Option<Duration>> {
        let (index, settings) = (lane.index, self.def().in_effect());
        // Rows are stored well before the stream's limits could take their records, or their own limit is up.
        let layout = self.core.log().stream(&self.loaded.stream).await.ok().map(|stream| stream.layout);
        let ages = [settings.max_age_ms, layout.and_then(|layout| layout.max_age)].into_iter().flatten();
        let age = Duration::from_millis(ages.map(|age| age / 4).fold(settings.segment_age_ms(), u64::min).max(10));
        let size = layout.and_then(|layout| layout.max_size).map_or(u64::MAX, |size| size / 4);
        if self.rows.consuming(index).is_some_and(|(since, _, bytes)| since.elapsed() >= age || bytes >= size) {
            self.rows.close(index);
        }
        let mut storing = lane.storing.lock().await;
        while self.store_next(index).await? {
            self.merge(lane).await;
            // A call that waits for the lock gets its turn.
            drop(storing);
            storing = lane.storing.lock().await;
        }
        let left = |sealed_at: i64| settings.max_age_ms.map(|age| age.saturating_add_signed(sealed_at - time_of_day()));
        let expired = self.rows.with_ledger(index, |ledger| {
            ledger.segments.iter().take_while(|old| left(old.sealed_at) == Some(0)).last().map(|old| old.end)
        });
        if let Some(until) = expired {
            self.commit_and_apply(index, Change::Expire(until), None).await?;
        }
        drop(storing);
        let expiry =
            self.rows.with_ledger(index, |ledger| left(ledger.segments.first()?.sealed_at)).map(Duration::from_millis);
        Ok(self
            .rows
            .consuming(index)
            .map(|(since, ..)| age.saturating_sub(since.elapsed()))
            .into_iter()
            .chain(expiry)
            .min())
    }

    /// False if no segment is waiting.
    async fn store_next(&self, index: u32) -> Result<bool> {
        let Some(offsets) = self.rows.next_to_store(index) else { return Ok(false) };
        if self.rows.with_ledger(index, |ledger| ledger.cut.is_none()) {
            let cut = Change::Cut(offsets);
            self.commit(index, cut.clone()).await.and_then(|()| self.rows.apply(index, &cut, None))?;
        }
        let written = self.write(move |rows| rows.write_next(index, time_of_day())).await?;
        self.commit_and_apply(index, written.change(), Some(written)).await.map(|()| true)
    }

    /// A merge that fails holds up no sealing.
    async fn merge(&self, lane: &Lane) {
        let (index, longest_span) = (lane.index, self.def().settings.max_age_ms.map(|age| age / 4));
        let merging = async {
            while let Some(offsets) = self.rows.next_to_merge(index, longest_span) {
                let written = self.write(move |rows| rows.write_merged(index, offsets)).await?;
                self.commit_and_apply(index, written.change(), Some(written)).await?;
            }
            Ok::<_, Error>(())
        };
        let failure = merging.await.err();
        lane.troubles.lock().merging = failure.map(|error| error.to_string());
    }

    pub(super) async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&Rows) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_turn, rows) = (self.core.tables.writing_turns.acquire().await, self.rows.clone());
        blocking(move || write(&rows)).await
    }

    pub(super) async fn commit(&self, index: u32, change: Change) -> Result<()> {
        let question =
            ChangeTable { table: self.loaded.id, generation: self.rows.with_ledger(index, |ledger| ledger.generation) };
        if self.ended.is_cancelled() || !self.core.ask_one(&self.loaded.stream_info(), index, question, change).await? {
            self.ended.cancel();
            return Err(Error::new(Reason::Unavailable, "the table is being loaded again; try again"));
        }
        Ok(())
    }

    /// If it is in doubt whether the change counted, only the journal can say.
    async fn commit_and_apply(&self, index: u32, change: Change, written: Option<Written>) -> Result<()> {
        let in_doubt = self.ended.drop_guard_ref();
        self.commit(index, change.clone()).await?;
        let rows = self.rows.clone();
        blocking(move || rows.apply(index, &change, written)).await?;
        in_doubt.disarm();
        Ok(())
    }

    /// Returns once all that has been read is stored.
    pub(super) async fn seal(&self) -> Result<()> {
        let seal = |lane: Arc<Lane>| async move {
            let end = {
                let _reading = lane.reading.lock().await;
                self.rows.close(lane.index);
                self.rows.position(lane.index)
            };
            let _storing = lane.storing.lock().await;
            while self.rows.with_ledger(lane.index, |ledger| ledger.position < end)
                && self.store_next(lane.index).await?
            {
                self.merge(&lane).await;
            }
            Ok(())
        };
        let lanes = self.lanes();
        let sealed = join_all(lanes.iter().cloned().map(seal)).await;
        // If that failed, their own tasks go on trying.
        lanes.iter().for_each(|lane| lane.to_store.notify_one());
        sealed.into_iter().collect()
    }

    /// Nothing is read, sealed or merged until this is dropped.
    pub(super) async fn hold_still(&self) -> Vec<OwnedMutexGuard<()>> {
        let (lanes, mut guards) = (self.lanes(), Vec::new());
        for lock in
            lanes.iter().map(|lane| &lane.reading).chain(lanes.iter().map(|lane| &lane.storing)).collect::<Vec<_>>()
        {
            guards.push(lock.clone().lock_owned().await);
        }
        guards
    }

    /// While it is held still. With `with_consuming`, that is all that has been read.
    pub(super) async fn store_all(&self, held: &[OwnedMutexGuard<()>], with_consuming: bool) -> Result<()> {
        let store = |lane: Arc<Lane>| async move {
            if with_consuming {
                self.rows.close(lane.index);
                lane.to_store.notify_one();
            }
            while self.store_next(lane.index).await? {}
            Ok(())
        };
        join_all(self.lanes().into_iter().take(held.len() / 2).map(store)).await.into_iter().collect()
    }

    /// For a clean stop. Consuming segments are stored too if the stream's limits could take their records meanwhile.
    pub(super) async fn finish(&self) {
        let (held, stream) = (self.hold_still().await, self.core.log().stream(&self.loaded.stream).await);
        let _ = self.store_all(&held, stream.is_ok_and(|stream| stream.layout.has_limits())).await;
        self.ended.cancel();
    }
}
