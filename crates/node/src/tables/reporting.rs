//! Nodes tell each other where their replicas stand. Each listens to the others, so it hears only those that it can call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{self as api, LagStatus, ReplicaState, text};
use weirgate_freshness::{END_DUE, NodeId, PartitionProgress, REPORT_LASTS, ReplicaStatus, Reports, place};
use weirgate_log::Freshness;
use weirgate_peers::{PartitionReport, ReplicaReports, TableReport};

use super::host::no_store;
use super::replica::{Lane, Replica};
use crate::catalog::TableDef;
use crate::{Core, Result};

const REPORT_EVERY: Duration = Duration::from_millis(100);
const SPEAK_EVERY: Duration = Duration::from_millis(500);
const LISTEN_AGAIN_AFTER: Duration = Duration::from_millis(200);
const TROUBLE_BYTES: usize = 300;
const EXPIRED: &str = "its last report has expired: its node is frozen, or cut off from Kafka or from this one";
const UNHEARD: &str = "its node has made no report to this one";

type ByTable = BTreeMap<u64, Arc<Vec<PartitionProgress>>>;

#[derive(Default)]
pub struct Gossip {
    pub heard: Mutex<Reports>,
    own: watch::Sender<ByTable>,
}

/// Those of `new` that differ, and an empty one for each that has gone.
fn changes<'a>(old: &'a ByTable, new: &'a ByTable) -> impl Iterator<Item = (u64, Vec<PartitionProgress>)> {
    let changed = new.iter().filter(|(id, standings)| old.get(id) != Some(standings));
    let gone = old.keys().filter(|id| !new.contains_key(id)).map(|id| (*id, Vec::new()));
    changed.map(|(id, standings)| (*id, standings.to_vec())).chain(gone)
}

fn report(table: u64, old: &[PartitionProgress], new: &[PartitionProgress]) -> TableReport {
    let find = |all: &[PartitionProgress], one: &PartitionProgress| {
        all.binary_search_by_key(&one.partition, |other| other.partition).ok()
    };
    let partition = |PartitionProgress { partition, position, end, revision, has_lost, trouble, is_failing }| {
        let end_age_ms = end.map_or(0, |(_, time)| text::millis(time.elapsed()));
        PartitionReport {
            partition,
            position,
            end: end.map(|(end, _)| end),
            end_age_ms,
            revision,
            has_lost,
            trouble,
            is_failing,
        }
    };
    let changed = new.iter().filter(|one| find(old, one).is_none_or(|at| old[at] != **one));
    let dropped = old.iter().filter(|one| find(new, one).is_none()).map(|one| one.partition);
    TableReport { table, partitions: changed.cloned().map(partition).collect(), dropped: dropped.collect() }
}

impl Replica {
    fn known_end(&self, lane: &Lane) -> Option<(u64, Instant)> {
        match self.core.log().shared() {
            Some(log) => log.known_end(&self.loaded.stream_info().partition(lane.index)),
            None => lane.end.lock().map(|end| (end, Instant::now())),
        }
    }

    fn standings(&self) -> Vec<PartitionProgress> {
        let def = self.def();
        let standing = |lane: &Arc<Lane>| {
            let (position, (status, reason)) = (self.served_position(lane, &def), self.condition(lane, &def));
            PartitionProgress {
                partition: lane.index,
                position,
                end: position.and_then(|_| self.known_end(lane)),
                revision: lane.manifest.lock().as_ref().map_or(0, |manifest| manifest.revision),
                has_lost: !lane.has_tried_the_log.load(Relaxed) || self.rows.has_lost(lane.index, u64::MAX),
                trouble: if status == LagStatus::Unknown { "" } else { text::cut(&reason, TROUBLE_BYTES) }.into(),
                is_failing: matches!(status, LagStatus::Retrying | LagStatus::Stopped),
            }
        };
        self.lanes().iter().filter(|lane| lane.is_here()).map(standing).collect()
    }

    /// Asks, in one call, for the ends that reads have not brought lately.
    fn learn_ends(&self, standings: &[PartitionProgress]) -> Option<tokio::task::JoinHandle<()>> {
        let is_due = |standing: &&PartitionProgress| {
            standing.position.is_some() && standing.end.is_none_or(|(_, time)| time.elapsed() >= END_DUE)
        };
        let due: Vec<_> = standings.iter().filter(is_due).map(|standing| standing.partition).collect();
        let turn = self.learning_ends.clone().try_lock_owned().ok().filter(|_| !due.is_empty())?;
        let (core, stream) = (self.core.clone(), self.loaded.stream_info());
        Some(tokio::spawn(async move {
            if core.usages(&stream, due, Freshness::End).await.iter().any(Result::is_err) {
                tokio::spawn(async move { (sleep(END_DUE).await, turn) });
            }
        }))
    }

    /// A replica that is further in a manifest shows that this one's is out of date.
    fn compare(&self, others: &[PartitionProgress]) {
        let lanes = self.lanes();
        for (other, lane) in others.iter().filter_map(|other| Some((other, lanes.get(other.partition as usize)?))) {
            if lane.manifest.lock().as_ref().is_some_and(|manifest| manifest.revision < other.revision) {
                lane.is_outdated.store(true, Relaxed);
                lane.to_store.notify_one();
            }
        }
    }
}

impl Core {
    fn is_alone(&self) -> bool {
        self.catalog.roster.borrow().alive.iter().all(|member| member.id == self.me.id)
    }

    /// Reports cannot show that none does: they come late, and a node makes none until it has seen another.
    pub(super) fn may_another_hold(&self, table: u64, partition: u32) -> bool {
        let roster = self.catalog.roster.borrow().clone();
        // One that is handing its tables over no longer says that it has the store.
        roster.alive.iter().any(|member| member.id != self.me.id && member.has_store)
            || self.sights(table).iter().any(|sight| sight.node != self.me.id && sight.progress.partition == partition)
    }

    /// As of the last reports. A node that is alone makes none.
    pub(super) fn sights(&self, table: u64) -> Vec<ReplicaStatus> {
        self.tables.gossip.heard.lock().statuses(table, Instant::now())
    }

    /// The same, but a node that is alone looks at its own replica.
    pub(super) async fn sights_even_alone(self: &Arc<Self>, def: &TableDef) -> Vec<ReplicaStatus> {
        if !self.is_alone() {
            return self.sights(def.id);
        }
        let Ok(replica) = self.replica(&def.name, def.id).await else { return Vec::new() };
        let (mut standings, mut reports) = (replica.standings(), Reports::default());
        if let Some(learning) = replica.learn_ends(&standings) {
            let _ = timeout(REPORT_EVERY, learning).await;
            standings = replica.standings();
        }
        reports.hear(self.me.id, Instant::now(), [(def.id, standings)]);
        reports.statuses(def.id, Instant::now())
    }

    pub(super) async fn keep_reporting(self: Arc<Self>) {
        let (gossip, mut version) = (&self.tables.gossip, self.catalog.version.subscribe());
        while self.tables.is_given_a_store() {
            let (replicas, mut own) =
                (if self.is_alone() { Vec::new() } else { self.tables.replicas() }, ByTable::new());
            for replica in replicas {
                let standings = replica.standings();
                replica.learn_ends(&standings);
                own.extend((!standings.is_empty()).then(|| (replica.loaded.id, standings.into())));
            }
            gossip.own.send_if_modified(|old| {
                gossip.heard.lock().hear(self.me.id, Instant::now(), changes(old, &own));
                std::mem::replace(old, own) != *old
            });
            sleep(REPORT_EVERY).await;
            if gossip.own.borrow().is_empty() && !self.catalog.has_tables() {
                let _ = version.changed().await;
            }
        }
    }

    pub(super) fn tidings(self: Arc<Self>) -> impl Stream<Item = ReplicaReports> + use<> {
        let (mut own, mut told) = (self.tables.gossip.own.subscribe(), ByTable::new());
        async_stream::stream! {
            loop {
                let now = own.borrow_and_update().clone();
                let tables = changes(&told, &now).map(|(table, new)| report(table, told.get(&table).map_or(&[], |old| old), &new));
                yield ReplicaReports { tables: tables.collect(), catalog: Some(self.catalog.position_of_content()) };
                told = now;
                let _ = timeout(SPEAK_EVERY, own.changed()).await;
            }
        }
    }

    /// To each node that has had the store, for as long as it lives.
    pub(super) async fn keep_listening(self: Arc<Self>) {
        let (mut roster, mut listeners) = (self.catalog.roster.subscribe(), HashMap::default());
        loop {
            let alive = roster.borrow_and_update().alive.clone();
            listeners.retain(|node, _| alive.iter().any(|member| member.id == *node));
            for member in alive.iter().filter(|member| member.has_store && member.id != self.me.id) {
                listeners
                    .entry(member.id)
                    .or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(self.clone().listen_to(member.id))));
            }
            let _ = roster.changed().await;
        }
    }

    async fn listen_to(self: Arc<Self>, node: NodeId) {
        loop {
            let (mut heard, envelope) = (Heard(&self, node, HashMap::default()), self.envelope_of_content(node));
            if let Ok(mut all) = self.on_peer(node, async move |mut peer| peer.listen(envelope).await).await {
                // Its last reports are left to expire, rather than vanish, while it is only silent.
                while let Ok(Ok(Some(tidings))) = timeout(2 * REPORT_LASTS, all.message()).await {
                    heard.take(tidings);
                }
            }
            drop(heard);
            sleep(LISTEN_AGAIN_AFTER).await;
        }
    }

    pub(super) async fn replicas_of(self: &Arc<Self>, name: &str) -> Result<Vec<api::Replica>> {
        let (def, roster) = (self.catalog.table(name)?, self.catalog.roster.borrow().clone());
        let (hosts, mut sights) = (self.hosts(&roster), self.sights_even_alone(&def).await.into_iter().peekable());
        if hosts.is_empty() && sights.peek().is_none() {
            return Err(no_store());
        }
        let mut all = Vec::new();
        for partition in 0..def.partitions() {
            let mut placed = place(def.id, if def.is_upsert { 0 } else { partition }, def.replicas(), &hosts);
            let of = |node, state: ReplicaState| api::Replica {
                partition,
                node: self.name_of(node),
                state: state.into(),
                ..Default::default()
            };
            while let Some(ReplicaStatus { node, progress: standing, lag, .. }) =
                sights.next_if(|sight| sight.progress.partition == partition)
            {
                let state = match (standing.position, lag, placed.extract_if(.., |other| *other == node).count()) {
                    (None, ..) => ReplicaState::Loading,
                    (_, None, _) => ReplicaState::Unknown,
                    (.., 0) => ReplicaState::Leaving,
                    _ => ReplicaState::Serving,
                };
                let report_age_ms = standing.end.map(|(_, time)| text::millis(time.elapsed()));
                let is_unexplained = state == ReplicaState::Unknown && standing.trouble.is_empty();
                let reason = if is_unexplained { EXPIRED.into() } else { standing.trouble };
                all.push(api::Replica { position: standing.position, lag, report_age_ms, reason, ..of(node, state) });
            }
            all.extend(
                placed
                    .into_iter()
                    .map(|node| api::Replica { reason: UNHEARD.into(), ..of(node, ReplicaState::Unknown) }),
            );
        }
        all.sort_by(|one, other| (one.partition, &one.node).cmp(&(other.partition, &other.node)));
        Ok(all)
    }
}

/// What one call to a node has brought. It is forgotten when the call ends.
struct Heard<'a>(&'a Core, NodeId, HashMap<u64, BTreeMap<u32, PartitionProgress>>);

impl Heard<'_> {
    fn take(&mut self, tidings: ReplicaReports) {
        let (Self(core, node, known), now, mut tables) = (self, Instant::now(), Vec::new());
        let standing =
            |PartitionReport { partition, position, end, end_age_ms, revision, has_lost, trouble, is_failing }| {
                let end = end.zip(now.checked_sub(Duration::from_millis(end_age_ms)));
                PartitionProgress { partition, position, end, revision, has_lost, trouble, is_failing }
            };
        if let Some(position) = tidings.catalog {
            core.tables.lease.note_report(*node, position);
        }
        for TableReport { table, partitions, dropped } in tidings.tables {
            let (all, changed) =
                (known.entry(table).or_default(), Vec::from_iter(partitions.into_iter().map(standing)));
            core.tables.replica(table).inspect(|replica| replica.compare(&changed));
            all.extend(changed.into_iter().map(|standing| (standing.partition, standing)));
            dropped.iter().for_each(|partition| _ = all.remove(partition));
            tables.push((table, all.values().cloned().collect()));
        }
        known.retain(|_, all| !all.is_empty());
        core.tables.gossip.heard.lock().hear(*node, now, tables);
    }
}

impl Drop for Heard<'_> {
    fn drop(&mut self) {
        self.0.tables.gossip.heard.lock().forget(self.1);
    }
}
