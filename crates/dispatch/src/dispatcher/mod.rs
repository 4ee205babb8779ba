//! Inputs come in through `handle_*`. After any of them the node calls [`Dispatcher::advance`] and
//! [`Dispatcher::offer`], and carries out what `poll_*` gives.

mod failures;
mod granting;
mod letters;
mod losses;
mod operator;
mod outages;
mod ranges;
mod readers;
mod reading;
mod retries;
mod status;
mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;

use weirgate_api::seat_response;
use weirgate_log::Bounds;

pub use self::operator::{Intervention, Selection, Verb};
use self::outages::Outage;
use self::reading::Errands;
use self::retries::Retries;
pub use self::status::Status;
use crate::action::Content;
use crate::keys::Keys;
use crate::loose::Loose;
use crate::offsets::Offsets;
use crate::scan::Scan;
use crate::seats::Seats;
use crate::waits::Waits;
use crate::{Action, Budget, Delta, GroupWide, Ledger, Link, Millis, Reply, Settings, Ticket};

pub struct Dispatcher {
    settings: Settings,
    epoch: u64,
    claimed_at: Millis,
    random: fastrand::Rng,
    group: Arc<GroupWide>,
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
    /// The budget for errors, as of the last [`Self::advance`].
    error_budget: usize,
}

/// All that is derived from the ledger, and made anew after a seek.
#[derive(Default)]
struct Work {
    keys: Keys,
    loose: Loose,
    scan: Scan,
    outage: Outage,
    errands: Errands,
    waits: Waits,
    retries: Retries,
    /// Records that have been read, and are too large for any grant.
    oversized: Offsets,
    /// Records that an operator has skipped, and waits to hear the fate of.
    skipped: Offsets,
    /// Whether the last scan found nothing that could run.
    only_parks: bool,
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
            group: Arc::default(),
            ledger,
            work: Work::default(),
            bounds: Bounds::default(),
            has_checked_end: false,
            outbox: Outbox::default(),
            takeover_was_blind: false,
            left_to_watch: 0,
            last_error: None,
            error_budget: usize::MAX,
        };
        dispatcher.rebuild_work(now);
        dispatcher
    }

    fn rebuild_work(&mut self, now: Millis) {
        self.work = Work {
            keys: Keys::new(&self.ledger, self.outbox.counted),
            scan: Scan::new(&self.ledger),
            errands: self.work.errands.next_generation(),
            ..Work::default()
        };
        self.recall_troubles(now);
        self.recall_outage(now);
    }

    /// Counts failures and shares out retries together with the group's other partitions.
    pub fn share(&mut self, now: Millis, group: Arc<GroupWide>) {
        if !Arc::ptr_eq(&self.group, &group) {
            self.group = group;
            self.note_untried(false);
            self.recall_outage(now);
        }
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
        self.error_budget = budget.errors;
        self.end_lapsed_seats(now);
        self.find_bounds(now);
        self.follow_streak(now);
        self.work.waits.run_timers(now, &self.ledger);
        self.start_burials(now);
        if self.overtaken() > 0 && self.may_read() {
            self.write_off_overtaken();
        }
        self.note_untried(has_readers);
        if has_readers && self.may_read() {
            self.release_retries(now);
            self.start_reads(now, budget);
            self.start_fetching_letters(now, budget);
            self.work.errands.forget_stale_failures(now);
        }
    }

    /// When to call [`Self::advance`] if nothing else happens.
    pub fn poll_deadline(&self, now: Millis) -> Option<Millis> {
        let work = &self.work;
        let timers = [
            work.waits.next_timer(),
            work.retries.next_batch_at(),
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
        (self.outbox.issued, self.ledger.take_delta(self.settings.level))
    }

    /// Begins to state the whole ledger again, for a snapshot.
    pub fn begin_restating(&mut self) {
        self.ledger.begin_restating();
    }

    /// Adds about `rows` more rows of the ledger to the next commit. True once all have been added.
    pub fn restate(&mut self, rows: usize) -> bool {
        self.ledger.restate(rows)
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
