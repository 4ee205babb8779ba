//! The store that holds tables' files: a folder, or S3. A file never changes, and its name is never used again.
//!
//! ```text
//! store.json                     {"version":1,"cluster":"ID of the cluster's journal"}
//! TABLE-ID/
//!   ORIGIN-RANDOM.parquet        a segment's rows (see `formats`, and `weirgate_manifest::Origin`)
//!   ORIGIN-RANDOM.rejects        its records that did not fit
//! ```
//! Only the journal says which files count. Queries read local files alone: see `local`.

mod blocks;
mod folder;
use weirgate_ids::TableId;
pub mod formats;
mod health;
mod local;
mod location;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use tokio::sync::Semaphore;
use weirgate_api::{Error, Reason, text};

pub use self::folder::Folder;
use self::health::StoreHealth;
pub use self::local::Held;
use self::local::Local;
pub use self::location::Location;
use crate::{Result, blocking};

const MARKER: &str = "store.json";
const FILES_AT_ONCE: usize = 4;
/// A call may take this long, and a second more for each mebibyte.
const CALL_TIME: Duration = Duration::from_secs(20);

#[derive(serde::Serialize, serde::Deserialize)]
struct Marker {
    version: u64,
    #[serde(default)]
    cluster: String,
}

pub struct Store {
    location: Location,
    objects: Arc<dyn ObjectStore>,
    prefix: Key,
    cluster: String,
    local: Local,
    /// Each check or download has a whole file in memory.
    reads: Semaphore,
    health: StoreHealth,
}

fn is_full(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded)
}

/// Makes the error for a disk or a store that failed. It names the deepest cause, and what to check.
pub fn storage_error(action: &str, what: impl std::fmt::Display, error: &(dyn std::error::Error + 'static)) -> Error {
    error_with_advice(action, what, error, "check the store")
}

/// Makes the error for a call to S3 that failed.
fn s3_error(action: &str, what: impl std::fmt::Display, error: &(dyn std::error::Error + 'static)) -> Error {
    use object_store::Error::{PermissionDenied, Unauthenticated};

    // The library gives a refused listing or deletion no type of its own, so the general advice names the rights too.
    let advice = match error.downcast_ref() {
        Some(PermissionDenied { .. } | Unauthenticated { .. }) => {
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and their rights"
        }
        _ => "check the store, the access key's rights, and AWS_ENDPOINT_URL or AWS_REGION",
    };
    error_with_advice(action, what, error, advice)
}

fn error_with_advice(
    action: &str,
    what: impl std::fmt::Display,
    error: &(dyn std::error::Error + 'static),
    advice: &str,
) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let said = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let is_disk_full = cause.downcast_ref().is_some_and(is_full);
    let reason = if is_disk_full { Reason::DiskFull } else { Reason::StorageFailed };
    let advice = if is_disk_full { "free some space" } else { advice };
    // S3 explains itself in XML, which goes on with ids.
    let element = |name: &str| Some(said.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let brief = element("Code").map(|code| {
        format!(
            "{} {code} ({})",
            said.split('<').next().unwrap_or_default().trim(),
            element("Message").unwrap_or_default()
        )
    });
    Error::new(reason, format!("cannot {action} {what}: {}; {advice}", text::cut(brief.as_ref().unwrap_or(&said), 400)))
}

pub fn damaged(what: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    let advice =
        "The table rebuilds it if the stream still has its records, and otherwise `weirgate lag` says what to do";
    Error::new(Reason::Damaged, format!("{what} cannot be read: {cause}. {advice}"))
}

/// Makes the error for a table's file that could not be read. Only a missing file counts as damage.
pub fn read_error(file: &Path, error: &std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::NotFound => damaged(file.display(), error),
        // A disk that fails now may have the file whole.
        _ => storage_error("read", file.display(), error),
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

fn table_of(folder: &str) -> Option<TableId> {
    u64::from_str_radix(folder.rsplit_once('-').filter(|(_, id)| id.len() == 16)?.1, 16).ok().map(TableId)
}

impl Store {
    /// It keeps copies of its files in `copies`, unless it is a folder that no other node uses.
    pub fn new(location: &Location, cluster: String, copies: PathBuf, is_shared: bool) -> Result<Arc<Self>> {
        let (objects, prefix) = location.connect()?;
        let local = match location {
            Location::Folder(root) if !is_shared => Local::in_place(root.clone()),
            _ => Local::copies_in(copies, &cluster),
        };
        Ok(Arc::new(Self {
            location: location.clone(),
            objects,
            prefix,
            cluster,
            local,
            reads: Semaphore::new(FILES_AT_ONCE),
            health: StoreHealth::default(),
        }))
    }

    /// `path` is within the store, as are those below.
    fn key(&self, path: &str) -> Key {
        self.prefix.parts().chain(path.split('/').map(Into::into)).collect()
    }

    fn describe(&self, path: &str) -> String {
        format!("{}/{path}", self.location)
    }

    /// Makes the error for a failure of this store, with the advice that suits its kind.
    fn error(&self, action: &str, what: impl std::fmt::Display, error: &(dyn std::error::Error + 'static)) -> Error {
        if matches!(self.location, Location::Folder(_)) {
            storage_error(action, what, error)
        } else {
            s3_error(action, what, error)
        }
    }

    async fn call<T>(
        &self,
        (action, path, bytes): (&str, &str, u64),
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let result = match tokio::time::timeout(CALL_TIME + Duration::from_secs(bytes >> 20), call).await {
            Ok(result) => result.map_err(|error| self.error(action, self.describe(path), &error)),
            Err(_) => {
                Err(self.error(action, self.describe(path), &std::io::Error::other("it does not answer in time")))
            }
        };
        self.health.note(&result);
        result
    }

    /// `None` if it is not there. `bytes` is the size that it should have.
    async fn get(&self, path: &str, bytes: u64) -> Result<Option<Bytes>> {
        let get = async {
            match self.objects.get(&self.key(path)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(found) if found.meta.size > bytes => Ok(Some(Bytes::new())),
                found => found?.bytes().await.map(Some),
            }
        };
        self.call(("read", path, bytes), get).await
    }

    /// Once this returns, the file survives a crash.
    async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        if let Location::Folder(root) = &self.location {
            // Where a disk is no longer mounted, the folder would be made anew.
            let marker = root.join(MARKER);
            let file = self.describe(path);
            let found =
                blocking(move || std::fs::metadata(marker).map_err(|error| storage_error("write", file, &error))).await;
            if found.is_err() {
                self.health.note(&found);
            }
            found?;
        }
        self.call(("write", path, bytes.len() as u64), self.objects.put(&self.key(path), bytes.into())).await?;
        if let Location::Folder(root) = self.location.clone() {
            // The library syncs a table's folder into the root only when it makes it, and that try may have failed.
            let sync = move || std::fs::File::open(&root)?.sync_all();
            let file = self.describe(path);
            blocking(move || sync().map_err(|error| storage_error("write", file, &error))).await?;
        }
        Ok(())
    }

    async fn put_if_missing(&self, path: &str, bytes: Bytes) -> Result<()> {
        let put = async {
            match self.objects.put_opts(&self.key(path), bytes.into(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
                other => other.map(drop),
            }
        };
        self.call(("write, if it is missing (a conditional put),", path, 0), put).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        // Only so can a file be deleted that a crash left half written.
        if let Location::Folder(root) = &self.location {
            let path = root.join(path);
            return blocking(move || match std::fs::remove_file(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    Err(storage_error("delete", path.display(), &error))
                }
                _ => Ok(()),
            })
            .await;
        }
        self.call(("delete", path, 0), self.objects.delete(&self.key(path))).await
    }

    /// The names of its files and folders.
    async fn list(&self, path: &str) -> Result<Vec<String>> {
        if let Location::Folder(root) = &self.location {
            let path = root.join(path);
            return blocking(move || Ok(names_in(&path))).await;
        }
        let key = if path.is_empty() { self.prefix.clone() } else { self.key(path) };
        let found = self.call(("list", path, 100 << 20), self.objects.list_with_delimiter(Some(&key))).await?;
        let keys = found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        Ok(keys.filter_map(Key::filename).map(String::from).collect())
    }

    /// Fails unless it is this cluster's. With `is_new`, the cluster has no tables, so it may be no one's yet.
    pub async fn check(&self, is_new: bool) -> Result<()> {
        let (path, root) = (self.describe(MARKER), &self.location);
        let refuse = |cause: String| Err(Error::new(Reason::NoStore, cause));
        match self.get(MARKER, 1 << 16).await?.map(|text| serde_json::from_slice::<Marker>(&text)) {
            None if is_new => Ok(()),
            None => refuse(format!(
                "{root} is not the store that has the tables' files; name that one with --store, which all nodes must share"
            )),
            Some(Err(error)) => refuse(format!("{path} cannot be read ({error}); restore it from a backup")),
            Some(Ok(Marker { version: formats::VERSION, cluster })) if cluster == self.cluster => Ok(()),
            Some(Ok(Marker { version: formats::VERSION, .. })) => {
                refuse(format!("{root} is another cluster's store; name one of this cluster's own with --store"))
            }
            Some(Ok(Marker { version, .. })) => Err(formats::unknown_version(path, version)),
        }
    }

    /// Fails if this node has nowhere to keep its copies.
    pub async fn check_local(self: &Arc<Self>) -> Result<()> {
        let store = self.clone();
        blocking(move || store.local.root().map(drop)).await
    }

    /// Makes it this cluster's, if it is no one's.
    pub async fn claim(&self) -> Result<()> {
        if self.get(MARKER, 1 << 16).await?.is_none() {
            let marker = Marker { version: formats::VERSION, cluster: self.cluster.clone() };
            self.put_if_missing(MARKER, serde_json::to_vec(&marker).expect("plain fields").into()).await?;
        }
        self.check(false).await
    }

    /// Writes in both ways, reads, lists and deletes a file of its own.
    pub async fn try_out(location: &Location) -> Result<()> {
        let (store, name) =
            (Self::new(location, String::new(), PathBuf::new(), true)?, format!("{:x}.trial", fastrand::u64(..)));
        store.put(&name, Bytes::new()).await?;
        let claimed = store.put_if_missing(&name, Bytes::new()).await;
        let (read, listed) = (store.get(&name, 0).await, store.list("").await);
        store.delete(&name).await.and(claimed).and(read).and(listed).map(drop)
    }

    pub async fn folder(self: &Arc<Self>, table: &str, id: TableId) -> Result<Folder> {
        Folder::open(self.clone(), format!("{table}-{:016x}", id.0)).await
    }

    /// Those that this node has files of, and with `in_store` all others too. Each with its table's id.
    pub async fn folders(self: &Arc<Self>, in_store: bool) -> Result<Vec<(TableId, Folder)>> {
        let store = self.clone();
        let mut names = blocking(move || Ok(store.local.folders())).await?;
        if in_store {
            names.extend(self.list("").await?);
        }
        let mut folders = Vec::new();
        for (id, name) in names.into_iter().filter_map(|name| Some((table_of(&name)?, name))) {
            folders.push((id, Folder::open(self.clone(), name).await?));
        }
        Ok(folders)
    }
}
