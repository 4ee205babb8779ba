//! What one worker that is a thousand times slower adds to a job, in the same pool and in a pool of its own.

use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::{Aim, Report, Samples};
use crate::rig::Server;
use crate::unused_name;
use crate::{Engine, Options, load};

const RECORDS: u64 = 3000;
const KEYS: usize = 100;
const QUICK_SECONDS: f64 = 0.002;
const SLOW_SECONDS: f64 = 2.0;
/// Its arguments are the seconds that the first worker takes for a record, and that the others take.
const WORKER: &str = "import json, os, sys, time
seconds = float(sys.argv[1 if os.environ['WEIRGATE_WORKER'] == '1' else 2])
for line in sys.stdin:
    time.sleep(seconds)
    print(json.dumps({'ack': json.loads(line)['id']}), flush=True)";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (server, records) = (Server::start(options, Engine::Embedded)?, options.count(RECORDS));
    let stream = load::stream(&server.client()?, load::sized(records, KEYS, 100)).await?;
    let slow = SLOW_SECONDS / options.shrink as f64;
    let mut runs = Vec::new();
    for _ in 0..options.runs {
        let job = |pools: &[(usize, f64)]| time_job(&server, &stream, pools);
        runs.push([job(&[(3, QUICK_SECONDS)])?, job(&[(4, slow)])?, job(&[(1, slow), (3, QUICK_SECONDS)])?]);
    }
    let [without, one_pool, two_pools] = Samples::of_each(&runs);
    report.table(
        &format!(
            "{records} records of {KEYS} keys, on three workers that take {QUICK_SECONDS} s and one that takes {slow} s"
        ),
        &["the slow worker", "the job takes", "longer by, in slow records"],
    );
    report.row("is left out", [without.show(" s"), String::new()]);
    for (place, seconds) in [("is in the same pool", one_pool), ("has a pool of its own", two_pools)] {
        let added = seconds.less(&without).times(1.0 / slow);
        report.row(place, [seconds.show(" s"), added.show("")]);
        report.target(
            &format!("a slow worker {place}: its records that a job is longer by"),
            added,
            "",
            Aim::AtMost(3.0),
        );
    }
    Ok(())
}

/// Each pool is its number of workers, and the seconds that its first takes.
fn time_job(server: &Server, stream: &str, pools: &[(usize, f64)]) -> Result<f64> {
    let (group, started) = (unused_name(), Instant::now());
    let start = |(workers, first): &(usize, f64)| -> Result<Child> {
        let mut work =
            server.command(&format!("work {stream} --group {group} --workers {workers} --drain -- python3 -c"))?;
        Ok(work.args([WORKER, &first.to_string(), &QUICK_SECONDS.to_string()]).stderr(Stdio::null()).spawn()?)
    };
    for mut pool in pools.iter().map(start).collect::<Result<Vec<_>>>()? {
        ensure!(pool.wait()?.success(), "a drain failed");
    }
    Ok(started.elapsed().as_secs_f64())
}
