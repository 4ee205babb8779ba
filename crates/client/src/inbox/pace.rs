//! Sizes a reader's credit by how fast it has been, so that it holds only what it can start soon.

use std::time::Duration;

use weirgate_api::Credit;

/// Enough work is kept in hand to cover a round trip of this long.
const AHEAD_NANOS: f64 = 5e6;
/// Records this quick get more in hand, so that their verdicts can be gathered and cost fewer messages and commits.
const QUICK_NANOS: f64 = 3e6;
const QUICK_AHEAD_NANOS: f64 = 20e6;
/// A run should last about this long: far more than a round trip and the wait for a free handler, which a busy key
/// pays after each, and too short to unbalance readers.
const RUN_NANOS: f64 = 100e6;
/// A handler takes about this much work at a time.
const JOB_NANOS: f64 = 100e3;
const MAX_AHEAD_RUNS: f64 = 16_384.0;
const MAX_RUN_LENGTH: f64 = 4096.0;
const MAX_JOB_RUNS: f64 = 1024.0;
/// The most that waits to be started.
const WAITING_BYTES: i64 = 4 << 20;

pub struct Pace {
    concurrency: usize,
    /// How many records a handler takes at once.
    pub batch: usize,
    /// Runs that are held, but take up no handler.
    pub set_aside: usize,
    /// Recent means. Until a record has been timed, records are taken to be slow.
    record_nanos: Option<f64>,
    run_length: f64,
    /// What the server may still send.
    given: Credit,
}

impl Pace {
    pub fn new(concurrency: usize) -> Self {
        Self { concurrency, batch: 1, set_aside: 0, record_nanos: None, run_length: 1.0, given: Credit::default() }
    }

    pub fn timed(&mut self, records: usize, took: Duration) {
        let sample = (took.as_nanos() as f64 / records as f64).max(1.0);
        self.record_nanos = Some(self.record_nanos.map_or(sample, |mean| mean + (sample - mean) / 16.0));
    }

    /// Records waited too long, so the mean no longer holds.
    pub fn fell_behind(&mut self) {
        self.record_nanos = None;
    }

    pub fn granted(&mut self, runs: usize, records: usize, bytes: u64) {
        self.given.runs -= runs as i64;
        self.given.bytes = self.given.bytes.saturating_sub_unsigned(bytes);
        self.run_length += (records as f64 / runs.max(1) as f64 - self.run_length) / 4.0;
    }

    pub fn reconnected(&mut self) {
        self.given = Credit::default();
    }

    pub fn is_out_of_runs(&self) -> bool {
        self.given.runs <= 0
    }

    pub fn is_short_of_bytes(&self) -> bool {
        self.given.bytes < WAITING_BYTES / 2
    }

    fn runs_in(&self, nanos: f64) -> f64 {
        self.record_nanos.map_or(0.0, |record| nanos / (record * self.run_length.max(1.0)))
    }

    pub fn runs_for_a_job(&self) -> usize {
        self.runs_in(JOB_NANOS).clamp(1.0, MAX_JOB_RUNS) as usize
    }

    fn is_quick(&self) -> bool {
        self.record_nanos.is_some_and(|record| record < QUICK_NANOS)
    }

    fn ahead(&self) -> usize {
        let nanos = if self.is_quick() { QUICK_AHEAD_NANOS } else { AHEAD_NANOS };
        self.runs_in(nanos * self.concurrency as f64).min(MAX_AHEAD_RUNS) as usize
    }

    /// Whether the handlers have enough for the next few milliseconds.
    pub fn is_stocked(&self, held_runs: usize) -> bool {
        self.is_quick() && held_runs > self.concurrency + self.ahead() * 3 / 4
    }

    /// The change of credit that is due, given the runs that are held and the bytes that wait.
    pub fn top_up(&mut self, held_runs: usize, waiting_bytes: i64, wants_more: bool) -> Option<Credit> {
        let ahead = self.ahead();
        let in_hand = self.concurrency * self.batch.div_ceil(self.run_length.max(1.0) as usize);
        let run_length = self.record_nanos.map_or(1.0, |record| RUN_NANOS / record).clamp(1.0, MAX_RUN_LENGTH) as usize;
        let wanted = Credit {
            runs: if wants_more { (in_hand + ahead + self.set_aside).saturating_sub(held_runs) as i64 } else { 0 },
            bytes: (WAITING_BYTES - waiting_bytes).max(0),
            run_length: run_length.next_multiple_of(self.batch) as u32,
        };
        let given = std::mem::replace(&mut self.given, wanted);
        (given != wanted).then_some(Credit {
            runs: wanted.runs - given.runs,
            bytes: wanted.bytes - given.bytes,
            ..wanted
        })
    }
}
