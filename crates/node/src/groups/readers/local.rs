//! A reader that shares the node's data folder locks a file there, and its workers inherit the lock.
//! When the lock comes free they are all dead, so nothing needs to wait for their lease.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use weirgate_ids::ReaderId;
use weirgate_tasks::Backoff;

use super::Readers;
use crate::tasks;

const FOLDER: &str = "readers";
/// These are the pauses between tries of a lock.
const LOCK_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

/// This is the lock of a reader that runs beside the node, in the same data folder.
pub struct LocalReader {
    pub id: u64,
    /// The reader is taken to be alive for as long as any process has this file open.
    pub lock: Arc<File>,
    path: PathBuf,
}

impl LocalReader {
    pub fn new(data: &Path) -> io::Result<Self> {
        let id = fastrand::u64(1..);
        let path = lock_path(data, ReaderId(id));
        fs::create_dir_all(data.join(FOLDER))?;
        // It gets its real name only once it is locked, so that the node never takes a new reader for a dead one.
        let draft = path.with_extension("draft");
        let lock = File::create(&draft)?;
        lock.lock()?;
        fs::rename(&draft, &path)?;
        Ok(Self { id, lock: Arc::new(lock), path })
    }

    /// Removes the lock of a reader that has left its group cleanly.
    pub fn remove(self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn lock_path(data: &Path, reader: ReaderId) -> PathBuf {
    data.join(FOLDER).join(reader.to_string())
}

impl Readers {
    /// Watches each reader that had a lock when the node started.
    pub fn watch_all_local_readers(self: &Arc<Self>) {
        let Some(data) = &self.folder else { return };
        let Ok(locks) = fs::read_dir(data.join(FOLDER)) else { return };
        for lock in locks.flatten() {
            if let Some(reader) = lock.file_name().to_str().and_then(|name| name.parse().ok()) {
                self.watch_local_reader(ReaderId(reader));
            }
        }
    }

    /// Watches the lock of a reader that has no call, until it has one again or is dead.
    pub(super) fn watch_local_reader(self: &Arc<Self>, reader: ReaderId) {
        let Some(data) = &self.folder else { return };
        let watch = self.clone().forget_once_unlocked(reader, lock_path(data, reader));
        tasks::spawn("watch a local reader", self.lifecycle.stopping.clone().run_until_cancelled_owned(watch));
    }

    async fn forget_once_unlocked(self: Arc<Self>, reader: ReaderId, path: PathBuf) {
        let mut backoff = LOCK_BACKOFF;
        while !self.is_connected(reader)
            && let Ok(file) = File::open(&path)
        {
            if file.try_lock().is_ok() && self.shards.forget_reader(reader).await.is_ok() {
                let _ = fs::remove_file(&path);
            }
            backoff.wait().await;
        }
    }
}
