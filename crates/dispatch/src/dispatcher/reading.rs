//! Brings records into memory. The *scan* reads each offset for the first time; the *sweep* reads
//! again those that were parked or given back.

use weirgate_api::{NO_KEY_ID, OnLoss, Order, limits};
use weirgate_log::{Bounds, Error, Fetch};
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::KeyId;
use crate::action::IoKind;
use crate::keys::{KEY_BYTES, Parking, key_hash, key_id};
use crate::offsets::{self, Offsets};
use crate::seats::Phase;
use crate::{Action, Budget, IoFailure, IoToken, Millis};

/// Memory that is full, and does not fall by one of so many steps in this time, is held by slow keys.
/// Fast keys drain it sooner, and parking those would only mean reading them twice.
const PATIENCE: Millis = 50;
const DRAINING_STEPS: usize = 64;
const RETRY_IO_AFTER: Millis = 1000;
/// About what a failed record takes in memory with its timer, and what a key's parked records do.
const FAILED_RECORD_BYTES: usize = 80;
const BACKLOG_BYTES: usize = 48;

#[derive(Default)]
pub(super) struct PendingIo {
    generation: u64,
    /// By [`IoKind`].
    states: [IoState; 5],
    /// Where the sweep under way reads, and how many there have been.
    sweep_from: u64,
    sweeps: u64,
    /// What the letter fetch or burial under way was asked for.
    pub redrives: Vec<(KeyId, u64)>,
    pub dead_letter_writes: Vec<u64>,
}

#[derive(Default)]
struct IoState {
    is_running: bool,
    /// Why the last one failed, and when to try again.
    failure: Option<(IoFailure, Millis)>,
}

impl PendingIo {
    pub fn next_generation(&self) -> Self {
        Self { generation: self.generation + 1, ..Self::default() }
    }

    pub fn can_start(&self, kind: IoKind, now: Millis) -> bool {
        let io_state = &self.states[kind as usize];
        !io_state.is_running && io_state.failure.as_ref().is_none_or(|(_, retry_at)| *retry_at <= now)
    }

    pub fn start(&mut self, kind: IoKind) -> IoToken {
        self.states[kind as usize].is_running = true;
        IoToken { generation: self.generation, kind }
    }

    /// False if the errand is from before a seek.
    pub fn finish(&mut self, now: Millis, token: IoToken, failure: Option<IoFailure>) -> bool {
        let is_current = token.generation == self.generation;
        if is_current {
            let failure = failure.map(|cause| (cause, now + RETRY_IO_AFTER));
            self.states[token.kind as usize] = IoState { is_running: false, failure };
        }
        is_current
    }

    /// Forgets the failure of an errand that was due to be tried again, and is no longer needed.
    pub fn forget_stale_failures(&mut self, now: Millis) {
        for io_state in self.states.iter_mut().filter(|io_state| !io_state.is_running) {
            io_state.failure.take_if(|(_, retry_at)| *retry_at <= now);
        }
    }

    pub fn is_reading(&self) -> bool {
        [IoKind::Scan, IoKind::Sweep, IoKind::Redrives].iter().any(|kind| self.states[*kind as usize].is_running)
    }

    pub fn failure(&self, kind: IoKind) -> Option<&IoFailure> {
        self.states[kind as usize].failure.as_ref().map(|(fault, _)| fault)
    }

    pub fn next_retry_at(&self, now: Millis) -> Option<Millis> {
        self.states.iter().filter_map(|io_state| Some(io_state.failure.as_ref()?.1)).filter(|time| *time > now).min()
    }
}

impl Dispatcher {
    pub(super) fn find_bounds(&mut self, now: Millis) {
        if !self.has_checked_end && self.state.group_id().is_some() && self.work.io.can_start(IoKind::Bounds, now) {
            let (token, reached) = (self.work.io.start(IoKind::Bounds), self.work.scan.frontier());
            self.outbox.ready.push_back(Action::FindBounds { token, reached });
        }
    }

    /// Only bounds that were asked for after the claim can show that the log has gone backwards.
    pub fn handle_found_bounds(&mut self, now: Millis, token: IoToken, found: Result<Bounds, IoFailure>) {
        if self.work.io.finish(now, token, found.clone().err())
            && let Ok(bounds) = found
        {
            self.has_checked_end = true;
            self.handle_bounds(bounds);
            if self.end() < self.work.scan.frontier() {
                self.state.head.shrunk_to.get_or_insert(bounds.end);
            }
        }
    }

    /// Takes any bounds that the log has had, however old.
    pub fn handle_bounds(&mut self, bounds: Bounds) {
        let known = self.bounds;
        self.bounds = Bounds { start: known.start.max(bounds.start), end: known.end.max(bounds.end) };
        if bounds.end > known.end {
            self.seats.ids_where(|seat| seat.phase == Phase::Inherited).into_iter().for_each(|id| self.recall(id));
        }
    }

    pub(super) fn may_read(&self) -> bool {
        self.has_checked_end
            && !self.settings.paused
            && self.state.group_id().is_some()
            && self.state.head.shrunk_to.is_none()
            && !self.seats.any_in(Phase::Inherited)
            && (self.settings.on_loss == OnLoss::Continue || self.overtaken() == 0)
    }

    /// About how much memory the keys that wait take.
    pub fn key_bytes(&self) -> usize {
        let rows = self.state.failed_records.len() * FAILED_RECORD_BYTES + self.state.backlogs.len() * BACKLOG_BYTES;
        rows + self.work.keys.flowing().len() * KEY_BYTES + self.work.waits.error_bytes
    }

    pub(super) fn start_reads(&mut self, now: Millis, budget: Budget) {
        self.work.at_key_budget = self.key_bytes() >= budget.keys;
        self.park_slow_keys(now, budget);

        if self.work.io.can_start(IoKind::Sweep, now)
            && self.buffered() < 2 * budget.records
            && let Some(from) = self.sweep_start()
        {
            self.work.io.sweep_from = from;
            self.outbox.ready.push_back(Action::Read(self.work.io.start(IoKind::Sweep), from));
        }
        if self.work.io.can_start(IoKind::Scan, now)
            && self.work.full_since.is_none()
            && self.has_more_to_scan()
            && self.backlog_for_ranges() == 0
        {
            self.outbox.ready.push_back(Action::Read(self.work.io.start(IoKind::Scan), self.work.scan.position()));
        }
    }

    /// Holes are always read, since no sweep may pass one.
    pub(super) fn has_more_to_scan(&self) -> bool {
        let work = &self.work;
        let would_only_park = self.settings.order == Order::Partition && work.keys.partition_is_behind();
        work.scan.has_holes() || work.scan.frontier() < self.end() && !work.at_key_budget && !would_only_park
    }

    /// Keys and loose records take turns, so that neither starves the other.
    fn sweep_start(&mut self) -> Option<u64> {
        let (turn, work) = (self.work.io.sweeps % 4, &mut self.work);
        let keyed = work.keys.sweep_start(&mut self.state, self.bounds.start..work.scan.position(), turn < 2);
        let from =
            if turn % 2 == 0 { keyed.or(work.unordered.unread.min()) } else { work.unordered.unread.min().or(keyed) };
        work.io.sweeps += u64::from(from.is_some());
        from
    }

    pub(super) fn parking_deadline(&self) -> Option<Millis> {
        self.work.full_since.map(|(since, _)| since + PATIENCE)
    }

    fn park_slow_keys(&mut self, now: Millis, budget: Budget) {
        let buffered = self.buffered();
        if self.work.full_since.is_some_and(|(_, level)| buffered + budget.records / DRAINING_STEPS < level) {
            self.work.full_since = Some((now, buffered));
        }
        let work = &self.work;
        let is_starved = work.keys.ready() + work.unordered.ready() == 0
            && self.parking_deadline().is_some_and(|time| time <= now)
            && self.settings.order == Order::Key
            && (self.has_more_to_scan()
                || work.keys.needs_sweep()
                || work.keys.wants_redrives()
                || !work.unordered.unread.is_empty())
            && self.may_grant();
        if is_starved {
            self.work.keys.make_room(&mut self.state, budget.records / 4);
        }
        match self.buffered() {
            bytes if bytes >= budget.records => _ = self.work.full_since.get_or_insert((now, bytes)),
            bytes if bytes < budget.records / 4 * 3 => self.work.full_since = None,
            _ => {}
        }
    }

    pub fn handle_read(&mut self, now: Millis, token: IoToken, result: Result<Fetch, Error>, budget: Budget) {
        let failure = match &result {
            Ok(_) | Err(Error::Trimmed { .. } | Error::PastEnd { .. }) => None,
            Err(error) => Some(IoFailure::from(error)),
        };
        if !self.work.io.finish(now, token, failure) {
            return;
        }
        if let Ok(fetch) = &result {
            let oversized = fetch.records_larger_than(limits::SENT_RECORD_BYTES);
            self.work.oversized.extend(oversized.map(|record| record.offset));
        }
        match result {
            Ok(fetch) if token.kind == IoKind::Scan => self.scan(&fetch, budget),
            Ok(fetch) => self.sweep(&fetch, budget),
            Err(Error::Trimmed { start, .. }) => self.handle_bounds(Bounds { start, end: start }),
            Err(Error::PastEnd { end, .. }) => self.state.head.shrunk_to = Some(end),
            Err(_) => {}
        }
    }

    #[inline]
    fn key_of(&self, record: RecordRef<'_>) -> KeyId {
        key_id(self.settings.order, || key_hash(record.body.key()))
    }

    fn scan(&mut self, fetch: &Fetch, budget: Budget) {
        self.handle_bounds(Bounds { start: 0, end: fetch.next });
        let (mut present, mut parking) = (Offsets::new(), Parking::default());
        let (mut reached, buffered_before) = (fetch.next, self.buffered());
        for chunk in &fetch.chunks {
            if chunk.has_gaps() {
                present.extend(chunk.records().map(|record| record.offset));
            } else {
                present.insert_range(chunk.base()..chunk.end());
            }
            let stopped_at = self.scan_chunk(chunk, budget, &mut parking);
            if stopped_at < chunk.end() || self.buffered() >= budget.records {
                reached = stopped_at;
                break;
            }
        }
        self.work.only_parks = self.buffered() == buffered_before;
        self.work.keys.end_scan(&mut self.state, parking);
        let gaps = self.work.scan.pass(reached) - present;
        if !gaps.is_empty() {
            self.finish(&gaps);
        }
    }

    /// Gives the offset that it got to.
    fn scan_chunk(&mut self, chunk: &Chunk, budget: Budget, parking: &mut Parking) -> u64 {
        let (mut unordered, mut reached) = (Vec::new(), chunk.end());
        if self.settings.order == Order::None && !chunk.has_gaps() {
            unordered.extend((chunk.base()..chunk.end()).filter(|offset| self.work.scan.wants(*offset)));
        } else {
            for record in chunk.records() {
                match self.work.scan.wants(record.offset).then(|| self.key_of(record)) {
                    None => {}
                    Some(NO_KEY_ID) => unordered.push(record.offset),
                    Some(key) => self.work.keys.admit(&self.state, parking, key, record),
                }
                if self.buffered() >= budget.records && record.offset >= self.work.scan.position() {
                    reached = record.offset + 1;
                    break;
                }
            }
        }
        self.work.unordered.load(chunk, unordered);
        reached
    }

    fn sweep(&mut self, fetch: &Fetch, budget: Budget) {
        let from = self.work.io.sweep_from;
        // A key's parked records wait for the scan, which may yet find earlier ones of that key.
        let keyed_end = fetch.next.min(self.work.scan.position()).max(from);
        let mut parked = offsets::within(&self.state.parked, from..keyed_end);
        let mut unread = offsets::within(&self.work.unordered.unread, from..fetch.next);
        let mut sweep = self.work.keys.begin_sweep(from..keyed_end, budget.records / 4);
        let (mut present, mut queued, mut reached) = (Vec::new(), Vec::new(), fetch.next);
        for chunk in &fetch.chunks {
            let mut unordered = Vec::new();
            for record in
                chunk.records().filter(|record| parked.contains(record.offset) || unread.contains(record.offset))
            {
                present.push(record.offset);
                match self.key_of(record) {
                    _ if unread.contains(record.offset) => unordered.push(record.offset),
                    NO_KEY_ID => {}
                    key if self.work.keys.sweep_up(&mut self.state, &mut sweep, key, record) => {
                        queued.push(record.offset)
                    }
                    _ => {}
                }
            }
            self.work.unordered.load(chunk, unordered);
            if self.buffered() >= 2 * budget.records {
                reached = chunk.end();
                break;
            }
        }
        parked.remove_range(reached..);
        unread.remove_range(reached..);
        self.work.unordered.unread -= &unread;
        self.state.parked.remove(&offsets::from_unsorted(queued));
        // What compaction has removed is finished.
        let compacted = (parked | unread) - offsets::from_unsorted(present);
        if !compacted.is_empty() {
            self.finish_waiting(&compacted);
        }
        self.work.keys.end_sweep(&mut self.state, sweep, reached);
    }
}
