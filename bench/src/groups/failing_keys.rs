//! Measures what keys that always fail cost the healthy keys among them, and how much of the node's memory they take.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;
use weirgate_client::{Record, Verdict};

use crate::report::{Aim, Report, Samples, format_number};
use crate::rig::Server;
use crate::{Options, load, unused_name};

/// The stream has this many keys, with one record each.
const KEYS: u64 = 1_000_000;
const HANDLERS: usize = 256;
const HANDLER_TIME: Duration = Duration::from_millis(2);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
struct Case {
    /// The percentage of keys that always fail.
    failing_percent: u64,
    /// The delay that a failing handler asks for before the retry. Zero means the group's default backoff.
    retry_delay: Duration,
}

const CASES: [Case; 5] = [
    Case { failing_percent: 1, retry_delay: Duration::ZERO },
    Case { failing_percent: 50, retry_delay: Duration::ZERO },
    Case { failing_percent: 99, retry_delay: Duration::ZERO },
    Case { failing_percent: 50, retry_delay: HOUR },
    Case { failing_percent: 99, retry_delay: HOUR },
];

/// Counts the calls of the handler, up to the moment at which every record has been tried once.
#[derive(Clone, Copy, Default)]
struct HandlerCalls {
    healthy: u64,
    first_failures: u64,
    retries: u64,
}

impl HandlerCalls {
    fn first_tries(self) -> u64 {
        self.healthy + self.first_failures
    }

    /// Returns the percentage of calls that went to healthy records, leaving out the failing records' first tries.
    fn healthy_percent(self) -> f64 {
        100.0 * self.healthy as f64 / (self.healthy + self.retries) as f64
    }
}

/// The result of trying every record once.
struct Pass {
    first_tries_a_second: f64,
    calls: HandlerCalls,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        let keys = options.scaled_count(KEYS);
        let records = (0..keys as usize).map(|number| load::record(load::key(number)));
        let stream = load::create_stream(&server.client()?, records).await?;
        let name = server.name();
        report.start_table(
            &format!("{keys} keys, of which some always fail: {name}, {HANDLERS} handlers of {HANDLER_TIME:?}"),
            &["keys that fail", "first tries a second", "of the rate with none", "healthy records' share", "peak MiB"],
        );
        for case in CASES {
            run_case(options, report, &mut server, &stream, keys, case).await?;
        }
    }
    Ok(())
}

/// Alternates passes in which no key fails with passes of this case, and reports how they compare.
async fn run_case(
    options: &Options,
    report: &mut Report,
    server: &mut Server,
    stream: &str,
    keys: u64,
    case: Case,
) -> Result<()> {
    let mut baselines = Vec::new();
    let mut passes = Vec::new();
    let mut peak_mib = 0.0_f64;
    for _ in 0..options.runs {
        baselines.push(try_every_record(server, stream, keys, Case { failing_percent: 0, ..case }).await?);
        passes.push(try_every_record(server, stream, keys, case).await?);
        peak_mib = peak_mib.max(server.peak_mib()?);
    }
    let baseline_rate = Samples::of(&baselines, |pass| pass.first_tries_a_second);
    let rate = Samples::of(&passes, |pass| pass.first_tries_a_second);
    let percent_of_baseline = rate.divided_by(&baseline_rate).times(100.0);
    let healthy_share = Samples::of(&passes, |pass| pass.calls.healthy_percent());

    let delay = if case.retry_delay.is_zero() { "" } else { ", with a delay of an hour" };
    let name = format!("{}%{delay}", case.failing_percent);
    let cells = [rate.show(""), percent_of_baseline.show("%"), healthy_share.show("%"), format_number(peak_mib)];
    report.add_row(&name, cells);
    let work = format!("failing keys, {}, {name}", server.name());
    report.add_aim(&format!("{work}: healthy records' share"), healthy_share, "%", Aim::AtLeast(90.0));
    report.add_aim(&format!("{work}: peak memory"), Samples::from(peak_mib), " MiB", Aim::AtMost(256.0));
    Ok(())
}

/// Restarts the node, and works in a new group until each record has been tried once.
async fn try_every_record(server: &mut Server, stream: &str, keys: u64, case: Case) -> Result<Pass> {
    server.restart()?;
    let group = unused_name();
    let calls = Cell::new(HandlerCalls::default());
    let all_tried = Arc::new(Notify::new());
    let handler = async |record: Record| {
        let fails = fastrand::Rng::with_seed(record.offset()).u64(..100) < case.failing_percent;
        let mut counts = calls.get();
        if counts.first_tries() < keys {
            match (fails, record.attempt()) {
                (false, _) => counts.healthy += 1,
                (true, 1) => counts.first_failures += 1,
                (true, _) => counts.retries += 1,
            }
        }
        calls.set(counts);
        if counts.first_tries() == keys {
            all_tried.notify_one();
        }
        tokio::time::sleep(HANDLER_TIME).await;
        if fails { Verdict::retry_after(case.retry_delay, "this key fails for the benchmark") } else { Verdict::ack() }
    };
    let started = Instant::now();
    let stop = all_tried.clone();
    let working = server.client()?.group(stream, &group).from("start").until(async move { stop.notified().await });
    working.work(HANDLERS, handler).await?;
    let first_tries_a_second = keys as f64 / started.elapsed().as_secs_f64();
    server.run(&format!("group delete {stream} {group} --yes"))?;
    Ok(Pass { first_tries_a_second, calls: calls.get() })
}
