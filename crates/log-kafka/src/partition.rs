//! Holds what this process knows of one partition, and the records that its tail has fetched but no one has read yet.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Fetch, PartitionId, Watcher};
use weirgate_record::Chunk;

use super::ffi::Watermarks;

/// A tail stops when this much of what it has fetched is unread.
const MAX_UNREAD_BYTES: usize = 8 << 20;
/// A tail also stops when this much is unread in all the partitions of one `Reading` together.
const MAX_TOTAL_UNREAD_BYTES: usize = 32 << 20;
/// A tail also stops, and its records are discarded, when one of them has been unread for this long.
const MAX_UNREAD_TIME: Duration = Duration::from_secs(5);
/// A partition's records count as flowing if some were fetched, and some were read, within this time.
const FLOW_TIME: Duration = Duration::from_millis(500);

/// Names a partition as librdkafka does. Unlike a [`PartitionId`], it does not tell a topic from an earlier one of the
/// same name.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PartitionName {
    pub topic: Arc<str>,
    pub index: u32,
}

impl PartitionName {
    pub fn of(partition: &PartitionId) -> Self {
        Self { topic: partition.stream.clone(), index: partition.index }
    }
}

/// A `Partition` is the state that the reads, the appends and the tail of one partition share.
pub struct Partition {
    pub id: PartitionId,
    pub state: Mutex<PartitionState>,
    /// This wakes the reads that wait for the tail, each time that the tail has moved.
    pub tail_moved: Notify,
}

#[derive(Default)]
pub struct PartitionState {
    /// These are the latest known bounds. A reader of committed records is known to be able to reach their end.
    pub bounds: Bounds,
    /// A broker last gave both the start and the end at this time.
    pub bounds_measured_at: Option<Instant>,
    /// A broker last gave the end at this time, with or without the start.
    pub end_measured_at: Option<Instant>,
    /// This is the greatest high watermark that a fetch has reported. Open transactions may hold back some of the
    /// records before it.
    pub written_end: Offset,
    /// This is the offset after the last record that this process has appended.
    pub appended_end: Offset,
    /// A fetch last brought records, or a gap, at this time.
    pub fetched_at: Option<Instant>,
    /// A caller last read the partition at this time. An empty read at the tail does not count.
    pub read_at: Option<Instant>,
    /// A read of the partition's backlog last needed a fetch with a long wait at this time.
    pub slow_read_at: Option<Instant>,
    pub expiring_before: Option<ExpiringBefore>,
    pub watchers: Vec<Weak<dyn Watcher>>,
    pub tail: Option<Tail>,
    /// If this is true, a tail is to start at the next end that is measured.
    pub wants_tail: bool,
    /// These are the tail's fetches that no one has read yet, oldest first.
    unread: VecDeque<UnreadFetch>,
    unread_bytes: usize,
}

/// Caches the offset before which a partition's records are near their limit of age.
#[derive(Clone, Copy)]
pub struct ExpiringBefore {
    pub offset: Offset,
    pub asked_at: Instant,
}

/// A tail is a task that fetches a partition's new records as they are written, for as long as someone reads them.
pub struct Tail {
    /// The tail's next fetch starts at this offset.
    pub next: Offset,
    pub task: AbortOnDropHandle<()>,
}

/// Holds one of a tail's fetches until it is read.
struct UnreadFetch {
    /// The fetch started at this offset.
    from: Offset,
    fetch: Fetch,
    fetched_at: Instant,
    bytes: usize,
    /// This counts the unread bytes of all partitions. It includes `bytes` until this fetch is dropped.
    total_unread_bytes: Arc<AtomicUsize>,
}

impl Drop for UnreadFetch {
    fn drop(&mut self) {
        self.total_unread_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

fn is_within_flow_time(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < FLOW_TIME)
}

impl PartitionState {
    /// Returns true if records are being fetched and read, so that the fetches keep the bounds up to date.
    pub fn is_flowing(&self) -> bool {
        is_within_flow_time(self.fetched_at) && is_within_flow_time(self.read_at)
    }

    /// Returns the latest known end and when it was learnt, or `None` if nothing has been fetched or measured.
    ///
    /// If a fetch is newer than the last measurement, its high watermark counts, though that may include records of an
    /// open transaction.
    pub fn known_end(&self) -> Option<(Offset, Instant)> {
        let learnt_at = self.fetched_at.max(self.end_measured_at)?;
        let is_fetch_newer = self.fetched_at > self.end_measured_at;
        let end = if is_fetch_newer { self.bounds.end.max(self.written_end) } else { self.bounds.end };
        Some((end, learnt_at))
    }

    pub fn is_watched(&self) -> bool {
        self.watchers.iter().any(|watcher| watcher.strong_count() > 0)
    }

    /// Moves each of the known bounds forward to the given one, but never back. Tells the watchers if the end has
    /// moved.
    pub fn advance_bounds(&mut self, Bounds { start, end }: Bounds) {
        let has_end_moved = end > self.bounds.end;
        self.bounds = Bounds { start: start.max(self.bounds.start), end: end.max(self.bounds.end) };
        if has_end_moved {
            self.tell_watchers();
        }
    }

    /// Forgets everything except the watchers, stops any tail, and asks for a new one. This is for a partition whose
    /// end has gone back, so that what was known of it no longer holds.
    pub fn reset(&mut self) {
        let watchers = std::mem::take(&mut self.watchers);
        *self = Self { watchers, wants_tail: true, ..Self::default() };
    }

    /// Tells every watcher where the partition now ends.
    pub fn tell_watchers(&self) {
        for watcher in self.watchers.iter().filter_map(Weak::upgrade) {
            watcher.moved(self.bounds.end);
        }
    }

    /// Takes in what a fetch has shown: that a reader can reach the offset `next`, and the broker's watermarks.
    pub fn note_fetch(&mut self, next: Offset, watermarks: Watermarks) {
        self.written_end = self.written_end.max(watermarks.high);
        self.fetched_at = Some(Instant::now());
        self.advance_bounds(Bounds { start: watermarks.start.min(next), end: next });
    }

    /// Keeps a tail's fetch, which started at the offset `from`, until it is read.
    ///
    /// Returns true if there is room for more. If there is not, the tail must stop.
    pub fn keep_unread(&mut self, from: Offset, fetch: Fetch, total_unread_bytes: &Arc<AtomicUsize>) -> bool {
        let bytes = size_of::<UnreadFetch>() + fetch.chunks.iter().map(Chunk::size).sum::<usize>();
        let total_before = total_unread_bytes.fetch_add(bytes, Relaxed);
        self.unread_bytes += bytes;
        self.unread.push_back(UnreadFetch {
            from,
            fetch,
            fetched_at: Instant::now(),
            bytes,
            total_unread_bytes: total_unread_bytes.clone(),
        });
        self.unread_bytes < MAX_UNREAD_BYTES && total_before + bytes < MAX_TOTAL_UNREAD_BYTES
    }

    /// Takes about `max_bytes` of the tail's unread records from the offset `from` on, and discards any before those.
    ///
    /// Returns `None` if the unread records do not include `from`.
    pub fn take_unread(&mut self, from: Offset, max_bytes: usize) -> Option<Fetch> {
        let mut found = Fetch { chunks: Vec::new(), next: from };
        let mut bytes = 0;
        while bytes < max_bytes {
            let Some(oldest) = self.unread.front() else { break };
            if oldest.from > found.next {
                break;
            }
            let Some(added_bytes) = found.join(&oldest.fetch) else { break };
            bytes += added_bytes;
            self.unread_bytes -= oldest.bytes;
            self.unread.pop_front();
        }
        (found.next > from).then_some(found)
    }

    /// Aborts the tail's task. The records that it has fetched can still be read.
    pub fn stop_tail(&mut self) {
        self.tail = None;
        self.fetched_at = None;
    }

    /// Stops the tail and discards its records, if some have been unread for too long or if no one watches any more.
    pub fn stop_tail_if_unused(&mut self) {
        let is_stale = self.unread.front().is_some_and(|oldest| oldest.fetched_at.elapsed() > MAX_UNREAD_TIME);
        let has_unwatched_tail = self.tail.is_some() && !self.is_watched();
        if is_stale || has_unwatched_tail {
            self.stop_tail();
            self.unread = VecDeque::new();
            self.unread_bytes = 0;
        }
    }
}
