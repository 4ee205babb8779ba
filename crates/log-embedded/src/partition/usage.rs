//! Measures a partition against its stream's limits of age and size. A record counts as being as old as the last write
//! to its log file.

use std::time::{Duration, SystemTime};

use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Result, StreamLayout, Usage};

use super::{Partition, count_files_before};
use crate::segment::{HEADER_LEN, Segment};

/// A log file spans at most an eighth of a limit of age or size, so records outlast the limit by no more than that.
const FILES_IN_A_LIMIT: u64 = 8;

/// Holds what is known of a log file without opening it.
#[derive(Clone, Copy)]
pub struct FileInfo {
    /// The file's first chunk starts at this offset.
    pub base: Offset,
    /// The file has this many bytes, including its header and any hole.
    len: u64,
    /// The file was last written this many milliseconds after the start of 1970.
    written_at_ms: u64,
}

/// Holds a copy of what is known of a partition's files at one moment, so that it can be measured without a lock.
struct Contents {
    bounds: Bounds,
    /// These are the files that have chunks and are not wholly before the start, oldest first.
    files: Vec<FileInfo>,
    /// The files take this many bytes, not counting the hole.
    bytes: u64,
    now_ms: u64,
}

fn millis_since_1970(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// Returns the length at which a log file counts as full.
pub fn full_file_bytes(layout: &StreamLayout) -> u64 {
    layout.file_size.min(layout.max_size.map_or(u64::MAX, |size| size / FILES_IN_A_LIMIT))
}

/// Returns the part of a limit beyond which records count as expiring.
fn four_fifths(limit: u64) -> u64 {
    limit - limit / 5
}

impl FileInfo {
    /// Describes a new file, which has only its header.
    pub fn empty(base: Offset) -> Self {
        Self { base, len: HEADER_LEN, written_at_ms: 0 }
    }

    /// Describes an existing file, from the file system's metadata.
    pub fn of(segment: &Segment) -> Result<Self> {
        let metadata = segment.path.metadata().map_err(Error::io("read", &segment.path))?;
        let modified = metadata.modified().map_err(Error::io("read", &segment.path))?;
        Ok(Self { base: segment.base, len: metadata.len(), written_at_ms: millis_since_1970(modified) })
    }

    /// Notes that a write has just made the file `len` bytes long.
    pub fn grew_to(&mut self, len: u64) {
        self.len = len;
        self.written_at_ms = millis_since_1970(SystemTime::now());
    }

    fn has_chunks(&self) -> bool {
        self.len > HEADER_LEN
    }

    /// Returns true if the next write needs a new file, because this one is full or too old.
    ///
    /// Under a limit of age, time is divided into periods, and a file takes the writes of only one period.
    pub fn is_closed(&self, layout: &StreamLayout) -> bool {
        let period_ms = layout.max_age.map(|age_ms| age_ms.div_ceil(FILES_IN_A_LIMIT).max(1));
        let is_of_another_period = period_ms.is_some_and(|period_ms| {
            self.written_at_ms / period_ms != millis_since_1970(SystemTime::now()) / period_ms
        });
        let is_full = self.len >= full_file_bytes(layout);
        self.has_chunks() && (is_of_another_period || is_full)
    }
}

impl Contents {
    /// Returns the first file that was last written less than `age_ms` ago.
    fn first_younger_than(&self, age_ms: u64) -> Option<&FileInfo> {
        self.files.iter().find(|file| file.written_at_ms.saturating_add(age_ms) > self.now_ms)
    }

    /// Returns how long it is until the next file becomes `max_age_ms` old, or `None` if all are that old already.
    fn time_to_next_expiry(&self, max_age_ms: u64) -> Option<Duration> {
        let expires_at_ms = self.first_younger_than(max_age_ms)?.written_at_ms.saturating_add(max_age_ms);
        Some(Duration::from_millis(expires_at_ms - self.now_ms))
    }
}

impl Partition {
    /// Measures the partition. This reads the disk only to recover the partition, or if it nears a limit of size.
    pub fn usage(&self) -> Result<Usage> {
        self.retry_if_trimmed(|| self.measure())
    }

    fn measure(&self) -> Result<Usage> {
        let StreamLayout { max_age, max_size, .. } = self.stream.read().layout;
        let contents = self.contents()?;
        let expired_before = self.first_within(&contents, max_age, max_size)?;
        let expiring_before = self.first_within(&contents, max_age.map(four_fifths), max_size.map(four_fifths))?;
        Ok(Usage {
            bounds: contents.bounds,
            bytes: Some(contents.bytes),
            expired_before,
            expiring_before,
            next_expiry: max_age.and_then(|max_age_ms| contents.time_to_next_expiry(max_age_ms)),
            ..Usage::default()
        })
    }

    fn contents(&self) -> Result<Contents> {
        let now_ms = millis_since_1970(SystemTime::now());
        let (bounds, hole, mut files) = {
            let files = self.files()?.lock();
            (files.bounds(), files.hole, files.all.clone())
        };
        // Leave out the files before the start, because a trim may be about to delete them.
        let trimmed_count = count_files_before(&files, bounds.start);
        files.drain(..trimmed_count);
        files.retain(FileInfo::has_chunks);
        let hole = hole.filter(|hole| files.iter().any(|file| file.base == hole.base));
        let hole_bytes = hole.map_or(0, |hole| hole.position);
        let bytes = files.iter().map(|file| file.len).sum::<u64>().saturating_sub(hole_bytes);
        Ok(Contents { bounds, files, bytes, now_ms })
    }

    /// Returns the first offset from which the records are within both limits. `None` stands for no limit.
    fn first_within(&self, contents: &Contents, max_age_ms: Option<u64>, max_bytes: Option<u64>) -> Result<Offset> {
        let Bounds { start, end } = contents.bounds;
        let by_age = match max_age_ms {
            Some(max_age_ms) => contents.first_younger_than(max_age_ms).map_or(end, |file| file.base),
            None => 0,
        };
        let by_size = match max_bytes {
            Some(max_bytes) if contents.bytes > max_bytes => self.start_of_newest(&contents.files, max_bytes)?,
            _ => 0,
        };
        Ok(by_age.max(by_size).clamp(start, end))
    }

    /// Returns the offset of the first of the newest records that together fit in `room_bytes`.
    ///
    /// The records after the last file's last mark are always included, even if they do not fit.
    fn start_of_newest(&self, files: &[FileInfo], mut room_bytes: u64) -> Result<Offset> {
        let mut next_file_base = None;
        for file in files.iter().rev() {
            if file.len > room_bytes {
                let first_fitting_byte = file.len - room_bytes;
                let mark = self.index_of(file.base)?.mark_from(first_fitting_byte);
                let fits_from_mark = mark.position >= first_fitting_byte;
                return Ok(if fits_from_mark { mark.offset } else { next_file_base.unwrap_or(mark.offset) });
            }
            room_bytes -= file.len;
            next_file_base = Some(file.base);
        }
        Ok(0)
    }
}
