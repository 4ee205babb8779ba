//! Builds a replica's part of a table's status: how far each partition has read, what it lacks, and why.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use weirgate_api::text::count;
use weirgate_api::{Consumer, ConsumerKind, Error, Lag, LagStatus, Reason, Table, UnknownField};
use weirgate_log::{Freshness, Usage};
use weirgate_table::{PartitionSummary, Schema};

use super::condition::Condition;
use super::repair::Damage;
use super::{PartitionHandle, Replica};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::lag_entry;

/// A status waits at most this long for the log to say where the partitions end.
const ENDS_WAIT: Duration = Duration::from_secs(5);

/// Returns a sentence for each way in which records before a partition's position have not become proper rows.
///
/// Lost records are left out. Every kind of consumer can have those, so [`lag_entry::conclude`] describes them.
fn describe_gaps(table: &str, summary: &PartitionSummary) -> Vec<String> {
    let mut sentences = Vec::new();
    if summary.gaps.rejected > 0 {
        let rejected = count(summary.gaps.rejected, "record");
        sentences.push(format!("{rejected} did not fit; see `weirgate table rejects {table}`"));
    }
    if summary.gaps.skipped > 0 {
        let skipped = count(summary.gaps.skipped, "offset");
        sentences.push(format!("a seek skipped {skipped}"));
    }
    if summary.unmatched_rows > 0 {
        let unmatched = count(summary.unmatched_rows, "record");
        sentences.push(format!("no field of {unmatched} is a column; `weirgate table show {table}` names the fields"));
    }
    sentences
}

/// Returns a warning about the first of `unknown_fields` that differs from a column's name only in letter case.
fn describe_case_mismatch<'a>(schema: &Schema, mut unknown_fields: impl Iterator<Item = &'a String>) -> Option<String> {
    unknown_fields.find_map(|field| {
        if schema.columns.iter().any(|column| column.name == *field) {
            return None;
        }
        let column = schema.columns.iter().find(|column| column.name.eq_ignore_ascii_case(field))?;
        Some(format!("some records have the field {field}, which is not read into the column {}", column.name))
    })
}

/// Names a damaged file and says what the user can do, which depends on whether the log still has the file's records.
fn describe_damage(table: &str, partition: u32, damage: &Damage, usage: &Result<Usage>) -> String {
    let Damage { start, file, offsets } = damage;
    let log_has_the_records = usage.as_ref().is_ok_and(|usage| usage.bounds.start <= *start);
    let advice = if log_has_the_records {
        format!("read them again with `weirgate table seek {table} --partition {partition} --to {start}`")
    } else {
        format!("give them up with `weirgate table segments {table} --drop-damaged`")
    };
    let offsets = count(*offsets, "offset");
    format!("{file} is damaged, and {offsets} cannot be rebuilt as they were; restore it, or {advice}")
}

impl Replica {
    /// Returns the counts and the lag of these partitions. The fields that describe the table itself are left empty.
    pub(super) async fn status(&self, partitions: &[Arc<PartitionHandle>]) -> Table {
        let def = self.def();
        let indexes = Vec::from_iter(partitions.iter().map(|partition| partition.index));
        let summary = self.rows.summary(&indexes);
        let usages = self.ask_for_usages(&def, indexes).await;

        let mut lags = Vec::new();
        for ((partition, partition_summary), usage) in partitions.iter().zip(&summary.partitions).zip(usages) {
            lags.push(self.lag(partition, &def, partition_summary, usage));
        }
        if let Some(warning) = describe_case_mismatch(&self.rows.schema, summary.unknown_fields.keys()) {
            for lag in &mut lags {
                lag.reason = if lag.reason.is_empty() { warning.clone() } else { format!("{}; {warning}", lag.reason) };
            }
        }

        let unknown_fields = summary.unknown_fields.into_iter().map(|(name, records)| UnknownField { name, records });
        Table {
            rows: summary.rows,
            rejects: lags.iter().map(|lag| lag.rejected).sum(),
            skipped: lags.iter().map(|lag| lag.skipped).sum(),
            segments: summary.segments,
            bytes: summary.bytes,
            index_bytes: summary.index_bytes,
            unknown_fields: unknown_fields.collect(),
            partitions: lags,
            ..Table::default()
        }
    }

    /// Asks the log for the bounds of these partitions. If it does not answer in time, each partition gets an error.
    async fn ask_for_usages(&self, def: &TableDef, indexes: Vec<u32>) -> Vec<Result<Usage>> {
        let partition_count = indexes.len();
        let stream = def.stream_info();
        match timeout(ENDS_WAIT, self.context.log.usages(&stream, indexes, Freshness::Flowing)).await {
            Ok(usages) => usages,
            Err(_) => vec![
                Err(Error::new(Reason::Unavailable, "Kafka does not say where the partition ends"));
                partition_count
            ],
        }
    }

    /// Builds one partition's entry in the lag report.
    fn lag(
        &self,
        partition: &PartitionHandle,
        def: &TableDef,
        summary: &PartitionSummary,
        usage: Result<Usage>,
    ) -> Lag {
        let damage = self.known_damage(partition);
        let Condition { status, reason } = self.condition_for_lag(partition, def, summary, &usage, damage.as_ref());
        let mut reasons = Vec::new();
        if !reason.is_empty() {
            reasons.push(reason);
        }
        reasons.extend(describe_gaps(&def.name, summary));

        // The rows of a partition that has not loaded are behind its manifest. What is stored must not count as lost.
        let stored_until = partition.manifest().map_or(0, |manifest| manifest.position);
        let position = summary.position.max(stored_until);
        let consumer = Consumer { kind: ConsumerKind::Table.into(), name: def.name.clone(), position };
        let usage = usage.unwrap_or_default();
        let now = self.context.resources.clock.now();
        let lag = lag_entry::of_position(&def.stream, partition.index, consumer, usage);
        let lag = Lag {
            pace: partition.meter.lock().as_ref().and_then(|meter| meter.pace(now, (position, lag.end))),
            lost: summary.gaps.lost + lag.lost,
            rejected: summary.gaps.rejected,
            skipped: summary.gaps.skipped,
            damaged: damage.map_or(0, |damage| damage.offsets),
            ..lag
        };
        lag_entry::conclude(lag, status, reasons.join("; "), usage.uncommitted)
    }

    /// Returns a partition's condition as the lag report shows it. Damage overrides any other condition. A partition
    /// that is otherwise well is `Unknown` if the log has not answered, and `Unmatched` if no record matched a column.
    fn condition_for_lag(
        &self,
        partition: &PartitionHandle,
        def: &TableDef,
        summary: &PartitionSummary,
        usage: &Result<Usage>,
        damage: Option<&Damage>,
    ) -> Condition {
        let condition = self.condition(partition, def);
        if let Some(damage) = damage {
            return Condition::new(LagStatus::Stopped, describe_damage(&def.name, partition.index, damage, usage));
        }
        if condition.status != LagStatus::Ok {
            return condition;
        }
        if let Err(error) = usage {
            return Condition::new(LagStatus::Unknown, error.to_string());
        }
        let are_all_rows_unmatched = summary.unmatched_rows > 0 && summary.unmatched_rows >= summary.rows;
        if are_all_rows_unmatched {
            return Condition::new(LagStatus::Unmatched, condition.reason);
        }
        condition
    }
}
