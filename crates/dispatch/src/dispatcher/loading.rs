//! Takes in the records that a scan or a sweep has read, and queues or parks each of them.

use weirgate_api::{NO_KEY_ID, Order, limits};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Fetch};
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::action::IoKind;
use crate::keys::{ParkedByScan, Sweep, key_id};
use crate::offsets::{self, Offsets};
use crate::{Budget, IoFailure, IoToken, KeyId, Millis};

/// Returns the [`crate::key_hash`] of the bytes by which a record's key is compared. For one record of one group, it
/// must always return the same.
type HashKey<'a> = &'a mut dyn FnMut(RecordRef<'_>) -> u64;

/// What one sweep is looking for, and what it has found so far.
struct SweepSearch {
    /// The parked offsets within the sweep's read.
    parked: Offsets,
    /// The offsets within the read of unordered records that must be read again.
    unread: Offsets,
    /// The offsets of either set at which the log still has a record.
    present: Vec<Offset>,
    /// The parked records that their keys have taken.
    queued: Vec<Offset>,
}

impl Dispatcher {
    /// Takes the result of an [`crate::Action::Read`].
    pub fn handle_read(
        &mut self,
        now: Millis,
        token: IoToken,
        result: Result<Fetch, Error>,
        budget: Budget,
        hash_key: HashKey<'_>,
    ) {
        if !self.work.io.is_current(token) {
            return;
        }
        // A read outside the partition's bounds tells of those bounds, and is no failure.
        let failure = match &result {
            Ok(_) | Err(Error::Trimmed { .. } | Error::PastEnd { .. }) => None,
            Err(error) => Some(IoFailure::from(error)),
        };
        self.work.io.finish(now, token.kind, failure);
        match result {
            Ok(fetch) => {
                let oversized = fetch.records_larger_than(limits::SENT_RECORD_BYTES);
                self.work.oversized.extend(oversized.map(|record| record.offset));
                if token.kind == IoKind::Scan {
                    self.load_scan(&fetch, budget, hash_key);
                } else {
                    self.load_sweep(&fetch, budget, hash_key);
                }
            }
            Err(Error::Trimmed { start, .. }) => self.handle_bounds(Bounds { start, end: start }),
            Err(Error::PastEnd { end, .. }) => self.state.head.shrunk_to = Some(end),
            Err(_) => {}
        }
    }

    /// Takes the news that the records of an [`crate::Action::Read`] cannot be taken in for now.
    pub fn handle_read_failure(&mut self, now: Millis, token: IoToken, failure: IoFailure) {
        if self.work.io.is_current(token) {
            self.work.io.finish(now, token.kind, Some(failure));
        }
    }

    /// Returns the key under which a record is ordered, or [`NO_KEY_ID`] if it is unordered.
    #[inline]
    fn key_of(&self, record: RecordRef<'_>, hash_key: HashKey<'_>) -> KeyId {
        key_id(self.settings.order, || hash_key(record))
    }

    /// Takes in records for the first time, until the memory is full. The rest of the fetch is left for a later scan.
    fn load_scan(&mut self, fetch: &Fetch, budget: Budget, hash_key: HashKey<'_>) {
        self.handle_bounds(Bounds { start: 0, end: fetch.next });
        let bytes_before = self.buffered_bytes();
        let mut present = Offsets::new();
        let mut parked = ParkedByScan::default();
        let mut reached = fetch.next;
        for chunk in &fetch.chunks {
            if chunk.has_gaps() {
                present.extend(chunk.records().map(|record| record.offset));
            } else {
                present.insert_range(chunk.base()..chunk.end());
            }
            let stopped_at = self.scan_chunk(chunk, budget, &mut parked, hash_key);
            if stopped_at < chunk.end() || self.buffered_bytes() >= budget.records {
                reached = stopped_at;
                break;
            }
        }
        self.work.last_scan_only_parked = self.buffered_bytes() == bytes_before;
        self.work.keys.end_scan(&mut self.state, parked);
        // An offset with no record, as compaction or a transaction leaves, is finished at once.
        let passed = self.work.scan.advance_to(reached);
        let gaps = passed - present;
        if !gaps.is_empty() {
            self.finish(&gaps);
        }
    }

    /// Takes in those records of a chunk that the scan has yet to read. Returns the first offset that it has not looked
    /// at, which is the chunk's end unless the memory became full.
    fn scan_chunk(
        &mut self,
        chunk: &Chunk,
        budget: Budget,
        parked: &mut ParkedByScan,
        hash_key: HashKey<'_>,
    ) -> Offset {
        let mut unordered = Vec::new();
        let mut reached = chunk.end();
        if self.settings.order == Order::None && !chunk.has_gaps() {
            // No key is needed and every offset has a record, so nothing has to be decoded.
            unordered.extend((chunk.base()..chunk.end()).filter(|offset| self.work.scan.wants(*offset)));
        } else {
            for record in chunk.records() {
                if self.work.scan.wants(record.offset) {
                    match self.key_of(record, hash_key) {
                        NO_KEY_ID => unordered.push(record.offset),
                        key => self.work.keys.queue_or_park(&self.state, parked, key, record),
                    }
                }
                // A chunk can begin before the scan's position. Stopping before that would make no progress.
                if self.buffered_bytes() >= budget.records && record.offset >= self.work.scan.position() {
                    reached = record.offset + 1;
                    break;
                }
            }
        }
        self.work.unordered.load(chunk, unordered);
        reached
    }

    /// Takes in the records of a fetch that were parked or given back, until the memory for a sweep is full.
    fn load_sweep(&mut self, fetch: &Fetch, budget: Budget, hash_key: HashKey<'_>) {
        let from = self.work.io.sweep_from;
        // Parked records beyond the scan's position must wait, because the scan may yet find earlier ones of their key.
        let keyed_end = fetch.next.min(self.work.scan.position()).max(from);
        let mut search = SweepSearch {
            parked: offsets::within(&self.state.parked, from..keyed_end),
            unread: offsets::within(&self.work.unordered.unread, from..fetch.next),
            present: Vec::new(),
            queued: Vec::new(),
        };
        let mut sweep = self.work.keys.begin_sweep(from..keyed_end, budget.records / 4);
        let mut reached = fetch.next;
        for chunk in &fetch.chunks {
            self.sweep_chunk(chunk, &mut sweep, &mut search, hash_key);
            if !self.has_room_to_sweep(budget) {
                reached = chunk.end();
                break;
            }
        }

        let SweepSearch { mut parked, mut unread, present, queued } = search;
        parked.remove_range(reached..);
        unread.remove_range(reached..);
        self.work.unordered.unread -= &unread;
        self.state.parked.remove(&offsets::from_unsorted(queued));
        // A record that the sweep passed and did not find has been removed by compaction, so it is finished.
        let compacted = (parked | unread) - offsets::from_unsorted(present);
        if !compacted.is_empty() {
            self.finish_without_running(&compacted);
        }
        self.work.keys.end_sweep(&mut self.state, sweep, reached);
    }

    /// Takes in those records of a chunk that the sweep is looking for.
    fn sweep_chunk(&mut self, chunk: &Chunk, sweep: &mut Sweep, search: &mut SweepSearch, hash_key: HashKey<'_>) {
        let mut unordered = Vec::new();
        for record in chunk.records() {
            if search.unread.contains(record.offset) {
                search.present.push(record.offset);
                unordered.push(record.offset);
            } else if search.parked.contains(record.offset) {
                search.present.push(record.offset);
                let key = self.key_of(record, hash_key);
                // A parked record with no key has failed. It stays parked until it is released.
                if key == NO_KEY_ID {
                    continue;
                }
                let is_queued = self.work.keys.queue_parked(&mut self.state, sweep, key, record);
                if is_queued {
                    search.queued.push(record.offset);
                }
            }
        }
        self.work.unordered.load(chunk, unordered);
    }
}
