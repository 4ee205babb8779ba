//! What is known of one partition, and the records at its end that no one has read yet.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use weirgate_log::{Bounds, Fetch, PartitionId, Watcher};
use weirgate_record::Chunk;

/// A tail stops when this much of it, or of all tails, is unread; or when some has been for this long.
const UNREAD_BYTES: [usize; 2] = [8 << 20, 32 << 20];
const UNREAD_FOR: Duration = Duration::from_secs(5);
/// Records flow if some were both fetched and read within this.
const FLOW_TIME: Duration = Duration::from_millis(500);

pub struct Partition {
    pub id: PartitionId,
    pub state: Mutex<State>,
    /// Notified when the tail has moved.
    pub news: Notify,
}

#[derive(Default)]
pub struct State {
    /// A reader of committed records is known to be able to reach the end.
    pub bounds: Bounds,
    /// When both bounds were last asked for, and when the end was.
    pub measured_at: Option<Instant>,
    pub end_at: Option<Instant>,
    /// The end of all that is written, which open transactions may hold back.
    pub written: u64,
    /// The end of what this process has written.
    pub appended: u64,
    pub fetched_at: Option<Instant>,
    pub read_at: Option<Instant>,
    /// When a read of its backlog last needed a long wait.
    pub slow_at: Option<Instant>,
    /// The offset before which records are near their age limit, and when that was asked.
    pub expiring: Option<(u64, Instant)>,
    pub watchers: Vec<Weak<dyn Watcher>>,
    pub tail: Option<Tail>,
    /// Whether a tail is to start at the next end that is measured.
    pub wants_tail: bool,
    unread: VecDeque<Unread>,
    unread_bytes: usize,
}

/// A feed that follows the end, for as long as someone reads what it brings.
pub struct Tail {
    pub next: u64,
    pub task: AbortOnDropHandle<()>,
}

struct Unread {
    from: u64,
    fetch: Fetch,
    since: Instant,
    bytes: usize,
    of_all: Arc<AtomicUsize>,
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.of_all.fetch_sub(self.bytes, Relaxed);
    }
}

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < FLOW_TIME)
}

impl State {
    pub fn is_flowing(&self) -> bool {
        is_recent(self.fetched_at) && is_recent(self.read_at)
    }

    pub fn known_end(&self) -> Option<(u64, Instant)> {
        let unseen = if self.fetched_at > self.end_at { self.written } else { 0 };
        Some((self.bounds.end.max(unseen), self.fetched_at.max(self.end_at)?))
    }

    pub fn is_watched(&self) -> bool {
        self.watchers.iter().any(|watcher| watcher.strong_count() > 0)
    }

    pub fn reach(&mut self, Bounds { start, end }: Bounds) {
        let has_moved = end > self.bounds.end;
        self.bounds = Bounds { start: start.max(self.bounds.start), end: end.max(self.bounds.end) };
        if has_moved {
            self.tell_watchers();
        }
    }

    pub fn tell_watchers(&self) {
        self.watchers.iter().filter_map(Weak::upgrade).for_each(|watcher| watcher.moved(self.bounds.end));
    }

    pub fn note_fetch(&mut self, next: u64, (start, high_watermark): (u64, u64)) {
        (self.written, self.fetched_at) = (self.written.max(high_watermark), Some(Instant::now()));
        self.reach(Bounds { start: start.min(next), end: next });
    }

    /// False if the tail must stop.
    pub fn keep(&mut self, from: u64, fetch: Fetch, of_all: &Arc<AtomicUsize>) -> bool {
        let bytes = size_of::<Unread>() + fetch.chunks.iter().map(Chunk::size).sum::<usize>();
        let all = of_all.fetch_add(bytes, Relaxed) + bytes;
        self.unread_bytes += bytes;
        self.unread.push_back(Unread { from, fetch, since: Instant::now(), bytes, of_all: of_all.clone() });
        self.unread_bytes < UNREAD_BYTES[0] && all < UNREAD_BYTES[1]
    }

    pub fn take_unread(&mut self, from: u64, max_bytes: usize) -> Option<Fetch> {
        let (mut found, mut bytes) = (Fetch { chunks: Vec::new(), next: from }, 0);
        while bytes < max_bytes
            && let Some(unread) = self.unread.front().filter(|unread| unread.from <= found.next)
            && let Some(added) = found.join(&unread.fetch)
        {
            bytes += added;
            self.unread_bytes -= unread.bytes;
            self.unread.pop_front();
        }
        (found.next > from).then_some(found)
    }

    pub fn stop_tail(&mut self) {
        (self.tail, self.fetched_at) = (None, None);
    }

    pub fn stop_tail_if_unused(&mut self) {
        let is_stale = self.unread.front().is_some_and(|unread| unread.since.elapsed() > UNREAD_FOR);
        if is_stale || !self.is_watched() && self.tail.is_some() {
            self.stop_tail();
            (self.unread, self.unread_bytes) = Default::default();
        }
    }
}
