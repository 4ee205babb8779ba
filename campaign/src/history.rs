//! What was done and seen, one JSON line each. The campaign and all workers append to one file.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub const STREAM: &str = "payments";

pub const PARTITIONS: usize = 3;
pub const KEYS: u64 = 24;

/// On the machine's monotonic clock, which all processes share and no fault moves.
pub type Micros = u64;
/// The next offset of each partition.
pub type Positions = [u64; PARTITIONS];

pub fn now() -> Micros {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock");
    std::time::Duration::from(time).as_micros() as Micros
}

/// A few keys get many records, so that those wait behind each other.
pub fn key_of(id: u64) -> u64 {
    let mut random = fastrand::Rng::with_seed(id);
    random.u64(..KEYS).min(random.u64(..KEYS))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub began: Micros,
    pub ended: Micros,
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// Each record has an id of its own, and is sent once.
    Wrote(Range<u64>, Outcome),
    /// A partition, and its records as offsets and ids.
    Followed(usize, Vec<(u64, u64)>),
    /// The same, read again after the faults of its round. This is taken for the truth.
    Audited(usize, Vec<(u64, u64)>),
    /// All that was written before this began has been audited.
    AuditEnded,
    /// It began with the run's start.
    Ran(Run, Step),
    Floors(Group, Positions),
    /// A partition's cursor is about to be set to this.
    Setting(usize, u64),
    /// What a get of it gave, or a set, which then has its offset too.
    Cursor {
        partition: usize,
        set: Option<u64>,
        value: u64,
    },
    Answer(Answer),
    Job(Job),
    /// Records of keys that nothing else has were acknowledged, while nothing was at fault.
    Probed(Range<u64>),
    /// A worker has been given one of those.
    ProbeStarted(u64),
    Fault(String),
    /// This pool was frozen from the beginning to the end.
    Frozen(u64),
    /// A violation that needs no history to be seen.
    Broke(String),
}

/// Jobs are records of a second stream. Its group has batches and outputs, and an operator who steers it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// These were acknowledged. One call is made at a time.
    Queued(Range<u64>),
    /// A worker of this pool has been given these.
    Started(u64, Vec<u64>),
    Acked(Vec<u64>),
    Rejected(u64),
    /// The group was paused, and a seek had returned, from the beginning to the end.
    Stilled,
    /// These are in the stream of outputs.
    Outputs(Vec<u64>),
    /// The group said that it had nothing left, and the outputs were then read.
    Settled,
    /// A drain, of another group, ran this one.
    RanInDrain(u64),
    /// That drain said that it had finished.
    Drained,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Acknowledged(Positions),
    Refused(String),
    InDoubt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    Ordered,
    Unordered,
}

/// A record in a worker's hands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub group: Group,
    /// The life of a pool, which is one reader.
    pub pool: u64,
    pub partition: usize,
    pub offset: u64,
    pub id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Start,
    /// It is still at work.
    Tick,
    /// Noted before the reply is written.
    Ack,
    Retry,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub bound: Bound,
    /// These two are what it said of itself.
    pub staleness_ms: Option<u64>,
    pub mark: Positions,
    pub rows: Rows,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Bound {
    StalenessMs(u64),
    MaxLag(u64),
    After(Positions),
    Any,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rows {
    /// Of the append table: each partition's number of rows, and the sum of their ids.
    Totals([(u64, u64); PARTITIONS]),
    /// Of the upsert table: keys, each with the id of its row.
    Latest(Vec<(u64, Option<u64>)>),
}

pub struct History {
    path: PathBuf,
    file: File,
}

impl History {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("history.jsonl");
        Ok(Self { file: File::options().create(true).append(true).open(&path)?, path })
    }

    /// It ends now.
    pub fn note(&self, began: Micros, event: Event) {
        let line = serde_json::to_string(&Entry { began, ended: now(), event }).expect("plain fields") + "\n";
        (&self.file).write_all(line.as_bytes()).expect("the history can be written");
    }

    pub fn broke(&self, what: String) {
        self.note(now(), Event::Broke(what));
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// In the order of their ends. `from` is a byte.
    pub fn read(&self, from: u64) -> Result<Vec<Entry>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(from))?;
        // A worker that is killed can leave half a line, to which the next is then joined.
        let parse = |line: String| serde_json::from_str(&line[line.rfind(r#"{"began""#)?..]).ok();
        let mut entries: Vec<Entry> = BufReader::new(file).lines().map_while(Result::ok).filter_map(parse).collect();
        entries.sort_by_key(|entry| entry.ended);
        Ok(entries)
    }
}
