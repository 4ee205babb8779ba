//! Reads single records by their offsets.

use std::cmp::Reverse;

use bytes::Bytes;
use weirgate_api::Record;
use weirgate_dispatch::to_record;
use weirgate_ids::Offset;
use weirgate_log::{Error, PartitionId, READ_BYTES, StreamInfo};
use weirgate_record::{Body, RecordRef};

use super::NodeLog;
use crate::clock::time_of_day;
use crate::error::{Result, from_log};

const BYTES_READ_FOR_A_RECORD: usize = 32 << 10;
const BYTES_READ_FOR_AN_AGE: usize = READ_BYTES / 16;

/// This is what a consumer has not finished in one partition.
pub struct Backlog {
    pub partition: u32,
    /// The first offset that it has not finished.
    pub position: Offset,
    /// How many offsets it is behind.
    pub lag: u64,
}

impl NodeLog {
    /// Returns the record at `offset`, or `None` if the log no longer has it.
    pub async fn record_at(&self, partition: &PartitionId, offset: Offset) -> Result<Option<Record>> {
        let fetch = match self.cache.read(partition, offset, BYTES_READ_FOR_A_RECORD).await {
            Ok(fetch) => fetch,
            Err(
                Error::Trimmed { .. } | Error::PastEnd { .. } | Error::NoSuchStream(_) | Error::NoSuchPartition { .. },
            ) => {
                return Ok(None);
            }
            Err(error) => return Err(from_log(error)),
        };
        let Some(chunk) = fetch.chunks.first() else { return Ok(None) };
        let Some(found) = chunk.records().find(|record| record.offset == offset) else { return Ok(None) };
        // The record gets a copy, so that it does not keep all that was read with it in memory.
        let body = Bytes::copy_from_slice(found.body.0);
        Ok(Some(to_record(&body, RecordRef { body: Body(&body), ..found })))
    }

    /// Returns the age in milliseconds, by its timestamp, of the first record at or after `offset`.
    pub async fn age_at(&self, partition: &PartitionId, mut offset: Offset) -> Option<u64> {
        let mut read = self.cache.read(partition, offset, BYTES_READ_FOR_AN_AGE).await;
        if let Err(Error::Trimmed { start, .. }) = read {
            offset = start;
            read = self.cache.read(partition, offset, BYTES_READ_FOR_AN_AGE).await;
        }
        let timestamp = read.ok()?.records(offset).next()?.timestamp;
        Some(time_of_day().saturating_sub(timestamp).max(0) as u64)
    }

    /// Returns the age in milliseconds of a consumer's oldest unfinished record.
    ///
    /// Each partition costs a read, so it looks only at the `most_partitions` that have the most lag.
    pub async fn oldest_age(
        &self,
        stream: &StreamInfo,
        mut backlogs: Vec<Backlog>,
        most_partitions: usize,
    ) -> Option<u64> {
        backlogs.retain(|backlog| backlog.lag > 0);
        backlogs.sort_unstable_by_key(|backlog| Reverse(backlog.lag));
        backlogs.truncate(most_partitions);
        let mut oldest = None;
        for backlog in backlogs {
            oldest = oldest.max(self.age_at(&stream.partition(backlog.partition), backlog.position).await);
        }
        oldest
    }
}
