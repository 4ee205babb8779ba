//! Describes a replica's rows and segments, for status reports and metrics. Each description shows all its partitions
//! as they were at one moment.

use std::collections::BTreeMap;

use weirgate_api::{self as api, SegmentCopy, SegmentState};
use weirgate_ids::Offset;
use weirgate_manifest::Segment;

use super::part::count_in;
use super::unsealed::RunSpan;
use super::{Gaps, PartitionRows, Rows};
use crate::decode::UnknownFields;

/// The totals for some of a table's partitions.
#[derive(Default)]
pub struct Summary {
    /// The number of rows that queries see. In an upsert table, this is always the number for the whole table.
    pub rows: u64,
    /// The number of stored segments, without those that stand for offsets which a seek skipped.
    pub segments: u64,
    /// The size of the segments' files.
    pub bytes: u64,
    /// The memory that an upsert table's key index takes.
    pub index_bytes: u64,
    /// How often each field that is not a column has appeared.
    pub unknown_fields: BTreeMap<String, u64>,
    pub partitions: Vec<PartitionSummary>,
}

/// The totals for one partition.
pub struct PartitionSummary {
    /// The next offset to read.
    pub position: Offset,
    pub gaps: Gaps,
    /// The number of rows, including those that an upsert table does not show.
    pub rows: u64,
    /// The number of rows whose records had no field that is a column.
    pub unmatched_rows: u64,
}

impl PartitionRows {
    /// Returns the number of stored and unsealed rows, including those that an upsert table does not show.
    fn row_count(&self) -> u64 {
        let stored: u64 = self.manifest.segments.iter().map(|segment| segment.rows).sum();
        stored + count_in(&self.parts, &(self.manifest.position..Offset::MAX))
    }

    /// Returns the counts of the unknown fields in both the unsealed and the stored records.
    fn unknown_fields(&self) -> UnknownFields {
        let mut fields = self.unsealed.unknown_fields_before(Offset::MAX);
        for segment in &self.manifest.segments {
            fields.add_all(&segment.unknown_fields);
        }
        fields
    }

    /// Describes a run that is not stored yet as a segment. `partition` is this partition's number.
    fn describe_run(&self, partition: u32, run: RunSpan) -> api::Segment {
        let state = if run.is_open { SegmentState::Consuming } else { SegmentState::Sealed };
        api::Segment {
            partition,
            start: run.offsets.start,
            end: run.offsets.end,
            state: state.into(),
            rows: count_in(&self.parts, &run.offsets),
            rejects: self.unsealed.rejects_in(&run.offsets).len() as u64,
            lost: self.unsealed.lost_in(&run.offsets),
            ..Default::default()
        }
    }
}

impl Rows {
    /// Returns the totals for `partitions`, whether or not they are loaded.
    pub fn summary(&self, partitions: &[u32]) -> Summary {
        let state = self.state.read();
        let mut summary = Summary { index_bytes: state.index.memory_bytes(), ..Summary::default() };
        let mut all_unknown_fields = UnknownFields::default();
        for (_, rows) in state.select(partitions) {
            for segment in &rows.manifest.segments {
                if !segment.is_skipped {
                    summary.segments += 1;
                }
                summary.bytes += segment.files().map(|file| file.bytes).sum::<u64>();
            }
            let mut unknown_fields = rows.unknown_fields();
            let unmatched_rows = unknown_fields.counts.remove(UnknownFields::ALL_FIELDS).unwrap_or(0);
            all_unknown_fields.add_all(&unknown_fields.counts);
            let row_count = rows.row_count();
            summary.rows += row_count;
            summary.partitions.push(PartitionSummary {
                position: rows.position(),
                gaps: rows.gaps(),
                rows: row_count,
                unmatched_rows,
            });
        }
        if self.schema.is_upsert {
            summary.rows = state.index.rows_shown;
        }
        summary.unknown_fields = all_unknown_fields.counts;
        summary
    }

    /// Describes the stored segments and the unsealed runs of `partitions`. `node` is this node's name.
    pub fn segments(&self, partitions: &[u32], node: &str) -> Vec<api::Segment> {
        let state = self.state.read();
        let mut described = Vec::new();
        for (partition, rows) in state.select(partitions) {
            for segment in &rows.manifest.segments {
                described.push(self.describe_stored(partition, rows, segment, node));
            }
            for run in rows.unsealed.runs() {
                described.push(rows.describe_run(partition, run));
            }
        }
        described
    }

    /// Describes a stored segment. If the segment is online, the description says how its files came to this node.
    fn describe_stored(&self, partition: u32, rows: &PartitionRows, segment: &Segment, node: &str) -> api::Segment {
        let state = if segment.is_skipped {
            SegmentState::Skipped
        } else if segment.files().any(|file| self.folder.is_damaged(file)) {
            SegmentState::Damaged
        } else {
            SegmentState::Online
        };
        let mut replicas = Vec::new();
        if state == SegmentState::Online
            && let Some(source) = rows.sources.get(&segment.start)
        {
            replicas.push(SegmentCopy { node: node.into(), source: *source as i32 });
        }
        api::Segment {
            partition,
            start: segment.start,
            end: segment.end,
            state: state.into(),
            rows: segment.rows,
            rejects: segment.rejects,
            lost: segment.lost,
            file: segment.file.as_ref().map(|file| self.folder.describe(file)).unwrap_or_default(),
            bytes: segment.file.as_ref().map_or(0, |file| file.bytes),
            replicas,
        }
    }
}
