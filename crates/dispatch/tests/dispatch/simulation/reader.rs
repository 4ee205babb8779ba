//! A reader: the client's own inbox, with handlers that succeed, fail, dawdle and die.

use std::collections::VecDeque;
use std::time::Duration;

use weirgate_api::{Failure, FailureKind, ReadRequest, SeatResponse, seat_request, seat_response};
use weirgate_client::internal::{Inbox, RunOutcome, Span};
use weirgate_dispatch::{Link, Millis};
use weirgate_ids::ReaderId;

use super::node::Address;
use super::{Checker, World};

/// Each way is in order. When it breaks, what is on its way may arrive or not.
pub struct Connection {
    pub link: Link,
    pub address: Address,
    pub up: VecDeque<(Millis, ReadRequest)>,
    pub down: VecDeque<(Millis, SeatResponse)>,
    pub is_broken: bool,
    pub is_attached: bool,
    pub is_detached: bool,
    pub credit: (i64, i64),
    pub run_length: u32,
}

pub fn delay(world: &mut World) -> Millis {
    let longest = if world.fault(200, "message is late") { 2 * world.settings.lease } else { 15 };
    world.random.u64(..longest)
}

pub struct Reader {
    id: u64,
    inbox: Inbox,
    link: Option<Link>,
    handlers: Vec<Option<Handler>>,
    frozen_until: Millis,
    /// Responses of an earlier owner, which a node that relays for readers could still deliver.
    stragglers: Vec<SeatResponse>,
    epoch: u64,
    /// What it tells the inbox that a record takes. A short time asks for long runs and more in hand.
    pretends_to_take: Duration,
}

struct Handler {
    span: Span,
    /// When its first record is done, once it has started.
    done_at: Option<Millis>,
}

impl Reader {
    pub fn new(world: &mut World) -> Self {
        let handlers: Vec<_> = (0..world.random.usize(1..6)).map(|_| None).collect();
        Self {
            id: world.random.u64(1..),
            inbox: Inbox::new("s", handlers.len()),
            link: None,
            handlers,
            frozen_until: 0,
            stragglers: Vec::new(),
            epoch: 0,
            pretends_to_take: Duration::from_millis(world.pick(&[1, 10, 100])),
        }
    }

    pub fn step(&mut self, world: &mut World, owners: &[Address]) {
        if world.fault(700, "reader freezes") {
            self.frozen_until = world.now + world.random.u64(..2 * world.settings.lease);
        }
        if world.now < self.frozen_until {
            return;
        }
        let meets_killer =
            |handler: &Handler| handler.done_at.is_some() && handler.span.first().unwrap().offset() % 97 == 13;
        if world.fault(900, "reader dies")
            || self.handlers.iter().flatten().any(meets_killer) && world.fault(2, "killer record")
        {
            self.disconnect(world);
            world.checker.running.retain(|run| run.reader != self.id);
            *self = Self::new(world);
        }
        self.connect(world, owners);
        self.receive(world);
        (0..self.handlers.len()).for_each(|index| self.handle(world, index));
        self.send(world);
    }

    pub fn has_free_handler(&self) -> bool {
        self.handlers.iter().any(Option::is_none)
    }

    fn connection<'a>(&self, world: &'a mut World) -> Option<&'a mut Connection> {
        world.connections.iter_mut().find(|connection| Some(connection.link) == self.link)
    }

    fn disconnect(&mut self, world: &mut World) {
        let arriving = world.random.usize(..4);
        if let Some(connection) = self.connection(world) {
            connection.is_broken = true;
            connection.up.truncate(arriving);
            self.stragglers.extend(connection.down.drain(..).map(|(_, response)| response));
        }
        self.link = None;
    }

    fn connect(&mut self, world: &mut World, owners: &[Address]) {
        if self.connection(world).is_some_and(|connection| connection.is_broken)
            || world.fault(250, "connection breaks")
        {
            self.disconnect(world);
        }
        if self.link.is_none() && !owners.is_empty() && world.random.u32(..4) == 0 {
            let (link, address) = (Link { reader: ReaderId(self.id), connection: world.now }, world.pick(owners));
            // A node keeps only a reader's latest call.
            world.connections.retain(|earlier| {
                (earlier.link.reader.0, earlier.address) != (self.id, address) && owners.contains(&earlier.address)
                    || !earlier.is_broken
                    || earlier.link.reader.0 != self.id
            });
            let (up, down) = Default::default();
            let (is_broken, is_attached, is_detached) = Default::default();
            world.connections.push(Connection {
                link,
                address,
                up,
                down,
                is_broken,
                is_attached,
                is_detached,
                credit: (0, 0),
                run_length: 1,
            });
            self.stragglers.retain(|response| response.epoch < address.1.0);
            (self.link, self.epoch) = (Some(link), address.1.0);
            self.inbox.handle_connected();
        }
    }

    fn receive(&mut self, world: &mut World) {
        let now = world.now;
        while let Some((_, response)) =
            self.connection(world).and_then(|it| it.down.pop_front_if(|(arrives, _)| *arrives <= now))
        {
            self.hear(world, response);
        }
        if self.link.is_some() && !self.stragglers.is_empty() && world.random.u32(..5) == 0 {
            let response = self.stragglers.remove(0);
            if let Some(seat_response::Message::Grant(_)) = response.message {
                world.note("grant of an old owner", format_args!(""));
            }
            self.hear(world, response);
        }
    }

    fn hear(&mut self, world: &mut World, response: SeatResponse) {
        world.note("hears", format_args!("{:x} {response:?}", self.id));
        if let Some(seat_response::Message::Confirm(confirm)) = &response.message {
            Checker::confirmed(world, response.seat, confirm);
        }
        self.inbox.handle_response(world.now, response);
    }

    fn send(&mut self, world: &mut World) {
        while self.link.is_some()
            && let Some(request) = self.inbox.poll_request(world.now)
        {
            world.note("says", format_args!("{:x} {request:?}", self.id));
            for seat in &request.seats {
                match seat.message.as_ref().unwrap() {
                    seat_request::Message::Verdicts(batch) => world.checker.sent(seat.seat, batch),
                    seat_request::Message::Report(report) => {
                        report.batches.iter().for_each(|batch| world.checker.sent(seat.seat, batch));
                        report.claims.first().inspect(|_| world.note("report with claims", format_args!("")));
                    }
                    seat_request::Message::Leave(_) => {}
                }
                if matches!(&seat.message, Some(seat_request::Message::Verdicts(batch)) if batch.starting.is_some()) {
                    world.note("run alone", format_args!(""));
                }
            }
            let arrives = world.now + delay(world);
            self.connection(world).unwrap().up.push_back((arrives, request));
        }
    }

    fn handle(&mut self, world: &mut World, index: usize) {
        let now = world.now;
        let taken =
            self.handlers[index].take().or_else(|| Some(Handler { span: self.inbox.take(now, false)?, done_at: None }));
        let Some(Handler { mut span, done_at }) = taken else { return };
        let Some(record) = span.first() else { return };
        let offset = record.offset();
        let is_over = now >= span.deadline();
        if is_over || done_at.is_some_and(|time| time <= now) {
            world.checker.running.retain(|run| (run.reader, run.handler) != (self.id, index));
        }
        match done_at {
            _ if is_over => {
                world.note("lease ran out", format_args!("{:x} {offset}", self.id));
                self.inbox.settle(span, RunOutcome::Untried);
            }
            None if span.is_withdrawn() => {
                world.note("withdrawn", format_args!("{:x} {offset}", self.id));
                self.inbox.settle(span, RunOutcome::Untried);
            }
            None => {
                Checker::starts(world, self.id, index, &span);
                let longest = if world.fault(60, "slow record") { 3 * world.settings.lease } else { 30 };
                self.handlers[index] = Some(Handler { span, done_at: Some(now + world.random.u64(..longest)) });
            }
            Some(time) if time > now => self.handlers[index] = Some(Handler { span, done_at }),
            Some(_) => {
                self.inbox.timed(1, self.pretends_to_take);
                let outcome = outcome(world, offset);
                world.note("ends", format_args!("{:x} {offset} {outcome:?}", self.id));
                world.checker.ended(self.id, offset, &outcome);
                let is_acked = matches!(outcome, RunOutcome::Acked);
                self.inbox.settle(if is_acked { span.split_first() } else { span.split_run() }, outcome);
                if world.fault(20, "rest of a run given back") {
                    self.inbox.settle(span.split_run(), RunOutcome::Untried);
                }
                self.handlers[index] = Some(Handler { span, done_at: None });
            }
        }
    }
}

fn outcome(world: &mut World, offset: u64) -> RunOutcome {
    let failed =
        |kind: FailureKind, delay_ms| RunOutcome::Failed(Failure { kind: kind.into(), delay_ms, ..Failure::default() });
    if offset * 37 % 100 < world.bad_percent {
        world.note("bad record", format_args!("{offset}"));
        return failed(world.pick(&[FailureKind::Retry, FailureKind::Crash]), None);
    }
    match () {
        () if world.now < world.checker.outage_ends_at || world.fault(8, "retry") => failed(FailureKind::Retry, None),
        () if world.fault(60, "retry after a delay") => failed(FailureKind::Retry, Some(world.pick(&[0, 2000]))),
        () if world.fault(40, "reject") => failed(FailureKind::Reject, None),
        () if world.fault(60, "hold") => failed(FailureKind::Hold, None),
        () if world.fault(60, "crash") => failed(FailureKind::Crash, None),
        () if world.fault(60, "lost") => RunOutcome::Lost,
        () => RunOutcome::Acked,
    }
}
