//! Serves a read from the records that the partition's tail has fetched, or else fetches them as a backlog.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET;
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Fetch, PartitionId, Result};

use super::{FAR_BEHIND_OFFSETS, Reading, SMALL_READ_BYTES};
use crate::backlog::BacklogRead;
use crate::cluster::NeededRight;
use crate::consumer::Fetched;
use crate::ends::{Measurement, Wants};
use crate::ffi::ClientResult;
use crate::partition::Partition;
use crate::topics::TopicDescription;

/// A read waits this long for the tail to fetch records that are known to be there, before it fetches them itself.
const TAIL_WAIT: Duration = Duration::from_millis(50);
/// If a read of a backlog has brought nothing for this long, it is also made with a long wait.
const SLOW_READ: Duration = Duration::from_secs(2);
/// After a read that needed the long wait, all reads of the partition's backlog use the long wait for this long.
const STAYS_SLOW_FOR: Duration = Duration::from_secs(20);

impl Reading {
    /// Reads about `max_bytes` of a partition from the offset `from` on. It does not wait for new records.
    pub async fn read(self: &Arc<Self>, id: &PartitionId, from: Offset, max_bytes: usize) -> Result<Fetch> {
        let topic = self.topics.get_for(id).await?;
        let partition = self.partition(id);
        let fetch = match read_from_tail(&partition, from, max_bytes).await {
            Some(fetch) if fetch.next == from => return Ok(fetch),
            Some(fetch) => fetch,
            None => self.read_backlog(&partition, &topic, from, max_bytes).await?,
        };
        self.prepare_next_read(&partition, fetch.next).await;
        Ok(fetch)
    }

    /// Notes that a reader has read up to the offset `next`.
    ///
    /// If that is the known end and no tail has reached it, the reader would not hear of more records. So this either
    /// finds a later end, or starts a tail.
    async fn prepare_next_read(self: &Arc<Self>, partition: &Arc<Partition>, next: Offset) {
        let is_far_behind = {
            let mut state = partition.state.lock();
            state.read_at = Some(Instant::now());
            let has_more_to_read = next < state.bounds.end;
            let has_tail_there = state.tail.as_ref().is_some_and(|tail| tail.next >= next);
            if has_more_to_read || has_tail_there {
                return;
            }
            state.written_end > next + FAR_BEHIND_OFFSETS
        };
        // A reader that is far behind what is written goes on as a backlog, if a measurement shows more for it to read.
        if is_far_behind {
            let measured = self.measure(partition, Wants::BOUNDS).await;
            let has_end_moved = measured.is_ok_and(|measured| measured.bounds.end != next);
            if has_end_moved {
                return;
            }
        }
        let mut state = partition.state.lock();
        self.start_tail(partition, &mut state);
    }

    /// Reads records that the tail does not have, after checking that `from` is within the partition's bounds.
    async fn read_backlog(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        topic: &TopicDescription,
        from: Offset,
        max_bytes: usize,
    ) -> Result<Fetch> {
        let id = &partition.id;
        let known_bounds = partition.state.lock().bounds;
        // If the partition has no leader, a measurement fails at once, whereas a fetch would wait.
        let has_no_leader = topic.metadata.leaders[id.index as usize] < 0;
        let measured = if from >= known_bounds.end || has_no_leader {
            let wants = Wants { start: true, written_end: from > known_bounds.end };
            self.measure_for(partition, wants, from).await?
        } else {
            Measurement { bounds: known_bounds, written_end: 0 }
        };
        check_readable(id, from, measured)?;
        let end = measured.bounds.end;
        if from >= end {
            return Ok(Fetch { chunks: Vec::new(), next: from });
        }

        let request =
            BacklogRead { partition: id, partition_count: topic.info.layout.partitions, from, end, max_bytes };
        match self.fetch_backlog(partition, request).await? {
            Ok(Fetched { fetch, watermarks }) => {
                partition.state.lock().note_fetch(fetch.next, watermarks);
                Ok(fetch)
            }
            Err(fault) => {
                // This code means that the offset is out of range. Find out why, to report that in place of the fault.
                if fault.code == RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET {
                    self.topics.refresh(&id.stream).await?;
                    let measured = self.measure_for(partition, Wants::ALL, from).await?;
                    check_readable(id, from, measured)?;
                }
                Err(self.cluster.explain(fault, NeededRight::Topic("Read", &id.stream)))
            }
        }
    }

    /// Fetches with the pool of clients that suits the read. The two errors are those of `Backlog::read`.
    ///
    /// With tiered storage, some brokers give up a remote read when the fetch's wait is over, and answer with nothing.
    /// So a read that has brought nothing for a while is also made with a long wait, and the first answer is used.
    async fn fetch_backlog(&self, partition: &Partition, request: BacklogRead<'_>) -> Result<ClientResult<Fetched>> {
        let slow_read_at = partition.state.lock().slow_read_at;
        if slow_read_at.is_some_and(|time| time.elapsed() < STAYS_SLOW_FOR) {
            return self.slow_backlog.read(request).await;
        }
        let backlog = if request.max_bytes > SMALL_READ_BYTES { &self.large_backlog } else { &self.small_backlog };
        let second_try = async {
            tokio::time::sleep(SLOW_READ).await;
            self.slow_backlog.read(request).await
        };
        tokio::select! {
            biased;
            fetched = backlog.read(request) => fetched,
            fetched = second_try => {
                partition.state.lock().slow_read_at = Some(Instant::now());
                fetched
            }
        }
    }
}

/// Takes records from the offset `from` on from those that the partition's tail has fetched.
///
/// Returns an empty fetch if the tail is at `from` and no later record is known. Returns `None` if the tail cannot
/// serve the read, which must then be made as a backlog.
async fn read_from_tail(partition: &Partition, from: Offset, max_bytes: usize) -> Option<Fetch> {
    // Begin to listen before looking at the state, so that a move of the tail in between is not missed.
    let tail_moved = partition.tail_moved.notified();
    {
        let mut state = partition.state.lock();
        if let Some(fetch) = state.take_unread(from, max_bytes) {
            return Some(fetch);
        }
        let is_tail_at_from = state.tail.as_ref().is_some_and(|tail| tail.next == from);
        if !is_tail_at_from {
            return None;
        }
        if from >= state.bounds.end.max(state.appended_end) {
            return Some(Fetch { chunks: Vec::new(), next: from });
        }
    }
    // There are records at `from`, and the tail is about to fetch them.
    tokio::time::timeout(TAIL_WAIT, tail_moved).await.ok()?;
    partition.state.lock().take_unread(from, max_bytes)
}

/// Fails if `from` is before the partition's start or after all that is written. An offset that an open transaction
/// holds back is no error.
fn check_readable(partition: &PartitionId, from: Offset, measured: Measurement) -> Result<()> {
    let Bounds { start, end } = measured.bounds;
    if from < start {
        return Err(Error::Trimmed { partition: partition.clone(), start });
    }
    if from > end.max(measured.written_end) {
        return Err(Error::PastEnd { partition: partition.clone(), end });
    }
    Ok(())
}
