//! Defines what a partitioned log does. Start at [`Log`], which `weirgate-log-embedded` and `weirgate-log-kafka`
//! implement. Code that uses the trait does not know which engine it is on.

mod cache;
mod error;
mod watching;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
pub use cache::{READ_BYTES, ReadCache};
pub use error::{Error, Result};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
pub use watching::{EndWatch, NewEnds};
use weirgate_ids::Offset;
use weirgate_record::{Chunk, RecordRef};

/// A stream's id tells it from an earlier stream of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(pub u128);

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Names one partition. It includes the stream's id, so it never refers to a later stream of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PartitionId {
    pub stream: Arc<str>,
    pub stream_id: StreamId,
    pub index: u32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of stream {}", self.index, self.stream)
    }
}

/// A stream's layout is its settings: how many partitions it has, how it is stored, and how much of it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamLayout {
    pub partitions: u32,
    /// A partition starts a new file once its last file has this many bytes.
    pub file_size: u64,
    /// If this is true, appends may use the disk space that is kept back for when the disk is full.
    pub uses_reserve: bool,
    /// A record expires this many milliseconds after it was written, by this machine's clock. See [`Log::usage`].
    pub max_age: Option<u64>,
    /// A partition's oldest records expire once the partition has more than this many bytes.
    pub max_size: Option<u64>,
}

impl StreamLayout {
    /// Makes a layout that has no limit of age or size, and does not use the reserve.
    pub const fn new(partitions: u32, file_size: u64) -> Self {
        Self { partitions, file_size, uses_reserve: false, max_age: None, max_size: None }
    }

    /// Returns true if the stream has a limit of age or of size.
    pub fn has_limits(&self) -> bool {
        self.max_age.is_some() || self.max_size.is_some()
    }
}

/// Says whether the log removes a record once a later record has the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    Off,
    /// The log compacts the stream, and also removes a delete once that has been there for `delete_retention`. A reader
    /// that takes longer than that to go from a record to its delete may never see the delete.
    On {
        delete_retention: Duration,
    },
    /// The stream's settings cannot be read.
    Unknown,
}

/// Says how old the answer of [`Log::usage`] may be, on an engine where a new answer costs a call to a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Freshness {
    /// The answer must be as of some moment after the call began.
    Exact,
    /// The answer must be as new as for `Exact`, but the caller needs only the end and the uncommitted offsets.
    End,
    /// While records are being fetched and read, the answer may be as of the last fetch. Otherwise it is exact.
    Flowing,
    /// The answer may be a second old, if its end is at this offset or later. The caller needs only the bounds.
    Reaching(Offset),
}

/// Says how much a partition holds, and how it stands against its stream's limits of age and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bounds: Bounds,
    /// Fetches, or this process's own appends, have shown that this many offsets are written past `bounds.end`.
    pub unseen: u64,
    /// An open transaction holds back this many offsets past `bounds.end`.
    pub uncommitted: u64,
    /// The partition takes this much disk space. It is `None` if the engine cannot tell.
    pub bytes: Option<u64>,
    /// The records before this offset are past a limit.
    pub expired_before: Offset,
    /// The records before this offset are past four fifths of a limit.
    pub expiring_before: Offset,
    /// After this much time, more records will be past the limit of age, if nothing is written meanwhile.
    pub next_expiry: Option<Duration>,
}

/// Describes a stream as it was when the log was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamInfo {
    pub name: Arc<str>,
    pub id: StreamId,
    pub layout: StreamLayout,
}

impl StreamInfo {
    pub fn partition(&self, index: u32) -> PartitionId {
        PartitionId { stream: self.name.clone(), stream_id: self.id, index }
    }

    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> + Send + '_ {
        (0..self.layout.partitions).map(|index| self.partition(index))
    }
}

/// A partition holds offsets `start..end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub start: Offset,
    pub end: Offset,
}

/// A fetch is the result of a read. It has every record from the offset that was asked for up to `next`.
///
/// An offset in that range that has no record is a gap. The first chunk may also hold earlier records. No record is
/// there twice.
#[derive(Clone, Debug, Default)]
pub struct Fetch {
    pub chunks: Vec<Chunk>,
    /// The next read should start at this offset.
    pub next: Offset,
}

impl Fetch {
    /// Iterates over the records at offset `from` and later.
    pub fn records(&self, from: Offset) -> impl Iterator<Item = RecordRef<'_>> {
        self.chunks.iter().flat_map(Chunk::records).skip_while(move |record| record.offset < from)
    }

    /// Returns the records whose bodies have more than `bytes`. Chunks that are too small to hold one are not decoded.
    pub fn records_larger_than(&self, bytes: usize) -> impl Iterator<Item = RecordRef<'_>> {
        let large_chunks = self.chunks.iter().filter(move |chunk| chunk.size() > bytes);
        large_chunks.flat_map(Chunk::records).filter(move |record| record.body.0.len() > bytes)
    }

    /// Extends this fetch with `later`, which must begin at or before `self.next`. Returns how many bytes were added.
    ///
    /// Returns `None`, and changes nothing, if that would repeat records. This can happen because two reads of Kafka
    /// may cut their chunks at different offsets.
    pub fn join(&mut self, later: &Self) -> Option<usize> {
        let first_new = later.chunks.partition_point(|chunk| chunk.end() <= self.next);
        let new_chunks = &later.chunks[first_new..];
        let would_repeat_records =
            !self.chunks.is_empty() && new_chunks.first().is_some_and(|first| first.base() < self.next);
        if would_repeat_records {
            return None;
        }
        self.chunks.extend_from_slice(new_chunks);
        self.next = self.next.max(later.next);
        Some(new_chunks.iter().map(Chunk::size).sum())
    }
}

/// A watcher is told a partition's new end after each append, and its last end once more when the stream is deleted.
///
/// It is called on the engine's threads, so it must not block.
pub trait Watcher: Send + Sync {
    fn moved(&self, end: Offset);
}

/// This future stands for an append that is under way. It resolves to the offset of the append's last record.
pub type Appending = BoxFuture<'static, Result<Offset>>;

/// These are the ways in which one engine of the log can differ from another. The embedded log has none of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// Several nodes can use the log at once, so they need heartbeats, and shards and replicas can move between them.
    pub has_many_nodes: bool,
    /// Other programs can create, delete, read and write its streams, without telling any node.
    pub has_other_clients: bool,
    /// The log itself removes the records that are past a stream's limit of age or size.
    pub applies_limits: bool,
    /// The log is reached over a network. A call can be slow or be refused, and can fail for a while and then work
    /// again.
    pub is_remote: bool,
}

/// A log keeps streams, each of which has partitions that records are appended to.
///
/// A call on a partition fails with [`Error::NoSuchStream`] if its stream was deleted, even if a stream of the same
/// name has been made since.
#[async_trait]
pub trait Log: Send + Sync {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo>;

    /// Describes a stream. The answer may be a moment old.
    async fn stream(&self, name: &str) -> Result<StreamInfo>;

    /// Describes a stream as of some moment after this call began, whereas [`Log::stream`] may be a moment old.
    async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        self.stream(name).await
    }

    /// Describes all streams, in the order of their names.
    async fn streams(&self) -> Result<Vec<StreamInfo>>;

    /// Changes a stream's layout. Partitions can be added, but not removed.
    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo>;

    async fn delete_stream(&self, name: &str) -> Result<()>;

    /// Appends chunks to a partition. They are queued before this returns, so appends that succeed are in the log in
    /// the order of the calls.
    ///
    /// Success means that the records are durable, and only durable records can be read. After an error, the first few
    /// records may still be in the log, unless [`Error::wrote_nothing`] says otherwise.
    fn append(&self, partition: &PartitionId, chunks: Vec<Chunk>) -> Appending;

    /// Reads about `max_bytes` of records. A read always makes progress unless `from` is the end, and it never waits
    /// for new records.
    async fn read(&self, partition: &PartitionId, from: Offset, max_bytes: usize) -> Result<Fetch>;

    /// Returns the offsets at which a partition starts and ends.
    async fn bounds(&self, partition: &PartitionId) -> Result<Bounds>;

    /// Returns a partition's bounds, for a consumer that has already `reached` some offset.
    ///
    /// An end before that offset would stop the consumer, so an engine whose answer may be out of date asks again
    /// before it returns such an end.
    async fn bounds_for(&self, partition: &PartitionId, _reached: Offset) -> Result<Bounds> {
        self.bounds(partition).await
    }

    /// Measures a partition against its stream's limits.
    ///
    /// The caller is to trim the records that have expired. An engine that removes them itself reports none as expired.
    async fn usage(&self, partition: &PartitionId, freshness: Freshness) -> Result<Usage>;

    /// Returns the offset of the first record whose timestamp is at least `timestamp`, or the end if there is none.
    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<Offset>;

    /// Durably moves a partition's start up to `start`. A value below the present start changes nothing.
    async fn trim(&self, partition: &PartitionId, start: Offset) -> Result<()>;

    /// Tells `watcher` of the partition's new ends until the watcher is dropped. Callers use this through [`EndWatch`].
    ///
    /// Ask for [`Log::bounds`] afterwards, so as not to miss an append that came before the watch began.
    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()>;

    /// Prepares for a clean stop. If the process ends without this call, nothing that was acknowledged is lost.
    async fn close(&self) {}

    /// Says how this log differs from one that a single process has to itself, on its own disk.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Returns the calls that only Kafka has, such as those on its consumer groups. Another engine returns `None`.
    fn shared(&self) -> Option<&dyn SharedLog> {
        None
    }
}

/// These calls exist only on a log that a node shares with other programs.
///
/// A *group* here is one of the log's own consumer groups, in which other programs keep their positions.
#[async_trait]
pub trait SharedLog: Send + Sync {
    /// Fails if the stream could not be trusted with a journal. Returns a warning for each way that it could be safer.
    async fn check_journal(&self, stream: &str) -> Result<Vec<String>>;

    /// Returns the end that earlier reads or calls last reported, and when they did, without asking a server.
    ///
    /// That end may include the records of an open transaction. Returns `None` if no end has been reported.
    fn known_end(&self, partition: &PartitionId) -> Option<(Offset, Instant)>;

    /// Returns whether the log compacts a stream, by the settings that were last read, without asking a server.
    fn compaction(&self, stream: &str) -> Compaction;

    /// Fails unless this node was started with permission to change, truncate and delete the stream.
    fn check_may_change(&self, stream: &str) -> Result<()>;

    /// Fails if this node may not trim the stream, or if the log would refuse to.
    async fn check_may_trim(&self, stream: &StreamInfo) -> Result<()>;

    async fn has_members(&self, group: &str) -> Result<bool>;

    /// Returns a group's committed offsets in a stream, by partition. A partition where it has none is left out.
    async fn offsets_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, Offset>>;

    /// Returns each group's name, with the first offset that the group still needs in each partition of a stream.
    ///
    /// This includes share groups, and groups whose members are reading but have committed nothing.
    async fn all_offsets(&self, stream: &StreamInfo) -> Result<Vec<(String, BTreeMap<u32, Offset>)>>;

    /// Sets a group's committed offsets in a stream, by partition. It fails if the group has members.
    async fn commit_offsets(&self, group: &str, stream: &str, offsets: &BTreeMap<u32, Offset>) -> Result<()>;

    /// Deletes a group. It is no error if the group does not exist.
    async fn delete_group(&self, group: &str) -> Result<()>;
}
