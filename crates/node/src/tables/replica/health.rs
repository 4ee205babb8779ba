//! A replica's report on its partitions: how far each is, what it lacks, and why.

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

const ENDS_WAIT: Duration = Duration::from_secs(5);

/// Says what a partition lacks of the records that it has passed, but for losses, which every kind of consumer can have.
fn describe_gaps(table: &str, PartitionSummary { gaps, unmatched_rows, .. }: &PartitionSummary) -> Vec<String> {
    let (rejected, skipped) = (count(gaps.rejected, "record"), count(gaps.skipped, "offset"));
    let unmatched = count(*unmatched_rows, "record");
    let sentences = [
        (gaps.rejected, format!("{rejected} did not fit; see `weirgate table rejects {table}`")),
        (gaps.skipped, format!("a seek skipped {skipped}")),
        (
            *unmatched_rows,
            format!("no field of {unmatched} is a column; `weirgate table show {table}` names the fields"),
        ),
    ];
    sentences.into_iter().filter(|(number, _)| *number > 0).map(|(_, sentence)| sentence).collect()
}

/// Names a field that is no column only because of its letter case.
fn describe_missed_field<'a>(schema: &Schema, mut unknown: impl Iterator<Item = &'a String>) -> Option<String> {
    unknown.find_map(|field| {
        let is_column = |name: &str| schema.columns.iter().any(|column| column.name == name);
        let column =
            schema.columns.iter().find(|column| column.name.eq_ignore_ascii_case(field) && !is_column(field))?;
        Some(format!("some records have the field {field}, which is not read into the column {}", column.name))
    })
}

fn describe_damage(table: &str, partition: u32, damage: &Damage, usage: &Result<Usage>) -> String {
    let Damage { start, file, offsets } = damage;
    let advice = match usage {
        Ok(usage) if usage.bounds.start <= *start => {
            format!("read them again with `weirgate table seek {table} --partition {partition} --to {start}`")
        }
        _ => format!("give them up with `weirgate table segments {table} --drop-damaged`"),
    };
    format!(
        "{file} is damaged, and {} cannot be rebuilt as they were; restore it, or {advice}",
        count(*offsets, "offset")
    )
}

impl Replica {
    pub(super) async fn status(&self, partitions: &[Arc<PartitionHandle>]) -> Table {
        let def = self.def();
        let indexes = Vec::from_iter(partitions.iter().map(|partition| partition.index));
        let summary = self.rows.summary(&indexes);
        let silence =
            || vec![Err(Error::new(Reason::Unavailable, "Kafka does not say where it ends")); partitions.len()];
        let usages = timeout(ENDS_WAIT, self.context.log.usages(&def.stream_info(), indexes, Freshness::Flowing)).await;
        let places = partitions.iter().zip(&summary.partitions).zip(usages.unwrap_or_else(|_| silence()));
        let mut lags = Vec::from_iter(places.map(|((partition, own), usage)| self.lag(partition, &def, own, usage)));
        if let Some(missed) = describe_missed_field(&self.rows.schema, summary.unknown_fields.keys()) {
            for lag in &mut lags {
                lag.reason = if lag.reason.is_empty() { missed.clone() } else { format!("{}; {missed}", lag.reason) };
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

    fn lag(
        &self,
        partition: &PartitionHandle,
        def: &TableDef,
        summary: &PartitionSummary,
        usage: Result<Usage>,
    ) -> Lag {
        let damage = self.known_damage(partition);
        let is_unmatched = summary.unmatched_rows > 0 && summary.unmatched_rows >= summary.rows;
        let Condition { status, reason } = match (self.condition(partition, def), &usage, &damage) {
            (.., Some(damage)) => {
                Condition::new(LagStatus::Stopped, describe_damage(&def.name, partition.index, damage, &usage))
            }
            (Condition { status: LagStatus::Ok, .. }, Err(error), _) => {
                Condition::new(LagStatus::Unknown, error.to_string())
            }
            (Condition { status: LagStatus::Ok, reason }, ..) if is_unmatched => {
                Condition::new(LagStatus::Unmatched, reason)
            }
            (condition, ..) => condition,
        };
        let reasons =
            Some(reason).filter(|reason| !reason.is_empty()).into_iter().chain(describe_gaps(&def.name, summary));
        // One that has not loaded has lost nothing of what is stored.
        let position = summary.position.max(partition.manifest().map_or(0, |manifest| manifest.position));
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
        lag_entry::conclude(lag, status, Vec::from_iter(reasons).join("; "), usage.uncommitted)
    }
}
