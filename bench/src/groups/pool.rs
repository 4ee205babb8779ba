//! One worker that does nothing, in a pool, beside the same lines piped straight through it.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::{Report, Samples};
use crate::rig::Server;
use crate::{Engine, Options, load};

const RECORDS: u64 = 300_000;
const PYTHON: &str =
    "import json, sys\nfor line in sys.stdin: print(json.dumps({'ack': json.loads(line)['id']}), flush=True)";
const WORKERS: [(&str, &[&str]); 2] =
    [("Python", &["python3", "-c", PYTHON]), ("jq", &["jq", "-c", "--unbuffered", "{ack: .id}"])];

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (server, records) = (Server::start(options, Engine::Embedded)?, options.count(RECORDS));
    server.client()?.produce("s", load::records(records)).await?;
    let lines = server.folder().join("lines");
    let mut file = BufWriter::new(File::create(&lines)?);
    let printed = server.command("consume s --drain --format json")?.output()?.stdout;
    for (id, record) in str::from_utf8(&printed)?.lines().enumerate() {
        writeln!(file, r#"{{"id":{id},"attempt":1,"group":"g",{}"#, &record[1..])?;
    }
    file.flush()?;

    let columns = ["worker", "piped straight through", "in the pool", "of the pipe"];
    report.table("One worker that only acks, with --window 64", &columns);
    for (name, worker) in WORKERS {
        let mut runs = Vec::new();
        for run in 0..options.runs {
            let mut piped = Command::new("sh");
            piped.args(["-c", r#"cat | "$@" | wc -l"#, "-"]).args(worker).stdin(File::open(&lines)?);
            let mut pooled = server
                .command(&format!("work s --group {name}{run} --workers 1 --window 64 --drain --format json --"))?;
            runs.push([rate(&mut piped, records)?, rate(pooled.args(worker), records)?]);
        }
        let [piped, pooled] = Samples::of_each(&runs);
        report
            .row(name, [piped.show(" a second"), pooled.show(" a second"), pooled.over(&piped).times(100.0).show("%")]);
    }
    Ok(())
}

/// The first number that `command` prints must be `records`.
fn rate(command: &mut Command, records: u64) -> Result<f64> {
    let (started, output) = (Instant::now(), command.stderr(Stdio::piped()).output()?);
    let count = str::from_utf8(&output.stdout)?.split(|c: char| !c.is_ascii_digit()).find_map(|word| word.parse().ok());
    ensure!(output.status.success() && count == Some(records), "{command:?} gave {output:?}");
    Ok(records as f64 / started.elapsed().as_secs_f64())
}
