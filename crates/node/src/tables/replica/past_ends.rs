//! Remembers when a partition last had no record beyond an offset. `compaction` judges gaps by that.

use std::collections::BTreeMap;
use std::time::Instant;

use weirgate_api::text::millis;

use crate::clock::time_of_day;

const PAST_ENDS_KEPT: usize = 64;

/// These are times of day at which a partition is known to have ended at or before some offsets, by those offsets. A
/// segment stores one, so that it outlasts a restart.
#[derive(Default)]
pub struct PastEnds(BTreeMap<u64, i64>);

impl PastEnds {
    pub fn note(&mut self, position: u64, complete_as_of: Instant) {
        self.0.insert(position, time_of_day().saturating_sub_unsigned(millis(complete_as_of.elapsed())));
        if self.0.len() > PAST_ENDS_KEPT {
            self.0.pop_first();
        }
    }

    /// Gives the last time at which the partition had nothing at or after `end`, or 0 if none is known.
    pub fn complete_as_of(&self, end: u64) -> i64 {
        self.0.range(..=end).next_back().map_or(0, |(_, time)| *time)
    }
}
