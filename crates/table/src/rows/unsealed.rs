//! What a replica has read of a partition and is not stored yet, apart from the rows. No I/O.
//!
//! It is in *runs*, each of which the replica would make a segment. Another replica's cut may fall anywhere in one.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use crate::Reject;
use crate::decode::Unknown;

/// What a run takes in memory beyond its content.
const RUN_BYTES: u64 = 4096;

#[derive(Default)]
pub struct Unsealed {
    /// Only the last can be open.
    runs: VecDeque<Run>,
    is_open: bool,
    rejects: Vec<Reject>,
    lost: Vec<Range<u64>>,
    /// In memory, with the rows.
    pub size: u64,
}

struct Run {
    measures: Consuming,
    unknown: Unknown,
}

/// The measures of a run. Where a cut has fallen inside it, they are estimates.
#[derive(Clone, Copy)]
pub struct Consuming {
    pub start: u64,
    pub end: u64,
    pub records: u64,
    pub size: u64,
    /// What its records take in the log.
    pub log_bytes: u64,
    pub since: Instant,
}

impl Run {
    /// As much of `whole` as falls before `offset`, if it is spread evenly.
    fn share_before(&self, offset: u64, whole: u64) -> u64 {
        let Consuming { start, end, .. } = self.measures;
        (u128::from(whole) * u128::from(offset.clamp(start, end) - start) / u128::from(end - start).max(1)) as u64
    }
}

impl Unsealed {
    pub fn end(&self) -> Option<u64> {
        self.runs.back().map(|run| run.measures.end)
    }

    pub fn consuming(&self) -> Option<Consuming> {
        self.runs.back().filter(|_| self.is_open).map(|run| run.measures)
    }

    /// Each with whether it is open.
    pub fn runs(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        let is_open = |at: usize| self.is_open && at + 1 == self.runs.len();
        self.runs.iter().enumerate().map(move |(at, run)| (run.measures.start..run.measures.end, is_open(at)))
    }

    /// Gives the open run's measures.
    pub fn extend(
        &mut self,
        offsets: Range<u64>,
        mut size: u64,
        rejects: Vec<Reject>,
        unknown: &Unknown,
    ) -> &mut Consuming {
        let Range { start, end } = offsets;
        if !std::mem::replace(&mut self.is_open, true) {
            let measures = Consuming { start, end, records: 0, size: 0, log_bytes: 0, since: Instant::now() };
            self.runs.push_back(Run { measures, unknown: Unknown::default() });
            size += RUN_BYTES;
        }
        self.rejects.extend(rejects);
        let run = self.runs.back_mut().expect("one is open");
        run.unknown.add_all(&unknown.0);
        (run.measures.end, run.measures.size, self.size) = (end, run.measures.size + size, self.size + size);
        &mut run.measures
    }

    pub fn lose(&mut self, offsets: Range<u64>) {
        if !offsets.is_empty() {
            self.extend(offsets.clone(), size_of::<Range<u64>>() as u64, Vec::new(), &Unknown::default());
            self.lost.push(offsets);
            // So that a replica which has those records stores them while it can.
            self.is_open = false;
        }
    }

    pub fn count_as_lost(&mut self, offsets: Range<u64>) {
        self.lost.push(offsets);
    }

    /// Closes the open run, if it starts before `offset`.
    pub fn close_before(&mut self, offset: u64) {
        self.is_open = self.consuming().is_some_and(|open| open.start >= offset);
    }

    pub fn rejects_in(&self, offsets: &Range<u64>) -> &[Reject] {
        let before = |offset| self.rejects.partition_point(|reject| reject.offset < offset);
        &self.rejects[before(offsets.start)..before(offsets.end)]
    }

    pub fn lost_in(&self, offsets: &Range<u64>) -> u64 {
        self.lost.iter().map(|lost| lost.end.min(offsets.end).saturating_sub(lost.start.max(offsets.start))).sum()
    }

    pub fn unknown_before(&self, offset: u64) -> Unknown {
        let mut all = Unknown::default();
        for run in &self.runs {
            let shares = run.unknown.0.iter().map(|(name, count)| (name, run.share_before(offset, *count)));
            shares.filter(|(_, count)| *count > 0).for_each(|(name, count)| all.add(name, count));
        }
        all
    }

    /// All before `offset` is stored. What is left of a run that it cuts joins the next, so as to make no tiny segment.
    pub fn pass(&mut self, offset: u64) {
        self.rejects.retain(|reject| reject.offset >= offset);
        self.lost.retain(|lost| lost.end > offset);
        self.lost.iter_mut().for_each(|lost| lost.start = lost.start.max(offset));
        self.runs.retain(|run| run.measures.end > offset);
        if let Some(cut) = self.runs.pop_front_if(|run| run.measures.start < offset) {
            let (left, was) = (|whole| whole - cut.share_before(offset, whole), cut.measures);
            if self.runs.is_empty() {
                let measures = Consuming { records: 0, size: 0, log_bytes: 0, since: Instant::now(), ..was };
                self.runs.push_back(Run { measures, unknown: Unknown::default() });
                self.is_open = true;
            }
            let Run { measures: next, unknown } = &mut self.runs[0];
            (next.start, next.records) = (offset, next.records + left(was.records));
            (next.size, next.log_bytes) = (next.size + left(was.size), next.log_bytes + left(was.log_bytes));
            cut.unknown.0.iter().for_each(|(name, count)| unknown.add(name, left(*count)));
        }
        self.is_open &= !self.runs.is_empty();
        self.size = self.runs.iter().map(|run| run.measures.size).sum();
    }
}
