//! Measures how much time one worker that is a thousand times slower than the others adds to a job, both when it is in
//! the same pool as they are and when it has a pool of its own.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::{Aim, Report, Samples};
use crate::rig::Server;
use crate::{Engine, Options, load, unused_name};

const RECORDS: u64 = 3000;
const KEYS: usize = 100;
/// A quick worker takes this long for a record.
const QUICK_SECONDS: f64 = 0.002;
/// The slow worker takes this long for a record.
const SLOW_SECONDS: f64 = 2.0;
/// This script's two arguments are the seconds that a record takes in a pool's first worker, and in its other workers.
const WORKER: &str = "import json, os, sys, time
seconds = float(sys.argv[1 if os.environ['WEIRGATE_WORKER'] == '1' else 2])
for line in sys.stdin:
    time.sleep(seconds)
    print(json.dumps({'ack': json.loads(line)['id']}), flush=True)";

/// A pool of workers, all of which are quick except perhaps the first.
#[derive(Clone, Copy)]
struct Pool {
    workers: usize,
    first_worker_seconds: f64,
}

/// The seconds that the job took in one run, with each arrangement of the workers.
struct JobSeconds {
    without_slow_worker: f64,
    in_same_pool: f64,
    in_own_pool: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let records = options.scaled_count(RECORDS);
    let stream = load::create_stream(&server.client()?, load::sized_records(records, KEYS, load::VALUE_BYTES)).await?;
    let slow = SLOW_SECONDS / options.shrink as f64;
    let three_quick = Pool { workers: 3, first_worker_seconds: QUICK_SECONDS };
    let one_slow_and_three_quick = Pool { workers: 4, first_worker_seconds: slow };
    let one_slow = Pool { workers: 1, first_worker_seconds: slow };
    let mut runs = Vec::new();
    for _ in 0..options.runs {
        let without_slow_worker = time_job(&server, &stream, &[three_quick])?;
        let in_same_pool = time_job(&server, &stream, &[one_slow_and_three_quick])?;
        let in_own_pool = time_job(&server, &stream, &[one_slow, three_quick])?;
        runs.push(JobSeconds { without_slow_worker, in_same_pool, in_own_pool });
    }

    let title = format!(
        "{records} records of {KEYS} keys, on three workers that take {QUICK_SECONDS} s and one that takes {slow} s"
    );
    report.start_table(&title, &["the slow worker", "the job takes", "longer by, in slow records"]);
    let baseline = Samples::of(&runs, |run| run.without_slow_worker);
    report.add_row("is left out", [baseline.show(" s"), String::new()]);
    for (place, seconds) in [
        ("is in the same pool", Samples::of(&runs, |run| run.in_same_pool)),
        ("has a pool of its own", Samples::of(&runs, |run| run.in_own_pool)),
    ] {
        let added_in_slow_records = seconds.minus(&baseline).times(1.0 / slow);
        report.add_row(place, [seconds.show(" s"), added_in_slow_records.show("")]);
        let work = format!("a slow worker {place}: its records that a job is longer by");
        report.add_aim(&work, added_in_slow_records, "", Aim::AtMost(3.0));
    }
    Ok(())
}

/// Has these pools drain the stream together in a new group. Returns the seconds until the last of them has ended.
fn time_job(server: &Server, stream: &str, pools: &[Pool]) -> Result<f64> {
    let group = unused_name();
    let started = Instant::now();
    let mut processes = Vec::new();
    for Pool { workers, first_worker_seconds } in pools {
        let line = format!("work {stream} --group {group} --workers {workers} --drain -- python3 -c");
        let mut command = server.command(&line)?;
        command.arg(WORKER).arg(first_worker_seconds.to_string()).arg(QUICK_SECONDS.to_string());
        processes.push(command.stderr(Stdio::null()).spawn()?);
    }
    for mut process in processes {
        ensure!(process.wait()?.success(), "a drain failed");
    }
    Ok(started.elapsed().as_secs_f64())
}
