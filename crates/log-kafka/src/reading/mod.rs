//! Reads and watches partitions. This file keeps each partition's bounds up to date, `reads` serves reads, and `tail`
//! follows the ends of watched partitions.
//!
//! The fetches of a tail or a backlog say where a partition ends. A watched partition that has no tail is measured once
//! a second, unless its records are flowing and no tail is wanted.

mod reads;
mod tail;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_ids::Offset;
use weirgate_log::{Bounds, Error, Freshness, PartitionId, READ_BYTES, Result, Watcher};

use super::backlog::Backlog;
use super::cluster::{ClientSettings, Cluster};
use super::consumer::Consumer;
use super::ends::{Ends, Measurement, Wants};
use super::partition::Partition;
use super::topics::{QUICK_TIMEOUT, Topics};

/// [`Reading::poll`] runs this often.
const POLL_EVERY: Duration = Duration::from_secs(1);
/// A partition that no one watches is forgotten once it has not been read or measured for this long.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// An end that is lower than expected is measured again up to this many times before it is believed.
///
/// Such an end may come from a topic that was created again, or from a leader that does not know that it was replaced.
/// Once is not enough: each try first asks who leads, and may be told by that same outdated broker.
const MAX_REMEASUREMENTS: u32 = 10;
/// This is the pause before each of the [`MAX_REMEASUREMENTS`].
const REMEASURE_PAUSE: Duration = Duration::from_millis(100);
/// Reads of up to this size have clients of their own, which fetch little.
const SMALL_READ_BYTES: usize = 64 << 10;
/// A broker waits this long to fill a usual fetch of a backlog. It is short, because a new feed has to wait for the
/// fetch that is in flight.
const SHORT_FETCH_WAIT: Duration = Duration::from_millis(10);
/// A broker gets this long to fill a fetch of records that it is slow to find.
const LONG_FETCH_WAIT: Duration = Duration::from_secs(5);
/// A reader or a tail that is more than this many offsets behind counts as far from the end.
const FAR_BEHIND_OFFSETS: u64 = 20_000;

/// Reads a set of topics, with clients of its own. There is one for the user's topics, and one for the internal topics.
pub struct Reading {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    ends: Arc<Ends>,
    /// All tails share this consumer, which is created for the first of them. It is `None` if that failed.
    tail_consumer: OnceLock<Option<Arc<Consumer>>>,
    /// Every client that this creates has these settings too.
    extra_settings: ClientSettings,
    /// This serves reads of up to [`SMALL_READ_BYTES`].
    small_backlog: Backlog,
    large_backlog: Backlog,
    /// This serves reads of records that a broker is slow to find, with [`LONG_FETCH_WAIT`].
    slow_backlog: Backlog,
    partitions: Mutex<HashMap<PartitionId, Arc<Partition>>>,
    /// The tails of all partitions together have fetched this much that no one has read yet.
    total_unread_bytes: Arc<AtomicUsize>,
}

/// Says which offsets a partition holds, and how far it has been written.
pub struct Extent {
    pub bounds: Bounds,
    /// This is the end of all that is written, committed or not. It may be 0 if the caller wanted only the bounds.
    pub written_end: Offset,
    /// This is true if no broker was asked, so that the offsets are only as of the last fetch or measurement.
    pub is_cached: bool,
}

impl Reading {
    /// Creates a `Reading`, and starts the task that polls its partitions. That task ends once the `Reading` is
    /// dropped.
    pub fn start(
        cluster: &Arc<Cluster>,
        topics: &Arc<Topics>,
        ends: &Arc<Ends>,
        extra_settings: ClientSettings,
    ) -> Arc<Self> {
        let reading = Arc::new(Self {
            cluster: cluster.clone(),
            topics: topics.clone(),
            ends: ends.clone(),
            tail_consumer: OnceLock::new(),
            small_backlog: Backlog::new(cluster, SMALL_READ_BYTES, SHORT_FETCH_WAIT, &extra_settings),
            large_backlog: Backlog::new(cluster, READ_BYTES, SHORT_FETCH_WAIT, &extra_settings),
            slow_backlog: Backlog::new(cluster, READ_BYTES, LONG_FETCH_WAIT, &extra_settings),
            extra_settings,
            partitions: Mutex::default(),
            total_unread_bytes: Arc::default(),
        });
        let weak = Arc::downgrade(&reading);
        weirgate_tasks::spawn("poll Kafka's partitions", async move {
            while let Some(reading) = weak.upgrade() {
                reading.poll();
                // Do not keep the `Reading` alive during the pause.
                drop(reading);
                tokio::time::sleep(POLL_EVERY).await;
            }
        });
        reading
    }

    /// Returns what is known of a partition, which is nothing yet if it is new or has been forgotten.
    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let new = || Arc::new(Partition { id: id.clone(), state: Mutex::default(), tail_moved: Default::default() });
        self.partitions.lock().entry(id.clone()).or_insert_with(new).clone()
    }

    /// Does the periodic work: stops idle feeds, and polls or forgets each partition.
    fn poll(self: &Arc<Self>) {
        self.small_backlog.stop_idle_feeds();
        self.large_backlog.stop_idle_feeds();
        self.slow_backlog.stop_idle_feeds();
        self.partitions.lock().retain(|_, partition| self.poll_partition(partition));
    }

    /// Stops a partition's tail if that is unused, and measures the partition if its watchers have no other way to hear
    /// of new records. Returns true if the partition is still needed, and false if it can be forgotten.
    fn poll_partition(self: &Arc<Self>, partition: &Arc<Partition>) -> bool {
        let mut state = partition.state.lock();
        state.stop_tail_if_unused();
        // The map has one reference. Any other belongs to a read, an append or a measurement that is under way.
        let is_in_use = Arc::strong_count(partition) > 1;
        if is_in_use {
            return true;
        }
        if !state.is_watched() {
            let last_used_at = state.bounds_measured_at.max(state.read_at);
            return last_used_at.is_some_and(|time| time.elapsed() < FORGET_AFTER);
        }
        let needs_new_end = state.wants_tail || !state.is_flowing();
        if state.tail.is_none() && needs_new_end {
            self.measure_in_background(partition.clone());
        }
        true
    }

    /// Starts a task that measures a partition. If the stream is gone, the watchers are woken so that they find that
    /// out.
    fn measure_in_background(self: &Arc<Self>, partition: Arc<Partition>) {
        let reading = self.clone();
        weirgate_tasks::spawn("measure a partition", async move {
            if let Err(Error::NoSuchStream(_)) = reading.measure(&partition, Wants::BOUNDS).await {
                partition.state.lock().tell_watchers();
            }
        });
    }

    /// Adds a watcher to a partition. Unless the partition has a tail, one is started once its end has been measured.
    pub fn watch(self: &Arc<Self>, id: &PartitionId, watcher: Weak<dyn Watcher>) {
        let partition = self.partition(id);
        let mut state = partition.state.lock();
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(watcher);
        if state.tail.is_none() && !state.wants_tail {
            state.wants_tail = true;
            self.measure_in_background(partition.clone());
        }
    }

    /// Returns a partition's extent. It asks the partition's leader, unless what is already known satisfies
    /// `freshness`.
    pub async fn extent(self: &Arc<Self>, id: &PartitionId, freshness: Freshness) -> Result<Extent> {
        let partition = self.partition(id);
        // This fails if the stream has been deleted, which a cached extent would not show.
        self.topics.get_for(id).await?;
        if let Some(extent) = cached_extent(&partition, freshness) {
            return Ok(extent);
        }
        let wants = match freshness {
            Freshness::Exact | Freshness::Flowing => Wants::ALL,
            Freshness::End => Wants { start: false, written_end: true },
            Freshness::Reaching(_) => Wants::BOUNDS,
        };
        let Measurement { bounds, written_end } = self.measure(&partition, wants).await?;
        Ok(Extent { bounds, written_end, is_cached: false })
    }

    /// Does what [`Self::measure_for`] does, for a caller that has reached no particular offset.
    async fn measure(self: &Arc<Self>, partition: &Arc<Partition>, wants: Wants) -> Result<Measurement> {
        self.measure_for(partition, wants, 0).await
    }

    /// Measures a partition for a caller that has already `reached` an offset, and updates what is known of it. This
    /// also starts the partition's tail, if one is wanted.
    ///
    /// An end that is before `reached`, or before the known end, is measured again before it is believed.
    pub async fn measure_for(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        wants: Wants,
        reached: Offset,
    ) -> Result<Measurement> {
        let known_end = partition.state.lock().bounds.end;
        let mut measured = self.ends.measure(&partition.id, wants).await?;
        for _ in 0..MAX_REMEASUREMENTS {
            let has_gone_back = measured.bounds.end < known_end;
            let is_before_caller = measured.bounds.end.max(measured.written_end) < reached;
            if !has_gone_back && !is_before_caller {
                break;
            }
            tokio::time::sleep(REMEASURE_PAUSE).await;
            let _ = self.cluster.quick.refresh_metadata(Some(&partition.id.stream), QUICK_TIMEOUT).await;
            measured = self.ends.measure(&partition.id, wants).await?;
        }

        let mut state = partition.state.lock();
        if measured.bounds.end < known_end {
            state.reset();
        }
        state.advance_bounds(measured.bounds);
        let now = Instant::now();
        state.end_measured_at = Some(now);
        if wants.start {
            state.bounds_measured_at = Some(now);
        }
        if state.wants_tail {
            self.start_tail(partition, &mut state);
        }
        Ok(Measurement { bounds: state.bounds, written_end: measured.written_end })
    }
}

/// Returns a partition's extent as it is already known, or `None` if that is not new enough for `freshness`.
fn cached_extent(partition: &Partition, freshness: Freshness) -> Option<Extent> {
    let state = partition.state.lock();
    let is_new_enough = match freshness {
        Freshness::Exact | Freshness::End => false,
        Freshness::Flowing => state.is_flowing() && state.bounds_measured_at.is_some(),
        Freshness::Reaching(offset) => {
            offset <= state.bounds.end && state.bounds_measured_at.is_some_and(|time| time.elapsed() < POLL_EVERY)
        }
    };
    let written_end = state.written_end.max(state.appended_end);
    is_new_enough.then_some(Extent { bounds: state.bounds, written_end, is_cached: true })
}
