//! Works out whether Kafka's compaction may have removed a delete before an upsert table read it. The table would then
//! keep a row that should be gone.
//!
//! A removed delete leaves only a gap in the offsets, and so does a record that was harmlessly replaced. So gaps are
//! judged by time. Kafka keeps a delete for the topic's `delete.retention.ms` after it was written, and for as long
//! after the last moment at which the row that it deletes could be read. A gap that is read later is counted as lost.

use std::ops::Range;
use std::time::Duration;

use weirgate_api::text::millis;
use weirgate_ids::Offset;
use weirgate_log::{Compaction, Fetch};

use super::{PartitionHandle, Replica};
use crate::clock::time_of_day;

/// A partition's first load is trusted for at least this long, however briefly its topic keeps deletes. Otherwise the
/// load might never be able to finish.
const LEAST_LOAD_TIME: Duration = Duration::from_secs(60);

/// Returns the gaps in the offsets `read` that come right after a record with a timestamp before `horizon_ms`.
///
/// Each of `records` is an offset and a timestamp. `previous_ms` is the timestamp of what came before the first.
fn gaps_after_old_records(
    read: Range<Offset>,
    records: impl Iterator<Item = (Offset, i64)>,
    mut previous_ms: i64,
    horizon_ms: i64,
) -> Vec<Range<Offset>> {
    let mut gaps = Vec::new();
    let mut next = read.start;
    // A made-up record at the end of the read finds a gap after the last real one. Its timestamp is never compared.
    let end_marker = (read.end, previous_ms);
    for (offset, timestamp_ms) in records.chain([end_marker]) {
        if next < offset && previous_ms < horizon_ms {
            gaps.push(next..offset);
        }
        next = offset + 1;
        previous_ms = timestamp_ms;
    }
    gaps
}

impl Replica {
    /// Returns the gaps in `fetch`, a read that began at `from`, that may have had a delete of one of the table's rows.
    pub(super) fn gaps_that_may_hide_deletes(
        &self,
        partition: &PartitionHandle,
        from: Offset,
        fetch: &Fetch,
    ) -> Vec<Range<Offset>> {
        let Some(retention) = self.delete_retention() else { return Vec::new() };
        // A partition that has read no record has no row that a delete could be for.
        let Some(newest_ms) = self.rows.newest(partition.index) else { return Vec::new() };
        if self.was_complete_within(partition, from, retention)
            || self.began_first_load_within(partition, retention.max(LEAST_LOAD_TIME))
        {
            return Vec::new();
        }
        let records = fetch.records(from).map(|record| (record.offset, record.timestamp));
        let horizon_ms = time_of_day().saturating_sub_unsigned(millis(retention));
        gaps_after_old_records(from..fetch.next, records, newest_ms, horizon_ms)
    }

    /// Returns how long the stream keeps a delete, if this is an upsert table and its stream is known to be compacted.
    fn delete_retention(&self) -> Option<Duration> {
        if !self.loaded.is_upsert {
            return None;
        }
        match self.context.log.engine.shared()?.compaction(&self.loaded.stream) {
            Compaction::On { delete_retention } => Some(delete_retention),
            Compaction::Off | Compaction::Unknown => None,
        }
    }

    /// Returns true if the partition ended at or before `position` less than `age` ago. Either a time that is stored
    /// with a segment or one of this replica's own proofs can show that.
    fn was_complete_within(&self, partition: &PartitionHandle, position: Offset, age: Duration) -> bool {
        let stored_ms = self.rows.manifest(partition.index).segments.iter().map(|segment| segment.complete_as_of).max();
        if stored_ms.is_some_and(|time_ms| time_of_day().saturating_sub(time_ms) < millis(age) as i64) {
            return true;
        }
        self.proofs.lock().complete_as_of(partition.index, position).is_some_and(|time| time.elapsed() < age)
    }

    /// Returns true if this replica has read all the partition's rows itself, in a first load that began less than
    /// `age` ago and is still under way.
    fn began_first_load_within(&self, partition: &PartitionHandle, age: Duration) -> bool {
        partition.first_load_began_at.lock().is_some_and(|began_at| began_at.elapsed() < age)
    }
}

#[test]
fn a_gap_is_doubtful_only_after_a_record_that_is_older_than_deletes_last() {
    let records = [(5, 10), (6, 10), (8, 100), (10, 100)];
    let horizon_ms = 50;
    let gaps = |previous_ms| gaps_after_old_records(3..12, records.into_iter(), previous_ms, horizon_ms);
    assert_eq!(gaps(10), [3..5, 7..8]);
    assert_eq!(gaps(60), std::slice::from_ref(&(7..8)));
}
