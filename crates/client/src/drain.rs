//! Decides when all that was in a stream at some moment has been dealt with.

use std::time::Duration;

use weirgate_api::{Condition, GetGroupRequest, Group, GroupPartition};

use crate::{Client, Error, Reason, Result};

/// How a drain ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// Keys that wait for an operator.
    pub held: u64,
    /// Dead letters that were written meanwhile.
    pub dead_letters: u64,
    /// Records that [`crate::OnFailure::Skip`] dropped meanwhile.
    pub dropped: u64,
    /// Offsets that retention removed meanwhile, before they were finished.
    pub lost: u64,
}

pub struct Drain {
    at_start: Group,
}

impl Drain {
    pub fn of_all_in(at_start: Group) -> Self {
        Self { at_start }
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
            None => {
                let then = self.at_start.progress.unwrap_or_default();
                let dead_letters = progress.dead_total.saturating_sub(then.dead_total);
                Ok(Some(Drained {
                    held: progress.held,
                    dead_letters,
                    lost: progress.lost.saturating_sub(then.lost),
                    dropped: progress.dropped.saturating_sub(then.dropped),
                }))
            }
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

    /// Asks for the group's status until the drain ends, and shows `seen` each one.
    pub async fn wait(&self, client: &Client, mut seen: impl FnMut(&Group)) -> Result<Drained> {
        let mut pause = Duration::from_millis(5);
        loop {
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(100));
            let Some(now) = self.status(client).await? else { continue };
            seen(&now);
            if let Some(drained) = self.check(&now)? {
                return Ok(drained);
            }
        }
    }

    /// `None` while the server is away.
    pub async fn status(&self, client: &Client) -> Result<Option<Group>> {
        let request =
            GetGroupRequest { stream: self.at_start.stream.clone(), group: self.at_start.group.clone(), top_keys: 0 };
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
        Condition::ReadError | Condition::KeyBudget => is_idle,
        Condition::Ok | Condition::Waiting | Condition::Outage => false,
    }
}
