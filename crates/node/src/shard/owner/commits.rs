//! Gathers a shard's changes into commits, and acts on each commit once it is durable.
//!
//! A snapshot is not one large record. Each commit carries a little more of the shard's state, until all of it
//! has been written, and the journal before the first of those commits can then be trimmed.

use std::collections::VecDeque;

use foldhash::HashSet;
use prost::Message;
use weirgate_dispatch::{Millis, Ticket};
use weirgate_ids::Offset;

use super::Owner;
use super::command::Respond;
use super::slots::SlotId;
use crate::meter::Meter;
use crate::partition_key::PartitionKey;
use crate::shard::stored::{Commit, GroupEntry};

/// While this many commits are on their way, changes gather for the next.
const MAX_IN_FLIGHT: usize = 2;
/// A snapshot adds about this much to each commit, so that it holds up no one.
const SNAPSHOT_STEP_BYTES: usize = 128 << 10;
const SNAPSHOT_STEP_ROWS: usize = 2048;

/// This is what the next commit is for, and who waits for those that are on their way.
#[derive(Default)]
pub struct Commits {
    changed_slots: HashSet<SlotId>,
    responses: Vec<Respond>,
    in_flight: VecDeque<InFlight>,
    snapshot: Option<Snapshot>,
}

/// These wait for one commit to be durable.
struct InFlight {
    slots: Vec<SlotCommit>,
    responses: Vec<Respond>,
}

/// This is one dispatcher's part in a commit.
struct SlotCommit {
    slot: SlotId,
    ticket: Ticket,
    /// The dispatcher's floor as of this commit.
    floor: Offset,
}

/// This is a snapshot that is under way.
struct Snapshot {
    /// These slots have yet to be added to it, from the last to the first.
    slots_left: Vec<SlotId>,
    has_begun_last_slot: bool,
}

impl Commits {
    pub fn add_slot_to_next(&mut self, slot: SlotId) {
        self.changed_slots.insert(slot);
    }

    pub fn respond_after_next(&mut self, respond: Respond) {
        self.responses.push(respond);
    }

    pub fn has_any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }
}

impl Owner {
    /// Begins a commit, if anything has changed or anyone waits for one.
    pub(super) fn commit_if_due(&mut self, now: Millis) {
        if self.commits.in_flight.len() >= MAX_IN_FLIGHT {
            return;
        }
        self.journal.set_known_size(self.partitions.stored_bytes());
        if self.journal.wants_snapshot() {
            self.begin_snapshot();
        }
        let has_changes =
            !self.commits.changed_slots.is_empty() || self.partitions.has_changed() || self.manifests.has_changed();
        if has_changes || !self.commits.responses.is_empty() || self.commits.snapshot.is_some() {
            self.note_progress(now);
            self.commit();
        }
    }

    fn begin_snapshot(&mut self) {
        self.journal.begin_snapshot();
        let slots_left = self.slots.keys().copied().collect();
        self.commits.snapshot = Some(Snapshot { slots_left, has_begun_last_slot: false });
        self.partitions.begin_snapshot();
        self.manifests.begin_snapshot();
    }

    fn commit(&mut self) {
        let mut commit = Commit::default();
        let mut slots = Vec::new();
        let mut ends_snapshot = false;
        if let Some(mut snapshot) = self.commits.snapshot.take() {
            self.add_slots_to_snapshot(&mut snapshot, &mut commit, &mut slots);
            let has_all_the_rest = self.partitions.continue_snapshot(SNAPSHOT_STEP_BYTES)
                && self.manifests.continue_snapshot(SNAPSHOT_STEP_BYTES);
            ends_snapshot = snapshot.slots_left.is_empty() && has_all_the_rest;
            if !ends_snapshot {
                self.commits.snapshot = Some(snapshot);
            }
        }
        for id in std::mem::take(&mut self.commits.changed_slots) {
            if let Some(entry) = self.take_entry(id, &mut slots) {
                commit.groups.push(entry);
            }
        }
        commit.partitions = self.partitions.take_entries();
        commit.tables = self.manifests.take_entries();
        let payload = commit.encode_to_vec();
        if ends_snapshot {
            self.journal.end_snapshot(&payload);
        } else {
            self.journal.commit(&payload);
        }
        let responses = std::mem::take(&mut self.commits.responses);
        self.commits.in_flight.push_back(InFlight { slots, responses });
    }

    /// Adds the next step's worth of the dispatchers' state to `commit`.
    fn add_slots_to_snapshot(&mut self, snapshot: &mut Snapshot, commit: &mut Commit, slots: &mut Vec<SlotCommit>) {
        let mut bytes = 0;
        while bytes < SNAPSHOT_STEP_BYTES
            && let Some(&id) = snapshot.slots_left.last()
        {
            let mut has_whole_slot = true;
            if let Some(slot) = self.slots.get_mut(&id) {
                if !snapshot.has_begun_last_slot {
                    slot.dispatcher.begin_snapshot();
                }
                has_whole_slot = slot.dispatcher.continue_snapshot(SNAPSHOT_STEP_ROWS);
            }
            snapshot.has_begun_last_slot = !has_whole_slot;
            self.commits.changed_slots.remove(&id);
            if let Some(entry) = self.take_entry(id, slots) {
                bytes += entry.encoded_len();
                commit.groups.push(entry);
            }
            if !has_whole_slot {
                break;
            }
            snapshot.slots_left.pop();
        }
    }

    /// Takes a dispatcher's changes for a commit. One that has nothing left to do for a deleted group is removed.
    fn take_entry(&mut self, id: SlotId, slots: &mut Vec<SlotCommit>) -> Option<GroupEntry> {
        let slot = self.slots.get_mut(&id)?;
        if slot.dispatcher.may_be_dropped() {
            let entry = GroupEntry::new(&slot.group, slot.index, None);
            self.remove_slot(id);
            return Some(entry);
        }
        let (ticket, delta) = slot.dispatcher.take_commit();
        slots.push(SlotCommit { slot: id, ticket, floor: slot.dispatcher.position() });
        Some(GroupEntry::new(&slot.group, slot.index, Some(delta)))
    }

    /// Tells the meters and retention of what the next commit changes.
    fn note_progress(&mut self, now: Millis) {
        let mut changed = self.partitions.changed();
        for id in &self.commits.changed_slots {
            let Some(slot) = self.slots.get_mut(id) else { continue };
            changed.push(PartitionKey::new(slot.group.stream_id, slot.index));
            if self.groups.get(&slot.group).is_some_and(|group| !group.links.is_empty()) {
                Meter::note(&mut slot.meter, now, slot.dispatcher.headway());
            }
        }
        for partition in changed {
            self.note_consumer_moved(partition);
        }
    }

    /// Acts on the oldest commit in flight, which has become durable.
    pub(super) fn handle_committed(&mut self) {
        let Some(InFlight { slots, responses }) = self.commits.in_flight.pop_front() else { return };
        let resources = self.resources.clone();
        for SlotCommit { slot, ticket, floor } in slots {
            self.change_slot(slot, |slot| {
                slot.dispatcher.handle_committed(ticket);
                slot.set_durable_floor(floor, &resources.mirror);
            });
        }
        for respond in responses {
            respond();
        }
    }
}
