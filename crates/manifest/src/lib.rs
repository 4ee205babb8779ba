//! A [`Manifest`] is what the journal keeps of one table in one partition: its segments and their files. This crate
//! does no I/O.
//!
//! The messages here are stored, so their tags must never be reused. They also go between nodes as JSON, so their
//! fields must keep their JSON names.

mod change;
mod delta;
mod origin;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use serde::{Deserialize, Serialize};
use weirgate_ids::Offset;

pub use self::change::Change;
pub use self::delta::ManifestDelta;
pub use self::origin::Origin;

/// The stored segments of one partition of a table, and how far they reach in the log.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// A seek or an added column starts a new generation. Whatever was read or written for an older one is void.
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    /// Every offset before this one is in a stored segment, or was never the table's to read.
    #[prost(uint64, tag = "2")]
    pub position: u64,
    /// The offset at which the segment that is being written ends, or `None` if no segment is being written.
    #[prost(uint64, optional, tag = "3")]
    pub cut: Option<u64>,
    /// A merge in an upsert table drops rows that newer rows have replaced. A seek to before this offset would remove
    /// such a newer row, and the table would then lack the dropped row that should show again.
    #[prost(uint64, tag = "4")]
    pub covered_until: u64,
    /// The segments are in offset order, and each starts where the previous one ends.
    #[prost(message, repeated, tag = "5")]
    pub segments: Vec<Segment>,
    /// The number of changes that the manifest has had.
    #[prost(uint64, tag = "6")]
    pub revision: u64,
    /// The number of changes that may have touched segments which were stored already.
    #[prost(uint64, tag = "7")]
    pub rewrites: u64,
    /// The id of the node that is to write the segment that ends at `cut`. It is `None` if the replica that proposed
    /// the cut prefers that another replica writes the segment.
    #[prost(fixed64, optional, tag = "8")]
    pub writer: Option<u64>,
    /// The version of the columns that the records from `position` on are read into. It is the number of columns, plus
    /// the number of times that they have changed other than by growing at their end.
    #[prost(uint32, tag = "9")]
    pub columns: u32,
    /// The id of the last seek. A seek that is requested twice is recognised by this, and is not carried out again.
    #[prost(fixed64, tag = "10")]
    pub seek: u64,
    /// If the log has gone back behind the table, this is where the log ended when that was noticed. The table then
    /// needs a seek.
    #[prost(uint64, optional, tag = "11")]
    pub went_back_to: Option<u64>,
    /// The rejects before this offset have been dismissed. This field needs feature level 2.
    #[prost(uint64, tag = "12")]
    pub dismissed_until: u64,
    /// The start of the first segment whose files are known to be damaged. The log keeps the records from here on, so
    /// that the segment can be rebuilt. This field needs feature level 2.
    #[prost(uint64, optional, tag = "13")]
    pub damaged_from: Option<u64>,
}

/// Identifies the state of a manifest that a replica has seen. The fields are copied from [`Manifest`].
///
/// A replica sends this with each change that it proposes, so that a change which is out of date can be refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ManifestVersion {
    pub generation: u64,
    pub position: Offset,
    pub revision: u64,
    pub rewrites: u64,
}

/// The rows and rejects that were read from the offsets `start..end` of a partition, and the files that hold them.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(uint64, tag = "3")]
    pub rows: u64,
    /// The number of bytes that the segment's rows and rejects take in memory.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// The Parquet file of the rows, or `None` if the segment has no rows.
    #[prost(message, optional, tag = "5")]
    pub file: Option<StoredFile>,
    /// The number of records that did not fit the table's columns.
    #[prost(uint64, tag = "6")]
    pub rejects: u64,
    #[prost(message, optional, tag = "7")]
    pub reject_file: Option<StoredFile>,
    /// How often each field that is not a column of the table has appeared.
    #[prost(btree_map = "string, uint64", tag = "8")]
    pub unknown_fields: BTreeMap<String, u64>,
    /// The number of offsets that the log removed before they were read, or whose damaged files were given up. After a
    /// seek into the segment, this is an upper bound.
    #[prost(uint64, tag = "9")]
    pub lost: u64,
    /// The greatest timestamp among the segment's records.
    #[prost(int64, optional, tag = "10")]
    pub newest: Option<i64>,
    /// When the segment was sealed, in milliseconds since 1970 by the server's clock. A merged segment has the latest
    /// time of its parts.
    #[prost(int64, tag = "11")]
    pub sealed_at: i64,
    /// Whether the segment only stands for offsets that a seek passed over.
    #[prost(bool, tag = "12")]
    pub is_skipped: bool,
    /// The number of the segment's rejects that are before the manifest's `dismissed_until`.
    #[prost(uint64, tag = "13")]
    pub dismissed: u64,
    /// A time, in milliseconds since 1970, at which the partition had no record at or after `end`. It is 0 if no such
    /// time is known.
    #[prost(int64, tag = "14")]
    pub complete_as_of: i64,
}

/// A segment's file in the store.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredFile {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// The XXH3 hash of the whole file.
    #[prost(fixed64, tag = "3")]
    pub hash: u64,
}

impl Segment {
    /// Returns the segment's file of rows and its file of rejects, leaving out any that it does not have.
    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.file.iter().chain(&self.reject_file)
    }

    /// Returns true if both segments have the same offsets in the same files, and both or neither were skipped.
    pub fn has_content_of(&self, other: &Self) -> bool {
        let has_same_offsets = self.start == other.start && self.end == other.end;
        has_same_offsets && self.is_skipped == other.is_skipped && self.files().eq(other.files())
    }
}

impl Manifest {
    /// The range of offsets that takes in every segment.
    pub const ALL: Range<Offset> = 0..Offset::MAX;

    pub fn version(&self) -> ManifestVersion {
        ManifestVersion {
            generation: self.generation,
            position: self.position,
            revision: self.revision,
            rewrites: self.rewrites,
        }
    }

    /// Returns the files of all the segments.
    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.segments.iter().flat_map(Segment::files)
    }

    /// Returns the first offset that the log must keep for this table.
    pub fn needed_from(&self) -> Offset {
        self.damaged_from.unwrap_or(self.position)
    }

    /// Returns the indexes in `self.segments` of the segments that start in `offsets`.
    pub fn within(&self, offsets: &Range<Offset>) -> Range<usize> {
        let segments_before = |offset: Offset| self.segments.partition_point(|segment| segment.start < offset);
        // A range whose end is before its start is taken as empty.
        let end = offsets.end.max(offsets.start);
        segments_before(offsets.start)..segments_before(end)
    }
}
