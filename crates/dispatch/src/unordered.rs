//! Records that are in no order: all of them under `order none`, and else those with no key.
//! They stay in their chunks, and are never decoded here.

use std::collections::{BTreeMap, VecDeque};

use weirgate_record::Chunk;

use crate::Ticket;
use crate::grant_batch::{GrantBatch, RECORD_OVERHEAD};
use crate::offsets::Offsets;

#[derive(Default)]
pub struct Unordered {
    /// Runnable records, by the first offset of each span.
    spans: BTreeMap<u64, Span>,
    ready: u64,
    bytes: usize,
    /// Runnable records that must be read again.
    pub unread: Offsets,
    /// These join `unread` when their ticket has counted.
    awaiting_commit: VecDeque<(Ticket, Offsets)>,
}

struct Span {
    chunk: Chunk,
    offsets: VecDeque<u64>,
}

impl Unordered {
    pub fn ready(&self) -> u64 {
        self.ready
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn first_ready(&self) -> Option<u64> {
        self.spans.keys().next().copied()
    }

    /// How many are ready, or will be once they are read again.
    pub fn runnable(&self) -> u64 {
        self.ready + self.unread.len() + self.awaiting_commit.iter().map(|(_, offsets)| offsets.len()).sum::<u64>()
    }

    pub fn oldest(&self) -> Option<u64> {
        let awaiting_commit = self.awaiting_commit.iter().filter_map(|(_, offsets)| offsets.min());
        awaiting_commit.chain(self.first_ready()).chain(self.unread.min()).min()
    }

    /// `offsets` must be in order.
    pub fn load(&mut self, chunk: &Chunk, offsets: Vec<u64>) {
        if !offsets.is_empty() {
            // A copy, since the chunk shares its memory with all else that was read with it.
            self.insert(Span { chunk: chunk.placed_at(chunk.base()), offsets: offsets.into() });
        }
    }

    fn insert(&mut self, span: Span) {
        if let Some(&first) = span.offsets.front() {
            self.ready += span.offsets.len() as u64;
            self.bytes += span.chunk.size() + RECORD_OVERHEAD;
            self.spans.insert(first, span);
        }
    }

    fn remove(&mut self, first: u64) -> Option<Span> {
        let span = self.spans.remove(&first)?;
        self.ready -= span.offsets.len() as u64;
        self.bytes -= span.chunk.size() + RECORD_OVERHEAD;
        Some(span)
    }

    /// Takes the oldest records that lie in one chunk and before `before`: at least one, and then within the limits.
    pub fn take(&mut self, before: u64, max_records: u64, max_bytes: usize, batch: &mut GrantBatch) {
        let Some(mut span) = self.first_ready().and_then(|first| self.remove(first)) else { return };
        let fitting = (max_bytes / record_cost(&span.chunk)).min(max_records as usize);
        let count = span.offsets.partition_point(|offset| *offset < before).min(fitting).max(1);
        pack(&span.chunk, span.offsets.drain(..count), batch);
        self.insert(span);
    }

    pub fn take_one(&mut self, offset: u64, batch: &mut GrantBatch) {
        let first = self.spans.iter().find(|(_, span)| span.offsets.contains(&offset)).map(|(first, _)| *first);
        let Some(mut span) = first.and_then(|first| self.remove(first)) else { return };
        span.offsets.retain(|other| *other != offset);
        pack(&span.chunk, [offset].into_iter(), batch);
        self.insert(span);
    }

    pub fn put_back(&mut self, offsets: &Offsets, ticket: Ticket) {
        match self.awaiting_commit.back_mut() {
            Some((last, awaiting_commit)) if *last == ticket => *awaiting_commit |= offsets,
            _ if offsets.is_empty() => {}
            _ => self.awaiting_commit.push_back((ticket, offsets.clone())),
        }
    }

    pub fn handle_committed(&mut self, committed: Ticket) {
        while let Some((_, offsets)) = self.awaiting_commit.pop_front_if(|(ticket, _)| *ticket <= committed) {
            self.unread |= offsets;
        }
    }

    /// A reader turns out to have these already.
    pub fn forget(&mut self, offsets: &Offsets) {
        self.unread -= offsets;
        self.awaiting_commit.iter_mut().for_each(|(_, awaiting_commit)| *awaiting_commit -= offsets);
    }
}

/// The mean, since no record is decoded.
fn record_cost(chunk: &Chunk) -> usize {
    chunk.size() / chunk.span() as usize + RECORD_OVERHEAD
}

fn pack(chunk: &Chunk, offsets: impl ExactSizeIterator<Item = u64>, batch: &mut GrantBatch) {
    batch.runs += offsets.len() as u64;
    batch.records += offsets.len() as u64;
    batch.bytes += offsets.len() * record_cost(chunk);
    match batch.unordered.last_mut() {
        // The same memory is the same span, so these follow in order.
        Some((last, packed)) if last.bytes().as_ptr() == chunk.bytes().as_ptr() => packed.extend(offsets),
        _ => batch.unordered.push((chunk.clone(), offsets.collect())),
    }
}
