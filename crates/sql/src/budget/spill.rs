//! Makes the files that sorts and groups spill to. They have no names, so a crash leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::StreamExt;
use futures::stream::BoxStream;
use weirgate_api::{Error, Reason, text};

use super::fail;
use super::stand_ins::StandIn;

const READ_BYTES: usize = 128 << 10;
/// Spilling stops when the disk has less than this left, so that the log and the tables can still be written.
const MIN_FREE_DISK_BYTES: u64 = 256 << 20;

/// The disk space that all queries share.
pub struct SpillSpace {
    folder: PathBuf,
    limit_bytes: u64,
    used_bytes: AtomicU64,
}

/// Makes files in a [`SpillSpace`].
pub struct SpillFiles(Arc<SpillSpace>);

/// One spill file. Dropping it gives its bytes back to the space.
struct OpenFile {
    space: Arc<SpillSpace>,
    file: File,
    bytes: AtomicU64,
}

/// Shares one file between its writer and its readers.
#[derive(Clone)]
struct FileHandle(Arc<OpenFile>);

impl SpillSpace {
    pub fn new(folder: PathBuf, limit_bytes: u64) -> Self {
        Self { folder, limit_bytes, used_bytes: AtomicU64::new(0) }
    }

    pub fn files(self: &Arc<Self>) -> SpillFiles {
        SpillFiles(self.clone())
    }

    fn over_limit(&self) -> Error {
        let message = format!(
            "the query needs more than the memory and the {} of disk that queries share; narrow it, or raise the \
             server's --query-memory or --query-spill",
            text::size(self.limit_bytes)
        );
        Error::new(Reason::LimitReached, message)
    }

    fn failed(&self, error: &io::Error) -> Error {
        let message = format!(
            "the query does not fit in memory, and cannot spill to {}: {error}; narrow it, or check that disk",
            self.folder.display()
        );
        Error::new(Reason::LimitReached, message)
    }
}

impl TempFileFactory for SpillFiles {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        let folder = &self.0.folder;
        let file = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        let file = file.map_err(|error| fail(self.0.failed(&error)))?;
        Ok(Arc::new(FileHandle(Arc::new(OpenFile { space: self.0.clone(), file, bytes: AtomicU64::new(0) }))))
    }
}

impl OpenFile {
    fn append(&self, bytes: &[u8]) -> Result<(), Error> {
        let space = &self.space;
        let length = bytes.len() as u64;
        let start = self.bytes.fetch_add(length, Relaxed);
        let used_bytes = space.used_bytes.fetch_add(length, Relaxed) + length;
        if used_bytes > space.limit_bytes {
            return Err(space.over_limit());
        }
        let disk = rustix::fs::fstatvfs(&self.file).map_err(|error| space.failed(&error.into()))?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_DISK_BYTES + length {
            return Err(space.failed(&io::Error::other("it is nearly full")));
        }
        self.file.write_all_at(bytes, start).map_err(|error| space.failed(&error))
    }

    /// Reads up to [`READ_BYTES`] from `offset`. The result is empty at the end of the file.
    fn read_from(&self, offset: u64) -> Result<Bytes> {
        let mut buffer = vec![0; READ_BYTES];
        let length = self.file.read_at(&mut buffer, offset).map_err(|error| fail(self.space.failed(&error)))?;
        buffer.truncate(length);
        Ok(buffer.into())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // Freeing a large file's blocks can take seconds, so it is done with a stand-in. If none is free, or if
        // truncating fails, closing the file frees them.
        if let Ok(Some(stand_in)) = StandIn::reserve(None) {
            let _ = stand_in.run(|| self.file.set_len(0));
        }
        self.space.used_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

impl SpillFile for FileHandle {
    fn size(&self) -> Option<u64> {
        Some(self.0.bytes.load(Relaxed))
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let read_on = async |(contents, offset): (Arc<OpenFile>, u64)| {
            super::operators::pass_checkpoint().await?;
            let bytes = contents.read_from(offset)?;
            let next = offset + bytes.len() as u64;
            Ok((!bytes.is_empty()).then_some((bytes, (contents, next))))
        };
        Ok(futures::stream::try_unfold((self.0.clone(), 0), read_on).boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }
}

impl io::Write for FileHandle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(bytes).map_err(|error| io::Error::other(fail(error)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for FileHandle {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
