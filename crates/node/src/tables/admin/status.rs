//! Reports on a table. Each partition's part comes from the replica that is most caught up.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use weirgate_api::{
    ConsumerKind, Error, Lag, LagStatus, ListReplicasResponse, ListSegmentsResponse, ListTablesResponse, Reason,
    Replica, ReplicaState, Segment, Table, TableName, UnknownField, text,
};
use weirgate_freshness::ReplicaStatus;
use weirgate_ids::Offset;
use weirgate_peers::ReplicaCommand;
use weirgate_peers::replica_command::Task;
use weirgate_table::notes_on_letter_case;

use super::Tables;
use super::create::note_on_starts;
use crate::access::{Caller, Operation};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::lag_entry;
use crate::tables::placement::Hosts;
use crate::tables::router::{SETTLE_WAIT, command, command_without_loading};
use crate::tables::store::no_store;

const MAX_LETTER_CASE_NOTES: usize = 20;

const REPORT_EXPIRED: &str = "its last report has expired: its node is frozen, or cut off from Kafka or from this one";
const NO_REPORT: &str = "its node has made no report to this one";

/// Returns the part of a table's status for partitions whose replica could not be asked.
fn unknown_part(def: &TableDef, partitions: impl IntoIterator<Item = u32>, error: &Error) -> Table {
    let lag = lag_entry::of_failure(&def.stream, ConsumerKind::Table, &def.name, LagStatus::Unknown, error);
    Table { partitions: lag_entry::in_each(partitions, lag), ..Table::default() }
}

/// Adds up the parts of a table's status that its replicas have given.
fn sum_up(mut table: Table, parts: impl IntoIterator<Item = Table>) -> Table {
    let mut unknown_fields = BTreeMap::<String, u64>::new();
    for part in parts {
        table.rows += part.rows;
        table.rejects += part.rejects;
        table.skipped += part.skipped;
        table.segments += part.segments;
        table.bytes += part.bytes;
        table.index_bytes += part.index_bytes;
        table.partitions.extend(part.partitions);
        for field in part.unknown_fields {
            *unknown_fields.entry(field.name).or_default() += field.records;
        }
    }
    table.unknown_fields = unknown_fields.into_iter().map(|(name, records)| UnknownField { name, records }).collect();
    table.partitions.sort_by_key(|lag| lag.partition);
    table
}

impl Tables {
    pub async fn get(&self, caller: &Caller, name: TableName) -> Result<Table> {
        caller.authorize(Operation::GetTable, &name)?;
        self.status(&name.table, SETTLE_WAIT).await
    }

    pub async fn list(&self, caller: &Caller) -> Result<ListTablesResponse> {
        caller.check_operation(Operation::ListTables)?;
        let defs = self.catalog.tables_where(|def| caller.check_table(&def.name).is_ok());
        let mut tables = Vec::new();
        for status in join_all(defs.iter().map(|def| self.status(&def.name, SETTLE_WAIT))).await {
            match status {
                // It has just been deleted.
                Err(error) if error.reason() == Reason::NoSuchTable => {}
                status => tables.push(status?),
            }
        }
        Ok(ListTablesResponse { tables })
    }

    /// Describes a table. Its replicas first get up to `settle` to read what has been written.
    pub(super) async fn status(&self, name: &str, settle: Duration) -> Result<Table> {
        let def = self.catalog.table(name)?;
        let given_schema = def.decoding.as_ref().and_then(|decoding| decoding.chosen.schema_files.first());
        let schema = def.schema()?;
        let mut notes = Vec::from_iter(note_on_starts(&def));
        if def.settings.evolve() {
            notes.extend(notes_on_letter_case(&schema.columns).into_iter().take(MAX_LETTER_CASE_NOTES));
        }
        let table = Table {
            table: def.name.clone(),
            stream: def.stream.clone(),
            columns: schema.described(),
            upsert: def.is_upsert,
            primary_key: def.primary_key.clone(),
            version_column: def.version_column.clone().unwrap_or_default(),
            settings: Some(def.in_effect()),
            paused: def.paused,
            null_markers: def.null_markers(),
            envelope: def.envelope().into(),
            schema_file: given_schema.map(|file| file.name.clone()).unwrap_or_default(),
            notes,
            ..Table::default()
        };
        let results = self.router.run_on_best(&def, &command(Task::Status, settle)).await?;
        let mut table = sum_up(table, results.into_iter().filter_map(|result| result.status));
        self.note_failing_replicas(&def, &mut table.partitions);
        Ok(table)
    }

    /// Returns only a table's counts and lag, and never fails. A partition that cannot be asked has an unknown lag.
    pub async fn at_a_glance(&self, def: &TableDef) -> Table {
        // To settle, a replica asks the log for its ends. On a remote log that would slow down the records that flow.
        let settle = if self.log.capabilities.is_remote { Duration::ZERO } else { SETTLE_WAIT };
        let glance = ReplicaCommand { load_ms: text::millis(SETTLE_WAIT), ..command(Task::Status, settle) };
        let mut parts = Vec::new();
        match self.router.try_on_best(def, &glance, Duration::ZERO).await {
            Err(error) => parts.push(unknown_part(def, 0..def.partitions(), &error)),
            Ok(replies) => parts.extend(replies.into_iter().map(|reply| match reply.result {
                Ok(result) => result.status.unwrap_or_default(),
                Err(error) => unknown_part(def, reply.partitions, &error),
            })),
        }
        let mut table = sum_up(Table { table: def.name.clone(), ..Table::default() }, parts);
        self.note_failing_replicas(def, &mut table.partitions);
        table
    }

    /// Marks a partition as retrying while any of its replicas fails, even if the best one is well.
    fn note_failing_replicas(&self, def: &TableDef, lags: &mut [Lag]) {
        for ReplicaStatus { node, progress, .. } in self.router.reports.statuses(def.id()) {
            if progress.is_failing
                && let Ok(index) = lags.binary_search_by_key(&progress.partition, |lag| lag.partition)
                && lags[index].status() == LagStatus::Ok
            {
                lags[index].set_status(LagStatus::Retrying);
                lags[index].reason = format!("on node {}, {}", self.cluster.name_of(node), progress.trouble);
            }
        }
    }

    pub async fn list_segments(&self, caller: &Caller, name: TableName) -> Result<ListSegmentsResponse> {
        caller.authorize(Operation::ListSegments, &name)?;
        let def = self.catalog.table(&name.table)?;
        let mut segments = self.segments(&def).await?;
        // Each replica says where its own copy of a segment came from.
        let of_all_replicas = self.router.send_to_all(&def, &command_without_loading(Task::Segments)).await;
        for copy in of_all_replicas.into_iter().flat_map(|result| result.segments) {
            let Ok(index) = segments.binary_search_by_key(&segment_key(&copy), segment_key) else { continue };
            let segment = &mut segments[index];
            if segment.end == copy.end && segment.file == copy.file && segment.state == copy.state {
                segment.replicas.extend(copy.replicas);
                segment.replicas.sort_by(|one, other| one.node.cmp(&other.node));
                segment.replicas.dedup_by(|one, other| one.node == other.node);
            }
        }
        Ok(ListSegmentsResponse { segments })
    }

    /// Returns a table's segments as its most caught-up replicas have them, in order of partition and offset.
    pub(super) async fn segments(&self, def: &TableDef) -> Result<Vec<Segment>> {
        let results = self.router.run_on_best(def, &command(Task::Segments, SETTLE_WAIT)).await?;
        let mut segments: Vec<_> = results.into_iter().flat_map(|result| result.segments).collect();
        segments.sort_by_key(segment_key);
        Ok(segments)
    }

    /// Lists the replicas that have reported, and those that are placed on a node and have not.
    pub async fn list_replicas(&self, caller: &Caller, name: TableName) -> Result<ListReplicasResponse> {
        caller.authorize(Operation::ListReplicas, &name)?;
        let def = self.catalog.table(&name.table)?;
        let roster = self.catalog.roster();
        let hosts = Hosts::of(&self.cluster, &roster);
        let mut statuses = self.router.replicas.statuses_even_if_alone(&def).await.into_iter().peekable();
        if hosts.ids().next().is_none() && statuses.peek().is_none() {
            return Err(no_store());
        }
        let mut replicas = Vec::new();
        for partition in 0..def.partitions() {
            let mut unreported = hosts.for_partition(&def, partition);
            while let Some(status) = statuses.next_if(|status| status.progress.partition == partition) {
                let is_placed = unreported.contains(&status.node);
                unreported.retain(|node| *node != status.node);
                replicas.push(self.describe_replica(status, is_placed));
            }
            for node in unreported {
                let node = self.cluster.name_of(node);
                let state = ReplicaState::Unknown.into();
                replicas.push(Replica { partition, node, state, reason: NO_REPORT.into(), ..Replica::default() });
            }
        }
        replicas.sort_by(|one, other| (one.partition, &one.node).cmp(&(other.partition, &other.node)));
        Ok(ListReplicasResponse { replicas })
    }

    fn describe_replica(&self, ReplicaStatus { node, progress, lag, .. }: ReplicaStatus, is_placed: bool) -> Replica {
        let state = if progress.position.is_none() {
            ReplicaState::Loading
        } else if lag.is_none() {
            ReplicaState::Unknown
        } else if is_placed {
            ReplicaState::Serving
        } else {
            ReplicaState::Leaving
        };
        let is_unexplained = state == ReplicaState::Unknown && progress.trouble.is_empty();
        Replica {
            partition: progress.partition,
            node: self.cluster.name_of(node),
            state: state.into(),
            position: progress.position,
            lag,
            report_age_ms: progress.end.map(|(_, time)| text::millis(time.elapsed())),
            reason: if is_unexplained { REPORT_EXPIRED.into() } else { progress.trouble },
        }
    }
}

fn segment_key(segment: &Segment) -> (u32, Offset) {
    (segment.partition, segment.start)
}
