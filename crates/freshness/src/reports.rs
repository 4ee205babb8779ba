//! Keeps the latest report that one node has of every replica, including its own, and works out each replica's lag.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weirgate_ids::{NodeId, Offset, TableId};

/// If a replica's reads have not told it a partition's end for this long, it asks the log for the end.
pub const END_DUE: Duration = Duration::from_secs(1);
/// A report says nothing about the lag once it is older than this. Its age is that of the log's reply which gave its
/// end.
pub const REPORT_LASTS: Duration = Duration::from_secs(3);
/// A node counts as quiet after this long without a report. Nodes report twice in this time, even if nothing changes.
const QUIET_AFTER: Duration = Duration::from_secs(1);

/// A replica's report on one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionProgress {
    pub partition: u32,
    /// The next offset that the replica will read, or `None` while the replica cannot serve queries.
    pub position: Option<Offset>,
    /// The partition's end, and the time at which the log gave that end, by the clock of the node that has the report.
    pub end: Option<(Offset, Instant)>,
    /// The revision of the partition's manifest that the replica knows.
    pub revision: u64,
    /// Whether retention has, or may have, removed records before this replica read them. This covers only offsets that
    /// are in no stored segment yet, which another replica may have read in time.
    pub has_lost: bool,
    /// Why the replica is not making progress, or an empty string.
    pub trouble: String,
    /// Whether `trouble` describes a failure, and not only a wait.
    pub is_failing: bool,
}

/// A replica's last report on one partition, with what follows from it at the present time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub node: NodeId,
    pub progress: PartitionProgress,
    /// How far the replica is behind the greatest end that any replica has seen. `None` means unknown, not zero.
    pub lag: Option<u64>,
    /// Whether the replica's node is overdue with its next report.
    pub is_quiet: bool,
}

/// The latest reports that this node has received, from every node.
#[derive(Default)]
pub struct Reports {
    by_node: BTreeMap<NodeId, NodeReports>,
}

/// The latest reports from one node.
struct NodeReports {
    heard_at: Instant,
    by_table: BTreeMap<TableId, Vec<PartitionProgress>>,
}

impl PartitionProgress {
    /// Returns the partition's end according to this report, or `None` if it has none or is too old.
    fn recent_end(&self, now: Instant) -> Option<Offset> {
        let (end, learned_at) = self.end?;
        if now.duration_since(learned_at) > REPORT_LASTS {
            return None;
        }
        // The replica may have read past the end since it learned that end.
        Some(end.max(self.position.unwrap_or(0)))
    }
}

impl ReplicaStatus {
    /// Returns how far the replica is behind the end that it has seen itself, or `None` if `lag` is unknown.
    ///
    /// Unlike `lag`, this does not grow between two of the replica's reports, when other replicas report later ends.
    pub fn own_lag(&self) -> Option<u64> {
        match (self.lag, self.progress.end, self.progress.position) {
            (Some(_), Some((end, _)), Some(position)) => Some(end.saturating_sub(position)),
            _ => None,
        }
    }
}

impl Reports {
    /// Records a message from `node`, which lists the partitions that the node holds of each of some tables.
    ///
    /// An empty list removes a table's report. For a table that the message does not name, the last report stands.
    pub fn hear(
        &mut self,
        node: NodeId,
        now: Instant,
        tables: impl IntoIterator<Item = (TableId, Vec<PartitionProgress>)>,
    ) {
        let reports =
            self.by_node.entry(node).or_insert_with(|| NodeReports { heard_at: now, by_table: BTreeMap::new() });
        reports.heard_at = now;
        for (table, partitions) in tables {
            if partitions.is_empty() {
                reports.by_table.remove(&table);
            } else {
                reports.by_table.insert(table, partitions);
            }
        }
    }

    /// Drops all the reports from `node`.
    pub fn forget(&mut self, node: NodeId) {
        self.by_node.remove(&node);
    }

    /// Returns when the last message from `node` came, or `None` if there are no reports from it.
    pub fn heard_at(&self, node: NodeId) -> Option<Instant> {
        self.by_node.get(&node).map(|reports| reports.heard_at)
    }

    /// Returns the status of every replica of a table's partitions, sorted by partition and then by node.
    pub fn statuses(&self, table: TableId, now: Instant) -> Vec<ReplicaStatus> {
        let mut statuses = Vec::new();
        for (node, reports) in &self.by_node {
            let Some(partitions) = reports.by_table.get(&table) else { continue };
            let is_quiet = now.duration_since(reports.heard_at) > QUIET_AFTER;
            statuses.extend(partitions.iter().map(|progress| ReplicaStatus {
                node: *node,
                progress: progress.clone(),
                lag: None,
                is_quiet,
            }));
        }
        statuses.sort_by_key(|status| status.progress.partition);
        for replicas in statuses.chunk_by_mut(|one, other| one.progress.partition == other.progress.partition) {
            fill_in_lags(replicas, now);
        }
        statuses
    }
}

/// Sets the lag of each of one partition's replicas. The lag stays unknown if a replica's own report is too old.
fn fill_in_lags(replicas: &mut [ReplicaStatus], now: Instant) {
    let Some(greatest_end) = replicas.iter().filter_map(|status| status.progress.recent_end(now)).max() else { return };
    for status in replicas {
        if status.progress.recent_end(now).is_some() {
            status.lag = status.progress.position.map(|position| greatest_end - position);
        }
    }
}

/// Returns the statuses of one partition's replicas. `statuses` must be sorted by partition.
pub(crate) fn statuses_of_partition(statuses: &[ReplicaStatus], partition: u32) -> &[ReplicaStatus] {
    let start = statuses.partition_point(|status| status.progress.partition < partition);
    let rest = &statuses[start..];
    let len = rest.partition_point(|status| status.progress.partition == partition);
    &rest[..len]
}

/// Returns a table's total lag if each of its `partitions` is read from its best replica. Returns `None` if some
/// partition has no replica with a known lag.
pub fn least_lag(statuses: &[ReplicaStatus], partitions: u32) -> Option<u64> {
    (0..partitions)
        .map(|partition| statuses_of_partition(statuses, partition).iter().filter_map(ReplicaStatus::own_lag).min())
        .sum()
}
