//! Builds the JSON that describes streams, groups and tables to scripts. Each function is named after the API message
//! that it converts.
//!
//! Scripts depend on this JSON, so fields may be added, but none may be renamed or removed.

use serde_json::{Value, json};
use weirgate_api::json::{BytesAs, write_bytes};
use weirgate_api::text::time;
use weirgate_api::{
    Alias, Column, Consumer, Cursor, Freshness, Group, Lag, Node, OffsetRange, Replica, Seek, Segment, Stream, Table,
    Truncation,
};

use crate::Named;

/// Converts bytes as in a record's JSON: to a string if they are UTF-8, and otherwise to `{"base64":"..."}`.
fn bytes_to_json(bytes: Option<&[u8]>) -> Value {
    let mut text = Vec::new();
    write_bytes(&mut text, bytes, BytesAs::Auto);
    serde_json::from_slice(&text).unwrap_or_default()
}

/// Returns `None`, which becomes `null`, for an empty string. The API leaves a string empty when it has no value.
fn unless_empty(text: &str) -> Option<&str> {
    if text.is_empty() { None } else { Some(text) }
}

fn round_to_hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

pub fn stream(stream: &Stream) -> Value {
    let partitions = stream.partitions.iter().map(|partition| {
        let mut fields = json!({
            "partition": partition.partition,
            "start": partition.start,
            "end": partition.end,
            "bytes": partition.bytes,
        });
        if let Some(holder) = &partition.held_by {
            fields["held_by"] = consumer(holder);
        }
        if let Some(error) = unless_empty(&partition.error) {
            fields["error"] = error.into();
        }
        fields
    });
    let settings = stream.settings.unwrap_or_default();
    json!({
        "stream": stream.stream,
        "id": stream.id,
        "file_size": settings.file_size,
        "retention": settings.retention().name(),
        "max_age_ms": settings.max_age_ms,
        "max_size": settings.max_size,
        "partitions": partitions.collect::<Value>(),
    })
}

fn consumer(consumer: &Consumer) -> Value {
    json!({"kind": consumer.kind().name(), "name": consumer.name, "position": consumer.position})
}

pub fn truncation(truncation: &Truncation) -> Value {
    json!({
        "partition": truncation.partition,
        "start": truncation.start,
        "removed": truncation.removed,
        "held_by": truncation.held_by.as_ref().map(consumer),
    })
}

pub fn cursor(cursor: &Cursor) -> Value {
    let mut fields = json!({"id": cursor.id, "partition": cursor.partition, "offset": cursor.offset});
    if cursor.ttl_ms.is_some() {
        fields["ttl_ms"] = cursor.ttl_ms.into();
        fields["expires_in_ms"] = cursor.expires_in_ms.into();
    }
    fields
}

/// Describes a node. `cluster_level` is the feature level of its whole cluster.
pub fn node(node: &Node, cluster_level: u32) -> Value {
    json!({
        "node": node.node,
        "address": node.address,
        "shards": node.shards.len(),
        "alive": node.alive,
        "joining": node.joining,
        "has_store": node.has_store,
        "owns": node.shards,
        "feature_level": node.feature_level,
        "cluster_feature_level": cluster_level,
    })
}

/// Describes how far one consumer is behind in one partition. A number that is not known is `null`.
pub fn lag(lag: &Lag) -> Value {
    let consumer = lag.consumer.clone().unwrap_or_default();
    json!({
        "stream": lag.stream,
        "partition": lag.partition,
        "kind": consumer.kind().name(),
        "name": consumer.name,
        "position": lag.position(),
        "end": lag.is_known().then_some(lag.end),
        "lag": lag.is_known().then_some(lag.lag),
        "status": lag.status().name(),
        "reason": unless_empty(&lag.reason),
        "oldest_age_ms": lag.oldest_age_ms,
        "rate": lag.pace.map(|pace| round_to_hundredths(pace.rate)),
        "catch_up_ms": lag.pace.and_then(|pace| pace.catch_up_ms),
        "lost": lag.lost,
        "at_risk": lag.at_risk,
        "rejected": lag.rejected,
        "skipped": lag.skipped,
        "damaged": lag.damaged,
    })
}

pub fn group(group: &Group) -> Value {
    let progress = group.progress.unwrap_or_default();
    let settings = group.settings.clone().unwrap_or_default();
    let top_keys = group.top_keys.iter().map(|key| {
        json!({
            "key": bytes_to_json(key.key.as_deref()),
            "key_text": key.key_text,
            "partition": key.partition,
            "offset": key.offset,
            "state": key.state().name(),
            "waiting": key.waiting,
            "attempt": key.attempt,
            "error": unless_empty(&key.error),
            "retry_in_ms": key.retry_in_ms,
        })
    });
    let partitions = group.partitions.iter().map(|partition| {
        json!({
            "partition": partition.partition,
            "floor": partition.floor,
            "end": partition.end,
            "lag": partition.progress.unwrap_or_default().lag,
            "uncommitted": partition.uncommitted,
            "condition": partition.condition().name(),
            "reason": unless_empty(&partition.reason),
            "mirror_error": unless_empty(&partition.mirror_error),
        })
    });
    json!({
        "stream": group.stream,
        "group": group.group,
        "lag": progress.lag,
        "runnable": progress.runnable,
        "runnable_keys": progress.runnable_keys,
        "running": progress.running,
        "delayed": progress.delayed,
        "held": progress.held,
        "dead": progress.dead,
        "redriven": progress.redriven,
        "lost": progress.lost,
        "at_risk": progress.at_risk,
        "dropped": progress.dropped,
        "readers": group.readers,
        "paused": group.paused,
        "oldest_age_ms": group.oldest_age_ms.unwrap_or(0),
        "last_error": unless_empty(&group.last_error),
        "top_keys": top_keys.collect::<Value>(),
        "partitions": partitions.collect::<Value>(),
        "settings": {
            "order": settings.order().name(),
            "attempts": settings.attempts.filter(|attempts| *attempts > 0),
            "backoff_ms": settings.backoff_ms,
            "lease_ms": settings.lease_ms,
            "on_failure": settings.on_failure().name(),
            "dead_letter": settings.dead_letter,
            "on_loss": settings.on_loss().name(),
            "partition_in_flight": settings.partition_in_flight,
            "kafka_group": settings.kafka_group,
        },
    })
}

pub fn seek(seek: &Seek) -> Value {
    json!({
        "partition": seek.partition,
        "from": seek.from,
        "to": seek.to,
        "skipped": seek.skipped,
        "repeated": seek.repeated,
    })
}

/// Describes a table's seek in one partition. `unskipped` lists, for all partitions, the offsets that an earlier seek
/// skipped and that this one goes back to read.
pub fn table_seek(moved: &Seek, unskipped: &[OffsetRange]) -> Value {
    let in_this_partition = unskipped.iter().filter(|range| range.partition == moved.partition);
    let mut fields = seek(moved);
    fields["unskipped"] = in_this_partition.map(|range| json!({"start": range.start, "end": range.end})).collect();
    fields
}

pub fn columns(columns: &[Column]) -> Value {
    columns.iter().map(|column| json!({"name": column.name, "type": column.r#type})).collect()
}

pub fn table(table: &Table) -> Value {
    let settings = table.settings.clone().unwrap_or_default();
    let unknown_fields = table.unknown_fields.iter().map(|field| (field.name.clone(), Value::from(field.records)));
    // The table's lag is known only if the lag of every partition is.
    let total_lag: Option<u64> =
        table.partitions.iter().map(|partition| partition.is_known().then_some(partition.lag)).sum();
    json!({
        "table": table.table,
        "stream": table.stream,
        "columns": columns(&table.columns),
        "upsert": table.upsert,
        "primary_key": table.primary_key,
        "version_column": unless_empty(&table.version_column),
        "envelope": table.envelope().name(),
        "schema": unless_empty(&table.schema_file),
        "paused": table.paused,
        "rows": table.rows,
        "rejects": table.rejects,
        "lag": total_lag,
        "lost": table.partitions.iter().map(|partition| partition.lost).sum::<u64>(),
        "skipped": table.skipped,
        "damaged": table.partitions.iter().map(|partition| partition.damaged).sum::<u64>(),
        "segments": table.segments,
        "bytes": table.bytes,
        "index_bytes": table.index_bytes,
        "unknown_fields": Value::Object(unknown_fields.collect()),
        "notes": table.notes,
        "partitions": table.partitions.iter().map(lag).collect::<Value>(),
        "settings": {
            "segment_rows": settings.segment_rows,
            "segment_bytes": settings.segment_bytes,
            "segment_age_ms": settings.segment_age_ms,
            "max_age_ms": settings.max_age_ms,
            "staleness": settings.staleness,
            "replicas": settings.replicas,
            "on_loss": settings.on_loss().name(),
            "on_reject": settings.on_reject().name(),
            "evolve": settings.evolve(),
            "null": (!table.null_markers.is_empty()).then_some(&table.null_markers),
        },
    })
}

pub fn segment(segment: &Segment) -> Value {
    json!({
        "partition": segment.partition,
        "start": segment.start,
        "end": segment.end,
        "state": segment.state().name(),
        "rows": segment.rows,
        "rejects": segment.rejects,
        "lost": segment.lost,
        "file": unless_empty(&segment.file),
        "bytes": segment.bytes,
        "replicas": Value::from_iter(segment.replicas.iter().map(|copy| (&*copy.node, copy.source().name()))),
    })
}

pub fn replica(replica: &Replica) -> Value {
    json!({
        "partition": replica.partition,
        "node": replica.node,
        "state": replica.state().name(),
        "position": replica.position,
        "lag": replica.lag,
        "report_age_ms": replica.report_age_ms,
        "reason": unless_empty(&replica.reason),
    })
}

pub fn alias(alias: &Alias) -> Value {
    let tables = Value::from_iter(alias.targets.iter().map(|target| (&*target.table, target.percent())));
    json!({"alias": alias.name, "tables": tables})
}

/// Appends the JSON of an answer's freshness to `out`. It is serialized directly, with no [`Value`] in between, because
/// every lookup needs it.
pub fn write_freshness(out: &mut Vec<u8>, freshness: &Freshness) {
    #[derive(serde::Serialize)]
    struct Fields<'a> {
        mark: &'a str,
        staleness_ms: Option<u64>,
        lag: Option<u64>,
        complete_as_of: Option<String>,
        newest_record: Option<String>,
        table: String,
        nodes: &'a [String],
        uncommitted: u64,
        missing: u64,
        rejected: u64,
        complete: Option<bool>,
    }
    let fields = Fields {
        mark: &freshness.mark,
        staleness_ms: freshness.staleness_ms,
        lag: freshness.lag,
        complete_as_of: freshness.complete_as_of.and_then(time),
        newest_record: freshness.newest_record.and_then(time),
        table: freshness.tables.join(","),
        nodes: &freshness.nodes,
        uncommitted: freshness.uncommitted,
        missing: freshness.missing,
        rejected: freshness.rejected,
        complete: freshness.complete,
    };
    serde_json::to_writer(out, &fields).expect("writing to memory cannot fail");
}
