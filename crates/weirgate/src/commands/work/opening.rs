//! Creates the streams and groups that a pool's pipelines need, before the pool starts.

use std::sync::Arc;

use weirgate_api::{Group, ProduceRequest, Reason, rest};
use weirgate_client::Client;
use weirgate_pool::{Pipeline, Settings};

use super::flags::PipelineFlags;
use crate::commands::{call, reading};
use crate::connect::Connection;

pub fn runnable_records(group: &Group) -> u64 {
    group.progress.unwrap_or_default().runnable
}

/// Creates the pipelines' missing output streams and groups, and sets each pipeline's `has_backlog` in `settings`.
///
/// Returns the status of each pipeline's group. `flags`, `settings.pipelines` and the result are in the same order.
pub async fn open_groups(
    connection: &Connection,
    flags: &[PipelineFlags],
    settings: &mut Settings,
) -> anyhow::Result<Vec<Group>> {
    // The output streams come first, because one pipeline's group may read what another pipeline writes.
    for stream in settings.pipelines.iter().filter_map(|pipeline| pipeline.output.as_ref()) {
        open_output_stream(&connection.client, stream).await?;
    }
    let mut opening_order: Vec<usize> = (0..flags.len()).collect();
    opening_order.sort_by_key(|index| opening_rank(&flags[*index]));
    let mut groups = vec![Group::default(); flags.len()];
    for index in opening_order {
        let gave_position = flags[index].source.from.is_some();
        let group = reading::open_group(connection, flags[index].to_request(), gave_position).await?;
        let pipeline = Arc::make_mut(&mut settings.pipelines[index]);
        pipeline.has_backlog = runnable_records(&group) > 0 && !group.paused;
        groups[index] = group;
    }
    if let Some(stream) = stream_fed_by_a_loop(&settings.pipelines) {
        tracing::warn!(
            "the pipelines' outputs go round in a loop, into {stream}; unless the workers end it, it never ends"
        );
    }
    Ok(groups)
}

/// Creates `stream` with one partition if it is missing.
async fn open_output_stream(client: &Client, stream: &str) -> anyhow::Result<()> {
    // A write of no records also shows, before any record runs, whether the pool's token may write to the stream.
    let empty_write =
        ProduceRequest::from(rest::ProduceRequest { stream: stream.into(), create: true, ..Default::default() });
    let was_created = match call!(client.streams().produce(empty_write)) {
        Ok(response) => response.created,
        // On Kafka, a write does not create its stream.
        Err(error) if error.reason() == Reason::NoSuchStream => match client.create_stream(stream, 1).await {
            Ok(()) => true,
            Err(error) if error.reason() == Reason::StreamExists => false,
            Err(error) => return Err(error.into()),
        },
        Err(error) => return Err(error.into()),
    };
    if was_created {
        tracing::info!("made stream {stream}, with 1 partition");
    }
    Ok(())
}

/// Returns a sort key that puts first the pipelines whose groups start earliest in their streams.
///
/// The retention rule `interest` removes the records that every existing consumer has passed. So if a group that starts
/// late were created first, records could be removed before a group that starts earlier exists.
fn opening_rank(pipeline: &PipelineFlags) -> u8 {
    match pipeline.source.from.as_deref() {
        None => 0,
        Some("start") => 1,
        Some(position) if position != "end" => 2,
        Some(_) => 3,
    }
}

/// Returns a stream that is in a loop of pipelines' outputs, or that such a loop leads to. Returns `None` if there is
/// no loop.
fn stream_fed_by_a_loop(pipelines: &[Arc<Pipeline>]) -> Option<&str> {
    // Keep removing a pipeline whose stream no remaining pipeline writes to. Only a loop keeps that from removing all.
    let mut remaining: Vec<_> = pipelines.iter().collect();
    while let Some(unfed) = remaining
        .iter()
        .position(|reader| remaining.iter().all(|writer| writer.output.as_ref() != Some(&reader.stream)))
    {
        remaining.swap_remove(unfed);
    }
    remaining.first().map(|pipeline| &*pipeline.stream)
}
