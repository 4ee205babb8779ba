//! Tells a pool what an inbox has ready, and what it is about to get.
//!
//! A pool needs both. If it knew only what is ready, less urgent work would take its workers during each round trip.

use super::{Inbox, Millis};

/// A grant is expected for this long if the server has said that it has more records.
const WAIT_IF_PROMISED_MS: Millis = 25;
/// A grant is expected for this long if the server has had no credit, and so no way to say whether it has more records.
const WAIT_IF_UNKNOWN_MS: Millis = 5;
/// A grant is expected for this long after records were given back, because the server must first read them again.
pub const WAIT_AFTER_GIVING_BACK_MS: Millis = 100;

/// Describes the records that an inbox has ready, and those that it expects.
#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast {
    /// The number of records that can be taken now. The count may stop early once it has reached a full batch.
    pub ready: usize,
    /// Whether it is not worth waiting for more records, because a batch is full or no more are likely to come.
    pub is_all: bool,
    /// The number of runs that are likely to arrive soon. `usize::MAX` means an unknown number.
    pub expected: usize,
    /// The number of milliseconds for which `expected` still holds.
    pub expected_for: Millis,
}

/// Tracks the runs that the server is likely to grant soon.
#[derive(Default)]
pub(super) struct Expectation {
    /// The number of runs that are expected. `usize::MAX` means an unknown number, and lasts until the next grant.
    runs: usize,
    /// The runs are no longer expected from this time on.
    until: Millis,
    /// Whether the latest grant said that its partition has more records.
    server_has_more: bool,
    last_grant_at: Millis,
}

impl Expectation {
    /// Counts a grant's `runs` as having arrived. If the server has no more, no further runs are expected.
    pub fn note_grant(&mut self, now: Millis, runs: usize, server_has_more: bool) {
        let is_number_known = self.runs < usize::MAX;
        self.runs = if server_has_more && is_number_known { self.runs.saturating_sub(runs) } else { 0 };
        self.server_has_more = server_has_more;
        self.last_grant_at = now;
    }

    /// Returns the number of runs that are still expected at `now`.
    fn runs_at(&self, now: Millis) -> usize {
        if now < self.until { self.runs } else { 0 }
    }
}

impl Inbox {
    /// Expects `runs` more runs to arrive within `wait_ms`. Pass `usize::MAX` if their number is not known.
    pub fn expect(&mut self, now: Millis, runs: usize, wait_ms: Millis) {
        let expectation = &mut self.expectation;
        expectation.runs = runs.saturating_add(expectation.runs_at(now));
        expectation.until = expectation.until.max(now + wait_ms);
    }

    /// Expects one more run, if the server may have one. Call it when a run has ended, which frees a key and credit.
    pub fn expect_successor(&mut self, now: Millis) {
        if self.expectation.server_has_more {
            self.expect(now, 1, WAIT_IF_PROMISED_MS);
        } else if self.pace.is_out_of_run_credit() {
            self.expect(now, 1, WAIT_IF_UNKNOWN_MS);
        }
    }

    /// Returns what the inbox has ready at `now`, and what it expects.
    pub fn forecast(&self, now: Millis) -> Forecast {
        let expectation = &self.expectation;
        let batch_records = self.pace.batch_records;
        let is_solo_next = !self.solo_queue.is_empty();
        let ready: usize = if !self.has_work() {
            0
        } else if is_solo_next {
            1
        } else {
            // Each span has at least one record, so this many spans are enough to show whether a batch is full.
            self.waiting.values().take(batch_records).map(|waiting| waiting.span.range.len()).sum()
        };
        // If the server has more records and sends none, they must be waiting behind the keys that are here.
        let is_server_blocked = expectation.server_has_more && now >= expectation.last_grant_at + WAIT_IF_PROMISED_MS;
        Forecast {
            ready,
            is_all: ready >= batch_records || is_solo_next || is_server_blocked,
            expected: expectation.runs_at(now),
            expected_for: expectation.until.saturating_sub(now),
        }
    }
}
