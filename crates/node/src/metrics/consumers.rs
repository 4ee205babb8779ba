//! The metrics of streams, groups, tables and cursors, as sums. No label is a partition, a key or a cursor's id, since
//! there is no bound on the number of those.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::time::{Instant, timeout_at};
use weirgate_api::{Consumer, ConsumerKind, Cursor, Lag, LagStatus};
use weirgate_log::{Freshness, StreamInfo, Usage};
use weirgate_wording::Named;

use super::families::Families;
use crate::access::Caller;
use crate::error::Result;
use crate::lag::{ConsumerReport, Details, LagReporter};
use crate::lag_entry;
use crate::node_log::Backlog;

/// A scrape has at most so many streams and consumers together. Each has up to about twenty series.
const MAX_NAMES: usize = 2000;
/// A scrape takes at most this long. Prometheus waits ten seconds by default.
const TIME_LIMIT: Duration = Duration::from_secs(8);
const STREAMS_AT_ONCE: usize = 8;
/// A consumer's age is that of the oldest record in so many partitions, those with the most lag.
const PARTITIONS_DATED: usize = 8;

/// This is one name in a scrape, with its figures.
enum Subject {
    Stream { name: Arc<str>, usages: Vec<Usage> },
    Consumer { report: ConsumerReport, oldest_age_ms: u64 },
}

/// Adds the streams and their consumers to `families`, and returns true if that was all of them.
pub async fn describe(reporter: &LagReporter, families: &mut Families) -> bool {
    let deadline = Instant::now() + TIME_LIMIT;
    let Ok(Ok(mut streams)) = timeout_at(deadline, reporter.log.user_streams()).await else { return false };
    // On Kafka most topics may be other programs', and those come last.
    let tables = reporter.catalog.tables_where(|_| true);
    streams.sort_by_cached_key(|stream| {
        reporter.catalog.groups_of(stream.id).is_empty() && tables.iter().all(|def| *def.stream != *stream.name)
    });
    let of_each_stream = Vec::from_iter(streams.iter().map(|stream| subjects_of(reporter, stream).boxed()));
    let mut subjects = futures::stream::iter(of_each_stream).flatten_unordered(STREAMS_AT_ONCE);
    let mut is_complete = true;
    for _ in 0..=MAX_NAMES {
        match timeout_at(deadline, subjects.next()).await {
            Ok(Some(Ok(Subject::Stream { name, usages }))) => add_stream(families, &name, &usages),
            Ok(Some(Ok(Subject::Consumer { report, oldest_age_ms }))) => add_consumer(families, report, oldest_age_ms),
            Ok(Some(Err(_))) => is_complete = false,
            Ok(None) => return is_complete,
            Err(_) => break,
        }
    }
    false
}

/// Returns a stream's groups and tables, then its cursors as if they were one consumer, and last the stream itself.
fn subjects_of<'a>(reporter: &'a LagReporter, stream: &'a StreamInfo) -> impl Stream<Item = Result<Subject>> + 'a {
    async_stream::try_stream! {
        let partitions = 0..stream.layout.partitions;
        let mut has_consumers = false;
        for await report in reporter.groups_and_tables(stream, &Caller::Trusted) {
            has_consumers |= !matches!(report.details, Details::Orphan);
            yield with_age(reporter, stream, report).await;
        }
        let has_cursors = !reporter.cursors.page(stream, partitions.clone(), None, 1).await?.is_empty();
        let is_another_program_s = reporter.log.capabilities.has_other_clients && !has_consumers && !has_cursors;
        if is_another_program_s {
            return;
        }
        let earliest =
            if has_cursors { reporter.cursors.earliest_in_each_partition(stream).await? } else { Vec::new() };
        let usages = reporter.log.usages(stream, partitions.collect(), Freshness::Flowing).await;
        let usages = usages.into_iter().collect::<Result<Vec<_>>>()?;
        if has_cursors {
            let lags = earliest.iter().zip(&usages).filter_map(|(cursor, usage)| lag_of_cursor(stream, cursor, *usage));
            yield with_age(reporter, stream, ConsumerReport { lags: lags.collect(), details: Details::Unknown }).await;
        }
        yield Subject::Stream { name: stream.name.clone(), usages };
    }
}

/// Returns an entry, with no name, for a partition's earliest cursor, or `None` if the partition has no cursors.
fn lag_of_cursor(stream: &StreamInfo, cursor: &Cursor, usage: Usage) -> Option<Lag> {
    let position = cursor.offset.try_into().ok()?;
    let consumer = Consumer { kind: ConsumerKind::Cursor.into(), name: String::new(), position };
    let mut lag = lag_entry::of_position(&stream.name, cursor.partition, consumer, usage);
    lag.set_status(if lag.lost > 0 || position > lag.end { LagStatus::Stopped } else { LagStatus::Ok });
    Some(lag)
}

async fn with_age(reporter: &LagReporter, stream: &StreamInfo, report: ConsumerReport) -> Subject {
    let backlog = |lag: &Lag| Backlog {
        partition: lag.partition,
        position: lag.consumer.as_ref().map_or(0, |consumer| consumer.position),
        lag: lag.lag,
    };
    let backlogs = report.lags.iter().map(backlog).collect();
    let oldest_age_ms = reporter.log.oldest_age(stream, backlogs, PARTITIONS_DATED).await.unwrap_or(0);
    Subject::Consumer { report, oldest_age_ms }
}

fn add_stream(families: &mut Families, name: &str, usages: &[Usage]) {
    let mut set = |metric, help, figure: fn(&Usage) -> Option<u64>| {
        if let Some(sum) = usages.iter().map(figure).sum::<Option<u64>>() {
            families.set(metric, help, &[("stream", name)], sum as f64);
        }
    };
    set("stream_offsets_total", "Offsets ever written to the stream.", |usage| Some(usage.bounds.end + usage.unseen));
    set("stream_kept_offsets", "Offsets that the stream still has.", |usage| {
        Some(usage.bounds.end.saturating_sub(usage.bounds.start))
    });
    set("stream_size_bytes", "The stream's size on the embedded log.", |usage| usage.bytes);
}

fn add_consumer(families: &mut Families, ConsumerReport { lags, details }: ConsumerReport, oldest_age_ms: u64) {
    let Some(Lag { stream, consumer: Some(consumer), .. }) = lags.first() else { return };
    let labels = [("stream", &**stream), ("kind", consumer.kind().name()), ("name", &consumer.name)];
    for status in LagStatus::NAMES.iter().map(|(status, _)| *status).chain([LagStatus::Unknown]) {
        let count = lags.iter().filter(|lag| lag.status() == status).count();
        let labels = [&labels[..], &[("status", status.name())]].concat();
        families.set("consumer_partitions", "The consumer's partitions, by their status.", &labels, count as f64);
    }
    // An unknown lag is not zero.
    if !lags.iter().all(Lag::is_known) {
        return;
    }
    let age = oldest_age_ms as f64 / 1000.0;
    families.set("consumer_oldest_age_seconds", "The age of the consumer's oldest unfinished record.", &labels, age);
    let mut set = |metric, help, value: u64| families.set(metric, help, &labels, value as f64);
    let sum = |figure: fn(&Lag) -> u64| lags.iter().map(figure).sum();
    set("consumer_lag_offsets", "Offsets that the consumer has not finished.", sum(|lag| lag.lag));
    set(
        "consumer_finished_offsets_total",
        "Offsets that the consumer has finished or passed.",
        sum(|lag| lag.end.saturating_sub(lag.lag)),
    );
    set(
        "consumer_lost_offsets",
        "Offsets that the consumer lost: to retention, or in a table also to compaction or damage.",
        sum(|lag| lag.lost),
    );
    set("consumer_at_risk_offsets", "Unfinished offsets that retention will soon remove.", sum(|lag| lag.at_risk));
    match details {
        Details::Group(group) => {
            let progress = group.progress.unwrap_or_default();
            set("group_readers", "Readers that are connected.", group.readers.into());
            set("group_runnable_records", "Unfinished records that are not held or delayed.", progress.runnable);
            set("group_runnable_keys", "How many workers could be busy now. Scale on this.", progress.runnable_keys);
            set("group_running_records", "Records that readers hold.", progress.running);
            set("group_held_keys", "Keys that wait for an operator.", progress.held);
            set("group_delayed_keys", "Keys that wait for a retry.", progress.delayed);
            set("group_waiting_dead_letters", "Dead letters that have not been redriven.", progress.dead);
            set("group_dead_letters_total", "Dead letters ever written.", progress.dead_total);
        }
        Details::Table(table) => {
            set("table_rows", "Rows in the table.", table.rows);
            set("table_rejected_records", "Records that did not fit, and have not been dismissed.", table.rejects);
            set("table_skipped_offsets", "Offsets that a seek passed over.", table.skipped);
            set(
                "table_damaged_offsets",
                "Offsets whose files are damaged, and cannot be rebuilt.",
                sum(|lag| lag.damaged),
            );
            set("table_segments", "The table's stored segments.", table.segments);
            set("table_size_bytes", "The size of the table's stored files.", table.bytes);
        }
        Details::Orphan | Details::Unknown => {}
    }
}
