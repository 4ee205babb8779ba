//! An append table beside DuckDB: from JSON to Parquet, and ten queries on the same files.

use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weirgate_client::NewRecord;

use super::ingest;
use crate::load::{self, ORDER_COLUMNS};
use crate::report::{Aim, Report, Samples, number};
use crate::rig::{Done, Http, Peer, Race, Server};
use crate::{Engine, Options};

const RECORDS: u64 = 10_000_000;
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

/// Gives the seconds that it took, and its rows.
fn query(duck: &Peer, sql: &str) -> Result<(f64, Vec<Vec<Value>>)> {
    let (seconds, mut answer) = duck.time(json!({"sql": sql}))?;
    Ok((seconds, serde_json::from_value(answer["rows"].take())?))
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (server, duck, records) = (Server::start(options, Engine::Embedded)?, Peer::duckdb()?, options.count(RECORDS));
    let theirs =
        format!("DuckDB {}", query(&duck, "SELECT trim(version(), 'v')")?.1[0][0].as_str().unwrap_or_default());
    let orders = load::stream(&server.client()?, (0..records).map(|id| NewRecord::new(load::order(id)))).await?;
    let [source, copy] =
        ["orders.jsonl", "orders.parquet"].map(|name| server.folder().join(name).display().to_string());
    let mut file = BufWriter::new(std::fs::File::create(&source)?);
    (0..records).try_for_each(|id| writeln!(file, "{}", load::order(id))).and_then(|()| file.flush())?;

    let mut race = Race::default();
    race.enter("weirgate", "in order; files synced", server.sides(), async || {
        ingest(&server, &orders, "", [records; 2])
    });
    race.enter(&theirs, "any order; file not synced", duck.sides_as_server(None), async || {
        let columns =
            Vec::from_iter(ORDER_COLUMNS.split(", ").map(|column| column.replacen(' ', ": '", 1) + "'")).join(", ");
        let (seconds, written) =
            query(&duck, &format!("COPY (FROM read_ndjson('{source}', columns = {{{columns}}})) TO '{copy}'"))?;
        ensure!(written == [[records]], "some record is no row");
        Ok(Done { count: records, seconds })
    });
    let scores = race.run(options).await?;
    report.race(&format!("{records} JSON records into Parquet"), "record", &scores);
    report.target("table ingest: times DuckDB's rate", scores.ratio("weirgate", &theirs), "", Aim::AtLeast(0.7));
    if !options.only.is_empty() {
        return Ok(());
    }

    let product =
        |product| NewRecord::new(json!({"product": product, "kind": format!("k{}", product % 20)}).to_string());
    server.json("table create products --stream", &load::stream(&server.client()?, (0..1000).map(product)).await?)?;
    server.json("table seal products", "")?;
    for table in ["orders", "products"] {
        let segments = server.json("table segments", table)?;
        let files =
            Vec::from_iter(segments.iter().filter_map(|segment| Some(format!("'{}'", segment["file"].as_str()?))));
        query(&duck, &format!("CREATE VIEW {table} AS FROM read_parquet([{}])", files.join(", ")))?;
    }
    let digest = |rows: &str| {
        let row = "id, customer, product, quantity, price, status, epoch_us(placed)";
        query(&duck, &format!("SELECT sum(hash({row}))::TEXT FROM {rows}")).map(|(_, digest)| digest)
    };
    ensure!(digest("orders")? == digest(&format!("'{copy}'"))?, "the table's values are not those that DuckDB read");
    compare_queries(options, report, &mut Http::connect(server.address()).await?, (&duck, &theirs)).await
}

async fn compare_queries(
    options: &Options,
    report: &mut Report,
    http: &mut Http,
    (duck, theirs): (&Peer, &str),
) -> Result<()> {
    let is_same = |(one, other): (&Value, &Value)| {
        one == other || one.as_f64().zip(other.as_f64()).is_some_and(|(one, other)| (one / other - 1.0).abs() < 1e-9)
    };
    let title = "Ten queries on the same files";
    report.table(title, &["", "weirgate", theirs, "times DuckDB's time"]);
    let mut show = |name, runs: &[[f64; 2]]| {
        let [ours, theirs] = Samples::of_each(&runs[1..]);
        report.row(name, [ours.show(" ms"), theirs.show(" ms"), number(ours.over(&theirs).median())]);
        [ours, theirs]
    };
    // The first run warms both up.
    let mut totals = vec![[0.0; 2]; 2 * options.runs as usize];
    for (name, sql) in QUERIES {
        let mut runs = Vec::new();
        for total in &mut totals {
            let ((seconds, expected), started) = (query(duck, sql)?, Instant::now());
            let rows = http.sql(json!({"sql": sql})).await?;
            let times = [1e3 * started.elapsed().as_secs_f64(), 1e3 * seconds];
            ensure!(
                rows.len() == expected.len() && rows.iter().flatten().zip(expected.iter().flatten()).all(is_same),
                "{sql}: {rows:?} is not {expected:?}"
            );
            *total = [total[0] + times[0], total[1] + times[1]];
            runs.push(times);
        }
        show(name, &runs);
    }
    let [ours, duckdb] = show("all ten", &totals);
    report.target("ten queries: times DuckDB's time", ours.over(&duckdb), "", Aim::AtMost(1.3));
    report.panel(title, "ms; less is better", [("weirgate".into(), ours), (theirs.into(), duckdb)]);
    Ok(())
}
