//! Decides when all that was in a stream at some moment has been dealt with.

use std::time::Duration;

use weirgate_api::{Condition, GetGroupRequest, Group, GroupPartition};
use weirgate_tasks::Backoff;

use crate::{Client, Drained, Error, Reason, Result};

pub struct Drain {
    at_start: Group,
}

impl Drain {
    pub fn of_all_in(at_start: Group) -> Self {
        Self { at_start }
    }

    /// Counts what has been left undone since the start.
    pub fn so_far(&self, now: &Group) -> Drained {
        let [then, now] = [&self.at_start, now].map(|group| group.progress.unwrap_or_default());
        let mut drained = Drained::default();
        drained.held = now.held;
        drained.dead_letters = now.dead_total.saturating_sub(then.dead_total);
        drained.lost = now.lost.saturating_sub(then.lost);
        drained.dropped = now.dropped.saturating_sub(then.dropped);
        drained
    }

    /// `None` while there is more to do. An error if that cannot be done.
    pub fn check(&self, now: &Group) -> Result<Option<Drained>> {
        let is_open = |(then, now): &(&GroupPartition, &GroupPartition)| {
            now.drained_to < then.end
                || has_no_end(then) && (has_no_end(now) || now.drained_to < now.end)
                || now.progress.unwrap_or_default().redriving > 0
                || now.condition() == Condition::Stopped
        };
        let open: Vec<_> =
            self.at_start.partitions.iter().zip(&now.partitions).filter(is_open).map(|(_, now)| now).collect();
        let progress = now.progress.unwrap_or_default();
        // An outage may be left from earlier workers, so it takes a failure of these to show that it goes on.
        let probe_failed = |(then, now): (&GroupPartition, &GroupPartition)| now.failed_probes > then.failed_probes;
        if !progress.succeeded && self.at_start.partitions.iter().zip(&now.partitions).any(probe_failed) {
            let set_aside = match progress.dead + progress.dropped {
                0 => String::new(),
                count => format!(" ({count} ran out of attempts, and will not run again unaided)"),
            };
            let message = format!(
                "in group {} of stream {}, no record has succeeded, and many have failed{set_aside}; mend the cause and run this again. The last error was: {}",
                now.group,
                now.stream,
                weirgate_api::text::printable(now.last_error.as_bytes())
            );
            return Err(Error::new(Reason::Stuck, message));
        }
        match open.first() {
            None => Ok(Some(self.so_far(now))),
            Some(first) if open.iter().all(|partition| is_stuck(partition)) => Err(Error::new(
                Reason::Stuck,
                format!(
                    "group {} cannot go on in partition {} of stream {}: {}",
                    now.group, first.partition, now.stream, first.reason
                ),
            )),
            Some(_) => Ok(None),
        }
    }

    /// Gives the pauses between looks at the group's status.
    pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));

    /// Asks for the group's status until the drain ends.
    pub async fn wait(&self, client: &Client) -> Result<Drained> {
        let mut backoff = Self::BACKOFF;
        loop {
            backoff.wait().await;
            let now = match self.status(client, true).await {
                Ok(Some(now)) => now,
                Err(error) if !error.may_pass() => return Err(error),
                _ => continue,
            };
            if let Some(drained) = self.check(&now)? {
                return Ok(drained);
            }
        }
    }

    /// `None` while the server is away.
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

/// It only seems to have nothing left, since the server could not learn where it ends.
fn has_no_end(partition: &GroupPartition) -> bool {
    partition.condition() == Condition::ReadError && partition.end <= partition.floor
}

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
