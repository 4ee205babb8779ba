//! Asks where partitions start and end. Callers share calls: each broker has one under way at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use tokio::sync::{OwnedMutexGuard, oneshot};
use weirgate_log::{Bounds, Error, PartitionId, Result};

use super::cluster::RETRY_BACKOFF;
use super::cluster::{Cluster, Need, is_passing};
use super::native::Fault;
use super::topics::{QUICK_TIMEOUT, Topics};

const START: i64 = -2;
const END: i64 = -1;
/// Long enough for Kafka to replace a leader that has died.
const PATIENCE: Duration = Duration::from_secs(15);

/// Read-committed bounds; and, if it was asked for, the end of all that had been written just before.
type Measure = (Bounds, u64);
type Key = (Arc<str>, u32);

/// Besides the end. Each is a call of its own, and is 0 if no one wants it.
#[derive(Clone, Copy)]
pub struct Wants {
    pub start: bool,
    pub written: bool,
}

impl Wants {
    pub const BOUNDS: Self = Self { start: true, written: false };
    pub const ALL: Self = Self { start: true, written: true };
}

struct Waiter {
    key: Key,
    wants: Wants,
    answer: oneshot::Sender<Result<Measure, Fault>>,
}

pub struct Ends {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    /// By leader. There is an entry while a task serves it.
    waiting: Mutex<HashMap<i32, Vec<Waiter>>>,
    turns: Mutex<HashMap<i32, Arc<tokio::sync::Mutex<()>>>>,
}

impl Ends {
    pub fn new(cluster: Arc<Cluster>, topics: Arc<Topics>) -> Self {
        Self { cluster, topics, waiting: Mutex::default(), turns: Mutex::default() }
    }

    /// As of some moment after this call began.
    pub async fn measure(self: &Arc<Self>, partition: &PartitionId, wants: Wants) -> Result<Measure> {
        self.of_leader(partition, |leader| {
            let ((answer, answered), key) = (oneshot::channel(), (partition.stream.clone(), partition.index));
            let serve = || {
                weirgate_tasks::spawn("ask a broker for ends", self.clone().serve(leader));
                Vec::new()
            };
            self.waiting.lock().entry(leader).or_insert_with(serve).push(Waiter { key, wants, answer });
            async { answered.await.unwrap_or(Err(Fault::of(RD_KAFKA_RESP_ERR__DESTROY))) }
        })
        .await
    }

    /// `None` if no record is that late.
    pub async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<Option<u64>> {
        let key = (partition.stream.clone(), partition.index);
        let keys = std::slice::from_ref(&key);
        let ask = |leader| async move {
            let _turn = self.turn(leader).await;
            self.list(keys, timestamp.max(0), true).await.remove(0)
        };
        Ok(self.of_leader(partition, ask).await?.try_into().ok())
    }

    async fn turn(&self, leader: i32) -> OwnedMutexGuard<()> {
        let turns = self.turns.lock().entry(leader).or_default().clone();
        turns.lock_owned().await
    }

    async fn of_leader<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        partition: &PartitionId,
        ask: impl Fn(i32) -> F,
    ) -> Result<T> {
        let started = Instant::now();
        let mut backoff = RETRY_BACKOFF;
        loop {
            let leader = self.topics.of(partition).await?.topic.leaders[partition.index as usize];
            let answer =
                if leader < 0 { Err(Fault::of(RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE)) } else { ask(leader).await };
            let fault = match answer {
                Ok(answer) => return Ok(answer),
                Err(fault) => fault,
            };
            // A topic that was just made is unknown to its leaders for a moment; one that is gone fails above.
            let may_pass = is_passing(&fault)
                || matches!(fault.code, RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC);
            // With no replica left to lead it may be long, and the caller holds a turn that other partitions need.
            if !may_pass || leader < 0 || started.elapsed() > PATIENCE {
                return Err(match self.cluster.explain(fault, Need::Topic("Describe", &partition.stream)) {
                    Error::Unreachable(cause) => Error::Unreachable(format!("{partition} does not answer: {cause}")),
                    other => other,
                });
            }
            backoff.wait().await;
        }
    }

    async fn serve(self: Arc<Self>, leader: i32) {
        loop {
            // So that those who ask together are served together.
            tokio::task::yield_now().await;
            let waiters = {
                let mut waiting = self.waiting.lock();
                match waiting.get_mut(&leader).map(std::mem::take).filter(|waiters| !waiters.is_empty()) {
                    Some(waiters) => waiters,
                    None => return drop(waiting.remove(&leader)),
                }
            };
            let mut keys: Vec<_> = waiters.iter().map(|waiter| waiter.key.clone()).collect();
            keys.sort_unstable();
            keys.dedup();
            let list_if = async |is_wanted: fn(&Waiter) -> bool, what| match waiters.iter().any(is_wanted) {
                true => self.list(&keys, what, false).await,
                false => vec![Ok(0); keys.len()],
            };
            let turn = self.turn(leader).await;
            let starts = list_if(|waiter| waiter.wants.start, START).await;
            // In this order, what lies between the two ends is truly held back.
            let written = list_if(|waiter| waiter.wants.written, END).await;
            let ends = self.list(&keys, END, true).await;
            drop(turn);
            for Waiter { key, answer, .. } in waiters {
                let at = keys.binary_search(&key).unwrap_or_default();
                let offset = |all: &[Result<i64, Fault>]| {
                    u64::try_from(all[at].clone()?).map_err(|_| Fault::of(RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE))
                };
                let measure = || {
                    Ok((
                        Bounds { start: offset(&starts)?, end: offset(&ends)?.max(offset(&starts)?) },
                        offset(&written)?,
                    ))
                };
                let _ = answer.send(measure());
            }
        }
    }

    /// An answer for each of `keys`, which must differ.
    async fn list(&self, keys: &[Key], what: i64, committed: bool) -> Vec<Result<i64, Fault>> {
        let entries: Vec<_> = keys.iter().map(|(topic, partition)| (&**topic, *partition, what)).collect();
        let (mut found, missing) = match self.cluster.quick.list_offsets(&entries, committed, QUICK_TIMEOUT).await {
            Ok(all) => (
                all.into_iter().map(|(topic, index, offset)| ((topic.into(), index), offset)).collect(),
                Fault::of(RD_KAFKA_RESP_ERR__NOENT),
            ),
            Err(fault) => (BTreeMap::<Key, _>::new(), fault),
        };
        let answers: Vec<_> =
            keys.iter().map(|key| found.remove(key).unwrap_or_else(|| Err(missing.clone()))).collect();
        let mut failed: Vec<_> =
            keys.iter().zip(&answers).filter(|(_, answer)| answer.is_err()).map(|(key, _)| &*key.0).collect();
        failed.dedup();
        // The client keeps its own note of leaders, and does not mend it by itself.
        futures::future::join_all(
            failed.into_iter().map(|topic| self.cluster.quick.refresh(Some(topic), QUICK_TIMEOUT)),
        )
        .await;
        answers
    }
}
