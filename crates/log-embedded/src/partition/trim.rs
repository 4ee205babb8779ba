//! Moves a partition's start, and frees the space before it. Whole log files are deleted, and a hole is punched in the
//! first file that is left.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use weirgate_ids::Offset;
use weirgate_log::{Error, Result};

use super::{Partition, count_files_before};
use crate::segment::{Hole, Segment};
use crate::small_file;

pub const START_FILE: &str = "start.json";
/// A hole is punched in whole blocks of this size. It spares the file's first block, which has the header.
const BLOCK_BYTES: u64 = 4096;

/// These are the fields of [`START_FILE`]. A partition that has never been trimmed has no such file.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredStart {
    pub start: Offset,
    pub hole: Option<Hole>,
}

impl Partition {
    /// Moves the partition's start up to `start`. The new start is durable before any space is freed.
    pub fn trim(&self, start: Offset) -> Result<()> {
        let files = self.files()?;
        let mut writer = self.writer.lock();
        let (bounds, last_base) = {
            let files = files.lock();
            (files.bounds(), files.last_index.base())
        };
        if start > bounds.end {
            return Err(Error::PastEnd { partition: self.id.clone(), end: bounds.end });
        }
        if start > bounds.start {
            let hole = self.hole_before(start)?;
            let save = || small_file::write_json(&self.path.join(START_FILE), &StoredStart { start, hole });
            self.folder.reserve.use_if_needed(save)?;
            let mut files = files.lock();
            files.start = start;
            files.hole = hole;
        }

        // The last file is never deleted. So if all its records are trimmed, a new file has to take its place.
        let trims_whole_last_file = start == bounds.end && start > last_base;
        if trims_whole_last_file && writer.stopped_by.is_none() {
            self.folder.reserve.use_if_needed(|| self.start_file(&mut writer, files))?;
        }

        let (trimmed_files, hole): (Vec<_>, _) = {
            let mut files = files.lock();
            let count = count_files_before(&files.all, start);
            (files.all.drain(..count).collect(), files.hole)
        };
        for file in trimmed_files {
            Segment::at(&self.path, file.base).delete()?;
        }
        if let Some(hole) = hole
            && writer.last_punched != Some(hole)
        {
            // Some file systems cannot punch holes. There the space is freed when the whole file is deleted.
            let _ = self.punch(hole);
            writer.last_punched = Some(hole);
        }
        Ok(())
    }

    /// Returns the largest hole that the log file which holds `start` can have, without losing that offset.
    ///
    /// Returns `None` if `start` is so near the beginning of its file that there is no room for a hole.
    fn hole_before(&self, start: Offset) -> Result<Option<Hole>> {
        let (file, old_hole) = {
            let files = self.files()?.lock();
            (files.all.iter().rfind(|file| file.base <= start).copied(), files.hole)
        };
        let Some(base) = file.map(|file| file.base).filter(|base| *base < start) else { return Ok(None) };
        // An error is ignored, because a file that cannot be read must not keep earlier files from being deleted.
        let mark = self.index_of(base).ok().map(|index| index.span(start, 1).start);
        let new_hole = mark.map(|mark| Hole { base, offset: mark.offset, position: mark.position });
        let is_usable = |hole: &Hole| hole.base == base && hole.position > BLOCK_BYTES;
        Ok(new_hole.into_iter().chain(old_hole).filter(is_usable).max_by_key(|hole| hole.position))
    }

    /// Frees the whole blocks between the file's first block and the end of `hole`.
    fn punch(&self, hole: Hole) -> io::Result<()> {
        let file = File::options().write(true).open(Segment::at(&self.path, hole.base).path)?;
        let written_at = file.metadata()?.modified()?;
        let len = (hole.position / BLOCK_BYTES).saturating_sub(1) * BLOCK_BYTES;
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, BLOCK_BYTES, len)?;
        // Put the modification time back, because the age of the file's records is counted from it.
        file.set_modified(written_at)
    }
}
