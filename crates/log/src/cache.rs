//! Caches recent reads, so that one read of the log serves every consumer that is near the same offset.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use weirgate_ids::Offset;
use weirgate_record::Chunk;

use crate::{Compaction, Fetch, Log, PartitionId, Result, StreamId};

/// This is a good size for each read of a consumer that works its way through a partition.
pub const READ_BYTES: usize = 512 << 10;
/// A cached read is taken to use this much memory beyond its chunks.
const ENTRY_OVERHEAD_BYTES: usize = 256;
/// A read of a compacted stream is used for no longer than this, or a quarter of the time that its deletes last.
/// Otherwise a consumer could get a record from the cache, and then later records from a log that has already removed
/// that record's delete.
const COMPACTED_READ_LIFETIME: Duration = Duration::from_secs(1);
/// A read is used for no longer than this if it is not known whether its stream is compacted. This can be longer than
/// [`COMPACTED_READ_LIFETIME`], because Kafka keeps deletes for a day unless it is told otherwise.
const MAYBE_COMPACTED_READ_LIFETIME: Duration = Duration::from_secs(30);

/// Says where a read starts. The order of the fields sorts each partition's reads together, by offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct ReadPosition {
    stream: StreamId,
    partition: u32,
    offset: Offset,
}

type PendingRead = BoxFuture<'static, Result<Fetch>>;

/// Keeps recent reads of a [`Log`], within a budget of bytes. The oldest read is evicted first.
///
/// The cache may still serve records that the log has trimmed.
pub struct ReadCache {
    log: Arc<dyn Log>,
    state: Arc<Mutex<CacheState>>,
}

#[derive(Default)]
struct CacheState {
    budget_bytes: usize,
    used_bytes: usize,
    cached: BTreeMap<ReadPosition, CachedRead>,
    /// These are the keys of `cached`, oldest first.
    by_age: VecDeque<ReadPosition>,
    /// Another caller can join one of these reads. The references are weak, so a read is dropped once all its callers
    /// have given up.
    pending: HashMap<ReadPosition, WeakShared<PendingRead>>,
}

struct CachedRead {
    fetch: Fetch,
    began_at: Instant,
}

impl ReadCache {
    pub fn new(log: Arc<dyn Log>, budget_bytes: usize) -> Self {
        Self { log, state: Arc::new(Mutex::new(CacheState { budget_bytes, ..CacheState::default() })) }
    }

    /// Does what [`Log::read`] does, but uses a cached read, or joins a pending one, where it can.
    pub async fn read(&self, partition: &PartitionId, from: Offset, max_bytes: usize) -> Result<Fetch> {
        let position = ReadPosition { stream: partition.stream_id, partition: partition.index, offset: from };
        let lifetime = self.lifetime(partition);
        let (read, has_joined) = {
            let mut state = self.state.lock();
            if let Some(fetch) = state.find(position, max_bytes, lifetime) {
                return Ok(fetch);
            }
            let pending = state.pending.get(&position).and_then(WeakShared::upgrade);
            match pending {
                Some(read) => (read, true),
                None => {
                    let read = self.read_from_log(partition.clone(), position, max_bytes).shared();
                    state.add_pending(position, &read);
                    (read, false)
                }
            }
        };
        match read.await {
            Ok(fetch) if fetch.next > from => Ok(fetch),
            // The joined read began before this call, so it may have missed an append that the caller knows of.
            _ if has_joined => self.log.read(partition, from, max_bytes).await,
            result => result,
        }
    }

    /// Does what [`Self::read`] does, and then begins the next read at once, for a caller that will go on reading.
    pub async fn read_and_prefetch(
        self: &Arc<Self>,
        partition: &PartitionId,
        from: Offset,
        max_bytes: usize,
    ) -> Result<Fetch> {
        let fetch = self.read(partition, from, max_bytes).await?;
        if is_worth_reading_past(&fetch) {
            self.read_ahead(partition, fetch.next, max_bytes, 1);
        }
        Ok(fetch)
    }

    /// Starts a task that makes up to `reads` reads, one after the other, for a caller that will soon want them.
    pub fn read_ahead(self: &Arc<Self>, partition: &PartitionId, mut from: Offset, max_bytes: usize, reads: usize) {
        let cache = self.clone();
        let partition = partition.clone();
        weirgate_tasks::spawn("read ahead", async move {
            for _ in 0..reads {
                match cache.read(&partition, from, max_bytes).await {
                    Ok(fetch) if is_worth_reading_past(&fetch) => from = fetch.next,
                    _ => break,
                }
            }
        });
    }

    /// Returns how long a cached read of this partition may be used.
    fn lifetime(&self, partition: &PartitionId) -> Duration {
        match self.log.shared().map_or(Compaction::Off, |log| log.compaction(&partition.stream)) {
            Compaction::Off => Duration::MAX,
            Compaction::On { delete_retention } => COMPACTED_READ_LIFETIME.min(delete_retention / 4),
            Compaction::Unknown => MAYBE_COMPACTED_READ_LIFETIME,
        }
    }

    /// Returns a future that reads from the log itself, and caches the result.
    fn read_from_log(&self, partition: PartitionId, position: ReadPosition, max_bytes: usize) -> PendingRead {
        let log = self.log.clone();
        let state = self.state.clone();
        Box::pin(async move {
            let began_at = Instant::now();
            let result = log.read(&partition, position.offset, max_bytes).await;
            let mut state = state.lock();
            state.pending.remove(&position);
            if let Ok(fetch) = &result {
                state.insert(position, fetch, began_at);
            }
            result
        })
    }
}

/// Returns how much of the budget a fetch uses while it is cached.
fn cost_bytes(fetch: &Fetch) -> usize {
    ENTRY_OVERHEAD_BYTES + fetch.chunks.iter().map(|chunk| chunk.size() + size_of::<Chunk>()).sum::<usize>()
}

/// Returns false for a short read, which means that it has reached the end, or that its caller has little memory to
/// spare. In either case reading ahead would not help.
fn is_worth_reading_past(fetch: &Fetch) -> bool {
    cost_bytes(fetch) > READ_BYTES / 2
}

impl CacheState {
    /// Joins the cached reads that follow each other from `position` without a break, until they have more than half of
    /// `max_bytes`. It uses only reads that are younger than `lifetime`, and returns `None` if none covers `position`.
    fn find(&self, position: ReadPosition, max_bytes: usize, lifetime: Duration) -> Option<Fetch> {
        let mut found = Fetch { chunks: Vec::new(), next: position.offset };
        let mut bytes = 0;
        while bytes <= max_bytes / 2 {
            let up_to_next = ReadPosition { offset: 0, ..position }..=ReadPosition { offset: found.next, ..position };
            let Some((_, nearest)) = self.cached.range(up_to_next).next_back() else { break };
            let is_of_use = nearest.fetch.next > found.next && nearest.began_at.elapsed() < lifetime;
            if !is_of_use {
                break;
            }
            let Some(added_bytes) = found.join(&nearest.fetch) else { break };
            bytes += added_bytes;
        }
        (found.next > position.offset).then_some(found)
    }

    /// Lets other callers join `read`.
    fn add_pending(&mut self, position: ReadPosition, read: &Shared<PendingRead>) {
        // Callers that gave up leave dead entries. Remove those before the map would have to grow.
        if self.pending.len() == self.pending.capacity() {
            self.pending.retain(|_, other| other.upgrade().is_some());
        }
        if let Some(weak) = read.downgrade() {
            self.pending.insert(position, weak);
        }
    }

    /// Caches the result of a read that started at `position`, unless the read made no progress.
    fn insert(&mut self, position: ReadPosition, fetch: &Fetch, began_at: Instant) {
        let from = position.offset;
        if fetch.next <= from {
            return;
        }
        // The first chunk may start before the offset that was asked for, and can serve those earlier offsets too.
        let first_offset = fetch.chunks.first().map_or(from, Chunk::base).min(from);
        let key = ReadPosition { offset: first_offset, ..position };
        self.used_bytes += cost_bytes(fetch);
        match self.cached.insert(key, CachedRead { fetch: fetch.clone(), began_at }) {
            Some(replaced) => self.used_bytes -= cost_bytes(&replaced.fetch),
            None => self.by_age.push_back(key),
        }
        self.evict_down_to_budget();
    }

    fn evict_down_to_budget(&mut self) {
        while self.used_bytes > self.budget_bytes
            && let Some(oldest) = self.by_age.pop_front()
        {
            if let Some(evicted) = self.cached.remove(&oldest) {
                self.used_bytes -= cost_bytes(&evicted.fetch);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weirgate_record::ChunkBuilder;

    use super::*;

    fn position(offset: Offset) -> ReadPosition {
        ReadPosition { stream: StreamId(1), partition: 0, offset }
    }

    #[test]
    fn no_read_takes_it_over_its_budget() {
        let mut state = CacheState { budget_bytes: 2 << 20, ..CacheState::default() };
        for offset in 0..20 {
            let mut chunk = ChunkBuilder::default();
            chunk.push(1, None, Some(&[0; 300_000]), []);
            let fetch = Fetch { chunks: Vec::from_iter(chunk.finish_at(offset)), next: offset + 1 };
            state.insert(position(offset), &fetch, Instant::now());
            let kept: usize = state.cached.values().map(|read| cost_bytes(&read.fetch)).sum();
            assert!(kept > 0 && kept <= 2 << 20, "{kept} bytes are kept");
        }
    }

    #[test]
    fn reads_that_overlap_give_no_record_twice() {
        let mut state = CacheState { budget_bytes: 1 << 20, ..CacheState::default() };
        for offsets in [3..8, 0..5, 8..9] {
            let mut chunk = ChunkBuilder::default();
            for _ in offsets.clone() {
                chunk.push(1, None, None, []);
            }
            let fetch = Fetch { chunks: Vec::from_iter(chunk.finish_at(offsets.start)), next: offsets.end };
            state.insert(position(offsets.start), &fetch, Instant::now());
        }
        let offsets = |from: Offset| {
            let fetch = state.find(position(from), READ_BYTES, Duration::MAX).unwrap();
            Vec::from_iter(fetch.records(from).map(|record| record.offset))
        };
        assert_eq!([offsets(1), offsets(5)], [[1, 2, 3, 4], [5, 6, 7, 8]]);
    }
}
