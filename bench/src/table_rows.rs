//! Single rows: how soon a write can be read, and how fast an upsert table finds keys.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::json;
use weirgate_client::NewRecord;

use crate::http::Http;
use crate::load::{self, ORDER_COLUMNS};
use crate::server::Server;
use crate::{Options, median, spread};

const KEYS: u64 = 10_000_000;
const CONNECTIONS: usize = 32;
/// So many records every 2 ms, for this many writes, is 50,000 a second for 30 s.
const WRITE: u64 = 100;
const WRITES: u64 = 15_000;

pub fn keyed_order(id: u64) -> NewRecord {
    NewRecord::new(load::order(id)).key(format!("order-{id}"))
}

pub async fn latency(options: &Options) -> Result<()> {
    println!(
        "\nFrom a write's ack to its row in an answer, at 50,000 records a second\n\n| | median | p99 |\n|---|--:|--:|"
    );
    for (name, is_lookup) in [("SQL, on an append table", false), ("a lookup, on an upsert table", true)] {
        let server = Server::start()?;
        let (client, flags) = (server.client()?, if is_lookup { " --upsert" } else { "" });
        client.create_stream("s", 1).await?;
        server.json(&format!("table create t --stream s{flags} --columns"), ORDER_COLUMNS)?;
        server.json("sql", "SELECT 1")?;
        let (started, mut writes) = (tokio::time::Instant::now(), Vec::new());
        for write in 0..WRITES / options.shrink {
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
        let [median, p99, _] = spread(waits);
        println!("| {name} | {median:.2} ms | {p99:.2} ms |");
    }
    Ok(())
}

pub async fn lookups(options: &Options) -> Result<()> {
    let (mut server, keys) = (Server::start()?, KEYS / options.shrink);
    load::fill(&server.client()?, "s", (0..keys).map(keyed_order)).await?;
    let catch_up = |server: &Server| server.json("get t order-0 --wait 10m", "");
    let started = Instant::now();
    server.json("table create t --stream s --upsert --columns", ORDER_COLUMNS)?;
    catch_up(&server)?;
    let (table, ingest) = (server.json("table seal t", "")?.remove(0), started.elapsed());
    ensure!(table["rows"] == keys, "some key is missing");
    let (mut plain, mut found) = (Vec::new(), Vec::new());
    for _ in 0..options.runs {
        plain.push(rate(&server, None).await?);
        found.push(rate(&server, Some(keys)).await?);
    }
    server.kill();
    let started = Instant::now();
    server.start_again().and_then(|()| catch_up(&server))?;
    let ratio = 100.0 * median(found.iter().zip(&plain).map(|(found, plain)| found / plain));
    println!("\nAn upsert table of {keys} keys, over {CONNECTIONS} HTTP connections\n\n| | |\n|---|--:|");
    println!(
        "| `/healthz` | {:.0} a second |\n| random lookups | {:.0} a second ({ratio:.0}%) |",
        median(plain),
        median(found)
    );
    println!("| the index | {:.0} bytes a key |", table["index_bytes"].as_f64().unwrap_or(f64::NAN) / keys as f64);
    println!("| ingest | {:.2} million a second |", 1e-6 * keys as f64 / ingest.as_secs_f64());
    println!("| from kill -9 to the next answer | {:.1} s |", started.elapsed().as_secs_f64());
    Ok(())
}

/// Of lookups among so many keys, or else of `/healthz`.
async fn rate(server: &Server, keys: Option<u64>) -> Result<f64> {
    let (started, time) = (Instant::now(), Duration::from_secs(4));
    let caller = async |_| {
        let (mut http, mut calls) = (Http::connect(server.address()).await?, 0);
        while started.elapsed() < time {
            let (path, expected) = match keys.map(|keys| fastrand::u64(..keys)) {
                Some(id) => (format!("GET /v1/tables/t/rows/order-{id}"), format!(r#"{{"row":{{"id":{id},"#)),
                None => ("GET /healthz".into(), "ok".into()),
            };
            ensure!(http.call(&path, "").await?.starts_with(&expected), "an answer was wrong");
            calls += 1;
        }
        Ok(calls)
    };
    Ok(try_join_all((0..CONNECTIONS).map(caller)).await?.into_iter().sum::<u32>() as f64
        / started.elapsed().as_secs_f64())
}
