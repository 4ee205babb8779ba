//! Copies groups' floors to Kafka consumer groups, for dashboards, autoscalers and the way back. Nothing reads them here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weirgate_api::Reason;
use weirgate_log::{PartitionId, SharedLog, StreamId};

use crate::catalog::{GroupDef, GroupKey};
use crate::{Core, Result, from_log};

const PAUSE: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const GROUPS_AT_ONCE: usize = 16;

/// A Kafka group, and a stream's name and id.
type Target = (Arc<str>, Arc<str>, StreamId);

#[derive(Clone, Copy)]
pub struct Floor {
    pub offset: u64,
    /// If not, it only raises a group that the user named, which a consumer may have taken over and moved on.
    pub has_moved: bool,
}

#[derive(Default)]
pub struct Mirror {
    unsent: Mutex<BTreeMap<Target, BTreeMap<u32, Floor>>>,
    /// When each last failed and why, until it succeeds.
    failures: Mutex<BTreeMap<Target, (Instant, String)>>,
    /// Held while it writes, so that an older floor never lands last.
    pub writing: tokio::sync::Mutex<()>,
    news: Notify,
}

impl Mirror {
    pub fn failure(&self, group: &Arc<str>, partition: &PartitionId) -> Option<String> {
        let target = (group.clone(), partition.stream.clone(), partition.stream_id);
        self.failures.lock().get(&target).map(|(_, cause)| cause.clone())
    }

    pub fn note(&self, group: &Arc<str>, partition: &PartitionId, floor: Floor) {
        let mut unsent = self.unsent.lock();
        let floors = unsent.entry((group.clone(), partition.stream.clone(), partition.stream_id)).or_default();
        let has_moved = floor.has_moved || floors.get(&partition.index).is_some_and(|earlier| earlier.has_moved);
        floors.insert(partition.index, Floor { has_moved, ..floor });
        self.news.notify_one();
    }
}

pub(crate) async fn run(core: Arc<Core>) {
    loop {
        core.resources.mirror.news.notified().await;
        flush(&core).await;
        tokio::time::sleep(PAUSE).await;
    }
}

pub(crate) async fn flush(core: &Core) {
    let (Some(shared), mirror) = (core.log().shared(), &core.resources.mirror) else { return };
    let _one_at_a_time = mirror.writing.lock().await;
    let unsent = mirror.unsent.lock().clone();
    let send = |(target, floors): (Target, BTreeMap<u32, Floor>)| async move {
        if mirror.failures.lock().get(&target).is_some_and(|(time, _)| time.elapsed() < RETRY_AFTER) {
            return mirror.news.notify_one();
        }
        match write(core, shared, &target, &floors).await {
            Err(error) if error.reason() != Reason::NoSuchStream => {
                if mirror.failures.lock().insert(target.clone(), (Instant::now(), error.to_string())).is_none() {
                    tracing::warn!(
                        "work goes on, but its progress cannot be mirrored to Kafka group {}: {error}",
                        target.0
                    );
                }
                mirror.news.notify_one();
            }
            _ => {
                mirror.failures.lock().remove(&target);
                let mut unsent = mirror.unsent.lock();
                let left = unsent.entry(target.clone()).or_default();
                left.retain(|index, floor| {
                    floors
                        .get(index)
                        .is_none_or(|sent| (sent.offset, sent.has_moved) != (floor.offset, floor.has_moved))
                });
                if left.is_empty() {
                    unsent.remove(&target);
                }
            }
        }
    };
    futures::stream::iter(unsent).for_each_concurrent(GROUPS_AT_ONCE, send).await;
}

async fn write(
    core: &Core,
    shared: &dyn SharedLog,
    (group, name, id): &Target,
    floors: &BTreeMap<u32, Floor>,
) -> Result<()> {
    let stream = core.stream(name).await?;
    let is_its_mirror = |key: &GroupKey, def: &GroupDef| {
        key.stream_id == *id && def.kafka_group(&core.resources.cluster, &key.name) == **group
    };
    let Some((_, def)) = core.catalog.groups_where(is_its_mirror).pop().filter(|_| stream.id == *id) else {
        return Ok(());
    };
    let there = match def.settings.kafka_group.is_none() || floors.values().all(|floor| floor.has_moved) {
        true => BTreeMap::new(),
        false => shared.offsets_of(group, &stream).await.map_err(from_log)?,
    };
    // A shard that has moved on has a new owner, which writes for itself.
    let is_mine = |index: u32| {
        core.stopping.is_cancelled()
            || core.catalog.roster.borrow().term_of(core.me.id, core.shards.index_of(*id, index)).is_some()
    };
    let wanted = floors
        .iter()
        .filter(|(index, floor)| is_mine(**index) && (floor.has_moved || there.get(index) <= Some(&floor.offset)));
    let offsets: BTreeMap<_, _> = wanted.map(|(index, floor)| (*index, floor.offset)).collect();
    if offsets.is_empty() { Ok(()) } else { shared.commit_offsets(group, name, &offsets).await.map_err(from_log) }
}
