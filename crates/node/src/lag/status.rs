//! Says why a group or a cursor is behind in a partition. A table's replica says that for itself.

use weirgate_api::text::{self, count};
use weirgate_api::{Condition, Consumer, ConsumerKind, Group, GroupPartition, Lag, LagStatus};
use weirgate_dispatch::Millis;
use weirgate_log::Usage;

use crate::cursors::ListedCursor;
use crate::error::Result;
use crate::lag_entry::{conclude, of_position};

/// A cursor that is behind, and has not been set for this long, is taken to have no reader.
const CURSOR_QUIET_MS: Millis = 10_000;

pub fn of_group(group: &Group, partition: &GroupPartition) -> Lag {
    let (status, mut reason) = group_status(group, partition);
    if !partition.mirror_error.is_empty() {
        let separator = if reason.is_empty() { "" } else { "; " };
        reason = format!("{reason}{separator}its mirror is behind: {}", partition.mirror_error);
    }
    let progress = partition.progress.unwrap_or_default();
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

/// Returns a group's status in one partition, with the reason for it. Of several causes, it chooses the one that an
/// operator should deal with first.
fn group_status(group: &Group, partition: &GroupPartition) -> (LagStatus, String) {
    let progress = partition.progress.unwrap_or_default();
    let names = format!("{} {}", group.stream, group.group);
    let own_reason = partition.reason.clone();
    let see_show = format!("see `weirgate group show {names}`");
    let held = || (LagStatus::Held, format!("{} held; {see_show}", count(progress.held, "key")));
    match partition.condition() {
        Condition::Stopped => (LagStatus::Stopped, own_reason),
        _ if group.paused => (LagStatus::Paused, format!("`weirgate group resume {names}` lets it go on")),
        Condition::ReadError => (LagStatus::Retrying, own_reason),
        _ if progress.lag == 0 => (LagStatus::Ok, String::new()),
        // If only held keys are left, starting a reader would not help.
        _ if progress.held > 0 && progress.runnable + progress.delayed == 0 => held(),
        _ if group.readers == 0 => (LagStatus::NoReaders, "no `weirgate work` or other reader is connected".into()),
        Condition::Outage => (LagStatus::Outage, format!("{own_reason}; the last error was: {}", group.last_error)),
        _ if progress.held > 0 => held(),
        _ if progress.delayed > 0 => {
            (LagStatus::Retrying, format!("{} waiting to retry; {see_show}", count(progress.delayed, "key")))
        }
        _ => (LagStatus::Ok, own_reason),
    }
}

pub fn of_cursor(stream: &str, listed: &ListedCursor, usage: &Result<Usage>) -> Lag {
    let ListedCursor { key, now, cursor } = listed;
    let known_usage = usage.clone().unwrap_or_default();
    let consumer = Consumer { kind: ConsumerKind::Cursor.into(), name: key.id.clone(), position: cursor.offset };
    let mut lag = of_position(stream, key.partition, consumer, known_usage);
    lag.pace = cursor.meter.as_ref().and_then(|meter| meter.pace(*now, (cursor.offset, lag.end)));
    let (status, reason) = match usage {
        Ok(_) => cursor_status(listed, &lag),
        Err(error) => (LagStatus::Unknown, error.to_string()),
    };
    conclude(lag, status, reason, known_usage.uncommitted)
}

fn cursor_status(ListedCursor { now, cursor, .. }: &ListedCursor, lag: &Lag) -> (LagStatus, String) {
    let seek = "go on with `weirgate cursor seek`";
    if cursor.went_back_to.is_some() || cursor.offset > lag.end {
        let end = cursor.went_back_to.unwrap_or(lag.end);
        return (LagStatus::Stopped, format!("the log has gone back behind it, to offset {end}; {seek}"));
    }
    if lag.lost > 0 {
        let lost = count(lag.lost, "offset");
        return (LagStatus::Stopped, format!("retention overtook it, and {lost} were lost; {seek}"));
    }
    if lag.lag == 0 {
        return (LagStatus::Ok, String::new());
    }
    match cursor.meter.as_ref().map(|meter| now.saturating_sub(meter.noted_at)) {
        Some(quiet) if quiet < CURSOR_QUIET_MS => (LagStatus::Ok, String::new()),
        Some(quiet) => {
            let whole_seconds = quiet / 1000 * 1000;
            (LagStatus::NoReaders, format!("it was last set {} ago", text::duration(whole_seconds)))
        }
        None => (LagStatus::NoReaders, "it has not been set since it was placed, or the server started".into()),
    }
}
