//! The files that this node reads: the store's own, if it is a folder of this node alone; or else copies.
//!
//! ```text
//! CLUSTER-N/lock          held by the node that uses this place. Nodes that share a data folder each take their own
//! CLUSTER-N/TABLE-ID/     as in the store
//! ```
//! A copy is not synced, and can be deleted at any time: it is checked against its hash before it is read.
//! All here may block.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_api::{Error, Reason};

use super::blocks::BlockHashes;
use super::{is_full, names_in};
use crate::Result;

const DRAFT: &str = ".draft";

pub struct Local {
    /// The folder and the start of the name of the place for copies.
    copies: Option<(PathBuf, String)>,
    /// A place for copies is taken when it is first needed, so a node with no tables writes nothing.
    root: Mutex<Option<(PathBuf, Option<File>)>>,
    in_use: Mutex<HashMap<PathBuf, Weak<Held>>>,
}

/// Keeps a file for whoever reads it. One that has been retired is deleted when the last lets go.
#[derive(Debug, Default)]
pub struct Held {
    pub path: PathBuf,
    /// They are known once the whole file has been checked, and until a read finds it changed.
    pub(super) blocks: Mutex<Option<BlockHashes>>,
    is_retired: AtomicBool,
    /// Of a table that has been deleted, whose last file takes the folder with it.
    pub(super) is_orphan: AtomicBool,
}

impl Held {
    /// Notes that the local file has this content, which has the right hash.
    pub(super) fn note_checked(&self, content: &[u8]) {
        *self.blocks.lock() = Some(BlockHashes::of(content));
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if *self.is_retired.get_mut() {
            // The next sweep tries again.
            let _ = fs::remove_file(&self.path);
            let _ = self.path.parent().filter(|_| self.is_orphan.load(Relaxed)).map(fs::remove_dir);
        }
    }
}

fn no_copy(path: &Path, error: io::Error) -> Error {
    let reason = if is_full(&error) { Reason::DiskFull } else { Reason::StorageFailed };
    let advice = "free some space, or name another folder with --data";
    Error::new(reason, format!("cannot keep a copy of a table's files in {}: {error}; {advice}", path.display()))
}

fn take_place(folder: &Path, name: &str) -> io::Result<(PathBuf, Option<File>)> {
    for place in (0..).map(|number: u32| folder.join(format!("{name}-{number}"))) {
        let lock = fs::create_dir_all(&place).and_then(|()| File::create(place.join("lock")))?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => continue,
            locked => locked?,
        }
        names_in(&place)
            .iter()
            .filter(|name| name.starts_with(DRAFT))
            .try_for_each(|name| fs::remove_file(place.join(name)))?;
        return Ok((std::path::absolute(place)?, Some(lock)));
    }
    Err(io::ErrorKind::WouldBlock.into())
}

impl Local {
    pub fn in_place(root: PathBuf) -> Self {
        Self { copies: None, root: Mutex::new(Some((root, None))), in_use: Mutex::default() }
    }

    pub fn copies_in(folder: PathBuf, cluster: &str) -> Self {
        Self { copies: Some((folder, cluster.into())), root: Mutex::default(), in_use: Mutex::default() }
    }

    pub fn has_copies(&self) -> bool {
        self.copies.is_some()
    }

    pub fn root(&self) -> Result<PathBuf> {
        let mut root = self.root.lock();
        if let (None, Some((folder, name))) = (&*root, &self.copies) {
            *root = Some(take_place(folder, name).map_err(|error| no_copy(folder, error))?);
        }
        Ok(root.as_ref().map(|(path, _)| path.clone()).unwrap_or_default())
    }

    /// The names in the place for copies, if there is one.
    pub fn folders(&self) -> Vec<String> {
        let is_there = self.copies.as_ref().is_some_and(|(folder, name)| folder.join(format!("{name}-0")).exists());
        is_there.then(|| self.root().ok()).flatten().map_or(Vec::new(), |root| names_in(&root))
    }

    pub fn hold(&self, path: PathBuf) -> Arc<Held> {
        let mut in_use = self.in_use.lock();
        in_use.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| {
            if in_use.len() == in_use.capacity() {
                in_use.retain(|_, held| held.strong_count() > 0);
            }
            let mut held = Held::default();
            held.path.clone_from(&path);
            let held = Arc::new(held);
            in_use.insert(path, Arc::downgrade(&held));
            held
        })
    }

    /// The bytes must have been checked.
    pub fn write_copy(&self, held: &Held, bytes: &[u8]) -> Result<()> {
        let root = self.root()?;
        let write = || {
            fs::create_dir_all(held.path.parent().unwrap_or(&root))?;
            let mut draft = tempfile::NamedTempFile::with_prefix_in(DRAFT, &root)?;
            draft.write_all(bytes)?;
            draft.persist(&held.path).map_err(io::Error::from)
        };
        write().map(|_| held.note_checked(bytes)).map_err(|error| no_copy(&root, error))
    }
}
