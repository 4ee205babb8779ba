//! Brings records into memory. The *scan* reads each offset for the first time; the *sweep* reads
//! again those that were parked or given back.

use weirgate_api::{NO_KEY_ID, OnLoss, Order, limits};
use weirgate_log::{Bounds, Error, Fetch};
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::KeyId;
use crate::action::Purpose;
use crate::keys::{KEY_BYTES, Parking, key_hash, key_id};
use crate::offsets::{self, Offsets};
use crate::seats::Phase;
use crate::{Action, Budget, Errand, Fault, Millis};

/// Memory that is full, and does not fall by one of so many steps in this time, is held by slow keys.
/// Fast keys drain it sooner, and parking those would only mean reading them twice.
const PATIENCE: Millis = 50;
const DRAINING_STEPS: usize = 64;
const RETRY_ERRAND_AFTER: Millis = 1000;
/// About what a failed record takes in memory with its timer, and what a key's parked records do.
const TROUBLE_BYTES: usize = 80;
const BACKLOG_BYTES: usize = 48;

#[derive(Default)]
pub(super) struct Errands {
    generation: u64,
    /// By [`Purpose`].
    states: [ErrandState; 5],
    /// Where the sweep under way reads, and how many there have been.
    sweep_from: u64,
    sweeps: u64,
    /// What the letter fetch or burial under way was asked for.
    pub letters: Vec<(KeyId, u64)>,
    pub burials: Vec<u64>,
}

#[derive(Default)]
struct ErrandState {
    is_running: bool,
    /// Why the last one failed, and when to try again.
    failure: Option<(Fault, Millis)>,
}

impl Errands {
    pub fn next_generation(&self) -> Self {
        Self { generation: self.generation + 1, ..Self::default() }
    }

    pub fn can_start(&self, purpose: Purpose, now: Millis) -> bool {
        let state = &self.states[purpose as usize];
        !state.is_running && state.failure.as_ref().is_none_or(|(_, retry_at)| *retry_at <= now)
    }

    pub fn start(&mut self, purpose: Purpose) -> Errand {
        self.states[purpose as usize].is_running = true;
        Errand { generation: self.generation, purpose }
    }

    /// False if the errand is from before a seek.
    pub fn finish(&mut self, now: Millis, errand: Errand, failure: Option<Fault>) -> bool {
        let is_current = errand.generation == self.generation;
        if is_current {
            let failure = failure.map(|cause| (cause, now + RETRY_ERRAND_AFTER));
            self.states[errand.purpose as usize] = ErrandState { is_running: false, failure };
        }
        is_current
    }

    /// Forgets the failure of an errand that was due to be tried again, and is no longer needed.
    pub fn forget_stale_failures(&mut self, now: Millis) {
        for state in self.states.iter_mut().filter(|state| !state.is_running) {
            state.failure.take_if(|(_, retry_at)| *retry_at <= now);
        }
    }

    pub fn is_reading(&self) -> bool {
        [Purpose::Scan, Purpose::Sweep, Purpose::Letters]
            .iter()
            .any(|purpose| self.states[*purpose as usize].is_running)
    }

    pub fn failure(&self, purpose: Purpose) -> Option<&Fault> {
        self.states[purpose as usize].failure.as_ref().map(|(fault, _)| fault)
    }

    pub fn next_retry_at(&self, now: Millis) -> Option<Millis> {
        self.states.iter().filter_map(|state| Some(state.failure.as_ref()?.1)).filter(|time| *time > now).min()
    }
}

impl Dispatcher {
    pub(super) fn find_bounds(&mut self, now: Millis) {
        if !self.has_checked_end && self.ledger.group_id() != 0 && self.work.errands.can_start(Purpose::Bounds, now) {
            let (errand, reached) = (self.work.errands.start(Purpose::Bounds), self.work.scan.frontier());
            self.outbox.ready.push_back(Action::FindBounds { errand, reached });
        }
    }

    /// Only bounds that were asked for after the claim can show that the log has gone backwards.
    pub fn handle_found_bounds(&mut self, now: Millis, errand: Errand, found: Result<Bounds, Fault>) {
        if self.work.errands.finish(now, errand, found.clone().err())
            && let Ok(bounds) = found
        {
            self.has_checked_end = true;
            self.handle_bounds(bounds);
            if self.end() < self.work.scan.frontier() {
                self.ledger.head.shrunk_to.get_or_insert(bounds.end);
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
            && self.ledger.group_id() != 0
            && self.ledger.head.shrunk_to.is_none()
            && !self.seats.any_in(Phase::Inherited)
            && (self.settings.on_loss == OnLoss::Continue || self.overtaken() == 0)
    }

    /// About how much memory the keys that wait take.
    pub fn key_bytes(&self) -> usize {
        let rows = self.ledger.troubles.len() * TROUBLE_BYTES + self.ledger.backlogs.len() * BACKLOG_BYTES;
        rows + self.work.keys.flowing().len() * KEY_BYTES + self.work.waits.error_bytes
    }

    pub(super) fn start_reads(&mut self, now: Millis, budget: Budget) {
        self.work.at_key_budget = self.key_bytes() >= budget.keys;
        self.park_slow_keys(now, budget);

        if self.work.errands.can_start(Purpose::Sweep, now)
            && self.buffered() < 2 * budget.records
            && let Some(from) = self.sweep_start()
        {
            self.work.errands.sweep_from = from;
            self.outbox.ready.push_back(Action::Read(self.work.errands.start(Purpose::Sweep), from));
        }
        if self.work.errands.can_start(Purpose::Scan, now)
            && self.work.full_since.is_none()
            && self.has_more_to_scan()
            && self.backlog_for_ranges() == 0
        {
            self.outbox
                .ready
                .push_back(Action::Read(self.work.errands.start(Purpose::Scan), self.work.scan.position()));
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
        let (turn, work) = (self.work.errands.sweeps % 4, &mut self.work);
        let keyed = work.keys.sweep_start(&mut self.ledger, self.bounds.start..work.scan.position(), turn < 2);
        let from = if turn % 2 == 0 { keyed.or(work.loose.unread.min()) } else { work.loose.unread.min().or(keyed) };
        work.errands.sweeps += u64::from(from.is_some());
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
        let is_starved = work.keys.ready() + work.loose.ready() == 0
            && self.parking_deadline().is_some_and(|time| time <= now)
            && self.settings.order == Order::Key
            && (self.has_more_to_scan()
                || work.keys.is_hungry()
                || work.keys.wants_letters()
                || !work.loose.unread.is_empty())
            && self.may_grant();
        if is_starved {
            self.work.keys.make_room(&mut self.ledger, budget.records / 4);
        }
        match self.buffered() {
            bytes if bytes >= budget.records => _ = self.work.full_since.get_or_insert((now, bytes)),
            bytes if bytes < budget.records / 4 * 3 => self.work.full_since = None,
            _ => {}
        }
    }

    pub fn handle_read(&mut self, now: Millis, errand: Errand, result: Result<Fetch, Error>, budget: Budget) {
        let failure = match &result {
            Ok(_) | Err(Error::Trimmed { .. } | Error::PastEnd { .. }) => None,
            Err(error) => Some(Fault::from(error)),
        };
        if !self.work.errands.finish(now, errand, failure) {
            return;
        }
        if let Ok(fetch) = &result {
            let oversized = fetch.records_larger_than(limits::SENT_RECORD_BYTES);
            self.work.oversized.extend(oversized.map(|record| record.offset));
        }
        match result {
            Ok(fetch) if errand.purpose == Purpose::Scan => self.scan(&fetch, budget),
            Ok(fetch) => self.sweep(&fetch, budget),
            Err(Error::Trimmed { start, .. }) => self.handle_bounds(Bounds { start, end: start }),
            Err(Error::PastEnd { end, .. }) => self.ledger.head.shrunk_to = Some(end),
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
        self.work.keys.end_scan(&mut self.ledger, parking);
        let gaps = self.work.scan.pass(reached) - present;
        if !gaps.is_empty() {
            self.finish(&gaps);
        }
    }

    /// Gives the offset that it got to.
    fn scan_chunk(&mut self, chunk: &Chunk, budget: Budget, parking: &mut Parking) -> u64 {
        let (mut loose, mut reached) = (Vec::new(), chunk.end());
        if self.settings.order == Order::None && !chunk.has_gaps() {
            loose.extend((chunk.base()..chunk.end()).filter(|offset| self.work.scan.wants(*offset)));
        } else {
            for record in chunk.records() {
                match self.work.scan.wants(record.offset).then(|| self.key_of(record)) {
                    None => {}
                    Some(NO_KEY_ID) => loose.push(record.offset),
                    Some(key) => self.work.keys.admit(&self.ledger, parking, key, record),
                }
                if self.buffered() >= budget.records && record.offset >= self.work.scan.position() {
                    reached = record.offset + 1;
                    break;
                }
            }
        }
        self.work.loose.load(chunk, loose);
        reached
    }

    fn sweep(&mut self, fetch: &Fetch, budget: Budget) {
        let from = self.work.errands.sweep_from;
        // A key's parked records wait for the scan, which may yet find earlier ones of that key.
        let keyed_end = fetch.next.min(self.work.scan.position()).max(from);
        let mut parked = offsets::within(&self.ledger.parked, from..keyed_end);
        let mut unread = offsets::within(&self.work.loose.unread, from..fetch.next);
        let mut sweep = self.work.keys.begin_sweep(from..keyed_end, budget.records / 4);
        let (mut present, mut queued, mut reached) = (Vec::new(), Vec::new(), fetch.next);
        for chunk in &fetch.chunks {
            let mut loose = Vec::new();
            for record in
                chunk.records().filter(|record| parked.contains(record.offset) || unread.contains(record.offset))
            {
                present.push(record.offset);
                match self.key_of(record) {
                    _ if unread.contains(record.offset) => loose.push(record.offset),
                    NO_KEY_ID => {}
                    key if self.work.keys.sweep_up(&mut self.ledger, &mut sweep, key, record) => {
                        queued.push(record.offset)
                    }
                    _ => {}
                }
            }
            self.work.loose.load(chunk, loose);
            if self.buffered() >= 2 * budget.records {
                reached = chunk.end();
                break;
            }
        }
        parked.remove_range(reached..);
        unread.remove_range(reached..);
        self.work.loose.unread -= &unread;
        self.ledger.parked.remove(&offsets::from_unsorted(queued));
        // What compaction has removed is finished.
        let compacted = (parked | unread) - offsets::from_unsorted(present);
        if !compacted.is_empty() {
            self.finish_waiting(&compacted);
        }
        self.work.keys.end_sweep(&mut self.ledger, sweep, reached);
    }
}
