//! Truncation, and the one task that applies it by interest, age and size. It sleeps while nothing is due.

pub mod questions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_api::{Consumer, ConsumerKind, Reason, TruncateRequest, TruncateResponse, Truncation};
use weirgate_log::StreamInfo;

use self::questions::{Forget, Reach, Truncate};
use crate::access::Caller;
use crate::cluster::each;
use crate::shard::Place;
use crate::streams::{AT_ONCE, position};
use crate::{Core, Result, from_log};

/// The pause after a pass, which bounds what a busy stream pays for retention.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// The time of day can jump, and ages go by it.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A broker that is behind can make a stream seem to be replaced, so its cursors are kept for this long.
const FORGET_AFTER: Duration = Duration::from_secs(300);

/// The partitions that the task is to look at.
#[derive(Default)]
pub struct Agenda {
    now: Mutex<BTreeSet<Place>>,
    later: Mutex<BTreeMap<Place, Instant>>,
    news: Notify,
    /// Streams that others have taken the names of.
    replaced: Mutex<Vec<(Instant, StreamInfo)>>,
}

impl Agenda {
    pub fn forget_later(&self, stream: StreamInfo) {
        self.replaced.lock().push((Instant::now() + FORGET_AFTER, stream));
    }

    pub fn ask_for(&self, place: Place) {
        if self.now.lock().insert(place) {
            self.news.notify_one();
        }
    }

    pub fn ask_for_all(&self, stream: &StreamInfo) {
        (0..stream.layout.partitions).for_each(|index| self.ask_for((stream.id, index)));
    }

    fn ask_in(&self, place: Place, wait: Duration) {
        self.later.lock().insert(place, Instant::now() + wait.min(LONGEST_SLEEP));
        self.news.notify_one();
    }

    fn take_due(&self) -> BTreeSet<Place> {
        let (mut due, now) = (std::mem::take(&mut *self.now.lock()), Instant::now());
        due.extend(self.later.lock().extract_if(.., |_, time| *time <= now).map(|(place, _)| place));
        due
    }

    async fn wait(&self) {
        let next = self.later.lock().values().min().copied();
        tokio::select! {
            () = self.news.notified() => {}
            Some(()) = OptionFuture::from(next.map(sleep_until)) => {}
        }
    }
}

/// Ends with a last pass when the node stops, so that a short command leaves no space unfreed.
pub(crate) async fn run(core: Arc<Core>, first_pass_done: oneshot::Sender<()>) {
    let agenda = &core.resources.retention;
    let streams = core.catalog.all_seen().into_iter().filter_map(|id| core.catalog.seen(id));
    streams
        .filter(|stream| stream.layout.has_limits() && !core.is_shared())
        .for_each(|stream| agenda.ask_for_all(&stream));
    // On a shared log each pass asks after every other program's group.
    let pause = if core.is_shared() { 3 * PAUSE } else { PAUSE };
    let mut was_busy = core.retain().await;
    let _ = first_pass_done.send(());
    while !core.stopped_serving.is_cancelled() {
        let rest = async {
            sleep(if was_busy { pause } else { Duration::ZERO }).await;
            agenda.wait().await;
        };
        core.stopped_serving.run_until_cancelled(rest).await;
        was_busy = core.retain().await;
    }
    core.retain().await;
}

impl Core {
    /// False if nothing was due.
    async fn retain(&self) -> bool {
        let (agenda, due) = (&self.resources.retention, self.resources.retention.take_due());
        if due.is_empty() {
            return false;
        }
        for places in Vec::from_iter(due).chunk_by(|one, other| one.0 == other.0) {
            let Some(seen) = self.catalog.seen(places[0].0) else { continue };
            let reach = if self.catalog.follows_interest(seen.id) { Reach::EarliestConsumer } else { Reach::Limits };
            let cuts = async {
                let stream = self.stream(&seen.name).await?;
                let partitions =
                    places.iter().filter(|place| place.0 == stream.id && place.1 < stream.layout.partitions);
                self.truncate(&stream, partitions.map(|place| place.1).collect(), Truncate { reach, dry_run: false })
                    .await
            };
            let cuts = cuts.await.unwrap_or_else(|error| vec![Err(error)]);
            for (cut, next_expiry) in cuts.iter().flatten() {
                // Nothing says when another program's group moves, or a dead letter is no longer needed.
                let holder = cut.held_by.as_ref().map(Consumer::kind);
                let is_held_outside = matches!(holder, Some(ConsumerKind::KafkaGroup | ConsumerKind::DeadLetters));
                if let Some(wait) = next_expiry.iter().copied().chain(is_held_outside.then_some(RETRY_AFTER)).min() {
                    agenda.ask_in((seen.id, cut.partition), wait);
                }
            }
            if let Some(error) =
                cuts.into_iter().find_map(Result::err).filter(|error| error.reason() != Reason::NoSuchStream)
            {
                let wait = if error.is_transient() || !self.is_shared() { RETRY_AFTER } else { 12 * RETRY_AFTER };
                tracing::warn!("retention cannot free the space of stream {}, and tries again: {error}", seen.name);
                places.iter().for_each(|place| agenda.ask_in(*place, wait));
            }
        }
        true
    }

    pub(crate) async fn truncate_on_request(
        self: Arc<Self>,
        request: TruncateRequest,
        reach: Reach,
        caller: Caller,
    ) -> Result<TruncateResponse> {
        let stream = self.fresh_stream(&request.stream).await?;
        let partitions = position::partitions(&stream, request.partition)?.collect();
        self.check_files_of_tables(&stream.name).await;
        let cuts = self.truncate(&stream, partitions, Truncate { reach, dry_run: request.dry_run }).await?;
        let mut partitions = cuts.into_iter().map(|cut| Ok(cut?.0)).collect::<Result<Vec<_>>>()?;
        partitions.iter_mut().for_each(|cut| caller.hide_name(&mut cut.held_by));
        Ok(TruncateResponse { partitions })
    }

    /// One partition that fails does not keep the others' space.
    async fn truncate(
        &self,
        stream: &StreamInfo,
        partitions: Vec<u32>,
        truncate: Truncate,
    ) -> Result<Vec<Result<(Truncation, Option<Duration>)>>> {
        let (mut outsiders, dry_run) = (BTreeMap::new(), truncate.dry_run);
        if let Some(shared) = self.log().shared().filter(|_| truncate.reach != Reach::Limits) {
            OptionFuture::from((!dry_run).then(|| shared.check_may_trim(stream)))
                .await
                .transpose()
                .map_err(from_log)?;
            outsiders = self.earliest_outsiders(stream).await?;
        }
        self.spread_cursors(stream).await?;
        if truncate.reach != Reach::Limits {
            // A group that was just made elsewhere may write its dead letters here.
            self.catalog.sync().await?;
            self.add_needed_letters(stream, &mut outsiders).await?;
        }
        let inputs: Vec<_> = partitions.into_iter().map(|index| (index, outsiders.remove(&index))).collect();
        let trim = |(index, answer): (u32, Result<(Truncation, _)>)| async move {
            let (cut, next_expiry) = answer?;
            if cut.start > 0 && !dry_run {
                match self.log().trim(&stream.partition(index), cut.start).await {
                    Err(weirgate_log::Error::PastEnd { .. }) => self.ask_one(stream, index, Forget::Start, ()).await?,
                    trimmed => trimmed.map_err(from_log)?,
                }
            }
            Ok((cut, next_expiry))
        };
        Ok(futures::stream::iter(self.ask_each(stream, truncate, inputs).await)
            .map(trim)
            .buffered(AT_ONCE)
            .collect()
            .await)
    }

    /// By partition, the earliest of other programs' groups. Mirrors of this cluster's own do not count.
    pub(crate) async fn earliest_outsiders(&self, stream: &StreamInfo) -> Result<BTreeMap<u32, Consumer>> {
        let (Some(shared), mut earliest) = (self.log().shared(), BTreeMap::<u32, Consumer>::new()) else {
            return Ok(BTreeMap::new());
        };
        let groups = self.catalog.groups_where(|key, _| key.stream_id == stream.id).into_iter();
        let mirrors: BTreeSet<_> =
            groups.map(|(key, def)| def.kafka_group(&self.resources.cluster, &key.name)).collect();
        for (name, offsets) in shared.all_offsets(stream).await.map_err(from_log)? {
            for (index, position) in offsets.into_iter().filter(|_| !mirrors.contains(&name)) {
                if earliest.get(&index).is_none_or(|known| position < known.position) {
                    earliest.insert(
                        index,
                        Consumer { kind: ConsumerKind::KafkaGroup.into(), name: name.clone(), position },
                    );
                }
            }
        }
        Ok(earliest)
    }

    pub(crate) async fn forget_replaced_streams(&self) {
        let (replaced, now) = (&self.resources.retention.replaced, Instant::now());
        let due: Vec<_> = replaced.lock().extract_if(.., |(time, _)| *time <= now).collect();
        for (_, earlier) in due {
            if self.log().stream(&earlier.name).await.is_ok_and(|stream| stream.id != earlier.id) {
                self.forget_stream(&earlier).await;
            }
        }
    }

    /// Drops the cursors of a stream that is gone.
    pub(crate) async fn forget_stream(&self, stream: &StreamInfo) {
        self.catalog.unsee(stream.id);
        self.spread_to.lock().remove(&stream.id);
        self.ask_each(stream, Forget::Stream, each(0..stream.layout.partitions.min(self.shards.count() as u32))).await;
    }
}
