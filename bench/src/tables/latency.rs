//! Measures how soon after its ack a write can be read from a table.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;
use weirgate_client::Client;

use super::lookup_finds_order;
use crate::load::{ORDER_COLUMNS, keyed_order};
use crate::report::{Report, format_number, percentiles};
use crate::rig::{Http, Server};
use crate::{Engine, Options};

// Together, these three make 50,000 records a second for 30 seconds.
const RECORDS_PER_WRITE: u64 = 100;
const WRITE_INTERVAL_MS: u64 = 2;
const WRITES: u64 = 15_000;
/// One write in this many is read back and timed.
const TIMED_WRITE_EVERY: u64 = 10;

/// How a row is read back, which also decides the kind of table.
#[derive(Clone, Copy)]
enum ReadMethod {
    /// A query reads the row from an append table.
    Sql,
    /// A lookup reads the row from an upsert table.
    Lookup,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = "From a write's ack to its row in an answer, at 50,000 records a second";
    report.start_table(title, &["", "median", "p99"]);
    for (name, method) in
        [("SQL, on an append table", ReadMethod::Sql), ("a lookup, on an upsert table", ReadMethod::Lookup)]
    {
        let waits_ms = measure(options, method).await?;
        report.add_row(name, percentiles(waits_ms, [50.0, 99.0]).map(|wait_ms| format_number(wait_ms) + " ms"));
    }
    Ok(())
}

/// Makes all the writes on a new node. Returns the milliseconds that each timed write took to be read back.
async fn measure(options: &Options, method: ReadMethod) -> Result<Vec<f64>> {
    let server = Server::start(options, Engine::Embedded)?;
    let client = server.client()?;
    let flags = match method {
        ReadMethod::Sql => "",
        ReadMethod::Lookup => " --upsert",
    };
    client.create_stream("s", 1).await?;
    server.run_with(&format!("table create t --stream s{flags} --columns"), ORDER_COLUMNS)?;
    server.run_with("sql", "SELECT 1")?;
    let started = tokio::time::Instant::now();
    let mut writes = Vec::new();
    for write in 0..options.scaled_count(WRITES) {
        tokio::time::sleep_until(started + Duration::from_millis(WRITE_INTERVAL_MS * write)).await;
        // Each write is a task of its own, so that a stall delays no later write, which would hide the stall.
        let task = write_and_read_back(client.clone(), server.address().to_owned(), write, method);
        writes.push(tokio::spawn(task));
    }
    try_join_all(writes).await?.into_iter().filter_map(Result::transpose).collect()
}

/// Makes the write with this number. If it is one of those that are timed, also reads its first row back, and returns
/// the milliseconds from the write's ack until then.
async fn write_and_read_back(client: Client, address: String, write: u64, method: ReadMethod) -> Result<Option<f64>> {
    let id = write * RECORDS_PER_WRITE;
    // The connection is made before the write, so that it is not part of the time.
    let http = if write.is_multiple_of(TIMED_WRITE_EVERY) { Some(Http::connect(&address).await?) } else { None };
    client.produce("s", (id..id + RECORDS_PER_WRITE).map(keyed_order)).await?;
    let acked = Instant::now();
    let Some(mut http) = http else { return Ok(None) };
    let has_row = match method {
        ReadMethod::Lookup => lookup_finds_order(&mut http, id).await?,
        ReadMethod::Sql => {
            let rows = http.sql(json!({"sql": "SELECT id FROM t WHERE id = $1", "params": [id]})).await?;
            rows == [[id]]
        }
    };
    ensure!(has_row, "a row was missing");
    Ok(Some(1e3 * acked.elapsed().as_secs_f64()))
}
