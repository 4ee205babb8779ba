//! Decodes the records that a replica reads from the log, and appends them to its rows.

use std::ops::Range;

use weirgate_ids::Offset;
use weirgate_log::Fetch;
use weirgate_record::RecordRef;

use super::index::DecodedSlice;
use super::unchanged::Placing;
use super::{PartitionRows, Rows, size_of_rejects};
use crate::decode::{BATCH_ROWS, Decoded, Decoder};
use crate::decode::{Obstacle, columns_for};
use crate::{Reject, Result, Schema};

/// A part with fewer rows than this is joined to the next, so that a trickle of records does not slow queries down.
const SMALL_PART_ROWS: usize = 2048;
/// Two parts are joined only if together they take less memory than this.
const MAX_JOINED_BYTES: usize = 1 << 20;
/// The most that a record takes in the log besides its body. It takes that much when it has a chunk to itself.
const RECORD_OVERHEAD_BYTES: usize = 70;

/// The size of a full segment. A segment is sealed when it reaches either limit.
#[derive(Clone, Copy)]
pub struct Limits {
    pub records: u64,
    /// The memory that the segment's rows and rejects take.
    pub bytes: u64,
}

/// Says how [`Rows::take`] goes about one read.
#[derive(Clone, Copy)]
pub struct TakeRules {
    pub limits: Limits,
    pub threads: usize,
    /// Whether every record that does not fit stops the partition. A truncate that cannot be followed always does.
    pub stops_at_reject: bool,
    /// No reject before this offset stops it.
    pub passed_until: Offset,
    /// Whether it may stop with [`Stop::WaitsForOldKey`]. Otherwise that record is rejected.
    pub may_wait: bool,
}

/// Says why a partition has stopped before a record.
pub enum Stop {
    Rejected(Reject),
    Obstacle(Obstacle),
    /// The record needs a row that another partition may not have read yet. This holds the sum of those partitions'
    /// positions, which shows whether they move.
    WaitsForOldKey(u64),
}

/// Consecutive records that are decoded into one batch.
#[derive(Clone, Copy)]
struct Slice<'a> {
    records: &'a [RecordRef<'a>],
    /// The partition's position once these records are added. Offsets may have gaps, so the last record does not say.
    end: Offset,
}

/// Either a whole slice, or the offset of the record in it that cannot be taken, with the reason.
type Attempt = Result<DecodedSlice, (Offset, Stop)>;

/// Cuts the records of one read into slices, none of which crosses a segment's limit of records.
struct Slicer<'a> {
    /// The records that are in no slice yet.
    rest: &'a [RecordRef<'a>],
    /// The offset at which the read ends.
    end: Offset,
    max_slice_records: usize,
    max_segment_records: u64,
}

impl<'a> Slicer<'a> {
    /// Cuts up to `max_slices` more slices, given that the open run already has `records_in_run` records.
    ///
    /// It always returns at least one slice, because even a read with no records must move the position.
    fn next_slices(&mut self, max_slices: usize, mut records_in_run: u64) -> Vec<Slice<'a>> {
        let mut slices = Vec::new();
        loop {
            let room = self.max_segment_records.saturating_sub(records_in_run).clamp(1, self.max_slice_records as u64);
            let (records, rest) = self.rest.split_at(self.rest.len().min(room as usize));
            self.rest = rest;
            slices.push(Slice { records, end: rest.first().map_or(self.end, |next| next.offset) });
            if slices.len() >= max_slices || rest.is_empty() {
                return slices;
            }
            records_in_run += room;
            if records_in_run >= self.max_segment_records {
                // That slice fills the segment, so the next slice starts a new run.
                records_in_run = 0;
            }
        }
    }
}

impl PartitionRows {
    /// Joins the last two parts of the open run, for as long as they are small and alike in size. That rule copies each
    /// row only a few times.
    fn join_small_parts(&mut self, schema: &Schema) -> Result<()> {
        let Some(open_run) = self.unsealed.open_run() else { return Ok(()) };
        while let [.., previous, last] = &mut self.parts[..] {
            let is_in_open_run = previous.first_offset >= open_run.start;
            let is_small =
                previous.len() < SMALL_PART_ROWS && previous.memory_bytes + last.memory_bytes < MAX_JOINED_BYTES;
            let is_alike_in_size = previous.len() < 2 * last.len();
            if !(is_in_open_run && is_small && is_alike_in_size) {
                break;
            }
            previous.append(schema, last)?;
            self.parts.pop();
        }
        Ok(())
    }
}

impl Rows {
    /// Decodes the records of `fetch`, and appends them to a partition. The read must have begun at or before the
    /// partition's position.
    ///
    /// Returns `None` if it has taken them all. Otherwise the partition is just before the record that has stopped it.
    pub fn take(&self, partition: u32, fetch: &Fetch, rules: TakeRules) -> Result<Option<Stop>> {
        let position = || self.read_partition(partition, PartitionRows::position);
        let records: Vec<_> = fetch.records(position()).collect();
        let records_per_thread = records.len().div_ceil(rules.threads);
        let mut slicer = Slicer {
            rest: &records,
            end: fetch.next,
            max_slice_records: records_per_thread.clamp(SMALL_PART_ROWS, BATCH_ROWS).min(self.schema.max_batch_rows()),
            max_segment_records: rules.limits.records,
        };
        while position() < fetch.next {
            let records_in_run = self.consuming(partition).map_or(0, |run| run.records);
            let slices = slicer.next_slices(rules.threads, records_in_run);
            let attempts = self.decode_in_parallel(partition, &slices)?;
            for (slice, attempt) in slices.into_iter().zip(attempts) {
                let Some(mut stop) = self.append_until_stop(partition, slice, attempt, rules)? else { continue };
                if let Stop::Obstacle(Obstacle::NeedsColumns(columns)) = &mut stop {
                    // Each change has the table loaded again, so this one is made to serve all the records at hand.
                    let rest = &records[records.partition_point(|record| record.offset < slice.records[0].offset)..];
                    *columns = columns_for(self.schema.with_columns(columns.clone())?, &self.source, rest)?;
                }
                return Ok(Some(stop));
            }
        }
        Ok(None)
    }

    /// Appends a slice, or as much of it as comes before the first record that stops the partition.
    fn append_until_stop(
        &self,
        partition: u32,
        mut slice: Slice<'_>,
        mut attempt: Attempt,
        rules: TakeRules,
    ) -> Result<Option<Stop>> {
        let mut first_stop = None;
        loop {
            if let Ok(output) = attempt {
                attempt = self.complete(partition, output, rules)?;
            }
            match attempt {
                Ok(output) => {
                    if slice.end > self.read_partition(partition, PartitionRows::position) {
                        self.append(partition as usize, slice, output, rules.limits)?;
                    }
                    return Ok(first_stop);
                }
                Err((end, stop)) => {
                    first_stop = Some(stop);
                    slice = Slice {
                        records: &slice.records[..slice.records.partition_point(|record| record.offset < end)],
                        end,
                    };
                    attempt = self.decode(partition, slice)?;
                }
            }
        }
    }

    /// Fills in what a slice's records have left out, and finds the first of them that stops the partition, if any
    /// does.
    fn complete(&self, partition: u32, mut output: DecodedSlice, rules: TakeRules) -> Result<Attempt> {
        let filled = self.fill_unchanged(partition, &mut output, Placing::AtEnd { may_wait: rules.may_wait })?;
        if let Some((offset, positions)) = filled.waits {
            return Ok(Err((offset, Stop::WaitsForOldKey(positions))));
        }
        let Decoded { rejects, refused_truncates, .. } = &output.decoded;
        let stops = |reject: &&Reject| {
            reject.offset >= rules.passed_until && (rules.stops_at_reject || refused_truncates.contains(&reject.offset))
        };
        Ok(match rejects.iter().find(stops) {
            Some(reject) => Err((reject.offset, Stop::Rejected(reject.clone()))),
            None => Ok(output),
        })
    }

    /// Decodes the first slice on this thread, and each other slice on a thread of its own. If a thread cannot start,
    /// or panics, this thread decodes that slice too.
    fn decode_in_parallel(&self, partition: u32, slices: &[Slice<'_>]) -> Result<Vec<Attempt>> {
        std::thread::scope(|scope| -> Result<Vec<Attempt>> {
            let mut threads = vec![None];
            for slice in &slices[1..] {
                let spawned = std::thread::Builder::new().spawn_scoped(scope, move || self.decode(partition, *slice));
                threads.push(spawned.ok());
            }
            let mut outputs = Vec::with_capacity(slices.len());
            for (slice, thread) in slices.iter().zip(threads) {
                let from_thread = thread.and_then(|thread| thread.join().ok());
                outputs.push(from_thread.unwrap_or_else(|| self.decode(partition, *slice))?);
            }
            Ok(outputs)
        })
    }

    /// Makes a decoder for records that are to follow all those that a partition has.
    pub(super) fn decoder(&self, partition: u32) -> Decoder<'_> {
        let mut decoder = Decoder::new(&self.schema, &self.source, partition);
        if self.state.read().partitions.len() == 1 {
            decoder.follow_truncates();
        }
        decoder
    }

    fn decode(&self, partition: u32, slice: Slice<'_>) -> Result<Attempt> {
        let mut decoder = self.decoder(partition);
        for record in slice.records {
            if let Err(obstacle) = decoder.push(*record) {
                return Ok(Err((record.offset, Stop::Obstacle(obstacle))));
            }
        }
        Ok(Ok(self.with_keys(decoder.finish()?)?))
    }

    pub(super) fn with_keys(&self, decoded: Decoded) -> Result<DecodedSlice> {
        let keys = self.keys_of(&decoded.batch)?;
        Ok(DecodedSlice { decoded, keys })
    }

    /// Appends a slice's rows and rejects to the partition's open run, and closes that run if it is now full.
    fn append(&self, partition: usize, slice: Slice<'_>, output: DecodedSlice, limits: Limits) -> Result<()> {
        let schema = &*self.schema;
        let DecodedSlice { decoded: Decoded { batch, rejects, unknown_fields, .. }, keys } = output;
        let rejected_keys = self.keys_of_rejects(&rejects)?;
        let newest_timestamp = slice.records.iter().map(|record| record.timestamp).max();
        let log_bytes: u64 =
            slice.records.iter().map(|record| (RECORD_OVERHEAD_BYTES + record.body.0.len()) as u64).sum();

        let state = &mut *self.state.write();
        let parts = &state.partitions[partition].parts;
        let batch = state.index.fill_in_versions(schema, partition, parts, batch, &keys)?;
        let row_bytes = state.add_part(schema, partition, batch, &keys);
        let memory_bytes = (row_bytes + size_of_rejects(&rejects)) as u64;
        state.change_partition(partition, |rows| {
            rows.newest_timestamp = rows.newest_timestamp.max(newest_timestamp);
            rows.rejected_keys.add(rejected_keys);
            let offsets = rows.position()..slice.end;
            let run = rows.unsealed.extend_open_run(offsets, memory_bytes, rejects, &unknown_fields);
            run.records += slice.records.len() as u64;
            run.log_bytes += log_bytes;
            if run.records >= limits.records || run.size >= limits.bytes {
                rows.unsealed.close_before(Offset::MAX);
            }
            rows.join_small_parts(schema)
        })
    }

    /// Counts as lost some offsets that [`Self::take`] has just passed without finding records. They may have been
    /// deletes that compaction removed.
    pub fn count_as_lost(&self, partition: u32, offsets: Range<Offset>) {
        self.state.write().partitions[partition as usize].unsealed.count_as_lost(offsets);
    }

    /// Moves a partition on to `start`, because retention has removed the records before it. The offsets that are
    /// passed over count as lost.
    pub fn lose_until(&self, partition: u32, start: Offset) {
        self.state.write().change_partition(partition as usize, |rows| {
            let offsets = rows.position()..start;
            rows.unsealed.skip_lost(offsets);
        });
    }
}
