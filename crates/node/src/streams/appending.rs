//! Turns records into chunks, appends them, and says which landed.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::join_all;
use weirgate_api::{Mark, RecordView, Records};
use weirgate_log::{Appending, StreamInfo};
use weirgate_record::{Chunk, ChunkBuilder};

use super::partitioner::Partitioner;
use crate::clock::time_of_day;
use crate::shard::Resources;

#[derive(Default)]
pub struct Appended {
    /// How many records are durable, and the last of them in each partition that took all of its own.
    pub landed: u64,
    pub mark: Mark,
    pub failures: Vec<Failure>,
}

/// These are records for one partition that are not known to have landed.
pub struct Failure {
    pub partition: u32,
    /// By their places among the records that were given, in order.
    pub records: Vec<usize>,
    pub error: weirgate_log::Error,
    /// Whether it is one record, which the log will never take as it is.
    pub is_refused: bool,
}

#[derive(Default)]
struct Batch {
    chunks: Vec<Chunk>,
    open: ChunkBuilder,
    records: Vec<usize>,
}

/// A record with no timestamp gets `now`.
#[inline]
pub fn push(chunk: &mut ChunkBuilder, record: RecordView<'_>, now: i64) {
    let headers = record.headers().map(|(name, value)| (name.as_bytes(), value));
    chunk.push(record.timestamp.unwrap_or(now), record.key, record.value, headers);
}

/// Appends the `chosen` records, and returns once each is durable or has failed.
pub async fn append(
    resources: &Resources,
    stream: &StreamInfo,
    partition: Option<u32>,
    records: &Records,
    chosen: impl IntoIterator<Item = usize>,
) -> Appended {
    let (mut batches, now) = (BTreeMap::<u32, Batch>::new(), time_of_day());
    let mut partitioner = Partitioner::new(stream.layout.partitions);
    for index in chosen {
        let record = records.get(index);
        let size = record.size();
        let batch = batches.entry(partition.unwrap_or_else(|| partitioner.place(record.key, size))).or_default();
        if batch.open.is_full_for(size) {
            batch.chunks.extend(std::mem::replace(&mut batch.open, ChunkBuilder::roomy()).finish());
        }
        push(&mut batch.open, record, now);
        batch.records.push(index);
    }
    let appends = batches.into_iter().map(|(partition, mut batch)| {
        batch.chunks.extend(batch.open.finish());
        let appending = start(resources, stream, partition, batch.chunks);
        async move { (partition, batch.records, appending.await) }
    });

    let mut appended = Appended::default();
    for (partition, mut records, result) in join_all(appends).await {
        match result {
            Ok(last) => {
                appended.mark.add(&stream.name, stream.id, partition, last);
                appended.landed += records.len() as u64;
            }
            Err(error) => {
                let landed = records.len().min(error.split_landed().0 as usize);
                appended.landed += landed as u64;
                records.drain(..landed);
                let is_refused = records.len() == 1 && error.is_about_a_record();
                appended.failures.push(Failure { partition, records, error, is_refused });
            }
        }
    }
    appended
}

fn start(resources: &Resources, stream: &StreamInfo, partition: u32, chunks: Vec<Chunk>) -> Appending {
    let appending = resources.log.append(&stream.partition(partition), chunks);
    if !stream.layout.has_limits() || resources.log.shared().is_some() {
        return appending;
    }
    // It lands even if the caller leaves, and must then still expire.
    let (agenda, place) = (resources.retention.clone(), (stream.id, partition));
    let task = tokio::spawn(appending.inspect(move |_| agenda.ask_for(place)));
    task.map(|landed| landed.unwrap_or(Err(weirgate_log::Error::Closed))).boxed()
}

/// Appends all that the log will take, each record once. It finds those that the log refuses by halving.
///
/// A key's records still land in order: those after one that has not landed are left out too.
pub async fn append_around_refusals(
    resources: &Resources,
    stream: &StreamInfo,
    partition: Option<u32>,
    records: &Records,
) -> Appended {
    let (mut all, mut parts) = (Appended::default(), vec![(partition, Vec::from_iter(0..records.len()))]);
    let mut stopped_keys = BTreeMap::<&[u8], weirgate_log::Error>::new();
    while let Some((partition, mut part)) = parts.pop() {
        part.retain(|index| match records.get(*index).key.and_then(|key| stopped_keys.get(key)) {
            None => true,
            Some(error) => {
                let (partition, error) = (partition.unwrap_or(0), error.clone());
                all.failures.push(Failure { partition, records: vec![*index], error, is_refused: false });
                false
            }
        });
        let Appended { landed, mark, failures } = append(resources, stream, partition, records, part).await;
        all.landed += landed;
        all.mark.merge(mark);
        for mut failure in failures {
            if failure.error.is_about_a_record() && failure.records.len() > 1 {
                let later = failure.records.split_off(failure.records.len() / 2);
                parts.extend([later, failure.records].map(|half| (Some(failure.partition), half)));
                continue;
            }
            let keys = failure.records.iter().filter_map(|index| records.get(*index).key);
            stopped_keys.extend(keys.map(|key| (key, failure.error.clone())));
            all.failures.push(failure);
        }
    }
    all
}
