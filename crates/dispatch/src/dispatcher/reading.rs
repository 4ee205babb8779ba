//! Decides when to read the partition and from where, within the budget for memory.
//!
//! There are two kinds of read. The *scan* reads each offset for the first time. The *sweep* reads again the records
//! that were parked or given back. `loading.rs` takes in what they return.

use weirgate_api::{OnLoss, Order};
use weirgate_ids::Offset;
use weirgate_log::Bounds;

use super::Dispatcher;
use crate::action::IoKind;
use crate::keys::{KEY_BYTES, SweepPriority};
use crate::seats::SeatPhase;
use crate::{Action, Budget, IoFailure, IoToken, Millis};

/// If the memory for records is full and does not drain for this long, slow keys are holding it, and their queues may
/// be parked. Fast keys drain it sooner, and parking their records would only mean reading them twice.
const PARK_AFTER_MS: Millis = 50;
/// The memory counts as draining each time that it falls by the budget divided by this.
const DRAINING_STEPS: usize = 64;
/// Roughly what a failed record takes in memory, with its timer and without its error.
const FAILED_RECORD_BYTES: usize = 80;
/// Roughly what one key's backlog takes in memory.
const BACKLOG_BYTES: usize = 48;

/// The last time at which the memory for records became full or was seen to drain.
#[derive(Clone, Copy)]
pub(super) struct FullMemory {
    since: Millis,
    /// The size of the records in memory at that time.
    bytes: usize,
}

impl Dispatcher {
    /// Asks the log for the partition's bounds, unless this owner has had an answer already.
    pub(super) fn start_finding_bounds(&mut self, now: Millis) {
        if !self.has_checked_end && self.state.group_id().is_some() && self.work.io.can_start(IoKind::Bounds, now) {
            let token = self.work.io.start(IoKind::Bounds);
            self.outbox.push(Action::FindBounds { token, reached: self.work.scan.frontier() });
        }
    }

    /// Takes the result of an [`Action::FindBounds`], and stops the group if the log ends before records that it knows.
    ///
    /// Only bounds that were asked for after the claim can show that the log has gone backwards. Those that come
    /// through [`Self::handle_bounds`] may just be old.
    pub fn handle_found_bounds(&mut self, now: Millis, token: IoToken, found: Result<Bounds, IoFailure>) {
        if !self.work.io.is_current(token) {
            return;
        }
        self.work.io.finish(now, token.kind, found.as_ref().err().cloned());
        let Ok(bounds) = found else { return };
        self.has_checked_end = true;
        self.handle_bounds(bounds);
        if self.end() < self.work.scan.frontier() {
            self.state.head.shrunk_to.get_or_insert(bounds.end);
        }
    }

    /// Takes any bounds that the partition has had. They may be old, because the known start and end only rise.
    pub fn handle_bounds(&mut self, bounds: Bounds) {
        let known = self.bounds;
        self.bounds = Bounds { start: known.start.max(bounds.start), end: known.end.max(bounds.end) };
        if bounds.end > known.end {
            // A report is ignored if it names offsets past the known end, so ask again for those that are missing.
            for id in self.seats.ids_where(|seat| seat.phase == SeatPhase::Inherited) {
                self.request_report(id);
            }
        }
    }

    /// Returns true if records may be read. That needs a group which exists and is neither paused nor stopped. It also
    /// needs every inherited seat to have reported or ended, so that no record is queued which a reader already holds.
    pub(super) fn may_read(&self) -> bool {
        self.has_checked_end
            && !self.settings.paused
            && self.state.group_id().is_some()
            && self.state.head.shrunk_to.is_none()
            && !self.seats.any_in(SeatPhase::Inherited)
            && (self.settings.on_loss == OnLoss::Continue || self.trimmed_count() == 0)
    }

    /// Returns roughly how much memory the keys that wait take, which is what [`Budget::keys`] limits.
    pub fn key_bytes(&self) -> usize {
        let failed_bytes = self.state.failed_records.len() * FAILED_RECORD_BYTES + self.work.waits.error_bytes;
        let backlog_bytes = self.state.backlogs.len() * BACKLOG_BYTES;
        failed_bytes + backlog_bytes + self.work.keys.sweepable().len() * KEY_BYTES
    }

    /// Starts a sweep and a scan, each if it is needed and there is memory for it.
    pub(super) fn start_reads(&mut self, now: Millis, budget: Budget) {
        self.work.is_at_key_budget = self.key_bytes() >= budget.keys;
        self.note_draining(now, budget);
        if self.are_slow_keys_starving_others(now) {
            self.work.keys.park_long_queues(&mut self.state, budget.records / 4);
        }
        self.update_full_memory(now, budget);
        self.start_sweep(now, budget);
        self.start_scan(now);
    }

    /// Returns true if the records in memory leave room for a sweep, which may use the budget for records once more.
    pub(super) fn has_room_to_sweep(&self, budget: Budget) -> bool {
        self.buffered_bytes() < 2 * budget.records
    }

    fn start_sweep(&mut self, now: Millis, budget: Budget) {
        if !self.work.io.can_start(IoKind::Sweep, now) || !self.has_room_to_sweep(budget) {
            return;
        }
        let Some(from) = self.choose_sweep_start() else { return };
        self.work.io.sweep_count += 1;
        self.work.io.sweep_from = from;
        let token = self.work.io.start(IoKind::Sweep);
        self.outbox.push(Action::Read(token, from));
    }

    /// Returns where the next sweep should read, or `None` if nothing has to be read again.
    ///
    /// Sweeps go in cycles of four. Keys and unordered records have the first choice by turns, so that neither starves
    /// the other. Among keys, two sweeps go to the lowest offset, and two to the key that has waited longest.
    fn choose_sweep_start(&mut self) -> Option<Offset> {
        let turn = self.work.io.sweep_count % 4;
        let priority = if turn < 2 { SweepPriority::LowestOffset } else { SweepPriority::LongestWait };
        let readable = self.bounds.start..self.work.scan.position();
        let keyed = self.work.keys.choose_sweep_start(&mut self.state, readable, priority);
        let unordered = self.work.unordered.unread.min();
        if turn.is_multiple_of(2) { keyed.or(unordered) } else { unordered.or(keyed) }
    }

    /// Returns true if a key or an unordered record waits for a sweep.
    pub(super) fn needs_sweep(&self) -> bool {
        self.work.keys.needs_sweep() || !self.work.unordered.unread.is_empty()
    }

    /// Starts a scan, unless the memory is full or the next offsets are to go out unread, as ranges.
    fn start_scan(&mut self, now: Millis) {
        if self.work.io.can_start(IoKind::Scan, now)
            && self.work.full_memory.is_none()
            && self.has_more_to_scan()
            && self.backlog_for_ranges() == 0
        {
            let token = self.work.io.start(IoKind::Scan);
            self.outbox.push(Action::Read(token, self.work.scan.position()));
        }
    }

    /// Returns true if there are unread offsets that are worth reading now.
    ///
    /// The scan's holes always are, because no sweep may pass one. New offsets are not if the keys are at their budget,
    /// or if every record would only be parked.
    pub(super) fn has_more_to_scan(&self) -> bool {
        let work = &self.work;
        let would_only_park = self.settings.order == Order::Partition && work.keys.would_park_whole_partition();
        let wants_new_offsets = work.scan.frontier() < self.end() && !work.is_at_key_budget && !would_only_park;
        work.scan.has_holes() || wants_new_offsets
    }

    /// If the memory for records is full, returns when slow keys may be parked unless it drains before then.
    pub(super) fn parking_deadline(&self) -> Option<Millis> {
        self.work.full_memory.map(|full| full.since + PARK_AFTER_MS)
    }

    /// Puts off the parking deadline if the full memory has drained by a step since the deadline was set.
    fn note_draining(&mut self, now: Millis, budget: Budget) {
        let bytes = self.buffered_bytes();
        let step_bytes = budget.records / DRAINING_STEPS;
        if self.work.full_memory.is_some_and(|full| bytes + step_bytes < full.bytes) {
            self.work.full_memory = Some(FullMemory { since: now, bytes });
        }
    }

    /// Returns true if the memory is full of records that cannot be granted and has stopped draining, while there are
    /// other records to read, which readers could be given.
    fn are_slow_keys_starving_others(&self, now: Millis) -> bool {
        let is_stalled = self.work.ready_runs() == 0 && self.parking_deadline().is_some_and(|time| time <= now);
        if !is_stalled || self.settings.order != Order::Key {
            return false;
        }
        let has_more_to_read = self.has_more_to_scan() || self.needs_sweep() || self.work.keys.wants_redrives();
        has_more_to_read && self.may_grant()
    }

    /// Marks the memory as full when it reaches its budget, and as no longer full when it is below three quarters.
    fn update_full_memory(&mut self, now: Millis, budget: Budget) {
        let bytes = self.buffered_bytes();
        if bytes >= budget.records {
            self.work.full_memory.get_or_insert(FullMemory { since: now, bytes });
        } else if bytes < budget.records / 4 * 3 {
            self.work.full_memory = None;
        }
    }
}
