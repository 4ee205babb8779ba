//! Models a reader: the client's real inbox, with handlers that succeed, fail, take too long and die.

use std::collections::VecDeque;
use std::time::Duration;

use weirgate_api::{Failure, FailureKind, ReadRequest, SeatRequest, SeatResponse, seat_request, seat_response};
use weirgate_client::internal::{Inbox, RunOutcome, Span};
use weirgate_dispatch::{Link, Millis};
use weirgate_ids::{Offset, ReaderId};

use super::node::Address;
use super::{Checker, World};

/// A reader's call to a node. Messages stay in order in each direction. When the connection breaks, those that are on
/// their way may arrive or not.
pub struct Connection {
    pub link: Link,
    pub address: Address,
    pub to_node: VecDeque<InTransit<ReadRequest>>,
    pub to_reader: VecDeque<InTransit<SeatResponse>>,
    pub is_broken: bool,
    /// Whether the node has told its dispatcher that the connection began.
    pub is_attached: bool,
    /// Whether the node has told its dispatcher that the connection ended.
    pub is_detached: bool,
    /// The reader's credit that the node has received and not spent. Either amount can be negative.
    pub credit_runs: i64,
    pub credit_bytes: i64,
    pub run_length: u32,
}

/// A message that is on its way.
pub struct InTransit<T> {
    pub arrives_at: Millis,
    pub message: T,
}

impl Connection {
    fn new(link: Link, address: Address) -> Self {
        Self {
            link,
            address,
            to_node: VecDeque::new(),
            to_reader: VecDeque::new(),
            is_broken: false,
            is_attached: false,
            is_detached: false,
            credit_runs: 0,
            credit_bytes: 0,
            run_length: 1,
        }
    }

    /// Returns true if the connection is to the owner at `address`, which has not noticed that it ended.
    pub fn is_open_at(&self, address: Address) -> bool {
        self.address == address && !self.is_detached
    }
}

/// Chooses how long a message takes. Now and then that is longer than a lease.
pub fn network_delay(world: &mut World) -> Millis {
    let longest = if world.fault(200, "message is late") { 2 * world.settings.lease } else { 15 };
    world.random.u64(..longest)
}

pub struct Reader {
    id: u64,
    inbox: Inbox,
    link: Option<Link>,
    /// What each of the reader's handlers is working on, or `None` for one that is free.
    handlers: Vec<Option<Job>>,
    frozen_until: Millis,
    /// Responses that were on their way when a connection broke. Those of an earlier owner may still arrive later, as
    /// they could through a node that relays for readers.
    stragglers: Vec<SeatResponse>,
    /// How long the reader tells its inbox that each record took. With a short time, the inbox asks for long runs and
    /// keeps more records in hand.
    reported_record_time: Duration,
}

/// The records that one handler has taken from the inbox.
struct Job {
    span: Span,
    /// When the span's first record will be done, or `None` if it has not been started.
    done_at: Option<Millis>,
}

impl Job {
    /// Returns true if the handler is running one of the records that are apt to crash their reader.
    fn is_running_poison_pill(&self) -> bool {
        self.done_at.is_some() && self.span.first().unwrap().offset() % 97 == 13
    }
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
            reported_record_time: Duration::from_millis(world.pick(&[1, 10, 100])),
        }
    }

    /// Gives the reader a turn. `owners` are the nodes that it could connect to. If it dies, a new one takes its place.
    pub fn step(&mut self, world: &mut World, owners: &[Address]) {
        if world.fault(700, "reader freezes") {
            self.frozen_until = world.now + world.random.u64(..2 * world.settings.lease);
        }
        if world.now < self.frozen_until {
            return;
        }
        let has_poison_pill = self.handlers.iter().flatten().any(Job::is_running_poison_pill);
        if world.fault(900, "reader dies") || (has_poison_pill && world.fault(2, "poison pill")) {
            self.disconnect(world);
            world.checker.running.retain(|running| running.reader != self.id);
            *self = Self::new(world);
        }
        self.keep_connected(world, owners);
        self.receive(world);
        for index in 0..self.handlers.len() {
            self.step_handler(world, index);
        }
        self.send(world);
    }

    pub fn has_free_handler(&self) -> bool {
        self.handlers.iter().any(Option::is_none)
    }

    fn connection<'a>(&self, world: &'a mut World) -> Option<&'a mut Connection> {
        world.connections.iter_mut().find(|connection| Some(connection.link) == self.link)
    }

    /// Breaks the reader's connection. Only the first few of the requests that are on their way still arrive.
    fn disconnect(&mut self, world: &mut World) {
        let still_arriving = world.random.usize(..4);
        if let Some(connection) = self.connection(world) {
            connection.is_broken = true;
            connection.to_node.truncate(still_arriving);
            self.stragglers.extend(connection.to_reader.drain(..).map(|response| response.message));
        }
        self.link = None;
    }

    /// Drops the connection if it has broken or breaks now. A reader that has none soon connects to one of `owners`.
    fn keep_connected(&mut self, world: &mut World, owners: &[Address]) {
        let is_broken = self.connection(world).is_some_and(|connection| connection.is_broken);
        if is_broken || world.fault(250, "connection breaks") {
            self.disconnect(world);
        }
        if self.link.is_none() && !owners.is_empty() && world.one_in(4) {
            self.connect(world, owners);
        }
    }

    fn connect(&mut self, world: &mut World, owners: &[Address]) {
        let link = Link { reader: ReaderId(self.id), connection: world.now };
        let address = world.pick(owners);
        // A node keeps only a reader's latest call. Calls to owners that are gone are dropped here too.
        world.connections.retain(|earlier| {
            let is_own_broken_call = earlier.link.reader == link.reader && earlier.is_broken;
            let is_obsolete = earlier.address == address || !owners.contains(&earlier.address);
            !(is_own_broken_call && is_obsolete)
        });
        world.connections.push(Connection::new(link, address));
        self.stragglers.retain(|response| response.epoch < address.epoch.0);
        self.link = Some(link);
        self.inbox.handle_connected();
    }

    /// Passes to the inbox the responses that have arrived, and now and then a straggler.
    fn receive(&mut self, world: &mut World) {
        let now = world.now;
        while let Some(connection) = self.connection(world)
            && let Some(arrived) = connection.to_reader.pop_front_if(|response| response.arrives_at <= now)
        {
            self.handle_response(world, arrived.message);
        }
        if self.link.is_some() && !self.stragglers.is_empty() && world.one_in(5) {
            let response = self.stragglers.remove(0);
            if let Some(seat_response::Message::Grant(_)) = response.message {
                world.note("grant of an old owner");
            }
            self.handle_response(world, response);
        }
    }

    fn handle_response(&mut self, world: &mut World, response: SeatResponse) {
        world.note_with("hears", format_args!("{:x} {response:?}", self.id));
        if let Some(seat_response::Message::Confirm(confirm)) = &response.message {
            world.checker.handle_confirm(response.seat, confirm);
        }
        self.inbox.handle_response(world.now, response);
    }

    /// Sends all the requests that the inbox has, if the reader is connected.
    fn send(&mut self, world: &mut World) {
        while self.link.is_some()
            && let Some(request) = self.inbox.poll_request(world.now)
        {
            world.note_with("says", format_args!("{:x} {request:?}", self.id));
            for seat_request in &request.seats {
                note_sent(world, seat_request);
            }
            let arrives_at = world.now + network_delay(world);
            self.connection(world).unwrap().to_node.push_back(InTransit { arrives_at, message: request });
        }
    }

    /// Gives one handler a turn. A free one takes records from the inbox. Then it starts, goes on with, ends or gives
    /// up its first record.
    fn step_handler(&mut self, world: &mut World, index: usize) {
        let now = world.now;
        let Job { span, done_at } = match self.handlers[index].take() {
            Some(job) => job,
            None => {
                let many_runs = false;
                let Some(span) = self.inbox.take(now, many_runs) else { return };
                Job { span, done_at: None }
            }
        };
        // A handler whose span has no records left is free again.
        let Some(record) = span.first() else { return };
        let offset = record.offset();
        let has_lease_ended = now >= span.deadline();
        if has_lease_ended || done_at.is_some_and(|time| time <= now) {
            world.checker.running.retain(|running| running.reader != self.id || running.handler != index);
        }
        match done_at {
            _ if has_lease_ended => {
                world.note_with("lease ran out", format_args!("{:x} {offset}", self.id));
                self.inbox.settle(span, RunOutcome::Untried);
            }
            None if span.is_withdrawn() => {
                world.note_with("withdrawn", format_args!("{:x} {offset}", self.id));
                self.inbox.settle(span, RunOutcome::Untried);
            }
            None => {
                Checker::handle_start(world, self.id, index, &span);
                let longest = if world.fault(60, "slow record") { 3 * world.settings.lease } else { 30 };
                self.handlers[index] = Some(Job { span, done_at: Some(now + world.random.u64(..longest)) });
            }
            Some(time) if time > now => self.handlers[index] = Some(Job { span, done_at }),
            Some(_) => {
                let rest = self.end_first_record(world, span, offset);
                self.handlers[index] = Some(Job { span: rest, done_at: None });
            }
        }
    }

    /// Gives the inbox a verdict on the first record of `span`, which is at `offset`. Returns the records that the
    /// handler still has. After anything but an ack, the rest of the record's run goes back with it.
    fn end_first_record(&mut self, world: &mut World, mut span: Span, offset: Offset) -> Span {
        self.inbox.timed(1, self.reported_record_time);
        let outcome = choose_outcome(world, offset);
        world.note_with("ends", format_args!("{:x} {offset} {outcome:?}", self.id));
        world.checker.handle_outcome(self.id, offset, &outcome);
        let settled = if matches!(outcome, RunOutcome::Acked) { span.split_first() } else { span.split_run() };
        self.inbox.settle(settled, outcome);
        if world.fault(20, "rest of a run given back") {
            self.inbox.settle(span.split_run(), RunOutcome::Untried);
        }
        span
    }
}

/// Tells the checker of the verdicts in a request that is being sent, and counts the events that it shows.
fn note_sent(world: &mut World, request: &SeatRequest) {
    match request.message.as_ref().unwrap() {
        seat_request::Message::Verdicts(batch) => {
            world.checker.handle_sent(request.seat, batch);
            if batch.starting.is_some() {
                world.note("run alone");
            }
        }
        seat_request::Message::Report(report) => {
            for batch in &report.batches {
                world.checker.handle_sent(request.seat, batch);
            }
            if !report.claims.is_empty() {
                world.note("report with claims");
            }
        }
        seat_request::Message::Leave(_) => {}
    }
}

/// Decides how a handler's run of the record at `offset` ends.
fn choose_outcome(world: &mut World, offset: Offset) -> RunOutcome {
    let failed =
        |kind: FailureKind, delay_ms| RunOutcome::Failed(Failure { kind: kind.into(), delay_ms, ..Failure::default() });
    // The factor scatters the bad records among the good ones.
    let is_bad = offset * 37 % 100 < world.bad_percent;
    if is_bad {
        world.note_with("bad record", format_args!("{offset}"));
        failed(world.pick(&[FailureKind::Retry, FailureKind::Crash]), None)
    } else if world.now < world.checker.outage_ends_at || world.fault(8, "retry") {
        failed(FailureKind::Retry, None)
    } else if world.fault(60, "retry after a delay") {
        failed(FailureKind::Retry, Some(world.pick(&[0, 2000])))
    } else if world.fault(40, "reject") {
        failed(FailureKind::Reject, None)
    } else if world.fault(60, "hold") {
        failed(FailureKind::Hold, None)
    } else if world.fault(60, "crash") {
        failed(FailureKind::Crash, None)
    } else if world.fault(60, "lost") {
        RunOutcome::Lost
    } else {
        RunOutcome::Acked
    }
}
