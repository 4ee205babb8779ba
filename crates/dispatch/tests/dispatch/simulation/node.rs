//! A node, doing for one dispatcher what a shard does.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use prost::Message;
use weirgate_dispatch::{Action, Credit, DeliveryState, Delta, Dispatcher, Millis, Settings, Ticket};
use weirgate_ids::{Epoch, GroupId, SeatId};
use weirgate_journal::{FeatureLevel, Journal, State};

use super::{World, journal_log};

#[derive(Default)]
pub struct Replayed(pub DeliveryState);

impl State for Replayed {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        self.0.apply(Delta::decode(payload).unwrap())
    }
}

/// A node, and the epoch that it owns or thinks it owns.
pub type Address = (usize, Epoch);

pub struct Node {
    number: usize,
    life: Life,
    frozen_until: Millis,
}

enum Life {
    Down,
    Claiming(BoxFuture<'static, weirgate_journal::Result<(Journal, Replayed)>>),
    Owning(Box<Owner>),
}

enum Snapshot {
    None,
    Begun,
    Restating,
}

struct Owner {
    address: Address,
    journal: Journal,
    dispatcher: Dispatcher,
    settings: Settings,
    in_flight: VecDeque<Ticket>,
    errands: Vec<Action>,
    snapshot: Snapshot,
    /// It is advanced only on input or at its deadline, so a deadline that is missing shows as a stall.
    deadline: Option<Millis>,
    has_input: bool,
}

impl Node {
    pub fn new(number: usize) -> Self {
        Self { number, life: Life::Down, frozen_until: 0 }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.life, Life::Down)
    }

    pub fn address(&self) -> Option<Address> {
        if let Life::Owning(owner) = &self.life { Some(owner.address) } else { None }
    }

    pub fn dispatcher(&mut self) -> Option<&mut Dispatcher> {
        let Life::Owning(owner) = &mut self.life else { return None };
        Some(&mut owner.dispatcher)
    }

    pub fn crash(&mut self, world: &mut World) {
        self.life = Life::Down;
        world.connections.iter_mut().filter(|it| it.address.0 == self.number).for_each(|it| it.is_broken = true);
    }

    pub fn claim(&mut self, world: &mut World) {
        self.crash(world);
        let log = Arc::new(world.journal.for_writer(world.random.u64(..)));
        self.life = Life::Claiming(Journal::claim(log, journal_log::partition(), FeatureLevel::LATEST).boxed());
    }

    pub fn step(&mut self, world: &mut World) {
        if !self.is_down() && world.fault(500, "node freezes") {
            self.frozen_until = world.now + world.random.u64(..2 * world.settings.lease);
        }
        let is_alive = match &mut self.life {
            _ if world.now < self.frozen_until => true,
            Life::Down => true,
            Life::Claiming(claiming) => match claiming.now_or_never() {
                None => true,
                Some(Ok((journal, Replayed(ledger)))) => {
                    self.life = Life::Owning(Box::new(Owner::new(world, self.number, journal, ledger)));
                    true
                }
                Some(Err(error)) => {
                    assert!(!matches!(error, weirgate_journal::Error::Unreadable { .. }), "{error}");
                    false
                }
            },
            Life::Owning(owner) => !world.fault(400, "node crashes") && owner.step(world).is_ok(),
        };
        if !is_alive {
            self.crash(world);
        }
    }
}

impl Owner {
    fn new(world: &mut World, number: usize, journal: Journal, ledger: DeliveryState) -> Self {
        let address = (number, journal.epoch());
        world.note("owner", format_args!("{address:?}"));
        assert!(world.checker.at_claims[&journal.epoch()] == ledger, "replay did not give what had counted");
        let mut dispatcher = Dispatcher::new(world.now, journal.epoch(), ledger, world.settings, world.random.u64(..));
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
            errands: Vec::new(),
            snapshot: Snapshot::None,
            deadline: None,
            has_input: true,
        }
    }

    fn step(&mut self, world: &mut World) -> weirgate_journal::Result<()> {
        while let Some(counted) = self.journal.committed().now_or_never() {
            counted.inspect_err(|error| {
                world.note(
                    if *error == weirgate_journal::Error::Fenced { "fenced" } else { "commit failed" },
                    format_args!(""),
                )
            })?;
            self.dispatcher.handle_committed(self.in_flight.pop_front().unwrap());
            self.has_input = true;
        }
        if self.settings != world.settings {
            self.settings = world.settings;
            self.dispatcher.handle_settings(world.now, world.settings);
            self.has_input = true;
        }
        if world.random.u32(..4) == 0 && self.dispatcher.status(0, 0, 0).partition.end < world.stream.bounds().end {
            self.dispatcher.handle_bounds(world.stream.bounds());
            self.has_input = true;
        }
        if !self.errands.is_empty() && world.random.bool() {
            let errand = self.errands.swap_remove(world.random.usize(..self.errands.len()));
            world.note("errand", format_args!("{errand:?}"));
            world.stream.run_errand(&mut self.dispatcher, world.now, errand, world.budget);
            self.has_input = true;
        }
        self.receive(world);
        if std::mem::take(&mut self.has_input)
            || self.dispatcher.wants_commit()
            || self.deadline.is_some_and(|time| time <= world.now)
        {
            self.act(world);
        }
        self.commit(world);
        Ok(())
    }

    fn receive(&mut self, world: &mut World) {
        let now = world.now;
        for connection in world.connections.iter_mut().filter(|it| it.address == self.address && !it.is_detached) {
            if !std::mem::replace(&mut connection.is_attached, true) {
                self.dispatcher.handle_attach(connection.link);
                self.has_input = true;
            }
            while let Some((_, request)) = connection.up.pop_front_if(|(arrives, _)| *arrives <= now) {
                let (credit, given) = (
                    &mut connection.credit,
                    request
                        .credit
                        .unwrap_or(weirgate_api::Credit { run_length: connection.run_length, ..Default::default() }),
                );
                (*credit, connection.run_length) = ((credit.0 + given.runs, credit.1 + given.bytes), given.run_length);
                for request in request.seats {
                    self.dispatcher.handle_request(
                        now,
                        connection.link,
                        SeatId(request.seat),
                        request.message.unwrap(),
                    );
                }
                self.has_input = true;
            }
            if connection.is_broken && connection.up.is_empty() && world.random.u32(..10) == 0 {
                connection.is_detached = true;
                self.dispatcher.handle_detach(now, connection.link);
                self.has_input = true;
            }
        }
    }

    fn act(&mut self, world: &mut World) {
        let (now, dispatcher) = (world.now, &mut self.dispatcher);
        let mut open: Vec<_> =
            world.connections.iter_mut().filter(|it| it.address == self.address && !it.is_detached).collect();
        dispatcher.advance(now, !open.is_empty(), world.budget);
        world.random.shuffle(&mut open);
        for connection in &mut open {
            while let (runs @ 1.., bytes @ 1..) = connection.credit
                && let credit = (Credit {
                    runs: runs as u64,
                    bytes: bytes as usize,
                    run_length: connection.run_length as usize,
                    range_length: 0,
                })
                && let Some(used) = dispatcher.offer(now, connection.link, credit)
            {
                connection.credit = (runs - used.runs as i64, bytes - used.bytes as i64);
            }
        }
        dispatcher.advance(now, !open.is_empty(), world.budget);
        self.deadline = dispatcher.poll_deadline(now);
        assert!(self.deadline.is_none_or(|time| time > now), "a deadline in the past would spin");
        while let Some(action) = dispatcher.poll_action() {
            match action {
                Action::Send(link, reply) => {
                    let arrives = now + super::reader::delay(world);
                    let connection =
                        world.connections.iter_mut().find(|it| it.link == link && it.address == self.address);
                    connection
                        .into_iter()
                        .zip([reply])
                        .for_each(|(it, reply)| it.down.push_back((arrives, reply.into_response(0))));
                }
                errand => self.errands.push(errand),
            }
        }
    }

    /// A snapshot starts with an ordinary commit, and restates a little in each, so replay meets deltas with no base.
    fn commit(&mut self, world: &mut World) {
        if self.in_flight.len() >= 3 || !self.dispatcher.wants_commit() {
            return;
        }
        let mut ends_snapshot = false;
        match self.snapshot {
            Snapshot::None if world.random.u32(..30) == 0 => {
                self.journal.begin_snapshot();
                self.snapshot = Snapshot::Begun;
            }
            Snapshot::None => {}
            Snapshot::Begun => {
                self.dispatcher.begin_snapshot();
                self.snapshot = Snapshot::Restating;
            }
            Snapshot::Restating => ends_snapshot = self.dispatcher.continue_snapshot(3),
        }
        let (ticket, delta) = self.dispatcher.take_commit();
        if ends_snapshot {
            self.snapshot = Snapshot::None;
            self.journal.end_snapshot(&delta.encode_to_vec())
        } else {
            self.journal.commit(&delta.encode_to_vec())
        };
        self.in_flight.push_back(ticket);
    }
}
