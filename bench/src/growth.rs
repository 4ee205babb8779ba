//! The main paths at their usual size and at ten times that, each on a node that has just started.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use weirgate_client::NewRecord;

use crate::groups::CONCURRENCY;
use crate::report::{Report, number};
use crate::rig::Server;
use crate::rig::process::flush_disks;
use crate::unused_name;
use crate::{Engine, Options, cursors, load, tables};

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Produce,
    Groups,
    Cursors,
    Table,
    Upsert,
}

#[derive(Clone, Copy)]
struct Size {
    records: u64,
    keys: u64,
    partitions: u64,
    groups: u64,
    readers: u64,
}

const USUAL: Size = Size { records: 1_000_000, keys: 10_000, partitions: 1, groups: 1, readers: 1 };
const SPREAD: Size = Size { partitions: 100, ..USUAL };

/// So that both sizes seal many. Until its first segments are full, a table's memory does grow.
const SEGMENTS: &str = " --segment-rows 100000";

/// A name, how much the work grows, and what to multiply. If the work stays the same, that is multiplied by ten.
type Axis = (&'static str, u64, fn(&mut Size) -> &mut u64);
const RECORDS: Axis = ("records", 10, |size| &mut size.records);
const KEYS: Axis = ("keys", 1, |size| &mut size.keys);
const PARTITIONS: Axis = ("partitions", 1, |size| &mut size.partitions);

const CASES: [(&str, Path, Axis, Size); 13] = [
    ("produce", Path::Produce, RECORDS, USUAL),
    ("produce", Path::Produce, PARTITIONS, SPREAD),
    ("a group", Path::Groups, RECORDS, USUAL),
    ("a group", Path::Groups, KEYS, USUAL),
    ("a group", Path::Groups, PARTITIONS, SPREAD),
    ("a group", Path::Groups, ("readers", 1, |size| &mut size.readers), Size { readers: 10, partitions: 10, ..USUAL }),
    ("a stream", Path::Groups, ("groups", 10, |size| &mut size.groups), Size { groups: 10, records: 100_000, ..USUAL }),
    ("a partition", Path::Cursors, ("cursors", 10, |size| &mut size.records), Size { records: 30_000, ..USUAL }),
    ("a table", Path::Table, RECORDS, USUAL),
    ("a table", Path::Table, PARTITIONS, SPREAD),
    ("an upsert table", Path::Upsert, RECORDS, USUAL),
    // A million records do not fill the budget for segments that wait to be sealed. These do.
    ("an upsert table", Path::Upsert, ("records", 3, RECORDS.2), Size { records: 8_000_000, ..USUAL }),
    ("an upsert table", Path::Upsert, KEYS, Size { keys: 100_000, ..USUAL }),
];

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let title = format!("Growth, {}", if engine == Engine::Kafka { "on Kafka" } else { "embedded" });
        report.table(&title, &["", "work grows", "time grows", "seconds", "node CPU a record, µs", "peak MiB"]);
        for (name, path, (axis, work_grows, grown), mut size) in CASES {
            let name = format!("{name}: {} {axis}", grown(&mut size));
            if !name.contains(&options.only) {
                continue;
            }
            size.records = options.count(size.records);
            size.partitions = options.count(size.partitions);
            let usual = measure(Server::start(options, engine)?, path, size).await?;
            *grown(&mut size) *= if work_grows == 1 { 10 } else { work_grows };
            let larger = measure(Server::start(options, engine)?, path, size).await?;
            let [seconds, cpu, memory] = [0, 1, 2].map(|at| format!("{} → {}", number(usual[at]), number(larger[at])));
            report.row(&name, [work_grows.to_string(), number(larger[0] / usual[0]), seconds, cpu, memory]);
            if engine == Engine::Kafka {
                options.broker()?.delete_topics().await?;
            }
        }
    }
    Ok(())
}

/// Gives the seconds, the node's microseconds for each record, and its peak memory.
async fn measure(mut server: Server, path: Path, size: Size) -> Result<[f64; 3]> {
    let (stream, Size { records, keys, groups, .. }) = (&unused_name(), size);
    let client = server.client()?;
    client.create_stream(stream, size.partitions as u32).await?;
    let order = |id| NewRecord::new(load::order(id)).key(load::key((id % keys) as usize));
    let fill = async || match path {
        Path::Table | Path::Upsert => client.produce(stream, (0..records).map(order)).await,
        _ => client.produce(stream, load::sized(records, keys as usize, 100)).await,
    };
    if path != Path::Produce {
        fill().await?;
        server.restart()?;
    }
    flush_disks()?;
    let (started, cpu) = (Instant::now(), server.cpu_seconds()?);
    match path {
        Path::Produce => ensure!(fill().await?.records == records, "some record is missing"),
        Path::Groups => work(&server, stream, size).await?,
        Path::Cursors => cursors::set_many(&client, stream, records, 1).await?,
        Path::Table => _ = tables::ingest(&server, stream, SEGMENTS, [records; 2])?,
        Path::Upsert => {
            _ = tables::ingest(&server, stream, &format!("{SEGMENTS} --upsert"), [records, keys.min(records)])?
        }
    }
    let cpu = 1e6 * (server.cpu_seconds()? - cpu) / (records * groups) as f64;
    Ok([started.elapsed().as_secs_f64(), cpu, server.peak_mib()?])
}

async fn work(server: &Server, stream: &str, Size { records, groups, readers, .. }: Size) -> Result<()> {
    let done = Cell::new(0);
    let read = async |reader| {
        let group = server.client()?.group(stream, &format!("g{}", reader % groups)).from("start");
        anyhow::Ok(group.drain(CONCURRENCY, async |_| done.set(done.get() + 1)).await?)
    };
    try_join_all((0..groups * readers).map(read)).await?;
    ensure!(done.get() == groups * records, "{} of {} records ran", done.get(), groups * records);
    Ok(())
}
