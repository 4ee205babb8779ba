//! Durable writes to the embedded log, beside writing and syncing the same batches to a plain file.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use weirgate_client::NewRecord;

use crate::report::{Aim, Report};
use crate::rig::{Done, Race, Server};
use crate::{Engine, Options, load};

/// The records in a batch, and how many batches.
const LOADS: [(u64, u64); 3] = [(1, 5000), (100, 5000), (5000, 400)];
const WRITERS: usize = 16;
const ONE_WRITER: &str = "weirgate, one writer";
const PLAIN_FILE: &str = "a plain file";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = &Server::start(options, Engine::Embedded)?;
    for (size, batches) in LOADS {
        let (batch, batches) = (&Vec::from_iter(load::records(size)), options.count(batches));
        let (many_writers, mut race) = (format!("weirgate, {WRITERS} writers"), Race::default());
        for (name, writers) in [(ONE_WRITER, 1), (&many_writers, WRITERS)] {
            race.enter(name, "synced", server.sides(), async move || produce(server, batch, batches, writers).await);
        }
        let bytes = vec![b'x'; size as usize * (load::key(0).len() + 100)];
        race.enter(PLAIN_FILE, "synced", [Vec::new(), vec![std::process::id()]], async move || {
            let (mut file, started) = (tempfile::tempfile_in(server.folder())?, Instant::now());
            (0..batches).try_for_each(|_| file.write_all(&bytes).and_then(|()| file.sync_data()))?;
            Ok(Done::since(started, size * batches))
        });
        let scores = race.run(options).await?;
        report.race(&format!("Durable produce, in batches of {size}"), "record", &scores);
        let share = scores.ratio(ONE_WRITER, PLAIN_FILE).map(|ratio| ratio.times(100.0));
        let work = format!("durable produce, one writer, batches of {size}: of a plain file");
        report.target(&work, share, "%", Aim::AtLeast(50.0));
    }
    Ok(())
}

async fn produce(server: &Server, batch: &[NewRecord], batches: u64, writers: usize) -> Result<Done> {
    let client = server.client()?;
    let (stream, started) = (load::stream(&client, std::iter::empty()).await?, Instant::now());
    let write = async |_| client.produce(&stream, batch.iter().cloned()).await.map(drop);
    futures::stream::iter(0..batches).map(write).buffer_unordered(writers).try_collect::<()>().await?;
    let done = Done::since(started, batches * batch.len() as u64);
    ensure!(server.json("stream show", &stream)?[0]["partitions"][0]["end"] == done.count, "some record is missing");
    server.json("stream delete --yes", &stream)?;
    Ok(done)
}
