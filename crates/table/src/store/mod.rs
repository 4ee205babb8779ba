//! The folder that holds tables' files. A file never changes, and its name is never used again.
//!
//! ```text
//! store.json                             {"version":1,"cluster":"ID of the cluster's journal"}
//! TABLE-ID/
//!   pPARTITION-START-END-gGENERATION-RANDOM.parquet     a segment's rows (see `formats`)
//!   pPARTITION-START-END-gGENERATION-RANDOM.rejects     its records that did not fit
//! ```
//! Only the journal says which files count. All here may block.

pub mod formats;

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use weirgate_api::{Error, Reason};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Ledger, Result, StoredFile};

const MARKER: &str = "store.json";

#[derive(serde::Serialize, serde::Deserialize)]
struct Marker {
    version: u64,
    #[serde(default)]
    cluster: String,
}

pub struct Store {
    root: PathBuf,
    cluster: String,
    in_use: Mutex<HashMap<PathBuf, Weak<Held>>>,
}

/// One table's.
#[derive(Clone)]
pub struct Folder {
    store: Arc<Store>,
    path: PathBuf,
}

/// Keeps a file for whoever reads it. One that has been retired is deleted when the last lets go.
#[derive(Debug)]
pub struct Held {
    pub path: PathBuf,
    is_retired: AtomicBool,
    /// Of a table that has been deleted, whose last file takes the folder with it.
    is_orphan: AtomicBool,
    is_checked: AtomicBool,
}

impl Held {
    pub fn is_checked(&self) -> bool {
        self.is_checked.load(Relaxed)
    }

    /// Reads it all, since Parquet's reader would not notice a changed byte.
    pub fn check(&self, file: &StoredFile) -> Result<()> {
        read_checked(&self.path, file).map(|_| self.is_checked.store(true, Relaxed))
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

pub fn failed<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let (reason, advice) =
            if is_full { (Reason::DiskFull, "free some space") } else { (Reason::StorageFailed, "check the store") };
        Error::new(reason, format!("cannot {action} {}: {error}; {advice}", path.display()))
    }
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    let advice = "Restore it from a backup, or read its records again with `weirgate table seek`";
    Error::new(Reason::Damaged, format!("{} cannot be read: {cause}. {advice}", path.display()))
}

/// Once this returns, the file survives a crash.
fn write_new(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create_new(path).map_err(failed("write", path))?;
    file.write_all(bytes).and_then(|()| file.sync_data()).and_then(|()| sync_parent(path)).map_err(|error| {
        let _ = fs::remove_file(path);
        failed("write", path)(error)
    })
}

fn read_checked(path: &Path, file: &StoredFile) -> Result<Bytes> {
    match fs::read(path) {
        Ok(bytes) if xxh3_64(&bytes) == file.hash => Ok(bytes.into()),
        Ok(_) => Err(damaged(path, "it is not as it was written")),
        Err(error) => Err(damaged(path, error)),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect()
}

impl Store {
    pub fn new(root: &Path, cluster: String) -> Arc<Self> {
        let root = std::path::absolute(root).unwrap_or_else(|_| root.into());
        Arc::new(Self { root, cluster, in_use: Mutex::default() })
    }

    /// Fails unless it is this cluster's. With `is_new`, the cluster has no tables, so it may be no one's yet.
    pub fn check(&self, is_new: bool) -> Result<()> {
        let (path, root) = (self.root.join(MARKER), self.root.display());
        let refuse = |cause: String| Err(Error::new(Reason::NoStore, cause));
        let marker = match fs::read(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed("read", &path)(error)),
            Err(_) if is_new => return Ok(()),
            Err(_) => {
                return refuse(format!(
                    "{root} is not the store that has the tables' files; name that one with --store"
                ));
            }
            Ok(text) => serde_json::from_slice::<Marker>(&text),
        };
        match marker {
            Err(error) => refuse(format!("{} cannot be read ({error}); restore it from a backup", path.display())),
            Ok(Marker { version: formats::VERSION, cluster }) if cluster == self.cluster => Ok(()),
            Ok(Marker { version: formats::VERSION, .. }) => {
                refuse(format!("{root} is another cluster's store; name a folder of this one's own with --store"))
            }
            Ok(Marker { version, .. }) => Err(formats::unknown_version(&path, version)),
        }
    }

    /// Makes it this cluster's, if it is no one's.
    pub fn claim(&self) -> Result<()> {
        let (path, draft) = (self.root.join(MARKER), self.root.join(format!("{:x}.draft", fastrand::u64(..))));
        if !path.exists() {
            fs::create_dir_all(&self.root)
                .and_then(|()| sync_parent(&self.root))
                .map_err(failed("create", &self.root))?;
            let marker = Marker { version: formats::VERSION, cluster: self.cluster.clone() };
            write_new(&draft, &serde_json::to_vec(&marker).expect("plain fields"))?;
            fs::rename(&draft, &path).and_then(|()| sync_parent(&path)).map_err(failed("write", &path))?;
        }
        self.check(false)
    }

    pub fn folder(self: &Arc<Self>, table: &str, id: u64) -> Folder {
        Folder { store: self.clone(), path: self.root.join(format!("{table}-{id:016x}")) }
    }

    /// Each with its table's id.
    pub fn folders(self: &Arc<Self>) -> Vec<(u64, Folder)> {
        let folder = |name: String| {
            let (table, id) = name.rsplit_once('-').filter(|(_, id)| id.len() == 16)?;
            u64::from_str_radix(id, 16).ok().map(|id| (id, self.folder(table, id)))
        };
        names_in(&self.root).into_iter().filter_map(folder).collect()
    }
}

/// The partition and generation, if it is a segment's file.
fn origin(name: &str) -> Option<(usize, u64)> {
    let stem = name.strip_suffix(".parquet").or(name.strip_suffix(".rejects"))?;
    let [partition, _, _, generation, _] = stem.split('-').collect::<Vec<_>>()[..] else { return None };
    Some((partition.strip_prefix('p')?.parse().ok()?, generation.strip_prefix('g')?.parse().ok()?))
}

impl Folder {
    pub fn path_of(&self, file: &StoredFile) -> PathBuf {
        self.path.join(&file.name)
    }

    pub(crate) fn hold(&self, name: &str) -> Arc<Held> {
        let (path, mut in_use) = (self.path.join(name), self.store.in_use.lock());
        in_use.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| {
            if in_use.len() == in_use.capacity() {
                in_use.retain(|_, held| held.strong_count() > 0);
            }
            let held = Arc::new(Held {
                path: path.clone(),
                is_retired: false.into(),
                is_orphan: false.into(),
                is_checked: false.into(),
            });
            in_use.insert(path, Arc::downgrade(&held));
            held
        })
    }

    pub(crate) fn write(
        &self,
        (partition, generation): (u32, u64),
        offsets: &Range<u64>,
        kind: &str,
        bytes: &[u8],
    ) -> Result<StoredFile> {
        if !self.path.exists() {
            fs::create_dir(&self.path)
                .or_else(|error| if self.path.exists() { Ok(()) } else { Err(error) })
                .map_err(failed("create", &self.path))?;
        }
        sync_parent(&self.path).map_err(failed("sync", &self.store.root))?;
        let name =
            format!("p{partition}-{}-{}-g{generation}-{:08x}.{kind}", offsets.start, offsets.end, fastrand::u32(..));
        write_new(&self.path.join(&name), bytes)?;
        Ok(StoredFile { name, bytes: bytes.len() as u64, hash: xxh3_64(bytes) })
    }

    pub(crate) fn read(&self, file: &StoredFile) -> Result<Bytes> {
        read_checked(&self.path_of(file), file)
    }

    /// A file with no name, which is gone when it is closed.
    pub(crate) fn scratch(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.store.root)
    }

    /// Retires the files that no ledger has, and that are of too old a generation for one ever to get.
    pub fn sweep(&self, ledgers: &[Ledger]) {
        let segments = ledgers.iter().flat_map(|ledger| &ledger.segments);
        let kept: HashSet<_> = segments.flat_map(|segment| segment.files()).map(|file| &*file.name).collect();
        let is_void = |(partition, generation): (usize, u64)| {
            ledgers.get(partition).is_some_and(|ledger| generation < ledger.generation)
        };
        for name in
            names_in(&self.path).iter().filter(|name| !kept.contains(&***name) && origin(name).is_some_and(is_void))
        {
            self.hold(name).retire();
        }
    }

    /// For a table that has been deleted. Files that are not a segment's are left.
    pub fn remove(&self) {
        for file in names_in(&self.path).iter().filter(|name| origin(name).is_some()).map(|name| self.hold(name)) {
            file.is_orphan.store(true, Relaxed);
            file.retire();
        }
        let _ = fs::remove_dir(&self.path);
    }
}
