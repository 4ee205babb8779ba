//! A shard's dispatchers, kept in line with the catalog.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;
use weirgate_dispatch::{Dispatcher, Ledger, Link, Millis, Settings};
use weirgate_log::{PartitionId, StreamId, Watcher};

use super::memory::MemoryShare;
use super::meter::Meter;
use super::owner::Owner;
use super::{ReaderLink, shard_of};
use crate::catalog::{Changed, GroupDef, GroupKey};
use crate::mirror::{Floor, Mirror};

pub type SlotId = u64;

/// One group on one partition.
pub struct Slot {
    pub group: GroupKey,
    pub index: u32,
    /// Both are `None` if the group was deleted before the claim.
    pub partition: Option<PartitionId>,
    watcher: Option<Arc<dyn Watcher>>,
    pub dispatcher: Dispatcher,
    pub deadline: Option<Millis>,
    /// Whether it is in its group's `with_work`.
    pub has_work: bool,
    /// The reader whose verdicts have just come. It may have its keys' next records at once.
    pub just_heard: Option<Link>,
    pub memory: MemoryShare,
    pub meter: Option<Box<Meter>>,
    /// As of the last commit that counted; and where that is mirrored to.
    durable_floor: Option<u64>,
    kafka_group: Option<Arc<str>>,
}

impl Slot {
    pub fn mirror_failure(&self, mirror: &Mirror) -> Option<String> {
        mirror.failure(self.kafka_group.as_ref()?, self.partition.as_ref()?)
    }

    /// Takes the floor of a commit that has counted. With none, it says the last one again.
    pub fn mirror(&mut self, mirror: &Mirror, counted: Option<u64>) {
        let has_moved = counted.is_some() && counted != self.durable_floor;
        self.durable_floor = counted.or(self.durable_floor);
        if let (Some(group), Some(partition), Some(offset)) = (&self.kafka_group, &self.partition, self.durable_floor)
            && (has_moved || counted.is_none())
        {
            mirror.note(group, partition, Floor { offset, has_moved });
        }
    }
}

#[derive(Default)]
pub struct Group {
    /// `None` once it is deleted.
    pub def: Option<Arc<GroupDef>>,
    pub slots: BTreeMap<u32, SlotId>,
    /// By reader.
    pub links: BTreeMap<u64, Arc<ReaderLink>>,
    /// Slots that may have something to grant. They take turns, as do readers.
    pub with_work: VecDeque<SlotId>,
    pub turn: usize,
}

/// New ends of partitions, on their way from the log's threads.
#[derive(Default)]
pub struct Ends {
    pub moved: Mutex<HashMap<SlotId, u64>>,
    pub news: Notify,
}

struct EndWatcher(Arc<Ends>, SlotId);

impl Watcher for EndWatcher {
    fn moved(&self, end: u64) {
        self.0.moved.lock().insert(self.1, end);
        self.0.news.notify_one();
    }
}

impl Owner {
    pub(super) fn add_slot(&mut self, now: Millis, key: &GroupKey, index: u32, ledger: Ledger) -> SlotId {
        let settings =
            self.home.catalog.group(key).map_or_else(|| Settings::new(&Default::default(), true), |def| def.resolved());
        let settings = Settings { level: self.journal.level(), ..settings };
        let dispatcher = Dispatcher::new(now, self.journal.epoch(), ledger, settings, fastrand::u64(..));
        self.last_slot += 1;
        let slot = Slot {
            group: key.clone(),
            index,
            partition: None,
            watcher: None,
            durable_floor: (dispatcher.ledger().group_id() != 0).then(|| dispatcher.position()),
            kafka_group: None,
            dispatcher,
            deadline: None,
            has_work: false,
            just_heard: None,
            memory: MemoryShare::new(self.home.resources.memory.clone()),
            meter: None,
        };
        self.slots.insert(self.last_slot, slot);
        self.groups.entry(key.clone()).or_default().slots.insert(index, self.last_slot);
        self.last_slot
    }

    pub(super) fn follow_catalog(&mut self, now: Millis) {
        let (version, changes) = self.home.catalog.changes_since(self.version);
        self.version = version;
        changes.into_iter().for_each(|changed| self.follow(now, changed));
    }

    pub(super) fn follow(&mut self, now: Millis, changed: Changed) {
        let catalog = self.home.catalog.clone();
        let (groups, streams) = match changed {
            Changed::Group(key) => (vec![key], Vec::new()),
            Changed::Stream(id) => (catalog.groups_of(id), vec![id]),
            Changed::All => {
                let all = catalog.groups_where(|_, _| true).into_iter().map(|(key, _)| key);
                (
                    all.chain(self.groups.keys().filter(|key| catalog.group(key).is_none()).cloned()).collect(),
                    catalog.all_seen(),
                )
            }
        };
        groups.iter().for_each(|key| self.reconcile(now, key));
        if !self.tables.is_empty() {
            let tables: HashSet<_> = catalog.tables_where(|_| true).iter().map(|def| def.id).collect();
            self.tables.keep_tables(|id| tables.contains(&id));
        }
        for stream in streams.into_iter().filter(|id| catalog.follows_interest(*id)).filter_map(|id| catalog.seen(id)) {
            self.own_of(stream.id, stream.layout.partitions)
                .for_each(|index| self.home.resources.retention.ask_for((stream.id, index)));
        }
    }

    fn own_of(&self, stream: StreamId, partitions: u32) -> impl Iterator<Item = u32> + use<> {
        let (shard, shards) = (self.home.index, self.home.catalog.shards() as usize);
        (0..partitions).filter(move |index| shard_of(stream, *index, shards) == shard)
    }

    fn reconcile(&mut self, now: Millis, key: &GroupKey) {
        let (def, resources) = (self.home.catalog.group(key), self.home.resources.clone());
        let seen = self.home.catalog.seen(key.stream_id).map_or(0, |stream| stream.layout.partitions);
        for index in self.own_of(key.stream_id, def.as_ref().map_or(0, |def| seen.max(def.starts.len() as u32))) {
            if self.peek(key, index).is_none() {
                self.add_slot(now, key, index, Ledger::default());
            }
        }
        let Some(group) = self.groups.get_mut(key) else { return };
        group.def = def.clone();
        let is_shared = resources.log.shared().is_some();
        let kafka_group =
            def.as_ref().filter(|_| is_shared).map(|def| Arc::from(def.kafka_group(&resources.cluster, &key.name)));
        for id in group.slots.values() {
            let Some(slot) = self.slots.get_mut(id) else { continue };
            self.touched.insert(*id);
            let was_mirrored_to = std::mem::replace(&mut slot.kafka_group, kafka_group.clone());
            let Some(def) = &def else {
                slot.dispatcher.delete(now);
                continue;
            };
            let settings = Settings { has_ranges: is_shared, level: self.journal.level(), ..def.resolved() };
            if def.id == slot.dispatcher.ledger().group_id() {
                slot.dispatcher.handle_settings(now, settings);
            } else {
                // A truncation may have come between the choice of a start and the catalog's commit.
                let start = def.starts.get(slot.index as usize).copied().unwrap_or(0);
                slot.dispatcher.begin(
                    now,
                    def.id,
                    start.max(self.partitions.start((key.stream_id, slot.index))),
                    settings,
                );
                slot.durable_floor = None;
            }
            slot.dispatcher.share(now, resources.group_wide(def.id));
            if slot.partition.is_none() {
                let partition =
                    PartitionId { stream: def.stream.as_str().into(), stream_id: key.stream_id, index: slot.index };
                let watcher = Arc::new(EndWatcher(self.ends.clone(), *id)) as Arc<dyn Watcher>;
                // If the stream has just been deleted, asking for its bounds says so.
                let _ = resources.log.watch(&partition, Arc::downgrade(&watcher));
                (slot.partition, slot.watcher) = (Some(partition), Some(watcher));
            } else if was_mirrored_to != kafka_group {
                let floor = slot.durable_floor.take();
                slot.mirror(&resources.mirror, floor);
            }
        }
    }

    pub(super) fn remove_slot(&mut self, id: SlotId) {
        let Some(slot) = self.slots.remove(&id) else { return };
        self.timers.remove(&(slot.deadline.unwrap_or(0), id));
        self.groups.get_mut(&slot.group).into_iter().for_each(|group| _ = group.slots.remove(&slot.index));
        self.drop_group_if_unused(&slot.group);
    }

    fn drop_group_if_unused(&mut self, key: &GroupKey) {
        if self.groups.get(key).is_some_and(|group| group.slots.is_empty() && group.links.is_empty()) {
            self.groups.remove(key);
        }
    }

    fn for_each_of(&mut self, key: &GroupKey, mut change: impl FnMut(&mut Dispatcher)) {
        for id in self.groups.get(key).into_iter().flat_map(|group| group.slots.values()) {
            self.slots.get_mut(id).into_iter().for_each(|slot| change(&mut slot.dispatcher));
            self.touched.insert(*id);
        }
    }

    pub(super) fn attach(&mut self, link: Arc<ReaderLink>) {
        let links = &mut self.groups.entry(link.group.clone()).or_default().links;
        // The attach of a call that has been replaced can come late.
        if links.get(&link.id.reader).is_none_or(|known| known.id < link.id) {
            links.insert(link.id.reader, link.clone());
            self.for_each_of(&link.group, |dispatcher| dispatcher.handle_attach(link.id));
        }
    }

    pub(super) fn detach(&mut self, now: Millis, link: &ReaderLink) {
        self.for_each_of(&link.group, |dispatcher| dispatcher.handle_detach(now, link.id));
        if let Some(group) = self.groups.get_mut(&link.group) {
            group.links.retain(|_, known| known.id != link.id);
        }
        self.drop_group_if_unused(&link.group);
    }

    pub fn forget_reader(&mut self, now: Millis, reader: u64) {
        for (id, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.dispatcher.has_seat_of(reader)) {
            slot.dispatcher.handle_gone(now, reader);
            self.touched.insert(*id);
        }
    }

    pub(super) fn slot(&mut self, group: &GroupKey, partition: u32) -> Option<&mut Slot> {
        let id = *self.groups.get(group)?.slots.get(&partition)?;
        self.touched.insert(id);
        self.slots.get_mut(&id)
    }

    pub(super) fn peek(&self, group: &GroupKey, partition: u32) -> Option<&Dispatcher> {
        Some(&self.slots.get(self.groups.get(group)?.slots.get(&partition)?)?.dispatcher)
    }

    pub fn dispatcher(&mut self, group: &GroupKey, partition: u32) -> Option<&mut Dispatcher> {
        self.slot(group, partition).map(|slot| &mut slot.dispatcher)
    }
}
