//! One table on this node, with the partitions that are placed here.
//!
//! It ends, and another is loaded, when columns are added; and an upsert table's whenever rows must be taken back.

mod commands;
mod compaction;
mod context;
mod flush;
mod gc;
mod health;
mod ingest;
mod probing;
mod progress;
mod rejects;
mod repair;
mod seek;
mod serving;
mod sync;
mod unsealed;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, LagStatus, Reason};
use weirgate_freshness::{Proofs, is_replaced};
use weirgate_manifest::Manifest;
use weirgate_table::{Folder, Reject, Rows};

use self::compaction::PastEnds;
pub use self::context::{ReplicaContext, ReplicaResources};
use self::flush::Waits;
pub use self::probing::keep_probing;
use self::repair::Damage;
use super::placement::Hosts;
use crate::catalog::{EditResult, TableDef};
use crate::error::Result;
use crate::meter::Meter;

pub const RETRY_AFTER: Duration = Duration::from_secs(1);
const LOOK_FOR_HEIRS_EVERY: Duration = Duration::from_millis(250);

pub struct Replica {
    context: Arc<ReplicaContext>,
    /// As it was when this was loaded.
    pub loaded: Arc<TableDef>,
    pub rows: Arc<Rows>,
    /// One for each of the table's partitions.
    lanes: RwLock<Arc<[Arc<Lane>]>>,
    /// False while the others have yet to hear that this node has the store, and so place nothing on it.
    pub has_roles: AtomicBool,
    pub proofs: Mutex<Proofs>,
    /// Held while the ends are asked for, so that queries share the call; and the same for reports.
    pub probing: Arc<tokio::sync::Mutex<()>>,
    pub learning_ends: Arc<tokio::sync::Mutex<()>>,
    /// Notified when a position has moved, or a probe has ended.
    pub progress: Notify,
    pub to_sweep: Notify,
    pub ended: CancellationToken,
}

/// One partition. Once it has been placed here, it has a task that reads and one that follows its manifest.
#[derive(Default)]
pub struct Lane {
    pub index: u32,
    role: Mutex<Role>,
    /// The latest that has been fetched, which the rows may not have followed yet.
    pub manifest: Mutex<Option<Arc<Manifest>>>,
    /// Whether there is reason to think that it has changed since.
    pub is_outdated: AtomicBool,
    /// Until the log has answered a read, the records that it needs may be gone without its knowing.
    pub has_tried_the_log: AtomicBool,
    /// The table's count of seeks, as of which the rows are known to be of the right generation.
    pub seeks: AtomicU64,
    /// A table that stops at rejects goes past those before this offset, since they are being dismissed.
    pub dismissing_until: AtomicU64,
    /// When it began to read with no rows, until it has first caught up.
    pub first_load: Mutex<Option<Instant>>,
    pub past_ends: Mutex<PastEnds>,
    /// Held while rows are added or taken away.
    pub reading: tokio::sync::Mutex<()>,
    pub to_read: Notify,
    /// Held through a step of following and storing.
    pub storing: tokio::sync::Mutex<Waits>,
    pub to_store: Notify,
    /// The storing task wants to know when the position, or the log's bytes in the consuming segment, reach these.
    pub awaited: Mutex<(Option<u64>, Option<u64>)>,
    /// The last that the log has announced.
    pub end: Mutex<Option<u64>>,
    pub troubles: Mutex<Troubles>,
    pub meter: Mutex<Option<Box<Meter>>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    #[default]
    Absent,
    /// It is no longer placed here, and serves until those that are placed do.
    Leaving,
    Follower,
    /// It also merges and drops segments.
    Lead,
}

#[derive(Default)]
pub struct Troubles {
    pub reading: Option<(LagStatus, String)>,
    pub storing: Option<Error>,
    pub merging: Option<String>,
    /// The record that it has stopped before, under `--on-reject stop`.
    pub stopped_before: Option<Reject>,
    pub damage: Option<Damage>,
}

impl Lane {
    pub fn role(&self) -> Role {
        *self.role.lock()
    }

    pub fn is_here(&self) -> bool {
        self.role() != Role::Absent
    }

    pub fn went_back_to(&self) -> Option<u64> {
        self.manifest.lock().as_ref()?.went_back_to
    }

    /// Gives the offset from which a reject stops the table, if it stops at any. What a replica has stored is past that.
    pub fn first_offset_to_stop_at(&self) -> u64 {
        let stored = self.manifest.lock().as_ref().map_or(0, |manifest| manifest.position);
        stored.max(self.dismissing_until.load(Relaxed))
    }

    pub fn wake(&self) {
        _ = (self.to_read.notify_one(), self.to_store.notify_one());
    }
}

impl Replica {
    pub fn new(context: Arc<ReplicaContext>, def: Arc<TableDef>, folder: Folder) -> Result<Arc<Self>> {
        let replica = Self {
            rows: Arc::new(Rows::new(def.schema()?.into(), folder, context.resources.unsealed.bytes.clone())),
            context,
            loaded: def,
            lanes: RwLock::default(),
            has_roles: false.into(),
            proofs: Mutex::default(),
            probing: Arc::default(),
            learning_ends: Arc::default(),
            progress: Notify::new(),
            to_sweep: Notify::new(),
            ended: CancellationToken::new(),
        };
        replica.take_roles();
        let replica = Arc::new(replica);
        replica.context.resources.unsealed.add(&replica);
        Ok(replica)
    }

    pub fn is_of(&self, def: &Arc<TableDef>) -> bool {
        let is_alike = || def.columns == self.loaded.columns && (!def.is_upsert || def.seeks == self.loaded.seeks);
        !self.ended.is_cancelled() && (Arc::ptr_eq(def, &self.loaded) || is_alike())
    }

    /// As it is now.
    pub fn def(&self) -> Arc<TableDef> {
        self.context.catalog.table_with_id(&self.loaded.name, self.loaded.id).unwrap_or_else(|_| self.loaded.clone())
    }

    pub fn lanes(&self) -> Arc<[Arc<Lane>]> {
        self.lanes.read().clone()
    }

    fn lanes_of(&self, partitions: &[u32]) -> Vec<Arc<Lane>> {
        let lanes = self.lanes();
        partitions.iter().filter_map(|index| lanes.get(*index as usize).cloned()).collect()
    }

    /// Gives the partitions that this node has, in order.
    pub fn held_partitions(&self) -> Vec<u32> {
        self.lanes().iter().filter(|lane| lane.is_here()).map(|lane| lane.index).collect()
    }

    pub fn lag_status(&self, partition: u32) -> LagStatus {
        self.lanes().get(partition as usize).map_or(LagStatus::Unknown, |lane| self.condition(lane, &self.def()).0)
    }

    pub fn serves_any_alone(&self) -> bool {
        !self.sole_lanes().is_empty()
    }

    /// `None` unless queries may read it.
    pub fn served_position(&self, lane: &Lane, def: &TableDef) -> Option<u64> {
        self.rows.position(lane.index).filter(|_| lane.is_here() && lane.seeks.load(Relaxed) >= def.seeks)
    }

    /// Those that it serves, and no other node does as well.
    pub fn sole_lanes(&self) -> Vec<Arc<Lane>> {
        let (sights, roster) = (self.context.reports.statuses(self.loaded.id), self.context.catalog.roster());
        let others = || roster.alive.iter().map(|member| member.id).filter(|node| *node != self.context.cluster.me.id);
        let is_sole = |lane: &&Arc<Lane>| {
            let position = self.rows.position(lane.index);
            position.is_some() && !others().any(|node| is_replaced(&sights, lane.index, position, node))
        };
        self.lanes().iter().filter(is_sole).cloned().collect()
    }

    /// Why a partition does not move, if it does not.
    pub fn condition(&self, lane: &Lane, def: &TableDef) -> (LagStatus, String) {
        let (reading, storing, merging) = {
            let troubles = lane.troubles.lock();
            (troubles.reading.clone(), troubles.storing.clone(), troubles.merging.clone())
        };
        let position = self.served_position(lane, def);
        match (reading, storing, merging) {
            (_, Some(error), _) if error.reason() == Reason::Damaged => (LagStatus::Stopped, error.to_string()),
            (Some(stopped @ (LagStatus::Stopped, _)), ..) => stopped,
            (_, Some(error), _) => (LagStatus::Retrying, error.to_string()),
            _ if position.is_none() => (LagStatus::Unknown, "it is being loaded".into()),
            _ if def.paused => {
                (LagStatus::Paused, format!("it is paused; `weirgate table resume {}` lets it go on", def.name))
            }
            (Some(trouble), ..) => trouble,
            _ if lane.manifest.lock().as_ref().map(|manifest| manifest.position) > position => {
                (LagStatus::Ok, "it is behind a segment that another replica has stored".into())
            }
            (.., Some(cause)) => (LagStatus::Ok, format!("small segments cannot be merged: {cause}")),
            _ => (LagStatus::Ok, String::new()),
        }
    }

    pub async fn run(self: Arc<Self>) {
        let _however_this_ends = Ending(&self);
        let (mut version, mut roster) = (self.context.catalog.watch_version(), self.context.catalog.watch_roster());
        let (mut tasks, mut has_tasks, mut known, mut is_leaving) = (JoinSet::new(), Vec::new(), None, false);
        tasks.spawn(self.clone().keep_sweeping());
        while self.is_of(&self.def()) {
            let has_grown = self.find_partitions().await;
            let now = self.def();
            let has_changed = known.replace(now.clone()) != Some(now);
            if has_changed || is_leaving {
                self.take_roles();
            }
            let lanes = self.lanes();
            has_tasks.resize(lanes.len(), false);
            for lane in lanes.iter().filter(|lane| lane.is_here()) {
                if !std::mem::replace(&mut has_tasks[lane.index as usize], true) {
                    tasks.spawn(self.clone().keep_reading(lane.clone()));
                    tasks.spawn(self.clone().keep_storing(lane.clone()));
                } else if has_changed {
                    lane.wake();
                }
            }
            is_leaving = lanes.iter().any(|lane| lane.role() == Role::Leaving);
            tokio::select! {
                _ = version.changed() => {}
                _ = roster.changed() => {
                    known = None;
                    self.to_sweep.notify_one();
                }
                () = tokio::time::sleep(LOOK_FOR_HEIRS_EVERY), if is_leaving || has_grown.is_err() => {}
                () = self.rows.folder.damage_changed.notified() => lanes.iter().for_each(|lane| lane.to_store.notify_one()),
                () = self.ended.cancelled() => {}
                // Only a fault of the code ends one, and its partition must not be left unread.
                Some(_) = tasks.join_next() => return tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    /// A partition that was added is read from its start.
    async fn find_partitions(&self) -> EditResult<()> {
        let old = self.def();
        let count = self.context.catalog.partition_count_of(&old) as usize;
        if count == old.starts.len() {
            return Ok(());
        }
        let starts = old.starts.iter().copied().chain(std::iter::repeat(0)).take(count).collect();
        self.context.catalog.put_table(&old.name, Some(&old), Some(&TableDef { starts, ..TableDef::clone(&old) })).await
    }

    fn take_roles(&self) {
        let (def, old, roster) = (self.def(), self.lanes(), self.context.catalog.roster());
        if old.len() < def.starts.len() {
            self.rows.grow(def.starts.len());
            let new = (old.len() as u32..def.partitions()).map(|index| Arc::new(Lane { index, ..Lane::default() }));
            *self.lanes.write() = old.iter().cloned().chain(new).collect();
        }
        // One that was taken for dead is about to get back what it had.
        if roster.alive.iter().all(|member| member.id != self.context.cluster.me.id) {
            return;
        }
        let (hosts, sights, lanes) =
            (Hosts::of(&self.context.cluster, &roster), self.context.reports.statuses(def.id), self.lanes());
        for (slice, lanes) in (0..).zip(lanes.chunks(if def.is_upsert { usize::MAX } else { 1 })) {
            let placed = hosts.for_partition(&def, slice);
            let is_needed = |lane: &Arc<Lane>| {
                let position = self.rows.position(lane.index).filter(|_| lane.is_here());
                position.is_some()
                    && (placed.is_empty()
                        || !placed.iter().all(|heir| is_replaced(&sights, lane.index, position, *heir)))
            };
            let role = match placed.iter().position(|node| *node == self.context.cluster.me.id) {
                Some(0) => Role::Lead,
                Some(_) => Role::Follower,
                None if lanes.iter().any(is_needed) => Role::Leaving,
                None if def.is_upsert && lanes[0].is_here() => return self.ended.cancel(),
                None => Role::Absent,
            };
            lanes
                .iter()
                .filter(|lane| std::mem::replace(&mut *lane.role.lock(), role) != role)
                .for_each(|lane| lane.wake());
        }
        self.has_roles.store(hosts.ids().any(|node| node == self.context.cluster.me.id), Relaxed);
    }
}

struct Ending<'a>(&'a Replica);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.ended.cancel();
        self.0.progress.notify_waiters();
        self.0.context.resources.replica_ended.notify_one();
    }
}
