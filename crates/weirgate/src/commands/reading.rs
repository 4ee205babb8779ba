//! Has what `work` and `consume --group` share: opening the group, watching its status, and reporting a drain's end.

use std::time::{Duration, Instant};

use weirgate_api::text::count;
use weirgate_api::{Condition, CreateGroupRequest, Group, Reason};
use weirgate_client::Drained;
use weirgate_client::internal::Drain;
use weirgate_tasks::Backoff;

use super::call;
use crate::Exit;
use crate::connect::Connection;

/// Outside a drain, a busy group's status is polled this often, only to tell the user what holds the group up.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_POLL_AFTER: Duration = Duration::from_secs(1);
/// The interval between polls of an idle group grows up to this.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
/// No stall or loss is reported for this long after the start. Taking a group over from a reader that has crashed
/// usually ends within that time, and is not worth a message.
const QUIET_START: Duration = Duration::from_millis(500);
/// The user is told once a group has had nothing but retries to wait for during this time.
const LONG_RETRY_WAIT: Duration = Duration::from_secs(10);
/// Records that retention has removed are reported at most this often.
const LOSS_WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Creates the group, or applies the request's settings to it if it exists, and returns its status.
///
/// `gave_position` says that the user gave `--from`. An existing group ignores that flag, so the user is told.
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
    let lost = group.progress.unwrap_or_default().lost;
    if lost > 0 {
        tracing::warn!(
            "retention has overtaken group {}, which has lost {} so far",
            group.group,
            count(lost, "offset")
        );
    }
    Ok(group)
}

/// Lists the reasons why a group may not be moving.
#[derive(Clone, Copy, PartialEq)]
struct StallReasons {
    is_paused: bool,
    /// This is the condition of the first partition whose condition is not `Ok`, if there is such a partition.
    condition: Option<Condition>,
    has_waited_long_for_retries: bool,
}

/// Logs why a group is not moving, once each time that the reasons change. It also warns of lost records.
#[derive(Default)]
struct StallReporter {
    last_reasons: Option<StallReasons>,
    /// Since this time, the group has had records that wait for a retry, and none that can run.
    only_retries_since: Option<Instant>,
    /// The user has already been told of this many lost offsets.
    reported_lost: u64,
    loss_reported_at: Option<Instant>,
}

impl StallReporter {
    fn update(&mut self, group: &Group) {
        self.report_new_loss(group);
        self.track_wait_for_retries(group);
        self.report_stall(group);
    }

    fn report_new_loss(&mut self, group: &Group) {
        let lost = group.progress.unwrap_or_default().lost;
        let is_warning_due = self.loss_reported_at.is_none_or(|time| time.elapsed() > LOSS_WARNING_INTERVAL);
        if lost > self.reported_lost && is_warning_due {
            warn_of_loss(group, lost - self.reported_lost);
            self.reported_lost = lost;
            self.loss_reported_at = Some(Instant::now());
        }
    }

    fn track_wait_for_retries(&mut self, group: &Group) {
        let progress = group.progress.unwrap_or_default();
        let has_only_retries = progress.delayed > 0 && progress.runnable == 0;
        if !has_only_retries {
            self.only_retries_since = None;
        } else if self.only_retries_since.is_none() {
            self.only_retries_since = Some(Instant::now());
        }
    }

    fn report_stall(&mut self, group: &Group) {
        let stalled_partition = group.partitions.iter().find(|partition| partition.condition() != Condition::Ok);
        let reasons = StallReasons {
            is_paused: group.paused,
            condition: stalled_partition.map(|partition| partition.condition()),
            has_waited_long_for_retries: self.only_retries_since.is_some_and(|since| since.elapsed() > LONG_RETRY_WAIT),
        };
        if self.last_reasons == Some(reasons) {
            return;
        }
        self.last_reasons = Some(reasons);
        if reasons.is_paused {
            tracing::warn!(
                "the group is paused; `weirgate group resume {} {}` lets it go on",
                group.stream,
                group.group
            );
        } else if let Some(partition) = stalled_partition {
            tracing::warn!("partition {} of {}: {}", partition.partition, group.stream, partition.reason);
        } else if reasons.has_waited_long_for_retries {
            tracing::info!(
                "what is left waits to be retried; `weirgate group show {} {}` says until when",
                group.stream,
                group.group
            );
        }
    }
}

fn warn_of_loss(group: &Group, lost_offsets: u64) {
    let lost = count(lost_offsets, "offset");
    let stream = &group.stream;
    tracing::warn!("retention removed {lost} of stream {stream} before group {} had finished them", group.group);
}

/// Returns true if `error` is a problem with the server's disk that can be fixed while this command waits.
///
/// A full disk can always be given space. Failed storage needs a restart of the node, which cannot happen if the node
/// runs in this process.
async fn is_fixable_disk_error(connection: &Connection, error: &weirgate_api::Error) -> bool {
    match error.reason() {
        Reason::DiskFull => true,
        Reason::StorageFailed => !connection.is_node_in_this_process().await,
        _ => false,
    }
}

/// Polls the group's status, passes each status to `on_status`, and logs what holds the group up.
///
/// If `is_drain` is set, this returns once all that the stream held in the status `at_start` has been dealt with.
/// Otherwise it returns only with an error.
pub async fn watch_group(
    connection: &Connection,
    at_start: &Group,
    is_drain: bool,
    mut on_status: impl FnMut(&Group),
) -> Result<Drained, weirgate_api::Error> {
    let drain = Drain::of_all_in(at_start.clone());
    let started = Instant::now();
    let mut reporter =
        StallReporter { reported_lost: at_start.progress.unwrap_or_default().lost, ..StallReporter::default() };
    let mut drain_backoff = Drain::BACKOFF;
    let mut idle_backoff = Backoff::new(POLL_INTERVAL, MAX_POLL_INTERVAL);
    let mut idle_pause = FIRST_POLL_AFTER;
    let mut has_warned_of_disk = false;
    loop {
        let pause = if is_drain { drain_backoff.next_pause() } else { idle_pause };
        tokio::time::sleep(pause).await;
        let status = match drain.status(&connection.client, is_drain).await {
            Ok(Some(status)) => status,
            // The server cannot be reached just now.
            Ok(None) => continue,
            // The reader waits for the server's disk to be fixed, so a poll of its progress must not end the command.
            Err(error) if is_fixable_disk_error(connection, &error).await => {
                if !has_warned_of_disk {
                    has_warned_of_disk = true;
                    tracing::warn!("waiting for the server's disk: {error}");
                }
                continue;
            }
            Err(error) => return Err(error),
        };
        has_warned_of_disk = false;
        if started.elapsed() > QUIET_START {
            reporter.update(&status);
        }
        on_status(&status);
        if is_drain && let Some(drained) = drain.check(&status)? {
            return Ok(drained);
        }
        // Each poll costs the server a commit, so an idle group is polled less and less often.
        if status.progress.unwrap_or_default().lag > 0 {
            idle_backoff.reset();
        }
        idle_pause = idle_backoff.next_pause();
    }
}

/// Logs what a drain has left unfinished and what to do about it, and returns the exit status for that.
pub fn report_drain(connection: &Connection, at_start: &Group, drained: Drained, had_nothing_to_do: bool) -> Exit {
    let names = format!("{} {}", at_start.stream, at_start.group);
    let suffix = connection.hint_suffix();
    if had_nothing_to_do {
        tracing::info!(
            "the group had nothing left to do; to run its records again: weirgate group seek {names} --to start{suffix}"
        );
    }
    if drained.held > 0 {
        tracing::warn!("{} held; to see why: weirgate group show {names}{suffix}", count(drained.held, "key"));
    }
    if drained.dead_letters > 0 {
        let stream = at_start.settings.as_ref().map_or("", |settings| settings.dead_letter());
        tracing::warn!(
            "{} in {stream}; to run again: weirgate group redrive {names}{suffix}",
            count(drained.dead_letters, "new dead letter")
        );
    }
    if drained.lost > 0 {
        warn_of_loss(at_start, drained.lost);
    }
    if drained.dropped > 0 {
        tracing::warn!("{} dropped, with no dead letter", count(drained.dropped, "record"));
    }

    if drained.lost > 0 {
        Exit::Failed
    } else if drained.held > 0 || drained.dead_letters > 0 {
        Exit::DrainIncomplete
    } else {
        Exit::Done
    }
}

/// Returns the exit status of a command that a signal has stopped.
///
/// A stopped drain logs an error and fails, so that a shell does not go on to the command after `&&`.
pub fn report_stop(is_drain: bool) -> Exit {
    if is_drain {
        tracing::error!("the drain was stopped before its end; run it again to go on");
        Exit::Failed
    } else {
        Exit::Done
    }
}
