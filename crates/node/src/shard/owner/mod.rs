//! One epoch of a shard. The [`Owner`] takes in what has happened, lets its dispatchers act on that, and commits all
//! their changes together.

mod actions;
mod command;
mod commits;
mod consumers;
mod granting;
mod rewinds;
mod slots;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;
use weirgate_api::{Error, Reason};
use weirgate_dispatch::Millis;
use weirgate_ids::SeatId;
use weirgate_journal::Journal;
use weirgate_log::Bounds;
use weirgate_log::NewEnds;

use self::actions::PendingIo;
pub use self::command::{Command, MAILBOX_SIZE, Work};
use self::commits::Commits;
pub use self::consumers::ManifestProposal;
use self::rewinds::Rewinds;
use self::slots::{Group, Slot, SlotId};
use super::link::ReaderLink;
use super::manifests::Manifests;
use super::partitions::Partitions;
use super::replay::Replayed;
use super::resources::{ShardConfig, ShardResources};
use crate::catalog::{ChangedPart, GroupKey};
use crate::error::{Result, from_journal, from_log};

/// Kafka forgets the offsets of a group that commits none for a long time, so each floor is mirrored this often.
const MIRROR_AGAIN_AFTER_MS: Millis = 3_600_000;

/// This is all that a node has in memory of a shard that it owns.
pub struct Owner {
    shard: usize,
    resources: Arc<ShardResources>,
    journal: Journal,
    commits: Commits,

    /// The cursors, and each partition's committed start.
    pub partitions: Partitions,
    /// The tables' lists of segments.
    manifests: Manifests,
    /// The dispatchers, one for each group and partition.
    slots: HashMap<SlotId, Slot>,
    last_slot: SlotId,
    groups: HashMap<GroupKey, Group>,
    /// The version of the catalog that the slots have been brought in line with.
    catalog_version: u64,

    new_ends: Arc<NewEnds<SlotId>>,
    pending_io: FuturesUnordered<PendingIo>,
    rewinds: Rewinds,
    /// Each slot's next deadline, in order.
    timers: BTreeSet<(Millis, SlotId)>,
    mirror_again_at: Option<Millis>,

    /// These slots have had input since the last [round](Self::round).
    touched: HashSet<SlotId>,
    /// The groups that may have something to grant in the next round.
    to_grant: HashSet<GroupKey>,
    /// These senders are dropped after the next round, which tells their receivers that the round is over.
    barriers: Vec<mpsc::Sender<()>>,
    /// Once this is set, the owner takes no more input, and only waits for its last commits.
    ending: Option<Ending>,
}

/// This says why an owner has given up its shard with no failure.
#[derive(Clone, Copy)]
pub enum Ending {
    Stopped,
    Moved,
}

/// This says why an owner has lost its shard, or could not claim it.
pub enum OwnerError {
    /// Another claim came first, or a commit is in doubt. That is no fault of this node or of the log.
    Fenced,
    Failed(Error),
}

impl From<Error> for OwnerError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<weirgate_journal::Error> for OwnerError {
    fn from(error: weirgate_journal::Error) -> Self {
        match error {
            weirgate_journal::Error::Fenced | weirgate_journal::Error::Doubtful => Self::Fenced,
            error => Self::Failed(from_journal(error)),
        }
    }
}

/// Fails if the journal has a group in a state that no dispatcher could have been in.
fn check_groups(replayed: &Replayed) -> Result<()> {
    for ((group, partition), state) in &replayed.groups {
        if let Err(cause) = state.check() {
            let name = &group.name;
            let message = format!(
                "the journal is wrong about group {name} on partition {partition}: {cause}. \
                 Nothing was deleted; restore it from a backup"
            );
            return Err(Error::new(Reason::Damaged, message));
        }
    }
    Ok(())
}

impl Owner {
    /// Claims the shard's journal, which fences off any earlier owner, and replays it.
    pub async fn claim(ShardConfig { index, journal, resources, .. }: ShardConfig) -> Result<Self, OwnerError> {
        let ShardResources { catalog, log, .. } = &*resources;
        let (journal, replayed) = Journal::claim(log.engine.clone(), journal, catalog.level()).await?;
        check_groups(&replayed)?;
        let Replayed { groups, mut partitions, manifests } = replayed;
        // This comes after the claim, so that the catalog has every group that the journal speaks of.
        catalog.sync().await?;
        let now = resources.clock.now();
        // A remote log can seem to lack a stream that it has, for want of a right.
        if !log.capabilities.is_remote {
            let streams = log.engine.streams().await.map_err(from_log)?;
            let existing: HashSet<_> = streams.iter().map(|stream| stream.id).collect();
            partitions.forget_streams(|stream| !existing.contains(&stream));
        }
        // The last owner may have died between a truncation's commit and its trim.
        for partition in partitions.truncated() {
            resources.retention_queue.push(partition);
        }
        let mut owner = Self {
            shard: index,
            resources: resources.clone(),
            journal,
            commits: Commits::default(),
            rewinds: rewinds::find(&resources, &partitions, &manifests),
            partitions,
            manifests,
            slots: HashMap::default(),
            last_slot: 0,
            groups: HashMap::default(),
            catalog_version: 0,
            new_ends: Arc::default(),
            pending_io: FuturesUnordered::new(),
            timers: BTreeSet::new(),
            mirror_again_at: resources.mirror.is_on().then_some(now),
            touched: HashSet::default(),
            to_grant: HashSet::default(),
            barriers: Vec::new(),
            ending: None,
        };
        // The embedded log takes no write until this is done. Kafka's writers would not wait, and its leaders may be
        // away.
        if !log.capabilities.has_other_clients {
            while let Some(rewind) = owner.rewinds.next().await {
                owner.stop_consumers_beyond(rewind);
            }
        }
        for ((group, partition), state) in groups {
            owner.add_slot(now, &group, partition, state);
        }
        owner.catalog_version = *catalog.watch_version().borrow();
        owner.follow_change(now, ChangedPart::All);
        Ok(owner)
    }

    /// Returns the readers that were attached.
    pub fn into_links(self) -> impl Iterator<Item = Arc<ReaderLink>> {
        self.groups.into_values().flat_map(|group| group.links.into_values())
    }

    /// Runs the shard until a commit fails, or until it is told to stop or has `moved` and its last commits are
    /// durable.
    pub async fn run(
        &mut self,
        mailbox: &mut mpsc::Receiver<Command>,
        mut moved: impl Future<Output = ()> + Unpin,
    ) -> Result<Ending, OwnerError> {
        let clock = self.resources.clock;
        let new_ends = self.new_ends.clone();
        let mut catalog_version = self.resources.catalog.watch_version();
        catalog_version.mark_changed();
        let mut commands = Vec::new();
        loop {
            self.round(clock.now());
            if let Some(ending) = self.ending
                && !self.commits.has_any_in_flight()
            {
                // Only a trim can be left, and if it fails the next snapshot makes up for it.
                let _ = self.journal.flush().await;
                return Ok(ending);
            }
            let deadline = self.next_deadline().map(|time| clock.instant_of(time));
            let takes_input = self.ending.is_none();
            tokio::select! {
                received = mailbox.recv_many(&mut commands, MAILBOX_SIZE), if takes_input => {
                    if received == 0 {
                        self.ending = Some(Ending::Stopped);
                    }
                }
                () = &mut moved, if takes_input => self.ending = Some(Ending::Moved),
                Ok(()) = catalog_version.changed() => {}
                committed = self.journal.committed() => match committed {
                    Ok(_) => self.handle_committed(),
                    // An owner that is giving the shard up anyway does not treat this as a failure.
                    Err(error) => return self.ending.ok_or_else(|| error.into()),
                },
                Some((id, deliver)) = self.pending_io.next(), if takes_input => {
                    self.change_slot(id, |slot| deliver(&mut slot.dispatcher, clock.now()));
                }
                Some(rewind) = self.rewinds.next(), if takes_input => self.stop_consumers_beyond(rewind),
                () = new_ends.changed() => {}
                Some(()) = OptionFuture::from(deadline.map(tokio::time::sleep_until)) => {}
            }
            // This comes before any command, so that a response covers every append that was acknowledged.
            for (id, end) in new_ends.take() {
                self.change_slot(id, |slot| slot.dispatcher.handle_bounds(Bounds { start: 0, end }));
            }
            if *catalog_version.borrow_and_update() != self.catalog_version {
                self.follow_catalog(clock.now());
            }
            for command in commands.drain(..) {
                self.handle_command(clock.now(), command);
            }
        }
    }

    fn next_deadline(&self) -> Option<Millis> {
        let of_slots = self.timers.first().map(|(time, _)| *time);
        [of_slots, self.partitions.next_expiry(), self.mirror_again_at].into_iter().flatten().min()
    }

    /// Changes a slot, if it still exists, and has the next round look at it.
    fn change_slot(&mut self, id: SlotId, change: impl FnOnce(&mut Slot)) {
        if let Some(slot) = self.slots.get_mut(&id) {
            change(slot);
            self.touched.insert(id);
        }
    }

    fn handle_command(&mut self, now: Millis, command: Command) {
        match command {
            Command::Attach(link) => self.attach(link),
            Command::Detach(link) => self.detach(now, &link),
            Command::SeatRequests(group, link, requests) => {
                for request in requests {
                    if let Some(slot) = self.slot_mut(&group, request.partition)
                        && let Some(message) = request.message
                    {
                        slot.dispatcher.handle_request(now, link, SeatId(request.seat), message);
                        slot.last_verdicts_from = slot.dispatcher.has_ready_keys().then_some(link);
                    }
                }
            }
            Command::Credit(group) => {
                self.to_grant.insert(group);
            }
            Command::Run(work) => {
                self.expire_cursors(now);
                let respond = work(Ok(self), now);
                self.commits.respond_after_next(respond);
            }
            Command::RangeReport(group, link, report) => {
                if let Some(dispatcher) = self.dispatcher(&group, report.partition) {
                    dispatcher.handle_range_report(now, link, report);
                }
            }
            Command::Barrier(barrier) => self.barriers.push(barrier),
            Command::Stop => self.ending = Some(Ending::Stopped),
        }
    }

    /// Acts on all the input since the last round: it advances the dispatchers, makes grants, and begins a commit.
    fn round(&mut self, now: Millis) {
        self.expire_cursors(now);
        while let Some(&(time, id)) = self.timers.first()
            && time <= now
        {
            self.timers.pop_first();
            self.change_slot(id, |slot| slot.deadline = None);
        }
        self.advance_touched(now);
        for group in std::mem::take(&mut self.to_grant) {
            self.grant(now, &group);
        }
        // Granting frees memory, which may call for a read. It makes nothing else grantable.
        self.advance_touched(now);
        self.to_grant.clear();
        self.barriers.clear();
        if self.mirror_again_at.is_some_and(|time| time <= now) {
            self.mirror_again_at = Some(now + MIRROR_AGAIN_AFTER_MS);
            for slot in self.slots.values() {
                slot.mirror_again(&self.resources.mirror);
            }
        }
        self.commit_if_due(now);
    }

    /// Lets each dispatcher that has had input act on it, and notes what it then wants.
    fn advance_touched(&mut self, now: Millis) {
        for id in std::mem::take(&mut self.touched) {
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            let Some(group) = self.groups.get_mut(&slot.group) else { continue };
            let dispatcher = &mut slot.dispatcher;
            let has_readers = !group.links.is_empty() && self.ending.is_none();
            dispatcher.advance(now, has_readers, slot.memory.budget());
            slot.memory.set(dispatcher.is_busy(), dispatcher.key_bytes());
            if dispatcher.grantable() > 0 {
                if !slot.has_work {
                    slot.has_work = true;
                    group.with_work.push_back(id);
                }
                self.to_grant.insert(slot.group.clone());
            } else {
                slot.last_verdicts_from = None;
            }
            if dispatcher.wants_commit() || dispatcher.may_be_dropped() {
                self.commits.add_slot_to_next(id);
            }
            let deadline = dispatcher.poll_deadline(now);
            if deadline != slot.deadline {
                if let Some(old) = slot.deadline {
                    self.timers.remove(&(old, id));
                }
                if let Some(new) = deadline {
                    self.timers.insert((new, id));
                }
                slot.deadline = deadline;
            }
            self.carry_out_actions(id);
        }
    }
}
