//! Streams, groups, tables and cursors, as sums. No label is a partition, a key or a cursor's id, which have no bound.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::time::{Instant, timeout_at};
use weirgate_api::{Consumer, ConsumerKind, Group, Lag, LagStatus, Table};
use weirgate_log::{Freshness, StreamInfo, Usage};
use weirgate_wording::Named;

use super::Families;
use crate::cluster::each;
use crate::cursors::questions::{CursorPage, OfCursor};
use crate::streams::AT_ONCE;
use crate::{Core, Result, lag};

/// Of streams and consumers together. Each has up to about twenty series.
const MAX_NAMES: usize = 2000;
/// Prometheus waits ten seconds by default.
const TIME: Duration = Duration::from_secs(8);
/// A consumer's age is that of the oldest record in so many partitions, those with the most lag.
const PARTITIONS_DATED: usize = 8;

enum Found {
    Stream(Arc<str>, Vec<Usage>),
    /// Its partitions, and what else is known of it.
    Consumer(Vec<Lag>, Option<Box<Group>>, Option<Box<Table>>),
}

/// False if some are left out.
pub async fn describe(core: &Arc<Core>, families: &mut Families) -> bool {
    let deadline = Instant::now() + TIME;
    let Ok(Ok(mut streams)) = timeout_at(deadline, core.user_streams()).await else { return false };
    // On Kafka most topics may be other programs', and those come last.
    let tables = core.catalog.tables_where(|_| true);
    streams.sort_by_cached_key(|stream| {
        core.catalog.groups_of(stream.id).is_empty() && tables.iter().all(|def| *def.stream != *stream.name)
    });
    let all = futures::stream::iter(streams).flat_map_unordered(AT_ONCE, |stream| find(core.clone(), stream).boxed());
    let (mut all, mut is_complete) = (pin!(all), true);
    for _ in 0..=MAX_NAMES {
        match timeout_at(deadline, all.next()).await {
            Ok(Some(Ok(found))) => add(families, found),
            Ok(Some(Err(_))) => is_complete = false,
            Ok(None) => return is_complete,
            Err(_) => break,
        }
    }
    false
}

fn find(core: Arc<Core>, stream: StreamInfo) -> impl Stream<Item = Result<Found>> {
    async_stream::try_stream! {
        let (partitions, mut has_consumers) = (0..stream.layout.partitions, false);
        for await (name, group) in core.groups_of(&stream) {
            let lags = match &group {
                Ok(group) => group.partitions.iter().map(|partition| lag::of_group(group, partition)).collect(),
                Err(error) => lag::of_unknown(&stream, ConsumerKind::Group, &name, LagStatus::Unknown, error),
            };
            has_consumers = true;
            yield Found::Consumer(dated(&core, &stream, lags).await, group.ok().map(Box::new), None);
        }
        let orphans = lag::of_orphans(&core, &stream);
        for lags in orphans.chunks(partitions.len()) {
            yield Found::Consumer(lags.to_vec(), None, None);
        }
        for await mut table in lag::of_tables(&core, core.catalog.tables_where(|def| *def.stream == *stream.name)) {
            let lags = dated(&core, &stream, std::mem::take(&mut table.partitions)).await;
            // Its counts would seem to fall.
            let table = lags.iter().all(Lag::is_known).then(|| table.into());
            has_consumers = true;
            yield Found::Consumer(lags, None, table);
        }
        let first = CursorPage { partitions: partitions.clone(), after: None, limit: 1 };
        let earliest = match core.cursor_page(&stream, first).await?.is_empty() {
            true if core.is_shared() && !has_consumers => return,
            true => Vec::new(),
            false => core.ask(&stream, OfCursor::Earliest, each(partitions.clone())).await?,
        };
        let usages = core.usages(&stream, partitions.collect(), Freshness::Flowing).await;
        let usages = usages.into_iter().collect::<Result<Vec<_>>>()?;
        let of_cursor = |cursor: &weirgate_api::Cursor| {
            let (kind, position) = (ConsumerKind::Cursor.into(), cursor.offset.try_into().ok()?);
            let (consumer, usage) = (Consumer { kind, name: String::new(), position }, *usages.get(cursor.partition as usize)?);
            let lag = lag::of_position(0, (&stream.name, cursor.partition), consumer, None, usage);
            let is_stopped = lag.lost > 0 || position > lag.end;
            Some(Lag { status: if is_stopped { LagStatus::Stopped } else { LagStatus::Ok }.into(), ..lag })
        };
        if !earliest.is_empty() {
            let lags = earliest.iter().filter_map(of_cursor).collect();
            yield Found::Consumer(dated(&core, &stream, lags).await, None, None);
        }
        yield Found::Stream(stream.name.clone(), usages);
    }
}

async fn dated(core: &Core, stream: &StreamInfo, mut lags: Vec<Lag>) -> Vec<Lag> {
    lags.sort_unstable_by_key(|lag| std::cmp::Reverse(lag.lag));
    for lag in lags.iter_mut().take(PARTITIONS_DATED).filter(|lag| lag.lag > 0) {
        let position = lag.consumer.as_ref().map_or(0, |consumer| consumer.position);
        lag.oldest_age_ms = core.age_at(&stream.partition(lag.partition), position).await;
    }
    lags
}

fn add(families: &mut Families, found: Found) {
    let (lags, group, table) = match found {
        Found::Consumer(lags, group, table) => (lags, group, table),
        Found::Stream(name, usages) => {
            let mut set = |metric, help, figure: fn(&Usage) -> Option<u64>| {
                let sum: Option<u64> = usages.iter().map(figure).sum();
                sum.inspect(|sum| families.set(metric, help, &[("stream", &name)], *sum as f64));
            };
            set("stream_offsets_total", "Offsets ever written.", |usage| Some(usage.bounds.end + usage.unseen));
            set("stream_kept_offsets", "Offsets that it still has.", |usage| {
                Some(usage.bounds.end.saturating_sub(usage.bounds.start))
            });
            return set("stream_size_bytes", "Its size on the embedded log.", |usage| usage.bytes);
        }
    };
    let Some(Lag { stream, consumer: Some(consumer), .. }) = lags.first() else { return };
    let labels = [("stream", &**stream), ("kind", consumer.kind().name()), ("name", &consumer.name)];
    for status in LagStatus::NAMES.iter().map(|(status, _)| *status).chain([LagStatus::Unknown]) {
        let (count, labels) = (
            lags.iter().filter(|lag| lag.status() == status).count(),
            [&labels[..], &[("status", status.name())]].concat(),
        );
        families.set("consumer_partitions", "Its partitions, by their status.", &labels, count as f64);
    }
    // An unknown lag is not zero.
    if !lags.iter().all(Lag::is_known) {
        return;
    }
    let age = lags.iter().filter_map(|lag| lag.oldest_age_ms).max().unwrap_or(0) as f64 / 1000.0;
    families.set("consumer_oldest_age_seconds", "The age of its oldest unfinished record.", &labels, age);
    let mut set = |metric, help, value: u64| families.set(metric, help, &labels, value as f64);
    let sum = |figure: fn(&Lag) -> u64| lags.iter().map(figure).sum();
    set("consumer_lag_offsets", "Offsets that it has not finished.", sum(|lag| lag.lag));
    set(
        "consumer_finished_offsets_total",
        "Offsets that it has finished or passed.",
        sum(|lag| lag.end.saturating_sub(lag.lag)),
    );
    set(
        "consumer_lost_offsets",
        "Offsets that it lost: to retention, or in a table also to compaction or damage.",
        sum(|lag| lag.lost),
    );
    set("consumer_at_risk_offsets", "Unfinished offsets that retention will soon remove.", sum(|lag| lag.at_risk));
    if let Some(group) = group {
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
    if let Some(table) = table {
        set("table_rows", "Its rows.", table.rows);
        set("table_rejected_records", "Records that did not fit, and have not been dismissed.", table.rejects);
        set("table_skipped_offsets", "Offsets that a seek passed over.", table.skipped);
        set("table_damaged_offsets", "Offsets whose files are damaged, and cannot be rebuilt.", sum(|lag| lag.damaged));
        set("table_segments", "Its stored segments.", table.segments);
        set("table_size_bytes", "The size of their files.", table.bytes);
    }
}
