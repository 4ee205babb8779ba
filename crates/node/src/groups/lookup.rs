//! Reads single records by offset.

use weirgate_api::Record;
use weirgate_dispatch::to_record;
use weirgate_log::{Error, PartitionId};

use crate::shard::Resources;

const READ_BYTES: usize = 32 << 10;

/// `None` if the log no longer has it.
pub async fn record_at(resources: &Resources, partition: &PartitionId, offset: u64) -> Result<Option<Record>, Error> {
    match resources.cache.read(partition, offset, READ_BYTES).await {
        Err(Error::Trimmed { .. } | Error::PastEnd { .. } | Error::NoSuchStream(_) | Error::NoSuchPartition { .. }) => {
            Ok(None)
        }
        Err(error) => Err(error),
        Ok(fetch) => Ok(fetch.chunks.first().and_then(|chunk| {
            // A copy, so that it does not keep all that was read with it in memory.
            let found = chunk.records().find(|record| record.offset == offset)?;
            let body = bytes::Bytes::copy_from_slice(found.body.0);
            Some(to_record(&body, weirgate_record::RecordRef { body: weirgate_record::Body(&body), ..found }))
        })),
    }
}
