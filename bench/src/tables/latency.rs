//! How soon a write can be read from a table.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

use crate::load::{ORDER_COLUMNS, keyed_order};
use crate::report::{Report, number, percentiles};
use crate::rig::{Http, Server};
use crate::{Engine, Options};

/// So many records every 2 ms, for this many writes, is 50,000 a second for 30 s.
const WRITE: u64 = 100;
const WRITES: u64 = 15_000;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    report.table("From a write's ack to its row in an answer, at 50,000 records a second", &["", "median", "p99"]);
    for (name, is_lookup) in [("SQL, on an append table", false), ("a lookup, on an upsert table", true)] {
        let server = Server::start(options, Engine::Embedded)?;
        let (client, flags) = (server.client()?, if is_lookup { " --upsert" } else { "" });
        client.create_stream("s", 1).await?;
        server.json(&format!("table create t --stream s{flags} --columns"), ORDER_COLUMNS)?;
        server.json("sql", "SELECT 1")?;
        let (started, mut writes) = (tokio::time::Instant::now(), Vec::new());
        for write in 0..options.count(WRITES) {
            tokio::time::sleep_until(started + Duration::from_millis(2 * write)).await;
            let (client, address, id) = (client.clone(), server.address().to_owned(), write * WRITE);
            // Each is a task of its own, so that a stall delays no later write and is not hidden.
            writes.push(tokio::spawn(async move {
                let mut http = if write % 10 == 0 { Some(Http::connect(&address).await?) } else { None };
                client.produce("s", (id..id + WRITE).map(keyed_order)).await?;
                let (acked, Some(http)) = (Instant::now(), &mut http) else { return Ok(None) };
                let is_there = match is_lookup {
                    true => {
                        http.call(&format!("GET /v1/tables/t/rows/order-{id}"), "").await?.contains(&format!(":{id},"))
                    }
                    false => {
                        http.sql(json!({"sql": "SELECT id FROM t WHERE id = $1", "params": [id]})).await? == [[id]]
                    }
                };
                ensure!(is_there, "a row was missing");
                anyhow::Ok(Some(1e3 * acked.elapsed().as_secs_f64()))
            }));
        }
        let waits: Vec<_> =
            try_join_all(writes).await?.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        report.row(name, percentiles(waits, [50.0, 99.0]).map(|time| number(time) + " ms"));
    }
    Ok(())
}
