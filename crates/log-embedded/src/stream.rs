//! Creates, loads, changes and deletes a stream's folder, with the settings that are stored in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use weirgate_log::{Error, PartitionId, Result, StreamId, StreamInfo, StreamLayout};

use super::folder::Folder;
use super::partition::Partition;
use super::small_file;

const SETTINGS_FILE: &str = "stream.json";
/// A stream is deleted by adding this to its folder's name, and then removing the folder. No stream's name has a `~`,
/// so no live folder is taken for a deleted one.
const DELETED_SUFFIX: &str = "~deleted";

/// These are the fields of [`SETTINGS_FILE`].
#[derive(Serialize, Deserialize)]
struct Settings {
    name: String,
    /// The stream's id is written in hexadecimal.
    id: String,
    partitions: u32,
    file_size: u64,
    uses_reserve: bool,
    max_age_ms: Option<u64>,
    max_size: Option<u64>,
}

/// A `Stream` is one stream's folder, its settings, and its partitions.
pub struct Stream {
    folder: Arc<Folder>,
    path: PathBuf,
    /// The partitions share this, so that they see each change to the layout.
    info: Arc<RwLock<StreamInfo>>,
    /// A partition is added here, under its index, when it is first used.
    partitions: Mutex<HashMap<u32, Arc<Partition>>>,
}

/// Returns true if a stream has a folder for some partition. Only an append creates such a folder.
fn has_records(stream_folder: &Path) -> Result<bool> {
    Ok(small_file::list(stream_folder)?.iter().any(|name| name.parse::<u32>().is_ok()))
}

impl Stream {
    fn new(folder: &Arc<Folder>, path: PathBuf, info: StreamInfo) -> Arc<Self> {
        Arc::new(Self { folder: folder.clone(), path, info: Arc::new(info.into()), partitions: Mutex::default() })
    }

    /// Durably creates a stream, with a new random id.
    pub fn create(folder: &Arc<Folder>, name: &str, layout: StreamLayout) -> Result<Arc<Self>> {
        let info = StreamInfo { name: name.into(), id: StreamId(fastrand::u128(..)), layout };
        // The id is in the path, so a late write never reaches a stream made again under this name.
        let stream = Self::new(folder, folder.streams.join(format!("{name:.100}-{}", info.id)), info.clone());
        let make = || small_file::create_dir(&stream.path).and_then(|()| stream.save(&info));
        if let Err(error) = folder.reserve.write_for_stream(&layout, make) {
            // If only the last sync failed, the folder is complete. Unless it is removed, the next start would find it
            // beside the stream that a second try creates under the same name.
            let _ = fs::remove_dir_all(&stream.path);
            return Err(error);
        }
        Ok(stream)
    }

    /// Loads every stream in the data folder, and finishes any deletion that a crash interrupted.
    ///
    /// A failed creation can leave two streams with one name. Streams that have records come last in the list, so the
    /// caller should keep the later of the two.
    pub fn find_all(folder: &Arc<Folder>) -> Result<Vec<Arc<Self>>> {
        let mut streams = Vec::new();
        for name in small_file::list(&folder.streams)? {
            let path = folder.streams.join(&name);
            if name.ends_with(DELETED_SUFFIX) {
                small_file::sync_parent(&path)?;
                fs::remove_dir_all(&path).map_err(Error::io("finish deleting", &path))?;
                continue;
            }
            let is_folder = fs::metadata(&path).map_err(Error::io("read", &path))?.is_dir();
            if is_folder && let Some(stream) = Self::load(folder, path)? {
                streams.push(stream);
            }
        }
        streams.sort_by_cached_key(|stream| has_records(&stream.path).unwrap_or(true));
        Ok(streams)
    }

    /// Loads the stream whose folder is `path`. Returns `None` if a crash interrupted its creation, so that the folder
    /// has neither settings nor records.
    fn load(folder: &Arc<Folder>, path: PathBuf) -> Result<Option<Arc<Self>>> {
        let file = path.join(SETTINGS_FILE);
        let unreadable = |cause: &str| Error::Unreadable { file: file.clone(), cause: cause.into() };
        let Some(settings) = small_file::read_json::<Settings>(&file)? else {
            return if has_records(&path)? { Err(unreadable("it is missing")) } else { Ok(None) };
        };
        let Settings { name, id, partitions, file_size, uses_reserve, max_age_ms: max_age, max_size } = settings;
        let id = StreamId(u128::from_str_radix(&id, 16).map_err(|_| unreadable("its id is not hexadecimal"))?);
        if partitions == 0 {
            return Err(unreadable("it gives no partitions"));
        }
        let layout = StreamLayout { partitions, file_size, uses_reserve, max_age, max_size };
        Ok(Some(Self::new(folder, path, StreamInfo { name: name.into(), id, layout })))
    }

    fn save(&self, info: &StreamInfo) -> Result<()> {
        let StreamLayout { partitions, file_size, uses_reserve, max_age: max_age_ms, max_size } = info.layout;
        let name = info.name.to_string();
        let id = info.id.to_string();
        let settings = Settings { name, id, partitions, file_size, uses_reserve, max_age_ms, max_size };
        small_file::write_json(&self.path.join(SETTINGS_FILE), &settings)
    }

    pub fn info(&self) -> StreamInfo {
        self.info.read().clone()
    }

    /// Durably changes the stream's layout. Fails if the new layout has fewer partitions.
    pub fn alter(&self, layout: StreamLayout) -> Result<StreamInfo> {
        let mut info = self.info();
        let count = info.layout.partitions;
        if layout.partitions < count {
            return Err(Error::CannotShrink { stream: info.name.to_string(), count });
        }
        info.layout = layout;
        self.folder.reserve.use_if_needed(|| self.save(&info))?;
        *self.info.write() = info.clone();
        Ok(info)
    }

    /// Deletes the stream and its files.
    ///
    /// Calls `unlist` as soon as the folder has been renamed. From then on the stream is gone, even if removing its
    /// files fails.
    pub fn delete(&self, unlist: impl FnOnce()) -> Result<()> {
        let mut renamed_path = self.path.clone().into_os_string();
        renamed_path.push(DELETED_SUFFIX);
        let rename = || fs::rename(&self.path, &renamed_path).map_err(Error::io("delete", &self.path));
        self.folder.reserve.use_if_needed(rename)?;
        unlist();
        for partition in self.partitions.lock().values() {
            partition.mark_deleted();
        }
        small_file::sync_parent(&self.path)?;
        fs::remove_dir_all(&renamed_path).map_err(Error::io("delete", &self.path))
    }

    /// Returns the partitions that have been used since the log was opened.
    pub fn used_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

    /// Returns one of this stream's partitions, without touching the disk.
    ///
    /// Fails if `id` is for another stream of the same name, or if the stream has no partition with that index.
    pub fn partition(&self, id: &PartitionId) -> Result<Arc<Partition>> {
        let (stream_id, count) = {
            let info = self.info.read();
            (info.id, info.layout.partitions)
        };
        if stream_id != id.stream_id {
            return Err(Error::NoSuchStream(id.stream.to_string()));
        }
        if id.index >= count {
            return Err(Error::NoSuchPartition { stream: id.stream.to_string(), index: id.index, count });
        }
        let mut partitions = self.partitions.lock();
        let partition = partitions.entry(id.index).or_insert_with(|| {
            let path = self.path.join(id.index.to_string());
            Arc::new(Partition::new(id.clone(), path, self.folder.clone(), self.info.clone()))
        });
        Ok(partition.clone())
    }
}
