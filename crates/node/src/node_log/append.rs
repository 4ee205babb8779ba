//! Turns records into chunks, appends them, and says which of them landed.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::join_all;
use weirgate_api::{Mark, RecordView, Records};
use weirgate_log::{Appending, StreamInfo};
use weirgate_record::{Chunk, ChunkBuilder};

use super::NodeLog;
use super::partitioner::Partitioner;
use crate::clock::time_of_day;
use crate::partition_key::PartitionKey;
use crate::tasks;

/// This is what became of the records of one write.
#[derive(Default)]
pub struct Appended {
    /// How many records are durable.
    pub landed: u64,
    /// The mark has the offset of the last record in each partition that took all of its records.
    pub mark: Mark,
    pub failures: Vec<AppendFailure>,
}

/// These are records for one partition that are not known to have landed.
pub struct AppendFailure {
    pub partition: u32,
    /// These are the records' indexes among those that were passed in, in order.
    pub records: Vec<usize>,
    pub error: weirgate_log::Error,
    /// Whether this is one record, which the log will never take as it is.
    pub is_refused: bool,
}

/// These are the records of one write that go to one partition.
#[derive(Default)]
struct Batch {
    full_chunks: Vec<Chunk>,
    open_chunk: ChunkBuilder,
    records: Vec<usize>,
}

/// These are records that [`NodeLog::append_around_refusals`] has yet to try together.
struct Attempt {
    partition: Option<u32>,
    records: Vec<usize>,
}

/// Adds a record to a chunk. A record with no timestamp gets `now`.
#[inline]
pub fn push_to_chunk(chunk: &mut ChunkBuilder, record: RecordView<'_>, now: i64) {
    let headers = record.headers().map(|(name, value)| (name.as_bytes(), value));
    chunk.push(record.timestamp.unwrap_or(now), record.key, record.value, headers);
}

impl NodeLog {
    /// Appends the `chosen` records, and returns once each is durable or has failed.
    ///
    /// With no `partition`, each record goes to the partition of its key.
    pub async fn append(
        &self,
        stream: &StreamInfo,
        partition: Option<u32>,
        records: &Records,
        chosen: impl IntoIterator<Item = usize>,
    ) -> Appended {
        let now = time_of_day();
        let mut partitioner = Partitioner::new(stream.layout.partitions);
        let mut batches = BTreeMap::<u32, Batch>::new();
        for index in chosen {
            let record = records.get(index);
            let size = record.size();
            let partition = partition.unwrap_or_else(|| partitioner.place(record.key, size));
            let batch = batches.entry(partition).or_default();
            if batch.open_chunk.is_full_for(size) {
                let full = std::mem::replace(&mut batch.open_chunk, ChunkBuilder::with_full_capacity());
                batch.full_chunks.extend(full.finish());
            }
            push_to_chunk(&mut batch.open_chunk, record, now);
            batch.records.push(index);
        }
        let appends = batches.into_iter().map(|(partition, mut batch)| {
            batch.full_chunks.extend(batch.open_chunk.finish());
            let appending = self.start_append(stream, partition, batch.full_chunks);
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
                    let (landed, _) = error.split_landed();
                    let landed = records.len().min(landed as usize);
                    appended.landed += landed as u64;
                    records.drain(..landed);
                    let is_refused = records.len() == 1 && error.is_about_a_record();
                    appended.failures.push(AppendFailure { partition, records, error, is_refused });
                }
            }
        }
        appended
    }

    /// Begins to append chunks to one partition. If this node must apply the stream's limits of age and size, retention
    /// is told when the append has ended.
    fn start_append(&self, stream: &StreamInfo, partition: u32, chunks: Vec<Chunk>) -> Appending {
        let appending = self.engine.append(&stream.partition(partition), chunks);
        if !stream.layout.has_limits() || self.capabilities.applies_limits {
            return appending;
        }
        // The records land even if the caller leaves, and retention must still hear of them. So a task waits for them.
        let retention_queue = self.retention_queue.clone();
        let key = PartitionKey::new(stream.id, partition);
        let task = tasks::spawn_for_call("append", appending.inspect(move |_| retention_queue.push(key)));
        task.map(|landed| landed.unwrap_or(Err(weirgate_log::Error::Closed))).boxed()
    }

    /// Appends all the records that the log will take, each once. If the log refuses a batch, this splits it in two and
    /// tries each half, until it finds the record that is refused.
    ///
    /// A key's records still land in order, because those after one that has not landed are left out too.
    pub async fn append_around_refusals(
        &self,
        stream: &StreamInfo,
        partition: Option<u32>,
        records: &Records,
    ) -> Appended {
        let mut all = Appended::default();
        let mut attempts = vec![Attempt { partition, records: (0..records.len()).collect() }];
        let mut stopped_keys = BTreeMap::<&[u8], weirgate_log::Error>::new();
        while let Some(attempt) = attempts.pop() {
            let mut chosen = Vec::with_capacity(attempt.records.len());
            for index in attempt.records {
                match records.get(index).key.and_then(|key| stopped_keys.get(key)) {
                    None => chosen.push(index),
                    Some(error) => all.failures.push(AppendFailure {
                        partition: attempt.partition.unwrap_or(0),
                        records: vec![index],
                        error: error.clone(),
                        is_refused: false,
                    }),
                }
            }
            let appended = self.append(stream, attempt.partition, records, chosen).await;
            all.landed += appended.landed;
            all.mark.merge(appended.mark);
            for mut failure in appended.failures {
                if failure.error.is_about_a_record() && failure.records.len() > 1 {
                    // The last attempt to be pushed is the first to be made.
                    let second_half = failure.records.split_off(failure.records.len() / 2);
                    attempts.push(Attempt { partition: Some(failure.partition), records: second_half });
                    attempts.push(Attempt { partition: Some(failure.partition), records: failure.records });
                } else {
                    let keys = failure.records.iter().filter_map(|index| records.get(*index).key);
                    stopped_keys.extend(keys.map(|key| (key, failure.error.clone())));
                    all.failures.push(failure);
                }
            }
        }
        all
    }
}
