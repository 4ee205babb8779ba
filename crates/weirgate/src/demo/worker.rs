//! Runs the demo's worker: an ordinary long-lived worker, which also appends all that it does to a trace file.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

/// The worker pretends to work on each order for a random time in this range.
const WORK_TIME_MS: std::ops::Range<u64> = 20..60;

/// Reads records from standard input until it ends. Acks each order whose total is a number, and asks for a retry of
/// any other.
pub fn run(trace_path: &Path) -> anyhow::Result<()> {
    let mut trace = File::options().append(true).open(trace_path)?;
    for line in io::stdin().lock().lines() {
        let record: Value = serde_json::from_str(&line?)?;
        let order: Value = serde_json::from_str(record["value"].as_str().unwrap_or_default())?;
        append_event(&mut trace, "start", &order)?;
        std::thread::sleep(Duration::from_millis(fastrand::u64(WORK_TIME_MS)));
        let reply = if order["total"].is_number() {
            append_event(&mut trace, "done", &order)?;
            json!({"ack": record["id"]})
        } else {
            append_event(&mut trace, "failed", &order)?;
            json!({"retry": record["id"], "error": format!("the total {} is not a number", order["total"])})
        };
        writeln!(io::stdout(), "{reply}")?;
    }
    Ok(())
}

/// Appends one line to the trace. The line is a single write, so that the lines of different workers never mix.
fn append_event(trace: &mut File, event: &str, order: &Value) -> io::Result<()> {
    let line = format!("{event} {} {} {}\n", order["customer"], order["number"], std::process::id());
    trace.write_all(line.as_bytes())
}
