//! Lists and dismisses a table's rejects, which are the records that did not fit its columns.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::time::timeout;
use weirgate_api::{Error, ListRejectsResponse, Reason, Reject};
use weirgate_dispatch::to_record;
use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest};
use weirgate_replica::Request;
use weirgate_table::Rejects;

use super::{PartitionHandle, Replica};
use crate::error::Result;

/// A response is full once its rejects have at least this many bytes.
const RESPONSE_BYTES: usize = 1 << 20;
/// A partition that has stopped at a reject gets this long to read past it, when the reject is dismissed.
const READ_PAST_WAIT: Duration = Duration::from_secs(10);

fn count_dismissed(manifest: &Manifest) -> u64 {
    manifest.segments.iter().map(|segment| segment.dismissed).sum()
}

/// Takes as many of `rest` as fill one response, and returns them in the API's form.
fn take_for_response(partition: u32, rest: &mut impl Iterator<Item = weirgate_table::Reject>) -> Vec<Reject> {
    let mut rejects = Vec::new();
    let mut bytes = 0;
    for reject in rest {
        bytes += reject.body.len() + reject.reason.len();
        let record = to_record(&reject.body, reject.record());
        rejects.push(Reject { partition, record: Some(record), reason: reject.reason });
        if bytes >= RESPONSE_BYTES {
            break;
        }
    }
    rejects
}

impl Replica {
    /// Streams the rejects that these partitions have now. A file of rejects is read only when the stream reaches it.
    pub fn list_rejects(&self, indexes: &[u32]) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let partitions = self.partitions_at(indexes);
        self.check_loaded(&partitions)?;
        let stream = self.loaded.stream.clone();
        let mut lists = Vec::new();
        for partition in &partitions {
            for list in self.reject_lists(partition) {
                lists.push((partition.index, list));
            }
        }
        Ok(async_stream::try_stream! {
            for (partition, list) in lists {
                let mut rest = list.read().await?.into_iter().peekable();
                while rest.peek().is_some() {
                    let rejects = take_for_response(partition, &mut rest);
                    yield ListRejectsResponse { stream: stream.clone(), rejects };
                }
            }
        })
    }

    /// Returns a partition's rejects in order of offset. If the partition has stopped before a record that does not
    /// fit, the last list has that record.
    fn reject_lists(&self, partition: &PartitionHandle) -> Vec<Rejects> {
        let position = self.rows.position(partition.index);
        // If the partition has read past that record meanwhile, the record is among the rows' own rejects.
        let stopped_before =
            partition.stopped_before().filter(|reject| position.is_none_or(|position| reject.offset >= position));
        let mut lists = self.rows.rejects(partition.index);
        lists.push(Rejects::of(Vec::from_iter(stopped_before)));
        lists
    }

    /// Dismisses all of a partition's rejects, including one that it has stopped before, and returns their number.
    ///
    /// The manifest can record a dismissal only for stored segments, so the partition is sealed first.
    pub(super) async fn dismiss(self: &Arc<Self>, partition: &Arc<PartitionHandle>) -> Result<u64> {
        if let Some(reject) = partition.stopped_before() {
            self.read_past(partition, reject.offset).await?;
        }
        let Some(summary) = self.rows.summary(&[partition.index]).partitions.pop() else { return Ok(0) };
        if summary.gaps.rejected == 0 {
            return Ok(0);
        }
        self.seal_until(partition, summary.position).await?;
        let before = self.fetch_manifest(partition).await?;
        let after = self.propose(partition, &before, Change::Dismiss(before.position)).await?;
        if after.generation != before.generation {
            let message = format!("table {} has just been moved; try again", self.loaded.name);
            return Err(Error::new(Reason::Unavailable, message));
        }
        Ok(count_dismissed(&after).saturating_sub(count_dismissed(&before)))
    }

    /// Has a partition read past the record at `offset`, even though that record does not fit.
    async fn read_past(self: &Arc<Self>, partition: &Arc<PartitionHandle>, offset: Offset) -> Result<()> {
        let Ok(result) = timeout(READ_PAST_WAIT, self.request(partition, Request::ReadPast(offset))).await else {
            let message = format!("table {} has not read past its reject; `weirgate lag` says why", self.loaded.name);
            return Err(Error::new(Reason::TimedOut, message));
        };
        result
    }
}
