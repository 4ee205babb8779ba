//! The log as a node uses it: streams by name, reads through one cache, appends, and positions. Start at [`NodeLog`].

mod append;
mod contact;
mod partitioner;
pub mod position;
mod records;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use weirgate_api::{Error, Reason, limits};
use weirgate_log::{Capabilities, Freshness, Log, ReadCache, StreamInfo, StreamLayout, Usage};
use weirgate_registry::Registry;

pub use self::append::{AppendFailure, Appended, push_to_chunk};
pub use self::contact::LogContact;
pub use self::records::Backlog;
use crate::catalog::Catalog;
use crate::error::{Result, from_log};
use crate::retention_queue::RetentionQueue;

pub const DEFAULT_LAYOUT: StreamLayout = StreamLayout::new(1, 64 << 20);
const CACHE_BYTES: usize = 32 << 20;
/// So many partitions are asked about together. A local log takes a thread for each, and a remote one shares its calls.
const LOCAL_PARTITIONS_AT_ONCE: usize = 8;
const REMOTE_PARTITIONS_AT_ONCE: usize = 4096;
const STREAMS_REFRESHED_AT_ONCE: usize = 16;
/// A heartbeat is late after this long. A write then waits for a sign that the log can be reached, up to `SIGN_WAIT`.
const HEARTBEAT_IS_LATE_AFTER: Duration = Duration::from_millis(1300);
const SIGN_WAIT: Duration = Duration::from_secs(4);

/// This is the log, with what a node keeps about it. It returns the API's errors, and it tells the catalog of each
/// stream that it finds, so that shards hear of new partitions.
pub struct NodeLog {
    pub engine: Arc<dyn Log>,
    pub capabilities: Capabilities,
    pub cache: Arc<ReadCache>,
    pub contact: LogContact,
    /// This has the schemas that the log's records name, if the node was given one.
    pub registry: Option<Arc<Registry>>,
    catalog: Arc<Catalog>,
    retention_queue: Arc<RetentionQueue>,
    /// These are streams whose names other streams have taken, each with the time when that was noticed.
    replaced_streams: Mutex<Vec<(Instant, StreamInfo)>>,
}

/// Fails unless `stream` is still the one with this id.
pub fn check_same_stream(stream: &StreamInfo, id: &str) -> Result<()> {
    if stream.id.to_string() == id {
        return Ok(());
    }
    let message = format!("stream {} was deleted and made again while it was read; start again", stream.name);
    Err(Error::new(Reason::NoSuchStream, message))
}

impl NodeLog {
    pub fn new(
        engine: Arc<dyn Log>,
        catalog: Arc<Catalog>,
        retention_queue: Arc<RetentionQueue>,
        registry: Option<Arc<Registry>>,
        node_name: String,
    ) -> Self {
        Self {
            capabilities: engine.capabilities(),
            cache: Arc::new(ReadCache::new(engine.clone(), CACHE_BYTES)),
            engine,
            contact: LogContact::new(node_name),
            registry,
            catalog,
            retention_queue,
            replaced_streams: Mutex::default(),
        }
    }

    /// Finds a stream by its name. On Kafka the answer may be a moment old.
    pub async fn stream(&self, name: &str) -> Result<StreamInfo> {
        limits::check_stream_name(name)?;
        let stream = self.engine.stream(name).await.map_err(from_log)?;
        self.note_stream(&stream);
        Ok(stream)
    }

    /// Finds the stream that has the name now. A call that chooses offsets or changes a stream must use this.
    pub async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        limits::check_stream_name(name)?;
        let stream = self.engine.fresh_stream(name).await.map_err(from_log)?;
        self.note_stream(&stream);
        Ok(stream)
    }

    fn note_stream(&self, stream: &StreamInfo) {
        if let Some(earlier) = self.catalog.note_stream(stream) {
            self.catalog.forget_seen_stream(earlier.id);
            self.replaced_streams.lock().push((Instant::now(), earlier));
        }
    }

    /// Takes the streams that were found to be replaced at least `age` ago.
    pub fn take_replaced_streams(&self, age: Duration) -> Vec<StreamInfo> {
        let mut replaced = self.replaced_streams.lock();
        replaced.extract_if(.., |(noticed_at, _)| noticed_at.elapsed() >= age).map(|(_, stream)| stream).collect()
    }

    /// Finds a stream, or makes it with the default layout. The bool is true if this call made it.
    pub async fn find_or_create(&self, name: &str) -> Result<(StreamInfo, bool)> {
        limits::check_stream_name(name)?;
        match self.engine.stream(name).await {
            Ok(stream) => return Ok((stream, false)),
            Err(weirgate_log::Error::NoSuchStream(_)) => {}
            Err(error) => return Err(from_log(error)),
        }
        match self.engine.create_stream(name, DEFAULT_LAYOUT).await {
            Ok(stream) => Ok((stream, true)),
            Err(weirgate_log::Error::StreamExists(_)) => Ok((self.engine.stream(name).await.map_err(from_log)?, false)),
            Err(error) => Err(from_log(error)),
        }
    }

    /// Lists all streams but those that weirgate and Kafka keep their own state in.
    pub async fn user_streams(&self) -> Result<Vec<StreamInfo>> {
        let listing = async { self.engine.streams().await.map_err(from_log) };
        let mut streams = self.contact.unless_cut_off(Reason::Unavailable, listing).await?;
        streams.retain(|stream| !stream.name.starts_with("__"));
        Ok(streams)
    }

    /// Returns the stream with this name, or all of the users' streams if the name is empty.
    pub async fn one_or_all_streams(&self, name: &str) -> Result<Vec<StreamInfo>> {
        if name.is_empty() { self.user_streams().await } else { Ok(vec![self.stream(name).await?]) }
    }

    /// Looks at each stream that has a consumer, in case another program has added partitions to it or replaced it.
    pub async fn refresh_streams_in_use(&self) {
        let refresh = |name: Arc<str>| async move {
            // A stream that cannot be found now is looked at again next time.
            let _ = self.stream(&name).await;
        };
        let names = futures::stream::iter(self.catalog.streams_in_use());
        names.for_each_concurrent(STREAMS_REFRESHED_AT_ONCE, refresh).await;
    }

    /// Returns the bounds and the size of each of these partitions, in the same order.
    pub async fn usages(&self, stream: &StreamInfo, partitions: Vec<u32>, freshness: Freshness) -> Vec<Result<Usage>> {
        let usage =
            |index| async move { self.engine.usage(&stream.partition(index), freshness).await.map_err(from_log) };
        futures::stream::iter(partitions).map(usage).buffered(self.partitions_at_once()).collect().await
    }

    fn partitions_at_once(&self) -> usize {
        if self.capabilities.is_remote { REMOTE_PARTITIONS_AT_ONCE } else { LOCAL_PARTITIONS_AT_ONCE }
    }

    /// Fails if a write to `stream` could not land now. Once a write is queued it is in doubt, and its caller cannot
    /// send it to another node.
    ///
    /// A late heartbeat alone shows little, since only the catalog's broker may be down.
    pub async fn check_reachable(&self, stream: &str) -> Result<()> {
        if self.contact.silence().is_none_or(|silence| silence < HEARTBEAT_IS_LATE_AFTER) {
            return Ok(());
        }
        let sign = async {
            match timeout(SIGN_WAIT, self.engine.fresh_stream(stream)).await {
                Ok(Ok(_)) => Ok(()),
                Ok(Err(error)) => Err(from_log(error)),
                Err(_) => Err(self.contact.unreachable()),
            }
        };
        self.contact.unless_cut_off(Reason::Unavailable, sign).await
    }
}
