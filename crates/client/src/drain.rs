//! Decides when a *drain* has ended: when a group has dealt with every record that its stream had at some moment.
//!
//! Other readers may be working in the same group, so the decision rests on the group's status at the server, and not
//! on what this reader has seen.

use std::time::Duration;

use weirgate_api::{Condition, GetGroupRequest, Group, GroupPartition, text};
use weirgate_tasks::Backoff;

use crate::{Client, Drained, Error, Reason, Result};

/// Compares a group's present status with the status that it had when a drain began.
pub struct Drain {
    at_start: Group,
}

impl Drain {
    /// The pauses between requests for the group's status.
    pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100)).growing_by(1.5);

    /// Begins a drain of all the records up to the partitions' ends in the status `at_start`.
    pub fn of_all_in(at_start: Group) -> Self {
        Self { at_start }
    }

    /// Counts what the drain has not finished, as of the status `now`: the keys that are held, and the records that
    /// have become dead letters, been lost or been dropped since it began.
    pub fn so_far(&self, now: &Group) -> Drained {
        let at_start = self.at_start.progress.unwrap_or_default();
        let now = now.progress.unwrap_or_default();
        let mut drained = Drained::default();
        drained.held = now.held;
        drained.dead_letters = now.dead_total.saturating_sub(at_start.dead_total);
        drained.lost = now.lost.saturating_sub(at_start.lost);
        drained.dropped = now.dropped.saturating_sub(at_start.dropped);
        drained
    }

    /// Returns the drain's result if the status `now` shows that it has ended, or `None` if there is more to do.
    ///
    /// Fails with [`Reason::Stuck`] if what is left cannot be done without an operator.
    pub fn check(&self, now: &Group) -> Result<Option<Drained>> {
        if self.is_every_record_failing(now) {
            return Err(nothing_succeeds(now));
        }
        let partitions = self.at_start.partitions.iter().zip(&now.partitions);
        let unfinished: Vec<&GroupPartition> =
            partitions.filter(|(at_start, now)| is_unfinished(at_start, now)).map(|(_, now)| now).collect();
        let Some(first) = unfinished.first() else { return Ok(Some(self.so_far(now))) };
        if unfinished.iter().all(|partition| is_stuck(partition)) {
            let message = format!(
                "group {} cannot go on in partition {} of stream {}: {}",
                now.group, first.partition, now.stream, first.reason
            );
            return Err(Error::new(Reason::Stuck, message));
        }
        Ok(None)
    }

    /// Returns true if no record of the group has ever succeeded, and its outage has gone on during this drain.
    ///
    /// An outage may be left over from earlier workers. So only a probe that has failed since the drain began shows
    /// that the present workers fail too.
    fn is_every_record_failing(&self, now: &Group) -> bool {
        let has_ever_succeeded = now.progress.unwrap_or_default().succeeded;
        let mut partitions = self.at_start.partitions.iter().zip(&now.partitions);
        !has_ever_succeeded && partitions.any(|(at_start, now)| now.failed_probes > at_start.failed_probes)
    }

    /// Asks for the group's status again and again, until the drain has ended. It waits out errors that may pass.
    pub async fn wait(&self, client: &Client) -> Result<Drained> {
        let mut backoff = Self::BACKOFF;
        let for_drain = true;
        loop {
            backoff.wait().await;
            let now = match self.status(client, for_drain).await {
                Ok(Some(now)) => now,
                Err(error) if !error.may_pass() => return Err(error),
                Ok(None) | Err(_) => continue,
            };
            if let Some(drained) = self.check(&now)? {
                return Ok(drained);
            }
        }
    }

    /// Fetches the group's status. Returns `None` if the server is away.
    ///
    /// With `for_drain`, the server also ends an outage once every record that can run has been tried. Failures then
    /// use up attempts again, so that the drain can end.
    pub async fn status(&self, client: &Client, for_drain: bool) -> Result<Option<Group>> {
        let request = GetGroupRequest {
            stream: self.at_start.stream.clone(),
            group: self.at_start.group.clone(),
            top_keys: 0,
            for_drain,
        };
        match client.call(request, |request| async { client.groups().get_group(request).await }).await {
            Err(error) if error.is_transient() => Ok(None),
            result => result.map(Some),
        }
    }
}

/// Returns true if the drain has more to do in a partition, given that partition's status at the start and now.
fn is_unfinished(at_start: &GroupPartition, now: &GroupPartition) -> bool {
    let is_before_first_end = now.drained_to < at_start.end;
    // If the partition's end was unknown at the start, the drain must reach the end that is known now.
    let is_before_later_end = is_end_unknown(at_start) && (is_end_unknown(now) || now.drained_to < now.end);
    let has_redrives = now.progress.unwrap_or_default().redriving > 0;
    is_before_first_end || is_before_later_end || has_redrives || now.condition() == Condition::Stopped
}

/// Returns true if the partition only seems to have nothing left, because the server could not learn where it ends.
fn is_end_unknown(partition: &GroupPartition) -> bool {
    partition.condition() == Condition::ReadError && partition.end <= partition.floor
}

/// Returns true if the partition can make no more progress without an operator.
fn is_stuck(partition: &GroupPartition) -> bool {
    let progress = partition.progress.unwrap_or_default();
    let is_idle = progress.running == 0 && progress.delayed == 0 && partition.grantable == 0;
    match partition.condition() {
        Condition::Stopped => progress.running == 0,
        Condition::ReadError => is_idle && !partition.may_pass,
        Condition::KeyBudget => is_idle,
        Condition::Ok | Condition::Waiting | Condition::Outage => false,
    }
}

/// Returns the error for a drain that gives up because all of the group's records fail.
fn nothing_succeeds(group: &Group) -> Error {
    let progress = group.progress.unwrap_or_default();
    let given_up = match progress.dead + progress.dropped {
        0 => String::new(),
        count => format!(" ({count} ran out of attempts, and will not run again unaided)"),
    };
    let message = format!(
        "in group {} of stream {}, no record has succeeded, and many have failed{given_up}; \
         fix the cause and run this again. The last error was: {}",
        group.group,
        group.stream,
        text::printable(group.last_error.as_bytes())
    );
    Error::new(Reason::Stuck, message)
}
