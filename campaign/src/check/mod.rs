//! Checks a history against weirgate's promises. The checker does no I/O, and knows nothing of how they are kept.

mod answers;
mod cursors;
mod groups;
mod jobs;
mod log;
mod progress;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::log::AuditedLog;
pub use self::progress::START_WITHIN;
use crate::history::{Entry, Event, Micros};

/// A broken promise.
#[derive(Debug)]
pub struct Violation {
    /// A short name for this kind of violation, such as "lost record".
    pub kind: &'static str,
    /// The time at which the entry that shows the violation ended.
    pub at: Micros,
    pub description: String,
}

/// The violations that have been found so far.
#[derive(Default)]
struct Violations {
    all: Vec<Violation>,
}

impl Violations {
    /// Adds a violation that `entry` shows. Its description is `detail`, followed by the entry.
    fn add(&mut self, kind: &'static str, entry: &Entry, detail: impl std::fmt::Display) {
        let description = format!("{detail}, in {:?}, which began at {}", entry.event, entry.began);
        self.all.push(Violation { kind, at: entry.ended, description });
    }
}

/// The times at which pools were frozen.
///
/// A frozen pool cannot stop its workers, so they are allowed to act after its lease has run out.
struct Freezes {
    all: Vec<Freeze>,
}

struct Freeze {
    /// The incarnation of the pool that was frozen.
    pool: u64,
    /// The time for which the pool was frozen, plus the time that it then has to stop its workers.
    excused: Range<Micros>,
}

impl Freezes {
    /// A pool that is no longer frozen may take this long to stop its workers.
    const THAW_TIME: Micros = 1_000_000;

    fn from_history(history: &[Entry]) -> Self {
        let as_freeze = |entry: &Entry| match entry.event {
            Event::Frozen(pool) => Some(Freeze { pool, excused: entry.began..entry.ended + Self::THAW_TIME }),
            _ => None,
        };
        Self { all: history.iter().filter_map(as_freeze).collect() }
    }

    /// Returns true if a freeze allows the workers of `pool` to act without a lease at this time.
    fn excuses(&self, pool: u64, at: Micros) -> bool {
        self.all.iter().any(|freeze| freeze.pool == pool && freeze.excused.contains(&at))
    }
}

/// Tracks a value that must never fall, and can say how high it was known to be at any earlier time.
#[derive(Clone, Default)]
struct RunningMax {
    /// Each observation that was higher than all before it, oldest first.
    rises: Vec<Rise>,
}

#[derive(Clone)]
struct Rise {
    at: Micros,
    value: u64,
}

impl RunningMax {
    /// Notes that the value was seen to be `value` at this time. Calls must come in the order of their times.
    fn observe(&mut self, at: Micros, value: u64) {
        if value > self.before(Micros::MAX) {
            self.rises.push(Rise { at, value });
        }
    }

    /// Returns the highest value that was observed before `time`, or 0 if none was.
    fn before(&self, time: Micros) -> u64 {
        let earlier = self.rises.partition_point(|rise| rise.at < time);
        self.rises[..earlier].last().map_or(0, |rise| rise.value)
    }
}

/// Returns every violation in `history`, the earliest first. The entries must be sorted by when they ended.
pub fn check(history: &[Entry]) -> Vec<Violation> {
    let mut found = Violations::default();
    let audited = before_last_audit(history);
    let log = AuditedLog::from_audits(history, &mut found);
    log.check_writes_and_reads(audited, &mut found);
    let freezes = Freezes::from_history(history);
    groups::check(audited, &freezes, &log, &mut found);
    jobs::check(history, &freezes, &mut found);
    progress::check(history, &mut found);
    answers::check(audited, &log, &mut found);
    cursors::check(history, &mut found);
    for entry in history {
        if let Event::Broke(description) = &entry.event {
            found.all.push(Violation { kind: "failure", at: entry.ended, description: description.clone() });
        }
    }
    found.all.sort_by_key(|violation| violation.at);
    found.all
}

/// Returns the entries that ended before the last complete audit began.
///
/// Only these can be compared with the log, because a later entry may mention records that no audit has read yet.
fn before_last_audit(history: &[Entry]) -> &[Entry] {
    let last_audit = history.iter().rfind(|entry| matches!(entry.event, Event::AuditEnded));
    let audit_began = last_audit.map_or(0, |entry| entry.began);
    &history[..history.partition_point(|entry| entry.ended < audit_began)]
}
