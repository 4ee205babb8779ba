//! Compares durable writes to the embedded log with writing and syncing the same batches to a plain file.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use weirgate_client::NewRecord;

use crate::report::{Aim, Report};
use crate::rig::{Race, Server, Sides, Timing};
use crate::{Engine, Options, load};

struct Case {
    batch_records: u64,
    batches: u64,
}

const CASES: [Case; 3] = [
    Case { batch_records: 1, batches: 5000 },
    Case { batch_records: 100, batches: 5000 },
    Case { batch_records: 5000, batches: 400 },
];
const MANY_WRITERS: usize = 16;
const ONE_WRITER: &str = "weirgate, one writer";
const PLAIN_FILE: &str = "a plain file";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = &Server::start(options, Engine::Embedded)?;
    for Case { batch_records, batches } in CASES {
        let batch = &Vec::from_iter(load::records(batch_records));
        let batches = options.scaled_count(batches);
        let many_writers = format!("weirgate, {MANY_WRITERS} writers");
        let mut race = Race::default();
        for (name, writers) in [(ONE_WRITER, 1), (many_writers.as_str(), MANY_WRITERS)] {
            race.enter(name, "synced", server.sides(), async move || produce(server, batch, batches, writers).await);
        }
        let record_bytes = load::key(0).len() + load::VALUE_BYTES;
        let plain_batch = vec![b'x'; batch_records as usize * record_bytes];
        let no_server = Sides { servers: Vec::new(), clients: vec![std::process::id()] };
        race.enter(PLAIN_FILE, "synced", no_server, async move || {
            write_plain_file(server.folder(), &plain_batch, batch_records, batches)
        });
        let scores = race.run(options).await?;
        report.add_race(&format!("Durable produce, in batches of {batch_records}"), "record", &scores);
        let percent = scores.ratio(ONE_WRITER, PLAIN_FILE).map(|ratio| ratio.times(100.0));
        let work = format!("durable produce, one writer, batches of {batch_records}: of a plain file");
        report.add_aim(&work, percent, "%", Aim::AtLeast(50.0));
    }
    Ok(())
}

/// Times writing `batch` again and again to a new stream, with up to `writers` calls in flight.
async fn produce(server: &Server, batch: &[NewRecord], batches: u64, writers: usize) -> Result<Timing> {
    let client = server.client()?;
    let stream = load::create_stream(&client, std::iter::empty()).await?;
    let started = Instant::now();
    let write = async |_| client.produce(&stream, batch.iter().cloned()).await.map(drop);
    futures::stream::iter(0..batches).map(write).buffer_unordered(writers).try_collect::<()>().await?;
    let timing = Timing::since(started, batches * batch.len() as u64);
    let shown = server.run_with("stream show", &stream)?;
    ensure!(shown[0]["partitions"][0]["end"] == timing.count, "some record is missing");
    server.run_with("stream delete --yes", &stream)?;
    Ok(timing)
}

/// Times writing and syncing `batch`, which stands for `batch_records` records, again and again to a new file.
fn write_plain_file(folder: &Path, batch: &[u8], batch_records: u64, batches: u64) -> Result<Timing> {
    let mut file = tempfile::tempfile_in(folder)?;
    let started = Instant::now();
    for _ in 0..batches {
        file.write_all(batch)?;
        file.sync_data()?;
    }
    Ok(Timing::since(started, batch_records * batches))
}
