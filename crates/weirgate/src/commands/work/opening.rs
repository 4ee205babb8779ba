//! Makes the streams and groups that a pool's pipelines need.

use std::sync::Arc;

use weirgate_api::{Group, ProduceRequest, Reason};
use weirgate_pool::{Pipeline, Settings};

use super::flags::PipelineFlags;
use crate::commands::{call, reading};
use crate::connect::Connection;

pub fn runnable(group: &Group) -> u64 {
    group.progress.unwrap_or_default().runnable
}

pub async fn open_groups(
    connection: &Connection,
    flags: &[PipelineFlags],
    settings: &mut Settings,
) -> anyhow::Result<Vec<Group>> {
    let client = &connection.client;
    // First, since one pipeline may read what another writes.
    for stream in settings.pipelines.iter().filter_map(|pipeline| pipeline.output.as_ref()) {
        // This also shows, before any record runs, whether its token may write there.
        let nothing = ProduceRequest::from(weirgate_api::rest::ProduceRequest {
            stream: stream.clone(),
            create: true,
            ..Default::default()
        });
        let written = call!(client.streams().produce(nothing));
        if written.as_ref().is_ok_and(|written| written.created) {
            tracing::info!("made stream {stream}, with 1 partition");
        } else if let Err(error) = written {
            anyhow::ensure!(error.reason() == Reason::NoSuchStream, error);
            match client.create_stream(stream, 1).await {
                Ok(()) => tracing::info!("made stream {stream}, with 1 partition"),
                Err(error) => anyhow::ensure!(error.reason() == Reason::StreamExists, error),
            }
        }
    }
    // Under interest, a group that starts late would let records go before one that starts early is there.
    let mut order: Vec<_> = (0..flags.len()).collect();
    order.sort_by_key(|index| flags[*index].source.from.as_deref().map(|from| (from != "start", from == "end")));
    let mut groups = vec![Group::default(); flags.len()];
    for index in order {
        groups[index] =
            reading::open_group(connection, flags[index].to_request(), flags[index].source.from.is_some()).await?;
        Arc::make_mut(&mut settings.pipelines[index]).has_backlog =
            runnable(&groups[index]) > 0 && !groups[index].paused;
    }
    if let Some(stream) = stream_in_a_loop(&settings.pipelines) {
        tracing::warn!(
            "the pipelines' outputs go round in a loop, into {stream}; unless the workers end it, it never ends"
        );
    }
    Ok(groups)
}

fn stream_in_a_loop(pipelines: &[Arc<Pipeline>]) -> Option<&str> {
    let mut left: Vec<_> = pipelines.iter().collect();
    while let Some(unfed) =
        left.iter().position(|one| left.iter().all(|other| other.output.as_ref() != Some(&one.stream)))
    {
        left.swap_remove(unfed);
    }
    left.first().map(|pipeline| &*pipeline.stream)
}
