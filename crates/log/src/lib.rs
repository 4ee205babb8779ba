//! This crate says what a partitioned log does. Start at [`Log`], which `weirgate-log-embedded` and
//! `weirgate-log-kafka` implement. Code that uses the trait does not know which engine it is on.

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

/// Tells a stream from an earlier one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(pub u128);

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamLayout {
    pub partitions: u32,
    /// A partition starts a new file once its last is this large.
    pub file_size: u64,
    /// Whether appends may use the space that is kept back for a full disk.
    pub uses_reserve: bool,
    /// Milliseconds since a record was written, by this machine's clock. See [`Log::usage`].
    pub max_age: Option<u64>,
    /// Bytes in each partition.
    pub max_size: Option<u64>,
}

impl StreamLayout {
    pub const fn new(partitions: u32, file_size: u64) -> Self {
        Self { partitions, file_size, uses_reserve: false, max_age: None, max_size: None }
    }

    pub fn has_limits(&self) -> bool {
        self.max_age.is_some() || self.max_size.is_some()
    }
}

/// Whether a log removes the records of a key that later ones replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    Off,
    /// A delete is removed too, once it has been there for this long. A reader that takes longer to go from a record to
    /// its delete may never see the delete.
    On {
        deletes_last: Duration,
    },
    /// The stream's settings cannot be read.
    Unknown,
}

/// How old an answer may be, where a new one costs a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Freshness {
    Exact,
    /// As exact, but only the end and what is uncommitted are wanted.
    End,
    /// While records flow, as of the last fetch.
    Flowing,
    /// A second old, if the end is at this offset or later. Only the bounds are wanted.
    Reaching(u64),
}

/// How a partition stands against its stream's limits of age and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bounds: Bounds,
    /// Offsets past the end: those that fetches have told of, and those that an open transaction holds back.
    pub unseen: u64,
    pub uncommitted: u64,
    pub bytes: Option<u64>,
    /// The records before this offset are past a limit.
    pub expired_before: u64,
    /// Those before this one are past four fifths of a limit.
    pub expiring_before: u64,
    /// In how long more will be too old, if nothing is written.
    pub next_expiry: Option<Duration>,
}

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
    pub start: u64,
    pub end: u64,
}

/// Every record from the offset asked for up to `next`. An offset in that range with no record is a gap.
/// The first chunk may also hold earlier records. No record is there twice.
#[derive(Clone, Debug, Default)]
pub struct Fetch {
    pub chunks: Vec<Chunk>,
    pub next: u64,
}

impl Fetch {
    pub fn records(&self, from: u64) -> impl Iterator<Item = RecordRef<'_>> {
        self.chunks.iter().flat_map(Chunk::records).skip_while(move |record| record.offset < from)
    }

    /// Gives the records whose bodies have more than `bytes`. It opens no chunk that is too small to hold one.
    pub fn records_larger_than(&self, bytes: usize) -> impl Iterator<Item = RecordRef<'_>> {
        let large_chunks = self.chunks.iter().filter(move |chunk| chunk.size() > bytes);
        large_chunks.flat_map(Chunk::records).filter(move |record| record.body.0.len() > bytes)
    }

    /// Goes on with a read that began no later than this one ends, and gives the bytes that it added.
    /// `None` if that would repeat records, since two reads of Kafka cut their chunks at different offsets.
    pub fn join(&mut self, later: &Self) -> Option<usize> {
        let new = &later.chunks[later.chunks.partition_point(|chunk| chunk.end() <= self.next)..];
        if !self.chunks.is_empty() && new.first().is_some_and(|first| first.base() < self.next) {
            return None;
        }
        self.chunks.extend_from_slice(new);
        self.next = self.next.max(later.next);
        Some(new.iter().map(Chunk::size).sum())
    }
}

/// Hears a partition's new end after each append, and its last end once more when it is deleted.
/// It runs on the engine's threads, so it must not block.
pub trait Watcher: Send + Sync {
    fn moved(&self, end: Offset);
}

/// An append under way. It gives the offset of its last record.
pub type Appending = BoxFuture<'static, Result<u64>>;

/// These are the ways in which one engine of the log can differ from another. The embedded log has none of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// Several nodes can use the log at once, so they need heartbeats, and shards and replicas can move between them.
    pub has_many_nodes: bool,
    /// Other programs can create, delete, read and write its streams, without telling any node.
    pub has_other_clients: bool,
    /// The log itself removes the records that are past a stream's limit of age or size.
    pub applies_limits: bool,
    /// The log is reached over a network. A call can be slow or be refused, and can fail for a while and then work again.
    pub is_remote: bool,
}

/// A partitioned log. A call on a partition whose stream was deleted, or deleted and made again,
/// fails with [`Error::NoSuchStream`].
#[async_trait]
pub trait Log: Send + Sync {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo>;

    async fn stream(&self, name: &str) -> Result<StreamInfo>;

    /// As of some moment after this call began, where [`Log::stream`] may be a moment old.
    async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        self.stream(name).await
    }

    /// All streams, by name.
    async fn streams(&self) -> Result<Vec<StreamInfo>>;

    /// Partitions can only be added.
    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo>;

    async fn delete_stream(&self, name: &str) -> Result<()>;

    /// Queues the chunks before it returns, so those that land do so in the order of the calls.
    /// Success means durable, and only durable records can be read. After an error the first
    /// few may still have landed, unless [`Error::wrote_nothing`] says otherwise.
    fn append(&self, partition: &PartitionId, chunks: Vec<Chunk>) -> Appending;

    /// Reads about `max_bytes`, and always makes progress unless `from` is the end. Never waits for records.
    async fn read(&self, partition: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch>;

    async fn bounds(&self, partition: &PartitionId) -> Result<Bounds>;

    /// For a consumer that has `reached` an offset. An end short of that is made sure of, since it stops the consumer.
    async fn bounds_for(&self, partition: &PartitionId, _reached: u64) -> Result<Bounds> {
        self.bounds(partition).await
    }

    /// The caller trims what this says has expired. An engine that does so itself says that nothing has.
    async fn usage(&self, partition: &PartitionId, freshness: Freshness) -> Result<Usage>;

    /// The first offset whose timestamp is at least `timestamp`, or else the end.
    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<u64>;

    /// Durably moves the start up to `start`. A lower value changes nothing.
    async fn trim(&self, partition: &PartitionId, start: u64) -> Result<()>;

    /// Calls `watcher` until it is dropped. Callers use this through [`EndWatch`]. Ask for [`Log::bounds`] afterwards, to miss nothing.
    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()>;

    /// For a clean stop. Leaving it out loses nothing that was acknowledged.
    async fn close(&self) {}

    /// Says how this log differs from one that a single process has to itself, on its own disk.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Gives the calls that only Kafka has, such as those on its consumer groups.
    fn shared(&self) -> Option<&dyn SharedLog> {
        None
    }
}

/// What a log has that is not one node's own. Its *groups* are other programs' positions.
#[async_trait]
pub trait SharedLog: Send + Sync {
    /// Fails if the stream could not be trusted with a journal. Gives a warning for each way that it could be safer.
    async fn check_journal(&self, stream: &str) -> Result<Vec<String>>;

    /// The end that reads or calls last brought, and when. It asks nothing. An open transaction may be counted in.
    fn known_end(&self, partition: &PartitionId) -> Option<(u64, Instant)>;

    /// Whether the log compacts a stream, as last heard. It asks nothing.
    fn compaction(&self, stream: &str) -> Compaction;

    fn check_may_change(&self, stream: &str) -> Result<()>;

    async fn check_may_trim(&self, stream: &StreamInfo) -> Result<()>;

    async fn has_members(&self, group: &str) -> Result<bool>;

    /// By partition, where it has one.
    async fn offsets_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, u64>>;

    /// The first offsets that every group still needs, share groups and members that have committed nothing included.
    async fn all_offsets(&self, stream: &StreamInfo) -> Result<Vec<(String, BTreeMap<u32, u64>)>>;

    async fn commit_offsets(&self, group: &str, stream: &str, offsets: &BTreeMap<u32, u64>) -> Result<()>;

    async fn delete_group(&self, group: &str) -> Result<()>;
}
