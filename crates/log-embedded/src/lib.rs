//! The embedded engine: streams as files in one folder, which one process holds.
//!
//! ```text
//! folder.json                 {"version":1}
//! lock                        locked by the holder, and holds its process id
//! reserve                     space kept back for a full disk
//! streams/NAME-ID/
//!   stream.json               name, id, partitions, file size, limits
//!   PARTITION/                made by the first append
//!     start.json              the first offset, once trimmed, and where the first file's hole ends
//!     OFFSET.log              chunks, from that offset on (see `segment`)
//!     OFFSET.index            where they are; can be rebuilt (see `index`)
//!     OFFSET.BYTE.N.torn      a torn tail that was set aside
//! ```

mod folder;
pub mod fuzzing;
mod index;
mod partition;
mod recovery;
mod reserve;
mod segment;
mod small_file;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use weirgate_log::{
    Appending, Bounds, Error, Fetch, Freshness, Log, PartitionId, Result, StreamInfo, StreamLayout, Usage, Watcher,
};
use weirgate_record::Chunk;

use self::folder::Folder;
use self::partition::Partition;
use self::stream::Stream;

pub struct Embedded(Arc<Engine>);

struct Engine {
    folder: Arc<Folder>,
    streams: RwLock<BTreeMap<Arc<str>, Arc<Stream>>>,
    /// Held while a stream is made, changed or deleted, so that lookups never wait for the disk.
    changing: Mutex<()>,
}

impl Embedded {
    /// Opens or makes the folder and takes its lock. Partitions are checked when first used.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Arc::new(Folder::open(path)?);
        let streams = Stream::find_all(&folder)?.into_iter().map(|stream| (stream.info().name, stream));
        Ok(Self(Arc::new(Engine { streams: RwLock::new(streams.collect()), folder, changing: Mutex::new(()) })))
    }

    /// Whether `path` has been made a data folder.
    pub fn is_at(path: &Path) -> bool {
        path.join(folder::MARKER).exists()
    }

    fn partition(&self, id: &PartitionId) -> Result<Arc<Partition>> {
        self.0.stream(&id.stream)?.partition(id)
    }

    async fn change<T: Send + 'static>(
        &self,
        name: &str,
        change: impl FnOnce(&Engine, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (engine, name) = (self.0.clone(), name.to_owned());
        blocking(move || {
            let _one_at_a_time = engine.changing.lock();
            change(&engine, &name)
        })
        .await
    }
}

impl Engine {
    fn stream(&self, name: &str) -> Result<Arc<Stream>> {
        self.streams.read().get(name).cloned().ok_or_else(|| Error::NoSuchStream(name.into()))
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    weirgate_tasks::spawn_blocking("use the log's files", work).await.unwrap_or(Err(Error::Closed))
}

#[async_trait]
impl Log for Embedded {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        self.change(name, move |engine, name| {
            if engine.stream(name).is_ok() {
                return Err(Error::StreamExists(name.into()));
            }
            let stream = Stream::create(&engine.folder, name, layout)?;
            engine.streams.write().insert(name.into(), stream.clone());
            Ok(stream.info())
        })
        .await
    }

    async fn stream(&self, name: &str) -> Result<StreamInfo> {
        Ok(self.0.stream(name)?.info())
    }

    async fn streams(&self) -> Result<Vec<StreamInfo>> {
        Ok(self.0.streams.read().values().map(|stream| stream.info()).collect())
    }

    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        self.change(name, move |engine, name| engine.stream(name)?.alter(layout)).await
    }

    async fn delete_stream(&self, name: &str) -> Result<()> {
        self.change(name, |engine, name| engine.stream(name)?.delete(|| drop(engine.streams.write().remove(name))))
            .await
    }

    fn append(&self, partition: &PartitionId, chunks: Vec<Chunk>) -> Appending {
        let queued = self.partition(partition).map(|partition| partition.append(chunks));
        Box::pin(async move { queued?.await.unwrap_or(Err(Error::Closed)) })
    }

    async fn read(&self, partition: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch> {
        let partition = self.partition(partition)?;
        blocking(move || partition.read(from, max_bytes)).await
    }

    async fn bounds(&self, partition: &PartitionId) -> Result<Bounds> {
        let partition = self.partition(partition)?;
        match partition.known_bounds() {
            Some(bounds) => Ok(bounds),
            None => blocking(move || partition.bounds()).await,
        }
    }

    async fn usage(&self, partition: &PartitionId, _: Freshness) -> Result<Usage> {
        let partition = self.partition(partition)?;
        let may_block = partition.known_bounds().is_none() || partition.stream.read().layout.max_size.is_some();
        if may_block { blocking(move || partition.usage()).await } else { partition.usage() }
    }

    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<u64> {
        let partition = self.partition(partition)?;
        blocking(move || partition.offset_at(timestamp)).await
    }

    async fn trim(&self, partition: &PartitionId, start: u64) -> Result<()> {
        let partition = self.partition(partition)?;
        blocking(move || partition.trim(start)).await
    }

    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()> {
        self.partition(partition).map(|partition| partition.watch(watcher))
    }

    async fn close(&self) {
        let partitions: Vec<_> = self.0.streams.read().values().flat_map(|stream| stream.used_partitions()).collect();
        let _ = weirgate_tasks::spawn_blocking("close the log", move || {
            partitions.iter().for_each(|partition| partition.close())
        })
        .await;
    }
}
