//! What is known of one partition's files, and reads of them. All but `known_bounds` and `watch` may block.

mod trim;
mod usage;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use weirgate_log::{Bounds, Error, Fetch, PartitionId, Result, StreamInfo, Watcher};

use self::trim::{START_FILE, Start};
use self::usage::Stored;
use self::writer::{Queue, Writer};
use crate::folder::Folder;
use crate::index::Index;
use crate::segment::{Hole, Segment};
use crate::{recovery, small_file};

pub struct Partition {
    pub id: PartitionId,
    pub path: PathBuf,
    pub folder: Arc<Folder>,
    pub stream: Arc<RwLock<StreamInfo>>,
    pub queue: Mutex<Queue>,
    /// Held by whoever changes the files.
    pub writer: Mutex<Writer>,
    files: OnceLock<Mutex<Files>>,
    watchers: Mutex<Vec<Weak<dyn Watcher>>>,
    deleted: AtomicBool,
}

/// Shows only what is synced.
pub struct Files {
    pub start: u64,
    pub hole: Option<Hole>,
    /// In order. The last is the one that grows.
    pub all: Vec<Stored>,
    pub last: Index,
    /// The index of the earlier file that was read most recently.
    earlier: Option<Arc<Index>>,
}

impl Files {
    pub fn bounds(&self) -> Bounds {
        Bounds { start: self.start, end: self.last.end.offset }
    }
}

impl Partition {
    pub fn new(id: PartitionId, path: PathBuf, folder: Arc<Folder>, stream: Arc<RwLock<StreamInfo>>) -> Self {
        Self {
            id,
            path,
            folder,
            stream,
            queue: Mutex::default(),
            writer: Mutex::default(),
            files: OnceLock::new(),
            watchers: Mutex::default(),
            deleted: AtomicBool::new(false),
        }
    }

    /// Recovers the partition when first called. Call it without holding `writer`.
    pub fn files(&self) -> Result<&Mutex<Files>> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let _writer = self.writer.lock();
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = self.recover()?;
        Ok(self.files.get_or_init(|| files.into()))
    }

    fn recover(&self) -> Result<Files> {
        let Start { start, hole } = small_file::read_json(&self.path.join(START_FILE))?.unwrap_or_default();
        let bases = Segment::list(&self.path)?;
        let mut last = Segment::at(&self.path, start).empty_index();
        if let Some(&base) = bases.last() {
            let segment = Segment::at(&self.path, base);
            let scan = recovery::scan(&segment, hole)?;
            let (sound_len, reserve) = (scan.index.end.position, &self.folder.reserve);
            if sound_len < scan.file_len {
                reserve.around(true, || recovery::set_aside(&segment, sound_len, scan.file_len))?;
            }
            reserve.around(true, || scan.make_durable(&segment))?;
            if !segment.index_path().exists() {
                segment.empty_index().save(&segment.index_path());
            }
            last = scan.index;
        }
        if start > last.end.offset {
            // The log has gone backwards, and the old start must not hide what is written next.
            small_file::write_json(&self.path.join(START_FILE), &Start { start: last.end.offset, hole: None })?;
        }
        let all = bases.into_iter().map(|base| Stored::of(&Segment::at(&self.path, base))).collect::<Result<_>>()?;
        Ok(Files { start: start.min(last.end.offset), hole, all, last, earlier: None })
    }

    pub fn known_bounds(&self) -> Option<Bounds> {
        self.files.get().map(|files| files.lock().bounds())
    }

    pub fn bounds(&self) -> Result<Bounds> {
        Ok(self.files()?.lock().bounds())
    }

    fn check_readable(&self, from: u64, Bounds { start, end }: Bounds) -> Result<()> {
        match () {
            () if self.deleted.load(Relaxed) => Err(Error::NoSuchStream(self.id.stream.to_string())),
            () if from < start => Err(Error::Trimmed { partition: self.id.clone(), start }),
            () if from > end => Err(Error::PastEnd { partition: self.id.clone(), end }),
            () => Ok(()),
        }
    }

    pub fn read(&self, from: u64, max_bytes: usize) -> Result<Fetch> {
        // A file can vanish under a read. The trim or deletion is then the error to report.
        self.read_files(from, max_bytes).or_else(|error| self.check_readable(from, self.bounds()?).and(Err(error)))
    }

    fn read_files(&self, from: u64, max_bytes: usize) -> Result<Fetch> {
        let files = self.files()?.lock();
        self.check_readable(from, files.bounds())?;
        if from == files.last.end.offset {
            return Ok(Fetch { chunks: Vec::new(), next: from });
        }
        if from >= files.last.base() {
            let (segment, span) = (Segment::at(&self.path, files.last.base()), files.last.span(from, max_bytes));
            drop(files);
            return segment.read(span, from);
        }
        let after = files.all.partition_point(|file| file.base <= from);
        let (base, next_base) = (after.checked_sub(1).map(|at| files.all[at].base), files.all[after].base);
        drop(files);
        let Some(base) = base else { return Err(Segment::at(&self.path, from).damaged(0, from..next_base)) };
        let (segment, index) = (Segment::at(&self.path, base), self.index_of(base)?);
        if from >= index.end.offset {
            return Err(segment.damaged(index.end.position, index.end.offset..next_base));
        }
        segment.read(index.span(from, max_bytes), from)
    }

    pub fn index_of(&self, base: u64) -> Result<Arc<Index>> {
        let files = self.files()?.lock();
        if base == files.last.base() {
            return Ok(Arc::new(files.last.clone()));
        }
        if let Some(index) = files.earlier.clone().filter(|index| index.base() == base) {
            return Ok(index);
        }
        let hole = files.hole;
        drop(files);
        let index = Arc::new(recovery::scan(&Segment::at(&self.path, base), hole)?.index);
        self.files()?.lock().earlier = Some(index.clone());
        Ok(index)
    }

    pub fn offset_at(&self, timestamp: i64) -> Result<u64> {
        self.despite_trims(|| self.search(timestamp))
    }

    /// Looks again if a look failed while a trim took files from under it.
    pub fn despite_trims<T>(&self, look: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let start = self.bounds()?.start;
            match look() {
                Err(_) if self.bounds()?.start > start => {}
                result => return result,
            }
        }
    }

    fn search(&self, timestamp: i64) -> Result<u64> {
        let (Bounds { start, end }, all) = {
            let files = self.files()?.lock();
            (files.bounds(), files.all.clone())
        };
        for file in &all[all.partition_point(|file| file.base <= start).saturating_sub(1)..] {
            let index = self.index_of(file.base)?;
            let mut from = index.offset_near(timestamp).map_or(end, |near| near.max(start));
            while from < index.end.offset.min(end) {
                let fetch = self.read(from, 64 << 10)?;
                if let Some(record) = fetch.records(from).find(|record| record.timestamp >= timestamp) {
                    return Ok(record.offset);
                }
                from = fetch.next;
            }
        }
        Ok(end)
    }

    pub fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    pub fn tell_watchers(&self) {
        let end = self.known_bounds().unwrap_or_default().end;
        self.watchers.lock().iter().filter_map(Weak::upgrade).for_each(|watcher| watcher.moved(end));
    }

    pub fn mark_deleted(&self) {
        self.deleted.store(true, Relaxed);
        self.tell_watchers();
    }
}
