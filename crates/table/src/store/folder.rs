//! One table's files, in the store and on this node.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use weirgate_manifest::StoredFile;
use xxhash_rust::xxh3::xxh3_64;

use super::{Held, Location, Origin, Store, damaged, names_in, read_error};
use crate::{Result, blocking};

const CHANGED: &str = "it is not as it was written";

#[derive(Clone)]
pub struct Folder {
    store: Arc<Store>,
    name: Arc<str>,
    local: Arc<PathBuf>,
}

impl std::fmt::Debug for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Folder {
    pub(super) async fn open(store: Arc<Store>, name: String) -> Result<Self> {
        blocking(move || Ok(Self { local: store.local.root()?.join(&name).into(), name: name.into(), store })).await
    }

    fn in_store(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    /// Its path or URL in the store.
    pub fn describe(&self, file: &StoredFile) -> String {
        self.store.describe(&self.in_store(&file.name))
    }

    pub(crate) fn hold(&self, name: &str) -> Arc<Held> {
        self.store.local.hold(self.local.join(name))
    }

    pub(crate) async fn upload(&self, file: &StoredFile, bytes: Bytes) -> Result<()> {
        self.store.put(&self.in_store(&file.name), bytes).await
    }

    /// `bytes` are the file's, so it need not be fetched. This may block.
    pub(crate) fn keep(&self, file: &StoredFile, bytes: &[u8]) -> Result<Arc<Held>> {
        let held = self.hold(&file.name);
        if self.store.local.has_copies() {
            self.store.local.write_copy(&held, bytes)?;
        }
        Ok(held)
    }

    /// Makes a file local. Also gives whether that took a download.
    pub async fn obtain(&self, file: &StoredFile) -> Result<(Arc<Held>, bool)> {
        let held = self.hold(&file.name);
        let is_missing = self.is_missing(&held, file);
        if is_missing {
            self.download(&held, file).await?;
        }
        Ok((held, is_missing))
    }

    fn is_missing(&self, held: &Held, file: &StoredFile) -> bool {
        self.store.local.has_copies() && !fs::metadata(&held.path).is_ok_and(|copy| copy.len() == file.bytes)
    }

    async fn download(&self, held: &Arc<Held>, file: &StoredFile) -> Result<()> {
        held.is_checked.store(false, Relaxed);
        let _turn = self.store.downloads.acquire().await;
        // Another caller has fetched it meanwhile.
        if held.is_checked.load(Relaxed) {
            return Ok(());
        }
        let bytes = self.store.get(&self.in_store(&file.name), file.bytes).await?;
        let (this, held, file) = (self.clone(), held.clone(), file.clone());
        blocking(move || match bytes {
            Some(bytes) if xxh3_64(&bytes) == file.hash => this.store.local.write_copy(&held, &bytes),
            found => Err(damaged(this.describe(&file), found.map_or("it is not there", |_| CHANGED))),
        })
        .await
    }

    /// Reads it all the first time, since Parquet's reader would not notice a changed byte. A bad copy is fetched again.
    pub async fn check(&self, file: &StoredFile) -> Result<Arc<Held>> {
        let held = self.hold(&file.name);
        if !held.is_checked.load(Relaxed) || self.is_missing(&held, file) {
            let (this, own, turn) = (self.clone(), file.clone(), self.store.checks.acquire().await);
            let read = blocking(move || this.read(&own).map(drop)).await;
            drop(turn);
            match read {
                Err(_) if self.store.local.has_copies() => self.download(&held, file).await?,
                read => read.map(|_| held.is_checked.store(true, Relaxed))?,
            }
        }
        Ok(held)
    }

    /// Of the local file. This may block.
    pub(crate) fn read(&self, file: &StoredFile) -> Result<Bytes> {
        let path = self.local.join(&file.name);
        let read = match fs::read(&path) {
            Ok(bytes) if xxh3_64(&bytes) == file.hash => return Ok(bytes.into()),
            Ok(_) => damaged(path.display(), CHANGED),
            Err(error) => read_error(&path, &error),
        };
        self.hold(&file.name).is_checked.store(false, Relaxed);
        Err(read)
    }

    /// A file with no name, which is gone when it is closed.
    pub(crate) fn scratch(&self) -> std::io::Result<File> {
        tempfile::tempfile_in(self.local.parent().unwrap_or(&self.local))
    }

    /// The names of the segments' files in the store. Other files are never touched.
    pub async fn list(&self) -> Result<Vec<(String, Origin)>> {
        let names = self.store.list(&self.name).await?.into_iter();
        Ok(names.filter_map(|name| Origin::of(&name).map(|origin| (name, origin))).collect())
    }

    /// For a file that no ledger has or can get. Queries that run keep what they read.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let held = self.hold(name);
        held.retire();
        let _ = tokio::task::spawn_blocking(move || drop(held)).await;
        if self.store.local.has_copies() { self.store.delete(&self.in_store(name)).await } else { Ok(()) }
    }

    /// Deletes the copies that nothing holds. This may block.
    pub fn drop_unused_copies(&self) {
        for held in names_in(&self.local).iter().filter(|_| self.store.local.has_copies()).map(|name| self.hold(name)) {
            if Arc::strong_count(&held) == 1 {
                held.retire();
            }
        }
    }

    /// For a table that has been deleted. Without `in_store`, the store's files are left to another node.
    pub async fn remove(&self, in_store: bool) -> Result<()> {
        let this = self.clone();
        blocking(move || {
            for held in
                names_in(&this.local).iter().filter(|name| Origin::of(name).is_some()).map(|name| this.hold(name))
            {
                held.is_orphan.store(true, Relaxed);
                held.retire();
            }
            let _ = fs::remove_dir(&*this.local);
            Ok(())
        })
        .await?;
        if in_store && self.store.local.has_copies() {
            for (name, _) in self.list().await? {
                self.store.delete(&self.in_store(&name)).await?;
            }
            if let Location::Folder(root) = &self.store.location {
                let _ = fs::remove_dir(root.join(&*self.name));
            }
        }
        Ok(())
    }
}
