//! The store that holds tables' files: a folder, or S3. A file never changes, and its name is never used again.
//!
//! ```text
//! store.json                     {"version":1,"cluster":"ID of the cluster's journal"}
//! TABLE-ID/
//!   ORIGIN-RANDOM.parquet        a segment's rows (see `formats`, and `weirgate_manifest::Origin`)
//!   ORIGIN-RANDOM.rejects        its records that did not fit
//!   ID.schema.json               a registry's schema that its records have used, as a `SchemaSource`
//! ```
//!
//! A file is part of a table only if a manifest in the journal lists it. Queries never read from the store directly,
//! but from the files that the module `local` keeps on this node.

mod blocks;
mod errors;
mod folder;
pub mod formats;
mod health;
mod local;
mod location;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::path::Path as ObjectPath;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use tokio::sync::Semaphore;
use weirgate_api::{Error, Reason};
use weirgate_ids::TableId;

pub use self::errors::{read_error, storage_error};
use self::errors::{s3_error, timed_out};
pub use self::folder::Folder;
use self::health::StoreHealth;
pub use self::local::FileHandle;
use self::local::LocalFiles;
pub use self::location::Location;
use crate::{Result, blocking};

/// The name of the file that holds a store's [`Marker`].
const MARKER_FILE: &str = "store.json";
const MAX_MARKER_BYTES: u64 = 1 << 16;
/// This many files may be checked or downloaded at once. Each of them is wholly in memory meanwhile.
const MAX_FILES_IN_MEMORY: usize = 4;
/// A call to the store may take this long, plus one second for each [`MIN_BYTES_PER_SECOND`] that it transfers.
const BASE_CALL_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: u64 = 1 << 20;
/// The size of a listing is not known in advance, so it gets as much time as a transfer of this size.
const ASSUMED_LISTING_BYTES: u64 = 100 << 20;
/// A table's folder is named after the table, followed by a dash and its id in this many hexadecimal digits.
const TABLE_ID_DIGITS: usize = 16;

/// Says which cluster a store belongs to, and which format version its files have.
#[derive(serde::Serialize, serde::Deserialize)]
struct Marker {
    version: u64,
    #[serde(default)]
    cluster: String,
}

/// One node's connection to the store, which all its tables share.
///
/// Where a private method takes a `path`, that path is relative to the store's root.
pub struct Store {
    location: Location,
    objects: Arc<dyn ObjectStore>,
    /// The path of the store's root within `objects`.
    prefix: ObjectPath,
    /// The id of this cluster's journal, which the marker must match.
    cluster: String,
    local: LocalFiles,
    /// Each check or download of a whole file holds one of these [`MAX_FILES_IN_MEMORY`] permits.
    read_permits: Semaphore,
    health: StoreHealth,
}

/// Returns the names of a local folder's entries. A folder or an entry that cannot be read is left out.
fn names_in(folder: &Path) -> Vec<String> {
    let Ok(entries) = std::fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

/// Returns the id in the name of a table's folder, or `None` if `folder` is not such a name.
fn table_id_of(folder: &str) -> Option<TableId> {
    let (_, id) = folder.rsplit_once('-')?;
    if id.len() != TABLE_ID_DIGITS {
        return None;
    }
    u64::from_str_radix(id, 16).ok().map(TableId)
}

/// Makes a name for a file that is written only to test the store.
fn trial_file_name() -> String {
    format!("{:x}.trial", fastrand::u64(..))
}

impl Store {
    /// Prepares to use the store at `location`. `is_shared` says whether other nodes may use it too.
    ///
    /// A folder that is not shared is read in place. For any other store, the node keeps copies of the files under
    /// `copies`.
    pub fn new(location: &Location, cluster: String, copies: PathBuf, is_shared: bool) -> Result<Arc<Self>> {
        let (objects, prefix) = location.connect()?;
        let local = match location {
            Location::Folder(root) if !is_shared => LocalFiles::in_place(root.clone()),
            _ => LocalFiles::copies_in(copies, &cluster),
        };
        Ok(Arc::new(Self {
            location: location.clone(),
            objects,
            prefix,
            cluster,
            local,
            read_permits: Semaphore::new(MAX_FILES_IN_MEMORY),
            health: StoreHealth::default(),
        }))
    }

    fn object_path(&self, path: &str) -> ObjectPath {
        self.prefix.parts().chain(path.split('/').map(Into::into)).collect()
    }

    /// Returns the full path or URL of `path`, for messages.
    fn describe(&self, path: &str) -> String {
        format!("{}/{path}", self.location)
    }

    /// Makes the error for a failure of this store, with the advice that suits a folder or S3.
    fn error(&self, action: &str, what: impl std::fmt::Display, error: &(dyn std::error::Error + 'static)) -> Error {
        if matches!(self.location, Location::Folder(_)) {
            storage_error(action, what, error)
        } else {
            s3_error(action, what, error)
        }
    }

    /// Awaits a call to the store, with a timeout that allows for a transfer of `bytes`, and notes the result in the
    /// store's health. `action` and `path` are for the error.
    async fn call<T>(
        &self,
        action: &str,
        path: &str,
        bytes: u64,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let timeout = BASE_CALL_TIMEOUT + Duration::from_secs(bytes / MIN_BYTES_PER_SECOND);
        let result = match tokio::time::timeout(timeout, call).await {
            Ok(result) => result.map_err(|error| self.error(action, self.describe(path), &error)),
            Err(_) => Err(self.error(action, self.describe(path), &timed_out())),
        };
        self.health.note(&result);
        result
    }

    /// Returns a file's content, or `None` if the file is not there.
    ///
    /// A file of more than `max_bytes` is not downloaded. It is returned as empty, so the caller's check of it fails.
    async fn get(&self, path: &str, max_bytes: u64) -> Result<Option<Bytes>> {
        let get = async {
            match self.objects.get(&self.object_path(path)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Err(error) => Err(error),
                Ok(found) if found.meta.size > max_bytes => Ok(Some(Bytes::new())),
                Ok(found) => found.bytes().await.map(Some),
            }
        };
        self.call("read", path, max_bytes, get).await
    }

    /// Writes a file. Once this returns, the file survives a crash.
    async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        if let Location::Folder(root) = &self.location {
            self.check_is_mounted(root, path).await?;
        }
        self.call("write", path, bytes.len() as u64, self.objects.put(&self.object_path(path), bytes.into())).await?;
        if let Location::Folder(root) = self.location.clone() {
            // `object_store` syncs the root only when it creates a table's folder there, and that sync may have failed.
            let sync_root = move || std::fs::File::open(&root)?.sync_all();
            let file = self.describe(path);
            blocking(move || sync_root().map_err(|error| storage_error("write", file, &error))).await?;
        }
        Ok(())
    }

    /// Fails unless the store's folder still has its marker. If its disk is no longer mounted, a write of `path` would
    /// otherwise create the folder again on another disk.
    async fn check_is_mounted(&self, root: &Path, path: &str) -> Result<()> {
        let marker = root.join(MARKER_FILE);
        let file = self.describe(path);
        let found =
            blocking(move || std::fs::metadata(marker).map_err(|error| storage_error("write", file, &error))).await;
        // A success is not noted, because only the write itself can show that the store works.
        if found.is_err() {
            self.health.note(&found);
        }
        found?;
        Ok(())
    }

    /// Writes a file unless it exists. It succeeds in either case.
    async fn put_if_missing(&self, path: &str, bytes: Bytes) -> Result<()> {
        let put = async {
            match self.objects.put_opts(&self.object_path(path), bytes.into(), PutMode::Create.into()).await {
                Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
                Err(error) => Err(error),
            }
        };
        self.call("write, if it is missing (a conditional put),", path, 0, put).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        // A folder's file is removed directly, because `object_store` cannot delete one that a crash left half written.
        if let Location::Folder(root) = &self.location {
            let path = root.join(path);
            let remove = move || match std::fs::remove_file(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    Err(storage_error("delete", path.display(), &error))
                }
                _ => Ok(()),
            };
            return blocking(remove).await;
        }
        self.call("delete", path, 0, self.objects.delete(&self.object_path(path))).await
    }

    /// Returns the names of the files and folders that are directly in `path`.
    async fn list(&self, path: &str) -> Result<Vec<String>> {
        if let Location::Folder(root) = &self.location {
            let path = root.join(path);
            return blocking(move || Ok(names_in(&path))).await;
        }
        let prefix = if path.is_empty() { self.prefix.clone() } else { self.object_path(path) };
        let listing = self.objects.list_with_delimiter(Some(&prefix));
        let found = self.call("list", path, ASSUMED_LISTING_BYTES, listing).await?;
        let paths = found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        Ok(paths.filter_map(ObjectPath::filename).map(String::from).collect())
    }

    /// Fails unless the store belongs to this cluster, and has a format version that this release knows.
    ///
    /// `may_be_unclaimed` is for a cluster that has no tables yet. It also accepts a store that no cluster has claimed.
    pub async fn check(&self, may_be_unclaimed: bool) -> Result<()> {
        let marker_path = self.describe(MARKER_FILE);
        let root = &self.location;
        let no_store = |message: String| Error::new(Reason::NoStore, message);
        let Some(content) = self.get(MARKER_FILE, MAX_MARKER_BYTES).await? else {
            if may_be_unclaimed {
                return Ok(());
            }
            return Err(no_store(format!(
                "{root} is not the store that has the tables' files; name that one with --store, which all nodes must \
                 share"
            )));
        };
        let marker = serde_json::from_slice::<Marker>(&content)
            .map_err(|error| no_store(format!("{marker_path} cannot be read ({error}); restore it from a backup")))?;
        if marker.version != formats::VERSION {
            return Err(formats::unknown_version(marker_path, marker.version));
        }
        if marker.cluster != self.cluster {
            let message = format!("{root} is another cluster's store; name one of this cluster's own with --store");
            return Err(no_store(message));
        }
        Ok(())
    }

    /// Fails if this node has nowhere to keep its copies.
    pub async fn check_local(self: &Arc<Self>) -> Result<()> {
        let store = self.clone();
        blocking(move || store.local.root()).await?;
        Ok(())
    }

    /// Claims the store for this cluster if no cluster has claimed it. Fails if it belongs to another cluster.
    pub async fn claim(&self) -> Result<()> {
        if self.get(MARKER_FILE, MAX_MARKER_BYTES).await?.is_none() {
            let marker = Marker { version: formats::VERSION, cluster: self.cluster.clone() };
            self.put_if_missing(MARKER_FILE, serde_json::to_vec(&marker).expect("plain fields").into()).await?;
        }
        self.check(false).await
    }

    /// Tries each kind of call that a table needs, on a temporary file: a put, a conditional put, a read, a listing and
    /// a delete.
    pub async fn try_out(location: &Location) -> Result<()> {
        let store = Self::new(location, String::new(), PathBuf::new(), true)?;
        let name = trial_file_name();
        store.put(&name, Bytes::new()).await?;
        // These errors are held back, so that the file is deleted even if one of the calls fails.
        let put_again = store.put_if_missing(&name, Bytes::new()).await;
        let read = store.get(&name, 0).await;
        let listed = store.list("").await;
        store.delete(&name).await?;
        put_again?;
        read?;
        listed?;
        Ok(())
    }

    /// Opens the folder that holds one table's files.
    pub async fn folder(self: &Arc<Self>, table: &str, id: TableId) -> Result<Folder> {
        let name = format!("{table}-{:016x}", id.0);
        Folder::open(self.clone(), name).await
    }

    /// Opens the folder of each table of which this node has copies, and returns it with the table's id. With
    /// `in_store`, it also opens each table's folder in the store, so a table may appear twice.
    pub async fn folders(self: &Arc<Self>, in_store: bool) -> Result<Vec<(TableId, Folder)>> {
        let store = self.clone();
        let mut names = blocking(move || Ok(store.local.names_of_copies())).await?;
        if in_store {
            names.extend(self.list("").await?);
        }
        let mut folders = Vec::new();
        for name in names {
            if let Some(id) = table_id_of(&name) {
                folders.push((id, Folder::open(self.clone(), name).await?));
            }
        }
        Ok(folders)
    }
}
