//! The history of a campaign: everything that was done and seen, as one line of JSON for each event.
//!
//! The campaign and all of its workers append to the same file, and `check` judges what they wrote.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The campaign's main stream. Its records are called payments.
pub const STREAM: &str = "payments";
/// The number of partitions in the main stream.
pub const PARTITIONS: usize = 3;
/// The number of different keys that payments and jobs have.
pub const KEYS: u64 = 24;

/// A time in microseconds on the machine's monotonic clock, which all processes share and no fault moves.
pub type Micros = u64;
/// A position in each partition of the main stream. A position is the next offset, not the last one passed.
pub type Positions = [u64; PARTITIONS];

pub fn now() -> Micros {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock");
    std::time::Duration::from(time).as_micros() as Micros
}

/// Returns the key of the payment or job with this id.
///
/// Taking the lower of two draws gives a few keys many records, so that those records wait behind each other.
pub fn key_of(id: u64) -> u64 {
    let mut random = fastrand::Rng::with_seed(id);
    let first = random.u64(..KEYS);
    let second = random.u64(..KEYS);
    first.min(second)
}

/// One line of the history: an event, with the times at which it began and ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub began: Micros,
    pub ended: Micros,
    pub event: Event,
}

/// Something that a client, a worker or the campaign itself did or saw.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// A client wrote the payments with these ids. Each record has an id of its own, and is sent only once.
    Wrote(Range<u64>, WriteOutcome),
    /// The subscription that follows the stream read these records, each an offset and an id, from this partition.
    Followed(usize, Vec<(u64, u64)>),
    /// An audit read these records, each an offset and an id, from this partition. An audit reads the stream again
    /// after a round's faults have ended, and the checker takes what it reads for the truth.
    Audited(usize, Vec<(u64, u64)>),
    /// An audit has ended. It has read everything that was written before this entry began.
    AuditEnded,
    /// A worker reached this step with a payment. The entries of all of a run's steps begin when the run started.
    Ran(Run, RunStep),
    /// A node reported these floors for the group.
    Floors(Group, Positions),
    /// A client is about to set the cursor of this partition to this offset.
    Setting(usize, u64),
    /// A call to get or set a partition's cursor returned `value`.
    Cursor {
        partition: usize,
        /// The offset that a set asked for, or `None` if the call was a get.
        set: Option<u64>,
        value: u64,
    },
    /// A query or a lookup was answered.
    Answer(Answer),
    Job(JobEvent),
    /// The probes with these ids were acknowledged, while no fault was active. In the campaign, a probe is a record
    /// whose key no other record has, so nothing should keep it from starting.
    Probed(Range<u64>),
    /// A worker was given the probe with this id.
    ProbeStarted(u64),
    /// The campaign injected a fault, or ended all faults. The text is for people, and the checker ignores it.
    Fault(String),
    /// This incarnation of a pool was frozen from the entry's beginning to its end.
    Frozen(u64),
    /// A promise was broken in a way that can be seen without the rest of the history, such as by a panic.
    Broke(String),
}

/// Something that happened to jobs, which are named by their ids.
///
/// Jobs are the records of a second stream. Their group uses batches and outputs, and a simulated operator pauses,
/// seeks and redrives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobEvent {
    /// The write of these jobs was acknowledged. Only one write of jobs is made at a time.
    Queued(Range<u64>),
    /// A worker of this incarnation of a pool was given these jobs.
    Started(u64, Vec<u64>),
    Acked(Vec<u64>),
    Rejected(u64),
    /// From the entry's beginning to its end, the group was paused and a seek had returned, so no job may start.
    Stilled,
    /// The outputs of these jobs were read from the stream of outputs.
    Outputs(Vec<u64>),
    /// The group said that it had no jobs left, and the outputs were then read.
    Settled,
    /// A drain of the jobs' second group ran this job.
    RanInDrain(u64),
    /// A drain of the jobs' second group said that it had finished.
    Drained,
}

/// What a client was told about its write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WriteOutcome {
    /// The records were written, and this is the write's mark.
    Acknowledged(Positions),
    /// The write failed with this error, which promises that no record was written.
    Refused(String),
    /// The write failed, but some or all of its records may have been written.
    InDoubt,
}

/// One of the two groups that read the main stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    Ordered,
    Unordered,
}

/// A payment that a worker has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub group: Group,
    /// The incarnation of the worker's pool. Each incarnation of a pool is one reader of the group.
    pub pool: u64,
    pub partition: usize,
    pub offset: u64,
    pub id: u64,
}

/// How far a worker is with a payment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStep {
    Start,
    /// The worker is still working on the record.
    Tick,
    /// The worker is about to ack the record. It notes this step before it writes its reply.
    Ack,
    /// The worker is about to ask for a retry.
    Retry,
}

/// The answer to a query or a lookup, with the bound that its caller asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub bound: Bound,
    /// The staleness that the answer claimed for itself, if it claimed any.
    pub staleness_ms: Option<u64>,
    /// The positions up to which the answer claimed to have every record.
    pub mark: Positions,
    pub rows: Rows,
}

/// How fresh a caller asked its answer to be.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Bound {
    StalenessMs(u64),
    MaxLag(u64),
    After(Positions),
    Any,
}

/// The contents of an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rows {
    /// An answer from the append table has each partition's number of rows, and the sum of their ids.
    Totals([(u64, u64); PARTITIONS]),
    /// An answer from the upsert table has keys, each with the id in its row, or with `None` if it has no row.
    Latest(Vec<(u64, Option<u64>)>),
}

/// The history's file, open for appending.
pub struct History {
    path: PathBuf,
    file: File,
}

impl History {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("history.jsonl");
        let file = File::options().create(true).append(true).open(&path)?;
        Ok(Self { path, file })
    }

    /// Appends an event that began at `began` and ends now.
    pub fn note(&self, began: Micros, event: Event) {
        let entry = Entry { began, ended: now(), event };
        let line = serde_json::to_string(&entry).expect("plain fields") + "\n";
        (&self.file).write_all(line.as_bytes()).expect("the history can be written");
    }

    /// Appends an [`Event::Broke`], which the checker always reports as a violation.
    pub fn note_failure(&self, description: String) {
        self.note(now(), Event::Broke(description));
    }

    pub fn size_bytes(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Reads the entries from this byte of the file onwards, and returns them sorted by when they ended.
    pub fn read(&self, from_byte: u64) -> Result<Vec<Entry>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(from_byte))?;
        let lines = BufReader::new(file).lines().map_while(Result::ok);
        let mut entries: Vec<Entry> = lines.filter_map(|line| parse_line(&line)).collect();
        entries.sort_by_key(|entry| entry.ended);
        Ok(entries)
    }
}

/// Parses the last entry that starts on a line, or returns `None` if that entry is incomplete.
///
/// A worker that is killed can leave half an entry, and the next entry is then appended to the same line.
fn parse_line(line: &str) -> Option<Entry> {
    let start = line.rfind(r#"{"began""#)?;
    serde_json::from_str(&line[start..]).ok()
}
