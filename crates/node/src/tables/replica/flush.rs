//! Seals, merges and drops one partition's segments. Any replica may propose a cut, and the first proposal's writer
//! uploads. Safety needs none of the waits here, since the manifest takes only one file for each segment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use weirgate_api::{Error, Reason};
use weirgate_freshness::NodeId;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_table::{Draft, Origin, Rows};

use super::{Lane, RETRY_AFTER, Replica, Role};
use crate::clock::time_of_day;
use crate::error::Result;

/// The time of day can jump, and ages go by it.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A damaged file may have been restored by then.
const DAMAGE_LASTS: Duration = Duration::from_secs(10);
/// How long a writer that is alive gets, before another takes its segment over.
const WRITER_TIME: Duration = Duration::from_secs(10);
const SEAL_TIME: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Waits {
    /// That of the rows, if it has begun to load any.
    pub generation: Option<u64>,
    /// Since when the manifest has been past this replica.
    pub behind_since: Option<Instant>,
    /// A cut and its writer, and when they were first seen.
    cut: Option<((u64, Option<NodeId>), Instant)>,
    /// Damaged segments that it has tried to rebuild, in vain.
    pub beyond_repair: Vec<Segment>,
}

impl Replica {
    pub(super) async fn keep_storing(self: Arc<Self>, lane: Arc<Lane>) {
        loop {
            let stepped = self.step(&lane).await;
            let failure = stepped.as_ref().err().filter(|_| !self.ended.is_cancelled());
            if let (None, Some(error)) =
                (std::mem::replace(&mut lane.troubles.lock().storing, failure.cloned()), failure)
            {
                tracing::error!(
                    "partition {} of table {} is held up, and tries again: {error}",
                    lane.index,
                    self.loaded.name
                );
                self.progress.notify_waiters();
            }
            match stepped {
                Ok(None) => lane.to_store.notified().await,
                Ok(Some(Duration::ZERO)) => tokio::task::coop::consume_budget().await,
                Ok(Some(wait)) => _ = timeout(wait.min(LONGEST_SLEEP), lane.to_store.notified()).await,
                Err(error) if error.reason() == Reason::Damaged => {
                    _ = timeout(DAMAGE_LASTS, lane.to_store.notified()).await
                }
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
    }

    /// Does the next thing that is due, and gives the time until more is.
    async fn step(&self, lane: &Lane) -> Result<Option<Duration>> {
        let waits = &mut *lane.storing.lock().await;
        if !lane.is_here() {
            self.release(lane).await;
            (*lane.manifest.lock(), *waits) = Default::default();
            return Ok(None);
        }
        lane.awaited.lock().0 = None;
        let followed = self.follow(lane, waits, None).await;
        // An upsert table cannot even be loaded until it is mended.
        if self.repair(lane, waits).await? {
            return Ok(Some(Duration::ZERO));
        }
        if let Some(wait) = followed? {
            return Ok(Some(wait));
        }
        let (closing, storing) = (self.close_if_due(lane).await, self.store_next(lane, waits).await?);
        let mut expiry = None;
        if lane.role() == Role::Lead && !self.context.lifecycle.is_stopping() {
            let failure = self.merge(lane, waits).await.err();
            lane.troubles.lock().merging = failure.map(|error| error.to_string());
            expiry = self.expire(lane).await?;
        }
        let is_followed = lane
            .manifest
            .lock()
            .as_ref()
            .is_some_and(|manifest| manifest.revision == self.rows.manifest(lane.index).revision);
        let damage = lane.troubles.lock().damage.is_some().then_some(DAMAGE_LASTS);
        Ok([closing, storing, expiry, damage, (!is_followed).then_some(Duration::ZERO)].into_iter().flatten().min())
    }

    /// Rows are stored well before the stream's limits could take their records, or their own limit is up.
    async fn close_if_due(&self, lane: &Lane) -> Option<Duration> {
        self.rows.consuming(lane.index)?;
        let layout = self.context.log.engine.stream(&self.loaded.stream).await.ok().map(|stream| stream.layout);
        let settings = self.def().in_effect();
        let ages = [settings.max_age_ms, layout.and_then(|layout| layout.max_age)].into_iter().flatten();
        let age = Duration::from_millis(ages.map(|age| age / 4).fold(settings.segment_age_ms(), u64::min).max(10));
        let size = layout.and_then(|layout| layout.max_size).map(|size| size / 4);
        lane.awaited.lock().1 = size;
        let open = self.rows.consuming(lane.index)?;
        let left = age.checked_sub(open.since.elapsed()).filter(|_| size.is_none_or(|size| open.log_bytes < size));
        if left.is_none() {
            self.rows.close_before(lane.index, open.end);
        }
        left
    }

    async fn store_next(&self, lane: &Lane, waits: &mut Waits) -> Result<Option<Duration>> {
        let (index, me, mut manifest) = (lane.index, self.context.cluster.me.id, self.rows.manifest(lane.index));
        let (position, proposed) = (self.rows.position(index).unwrap_or(0), self.rows.proposed_end(index));
        // One that has not reached another's cut can only propose its own in its place.
        let Some(end) = manifest.cut.filter(|cut| *cut <= position).or(proposed) else {
            return Ok(manifest.cut.map(|cut| self.wait_to_read(lane, cut, LONGEST_SLEEP)));
        };
        if (manifest.cut, manifest.writer) != (Some(end), Some(me)) {
            // Another may have the records that retention took from this one.
            let defers = self.rows.has_lost(index, end) && self.context.reports.may_another_hold(self.loaded.id, index);
            if let Some(wait) = self.time_left_to_others(&manifest, defers, waits) {
                return Ok(Some(wait));
            }
            let writer = (!defers || manifest.cut.is_some()).then_some(me);
            let cut = self.consult(lane, &manifest, Some(Change::Cut { end, writer })).await?;
            if (cut.position, cut.generation, cut.cut, cut.writer)
                != (manifest.position, manifest.generation, Some(end), Some(me))
            {
                return Ok(Some(Duration::ZERO));
            }
            manifest = cut;
        }
        let offsets = manifest.position..end;
        let draft = self.upload(move |rows| rows.draft(index, offsets, time_of_day())).await;
        let mut draft =
            draft.map_err(|error| Error::new(error.reason(), format!("a segment cannot be stored: {error}")))?;
        draft.segment.complete_as_of = lane.past_ends.lock().complete_as_of(end);
        self.commit(lane, &manifest, Change::Store(draft.segment.clone())).await?;
        self.follow(lane, waits, Some(draft)).await.map(|_| Some(Duration::ZERO))
    }

    fn time_left_to_others(&self, manifest: &Manifest, defers: bool, waits: &mut Waits) -> Option<Duration> {
        let cut = (manifest.cut?, manifest.writer);
        waits.cut.take_if(|(known, _)| *known != cut);
        let is_alive = |node| self.context.catalog.roster().alive.iter().any(|member| member.id == node);
        let is_busy = manifest.writer.is_some_and(|writer| writer != self.context.cluster.me.id && is_alive(writer));
        let allowed = WRITER_TIME * (u32::from(is_busy) + u32::from(defers));
        allowed.checked_sub(waits.cut.get_or_insert((cut, Instant::now())).1.elapsed()).filter(|left| !left.is_zero())
    }

    /// A merge that fails holds up no sealing.
    async fn merge(&self, lane: &Lane, waits: &mut Waits) -> Result<()> {
        let (index, longest_span) = (lane.index, self.def().settings.max_age_ms.map(|age| age / 4));
        while let Some(offsets) = self.rows.next_to_merge(index, longest_span) {
            let manifest = self.rows.manifest(index);
            self.rows.check_files(&manifest, &offsets).await?;
            let draft = self.upload(move |rows| rows.draft_merged(index, offsets)).await?;
            let change = Change::Replace { segment: draft.segment.clone(), covered_until: draft.covered_until };
            self.commit(lane, &manifest, change).await?;
            if self.follow(lane, waits, Some(draft)).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    async fn expire(&self, lane: &Lane) -> Result<Option<Duration>> {
        let (Some(age), manifest) = (self.def().settings.max_age_ms, self.rows.manifest(lane.index)) else {
            return Ok(None);
        };
        let left = |sealed_at: i64| Duration::from_millis(age.saturating_add_signed(sealed_at - time_of_day()));
        match manifest.segments.iter().take_while(|old| left(old.sealed_at).is_zero()).last() {
            Some(old) => self.commit(lane, &manifest, Change::Expire(old.end)).await.map(|_| Some(Duration::ZERO)),
            None => Ok(manifest.segments.first().map(|oldest| left(oldest.sealed_at))),
        }
    }

    pub(super) async fn upload(&self, draft: impl FnOnce(&Rows) -> Result<Draft> + Send + 'static) -> Result<Draft> {
        let _turn = self.context.resources.writing_turns.acquire().await;
        let draft = self.on_rows(draft).await?;
        self.rows.upload(&draft).await.map(|()| draft)
    }

    /// Then deletes the files that were retired since `known`, and those of the change if it came too late. A sweep
    /// deletes any that this leaves.
    pub(super) async fn commit(&self, lane: &Lane, known: &Manifest, change: Change) -> Result<Arc<Manifest>> {
        let offered = match &change {
            Change::Store(segment) | Change::Replace { segment, .. } | Change::Seek { last: Some(segment), .. } => {
                Some(segment.clone())
            }
            _ => None,
        };
        let manifest = self.consult(lane, known, Some(change)).await?;
        let kept: foldhash::HashSet<_> = manifest.files().map(|file| &file.name).collect();
        let names = known.files().chain(offered.iter().flat_map(|segment| segment.files())).map(|file| &file.name);
        let unused = names
            .filter(|name| !kept.contains(name) && Origin::of(name).is_some_and(|file| file.is_barred_by(&manifest)));
        join_all(unused.map(|name| self.rows.folder.delete(name))).await;
        Ok(manifest)
    }

    /// Returns once all before `end` is stored, by whichever replica.
    pub(super) async fn seal_until(&self, lane: &Lane, end: u64) -> Result<()> {
        let began = Instant::now();
        while lane.is_here()
            && self.rows.manifest(lane.index).position < end.min(self.rows.position(lane.index).unwrap_or(0))
        {
            self.rows.close_before(lane.index, end);
            let stepped = self.step(lane).await;
            // If that failed, its own task goes on trying.
            lane.to_store.notify_one();
            if stepped? != Some(Duration::ZERO) {
                sleep(RETRY_AFTER / 50).await;
            }
            if began.elapsed() > SEAL_TIME {
                let message = format!(
                    "table {} is still being sealed; `weirgate table segments` shows how far it is",
                    self.loaded.name
                );
                return Err(Error::new(Reason::TimedOut, message));
            }
        }
        Ok(())
    }

    /// For a clean stop. A consuming segment is stored too if the log has lost its records, or has limits that could take them.
    pub async fn finish(&self) {
        let has_limits =
            self.context.log.engine.stream(&self.loaded.stream).await.is_ok_and(|stream| stream.layout.has_limits());
        let finish = |lane: Arc<Lane>| async move {
            let mut open = self.rows.consuming(lane.index).filter(|_| !has_limits);
            if open.is_some() {
                let bounds = self.context.log.engine.bounds(&self.loaded.stream_info().partition(lane.index)).await;
                open.take_if(|open| bounds.is_ok_and(|bounds| bounds.start > open.start));
            }
            self.seal_until(&lane, open.map(|open| open.start).or(self.rows.position(lane.index)).unwrap_or(0)).await
        };
        join_all(self.sole_lanes().into_iter().map(finish)).await;
    }
}
