//! Reads one partition into a replica's rows.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::timeout;
use weirgate_api::{LagStatus, OnLoss, OnReject, text};
use weirgate_log::{Error, Fetch, READ_BYTES, Watcher};
use weirgate_manifest::{Change, Manifest};
use weirgate_record::Chunk;
use weirgate_table::{Limits, Reject, blocking};

use super::{Lane, RETRY_AFTER, Replica};
use crate::meter::Meter;

/// Another table may free the memory that this one waits for.
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);
/// So little is decoded on the spot, which is quicker than passing it to another thread.
const SMALL_READ: usize = 32 << 10;
/// The most that decode one partition at once.
const THREADS: usize = 8;
/// While it waits for another read, its cores are kept from other partitions.
const MORE_WAIT: Duration = Duration::from_millis(100);
const REASON_BYTES: usize = 160;

struct Bell(Weak<Replica>, Arc<Lane>);

impl Watcher for Bell {
    fn moved(&self, end: u64) {
        self.0.upgrade().into_iter().for_each(|replica| replica.proofs.lock().handle_end(self.1.index, end));
        *self.1.end.lock() = Some(end);
        self.1.to_read.notify_one();
    }
}

enum Step {
    Moved,
    Idle,
    Full,
    Failed(LagStatus, String),
    StoppedBefore(Reject),
}

impl Replica {
    pub(super) async fn keep_reading(self: Arc<Self>, lane: Arc<Lane>) {
        let mut bell = None;
        loop {
            let (progress, from) =
                (self.progress.notified(), self.rows.position(lane.index).filter(|_| lane.is_here()));
            match (from, &bell) {
                (Some(_), None) => bell = Some(self.watch(&lane).await),
                (None, Some(_)) if !lane.is_here() => bell = None,
                _ => {}
            }
            lane.has_tried_the_log.fetch_and(from.is_some(), Relaxed);
            let step = if let Some(from) = from { self.read(&lane, from).await } else { Step::Idle };
            self.note_troubles(&lane, &step);
            match step {
                Step::Moved => tokio::task::coop::consume_budget().await,
                Step::Idle => lane.to_read.notified().await,
                Step::Full => _ = timeout(LOOK_FOR_ROOM_EVERY, progress).await,
                Step::Failed(LagStatus::Stopped, _) | Step::StoppedBefore(_) => {
                    _ = tokio::time::timeout(RETRY_AFTER, lane.to_read.notified()).await
                }
                Step::Failed(..) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    fn note_troubles(&self, lane: &Lane, step: &Step) {
        let troubles = &mut *lane.troubles.lock();
        troubles.reading = match step {
            Step::Moved | Step::Idle => None,
            Step::Full => Some((LagStatus::Ok, "it waits for its segments to be stored".into())),
            Step::Failed(status, cause) => Some((*status, cause.clone())),
            Step::StoppedBefore(Reject { offset, reason, .. }) => {
                let (name, reason) = (&self.loaded.name, text::cut(reason, REASON_BYTES));
                let advice = format!("go past it with `weirgate table rejects {name} --dismiss`");
                Some((LagStatus::Stopped, format!("the record at offset {offset} does not fit ({reason}); {advice}")))
            }
        };
        troubles.stopped_before = if let Step::StoppedBefore(reject) = step { Some(reject.clone()) } else { None };
    }

    async fn watch(self: &Arc<Self>, lane: &Arc<Lane>) -> Arc<dyn Watcher> {
        let bell: Arc<dyn Watcher> = Arc::new(Bell(Arc::downgrade(self), lane.clone()));
        let (log, partition) = (&self.context.log.engine, self.loaded.stream_info().partition(lane.index));
        // If the stream is gone, the read says so.
        let _ = log.watch(&partition, Arc::downgrade(&bell));
        if !log.capabilities().is_remote
            && let Ok(bounds) = log.bounds(&partition).await
        {
            lane.end.lock().get_or_insert(bounds.end);
        }
        bell
    }

    async fn read(self: &Arc<Self>, lane: &Lane, from: u64) -> Step {
        let (def, index) = (self.def(), lane.index);
        let (partition, settings) = (def.stream_info().partition(index), def.in_effect());
        // A read can take long, so it holds no lock; meanwhile a download or a seek may move the position.
        let hold = async || {
            Some(lane.reading.lock().await).filter(|_| self.rows.position(index) == Some(from) && !self.def().paused)
        };
        if def.paused {
            // It will not, and must still be able to take another's place.
            lane.has_tried_the_log.store(true, Relaxed);
            return Step::Idle;
        }
        if !self.has_room_to_read() && lane.end.lock().is_none_or(|end| from < end) {
            self.seal_if_over_budget();
            return Step::Full;
        }
        let stopped = |cause: String| {
            Step::Failed(LagStatus::Stopped, format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name))
        };
        let known = self.rows.manifest(index);
        if self.rows.newest(index).is_none() {
            *lane.first_load.lock() = Some(Instant::now());
        }
        let fetched = match lane.went_back_to() {
            Some(end) => Err(Error::PastEnd { partition: partition.clone(), end }),
            None => self.context.log.cache.read_on(&partition, from, READ_BYTES).await,
        };
        lane.has_tried_the_log.fetch_or(fetched.is_ok(), Relaxed);
        let mut fetch = match fetched {
            Ok(fetch) if fetch.next <= from => {
                *lane.first_load.lock() = None;
                return Step::Idle;
            }
            Ok(fetch) => fetch,
            Err(Error::Trimmed { start, .. }) => {
                // Another replica may have stored those records.
                let manifest = match self.fetch_manifest(lane).await {
                    Ok(manifest)
                        if manifest.position <= from && manifest.generation == self.rows.manifest(index).generation =>
                    {
                        manifest
                    }
                    Ok(_) => {
                        lane.to_store.notify_one();
                        return Step::Idle;
                    }
                    Err(error) => return Step::Failed(LagStatus::Retrying, error.to_string()),
                };
                if settings.on_loss() == OnLoss::Stop {
                    self.ask_others_to_store(lane, &manifest, start).await;
                    let lost = text::count(start - from, "offset");
                    return self.stopped_by_loss(&format!("retention overtook it, and {lost} were lost"));
                }
                let Some(_reading) = hold().await else { return Step::Moved };
                self.rows.lose_until(index, start);
                return self.moved(lane, from, start);
            }
            Err(Error::PastEnd { end, .. }) => {
                // Once the log has grown again, nothing else would show that those offsets are of other records.
                if lane.went_back_to().is_none() && self.rows.position(index) == Some(from) {
                    let _ = self.consult(lane, &known, Some(Change::WentBack(end))).await;
                    lane.to_store.notify_one();
                }
                return stopped(format!("the log has gone back behind it, to offset {end}"));
            }
            Err(Error::NoSuchStream(name)) => {
                return stopped(format!("stream {name} was deleted, so its position means nothing"));
            }
            Err(error) => return Step::Failed(LagStatus::Retrying, error.to_string()),
        };
        let (rows, size) = (self.rows.clone(), |fetch: &Fetch| fetch.chunks.iter().map(Chunk::size).sum::<usize>());
        let limits = Limits { records: settings.segment_rows(), bytes: settings.segment_bytes() };
        let (is_small, all_turns, mut turns) =
            (size(&fetch) <= SMALL_READ, &self.context.resources.decoding_turns, Vec::new());
        if !is_small {
            turns.push(all_turns.acquire().await.ok());
            // A backlog also gets the cores that other partitions leave free, each with another read to decode.
            while size(&fetch) > turns.len() * READ_BYTES / 2
                && turns.len() < THREADS
                && let Ok(turn) = all_turns.try_acquire()
                && let Ok(Ok(more)) =
                    timeout(MORE_WAIT, self.context.log.cache.read_on(&partition, fetch.next, READ_BYTES)).await
                && fetch.join(&more).is_some_and(|bytes| bytes > 0)
            {
                turns.push(Some(turn));
            }
            if turns.len() > 1 {
                self.context.log.cache.read_ahead(&partition, fetch.next, READ_BYTES, turns.len());
            }
        }
        let Some(_reading) = hold().await else { return Step::Moved };
        let doubtful = self.gaps_that_may_hide_deletes(lane, from, &fetch);
        if !doubtful.is_empty() && settings.on_loss() == OnLoss::Stop {
            let cause = "it was away for longer than its topic keeps deletes, so it may have rows that were deleted";
            return self.stopped_by_loss(cause);
        }
        let strict_from = (settings.on_reject() == OnReject::Stop).then(|| lane.first_offset_to_stop_at());
        let threads = turns.len().max(1);
        let take = move || rows.take(index, &fetch, limits, threads, strict_from);
        let taken = if is_small { take() } else { blocking(take).await };
        let position = self.rows.position(index).unwrap_or(from);
        for gap in doubtful.into_iter().filter(|gap| gap.end <= position) {
            self.rows.count_as_lost(index, gap);
        }
        match taken {
            Ok(Some(reject)) if position == from => Step::StoppedBefore(reject),
            Ok(_) => self.moved(lane, from, position),
            Err(error) => Step::Failed(LagStatus::Retrying, error.to_string()),
        }
    }

    /// Proposes a segment with no writer. A replica that has read its records stores it, and this one can then go on.
    async fn ask_others_to_store(&self, lane: &Lane, manifest: &Manifest, end: u64) {
        if manifest.cut.is_none() && self.context.reports.may_another_hold(self.loaded.id, lane.index) {
            let _tried_again_at_the_next_read =
                self.consult(lane, manifest, Some(Change::Cut { end, writer: None })).await;
        }
    }

    fn stopped_by_loss(&self, cause: &str) -> Step {
        let name = &self.loaded.name;
        let advice = format!(
            "read what the stream has with `weirgate table seek {name} --to start`, or go on with `weirgate table set {name} --on-loss continue`"
        );
        Step::Failed(LagStatus::Stopped, format!("{cause}; {advice}"))
    }

    fn moved(self: &Arc<Self>, lane: &Lane, from: u64, position: u64) -> Step {
        self.progress.notify_waiters();
        let (open, (awaited, most_bytes)) = (self.rows.consuming(lane.index), *lane.awaited.lock());
        let is_as_before =
            open.is_some_and(|open| open.start < from && most_bytes.is_none_or(|most| open.log_bytes < most));
        if !is_as_before || awaited.is_some_and(|awaited| position >= awaited) {
            lane.to_store.notify_one();
        }
        let end = lane.end.lock().unwrap_or(0);
        Meter::note(&mut lane.meter.lock(), self.context.resources.clock.now(), (position, end.max(position)));
        self.seal_if_over_budget();
        Step::Moved
    }
}
