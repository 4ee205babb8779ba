//! Asks where partitions start and end.
//!
//! Each broker has one call under way at a time. The callers that arrive meanwhile share the next call.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use tokio::sync::{OwnedMutexGuard, oneshot};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, PartitionId, Result};

use super::cluster::{Cluster, NeededRight, RETRY_BACKOFF, is_transient};
use super::ffi::{ClientResult, Fault, Isolation, PartitionOffset};
use super::partition::PartitionName;
use super::topics::{QUICK_TIMEOUT, Topics};

/// A call to a partition's leader is retried for this long, which is enough for Kafka to replace a leader that has
/// died.
const RETRY_FOR: Duration = Duration::from_secs(15);

/// Holds what a leader has said of one partition's offsets.
#[derive(Clone, Copy)]
pub struct Measurement {
    /// These are the bounds for a reader of committed records.
    pub bounds: Bounds,
    /// This is the end of all that had been written, committed or not, just before `bounds.end` was asked for.
    pub written_end: Offset,
}

/// Says which parts of a [`Measurement`] a caller needs besides the end.
///
/// Each part costs a call of its own. It is 0 in the answer if none of the callers who share that answer wants it.
#[derive(Clone, Copy)]
pub struct Wants {
    pub start: bool,
    pub written_end: bool,
}

impl Wants {
    pub const BOUNDS: Self = Self { start: true, written_end: false };
    pub const ALL: Self = Self { start: true, written_end: true };
}

/// A waiter is a caller that waits for the next measurement of a partition.
struct Waiter {
    partition: PartitionName,
    wants: Wants,
    answer: oneshot::Sender<ClientResult<Measurement>>,
}

/// Sends each question about a partition's offsets to that partition's leader.
pub struct Ends {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    /// These are the waiters for each leader, by its broker id. A leader has an entry exactly while a task serves it.
    waiters: Mutex<HashMap<i32, Vec<Waiter>>>,
    /// Each leader has a lock, by its broker id, which is held while that leader is being asked.
    call_locks: Mutex<HashMap<i32, Arc<tokio::sync::Mutex<()>>>>,
}

impl Ends {
    pub fn new(cluster: Arc<Cluster>, topics: Arc<Topics>) -> Self {
        Self { cluster, topics, waiters: Mutex::default(), call_locks: Mutex::default() }
    }

    /// Measures a partition as of some moment after this call began.
    pub async fn measure(self: &Arc<Self>, partition: &PartitionId, wants: Wants) -> Result<Measurement> {
        self.ask_leader(partition, |leader| {
            let answered = self.add_waiter(leader, partition, wants);
            async move { answered.await.unwrap_or(Err(Fault::of(RD_KAFKA_RESP_ERR__DESTROY))) }
        })
        .await
    }

    /// Returns the offset of the first record whose timestamp is at least `timestamp`, or `None` if there is no such
    /// record.
    pub async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<Option<Offset>> {
        let name = PartitionName::of(partition);
        let names = std::slice::from_ref(&name);
        // A negative timestamp would be taken as asking for the start or the end.
        let timestamp = timestamp.max(0);
        let ask = |leader| async move {
            let _one_call_at_a_time = self.lock_leader(leader).await;
            self.list_offsets(names, timestamp, Isolation::ReadCommitted).await.remove(0)
        };
        let offset = self.ask_leader(partition, ask).await?;
        Ok(Offset::try_from(offset).ok())
    }

    /// Waits until no call to `leader` is under way. No other call begins until the returned guard is dropped.
    async fn lock_leader(&self, leader: i32) -> OwnedMutexGuard<()> {
        let lock = self.call_locks.lock().entry(leader).or_default().clone();
        lock.lock_owned().await
    }

    /// Calls `ask` with the broker id of the partition's leader. After a fault that may be temporary, it looks the
    /// leader up again and retries, for up to [`RETRY_FOR`].
    async fn ask_leader<T, F: Future<Output = ClientResult<T>>>(
        &self,
        partition: &PartitionId,
        ask: impl Fn(i32) -> F,
    ) -> Result<T> {
        let started = Instant::now();
        let mut backoff = RETRY_BACKOFF;
        loop {
            let leader = self.topics.get_for(partition).await?.metadata.leaders[partition.index as usize];
            // A partition with no replica left to lead it may stay so for a long time. This does not wait for that,
            // because the caller may hold one of the node's few I/O permits, which other partitions need.
            if leader < 0 {
                return Err(self.explain(Fault::of(RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE), partition));
            }
            let fault = match ask(leader).await {
                Ok(answer) => return Ok(answer),
                Err(fault) => fault,
            };
            // A new topic is unknown to its leaders for a moment. If the topic is really gone, `get_for` fails above.
            let is_unknown_topic =
                matches!(fault.code, RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC);
            let may_be_temporary = is_transient(&fault) || is_unknown_topic;
            if !may_be_temporary || started.elapsed() > RETRY_FOR {
                return Err(self.explain(fault, partition));
            }
            backoff.wait().await;
        }
    }

    /// Turns a fault into an error for the user, which names the partition if its leader cannot be reached.
    fn explain(&self, fault: Fault, partition: &PartitionId) -> Error {
        match self.cluster.explain(fault, NeededRight::Topic("Describe", &partition.stream)) {
            Error::Unreachable(cause) => Error::Unreachable(format!("{partition} does not answer: {cause}")),
            other => other,
        }
    }

    /// Adds a waiter for the next call to `leader`, and starts a task to serve that leader unless one is running.
    fn add_waiter(
        self: &Arc<Self>,
        leader: i32,
        partition: &PartitionId,
        wants: Wants,
    ) -> oneshot::Receiver<ClientResult<Measurement>> {
        let (answer, answered) = oneshot::channel();
        let waiter = Waiter { partition: PartitionName::of(partition), wants, answer };
        let mut waiters = self.waiters.lock();
        match waiters.entry(leader) {
            Entry::Occupied(entry) => entry.into_mut().push(waiter),
            Entry::Vacant(entry) => {
                weirgate_tasks::spawn("ask a broker for ends", self.clone().serve(leader));
                entry.insert(vec![waiter]);
            }
        }
        answered
    }

    /// Answers a leader's waiters, a batch at a time, until there are none.
    async fn serve(self: Arc<Self>, leader: i32) {
        loop {
            // Let other tasks add their waiters first, so that those who ask together are served together.
            tokio::task::yield_now().await;
            let Some(waiters) = self.take_waiters(leader) else { return };
            self.answer_together(leader, waiters).await;
        }
    }

    /// Takes all of a leader's waiters. If there are none, removes the leader's entry and returns `None`, and the task
    /// that serves the leader must then end.
    fn take_waiters(&self, leader: i32) -> Option<Vec<Waiter>> {
        let mut waiters = self.waiters.lock();
        let taken = std::mem::take(waiters.get_mut(&leader)?);
        if taken.is_empty() {
            waiters.remove(&leader);
            return None;
        }
        Some(taken)
    }

    /// Measures the partitions of all `waiters` with at most three calls to their leader, and answers each waiter.
    async fn answer_together(&self, leader: i32, waiters: Vec<Waiter>) {
        let mut partitions: Vec<_> = waiters.iter().map(|waiter| waiter.partition.clone()).collect();
        partitions.sort_unstable();
        partitions.dedup();
        let wants_starts = waiters.iter().any(|waiter| waiter.wants.start);
        let wants_written_ends = waiters.iter().any(|waiter| waiter.wants.written_end);

        let one_call_at_a_time = self.lock_leader(leader).await;
        let starts = if wants_starts {
            self.list_offsets(&partitions, PartitionOffset::START, Isolation::ReadUncommitted).await
        } else {
            vec![Ok(0); partitions.len()]
        };
        // Ask for the written end before the committed end. Then any offsets between the two are really held back by a
        // transaction, and were not just written between the calls.
        let written_ends = if wants_written_ends {
            self.list_offsets(&partitions, PartitionOffset::END, Isolation::ReadUncommitted).await
        } else {
            vec![Ok(0); partitions.len()]
        };
        let ends = self.list_offsets(&partitions, PartitionOffset::END, Isolation::ReadCommitted).await;
        drop(one_call_at_a_time);

        for Waiter { partition, answer, .. } in waiters {
            let at = partitions.binary_search(&partition).unwrap_or_default();
            let _ = answer.send(to_measurement(&starts[at], &ends[at], &written_ends[at]));
        }
    }

    /// Makes one call, and returns an answer for each of `partitions`, in order. No partition may be there twice.
    ///
    /// `query` is a timestamp, [`PartitionOffset::START`] or [`PartitionOffset::END`].
    async fn list_offsets(
        &self,
        partitions: &[PartitionName],
        query: i64,
        isolation: Isolation,
    ) -> Vec<ClientResult<i64>> {
        let queries: Vec<_> = partitions
            .iter()
            .map(|name| PartitionOffset { topic: &name.topic, partition: name.index, offset: query })
            .collect();
        let mut found = BTreeMap::new();
        let fault_if_missing = match self.cluster.quick.list_offsets(&queries, isolation, QUICK_TIMEOUT).await {
            Ok(answers) => {
                for answer in answers {
                    found.insert(PartitionName { topic: answer.topic.into(), index: answer.partition }, answer.offset);
                }
                Fault::of(RD_KAFKA_RESP_ERR__NOENT)
            }
            Err(fault) => fault,
        };
        let answers: Vec<_> =
            partitions.iter().map(|name| found.remove(name).unwrap_or_else(|| Err(fault_if_missing.clone()))).collect();

        // The client keeps its own record of who leads each partition, and does not correct it after such a failure.
        let failed_topics = topics_with_failures(partitions, &answers);
        futures::future::join_all(
            failed_topics.into_iter().map(|topic| self.cluster.quick.refresh_metadata(Some(topic), QUICK_TIMEOUT)),
        )
        .await;
        answers
    }
}

/// Returns the topics of those `partitions` whose answer is a fault. If `partitions` are sorted, no topic comes twice.
fn topics_with_failures<'a>(partitions: &'a [PartitionName], answers: &[ClientResult<i64>]) -> Vec<&'a str> {
    let failed = partitions.iter().zip(answers).filter(|(_, answer)| answer.is_err());
    let mut topics: Vec<&str> = failed.map(|(name, _)| &*name.topic).collect();
    topics.dedup();
    topics
}

/// Combines a partition's three answers. The end is raised to the start if it is below that.
fn to_measurement(
    start: &ClientResult<i64>,
    end: &ClientResult<i64>,
    written_end: &ClientResult<i64>,
) -> ClientResult<Measurement> {
    let start = to_offset(start)?;
    let end = to_offset(end)?.max(start);
    Ok(Measurement { bounds: Bounds { start, end }, written_end: to_offset(written_end)? })
}

/// Converts a broker's answer to an offset. A negative answer means that the broker does not have the offset yet.
fn to_offset(answer: &ClientResult<i64>) -> ClientResult<Offset> {
    Offset::try_from(answer.clone()?).map_err(|_| Fault::of(RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE))
}
