//! Keeps one key's records that are out with a seat or queued in memory, in the order in which they run.

use std::collections::VecDeque;

use weirgate_ids::Offset;
use weirgate_record::RecordRef;

use super::arena::{ArenaAddress, RecordArena};
use crate::KeyId;
use crate::grant_batch::{GrantBatch, RECORD_OVERHEAD};

/// Room for this many records is not worth giving back.
const SPARE_RECORDS: usize = 16;
/// At the start of a run, this many of the key's records are prefetched.
const PREFETCHED_RECORDS: usize = 16;

#[derive(Clone, Copy, Debug)]
struct QueuedRecord {
    offset: Offset,
    /// Where the record's body is. It has no meaning once the record is out.
    address: ArenaAddress,
}

/// Describes the step from one record of a run to the next, for the decision whether the run may take it.
#[derive(Clone, Copy)]
pub struct RunStep {
    /// How many records the run has so far.
    pub length: usize,
    /// The offset of the run's last record so far.
    pub last: Offset,
    /// The offset of the record that would come next.
    pub next: Offset,
}

#[derive(Default)]
pub struct Queue {
    records: VecDeque<QueuedRecord>,
    /// This many records at the front are out with a seat. Their bodies have left the arena.
    out_count: usize,
    /// The memory that the other records take.
    bytes: usize,
}

impl Queue {
    /// Returns the number of records, including those that are out.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Returns the number of records that are out with a seat.
    pub fn out_count(&self) -> usize {
        self.out_count
    }

    /// Returns the memory that the records take. Those that are out take none.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn first(&self) -> Option<Offset> {
        self.records.front().map(|record| record.offset)
    }

    pub fn offsets_out(&self) -> impl Iterator<Item = Offset> {
        self.records.range(..self.out_count).map(|record| record.offset)
    }

    /// Adds a record at the back, and copies its body into `arena`.
    #[inline]
    pub fn push(&mut self, arena: &mut RecordArena, record: RecordRef<'_>) {
        let address = arena.put(record.timestamp, record.body);
        self.records.push_back(QueuedRecord { offset: record.offset, address });
        self.bytes += record.body.0.len() + RECORD_OVERHEAD;
    }

    /// Adds a record that is out and was never queued here, because it was redriven or an earlier owner granted it. It
    /// goes behind the other records that are out.
    pub fn push_out(&mut self, offset: Offset) {
        self.records.insert(self.out_count, QueuedRecord { offset, address: ArenaAddress::default() });
        self.out_count += 1;
    }

    /// Moves the first queued record into `batch`, and then more for as long as `may_continue` returns true. `id` is
    /// the queue's key.
    #[inline]
    pub fn grant(
        &mut self,
        id: KeyId,
        arena: &mut RecordArena,
        batch: &mut GrantBatch,
        may_continue: impl Fn(&GrantBatch, RunStep) -> bool,
    ) {
        arena.prefetch(self.records.range(self.out_count..).take(PREFETCHED_RECORDS).map(|record| record.address));
        while let Some(&QueuedRecord { offset, address }) = self.records.get(self.out_count) {
            batch.push_keyed(id, arena.get(offset, address));
            let body_len = arena.remove(address);
            self.bytes -= body_len + RECORD_OVERHEAD;
            self.out_count += 1;

            let Some(next) = self.records.get(self.out_count) else { break };
            if !may_continue(batch, RunStep { length: self.out_count, last: offset, next: next.offset }) {
                break;
            }
        }
    }

    /// Removes from the front those records that are out and that `acks` starts with. Returns how many it removed.
    #[inline]
    pub fn ack(&mut self, acks: &[Offset]) -> usize {
        let count = self.offsets_out().zip(acks).take_while(|(offset, ack)| offset == *ack).count();
        self.records.drain(..count);
        self.out_count -= count;
        self.shrink_if_sparse();
        count
    }

    /// Returns how many records from the front fit in `max_bytes`. That includes all that are out, which take no room.
    pub fn count_within(&self, arena: &RecordArena, max_bytes: usize) -> usize {
        let mut bytes = 0;
        for (queued_count, record) in self.records.range(self.out_count..).enumerate() {
            bytes += arena.body_len(record.address) + RECORD_OVERHEAD;
            if bytes > max_bytes {
                return self.out_count + queued_count;
            }
        }
        self.records.len()
    }

    /// Drops all but the first `kept` records, even ones that are out. Returns the offsets of the dropped records.
    pub fn truncate(&mut self, arena: &mut RecordArena, kept: usize) -> Vec<Offset> {
        for record in self.records.range(kept.max(self.out_count)..) {
            let body_len = arena.remove(record.address);
            self.bytes -= body_len + RECORD_OVERHEAD;
        }
        let dropped = self.records.drain(kept..).map(|record| record.offset).collect();
        self.out_count = self.out_count.min(kept);
        self.shrink_if_sparse();
        dropped
    }

    /// Copies the bodies of the queued records from one arena to another, and updates their addresses.
    pub fn move_bodies(&mut self, from: &RecordArena, to: &mut RecordArena) {
        for record in self.records.range_mut(self.out_count..) {
            let RecordRef { timestamp, body, .. } = from.get(record.offset, record.address);
            record.address = to.put(timestamp, body);
        }
    }

    /// Gives memory back once less than about a quarter of it is in use.
    #[inline]
    fn shrink_if_sparse(&mut self) {
        if self.records.capacity() > 4 * self.records.len() + SPARE_RECORDS {
            self.records.shrink_to(2 * self.records.len());
        }
    }
}
