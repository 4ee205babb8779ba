//! A reader that shares the node's data folder locks a file there, and its workers inherit the lock.
//! When the lock comes free they are all dead, so nothing needs to wait for their lease.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::Core;

const FOLDER: &str = "readers";

pub struct LocalReader {
    pub id: u64,
    /// Whoever has this open counts as part of the reader.
    pub lock: Arc<File>,
    path: PathBuf,
}

impl LocalReader {
    pub fn new(data: &Path) -> io::Result<Self> {
        let id = fastrand::u64(1..);
        let path = mark(data, id);
        fs::create_dir_all(data.join(FOLDER))?;
        // Under its real name it is never seen unlocked.
        let draft = path.with_extension("draft");
        let lock = File::create(&draft)?;
        lock.lock()?;
        fs::rename(&draft, &path)?;
        Ok(Self { id, lock: Arc::new(lock), path })
    }

    /// For a reader that has left its group cleanly.
    pub fn remove(self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn mark(data: &Path, reader: u64) -> PathBuf {
    data.join(FOLDER).join(reader.to_string())
}

pub(crate) fn watch_all(core: &Arc<Core>) {
    let marks = core.folder.iter().flat_map(|data| fs::read_dir(data.join(FOLDER))).flatten().flatten();
    marks.filter_map(|mark| mark.file_name().to_str()?.parse().ok()).for_each(|reader| watch(core, reader));
}

/// Watches a reader that has no connection, until it has one or is gone.
pub(crate) fn watch(core: &Arc<Core>, reader: u64) {
    let Some(path) = core.folder.as_ref().map(|data| mark(data, reader)) else { return };
    let core = core.clone();
    tokio::spawn(core.stopping.clone().run_until_cancelled_owned(async move {
        let mut pause = Duration::from_millis(5);
        while !core.readers.is_connected(reader)
            && let Ok(file) = File::open(&path)
        {
            let forget = || core.shards.forget_reader(reader);
            if file.try_lock().is_ok() && forget().await.is_ok() {
                let _ = fs::remove_file(&path);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }));
}
