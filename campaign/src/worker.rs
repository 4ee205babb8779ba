//! The pools' worker. It notes all that it does in the history.

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::history::STREAM;
use crate::history::{Event, Group, History, Job, Run, Step, now};

/// While there is this file, some records go on and on. So faults meet work that outlasts a lease.
pub const LINGER_FILE: &str = "linger";
/// While there is this file, what the workers call is down, so every record fails.
pub const OUTAGE_FILE: &str = "outage";
pub const POOL_VARIABLE: &str = "CAMPAIGN_LIFE";
/// It has the number of a worker that is far slower than the others.
pub const SLOW_VARIABLE: &str = "CAMPAIGN_SLOW_WORKER";
pub const GREETING: &str = "a worker is here";
const TICK: Duration = Duration::from_millis(25);
const SLOW_TICKS: u64 = 12;

#[derive(Deserialize)]
struct Line {
    id: u64,
    /// Only jobs come in batches.
    records: Option<Vec<Given>>,
    #[serde(flatten)]
    record: Option<Given>,
}

#[derive(Deserialize)]
struct Given {
    stream: String,
    group: Value,
    attempt: u32,
    #[serde(default)]
    redriven: bool,
    partition: usize,
    offset: u64,
    value: String,
}

/// This is the value of a record of any stream.
#[derive(Deserialize)]
pub struct Payment {
    pub id: u64,
}

impl Given {
    fn id(&self) -> Result<u64> {
        Ok(serde_json::from_str::<Payment>(&self.value)?.id)
    }
}

struct Worker<'a> {
    folder: &'a Path,
    history: History,
    pool: u64,
    is_slow: bool,
}

pub fn run(folder: &Path) -> Result<()> {
    let is_slow = env::var_os(SLOW_VARIABLE) == env::var_os("WEIRGATE_WORKER");
    let worker = Worker { folder, history: History::open(folder)?, pool: env::var(POOL_VARIABLE)?.parse()?, is_slow };
    eprintln!("{GREETING}");
    for line in std::io::stdin().lines() {
        let Line { id, records, record } = serde_json::from_str(&line?)?;
        let (verdict, output) = match (records, record) {
            (Some(jobs), _) => worker.run_jobs(&jobs)?,
            (_, Some(payment)) if payment.stream == STREAM => (worker.run_payment(&payment)?, Value::Null),
            (_, probe) => (worker.run_probe(probe.context("the line has no record")?.id()?), Value::Null),
        };
        println!("{}", json!({verdict: id, "output": output}));
    }
    Ok(())
}

impl Worker<'_> {
    fn is_in_outage(&self) -> bool {
        self.folder.join(OUTAGE_FILE).exists()
    }

    fn run_payment(&self, given: &Given) -> Result<&'static str> {
        let (id, group, began) = (given.id()?, Group::deserialize(&given.group)?, now());
        let run = Run { group, pool: self.pool, partition: given.partition, offset: given.offset, id };
        let note = |step| self.history.note(began, Event::Ran(run, step));
        note(Step::Start);
        let ticks = match group {
            _ if self.is_slow => SLOW_TICKS,
            Group::Ordered if id.is_multiple_of(5) => id % 4,
            _ => 0,
        };
        let lingers = || group == Group::Ordered && id.is_multiple_of(61) && self.folder.join(LINGER_FILE).exists();
        for _ in (0..).take_while(|tick| *tick < ticks || lingers()) {
            std::thread::sleep(TICK);
            note(Step::Tick);
        }
        let fails = given.attempt == 1 && id.is_multiple_of(37) || self.is_in_outage();
        note(if fails { Step::Retry } else { Step::Ack });
        Ok(if fails { "retry" } else { "ack" })
    }

    /// A batch fails if any of its jobs does. Each job's output is its id.
    fn run_jobs(&self, jobs: &[Given]) -> Result<(&'static str, Value)> {
        let ids = jobs.iter().map(Given::id).collect::<Result<Vec<_>>>()?;
        let note = |job| self.history.note(now(), Event::Job(job));
        note(Job::Started(self.pool, ids.clone()));
        let failure = |(job, id): (&Given, &u64)| match job {
            _ if self.is_in_outage() => Some("retry"),
            Given { redriven: false, .. } if id.is_multiple_of(13) => Some("reject"),
            Given { attempt: 1, .. } if id.is_multiple_of(17) => Some("hold"),
            Given { attempt: 1, .. } if id.is_multiple_of(19) => Some("retry"),
            _ => None,
        };
        let verdict = jobs.iter().zip(&ids).find_map(failure).unwrap_or("ack");
        match (verdict, &ids[..]) {
            ("ack", _) => note(Job::Acked(ids.clone())),
            ("reject", [id]) => note(Job::Rejected(*id)),
            _ => {}
        }
        Ok((verdict, ids.into()))
    }

    /// Nearly all probes fail, and for good.
    fn run_probe(&self, id: u64) -> &'static str {
        self.history.note(now(), Event::ProbeStarted(id));
        if id.is_multiple_of(41) { "ack" } else { "retry" }
    }
}
