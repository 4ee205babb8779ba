//! Compares an append table with DuckDB, at turning JSON into Parquet and at ten queries on the same files.

use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weirgate_client::NewRecord;

use super::ingest;
use crate::load::{self, ORDER_COLUMNS};
use crate::report::{Aim, Bar, Report, Samples, format_number};
use crate::rig::{Http, Peer, Race, Server, TimedAnswer, Timing};
use crate::{Engine, Options};

const RECORDS: u64 = 10_000_000;
/// Two numbers in the answers count as equal if they differ by less than this share, because a sum of floating-point
/// numbers depends on their order.
const TOLERANCE: f64 = 1e-9;
/// Each query's name in the report, and its SQL.
const QUERIES: [(&str, &str); 10] = [
    ("count", "SELECT count(*) FROM orders"),
    ("one id", "SELECT customer, price FROM orders WHERE id = 77777"),
    ("a day", "SELECT count(*), sum(quantity) FROM orders WHERE placed >= '2026-01-01' AND placed < '2026-01-02'"),
    ("a filter on text", "SELECT count(*), max(price) FROM orders WHERE status = 'returned' AND quantity > 5"),
    ("one customer", "SELECT count(*), sum(quantity) FROM orders WHERE customer = 'c-00042'"),
    ("4 groups", "SELECT status, count(*), avg(price) FROM orders GROUP BY 1 ORDER BY 1"),
    (
        "top 10 of 100,000 groups",
        "SELECT customer, sum(price * quantity) FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 10",
    ),
    ("top 10 rows", "SELECT id, price FROM orders ORDER BY price DESC, id LIMIT 10"),
    ("distinct", "SELECT count(DISTINCT customer) FROM orders"),
    ("a join", "SELECT kind, sum(quantity) FROM orders JOIN products USING (product) GROUP BY 1 ORDER BY 1"),
];

/// DuckDB's answer to a statement.
struct DuckAnswer {
    /// The time that the statement took, by the peer's own clock.
    seconds: f64,
    rows: Vec<Vec<Value>>,
}

/// The time that each system took in one run.
#[derive(Clone, Copy, Default)]
struct QueryTimes {
    weirgate_ms: f64,
    duckdb_ms: f64,
}

fn ask_duckdb(duckdb: &Peer, sql: &str) -> Result<DuckAnswer> {
    let TimedAnswer { seconds, mut answer } = duckdb.ask_timed(json!({"sql": sql}))?;
    Ok(DuckAnswer { seconds, rows: serde_json::from_value(answer["rows"].take())? })
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let duckdb = Peer::duckdb()?;
    let records = options.scaled_count(RECORDS);
    let version = ask_duckdb(&duckdb, "SELECT trim(version(), 'v')")?;
    let theirs = format!("DuckDB {}", version.rows[0][0].as_str().unwrap_or_default());
    let orders = (0..records).map(|id| NewRecord::new(load::order(id)));
    let stream = load::create_stream(&server.client()?, orders).await?;
    let json_file = server.folder().join("orders.jsonl").display().to_string();
    let parquet_file = server.folder().join("orders.parquet").display().to_string();
    write_orders(&json_file, records)?;

    let mut race = Race::default();
    race.enter("weirgate", "in order; files synced", server.sides(), async || {
        ingest(&server, &stream, "", records, records)
    });
    race.enter(&theirs, "any order; file not synced", duckdb.sides_as_server(None), async || {
        copy_to_parquet(&duckdb, &json_file, &parquet_file, records)
    });
    let scores = race.run(options).await?;
    report.add_race(&format!("{records} JSON records into Parquet"), "record", &scores);
    report.add_aim("table ingest: times DuckDB's rate", scores.ratio("weirgate", &theirs), "", Aim::AtLeast(0.7));
    // The queries need both systems' files, and `--only` may have left one system out.
    if !options.only.is_empty() {
        return Ok(());
    }

    create_products_table(&server).await?;
    create_views_of_segments(&server, &duckdb)?;
    let table_digest = digest_of_orders(&duckdb, "orders")?;
    let copy_digest = digest_of_orders(&duckdb, &format!("'{parquet_file}'"))?;
    ensure!(table_digest == copy_digest, "the table's values are not those that DuckDB read");
    let mut http = Http::connect(server.address()).await?;
    compare_queries(options, report, &mut http, &duckdb, &theirs).await
}

/// Writes the first `records` orders to a file, as a line of JSON each.
fn write_orders(path: &str, records: u64) -> Result<()> {
    let mut file = BufWriter::new(std::fs::File::create(path)?);
    for id in 0..records {
        writeln!(file, "{}", load::order(id))?;
    }
    file.flush()?;
    Ok(())
}

/// Times DuckDB at copying a file of orders to Parquet.
fn copy_to_parquet(duckdb: &Peer, json_file: &str, parquet_file: &str, records: u64) -> Result<Timing> {
    // DuckDB takes each column as `name: 'TYPE'`.
    let columns: Vec<_> = ORDER_COLUMNS.split(", ").map(|column| column.replacen(' ', ": '", 1) + "'").collect();
    let columns = columns.join(", ");
    let sql = format!("COPY (FROM read_ndjson('{json_file}', columns = {{{columns}}})) TO '{parquet_file}'");
    let DuckAnswer { seconds, rows } = ask_duckdb(duckdb, &sql)?;
    ensure!(rows == [[records]], "some record is no row");
    Ok(Timing { count: records, seconds })
}

/// Creates and seals the table that the join needs, which has 1,000 products of 20 kinds.
async fn create_products_table(server: &Server) -> Result<()> {
    let product =
        |product: u32| NewRecord::new(json!({"product": product, "kind": format!("k{}", product % 20)}).to_string());
    let stream = load::create_stream(&server.client()?, (0..1000).map(product)).await?;
    server.run_with("table create products --stream", &stream)?;
    server.run("table seal products")?;
    Ok(())
}

/// Gives DuckDB a view of each of weirgate's tables, which reads that table's own Parquet files.
fn create_views_of_segments(server: &Server, duckdb: &Peer) -> Result<()> {
    for table in ["orders", "products"] {
        let segments = server.run_with("table segments", table)?;
        let files = segments.iter().filter_map(|segment| segment["file"].as_str());
        let quoted_files: Vec<_> = files.map(|file| format!("'{file}'")).collect();
        ask_duckdb(duckdb, &format!("CREATE VIEW {table} AS FROM read_parquet([{}])", quoted_files.join(", ")))?;
    }
    Ok(())
}

/// Has DuckDB hash every order in `source`, a view or a quoted file name. The rows' order does not affect the result.
fn digest_of_orders(duckdb: &Peer, source: &str) -> Result<Vec<Vec<Value>>> {
    let columns = "id, customer, product, quantity, price, status, epoch_us(placed)";
    Ok(ask_duckdb(duckdb, &format!("SELECT sum(hash({columns}))::TEXT FROM {source}"))?.rows)
}

/// Times each query on both systems, and reports those times and their total. `theirs` is DuckDB's name in the report.
async fn compare_queries(
    options: &Options,
    report: &mut Report,
    http: &mut Http,
    duckdb: &Peer,
    theirs: &str,
) -> Result<()> {
    let title = "Ten queries on the same files";
    report.start_table(title, &["", "weirgate", theirs, "times DuckDB's time"]);
    let mut total_of_each_run = vec![QueryTimes::default(); 2 * options.runs as usize];
    for (name, sql) in QUERIES {
        let mut runs = Vec::new();
        for total in &mut total_of_each_run {
            let times = time_query(http, duckdb, sql).await?;
            total.weirgate_ms += times.weirgate_ms;
            total.duckdb_ms += times.duckdb_ms;
            runs.push(times);
        }
        add_query_row(report, name, &runs);
    }
    let (weirgate_ms, duckdb_ms) = add_query_row(report, "all ten", &total_of_each_run);
    report.add_aim("ten queries: times DuckDB's time", weirgate_ms.divided_by(&duckdb_ms), "", Aim::AtMost(1.3));
    let bars =
        vec![Bar { name: "weirgate".into(), samples: weirgate_ms }, Bar { name: theirs.into(), samples: duckdb_ms }];
    report.add_panel(title, "ms; less is better", bars);
    Ok(())
}

/// Runs a query on DuckDB and then on weirgate, and checks that their answers agree.
async fn time_query(http: &mut Http, duckdb: &Peer, sql: &str) -> Result<QueryTimes> {
    let DuckAnswer { seconds, rows: expected } = ask_duckdb(duckdb, sql)?;
    let started = Instant::now();
    let rows = http.sql(json!({"sql": sql})).await?;
    let weirgate_ms = 1e3 * started.elapsed().as_secs_f64();
    let mut pairs = rows.iter().flatten().zip(expected.iter().flatten());
    let answers_agree = rows.len() == expected.len() && pairs.all(|(ours, theirs)| is_same_value(ours, theirs));
    ensure!(answers_agree, "{sql}: {rows:?} is not {expected:?}");
    Ok(QueryTimes { weirgate_ms, duckdb_ms: 1e3 * seconds })
}

fn is_same_value(one: &Value, other: &Value) -> bool {
    one == other || one.as_f64().zip(other.as_f64()).is_some_and(|(one, other)| (one / other - 1.0).abs() < TOLERANCE)
}

/// Adds a row that compares the two systems' times, leaving out the first run, which warms both up.
/// Returns the times that count: weirgate's, and then DuckDB's.
fn add_query_row(report: &mut Report, name: &str, runs: &[QueryTimes]) -> (Samples, Samples) {
    let after_warm_up = &runs[1..];
    let weirgate_ms = Samples::of(after_warm_up, |run| run.weirgate_ms);
    let duckdb_ms = Samples::of(after_warm_up, |run| run.duckdb_ms);
    let ratio = format_number(weirgate_ms.divided_by(&duckdb_ms).median());
    report.add_row(name, [weirgate_ms.show(" ms"), duckdb_ms.show(" ms"), ratio]);
    (weirgate_ms, duckdb_ms)
}
