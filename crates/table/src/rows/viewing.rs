//! What queries, lookups and reports see. Each sees the whole table at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use weirgate_api::{self as api, Error, SegmentState};

use super::index::Key;
use super::part::locate;
use super::ranges::Ranges;
use super::{Partition, Rows, State};
use crate::decode::{Decoder, Unknown, key_text};
use crate::sql::write_rows;
use crate::store::{Folder, Held, formats};
use crate::{Reject, Result, Schema, Segment, StoredFile};

/// How far into the stream an answer reaches.
pub struct Extent {
    pub positions: Vec<u64>,
    pub newest: Option<i64>,
    /// Offsets that were lost or skipped.
    pub missing: u64,
}

pub struct Snapshot {
    pub(crate) schema: Arc<Schema>,
    /// Of an append table, each with its number of rows.
    pub(crate) files: Vec<(Arc<Held>, StoredFile, u64)>,
    /// In an upsert table, each with the rows that are shown.
    pub(crate) batches: Vec<(RecordBatch, Option<BooleanArray>, Ranges)>,
    pub extent: Extent,
}

#[derive(Default)]
pub struct Summary {
    pub rows: u64,
    pub rejects: u64,
    pub skipped: u64,
    pub segments: u64,
    pub bytes: u64,
    pub index_bytes: u64,
    pub unknown_fields: BTreeMap<String, u64>,
    /// For each partition: its position, and the offsets that it has lost.
    pub partitions: Vec<(u64, u64)>,
}

/// Some of a partition's.
pub struct Rejects {
    pub partition: u32,
    stored: Option<(Folder, StoredFile, Arc<Held>)>,
    unsealed: Vec<Reject>,
}

impl Rejects {
    pub fn read(self) -> Result<Vec<Reject>> {
        self.stored.map_or(Ok(self.unsealed), |(folder, file, _held)| formats::read_rejects(&folder, &file))
    }
}

impl State {
    fn extent(&self) -> Extent {
        Extent {
            positions: self.partitions.iter().map(Partition::position).collect(),
            newest: self.newest,
            missing: self.partitions.iter().map(|partition| partition.missing).sum(),
        }
    }
}

impl Rows {
    pub fn snapshot(&self) -> Snapshot {
        let (state, is_upsert) = (self.state.read(), self.schema.is_upsert);
        let (mut files, mut batches) = (Vec::new(), Vec::new());
        for Partition { ledger, held, parts, .. } in &state.partitions {
            let file = |segment: &Segment| {
                segment.file.as_ref().map(|file| (held[&file.name].clone(), file.clone(), segment.rows))
            };
            files.extend(ledger.segments.iter().filter(|_| !is_upsert).filter_map(file));
            batches.extend(parts.iter().map(|part| {
                (part.batch.clone(), is_upsert.then(|| part.shown.finish_cloned().into()), part.ranges.clone())
            }));
        }
        Snapshot { schema: self.schema.clone(), files, batches, extent: state.extent() }
    }

    /// For each key a JSON object, or nothing if it has no row. Only for an upsert table.
    pub fn lookup(&self, keys: &[impl AsRef<[u8]>]) -> Result<(Vec<String>, Extent)> {
        let keys = match self.schema.primary_key.is_empty() {
            true => keys.iter().map(|key| Key::of(key_text(key.as_ref()).as_bytes(), self.seed)).collect(),
            false => {
                let mut decoder = Decoder::new(&self.schema, 0);
                keys.iter().try_for_each(|key| decoder.push_key(key.as_ref())).map_err(Error::invalid)?;
                self.keys_of(&decoder.finish()?.batch)?
            }
        };
        let state = self.state.read();
        let shown = |(partition, offset): (usize, u64)| {
            let parts = &state.partitions[partition].parts;
            let (part, row) = locate(parts, offset);
            parts[part].shown.get_bit(row).then(|| (parts[part].batch.clone(), row))
        };
        let (found, extent): (Vec<_>, _) =
            (keys.into_iter().map(|key| state.index.winners(key).find_map(shown)).collect(), state.extent());
        drop(state);
        let (names, mut left) = (&self.schema.json_names, api::limits::MESSAGE_BYTES * 3);
        let as_json = |found: Option<(RecordBatch, usize)>| {
            let mut text =
                found.map_or(Ok(String::new()), |(batch, row)| write_rows(names, &batch, &mut (row..row + 1)))?;
            text.pop();
            left = left.checked_sub(text.len()).ok_or_else(|| {
                Error::new(api::Reason::TooLarge, "those rows are too large for one answer; ask for fewer")
            })?;
            Ok(text)
        };
        Ok((found.into_iter().map(as_json).collect::<Result<_>>()?, extent))
    }

    pub fn summary(&self) -> Summary {
        let (state, mut summary, mut unknown) = (self.state.read(), Summary::default(), Unknown::default());
        for partition in &state.partitions {
            let mut lost = 0;
            for segment in &partition.ledger.segments {
                (summary.rows, summary.rejects) = (summary.rows + segment.rows, summary.rejects + segment.rejects);
                summary.skipped += if segment.is_skipped { segment.end - segment.start } else { 0 };
                summary.segments += u64::from(!segment.is_skipped);
                summary.bytes += segment.files().map(|file| file.bytes).sum::<u64>();
                unknown.add_all(&segment.unknown_fields);
                lost += segment.lost;
            }
            for run in &partition.runs {
                (summary.rows, summary.rejects) = (summary.rows + run.rows, summary.rejects + run.rejects.len() as u64);
                unknown.add_all(&run.unknown.0);
                lost += run.lost;
            }
            summary.partitions.push((partition.position(), lost));
        }
        let rows = if self.schema.is_upsert { state.index.rows_shown } else { summary.rows };
        Summary { rows, index_bytes: state.index.bytes(), unknown_fields: unknown.0, ..summary }
    }

    pub fn segments(&self) -> Vec<api::Segment> {
        let mut all = Vec::new();
        for (partition, Partition { ledger, runs, .. }) in (0..).zip(&self.state.read().partitions) {
            let describe = |start, end, state: SegmentState, rows, rejects| api::Segment {
                partition,
                start,
                end,
                state: state.into(),
                rows,
                rejects,
                ..Default::default()
            };
            for Segment { start, end, rows, rejects, file, is_skipped, .. } in &ledger.segments {
                let state = if *is_skipped { SegmentState::Skipped } else { SegmentState::Online };
                let (file, bytes) = file
                    .as_ref()
                    .map(|file| (self.folder.path_of(file).display().to_string(), file.bytes))
                    .unwrap_or_default();
                all.push(api::Segment { file, bytes, ..describe(*start, *end, state, *rows, *rejects) });
            }
            for run in runs {
                let state = if run.is_open { SegmentState::Consuming } else { SegmentState::Sealed };
                all.push(describe(run.start, run.end, state, run.rows, run.rejects.len() as u64));
            }
        }
        all
    }

    /// By partition and offset.
    pub fn rejects(&self) -> Vec<Rejects> {
        let mut all = Vec::new();
        for (partition, Partition { ledger, held, runs, .. }) in (0..).zip(&self.state.read().partitions) {
            for file in ledger.segments.iter().filter_map(|segment| segment.reject_file.as_ref()) {
                all.push(Rejects {
                    partition,
                    stored: Some((self.folder.clone(), file.clone(), held[&file.name].clone())),
                    unsealed: Vec::new(),
                });
            }
            all.push(Rejects {
                partition,
                stored: None,
                unsealed: runs.iter().flat_map(|run| run.rejects.clone()).collect(),
            });
        }
        all
    }
}
