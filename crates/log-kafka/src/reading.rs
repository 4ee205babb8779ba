//! Reads and watches partitions. While records flow, ends come from the fetches; otherwise they are asked for together.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET;
use tokio_util::task::AbortOnDropHandle;
use weirgate_log::{Bounds, Error, Fetch, Freshness, PartitionId, READ_BYTES, Result, Watcher};

use super::backlog::Backlog;
use super::cluster::{ClientSettings, Cluster, Need};
use super::consumer::Consumer;
use super::ends::{Ends, Wants};
use super::native::Fault;
use super::partition::{Partition, State, Tail};
use super::topics::{Described, QUICK_TIMEOUT, Topics};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// An end that has gone back may be from a topic made again, or from a leader that does not know that it was replaced.
/// Each look first asks who leads, and may be told by that same broker.
const SECOND_LOOKS: u32 = 10;
/// Reads of up to this size have clients of their own, which fetch little.
const SMALL_READ: usize = 64 << 10;
/// How long a fetch of a backlog waits for records. A feed that starts waits behind the fetch in flight, so it is brief.
const BRIEF_FETCH: Duration = Duration::from_millis(10);
const PATIENT_FETCH: Duration = Duration::from_secs(5);
/// After a read that takes this long, its partition is read patiently for a while.
const SLOW_READ: Duration = Duration::from_secs(2);
const PATIENT_FOR: Duration = Duration::from_secs(20);
/// A reader that is this many offsets behind what is written is not at the tail yet.
const FAR: u64 = 20_000;
/// How long a read waits for the tail to bring what is known to be there.
const TAIL_WAIT: Duration = Duration::from_millis(50);
/// A feed that starts waits this long behind idle ones. librdkafka's queue is never the limit: see `partition`.
const TAIL: [(&str, &str); 3] =
    [("fetch.wait.max.ms", "250"), ("fetch.max.bytes", "9000000"), ("fetch.queue.backoff.ms", "5")];

pub struct Reading {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    ends: Arc<Ends>,
    tails: OnceLock<Result<Arc<Consumer>>>,
    more_settings: ClientSettings,
    /// For small reads, and for large.
    backlogs: [Backlog; 2],
    /// For records that a broker is slow to find.
    patient_backlog: Backlog,
    partitions: Mutex<HashMap<PartitionId, Arc<Partition>>>,
    unread_bytes: Arc<AtomicUsize>,
}

impl Reading {
    pub fn start(
        cluster: &Arc<Cluster>,
        topics: &Arc<Topics>,
        ends: &Arc<Ends>,
        more_settings: ClientSettings,
    ) -> Arc<Self> {
        let reading = Arc::new(Self {
            cluster: cluster.clone(),
            topics: topics.clone(),
            ends: ends.clone(),
            tails: OnceLock::new(),
            backlogs: [SMALL_READ, READ_BYTES].map(|bytes| Backlog::new(cluster, bytes, BRIEF_FETCH, &more_settings)),
            patient_backlog: Backlog::new(cluster, READ_BYTES, PATIENT_FETCH, &more_settings),
            more_settings,
            partitions: Mutex::default(),
            unread_bytes: Arc::default(),
        });
        let weak = Arc::downgrade(&reading);
        weirgate_tasks::spawn("poll Kafka's partitions", async move {
            while weak.upgrade().inspect(Self::poll).is_some() {
                tokio::time::sleep(POLL_EVERY).await;
            }
        });
        reading
    }

    pub fn partition(&self, id: &PartitionId) -> Arc<Partition> {
        let new = || Arc::new(Partition { id: id.clone(), state: Mutex::default(), news: Default::default() });
        self.partitions.lock().entry(id.clone()).or_insert_with(new).clone()
    }

    fn poll(self: &Arc<Self>) {
        self.backlogs.iter().chain([&self.patient_backlog]).for_each(Backlog::stop_idle_feeds);
        self.partitions.lock().retain(|_, partition| {
            let mut state = partition.state.lock();
            state.stop_tail_if_unused();
            let is_in_use = Arc::strong_count(partition) > 1;
            if state.is_watched() && state.tail.is_none() && (state.wants_tail || !state.is_flowing()) && !is_in_use {
                self.measure_later(partition.clone());
            }
            is_in_use
                || state.is_watched()
                || state.measured_at.max(state.read_at).is_some_and(|time| time.elapsed() < 600 * POLL_EVERY)
        });
    }

    fn measure_later(self: &Arc<Self>, partition: Arc<Partition>) {
        let reading = self.clone();
        weirgate_tasks::spawn("measure a partition", async move {
            if let Err(Error::NoSuchStream(_)) = reading.measure(&partition, Wants::BOUNDS).await {
                partition.state.lock().tell_watchers();
            }
        });
    }

    pub fn watch(self: &Arc<Self>, id: &PartitionId, watcher: Weak<dyn Watcher>) {
        let partition = self.partition(id);
        let mut state = partition.state.lock();
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(watcher);
        if state.tail.is_none() && !std::mem::replace(&mut state.wants_tail, true) {
            self.measure_later(partition.clone());
        }
    }

    /// The bounds; the end of all that is written; and whether that is only as of the last fetch.
    pub async fn usage(self: &Arc<Self>, id: &PartitionId, freshness: Freshness) -> Result<(Bounds, u64, bool)> {
        let partition = self.partition(id);
        self.topics.of(id).await?;
        {
            let state = partition.state.lock();
            let is_enough = match freshness {
                Freshness::Exact | Freshness::End => false,
                Freshness::Flowing => state.is_flowing() && state.measured_at.is_some(),
                Freshness::Reaching(offset) => {
                    offset <= state.bounds.end && state.measured_at.is_some_and(|time| time.elapsed() < POLL_EVERY)
                }
            };
            if is_enough {
                return Ok((state.bounds, state.written.max(state.appended), true));
            }
        }
        let wants = Wants { start: freshness != Freshness::End, written: !matches!(freshness, Freshness::Reaching(_)) };
        let (bounds, written) = self.measure(&partition, wants).await?;
        Ok((bounds, written, false))
    }

    async fn measure(self: &Arc<Self>, partition: &Arc<Partition>, wants: Wants) -> Result<(Bounds, u64)> {
        self.measure_for(partition, wants, 0).await
    }

    pub async fn measure_for(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        wants: Wants,
        reached: u64,
    ) -> Result<(Bounds, u64)> {
        let known = partition.state.lock().bounds.end;
        let (mut bounds, mut written) = self.ends.measure(&partition.id, wants).await?;
        for _ in 0..SECOND_LOOKS {
            if bounds.end >= known && bounds.end.max(written) >= reached {
                break;
            }
            tokio::time::sleep(POLL_EVERY / SECOND_LOOKS).await;
            let _ = self.cluster.quick.refresh(Some(&partition.id.stream), QUICK_TIMEOUT).await;
            (bounds, written) = self.ends.measure(&partition.id, wants).await?;
        }
        let mut state = partition.state.lock();
        if bounds.end < known {
            let watchers = std::mem::take(&mut *state).watchers;
            (state.watchers, state.wants_tail) = (watchers, true);
        }
        state.reach(bounds);
        state.end_at = Some(Instant::now());
        state.measured_at = if wants.start { state.end_at } else { state.measured_at };
        if state.wants_tail {
            self.follow(partition, &mut state);
        }
        Ok((state.bounds, written))
    }

    pub async fn read(self: &Arc<Self>, id: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch> {
        let (described, partition) = (self.topics.of(id).await?, self.partition(id));
        let fetch = match self.read_tail(&partition, from, max_bytes).await {
            Some(fetch) if fetch.next == from => return Ok(fetch),
            Some(fetch) => fetch,
            None => self.read_backlog(&partition, &described, from, max_bytes).await?,
        };
        let is_far = {
            let mut state = partition.state.lock();
            state.read_at = Some(Instant::now());
            if fetch.next < state.bounds.end || state.tail.as_ref().is_some_and(|tail| tail.next >= fetch.next) {
                return Ok(fetch);
            }
            state.written > fetch.next + FAR
        };
        // The reader is at the known end, and must be given a later one or a tail.
        if !is_far || self.measure(&partition, Wants::BOUNDS).await.map_or(true, |(bounds, _)| bounds.end == fetch.next)
        {
            self.follow(&partition, &mut partition.state.lock());
        }
        Ok(fetch)
    }

    async fn read_tail(&self, partition: &Partition, from: u64, max_bytes: usize) -> Option<Fetch> {
        let moved = partition.news.notified();
        {
            let mut state = partition.state.lock();
            let unread = state.take_unread(from, max_bytes);
            if unread.is_some() || state.tail.as_ref().is_none_or(|tail| tail.next != from) {
                return unread;
            }
            if from >= state.bounds.end.max(state.appended) {
                return Some(Fetch { chunks: Vec::new(), next: from });
            }
        }
        tokio::time::timeout(TAIL_WAIT, moved).await.ok()?;
        partition.state.lock().take_unread(from, max_bytes)
    }

    async fn read_backlog(
        self: &Arc<Self>,
        partition: &Arc<Partition>,
        described: &Described,
        from: u64,
        max_bytes: usize,
    ) -> Result<Fetch> {
        let (id, mut bounds, mut written) = (&partition.id, partition.state.lock().bounds, 0);
        // With no leader this fails at once, where a fetch would wait.
        if from >= bounds.end || described.topic.leaders[id.index as usize] < 0 {
            let wants = Wants { written: from > bounds.end, ..Wants::BOUNDS };
            (bounds, written) = self.measure_for(partition, wants, from).await?;
        }
        let check = |Bounds { start, end }, written: u64| match () {
            () if from < start => Err(Error::Trimmed { partition: id.clone(), start }),
            () if from > end.max(written) => Err(Error::PastEnd { partition: id.clone(), end }),
            () => Ok(()),
        };
        check(bounds, written)?;
        if from >= bounds.end {
            return Ok(Fetch { chunks: Vec::new(), next: from });
        }
        match self.fetch_backlog(partition, described.info.layout.partitions, [from, bounds.end], max_bytes).await? {
            Ok((fetch, watermarks)) => {
                partition.state.lock().note_fetch(fetch.next, watermarks);
                Ok(fetch)
            }
            Err(fault) => {
                if fault.code == RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET {
                    self.topics.refresh(&id.stream).await?;
                    let (bounds, written) = self.measure_for(partition, Wants::ALL, from).await?;
                    check(bounds, written)?;
                }
                Err(self.cluster.explain(fault, Need::Topic("Read", &id.stream)))
            }
        }
    }

    /// With tiered storage, some brokers give up a remote read when the fetch's wait is over, and answer with nothing.
    /// So a read that has brought nothing for a while is also made with a long wait.
    async fn fetch_backlog(
        &self,
        partition: &Partition,
        partitions: u32,
        range: [u64; 2],
        max_bytes: usize,
    ) -> Result<Result<(Fetch, (u64, u64)), Fault>> {
        let patiently = || self.patient_backlog.read(&partition.id, partitions, range, max_bytes);
        if partition.state.lock().slow_at.is_some_and(|time| time.elapsed() < PATIENT_FOR) {
            return patiently().await;
        }
        let backlog = &self.backlogs[usize::from(max_bytes > SMALL_READ)];
        let second_try = async {
            tokio::time::sleep(SLOW_READ).await;
            patiently().await
        };
        tokio::select! {
            biased;
            fetched = backlog.read(&partition.id, partitions, range, max_bytes) => fetched,
            fetched = second_try => {
                partition.state.lock().slow_at = Some(Instant::now());
                fetched
            }
        }
    }

    /// Starts a tail at the known end, in place of any that is behind it.
    fn follow(self: &Arc<Self>, partition: &Arc<Partition>, state: &mut State) {
        let next = state.bounds.end;
        state.wants_tail = false;
        if state.is_watched() && state.tail.as_ref().is_none_or(|tail| tail.next + FAR < next) {
            let task = weirgate_tasks::spawn(
                "follow a partition's tail",
                Self::run_tail(Arc::downgrade(self), partition.id.clone(), next),
            );
            state.tail = Some(Tail { next, task: AbortOnDropHandle::new(task) });
        }
    }

    /// It holds nothing that holds it, so that it ends with the log.
    async fn run_tail(reading: Weak<Self>, id: PartitionId, mut from: u64) {
        let Some((consumer, topics)) = reading.upgrade().map(|reading| {
            let make = || {
                let more = reading.more_settings.iter().map(|(name, value)| (*name, value.as_str()));
                let made = Consumer::new(&reading.cluster, &Vec::from_iter(TAIL.into_iter().chain(more)));
                made.inspect_err(|error| tracing::error!("new records are found only once a second: {error}"))
            };
            (reading.tails.get_or_init(make).clone(), reading.topics.clone())
        }) else {
            return;
        };
        let start = async {
            let (consumer, partitions) = (consumer.clone()?, topics.of(&id).await?.info.layout.partitions);
            consumer.start(consumer.place(&id).lock_owned().await, &id, partitions, from).await
        };
        let mut feed = start.await;
        loop {
            let fetched = match &mut feed {
                Ok(feed) => feed.next(READ_BYTES).await.ok().filter(|_| !topics.is_retired(id.stream_id)),
                Err(_) => None,
            };
            let Some(reading) = reading.upgrade() else { return };
            let partition = reading.partition(&id);
            {
                let mut state = partition.state.lock();
                let Some(tail) = state.tail.as_mut().filter(|tail| tail.task.abort_handle().id() == tokio::task::id())
                else {
                    return;
                };
                let Some((fetch, watermarks)) = fetched else {
                    // A read will meet the fault too, and say what it is.
                    consumer.iter().for_each(|consumer| consumer.doubt(&id));
                    state.stop_tail();
                    state.wants_tail = true;
                    return;
                };
                tail.next = fetch.next;
                state.note_fetch(fetch.next, watermarks);
                partition.news.notify_waiters();
                if !state.keep(std::mem::replace(&mut from, fetch.next), fetch, &reading.unread_bytes) {
                    state.stop_tail();
                    return;
                }
            }
            drop((reading, partition));
            tokio::task::coop::consume_budget().await;
        }
    }
}
