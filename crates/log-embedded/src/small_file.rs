//! Small files that are replaced whole, and that bear a format version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_log::{Error, Result};

pub const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
pub struct Empty {}

pub fn check_version(file: &Path, found: u64) -> Result<()> {
    if found == VERSION { Ok(()) } else { Err(Error::UnknownVersion { file: file.into(), found }) }
}

/// `None` if there is no such file. What it gives survives a crash, even if its writer died before the last sync.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(Error::io("read", path))?,
    };
    sync_parent(path)?;
    let unreadable = |error: serde_json::Error| Error::Unreadable { file: path.into(), cause: error.to_string() };
    check_version(path, serde_json::from_slice::<Versioned<Empty>>(&text).map_err(unreadable)?.version)?;
    serde_json::from_slice(&text).map(Some).map_err(unreadable)
}

pub fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(&Versioned { version: VERSION, content }).expect("plain fields");
    replace(path, format!("{text}\n").as_bytes())
}

/// After a crash the file is as it was, or holds all of `content`.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        Error::io("write", path)(error)
    })?;
    sync_parent(path)
}

/// Makes a folder, if it is missing, so that it survives a crash. Its parent must exist.
pub fn create_dir(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(Error::io("create", path)(error)),
        _ => sync_parent(path),
    }
}

pub fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    File::open(parent).and_then(|parent| parent.sync_all()).map_err(Error::io("sync", parent))
}

/// The names in a folder; none if it is missing.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect())
            .map_err(Error::io("list", folder)),
    }
}
