//! Fills a reader's credit with the oldest runnable records.

use weirgate_api::{Failure, FailureKind, Note, limits, text};
use weirgate_ids::{Offset, SeatId};

use super::Dispatcher;
use super::failures::FailureContext;
use crate::action::ReplyContent;
use crate::keys::RunStep;
use crate::offsets::{self, Offsets};
use crate::seats::{Seat, SeatPhase, TimedRecord};
use crate::{Action, Credit, GrantBatch, Link, Millis, Reply};

/// A grant takes no more records once it is this large.
const MAX_GRANT_BYTES: usize = 256 << 10;
/// A grant keeps the chunks of its unordered records in memory. It takes no more records once those are this large.
const MAX_GRANT_CHUNK_BYTES: usize = 2 * MAX_GRANT_BYTES;
/// A guess at the size of a run, which is used only to reserve a grant's memory.
const TYPICAL_RUN_BYTES: usize = 256;
/// While other keys wait, two neighbours in a run may be this many offsets apart for each run that is out or is wanted.
const GAP_PER_RUN: u64 = 4;
/// Two neighbours in a run may always be this many offsets apart.
const ALWAYS_ALLOWED_GAP: u64 = 1024;
/// For this long, a seat that is joining is expected to take one of the ready runs. Otherwise a single record would get
/// every reader a seat.
const JOINING_TIME_MS: Millis = 100;

/// The limits on the one grant that is being filled.
struct GrantLimits {
    max_records: u64,
    max_bytes: usize,
    max_run_length: usize,
    /// How far apart the offsets of two neighbours in a run may be.
    max_gap: u64,
    /// The records that must each be a run by themselves, or `None` if there are none, as is usual.
    single_records: Option<Offsets>,
}

impl GrantLimits {
    #[inline]
    fn has_room(&self, batch: &GrantBatch) -> bool {
        batch.records < self.max_records && batch.bytes < self.max_bytes
    }

    /// Returns true if the run that is being added to `batch` may take its key's next record.
    #[inline]
    fn may_continue_run(&self, batch: &GrantBatch, step: RunStep) -> bool {
        let has_single_record =
            self.single_records.as_ref().is_some_and(|single| single.contains(step.last) || single.contains(step.next));
        step.length < self.max_run_length
            && step.next.saturating_sub(step.last) <= self.max_gap
            && self.has_room(batch)
            && !has_single_record
    }
}

impl Dispatcher {
    /// Returns how many more records readers may hold before they reach the group's limit for one partition.
    pub(super) fn room_in_flight(&self) -> u64 {
        self.settings.in_flight.saturating_sub(self.seats.record_count())
    }

    /// Returns true if nothing holds up the partition as a whole, so that ready records may go to readers.
    pub(super) fn may_grant(&self) -> bool {
        self.may_read() && !self.waits_for_old_seats() && self.room_in_flight() > 0
    }

    /// Returns how many runs could be granted now, at most.
    pub fn grantable(&self) -> u64 {
        let ready = self.work.ready_runs() + self.backlog_for_ranges();
        if ready > 0 && self.may_grant() { ready } else { 0 }
    }

    /// Returns how long a reader takes over a record if the reader is slow, and otherwise 0. The node should offer
    /// records to quicker readers first.
    pub fn slowness(&self, link: Link) -> Millis {
        self.seats.of_reader(link.reader).and_then(|id| self.seats.get(id)).map_or(0, |seat| seat.slowness_ms)
    }

    /// Makes one grant or one range for a reader, within `credit`. Returns the credit that this used, or `None` if
    /// there was nothing for the reader. A reader that has no seat may be offered one instead.
    pub fn offer(&mut self, now: Millis, link: Link, credit: Credit) -> Option<Credit> {
        if credit.runs == 0 || credit.bytes == 0 || self.grantable() == 0 {
            return None;
        }
        let Some(id) = self.seats.of_reader(link.reader) else {
            if self.needs_another_seat(now) {
                self.offer_seat(now, link);
            }
            return None;
        };
        if !self.may_grant_to(now, link, self.seats.get(id)?) {
            return None;
        }
        let batch = self.fill_batch(id, credit);
        if batch.records == 0 {
            let has_sent_range = self.send_range(link, id, credit.range_length);
            return has_sent_range.then_some(Credit { runs: 0, bytes: 0, ..credit });
        }
        let used = Credit { runs: batch.runs, bytes: batch.bytes, range_length: 0, ..credit };
        self.add_to_seat(now, id, &batch);
        if self.has_oversized(&batch) {
            self.hold_oversized(now, id, &batch);
            // Nothing was sent, but the node should offer again, since the batch may have left other records ready.
            return Some(Credit { runs: 0, bytes: 0, ..used });
        }
        self.send_grant(now, link, id, batch);
        Some(used)
    }

    /// Returns true if there are more runs to grant than seats that are joining and will soon take them.
    fn needs_another_seat(&self, now: Millis) -> bool {
        let joining = self.seats.all().filter(|seat| self.joining_until(seat).is_some_and(|time| time > now));
        (joining.count() as u64) < self.grantable()
    }

    /// If a seat is joining, returns until when it is expected to take a run. A seat is joining from when its reader is
    /// asked for a report until that report is committed.
    pub(super) fn joining_until(&self, seat: &Seat) -> Option<Millis> {
        let is_joining = match seat.phase {
            SeatPhase::AwaitingReport => true,
            SeatPhase::Active(ticket) => ticket > self.outbox.committed,
            SeatPhase::Inherited | SeatPhase::Revoked => false,
        };
        // The seat was offered or last renewed one lease before it expires.
        is_joining.then(|| (seat.expires_at + JOINING_TIME_MS).saturating_sub(self.settings.lease))
    }

    /// Returns true if `seat` may be given records now, over `link`.
    fn may_grant_to(&self, now: Millis, link: Link, seat: &Seat) -> bool {
        let has_joined = matches!(seat.phase, SeatPhase::Active(ticket) if ticket <= self.outbox.committed);
        if !has_joined || seat.link != Some(link) {
            return false;
        }
        // A seat with less than a third of its lease left has stopped renewing, and would only hold the records up.
        let is_renewing = seat.expires_at >= now + self.settings.lease / 3;
        let is_paused = seat.grant_pause.is_some_and(|pause| {
            let are_records_coming_back = pause.ticket > self.outbox.committed || self.needs_sweep();
            now < pause.until && are_records_coming_back
        });
        is_renewing && !is_paused
    }

    /// Works out the limits on one grant, from the reader's credit and from what else is running or waiting.
    fn grant_limits(&self, credit: Credit) -> GrantLimits {
        let max_records = self.room_in_flight();
        let running_keys: u64 = self.seats.all().map(|seat| seat.runs.len() as u64).sum();
        let ready_keys = self.work.keys.ready_count();

        // One key must not use up the limit on records in flight, since its run may turn out to be slow.
        let equal_share = self.settings.in_flight / (running_keys + ready_keys).max(1);
        let max_run_length = equal_share.min(max_records / 2).min(credit.run_length as u64) as usize;

        // While keys wait their turn, a run must not reach far past them. If many runs did, the oldest waiting offset
        // would move on slowly, and the busiest key, which needs every moment, would have to wait for it.
        let max_gap = if ready_keys > credit.runs {
            (GAP_PER_RUN * (running_keys + credit.runs)).max(ALWAYS_ALLOWED_GAP)
        } else {
            u64::MAX
        };

        let single_records = &*self.state.suspected_twice | &self.work.oversized;
        GrantLimits {
            max_records,
            max_bytes: credit.bytes.min(MAX_GRANT_BYTES),
            max_run_length,
            max_gap,
            single_records: (!single_records.is_empty()).then_some(single_records),
        }
    }

    /// Takes the oldest ready records for a seat, keyed and unordered alike, until a limit is reached or none is left.
    fn fill_batch(&mut self, id: SeatId, credit: Credit) -> GrantBatch {
        let grant_limits = self.grant_limits(credit);
        // A seat can normally have a key back at once after its ack, while other seats must wait for the commit. A slow
        // reader would keep its keys for ever that way, so it waits too, unless it is the only one.
        let is_slow = self.seats.get(id).is_some_and(|seat| seat.slowness_ms > 0);
        let exempt_seat = if is_slow && self.seats.count() > 1 { None } else { Some(id) };

        let keys = &mut self.work.keys;
        let unordered = &mut self.work.unordered;
        let mut batch = GrantBatch::default();
        let expected_bytes = (credit.runs as usize).saturating_mul(TYPICAL_RUN_BYTES);
        batch.keyed.reserve(grant_limits.max_bytes.min(keys.bytes()).min(expected_bytes));
        let mut chunk_bytes = 0;
        while batch.runs < credit.runs && grant_limits.has_room(&batch) && chunk_bytes < MAX_GRANT_CHUNK_BYTES {
            let first_key = keys.first_ready(exempt_seat);
            let first_unordered = unordered.first_ready();
            if let Some(key) = first_key
                && first_unordered.is_none_or(|offset| key.offset < offset)
            {
                keys.take_run(key.slot, &mut batch, |so_far, step| grant_limits.may_continue_run(so_far, step));
            } else if first_unordered.is_some() {
                let before = first_key.map_or(Offset::MAX, |key| key.offset);
                let records_left = (credit.runs - batch.runs).min(grant_limits.max_records - batch.records);
                let bytes_left = grant_limits.max_bytes - batch.bytes;
                let chunks_before = batch.unordered.len();
                unordered.take(before, records_left, bytes_left, &mut batch);
                chunk_bytes += batch.unordered[chunks_before..].iter().map(|new| new.chunk.size()).sum::<usize>();
            } else {
                break;
            }
        }
        batch
    }

    /// Records that a seat holds the batch's records, and starts to time one of them if none is being timed.
    fn add_to_seat(&mut self, now: Millis, id: SeatId, batch: &GrantBatch) {
        let Some(seat) = self.seats.get_mut(id) else { return };
        seat.grant_pause = None;
        if seat.timed.is_none() {
            seat.timed = batch.keyed_runs().next().map(|(offset, _)| TimedRecord { offset, granted_at: now });
        }
        seat.runs.extend(batch.keyed_runs());
        seat.keyed_records += batch.keyed.len() as u64;
        seat.unordered |= &offsets::from_unsorted(batch.unordered_offsets().collect());
    }

    /// Returns true if the batch has a record that is too large for any message.
    fn has_oversized(&self, batch: &GrantBatch) -> bool {
        let oversized = &self.work.oversized;
        !oversized.is_empty() && batch.offsets().any(|offset| oversized.contains(offset))
    }

    /// Holds the batch's oversized records, as if the seat had sent the verdict `hold`, and takes the rest back.
    fn hold_oversized(&mut self, now: Millis, id: SeatId, batch: &GrantBatch) {
        let granted = offsets::from_unsorted(batch.offsets().collect());
        let oversized = &granted & &self.work.oversized;
        let limit = text::size(limits::SENT_RECORD_BYTES as u64);
        for offset in &oversized {
            let error = format!(
                "the record at offset {offset} is over the limit of {limit}, so no worker can be given it; \
                 go on without it by `weirgate group skip --drop`"
            );
            let failure = Failure { offset, kind: FailureKind::Hold.into(), error, ..Failure::default() };
            self.apply_failure(now, id, &failure, FailureContext::WithoutAcks);
        }
        self.work.oversized -= oversized;
        self.take_back(id, &granted);
    }

    /// Sends a batch to a seat's reader. It goes at once, unless grants are being journaled after a crash.
    fn send_grant(&mut self, now: Millis, link: Link, id: SeatId, mut batch: GrantBatch) {
        batch.has_more = self.buffered_bytes() > 0 || self.has_more_to_scan() || !self.work.keys.sweepable().is_empty();
        batch.notes = self.annotate(now, &batch);

        let is_journaled = self.records_left_to_journal > 0;
        if is_journaled {
            self.records_left_to_journal = self.records_left_to_journal.saturating_sub(batch.records);
            self.state.journaled_grants.add(&offsets::from_unsorted(batch.offsets().collect()));
        }
        let grant = Action::Send(link, Reply { seat: id, epoch: self.epoch, content: ReplyContent::Records(batch) });
        if is_journaled {
            self.outbox.push_after_commit(grant);
        } else {
            self.outbox.push(grant);
        }
    }

    /// Returns a note for each record of the batch that is a retry, is redriven or must run alone. It also marks the
    /// retries as running.
    fn annotate(&mut self, now: Millis, batch: &GrantBatch) -> Vec<Note> {
        let state = &self.state;
        let released = &self.work.waits.released;
        let mut notes = Vec::new();
        if released.is_empty() && state.suspected_twice.is_empty() && state.redrives.is_empty() {
            return notes;
        }
        for (index, offset) in (0..).zip(batch.offsets()) {
            let failed = if released.contains(offset) { state.failed_records.get(offset) } else { None };
            let alone = state.suspected_twice.contains(offset);
            let redriven = state.redrives.contains(offset);
            if failed.is_some() {
                self.work.retries.mark_running(now, offset);
            }
            if failed.is_some() || alone || redriven {
                // The first feature level does not store failures in outages, and release 0.1.0 drops a redrive's id.
                // So either can be 0 after a takeover, and is then taken to be 1.
                let earlier_failures = failed.map_or(0, |failed| failed.failures.max(1));
                let redrive_id = state.redrives.get(offset).map_or(0, |redrive| redrive.redrive_id.max(1));
                notes.push(Note { index, attempt: earlier_failures.saturating_add(1), alone, redriven, redrive_id });
            }
        }
        notes
    }
}
