//! Nodes tell each other where their replicas stand. Each listens to the others, so it hears only those that it can
//! call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::StreamExt;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::text;
use weirgate_freshness::{PartitionProgress, REPORT_LASTS, ReplicaStatus, Reports};
use weirgate_ids::{NodeId, TableId};
use weirgate_peers::{Envelope, PartitionReport, ReplicaReports, TableReport};

use super::ReplicaManager;
use crate::catalog::TableDef;
use crate::error::Result;
use crate::peer_client::Messages;
use crate::tables::replica::ReplicaContext;
use crate::tasks;

/// A node looks at its own replicas this often, and sends what has changed.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A node with nothing to report says so this often, so that its listeners know that it is there.
const SPEAK_AT_LEAST_EVERY: Duration = Duration::from_millis(500);
const LISTEN_AGAIN_AFTER: Duration = Duration::from_millis(200);

/// This has the progress of a node's replicas by table id, each in order of partition.
pub type ProgressByTable = BTreeMap<TableId, Arc<Vec<PartitionProgress>>>;

/// Returns the tables of `new` that differ from `old`, and an empty list for each table that has gone.
fn changed_tables(old: &ProgressByTable, new: &ProgressByTable) -> Vec<(TableId, Vec<PartitionProgress>)> {
    let changed = new.iter().filter(|(table, partitions)| old.get(table) != Some(partitions));
    let gone = old.keys().filter(|table| !new.contains_key(table)).map(|table| (*table, Vec::new()));
    changed.map(|(table, partitions)| (*table, partitions.to_vec())).chain(gone).collect()
}

/// Makes the report that takes a listener from `old` to `new`.
fn table_report(table: TableId, old: &[PartitionProgress], new: &[PartitionProgress]) -> TableReport {
    fn find(all: &[PartitionProgress], partition: u32) -> Option<&PartitionProgress> {
        all.binary_search_by_key(&partition, |progress| progress.partition).ok().map(|index| &all[index])
    }
    let changed = new.iter().filter(|progress| find(old, progress.partition) != Some(progress));
    let dropped = old.iter().map(|progress| progress.partition).filter(|partition| find(new, *partition).is_none());
    TableReport { table: table.0, partitions: changed.cloned().map(to_report).collect(), dropped: dropped.collect() }
}

/// A time travels as an age, since no two nodes' clocks can be compared.
fn to_report(progress: PartitionProgress) -> PartitionReport {
    let PartitionProgress { partition, position, end, revision, has_lost, trouble, is_failing } = progress;
    let end_age_ms = end.map_or(0, |(_, time)| text::millis(time.elapsed()));
    let end = end.map(|(offset, _)| offset);
    PartitionReport { partition, position, end, end_age_ms, revision, has_lost, trouble, is_failing }
}

fn from_report(report: PartitionReport, now: Instant) -> PartitionProgress {
    let PartitionReport { partition, position, end, end_age_ms, revision, has_lost, trouble, is_failing } = report;
    let end = end.zip(now.checked_sub(Duration::from_millis(end_age_ms)));
    PartitionProgress { partition, position, end, revision, has_lost, trouble, is_failing }
}

impl ReplicaManager {
    /// Returns each replica of each of a table's partitions. A node that is alone makes no reports, so it looks at its
    /// own.
    pub(in crate::tables) async fn statuses_even_if_alone(&self, def: &TableDef) -> Vec<ReplicaStatus> {
        let ReplicaContext { cluster, reports, .. } = &*self.context;
        if !cluster.is_alone() {
            return reports.statuses(def.id());
        }
        let Ok(replica) = self.replica(&def.name, def.id()).await else { return Vec::new() };
        let mut progress = replica.progress_reports();
        if let Some(learning) = replica.learn_ends(&progress) {
            let _ = timeout(LOOK_EVERY, learning).await;
            progress = replica.progress_reports();
        }
        let mut own = Reports::default();
        own.hear(cluster.me.id(), Instant::now(), [(def.id(), progress)]);
        own.statuses(def.id(), Instant::now())
    }

    /// Keeps `own_progress` up to date, for this node's own router and for those who listen.
    pub(super) async fn keep_reporting(self: Arc<Self>) {
        let ReplicaContext { catalog, cluster, reports, .. } = &*self.context;
        let mut catalog_version = catalog.watch_version();
        loop {
            let new = if cluster.is_alone() { ProgressByTable::new() } else { self.look_at_replicas() };
            let has_nothing_to_report = new.is_empty();
            self.own_progress.send_if_modified(|old| {
                let changed = changed_tables(old, &new);
                let has_changed = !changed.is_empty();
                reports.hear(cluster.me.id(), changed);
                *old = new;
                has_changed
            });
            sleep(LOOK_EVERY).await;
            if has_nothing_to_report && !catalog.has_tables() {
                let _ = catalog_version.changed().await;
            }
        }
    }

    fn look_at_replicas(&self) -> ProgressByTable {
        let mut all = ProgressByTable::new();
        for replica in self.replicas() {
            let progress = replica.progress_reports();
            replica.learn_ends(&progress);
            if !progress.is_empty() {
                all.insert(replica.loaded.id(), progress.into());
            }
        }
        all
    }

    /// Serves another node's call to listen. It sends all that there is to report, and from then on what changes.
    pub async fn serve_listener(&self, envelope: Envelope) -> Result<Messages<ReplicaReports>> {
        let ReplicaContext { catalog, cluster, lifecycle, .. } = &*self.context;
        // A node that cannot read the catalog must still report.
        cluster.open_envelope(Some(Envelope { catalog: 0, ..envelope })).await?;
        let catalog = catalog.clone();
        let mut own_progress = self.own_progress.subscribe();
        Ok(lifecycle.fail_on_stop(async_stream::stream! {
            let mut sent = ProgressByTable::new();
            loop {
                let new = own_progress.borrow_and_update().clone();
                let mut tables = Vec::new();
                for (table, partitions) in changed_tables(&sent, &new) {
                    tables.push(table_report(table, sent.get(&table).map_or(&[], |old| old), &partitions));
                }
                yield Ok(ReplicaReports { tables, catalog: Some(catalog.position_of_content()) });
                sent = new;
                let _ = timeout(SPEAK_AT_LEAST_EVERY, own_progress.changed()).await;
            }
        }))
    }

    /// Listens to each node that has had the store, for as long as that node lives.
    pub(super) async fn keep_listening(self: Arc<Self>) {
        let mut rosters = self.context.catalog.watch_roster();
        let mut listeners = HashMap::<NodeId, AbortOnDropHandle<()>>::default();
        loop {
            let roster = rosters.borrow_and_update().clone();
            listeners.retain(|node, _| roster.is_alive(*node));
            for member in
                roster.alive.iter().filter(|member| member.has_store && member.id() != self.context.cluster.me.id())
            {
                let listen = || tasks::spawn("listen to a node's reports", self.clone().keep_listening_to(member.id()));
                listeners.entry(member.id()).or_insert_with(|| AbortOnDropHandle::new(listen()));
            }
            let _ = rosters.changed().await;
        }
    }

    async fn keep_listening_to(self: Arc<Self>, node: NodeId) {
        loop {
            self.listen_to(node).await;
            sleep(LISTEN_AGAIN_AFTER).await;
        }
    }

    /// Makes one call on a node, and takes in its reports until the call breaks.
    async fn listen_to(&self, node: NodeId) {
        let mut listener = Listener { manager: self, node, tables: HashMap::default() };
        let envelope = self.context.cluster.envelope_without_heartbeats(node);
        let Ok(mut messages) = self.peers.call(node, |peer| peer.listen(envelope)).await else { return };
        // While the node is only silent, its last reports are left to expire, rather than vanish.
        while let Ok(Some(Ok(reports))) = timeout(2 * REPORT_LASTS, messages.next()).await {
            listener.take(reports);
        }
    }
}

/// This is what one call on a node has brought. All of it is forgotten when the call ends.
struct Listener<'a> {
    manager: &'a ReplicaManager,
    node: NodeId,
    /// The node's progress, by table id and partition.
    tables: HashMap<TableId, BTreeMap<u32, PartitionProgress>>,
}

impl Listener<'_> {
    fn take(&mut self, reports: ReplicaReports) {
        let context = &self.manager.context;
        if let Some(position) = reports.catalog {
            context.lease.note_report(self.node, position);
        }
        let now = Instant::now();
        let mut changed_tables = Vec::new();
        for TableReport { table, partitions, dropped } in reports.tables {
            let table = TableId(table);
            let changed = Vec::from_iter(partitions.into_iter().map(|report| from_report(report, now)));
            if let Some(replica) = self.manager.running_replica(table) {
                replica.handle_peer_reports(&changed);
            }
            let known = self.tables.entry(table).or_default();
            known.extend(changed.into_iter().map(|progress| (progress.partition, progress)));
            for partition in dropped {
                known.remove(&partition);
            }
            changed_tables.push((table, known.values().cloned().collect()));
        }
        self.tables.retain(|_, partitions| !partitions.is_empty());
        context.reports.hear(self.node, changed_tables);
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        self.manager.context.reports.forget(self.node);
    }
}
