//! The benchmarks of tables. Some compare them with DuckDB, ClickHouse and Kafka Streams.

mod encodings;
pub mod formats;
pub mod latency;
pub mod lookups;
pub mod replicas;
pub mod scans;

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::load::ORDER_COLUMNS;
use crate::rig::{Http, Server, Timing};

/// Creates the table `orders` from a stream of `records`, with its columns declared, and times it as [`time_table`]
/// does. `flags` are extra flags for `table create`, each with a space before it.
pub fn ingest(server: &Server, stream: &str, flags: &str, records: u64, expected_rows: u64) -> Result<Timing> {
    let create = || {
        server.run_with(&format!("table create orders --stream {stream} --from start{flags} --columns"), ORDER_COLUMNS)
    };
    time_table(server, create, records, expected_rows)
}

/// Has `create` make the table `orders`, in place of any earlier one, and times it until all of its `records` are in
/// stored segments. Fails unless it then has `expected_rows`.
fn time_table<T>(
    server: &Server,
    create: impl FnOnce() -> Result<T>,
    records: u64,
    expected_rows: u64,
) -> Result<Timing> {
    if server.run("table list")?.iter().any(|table| table["table"] == "orders") {
        server.run("table delete orders --yes")?;
    }
    let started = Instant::now();
    create()?;
    // This query reads no rows, but waits until the table has caught up with its stream.
    server.run_with("sql --wait 10m", "SELECT 1 FROM orders LIMIT 0")?;
    let sealed = server.run("table seal orders")?;
    ensure!(sealed[0]["rows"] == expected_rows, "some record is no row");
    Ok(Timing::since(started, records))
}

/// Looks an order up in the upsert table `t`. Returns true if the answer has that order's id.
async fn lookup_finds_order(http: &mut Http, id: u64) -> Result<bool> {
    let row = http.call(&format!("GET /v1/tables/t/rows/order-{id}"), "").await?;
    Ok(row.contains(&format!(":{id},")))
}
