//! Models a node, which does for one dispatcher what a shard's owner does. It can crash and freeze at any step.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use prost::Message;
use weirgate_api::ReadRequest;
use weirgate_dispatch::{Action, Credit, DeliveryState, Delta, Dispatcher, Link, Millis, Reply, Settings, Ticket};
use weirgate_ids::{Epoch, GroupId, SeatId};
use weirgate_journal::{FeatureLevel, Journal, State};

use super::reader::{Connection, InTransit, network_delay};
use super::{World, journal_log};

/// While this many commits are on their way, changes gather for the next.
const MAX_COMMITS_IN_FLIGHT: usize = 3;
/// Each commit adds so few rows to a snapshot that most snapshots take several commits.
const SNAPSHOT_STEP_ROWS: usize = 3;

/// The state of a journal in which each commit is one delta of the one dispatcher.
#[derive(Default)]
pub struct Replayed(pub DeliveryState);

impl State for Replayed {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        self.0.apply(Delta::decode(payload).unwrap())
    }
}

/// What a reader connects to: a node, in an epoch in which it owns the shard or thinks that it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub node: usize,
    pub epoch: Epoch,
}

pub struct Node {
    number: usize,
    phase: NodePhase,
    frozen_until: Millis,
}

enum NodePhase {
    Down,
    /// The node is appending its claim, or replaying the journal.
    Claiming(BoxFuture<'static, weirgate_journal::Result<(Journal, Replayed)>>),
    Owning(Box<Owner>),
}

enum SnapshotPhase {
    None,
    /// The journal's snapshot has begun, and the dispatcher's has not.
    BegunInJournal,
    AddingRows,
}

/// What a node has in memory while it owns the shard.
struct Owner {
    address: Address,
    journal: Journal,
    dispatcher: Dispatcher,
    /// The settings that the dispatcher was last given.
    settings: Settings,
    /// The tickets of the commits that are on their way, oldest first.
    in_flight: VecDeque<Ticket>,
    /// The dispatcher's I/O requests, which are carried out late and in any order.
    pending_io: Vec<Action>,
    snapshot: SnapshotPhase,
    /// The dispatcher is advanced only after input or at this deadline, so a deadline that it omits shows as a stall.
    deadline: Option<Millis>,
    /// Whether the dispatcher has had input since it was last advanced.
    has_input: bool,
}

impl Node {
    pub fn new(number: usize) -> Self {
        Self { number, phase: NodePhase::Down, frozen_until: 0 }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.phase, NodePhase::Down)
    }

    /// Returns where readers can connect to the node, if it thinks that it owns the shard.
    pub fn address(&self) -> Option<Address> {
        let NodePhase::Owning(owner) = &self.phase else { return None };
        Some(owner.address)
    }

    pub fn dispatcher(&mut self) -> Option<&mut Dispatcher> {
        let NodePhase::Owning(owner) = &mut self.phase else { return None };
        Some(&mut owner.dispatcher)
    }

    /// Drops all that the node has in memory, and breaks its connections.
    pub fn crash(&mut self, world: &mut World) {
        self.phase = NodePhase::Down;
        for connection in world.connections.iter_mut().filter(|connection| connection.address.node == self.number) {
            connection.is_broken = true;
        }
    }

    /// Starts the node again, and has it claim the shard whether or not the other node owns it.
    pub fn claim(&mut self, world: &mut World) {
        self.crash(world);
        let log = Arc::new(world.journal.for_writer(world.random.u64(..)));
        self.phase = NodePhase::Claiming(Journal::claim(log, journal_log::partition(), FeatureLevel::LATEST).boxed());
    }

    pub fn step(&mut self, world: &mut World) {
        if !self.is_down() && world.fault(500, "node freezes") {
            self.frozen_until = world.now + world.random.u64(..2 * world.settings.lease);
        }
        if world.now < self.frozen_until {
            return;
        }
        let must_crash = match &mut self.phase {
            NodePhase::Down => false,
            NodePhase::Claiming(claiming) => match claiming.now_or_never() {
                None => false,
                Some(Ok((journal, Replayed(state)))) => {
                    self.phase = NodePhase::Owning(Box::new(Owner::new(world, self.number, journal, state)));
                    false
                }
                Some(Err(error)) => {
                    assert!(!matches!(error, weirgate_journal::Error::Unreadable { .. }), "{error}");
                    true
                }
            },
            NodePhase::Owning(owner) => world.fault(400, "node crashes") || owner.step(world).is_err(),
        };
        if must_crash {
            self.crash(world);
        }
    }
}

impl Owner {
    /// Takes over from the `state` that replay has built, which must be what the checker saw committed at the claim.
    fn new(world: &mut World, node: usize, journal: Journal, state: DeliveryState) -> Self {
        let epoch = journal.epoch();
        let address = Address { node, epoch };
        world.note_with("owner", format_args!("{address:?}"));
        assert!(world.checker.state_at_claims[&epoch] == state, "replay did not give what was committed");
        let mut dispatcher = Dispatcher::new(world.now, epoch, state, world.settings, world.random.u64(..));
        if dispatcher.state().group_id().is_none() {
            dispatcher.begin(world.now, GroupId(1), 0, world.settings);
        }
        dispatcher.handle_settings(world.now, world.settings);
        Self {
            address,
            journal,
            dispatcher,
            settings: world.settings,
            in_flight: VecDeque::new(),
            pending_io: Vec::new(),
            snapshot: SnapshotPhase::None,
            deadline: None,
            has_input: true,
        }
    }

    /// Gives the dispatcher its input, acts on it, and commits. Fails if the journal does, and the node then crashes.
    fn step(&mut self, world: &mut World) -> weirgate_journal::Result<()> {
        self.receive_commits(world)?;
        if self.settings != world.settings {
            self.settings = world.settings;
            self.dispatcher.handle_settings(world.now, world.settings);
            self.has_input = true;
        }
        if world.one_in(4) && self.dispatcher.status(0, 0, 0).partition.end < world.stream.bounds().end {
            self.dispatcher.handle_bounds(world.stream.bounds());
            self.has_input = true;
        }
        if !self.pending_io.is_empty() && world.random.bool() {
            let request = self.pending_io.swap_remove(world.random.usize(..self.pending_io.len()));
            world.note_with("I/O", format_args!("{request:?}"));
            world.stream.carry_out_io(&mut self.dispatcher, world.now, request, world.budget);
            self.has_input = true;
        }
        self.receive_from_readers(world);

        let is_due = self.deadline.is_some_and(|time| time <= world.now);
        if self.has_input || self.dispatcher.wants_commit() || is_due {
            self.has_input = false;
            self.advance_and_grant(world);
            self.take_actions(world);
        }
        self.commit(world);
        Ok(())
    }

    /// Tells the dispatcher of each commit that has become committed.
    fn receive_commits(&mut self, world: &mut World) -> weirgate_journal::Result<()> {
        while let Some(result) = self.journal.committed().now_or_never() {
            if let Err(error) = result {
                world.note(if error == weirgate_journal::Error::Fenced { "fenced" } else { "commit failed" });
                return Err(error);
            }
            let ticket = self.in_flight.pop_front().unwrap();
            self.dispatcher.handle_committed(ticket);
            self.has_input = true;
        }
        Ok(())
    }

    /// Tells the dispatcher of new connections, of the requests that have arrived, and at some time of broken ones.
    fn receive_from_readers(&mut self, world: &mut World) {
        let now = world.now;
        let address = self.address;
        for connection in world.connections.iter_mut().filter(|connection| connection.is_open_at(address)) {
            if !connection.is_attached {
                connection.is_attached = true;
                self.dispatcher.handle_attach(connection.link);
                self.has_input = true;
            }
            while let Some(arrived) = connection.to_node.pop_front_if(|request| request.arrives_at <= now) {
                self.handle_request(now, connection, arrived.message);
            }
            if connection.is_broken && connection.to_node.is_empty() && world.random.u32(..10) == 0 {
                connection.is_detached = true;
                self.dispatcher.handle_detach(now, connection.link);
                self.has_input = true;
            }
        }
    }

    fn handle_request(&mut self, now: Millis, connection: &mut Connection, request: ReadRequest) {
        if let Some(credit) = request.credit {
            connection.credit_runs += credit.runs;
            connection.credit_bytes += credit.bytes;
            connection.run_length = credit.run_length;
        }
        for request in request.seats {
            self.dispatcher.handle_request(now, connection.link, SeatId(request.seat), request.message.unwrap());
        }
        self.has_input = true;
    }

    /// Advances the dispatcher, offers records to the readers in a random order, and sets the next deadline.
    fn advance_and_grant(&mut self, world: &mut World) {
        let now = world.now;
        let address = self.address;
        let mut open: Vec<_> =
            world.connections.iter_mut().filter(|connection| connection.is_open_at(address)).collect();
        let has_readers = !open.is_empty();
        self.dispatcher.advance(now, has_readers, world.budget);
        world.random.shuffle(&mut open);
        for connection in open {
            self.spend_credit(now, connection);
        }
        self.dispatcher.advance(now, has_readers, world.budget);
        self.deadline = self.dispatcher.poll_deadline(now);
        assert!(self.deadline.is_none_or(|time| time > now), "a deadline in the past would spin");
    }

    /// Offers records to one reader until its credit is used up, or the dispatcher has no more for it.
    fn spend_credit(&mut self, now: Millis, connection: &mut Connection) {
        while connection.credit_runs > 0 && connection.credit_bytes > 0 {
            let credit = Credit {
                runs: connection.credit_runs as u64,
                bytes: connection.credit_bytes as usize,
                run_length: connection.run_length as usize,
                range_length: 0,
            };
            let Some(used) = self.dispatcher.offer(now, connection.link, credit) else { break };
            connection.credit_runs -= used.runs as i64;
            connection.credit_bytes -= used.bytes as i64;
        }
    }

    /// Sends the dispatcher's replies, and keeps its I/O requests for later steps.
    fn take_actions(&mut self, world: &mut World) {
        while let Some(action) = self.dispatcher.poll_action() {
            match action {
                Action::Send(link, reply) => self.send(world, link, reply),
                io => self.pending_io.push(io),
            }
        }
    }

    fn send(&self, world: &mut World, link: Link, reply: Reply) {
        let arrives_at = world.now + network_delay(world);
        let mut connections = world.connections.iter_mut();
        if let Some(connection) = connections.find(|other| other.link == link && other.address == self.address) {
            connection.to_reader.push_back(InTransit { arrives_at, message: reply.into_response(0) });
        }
    }

    /// Sends the dispatcher's changes to the journal, if it has any and not too many commits are on their way.
    fn commit(&mut self, world: &mut World) {
        if self.in_flight.len() >= MAX_COMMITS_IN_FLIGHT || !self.dispatcher.wants_commit() {
            return;
        }
        let ends_snapshot = self.advance_snapshot(world);
        let (ticket, delta) = self.dispatcher.take_commit();
        let payload = delta.encode_to_vec();
        if ends_snapshot {
            self.snapshot = SnapshotPhase::None;
            self.journal.end_snapshot(&payload);
        } else {
            self.journal.commit(&payload);
        }
        self.in_flight.push_back(ticket);
    }

    /// Now and then begins a snapshot, or takes the next step of one. Returns true if the next commit ends it.
    ///
    /// A snapshot starts with an ordinary commit, and then adds a little to each. So a replay that starts at the
    /// snapshot meets deltas whose base it has not seen, as it does in a real shard.
    fn advance_snapshot(&mut self, world: &mut World) -> bool {
        match self.snapshot {
            SnapshotPhase::None => {
                if world.one_in(30) {
                    self.journal.begin_snapshot();
                    self.snapshot = SnapshotPhase::BegunInJournal;
                }
                false
            }
            SnapshotPhase::BegunInJournal => {
                self.dispatcher.begin_snapshot();
                self.snapshot = SnapshotPhase::AddingRows;
                false
            }
            SnapshotPhase::AddingRows => self.dispatcher.continue_snapshot(SNAPSHOT_STEP_ROWS),
        }
    }
}
