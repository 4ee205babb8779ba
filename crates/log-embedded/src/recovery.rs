//! Checks the part of a log file that its index does not cover, and tells a torn tail from damage.
//!
//! Only the last write can be torn, since each write waits for the sync of the one before. A tear leaves the file
//! short, or leaves sectors of zeros. Any other bad bytes were once acknowledged records, and are *damage*: they stay
//! where they are, keep their offsets, and fail the reads that meet them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use weirgate_ids::Offset;
use weirgate_log::{Error, Result};
use weirgate_record::{HEADER_LEN, Header};

use super::index::Index;
use super::segment::{Hole, Segment, next_intact_chunk};
use super::small_file;

/// A scan reads this much of a file at a time, or one whole chunk if that is larger.
const SCAN_BYTES: u64 = 1 << 20;
/// A crash loses whole sectors of this size.
const SECTOR_BYTES: u64 = 512;
/// An intact chunk starts and ends with a few zeros of its own, so fewer zeros than this do not show a lost sector.
const MIN_ZEROED_BYTES: usize = 12;

/// Holds what [`scan`] has found in one log file.
pub struct Scan {
    /// Anything in the file beyond the end of this index is a torn tail.
    pub index: Index,
    pub file_len: u64,
    /// The last write began at this byte. It is `None` if the saved index shows that the last write was synced.
    last_write_position: Option<u64>,
}

/// Describes a damaged range of a log file.
struct Damage {
    bytes: usize,
    /// The records that were in those bytes had this many offsets.
    offset_count: u64,
}

/// Indexes all of `segment` except a torn tail, going on from its saved index if that can be used.
///
/// `hole` is the partition's hole, which may be in another file.
pub fn scan(segment: &Segment, hole: Option<Hole>) -> Result<Scan> {
    let file_len = segment.check()?;
    let mut index = saved_or_empty_index(segment, file_len);
    let is_beyond_index = |hole: &Hole| hole.base == segment.base && hole.position > index.end.position;
    if let Some(hole) = hole.filter(is_beyond_index) {
        if hole.position > file_len || hole.offset < index.end.offset {
            return Err(Error::Unreadable { file: segment.path.clone(), cause: "start.json does not match it".into() });
        }
        index.skip_to(hole.offset, hole.position);
    }
    let mut scan = Scan { index, file_len, last_write_position: None };
    scan.index_rest_of_file(segment)?;
    Ok(scan)
}

/// Returns the file's saved index if that fits the file. Otherwise deletes the saved index, and returns an empty one.
fn saved_or_empty_index(segment: &Segment, file_len: u64) -> Index {
    match Index::load(&segment.index_path()) {
        Some(index) if index.base() == segment.base && index.end.position <= file_len => index,
        _ => {
            // An index of bytes that are gone would seem to fit again once the file had grown, so it must not stay.
            let _ = fs::remove_file(segment.index_path());
            segment.empty_index()
        }
    }
}

impl Scan {
    /// Reads the file from the end of the index on, and extends the index up to the file's end or to a torn tail.
    fn index_rest_of_file(&mut self, segment: &Segment) -> Result<()> {
        while self.index.end.position < self.file_len {
            let position = self.index.end.position;
            let header_bytes = segment.read_bytes(position..position + HEADER_LEN as u64)?;
            let first_chunk_len = Header::of(&header_bytes).and_then(Header::chunk_len).unwrap_or(0) as u64;
            let window_end = self.file_len.min(position + SCAN_BYTES.max(first_chunk_len));
            let window = segment.read_bytes(position..window_end)?;
            let indexed_bytes = self.index_intact_chunks(&window);
            if indexed_bytes == 0 {
                let rest = segment.read_bytes(position..self.file_len)?;
                self.index_around_damage(segment, &rest);
                break;
            }
        }
        Ok(())
    }

    /// Indexes the intact, consecutive chunks that `bytes` starts with, and returns how many bytes they take.
    fn index_intact_chunks(&mut self, bytes: &[u8]) -> usize {
        let mut at = 0;
        while let Some((header, len)) = Header::of_intact_chunk(&bytes[at..])
            && header.base() == self.index.end.offset
        {
            if header.starts_write() {
                self.last_write_position = Some(self.index.end.position);
            }
            self.index.push(header.span(), len, header.max_timestamp());
            at += len;
        }
        at
    }

    /// Indexes `rest`, which is the rest of the file and starts with bad bytes, up to its end or to a torn tail.
    ///
    /// Each damaged range is logged. It is also indexed like a chunk, so that its offsets are never used again.
    fn index_around_damage(&mut self, segment: &Segment, mut rest: &[u8]) {
        while let Some(damage) = damage_at_start(rest, self.index.end.position, self.index.end.offset) {
            let first = self.index.end.offset;
            tracing::error!("{}", segment.damaged(self.index.end.position, first..first + damage.offset_count));
            self.index.push(damage.offset_count, damage.bytes, i64::MIN);
            rest = &rest[damage.bytes..];
            let intact_bytes = self.index_intact_chunks(rest);
            rest = &rest[intact_bytes..];
        }
    }

    /// Puts on the disk all that was indexed, which the last process may have left only in the page cache.
    ///
    /// After a failed sync, Linux keeps the pages but marks them as clean, so another sync would skip them. That is why
    /// the last write is made again first.
    pub fn make_durable(&self, segment: &Segment) -> Result<()> {
        if let Some(position) = self.last_write_position {
            let bytes = segment.read_bytes(position..self.index.end.position)?;
            write_again(segment, position, &bytes).map_err(Error::io("write", &segment.path))?;
        }
        File::open(&segment.path).and_then(|file| file.sync_data()).map_err(Error::io("sync", &segment.path))?;
        small_file::sync_parent(&segment.path)
    }
}

/// Writes `bytes` at `position`, but keeps the file's modification time, because that decides when its records expire.
fn write_again(segment: &Segment, position: u64, bytes: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(&segment.path)?;
    let modified = file.metadata()?.modified()?;
    file.write_all_at(bytes, position)?;
    let _ = file.set_modified(modified);
    Ok(())
}

/// Measures the damage that `rest` starts with. Returns `None` if all of `rest` is a torn tail, or if it is empty.
///
/// `rest` runs from the byte `position` to the end of the file, and should have started with a chunk at `offset`.
fn damage_at_start(rest: &[u8], position: u64, offset: Offset) -> Option<Damage> {
    let Some((bad_bytes, next_header)) = next_intact_chunk(rest, offset) else {
        return damage_in_last_chunk(rest, position, offset);
    };
    // Intact chunks can follow a tear, if they were part of the same write and their sectors reached the disk.
    let is_torn = has_zeroed_sector(&rest[..bad_bytes], position) && !has_later_write(rest, offset);
    if is_torn {
        return None;
    }
    Some(Damage { bytes: bad_bytes, offset_count: next_header.base() - offset })
}

/// Does the work of [`damage_at_start`] where no intact chunk follows, so that only the bad chunk's own header can say
/// how large the damage is.
fn damage_in_last_chunk(rest: &[u8], position: u64, offset: Offset) -> Option<Damage> {
    let header = Header::of(rest)?;
    let len = if header.checksum_matches(rest) {
        // The chunk is all there, and the damage is in one of the fields that the checksum does not cover.
        rest.len()
    } else {
        let len = header.chunk_len()?;
        let is_torn = len > rest.len() || header.base() != offset || has_zeroed_sector(&rest[..len], position);
        if is_torn {
            return None;
        }
        len
    };
    // Two fields of the header give the number of offsets. If they differ, one of them is the damaged one.
    let is_plausible = |count: &u64| (1..len as u64).contains(count);
    let offset_count = [header.span(), header.count()].into_iter().filter(is_plausible).max().unwrap_or(1);
    Some(Damage { bytes: len, offset_count })
}

/// Returns true if some intact chunk after the start of `bytes` began a new write. That shows that the bytes before it
/// had been synced, and so are not torn.
fn has_later_write(mut bytes: &[u8], mut offset: Offset) -> bool {
    while let Some((at, header)) = next_intact_chunk(bytes, offset) {
        if header.starts_write() {
            return true;
        }
        offset = header.base();
        bytes = &bytes[at..];
    }
    false
}

/// Returns true if the part of `bytes` that lies in some sector is all zeros. `bytes` start at `position` in their
/// file.
fn has_zeroed_sector(bytes: &[u8], position: u64) -> bool {
    let bytes_to_next_sector = (SECTOR_BYTES - position % SECTOR_BYTES) as usize;
    let (in_first_sector, rest) = bytes.split_at(bytes.len().min(bytes_to_next_sector));
    let is_zeroed = |part: &[u8]| part.len() >= MIN_ZEROED_BYTES && part.iter().all(|byte| *byte == 0);
    is_zeroed(in_first_sector) || rest.chunks(SECTOR_BYTES as usize).any(is_zeroed)
}

/// Moves a torn tail, which is the bytes from `position` on, out of the log file and into a new file beside it.
pub fn set_aside(segment: &Segment, position: u64, file_len: u64) -> Result<()> {
    let mut names = (1..).map(|count| segment.path.with_extension(format!("{position}.{count}.torn")));
    let aside = names.find(|path| !path.exists()).unwrap_or_default();
    small_file::replace(&aside, &segment.read_bytes(position..file_len)?)?;
    let cut = || File::options().write(true).open(&segment.path)?.set_len(position);
    cut().map_err(Error::io("cut the torn tail from", &segment.path))?;
    tracing::warn!(
        "{} had a torn tail: a write of {} bytes was cut short, as by a crash. It is set aside in {}",
        segment.path.display(),
        file_len - position,
        aside.display()
    );
    Ok(())
}
