//! Opens the data folder, and locks it so that only one process uses it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use weirgate_log::{Error, Result};

use super::reserve::Reserve;
use super::small_file::{self, Empty};

/// This file shows that a folder has been made a data folder, and holds the folder's format version.
pub const MARKER_FILE: &str = "folder.json";

/// A `Folder` is the open data folder. Everything that writes in the folder holds a reference to this, so the lock is
/// not released before the last write has ended.
pub struct Folder {
    /// Each stream has a subfolder in this one.
    pub streams: PathBuf,
    pub reserve: Reserve,
    _lock: File,
}

impl Folder {
    /// Locks the data folder at `path`, and first creates it if it is missing.
    pub fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).map_err(Error::io("create the data folder", path))?;
        let path = &path.canonicalize().map_err(Error::io("open", path))?;
        let lock = lock(path)?;
        let streams = path.join("streams");
        let marker = path.join(MARKER_FILE);
        if small_file::read_json::<Empty>(&marker)?.is_none() {
            small_file::sync_parent(path)?;
            small_file::create_dir(&streams)?;
            small_file::write_json(&marker, &Empty {})?;
        }
        Ok(Self { streams, reserve: Reserve::open(path.join("reserve"))?, _lock: lock })
    }
}

/// Takes the folder's lock, which is held until the returned file is closed. Fails at once if another process has it.
fn lock(folder: &Path) -> Result<File> {
    let path = folder.join("lock");
    let opened = File::options().create(true).append(true).open(&path);
    let mut file = opened.map_err(|error| cannot_open_lock(&path, error))?;
    match file.try_lock() {
        Ok(()) => {
            // The process id is only for another process's error message, so a failure to write it, as on a full disk,
            // is ignored.
            let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
            Ok(file)
        }
        Err(TryLockError::WouldBlock) => {
            let process = fs::read_to_string(&path).ok().and_then(|text| text.parse::<u32>().ok());
            let holder = process.map_or("process unknown".into(), |id| format!("process {id}"));
            Err(Error::Locked { folder: folder.into(), holder })
        }
        Err(TryLockError::Error(error)) => Err(Error::io("lock", &path)(error)),
    }
}

/// Explains why the lock file could not be opened, with advice if the folder cannot be written to.
fn cannot_open_lock(path: &Path, error: io::Error) -> Error {
    let is_denied = matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem);
    if is_denied {
        let advice = "even reading needs the right to write there, so run as the folder's owner, or use a copy";
        Error::Io { action: "open", path: path.into(), cause: format!("{error}; {advice}") }
    } else {
        Error::io("open", path)(error)
    }
}
