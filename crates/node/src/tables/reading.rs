//! Reads one partition into a replica's rows.

use std::sync::{Arc, Weak};

use weirgate_api::{LagStatus, OnLoss, text};
use weirgate_log::{Chunk, Error, Fetch, READ_BYTES, Watcher};
use weirgate_table::Limits;

use super::blocking;
use super::replica::{Lane, RETRY_AFTER, Replica};
use super::settings::MAX_SEGMENT_BYTES;
use crate::shard::Meter;

/// When a table's consuming segments take this much, the largest is sealed. At twice as much unstored, reading waits.
const CONSUMING_BYTES: u64 = MAX_SEGMENT_BYTES;
/// So little is decoded on the spot, which is quicker than passing it to another thread.
const SMALL_READ: usize = 32 << 10;
/// The most that decode one partition at once.
const THREADS: usize = 8;

struct Bell(Weak<Replica>, Arc<Lane>);

impl Watcher for Bell {
    fn moved(&self, end: u64) {
        self.0.upgrade().into_iter().for_each(|replica| replica.proofs.lock().handle_end(self.1.index, end));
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
        let bell: Arc<dyn Watcher> = Arc::new(Bell(Arc::downgrade(&self), lane.clone()));
        // If the stream is gone, the read says so.
        let _ = self.core.log().watch(&self.loaded.stream_info().partition(lane.index), Arc::downgrade(&bell));
        loop {
            let step = self.read(&lane).await;
            lane.troubles.lock().reading = match &step {
                Step::Moved | Step::Idle => None,
                Step::Full => Some((LagStatus::Ok, "it waits for its segments to be stored".into())),
                Step::Failed(status, cause) => Some((*status, cause.clone())),
            };
            match step {
                Step::Moved => tokio::task::coop::consume_budget().await,
                Step::Idle => lane.to_read.notified().await,
                Step::Full => tokio::time::sleep(RETRY_AFTER / 100).await,
                Step::Failed(..) => tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    async fn read(&self, lane: &Lane) -> Step {
        let (_reading, def, index) = (lane.reading.lock().await, self.def(), lane.index);
        let (from, partition, settings) =
            (self.rows.position(index), def.stream_info().partition(index), def.in_effect());
        if def.paused {
            return Step::Idle;
        }
        if self.rows.unsealed_bytes() >= 2 * CONSUMING_BYTES {
            return Step::Full;
        }
        let stopped = |cause: String| {
            Step::Failed(LagStatus::Stopped, format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name))
        };
        let mut fetch = match self.core.resources.cache.read_on(&partition, from, READ_BYTES).await {
            Ok(fetch) if fetch.next <= from => return Step::Idle,
            Ok(fetch) => fetch,
            Err(Error::Trimmed { start, .. }) if settings.on_loss() == OnLoss::Stop => {
                return stopped(format!(
                    "retention overtook it, and {} were lost",
                    text::count(start - from, "offset")
                ));
            }
            Err(Error::Trimmed { start, .. }) => {
                self.rows.lose_until(index, start);
                return self.moved(lane);
            }
            Err(Error::PastEnd { end, .. }) => {
                return stopped(format!("the log has gone back behind it, to offset {end}"));
            }
            Err(Error::NoSuchStream(name)) => {
                return stopped(format!("stream {name} was deleted, so its position means nothing"));
            }
            Err(error) => return Step::Failed(LagStatus::Retrying, error.to_string()),
        };
        let (rows, size) = (self.rows.clone(), |fetch: &Fetch| fetch.chunks.iter().map(Chunk::size).sum::<usize>());
        let limits = Limits { records: settings.segment_rows(), bytes: settings.segment_bytes() };
        let taken = if size(&fetch) <= SMALL_READ {
            rows.take(index, &fetch, limits, 1)
        } else {
            let all_turns = &self.core.tables.decoding_turns;
            let mut turns = vec![all_turns.acquire().await.ok()];
            // A backlog also gets the cores that other partitions leave free, each with another read to decode.
            while size(&fetch) > turns.len() * READ_BYTES / 2
                && turns.len() < THREADS
                && let Ok(turn) = all_turns.try_acquire()
                && let Ok(more) = self.core.resources.cache.read_on(&partition, fetch.next, READ_BYTES).await
                && fetch.join(&more).is_some_and(|bytes| bytes > 0)
            {
                turns.push(Some(turn));
            }
            let threads = turns.len();
            blocking(move || rows.take(index, &fetch, limits, threads)).await
        };
        taken.map_or_else(|error| Step::Failed(LagStatus::Retrying, error.to_string()), |()| self.moved(lane))
    }

    fn moved(&self, lane: &Lane) -> Step {
        self.progress.notify_waiters();
        lane.to_store.notify_one();
        let position = self.rows.position(lane.index);
        let end = self.proofs.lock().end_of(lane.index).unwrap_or(0);
        Meter::note(&mut lane.meter.lock(), self.core.resources.clock.now(), (position, end.max(position)));
        if self.rows.unsealed_bytes() > CONSUMING_BYTES {
            let lanes = self.lanes();
            let sizes = lanes.iter().filter_map(|lane| Some((self.rows.consuming(lane.index)?.1, lane)));
            let largest = sizes.clone().max_by_key(|(size, _)| *size);
            if let Some((_, lane)) = largest.filter(|_| sizes.map(|(size, _)| size).sum::<u64>() > CONSUMING_BYTES) {
                self.rows.close(lane.index);
                lane.to_store.notify_one();
            }
        }
        Step::Moved
    }
}
