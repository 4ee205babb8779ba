//! Disk space kept back, so that progress can still be recorded and space freed when the disk is full.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use weirgate_log::{Error, Result};

const RESERVE_BYTES: u64 = 16 << 20;
/// It is given up in steps, so that another program that fills the disk does not get it all.
const STEP: u64 = 256 << 10;

pub struct Reserve {
    path: PathBuf,
    file: Mutex<File>,
    whole: AtomicBool,
}

impl Reserve {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        let file = Mutex::new(file.map_err(Error::io("open", &path))?);
        let reserve = Self { path, file, whole: AtomicBool::new(false) };
        match reserve.refill() {
            Ok(()) | Err(Error::DiskFull(_)) => Ok(reserve),
            Err(error) => Err(error),
        }
    }

    /// Runs `write` with the reserve to fall back on if `may_use`, and else only once the reserve is whole.
    pub fn around<T>(&self, may_use: bool, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        if !may_use && !self.whole.load(Relaxed) {
            self.refill()?;
        }
        loop {
            match write() {
                Err(Error::DiskFull(_)) if may_use && self.give_up_step() => {}
                other => return other,
            }
        }
    }

    fn refill(&self) -> Result<()> {
        let file = self.file.lock();
        let fill = || match fallocate(&*file, FallocateFlags::empty(), 0, RESERVE_BYTES) {
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let len = file.metadata()?.len();
                file.write_all_at(&vec![0; RESERVE_BYTES.saturating_sub(len) as usize], len)
            }
            other => other.map_err(io::Error::from),
        };
        fill().map_err(Error::io("reserve space in", self.path.parent().unwrap_or(&self.path)))?;
        self.whole.store(true, Relaxed);
        Ok(())
    }

    fn give_up_step(&self) -> bool {
        let file = self.file.lock();
        self.whole.store(false, Relaxed);
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        len > 0 && file.set_len(len.saturating_sub(STEP)).is_ok()
    }
}
