//! Judges a history by the promises. It has no I/O, and knows nothing of how weirgate keeps them.

mod answers;
mod cursors;
mod groups;
mod jobs;
mod log;
mod progress;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::log::Log;
pub use self::progress::START_WITHIN;
use crate::history::{Entry, Event, Micros};

/// A broken promise.
#[derive(Debug)]
pub struct Violation {
    pub kind: &'static str,
    pub at: Micros,
    pub what: String,
}

#[derive(Default)]
struct Violations(Vec<Violation>);

impl Violations {
    fn add(&mut self, kind: &'static str, entry: &Entry, what: impl std::fmt::Display) {
        let what = format!("{what}, in {:?}, which began at {}", entry.event, entry.began);
        self.0.push(Violation { kind, at: entry.ended, what });
    }
}

/// These are the times at which pools were frozen. Such a pool cannot stop its workers, so they may act after its lease.
struct Freezes(Vec<(u64, Range<Micros>)>);

impl Freezes {
    /// How long a pool that has thawed may take to stop its workers.
    const THAW_TIME: Micros = 1_000_000;

    fn of(history: &[Entry]) -> Self {
        let freeze = |entry: &Entry| match entry.event {
            Event::Frozen(pool) => Some((pool, entry.began..entry.ended + Self::THAW_TIME)),
            _ => None,
        };
        Self(history.iter().filter_map(freeze).collect())
    }

    fn excuse(&self, pool: u64, at: Micros) -> bool {
        self.0.iter().any(|(frozen, time)| *frozen == pool && time.contains(&at))
    }
}

/// The greatest that some value was known to have reached, at each time.
#[derive(Clone, Default)]
struct Rising(Vec<(Micros, u64)>);

impl Rising {
    /// Calls come in the order of their times.
    fn reach(&mut self, at: Micros, value: u64) {
        if value > self.before(Micros::MAX) {
            self.0.push((at, value));
        }
    }

    fn before(&self, time: Micros) -> u64 {
        self.0[..self.0.partition_point(|(at, _)| *at < time)].last().map_or(0, |(_, value)| *value)
    }
}

/// `history` is in the order of ends. The earliest violation comes first.
pub fn check(history: &[Entry]) -> Vec<Violation> {
    let mut found = Violations::default();
    // What came after the last audit began may speak of records that are not audited yet.
    let audit = history.iter().rfind(|entry| matches!(entry.event, Event::AuditEnded)).map_or(0, |entry| entry.began);
    let audited = &history[..history.partition_point(|entry| entry.ended < audit)];
    let log = Log::of(history, &mut found);
    log.check_writes_and_reads(audited, &mut found);
    let freezes = Freezes::of(history);
    groups::check(audited, &freezes, &log, &mut found);
    jobs::check(history, &freezes, &mut found);
    progress::check(history, &mut found);
    answers::check(audited, &log, &mut found);
    cursors::check(history, &mut found);
    for entry in history {
        if let Event::Broke(what) = &entry.event {
            found.0.push(Violation { kind: "failure", at: entry.ended, what: what.clone() });
        }
    }
    found.0.sort_by_key(|violation| violation.at);
    found.0
}
