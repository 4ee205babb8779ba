//! Plays the node for one dispatcher in a transcript: it keeps the clock, does the I/O and makes the commits.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{Display, Write};

use weirgate_api::GroupSettings;
use weirgate_dispatch::{Action, Budget, DeadLetterWrite, DeliveryState, Dispatcher, Millis, Settings};
use weirgate_ids::{Epoch, GroupId, SeatId};

use super::reader::{Reader, Request};
use crate::stream::Stream;

/// A dispatcher, with all that surrounds it. No time passes and nothing fails unless a command says so.
pub struct Rig {
    pub now: Millis,
    /// The group's settings, as the transcript has given them.
    pub given: GroupSettings,
    pub is_paused: bool,
    pub budget: Budget,
    pub stream: Stream,
    pub dispatcher: Dispatcher,
    pub epoch: u64,
    /// The state that the commits so far have built, which a restart begins from.
    pub durable: DeliveryState,
    /// While this is set, commits wait for the command `commit`.
    pub holds_commits: bool,
    /// Whether each read of the stream is written to the output.
    pub shows_reads: bool,
    /// The readers, by their names in the transcript.
    pub readers: BTreeMap<String, Reader>,
    /// The messages that readers have sent, and the dispatcher has yet to get.
    pub requests: VecDeque<Request>,
    /// How many connections there have been.
    pub connection_count: u64,
    /// The transcript of what has happened.
    pub output: String,
}

impl Rig {
    pub fn new() -> Self {
        let settings = Settings::new(&GroupSettings::default(), false);
        let mut dispatcher = Dispatcher::new(0, Epoch(1), DeliveryState::default(), settings, 1);
        dispatcher.begin(0, GroupId(1), 0, settings);
        Self {
            now: 0,
            given: GroupSettings::default(),
            is_paused: false,
            budget: Budget { records: 1 << 20, keys: 1 << 20, errors: 1 << 20 },
            stream: Stream { offsets_per_read: 30, ..Stream::default() },
            dispatcher,
            epoch: 1,
            durable: DeliveryState::default(),
            holds_commits: false,
            shows_reads: false,
            readers: BTreeMap::new(),
            requests: VecDeque::new(),
            connection_count: 0,
            output: String::new(),
        }
    }

    /// Writes one effect of the current command to the output.
    pub fn say(&mut self, line: impl Display) {
        writeln!(self.output, "    {line}").unwrap();
    }

    /// Lets time pass, and wakes the dispatcher at each of its deadlines on the way.
    pub fn wait(&mut self, duration_ms: Millis) {
        let until = self.now + duration_ms;
        while let Some(deadline) = self.dispatcher.poll_deadline(self.now).filter(|deadline| *deadline <= until) {
            self.now = deadline;
            self.settle();
        }
        self.now = until;
    }

    /// Takes the dispatcher's changes, and has them committed at once.
    pub fn commit(&mut self) {
        let (ticket, delta) = self.dispatcher.take_commit();
        self.durable.apply(delta).unwrap();
        self.dispatcher.handle_committed(ticket);
    }

    fn should_commit(&self) -> bool {
        self.dispatcher.wants_commit() && !self.holds_commits
    }

    /// Runs the dispatcher and the readers until nothing more can happen without a command.
    pub fn settle(&mut self) {
        loop {
            let has_readers = self.readers.values().any(|reader| reader.link.is_some());
            self.dispatcher.advance(self.now, has_readers, self.budget);
            if let Some(action) = self.dispatcher.poll_action() {
                self.carry_out(action);
            } else if let Some(Request { link, seat, message }) = self.requests.pop_front() {
                self.dispatcher.handle_request(self.now, link, SeatId(seat), message);
            } else if self.should_commit() {
                self.commit();
            } else {
                let has_changed = self.offer_to_each_reader();
                if !has_changed {
                    return;
                }
            }
        }
    }

    /// Makes one offer to each connected reader, and carries out what follows. Returns false if nothing followed.
    fn offer_to_each_reader(&mut self) -> bool {
        for reader in self.readers.values_mut() {
            let Some(link) = reader.link else { continue };
            if let Some(used) = self.dispatcher.offer(self.now, link, reader.credit) {
                reader.credit.runs -= used.runs;
                reader.credit.range_length -= used.range_length;
            }
        }
        let actions: Vec<_> = std::iter::from_fn(|| self.dispatcher.poll_action()).collect();
        let has_changed = !actions.is_empty() || self.should_commit();
        for action in actions {
            self.carry_out(action);
        }
        has_changed
    }

    fn carry_out(&mut self, action: Action) {
        match &action {
            Action::Read(_, from) if self.shows_reads => self.say(format_args!("read from {from}")),
            Action::WriteDeadLetters(_, writes) if self.stream.failure.is_none() => self.show_dead_letters(writes),
            _ => {}
        }
        match action {
            Action::Send(link, reply) => self.deliver(link, reply.into_response(0)),
            Action::Range(_, range) => {
                let span = range.offsets.unwrap();
                self.say(format_args!("range {:?}", span.from..span.end));
            }
            io => self.stream.carry_out_io(&mut self.dispatcher, self.now, io, self.budget),
        }
    }

    /// Writes to the output those dead letters that will not be refused.
    fn show_dead_letters(&mut self, writes: &[DeadLetterWrite]) {
        for write in writes {
            if !self.stream.too_large.contains(&write.offset) {
                self.say(format_args!(
                    "dead letter {} after {} attempts: {}",
                    write.offset, write.attempts, write.error
                ));
            }
        }
    }
}
