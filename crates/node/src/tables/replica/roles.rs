//! Works out which of a table's partitions this node has, and keeps their tasks told of the catalog and the roster.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;
use weirgate_freshness::is_replaced;
use weirgate_ids::NodeId;
use weirgate_replica::Role;

use super::driver::PAUSE_AFTER_PANIC;
use super::{PartitionHandle, Replica};
use crate::catalog::{EditResult, TableDef};
use crate::tables::placement::Hosts;
use crate::tasks;

/// While a partition is leaving, or new ones could not be recorded, the replica looks again this often.
const LOOK_AGAIN_EVERY: Duration = Duration::from_millis(250);

/// This ends a replica when it is dropped.
struct EndOnDrop {
    replica: Arc<Replica>,
}

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.replica.ended.cancel();
        self.replica.progress.notify_waiters();
        self.replica.context.resources.replica_ended.notify_one();
    }
}

impl Replica {
    /// Runs the replica until another must take its place. Dropping the future ends it too, even before its first poll.
    pub fn run(self: Arc<Self>) -> impl Future<Output = ()> {
        let ending = EndOnDrop { replica: self.clone() };
        async move {
            let _ending = ending;
            let work = async {
                futures::future::select(pin!(self.follow_catalog()), pin!(self.keep_collecting_garbage())).await;
            };
            if tasks::catch_panic("look after a replica", work).await.is_err() {
                sleep(PAUSE_AFTER_PANIC).await;
            }
        }
    }

    /// Keeps the partitions' roles and tasks in line with the catalog and the roster, until the replica must end.
    async fn follow_catalog(self: &Arc<Self>) {
        let mut catalog_version = self.context.catalog.watch_version();
        let mut roster = self.context.catalog.watch_roster();
        let mut known_roster = self.context.catalog.roster();
        let mut known_def = None;
        let mut is_any_leaving = false;
        while self.is_of(&self.def()) {
            let has_all_partitions = self.record_added_partitions().await.is_ok();
            let def = Some(self.def());
            let has_changed = known_def != def;
            known_def = def;
            if has_changed || is_any_leaving {
                self.take_roles();
            }
            let partitions = self.partitions();
            let held = || partitions.iter().filter(|partition| partition.is_here());
            for partition in held() {
                self.start_task(partition);
                if has_changed {
                    partition.note_host_changed();
                }
            }
            is_any_leaving = held().any(|partition| partition.role() == Role::Leaving);

            tokio::select! {
                _ = catalog_version.changed() => {}
                _ = roster.changed() => {
                    known_def = None;
                    self.gc_wanted.notify_one();
                    let old_roster = std::mem::replace(&mut known_roster, self.context.catalog.roster());
                    // A node that has gone may have changed a manifest after its last report.
                    if old_roster.alive.iter().any(|member| !known_roster.is_alive(member.id())) {
                        for partition in held() {
                            partition.note_manifest_may_have_changed();
                        }
                    }
                }
                () = sleep(LOOK_AGAIN_EVERY), if is_any_leaving || !has_all_partitions => {}
                () = self.rows.folder.damage_changed.notified() => {
                    for partition in held() {
                        partition.note_host_changed();
                    }
                }
                () = self.ended.cancelled() => {}
            }
        }
    }

    /// Adds to the table any partitions that its stream has gained. Each is read from its start.
    async fn record_added_partitions(&self) -> EditResult<()> {
        let old = self.def();
        let count = self.context.catalog.partition_count_of(&old) as usize;
        if count == old.starts.len() {
            return Ok(());
        }
        let mut new = TableDef::clone(&old);
        new.starts.resize(count, 0);
        self.context.catalog.put_table(&old.name, Some(&old), Some(&new)).await
    }

    fn add_handles(&self, def: &TableDef) {
        let old = self.partitions();
        if old.len() < def.starts.len() {
            self.rows.grow(def.starts.len());
            let new = (old.len() as u32..def.partitions()).map(|index| Arc::new(PartitionHandle::new(index)));
            *self.partitions.write() = old.iter().cloned().chain(new).collect();
        }
    }

    /// Sets this node's role in each partition. An upsert table that has left this node ends its replica instead.
    pub(super) fn take_roles(&self) {
        let def = self.def();
        self.add_handles(&def);
        self.note_formats(&def);
        let me = self.context.cluster.me.id();
        let roster = self.context.catalog.roster();
        // A node that was taken for dead is about to get back what it had.
        if !roster.is_alive(me) {
            return;
        }
        let hosts = Hosts::of(&self.context.cluster, &roster);
        let statuses = self.context.reports.statuses(def.id());
        // An upsert table is placed whole, where its first partition would be.
        let placed_together = if def.is_upsert { usize::MAX } else { 1 };
        for partitions in self.partitions().chunks(placed_together) {
            let placed_on = hosts.for_partition(&def, partitions[0].index);
            let is_still_needed = |partition: &Arc<PartitionHandle>| {
                let position = self.rows.position(partition.index);
                let is_replaced_on = |node: &NodeId| is_replaced(&statuses, partition.index, position, *node);
                position.is_some()
                    && partition.is_here()
                    && (placed_on.is_empty() || !placed_on.iter().all(is_replaced_on))
            };
            let role = match placed_on.iter().position(|node| *node == me) {
                Some(0) => Role::Lead,
                Some(_) => Role::Follower,
                None if partitions.iter().any(is_still_needed) => Role::Leaving,
                None if def.is_upsert && partitions[0].is_here() => {
                    self.ended.cancel();
                    return;
                }
                None => Role::Absent,
            };
            for partition in partitions {
                partition.set_role(role);
            }
        }
        self.has_roles.store(hosts.ids().any(|node| node == me), Relaxed);
    }
}
