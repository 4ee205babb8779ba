//! What an inbox has, and is about to have. A pool needs both, or less urgent work would slip in during each round trip.

use super::{Inbox, Millis};

/// How long a grant is waited for: when the server has said that it has more, when it has had no credit to say so
/// with, and when it must first read what was given back.
const WHEN_PROMISED: Millis = 25;
const WHEN_UNKNOWN: Millis = 5;
pub const WHEN_GIVEN_BACK: Millis = 100;

#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast {
    /// Records that can be taken, counted no further than a batch.
    pub ready: usize,
    /// Whether waiting is unlikely to add to them.
    pub is_all: bool,
    /// Runs that are likely to come, and for how much longer that holds.
    pub expected: usize,
    pub expected_for: Millis,
}

#[derive(Default)]
pub(super) struct Expectation {
    runs: usize,
    until: Millis,
    has_more: bool,
    granted_at: Millis,
}

impl Expectation {
    pub fn granted(&mut self, now: Millis, runs: usize, has_more: bool) {
        self.runs = if has_more && self.runs < usize::MAX { self.runs.saturating_sub(runs) } else { 0 };
        (self.has_more, self.granted_at) = (has_more, now);
    }
}

impl Inbox {
    pub fn expect(&mut self, now: Millis, runs: usize, wait: Millis) {
        let expectation = &mut self.expectation;
        expectation.runs = runs.saturating_add(if now < expectation.until { expectation.runs } else { 0 });
        expectation.until = expectation.until.max(now + wait);
    }

    /// A run has ended, which frees its key and its credit.
    pub fn expect_successor(&mut self, now: Millis) {
        if self.expectation.has_more {
            self.expect(now, 1, WHEN_PROMISED);
        } else if self.pace.is_out_of_runs() {
            self.expect(now, 1, WHEN_UNKNOWN);
        }
    }

    pub fn forecast(&self, now: Millis) -> Forecast {
        let (Expectation { runs, until, has_more, granted_at }, batch) = (&self.expectation, self.pace.batch);
        let ready = match self.has_work() {
            false => 0,
            true if self.loners.is_empty() => self.waiting.values().take(batch).map(|(span, _)| span.range.len()).sum(),
            true => 1,
        };
        // If the server has more and sends none, it is behind the keys that are here.
        let is_all = ready >= batch || !self.loners.is_empty() || *has_more && now >= granted_at + WHEN_PROMISED;
        Forecast {
            ready,
            is_all,
            expected: if now < *until { *runs } else { 0 },
            expected_for: until.saturating_sub(now),
        }
    }
}
