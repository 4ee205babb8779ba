//! Sizes a reader's credit by its handlers' measured speed, so that the reader holds only what it can start soon.

use std::time::Duration;

use weirgate_api::Credit;

/// The reader prefetches this much work for each handler, which is enough to cover a round trip to the server.
const PREFETCH_NANOS: f64 = 5e6;
/// Records count as quick if one takes less than this on average.
const QUICK_RECORD_NANOS: f64 = 3e6;
/// The reader prefetches this much work for each handler if records are quick. Their verdicts can then be gathered, and
/// so cost fewer messages and commits.
const QUICK_PREFETCH_NANOS: f64 = 20e6;
/// The reader asks for runs that take about this long. After each run, a busy key waits for a round trip and a free
/// handler, so a run should take far longer than those. It should also be too short to unbalance the readers.
const RUN_NANOS: f64 = 100e6;
/// A handler takes about this much work from the inbox at a time.
const JOB_NANOS: f64 = 100e3;
const MAX_PREFETCHED_RUNS: f64 = 16_384.0;
const MAX_RECORDS_PER_RUN: f64 = 4096.0;
const MAX_RUNS_PER_JOB: f64 = 1024.0;
/// The records that wait for a handler and the server's byte credit are kept to this many bytes together.
const MAX_WAITING_BYTES: i64 = 4 << 20;
/// Each timing moves the mean time of a record by the difference divided by this number.
const RECORD_TIME_SMOOTHING: f64 = 16.0;
/// Each grant moves the mean length of a run by the difference divided by this number.
const RUN_LENGTH_SMOOTHING: f64 = 4.0;

/// Measures how fast a reader works, and works out the credit that the server should have.
pub struct Pace {
    /// The number of handlers.
    concurrency: usize,
    /// The number of records that a handler processes at once. It is 1 unless a pool runs batches.
    pub batch_records: usize,
    /// The number of runs that are held, but take up no handler.
    pub runs_set_aside: usize,
    /// A moving average of the time that one record takes. While this is `None`, records are assumed to be slow.
    mean_record_nanos: Option<f64>,
    /// A moving average of the number of records in a granted run.
    mean_run_length: f64,
    /// The credit that the server has been given and has not yet used, as far as the reader knows.
    server_credit: Credit,
}

impl Pace {
    pub fn new(concurrency: usize) -> Self {
        Self {
            concurrency,
            batch_records: 1,
            runs_set_aside: 0,
            mean_record_nanos: None,
            mean_run_length: 1.0,
            server_credit: Credit::default(),
        }
    }

    /// Notes that a handler spent `took` on `records` records.
    pub fn note_timing(&mut self, records: usize, took: Duration) {
        let sample_nanos = (took.as_nanos() as f64 / records as f64).max(1.0);
        self.mean_record_nanos = Some(match self.mean_record_nanos {
            Some(mean_nanos) => mean_nanos + (sample_nanos - mean_nanos) / RECORD_TIME_SMOOTHING,
            None => sample_nanos,
        });
    }

    /// Assumes again that records are slow. Call it when records have waited too long, since the mean is then wrong.
    pub fn forget_timings(&mut self) {
        self.mean_record_nanos = None;
    }

    /// Takes a grant's runs and bytes off the server's credit, and updates the mean length of a run.
    pub fn note_grant(&mut self, runs: usize, records: usize, bytes: u64) {
        self.server_credit.runs -= runs as i64;
        self.server_credit.bytes = self.server_credit.bytes.saturating_sub_unsigned(bytes);
        let run_length = records as f64 / runs.max(1) as f64;
        self.mean_run_length += (run_length - self.mean_run_length) / RUN_LENGTH_SMOOTHING;
    }

    /// Records that a new call has begun, on which the server's credit starts at zero.
    pub fn note_reconnected(&mut self) {
        self.server_credit = Credit::default();
    }

    pub fn is_out_of_run_credit(&self) -> bool {
        self.server_credit.runs <= 0
    }

    pub fn is_short_of_byte_credit(&self) -> bool {
        self.server_credit.bytes < MAX_WAITING_BYTES / 2
    }

    /// Returns how many runs one handler finishes in `nanos`, or 0 if no record has been timed.
    fn runs_finished_in(&self, nanos: f64) -> f64 {
        self.mean_record_nanos.map_or(0.0, |record_nanos| nanos / (record_nanos * self.mean_run_length.max(1.0)))
    }

    /// Returns how many runs a handler should take at once, which is at least one.
    pub fn runs_per_job(&self) -> usize {
        self.runs_finished_in(JOB_NANOS).clamp(1.0, MAX_RUNS_PER_JOB) as usize
    }

    fn are_records_quick(&self) -> bool {
        self.mean_record_nanos.is_some_and(|record_nanos| record_nanos < QUICK_RECORD_NANOS)
    }

    /// Returns how many runs the reader should hold beyond those that its handlers are working on.
    fn runs_to_prefetch(&self) -> usize {
        let nanos_per_handler = if self.are_records_quick() { QUICK_PREFETCH_NANOS } else { PREFETCH_NANOS };
        self.runs_finished_in(nanos_per_handler * self.concurrency as f64).min(MAX_PREFETCHED_RUNS) as usize
    }

    /// Returns true if the handlers have enough work for the next few milliseconds: records are quick, and the reader
    /// holds over three quarters of the runs that it would prefetch.
    pub fn is_well_stocked(&self, held_runs: usize) -> bool {
        self.are_records_quick() && held_runs > self.concurrency + self.runs_to_prefetch() * 3 / 4
    }

    /// Returns the change to the server's credit that is due, or `None` if there is none. The caller must send it.
    ///
    /// Unless the reader `wants_more` records, the change takes away all of the server's credit for runs.
    pub fn adjust_credit(&mut self, held_runs: usize, waiting_bytes: i64, wants_more: bool) -> Option<Credit> {
        let wanted = Credit {
            runs: if wants_more { self.runs_to_hold().saturating_sub(held_runs) as i64 } else { 0 },
            bytes: (MAX_WAITING_BYTES - waiting_bytes).max(0),
            run_length: self.wanted_run_length(),
        };
        let previous = self.server_credit;
        self.server_credit = wanted;
        // On the wire, `runs` and `bytes` are added to the credit, while `run_length` replaces the earlier value.
        (previous != wanted).then_some(Credit {
            runs: wanted.runs - previous.runs,
            bytes: wanted.bytes - previous.bytes,
            run_length: wanted.run_length,
        })
    }

    /// Returns how many runs the reader should hold in all.
    fn runs_to_hold(&self) -> usize {
        let runs_per_batch = self.batch_records.div_ceil(self.mean_run_length.max(1.0) as usize);
        self.concurrency * runs_per_batch + self.runs_to_prefetch() + self.runs_set_aside
    }

    /// Returns the most records that the server should put in one run. It is a whole number of batches.
    fn wanted_run_length(&self) -> u32 {
        let records = self.mean_record_nanos.map_or(1.0, |record_nanos| RUN_NANOS / record_nanos);
        let records = records.clamp(1.0, MAX_RECORDS_PER_RUN) as usize;
        records.next_multiple_of(self.batch_records) as u32
    }
}
