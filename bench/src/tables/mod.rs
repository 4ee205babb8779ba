//! Tables, beside DuckDB and Kafka Streams.

pub mod latency;
pub mod lookups;
pub mod replicas;
pub mod scans;

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::load::ORDER_COLUMNS;
use crate::rig::{Done, Server};

/// Makes the table `orders`, in place of any that there is, and waits until its `records` are `rows` in stored segments.
pub fn ingest(server: &Server, stream: &str, flags: &str, [records, rows]: [u64; 2]) -> Result<Done> {
    if server.json("table list", "")?.iter().any(|table| table["table"] == "orders") {
        server.json("table delete orders --yes", "")?;
    }
    let started = Instant::now();
    server.json(&format!("table create orders --stream {stream} --from start{flags} --columns"), ORDER_COLUMNS)?;
    server.json("sql --wait 10m", "SELECT 1 FROM orders LIMIT 0")?;
    ensure!(server.json("table seal orders", "")?[0]["rows"] == rows, "some record is no row");
    Ok(Done::since(started, records))
}
