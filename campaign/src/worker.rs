//! The pools' worker. It notes all that it does in the history.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use crate::history::{Event, Group, History, Run, Step, now};

/// While there is this file, some records go on and on. So faults meet work that outlasts a lease.
pub const LINGER_FILE: &str = "linger";
pub const POOL_VARIABLE: &str = "CAMPAIGN_LIFE";
pub const GREETING: &str = "a worker is here";
const TICK: Duration = Duration::from_millis(25);

#[derive(Deserialize)]
struct Line {
    id: u64,
    group: Group,
    attempt: u32,
    partition: usize,
    offset: u64,
    value: String,
}

#[derive(Deserialize)]
pub struct Payment {
    pub id: u64,
}

pub fn run(folder: &Path) -> Result<()> {
    let (history, pool) = (History::open(folder)?, std::env::var(POOL_VARIABLE)?.parse()?);
    eprintln!("{GREETING}");
    for line in std::io::stdin().lines() {
        let Line { id: line_id, group, attempt, partition, offset, value } = serde_json::from_str(&line?)?;
        let (Payment { id }, began) = (serde_json::from_str(&value)?, now());
        let note = |step| history.note(began, Event::Ran(Run { group, pool, partition, offset, id }, step));
        note(Step::Start);
        let ticks = if group == Group::Ordered && id.is_multiple_of(5) { id % 4 } else { 0 };
        let lingers = || group == Group::Ordered && id.is_multiple_of(61) && folder.join(LINGER_FILE).exists();
        for _ in (0..).take_while(|tick| *tick < ticks || lingers()) {
            std::thread::sleep(TICK);
            note(Step::Tick);
        }
        let fails = attempt == 1 && id.is_multiple_of(37);
        note(if fails { Step::Retry } else { Step::Ack });
        println!(r#"{{"{}":{line_id}}}"#, if fails { "retry" } else { "ack" });
    }
    Ok(())
}
