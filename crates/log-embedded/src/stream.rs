//! A stream's folder and settings.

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

const SETTINGS: &str = "stream.json";
/// No stream's name has this character, so no live folder is taken for a deleted one.
const DELETED: &str = "~deleted";

#[derive(Serialize, Deserialize)]
struct Settings {
    name: String,
    id: String,
    partitions: u32,
    file_size: u64,
    uses_reserve: bool,
    max_age_ms: Option<u64>,
    max_size: Option<u64>,
}

pub struct Stream {
    folder: Arc<Folder>,
    path: PathBuf,
    info: Arc<RwLock<StreamInfo>>,
    /// Only those that have been used.
    partitions: Mutex<HashMap<u32, Arc<Partition>>>,
}

fn has_records(stream: &Path) -> Result<bool> {
    Ok(small_file::list(stream)?.iter().any(|name| name.parse::<u32>().is_ok()))
}

impl Stream {
    fn new(folder: &Arc<Folder>, path: PathBuf, info: StreamInfo) -> Arc<Self> {
        Arc::new(Self { folder: folder.clone(), path, info: Arc::new(info.into()), partitions: Mutex::default() })
    }

    pub fn create(folder: &Arc<Folder>, name: &str, layout: StreamLayout) -> Result<Arc<Self>> {
        let info = StreamInfo { name: name.into(), id: StreamId(fastrand::u128(..)), layout };
        // The id is in the path, so a late write never reaches a stream made again under this name.
        let stream = Self::new(folder, folder.streams.join(format!("{name:.100}-{}", info.id)), info.clone());
        let make = || small_file::create_dir(&stream.path).and_then(|()| stream.save(&info));
        // If only the last sync failed, the next start would find it beside the stream that a second try makes.
        folder.reserve.around(layout.uses_reserve, make).inspect_err(|_| _ = fs::remove_dir_all(&stream.path))?;
        Ok(stream)
    }

    /// Of two with one name, the later is the one that was used.
    pub fn find_all(folder: &Arc<Folder>) -> Result<Vec<Arc<Self>>> {
        let mut streams = Vec::new();
        for name in small_file::list(&folder.streams)? {
            let path = folder.streams.join(&name);
            if name.ends_with(DELETED) {
                small_file::sync_parent(&path)?;
                fs::remove_dir_all(&path).map_err(Error::io("finish deleting", &path))?;
            } else if fs::metadata(&path).map_err(Error::io("read", &path))?.is_dir() {
                streams.extend(Self::load(folder, path)?);
            }
        }
        streams.sort_by_cached_key(|stream| has_records(&stream.path).unwrap_or(true));
        Ok(streams)
    }

    /// `None` for what a crash left of a stream that was never made.
    fn load(folder: &Arc<Folder>, path: PathBuf) -> Result<Option<Arc<Self>>> {
        let file = path.join(SETTINGS);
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
        let (name, id) = (info.name.to_string(), info.id.to_string());
        let settings = Settings { name, id, partitions, file_size, uses_reserve, max_age_ms, max_size };
        small_file::write_json(&self.path.join(SETTINGS), &settings)
    }

    pub fn info(&self) -> StreamInfo {
        self.info.read().clone()
    }

    pub fn alter(&self, layout: StreamLayout) -> Result<StreamInfo> {
        let mut info = self.info();
        let count = info.layout.partitions;
        if layout.partitions < count {
            return Err(Error::CannotShrink { stream: info.name.to_string(), count });
        }
        info.layout = layout;
        self.folder.reserve.around(true, || self.save(&info))?;
        *self.info.write() = info.clone();
        Ok(info)
    }

    /// Calls `unlist` at the moment when the stream is gone for good.
    pub fn delete(&self, unlist: impl FnOnce()) -> Result<()> {
        let mut grave = self.path.clone().into_os_string();
        grave.push(DELETED);
        let rename = || fs::rename(&self.path, &grave).map_err(Error::io("delete", &self.path));
        self.folder.reserve.around(true, rename)?;
        unlist();
        self.partitions.lock().values().for_each(|partition| partition.mark_deleted());
        small_file::sync_parent(&self.path)?;
        fs::remove_dir_all(&grave).map_err(Error::io("delete", &self.path))
    }

    pub fn used_partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.lock().values().cloned().collect()
    }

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
