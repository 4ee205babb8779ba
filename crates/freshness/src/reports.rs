//! What one node has heard of all replicas, its own included.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weirgate_ids::{NodeId, TableId};

/// A replica asks for an end that its reads have not brought for this long.
pub const END_DUE: Duration = Duration::from_secs(1);
/// A report is as old as the log's reply that gave its end, and says nothing of the lag after this long.
pub const REPORT_LASTS: Duration = Duration::from_secs(3);
/// Nodes speak twice in this time, even with nothing to say.
const QUIET_AFTER: Duration = Duration::from_secs(1);

/// A replica's report on one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionProgress {
    pub partition: u32,
    /// `None` while it cannot serve.
    pub position: Option<u64>,
    /// With the time, by the listener's clock, at which the log gave it.
    pub end: Option<(u64, Instant)>,
    /// Of its list of segments.
    pub revision: u64,
    /// Retention took, or may have taken, records that are not stored yet and that another replica may have.
    pub has_lost: bool,
    pub trouble: String,
    /// Its trouble is a fault, and not only a wait.
    pub is_failing: bool,
}

/// A report as it counts now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub node: NodeId,
    pub progress: PartitionProgress,
    /// Behind the greatest end that any replica has seen. `None` if it is not known, which is not zero.
    pub lag: Option<u64>,
    /// Its node has missed a turn to speak.
    pub is_quiet: bool,
}

#[derive(Default)]
pub struct Reports(BTreeMap<NodeId, Heard>);

struct Heard {
    at: Instant,
    by_table: BTreeMap<TableId, Vec<PartitionProgress>>,
}

impl ReplicaStatus {
    /// Behind the end that it has seen itself. Unlike `lag`, this does not grow between two reports.
    pub fn own_lag(&self) -> Option<u64> {
        self.lag.and(Some(self.progress.end?.0.saturating_sub(self.progress.position?)))
    }
}

impl Reports {
    /// Of tables that are not named, its last report stands.
    pub fn hear(
        &mut self,
        node: NodeId,
        now: Instant,
        tables: impl IntoIterator<Item = (TableId, Vec<PartitionProgress>)>,
    ) {
        let heard = self.0.entry(node).or_insert_with(|| Heard { at: now, by_table: BTreeMap::new() });
        heard.at = now;
        for (table, partitions) in tables {
            _ = if partitions.is_empty() {
                heard.by_table.remove(&table)
            } else {
                heard.by_table.insert(table, partitions)
            };
        }
    }

    pub fn forget(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    pub fn heard_at(&self, node: NodeId) -> Option<Instant> {
        self.0.get(&node).map(|heard| heard.at)
    }

    /// By partition.
    pub fn statuses(&self, table: TableId, now: Instant) -> Vec<ReplicaStatus> {
        let mut statuses = Vec::new();
        for (node, heard) in &self.0 {
            let is_quiet = now.duration_since(heard.at) > QUIET_AFTER;
            let status = |progress: &PartitionProgress| ReplicaStatus {
                node: *node,
                progress: progress.clone(),
                lag: None,
                is_quiet,
            };
            statuses.extend(heard.by_table.get(&table).into_iter().flatten().map(status));
        }
        statuses.sort_by_key(|status| status.progress.partition);
        let end_of = |status: &ReplicaStatus| {
            let (end, _) = status.progress.end.filter(|(_, time)| now.duration_since(*time) <= REPORT_LASTS)?;
            Some(end.max(status.progress.position.unwrap_or(0)))
        };
        for rivals in statuses.chunk_by_mut(|one, other| one.progress.partition == other.progress.partition) {
            let greatest = rivals.iter().filter_map(end_of).max();
            for status in rivals {
                status.lag =
                    end_of(status).and(greatest).zip(status.progress.position).map(|(end, position)| end - position);
            }
        }
        statuses
    }
}

/// Those of one partition.
pub(crate) fn of_partition(statuses: &[ReplicaStatus], partition: u32) -> &[ReplicaStatus] {
    let rest = &statuses[statuses.partition_point(|status| status.progress.partition < partition)..];
    &rest[..rest.partition_point(|status| status.progress.partition == partition)]
}

/// How far behind a table is, with each partition on its best replica. `None` if that is not known of some.
pub fn least_lag(statuses: &[ReplicaStatus], partitions: u32) -> Option<u64> {
    (0..partitions)
        .map(|partition| of_partition(statuses, partition).iter().filter_map(ReplicaStatus::own_lag).min())
        .sum()
}
