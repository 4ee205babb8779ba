use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use weirgate_log::{Error, Result};

use super::reserve::Reserve;
use super::small_file::{self, Empty};

pub const MARKER: &str = "folder.json";

/// The data folder. All that writes in it holds this, so the lock outlasts the last write.
pub struct Folder {
    pub streams: PathBuf,
    pub reserve: Reserve,
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).map_err(Error::io("create the data folder", path))?;
        let path = &path.canonicalize().map_err(Error::io("open", path))?;
        let lock = lock(path)?;
        let streams = path.join("streams");
        let marker = path.join(MARKER);
        if small_file::read_json::<Empty>(&marker)?.is_none() {
            small_file::sync_parent(path)?;
            small_file::create_dir(&streams)?;
            small_file::write_json(&marker, &Empty {})?;
        }
        Ok(Self { streams, reserve: Reserve::open(path.join("reserve"))?, _lock: lock })
    }
}

fn lock(folder: &Path) -> Result<File> {
    let path = folder.join("lock");
    let mut file = File::options().create(true).append(true).open(&path).map_err(|error| {
        let is_denied = matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem);
        let advice = "even reading needs the right to write there, so run as the folder's owner, or use a copy";
        match is_denied {
            true => Error::Io { action: "open", path: path.clone(), cause: format!("{error}; {advice}") },
            false => Error::io("open", &path)(error),
        }
    })?;
    match file.try_lock() {
        Ok(()) => {
            // Only the next process's error message needs this, so a full disk is no failure.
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
