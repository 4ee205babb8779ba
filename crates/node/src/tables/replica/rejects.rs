//! Lists a table's rejects, and dismisses them.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::time::timeout;
use weirgate_api::{Error, ListRejectsResponse, Reason, Reject};
use weirgate_dispatch::to_record;
use weirgate_manifest::{Change, Manifest};
use weirgate_replica::Request;
use weirgate_table::Rejects;

use super::{PartitionHandle, Replica};
use crate::error::Result;

const RESPONSE_BYTES: usize = 1 << 20;
/// A table that has stopped at a reject gets this long to read it.
const READ_WAIT: Duration = Duration::from_secs(10);

fn count_dismissed(manifest: &Manifest) -> u64 {
    manifest.segments.iter().map(|segment| segment.dismissed).sum()
}

impl Replica {
    pub fn list_rejects(&self, indexes: &[u32]) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let partitions = self.partitions_at(indexes);
        self.check_loaded(&partitions)?;
        let stream = self.loaded.stream.clone();
        let lists = Vec::from_iter(
            partitions.iter().flat_map(|partition| self.rejects(partition).map(|list| (partition.index, list))),
        );
        Ok(async_stream::try_stream! {
            for (partition, list) in lists {
                let mut rest = list.read().await?.into_iter().peekable();
                while rest.peek().is_some() {
                    let (mut rejects, mut bytes) = (Vec::new(), 0);
                    while let Some(reject) = rest.next_if(|_| bytes < RESPONSE_BYTES) {
                        bytes += reject.body.len() + reject.reason.len();
                        rejects.push(Reject { partition, record: Some(to_record(&reject.body, reject.record())), reason: reject.reason });
                    }
                    yield ListRejectsResponse { stream: stream.clone(), rejects };
                }
            }
        })
    }

    /// Gives a partition's rejects by offset, and last the record that it has stopped before, if there is one.
    fn rejects(&self, partition: &PartitionHandle) -> impl Iterator<Item = Rejects> + use<> {
        let next = self.rows.position(partition.index);
        let stopped_before = partition.stopped_before().filter(|reject| Some(reject.offset) >= next);
        self.rows.rejects(partition.index).into_iter().chain([Rejects::of(Vec::from_iter(stopped_before))])
    }

    /// A dismissal is a fact about stored segments, so the rejects are stored first. Gives how many there were.
    pub(super) async fn dismiss(self: &Arc<Self>, partition: &Arc<PartitionHandle>) -> Result<u64> {
        if let Some(reject) = partition.stopped_before() {
            self.read_past(partition, reject.offset).await?;
        }
        let Some(extent) = self.rows.summary(&[partition.index]).partitions.pop().filter(|own| own.gaps.rejected > 0)
        else {
            return Ok(0);
        };
        self.seal_until(partition, extent.position).await?;
        let before = self.fetch_manifest(partition).await?;
        let after = self.propose(partition, &before, Change::Dismiss(before.position)).await?;
        if after.generation != before.generation {
            return Err(Error::new(
                Reason::Unavailable,
                format!("table {} has just been moved; try again", self.loaded.name),
            ));
        }
        Ok(count_dismissed(&after).saturating_sub(count_dismissed(&before)))
    }

    async fn read_past(self: &Arc<Self>, partition: &Arc<PartitionHandle>, offset: u64) -> Result<()> {
        let message = || format!("table {} has not read past its reject; `weirgate lag` says why", self.loaded.name);
        let passed = timeout(READ_WAIT, self.request(partition, Request::ReadPast(offset))).await;
        passed.map_err(|_| Error::new(Reason::TimedOut, message()))?
    }
}
