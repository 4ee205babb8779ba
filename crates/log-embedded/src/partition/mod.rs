//! Keeps track of one partition's log files, and reads them. Appends are in `writer`, and trims in `trim`.
//!
//! A method that uses the files may block on the disk. `append`, `known_bounds` and `watch` do not.

mod trim;
mod usage;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Fetch, PartitionId, Result, StreamInfo, Watcher};

use self::trim::{START_FILE, StoredStart};
use self::usage::FileInfo;
use self::writer::{AppendQueue, Writer};
use crate::folder::Folder;
use crate::index::Index;
use crate::segment::{Hole, Segment};
use crate::{recovery, small_file};

/// A search for a timestamp reads this much at a time.
const SEARCH_READ_BYTES: usize = 64 << 10;

/// A `Partition` is a folder of log files. While it is idle, it has no open file and no task.
pub struct Partition {
    pub id: PartitionId,
    pub path: PathBuf,
    pub folder: Arc<Folder>,
    pub stream: Arc<RwLock<StreamInfo>>,
    pub queue: Mutex<AppendQueue>,
    /// Whoever changes the files on disk holds this lock. Take it before the lock on `files`, never after.
    pub writer: Mutex<Writer>,
    /// This is set when the partition is first used, by [`Self::files`].
    files: OnceLock<Mutex<Files>>,
    watchers: Mutex<Vec<Weak<dyn Watcher>>>,
    is_deleted: AtomicBool,
}

/// Describes a partition's log files. It shows only what has been synced, so that only durable records are read.
pub struct Files {
    /// The records before this offset have been trimmed.
    pub start: Offset,
    pub hole: Option<Hole>,
    /// These are the log files, in the order of their offsets. Appends go to the last one.
    pub all: Vec<FileInfo>,
    /// This indexes the last file, so its end is the partition's end.
    pub last_index: Index,
    /// This caches the index of whichever earlier file was read most recently.
    earlier_index: Option<Arc<Index>>,
}

impl Files {
    pub fn bounds(&self) -> Bounds {
        Bounds { start: self.start, end: self.last_index.end.offset }
    }
}

/// Returns how many of `files` hold only offsets before `offset`. The last file never counts, since it may still grow.
fn count_files_before(files: &[FileInfo], offset: Offset) -> usize {
    files.partition_point(|file| file.base <= offset).saturating_sub(1)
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
            is_deleted: AtomicBool::new(false),
        }
    }

    /// Returns the description of the partition's files, and first recovers the partition if that has not been done.
    ///
    /// Recovery locks `writer`, so do not hold that lock unless an earlier call has succeeded.
    pub fn files(&self) -> Result<&Mutex<Files>> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let _writer = self.writer.lock();
        // Another thread may have recovered the partition while this one waited for the lock.
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = self.recover()?;
        Ok(self.files.get_or_init(|| files.into()))
    }

    /// Finds the partition's files on disk, and repairs what a crash may have left.
    fn recover(&self) -> Result<Files> {
        let StoredStart { start, hole } = small_file::read_json(&self.path.join(START_FILE))?.unwrap_or_default();
        let bases = Segment::list(&self.path)?;
        let last_index = match bases.last() {
            Some(&base) => self.recover_last_file(&Segment::at(&self.path, base), hole)?,
            None => Segment::at(&self.path, start).empty_index(),
        };
        let end = last_index.end.offset;
        if start > end {
            // The log ends before its stored start, which must be lowered or it would hide the next records.
            small_file::write_json(&self.path.join(START_FILE), &StoredStart { start: end, hole: None })?;
        }
        let all = bases.into_iter().map(|base| FileInfo::of(&Segment::at(&self.path, base))).collect::<Result<_>>()?;
        Ok(Files { start: start.min(end), hole, all, last_index, earlier_index: None })
    }

    /// Sets aside any torn tail of the last log file, makes the rest durable, and returns the file's index.
    fn recover_last_file(&self, segment: &Segment, hole: Option<Hole>) -> Result<Index> {
        let scan = recovery::scan(segment, hole)?;
        let indexed_len = scan.index.end.position;
        let reserve = &self.folder.reserve;
        if indexed_len < scan.file_len {
            reserve.use_if_needed(|| recovery::set_aside(segment, indexed_len, scan.file_len))?;
        }
        reserve.use_if_needed(|| scan.make_durable(segment))?;
        // If the log file is ever lost, its index file is what shows that it was there.
        if !segment.index_path().exists() {
            segment.empty_index().save(&segment.index_path());
        }
        Ok(scan.index)
    }

    /// Returns the bounds without touching the disk, or `None` if the partition has not been recovered yet.
    pub fn known_bounds(&self) -> Option<Bounds> {
        self.files.get().map(|files| files.lock().bounds())
    }

    pub fn bounds(&self) -> Result<Bounds> {
        Ok(self.files()?.lock().bounds())
    }

    /// Fails if the stream has been deleted, or if `from` is outside the bounds.
    fn check_readable(&self, from: Offset, Bounds { start, end }: Bounds) -> Result<()> {
        if self.is_deleted.load(Relaxed) {
            return Err(Error::NoSuchStream(self.id.stream.to_string()));
        }
        if from < start {
            return Err(Error::Trimmed { partition: self.id.clone(), start });
        }
        if from > end {
            return Err(Error::PastEnd { partition: self.id.clone(), end });
        }
        Ok(())
    }

    /// Reads about `max_bytes` of records from offset `from` on, all from one log file.
    pub fn read(&self, from: Offset, max_bytes: usize) -> Result<Fetch> {
        let result = self.read_files(from, max_bytes);
        if result.is_err() {
            // A trim or a deletion can remove a file during the read. That is then the error to report.
            self.check_readable(from, self.bounds()?)?;
        }
        result
    }

    /// Finds the log file that holds `from`, and reads it. The lock on `files` is released before the disk is read.
    fn read_files(&self, from: Offset, max_bytes: usize) -> Result<Fetch> {
        let files = self.files()?.lock();
        self.check_readable(from, files.bounds())?;
        if from == files.last_index.end.offset {
            return Ok(Fetch { chunks: Vec::new(), next: from });
        }
        if from >= files.last_index.base() {
            let segment = Segment::at(&self.path, files.last_index.base());
            let span = files.last_index.span(from, max_bytes);
            drop(files);
            return segment.read(span, from);
        }

        let after = files.all.partition_point(|file| file.base <= from);
        let base = after.checked_sub(1).map(|at| files.all[at].base);
        let next_base = files.all[after].base;
        drop(files);
        let Some(base) = base else {
            // The first file starts after `from`, though `from` has not been trimmed. So a file is missing.
            return Err(Segment::at(&self.path, from).damaged(0, from..next_base));
        };
        let segment = Segment::at(&self.path, base);
        let index = self.index_of(base)?;
        if from >= index.end.offset {
            // This file ends before the next one starts, so it has been cut short or a file between them is missing.
            return Err(segment.damaged(index.end.position, index.end.offset..next_base));
        }
        segment.read(index.span(from, max_bytes), from)
    }

    /// Returns the index of the log file that starts at `base`. An earlier file's index is loaded or rebuilt if it is
    /// not the cached one.
    pub fn index_of(&self, base: Offset) -> Result<Arc<Index>> {
        let files = self.files()?.lock();
        if base == files.last_index.base() {
            return Ok(Arc::new(files.last_index.clone()));
        }
        if let Some(index) = files.earlier_index.clone().filter(|index| index.base() == base) {
            return Ok(index);
        }
        let hole = files.hole;
        drop(files);
        let index = Arc::new(recovery::scan(&Segment::at(&self.path, base), hole)?.index);
        self.files()?.lock().earlier_index = Some(index.clone());
        Ok(index)
    }

    /// Returns the offset of the first record whose timestamp is at least `timestamp`, or the end if there is none.
    pub fn offset_at(&self, timestamp: i64) -> Result<Offset> {
        self.retry_if_trimmed(|| self.search(timestamp))
    }

    /// Runs `attempt`, and runs it again whenever it fails while a trim moves the start. That trim may have deleted a
    /// file that the attempt was using.
    pub fn retry_if_trimmed<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let start = self.bounds()?.start;
            match attempt() {
                Err(_) if self.bounds()?.start > start => {}
                result => return result,
            }
        }
    }

    /// Makes one attempt at [`Self::offset_at`]. Each file's index says where to start reading, or to skip the file.
    fn search(&self, timestamp: i64) -> Result<Offset> {
        let (Bounds { start, end }, all) = {
            let files = self.files()?.lock();
            (files.bounds(), files.all.clone())
        };
        for file in &all[count_files_before(&all, start)..] {
            let index = self.index_of(file.base)?;
            let Some(near) = index.offset_near(timestamp) else { continue };
            let mut from = near.max(start);
            while from < index.end.offset.min(end) {
                let fetch = self.read(from, SEARCH_READ_BYTES)?;
                if let Some(record) = fetch.records(from).find(|record| record.timestamp >= timestamp) {
                    return Ok(record.offset);
                }
                from = fetch.next;
            }
        }
        Ok(end)
    }

    /// Adds a watcher, and forgets those that have been dropped.
    pub fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    /// Tells every watcher where the partition now ends.
    pub fn tell_watchers(&self) {
        let end = self.known_bounds().unwrap_or_default().end;
        let watchers = self.watchers.lock();
        for watcher in watchers.iter().filter_map(Weak::upgrade) {
            watcher.moved(end);
        }
    }

    /// Makes later reads fail because the stream is gone, and wakes the watchers so that they find that out.
    pub fn mark_deleted(&self) {
        self.is_deleted.store(true, Relaxed);
        self.tell_watchers();
    }
}
