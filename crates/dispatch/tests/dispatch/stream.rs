//! A partition in memory, which can lose records as a real one does.

use weirgate_dispatch::{
    Action, Budget, DeadLetterResults, DeadLetterWrite, Dispatcher, IoFailure, Millis, Redrive, key_hash,
};
use weirgate_log::{Bounds, Error, Fetch, PartitionId, StreamId};
use weirgate_record::{Chunk, ChunkBuilder};

#[derive(Default)]
pub struct Stream {
    /// By offset: `None` is a gap, and `Some(None)` a record with no key.
    pub records: Vec<Option<Option<String>>>,
    pub start: u64,
    pub offsets_in_a_read: u64,
    /// The origin of each dead letter.
    pub dead_letters: Vec<u64>,
    /// While set, reads and dead letters fail with it.
    pub failure: Option<String>,
    /// The records whose dead letters are refused.
    pub too_large: Vec<u64>,
}

impl Stream {
    pub fn bounds(&self) -> Bounds {
        Bounds { start: self.start, end: self.records.len() as u64 }
    }

    pub fn key(&self, offset: u64) -> Option<&str> {
        self.records[offset as usize].as_ref()?.as_deref()
    }

    fn chunk(&self, offsets: std::ops::Range<u64>) -> Option<Chunk> {
        let mut builder = ChunkBuilder::default();
        for offset in offsets.clone() {
            match &self.records[offset as usize] {
                Some(key) => {
                    builder.push(0, key.as_deref().map(str::as_bytes), Some(offset.to_string().as_bytes()), [])
                }
                None => builder.skip_offset(),
            }
        }
        Some(builder.finish()?.placed_at(offsets.start))
    }

    /// Chunks hold three offsets, so a read can start inside one.
    fn read(&self, from: u64) -> Result<Fetch, Error> {
        let partition = PartitionId { stream: "s".into(), stream_id: StreamId(1), index: 0 };
        let Bounds { start, end } = self.bounds();
        match &self.failure {
            Some(cause) => Err(Error::Io { action: "read", path: "log".into(), cause: cause.clone() }),
            None if from < start => Err(Error::Trimmed { partition, start }),
            None if from > end => Err(Error::PastEnd { partition, end }),
            None => {
                let next = (from + self.offsets_in_a_read).next_multiple_of(3).min(end);
                let chunks = (from / 3 * 3..next).step_by(3).filter_map(|base| self.chunk(base..next.min(base + 3)));
                Ok(Fetch { chunks: chunks.collect(), next })
            }
        }
    }

    fn check_disk(&self) -> Result<(), IoFailure> {
        self.failure.clone().map_or(Ok(()), |cause| Err(IoFailure { cause, may_pass: true }))
    }

    fn write_dead_letters(&mut self, dead_letter_writes: &[DeadLetterWrite]) -> Result<DeadLetterResults, IoFailure> {
        self.check_disk()?;
        let mut results = DeadLetterResults::default();
        for DeadLetterWrite { offset, redrive, .. } in dead_letter_writes {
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

    pub fn letters(&self) -> Vec<(u64, Redrive)> {
        let redrive = |(offset, origin): (u64, &u64)| {
            let key_hash = key_hash(self.key(*origin).map(str::as_bytes));
            (*origin, Redrive { stream: "dead".into(), partition: 0, offset, key_hash, redrive_id: 0 })
        };
        (0..).zip(&self.dead_letters).map(redrive).collect()
    }

    /// Does what a node would, for any action but a send.
    pub fn run_errand(&mut self, dispatcher: &mut Dispatcher, now: Millis, action: Action, budget: Budget) {
        match action {
            Action::Send(..) | Action::Range(..) => panic!("a send is no errand"),
            Action::FindBounds { token, .. } => dispatcher.handle_found_bounds(now, token, Ok(self.bounds())),
            Action::Read(token, from) => dispatcher.handle_read(now, token, self.read(from), budget),
            Action::WriteDeadLetters(token, dead_letter_writes) => {
                dispatcher.handle_dead_letters_written(now, token, self.write_dead_letters(&dead_letter_writes))
            }
            Action::FetchRedrives(token, letters) => {
                let found = letters.iter().take(3).map(|(offset, _)| (*offset, self.chunk(*offset..offset + 1)));
                dispatcher.handle_redrives_fetched(now, token, self.check_disk().map(|()| found.collect()));
            }
        }
    }
}
