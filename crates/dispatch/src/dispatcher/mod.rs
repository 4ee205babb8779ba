//! Inputs come in through `handle_*`. After any of them the node calls [`Dispatcher::advance`] and
//! [`Dispatcher::offer`], and carries out what `poll_*` gives.

mod failures;
mod granting;
mod letters;
mod operator;
mod ranges;
mod readers;
mod reading;
mod status;
mod verdicts;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use weirgate_api::seat_response;
use weirgate_log::Bounds;

pub use self::operator::{Intervention, Selection, Verb};
use self::reading::Errands;
pub use self::status::Status;
use crate::action::Content;
use crate::keys::Keys;
use crate::loose::Loose;
use crate::outage::Outage;
use crate::scan::Scan;
use crate::seats::Seats;
use crate::{Action, Budget, Delta, Ledger, Link, Millis, Reply, Settings, Streak, Ticket};

pub struct Dispatcher {
    settings: Settings,
    epoch: u64,
    claimed_at: Millis,
    random: fastrand::Rng,
    ledger: Ledger,
    seats: Seats,
    work: Work,
    bounds: Bounds,
    has_checked_end: bool,
    outbox: Outbox,
    /// Whether some inherited seat never came back, so that a record may have killed the last owner.
    takeover_was_blind: bool,
    /// So many more records are journaled as they are granted.
    left_to_watch: u64,
    /// The last failure, and its time.
    last_error: Option<(Millis, String)>,
}

/// All that is derived from the ledger, and made anew after a seek.
#[derive(Default)]
struct Work {
    keys: Keys,
    loose: Loose,
    scan: Scan,
    outage: Outage,
    errands: Errands,
    /// When delayed records, and held ones that are tried unaided, fall due.
    retries: BTreeSet<(Millis, u64)>,
    held_tries: BTreeSet<(Millis, u64)>,
    burials: VecDeque<(Ticket, u64)>,
    trouble_bytes: usize,
    /// Since when the records in memory have been at their budget and not draining, and their size then.
    full_since: Option<(Millis, usize)>,
    at_key_budget: bool,
}

#[derive(Default)]
struct Outbox {
    ready: VecDeque<Action>,
    /// Each waits for its ticket to count.
    gated: VecDeque<(Ticket, Action)>,
    issued: Ticket,
    counted: Ticket,
    wants_commit: bool,
}

impl Outbox {
    /// The ticket of what changes now. Asking for it makes sure that there is such a commit.
    fn ticket(&mut self) -> Ticket {
        self.wants_commit = true;
        self.issued + 1
    }

    fn push_after_commit(&mut self, action: Action) {
        let ticket = self.ticket();
        self.gated.push_back((ticket, action));
    }
}

impl Dispatcher {
    /// `now` must be after the claim of `epoch` landed. `ledger` is empty for a new group.
    pub fn new(now: Millis, epoch: u64, ledger: Ledger, settings: Settings, seed: u64) -> Self {
        let mut dispatcher = Self {
            settings,
            epoch,
            claimed_at: now,
            random: fastrand::Rng::with_seed(seed),
            seats: Seats::inherit(&ledger, now),
            ledger,
            work: Work::default(),
            bounds: Bounds::default(),
            has_checked_end: false,
            outbox: Outbox::default(),
            takeover_was_blind: false,
            left_to_watch: 0,
            last_error: None,
        };
        dispatcher.rebuild_work(now);
        dispatcher
    }

    fn rebuild_work(&mut self, now: Millis) {
        self.work = Work {
            keys: Keys::new(&self.ledger, self.outbox.counted),
            scan: Scan::new(&self.ledger),
            outage: self.work.outage.reset(self.ledger.head.in_outage),
            errands: self.work.errands.next_generation(),
            ..Work::default()
        };
        self.recall_troubles(now);
    }

    /// Counts failures together with the group's other partitions.
    pub fn share(&mut self, streak: Arc<Streak>) {
        self.work.outage.streak = streak;
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Whether a reader that has just acked can have records that no other can yet.
    pub fn favours_holders(&self) -> bool {
        self.work.keys.ready() > 0
    }

    /// True once the group is deleted and no reader can still be running its records.
    pub fn is_spent(&self) -> bool {
        self.ledger.group_id() == 0 && self.ledger.seats.is_empty() && self.outbox.gated.is_empty()
    }

    /// Whether it is using its budget.
    pub fn is_busy(&self) -> bool {
        self.buffered() > 0 || self.work.errands.is_reading() || !self.ledger.troubles.is_empty()
    }

    /// Does all that has fallen due, and asks for the reads that are needed.
    pub fn advance(&mut self, now: Millis, has_readers: bool, budget: Budget) {
        self.end_lapsed_seats(now);
        self.find_bounds(now);
        self.release_due(now);
        self.start_burials(now);
        if self.overtaken() > 0 && self.may_read() {
            self.write_off_overtaken();
        }
        if has_readers && self.may_read() {
            self.start_reads(now, budget);
            self.start_fetching_letters(now, budget);
            self.prepare_probe(now);
            self.work.errands.forget_stale_failures(now);
        }
    }

    /// When to call [`Self::advance`] if nothing else happens.
    pub fn poll_deadline(&self, now: Millis) -> Option<Millis> {
        let work = &self.work;
        let timers = [
            work.retries.first().map(|(due, _)| *due),
            work.held_tries.first().map(|(due, _)| *due),
            work.outage.next_look_at(now),
            self.seats.all().filter_map(|seat| self.joining_until(seat)).filter(|time| *time > now).min(),
            self.seats.all().filter_map(|seat| Some(seat.gave_back?.1)).filter(|time| *time > now).min(),
            work.errands.next_retry_at(now),
            self.parking_deadline(),
        ];
        // A timer that has passed and is still set waits for something else.
        timers.into_iter().flatten().filter(|time| *time > now).chain(self.seat_deadline()).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.ready.pop_front()
    }

    pub fn wants_commit(&self) -> bool {
        self.outbox.wants_commit || self.ledger.is_changed()
    }

    /// All changes since the last call, for one commit.
    pub fn take_commit(&mut self) -> (Ticket, Delta) {
        self.outbox.wants_commit = false;
        self.outbox.issued += 1;
        (self.outbox.issued, self.ledger.take_delta())
    }

    /// Makes the next commit hold the whole ledger, for a snapshot.
    pub fn restate(&mut self) {
        self.ledger.restate();
    }

    pub fn handle_counted(&mut self, ticket: Ticket) {
        self.outbox.counted = ticket;
        while let Some((_, action)) = self.outbox.gated.pop_front_if(|(gate, _)| *gate <= ticket) {
            self.outbox.ready.push_back(action);
        }
        self.work.keys.handle_counted(ticket);
        self.work.loose.handle_counted(ticket);
    }

    fn message(&self, link: Link, seat: u64, message: seat_response::Message) -> Action {
        Action::Send(link, Reply { seat, epoch: self.epoch, content: Content::Message(message) })
    }

    fn end(&self) -> u64 {
        self.bounds.end
    }

    fn buffered(&self) -> usize {
        self.work.keys.bytes() + self.work.loose.bytes()
    }
}
