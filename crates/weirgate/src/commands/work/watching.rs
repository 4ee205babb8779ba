//! Watches a pool's groups until a drain ends, and shows their progress on a bar.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use indicatif::ProgressBar;
use weirgate_api::{Error, GetGroupRequest, Group, Progress, Reason, text};
use weirgate_client::Drained;
use weirgate_client::internal::Drain;
use weirgate_pool::{Controls, Pipeline};

use crate::commands::{call, reading};
use crate::connect::Connection;

const BAR_UPDATE_INTERVAL: Duration = Duration::from_millis(100);

/// Polls the status of every group, and keeps the bar's message up to date. `groups` has their statuses at the start.
///
/// If `is_drain` is set, this returns what each group has left unfinished, once all have drained their streams and also
/// the records that the pipelines have meanwhile written for each other. Otherwise it returns only with an error.
pub async fn watch_groups(
    connection: &Connection,
    groups: &[Group],
    pipelines: &[Arc<Pipeline>],
    is_drain: bool,
    bar: &ProgressBar,
) -> Result<Vec<Drained>, Error> {
    let latest_progress = RefCell::new(vec![Progress::default(); groups.len()]);
    let watcher = GroupsWatcher { connection, groups, is_drain, bar, latest_progress };
    let mut drained = watcher.watch_all().await?;
    watcher.drain_outputs(pipelines, &mut drained).await?;
    Ok(drained)
}

/// Polls the groups of a pool. A group's index is that of its pipeline.
struct GroupsWatcher<'a> {
    connection: &'a Connection,
    /// This has each group's status from when the pool started.
    groups: &'a [Group],
    is_drain: bool,
    bar: &'a ProgressBar,
    /// This has each group's progress at its last poll. The polls run concurrently in one task, and all write here.
    latest_progress: RefCell<Vec<Progress>>,
}

impl GroupsWatcher<'_> {
    /// Watches all groups at once, until each has drained what its stream held when the pool started.
    ///
    /// A group that is stuck fails the drain, but only after the others have finished theirs. Any other error ends all.
    async fn watch_all(&self) -> Result<Vec<Drained>, Error> {
        let watches = self.groups.iter().enumerate().map(|(index, at_start)| async move {
            match self.watch_one(index, at_start).await {
                Err(error) if error.reason() != Reason::Stuck => Err(error),
                drained_or_stuck => Ok(drained_or_stuck),
            }
        });
        let results = try_join_all(watches).await?;
        results.into_iter().collect()
    }

    /// Watches the group at `index`. A drain ends once the group has dealt with all that its stream held in `baseline`.
    async fn watch_one(&self, index: usize, baseline: &Group) -> Result<Drained, Error> {
        let on_status = |status: &Group| {
            let mut latest_progress = self.latest_progress.borrow_mut();
            latest_progress[index] = status.progress.unwrap_or_default();
            show_failures(self.bar, &latest_progress);
        };
        reading::watch_group(self.connection, baseline, self.is_drain, on_status).await
    }

    /// Drains again each group whose stream is the output of one of `pipelines`, because that stream has grown since
    /// the start. Updates those groups' entries in `drained`.
    async fn drain_outputs(&self, pipelines: &[Arc<Pipeline>], drained: &mut [Drained]) -> Result<(), Error> {
        let client = &self.connection.client;
        let is_output = |stream: &String| pipelines.iter().any(|pipeline| pipeline.output.as_ref() == Some(stream));
        let fed_groups: Vec<(usize, &Group)> =
            self.groups.iter().enumerate().filter(|(_, group)| is_output(&group.stream)).collect();
        // Each round takes records at least one step along a chain of pipelines. No chain has more steps than there are
        // such groups, unless it is a loop.
        for _ in 0..fed_groups.len() {
            for &(index, at_start) in &fed_groups {
                let request = GetGroupRequest {
                    stream: at_start.stream.clone(),
                    group: at_start.group.clone(),
                    ..Default::default()
                };
                let now = call!(client.groups().get_group(request))?;
                self.watch_one(index, &now).await?;
                // That drain has counted from `now`. The result must count dead letters and losses from the start.
                drained[index] = Drain::of_all_in(at_start.clone()).wait(client).await?;
            }
        }
        Ok(())
    }
}

/// Keeps the bar's position at the number of records that the pool has acked. This never returns.
pub async fn show_acked_records(bar: &ProgressBar, controls: &Controls) {
    while !bar.is_hidden() {
        bar.set_position(controls.status.lock().pipelines.iter().map(|pipeline| pipeline.acked).sum());
        tokio::time::sleep(BAR_UPDATE_INTERVAL).await;
    }
    std::future::pending().await
}

/// Sets the bar's message to the numbers of delayed keys, held keys and dead letters in all groups, leaving out zeros.
fn show_failures(bar: &ProgressBar, progress_of_groups: &[Progress]) {
    let mut total = Progress::default();
    for progress in progress_of_groups {
        total.add(progress);
    }
    let mut message = String::new();
    for (count, label) in [(total.delayed, "waiting to retry"), (total.held, "held"), (total.dead, "dead")] {
        if count > 0 {
            message += &format!("| {} {label} ", text::number(count));
        }
    }
    bar.set_message(message);
}
