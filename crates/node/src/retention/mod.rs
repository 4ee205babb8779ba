//! Removes old records from streams, on request or by their retention. Start at [`Retention`].
//!
//! A truncation first commits the new start in the partition's shard, and only then trims the log.

mod holders;
mod requests;
mod task;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use weirgate_api::{TruncateRequest, TruncateResponse, Truncation};
use weirgate_log::StreamInfo;

use self::requests::{Forget, Reach, Truncate};
pub use self::task::RetentionHandle;
use crate::access::{Caller, Operation};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::cursors::Cursors;
use crate::error::{Result, from_log};
use crate::groups::Groups;
use crate::mirror::Mirror;
use crate::node_log::{NodeLog, position};
use crate::shard::{ShardRouter, each};
use crate::tables::Tables;
use crate::tasks;

const TRIMS_AT_ONCE: usize = 8;

/// This is the service that truncates streams. It asks each other feature what its consumers still need.
pub struct Retention {
    pub catalog: Arc<Catalog>,
    pub log: Arc<NodeLog>,
    pub cluster: Arc<Cluster>,
    pub router: Arc<ShardRouter>,
    pub mirror: Arc<Mirror>,
    pub cursors: Arc<Cursors>,
    pub groups: Arc<Groups>,
    pub tables: Arc<Tables>,
}

/// This is what a truncation did in one partition.
struct Truncated {
    truncation: Truncation,
    /// The time until more of the partition's records are too old.
    next_expiry: Option<Duration>,
}

impl Retention {
    /// Lets other nodes send retention's requests to this node's shards.
    pub fn register_requests(&self) {
        requests::register(&self.router);
    }

    pub async fn truncate_stream(
        self: &Arc<Self>,
        caller: &Caller,
        request: TruncateRequest,
    ) -> Result<TruncateResponse> {
        caller.authorize(Operation::TruncateStream, &request)?;
        self.truncate_for(caller, request, Reach::EarliestConsumer).await
    }

    pub async fn truncate_from_earliest_cursor(
        self: &Arc<Self>,
        caller: &Caller,
        request: TruncateRequest,
    ) -> Result<TruncateResponse> {
        caller.authorize(Operation::TruncateFromEarliestCursor, &request)?;
        self.truncate_for(caller, request, Reach::EarliestCursor).await
    }

    async fn truncate_for(
        self: &Arc<Self>,
        caller: &Caller,
        request: TruncateRequest,
        reach: Reach,
    ) -> Result<TruncateResponse> {
        let retention = self.clone();
        let truncate = async move {
            let stream = retention.log.fresh_stream(&request.stream).await?;
            let partitions = position::partitions(&stream, request.partition)?.collect();
            retention.tables.repair_files_from(&stream.name).await;
            retention.truncate(&stream, partitions, Truncate { reach, dry_run: request.dry_run }).await
        };
        let mut partitions = Vec::new();
        for truncated in tasks::spawn_for_call("truncate a stream", truncate).await?? {
            let mut truncation = truncated?.truncation;
            caller.hide_name(&mut truncation.held_by);
            partitions.push(truncation);
        }
        Ok(TruncateResponse { partitions })
    }

    /// Truncates these partitions, and returns a result for each, so that one which fails does not stop the others.
    async fn truncate(
        &self,
        stream: &StreamInfo,
        partitions: Vec<u32>,
        request: Truncate,
    ) -> Result<Vec<Result<Truncated>>> {
        let Truncate { reach, dry_run } = request;
        let mut outside = BTreeMap::new();
        if reach != Reach::Limits {
            if !dry_run && let Some(kafka) = self.log.engine.shared() {
                kafka.check_may_trim(stream).await.map_err(from_log)?;
            }
            outside = self.earliest_kafka_groups(stream).await?;
        }
        self.cursors.extend_to_new_partitions(stream).await?;
        if reach != Reach::Limits {
            // A group that was just made on another node may write its dead letters here.
            self.catalog.sync().await?;
            self.add_needed_letters(stream, &mut outside).await?;
        }
        let inputs: Vec<_> = partitions.into_iter().map(|index| (index, outside.remove(&index))).collect();
        let committed = self.router.call_each(stream, request, inputs).await;
        let trim = |(_, response): (u32, Result<(Truncation, _)>)| async move {
            let (truncation, next_expiry) = response?;
            if truncation.start > 0 && !dry_run {
                self.trim(stream, &truncation).await?;
            }
            Ok(Truncated { truncation, next_expiry })
        };
        Ok(futures::stream::iter(committed).map(trim).buffered(TRIMS_AT_ONCE).collect().await)
    }

    async fn trim(&self, stream: &StreamInfo, &Truncation { partition, start, .. }: &Truncation) -> Result<()> {
        match self.log.engine.trim(&stream.partition(partition), start).await {
            // The log has gone back behind the committed start.
            Err(weirgate_log::Error::PastEnd { .. }) => {
                self.router.call_one(stream, partition, Forget::Start, ()).await
            }
            trimmed => trimmed.map_err(from_log),
        }
    }

    /// Drops the cursors and the committed starts of a stream that is gone.
    pub async fn forget_stream(&self, stream: &StreamInfo) {
        self.catalog.forget_seen_stream(stream.id);
        self.cursors.forget_stream(stream.id);
        let one_in_each_shard = each((0..stream.layout.partitions).take(self.router.shard_count()));
        // What a failing shard keeps takes space and does no other harm, since no stream has that id any more.
        self.router.call_each(stream, Forget::Stream, one_in_each_shard).await;
    }
}
