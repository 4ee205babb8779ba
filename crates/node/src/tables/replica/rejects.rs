//! Lists a table's rejects, and dismisses them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::Stream;
use tokio::time::timeout;
use weirgate_api::{Error, ListRejectsResponse, Reason, Reject};
use weirgate_dispatch::to_record;
use weirgate_manifest::{Change, Manifest};
use weirgate_table::Rejects;

use super::{Lane, Replica};
use crate::error::Result;

const RESPONSE_BYTES: usize = 1 << 20;
/// A table that has stopped at a reject gets this long to read it.
const READ_WAIT: Duration = Duration::from_secs(10);

fn count_dismissed(manifest: &Manifest) -> u64 {
    manifest.segments.iter().map(|segment| segment.dismissed).sum()
}

impl Replica {
    pub fn list_rejects(&self, partitions: &[u32]) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let lanes = self.lanes_of(partitions);
        self.check_loaded(&lanes)?;
        let stream = self.loaded.stream.clone();
        let lists = Vec::from_iter(lanes.iter().flat_map(|lane| self.rejects(lane).map(|list| (lane.index, list))));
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
    fn rejects(&self, lane: &Lane) -> impl Iterator<Item = Rejects> + use<> {
        let next = self.rows.position(lane.index);
        let stopped_before = lane.troubles.lock().stopped_before.clone().filter(|reject| Some(reject.offset) >= next);
        self.rows.rejects(lane.index).into_iter().chain([Rejects::of(Vec::from_iter(stopped_before))])
    }

    /// A dismissal is a fact about stored segments, so the rejects are stored first. Gives how many there were.
    pub(super) async fn dismiss(&self, lane: &Lane) -> Result<u64> {
        let stopped_at = lane.troubles.lock().stopped_before.as_ref().map(|reject| reject.offset);
        if let Some(offset) = stopped_at {
            self.read_past(lane, offset).await?;
        }
        let Some(extent) = self.rows.summary(&[lane.index]).partitions.pop().filter(|own| own.gaps.rejected > 0) else {
            return Ok(0);
        };
        self.seal_until(lane, extent.position).await?;
        let _storing = lane.storing.lock().await;
        let before = self.fetch_manifest(lane).await?;
        let after = self.commit(lane, &before, Change::Dismiss(before.position)).await?;
        lane.to_store.notify_one();
        if after.generation != before.generation {
            return Err(Error::new(
                Reason::Unavailable,
                format!("table {} has just been moved; try again", self.loaded.name),
            ));
        }
        Ok(count_dismissed(&after).saturating_sub(count_dismissed(&before)))
    }

    async fn read_past(&self, lane: &Lane, offset: u64) -> Result<()> {
        lane.dismissing_until.fetch_max(offset + 1, Relaxed);
        lane.to_read.notify_one();
        let passed = async {
            loop {
                let progress = self.progress.notified();
                if self.rows.position(lane.index) > Some(offset) {
                    return;
                }
                progress.await;
            }
        };
        let message = || format!("table {} has not read past its reject; `weirgate lag` says why", self.loaded.name);
        timeout(READ_WAIT, passed).await.map_err(|_| Error::new(Reason::TimedOut, message()))
    }
}
