//! Reports on a table, each partition's part of which comes from the replica that is most caught up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{ConsumerKind, Error, Lag, LagStatus, Segment, Table, UnknownField, text};
use weirgate_freshness::ReplicaStatus;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand};

use crate::catalog::TableDef;
use crate::{Core, Result};

/// A report waits this long to take in what was written just before it; and first, for the table to load.
pub const SETTLE_WAIT: Duration = Duration::from_secs(2);
const LOAD_WAIT: Duration = Duration::from_secs(600);
/// Long enough for a node to be found dead, and its partitions placed on others.
pub const PATIENCE: Duration = Duration::from_secs(15);

pub fn errand(task: Task, settle: Duration) -> ReplicaCommand {
    ReplicaCommand {
        task: task.into(),
        load_ms: text::millis(LOAD_WAIT),
        settle_ms: text::millis(settle),
        ..ReplicaCommand::default()
    }
}

fn unknown(def: &TableDef, partitions: impl IntoIterator<Item = u32>, error: &Error) -> Table {
    let lag = crate::lag::of_failure(&def.stream, ConsumerKind::Table, &def.name, LagStatus::Unknown, error);
    Table {
        partitions: partitions.into_iter().map(|partition| Lag { partition, ..lag.clone() }).collect(),
        ..Table::default()
    }
}

impl Core {
    /// Unless it fails for some partition.
    pub(super) async fn run_on_best(
        self: &Arc<Self>,
        def: &TableDef,
        errand: &ReplicaCommand,
    ) -> Result<Vec<CommandResult>> {
        self.errand_on_best(def, errand, PATIENCE).await?.into_iter().map(|(_, done)| done).collect()
    }

    pub(super) async fn table_status(self: &Arc<Self>, name: &str, settle: Duration) -> Result<Table> {
        let def = self.catalog.table(name)?;
        let table = Table {
            table: def.name.clone(),
            stream: def.stream.clone(),
            columns: def.schema()?.described(),
            upsert: def.is_upsert,
            primary_key: def.primary_key.clone(),
            version_column: def.version_column.clone().unwrap_or_default(),
            settings: Some(def.in_effect()),
            paused: def.paused,
            null_markers: def.null_markers(),
            notes: Vec::from_iter(super::creating::note_on_starts(&def)),
            ..Table::default()
        };
        let parts = self.run_on_best(&def, &errand(Task::Status, settle)).await?;
        Ok(self.sum_up(&def, table, parts.into_iter().filter_map(|done| done.status)))
    }

    /// Its counts and lag alone. On a shared log it waits for nothing, so that it asks for no ends while records flow.
    pub(crate) async fn table_at_a_glance(self: Arc<Self>, def: Arc<TableDef>) -> Table {
        let errand = errand(Task::Status, if self.is_shared() { Duration::ZERO } else { SETTLE_WAIT });
        let errand = ReplicaCommand { load_ms: text::millis(SETTLE_WAIT), ..errand };
        let parts = match self.errand_on_best(&def, &errand, Duration::ZERO).await {
            Err(error) => vec![unknown(&def, 0..def.partitions(), &error)],
            Ok(parts) => Vec::from_iter(parts.into_iter().map(|(ask, done)| {
                done.map_or_else(|error| unknown(&def, ask.partitions, &error), |done| done.status.unwrap_or_default())
            })),
        };
        self.sum_up(&def, Table { table: def.name.clone(), ..Table::default() }, parts)
    }

    fn sum_up(&self, def: &TableDef, mut table: Table, parts: impl IntoIterator<Item = Table>) -> Table {
        let mut unknown_fields = BTreeMap::<_, u64>::new();
        for part in parts {
            (table.rows, table.rejects) = (table.rows + part.rows, table.rejects + part.rejects);
            (table.segments, table.bytes) = (table.segments + part.segments, table.bytes + part.bytes);
            (table.skipped, table.index_bytes) = (table.skipped + part.skipped, table.index_bytes + part.index_bytes);
            part.unknown_fields
                .into_iter()
                .for_each(|field| *unknown_fields.entry(field.name).or_default() += field.records);
            table.partitions.extend(part.partitions);
        }
        table.unknown_fields =
            unknown_fields.into_iter().map(|(name, records)| UnknownField { name, records }).collect();
        let lags = &mut table.partitions;
        lags.sort_by_key(|lag| lag.partition);
        // A partition is not well while any of its replicas fails, though the best is well.
        for ReplicaStatus { node, progress: standing, .. } in
            self.sights(def.id).into_iter().filter(|sight| sight.progress.is_failing)
        {
            if let Ok(at) = lags.binary_search_by_key(&standing.partition, |lag| lag.partition)
                && lags[at].status() == LagStatus::Ok
            {
                lags[at].set_status(LagStatus::Retrying);
                lags[at].reason = format!("on node {}, {}", self.name_of(node), standing.trouble);
            }
        }
        table
    }

    pub(super) async fn segments_of(self: &Arc<Self>, name: &str) -> Result<Vec<Segment>> {
        let def = self.catalog.table(name)?;
        let best = self.run_on_best(&def, &errand(Task::Segments, SETTLE_WAIT)).await?;
        let mut segments: Vec<_> = best.into_iter().flat_map(|done| done.segments).collect();
        segments.sort_by_key(|segment| (segment.partition, segment.start));
        let others =
            self.errand_on_all(&def, &ReplicaCommand { load_ms: 0, ..errand(Task::Segments, Duration::ZERO) }).await;
        for other in others.into_iter().flat_map(|done| done.segments) {
            if let Ok(at) = segments
                .binary_search_by_key(&(other.partition, other.start), |segment| (segment.partition, segment.start))
                && let Segment { end, file, state, replicas, .. } = &mut segments[at]
                && (*end, &*file, *state) == (other.end, &other.file, other.state)
            {
                replicas.extend(other.replicas);
                replicas.sort_by(|one, other| one.node.cmp(&other.node));
                replicas.dedup_by(|one, other| one.node == other.node);
            }
        }
        Ok(segments)
    }
}
