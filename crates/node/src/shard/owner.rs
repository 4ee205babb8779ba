//! One epoch of a shard: takes in what has happened, lets dispatchers act on it, and commits their changes together.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use prost::Message;
use tokio::sync::mpsc;
use weirgate_api::{Error, Reason};
use weirgate_dispatch::{Millis, Ticket};
use weirgate_journal::Journal;
use weirgate_log::{Bounds, PartitionId};

use super::errands::Running;
use super::manifests::Manifests;
use super::meter::Meter;
use super::partitions::Partitions;
use super::rewinds::Rewinds;
use super::slots::{Ends, Group, Slot, SlotId};
use super::stored::{Commit, Entry, Replayed};
use super::{Answer, Command, MAILBOX, ReaderLink, Resources};
use crate::Result;
use crate::catalog::{Catalog, Changed, GroupKey};
use crate::error::{from_journal, from_log};

/// While this many are on their way, changes gather for the next.
const COMMITS_IN_FLIGHT: usize = 2;
/// A snapshot adds about this much to each commit, so that it holds up no one.
const SNAPSHOT_STEP_BYTES: usize = 128 << 10;
const SNAPSHOT_STEP_ROWS: usize = 2048;

const MIRROR_AGAIN_AFTER: Millis = 3_600_000;

#[derive(Clone)]
pub struct Home {
    pub index: usize,
    pub node: u64,
    /// The journal's.
    pub partition: PartitionId,
    pub resources: Arc<Resources>,
    pub catalog: Arc<Catalog>,
}

pub struct Owner {
    pub(super) home: Home,
    pub(super) journal: Journal,
    pub(super) slots: HashMap<SlotId, Slot>,
    pub(super) last_slot: SlotId,
    pub(super) groups: HashMap<GroupKey, Group>,
    pub partitions: Partitions,
    pub(super) tables: Manifests,
    pub(super) ends: Arc<Ends>,
    pub(super) errands: FuturesUnordered<Running>,
    rewinds: Rewinds,
    pub(super) timers: BTreeSet<(Millis, SlotId)>,
    /// Slots that have had input, and groups that may have something to grant, since the last round.
    pub(super) touched: HashSet<SlotId>,
    to_grant: HashSet<GroupKey>,
    /// What the next commit is for.
    changed: HashSet<SlotId>,
    answers: Vec<Answer>,
    in_flight: VecDeque<InFlight>,
    /// While a snapshot is under way, the slots that it has yet to restate.
    to_restate: Option<Vec<SlotId>>,
    /// The last of those, if it has begun.
    restating: Option<SlotId>,
    barriers: Vec<mpsc::Sender<()>>,
    /// Of the catalog, as far as the dispatchers have followed it.
    pub(super) version: u64,
    /// Kafka forgets the offsets of a group that commits none for a long time.
    mirror_again_at: Option<Millis>,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Stopped,
    Moved,
}

/// Who waits for a commit to count.
struct InFlight {
    /// Each with its slot's floor.
    tickets: Vec<(SlotId, Ticket, u64)>,
    answers: Vec<Answer>,
}

impl Owner {
    pub async fn claim(home: Home) -> Result<Self> {
        let log = home.resources.log.clone();
        let (journal, Replayed { ledgers, mut partitions, tables }) =
            Journal::claim(log.clone(), home.partition.clone(), home.catalog.level()).await.map_err(from_journal)?;
        for ((group, partition), ledger) in &ledgers {
            ledger.check().map_err(|cause| {
                let (name, advice) = (&group.name, "Nothing was deleted; restore it from a backup");
                let message =
                    format!("the journal is wrong about group {name} on partition {partition}: {cause}. {advice}");
                Error::new(Reason::Damaged, message)
            })?;
        }
        // After the claim, so that it has every group that the journal speaks of.
        home.catalog.sync().await?;
        let now = home.resources.clock.now();
        // A shared log can seem to lack a stream that it has, for want of a right.
        if log.shared().is_none() {
            let live: HashSet<_> = log.streams().await.map_err(from_log)?.iter().map(|stream| stream.id).collect();
            partitions.forget_streams(|stream| !live.contains(&stream));
        }
        // The last owner may have died between a truncation's commit and its trim.
        partitions.truncated().for_each(|place| home.resources.retention.ask_for(place));
        let mut owner = Self {
            rewinds: futures::stream::empty().boxed(),
            partitions,
            tables,
            home,
            journal,
            slots: HashMap::default(),
            last_slot: 0,
            groups: HashMap::default(),
            ends: Arc::default(),
            errands: FuturesUnordered::new(),
            timers: BTreeSet::new(),
            touched: HashSet::default(),
            to_grant: HashSet::default(),
            changed: HashSet::default(),
            answers: Vec::new(),
            in_flight: VecDeque::new(),
            to_restate: None,
            restating: None,
            barriers: Vec::new(),
            version: 0,
            mirror_again_at: log.shared().map(|_| now),
            ending: None,
        };
        owner.rewinds = owner.find_rewinds();
        // The embedded log takes no write until this is done. Kafka's writers would not wait, and its leaders may be away.
        while log.shared().is_none()
            && let Some((place, end)) = owner.rewinds.next().await
        {
            owner.stop_beyond(place, end);
        }
        for ((group, partition), ledger) in ledgers {
            owner.add_slot(now, &group, partition, ledger);
        }
        owner.version = *owner.home.catalog.version.borrow();
        owner.follow(now, Changed::All);
        Ok(owner)
    }

    pub fn into_links(self) -> impl Iterator<Item = Arc<ReaderLink>> {
        self.groups.into_values().flat_map(|group| group.links.into_values())
    }

    /// Returns when it is told to stop or has `moved`, and its last commits have counted; or when a commit fails.
    pub(super) async fn run(
        &mut self,
        mailbox: &mut mpsc::Receiver<Command>,
        mut moved: impl Future<Output = ()> + Unpin,
    ) -> Result<Ending> {
        let (clock, ends, mut catalog) =
            (self.home.resources.clock, self.ends.clone(), self.home.catalog.version.subscribe());
        let mut commands = Vec::new();
        catalog.mark_changed();
        loop {
            self.round(clock.now());
            if let Some(ending) = self.ending.filter(|_| self.in_flight.is_empty()) {
                // Only a trim can be left, and the next snapshot would make up for it.
                let _ = self.journal.flush().await;
                return Ok(ending);
            }
            let deadlines =
                [self.timers.first().map(|(time, _)| *time), self.partitions.next_expiry(), self.mirror_again_at];
            let (deadline, goes_on) =
                (deadlines.into_iter().flatten().min().map(|time| clock.instant_of(time)), self.ending.is_none());
            tokio::select! {
                received = mailbox.recv_many(&mut commands, MAILBOX), if goes_on => self.ending = (received == 0).then_some(Ending::Stopped),
                () = &mut moved, if goes_on => self.ending = Some(Ending::Moved),
                Ok(()) = catalog.changed() => {}
                counted = self.journal.counted() => match counted {
                    Ok(_) => self.handle_counted(),
                    Err(error) => return self.ending.ok_or_else(|| from_journal(error)),
                },
                Some((id, outcome)) = self.errands.next(), if goes_on => self.with_slot(id, |slot| outcome(&mut slot.dispatcher, clock.now())),
                Some((place, end)) = self.rewinds.next(), if goes_on => self.stop_beyond(place, end),
                () = ends.news.notified() => {}
                Some(()) = OptionFuture::from(deadline.map(tokio::time::sleep_until)) => {}
            }
            // Before any question, so that its answer covers every append that was acknowledged.
            for (id, end) in std::mem::take(&mut *ends.moved.lock()) {
                self.with_slot(id, |slot| slot.dispatcher.handle_bounds(Bounds { start: 0, end }));
            }
            if *catalog.borrow_and_update() != self.version {
                self.follow_catalog(clock.now());
            }
            commands.drain(..).for_each(|command| self.obey(clock.now(), command));
        }
    }

    fn with_slot(&mut self, id: SlotId, change: impl FnOnce(&mut Slot)) {
        if let Some(slot) = self.slots.get_mut(&id) {
            change(slot);
            self.touched.insert(id);
        }
    }

    fn obey(&mut self, now: Millis, command: Command) {
        match command {
            Command::Attach(link) => self.attach(link),
            Command::Detach(link) => self.detach(now, &link),
            Command::Requests(group, link, requests) => {
                for request in requests {
                    if let (Some(slot), Some(message)) = (self.slot(&group, request.partition), request.message) {
                        slot.dispatcher.handle_request(now, link, request.seat, message);
                        slot.just_heard = slot.dispatcher.favours_holders().then_some(link);
                    }
                }
            }
            Command::Credit(group) => _ = self.to_grant.insert(group),
            Command::Ask(question) => {
                self.expire_cursors(now);
                let answer = question(Ok(self), now);
                self.answers.push(answer);
            }
            Command::Report(group, link, report) => self
                .dispatcher(&group, report.partition)
                .into_iter()
                .zip([report])
                .for_each(|(group, report)| group.handle_range_report(now, link, report)),
            Command::Barrier(barrier) => self.barriers.push(barrier),
            Command::Stop => self.ending = Some(Ending::Stopped),
        }
    }

    fn handle_counted(&mut self) {
        let Some(InFlight { tickets, answers }) = self.in_flight.pop_front() else { return };
        let resources = self.home.resources.clone();
        for (id, ticket, floor) in tickets {
            self.with_slot(id, |slot| {
                slot.dispatcher.handle_counted(ticket);
                slot.mirror(&resources.mirror, Some(floor));
            });
        }
        answers.into_iter().for_each(|answer| answer());
    }

    fn round(&mut self, now: Millis) {
        self.expire_cursors(now);
        while let Some(&(_, id)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.timers.pop_first();
            self.with_slot(id, |slot| slot.deadline = None);
        }
        self.advance_touched(now);
        for group in std::mem::take(&mut self.to_grant) {
            self.grant(now, &group);
        }
        // Granting frees memory, which may call for a read. It makes nothing else grantable.
        self.advance_touched(now);
        self.to_grant.clear();
        self.barriers.clear();
        if let Some(time) = self.mirror_again_at.as_mut().filter(|time| **time <= now) {
            *time = now + MIRROR_AGAIN_AFTER;
            self.slots.values_mut().for_each(|slot| slot.mirror(&self.home.resources.mirror, None));
        }
        if self.in_flight.len() < COMMITS_IN_FLIGHT {
            self.commit(now);
        }
    }

    fn advance_touched(&mut self, now: Millis) {
        for id in std::mem::take(&mut self.touched) {
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            let Some(group) = self.groups.get_mut(&slot.group) else { continue };
            let dispatcher = &mut slot.dispatcher;
            dispatcher.advance(now, !group.links.is_empty() && self.ending.is_none(), slot.memory.budget());
            slot.memory.set(dispatcher.is_busy(), dispatcher.key_bytes());
            if dispatcher.grantable() > 0 {
                group.with_work.extend((!std::mem::replace(&mut slot.has_work, true)).then_some(id));
                self.to_grant.insert(slot.group.clone());
            } else {
                slot.just_heard = None;
            }
            if dispatcher.wants_commit() || dispatcher.is_spent() {
                self.changed.insert(id);
            }
            let deadline = dispatcher.poll_deadline(now);
            if deadline != slot.deadline {
                self.timers.remove(&(slot.deadline.unwrap_or(0), id));
                self.timers.extend(deadline.map(|time| (time, id)));
                slot.deadline = deadline;
            }
            self.carry_out(id);
        }
    }

    fn commit(&mut self, now: Millis) {
        self.journal.set_known_size(self.partitions.stored_bytes());
        if self.journal.wants_snapshot() {
            self.journal.begin_snapshot();
            self.to_restate = Some(self.slots.keys().copied().collect());
            self.partitions.begin_restating();
            self.tables.begin_restating();
        }
        let is_changed =
            !self.changed.is_empty() || self.partitions.changed().next().is_some() || self.tables.has_changed();
        if !is_changed && self.answers.is_empty() && self.to_restate.is_none() {
            return;
        }
        self.note_progress(now);
        let (mut commit, mut tickets) = (Commit::default(), Vec::new());
        let mut restated_bytes = 0;
        while restated_bytes < SNAPSHOT_STEP_BYTES
            && let Some(&id) = self.to_restate.as_ref().and_then(|left| left.last())
        {
            let is_restated = self.restate_more(id);
            self.changed.remove(&id);
            let entry = self.take_entry(id, &mut tickets);
            restated_bytes += entry.as_ref().map_or(0, Entry::encoded_len);
            commit.entries.extend(entry);
            if !is_restated {
                break;
            }
            self.to_restate.as_mut().and_then(Vec::pop);
        }
        for id in std::mem::take(&mut self.changed) {
            commit.entries.extend(self.take_entry(id, &mut tickets));
        }
        let has_restated_the_rest =
            self.partitions.restate(SNAPSHOT_STEP_BYTES) && self.tables.restate(SNAPSHOT_STEP_BYTES);
        (commit.partitions, commit.tables) = (self.partitions.take_entries(), self.tables.take_entries());
        match self.to_restate.take_if(|left| left.is_empty() && has_restated_the_rest) {
            Some(_) => self.journal.end_snapshot(&commit.encode_to_vec()),
            None => self.journal.commit(&commit.encode_to_vec()),
        };
        self.in_flight.push_back(InFlight { tickets, answers: std::mem::take(&mut self.answers) });
    }

    /// Adds the next part of a slot's ledger to its next commit. True once all of it has been added.
    fn restate_more(&mut self, id: SlotId) -> bool {
        let Some(slot) = self.slots.get_mut(&id) else { return true };
        if self.restating != Some(id) {
            slot.dispatcher.begin_restating();
        }
        let is_restated = slot.dispatcher.restate(SNAPSHOT_STEP_ROWS);
        self.restating = (!is_restated).then_some(id);
        is_restated
    }

    /// Tells meters and retention of what the next commit changes.
    fn note_progress(&mut self, now: Millis) {
        let mut places: Vec<_> = self.partitions.changed().collect();
        for id in &self.changed {
            let Some(slot) = self.slots.get_mut(id) else { continue };
            places.push((slot.group.stream_id, slot.index));
            if self.groups.get(&slot.group).is_some_and(|group| !group.links.is_empty()) {
                Meter::note(&mut slot.meter, now, slot.dispatcher.headway());
            }
        }
        places.retain(|(stream, _)| self.home.catalog.follows_interest(*stream));
        places.into_iter().for_each(|place| self.home.resources.retention.ask_for(place));
    }

    fn take_entry(&mut self, id: SlotId, tickets: &mut Vec<(SlotId, Ticket, u64)>) -> Option<Entry> {
        let slot = self.slots.get_mut(&id)?;
        if slot.dispatcher.is_spent() {
            let entry = Entry::new(&slot.group, slot.index, None);
            self.remove_slot(id);
            return Some(entry);
        }
        let (ticket, delta) = slot.dispatcher.take_commit();
        tickets.push((id, ticket, slot.dispatcher.position()));
        Some(Entry::new(&slot.group, slot.index, Some(delta)))
    }
}
