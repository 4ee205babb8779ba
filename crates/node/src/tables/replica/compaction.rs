//! Tells whether compaction may have removed a delete before an upsert table read it.
//!
//! A removed delete leaves only a gap in the offsets, as a replaced record does. So it goes by time: a delete lasts for
//! the topic's `delete.retention.ms` after it was written, and after the last moment at which the row that it deletes
//! could be read. A gap that is read later than that is counted as lost.

use std::ops::Range;
use std::time::{Duration, Instant};

use weirgate_api::text::millis;
use weirgate_log::{Compaction, Fetch};

use super::{PartitionHandle, Replica};
use crate::clock::time_of_day;

/// A first load is trusted for this long, however soon its topic's deletes go. Otherwise it could never finish.
const LEAST_LOAD_TIME: Duration = Duration::from_secs(60);

/// Gives the gaps in a read that come after a record older than `horizon`. Each of `records` is an offset and a
/// timestamp, and `previous` is the timestamp of what came before them.
fn gaps_after_old_records(
    read: Range<u64>,
    records: impl Iterator<Item = (u64, i64)>,
    mut previous: i64,
    horizon: i64,
) -> Vec<Range<u64>> {
    let (mut gaps, mut next) = (Vec::new(), read.start);
    for (offset, timestamp) in records.chain([(read.end, previous)]) {
        if next < offset && previous < horizon {
            gaps.push(next..offset);
        }
        (next, previous) = (offset + 1, timestamp);
    }
    gaps
}

impl Replica {
    /// Gives those gaps, in a read that began at `from`, where a delete of one of the table's rows may have been.
    pub(super) fn gaps_that_may_hide_deletes(
        &self,
        partition: &PartitionHandle,
        from: u64,
        fetch: &Fetch,
    ) -> Vec<Range<u64>> {
        let compaction = self
            .context
            .log
            .engine
            .shared()
            .filter(|_| self.loaded.is_upsert)
            .map(|log| log.compaction(&self.loaded.stream));
        let (Some(Compaction::On { deletes_last }), Some(newest)) = (compaction, self.rows.newest(partition.index))
        else {
            return Vec::new();
        };
        if self.was_complete_within(partition, from, deletes_last)
            || self.began_within(partition, deletes_last.max(LEAST_LOAD_TIME))
        {
            return Vec::new();
        }
        let records = fetch.records(from).map(|record| (record.offset, record.timestamp));
        gaps_after_old_records(
            from..fetch.next,
            records,
            newest,
            time_of_day().saturating_sub_unsigned(millis(deletes_last)),
        )
    }

    /// Whether the partition ended at or before `position` less than `age` ago, by this replica's proof or a stored one.
    fn was_complete_within(&self, partition: &PartitionHandle, position: u64, age: Duration) -> bool {
        let stored = self.rows.manifest(partition.index).segments.iter().map(|segment| segment.complete_as_of).max();
        stored.is_some_and(|time| time_of_day().saturating_sub(time) < millis(age) as i64)
            || self.proofs.lock().complete_as_of(partition.index, position).is_some_and(|time| time.elapsed() < age)
    }

    /// Whether it has read all its rows itself, in one go that began less than `age` ago.
    fn began_within(&self, partition: &PartitionHandle, age: Duration) -> bool {
        partition.first_load.lock().is_some_and(|began: Instant| began.elapsed() < age)
    }
}

#[test]
fn a_gap_is_doubtful_only_after_a_record_that_is_older_than_deletes_last() {
    let gaps =
        |previous| gaps_after_old_records(3..12, [(5, 10), (6, 10), (8, 100), (10, 100)].into_iter(), previous, 50);
    assert_eq!(gaps(10), [3..5, 7..8]);
    assert_eq!(gaps(60), std::slice::from_ref(&(7..8)));
}
