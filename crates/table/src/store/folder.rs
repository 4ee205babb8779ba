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
use super::errors::{damaged, read_error, timed_out};
use super::{FileHandle, Location, Store, names_in, trial_file_name};
use crate::{Result, blocking};
use weirgate_formats::{MAX_SCHEMA_BYTES, SchemaId, SchemaSource};

/// The cause that an error gives for a file whose hash is wrong.
const CHANGED: &str = "it is not as it was written";
const SCHEMA_SUFFIX: &str = ".schema.json";
/// In JSON, each character of a schema's text may take an escape.
const MAX_KEPT_SCHEMA_BYTES: u64 = 4 * MAX_SCHEMA_BYTES as u64;

/// Uploads, downloads, checks and deletes one table's files, and remembers which of them are damaged.
///
/// A file is *damaged* if the store has lost or changed it, and this node has no good copy. Clones share that memory.
#[derive(Clone)]
pub struct Folder {
    store: Arc<Store>,
    /// The name of the table's folder, both in the store and on this node.
    name: Arc<str>,
    local_path: Arc<PathBuf>,
    /// The names of the files that have been found to be damaged.
    damaged_files: Arc<Mutex<HashSet<String>>>,
    /// This is notified when a file is first found to be damaged, and when it is found to be intact again.
    pub damage_changed: Arc<Notify>,
}

/// A file that [`Folder::obtain`] has made local.
pub struct Obtained {
    pub held: Arc<FileHandle>,
    pub was_downloaded: bool,
}

fn schema_file_name(id: SchemaId) -> String {
    format!("{id}{SCHEMA_SUFFIX}")
}

/// Returns true if the table has written a file of this name. No other is ever deleted.
fn is_own_file(name: &str) -> bool {
    Origin::of(name).is_some() || name.ends_with(SCHEMA_SUFFIX)
}

/// Returns true if the local file is not there, or has the wrong size.
fn is_missing(held: &FileHandle, file: &StoredFile) -> bool {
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
            let local_path = Arc::new(store.local.root()?.join(&name));
            Ok(Self {
                store,
                name: name.into(),
                local_path,
                damaged_files: Arc::default(),
                damage_changed: Arc::default(),
            })
        };
        blocking(open).await
    }

    /// Returns the path of one of the table's files, relative to the store's root.
    fn path_in_store(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    /// Returns the full path or URL of a file in the store.
    pub fn describe(&self, file: &StoredFile) -> String {
        self.store.describe(&self.path_in_store(&file.name))
    }

    /// Returns the handle for the local file called `name`, whether or not that file exists.
    pub(crate) fn hold(&self, name: &str) -> Arc<FileHandle> {
        self.store.local.hold(self.local_path.join(name))
    }

    pub(crate) async fn upload(&self, file: &StoredFile, bytes: Bytes) -> Result<()> {
        self.store.put(&self.path_in_store(&file.name), bytes).await
    }

    /// Makes a stored file local from `bytes`, which must be its content, to save a download. This may block.
    pub(crate) fn keep(&self, file: &StoredFile, bytes: &[u8]) -> Result<Arc<FileHandle>> {
        let held = self.hold(&file.name);
        if self.store.local.has_copies() {
            self.store.local.write_copy(&held, bytes)?;
        }
        Ok(held)
    }

    /// Returns true if a file is known to be damaged.
    pub fn is_damaged(&self, file: &StoredFile) -> bool {
        self.damaged_files.lock().contains(&file.name)
    }

    /// Returns true if any file is known to be damaged.
    pub fn has_damage(&self) -> bool {
        !self.damaged_files.lock().is_empty()
    }

    /// Returns those of `files` that the store does not list.
    pub async fn find_lost(&self, mut files: Vec<StoredFile>) -> Result<Vec<StoredFile>> {
        if !files.is_empty() {
            let stored = HashSet::from_iter(self.store.list(&self.name).await?);
            files.retain(|file| !stored.contains(&file.name));
        }
        Ok(files)
    }

    /// Uploads a file that the store has lost, from this node's copy. If there is no good copy, it notes that the file
    /// is damaged, and still succeeds.
    pub async fn restore(&self, file: &StoredFile) -> Result<()> {
        let held = self.hold(&file.name);
        match self.verify_or_download(&held, file).await {
            Ok(_) => {}
            Err(error) if error.reason() == Reason::Damaged => return Ok(()),
            Err(error) => return Err(error),
        }
        if !self.store.local.has_copies() {
            // The file that has just passed its check is the store's own.
            return Ok(());
        }
        let folder = self.clone();
        let owned_file = file.clone();
        let content = blocking(move || folder.read(&owned_file)).await?;
        self.upload(file, content).await
    }

    /// Makes a file local. A file that is already here with the right size is accepted without being read.
    pub(crate) async fn obtain(&self, file: &StoredFile) -> Result<Obtained> {
        let held = self.hold(&file.name);
        let was_missing = is_missing(&held, file);
        if was_missing {
            self.verify_or_download(&held, file).await?;
        }
        Ok(Obtained { held, was_downloaded: was_missing && self.store.local.has_copies() })
    }

    /// Makes sure that a file is local, and is not known to be damaged. If that is already so, it reads nothing.
    pub async fn prepare(&self, held: &Arc<FileHandle>, file: &StoredFile) -> Result<()> {
        if self.is_damaged(file) || is_missing(held, file) {
            self.verify_or_download(held, file).await?;
        }
        Ok(())
    }

    /// Makes sure that a file is local, and has been checked against its hash. A bad copy is downloaded again.
    ///
    /// The first check reads the whole file, since Parquet's reader would not notice a changed byte.
    pub async fn check(&self, file: &StoredFile) -> Result<Arc<FileHandle>> {
        let held = self.hold(&file.name);
        let is_checked = held.blocks.lock().is_some();
        if !is_checked || self.is_damaged(file) || is_missing(&held, file) {
            self.verify_or_download(&held, file).await?;
        }
        Ok(held)
    }

    /// Reads part of a file, and checks that part against the hashes of its blocks. A copy that has changed is
    /// downloaded again.
    pub async fn read_range(&self, held: &Arc<FileHandle>, file: &StoredFile, range: Range<u64>) -> Result<Bytes> {
        let known_blocks = held.blocks.lock().clone();
        if let Some(blocks) = known_blocks
            && let Ok(Some(bytes)) = blocks.read(&held.path, range.clone())
        {
            return Ok(bytes);
        }
        let blocks = self.verify_or_download(held, file).await?;
        let bytes = blocks.read(&held.path, range).map_err(|error| read_error(&held.path, &error))?;
        bytes.ok_or_else(|| damaged(held.path.display(), CHANGED))
    }

    /// Checks the whole local file against its hash, and downloads it if it is a bad or missing copy. Notes whether the
    /// file is damaged, and returns the hashes of its blocks.
    async fn verify_or_download(&self, held: &Arc<FileHandle>, file: &StoredFile) -> Result<BlockHashes> {
        *held.blocks.lock() = None;
        let _permit = self.store.read_permits.acquire().await;
        // Another caller may have checked the file while this one waited for its permit.
        if let Some(blocks) = held.blocks.lock().clone() {
            return Ok(blocks);
        }
        let mut result = self.verify(held, file).await;
        if result.is_err() && self.store.local.has_copies() {
            result = self.download(held, file).await;
        }
        self.note_damage(file, &result);
        result?;
        // If the hashes are gone again, another read has found the file changed since it was checked.
        let changed_again =
            || Error::new(Reason::Unavailable, format!("{} keeps changing; check its disk", held.path.display()));
        held.blocks.lock().clone().ok_or_else(changed_again)
    }

    /// Checks the whole local file against its hash, and gives `held` the hashes of its blocks.
    async fn verify(&self, held: &Arc<FileHandle>, file: &StoredFile) -> Result<()> {
        let folder = self.clone();
        let held = held.clone();
        let file = file.clone();
        blocking(move || {
            let content = folder.read(&file)?;
            held.note_checked(&content);
            Ok(())
        })
        .await
    }

    /// Downloads a file, checks it against its hash, and writes the local copy.
    async fn download(&self, held: &Arc<FileHandle>, file: &StoredFile) -> Result<()> {
        let content = self.store.get(&self.path_in_store(&file.name), file.bytes).await?;
        let folder = self.clone();
        let held = held.clone();
        let file = file.clone();
        blocking(move || match content {
            Some(content) if xxh3_64(&content) == file.hash => folder.store.local.write_copy(&held, &content),
            Some(_) => Err(damaged(folder.describe(&file), CHANGED)),
            None => Err(damaged(folder.describe(&file), "it is not there")),
        })
        .await
    }

    /// Updates the set of damaged files with the result of a check. Any other failure says nothing about the file.
    fn note_damage(&self, file: &StoredFile, checked: &Result<()>) {
        let has_changed = match checked {
            Ok(()) => self.damaged_files.lock().remove(&file.name),
            Err(error) if error.reason() == Reason::Damaged => self.damaged_files.lock().insert(file.name.clone()),
            Err(_) => false,
        };
        if has_changed {
            self.damage_changed.notify_one();
        }
    }

    /// Reads the whole local file, and checks it against its hash. This may block.
    pub(crate) fn read(&self, file: &StoredFile) -> Result<Bytes> {
        let path = self.local_path.join(&file.name);
        let error = match fs::read(&path) {
            Ok(bytes) if xxh3_64(&bytes) == file.hash => return Ok(bytes.into()),
            Ok(_) => damaged(path.display(), CHANGED),
            Err(error) => read_error(&path, &error),
        };
        // The file no longer counts as checked, so the next check reads it, and downloads it if need be.
        *self.hold(&file.name).blocks.lock() = None;
        Err(error)
    }

    /// Returns the schema that the table has kept under `id`, if it has.
    pub async fn kept_schema(&self, id: SchemaId) -> Result<Option<SchemaSource>> {
        let content = self.store.get(&self.path_in_store(&schema_file_name(id)), MAX_KEPT_SCHEMA_BYTES).await?;
        // A file that cannot be read is as good as none, and is written again.
        Ok(content.and_then(|content| serde_json::from_slice(&content).ok()))
    }

    /// Keeps a registry's schema with the table, which can then read its records and rejects without the registry.
    pub async fn keep_schema(&self, id: SchemaId, source: &SchemaSource) -> Result<()> {
        let content = serde_json::to_vec(source).map_err(crate::unexpected)?;
        self.store.put(&self.path_in_store(&schema_file_name(id)), content.into()).await
    }

    /// Fails unless a temporary file can be written to the store and deleted again within `timeout`.
    pub async fn try_store(&self, timeout: Duration) -> Result<()> {
        let name = trial_file_name();
        let trial = async {
            self.store.put(&name, Bytes::new()).await?;
            self.store.delete(&name).await
        };
        match tokio::time::timeout(timeout, trial).await {
            Ok(result) => result,
            Err(_) => Err(self.store.error("write to", &self.store.location, &timed_out())),
        }
    }

    /// Creates a local file with no name, which is deleted when it is closed.
    pub(crate) fn temporary_file(&self) -> std::io::Result<File> {
        tempfile::tempfile_in(self.local_path.parent().unwrap_or(&self.local_path))
    }

    /// Returns the name of each segment file in the store, with what it was written for. Other files are left out, so
    /// that they are never deleted.
    pub async fn list(&self) -> Result<Vec<(String, Origin)>> {
        let names = self.store.list(&self.name).await?.into_iter();
        Ok(names.filter_map(|name| Origin::of(&name).map(|origin| (name, origin))).collect())
    }

    /// Deletes a file that no manifest has, or can come to have. A running query keeps the local file until it ends.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.damaged_files.lock().remove(name);
        let held = self.hold(name);
        held.retire();
        // If this is the last handle, dropping it deletes the local file, which may block.
        let _ = weirgate_tasks::spawn_blocking("delete a table's file", move || drop(held)).await;
        // If there are no copies, that local file is the store's own.
        if self.store.local.has_copies() {
            self.store.delete(&self.path_in_store(name)).await?;
        }
        Ok(())
    }

    /// Deletes the copies that nothing holds. This may block.
    pub fn drop_unused_copies(&self) {
        if !self.store.local.has_copies() {
            return;
        }
        for name in names_in(&self.local_path) {
            let held = self.hold(&name);
            if Arc::strong_count(&held) == 1 {
                held.retire();
            }
        }
    }

    /// Removes the files of a table that has been deleted. Without `in_store`, it removes only the local files, and
    /// leaves the store's files to another node.
    pub async fn remove(&self, in_store: bool) -> Result<()> {
        let folder = self.clone();
        blocking(move || {
            folder.remove_local_files();
            Ok(())
        })
        .await?;
        if in_store && self.store.local.has_copies() {
            for name in self.store.list(&self.name).await?.iter().filter(|name| is_own_file(name)) {
                self.store.delete(&self.path_in_store(name)).await?;
            }
            if let Location::Folder(root) = &self.store.location {
                let _ = fs::remove_dir(root.join(&*self.name));
            }
        }
        Ok(())
    }

    /// Removes the local files and their folder. A file that a query holds goes when that query ends.
    fn remove_local_files(&self) {
        for name in names_in(&self.local_path) {
            if is_own_file(&name) {
                let held = self.hold(&name);
                held.is_orphan.store(true, Relaxed);
                held.retire();
            }
        }
        let _ = fs::remove_dir(&*self.local_path);
    }
}
