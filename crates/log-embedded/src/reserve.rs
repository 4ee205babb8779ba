//! Keeps some disk space back, so that progress can still be recorded and space freed when the disk is full.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use weirgate_log::{Error, Result, StreamLayout};

const RESERVE_BYTES: u64 = 16 << 20;
/// The reserve is released in steps of this size, so that another program that is filling the disk does not get it all.
const RELEASE_STEP_BYTES: u64 = 256 << 10;

/// The reserve is a file that only takes up space. It is shortened when an important write finds the disk full.
pub struct Reserve {
    path: PathBuf,
    file: Mutex<File>,
    /// This is true while the file is known to have its full size.
    is_whole: AtomicBool,
}

impl Reserve {
    /// Opens or creates the reserve, and fills it if the disk has room.
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        let file = Mutex::new(file.map_err(Error::io("open", &path))?);
        let reserve = Self { path, file, is_whole: AtomicBool::new(false) };
        match reserve.refill() {
            Ok(()) | Err(Error::DiskFull(_)) => Ok(reserve),
            Err(error) => Err(error),
        }
    }

    /// Runs `write`. Each time that it finds the disk full, releases a step of the reserve and runs it again, until the
    /// reserve is used up.
    pub fn use_if_needed<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            let result = write();
            let is_disk_full = matches!(result, Err(Error::DiskFull(_)));
            if !is_disk_full {
                return result;
            }
            let has_released = self.release_step();
            if !has_released {
                return result;
            }
        }
    }

    /// Runs `write` for a stream, with the reserve to fall back on if the stream's layout allows that.
    ///
    /// Any other stream writes only once the reserve is whole again, so that it cannot take the space that was
    /// released.
    pub fn write_for_stream<T>(&self, layout: &StreamLayout, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        if layout.uses_reserve {
            return self.use_if_needed(write);
        }
        if !self.is_whole.load(Relaxed) {
            self.refill()?;
        }
        write()
    }

    /// Grows the file to its full size.
    fn refill(&self) -> Result<()> {
        let file = self.file.lock();
        let fill = || match fallocate(&*file, FallocateFlags::empty(), 0, RESERVE_BYTES) {
            // This file system cannot allocate space without writing it, so write zeros.
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let len = file.metadata()?.len();
                file.write_all_at(&vec![0; RESERVE_BYTES.saturating_sub(len) as usize], len)
            }
            other => other.map_err(io::Error::from),
        };
        fill().map_err(Error::io("reserve space in", self.path.parent().unwrap_or(&self.path)))?;
        self.is_whole.store(true, Relaxed);
        Ok(())
    }

    /// Shortens the file by one step. Returns false if it was already empty, or could not be shortened.
    fn release_step(&self) -> bool {
        let file = self.file.lock();
        self.is_whole.store(false, Relaxed);
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        if len == 0 {
            return false;
        }
        file.set_len(len.saturating_sub(RELEASE_STEP_BYTES)).is_ok()
    }
}
