//! The demo's worker: an ordinary long-lived worker, which also writes down all that it sees.

use std::fs::File;
use std::io::{BufRead, Write};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

/// About how long an order takes.
const MILLIS: std::ops::Range<u64> = 20..60;

pub fn work(trace: &Path) -> anyhow::Result<()> {
    let mut trace = File::options().append(true).open(trace)?;
    for line in std::io::stdin().lock().lines() {
        let record: Value = serde_json::from_str(&line?)?;
        let order: Value = serde_json::from_str(record["value"].as_str().unwrap_or_default())?;
        // One write a line, so that workers' lines never mix.
        let mut note = |event| {
            trace.write_all(
                format!("{event} {} {} {}\n", order["customer"], order["number"], std::process::id()).as_bytes(),
            )
        };
        note("start")?;
        std::thread::sleep(Duration::from_millis(fastrand::u64(MILLIS)));
        let (event, reply) = match order["total"].is_number() {
            true => ("done", json!({"ack": record["id"]})),
            false => (
                "failed",
                json!({"retry": record["id"], "error": format!("the total {} is not a number", order["total"])}),
            ),
        };
        note(event)?;
        writeln!(std::io::stdout(), "{reply}")?;
    }
    Ok(())
}
