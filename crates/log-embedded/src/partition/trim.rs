//! Moves a partition's start, and gives back the space before it: whole files, and a hole in the first that is left.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use weirgate_log::{Error, Result};

use super::Partition;
use crate::segment::{Hole, Segment};
use crate::small_file;

pub const START_FILE: &str = "start.json";
/// A hole is whole blocks, and spares the first, which has the file's header.
const BLOCK: u64 = 4096;

#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    pub start: u64,
    pub hole: Option<Hole>,
}

impl Partition {
    pub fn trim(&self, start: u64) -> Result<()> {
        let files = self.files()?;
        let mut writer = self.writer.lock();
        let (bounds, last_base) = {
            let files = files.lock();
            (files.bounds(), files.last.base())
        };
        if start > bounds.end {
            return Err(Error::PastEnd { partition: self.id.clone(), end: bounds.end });
        }
        if start > bounds.start {
            let hole = self.hole_before(start)?;
            let save = || small_file::write_json(&self.path.join(START_FILE), &Start { start, hole });
            self.folder.reserve.around(true, save)?;
            let mut files = files.lock();
            (files.start, files.hole) = (start, hole);
        }
        if start == bounds.end && start > last_base && writer.stopped.is_none() {
            self.folder.reserve.around(true, || self.start_file(&mut writer, files))?;
        }
        let (spent, hole): (Vec<_>, _) = {
            let mut files = files.lock();
            let count = files.all.partition_point(|file| file.base <= start).saturating_sub(1);
            (files.all.drain(..count).collect(), files.hole)
        };
        spent.into_iter().try_for_each(|file| Segment::at(&self.path, file.base).delete())?;
        if let Some(hole) = hole.filter(|_| hole != writer.punched) {
            // Where there can be no hole, the space comes back with the whole file.
            let _ = self.punch(hole);
            writer.punched = Some(hole);
        }
        Ok(())
    }

    fn hole_before(&self, start: u64) -> Result<Option<Hole>> {
        let (file, known) = {
            let files = self.files()?.lock();
            (files.all.iter().rfind(|file| file.base <= start).copied(), files.hole)
        };
        let Some(base) = file.map(|file| file.base).filter(|base| *base < start) else { return Ok(None) };
        // A file that cannot be read must not keep those before it from going.
        let mark = self.index_of(base).ok().map(|index| index.span(start, 1).start);
        let hole = mark.map(|mark| Hole { base, offset: mark.offset, position: mark.position });
        let holes = hole.into_iter().chain(known).filter(|hole| hole.base == base && hole.position > BLOCK);
        Ok(holes.max_by_key(|hole| hole.position))
    }

    fn punch(&self, hole: Hole) -> io::Result<()> {
        let file = File::options().write(true).open(Segment::at(&self.path, hole.base).path)?;
        let (written_at, len) = (file.metadata()?.modified()?, (hole.position / BLOCK).saturating_sub(1) * BLOCK);
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, BLOCK, len)?;
        // The age of its records goes by this.
        file.set_modified(written_at)
    }
}
