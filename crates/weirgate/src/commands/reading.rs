//! What `work` and `consume --group` share: making the group, following its status, and ending a drain.

use std::time::{Duration, Instant};

use weirgate_api::Reason;
use weirgate_api::text::count;
use weirgate_api::{Condition, CreateGroupRequest, Group};
use weirgate_client::Drained;
use weirgate_client::internal::Drain;
use weirgate_tasks::Backoff;

use super::call;
use crate::Exit;
use crate::connect::Connection;

/// A group that is followed is looked at this often, only to tell the user what holds it up.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const LONG_WAIT: Duration = Duration::from_secs(10);

pub async fn open_group(
    connection: &Connection,
    request: CreateGroupRequest,
    gave_position: bool,
) -> anyhow::Result<Group> {
    let client = &connection.client;
    let group = call!(client.groups().create_group(CreateGroupRequest { or_update: true, ..request }))?;
    if group.created {
        tracing::info!("made group {} of stream {}", group.group, group.stream);
    } else if gave_position {
        tracing::info!("group {} exists, so it goes on where it was; `weirgate group seek` moves it", group.group);
    }
    if let lost @ 1.. = group.progress.unwrap_or_default().lost {
        tracing::warn!(
            "retention has overtaken group {}, which has lost {} so far",
            group.group,
            count(lost, "offset")
        );
    }
    Ok(group)
}

/// Says, once each time, why a group is not moving.
#[derive(Default)]
struct Commentary {
    said: Option<(bool, Option<Condition>, bool)>,
    /// Since when all that is left has waited to be retried.
    waiting_since: Option<Instant>,
    /// The loss that was last told, and when.
    lost: u64,
    loss_told_at: Option<Instant>,
}

impl Commentary {
    fn update(&mut self, group: &Group) {
        let troubled = group.partitions.iter().find(|partition| partition.condition() != Condition::Ok);
        let progress = group.progress.unwrap_or_default();
        if progress.lost > self.lost && self.loss_told_at.is_none_or(|time| time.elapsed() > LONG_WAIT) {
            tell_of_loss(group, progress.lost - self.lost);
            (self.lost, self.loss_told_at) = (progress.lost, Some(Instant::now()));
        }
        self.waiting_since =
            (progress.delayed > 0 && progress.runnable == 0).then(|| self.waiting_since.unwrap_or_else(Instant::now));
        let only_waits = self.waiting_since.is_some_and(|since| since.elapsed() > LONG_WAIT);
        let state = (group.paused, troubled.map(|partition| partition.condition()), only_waits);
        if self.said.replace(state) == Some(state) {
            return;
        }
        if group.paused {
            tracing::warn!(
                "the group is paused; `weirgate group resume {} {}` lets it go on",
                group.stream,
                group.group
            );
        } else if let Some(partition) = troubled {
            tracing::warn!("partition {} of {}: {}", partition.partition, group.stream, partition.reason);
        } else if only_waits {
            tracing::info!(
                "what is left waits to be retried; `weirgate group show {} {}` says until when",
                group.stream,
                group.group
            );
        }
    }
}

fn tell_of_loss(group: &Group, lost: u64) {
    let (lost, stream) = (count(lost, "offset"), &group.stream);
    tracing::warn!("retention removed {lost} of stream {stream} before group {} had finished them", group.group);
}

async fn may_be_mended(connection: &Connection, error: &weirgate_api::Error) -> bool {
    error.reason() == Reason::DiskFull || error.reason() == Reason::StorageFailed && !connection.is_to_itself().await
}

/// Shows `seen` the group's status from time to time. With `drains`, it returns when the drain ends.
pub async fn watch(
    connection: &Connection,
    group: &Group,
    drains: bool,
    mut seen: impl FnMut(&Group),
) -> Result<Drained, weirgate_api::Error> {
    let (drain, started) = (Drain::of_all_in(group.clone()), Instant::now());
    let mut commentary = Commentary { lost: group.progress.unwrap_or_default().lost, ..Commentary::default() };
    let mut seen = |group: &Group| {
        // A takeover after a crash mostly ends in a moment, and is not worth a word.
        if started.elapsed() > Duration::from_millis(500) {
            commentary.update(group);
        }
        seen(group);
    };
    let mut drain_backoff = Drain::BACKOFF;
    let mut idle_backoff = Backoff::new(LOOK_EVERY, 30 * LOOK_EVERY);
    let mut idle_pause = LOOK_EVERY / 2;
    let mut has_warned = false;
    loop {
        tokio::time::sleep(if drains { drain_backoff.next_pause() } else { idle_pause }).await;
        let status = match drain.status(&connection.client, drains).await {
            Ok(Some(status)) => status,
            Ok(None) => continue,
            // The reader waits for the server's disk to be mended, so a mere look at its progress must not end it.
            Err(error) if may_be_mended(connection, &error).await => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("waiting for the server's disk: {error}");
                }
                continue;
            }
            Err(error) => return Err(error),
        };
        has_warned = false;
        seen(&status);
        if drains && let Some(drained) = drain.check(&status)? {
            return Ok(drained);
        }
        // Each look costs the server a commit, so an idle group is looked at less and less.
        if status.progress.unwrap_or_default().lag > 0 {
            idle_backoff.reset();
        }
        idle_pause = idle_backoff.next_pause();
    }
}

/// Says what a drain left, and what to do about it.
pub fn conclude(connection: &Connection, at_start: &Group, drained: Drained, had_nothing: bool) -> Exit {
    let (names, flags) = (format!("{} {}", at_start.stream, at_start.group), connection.flags());
    if had_nothing {
        tracing::info!(
            "the group had nothing left to do; to run its records again: weirgate group seek {names} --to start{flags}"
        );
    }
    if drained.held > 0 {
        tracing::warn!("{} held; to see why: weirgate group show {names}{flags}", count(drained.held, "key"));
    }
    if drained.dead_letters > 0 {
        let stream = at_start.settings.as_ref().map_or("", |settings| settings.dead_letter());
        tracing::warn!(
            "{} in {stream}; to run again: weirgate group redrive {names}{flags}",
            count(drained.dead_letters, "new dead letter")
        );
    }
    if drained.lost > 0 {
        tell_of_loss(at_start, drained.lost);
    }
    if drained.dropped > 0 {
        tracing::warn!("{} dropped, with no dead letter", count(drained.dropped, "record"));
    }
    match drained {
        Drained { lost: 1.., .. } => Exit::Failed,
        Drained { held: 0, dead_letters: 0, .. } => Exit::Done,
        _ => Exit::LeftSome,
    }
}

/// Ends a command that a signal stopped. A drain has then failed, so that `&& next-step` does not run.
pub fn stopped(drains: bool) -> Exit {
    if drains {
        tracing::error!("the drain was stopped before its end; run it again to go on");
    }
    if drains { Exit::Failed } else { Exit::Done }
}
