//! The files that sorts and groups spill to. They have no names, so a crash leaves nothing behind.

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
const FREE_BYTES_KEPT: u64 = 256 << 20;

/// The disk space that all queries share.
pub struct SpillSpace {
    folder: PathBuf,
    limit: u64,
    used: AtomicU64,
}

/// Makes files in a [`SpillSpace`].
pub struct SpillFiles(Arc<SpillSpace>);

struct Contents {
    space: Arc<SpillSpace>,
    file: File,
    bytes: AtomicU64,
}

/// One file, as both its writer and its readers hold it.
#[derive(Clone)]
struct Handle(Arc<Contents>);

impl SpillSpace {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self { folder, limit, used: AtomicU64::new(0) }
    }

    pub fn files(self: &Arc<Self>) -> SpillFiles {
        SpillFiles(self.clone())
    }

    fn over_limit(&self) -> Error {
        let message = format!(
            "the query needs more than the memory and the {} of disk that queries share; narrow it, or raise the \
             server's --query-memory or --query-spill",
            text::size(self.limit)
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
        Ok(Arc::new(Handle(Arc::new(Contents { space: self.0.clone(), file, bytes: AtomicU64::new(0) }))))
    }
}

impl Contents {
    fn append(&self, bytes: &[u8]) -> Result<(), Error> {
        let (space, length) = (&self.space, bytes.len() as u64);
        let start = self.bytes.fetch_add(length, Relaxed);
        if space.used.fetch_add(length, Relaxed) + length > space.limit {
            return Err(space.over_limit());
        }
        let disk = rustix::fs::fstatvfs(&self.file).map_err(|error| space.failed(&error.into()))?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < FREE_BYTES_KEPT + length {
            return Err(space.failed(&io::Error::other("it is nearly full")));
        }
        self.file.write_all_at(bytes, start).map_err(|error| space.failed(&error))
    }

    fn read_from(&self, offset: u64) -> Result<Bytes> {
        let mut buffer = vec![0; READ_BYTES];
        let length = self.file.read_at(&mut buffer, offset).map_err(|error| fail(self.space.failed(&error)))?;
        buffer.truncate(length);
        Ok(buffer.into())
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // Freeing a large file's blocks can take seconds. If no stand-in is free, closing the file frees them.
        if let Ok(Some(stand_in)) = StandIn::reserve(None) {
            _ = stand_in.run(|| self.file.set_len(0));
        }
        self.space.used.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

impl SpillFile for Handle {
    fn size(&self) -> Option<u64> {
        Some(self.0.bytes.load(Relaxed))
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let read_on = async |(contents, offset): (Arc<Contents>, u64)| {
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

impl io::Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(bytes).map_err(|error| io::Error::other(fail(error)))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for Handle {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
