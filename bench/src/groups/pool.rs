//! Measures the overhead of the worker pool. One worker that only acks runs in a pool, and is compared with the same
//! worker when the same lines are piped straight through it.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::{Report, Samples};
use crate::rig::Server;
use crate::{Engine, Options, load};

const RECORDS: u64 = 300_000;
const PYTHON_WORKER: &str =
    "import json, sys\nfor line in sys.stdin: print(json.dumps({'ack': json.loads(line)['id']}), flush=True)";

struct Worker {
    name: &'static str,
    command_line: &'static [&'static str],
}

const WORKERS: [Worker; 2] = [
    Worker { name: "Python", command_line: &["python3", "-c", PYTHON_WORKER] },
    Worker { name: "jq", command_line: &["jq", "-c", "--unbuffered", "{ack: .id}"] },
];

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let records = options.scaled_count(RECORDS);
    server.client()?.produce("s", load::records(records)).await?;
    let lines = server.folder().join("lines");
    write_worker_lines(&server, &lines)?;

    let columns = ["worker", "piped straight through", "in the pool", "of the pipe"];
    report.start_table("One worker that only acks, with --window 64", &columns);
    for Worker { name, command_line } in WORKERS {
        let mut piped_rates = Vec::new();
        let mut pooled_rates = Vec::new();
        for run in 0..options.runs {
            let mut piped = Command::new("sh");
            piped.args(["-c", r#"cat | "$@" | wc -l"#, "-"]).args(command_line).stdin(File::open(&lines)?);
            let work = format!("work s --group {name}{run} --workers 1 --window 64 --drain --format json --");
            let mut pooled = server.command(&work)?;
            pooled.args(command_line);
            piped_rates.push(measure_rate(&mut piped, records)?);
            pooled_rates.push(measure_rate(&mut pooled, records)?);
        }
        let piped = Samples::from_iter(piped_rates);
        let pooled = Samples::from_iter(pooled_rates);
        let percent = pooled.divided_by(&piped).times(100.0);
        report.add_row(name, [piped.show(" a second"), pooled.show(" a second"), percent.show("%")]);
    }
    Ok(())
}

/// Writes the records of the stream `s` to a file, as lines like those that a pool gives its worker.
fn write_worker_lines(server: &Server, path: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let printed = server.command("consume s --drain --format json")?.output()?.stdout;
    for (id, record) in str::from_utf8(&printed)?.lines().enumerate() {
        let after_opening_brace = &record[1..];
        writeln!(file, r#"{{"id":{id},"attempt":1,"group":"g",{after_opening_brace}"#)?;
    }
    file.flush()?;
    Ok(())
}

/// Runs a command that handles `records`, and returns how many it handled in a second.
/// Fails unless the first number that the command prints is `records`.
fn measure_rate(command: &mut Command, records: u64) -> Result<f64> {
    let started = Instant::now();
    let output = command.stderr(Stdio::piped()).output()?;
    let count = str::from_utf8(&output.stdout)?.split(|c: char| !c.is_ascii_digit()).find_map(|word| word.parse().ok());
    ensure!(output.status.success() && count == Some(records), "{command:?} gave {output:?}");
    Ok(records as f64 / started.elapsed().as_secs_f64())
}
