//! Moves a table to a position. Each partition's move is one commit, made by one replica, and all then start from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::{Error, Reason, Seek, SeekTableRequest, SeekTableResponse};
use weirgate_ids::Offset;
use weirgate_log::StreamInfo;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{ReplicaCommand, Target};

use super::Tables;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, TableDef, run_edit};
use crate::error::Result;
use crate::node_log::position::{self, ResolvedPosition};
use crate::tables::router::{SETTLE_WAIT, command};

fn describe(partition: u32, from: Offset, to: Offset) -> Seek {
    Seek { partition, from, to, skipped: to.saturating_sub(from), repeated: from.saturating_sub(to) }
}

fn target_at(position: &ResolvedPosition) -> Target {
    Target {
        partition: position.partition,
        to: position.offset,
        start: position.bounds.start,
        id: fastrand::u64(1..),
        ..Target::default()
    }
}

impl Tables {
    pub async fn seek(self: &Arc<Self>, caller: &Caller, request: SeekTableRequest) -> Result<SeekTableResponse> {
        caller.authorize(Operation::SeekTable, &request)?;
        self.check_stream_of(caller, &request.table)?;
        position::require(&request.to)?;
        run_edit("seek a table", self, |tables| tables.try_seek(request)).await
    }

    async fn try_seek(self: Arc<Self>, request: SeekTableRequest) -> EditResult<SeekTableResponse> {
        let def = self.catalog.table(&request.table)?;
        let stream = self.log.fresh_stream(&def.stream).await?;
        if stream.id != def.stream_id() {
            return self.seek_into_new_stream(&def, &stream, &request).await;
        }
        let positions = self.log.resolve(&stream, request.partition, &request.to).await?;

        // Every partition is checked before any is moved.
        let targets = positions.iter().map(target_at).collect();
        let check = ReplicaCommand { targets, tries_store: !request.dry_run, ..command(Task::CheckSeek, SETTLE_WAIT) };
        let mut targets = Vec::new();
        let mut unskipped = Vec::new();
        for result in self.router.run_on_best(&def, &check).await? {
            targets.extend(result.checked);
            unskipped.extend(result.unskipped);
        }
        unskipped.sort_by_key(|range| (range.partition, range.start));
        targets.sort_by_key(|target| target.partition);
        let partitions = targets.iter().map(|target| describe(target.partition, target.from, target.to)).collect();

        targets.retain(|target| target.from != target.to || target.is_stopped);
        if !request.dry_run && !targets.is_empty() {
            let seek = ReplicaCommand { targets, ..command(Task::Seek, Duration::ZERO) };
            let moved = self.router.run_on_best(&def, &seek).await;
            // Some partitions may have moved even if others have not.
            self.announce_seek(&def).await?;
            moved?;
        }
        Ok(SeekTableResponse { partitions, drops_all_rows: false, unskipped })
    }

    /// Raises the table's count of seeks in the catalog, and returns once each replica that answers has applied the
    /// seek. Any other replica has stopped serving by then, until it applies the seek too.
    async fn announce_seek(&self, def: &TableDef) -> Result<()> {
        self.amend(def, |def| def.seeks += 1).await?;
        let announced_at = Instant::now();
        let answers = self.router.send_to_all(def, &command(Task::Refresh, Duration::ZERO)).await;
        self.lease.wait_out_others(announced_at, answers.len()).await;
        Ok(())
    }

    /// The offsets of a stream that was deleted mean nothing in the one that has taken its name. So all the rows go.
    async fn seek_into_new_stream(
        &self,
        old: &TableDef,
        stream: &StreamInfo,
        request: &SeekTableRequest,
    ) -> EditResult<SeekTableResponse> {
        if request.partition.is_some() {
            let message = format!(
                "stream {} was deleted and made again; a seek of all partitions drops the table's rows, and reads the new one",
                stream.name
            );
            return Err(Error::new(Reason::StreamReplaced, message).into());
        }
        let positions = self.log.resolve(stream, None, &request.to).await?;
        if !request.dry_run {
            self.put(Some(old), &old.clone().starting_at(stream, &positions)).await?;
            self.router.replicas.remove_table(old).await;
        }
        let from_start =
            |position: &ResolvedPosition| describe(position.partition, position.bounds.start, position.offset);
        Ok(SeekTableResponse {
            partitions: positions.iter().map(from_start).collect(),
            drops_all_rows: true,
            unskipped: Vec::new(),
        })
    }
}
