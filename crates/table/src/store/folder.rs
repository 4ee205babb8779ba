//! One table's files, in the store and on this node.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weirgate_api::{Error, Reason};
use weirgate_manifest::{Origin, StoredFile};
use xxhash_rust::xxh3::xxh3_64;

use super::blocks::BlockHashes;
use super::{Held, Location, Store, damaged, names_in, read_error};
use crate::{Result, blocking};

const CHANGED: &str = "it is not as it was written";

#[derive(Clone)]
pub struct Folder {
    store: Arc<Store>,
    name: Arc<str>,
    local: Arc<PathBuf>,
    /// These are the names of the files that the store was found not to have as they were written.
    damage: Arc<Mutex<HashSet<String>>>,
    /// It is notified when a file is first found to be damaged, and when it is found whole again.
    pub damage_changed: Arc<Notify>,
}

fn is_missing(held: &Held, file: &StoredFile) -> bool {
    !fs::metadata(&held.path).is_ok_and(|local| local.len() == file.bytes)
}

impl std::fmt::Debug for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Folder {
    pub(super) async fn open(store: Arc<Store>, name: String) -> Result<Self> {
        let open = move || {
            let local = store.local.root()?.join(&name).into();
            Ok(Self { local, name: name.into(), store, damage: Arc::default(), damage_changed: Arc::default() })
        };
        blocking(open).await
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

    /// Whether a file is known to be damaged.
    pub fn is_damaged(&self, file: &StoredFile) -> bool {
        self.damage.lock().contains(&file.name)
    }

    pub fn has_damage(&self) -> bool {
        !self.damage.lock().is_empty()
    }

    /// Gives those of `files` that the store does not list.
    pub async fn find_lost(&self, mut files: Vec<StoredFile>) -> Result<Vec<StoredFile>> {
        if !files.is_empty() {
            let stored = HashSet::from_iter(self.store.list(&self.name).await?);
            files.retain(|file| !stored.contains(&file.name));
        }
        Ok(files)
    }

    /// For a file that the store has lost. It puts the file back from a good copy, or else notes the damage.
    pub async fn restore(&self, file: &StoredFile) -> Result<()> {
        let held = self.hold(&file.name);
        match self.fetch(&held, file).await {
            Err(error) if error.reason() == Reason::Damaged => return Ok(()),
            fetched => fetched?,
        };
        if !self.store.local.has_copies() {
            return Ok(());
        }
        let (this, own) = (self.clone(), file.clone());
        self.upload(file, blocking(move || this.read(&own)).await?).await
    }

    /// Makes a file local, and sees that it has the right size. Also gives whether that took a download.
    pub async fn obtain(&self, file: &StoredFile) -> Result<(Arc<Held>, bool)> {
        let held = self.hold(&file.name);
        let is_missing = is_missing(&held, file);
        if is_missing {
            self.fetch(&held, file).await?;
        }
        Ok((held, is_missing && self.store.local.has_copies()))
    }

    /// Makes sure that a file is here, and not known to be damaged. It reads nothing if so.
    pub async fn prepare(&self, held: &Arc<Held>, file: &StoredFile) -> Result<()> {
        if self.is_damaged(file) || is_missing(held, file) {
            self.fetch(held, file).await?;
        }
        Ok(())
    }

    /// Reads it all the first time, since Parquet's reader would not notice a changed byte. A bad copy is fetched again.
    pub async fn check(&self, file: &StoredFile) -> Result<Arc<Held>> {
        let held = self.hold(&file.name);
        if held.blocks.lock().is_none() || self.is_damaged(file) || is_missing(&held, file) {
            self.fetch(&held, file).await?;
        }
        Ok(held)
    }

    /// Reads part of a file, and checks it. A copy that has changed is fetched again.
    pub async fn read_range(&self, held: &Arc<Held>, file: &StoredFile, range: Range<u64>) -> Result<Bytes> {
        let read = |blocks: BlockHashes| blocks.read(&held.path, range.clone());
        let known = held.blocks.lock().clone();
        if let Some(Ok(Some(bytes))) = known.map(read) {
            return Ok(bytes);
        }
        let bytes = read(self.fetch(held, file).await?).map_err(|error| read_error(&held.path, &error))?;
        bytes.ok_or_else(|| damaged(held.path.display(), CHANGED))
    }

    /// Checks the whole local file, and if it is a bad copy downloads it again. Damage is noted.
    async fn fetch(&self, held: &Arc<Held>, file: &StoredFile) -> Result<BlockHashes> {
        *held.blocks.lock() = None;
        let _turn = self.store.reads.acquire().await;
        // Another caller may have fetched it meanwhile.
        if let Some(blocks) = held.blocks.lock().clone() {
            return Ok(blocks);
        }
        let (this, own_held, own_file) = (self.clone(), held.clone(), file.clone());
        let mut fetched = blocking(move || this.read(&own_file).map(|content| own_held.note_checked(&content))).await;
        if fetched.is_err() && self.store.local.has_copies() {
            fetched = self.download(held, file).await;
        }
        let has_changed = match &fetched {
            Ok(()) => self.damage.lock().remove(&file.name),
            Err(error) if error.reason() == Reason::Damaged => self.damage.lock().insert(file.name.clone()),
            Err(_) => false,
        };
        if has_changed {
            self.damage_changed.notify_one();
        }
        fetched?;
        let changed_again =
            || Error::new(Reason::Unavailable, format!("{} keeps changing; check its disk", held.path.display()));
        held.blocks.lock().clone().ok_or_else(changed_again)
    }

    async fn download(&self, held: &Arc<Held>, file: &StoredFile) -> Result<()> {
        let bytes = self.store.get(&self.in_store(&file.name), file.bytes).await?;
        let (this, held, file) = (self.clone(), held.clone(), file.clone());
        blocking(move || match bytes {
            Some(bytes) if xxh3_64(&bytes) == file.hash => this.store.local.write_copy(&held, &bytes),
            found => Err(damaged(this.describe(&file), found.map_or("it is not there", |_| CHANGED))),
        })
        .await
    }

    /// Reads and checks the whole local file. This may block.
    pub(crate) fn read(&self, file: &StoredFile) -> Result<Bytes> {
        let path = self.local.join(&file.name);
        let read = match fs::read(&path) {
            Ok(bytes) if xxh3_64(&bytes) == file.hash => return Ok(bytes.into()),
            Ok(_) => damaged(path.display(), CHANGED),
            Err(error) => read_error(&path, &error),
        };
        *self.hold(&file.name).blocks.lock() = None;
        Err(read)
    }

    /// Fails unless the store takes a file within `patience`.
    pub async fn try_store(&self, patience: Duration) -> Result<()> {
        let name = format!("{:x}.trial", fastrand::u64(..));
        let trial = async {
            self.store.put(&name, Bytes::new()).await?;
            self.store.delete(&name).await
        };
        let silence =
            || self.store.error("write to", &self.store.location, &std::io::Error::other("it does not answer in time"));
        tokio::time::timeout(patience, trial).await.unwrap_or_else(|_| Err(silence()))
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

    /// For a file that no manifest has or can get. Queries that run keep what they read.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.damage.lock().remove(name);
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
