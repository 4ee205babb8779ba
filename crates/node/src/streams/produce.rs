//! Turns records into chunks and appends them.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::join_all;
use weirgate_api::{Error, Mark, ProduceRequest, ProduceResponse, Reason, RecordView, Records, limits, text};
use weirgate_log::StreamInfo;
use weirgate_record::{Chunk, ChunkBuilder};

use super::partitioner::Partitioner;
use super::{find_or_create, position};
use crate::clock::time_of_day;
use crate::shard::Resources;
use crate::{Core, Result, from_log};

pub async fn produce(core: &Core, request: ProduceRequest) -> Result<ProduceResponse> {
    let size = |record: RecordView<'_>| limits::check_record_size(record.size()).map(|()| record.size());
    let bytes = request.records.iter().map(size).sum::<Result<usize>>()?;
    let (stream, created) = match request.create && !core.is_shared() && request.partition.unwrap_or(0) == 0 {
        true => {
            find_or_create(core.log(), &request.stream).await.inspect(|(stream, _)| _ = core.catalog.see(stream))?
        }
        false => (core.stream(&request.stream).await.map_err(advise)?, false),
    };
    position::partitions(&stream, request.partition)?;
    let mark = append(&core.resources, &stream, request.partition, &request.records).await?;
    crate::metrics::count_produced(request.records.len(), bytes);
    Ok(ProduceResponse { records: request.records.len() as u64, mark: mark.to_string(), created })
}

fn advise(error: Error) -> Error {
    match error.reason() {
        Reason::NoSuchStream => {
            Error::new(Reason::NoSuchStream, format!("{error}, and `weirgate stream create` makes one"))
        }
        _ => error,
    }
}

#[derive(Default)]
struct Batch {
    chunks: Vec<Chunk>,
    open: ChunkBuilder,
    records: u64,
}

/// A record with no timestamp gets `now`.
#[inline]
pub fn push(chunk: &mut ChunkBuilder, record: RecordView<'_>, now: i64) {
    let headers = record.headers().map(|(name, value)| (name.as_bytes(), value));
    chunk.push(record.timestamp.unwrap_or(now), record.key, record.value, headers);
}

/// Returns once every record is durable.
pub async fn append(
    resources: &Resources,
    stream: &StreamInfo,
    partition: Option<u32>,
    records: &Records,
) -> Result<Mark> {
    let (mut batches, now) = (BTreeMap::<u32, Batch>::new(), time_of_day());
    let mut partitioner = Partitioner::new(stream.layout.partitions);
    for record in records.iter() {
        let size = record.size();
        let batch = batches.entry(partition.unwrap_or_else(|| partitioner.place(record.key, size))).or_default();
        if batch.open.is_full_for(size) {
            batch.chunks.extend(std::mem::replace(&mut batch.open, ChunkBuilder::roomy()).finish());
        }
        push(&mut batch.open, record, now);
        batch.records += 1;
    }
    let appends = batches.into_iter().map(|(index, mut batch)| {
        batch.chunks.extend(batch.open.finish());
        let appending = resources.log.append(&stream.partition(index), batch.chunks);
        let agenda =
            (stream.layout.has_limits() && resources.log.shared().is_none()).then(|| resources.retention.clone());
        let landing = match agenda.zip(Some((stream.id, index))) {
            None => appending,
            // It lands even if the caller leaves, and must then still expire.
            Some((agenda, place)) => {
                let task = tokio::spawn(appending.inspect(move |_| agenda.ask_for(place)));
                task.map(|landed| landed.unwrap_or(Err(weirgate_log::Error::Closed))).boxed()
            }
        };
        async move { (index, batch.records, landing.await) }
    });

    let (mut mark, mut written, mut failure) = (Mark::default(), Vec::new(), None::<weirgate_log::Error>);
    for (index, count, landed) in join_all(appends).await {
        match landed {
            Ok(last) => {
                mark.add(&stream.name, stream.id, index, last);
                written.push((index, count));
            }
            Err(error) => failure = failure.filter(|earlier| !earlier.wrote_nothing()).or(Some(error)),
        }
    }
    failure.map_or(Ok(mark), |error| Err(explain(error, &written)))
}

fn explain(error: weirgate_log::Error, written: &[(u32, u64)]) -> Error {
    if error.wrote_nothing() && written.is_empty() {
        return from_log(error);
    }
    let count = text::count(written.iter().map(|(_, count)| count).sum(), "record");
    let partitions: Vec<_> = written.iter().map(|(index, _)| index).collect();
    let rest = if error.wrote_nothing() { "the rest were not" } else { "the rest may have been" };
    Error::new(
        Reason::PartlyWritten,
        format!("{error}. Of this batch, {count} for the partitions {partitions:?} were written, and {rest}"),
    )
}
