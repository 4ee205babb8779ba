//! The files that this node's queries read.
//!
//! If the store is a folder that only this node uses, they are the store's own files. Otherwise they are copies, in a
//! *copy folder*:
//!
//! ```text
//! CLUSTER-N/lock          held by the node that uses this folder. Nodes that share a data folder each take their own
//! CLUSTER-N/TABLE-ID/     as in the store
//! ```
//!
//! A copy is not synced, and can be deleted at any time, because it is checked against its hash before it is read.
//! Any function in this file may block.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_api::{Error, Reason};

use super::blocks::BlockHashes;
use super::errors::is_disk_full;
use super::names_in;
use crate::Result;

/// A copy is written to a temporary file whose name begins with this, and is then renamed.
const TEMPORARY_PREFIX: &str = ".draft";

/// Knows where this node's files are, and which of them are in use.
pub struct LocalFiles {
    /// This is `None` if the store's own files are read in place.
    copy_folders: Option<CopyFolders>,
    /// A copy folder is taken only when it is first needed, so that a node with no tables writes nothing. Until then
    /// this is `None`.
    root: Mutex<Option<Root>>,
    /// The handle of each file that is held, so that all who hold one file share one handle.
    in_use: Mutex<HashMap<PathBuf, Weak<FileHandle>>>,
}

/// The numbered copy folders from which this node can take one.
struct CopyFolders {
    parent: PathBuf,
    cluster: String,
}

/// The folder that has this node's folder for each table.
struct Root {
    path: PathBuf,
    /// A copy folder stays locked for as long as this file is open.
    _lock: Option<File>,
}

/// A handle that keeps a local file from being deleted. A retired file is deleted when its last handle is dropped.
#[derive(Debug, Default)]
pub struct FileHandle {
    pub path: PathBuf,
    /// The hashes of the file's blocks. They are set when the whole file has been checked, and are cleared when a read
    /// finds that it has changed.
    pub(super) blocks: Mutex<Option<BlockHashes>>,
    is_retired: AtomicBool,
    /// This is set if the file's table has been deleted. The table's folder is then removed with its last file.
    pub(super) is_orphan: AtomicBool,
}

impl FileHandle {
    /// Notes that the local file has this content. The caller must have checked the content against the file's hash.
    pub(super) fn note_checked(&self, content: &[u8]) {
        *self.blocks.lock() = Some(BlockHashes::of(content));
    }

    /// Marks the file to be deleted once nothing holds it.
    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }
}

impl Drop for FileHandle {
    fn drop(&mut self) {
        if !*self.is_retired.get_mut() {
            return;
        }
        // If this fails, the next garbage collection tries again.
        let _ = fs::remove_file(&self.path);
        if self.is_orphan.load(Relaxed)
            && let Some(folder) = self.path.parent()
        {
            // This fails, as it should, while the folder has other files.
            let _ = fs::remove_dir(folder);
        }
    }
}

/// Makes the error for a copy that could not be written in `folder`.
fn copy_error(folder: &Path, error: io::Error) -> Error {
    let reason = if is_disk_full(&error) { Reason::DiskFull } else { Reason::StorageFailed };
    let advice = "free some space, or name another folder with --data";
    Error::new(reason, format!("cannot keep a copy of a table's files in {}: {error}; {advice}", folder.display()))
}

/// Removes the temporary files that an earlier user of a copy folder left half written.
fn remove_temporary_files(folder: &Path) -> io::Result<()> {
    for name in names_in(folder) {
        if name.starts_with(TEMPORARY_PREFIX) {
            fs::remove_file(folder.join(name))?;
        }
    }
    Ok(())
}

impl CopyFolders {
    fn path(&self, number: u32) -> PathBuf {
        self.parent.join(format!("{}-{number}", self.cluster))
    }

    /// Locks the first copy folder that no other node has locked, and creates it if need be.
    fn take_first_free(&self) -> io::Result<Root> {
        for number in 0.. {
            let folder = self.path(number);
            fs::create_dir_all(&folder)?;
            let lock = File::create(folder.join("lock"))?;
            match lock.try_lock() {
                Err(fs::TryLockError::WouldBlock) => continue,
                locked => locked?,
            }
            remove_temporary_files(&folder)?;
            return Ok(Root { path: std::path::absolute(folder)?, _lock: Some(lock) });
        }
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl LocalFiles {
    /// Reads the store's own files, which are in the folder `root`.
    pub fn in_place(root: PathBuf) -> Self {
        let root = Root { path: root, _lock: None };
        Self { copy_folders: None, root: Mutex::new(Some(root)), in_use: Mutex::default() }
    }

    /// Keeps copies of the store's files, in a copy folder under `parent`.
    pub fn copies_in(parent: PathBuf, cluster: &str) -> Self {
        let copy_folders = CopyFolders { parent, cluster: cluster.into() };
        Self { copy_folders: Some(copy_folders), root: Mutex::default(), in_use: Mutex::default() }
    }

    /// Returns true if the local files are copies, and false if they are the store's own.
    pub fn has_copies(&self) -> bool {
        self.copy_folders.is_some()
    }

    /// Returns the folder that has each table's local folder. It takes a copy folder if this node has none yet.
    pub fn root(&self) -> Result<PathBuf> {
        let mut root = self.root.lock();
        if root.is_none()
            && let Some(folders) = &self.copy_folders
        {
            *root = Some(folders.take_first_free().map_err(|error| copy_error(&folders.parent, error))?);
        }
        Ok(root.as_ref().map(|root| root.path.clone()).unwrap_or_default())
    }

    /// Returns the names of the entries in this node's copy folder. If no copy folder has been created yet, it returns
    /// none and creates nothing.
    pub fn names_of_copies(&self) -> Vec<String> {
        let has_copy_folder = self.copy_folders.as_ref().is_some_and(|folders| folders.path(0).exists());
        if has_copy_folder && let Ok(root) = self.root() { names_in(&root) } else { Vec::new() }
    }

    /// Returns the shared handle for the local file at `path`. The file need not exist.
    pub fn hold(&self, path: PathBuf) -> Arc<FileHandle> {
        let mut in_use = self.in_use.lock();
        if let Some(held) = in_use.get(&path).and_then(Weak::upgrade) {
            return held;
        }
        // The entries of dropped handles are removed only when the map would otherwise have to grow.
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, held| held.strong_count() > 0);
        }
        let mut held = FileHandle::default();
        held.path.clone_from(&path);
        let held = Arc::new(held);
        in_use.insert(path, Arc::downgrade(&held));
        held
    }

    /// Writes the local copy of a file. The caller must have checked `bytes` against the file's hash.
    pub fn write_copy(&self, held: &FileHandle, bytes: &[u8]) -> Result<()> {
        let root = self.root()?;
        let write = || {
            fs::create_dir_all(held.path.parent().unwrap_or(&root))?;
            let mut temporary = tempfile::NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, &root)?;
            temporary.write_all(bytes)?;
            temporary.persist(&held.path).map_err(io::Error::from)
        };
        write().map_err(|error| copy_error(&root, error))?;
        held.note_checked(bytes);
        Ok(())
    }
}
