//! An append table beside DuckDB: from JSON to Parquet, and ten queries on the same files.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weirgate_client::NewRecord;

use crate::http::Http;
use crate::load::{self, ORDER_COLUMNS};
use crate::server::Server;
use crate::{Options, median};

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

struct Duck(Child, BufReader<ChildStdout>);

impl Duck {
    fn start() -> Result<Self> {
        let mut process =
            Command::new("python3").arg("bench/duck.py").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().context("no output")?);
        Ok(Self(process, output))
    }

    /// Gives the seconds that it took, and its rows.
    fn run(&mut self, sql: &str) -> Result<(f64, Vec<Vec<Value>>)> {
        writeln!(self.0.stdin.as_ref().context("no input")?, "{sql}")?;
        Ok(serde_json::from_str(&(&mut self.1).lines().next().context("DuckDB ended; use bench/run")??)?)
    }
}

/// Gives the seconds until all of it is in stored segments.
fn ingest(server: &Server, from: &str, records: u64) -> Result<f64> {
    let started = Instant::now();
    server.json(&format!("table create orders --stream s --from {from} --columns"), ORDER_COLUMNS)?;
    server.json("sql --wait 10m", "SELECT 1 FROM orders LIMIT 0")?;
    ensure!(server.json("table seal orders", "")?[0]["rows"] == records, "some record is no row");
    Ok(started.elapsed().as_secs_f64())
}

pub async fn run(options: &Options) -> Result<()> {
    let (mut server, mut duck, records) = (Server::start()?, Duck::start()?, RECORDS / options.shrink);
    load::fill(&server.client()?, "s", (0..records).map(|id| NewRecord::new(load::order(id)))).await?;
    let products = (0..1000)
        .map(|product| NewRecord::new(json!({"product": product, "kind": format!("k{}", product % 20)}).to_string()));
    load::fill(&server.client()?, "products", products).await?;
    let [source, copy] =
        ["orders.jsonl", "orders.parquet"].map(|name| server.folder().join(name).display().to_string());
    let mut file = BufWriter::new(std::fs::File::create(&source)?);
    (0..records)
        .try_for_each(|id| writeln!(file, "{}", load::order(id)))
        .and_then(|()| file.into_inner()?.sync_all())?;

    let mut peaks = Vec::new();
    for rows in [records / 4, records / 2, records] {
        server.kill();
        server.start_again()?;
        ingest(&server, &format!("end-{rows}"), rows)?;
        peaks.push(format!("{:.0}", server.peak_mib()?));
        server.json("table delete orders --yes", "")?;
    }
    let columns =
        ORDER_COLUMNS.split(", ").map(|column| column.replacen(' ', ": '", 1) + "'").collect::<Vec<_>>().join(", ");
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for run in 1..=options.runs {
        theirs.push(duck.run(&format!("COPY (FROM read_ndjson('{source}', columns = {{{columns}}})) TO '{copy}'"))?.0);
        ours.push(ingest(&server, "start", records)?);
        if run < options.runs {
            server.json("table delete orders --yes", "")?;
        }
    }
    let ratio = 100.0 * median(ours.iter().zip(&theirs).map(|(ours, theirs)| theirs / ours));
    let [ours, theirs] = [ours, theirs].map(|seconds| 1e-6 * records as f64 / median(seconds));
    println!(
        "\n{records} JSON records into Parquet, beside DuckDB {}\n\n| | |\n|---|--:|",
        duck.run("SELECT version()")?.1[0][0]
    );
    println!("| DuckDB | {theirs:.2} million a second |\n| a table | {ours:.2} million a second ({ratio:.0}%) |");
    println!("| the node's peak memory, for a quarter, half and all of them | {} MiB |", peaks.join(", "));

    server.json("table create products --stream products", "")?;
    server.json("table seal products", "")?;
    for table in ["orders", "products"] {
        let files: Vec<_> = server
            .json("table segments", table)?
            .iter()
            .filter_map(|segment| Some(format!("'{}'", segment["file"].as_str()?)))
            .collect();
        duck.run(&format!("CREATE VIEW {table} AS FROM read_parquet([{}])", files.join(", ")))?;
    }
    compare_queries(options, &mut Http::connect(server.address()).await?, &mut duck).await
}

async fn compare_queries(options: &Options, http: &mut Http, duck: &mut Duck) -> Result<()> {
    println!("\n| query | DuckDB | a table | times DuckDB's |\n|---|--:|--:|--:|");
    let (mut totals, show) = ([0.0; 2], |name, [theirs, ours]: [f64; 2]| {
        println!("| {name} | {:.1} ms | {:.1} ms | {:.2} |", 1e3 * theirs, 1e3 * ours, ours / theirs)
    });
    let is_same = |(one, other): (&Value, &Value)| {
        one == other || one.as_f64().zip(other.as_f64()).is_some_and(|(one, other)| (one / other - 1.0).abs() < 1e-9)
    };
    for (name, sql) in QUERIES {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..=2 * options.runs {
            let ((seconds, expected), started) = (duck.run(sql)?, Instant::now());
            let rows = http.sql(json!({"sql": sql})).await?;
            times[0].push(seconds);
            times[1].push(started.elapsed().as_secs_f64());
            ensure!(
                rows.len() == expected.len() && rows.iter().flatten().zip(expected.iter().flatten()).all(is_same),
                "{sql}: {rows:?} is not {expected:?}"
            );
        }
        let times = times.map(median);
        totals = [totals[0] + times[0], totals[1] + times[1]];
        show(name, times);
    }
    show("all ten", totals);
    Ok(())
}
