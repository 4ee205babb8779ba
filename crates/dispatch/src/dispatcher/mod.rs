//! Defines the [`Dispatcher`], and how a node drives it. Each file beside this one handles one kind of input or one
//! rule.

mod condition;
mod dead_letters;
mod failures;
mod granting;
mod loading;
mod losses;
mod operator;
mod outages;
mod pending_io;
mod ranges;
mod readers;
mod reading;
mod redrives;
mod retries;
mod status;
mod takeover;
mod top_keys;
mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;

use weirgate_api::seat_response;
use weirgate_ids::{Epoch, Offset, SeatId};
use weirgate_log::Bounds;

pub use self::operator::{Intervention, Selection, Verb};
use self::outages::Outage;
use self::pending_io::PendingIo;
use self::reading::FullMemory;
use self::retries::Retries;
pub use self::status::Status;
use crate::action::ReplyContent;
use crate::keys::Keys;
use crate::offsets::Offsets;
use crate::scan::Scan;
use crate::seats::Seats;
use crate::unordered::Unordered;
use crate::waits::Waits;
use crate::{Action, AwaitingCommit, Budget, DeliveryState, Delta, GroupWide, Link, Millis, Reply, Settings, Ticket};

/// The state machine that hands out one partition's records to one group's readers.
///
/// The node drives it in a loop:
///
/// 1. It passes in what has happened, through the `handle_*` methods.
/// 2. It calls [`Self::advance`], and then [`Self::offer`] for each reader that has credit.
/// 3. It carries out each action that [`Self::poll_action`] returns.
/// 4. If [`Self::wants_commit`], it writes the delta from [`Self::take_commit`] to the journal. Once that is committed,
///    it calls [`Self::handle_committed`].
/// 5. It sleeps until the next input, or until [`Self::poll_deadline`].
pub struct Dispatcher {
    settings: Settings,
    epoch: Epoch,
    /// A time after this owner's claim was in the journal. Inherited leases are counted from it.
    claimed_at: Millis,
    random: fastrand::Rng,
    group_wide: Arc<GroupWide>,
    state: DeliveryState,
    seats: Seats,
    work: WorkingState,
    /// The highest start and the highest end that the partition is known to have had.
    bounds: Bounds,
    /// Whether the log has told this owner its end, which shows if it has gone backwards. Nothing is read before that.
    has_checked_end: bool,
    outbox: Outbox,
    /// Whether the reader of some inherited seat never reported. That reader may have died together with the last
    /// owner, so one of its records may have crashed them both.
    is_inherited_reader_missing: bool,
    /// How many more records must have their grants journaled before they are sent. See `takeover.rs`.
    records_left_to_journal: u64,
    /// The time and the error of the last failure, in the form of [`Status::last_error`].
    last_error: Option<(Millis, String)>,
    /// The budget for errors, as of the last [`Self::advance`].
    error_budget_bytes: usize,
}

/// What a dispatcher keeps only in memory, apart from its seats. A new owner derives it from the delivery state, and it
/// is derived anew after a seek.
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
    /// Records that an operator has skipped, and whose dead letters that operator is still waiting for.
    skipped: Offsets,
    /// Whether the last scan put no record into memory, which suggests that the next will find nothing to run either.
    last_scan_only_parked: bool,
    /// Set while the records in memory fill their budget, which pauses the scan.
    full_memory: Option<FullMemory>,
    /// Whether the keys that wait fill their budget, so that the scan takes in no new offsets.
    is_at_key_budget: bool,
}

impl WorkingState {
    /// Returns how many runs are in memory and ready for a grant: one for each ready key or unordered record.
    fn ready_runs(&self) -> u64 {
        self.keys.ready_count() + self.unordered.ready_count()
    }
}

/// The actions that the node has yet to take, and the count of commits that some of them wait for.
#[derive(Default)]
struct Outbox {
    /// The actions that the node may take now.
    ready: VecDeque<Action>,
    /// Actions that join `ready` once their tickets are committed.
    awaiting_commit: VecDeque<AwaitingCommit<Action>>,
    /// The ticket of the last commit that the node has taken.
    last_taken: Ticket,
    /// The ticket of the last commit that is committed.
    committed: Ticket,
    /// Whether something waits for the next commit, which must then be made even if it has no changes.
    is_commit_requested: bool,
}

impl Outbox {
    /// Makes sure that there will be a next commit, and returns its ticket. It will have all changes made until then.
    fn request_commit(&mut self) -> Ticket {
        self.is_commit_requested = true;
        self.last_taken + 1
    }

    /// Hands an action to the node at once.
    fn push(&mut self, action: Action) {
        self.ready.push_back(action);
    }

    /// Hands an action to the node once all the changes so far are committed.
    fn push_after_commit(&mut self, action: Action) {
        let ticket = self.request_commit();
        self.awaiting_commit.push_back(AwaitingCommit { ticket, item: action });
    }

    fn handle_committed(&mut self, ticket: Ticket) {
        self.committed = ticket;
        while let Some(entry) = self.awaiting_commit.pop_front_if(|entry| entry.ticket <= ticket) {
            self.ready.push_back(entry.item);
        }
    }
}

impl Dispatcher {
    /// Takes over from the `state` that the journal was replayed to. For a new group, pass an empty state and then call
    /// [`Self::begin`].
    ///
    /// `now` must be after the claim of `epoch` reached the journal, because inherited leases are counted from it.
    pub fn new(now: Millis, epoch: Epoch, state: DeliveryState, settings: Settings, seed: u64) -> Self {
        let mut dispatcher = Self {
            settings,
            epoch,
            claimed_at: now,
            random: fastrand::Rng::with_seed(seed),
            seats: Seats::inherit(&state, now),
            group_wide: Arc::default(),
            state,
            work: WorkingState::default(),
            bounds: Bounds::default(),
            has_checked_end: false,
            outbox: Outbox::default(),
            is_inherited_reader_missing: false,
            records_left_to_journal: 0,
            last_error: None,
            error_budget_bytes: usize::MAX,
        };
        dispatcher.rebuild_working_state(now);
        dispatcher
    }

    /// Derives the working state anew from the delivery state. The results of I/O that is under way will be ignored.
    fn rebuild_working_state(&mut self, now: Millis) {
        self.work = WorkingState {
            keys: Keys::new(&self.state, self.outbox.committed),
            scan: Scan::new(&self.state),
            io: self.work.io.next_generation(),
            ..WorkingState::default()
        };
        self.restore_failed_records(now);
        self.restore_outage(now);
    }

    /// Makes the dispatcher count failures and share out retries together with the others that use `group_wide`, which
    /// are the group's other partitions on this node.
    pub fn share(&mut self, now: Millis, group_wide: Arc<GroupWide>) {
        if !Arc::ptr_eq(&self.group_wide, &group_wide) {
            self.group_wide = group_wide;
            self.work.retries.clear_untried();
            self.restore_outage(now);
        }
    }

    /// Returns the delivery state, including the changes that are not committed yet.
    pub fn state(&self) -> &DeliveryState {
        &self.state
    }

    /// Returns true if some key is ready. It may be one that only the reader which has just acked can have yet, so the
    /// node then offers to that reader first.
    pub fn has_ready_keys(&self) -> bool {
        self.work.keys.ready_count() > 0
    }

    /// Returns true once the group is deleted and no reader can still be running its records. The node may then drop
    /// the dispatcher.
    pub fn may_be_dropped(&self) -> bool {
        self.state.group_id().is_none() && self.state.seats.is_empty() && self.outbox.awaiting_commit.is_empty()
    }

    /// Returns true if the dispatcher is using its memory budget. The node shares its memory among such dispatchers.
    pub fn is_busy(&self) -> bool {
        self.buffered_bytes() > 0 || self.work.io.is_reading() || !self.state.failed_records.is_empty()
    }

    /// Does all that has fallen due, and asks for the reads that are needed. With no readers, no records are read.
    pub fn advance(&mut self, now: Millis, has_readers: bool, budget: Budget) {
        self.error_budget_bytes = budget.errors;
        self.end_expired_seats(now);
        self.start_finding_bounds(now);
        self.follow_streak(now);
        self.work.waits.run_timers(now, &self.state);
        self.start_writing_dead_letters(now);
        if self.trimmed_count() > 0 && self.may_read() {
            self.write_off_trimmed();
        }
        self.update_untried(has_readers);
        if has_readers && self.may_read() {
            self.release_retries(now);
            self.start_reads(now, budget);
            self.start_fetching_redrives(now, budget);
            self.work.io.forget_stale_failures(now);
        }
    }

    /// Returns when to call [`Self::advance`] if nothing else happens, or `None` if there is no need to.
    pub fn poll_deadline(&self, now: Millis) -> Option<Millis> {
        let work = &self.work;
        let joins = self.seats.all().filter_map(|seat| self.joining_until(seat));
        let grant_pauses = self.seats.all().filter_map(|seat| Some(seat.grant_pause?.until));
        let timers = [
            work.waits.next_timer(),
            work.retries.next_batch_at(),
            work.outage.next_check_at(now),
            work.io.next_retry_at(now),
            self.parking_deadline(),
        ];
        // A timer that has passed and is still set waits for something other than time. Returning it would spin.
        let upcoming = timers.into_iter().flatten().chain(joins).chain(grant_pauses).filter(|time| *time > now);
        upcoming.chain(self.seat_deadline()).min()
    }

    /// Takes the next action for the node to carry out.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.ready.pop_front()
    }

    /// Returns true if the state has changed since the last [`Self::take_commit`], or something waits for a commit.
    pub fn wants_commit(&self) -> bool {
        self.outbox.is_commit_requested || self.state.is_changed()
    }

    /// Takes all changes since the last call, for one commit. Pass the ticket to [`Self::handle_committed`] once that
    /// commit is committed.
    pub fn take_commit(&mut self) -> (Ticket, Delta) {
        self.outbox.is_commit_requested = false;
        self.outbox.last_taken += 1;
        (self.outbox.last_taken, self.state.take_delta(self.settings.level))
    }

    /// Begins a snapshot: the coming commits will hold the whole delivery state, a part in each.
    pub fn begin_snapshot(&mut self) {
        self.state.begin_snapshot();
    }

    /// Adds about `rows` more rows of the snapshot to the next commit. Returns true once all have been added.
    pub fn continue_snapshot(&mut self, rows: usize) -> bool {
        self.state.continue_snapshot(rows)
    }

    /// Notes that `ticket` and all before it are committed, and lets go what waited for them.
    pub fn handle_committed(&mut self, ticket: Ticket) {
        self.outbox.handle_committed(ticket);
        self.work.keys.handle_committed(ticket);
        self.work.unordered.handle_committed(ticket);
    }

    /// Returns the action that sends `message` to a seat's reader.
    fn send_action(&self, link: Link, seat: SeatId, message: seat_response::Message) -> Action {
        Action::Send(link, Reply { seat, epoch: self.epoch, content: ReplyContent::Message(message) })
    }

    /// Returns the partition's end, as far as the dispatcher has heard.
    fn end(&self) -> Offset {
        self.bounds.end
    }

    /// Returns the memory of the records that have been read and not yet granted.
    fn buffered_bytes(&self) -> usize {
        self.work.keys.bytes() + self.work.unordered.bytes()
    }
}
