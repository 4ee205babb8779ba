//! A shard's commits are these Protocol Buffers messages. They are stored, so their tags must never be reused.

use prost::Message;
use weirgate_dispatch::Delta;
use weirgate_manifest::ManifestDelta;

use crate::catalog::GroupKey;

/// This is one commit, which takes effect whole.
#[derive(Clone, PartialEq, Message)]
pub struct Commit {
    #[prost(message, repeated, tag = "1")]
    pub groups: Vec<GroupEntry>,
    #[prost(message, repeated, tag = "2")]
    pub partitions: Vec<PartitionEntry>,
    #[prost(message, repeated, tag = "3")]
    pub tables: Vec<ManifestEntry>,
}

/// This is a change to one table's manifest in one partition.
#[derive(Clone, PartialEq, Message)]
pub struct ManifestEntry {
    /// This is the number in the table's `TableId`.
    #[prost(fixed64, tag = "1")]
    pub table: u64,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// This is `None` if the manifest has been deleted for good.
    #[prost(message, optional, tag = "3")]
    pub delta: Option<ManifestDelta>,
}

/// This is a partition's committed start, with those of its cursors that have changed.
#[derive(Clone, PartialEq, Message)]
pub struct PartitionEntry {
    #[prost(bytes, tag = "1")]
    pub stream_id: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// This is `None` if the shard keeps nothing of the partition any more, neither a start nor any cursor.
    #[prost(uint64, optional, tag = "3")]
    pub start: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub cursors: Vec<CursorEntry>,
}

/// This entry sets or deletes one cursor. Its fields are described at [`Cursor`](super::Cursor).
#[derive(Clone, PartialEq, Message)]
pub struct CursorEntry {
    #[prost(string, tag = "1")]
    pub id: String,
    /// This is `None` if the cursor was deleted.
    #[prost(uint64, optional, tag = "2")]
    pub offset: Option<u64>,
    #[prost(uint64, tag = "3")]
    pub ttl: u64,
    #[prost(uint64, tag = "4")]
    pub expires: u64,
    #[prost(uint32, tag = "5")]
    pub covers: u32,
    #[prost(uint64, optional, tag = "6")]
    pub went_back_to: Option<u64>,
}

/// This is a change to one group's delivery state in one partition.
#[derive(Clone, PartialEq, Message)]
pub struct GroupEntry {
    #[prost(bytes, tag = "1")]
    pub stream_id: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(string, tag = "3")]
    pub group: String,
    /// This is `None` if the delivery state has been deleted for good.
    #[prost(message, optional, tag = "4")]
    pub delta: Option<Delta>,
}

impl GroupEntry {
    pub fn new(group: &GroupKey, partition: u32, delta: Option<Delta>) -> Self {
        Self { stream_id: group.stream_id_bytes(), partition, group: group.name.to_string(), delta }
    }
}
