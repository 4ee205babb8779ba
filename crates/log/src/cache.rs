//! One read serves every consumer that is near the same place.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use weirgate_record::Chunk;

use crate::{Compaction, Fetch, Log, PartitionId, Result, StreamId};

/// A good size for a read that goes on through a partition.
pub const READ_BYTES: usize = 512 << 10;
/// What an entry costs beyond its chunks.
const ENTRY_BYTES: usize = 256;
/// A read of a compacted stream is used for no longer than this, or a quarter of the time that its deletes last.
/// Otherwise a consumer could get a record from the cache, and from the log a tail that no longer has its delete.
const COMPACTED_READ_LASTS: Duration = Duration::from_secs(1);
/// The same, for a stream that may be compacted. Kafka keeps deletes for a day unless it is told otherwise.
const DOUBTFUL_READ_LASTS: Duration = Duration::from_secs(30);

/// A stream, a partition and an offset.
type Place = (StreamId, u32, u64);
type Reading = BoxFuture<'static, Result<Fetch>>;

/// Recent reads of a [`Log`], within a byte budget. The oldest read is dropped first.
/// It may still serve records that the log has trimmed.
pub struct ReadCache {
    log: Arc<dyn Log>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    budget: usize,
    bytes: usize,
    /// Each with the time when it was begun.
    fetches: BTreeMap<Place, (Fetch, Instant)>,
    by_age: VecDeque<Place>,
    under_way: HashMap<Place, WeakShared<Reading>>,
}

impl ReadCache {
    pub fn new(log: Arc<dyn Log>, budget: usize) -> Self {
        Self { log, state: Arc::new(Mutex::new(State { budget, ..State::default() })) }
    }

    /// As [`Log::read`].
    pub async fn read(&self, partition: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch> {
        let place = (partition.stream_id, partition.index, from);
        let lifetime = self.lifetime(partition);
        let mut has_joined = true;
        let reading = {
            let mut state = self.state.lock();
            if let Some(fetch) = state.find(place, max_bytes, lifetime) {
                return Ok(fetch);
            }
            state.under_way.get(&place).and_then(WeakShared::upgrade).unwrap_or_else(|| {
                has_joined = false;
                let reading = self.read_through(partition.clone(), place, max_bytes).shared();
                // Callers that gave up leave dead entries; sweep them before the map would grow.
                if state.under_way.len() == state.under_way.capacity() {
                    state.under_way.retain(|_, reading| reading.upgrade().is_some());
                }
                state.under_way.extend(reading.downgrade().map(|weak| (place, weak)));
                reading
            })
        };
        match reading.await {
            Ok(fetch) if fetch.next > from => Ok(fetch),
            // That read began before this call, so it may have missed an append that the caller knows of.
            _ if has_joined => self.log.read(partition, from, max_bytes).await,
            result => result,
        }
    }

    /// As [`Self::read`], for a caller that will go on from there: the next read is begun at once.
    pub async fn read_on(self: &Arc<Self>, partition: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch> {
        let fetch = self.read(partition, from, max_bytes).await?;
        // A short read has reached the end, or the caller has little memory to spare.
        if cost(&fetch) > READ_BYTES / 2 {
            self.read_ahead(partition, fetch.next, max_bytes, 1);
        }
        Ok(fetch)
    }

    /// Begins so many reads in turn, for a caller that will soon want them.
    pub fn read_ahead(self: &Arc<Self>, partition: &PartitionId, mut from: u64, max_bytes: usize, reads: usize) {
        let (cache, partition) = (self.clone(), partition.clone());
        weirgate_tasks::spawn("read ahead", async move {
            for _ in 0..reads {
                match cache.read(&partition, from, max_bytes).await {
                    Ok(fetch) if cost(&fetch) > READ_BYTES / 2 => from = fetch.next,
                    _ => break,
                }
            }
        });
    }

    fn lifetime(&self, partition: &PartitionId) -> Duration {
        match self.log.shared().map_or(Compaction::Off, |log| log.compaction(&partition.stream)) {
            Compaction::Off => Duration::MAX,
            Compaction::On { deletes_last } => COMPACTED_READ_LASTS.min(deletes_last / 4),
            Compaction::Unknown => DOUBTFUL_READ_LASTS,
        }
    }

    fn read_through(&self, partition: PartitionId, place: Place, max_bytes: usize) -> Reading {
        let (log, state) = (self.log.clone(), self.state.clone());
        Box::pin(async move {
            let began = Instant::now();
            let result = log.read(&partition, place.2, max_bytes).await;
            let mut state = state.lock();
            state.under_way.remove(&place);
            if let Ok(fetch) = &result {
                state.keep(place, fetch, began);
            }
            result
        })
    }
}

fn cost(fetch: &Fetch) -> usize {
    ENTRY_BYTES + fetch.chunks.iter().map(|chunk| chunk.size() + size_of::<Chunk>()).sum::<usize>()
}

impl State {
    /// Joins the kept reads that run on from `place` without a break, and are younger than `lifetime`.
    fn find(&self, (stream, index, from): Place, max_bytes: usize, lifetime: Duration) -> Option<Fetch> {
        let mut found = Fetch { chunks: Vec::new(), next: from };
        let mut bytes = 0;
        while bytes <= max_bytes / 2 {
            let before = self.fetches.range((stream, index, 0)..=(stream, index, found.next)).next_back();
            let is_of_use = |(kept, began): &&(Fetch, Instant)| kept.next > found.next && began.elapsed() < lifetime;
            let Some((kept, _)) = before.map(|(_, entry)| entry).filter(is_of_use) else { break };
            let Some(added) = found.join(kept) else { break };
            bytes += added;
        }
        (found.next > from).then_some(found)
    }

    fn keep(&mut self, (stream, index, from): Place, fetch: &Fetch, began: Instant) {
        let place = (stream, index, fetch.chunks.first().map_or(from, Chunk::base).min(from));
        if fetch.next <= from {
            return;
        }
        self.bytes += cost(fetch);
        match self.fetches.insert(place, (fetch.clone(), began)) {
            Some((older, _)) => self.bytes -= cost(&older),
            None => self.by_age.push_back(place),
        }
        while self.bytes > self.budget
            && let Some(oldest) = self.by_age.pop_front()
        {
            self.bytes -= self.fetches.remove(&oldest).map_or(0, |(fetch, _)| cost(&fetch));
        }
    }
}

#[cfg(test)]
mod tests {
    use weirgate_record::ChunkBuilder;

    use super::*;

    #[test]
    fn no_read_takes_it_over_its_budget() {
        let mut state = State { budget: 2 << 20, ..State::default() };
        for offset in 0..20 {
            let mut chunk = ChunkBuilder::default();
            chunk.push(1, None, Some(&[0; 300_000]), []);
            let fetch = Fetch { chunks: Vec::from_iter(chunk.finish_at(offset)), next: offset + 1 };
            state.keep((StreamId(1), 0, offset), &fetch, Instant::now());
            let kept: usize = state.fetches.values().map(|(fetch, _)| cost(fetch)).sum();
            assert!(kept > 0 && kept <= 2 << 20, "{kept} bytes are kept");
        }
    }

    #[test]
    fn reads_that_overlap_give_no_record_twice() {
        let mut state = State { budget: 1 << 20, ..State::default() };
        for offsets in [3..8, 0..5, 8..9] {
            let mut chunk = ChunkBuilder::default();
            offsets.clone().for_each(|_| chunk.push(1, None, None, []));
            state.keep(
                (StreamId(1), 0, offsets.start),
                &Fetch { chunks: Vec::from_iter(chunk.finish_at(offsets.start)), next: offsets.end },
                Instant::now(),
            );
        }
        let offsets = |from| {
            Vec::from_iter(
                state
                    .find((StreamId(1), 0, from), READ_BYTES, Duration::MAX)
                    .unwrap()
                    .records(from)
                    .map(|record| record.offset),
            )
        };
        assert_eq!([offsets(1), offsets(5)], [[1, 2, 3, 4], [5, 6, 7, 8]]);
    }
}
