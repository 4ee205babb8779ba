//! One replica's rows: a ledger of stored segments for each partition, and what has been read since.
//!
//! It starts no task. For each partition the caller runs one reader, and one writer of segments. Most calls may block.

mod index;
mod merging;
mod part;
pub mod ranges;
mod sealing;
#[cfg(test)]
mod tests;
mod viewing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use parking_lot::RwLock;
use weirgate_log::{Fetch, RecordRef};

use self::index::{Index, Key};
use self::part::Part;
pub use self::sealing::Written;
pub use self::viewing::{Extent, Rejects, Snapshot, Summary};
use crate::decode::{BATCH_ROWS, Decoded, Decoder, Unknown};
use crate::store::{Folder, Held, formats};
use crate::{Ledger, Reject, Result, Schema};

/// Parts with fewer rows are joined as they come, so that a trickle does not slow queries down.
const SMALL_PART_ROWS: usize = 2048;
/// What a run, and a reject, take in memory beyond their content.
const RUN_BYTES: usize = 4096;
const REJECT_BYTES: usize = 100;
/// The most that a record takes in the log beyond its body, which is when it has a chunk to itself.
const RECORD_BYTES: usize = 70;

/// A segment is sealed when it reaches either.
#[derive(Clone, Copy)]
pub struct Limits {
    pub records: u64,
    pub bytes: u64,
}

pub struct Rows {
    pub schema: Arc<Schema>,
    pub folder: Folder,
    seed: u64,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    partitions: Vec<Partition>,
    index: Index,
    unsealed_bytes: u64,
    newest: Option<i64>,
}

struct Partition {
    ledger: Ledger,
    /// The files of the ledger's segments.
    held: foldhash::HashMap<String, Arc<Held>>,
    /// In order: the rows of the runs, and in an upsert table first a mapped copy of the stored ones.
    parts: Vec<Part>,
    runs: VecDeque<Run>,
    /// Offsets that were lost or skipped.
    missing: u64,
}

/// A segment that is not stored yet. Only the last can be open.
struct Run {
    start: u64,
    end: u64,
    rows: u64,
    size: u64,
    /// What its records take in the log.
    log_bytes: u64,
    rejects: Vec<Reject>,
    unknown: Unknown,
    lost: u64,
    newest: Option<i64>,
    since: Instant,
    is_open: bool,
}

fn size_of_rejects(rejects: &[Reject]) -> usize {
    rejects.iter().map(|reject| REJECT_BYTES + reject.body.len() + reject.reason.len()).sum()
}

impl Run {
    fn records(&self) -> u64 {
        self.rows + self.rejects.len() as u64
    }
}

impl Partition {
    fn count_missing(&mut self) {
        let of = |segment: &crate::Segment| if segment.is_skipped { segment.end - segment.start } else { segment.lost };
        self.missing = self.ledger.segments.iter().map(of).chain(self.runs.iter().map(|run| run.lost)).sum();
    }

    fn position(&self) -> u64 {
        self.runs.back().map_or(self.ledger.position, |run| run.end)
    }

    fn open_run(&self) -> Option<&Run> {
        self.runs.back().filter(|run| run.is_open)
    }

    /// Joins the last parts while they are small and alike in size, so each row is copied only a few times.
    fn tidy(&mut self, schema: &Schema) -> Result<()> {
        let start = self.open_run().map_or(u64::MAX, |run| run.start);
        while let [.., before, last] = &mut self.parts[..]
            && before.first >= start
            && before.len() < SMALL_PART_ROWS.min(2 * last.len())
            && before.size + last.size < 1 << 20
        {
            before.absorb(schema, last)?;
            self.parts.pop();
        }
        Ok(())
    }
}

impl State {
    /// The open run, moved on to `end` and grown by `bytes`.
    fn extend_run(&mut self, partition: usize, end: u64, mut bytes: usize) -> &mut Run {
        let partition = &mut self.partitions[partition];
        if partition.open_run().is_none() {
            let (start, since, rejects, unknown) =
                (partition.position(), Instant::now(), Vec::new(), Unknown::default());
            partition.runs.push_back(Run {
                start,
                end,
                rows: 0,
                size: 0,
                log_bytes: 0,
                rejects,
                unknown,
                lost: 0,
                newest: None,
                since,
                is_open: true,
            });
            bytes += RUN_BYTES;
        }
        let run = partition.runs.back_mut().expect("one is open");
        (run.end, run.size, self.unsealed_bytes) = (end, run.size + bytes as u64, self.unsealed_bytes + bytes as u64);
        run
    }

    /// Gives its size.
    fn add_part(&mut self, schema: &Schema, partition: usize, batch: RecordBatch, keys: &[Key]) -> usize {
        let Some(part) = Part::new(schema, batch) else { return 0 };
        let size = part.size;
        self.partitions[partition].parts.push(part);
        if schema.is_upsert {
            self.index.add(schema, &mut self.partitions, partition, keys);
        }
        size
    }
}

impl Rows {
    pub fn new(schema: Arc<Schema>, folder: Folder) -> Self {
        Self { schema, folder, seed: fastrand::u64(..), state: RwLock::default() }
    }

    /// Adds the next partition. An upsert table reads all its files. After an error these rows serve only for a seek.
    pub fn add_partition(&self, ledger: Ledger) -> Result<()> {
        let files = ledger.segments.iter().flat_map(|segment| segment.files());
        let held = files.map(|file| (file.name.clone(), self.folder.hold(&file.name))).collect();
        let partition = {
            let mut state = self.state.write();
            state.newest = ledger.segments.iter().map(|segment| segment.newest).fold(state.newest, Option::max);
            let mut added =
                Partition { ledger: ledger.clone(), held, parts: Vec::new(), runs: VecDeque::new(), missing: 0 };
            added.count_missing();
            state.partitions.push(added);
            state.partitions.len() - 1
        };
        for file in ledger.segments.iter().filter_map(|segment| segment.file.as_ref()).filter(|_| self.schema.is_upsert)
        {
            for batch in self.local_copy(formats::read_rows(&self.folder, file, &self.schema.arrow)?) {
                let keys = self.keys_of(&batch)?;
                self.state.write().add_part(&self.schema, partition, batch, &keys);
            }
        }
        Ok(())
    }

    /// Where there is no room for it, the rows stay in memory.
    fn local_copy(&self, batches: Vec<RecordBatch>) -> Vec<RecordBatch> {
        let warn = |error: &_| {
            tracing::warn!("a segment of an upsert table is kept in memory, since its local copy failed: {error}")
        };
        formats::mapped(&self.folder, &self.schema.arrow, &batches).inspect_err(warn).unwrap_or(batches)
    }

    fn keys_of(&self, batch: &RecordBatch) -> Result<Vec<Key>> {
        if self.schema.is_upsert { Key::of_rows(&self.schema, batch, self.seed) } else { Ok(Vec::new()) }
    }

    /// The next offset to read.
    pub fn position(&self, partition: u32) -> u64 {
        self.state.read().partitions[partition as usize].position()
    }

    pub fn positions(&self) -> Vec<u64> {
        self.state.read().partitions.iter().map(Partition::position).collect()
    }

    pub fn unsealed_bytes(&self) -> u64 {
        self.state.read().unsealed_bytes
    }

    /// Takes in a read that began at or before the partition's position. So many batches are decoded at once.
    pub fn take(&self, partition: u32, fetch: &Fetch, limits: Limits, threads: usize) -> Result<()> {
        let records: Vec<_> = fetch.records(self.position(partition)).collect();
        let batch_rows =
            records.len().div_ceil(threads).clamp(SMALL_PART_ROWS, BATCH_ROWS).min(self.schema.batch_rows());
        let mut rest = &records[..];
        while self.position(partition) < fetch.next {
            let mut in_run = self.state.read().partitions[partition as usize].open_run().map_or(0, Run::records);
            // Each with the offset that it ends at. None goes past the end of a segment.
            let mut slices = Vec::new();
            while slices.is_empty() || slices.len() < threads && !rest.is_empty() {
                let room = limits.records.saturating_sub(in_run).clamp(1, batch_rows as u64);
                let slice;
                (slice, rest) = rest.split_at(rest.len().min(room as usize));
                in_run = Some(in_run + room).filter(|records| *records < limits.records).unwrap_or(0);
                slices.push((slice, rest.first().map_or(fetch.next, |next| next.offset)));
            }
            let decode = |(slice, _): &(&[RecordRef<'_>], u64)| {
                let mut decoder = Decoder::new(&self.schema, partition);
                slice.iter().for_each(|record| decoder.push(*record));
                let decoded = decoder.finish()?;
                self.keys_of(&decoded.batch).map(|keys| (decoded, keys))
            };
            let decoded = std::thread::scope(|scope| {
                let spawn = |slice| std::thread::Builder::new().spawn_scoped(scope, move || decode(slice)).ok();
                let helpers: Vec<_> = std::iter::once(None).chain(slices[1..].iter().map(spawn)).collect();
                let done = slices.iter().zip(helpers).map(|(slice, helper)| {
                    helper.and_then(|helper| helper.join().ok()).unwrap_or_else(|| decode(slice))
                });
                done.collect::<Result<Vec<_>>>()
            });
            for ((slice, end), (decoded, keys)) in slices.into_iter().zip(decoded?) {
                self.add(partition as usize, (slice, end), decoded, &keys, limits)?;
            }
        }
        Ok(())
    }

    fn add(
        &self,
        partition: usize,
        (records, end): (&[RecordRef<'_>], u64),
        decoded: Decoded,
        keys: &[Key],
        limits: Limits,
    ) -> Result<()> {
        let Decoded { batch, rejects, unknown } = decoded;
        let (rows, newest) = (batch.num_rows() as u64, records.iter().map(|record| record.timestamp).max());
        let log_bytes = records.iter().map(|record| (RECORD_BYTES + record.body.0.len()) as u64).sum::<u64>();
        let state = &mut *self.state.write();
        let batch =
            state.index.fill_in_versions(&self.schema, (partition, &state.partitions[partition].parts), batch, keys)?;
        let size = state.add_part(&self.schema, partition, batch, keys) + size_of_rejects(&rejects);
        state.newest = state.newest.max(newest);
        let run = state.extend_run(partition, end, size);
        (run.rows, run.log_bytes, run.newest) = (run.rows + rows, run.log_bytes + log_bytes, run.newest.max(newest));
        run.rejects.extend(rejects);
        run.unknown.add_all(&unknown.0);
        run.is_open = run.records() < limits.records && run.size < limits.bytes;
        state.partitions[partition].tidy(&self.schema)
    }

    /// Goes on from `start`, since retention has removed all before it.
    pub fn lose_until(&self, partition: u32, start: u64) {
        let lost = start.saturating_sub(self.position(partition));
        if lost > 0 {
            let mut state = self.state.write();
            state.extend_run(partition as usize, start, 0).lost += lost;
            state.partitions[partition as usize].count_missing();
        }
    }
}
