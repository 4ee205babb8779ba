//! Models a partition in memory, which can lose records as a real one does, and carries out a dispatcher's I/O on it.

use std::ops::Range;

use weirgate_dispatch::{
    Action, Budget, DeadLetterResults, DeadLetterWrite, Dispatcher, IoFailure, Millis, Redrive, key_hash,
};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Fetch, PartitionId, StreamId};
use weirgate_record::{Chunk, ChunkBuilder};

/// Chunks are cut at multiples of this many offsets, so a read can start inside one.
const OFFSETS_PER_CHUNK: u64 = 3;
/// A fetch of redriven records returns no more than this many, so the dispatcher has to ask again for the rest.
const REDRIVES_PER_FETCH: usize = 3;

/// What the partition has at one offset. A record's value is always its offset, as text.
#[derive(Clone, PartialEq)]
pub enum OffsetContent {
    /// There is no record, as after compaction.
    Gap,
    Keyless,
    Keyed(String),
}

#[derive(Default)]
pub struct Stream {
    /// The content of each offset from 0 on, including those before `start`.
    pub contents: Vec<OffsetContent>,
    /// A read before this offset fails, as if retention had removed those records.
    pub start: Offset,
    /// How many offsets one read returns, before that is rounded up to whole chunks.
    pub offsets_per_read: u64,
    /// The original offset of each dead letter, in the order in which they were written.
    pub dead_letters: Vec<Offset>,
    /// While this is set, all reads and all writes of dead letters fail with it as their cause.
    pub failure: Option<String>,
    /// The records whose dead letters are refused.
    pub too_large: Vec<Offset>,
}

impl Stream {
    pub fn bounds(&self) -> Bounds {
        Bounds { start: self.start, end: self.contents.len() as u64 }
    }

    /// Returns false if the offset is a gap.
    pub fn has_record(&self, offset: Offset) -> bool {
        self.contents[offset as usize] != OffsetContent::Gap
    }

    /// Returns the key of the record at `offset`, or `None` if there is no record or it has no key.
    pub fn key(&self, offset: Offset) -> Option<&str> {
        match &self.contents[offset as usize] {
            OffsetContent::Keyed(key) => Some(key.as_str()),
            OffsetContent::Gap | OffsetContent::Keyless => None,
        }
    }

    /// Returns a chunk of the records at `offsets`, or `None` if they are all gaps.
    fn chunk(&self, offsets: Range<Offset>) -> Option<Chunk> {
        let mut builder = ChunkBuilder::default();
        for offset in offsets.clone() {
            if self.has_record(offset) {
                let value = offset.to_string();
                builder.push(0, self.key(offset).map(str::as_bytes), Some(value.as_bytes()), []);
            } else {
                builder.skip_offset();
            }
        }
        Some(builder.finish()?.placed_at(offsets.start))
    }

    fn read(&self, from: Offset) -> Result<Fetch, Error> {
        if let Some(cause) = &self.failure {
            return Err(Error::Io { action: "read", path: "log".into(), cause: cause.clone() });
        }
        let partition = PartitionId { stream: "s".into(), stream_id: StreamId(1), index: 0 };
        let Bounds { start, end } = self.bounds();
        if from < start {
            return Err(Error::Trimmed { partition, start });
        }
        if from > end {
            return Err(Error::PastEnd { partition, end });
        }
        let first_base = from / OFFSETS_PER_CHUNK * OFFSETS_PER_CHUNK;
        let next = (from + self.offsets_per_read).next_multiple_of(OFFSETS_PER_CHUNK).min(end);
        let bases = (first_base..next).step_by(OFFSETS_PER_CHUNK as usize);
        let chunks = bases.filter_map(|base| self.chunk(base..next.min(base + OFFSETS_PER_CHUNK))).collect();
        Ok(Fetch { chunks, next })
    }

    fn check_disk(&self) -> Result<(), IoFailure> {
        match &self.failure {
            Some(cause) => Err(IoFailure { cause: cause.clone(), may_pass: true }),
            None => Ok(()),
        }
    }

    fn write_dead_letters(&mut self, writes: &[DeadLetterWrite]) -> Result<DeadLetterResults, IoFailure> {
        self.check_disk()?;
        let mut results = DeadLetterResults::default();
        for DeadLetterWrite { offset, redrive, .. } in writes {
            if *offset < self.start && redrive.is_none() {
                results.gone.push(*offset);
            } else if self.too_large.contains(offset) {
                results.refused.push((*offset, "it is too large".into()));
            } else {
                results.written.push(*offset);
            }
        }
        self.dead_letters.extend(&results.written);
        Ok(results)
    }

    /// Returns every dead letter that was ever written, in the form that [`Dispatcher::redrive`] takes.
    pub fn dead_letters_to_redrive(&self) -> Vec<(Offset, Redrive)> {
        let redrive = |(offset, original): (Offset, &Offset)| {
            let key_hash = key_hash(self.key(*original).map(str::as_bytes));
            (*original, Redrive { stream: "dead".into(), partition: 0, offset, key_hash, redrive_id: 0 })
        };
        (0..).zip(&self.dead_letters).map(redrive).collect()
    }

    /// Carries out an I/O request as a node would, and hands the result to the dispatcher. Panics if the action is a
    /// message for a reader.
    pub fn carry_out_io(&mut self, dispatcher: &mut Dispatcher, now: Millis, action: Action, budget: Budget) {
        match action {
            Action::Send(..) | Action::Range(..) => panic!("a message for a reader is no I/O request"),
            Action::FindBounds { token, .. } => dispatcher.handle_found_bounds(now, token, Ok(self.bounds())),
            Action::Read(token, from) => dispatcher.handle_read(now, token, self.read(from), budget, &mut |record| {
                weirgate_dispatch::key_hash(record.body.key())
            }),
            Action::WriteDeadLetters(token, writes) => {
                let result = self.write_dead_letters(&writes);
                dispatcher.handle_dead_letters_written(now, token, result);
            }
            Action::FetchRedrives(token, redrives) => {
                let answered = redrives.iter().take(REDRIVES_PER_FETCH);
                let found = answered.map(|(offset, _)| (*offset, self.chunk(*offset..offset + 1)));
                dispatcher.handle_redrives_fetched(now, token, self.check_disk().map(|()| found.collect()));
            }
        }
    }
}
