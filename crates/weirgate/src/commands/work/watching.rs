//! Follows a pool's groups to the end of a drain, and shows their progress.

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

/// With `drains`, it returns when all have drained, and so has what they wrote for each other.
pub async fn watch(
    connection: &Connection,
    groups: &[Group],
    pipelines: &[Arc<Pipeline>],
    drains: bool,
    bar: &ProgressBar,
) -> Result<Vec<Drained>, Error> {
    let (client, latest) = (&connection.client, std::cell::RefCell::new(vec![Progress::default(); groups.len()]));
    let watch_one = async |index: usize, from: &Group| {
        let seen = |status: &Group| {
            latest.borrow_mut()[index] = status.progress.unwrap_or_default();
            show(bar, &latest.borrow());
        };
        reading::watch(connection, from, drains, seen).await
    };
    // One that is stuck fails the drain, once the others have had theirs.
    let to_its_end = async |(index, group)| match watch_one(index, group).await {
        Err(error) if error.reason() != Reason::Stuck => Err(error),
        ending => Ok(ending),
    };
    let endings = try_join_all(groups.iter().enumerate().map(to_its_end)).await?;
    let mut drained = endings.into_iter().collect::<Result<Vec<_>, _>>()?;
    let is_fed =
        |(_, group): &(usize, &Group)| pipelines.iter().any(|other| other.output.as_ref() == Some(&group.stream));
    let fed: Vec<_> = groups.iter().enumerate().filter(is_fed).collect();
    // No chain is longer than this, unless it is a loop.
    for _ in 0..fed.len() {
        for &(index, at_start) in &fed {
            let request = GetGroupRequest {
                stream: at_start.stream.clone(),
                group: at_start.group.clone(),
                ..Default::default()
            };
            watch_one(index, &call!(client.groups().get_group(request))?).await?;
            drained[index] = Drain::of_all_in(at_start.clone()).wait(client).await?;
        }
    }
    Ok(drained)
}

pub async fn follow(bar: &ProgressBar, controls: &Controls) {
    while !bar.is_hidden() {
        bar.set_position(controls.status.lock().pipelines.iter().map(|one| one.acked).sum());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    std::future::pending().await
}

fn show(bar: &ProgressBar, each: &[Progress]) {
    let mut sum = Progress::default();
    each.iter().for_each(|one| sum.add(one));
    let counts = [(sum.delayed, "waiting to retry"), (sum.held, "held"), (sum.dead, "dead")];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    bar.set_message(counts.map(|(count, what)| format!("| {} {what} ", text::number(count))).collect::<String>());
}
