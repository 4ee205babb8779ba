//! Tells an outage from bad records, so that it does not use up every record's attempts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Millis, Set};

/// This many different records failing with no success between is an outage.
pub const FAILURES: u64 = 16;
/// Probes are a backoff apart, and no more than this. One that runs longer does not hold up the next.
const LONGEST_GAP: Millis = 1000;

/// What a group's partitions share, so that many small ones see an outage as soon as one large one would.
#[derive(Default)]
pub struct Streak {
    /// Different records that have failed since the last success.
    failures: AtomicU64,
    successes: AtomicU64,
    /// Partitions take turns to probe. This is the first turn that is free.
    next_turn: AtomicU64,
}

#[derive(Default)]
pub struct Outage {
    pub streak: Arc<Streak>,
    is_on: bool,
    /// Until it is on, this partition's records that have failed since its last success.
    failed: Set<u64>,
    pub failed_probes: u64,
    running: Vec<Probe>,
    next_probe_at: Millis,
    /// The group's successes when that was set. One more, and the turn need not be waited for.
    successes_seen: u64,
    probes: u64,
    /// The failed record that was let go of, to be the next probe.
    pub candidate: Option<u64>,
}

struct Probe {
    offset: u64,
    is_charged: bool,
}

impl Outage {
    /// As if nothing had failed here, unless `is_on`.
    pub fn reset(&self, is_on: bool) -> Self {
        Self { streak: self.streak.clone(), is_on, ..Self::default() }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn end(&mut self) {
        self.streak.failures.store(0, Relaxed);
        self.streak.next_turn.store(0, Relaxed);
        self.streak.successes.fetch_add(1, Relaxed);
        *self = self.reset(false);
    }

    /// Notes a failure, and says whether the record is charged for it.
    pub fn fail(&mut self, now: Millis, offset: u64, backoff: Millis) -> bool {
        let gap = backoff.min(LONGEST_GAP);
        if !self.is_on {
            let before = self.streak.failures.fetch_add(self.failed.insert(offset).into(), Relaxed);
            self.is_on = self.streak.failures.load(Relaxed).max(self.failed.len() as u64) >= FAILURES;
            if self.is_on {
                self.take_turn(now, gap);
            }
            return before < FAILURES;
        }
        let Some(probe) = self.running.extract_if(.., |probe| probe.offset == offset).next() else { return false };
        self.failed_probes += 1;
        self.take_turn(now + gap, gap);
        probe.is_charged
    }

    fn take_turn(&mut self, earliest: Millis, gap: Millis) {
        self.successes_seen = self.streak.successes.load(Relaxed);
        self.next_probe_at = self.streak.next_turn.load(Relaxed).max(earliest);
        self.streak.next_turn.store(self.next_probe_at + gap, Relaxed);
    }

    /// These came back without telling whether the outage goes on.
    pub fn came_back(&mut self, offsets: &crate::offsets::Offsets) {
        if self.running.extract_if(.., |probe| offsets.contains(probe.offset)).count() > 0 {
            self.next_probe_at = 0;
        }
    }

    pub fn may_probe(&self, now: Millis) -> bool {
        self.is_on && (self.next_probe_at <= now || self.successes_seen != self.streak.successes.load(Relaxed))
    }

    /// Nothing tells it of another partition's success, so it looks while it waits.
    pub fn next_look_at(&self, now: Millis) -> Option<Millis> {
        self.is_on.then(|| self.next_probe_at.min(now + LONGEST_GAP))
    }

    /// Takes the newest and the oldest in turn, so that a stretch of bad records is soon told from an outage.
    pub fn choose<T: Ord>(&self, records: impl Iterator<Item = T>) -> Option<T> {
        if self.probes.is_multiple_of(2) { records.max() } else { records.min() }
    }

    /// A record that has failed before is charged, one at a time.
    pub fn probe_with(&mut self, now: Millis, offset: u64, has_failed: bool) {
        let is_charged = has_failed && !self.running.iter().any(|probe| probe.is_charged);
        self.running.push(Probe { offset, is_charged });
        (self.next_probe_at, self.successes_seen) = (now + LONGEST_GAP, self.streak.successes.load(Relaxed));
        self.probes += 1;
    }
}
