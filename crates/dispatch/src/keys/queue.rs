//! One key's records in memory. Their bodies lie end to end, so a record takes no allocation of its own.

use std::collections::VecDeque;

use weirgate_log::RecordRef;

use super::KeyId;
use crate::parcel::{Parcel, RECORD_OVERHEAD};

/// Spare memory below this is not worth giving back.
const SPARE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Queued {
    pub offset: u64,
    pub timestamp: i64,
    pub len: usize,
}

impl Queued {
    pub fn of(record: RecordRef<'_>) -> Self {
        Self { offset: record.offset, timestamp: record.timestamp, len: record.body.0.len() }
    }
}

#[derive(Default)]
pub struct Queue {
    /// The first `out` of these are granted, and have given up their bodies.
    records: VecDeque<Queued>,
    out: usize,
    /// The others' bodies are from `start` on.
    bodies: Vec<u8>,
    start: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn out(&self) -> usize {
        self.out
    }

    /// The cost of the records that are not out.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bodies.len() - self.start + (self.records.len() - self.out) * RECORD_OVERHEAD
    }

    pub fn first(&self) -> Option<u64> {
        self.records.front().map(|record| record.offset)
    }

    pub fn offsets_out(&self) -> impl Iterator<Item = u64> {
        self.records.range(..self.out).map(|record| record.offset)
    }

    #[inline]
    pub fn push(&mut self, record: RecordRef<'_>) {
        if self.start > self.bodies.len() / 2 {
            self.bodies.drain(..std::mem::take(&mut self.start));
        }
        self.bodies.extend_from_slice(record.body.0);
        self.records.push_back(Queued::of(record));
    }

    /// For a record that is granted, and was never queued here.
    pub fn push_out(&mut self, offset: u64) {
        self.records.insert(self.out, Queued { offset, timestamp: 0, len: 0 });
        self.out += 1;
    }

    /// Moves the first record into `parcel`, and more while `goes_on`, as [`super::Keys::take_run`] says.
    #[inline]
    pub fn grant(&mut self, id: KeyId, parcel: &mut Parcel, goes_on: impl Fn(&Parcel, usize, [u64; 2]) -> bool) {
        while let Some(&record) = self.records.get(self.out) {
            parcel.push_keyed(id, record, &self.bodies[self.start..][..record.len]);
            self.start += record.len;
            self.out += 1;
            if !self.records.get(self.out).is_some_and(|next| goes_on(parcel, self.out, [record.offset, next.offset])) {
                break;
            }
        }
        self.give_back_memory();
    }

    /// Takes off the front those records that are out and that `acks` starts with, and gives their number.
    #[inline]
    pub fn ack(&mut self, acks: &[u64]) -> usize {
        let count = self.offsets_out().zip(acks).take_while(|(offset, ack)| offset == *ack).count();
        self.records.drain(..count);
        self.out -= count;
        count
    }

    /// How many records, with those that are out, cost no more than `bytes`.
    pub fn count_within(&self, mut bytes: usize) -> usize {
        let fits =
            |record: &&Queued| bytes.checked_sub(record.len + RECORD_OVERHEAD).map(|left| bytes = left).is_some();
        self.out + self.records.range(self.out..).take_while(fits).count()
    }

    /// Drops all but the first `kept` records, and gives their offsets.
    pub fn cut(&mut self, kept: usize) -> Vec<u64> {
        let dropped = self.records.drain(kept..).map(|record| record.offset).collect();
        self.out = self.out.min(kept);
        self.bodies.truncate(self.start + self.records.range(self.out..).map(|record| record.len).sum::<usize>());
        self.give_back_memory();
        dropped
    }

    /// Keeps the memory that is used within a few times what [`Self::bytes`] says.
    #[inline]
    fn give_back_memory(&mut self) {
        if self.bodies.capacity() > 4 * (self.bodies.len() - self.start) + SPARE_BYTES {
            self.bodies = self.bodies[std::mem::take(&mut self.start)..].to_vec();
        }
        if self.records.capacity() > 4 * self.records.len() + SPARE_BYTES / size_of::<Queued>() {
            self.records.shrink_to(2 * self.records.len());
        }
    }
}
