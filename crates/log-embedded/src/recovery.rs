//! Checks the part of a log file that its index does not cover, and tells a torn tail from damage.
//!
//! Only the last write can be torn, since each write waits for the sync of the one before. A tear
//! leaves the file short, or leaves sectors of zeros. Any other bad bytes were once acknowledged
//! records: they stay where they are, keep their offsets, and fail the reads that meet them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use weirgate_log::{Error, Result};
use weirgate_record::{HEADER_LEN, Header};

use super::index::Index;
use super::segment::{Hole, Segment, next_sound};
use super::small_file;

const SCAN_BYTES: u64 = 1 << 20;
const SECTOR: u64 = 512;

pub struct Scan {
    /// Anything beyond its end is a torn tail.
    pub index: Index,
    pub file_len: u64,
    /// Where the last write began, unless the saved index shows that it was synced.
    last_write: Option<u64>,
}

/// Indexes all that can be of `segment`.
pub fn scan(segment: &Segment, hole: Option<Hole>) -> Result<Scan> {
    let file_len = segment.check()?;
    let saved = Index::load(&segment.index_path());
    let mut index = match saved {
        Some(index) if index.base() == segment.base && index.end.position <= file_len => index,
        _ => {
            // An index of bytes that are gone must not come true again when the file grows.
            let _ = fs::remove_file(segment.index_path());
            segment.empty_index()
        }
    };
    let is_ahead = |hole: &Hole| hole.base == segment.base && hole.position > index.end.position;
    if let Some(hole) = hole.filter(is_ahead) {
        if hole.position > file_len || hole.offset < index.end.offset {
            return Err(Error::Unreadable { file: segment.path.clone(), cause: "start.json does not fit it".into() });
        }
        index.skip_to(hole.offset, hole.position);
    }
    let mut scan = Scan { index, file_len, last_write: None };
    while scan.index.end.position < file_len {
        let position = scan.index.end.position;
        let head = segment.read_bytes(position..position + HEADER_LEN as u64)?;
        let first_len = Header::of(&head).and_then(Header::chunk_len).unwrap_or(0) as u64;
        let window = segment.read_bytes(position..file_len.min(position + SCAN_BYTES.max(first_len)))?;
        if scan.index_sound(&window) == 0 {
            scan.index_around_damage(segment, &segment.read_bytes(position..file_len)?);
            break;
        }
    }
    Ok(scan)
}

impl Scan {
    /// Indexes the sound chunks that `bytes` starts with, and gives their length.
    fn index_sound(&mut self, bytes: &[u8]) -> usize {
        let mut at = 0;
        while let Some((header, len)) = Header::sound(&bytes[at..])
            && header.base() == self.index.end.offset
        {
            if header.starts_write() {
                self.last_write = Some(self.index.end.position);
            }
            self.index.push(header.span(), len, header.max_timestamp());
            at += len;
        }
        at
    }

    fn index_around_damage(&mut self, segment: &Segment, mut rest: &[u8]) {
        while let Some((len, offsets)) = damage_at_start(rest, self.index.end.position, self.index.end.offset) {
            let first = self.index.end.offset;
            tracing::error!("{}", segment.damaged(self.index.end.position, first..first + offsets));
            self.index.push(offsets, len, i64::MIN);
            rest = &rest[len..];
            rest = &rest[self.index_sound(rest)..];
        }
    }

    /// Puts on the disk all that was indexed, which the last process may have left only in the page cache.
    ///
    /// After a failed sync, Linux keeps the pages and calls them clean. So a sync is not enough: they are written again.
    pub fn make_durable(&self, segment: &Segment) -> Result<()> {
        if let Some(position) = self.last_write {
            let bytes = segment.read_bytes(position..self.index.end.position)?;
            let write = || {
                let file = File::options().write(true).open(&segment.path)?;
                // The file's age decides when its records expire.
                let modified = file.metadata()?.modified()?;
                file.write_all_at(&bytes, position)?;
                let _ = file.set_modified(modified);
                Ok(())
            };
            write().map_err(Error::io("write", &segment.path))?;
        }
        File::open(&segment.path).and_then(|file| file.sync_data()).map_err(Error::io("sync", &segment.path))?;
        small_file::sync_parent(&segment.path)
    }
}

/// The bytes and offsets that are damaged at the start of `rest`, or `None` if all of it is a torn tail.
fn damage_at_start(rest: &[u8], position: u64, offset: u64) -> Option<(usize, u64)> {
    if let Some((len, next)) = next_sound(rest, offset) {
        let torn = has_zeroed_sector(&rest[..len], position) && !has_later_write(rest, offset);
        return (!torn).then_some((len, next.base() - offset));
    }
    let header = Header::of(rest)?;
    let len = match header.chunk_len().filter(|len| *len <= rest.len()) {
        _ if header.checksum_matches(rest) => rest.len(),
        Some(len) if header.base() == offset && !has_zeroed_sector(&rest[..len], position) => len,
        _ => return None,
    };
    // Two fields give the number of offsets. If they differ, one of them is the damage.
    let plausible = |count: &u64| (1..len as u64).contains(count);
    Some((len, [header.span(), header.count()].into_iter().filter(plausible).max().unwrap_or(1)))
}

fn has_later_write(mut bytes: &[u8], mut offset: u64) -> bool {
    while let Some((at, header)) = next_sound(bytes, offset) {
        if header.starts_write() {
            return true;
        }
        (bytes, offset) = (&bytes[at..], header.base());
    }
    false
}

/// Whether some sector's share of `bytes`, which start at `position` in their file, is all zeros.
fn has_zeroed_sector(bytes: &[u8], position: u64) -> bool {
    let (head, rest) = bytes.split_at(bytes.len().min((SECTOR - position % SECTOR) as usize));
    // A sound chunk starts and ends with a few zeros of its own.
    let zeroed = |part: &[u8]| part.len() >= 12 && part.iter().all(|byte| *byte == 0);
    zeroed(head) || rest.chunks(SECTOR as usize).any(zeroed)
}

/// Moves the bytes from `position` on into a file of their own.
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
