//! Holds the runnable records that are in no order: all records under `order none`, and keyless ones under `order key`.
//!
//! They need no queue for each key, so they stay in their chunks and are never decoded here.

use std::collections::{BTreeMap, VecDeque};

use weirgate_ids::Offset;
use weirgate_record::Chunk;

use crate::grant_batch::{GrantBatch, GrantedChunk, RECORD_OVERHEAD};
use crate::offsets::Offsets;
use crate::{AwaitingCommit, Ticket};

/// The unordered records that wait for a reader.
///
/// A record that comes back from a seat goes through `awaiting_commit`, then `unread`, and then into a span again.
#[derive(Default)]
pub struct Unordered {
    /// The records that are in memory and ready to be granted, by the first offset of each span.
    spans: BTreeMap<Offset, Span>,
    /// How many records the spans have in all.
    ready_count: u64,
    /// The memory that the spans take.
    bytes: usize,
    /// Runnable records that a sweep must read again.
    pub unread: Offsets,
    /// Records that were given back or released. They join `unread` once that is committed.
    awaiting_commit: VecDeque<AwaitingCommit<Offsets>>,
}

/// A chunk, with those of its records that are ready to be granted.
struct Span {
    chunk: Chunk,
    /// The ready offsets, in ascending order.
    offsets: VecDeque<Offset>,
}

impl Unordered {
    /// Returns how many records are in memory and could be granted now.
    pub fn ready_count(&self) -> u64 {
        self.ready_count
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the oldest record that could be granted now.
    pub fn first_ready(&self) -> Option<Offset> {
        self.spans.keys().next().copied()
    }

    /// Returns how many records are ready, or will be once they are read again.
    pub fn runnable_count(&self) -> u64 {
        let awaiting_commit: u64 = self.awaiting_commit.iter().map(|entry| entry.item.len()).sum();
        self.ready_count + self.unread.len() + awaiting_commit
    }

    /// Returns the oldest record that is ready, or will be once it is read again.
    pub fn oldest(&self) -> Option<Offset> {
        let awaiting_commit = self.awaiting_commit.iter().filter_map(|entry| entry.item.min());
        awaiting_commit.chain(self.first_ready()).chain(self.unread.min()).min()
    }

    /// Makes the records of `chunk` at `offsets` ready. The offsets must be in ascending order.
    pub fn load(&mut self, chunk: &Chunk, offsets: Vec<Offset>) {
        if !offsets.is_empty() {
            // The chunk shares its memory with all else that was read with it. A copy lets that memory be freed.
            let copy = chunk.placed_at(chunk.base());
            self.insert(Span { chunk: copy, offsets: offsets.into() });
        }
    }

    /// Adds a span, or drops it if it has no offsets left.
    fn insert(&mut self, span: Span) {
        if let Some(&first) = span.offsets.front() {
            self.ready_count += span.offsets.len() as u64;
            self.bytes += span.chunk.size() + RECORD_OVERHEAD;
            self.spans.insert(first, span);
        }
    }

    fn remove(&mut self, first: Offset) -> Option<Span> {
        let span = self.spans.remove(&first)?;
        self.ready_count -= span.offsets.len() as u64;
        self.bytes -= span.chunk.size() + RECORD_OVERHEAD;
        Some(span)
    }

    /// Moves the oldest ready record into `batch`, whatever the limits. More records of the same chunk follow it, as
    /// long as they lie before the offset `before` and fit within `max_records` and `max_bytes`.
    pub fn take(&mut self, before: Offset, max_records: u64, max_bytes: usize, batch: &mut GrantBatch) {
        let Some(first) = self.first_ready() else { return };
        let Some(mut span) = self.remove(first) else { return };
        let fitting = (max_bytes / mean_record_bytes(&span.chunk)).min(max_records as usize);
        let old_enough = span.offsets.partition_point(|offset| *offset < before);
        let count = old_enough.min(fitting).max(1);
        add_to_batch(&span.chunk, span.offsets.drain(..count), batch);
        self.insert(span);
    }

    /// Drops one ready record from memory. Does nothing if the record is not ready.
    pub fn unload(&mut self, offset: Offset) {
        let Some((&first, _)) = self.spans.iter().find(|(_, span)| span.offsets.contains(&offset)) else { return };
        let Some(mut span) = self.remove(first) else { return };
        span.offsets.retain(|other| *other != offset);
        self.insert(span);
    }

    /// Has `offsets` read and granted again, once `ticket` is committed.
    pub fn put_back(&mut self, offsets: &Offsets, ticket: Ticket) {
        if let Some(last) = self.awaiting_commit.back_mut()
            && last.ticket == ticket
        {
            last.item |= offsets;
        } else if !offsets.is_empty() {
            self.awaiting_commit.push_back(AwaitingCommit { ticket, item: offsets.clone() });
        }
    }

    pub fn handle_committed(&mut self, committed: Ticket) {
        while let Some(entry) = self.awaiting_commit.pop_front_if(|entry| entry.ticket <= committed) {
            self.unread |= entry.item;
        }
    }

    /// Undoes [`Self::put_back`] for records that have not been read again yet, for example because a reader turns out
    /// to hold them already.
    pub fn cancel_put_back(&mut self, offsets: &Offsets) {
        self.unread -= offsets;
        for entry in &mut self.awaiting_commit {
            entry.item -= offsets;
        }
    }
}

/// Returns what one record of `chunk` costs in credit. It is the mean over the chunk, because no record is decoded.
fn mean_record_bytes(chunk: &Chunk) -> usize {
    chunk.size() / chunk.span() as usize + RECORD_OVERHEAD
}

fn add_to_batch(chunk: &Chunk, offsets: impl ExactSizeIterator<Item = Offset>, batch: &mut GrantBatch) {
    batch.runs += offsets.len() as u64;
    batch.records += offsets.len() as u64;
    batch.bytes += offsets.len() * mean_record_bytes(chunk);
    match batch.unordered.last_mut() {
        // Each span has its own copy of its chunk. So the same memory means the same span, whose offsets ascend.
        Some(last) if last.chunk.bytes().as_ptr() == chunk.bytes().as_ptr() => last.offsets.extend(offsets),
        _ => batch.unordered.push(GrantedChunk { chunk: chunk.clone(), offsets: offsets.collect() }),
    }
}
