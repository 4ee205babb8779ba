//! The reader's side of the `Groups.Read` protocol, as a state machine with no I/O and no clock. Start at [`Inbox`].
//!
//! The server sends *grants* of records. Neighbouring records of one key in a grant are a *run*, and must be processed
//! in order. The inbox queues the grants (`receiving`), hands their runs to handlers and collects the verdicts
//! (`queue`), and says what to send to the server (`sending`). `reading.proto` describes the messages.
//!
//! Invariant: each granted record waits here, or is in a [`Span`] that was taken, until it is settled exactly once.

mod forecast;
mod pace;
mod queue;
mod receiving;
mod seat;
mod sending;
mod span;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use weirgate_ids::{Offset, SeatId};

use self::forecast::Expectation;
pub use self::forecast::Forecast;
use self::pace::Pace;
use self::seat::{Seat, SeatState};
pub use self::span::{RunOutcome, Span};

/// A time in milliseconds on the reader's own clock, which never goes back, or a length of time on that clock.
pub type Millis = u64;

/// A record that has not started after this long is given back, so that a reader which is free can have it.
const STALE_AFTER_MS: Millis = 500;

/// Identifies one of the reader's seats.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SeatKey {
    partition: u32,
    id: SeatId,
}

/// The key by which waiting spans are sorted. Its fields are compared in the order in which they are declared.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    partition: u32,
    /// This is the span's first offset, unless the span's grant has retries and so must wait behind later records.
    rank: Offset,
    grant_number: u64,
    first_offset: Offset,
}

/// Records that no handler has taken yet.
struct WaitingSpan {
    span: Span,
    /// The time at which the records began to wait.
    since: Millis,
}

/// Holds one reader's seats, the records that it has been granted, and the verdicts that are not yet confirmed.
///
/// Its owner passes it each response with [`Self::handle_response`], and sends whatever [`Self::poll_request`] returns.
/// Handlers get records from [`Self::take`], and report on them with [`Self::settle`].
pub struct Inbox {
    stream: Arc<str>,
    seats: BTreeMap<SeatKey, Seat>,
    /// The records that wait for a handler, apart from those in `solo_queue`.
    waiting: BTreeMap<QueuePosition, WaitingSpan>,
    /// The byte credit that the records in `waiting` have used.
    waiting_bytes: i64,
    /// Partitions take turns. The next turn goes to the first partition from this one on that has waiting records.
    next_partition: u32,
    /// The time of the next check for stale records and forgotten seats.
    next_check_at: Millis,
    /// Records that have waited this long for a handler are given back.
    stale_after_ms: Millis,
    /// The *solo* records, which must run with nothing beside them because they may have killed earlier readers. While
    /// this queue has any, no other record starts.
    solo_queue: VecDeque<WaitingSpan>,
    /// The sequence number of the batch of verdicts which told the server that the first solo record is about to start.
    /// That record may start once this batch is confirmed, so the server knows what to blame if the reader dies.
    solo_announced_in: Option<u64>,
    is_solo_running: bool,
    /// The number of records that have been taken and not yet settled.
    taken_records: usize,
    /// The number of runs that have been granted and not yet settled, whether they wait or have been taken.
    held_runs: usize,
    /// The number of grants that have arrived, which is also the latest grant's number.
    grants_received: u64,
    pace: Pace,
    expectation: Expectation,
    is_closing: bool,
}

impl Inbox {
    /// Returns an empty inbox for a reader that has `concurrency` handlers.
    pub fn new(stream: &str, concurrency: usize) -> Self {
        Self {
            stream: stream.into(),
            seats: BTreeMap::new(),
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            next_partition: 0,
            next_check_at: 0,
            stale_after_ms: STALE_AFTER_MS,
            solo_queue: VecDeque::new(),
            solo_announced_in: None,
            is_solo_running: false,
            taken_records: 0,
            held_runs: 0,
            grants_received: 0,
            pace: Pace::new(concurrency),
            expectation: Expectation::default(),
            is_closing: false,
        }
    }

    /// Says that each handler takes up to `records` at once, and may wait up to `wait_ms` for such a batch to fill.
    /// Records may then wait that much longer before they are given back as stale.
    pub fn set_batch(&mut self, records: usize, wait_ms: Millis) {
        self.pace.batch_records = records;
        self.stale_after_ms = STALE_AFTER_MS.saturating_add(wait_ms);
    }

    /// Says how many of the held runs take up no handler, so that the inbox asks for as many others in their place.
    pub fn set_aside(&mut self, runs: usize) {
        self.pace.runs_set_aside = runs;
    }

    /// Notes that a handler spent `took` on `records` records. The reader's credit follows that speed.
    pub fn timed(&mut self, records: usize, took: Duration) {
        self.pace.note_timing(records, took);
    }

    /// Returns true if verdicts can wait a moment to be sent with later ones, because no handler would run out of work.
    pub fn can_gather(&self) -> bool {
        self.pace.is_well_stocked(self.held_runs) && !self.is_closing
    }

    /// Returns true if the server has so little byte credit left that it should soon hear of what taking has freed.
    pub fn has_credit_to_give(&self) -> bool {
        self.pace.is_short_of_byte_credit()
    }

    /// Gives back every waiting record, and asks for no more. Once all taken records are settled and their verdicts
    /// are confirmed, the inbox leaves its seats.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.give_back_all();
    }

    /// Returns true if the inbox has been closed and has left all its seats.
    pub fn has_left(&self) -> bool {
        self.is_closing && self.seats.is_empty()
    }

    /// Returns true if every granted record has a confirmed verdict or has been given back. A seat that the server has
    /// ended gets no more confirmations, so its records only need to have been settled.
    pub fn is_settled(&self) -> bool {
        self.seats.values().all(|seat| seat.is_settled() || (seat.state == SeatState::Ended && seat.open_records == 0))
    }
}
