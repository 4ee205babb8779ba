//! Measures how time and memory grow with the size of the work.
//!
//! Each workload runs at its usual size, and again with one dimension multiplied, mostly by ten. Every run is on a node
//! that has just started.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use weirgate_client::{Client, NewRecord};

use crate::groups::CONCURRENCY;
use crate::report::{Report, format_number};
use crate::rig::Server;
use crate::rig::process::flush_disks;
use crate::{Engine, Options, cursors, load, tables, unused_name};

/// Tables get small segments, so that both sizes seal many. A table's memory grows until its first segments are full.
const SEGMENT_FLAGS: &str = " --segment-rows 100000";

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Produce,
    Groups,
    Cursors,
    Table,
    Upsert,
}

#[derive(Clone, Copy)]
struct Size {
    /// The number of records. The cursors' workload also sets this many cursors.
    records: u64,
    keys: u64,
    partitions: u64,
    groups: u64,
    /// The number of readers in each group.
    readers: u64,
}

const USUAL: Size = Size { records: 1_000_000, keys: 10_000, partitions: 1, groups: 1, readers: 1 };
const MANY_PARTITIONS: Size = Size { partitions: 100, ..USUAL };

/// The part of a [`Size`] that a case multiplies.
#[derive(Clone, Copy)]
enum Dimension {
    Records,
    Keys,
    Partitions,
    Readers,
    Groups,
    Cursors,
}

impl Dimension {
    fn name(self) -> &'static str {
        match self {
            Self::Records => "records",
            Self::Keys => "keys",
            Self::Partitions => "partitions",
            Self::Readers => "readers",
            Self::Groups => "groups",
            Self::Cursors => "cursors",
        }
    }

    /// Returns true if more of this means more work, and false if it only divides the same work differently.
    fn adds_work(self) -> bool {
        matches!(self, Self::Records | Self::Groups | Self::Cursors)
    }

    fn field_of(self, size: &mut Size) -> &mut u64 {
        match self {
            Self::Records | Self::Cursors => &mut size.records,
            Self::Keys => &mut size.keys,
            Self::Partitions => &mut size.partitions,
            Self::Readers => &mut size.readers,
            Self::Groups => &mut size.groups,
        }
    }
}

/// One row of the report: a workload that runs at `size`, and again with `dimension` multiplied by `factor`.
struct Case {
    name: &'static str,
    workload: Workload,
    dimension: Dimension,
    factor: u64,
    size: Size,
}

const fn tenfold(name: &'static str, workload: Workload, dimension: Dimension, size: Size) -> Case {
    Case { name, workload, dimension, factor: 10, size }
}

const CASES: [Case; 13] = [
    tenfold("produce", Workload::Produce, Dimension::Records, USUAL),
    tenfold("produce", Workload::Produce, Dimension::Partitions, MANY_PARTITIONS),
    tenfold("a group", Workload::Groups, Dimension::Records, USUAL),
    tenfold("a group", Workload::Groups, Dimension::Keys, USUAL),
    tenfold("a group", Workload::Groups, Dimension::Partitions, MANY_PARTITIONS),
    tenfold("a group", Workload::Groups, Dimension::Readers, Size { readers: 10, partitions: 10, ..USUAL }),
    tenfold("a stream", Workload::Groups, Dimension::Groups, Size { groups: 10, records: 100_000, ..USUAL }),
    tenfold("a partition", Workload::Cursors, Dimension::Cursors, Size { records: 30_000, ..USUAL }),
    tenfold("a table", Workload::Table, Dimension::Records, USUAL),
    tenfold("a table", Workload::Table, Dimension::Partitions, MANY_PARTITIONS),
    tenfold("an upsert table", Workload::Upsert, Dimension::Records, USUAL),
    // A million records do not fill the memory budget for segments that wait to be sealed, but eight million do.
    Case {
        name: "an upsert table",
        workload: Workload::Upsert,
        dimension: Dimension::Records,
        factor: 3,
        size: Size { records: 8_000_000, ..USUAL },
    },
    tenfold("an upsert table", Workload::Upsert, Dimension::Keys, Size { keys: 100_000, ..USUAL }),
];

/// What one run of a workload cost.
struct Cost {
    seconds: f64,
    /// The node's CPU time for each record of each group.
    cpu_micros_each: f64,
    peak_mib: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let title = format!("Growth, {}", if engine == Engine::Kafka { "on Kafka" } else { "embedded" });
        report.start_table(&title, &["", "work grows", "time grows", "seconds", "node CPU a record, µs", "peak MiB"]);
        for case in CASES {
            run_case(options, report, engine, case).await?;
        }
    }
    Ok(())
}

/// Runs a case at both of its sizes and adds its row, unless `--only` leaves it out.
async fn run_case(options: &Options, report: &mut Report, engine: Engine, case: Case) -> Result<()> {
    let Case { name, workload, dimension, factor, mut size } = case;
    let name = format!("{name}: {} {}", dimension.field_of(&mut size), dimension.name());
    if !name.contains(&options.only) {
        return Ok(());
    }
    size.records = options.scaled_count(size.records);
    size.partitions = options.scaled_count(size.partitions);
    let usual = measure(Server::start(options, engine)?, workload, size).await?;
    *dimension.field_of(&mut size) *= factor;
    let larger = measure(Server::start(options, engine)?, workload, size).await?;

    let work_factor = if dimension.adds_work() { factor } else { 1 };
    let change = |from: f64, to: f64| format!("{} → {}", format_number(from), format_number(to));
    let cells = [
        work_factor.to_string(),
        format_number(larger.seconds / usual.seconds),
        change(usual.seconds, larger.seconds),
        change(usual.cpu_micros_each, larger.cpu_micros_each),
        change(usual.peak_mib, larger.peak_mib),
    ];
    report.add_row(&name, cells);
    if engine == Engine::Kafka {
        options.broker()?.delete_topics().await?;
    }
    Ok(())
}

/// Runs a workload once, on a new stream. Writing the records counts only if writing is the workload.
async fn measure(mut server: Server, workload: Workload, size: Size) -> Result<Cost> {
    let stream = &unused_name();
    let Size { records, keys, groups, .. } = size;
    let client = server.client()?;
    client.create_stream(stream, size.partitions as u32).await?;
    if workload != Workload::Produce {
        fill_stream(&client, stream, workload, size).await?;
        server.restart()?;
    }
    flush_disks()?;
    let started = Instant::now();
    let cpu_before = server.cpu_seconds()?;
    match workload {
        Workload::Produce => {
            let written = fill_stream(&client, stream, workload, size).await?;
            ensure!(written == records, "some record is missing");
        }
        Workload::Groups => drain_groups(&server, stream, size).await?,
        Workload::Cursors => cursors::set_many(&client, stream, records, 1).await?,
        Workload::Table => {
            tables::ingest(&server, stream, SEGMENT_FLAGS, records, records)?;
        }
        Workload::Upsert => {
            tables::ingest(&server, stream, &format!("{SEGMENT_FLAGS} --upsert"), records, keys.min(records))?;
        }
    }
    let cpu_micros_each = 1e6 * (server.cpu_seconds()? - cpu_before) / (records * groups) as f64;
    let seconds = started.elapsed().as_secs_f64();
    Ok(Cost { seconds, cpu_micros_each, peak_mib: server.peak_mib()? })
}

/// Writes the workload's records, which are orders for a table and filler otherwise. Returns how many were written.
async fn fill_stream(client: &Client, stream: &str, workload: Workload, size: Size) -> Result<u64> {
    let Size { records, keys, .. } = size;
    let produced = if matches!(workload, Workload::Table | Workload::Upsert) {
        let order = |id| NewRecord::new(load::order(id)).key(load::key((id % keys) as usize));
        client.produce(stream, (0..records).map(order)).await?
    } else {
        client.produce(stream, load::sized_records(records, keys as usize, load::VALUE_BYTES)).await?
    };
    Ok(produced.records)
}

/// Drains the stream in all groups at once, each reader on a connection of its own, and checks how many records ran.
async fn drain_groups(server: &Server, stream: &str, size: Size) -> Result<()> {
    let Size { records, groups, readers, .. } = size;
    let handled = Cell::new(0);
    let read = async |reader| {
        let group = server.client()?.group(stream, &format!("g{}", reader % groups)).from("start");
        anyhow::Ok(group.drain(CONCURRENCY, async |_| handled.set(handled.get() + 1)).await?)
    };
    try_join_all((0..groups * readers).map(read)).await?;
    ensure!(handled.get() == groups * records, "{} of {} records ran", handled.get(), groups * records);
    Ok(())
}
