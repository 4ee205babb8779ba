//! Truncation, and the one task that applies it by interest, age and size. It sleeps while nothing is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_api::{Reason, TruncateRequest, TruncateResponse, Truncation};
use weirgate_log::{StreamInfo, Usage};

use crate::shard::{Place, Reach};
use crate::streams::{AT_ONCE, position};
use crate::{Core, Result, from_log};

/// The pause after a pass, which bounds what a busy stream pays for retention.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// The time of day can jump, and ages go by it.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

/// The partitions that the task is to look at.
#[derive(Default)]
pub struct Agenda {
    now: Mutex<BTreeSet<Place>>,
    later: Mutex<BTreeMap<Place, Instant>>,
    news: Notify,
}

impl Agenda {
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
    for stream in core.user_streams().await.unwrap_or_default() {
        if stream.layout.has_limits() || core.catalog.follows_interest(stream.id) {
            agenda.ask_for_all(&stream);
        }
    }
    let mut was_busy = core.retain().await;
    let _ = first_pass_done.send(());
    while !core.stopped_serving.is_cancelled() {
        let rest = async {
            sleep(if was_busy { PAUSE } else { Duration::ZERO }).await;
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
        for stream in self.user_streams().await.unwrap_or_default() {
            let places = due.range((stream.id, 0)..(stream.id, stream.layout.partitions));
            let reach = if self.catalog.follows_interest(stream.id) { Reach::EarliestConsumer } else { Reach::Limits };
            let (mut usable, mut failure) = (Vec::new(), None);
            // One partition that cannot be read must not keep the others' space.
            for &(_, index) in places.clone() {
                match self.log().usage(&stream.partition(index)).await {
                    Ok(usage) => usable.push((index, usage)),
                    Err(error) => failure = Some(from_log(error)),
                }
            }
            for (index, usage) in &usable {
                usage.next_expiry.into_iter().for_each(|wait| agenda.ask_in((stream.id, *index), wait));
            }
            if !usable.is_empty() {
                failure = self.truncate(&stream, usable, reach, false).await.err().or(failure);
            }
            if let Some(error) = failure.filter(|error| error.reason() != Reason::NoSuchStream) {
                tracing::warn!("retention cannot free the space of stream {}, and tries again: {error}", stream.name);
                places.for_each(|place| agenda.ask_in(*place, RETRY_AFTER));
            }
        }
        true
    }

    pub(crate) async fn truncate_on_request(
        self: Arc<Self>,
        request: TruncateRequest,
        reach: Reach,
    ) -> Result<TruncateResponse> {
        let (stream, mut usages) = (self.stream(&request.stream).await?, Vec::new());
        for index in position::partitions(&stream, request.partition)? {
            let bounds = self.log().bounds(&stream.partition(index)).await.map_err(from_log)?;
            usages.push((index, Usage { bounds, ..Usage::default() }));
        }
        Ok(TruncateResponse { partitions: self.truncate(&stream, usages, reach, request.dry_run).await? })
    }

    async fn truncate(
        &self,
        stream: &StreamInfo,
        usages: Vec<(u32, Usage)>,
        reach: Reach,
        dry_run: bool,
    ) -> Result<Vec<Truncation>> {
        self.spread_cursors(stream).await?;
        let info = stream.clone();
        let decide = move |owner: &mut crate::shard::Owner, now, index, usage| {
            owner.truncate(now, &info, index, usage, reach, dry_run)
        };
        let cuts = self.shards.ask_owners(stream.id, usages, decide).await?;
        let starts: Vec<_> =
            cuts.iter().filter(|cut| cut.start > 0 && !dry_run).map(|cut| (cut.partition, cut.start)).collect();
        let trims = futures::stream::iter(starts).map(|(index, start)| self.trim(stream, index, start));
        trims.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        Ok(cuts)
    }

    async fn trim(&self, stream: &StreamInfo, index: u32, start: u64) -> Result<()> {
        let place = (stream.id, index);
        match self.log().trim(&stream.partition(index), start).await {
            // The log has gone backwards, and its offsets will be used again.
            Err(weirgate_log::Error::PastEnd { .. }) => {
                self.shards.ask_owner(place, move |owner, _| owner.partitions.set_start(place, 0)).await
            }
            other => other.map_err(from_log),
        }
    }
}
