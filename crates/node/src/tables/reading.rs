//! Reads one partition into a replica's rows.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::timeout;
use weirgate_api::{LagStatus, OnLoss, text};
use weirgate_log::{Error, Fetch, READ_BYTES, Watcher};
use weirgate_manifest::Change;
use weirgate_record::Chunk;
use weirgate_table::{Limits, blocking};

use super::replica::{Lane, RETRY_AFTER, Replica};
use super::settings::MAX_SEGMENT_BYTES;
use crate::shard::Meter;

/// When a table's consuming segments take this much, the largest is sealed. At twice as much unstored, reading waits.
const CONSUMING_BYTES: u64 = MAX_SEGMENT_BYTES;
/// So little is decoded on the spot, which is quicker than passing it to another thread.
const SMALL_READ: usize = 32 << 10;
/// The most that decode one partition at once.
const THREADS: usize = 8;
/// While it waits for another read, its cores are kept from other partitions.
const MORE_WAIT: Duration = Duration::from_millis(100);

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
            lane.troubles.lock().reading = match &step {
                Step::Moved | Step::Idle => None,
                Step::Full => Some((LagStatus::Ok, "it waits for its segments to be stored".into())),
                Step::Failed(status, cause) => Some((*status, cause.clone())),
            };
            match step {
                Step::Moved => tokio::task::coop::consume_budget().await,
                Step::Idle => lane.to_read.notified().await,
                Step::Full => _ = timeout(RETRY_AFTER, progress).await,
                Step::Failed(LagStatus::Stopped, _) => {
                    _ = tokio::time::timeout(RETRY_AFTER, lane.to_read.notified()).await
                }
                Step::Failed(..) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    async fn watch(self: &Arc<Self>, lane: &Arc<Lane>) -> Arc<dyn Watcher> {
        let bell: Arc<dyn Watcher> = Arc::new(Bell(Arc::downgrade(self), lane.clone()));
        let (log, partition) = (self.core.log(), self.loaded.stream_info().partition(lane.index));
        // If the stream is gone, the read says so.
        let _ = log.watch(&partition, Arc::downgrade(&bell));
        if log.shared().is_none()
            && let Ok(bounds) = log.bounds(&partition).await
        {
            lane.end.lock().get_or_insert(bounds.end);
        }
        bell
    }

    async fn read(&self, lane: &Lane, from: u64) -> Step {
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
        if self.rows.unsealed_bytes() >= 2 * CONSUMING_BYTES {
            return Step::Full;
        }
        let stopped = |cause: String| {
            Step::Failed(LagStatus::Stopped, format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name))
        };
        let known = self.rows.ledger(index);
        let fetched = match lane.went_back_to() {
            Some(end) => Err(Error::PastEnd { partition: partition.clone(), end }),
            None => self.core.resources.cache.read_on(&partition, from, READ_BYTES).await,
        };
        lane.has_tried_the_log.fetch_or(fetched.is_ok(), Relaxed);
        let mut fetch = match fetched {
            Ok(fetch) if fetch.next <= from => return Step::Idle,
            Ok(fetch) => fetch,
            Err(Error::Trimmed { start, .. }) => {
                // Another replica may have stored those records.
                match self.fetch_ledger(lane).await {
                    Ok(ledger)
                        if ledger.position <= from && ledger.generation == self.rows.ledger(index).generation => {}
                    Ok(_) => {
                        lane.to_store.notify_one();
                        return Step::Idle;
                    }
                    Err(error) => return Step::Failed(LagStatus::Retrying, error.to_string()),
                }
                if settings.on_loss() == OnLoss::Stop {
                    return stopped(format!(
                        "retention overtook it, and {} were lost",
                        text::count(start - from, "offset")
                    ));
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
            (size(&fetch) <= SMALL_READ, &self.core.tables.decoding_turns, Vec::new());
        if !is_small {
            turns.push(all_turns.acquire().await.ok());
            // A backlog also gets the cores that other partitions leave free, each with another read to decode.
            while size(&fetch) > turns.len() * READ_BYTES / 2
                && turns.len() < THREADS
                && let Ok(turn) = all_turns.try_acquire()
                && let Ok(Ok(more)) =
                    timeout(MORE_WAIT, self.core.resources.cache.read_on(&partition, fetch.next, READ_BYTES)).await
                && fetch.join(&more).is_some_and(|bytes| bytes > 0)
            {
                turns.push(Some(turn));
            }
            if turns.len() > 1 {
                self.core.resources.cache.read_ahead(&partition, fetch.next, READ_BYTES, turns.len());
            }
        }
        let Some(_reading) = hold().await else { return Step::Moved };
        let (next, threads) = (fetch.next, turns.len().max(1));
        let take = move || rows.take(index, &fetch, limits, threads);
        match if is_small { take() } else { blocking(take).await } {
            Ok(()) => self.moved(lane, from, next),
            Err(error) => Step::Failed(LagStatus::Retrying, error.to_string()),
        }
    }

    fn moved(&self, lane: &Lane, from: u64, position: u64) -> Step {
        self.progress.notify_waiters();
        let (open, (awaited, most_bytes)) = (self.rows.consuming(lane.index), *lane.awaited.lock());
        let is_as_before =
            open.is_some_and(|open| open.start < from && most_bytes.is_none_or(|most| open.log_bytes < most));
        if !is_as_before || awaited.is_some_and(|awaited| position >= awaited) {
            lane.to_store.notify_one();
        }
        let end = lane.end.lock().unwrap_or(0);
        Meter::note(&mut lane.meter.lock(), self.core.resources.clock.now(), (position, end.max(position)));
        if self.rows.unsealed_bytes() > CONSUMING_BYTES {
            let lanes = self.lanes();
            let sizes = lanes.iter().filter_map(|lane| Some((self.rows.consuming(lane.index)?.size, lane)));
            let largest = sizes.clone().max_by_key(|(size, _)| *size);
            if let Some((_, lane)) = largest.filter(|_| sizes.map(|(size, _)| size).sum::<u64>() > CONSUMING_BYTES) {
                self.rows.close_before(lane.index, u64::MAX);
                lane.to_store.notify_one();
            }
        }
        Step::Moved
    }
}
