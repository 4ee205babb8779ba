//! The embedded engine keeps streams as files in one folder, which only one process can use at a time.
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
use weirgate_ids::Offset;
use weirgate_log::{
    Appending, Bounds, Error, Fetch, Freshness, Log, PartitionId, Result, StreamInfo, StreamLayout, Usage, Watcher,
};
use weirgate_record::Chunk;

use self::folder::Folder;
use self::partition::Partition;
use self::stream::Stream;

/// Implements [`Log`] on a data folder.
pub struct Embedded {
    engine: Arc<Engine>,
}

/// Holds the log's state, which is shared with the threads that do its blocking work.
struct Engine {
    folder: Arc<Folder>,
    streams: RwLock<BTreeMap<Arc<str>, Arc<Stream>>>,
    /// This lock is held while a stream is created, changed or deleted. It is separate from the lock on `streams`, so
    /// that looking a stream up never waits for the disk.
    changing: Mutex<()>,
}

impl Embedded {
    /// Opens or creates the folder, and takes its lock. Each partition's files are checked when it is first used.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Arc::new(Folder::open(path)?);
        let streams = Stream::find_all(&folder)?.into_iter().map(|stream| (stream.info().name, stream));
        let engine = Engine { streams: RwLock::new(streams.collect()), folder, changing: Mutex::new(()) };
        Ok(Self { engine: Arc::new(engine) })
    }

    /// Returns true if `path` has been made a data folder.
    pub fn is_at(path: &Path) -> bool {
        path.join(folder::MARKER_FILE).exists()
    }

    fn partition(&self, id: &PartitionId) -> Result<Arc<Partition>> {
        self.engine.stream(&id.stream)?.partition(id)
    }

    /// Runs `change` for the stream `name` on a blocking thread, once no other change to any stream is under way.
    async fn change<T: Send + 'static>(
        &self,
        name: &str,
        change: impl FnOnce(&Engine, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.engine.clone();
        let name = name.to_owned();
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

/// Runs `work` on a thread that may block. Fails with [`Error::Closed`] if the runtime shuts down first.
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
        Ok(self.engine.stream(name)?.info())
    }

    async fn streams(&self) -> Result<Vec<StreamInfo>> {
        Ok(self.engine.streams.read().values().map(|stream| stream.info()).collect())
    }

    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        self.change(name, move |engine, name| engine.stream(name)?.alter(layout)).await
    }

    async fn delete_stream(&self, name: &str) -> Result<()> {
        self.change(name, |engine, name| {
            let unlist = || {
                engine.streams.write().remove(name);
            };
            engine.stream(name)?.delete(unlist)
        })
        .await
    }

    fn append(&self, partition: &PartitionId, chunks: Vec<Chunk>) -> Appending {
        let queued = self.partition(partition).map(|partition| partition.append(chunks));
        Box::pin(async move { queued?.await.unwrap_or(Err(Error::Closed)) })
    }

    async fn read(&self, partition: &PartitionId, from: Offset, max_bytes: usize) -> Result<Fetch> {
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
        // The disk is read only to recover the partition at its first use, or to find where a limit of size falls.
        let may_block = partition.known_bounds().is_none() || partition.stream.read().layout.max_size.is_some();
        if may_block { blocking(move || partition.usage()).await } else { partition.usage() }
    }

    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<Offset> {
        let partition = self.partition(partition)?;
        blocking(move || partition.offset_at(timestamp)).await
    }

    async fn trim(&self, partition: &PartitionId, start: Offset) -> Result<()> {
        let partition = self.partition(partition)?;
        blocking(move || partition.trim(start)).await
    }

    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()> {
        self.partition(partition)?.watch(watcher);
        Ok(())
    }

    async fn close(&self) {
        let partitions: Vec<_> =
            self.engine.streams.read().values().flat_map(|stream| stream.used_partitions()).collect();
        let close_all = move || {
            for partition in &partitions {
                partition.close();
            }
        };
        let _ = weirgate_tasks::spawn_blocking("close the log", close_all).await;
    }
}
