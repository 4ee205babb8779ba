//! The worker that the pools run. It notes all that it does in the history.
//!
//! A record's id decides whether it is slow or fails: each rule applies to the ids that are multiples of some prime.

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::history::{Event, Group, History, JobEvent, Run, RunStep, STREAM, now};

/// While a file of this name is in the campaign's folder, some records keep running. So faults meet work that outlasts
/// a lease.
pub const LINGER_FILE: &str = "linger";
/// While a file of this name is in the campaign's folder, workers act as if a service that they call were down, and
/// fail every payment and job.
pub const OUTAGE_FILE: &str = "outage";
/// This environment variable has the number of a program's incarnation. A worker inherits it from its pool.
pub const INCARNATION_VARIABLE: &str = "CAMPAIGN_LIFE";
/// This environment variable has the number of the pool's one worker that is far slower than the others.
pub const SLOW_WORKER_VARIABLE: &str = "CAMPAIGN_SLOW_WORKER";
/// A worker prints this when it starts, which shows that its pool has started too.
pub const READY_TEXT: &str = "a worker is here";

/// A worker that is busy with a payment notes a [`RunStep::Tick`] this often.
const TICK: Duration = Duration::from_millis(25);
/// The slow worker takes this many ticks for every payment.
const SLOW_WORKER_TICKS: u64 = 12;

/// In the ordered group, one payment in this many takes up to three ticks.
const SLOW_PAYMENT_EVERY: u64 = 5;
/// In the ordered group, one payment in this many runs for as long as [`LINGER_FILE`] exists.
const LINGERING_PAYMENT_EVERY: u64 = 61;
/// One payment in this many fails its first attempt.
const RETRIED_PAYMENT_EVERY: u64 = 37;
/// One job in this many is rejected, unless it has been redriven.
const REJECTED_JOB_EVERY: u64 = 13;
/// One job in this many is held at its first attempt.
const HELD_JOB_EVERY: u64 = 17;
/// One job in this many fails its first attempt.
const RETRIED_JOB_EVERY: u64 = 19;
/// One probe in this many succeeds. The others fail every attempt.
const GOOD_PROBE_EVERY: u64 = 41;

/// A line from the pool, with either one record or a batch.
#[derive(Deserialize)]
struct InputLine {
    /// The id of the line, which the reply must repeat. It is not the id of a record.
    id: u64,
    /// The records of a batch. Only jobs come in batches.
    records: Option<Vec<InputRecord>>,
    #[serde(flatten)]
    record: Option<InputRecord>,
}

/// A record as the pool gives it to a worker.
#[derive(Deserialize)]
struct InputRecord {
    stream: String,
    group: Value,
    attempt: u32,
    #[serde(default)]
    redriven: bool,
    partition: usize,
    offset: u64,
    value: String,
}

/// The field that the JSON value of every payment, job and probe has.
#[derive(Deserialize)]
pub struct RecordValue {
    pub id: u64,
}

impl InputRecord {
    fn id(&self) -> Result<u64> {
        Ok(serde_json::from_str::<RecordValue>(&self.value)?.id)
    }
}

#[derive(Clone, Copy)]
enum Verdict {
    Ack,
    Retry,
    Hold,
    Reject,
}

impl Verdict {
    /// Returns the name of the field that gives this verdict in a reply.
    fn name(self) -> &'static str {
        match self {
            Self::Ack => "ack",
            Self::Retry => "retry",
            Self::Hold => "hold",
            Self::Reject => "reject",
        }
    }
}

/// What a worker replies to one line.
struct Reply {
    verdict: Verdict,
    output: Value,
}

struct Worker<'a> {
    folder: &'a Path,
    history: History,
    /// The incarnation of this worker's pool.
    pool: u64,
    is_slow: bool,
}

/// Answers the pool's lines until its input ends. `folder` is the campaign's folder.
pub fn run(folder: &Path) -> Result<()> {
    let is_slow = env::var_os(SLOW_WORKER_VARIABLE) == env::var_os("WEIRGATE_WORKER");
    let history = History::open(folder)?;
    let pool = env::var(INCARNATION_VARIABLE)?.parse()?;
    let worker = Worker { folder, history, pool, is_slow };
    eprintln!("{READY_TEXT}");
    for text in std::io::stdin().lines() {
        let line: InputLine = serde_json::from_str(&text?)?;
        let Reply { verdict, output } = worker.handle(&line)?;
        let verdict_name = verdict.name();
        println!("{}", json!({verdict_name: line.id, "output": output}));
    }
    Ok(())
}

impl Worker<'_> {
    fn handle(&self, line: &InputLine) -> Result<Reply> {
        if let Some(jobs) = &line.records {
            return self.run_jobs(jobs);
        }
        let record = line.record.as_ref().context("the line has no record")?;
        let verdict = if record.stream == STREAM { self.run_payment(record)? } else { self.run_probe(record.id()?) };
        Ok(Reply { verdict, output: Value::Null })
    }

    fn is_in_outage(&self) -> bool {
        self.folder.join(OUTAGE_FILE).exists()
    }

    /// Works on a payment, and notes each step in the history.
    fn run_payment(&self, record: &InputRecord) -> Result<Verdict> {
        let id = record.id()?;
        let group = Group::deserialize(&record.group)?;
        let began = now();
        let run = Run { group, pool: self.pool, partition: record.partition, offset: record.offset, id };
        let note = |step| self.history.note(began, Event::Ran(run, step));
        note(RunStep::Start);
        let least_ticks = self.least_ticks(run);
        let mut ticks = 0;
        while ticks < least_ticks || self.must_linger(run) {
            std::thread::sleep(TICK);
            note(RunStep::Tick);
            ticks += 1;
        }
        let fails_once = record.attempt == 1 && id.is_multiple_of(RETRIED_PAYMENT_EVERY);
        if fails_once || self.is_in_outage() {
            note(RunStep::Retry);
            Ok(Verdict::Retry)
        } else {
            note(RunStep::Ack);
            Ok(Verdict::Ack)
        }
    }

    /// Returns how many ticks a payment takes if it does not linger.
    fn least_ticks(&self, run: Run) -> u64 {
        if self.is_slow {
            SLOW_WORKER_TICKS
        } else if run.group == Group::Ordered && run.id.is_multiple_of(SLOW_PAYMENT_EVERY) {
            run.id % 4
        } else {
            0
        }
    }

    /// Returns true if a payment must keep running for now.
    fn must_linger(&self, run: Run) -> bool {
        let can_linger = run.group == Group::Ordered && run.id.is_multiple_of(LINGERING_PAYMENT_EVERY);
        can_linger && self.folder.join(LINGER_FILE).exists()
    }

    /// Runs a batch of jobs, which fails with the verdict of its first failing job. Each job's output is its id.
    fn run_jobs(&self, jobs: &[InputRecord]) -> Result<Reply> {
        let ids = jobs.iter().map(InputRecord::id).collect::<Result<Vec<_>>>()?;
        let note = |event| self.history.note(now(), Event::Job(event));
        note(JobEvent::Started(self.pool, ids.clone()));
        let first_failure = jobs.iter().zip(&ids).find_map(|(job, id)| self.failure_of_job(job, *id));
        let verdict = first_failure.unwrap_or(Verdict::Ack);
        match (verdict, &ids[..]) {
            (Verdict::Ack, _) => note(JobEvent::Acked(ids.clone())),
            // The pool splits a larger batch that fails, so a job is really rejected only when it runs alone.
            (Verdict::Reject, [id]) => note(JobEvent::Rejected(*id)),
            _ => {}
        }
        Ok(Reply { verdict, output: ids.into() })
    }

    /// Returns the verdict with which a job fails, or `None` if it succeeds.
    fn failure_of_job(&self, job: &InputRecord, id: u64) -> Option<Verdict> {
        if self.is_in_outage() {
            return Some(Verdict::Retry);
        }
        let is_first_attempt = job.attempt == 1;
        if !job.redriven && id.is_multiple_of(REJECTED_JOB_EVERY) {
            Some(Verdict::Reject)
        } else if is_first_attempt && id.is_multiple_of(HELD_JOB_EVERY) {
            Some(Verdict::Hold)
        } else if is_first_attempt && id.is_multiple_of(RETRIED_JOB_EVERY) {
            Some(Verdict::Retry)
        } else {
            None
        }
    }

    /// Notes that a probe has started. Nearly all probes then fail, at every attempt.
    fn run_probe(&self, id: u64) -> Verdict {
        self.history.note(now(), Event::ProbeStarted(id));
        if id.is_multiple_of(GOOD_PROBE_EVERY) { Verdict::Ack } else { Verdict::Retry }
    }
}
