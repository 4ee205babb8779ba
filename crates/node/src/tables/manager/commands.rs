//! Takes a command to this node's replica of its table, once the partitions that it names are ready for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::Stream;
use tokio::time::timeout;
use weirgate_api::{Error, LagStatus, ListRejectsResponse, Reason};
use weirgate_ids::TableId;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand, ReplicaRead, TableSlice};
use weirgate_table::Rows;

use super::ReplicaManager;
use super::serving::LEAST_WAIT;
use crate::error::Result;
use crate::peer_client::Messages;
use crate::tables::replica::Replica;
use crate::tasks;

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// These are the partitions of a replica that a command is for.
struct Addressee {
    replica: Arc<Replica>,
    partitions: Vec<u32>,
}

impl ReplicaManager {
    /// Carries out a command, to its end even if the caller leaves.
    pub(in crate::tables) async fn run_command(self: &Arc<Self>, command: ReplicaCommand) -> Result<CommandResult> {
        tasks::spawn_for_call("run a replica's command", self.clone().carry_out(command)).await?
    }

    pub async fn run_command_for_peer(self: &Arc<Self>, command: ReplicaCommand) -> Result<CommandResult> {
        self.accept_from_peer(&command.slice).await?;
        self.run_command(command).await
    }

    async fn carry_out(self: Arc<Self>, command: ReplicaCommand) -> Result<CommandResult> {
        if command.task() == Task::ClaimStore {
            self.store.checked().await?.claim().await?;
            return Ok(CommandResult::default());
        }
        let Addressee { replica, partitions } = self.prepare_for(&command).await?;
        if let (Task::CopySegments, Some(old)) = (command.task(), &command.old_table) {
            let old = self.replica(&old.table, TableId(old.id)).await?;
            replica.copy_segments(&old, &partitions).await?;
            return Ok(CommandResult::default());
        }
        let result = replica.run_command(&command, &partitions).await?;
        // A refresh may have found a seek, after which the partitions are loaded again.
        if command.task() == Task::Refresh {
            self.prepare_for(&command).await?;
        }
        Ok(result)
    }

    pub(in crate::tables) async fn list_rejects(
        &self,
        command: &ReplicaCommand,
    ) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let Addressee { replica, partitions } = self.prepare_for(command).await?;
        replica.list_rejects(&partitions)
    }

    pub async fn list_rejects_for_peer(&self, command: ReplicaCommand) -> Result<Messages<ListRejectsResponse>> {
        self.accept_from_peer(&command.slice).await?;
        Ok(self.context.lifecycle.fail_on_stop(self.list_rejects(&command).await?))
    }

    /// Waits for a command's partitions to load, and then to read all that was written before the call. Each wait ends
    /// early if a partition cannot do that, or takes longer than the command allows.
    async fn prepare_for(&self, command: &ReplicaCommand) -> Result<Addressee> {
        let slice = command.slice.clone().unwrap_or_default();
        let addressee = self.wait_to_load(&slice, Duration::from_millis(command.load_ms)).await?;
        let Addressee { replica, partitions } = &addressee;
        let can_catch_up =
            !partitions.is_empty() && partitions.iter().all(|index| replica.lag_status(*index) == LagStatus::Ok);
        if command.settle_ms > 0 && can_catch_up {
            let slice = Some(TableSlice { partitions: partitions.clone(), ..slice });
            let wait = command.settle_ms.saturating_mul(1000);
            let read = ReplicaRead { slice, staleness: Some(0), wait, ..ReplicaRead::default() };
            let take_nothing = |rows: &Rows, partitions: &[u32]| Ok(rows.extent(partitions).map(|extent| (extent, ())));
            let _ = self.read_when_fresh(&read, take_nothing).await;
        }
        Ok(addressee)
    }

    /// Waits at most `longest` for the slice's partitions to load, and fails if they are not all on this node soon.
    /// A slice with no partitions stands for all that this node has.
    async fn wait_to_load(&self, slice: &TableSlice, longest: Duration) -> Result<Addressee> {
        let began = Instant::now();
        loop {
            let replica = self.replica(&slice.table, TableId(slice.id)).await?;
            let progress = replica.progress.notified();
            let held = replica.held_partitions();
            let partitions =
                if slice.partitions.is_empty() { held.clone() } else { replica.partitions_to_read(&slice.partitions) };
            if partitions.iter().all(|index| held.binary_search(index).is_ok()) {
                let is_loading = partitions.iter().any(|index| replica.lag_status(*index) == LagStatus::Unknown);
                if !is_loading || began.elapsed() >= longest {
                    drop(progress);
                    return Ok(Addressee { replica, partitions });
                }
            } else if began.elapsed() >= LEAST_WAIT {
                let message = format!("table {} is moving between nodes; try again", replica.loaded.name);
                return Err(Error::new(Reason::Unavailable, message));
            }
            let _ = timeout(LOOK_AGAIN_AFTER, progress).await;
        }
    }
}
