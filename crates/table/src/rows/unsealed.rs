//! Keeps track of the offsets that a replica has read of a partition, but that are not stored yet. It has their rejects
//! and their counts, but not their rows, and it does no I/O.
//!
//! The offsets are divided into *runs*, each of which this replica would make one segment. New records go in the *open*
//! run. If another replica chooses where a segment ends, its cut may fall anywhere in a run.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use weirgate_ids::Offset;

use crate::Reject;
use crate::decode::UnknownFields;

/// The memory that a run takes, besides its rows and rejects.
const RUN_OVERHEAD_BYTES: u64 = 4096;

/// The runs of one partition, with their rejects and their lost offsets.
#[derive(Default)]
pub struct Unsealed {
    /// The runs, in offset order.
    runs: VecDeque<Run>,
    /// Only the last run can be open.
    is_last_run_open: bool,
    /// The rejects of all the runs, in offset order.
    rejects: Vec<Reject>,
    /// The offsets that the log removed before they were read.
    lost: Vec<Range<Offset>>,
    /// The memory that all the runs take, including their rows.
    pub memory_bytes: u64,
}

struct Run {
    stats: RunStats,
    unknown_fields: UnknownFields,
}

/// The offsets, the size and the age of a run. If a cut has fallen inside the run, its counts are estimates.
#[derive(Clone, Copy)]
pub struct RunStats {
    pub start: Offset,
    pub end: Offset,
    pub records: u64,
    /// The memory that the run takes, in bytes.
    pub size: u64,
    /// The most that the run's records take in the log.
    pub log_bytes: u64,
    /// When the run was opened.
    pub since: Instant,
}

/// The offsets of a run, and whether it still takes records.
pub struct RunSpan {
    pub offsets: Range<Offset>,
    pub is_open: bool,
}

impl Run {
    /// Makes a run that spans these offsets, with nothing counted yet.
    fn new(start: Offset, end: Offset) -> Self {
        let stats = RunStats { start, end, records: 0, size: 0, log_bytes: 0, since: Instant::now() };
        Self { stats, unknown_fields: UnknownFields::default() }
    }

    /// Estimates how much of `total` comes before `offset`, supposing that it is spread evenly over the run's offsets.
    fn share_before(&self, offset: Offset, total: u64) -> u64 {
        let RunStats { start, end, .. } = self.stats;
        let offsets_before = u128::from(offset.clamp(start, end) - start);
        let all_offsets = u128::from(end - start).max(1);
        (u128::from(total) * offsets_before / all_offsets) as u64
    }
}

impl Unsealed {
    /// Returns the offset at which the last run ends, or `None` if there are no runs.
    pub fn end(&self) -> Option<Offset> {
        self.runs.back().map(|run| run.stats.end)
    }

    pub fn open_run(&self) -> Option<RunStats> {
        if self.is_last_run_open { self.runs.back().map(|run| run.stats) } else { None }
    }

    /// Returns all the runs, in offset order.
    pub fn runs(&self) -> impl Iterator<Item = RunSpan> {
        self.runs.iter().enumerate().map(move |(index, run)| {
            let is_last = index + 1 == self.runs.len();
            RunSpan { offsets: run.stats.start..run.stats.end, is_open: is_last && self.is_last_run_open }
        })
    }

    /// Adds `offsets` to the open run, or opens a run for them. `memory_bytes` is what their rows and rejects take.
    ///
    /// Returns the run's counts, to which the caller adds the number of records and their size in the log.
    pub fn extend_open_run(
        &mut self,
        offsets: Range<Offset>,
        mut memory_bytes: u64,
        rejects: Vec<Reject>,
        unknown_fields: &UnknownFields,
    ) -> &mut RunStats {
        if !self.is_last_run_open {
            self.runs.push_back(Run::new(offsets.start, offsets.end));
            self.is_last_run_open = true;
            memory_bytes += RUN_OVERHEAD_BYTES;
        }
        self.rejects.extend(rejects);
        self.memory_bytes += memory_bytes;
        let run = self.runs.back_mut().expect("one is open");
        run.unknown_fields.add_all(&unknown_fields.counts);
        run.stats.end = offsets.end;
        run.stats.size += memory_bytes;
        &mut run.stats
    }

    /// Moves past `offsets`, which retention has removed, and counts them as lost.
    pub fn skip_lost(&mut self, offsets: Range<Offset>) {
        if offsets.is_empty() {
            return;
        }
        let memory_bytes = size_of::<Range<Offset>>() as u64;
        self.extend_open_run(offsets.clone(), memory_bytes, Vec::new(), &UnknownFields::default());
        self.lost.push(offsets);
        // Closing the run leads to a cut, so that a replica which did read those records stores them while it can.
        self.is_last_run_open = false;
    }

    /// Counts as lost some offsets that are already in a run.
    pub fn count_as_lost(&mut self, offsets: Range<Offset>) {
        self.lost.push(offsets);
    }

    /// Closes the open run, if it starts before `offset`.
    pub fn close_before(&mut self, offset: Offset) {
        self.is_last_run_open = self.open_run().is_some_and(|run| run.start >= offset);
    }

    pub fn rejects_in(&self, offsets: &Range<Offset>) -> &[Reject] {
        let rejects_before = |offset: Offset| self.rejects.partition_point(|reject| reject.offset < offset);
        &self.rejects[rejects_before(offsets.start)..rejects_before(offsets.end)]
    }

    /// Returns how many of `offsets` are lost.
    pub fn lost_in(&self, offsets: &Range<Offset>) -> u64 {
        let overlap = |lost: &Range<Offset>| lost.end.min(offsets.end).saturating_sub(lost.start.max(offsets.start));
        self.lost.iter().map(overlap).sum()
    }

    /// Returns the counts of the unknown fields before `offset`. They are estimates if `offset` is inside a run.
    pub fn unknown_fields_before(&self, offset: Offset) -> UnknownFields {
        let mut total = UnknownFields::default();
        for run in &self.runs {
            for (name, count) in &run.unknown_fields.counts {
                let share = run.share_before(offset, *count);
                if share > 0 {
                    total.add(name, share);
                }
            }
        }
        total
    }

    /// Forgets everything before `offset`, because those offsets are now stored.
    pub fn drop_before(&mut self, offset: Offset) {
        self.rejects.retain(|reject| reject.offset >= offset);
        self.lost.retain(|lost| lost.end > offset);
        for lost in &mut self.lost {
            lost.start = lost.start.max(offset);
        }
        self.runs.retain(|run| run.stats.end > offset);
        if let Some(cut_run) = self.runs.pop_front_if(|run| run.stats.start < offset) {
            self.keep_rest_of(&cut_run, offset);
        }
        if self.runs.is_empty() {
            self.is_last_run_open = false;
        }
        self.memory_bytes = self.runs.iter().map(|run| run.stats.size).sum();
    }

    /// Moves the offsets of `cut_run` from `cut` on into the next run, so that they do not become a tiny segment. If
    /// there is no next run, it opens one.
    fn keep_rest_of(&mut self, cut_run: &Run, cut: Offset) {
        if self.runs.is_empty() {
            self.runs.push_back(Run::new(cut, cut_run.stats.end));
            self.is_last_run_open = true;
        }
        let rest_of = |total: u64| total - cut_run.share_before(cut, total);
        let next = &mut self.runs[0];
        next.stats.start = cut;
        next.stats.records += rest_of(cut_run.stats.records);
        next.stats.size += rest_of(cut_run.stats.size);
        next.stats.log_bytes += rest_of(cut_run.stats.log_bytes);
        for (name, count) in &cut_run.unknown_fields.counts {
            next.unknown_fields.add(name, rest_of(*count));
        }
    }
}
