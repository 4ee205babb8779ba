//! The reader's side of one seat: its lease, the records that it holds, and its verdicts until they are confirmed.
//!
//! Verdicts are sent in numbered batches, so that the server applies a batch once however often it is sent. The
//! confirmation of a batch also renews the lease, so a seat that has nothing to report sends an empty batch.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weirgate_api::seat_request::Message;
use weirgate_api::{Claim, Confirm, Leave, Report, Verdicts};
use weirgate_ids::{Epoch, Offset};

use super::Millis;
use super::span::RunOutcome;
use crate::record::{RecordBatch, SeatPermission};

/// Work must stop a margin before the lease ends, to leave time for stopping it. The margin is the lease divided by
/// this number, and at most [`LONGEST_MARGIN_MS`].
const MARGIN_DIVISOR: u64 = 10;
const LONGEST_MARGIN_MS: Millis = 1000;
/// A seat that holds records sends at least this many batches in the length of one lease.
const RENEWALS_PER_LEASE: u64 = 3;
/// An idle seat is forgotten after this long, or after one lease if that is longer.
const FORGET_AFTER_MS: Millis = 60_000;
/// While this many batches have been sent and not confirmed, no more are sent, and further verdicts are gathered.
const MAX_BATCHES_IN_FLIGHT: usize = 64;
/// A batch is closed at about this size, so that it stays within the limit on a message's size.
const BATCH_BYTES: usize = 256 << 10;
/// Each record's offset is estimated to take this many bytes of a batch.
const OFFSET_BYTES: usize = 8;
/// Each failure is estimated to take this many more bytes of a batch, apart from the text of its error.
const FAILURE_BYTES: usize = 16;
/// Batches are numbered from 1, so this sequence number marks a record that has no verdict yet.
const NO_VERDICT: u64 = 0;

/// The stage that a seat has reached on the present call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeatState {
    /// The partition's owner has not yet recalled the seat on this call. It will send a `Recall`, or else an `Ended`
    /// once the reader `has_asked` about the seat by sending batch 0.
    AwaitingRecall { has_asked: bool },
    /// The owner has sent a `Recall`, and the reader must answer it with a `Report`.
    Recalled,
    /// The reader has sent its `Report`, and may send verdicts.
    Active,
    /// The owner has ended the seat. The reader sends a `Leave` once none of the seat's records is running.
    Ended,
}

/// The reader's state at one partition, which outlasts both the connection and the partition's owner.
pub struct Seat {
    /// The epoch of the owner that last recalled the seat.
    pub epoch: Epoch,
    pub state: SeatState,
    pub permission: Arc<SeatPermission>,
    /// The number of held records that have no verdict.
    pub open_records: usize,
    /// The highest offset that the seat has ever been granted.
    pub highest_offset: Offset,
    /// The length of the lease, as the latest confirmation gave it.
    lease_ms: Millis,
    /// The time at which a batch was last sent, or else the time at which the seat was made.
    last_sent_at: Millis,
    /// The grants that have a record whose verdict is missing or unconfirmed, by grant number.
    grants: BTreeMap<u64, HeldGrant>,
    /// The batch to which new verdicts are added. It already has its sequence number.
    open_batch: Verdicts,
    /// The estimated size of `open_batch`.
    open_batch_bytes: usize,
    /// The batches that are closed and not yet confirmed, oldest first.
    unconfirmed: VecDeque<ClosedBatch>,
    /// The first this many batches in `unconfirmed` have been sent.
    batches_in_flight: usize,
}

/// Tracks the verdicts on one grant's records, so that a report can tell a new owner what the reader holds.
struct HeldGrant {
    batch: Arc<RecordBatch>,
    /// For each record, the sequence number of the batch that has its verdict, or [`NO_VERDICT`].
    settled_in: Vec<u64>,
    /// The number of records that have no verdict.
    open_records: usize,
    /// The sequence number of the batch that has the grant's latest verdict.
    last_settled_in: u64,
}

/// A batch of verdicts that takes no more, and is kept until it is confirmed.
struct ClosedBatch {
    verdicts: Verdicts,
    /// The time at which the batch was first sent, from which the lease that it earns is counted. It is 0 until then.
    first_sent_at: Millis,
}

impl Seat {
    pub fn new(now: Millis, state: SeatState) -> Self {
        Self {
            epoch: Epoch(0),
            state,
            permission: Arc::default(),
            open_records: 0,
            highest_offset: 0,
            lease_ms: 0,
            last_sent_at: now,
            grants: BTreeMap::new(),
            open_batch: Verdicts { sequence: 1, ..Verdicts::default() },
            open_batch_bytes: 0,
            unconfirmed: VecDeque::new(),
            batches_in_flight: 0,
        }
    }

    /// Handles a `Recall` from the owner of `epoch`, which has applied the batches up to `applied_sequence`.
    pub fn handle_recall(&mut self, epoch: Epoch, applied_sequence: u64) {
        self.epoch = epoch;
        self.state = SeatState::Recalled;
        if self.is_settled() {
            // The owner would ignore a new batch whose number it has already applied.
            self.open_batch.sequence = self.open_batch.sequence.max(applied_sequence.saturating_add(1));
        }
    }

    /// Adds a grant's records to those that the seat holds.
    pub fn hold(&mut self, batch: Arc<RecordBatch>) {
        let grant_number = batch.grant_number;
        let records = batch.records.len();
        self.open_records += records;
        let held = HeldGrant {
            batch,
            settled_in: vec![NO_VERDICT; records],
            open_records: records,
            last_settled_in: NO_VERDICT,
        };
        self.grants.insert(grant_number, held);
    }

    /// Forbids the start of any more records of the seat's grants, up to and including the one with this number.
    pub fn withdraw_grants_through(&self, grant_number: u64) {
        self.permission.last_withdrawn_grant.store(grant_number, Relaxed);
    }

    /// Adds the outcome of the records at `range` in `batch` to the open batch of verdicts.
    pub fn settle(&mut self, batch: &RecordBatch, range: Range<usize>, outcome: RunOutcome) {
        let Some(held) = self.grants.get_mut(&batch.grant_number) else { return };
        held.settled_in[range.clone()].fill(self.open_batch.sequence);
        held.last_settled_in = self.open_batch.sequence;
        held.open_records -= range.len();
        self.open_records -= range.len();
        self.open_batch_bytes += OFFSET_BYTES * range.len();

        // Only the first record of a lost or failed span is named. The server takes the rest of its run back with it.
        let mut offsets = batch.records.offsets(range);
        match outcome {
            RunOutcome::Acked => self.open_batch.acks.extend(offsets),
            RunOutcome::Untried => self.open_batch.untried.extend(offsets),
            RunOutcome::Lost => self.open_batch.lost.extend(offsets.take(1)),
            RunOutcome::Failed(mut failure) => {
                failure.offset = offsets.next().unwrap_or_default();
                self.open_batch_bytes += FAILURE_BYTES + failure.error.len();
                self.open_batch.failures.push(failure);
            }
        }
        if self.open_batch_bytes >= BATCH_BYTES {
            self.close_batch();
        }
    }

    /// Queues a batch which says that the record at `offset` is about to run alone.
    ///
    /// Returns that batch's sequence number. The batch must be confirmed before the record starts.
    pub fn announce_solo(&mut self, offset: Offset) -> u64 {
        let sequence = self.open_batch.sequence;
        self.open_batch.starting = Some(offset);
        self.close_batch();
        sequence
    }

    /// Queues the open batch for sending, even if it is empty, and opens the next one.
    fn close_batch(&mut self) {
        let next = Verdicts { sequence: self.open_batch.sequence + 1, ..Verdicts::default() };
        let verdicts = std::mem::replace(&mut self.open_batch, next);
        self.unconfirmed.push_back(ClosedBatch { verdicts, first_sent_at: 0 });
        self.open_batch_bytes = 0;
    }

    /// Returns true if the batch with this sequence number, which must have been closed, has been confirmed.
    pub fn is_confirmed(&self, sequence: u64) -> bool {
        self.unconfirmed.front().is_none_or(|oldest| oldest.verdicts.sequence > sequence)
    }

    /// Drops the batches that are now confirmed and the grants that they finish, and renews the lease.
    pub fn handle_confirm(&mut self, confirm: &Confirm) {
        while self.batches_in_flight > 0
            && let Some(batch) = self.unconfirmed.pop_front_if(|batch| batch.verdicts.sequence <= confirm.sequence)
        {
            self.batches_in_flight -= 1;
            if batch.verdicts.sequence == confirm.sequence {
                self.renew_lease(batch.first_sent_at, confirm.lease_ms);
            }
        }
        self.grants.retain(|_, held| held.open_records > 0 || held.last_settled_in > confirm.sequence);
    }

    /// Moves the handlers' deadline to just before the end of a lease of `lease_ms` that began at `starts_at`.
    fn renew_lease(&mut self, starts_at: Millis, lease_ms: Millis) {
        self.lease_ms = lease_ms;
        let margin_ms = (lease_ms / MARGIN_DIVISOR).min(LONGEST_MARGIN_MS);
        self.permission.deadline_ms.fetch_max(starts_at.saturating_add(lease_ms - margin_ms), Relaxed);
    }

    /// Returns true if the seat holds no records, and every batch has been confirmed.
    pub fn is_settled(&self) -> bool {
        self.grants.is_empty() && self.unconfirmed.is_empty()
    }

    /// Returns true if the seat has been idle for so long that the reader should drop it. The owner ends an idle seat
    /// well before then, but may have had no connection on which to say so.
    pub fn is_forgotten(&self, now: Millis) -> bool {
        let is_idle = self.grants.is_empty() && self.state != SeatState::Recalled;
        is_idle && now > self.last_sent_at + self.lease_ms.max(FORGET_AFTER_MS)
    }

    /// Returns when the next batch must be sent to keep the lease. Returns `None` if the seat has no open records that
    /// need a lease, or may not send a batch now.
    pub fn renewal_due_at(&self) -> Option<Millis> {
        let may_send = self.state == SeatState::Active && self.batches_in_flight < MAX_BATCHES_IN_FLIGHT;
        let interval_ms = (self.lease_ms / RENEWALS_PER_LEASE).max(1);
        (may_send && self.open_records > 0).then_some(self.last_sent_at + interval_ms)
    }

    /// Returns the seat's next message, if one is due. After a `Leave`, the caller must drop the seat.
    pub fn poll_message(&mut self, now: Millis, is_closing: bool) -> Option<Message> {
        match self.state {
            SeatState::Ended if self.open_records == 0 => Some(Message::Leave(Leave {})),
            SeatState::Recalled | SeatState::Active if is_closing && self.is_settled() => {
                Some(Message::Leave(Leave {}))
            }
            SeatState::Ended | SeatState::AwaitingRecall { has_asked: true } => None,
            SeatState::AwaitingRecall { has_asked: false } => {
                self.state = SeatState::AwaitingRecall { has_asked: true };
                // An empty batch with the sequence number 0 asks the owner whether the seat has ended.
                Some(Message::Verdicts(Verdicts::default()))
            }
            SeatState::Recalled => Some(Message::Report(self.make_report(now))),
            SeatState::Active => self.poll_verdicts(now).map(Message::Verdicts),
        }
    }

    /// Returns the next batch to send: a closed one that is unsent, or else the open one if it has verdicts or the
    /// lease needs renewing.
    fn poll_verdicts(&mut self, now: Millis) -> Option<Verdicts> {
        if self.batches_in_flight >= MAX_BATCHES_IN_FLIGHT {
            return None;
        }
        let has_unsent_batch = self.batches_in_flight < self.unconfirmed.len();
        let is_open_batch_due = self.open_batch_bytes > 0 || self.renewal_due_at().is_some_and(|due_at| due_at <= now);
        if !has_unsent_batch && is_open_batch_due {
            self.close_batch();
        }
        self.mark_next_batch_sent(now).cloned()
    }

    /// Marks the oldest unsent batch as sent, and returns it. Returns `None` if every closed batch has been sent.
    fn mark_next_batch_sent(&mut self, now: Millis) -> Option<&Verdicts> {
        let batch = self.unconfirmed.get_mut(self.batches_in_flight)?;
        batch.first_sent_at = now;
        self.last_sent_at = now;
        self.batches_in_flight += 1;
        Some(&batch.verdicts)
    }

    /// Answers a `Recall` with every unconfirmed batch and every record that the reader still holds.
    fn make_report(&mut self, now: Millis) -> Report {
        self.state = SeatState::Active;
        // The report ends with a new batch, whose confirmation starts the lease.
        self.close_batch();
        while self.batches_in_flight < self.unconfirmed.len() {
            self.mark_next_batch_sent(now);
        }
        Report {
            epoch: self.epoch.0,
            claims: self.claims(),
            batches: self.unconfirmed.iter().map(|batch| batch.verdicts.clone()).collect(),
        }
    }

    /// Lists the held records whose verdict is missing or unconfirmed.
    fn claims(&self) -> Vec<Claim> {
        let mut claims = Vec::new();
        for held in self.grants.values() {
            for (index, &settled_in) in held.settled_in.iter().enumerate() {
                if settled_in == NO_VERDICT || !self.is_confirmed(settled_in) {
                    let offset = held.batch.records.offset(index);
                    claims.push(Claim { offset, key_id: held.batch.key_ids[index], settled_in });
                }
            }
        }
        claims
    }
}
