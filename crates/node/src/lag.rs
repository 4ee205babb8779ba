//! One report for every kind of consumer: how far behind it is in each partition, and why.

use std::sync::Arc;

use foldhash::HashMap;
use futures::{Stream, StreamExt};
use weirgate_api::text::{self, count};
use weirgate_api::{Condition, Consumer, ConsumerKind, Error, GetLagResponse, Group, GroupPartition, Lag, LagStatus};
use weirgate_dispatch::Millis;
use weirgate_log::{Freshness, StreamInfo, Usage};

use crate::access::Caller;
use crate::catalog::TableDef;
use crate::cursors::PAGE;
use crate::cursors::questions::CursorPage;
use crate::error::replaced;
use crate::shard::{Cursor, Meter};
use crate::{Core, Result};

/// A cursor that is behind, and has not been set for this long, is taken to have no reader.
const CURSOR_QUIET: Millis = 10_000;
/// Each age costs a read.
const PLACES_DATED: usize = 4096;
const LINES_IN_A_RESPONSE: usize = 1000;
const TABLES_AT_ONCE: usize = 16;

pub async fn report(
    core: Arc<Core>,
    stream: &str,
    caller: Caller,
) -> Result<impl Stream<Item = Result<GetLagResponse>> + use<>> {
    let mut streams = core.streams_named(stream, &Caller::Trusted).await?;
    let tables = core.catalog.tables_where(|def| caller.check_table(&def.name).is_ok());
    streams.retain(|stream| {
        caller.check_stream(&stream.name).is_ok() || tables.iter().any(|def| *def.stream == *stream.name)
    });
    Ok(async_stream::try_stream! {
        let mut ages = Ages { core: &core, known: HashMap::default() };
        for stream in &streams {
            let has_right = caller.check_stream(&stream.name).is_ok();
            let mut lags = if has_right { of_orphans(&core, stream) } else { Vec::new() };
            for await (name, group) in core.groups_of(stream).take(if has_right { usize::MAX } else { 0 }) {
                match group {
                    Ok(group) => lags.extend(group.partitions.iter().map(|partition| of_group(&group, partition))),
                    Err(error) => lags.extend(of_unknown(stream, ConsumerKind::Group, &name, LagStatus::Unknown, &error)),
                }
                while lags.len() >= LINES_IN_A_RESPONSE {
                    yield ages.add_to(stream, lags.drain(..LINES_IN_A_RESPONSE).collect()).await;
                }
            }
            for await table in of_tables(&core, tables.iter().filter(|def| *def.stream == *stream.name).cloned().collect()) {
                lags.extend(table.partitions);
                while lags.len() >= LINES_IN_A_RESPONSE {
                    yield ages.add_to(stream, lags.drain(..LINES_IN_A_RESPONSE).collect()).await;
                }
            }
            if !lags.is_empty() {
                yield ages.add_to(stream, lags).await;
            }
            if !has_right {
                continue;
            }
            let mut after = None;
            loop {
                let page = core.cursor_page(stream, CursorPage { partitions: 0..stream.layout.partitions, after, limit: PAGE }).await?;
                let mut partitions: Vec<_> = page.iter().map(|((index, _), ..)| *index).collect();
                partitions.dedup();
                // Asked after the cursors were read, so that none can be past the end by a race.
                let usages: HashMap<_, _> = partitions.iter().copied().zip(core.usages(stream, partitions.clone(), Freshness::Flowing).await).collect();
                for some in page.chunks(LINES_IN_A_RESPONSE) {
                    let lags = some.iter().map(|((index, id), now, cursor)| of_cursor(*now, stream, *index, id, cursor, &usages[index])).collect();
                    yield ages.add_to(stream, lags).await;
                }
                after = page.get(PAGE - 1).map(|(key, ..)| key.clone());
                if after.is_none() {
                    break;
                }
            }
        }
    })
}

pub fn of_tables(core: &Arc<Core>, defs: Vec<Arc<TableDef>>) -> impl Stream<Item = weirgate_api::Table> + use<> {
    let core = core.clone();
    futures::stream::iter(defs).map(move |def| core.clone().table_at_a_glance(def)).buffered(TABLES_AT_ONCE)
}

/// Of groups of an earlier stream that had its name.
pub(crate) fn of_orphans(core: &Core, stream: &StreamInfo) -> Vec<Lag> {
    let orphans = core
        .catalog
        .groups_where(|key, def| core.is_shared() && *def.stream == *stream.name && key.stream_id != stream.id);
    let stopped =
        |name| of_unknown(stream, ConsumerKind::Group, name, LagStatus::Stopped, &replaced(&stream.name, name));
    orphans.iter().flat_map(|(key, _)| stopped(&key.name)).collect()
}

/// Of a consumer that could not be asked.
pub fn of_failure(stream: &str, kind: ConsumerKind, name: &str, status: LagStatus, error: &Error) -> Lag {
    let consumer = Some(Consumer { kind: kind.into(), name: name.into(), position: 0 });
    Lag { stream: stream.into(), consumer, status: status.into(), reason: error.to_string(), ..Lag::default() }
}

/// The same, in each partition.
pub fn of_unknown(stream: &StreamInfo, kind: ConsumerKind, name: &str, status: LagStatus, error: &Error) -> Vec<Lag> {
    let lag = of_failure(&stream.name, kind, name, status, error);
    (0..stream.layout.partitions).map(|partition| Lag { partition, ..lag.clone() }).collect()
}

struct Ages<'a> {
    core: &'a Core,
    known: HashMap<(crate::shard::Place, u64), Option<u64>>,
}

impl Ages<'_> {
    async fn add_to(&mut self, stream: &StreamInfo, mut lags: Vec<Lag>) -> GetLagResponse {
        for lag in lags.iter_mut().filter(|lag| lag.lag > 0) {
            let place = ((stream.id, lag.partition), lag.consumer.as_ref().map_or(0, |consumer| consumer.position));
            if self.known.len() < PLACES_DATED && !self.known.contains_key(&place) {
                self.known.insert(place, self.core.age_at(&stream.partition(lag.partition), place.1).await);
            }
            lag.oldest_age_ms = self.known.get(&place).copied().flatten();
        }
        GetLagResponse { lags }
    }
}

pub fn of_group(group: &Group, partition: &GroupPartition) -> Lag {
    let (progress, names) = (partition.progress.unwrap_or_default(), format!("{} {}", group.stream, group.group));
    let (explained, show) = (partition.reason.clone(), format!("see `weirgate group show {names}`"));
    let (status, reason) = match partition.condition() {
        Condition::Stopped => (LagStatus::Stopped, explained),
        _ if group.paused => (LagStatus::Paused, format!("`weirgate group resume {names}` lets it go on")),
        Condition::ReadError => (LagStatus::Retrying, explained),
        _ if progress.lag == 0 => (LagStatus::Ok, String::new()),
        // A reader would not help, so the cause that would be left comes first.
        _ if progress.held > 0 && progress.runnable + progress.delayed == 0 => {
            (LagStatus::Held, format!("{} held; {show}", count(progress.held, "key")))
        }
        _ if group.readers == 0 => (LagStatus::NoReaders, "no `weirgate work` or other reader is connected".into()),
        Condition::Outage => (LagStatus::Outage, format!("{explained}; the last error was: {}", group.last_error)),
        _ if progress.held > 0 => (LagStatus::Held, format!("{} held; {show}", count(progress.held, "key"))),
        _ if progress.delayed > 0 => {
            (LagStatus::Retrying, format!("{} waiting to retry; {show}", count(progress.delayed, "key")))
        }
        _ => (LagStatus::Ok, explained),
    };
    let reason = match &*partition.mirror_error {
        "" => reason,
        cause => format!("{reason}{}its mirror is behind: {cause}", if reason.is_empty() { "" } else { "; " }),
    };
    let consumer = Consumer { kind: ConsumerKind::Group.into(), name: group.group.clone(), position: partition.floor };
    let lag = Lag {
        stream: group.stream.clone(),
        partition: partition.partition,
        consumer: Some(consumer),
        end: partition.end,
        lag: progress.lag,
        pace: partition.pace,
        lost: progress.lost,
        at_risk: progress.at_risk,
        ..Lag::default()
    };
    conclude(lag, status, reason, partition.uncommitted)
}

/// Of a consumer that has finished all before its position. It has no status yet.
pub fn of_position(
    now: Millis,
    (stream, partition): (&str, u32),
    consumer: Consumer,
    meter: Option<&Meter>,
    usage: Usage,
) -> Lag {
    let (Usage { bounds, expiring_before, unseen, .. }, position) = (usage, consumer.position);
    let end = bounds.end + unseen;
    Lag {
        stream: stream.into(),
        partition,
        consumer: Some(consumer),
        end,
        lag: end.saturating_sub(position),
        pace: meter.and_then(|meter| meter.pace(now, (position, end))),
        lost: bounds.start.saturating_sub(position),
        at_risk: expiring_before.saturating_sub(position.max(bounds.start)),
        ..Lag::default()
    }
}

fn of_cursor(now: Millis, stream: &StreamInfo, index: u32, id: &str, cursor: &Cursor, usage: &Result<Usage>) -> Lag {
    let (known, position) = (usage.clone().unwrap_or_default(), cursor.offset);
    let consumer = Consumer { kind: ConsumerKind::Cursor.into(), name: id.into(), position };
    let lag = of_position(now, (&stream.name, index), consumer, cursor.meter.as_deref(), known);
    let seek = "go on with `weirgate cursor seek`";
    let (status, reason) = match (usage, cursor.meter.as_ref().map(|meter| now.saturating_sub(meter.noted_at))) {
        (Err(error), _) => (LagStatus::Unknown, error.to_string()),
        _ if let Some(end) = cursor.went_back_to.or((position > lag.end).then_some(lag.end)) => {
            (LagStatus::Stopped, format!("the log has gone back behind it, to offset {end}; {seek}"))
        }
        _ if lag.lost > 0 => {
            (LagStatus::Stopped, format!("retention overtook it, and {} were lost; {seek}", count(lag.lost, "offset")))
        }
        _ if lag.lag == 0 => (LagStatus::Ok, String::new()),
        (_, Some(..CURSOR_QUIET)) => (LagStatus::Ok, String::new()),
        (_, Some(quiet)) => {
            (LagStatus::NoReaders, format!("it was last set {} ago", text::duration(quiet / 1000 * 1000)))
        }
        (_, None) => (LagStatus::NoReaders, "it has not been set since it was placed, or the server started".into()),
    };
    conclude(lag, status, reason, known.uncommitted)
}

pub fn conclude(mut lag: Lag, status: LagStatus, reason: String, uncommitted: u64) -> Lag {
    let open = (uncommitted > 0).then(|| format!("an open transaction holds back {}", count(uncommitted, "offset")));
    let is_table = lag.consumer.as_ref().is_some_and(|consumer| consumer.kind() == ConsumerKind::Table);
    let lost = (lag.lost > 0 && status != LagStatus::Stopped).then(|| match is_table {
        true => format!("it lost {}, to retention, compaction or damage", count(lag.lost, "offset")),
        false => format!("retention overtook it, and it lost {}", count(lag.lost, "offset")),
    });
    let at_risk =
        (lag.at_risk > 0).then(|| format!("retention will soon remove {}", count(lag.at_risk, "unfinished record")));
    lag.reason = [Some(reason).filter(|reason| !reason.is_empty()), lost, at_risk, open]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("; ");
    lag.pace = lag.pace.filter(|_| !matches!(status, LagStatus::NoReaders | LagStatus::Paused | LagStatus::Stopped));
    lag.pace.iter_mut().filter(|_| status == LagStatus::Held).for_each(|pace| pace.catch_up_ms = None);
    lag.set_status(status);
    lag
}
