//! Measures a partition against its limits. A record is as old as the last write to its file.

use std::time::{Duration, SystemTime};

use weirgate_log::{Error, Result, StreamLayout, Usage};

use super::Partition;
use crate::segment::{HEADER_LEN, Segment};

/// A file spans at most this part of a limit, so records outlast the limit by no more.
const FILES_IN_A_LIMIT: u64 = 8;

/// What is known of a log file without opening it.
#[derive(Clone, Copy)]
pub struct Stored {
    pub base: u64,
    len: u64,
    /// Milliseconds since 1970.
    written_at: u64,
}

fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn file_size(layout: &StreamLayout) -> u64 {
    layout.file_size.min(layout.max_size.map_or(u64::MAX, |size| size / FILES_IN_A_LIMIT))
}

impl Stored {
    pub fn empty(base: u64) -> Self {
        Self { base, len: HEADER_LEN, written_at: 0 }
    }

    pub fn of(segment: &Segment) -> Result<Self> {
        let facts = segment.path.metadata().and_then(|facts| Ok((facts.len(), facts.modified()?)));
        let (len, modified) = facts.map_err(Error::io("read", &segment.path))?;
        Ok(Self { base: segment.base, len, written_at: millis(modified) })
    }

    pub fn grew_to(&mut self, len: u64) {
        (self.len, self.written_at) = (len, millis(SystemTime::now()));
    }

    /// Whether the next write needs a new file.
    pub fn is_closed(&self, layout: &StreamLayout) -> bool {
        let period = layout.max_age.map(|age| age.div_ceil(FILES_IN_A_LIMIT).max(1));
        let is_old = period.is_some_and(|period| self.written_at / period != millis(SystemTime::now()) / period);
        self.len > HEADER_LEN && (is_old || self.len >= file_size(layout))
    }
}

impl Partition {
    pub fn usage(&self) -> Result<Usage> {
        self.despite_trims(|| self.measure())
    }

    fn measure(&self) -> Result<Usage> {
        let (layout, now) = (self.stream.read().layout, millis(SystemTime::now()));
        let (bounds, hole, mut all) = {
            let files = self.files()?.lock();
            (files.bounds(), files.hole, files.all.clone())
        };
        // A trim may be about to delete these.
        all.drain(..all.partition_point(|file| file.base <= bounds.start).saturating_sub(1));
        all.retain(|file| file.len > HEADER_LEN);
        let freed = hole.filter(|hole| all.iter().any(|file| file.base == hole.base)).map_or(0, |hole| hole.position);
        let bytes = all.iter().map(|file| file.len).sum::<u64>().saturating_sub(freed);

        let first_younger = |age: u64| all.iter().find(|file| file.written_at.saturating_add(age) > now);
        let cut = |part: fn(u64) -> u64| -> Result<u64> {
            let by_age = layout.max_age.map(|age| first_younger(part(age)).map_or(bounds.end, |file| file.base));
            let by_size = layout.max_size.map(part).filter(|size| bytes > *size);
            let by_size = by_size.map(|size| self.start_of_newest(&all, size)).transpose()?;
            Ok(by_age.max(by_size).unwrap_or(0).clamp(bounds.start, bounds.end))
        };
        let expires_at = layout.max_age.and_then(|age| Some(first_younger(age)?.written_at.saturating_add(age)));
        Ok(Usage {
            bounds,
            bytes: Some(bytes),
            expired_before: cut(|limit| limit)?,
            expiring_before: cut(|limit| limit - limit / 5)?,
            next_expiry: expires_at.map(|time| Duration::from_millis(time - now)),
            ..Usage::default()
        })
    }

    /// The first of the newest records that fit in `room`. The very newest stay, even if they do not fit.
    fn start_of_newest(&self, all: &[Stored], mut room: u64) -> Result<u64> {
        let mut later = None;
        for file in all.iter().rev() {
            if file.len > room {
                let mark = self.index_of(file.base)?.mark_from(file.len - room);
                return Ok(later.filter(|_| mark.position < file.len - room).unwrap_or(mark.offset));
            }
            (room, later) = (room - file.len, Some(file.base));
        }
        Ok(0)
    }
}
