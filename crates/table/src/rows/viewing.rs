//! What queries, lookups and reports see. Each sees its partitions at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use weirgate_api::{self as api, Error, SegmentCopy, SegmentState, text};
use weirgate_manifest::{Manifest, Segment, StoredFile};

use super::index::Key;
use super::part::{count_in, locate};
use super::ranges::Ranges;
use super::{Gaps, Partition, Rows, State};
use crate::decode::{Decoder, Unknown, key_text, keys};
use crate::json_rows::write_rows;
use crate::store::{Folder, Held, formats};
use crate::{Reject, Result, Schema, blocking};

/// How far into the stream an answer reaches.
#[derive(Clone)]
pub struct Extent {
    /// By partition.
    pub positions: Vec<(u32, u64)>,
    pub newest: Option<i64>,
    pub gaps: Gaps,
}

/// A snapshot is what one query sees of a table. It keeps its files from being deleted.
pub struct Snapshot {
    pub schema: Arc<Schema>,
    pub folder: Folder,
    /// Of an append table, each with its number of rows.
    pub files: Vec<(Arc<Held>, StoredFile, u64)>,
    /// In an upsert table, each with the rows that are shown.
    pub batches: Vec<(RecordBatch, Option<BooleanArray>, Ranges)>,
    pub extent: Extent,
}

#[derive(Default)]
pub struct Summary {
    pub rows: u64,
    pub segments: u64,
    pub bytes: u64,
    pub index_bytes: u64,
    pub unknown_fields: BTreeMap<String, u64>,
    pub partitions: Vec<PartitionSummary>,
}

pub struct PartitionSummary {
    pub position: u64,
    pub gaps: Gaps,
    /// Its rows, with those that an upsert table does not show; and those in which no field was a column.
    pub rows: u64,
    pub unmatched_rows: u64,
}

/// These are a partition's rejects in one segment, or those that are not stored yet.
pub struct Rejects {
    stored: Option<(Folder, Arc<Held>, StoredFile)>,
    unsealed: Vec<Reject>,
    dismissed_until: u64,
}

impl Rejects {
    pub fn of(unsealed: Vec<Reject>) -> Self {
        Self { stored: None, unsealed, dismissed_until: 0 }
    }

    pub async fn read(self) -> Result<Vec<Reject>> {
        let Some((folder, _held, file)) = self.stored else { return Ok(self.unsealed) };
        folder.check(&file).await?;
        let mut rejects = blocking(move || formats::read_rejects(&folder, &file)).await?;
        rejects.retain(|reject| reject.offset >= self.dismissed_until);
        Ok(rejects)
    }
}

impl Snapshot {
    /// In an upsert table, with those that are not shown.
    pub fn rows(&self) -> u64 {
        let in_memory = self.batches.iter().map(|(batch, ..)| batch.num_rows() as u64);
        self.files.iter().map(|(.., rows)| *rows).chain(in_memory).sum()
    }
}

impl State {
    fn each<'a>(&'a self, partitions: &'a [u32]) -> impl Iterator<Item = (u32, &'a Partition)> {
        partitions.iter().filter_map(|index| Some((*index, self.partitions.get(*index as usize)?)))
    }

    fn extent(&self, schema: &Schema, partitions: &[u32]) -> Option<Extent> {
        let mut extent =
            Extent { positions: Vec::with_capacity(partitions.len()), newest: None, gaps: Gaps::default() };
        for (index, own) in self.each(partitions).filter(|(_, own)| own.is_whole) {
            extent.positions.push((index, own.position()));
            extent.newest = extent.newest.max(own.newest);
            extent.gaps = [extent.gaps, own.gaps()].into_iter().sum();
        }
        // Which of an upsert table's rows are shown depends on all its partitions.
        let is_all = !schema.is_upsert || partitions.len() == self.partitions.len();
        (is_all && extent.positions.len() == partitions.len()).then_some(extent)
    }
}

/// Those that give an `Option` give none unless all of `partitions` are whole, and in an upsert table they are all there are.
impl Rows {
    pub fn extent(&self, partitions: &[u32]) -> Option<Extent> {
        self.state.read().extent(&self.schema, partitions)
    }

    pub fn snapshot(&self, partitions: &[u32]) -> Option<Snapshot> {
        let (state, is_upsert) = (self.state.read(), self.schema.is_upsert);
        let (extent, mut files, mut batches) = (state.extent(&self.schema, partitions)?, Vec::new(), Vec::new());
        for (_, Partition { manifest, held, parts, .. }) in state.each(partitions) {
            let file = |segment: &Segment| {
                segment.file.as_ref().map(|file| (held[&file.name].clone(), file.clone(), segment.rows))
            };
            files.extend(manifest.segments.iter().filter(|_| !is_upsert).filter_map(file));
            batches.extend(parts.iter().map(|part| {
                (part.batch.clone(), is_upsert.then(|| part.shown.finish_cloned().into()), part.ranges.clone())
            }));
        }
        Some(Snapshot { schema: self.schema.clone(), folder: self.folder.clone(), files, batches, extent })
    }

    /// For each key a JSON object, or nothing if it has no row. Only for an upsert table, whose name is `table`.
    pub fn lookup(
        &self,
        table: &str,
        partitions: &[u32],
        given: &[impl AsRef<[u8]>],
    ) -> Result<Option<(Vec<String>, Extent)>> {
        let keys: Vec<_> = match self.schema.primary_key.is_empty() {
            true => given.iter().map(|key| Key::of(key_text(key.as_ref()).as_bytes(), self.seed)).collect(),
            false => {
                let mut decoder = Decoder::new(&self.schema, 0);
                let push = |key: &[u8]| decoder.push_key(&keys::as_typed(key, self.schema.primary_key.len()));
                given.iter().map(AsRef::as_ref).try_for_each(push).map_err(Error::invalid)?;
                self.keys_of(&decoder.finish()?.batch)?
            }
        };
        let state = self.state.read();
        let Some(extent) = state.extent(&self.schema, partitions) else { return Ok(None) };
        for (key, given) in keys.iter().zip(given).filter(|_| extent.gaps.rejected > 0) {
            if let Some((partition, offset)) = state.standing_reject(&self.schema, *key) {
                let key = text::printable(given.as_ref());
                let message = format!(
                    "the newest record of key \"{}\", at offset {offset} of partition {partition}, did not fit table {table}, so its row is \
                     not known; `weirgate table rejects {table}` says why",
                    text::cut(&key, 200)
                );
                return Err(Error::new(api::Reason::Rejected, message));
            }
        }
        let shown = |(partition, offset): (usize, u64)| {
            let parts = &state.partitions[partition].parts;
            let (part, row) = locate(parts, offset);
            parts[part].shown.get_bit(row).then(|| (parts[part].batch.clone(), row))
        };
        let found: Vec<_> = keys.into_iter().map(|key| state.index.winners(key).find_map(shown)).collect();
        drop(state);
        let (names, mut left) = (&self.json_names, api::limits::ROWS_BYTES);
        let as_json = |found: Option<(RecordBatch, usize)>| {
            let mut text =
                found.map_or(Ok(String::new()), |(batch, row)| write_rows(names, &batch, &mut (row..row + 1)))?;
            text.pop();
            left = left.checked_sub(text.len()).ok_or_else(|| {
                Error::new(api::Reason::TooLarge, "those rows are too large for one answer; ask for fewer")
            })?;
            Ok(text)
        };
        Ok(Some((found.into_iter().map(as_json).collect::<Result<_>>()?, extent)))
    }

    pub fn summary(&self, partitions: &[u32]) -> Summary {
        let (state, mut summary, mut unknown) = (self.state.read(), Summary::default(), Unknown::default());
        for (_, partition) in state.each(partitions) {
            let mut rows = count_in(&partition.parts, &(partition.manifest.position..u64::MAX));
            let mut own_unknown = partition.unsealed.unknown_before(u64::MAX);
            for segment in &partition.manifest.segments {
                rows += segment.rows;
                summary.segments += u64::from(!segment.is_skipped);
                summary.bytes += segment.files().map(|file| file.bytes).sum::<u64>();
                own_unknown.add_all(&segment.unknown_fields);
            }
            let unmatched_rows = own_unknown.0.remove(Unknown::ALL_FIELDS).unwrap_or(0);
            unknown.add_all(&own_unknown.0);
            summary.rows += rows;
            summary.partitions.push(PartitionSummary {
                position: partition.position(),
                gaps: partition.gaps(),
                rows,
                unmatched_rows,
            });
        }
        let rows = if self.schema.is_upsert { state.index.rows_shown } else { summary.rows };
        Summary { rows, index_bytes: state.index.bytes(), unknown_fields: unknown.0, ..summary }
    }

    /// `node` is this one's name.
    pub fn segments(&self, partitions: &[u32], node: &str) -> Vec<api::Segment> {
        let mut all = Vec::new();
        for (partition, Partition { manifest, sources, parts, unsealed, .. }) in self.state.read().each(partitions) {
            let describe = |start, end, state: SegmentState, rows, rejects| api::Segment {
                partition,
                start,
                end,
                state: state.into(),
                rows,
                rejects,
                ..Default::default()
            };
            for segment @ Segment { start, end, rows, rejects, file, is_skipped, .. } in &manifest.segments {
                let is_damaged = segment.files().any(|file| self.folder.is_damaged(file));
                let state = match (is_skipped, is_damaged) {
                    (true, _) => SegmentState::Skipped,
                    (_, true) => SegmentState::Damaged,
                    _ => SegmentState::Online,
                };
                let (file, bytes) =
                    file.as_ref().map(|file| (self.folder.describe(file), file.bytes)).unwrap_or_default();
                let source = sources.get(start).filter(|_| state == SegmentState::Online);
                let replicas =
                    Vec::from_iter(source.map(|source| SegmentCopy { node: node.into(), source: *source as i32 }));
                all.push(api::Segment {
                    file,
                    bytes,
                    replicas,
                    lost: segment.lost,
                    ..describe(*start, *end, state, *rows, *rejects)
                });
            }
            for (run, is_open) in unsealed.runs() {
                let state = if is_open { SegmentState::Consuming } else { SegmentState::Sealed };
                let (rows, rejects) = (count_in(parts, &run), unsealed.rejects_in(&run).len() as u64);
                all.push(api::Segment {
                    lost: unsealed.lost_in(&run),
                    ..describe(run.start, run.end, state, rows, rejects)
                });
            }
        }
        all
    }

    /// Gives the rejects of a partition that have not been dismissed, by offset.
    pub fn rejects(&self, partition: u32) -> Vec<Rejects> {
        self.with(partition, |Partition { manifest, held, unsealed, .. }| {
            let some = |stored, unsealed| Rejects { stored, unsealed, dismissed_until: manifest.dismissed_until };
            let undismissed = manifest.segments.iter().filter(|segment| segment.dismissed < segment.rejects);
            let files = undismissed.filter_map(|segment| segment.reject_file.clone());
            let stored =
                files.map(|file| some(Some((self.folder.clone(), held[&file.name].clone(), file)), Vec::new()));
            stored.chain([some(None, unsealed.rejects_in(&Manifest::ALL).to_vec())]).collect()
        })
    }
}
