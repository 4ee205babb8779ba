//! Reads and writes small files that are replaced whole, so that a crash leaves either the old content or the new. The
//! JSON files among them bear a format version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_log::{Error, Result};

/// The JSON files and the log files have this format version.
pub const VERSION: u64 = 1;

/// Adds a `version` field to the JSON object of `content`.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    content: T,
}

/// Stands for the content of a file that has only a version, or whose other fields are not wanted.
#[derive(Serialize, Deserialize)]
pub struct Empty {}

/// Fails unless `found` is the format version that this release knows.
pub fn check_version(file: &Path, found: u64) -> Result<()> {
    if found == VERSION { Ok(()) } else { Err(Error::UnknownVersion { file: file.into(), found }) }
}

/// Reads a JSON file and checks its version. Returns `None` if there is no such file.
///
/// This also syncs the file's folder. So the content that it returns survives a crash, even if the process that wrote
/// the file died before its own last sync.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(Error::io("read", path))?,
    };
    sync_parent(path)?;
    let unreadable = |error: serde_json::Error| Error::Unreadable { file: path.into(), cause: error.to_string() };
    // Check the version first, because another version's content may not parse as `T`.
    let versioned: Versioned<Empty> = serde_json::from_slice(&text).map_err(unreadable)?;
    check_version(path, versioned.version)?;
    serde_json::from_slice(&text).map(Some).map_err(unreadable)
}

/// Durably replaces a file with `content` as JSON, together with the format version.
pub fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(&Versioned { version: VERSION, content }).expect("plain fields");
    replace(path, format!("{text}\n").as_bytes())
}

/// Durably creates or replaces a file. After a crash the file is either as it was, or holds all of `content`.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    let write = || -> io::Result<()> {
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    if let Err(error) = write() {
        let _ = fs::remove_file(&draft);
        return Err(Error::io("write", path)(error));
    }
    sync_parent(path)
}

/// Creates a folder if it is missing, and syncs its parent so that it survives a crash. The parent must exist.
pub fn create_dir(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(Error::io("create", path)(error)),
        _ => sync_parent(path),
    }
}

/// Syncs the folder that holds `path`, so that a creation, renaming or deletion of `path` survives a crash.
pub fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    File::open(parent).and_then(|parent| parent.sync_all()).map_err(Error::io("sync", parent))
}

/// Returns the names in a folder. A folder that is missing counts as empty.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect())
            .map_err(Error::io("list", folder)),
    }
}
