//! One table's rows on one node: for each partition that it holds, the stored segments and what has been read since.
//!
//! It starts no task. For each partition the caller runs one reader, and one follower of the manifest. Most calls may block.

mod drafting;
mod following;
mod gaps;
mod index;
mod merging;
mod part;
mod ranges;
mod rebuilding;
mod rejected_keys;
#[cfg(test)]
mod tests;
mod unsealed;
mod viewing;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::RecordBatch;
use foldhash::HashMap;
use parking_lot::RwLock;
use weirgate_api::CopySource;
use weirgate_log::Fetch;
use weirgate_manifest::Manifest;
use weirgate_record::RecordRef;

pub use self::drafting::Draft;
pub use self::following::Arrival;
pub use self::gaps::Gaps;
use self::index::{Index, Key};
use self::part::Part;
pub use self::ranges::{RangeFilter, Ranges};
pub use self::rebuilding::Rebuild;
use self::rejected_keys::RejectedKeys;
pub use self::unsealed::Consuming;
use self::unsealed::Unsealed;
pub use self::viewing::{Extent, PartitionSummary, Rejects, Snapshot, Summary};
use crate::decode::{BATCH_ROWS, Decoded, Decoder};
use crate::json_rows::json_names;
use crate::store::{Folder, Held};
use crate::{Reject, Result, Schema};

/// Parts with fewer rows are joined as they come, so that a trickle does not slow queries down.
const SMALL_PART_ROWS: usize = 2048;
/// What a reject takes in memory beyond its content.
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
    /// Each column's name, as a row's JSON has it.
    json_names: Vec<Vec<u8>>,
    seed: u64,
    state: RwLock<State>,
}

struct State {
    partitions: Vec<Partition>,
    index: Index,
    unsealed_bytes: u64,
    /// The sum of `unsealed_bytes` over all the tables of a node.
    all_unsealed_bytes: Arc<AtomicU64>,
}

impl Drop for State {
    fn drop(&mut self) {
        self.all_unsealed_bytes.fetch_sub(self.unsealed_bytes, Relaxed);
    }
}

#[derive(Default)]
struct Partition {
    /// Whether it has all the rows before its position, and none after. If not, it is not read into or served.
    is_whole: bool,
    /// As far as it has been followed.
    manifest: Arc<Manifest>,
    /// The files of the manifest's segments, and how each segment came here, by its start.
    held: HashMap<String, Arc<Held>>,
    sources: HashMap<u64, CopySource>,
    /// In order: the unsealed rows, and in an upsert table first a mapped copy of the stored ones.
    parts: Vec<Part>,
    unsealed: Unsealed,
    newest: Option<i64>,
    stored_gaps: Gaps,
    rejected_keys: RejectedKeys,
}

fn size_of_rejects(rejects: &[Reject]) -> usize {
    rejects.iter().map(|reject| REJECT_BYTES + reject.body.len() + reject.reason.len()).sum()
}

impl Partition {
    fn position(&self) -> u64 {
        self.unsealed.end().unwrap_or(self.manifest.position)
    }

    /// Joins the last parts while they are small and alike in size, so each row is copied only a few times.
    fn tidy(&mut self, schema: &Schema) -> Result<()> {
        let start = self.unsealed.consuming().map_or(u64::MAX, |open| open.start);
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
    /// Keeps the count of unsealed bytes.
    fn change<T>(&mut self, partition: usize, change: impl FnOnce(&mut Partition) -> T) -> T {
        let own = &mut self.partitions[partition];
        let (before, result) = (own.unsealed.size, change(own));
        self.unsealed_bytes = self.unsealed_bytes + own.unsealed.size - before;
        self.all_unsealed_bytes.fetch_add(own.unsealed.size.wrapping_sub(before), Relaxed);
        result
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
    /// Makes rows that add what they have not stored to `all_unsealed_bytes`.
    pub fn new(schema: Arc<Schema>, folder: Folder, all_unsealed_bytes: Arc<AtomicU64>) -> Self {
        let state = State { partitions: Vec::new(), index: Index::default(), unsealed_bytes: 0, all_unsealed_bytes };
        let json_names = json_names(schema.columns.iter().map(|column| &*column.name));
        Self { schema, folder, json_names, seed: fastrand::u64(..), state: RwLock::new(state) }
    }

    /// Makes room for so many partitions. One is held once it has followed a manifest.
    pub fn grow(&self, count: usize) {
        let partitions = &mut self.state.write().partitions;
        partitions.resize_with(count.max(partitions.len()), Partition::default);
    }

    /// Lets go of a partition of an append table.
    pub fn release(&self, partition: u32) {
        let _freed_after_the_lock = self.state.write().change(partition as usize, std::mem::take);
    }

    fn with<T>(&self, partition: u32, look: impl FnOnce(&Partition) -> T) -> T {
        look(&self.state.read().partitions[partition as usize])
    }

    fn keys_of(&self, batch: &RecordBatch) -> Result<Vec<Key>> {
        if self.schema.is_upsert { Key::of_rows(&self.schema, batch, self.seed) } else { Ok(Vec::new()) }
    }

    /// The next offset to read. `None` unless the partition is held whole.
    pub fn position(&self, partition: u32) -> Option<u64> {
        self.state.read().partitions.get(partition as usize).filter(|own| own.is_whole).map(Partition::position)
    }

    /// As far as it has been followed.
    pub fn manifest(&self, partition: u32) -> Arc<Manifest> {
        self.with(partition, |own| own.manifest.clone())
    }

    pub fn unsealed_bytes(&self) -> u64 {
        self.state.read().unsealed_bytes
    }

    /// Takes in a read that began at or before the partition's position. So many batches are decoded at once.
    ///
    /// It stops before a record at or after `strict_from` that does not fit, and gives that record.
    pub fn take(
        &self,
        partition: u32,
        fetch: &Fetch,
        limits: Limits,
        threads: usize,
        strict_from: Option<u64>,
    ) -> Result<Option<Reject>> {
        let records: Vec<_> = fetch.records(self.with(partition, Partition::position)).collect();
        let batch_rows =
            records.len().div_ceil(threads).clamp(SMALL_PART_ROWS, BATCH_ROWS).min(self.schema.batch_rows());
        let mut rest = &records[..];
        while self.with(partition, Partition::position) < fetch.next {
            let mut in_run = self.consuming(partition).map_or(0, |open| open.records);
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
                let is_strict = |reject: &&Reject| strict_from.is_some_and(|from| reject.offset >= from);
                let Some(reject) = decoded.rejects.iter().find(is_strict) else {
                    self.add(partition as usize, (slice, end), decoded, &keys, limits)?;
                    continue;
                };
                if reject.offset > self.with(partition, Partition::position) {
                    let before =
                        (&slice[..slice.partition_point(|record| record.offset < reject.offset)], reject.offset);
                    let (decoded, keys) = decode(&before)?;
                    self.add(partition as usize, before, decoded, &keys, limits)?;
                }
                return Ok(Some(reject.clone()));
            }
        }
        Ok(None)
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
        let rejected_keys = self.keys_of_rejects(&rejects)?;
        let newest = records.iter().map(|record| record.timestamp).max();
        let log_bytes = records.iter().map(|record| (RECORD_BYTES + record.body.0.len()) as u64).sum::<u64>();
        let state = &mut *self.state.write();
        let batch =
            state.index.fill_in_versions(&self.schema, (partition, &state.partitions[partition].parts), batch, keys)?;
        let size = state.add_part(&self.schema, partition, batch, keys) + size_of_rejects(&rejects);
        state.change(partition, |own| {
            own.newest = own.newest.max(newest);
            own.rejected_keys.add(rejected_keys);
            let open = own.unsealed.extend(own.position()..end, size as u64, rejects, &unknown);
            (open.records, open.log_bytes) = (open.records + records.len() as u64, open.log_bytes + log_bytes);
            if open.records >= limits.records || open.size >= limits.bytes {
                own.unsealed.close_before(u64::MAX);
            }
            own.tidy(&self.schema)
        })
    }

    /// Counts some offsets that have just been taken in as lost, since they may have been deletes that compaction removed.
    pub fn count_as_lost(&self, partition: u32, offsets: Range<u64>) {
        self.state.write().partitions[partition as usize].unsealed.count_as_lost(offsets);
    }

    /// Gives the greatest timestamp that a partition has read, or `None` if it has read no record.
    pub fn newest(&self, partition: u32) -> Option<i64> {
        self.with(partition, |own| own.newest)
    }

    /// Goes on from `start`, since retention has removed all before it.
    pub fn lose_until(&self, partition: u32, start: u64) {
        self.state.write().change(partition as usize, |own| own.unsealed.lose(own.position()..start));
    }
}
