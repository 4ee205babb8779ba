//! What keys that keep failing cost the healthy ones among them, and the node's memory.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;
use weirgate_client::{Record, Verdict};

use crate::report::{Aim, Report, Samples, number};
use crate::rig::Server;
use crate::unused_name;
use crate::{Options, load};

/// Each has one record.
const KEYS: u64 = 1_000_000;
const HANDLERS: usize = 256;
const WORK: Duration = Duration::from_millis(2);
const HOUR: Duration = Duration::from_secs(3600);
/// The percentage of keys that fail, and the delay that they ask for. A zero delay is the default backoff.
const CASES: [(u64, Duration); 5] =
    [(1, Duration::ZERO), (50, Duration::ZERO), (99, Duration::ZERO), (50, HOUR), (99, HOUR)];

/// These count the runs until every record has been tried once.
#[derive(Clone, Copy, Default)]
struct Runs {
    healthy: u64,
    first_failures: u64,
    retries: u64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let (mut server, keys) = (Server::start(options, engine)?, options.count(KEYS));
        let records = (0..keys as usize).map(|number| load::record(load::key(number)));
        let (stream, name) = (load::stream(&server.client()?, records).await?, server.name());
        report.table(
            &format!("{keys} keys, of which some always fail: {name}, {HANDLERS} handlers of {WORK:?}"),
            &["keys that fail", "first tries a second", "of the rate with none", "healthy records' share", "peak MiB"],
        );
        for (percent, delay) in CASES {
            let (mut samples, mut peak) = (Vec::new(), 0.0_f64);
            for _ in 0..options.runs {
                let (none_rate, _) = try_all(&mut server, &stream, keys, (0, delay)).await?;
                let (rate, runs) = try_all(&mut server, &stream, keys, (percent, delay)).await?;
                // Of the runs that the failing records' first tries leave.
                samples.push([none_rate, rate, 100.0 * runs.healthy as f64 / (runs.healthy + runs.retries) as f64]);
                peak = peak.max(server.peak_mib()?);
            }
            let [none_rate, rate, share] = Samples::of_each(&samples);
            let case = format!("{percent}%{}", if delay.is_zero() { "" } else { ", with a delay of an hour" });
            let cells = [rate.show(""), rate.over(&none_rate).times(100.0).show("%"), share.show("%"), number(peak)];
            report.row(&case, cells);
            report.target(
                &format!("failing keys, {name}, {case}: healthy records' share"),
                share,
                "%",
                Aim::AtLeast(90.0),
            );
            report.target(
                &format!("failing keys, {name}, {case}: peak memory"),
                Samples::from(peak),
                " MiB",
                Aim::AtMost(256.0),
            );
        }
    }
    Ok(())
}

/// Works in a new group, on a new process, until each record has been tried. Gives the first tries a second.
async fn try_all(
    server: &mut Server,
    stream: &str,
    keys: u64,
    (percent, delay): (u64, Duration),
) -> Result<(f64, Runs)> {
    server.restart()?;
    let (group, runs, all_tried) = (unused_name(), Cell::new(Runs::default()), Arc::new(Notify::new()));
    let handler = async |record: Record| {
        let fails = fastrand::Rng::with_seed(record.offset()).u64(..100) < percent;
        let mut counts = runs.get();
        match (fails, record.attempt()) {
            _ if counts.healthy + counts.first_failures == keys => {}
            (false, _) => counts.healthy += 1,
            (true, 1) => counts.first_failures += 1,
            (true, _) => counts.retries += 1,
        }
        runs.set(counts);
        if counts.healthy + counts.first_failures == keys {
            all_tried.notify_one();
        }
        tokio::time::sleep(WORK).await;
        if fails { Verdict::retry_after(delay, "this key fails for the benchmark") } else { Verdict::ack() }
    };
    let (started, end) = (Instant::now(), all_tried.clone());
    let working = server.client()?.group(stream, &group).from("start").until(async move { end.notified().await });
    working.work(HANDLERS, handler).await?;
    let rate = keys as f64 / started.elapsed().as_secs_f64();
    server.json(&format!("group delete {stream} {group} --yes"), "")?;
    Ok((rate, runs.get()))
}
