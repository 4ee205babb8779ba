//! Where records live. Start at [`Log`]; nothing above this crate knows which engine it is on.

mod cache;
mod chunk;
#[cfg(test)]
mod conformance;
mod embedded;
mod error;
mod varint;

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

pub use cache::{READ_BYTES, ReadCache};
pub use chunk::{Body, Chunk, ChunkBuilder, MAX_CHUNK_BYTES, RecordRef};
pub use embedded::{Embedded, RESERVE_BYTES};
pub use error::{Error, Result};

/// Tells a stream from an earlier one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// How a partition stands against its stream's limits of age and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bounds: Bounds,
    pub bytes: u64,
    /// The records before this offset are past a limit.
    pub expired_before: u64,
    /// Those before this one are past four fifths of a limit.
    pub expiring_before: u64,
    /// In how long more will be too old, if nothing is written.
    pub next_expiry: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub start: u64,
    pub end: u64,
}

/// Every record from the offset asked for up to `next`. An offset in that range with no record is a gap.
/// The first chunk may also hold earlier records.
#[derive(Clone, Debug, Default)]
pub struct Fetch {
    pub chunks: Vec<Chunk>,
    pub next: u64,
}

impl Fetch {
    pub fn records(&self, from: u64) -> impl Iterator<Item = RecordRef<'_>> {
        self.chunks.iter().flat_map(Chunk::records).skip_while(move |record| record.offset < from)
    }
}

/// Hears a partition's new end after each append, and its last end once more when it is deleted.
/// It runs on the engine's threads, so it must not block.
pub trait Watcher: Send + Sync {
    fn moved(&self, end: u64);
}

/// An append under way. It gives the offset of its first record.
pub type Appending = BoxFuture<'static, Result<u64>>;

/// A partitioned log. A call on a partition whose stream was deleted, or deleted and made again,
/// fails with [`Error::NoSuchStream`].
#[async_trait]
pub trait Log: Send + Sync {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo>;

    async fn stream(&self, name: &str) -> Result<StreamInfo>;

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

    /// What is past a limit stays until the caller trims it.
    async fn usage(&self, partition: &PartitionId) -> Result<Usage>;

    /// The first offset whose timestamp is at least `timestamp`, or else the end.
    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<u64>;

    /// Durably moves the start up to `start`. A lower value changes nothing.
    async fn trim(&self, partition: &PartitionId, start: u64) -> Result<()>;

    /// Calls `watcher` until it is dropped. Ask for [`Log::bounds`] afterwards, to miss nothing.
    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()>;

    /// For a clean stop. Leaving it out loses nothing that was acknowledged.
    async fn close(&self) {}
}
