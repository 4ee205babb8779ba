//! A shard's dispatchers and their readers, kept in line with the catalog.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashSet;
use weirgate_dispatch::{DeliveryState, Dispatcher, Link, Millis, Settings};
use weirgate_ids::{Offset, ReaderId};
use weirgate_log::{EndWatch, PartitionId, StreamId};

use super::Owner;
use crate::catalog::{ChangedPart, GroupDef, GroupKey};
use crate::meter::Meter;
use crate::mirror::{Floor, Mirror};
use crate::partition_key::PartitionKey;
use crate::shard::link::ReaderLink;
use crate::shard::memory::MemoryShare;

pub type SlotId = u64;

/// This is one group's dispatcher on one partition, with what the owner keeps about it.
pub struct Slot {
    pub group: GroupKey,
    /// This is the number of the partition.
    pub index: u32,
    pub dispatcher: Dispatcher,
    /// This and `end_watch` are `None` if the group was deleted before the claim.
    pub partition: Option<PartitionId>,
    end_watch: Option<EndWatch>,
    /// The slot is in the owner's `timers` under this time.
    pub deadline: Option<Millis>,
    /// Whether it is in its group's `with_work`.
    pub has_work: bool,
    /// The reader that has just sent a message, usually verdicts, to its seat. That reader may have its keys' next
    /// records at once.
    pub last_verdicts_from: Option<Link>,
    pub memory: MemoryShare,
    pub meter: Option<Box<Meter>>,
    /// The floor as of the last durable commit.
    durable_floor: Option<Offset>,
    /// The Kafka group that the floor is mirrored to.
    kafka_group: Option<Arc<str>>,
}

impl Slot {
    /// Returns why the last write of this slot's floor to its Kafka group failed, unless one has succeeded since.
    pub fn mirror_failure(&self, mirror: &Mirror) -> Option<String> {
        mirror.failure(self.kafka_group.as_ref()?, self.partition.as_ref()?)
    }

    /// Takes the floor of a commit that has become durable, and mirrors it if it has moved.
    pub fn set_durable_floor(&mut self, floor: Offset, mirror: &Mirror) {
        if self.durable_floor != Some(floor) {
            self.durable_floor = Some(floor);
            self.mirror_floor(mirror, true);
        }
    }

    /// Mirrors the durable floor again, though it has not moved.
    pub fn mirror_again(&self, mirror: &Mirror) {
        self.mirror_floor(mirror, false);
    }

    fn mirror_floor(&self, mirror: &Mirror, has_moved: bool) {
        if let Some(kafka_group) = &self.kafka_group
            && let Some(partition) = &self.partition
            && let Some(offset) = self.durable_floor
        {
            mirror.push(kafka_group, partition, Floor { offset, has_moved });
        }
    }
}

/// This is one group in one shard.
#[derive(Default)]
pub struct Group {
    /// This is `None` once the group has been deleted.
    pub def: Option<Arc<GroupDef>>,
    /// Its slots, by partition.
    pub slots: BTreeMap<u32, SlotId>,
    /// Its readers' calls, by reader id.
    pub links: BTreeMap<ReaderId, Arc<ReaderLink>>,
    /// The slots that may have something to grant, in the order of their turns.
    pub with_work: VecDeque<SlotId>,
    /// This counts the slots' turns, so that each turn begins with another reader.
    pub turn: usize,
}

impl Owner {
    /// Starts a dispatcher for a group in the partition `index`, from this delivery state.
    pub(super) fn add_slot(&mut self, now: Millis, key: &GroupKey, index: u32, state: DeliveryState) {
        let settings = match self.resources.catalog.group(key) {
            Some(def) => def.resolved_settings(),
            // The group has been deleted, so its dispatcher is paused until it is told so.
            None => Settings::new(&Default::default(), true),
        };
        let settings = Settings { level: self.journal.level(), ..settings };
        let dispatcher = Dispatcher::new(now, self.journal.epoch(), state, settings, fastrand::u64(..));
        let slot = Slot {
            group: key.clone(),
            index,
            durable_floor: has_begun(&dispatcher).then(|| dispatcher.position()),
            dispatcher,
            partition: None,
            end_watch: None,
            deadline: None,
            has_work: false,
            last_verdicts_from: None,
            memory: MemoryShare::new(self.resources.memory.clone()),
            meter: None,
            kafka_group: None,
        };
        self.last_slot += 1;
        self.slots.insert(self.last_slot, slot);
        self.groups.entry(key.clone()).or_default().slots.insert(index, self.last_slot);
    }

    /// Acts on all that has changed in the catalog since the last time.
    pub(super) fn follow_catalog(&mut self, now: Millis) {
        let (version, changes) = self.resources.catalog.changes_since(self.catalog_version);
        self.catalog_version = version;
        for changed in changes {
            self.follow_change(now, changed);
        }
    }

    /// Brings the slots and the manifests in line with one part of the catalog.
    pub(super) fn follow_change(&mut self, now: Millis, changed: ChangedPart) {
        let catalog = self.resources.catalog.clone();
        let (groups, streams) = match changed {
            ChangedPart::Group(key) => (vec![key], Vec::new()),
            ChangedPart::Stream(id) => (catalog.groups_of(id), vec![id]),
            ChangedPart::All => {
                let existing = catalog.groups_where(|_, _| true).into_iter().map(|(key, _)| key);
                let deleted = self.groups.keys().filter(|key| catalog.group(key).is_none()).cloned();
                (existing.chain(deleted).collect(), catalog.seen_stream_ids())
            }
        };
        for key in &groups {
            self.reconcile_group(now, key);
        }
        if !self.manifests.is_empty() {
            let tables: HashSet<_> = catalog.tables_where(|_| true).iter().map(|def| def.id()).collect();
            self.manifests.retain_tables(|id| tables.contains(&id));
        }
        // A consumer that held retention back may have been deleted.
        for stream in
            streams.into_iter().filter(|id| catalog.follows_interest(*id)).filter_map(|id| catalog.seen_stream(id))
        {
            for partition in self.own_partitions(stream.id, stream.layout.partitions) {
                self.resources.retention_queue.push(partition);
            }
        }
    }

    /// Returns those of a stream's first `count` partitions that are in this shard.
    fn own_partitions(&self, stream: StreamId, count: u32) -> impl Iterator<Item = PartitionKey> + use<> {
        let shard = self.shard;
        let shard_count = self.resources.catalog.shards() as usize;
        (0..count).map(move |index| PartitionKey::new(stream, index)).filter(move |key| key.shard(shard_count) == shard)
    }

    /// Brings a group's slots in line with the catalog: it adds those that are missing, and changes or ends the others.
    fn reconcile_group(&mut self, now: Millis, key: &GroupKey) {
        let def = self.resources.catalog.group(key);
        if let Some(def) = &def {
            let seen = self.resources.catalog.seen_stream(key.stream_id).map_or(0, |stream| stream.layout.partitions);
            for partition in self.own_partitions(key.stream_id, seen.max(def.starts.len() as u32)) {
                if self.peek_dispatcher(key, partition.index).is_none() {
                    self.add_slot(now, key, partition.index, DeliveryState::default());
                }
            }
        }
        let Some(group) = self.groups.get_mut(key) else { return };
        group.def = def.clone();
        let slots = Vec::from_iter(group.slots.values().copied());
        let kafka_group = def.as_ref().and_then(|def| self.resources.mirror.kafka_group_of(key, def)).map(Arc::from);
        for id in slots {
            self.reconcile_slot(now, id, def.as_deref(), kafka_group.clone());
        }
    }

    /// Brings one slot in line with its group's definition, which is `None` if the group has been deleted.
    fn reconcile_slot(&mut self, now: Millis, id: SlotId, def: Option<&GroupDef>, kafka_group: Option<Arc<str>>) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        self.touched.insert(id);
        let has_new_mirror = slot.kafka_group != kafka_group;
        slot.kafka_group = kafka_group;
        let Some(def) = def else {
            slot.dispatcher.delete(now);
            return;
        };
        // A range lets a reader's own node fetch its records, which saves something only if there can be several.
        let has_ranges = self.resources.log.capabilities.has_many_nodes;
        let settings = Settings { has_ranges, level: self.journal.level(), ..def.resolved_settings() };
        let stream_id = slot.group.stream_id;
        if Some(def.id()) == slot.dispatcher.state().group_id() {
            slot.dispatcher.handle_settings(now, settings);
        } else {
            // A truncation may have come between the choice of a start and the catalog's commit.
            let chosen_start = def.starts.get(slot.index as usize).copied().unwrap_or(0);
            let start = chosen_start.max(self.partitions.start(PartitionKey::new(stream_id, slot.index)));
            slot.dispatcher.begin(now, def.id(), start, settings);
            slot.durable_floor = None;
        }
        slot.dispatcher.share(now, self.resources.group_wide(def.id()));
        if slot.partition.is_none() {
            let partition = PartitionId { stream: def.stream.as_str().into(), stream_id, index: slot.index };
            // If the stream has just been deleted, the dispatcher finds that out when it asks for the bounds.
            slot.end_watch = self.new_ends.watch(&*self.resources.log.engine, &partition, id).ok();
            slot.partition = Some(partition);
        } else if has_new_mirror {
            slot.mirror_floor(&self.resources.mirror, true);
        }
    }

    pub(super) fn remove_slot(&mut self, id: SlotId) {
        let Some(slot) = self.slots.remove(&id) else { return };
        if let Some(deadline) = slot.deadline {
            self.timers.remove(&(deadline, id));
        }
        if let Some(group) = self.groups.get_mut(&slot.group) {
            group.slots.remove(&slot.index);
        }
        self.drop_group_if_unused(&slot.group);
    }

    fn drop_group_if_unused(&mut self, key: &GroupKey) {
        if self.groups.get(key).is_some_and(|group| group.slots.is_empty() && group.links.is_empty()) {
            self.groups.remove(key);
        }
    }

    fn change_dispatchers_of(&mut self, key: &GroupKey, mut change: impl FnMut(&mut Dispatcher)) {
        let Some(group) = self.groups.get(key) else { return };
        for id in group.slots.values() {
            if let Some(slot) = self.slots.get_mut(id) {
                change(&mut slot.dispatcher);
                self.touched.insert(*id);
            }
        }
    }

    pub(super) fn attach(&mut self, link: Arc<ReaderLink>) {
        let links = &mut self.groups.entry(link.group.clone()).or_default().links;
        // The attach of a call that has been replaced can come late.
        if links.get(&link.id.reader).is_none_or(|known| known.id < link.id) {
            links.insert(link.id.reader, link.clone());
            self.change_dispatchers_of(&link.group, |dispatcher| dispatcher.handle_attach(link.id));
        }
    }

    pub(super) fn detach(&mut self, now: Millis, link: &ReaderLink) {
        self.change_dispatchers_of(&link.group, |dispatcher| dispatcher.handle_detach(now, link.id));
        if let Some(group) = self.groups.get_mut(&link.group) {
            group.links.retain(|_, known| known.id != link.id);
        }
        self.drop_group_if_unused(&link.group);
    }

    /// Frees the seats of a reader that is known to be dead, without waiting for their leases.
    pub fn forget_reader(&mut self, now: Millis, reader: ReaderId) {
        for (id, slot) in &mut self.slots {
            if slot.dispatcher.has_seat_of(reader) {
                slot.dispatcher.handle_reader_died(now, reader);
                self.touched.insert(*id);
            }
        }
    }

    /// Returns a slot to change, and has the next round look at it.
    pub(super) fn slot_mut(&mut self, group: &GroupKey, partition: u32) -> Option<&mut Slot> {
        let id = *self.groups.get(group)?.slots.get(&partition)?;
        self.touched.insert(id);
        self.slots.get_mut(&id)
    }

    /// Returns a dispatcher to change, and has the next round act on the change and commit it.
    pub fn dispatcher(&mut self, group: &GroupKey, partition: u32) -> Option<&mut Dispatcher> {
        self.slot_mut(group, partition).map(|slot| &mut slot.dispatcher)
    }

    pub(super) fn peek_dispatcher(&self, group: &GroupKey, partition: u32) -> Option<&Dispatcher> {
        let id = self.groups.get(group)?.slots.get(&partition)?;
        Some(&self.slots.get(id)?.dispatcher)
    }
}

/// Returns true if a dispatcher belongs to a group, and so has a position. A new one does not, nor does a deleted
/// group's.
pub fn has_begun(dispatcher: &Dispatcher) -> bool {
    dispatcher.state().group_id().is_some()
}
