//! Keeps one partition's rows in line with its manifest. For each segment that another replica has stored, this one keeps
//! its own rows, catches up and then keeps them, or downloads the file.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use weirgate_api::{CopySource, Error, Reason};
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_table::{Arrival, Draft, Rows, blocking};

use super::flush::Waits;
use super::{Lane, Replica};
use crate::error::Result;
use crate::shard::ManifestProposal;
use crate::tables::requests::ChangeManifest;

/// A replica that is behind by so many offsets, or by a tenth of what was stored, gets this long to catch up.
const LITTLE: u64 = 10_000;
const CATCH_UP_TIME: Duration = Duration::from_secs(2);
const ARRIVALS_AT_ONCE: usize = 4;

fn loading_again() -> Error {
    Error::new(Reason::Unavailable, "the table is being loaded again; try again")
}

impl Replica {
    /// Gives the manifest as it is after the change, which may have been refused.
    pub(super) async fn ask_shard(&self, partition: u32, known: &Manifest, change: Option<Change>) -> Result<Manifest> {
        let (def, columns, mut manifest) = (self.def(), self.rows.schema.columns.len() as u32, known.clone());
        let proposal = ManifestProposal {
            start: def.starts.get(partition as usize).copied().unwrap_or(0),
            known: known.version(),
            change,
        };
        manifest.apply(
            self.context
                .shard_router
                .call_one(&def.stream_info(), partition, ChangeManifest { id: def.id, columns }, proposal)
                .await?,
        );
        Ok(manifest)
    }

    /// The same, and the lane is to follow it.
    pub(super) async fn consult(&self, lane: &Lane, known: &Manifest, change: Option<Change>) -> Result<Arc<Manifest>> {
        let asked = self.ask_shard(lane.index, known, change).await;
        let manifest = Arc::new(asked.inspect_err(|_| lane.is_outdated.store(true, Relaxed))?);
        let mut latest = lane.manifest.lock();
        if latest.as_ref().is_none_or(|latest| latest.revision < manifest.revision) {
            *latest = Some(manifest.clone());
        }
        Ok(manifest)
    }

    pub(super) async fn fetch_manifest(&self, lane: &Lane) -> Result<Arc<Manifest>> {
        let known = lane.manifest.lock().clone().unwrap_or_default();
        self.consult(lane, &known, None).await
    }

    /// Gives how long to wait, if it is catching up. `own` is what this replica has just offered.
    pub(super) async fn follow(
        &self,
        lane: &Lane,
        waits: &mut Waits,
        mut own: Option<Draft>,
    ) -> Result<Option<Duration>> {
        loop {
            let (seeks, known) = (self.def().seeks, lane.manifest.lock().clone());
            let is_current = !lane.is_outdated.swap(false, Relaxed) && lane.seeks.load(Relaxed) >= seeks;
            let manifest = match known.filter(|_| is_current) {
                Some(manifest) => manifest,
                None => self.fetch_manifest(lane).await?,
            };
            self.check_generation(lane, waits, &manifest).await?;
            lane.seeks.fetch_max(seeks, Relaxed);
            let followed = self.take_in(lane, waits, &manifest, own.take()).await;
            self.progress.notify_waiters();
            match followed {
                // A merge may have replaced the file.
                Err(_) if self.fetch_manifest(lane).await.is_ok_and(|now| now.rewrites > manifest.rewrites) => {}
                followed => return followed,
            }
        }
    }

    async fn check_generation(&self, lane: &Lane, waits: &mut Waits, manifest: &Manifest) -> Result<()> {
        if waits.generation.replace(manifest.generation).is_some_and(|held| held != manifest.generation) {
            if self.loaded.is_upsert {
                self.ended.cancel();
            } else {
                self.release(lane).await;
            }
        }
        let lacks_columns = manifest.columns as usize > self.rows.schema.columns.len();
        if lacks_columns || self.loaded.is_upsert && self.ended.is_cancelled() { Err(loading_again()) } else { Ok(()) }
    }

    pub(super) async fn release(&self, lane: &Lane) {
        let _reading = lane.reading.lock().await;
        self.rows.release(lane.index);
        lane.dismissing_until.store(0, Relaxed);
        self.to_sweep.notify_one();
    }

    async fn take_in(
        &self,
        lane: &Lane,
        waits: &mut Waits,
        manifest: &Arc<Manifest>,
        own: Option<Draft>,
    ) -> Result<Option<Duration>> {
        let (index, followed, position) = (lane.index, self.rows.manifest(lane.index), self.rows.position(lane.index));
        if position.is_some() && followed.revision >= manifest.revision {
            return Ok(None);
        }
        let little = LITTLE.max(manifest.position.saturating_sub(followed.position) / 10);
        let can_read = !self.def().paused && lane.troubles.lock().reading.is_none();
        if position.is_some_and(|at| at < manifest.position && manifest.position - at <= little && can_read) {
            let left = CATCH_UP_TIME.saturating_sub(waits.behind_since.get_or_insert_with(Instant::now).elapsed());
            if !left.is_zero() {
                return Ok(Some(self.wait_to_read(lane, manifest.position, left)));
            }
        }
        let kept = if waits.behind_since.is_some() { CopySource::CaughtUp } else { CopySource::Kept };
        let (read, own) = (position.map_or(0..0, |position| followed.position..position), parking_lot::Mutex::new(own));
        let arrive = |segment: Segment| {
            let draft = own.lock().take_if(|own| own.segment == segment);
            self.arrive(index, (read.start <= segment.start && segment.end <= read.end).then_some(kept), segment, draft)
        };
        let arrivals = futures::stream::iter(self.rows.lacking(index, manifest)).map(arrive).buffered(ARRIVALS_AT_ONCE);
        let (arrivals, manifest, rows) = (arrivals.try_collect().await?, manifest.clone(), self.rows.clone());
        let _reading = if position < Some(manifest.position) { Some(lane.reading.lock().await) } else { None };
        if !blocking(move || rows.follow(index, manifest, arrivals)).await? {
            tracing::warn!(
                "table {} is loaded again, since its rows differ from those that another replica stored",
                self.loaded.name
            );
            self.ended.cancel();
            return Err(loading_again());
        }
        waits.behind_since = None;
        lane.to_read.notify_one();
        Ok(None)
    }

    /// With `kept`, it has read all the segment's offsets.
    async fn arrive(
        &self,
        index: u32,
        kept: Option<CopySource>,
        segment: Segment,
        own: Option<Draft>,
    ) -> Result<Arrival> {
        let (stored, source) = (segment.clone(), if own.is_some() { Some(CopySource::Uploaded) } else { kept });
        if let Some(source) = source {
            let arrive = move |rows: &Rows| {
                let draft = own.map_or_else(|| rows.draft(index, stored.start..stored.end, 0), Ok)?;
                rows.arrive_as_drafted(&stored, draft, source)
            };
            let _turn = if source == CopySource::Uploaded {
                None
            } else {
                Some(self.context.resources.writing_turns.acquire().await)
            };
            if let Some(arrival) = self.on_rows(arrive).await? {
                return Ok(arrival);
            }
        }
        self.rows.arrive_from_store(segment).await
    }

    pub(super) async fn on_rows<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Rows) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let rows = self.rows.clone();
        blocking(move || work(&rows)).await
    }

    /// Has the storing task woken at `position`, and gives how long it should sleep.
    pub(super) fn wait_to_read(&self, lane: &Lane, position: u64, longest: Duration) -> Duration {
        lane.awaited.lock().0 = Some(position);
        if self.rows.position(lane.index) >= Some(position) { Duration::ZERO } else { longest }
    }
}
