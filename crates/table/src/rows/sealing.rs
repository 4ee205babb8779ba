//! Writes segments, and takes in the changes that the journal has committed.

use std::ops::Range;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use weirgate_api::{Error, Reason};

use super::part::{self, Part};
use super::{Rows, size_of_rejects};
use crate::store::formats;
use crate::{Change, Ledger, Reject, Result, Segment};

/// A segment whose files are durable. It counts once the journal has it.
pub struct Written {
    pub segment: Segment,
    pub(super) covered_until: u64,
    /// In an upsert table, the mapped copy of its rows.
    parts: Vec<Part>,
}

impl Written {
    pub fn change(&self) -> Change {
        Change::Store { segment: self.segment.clone(), covered_until: self.covered_until }
    }
}

impl Rows {
    pub fn with_ledger<T>(&self, partition: u32, look: impl FnOnce(&Ledger) -> T) -> T {
        look(&self.state.read().partitions[partition as usize].ledger)
    }

    /// When the consuming segment began, its size in memory, and that of its records in the log.
    pub fn consuming(&self, partition: u32) -> Option<(Instant, u64, u64)> {
        self.state.read().partitions[partition as usize].open_run().map(|run| (run.since, run.size, run.log_bytes))
    }

    /// Gives the consuming segment its end.
    pub fn close(&self, partition: u32) {
        self.state.write().partitions[partition as usize].runs.iter_mut().for_each(|run| run.is_open = false);
    }

    /// The offsets of the oldest segment that has its end and is not stored.
    pub fn next_to_store(&self, partition: u32) -> Option<Range<u64>> {
        self.state.read().partitions[partition as usize]
            .runs
            .front()
            .filter(|run| !run.is_open)
            .map(|run| run.start..run.end)
    }

    /// Writes that segment.
    pub fn write_next(&self, partition: u32, now: i64) -> Result<Written> {
        let (segment, batches, rejects) = {
            let state = self.state.read();
            let (runs, parts) =
                (&state.partitions[partition as usize].runs, &state.partitions[partition as usize].parts);
            let run =
                runs.front().filter(|run| !run.is_open).ok_or_else(|| crate::unexpected("no segment is sealed"))?;
            let segment = Segment {
                start: run.start,
                end: run.end,
                unknown_fields: run.unknown.0.clone(),
                lost: run.lost,
                newest: run.newest,
                sealed_at: now,
                ..Segment::default()
            };
            let batches = parts[part::within(parts, &(run.start..run.end))].iter().map(|part| part.batch.clone());
            (segment, batches.collect(), run.rejects.clone())
        };
        self.write(partition, segment, batches, &rejects)
    }

    pub(super) fn write(
        &self,
        partition: u32,
        mut segment: Segment,
        batches: Vec<RecordBatch>,
        rejects: &[Reject],
    ) -> Result<Written> {
        let (origin, offsets) =
            ((partition, self.with_ledger(partition, |ledger| ledger.generation)), segment.start..segment.end);
        (segment.rows, segment.rejects) =
            (batches.iter().map(|batch| batch.num_rows() as u64).sum(), rejects.len() as u64);
        segment.size = (batches.iter().map(part::size_of_rows).sum::<usize>() + size_of_rejects(rejects)) as u64;
        let write_rows =
            || self.folder.write(origin, &offsets, "parquet", &formats::encode_rows(&self.schema.arrow, &batches)?);
        segment.file = (segment.rows > 0).then(write_rows).transpose()?;
        let write_rejects = || self.folder.write(origin, &offsets, "rejects", &formats::encode_rejects(rejects));
        let abandon = |_: &Error| segment.file.iter().for_each(|file| self.folder.hold(&file.name).retire());
        segment.reject_file = (segment.rejects > 0).then(write_rejects).transpose().inspect_err(abandon)?;
        let copy = if self.schema.is_upsert && segment.rows > 0 { self.local_copy(batches) } else { Vec::new() };
        Ok(Written {
            segment,
            covered_until: 0,
            parts: copy.into_iter().filter_map(|batch| Part::new(&self.schema, batch)).collect(),
        })
    }

    /// Takes in a change that has counted, with the segment that it stores. After a seek, start again from the ledger.
    pub fn apply(&self, partition: u32, change: &Change, written: Option<Written>) -> Result<()> {
        let (mut guard, mut old_parts) = (self.state.write(), Vec::new());
        let state = &mut *guard;
        let own = &mut state.partitions[partition as usize];
        own.ledger
            .change(own.ledger.generation, change)
            .ok_or_else(|| Error::new(Reason::Unknown, "a table and its journal disagree"))?;
        if let Some(Written { segment, mut parts, .. }) = written {
            let places = part::within(&own.parts, &(segment.start..segment.end));
            part::carry_over(&own.parts[places.clone()], &mut parts);
            if let Some(run) = own.runs.pop_front_if(|run| run.start == segment.start) {
                state.unsealed_bytes -= run.size;
                let beaten = own.parts[places.clone()].iter().map(|part| part.beaten).sum();
                parts.first_mut().into_iter().for_each(|first| first.beaten = beaten);
            }
            old_parts.extend(own.parts.splice(places, parts));
            own.held.extend(segment.files().map(|file| (file.name.clone(), self.folder.hold(&file.name))));
        }
        own.count_missing();
        let kept: foldhash::HashSet<_> =
            own.ledger.segments.iter().flat_map(Segment::files).map(|file| &file.name).collect();
        let retired: Vec<_> = own.held.extract_if(|name, _| !kept.contains(name)).collect();
        // Freeing memory and deleting files must hold up no query.
        drop(guard);
        retired.iter().for_each(|(_, file)| file.retire());
        Ok(())
    }
}
