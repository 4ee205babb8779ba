//! Reports how far a group has come in a partition. `condition.rs` and `top_keys.rs` add what holds it up.

use std::cmp::Reverse;

use weirgate_api::{GroupPartition, KeyStatus, Order, Progress};
use weirgate_ids::Offset;

use super::Dispatcher;
use crate::action::IoKind;
use crate::offsets::Offsets;
use crate::seats::SeatPhase;
use crate::{KeyId, Millis, Redrive, Set};

/// The status of one group in one partition.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Status {
    pub partition: GroupPartition,
    /// The keys that most need attention, in the order of [`Self::rank`]. A dispatcher knows only their hashes, so the
    /// node reads each key itself: from the log, or from the dead letter that is given if the record is redriven.
    pub top_keys: Vec<(KeyStatus, Option<Redrive>)>,
    /// The time and the error of the last failure.
    pub last_error: Option<(Millis, String)>,
    /// Whether some record that can run has yet to end its first attempt.
    pub has_untried: bool,
    /// How many unfinished records have failed and are not held.
    pub failing: u64,
    /// Whether a reader may still be running records from before a seek.
    pub has_revoked_seats: bool,
}

impl Status {
    /// Returns a value to sort keys by. Held keys come first, then delayed ones, then running ones. Among keys in the
    /// same state, those with the most records waiting come first.
    pub fn rank(key: &KeyStatus) -> impl Ord + use<> {
        (key.state, Reverse(key.waiting), key.partition, key.offset)
    }
}

impl Dispatcher {
    /// Returns the status, with up to `top_keys` keys. `partition` is only copied into the result.
    ///
    /// If `top_keys` is 0, the time that this takes does not grow with the number of keys that wait.
    pub fn status(&self, now: Millis, partition: u32, top_keys: usize) -> Status {
        let held = self.shown_as_held();
        let held_keys = self.held_keys_in_memory(&held);
        let active_runs = self.active_runs();
        let (condition, reason) = self.condition(now);
        Status {
            partition: GroupPartition {
                partition,
                floor: self.state.head.floor,
                end: self.end(),
                drained_to: self.drained_to(&held, &held_keys),
                progress: Some(self.progress(&held, &held_keys, active_runs)),
                condition: condition.into(),
                reason,
                may_pass: self.read_failure().is_some_and(|failure| failure.may_pass),
                failed_probes: self.work.outage.free_failures,
                grantable: self.grantable_soon(),
                ..GroupPartition::default()
            },
            top_keys: if top_keys > 0 { self.top_keys(now, partition, top_keys, &held) } else { Vec::new() },
            last_error: self.dead_letter_failure().map(|failure| (now, failure)).or_else(|| self.last_error.clone()),
            has_untried: self.has_more_to_scan() || active_runs > self.work.waits.released.len(),
            failing: self.state.failed_records.len() as u64 - held.len(),
            has_revoked_seats: self.seats.any_in(SeatPhase::Revoked),
        }
    }

    /// Counts the partition's records by their state.
    fn progress(&self, held: &Offsets, held_keys: &Set<KeyId>, active_runs: u64) -> Progress {
        let state = &self.state;
        let waits = &self.work.waits;
        let lag = self.unfinished_count();
        let runnable = lag.saturating_sub(self.stuck_count());
        let runnable_keys = if self.settings.order == Order::None {
            runnable
        } else {
            // The keys of records that have not been read are unknown, but there is at least one.
            (active_runs + waits.due.len()).max(1).min(runnable)
        };
        let keys_not_held = self.work.keys.iter().filter(|(id, _)| !held_keys.contains(id));
        Progress {
            lag,
            runnable,
            runnable_keys,
            running: self.seats.record_count(),
            delayed: waits.delayed.len(),
            held: held.len(),
            dead: state.dead.len(),
            lost: self.lost_count() + state.lost_dead_letters.len(),
            dropped: state.head.dropped,
            dead_total: state.head.dead_total,
            redriven: state.redrives.len() as u64,
            redriving: keys_not_held.map(|(_, key)| key.redrive_count()).sum(),
            succeeded: state.head.succeeded,
            // The node fills this in, because it knows what retention is about to remove.
            at_risk: 0,
        }
    }

    /// Returns how many keys and unordered records are running or could be.
    fn active_runs(&self) -> u64 {
        let keys = self.work.keys.iter().filter(|(_, key)| key.is_runnable()).count() as u64;
        let running_unordered: u64 = self.seats.all().map(|seat| seat.unordered.len()).sum();
        keys + self.work.unordered.runnable_count() + running_unordered
    }

    /// Returns how many unfinished records are known to be held, delayed, or behind a record that is.
    fn stuck_count(&self) -> u64 {
        let keys = &self.work.keys;
        let waits = &self.work.waits;
        // A record that is due only waits for its turn, so it is not stuck unless it is also held.
        let due = waits.due.difference_len(&waits.held);
        if self.settings.order == Order::Partition {
            let is_stuck =
                !waits.held.is_empty() || self.state.failed_records.len() as u64 > waits.released.len() + due;
            return if is_stuck { self.unfinished_count() } else { 0 };
        }
        // Counting by subtraction avoids a look at each blocked key, of which there can be millions.
        let sweepable_backlogs = keys.sweepable().iter().filter_map(|id| self.state.backlogs.get(*id));
        let sweepable: u64 = sweepable_backlogs.map(|backlog| backlog.count).sum();
        let parked = self.state.parked.len().saturating_sub(sweepable);
        let redrives: u64 = keys.iter().filter(|(_, key)| key.is_blocked()).map(|(_, key)| key.redrive_count()).sum();
        // While a held record is retried automatically, its key is not blocked, but it still shows as stuck.
        let held_and_released =
            (&waits.held & &waits.released).into_iter().filter_map(|offset| self.state.failed_records.get(offset));
        let with_those_behind: u64 = held_and_released.map(|failed| 1 + self.count_behind_first(failed.key)).sum();
        (parked + redrives + with_those_behind).saturating_sub(due)
    }

    /// Returns the offset before which the group needs no record. That is its floor, unless the log has gone back to
    /// before it.
    pub fn position(&self) -> Offset {
        self.state.head.floor.min(self.state.head.shrunk_to.unwrap_or(Offset::MAX))
    }

    /// Returns how many offsets are finished, and then the partition's end, which is how many there are in all.
    pub fn headway(&self) -> (u64, Offset) {
        (self.finished_count(), self.end())
    }

    /// Returns how many unfinished records the log still has before `offset`.
    pub fn unfinished_before(&self, offset: Offset) -> u64 {
        let from = self.state.head.floor.max(self.bounds.start).min(offset);
        offset - from - self.state.finished.range_cardinality(from..offset)
    }

    fn finished_count(&self) -> u64 {
        self.state.head.floor + self.state.finished.len()
    }

    /// Returns the lag: the number of unfinished offsets, plus the redriven records that have yet to finish again.
    fn unfinished_count(&self) -> u64 {
        self.end().saturating_sub(self.finished_count()) + self.state.redrives.len() as u64
    }

    /// Returns how many runs wait only for a reader. It is at least 1 if some records are about to become ready.
    fn grantable_soon(&self) -> u64 {
        let work = &self.work;
        let ready = work.ready_runs() + self.backlog_for_ranges();
        let is_sweeping =
            work.io.failure(IoKind::Sweep).is_none() && (work.keys.needs_sweep() || work.unordered.oldest().is_some());
        // Keys that wait for a commit have records in memory, though they are not ready.
        if is_sweeping || self.buffered_bytes() > 0 { ready.max(1) } else { ready }
    }

    /// Returns the records that show as held. While dead letters cannot be written, those that wait for one do too.
    fn shown_as_held(&self) -> Offsets {
        let waits = &self.work.waits;
        if self.work.io.failure(IoKind::DeadLetters).is_some() {
            &waits.held | &waits.for_dead_letter
        } else {
            waits.held.clone()
        }
    }

    /// Returns the keys of the `held` records, apart from dormant ones. A held key is dormant unless it is being tried
    /// or has a redriven record, so with no redrives only the released records need a look.
    fn held_keys_in_memory(&self, held: &Offsets) -> Set<KeyId> {
        let candidates = if self.state.redrives.is_empty() { held & &self.work.waits.released } else { held.clone() };
        let keys = candidates.into_iter().filter_map(|offset| Some(self.state.failed_records.get(offset)?.key));
        keys.filter(|id| self.work.keys.get(*id).is_some()).collect()
    }

    /// Returns how many records of a key are known to wait behind its first one.
    pub(super) fn count_behind_first(&self, id: KeyId) -> u64 {
        let records = if self.settings.order == Order::Partition {
            self.unfinished_count()
        } else {
            let parked = self.state.backlogs.get(id).map_or(0, |backlog| backlog.count);
            parked + self.work.keys.get(id).map_or(0, |key| key.queue_length() + key.redrive_count())
        };
        records.saturating_sub(1)
    }

    /// Returns the offset before which every record is finished, held, or behind a held key. A drain waits for this to
    /// reach its end. It is the oldest offset in any of the places where a record that can still run may be.
    fn drained_to(&self, held: &Offsets, held_keys: &Set<KeyId>) -> Offset {
        let work = &self.work;
        let state = &self.state;
        if self.settings.order == Order::Partition && !held.is_empty() {
            return self.end();
        }
        let queued = work.keys.iter().filter(|(id, _)| !held_keys.contains(id)).filter_map(|(_, key)| key.first());
        let sweepable = work.keys.sweepable().iter().filter(|id| !held_keys.contains(id));
        let parked = sweepable.filter_map(|id| Some(state.backlogs.get(*id)?.from));

        let is_not_held = |offset: &Offset| {
            !held.contains(*offset)
                && state.failed_records.get(*offset).is_some_and(|failed| !held_keys.contains(&failed.key))
        };
        let failed_sets = [&work.waits.delayed, &work.waits.due, &work.waits.released, &work.waits.for_dead_letter];
        let failed = failed_sets.into_iter().filter_map(|offsets| offsets.iter().find(is_not_held));

        let unordered = self.seats.all().filter_map(|seat| seat.unordered.min()).chain(work.unordered.oldest());
        let oldest = queued.chain(parked).chain(failed).chain(unordered).fold(work.scan.position(), Offset::min);
        // A redriven record can lie below the floor.
        oldest.max(state.head.floor)
    }
}
