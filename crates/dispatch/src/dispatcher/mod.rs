//! Inputs come in through `handle_*`. After any of them the node calls [`Dispatcher::advance`] and
//! [`Dispatcher::offer`], and carries out what `poll_*` gives.

mod dead_letters;
mod failures;
mod granting;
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
use weirgate_ids::{Epoch, SeatId};
use weirgate_log::Bounds;

pub use self::operator::{Intervention, Selection, Verb};
use self::outages::Outage;
use self::reading::PendingIo;
use self::retries::Retries;
pub use self::status::Status;
use crate::action::Content;
use crate::keys::Keys;
use crate::offsets::Offsets;
use crate::scan::Scan;
use crate::seats::Seats;
use crate::unordered::Unordered;
use crate::waits::Waits;
use crate::{Action, Budget, DeliveryState, Delta, GroupWide, Link, Millis, Reply, Settings, Ticket};

pub struct Dispatcher {
    settings: Settings,
    epoch: Epoch,
    claimed_at: Millis,
    random: fastrand::Rng,
    group: Arc<GroupWide>,
    state: DeliveryState,
    seats: Seats,
    work: WorkingState,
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
struct WorkingState {
    keys: Keys,
    unordered: Unordered,
    scan: Scan,
    outage: Outage,
    io: PendingIo,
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
    committed: Ticket,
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
    /// `now` must be after the claim of `epoch` landed. `state` is empty for a new group.
    pub fn new(now: Millis, epoch: Epoch, state: DeliveryState, settings: Settings, seed: u64) -> Self {
        let mut dispatcher = Self {
            settings,
            epoch,
            claimed_at: now,
            random: fastrand::Rng::with_seed(seed),
            seats: Seats::inherit(&state, now),
            group: Arc::default(),
            state,
            work: WorkingState::default(),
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
        self.work = WorkingState {
            keys: Keys::new(&self.state, self.outbox.committed),
            scan: Scan::new(&self.state),
            io: self.work.io.next_generation(),
            ..WorkingState::default()
        };
        self.restore_failed_records(now);
        self.restore_outage(now);
    }

    /// Counts failures and shares out retries together with the group's other partitions.
    pub fn share(&mut self, now: Millis, group: Arc<GroupWide>) {
        if !Arc::ptr_eq(&self.group, &group) {
            self.group = group;
            self.note_untried(false);
            self.restore_outage(now);
        }
    }

    pub fn state(&self) -> &DeliveryState {
        &self.state
    }

    /// Whether a reader that has just acked can have records that no other can yet.
    pub fn favours_holders(&self) -> bool {
        self.work.keys.ready() > 0
    }

    /// True once the group is deleted and no reader can still be running its records.
    pub fn is_spent(&self) -> bool {
        self.state.group_id().is_none() && self.state.seats.is_empty() && self.outbox.gated.is_empty()
    }

    /// Whether it is using its budget.
    pub fn is_busy(&self) -> bool {
        self.buffered() > 0 || self.work.io.is_reading() || !self.state.failed_records.is_empty()
    }

    /// Does all that has fallen due, and asks for the reads that are needed.
    pub fn advance(&mut self, now: Millis, has_readers: bool, budget: Budget) {
        self.error_budget = budget.errors;
        self.end_lapsed_seats(now);
        self.find_bounds(now);
        self.follow_streak(now);
        self.work.waits.run_timers(now, &self.state);
        self.start_writing_dead_letters(now);
        if self.overtaken() > 0 && self.may_read() {
            self.write_off_overtaken();
        }
        self.note_untried(has_readers);
        if has_readers && self.may_read() {
            self.release_retries(now);
            self.start_reads(now, budget);
            self.start_fetching_redrives(now, budget);
            self.work.io.forget_stale_failures(now);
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
            work.io.next_retry_at(now),
            self.parking_deadline(),
        ];
        // A timer that has passed and is still set waits for something else.
        timers.into_iter().flatten().filter(|time| *time > now).chain(self.seat_deadline()).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.ready.pop_front()
    }

    pub fn wants_commit(&self) -> bool {
        self.outbox.wants_commit || self.state.is_changed()
    }

    /// All changes since the last call, for one commit.
    pub fn take_commit(&mut self) -> (Ticket, Delta) {
        self.outbox.wants_commit = false;
        self.outbox.issued += 1;
        (self.outbox.issued, self.state.take_delta(self.settings.level))
    }

    /// Begins to state the whole ledger again, for a snapshot.
    pub fn begin_snapshot(&mut self) {
        self.state.begin_snapshot();
    }

    /// Adds about `rows` more rows of the ledger to the next commit. True once all have been added.
    pub fn continue_snapshot(&mut self, rows: usize) -> bool {
        self.state.continue_snapshot(rows)
    }

    pub fn handle_committed(&mut self, ticket: Ticket) {
        self.outbox.committed = ticket;
        while let Some((_, action)) = self.outbox.gated.pop_front_if(|(gate, _)| *gate <= ticket) {
            self.outbox.ready.push_back(action);
        }
        self.work.keys.handle_committed(ticket);
        self.work.unordered.handle_committed(ticket);
    }

    fn message(&self, link: Link, seat: SeatId, message: seat_response::Message) -> Action {
        Action::Send(link, Reply { seat, epoch: self.epoch, content: Content::Message(message) })
    }

    fn end(&self) -> u64 {
        self.bounds.end
    }

    fn buffered(&self) -> usize {
        self.work.keys.bytes() + self.work.unordered.bytes()
    }
}
