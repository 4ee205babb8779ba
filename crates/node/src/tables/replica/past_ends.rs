//! Remembers where a partition ended at some earlier times. [`super::compaction`] uses those times to judge whether a
//! gap in the offsets may hide a delete.

use std::collections::BTreeMap;
use std::time::Instant;

use weirgate_api::text::millis;
use weirgate_ids::Offset;

use crate::clock::time_of_day;

/// Only this many entries are kept. The one with the lowest offset is dropped first.
const PAST_ENDS_KEPT: usize = 64;

/// Maps an offset to a time at which the partition had no record at or after that offset.
///
/// The times are milliseconds since 1970, because each segment stores one, so that it outlasts a restart.
#[derive(Default)]
pub struct PastEnds {
    time_by_offset: BTreeMap<Offset, i64>,
}

impl PastEnds {
    /// Records that the partition had no record at or after `position` at the time `complete_as_of`.
    pub fn note(&mut self, position: Offset, complete_as_of: Instant) {
        let time_ms = time_of_day().saturating_sub_unsigned(millis(complete_as_of.elapsed()));
        self.time_by_offset.insert(position, time_ms);
        if self.time_by_offset.len() > PAST_ENDS_KEPT {
            self.time_by_offset.pop_first();
        }
    }

    /// Returns the last time at which the partition had no record at or after `end`, or 0 if none is known.
    pub fn complete_as_of(&self, end: Offset) -> i64 {
        self.time_by_offset.range(..=end).next_back().map_or(0, |(_, time_ms)| *time_ms)
    }
}
