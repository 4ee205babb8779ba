//! One key's records in memory.

use std::collections::VecDeque;

use weirgate_record::RecordRef;

use super::arena::{ArenaAddress, RecordArena};
use crate::KeyId;
use crate::grant_batch::{GrantBatch, RECORD_OVERHEAD};

/// Room for so many records is not worth giving back.
const SPARE_RECORDS: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Queued {
    offset: u64,
    address: ArenaAddress,
}

#[derive(Default)]
pub struct Queue {
    /// The first `out` of these are granted, and have left the shelf.
    records: VecDeque<Queued>,
    out: usize,
    bytes: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn out(&self) -> usize {
        self.out
    }

    /// The cost of the records that are not out.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn first(&self) -> Option<u64> {
        self.records.front().map(|record| record.offset)
    }

    pub fn offsets_out(&self) -> impl Iterator<Item = u64> {
        self.records.range(..self.out).map(|record| record.offset)
    }

    #[inline]
    pub fn push(&mut self, arena: &mut RecordArena, record: RecordRef<'_>) {
        self.records.push_back(Queued { offset: record.offset, address: arena.put(record.timestamp, record.body) });
        self.bytes += record.body.0.len() + RECORD_OVERHEAD;
    }

    /// For a record that is granted, and was never queued here.
    pub fn push_out(&mut self, offset: u64) {
        self.records.insert(self.out, Queued { offset, address: ArenaAddress::default() });
        self.out += 1;
    }

    /// Moves the first record into `batch`, and more while `goes_on`, as [`super::Keys::take_run`] says.
    #[inline]
    pub fn grant(
        &mut self,
        (id, arena): (KeyId, &mut RecordArena),
        batch: &mut GrantBatch,
        goes_on: impl Fn(&GrantBatch, usize, [u64; 2]) -> bool,
    ) {
        arena.warm(self.records.range(self.out..).take(SPARE_RECORDS).map(|record| record.address));
        while let Some(&Queued { offset, address }) = self.records.get(self.out) {
            batch.push_keyed(id, arena.get(offset, address));
            self.bytes -= arena.remove(address) + RECORD_OVERHEAD;
            self.out += 1;
            if !self.records.get(self.out).is_some_and(|next| goes_on(batch, self.out, [offset, next.offset])) {
                break;
            }
        }
    }

    /// Takes off the front those records that are out and that `acks` starts with, and gives their number.
    #[inline]
    pub fn ack(&mut self, acks: &[u64]) -> usize {
        let count = self.offsets_out().zip(acks).take_while(|(offset, ack)| offset == *ack).count();
        self.records.drain(..count);
        self.out -= count;
        self.give_back_memory();
        count
    }

    /// How many records, with those that are out, cost no more than `bytes`.
    pub fn count_within(&self, arena: &RecordArena, mut bytes: usize) -> usize {
        let cost = |record: &Queued| arena.get(record.offset, record.address).body.0.len() + RECORD_OVERHEAD;
        let fits = |record: &&Queued| bytes.checked_sub(cost(record)).map(|left| bytes = left).is_some();
        self.out + self.records.range(self.out..).take_while(fits).count()
    }

    /// Drops all but the first `kept` records, and gives their offsets.
    pub fn cut(&mut self, arena: &mut RecordArena, kept: usize) -> Vec<u64> {
        for record in self.records.range(kept.max(self.out)..) {
            self.bytes -= arena.remove(record.address) + RECORD_OVERHEAD;
        }
        let dropped = self.records.drain(kept..).map(|record| record.offset).collect();
        self.out = self.out.min(kept);
        self.give_back_memory();
        dropped
    }

    pub fn move_bodies(&mut self, from: &RecordArena, to: &mut RecordArena) {
        for record in self.records.range_mut(self.out..) {
            let RecordRef { timestamp, body, .. } = from.get(record.offset, record.address);
            record.address = to.put(timestamp, body);
        }
    }

    #[inline]
    fn give_back_memory(&mut self) {
        if self.records.capacity() > 4 * self.records.len() + SPARE_RECORDS {
            self.records.shrink_to(2 * self.records.len());
        }
    }
}
