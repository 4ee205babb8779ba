//! Defines the [`Span`], which is the unit in which the inbox queues records and hands them to handlers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weirgate_api::Failure;
use weirgate_ids::Offset;

use super::{Millis, SeatKey};
use crate::Record;
use crate::record::RecordBatch;

/// A range of neighbouring records in one grant. Cloning or splitting a span copies no records.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) batch: Arc<RecordBatch>,
    /// The indexes in `batch` of the span's records.
    pub(crate) range: Range<usize>,
}

impl Span {
    /// Returns the span's first record, or `None` if the span is empty.
    pub fn first(&self) -> Option<Record> {
        (!self.range.is_empty()).then(|| Record { batch: self.batch.clone(), index: self.range.start })
    }

    /// Returns the time by which work on these records must have stopped. Each renewal of the lease moves it later.
    #[inline]
    pub fn deadline(&self) -> Millis {
        self.batch.permission.deadline_ms.load(Relaxed)
    }

    /// Returns true if a seek or a pause of the group has taken these records back, so that none of them may start.
    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        self.batch.grant_number <= self.batch.permission.last_withdrawn_grant.load(Relaxed)
    }

    /// Removes the first record from this span, and returns it as a span of its own.
    pub fn split_first(&mut self) -> Self {
        self.split_before(self.range.start + 1)
    }

    /// Removes the first record and the rest of its run from this span, and returns them.
    pub fn split_run(&mut self) -> Self {
        self.split_before(self.batch.run_end(self.range.start))
    }

    /// Removes the first `runs` runs from this span, or all of them if it has fewer, and returns them.
    pub(super) fn split_runs(&mut self, runs: usize) -> Self {
        let last_index = self.range.clone().filter(|index| self.batch.ends_run(*index)).nth(runs - 1);
        self.split_before(last_index.map_or(self.range.end, |last_index| last_index + 1))
    }

    /// Removes the records whose index in the grant is below `end` from this span, and returns them.
    pub(super) fn split_before(&mut self, end: usize) -> Self {
        let range = self.range.start..end.min(self.range.end);
        self.range.start = range.end;
        Self { batch: self.batch.clone(), range }
    }

    pub(super) fn seat_key(&self) -> SeatKey {
        SeatKey { partition: self.batch.partition, id: self.batch.seat }
    }

    /// Returns the offset of the first record. The span must not be empty.
    pub(super) fn first_offset(&self) -> Offset {
        self.batch.records.offset(self.range.start)
    }

    /// Returns the number of runs that end in this span.
    pub(super) fn run_count(&self) -> usize {
        self.range.clone().filter(|index| self.batch.ends_run(*index)).count()
    }

    /// Returns the span's part of the byte credit that its grant used.
    pub(super) fn credit_bytes(&self) -> i64 {
        self.batch.credit_bytes_per_record * self.range.len() as i64
    }
}

/// Says what became of a span. Unless the span was acked, it must reach to the end of its run.
#[derive(Clone, Debug)]
pub enum RunOutcome {
    /// Every record of the span succeeded.
    Acked,
    /// The span's first record failed. The rest of its run goes back to the group untried.
    Failed(Failure),
    /// The span's first record was with a worker that died, and either it or another record was the cause.
    Lost,
    /// The span goes back to the group without using up an attempt.
    Untried,
}
