//! Compares the rates at which tables take in the same orders as JSON, Avro, Protobuf and Debezium's changes, and the
//! rate at which ClickHouse reads that Avro. No table has declared columns.

use std::cell::OnceCell;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weirgate_client::NewRecord;

use super::encodings::{self, AVRO_SCHEMA, Debezium, PROTOBUF_SCHEMA};
use super::time_table;
use crate::load;
use crate::report::{Aim, Report};
use crate::rig::{Peer, Race, Server, TimedAnswer, Timing};
use crate::{Engine, Options};

const RECORDS: u64 = 10_000_000;
/// There are fewer changes, since each has about 3 KB.
const CHANGES: u64 = 1_000_000;
/// ClickHouse reads one Avro file on one thread, so its orders are in this many files.
const AVRO_FILES: u64 = 8;
/// This query's answer depends on every column of every order.
const DIGEST: &str = "SELECT sum(id * product + quantity) AS numbers, sum(CAST(round(price * 100) AS BIGINT)) AS cents, \
    count(DISTINCT customer || status) AS texts, CAST(sum(extract(epoch FROM placed)) AS BIGINT) AS times FROM orders";

/// Times tables of one set of orders, and checks that they all have the same rows.
struct Contest<'a> {
    server: &'a Server,
    records: u64,
    first_digest: OnceCell<Vec<Value>>,
}

impl<'a> Contest<'a> {
    fn new(server: &'a Server, records: u64) -> Self {
        Self { server, records, first_digest: OnceCell::new() }
    }

    /// Makes a stream that has a record for each order.
    async fn stream_of(&self, record: impl Fn(u64) -> NewRecord) -> Result<String> {
        load::create_stream(&self.server.client()?, (0..self.records).map(record)).await
    }

    fn ingest(&self, stream: &str, flags: &str) -> Result<Timing> {
        let create = || self.server.run(format!("table create orders --stream {stream} {flags}").trim_end());
        let timing = time_table(self.server, create, self.records, self.records)?;
        let digest = self.server.run_with("sql", DIGEST)?;
        ensure!(digest == *self.first_digest.get_or_init(|| digest.clone()), "the tables' rows differ: {digest:?}");
        Ok(timing)
    }
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    compare_formats(options, report).await?;
    compare_changes(options, report).await
}

/// Writes a file in the server's folder, and returns its path.
fn write_file(server: &Server, name: &str, content: impl AsRef<[u8]>) -> Result<String> {
    let path = server.folder().join(name);
    std::fs::write(&path, content)?;
    Ok(path.display().to_string())
}

async fn compare_formats(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let clickhouse = Peer::clickhouse()?;
    let records = options.scaled_count(RECORDS);
    let contest = Contest::new(&server, records);
    let json = contest.stream_of(|id| NewRecord::new(load::order(id))).await?;
    let avro = contest.stream_of(|id| NewRecord::new(encodings::avro(id))).await?;
    let protobuf = contest.stream_of(|id| NewRecord::new(encodings::protobuf(id))).await?;
    let avro_flags = format!("--schema {}", write_file(&server, "order.avsc", AVRO_SCHEMA)?);
    let protobuf_flags = format!("--schema {}", write_file(&server, "order.proto", PROTOBUF_SCHEMA)?);
    let ids = Vec::from_iter(0..records);
    for (index, some_ids) in ids.chunks(records.div_ceil(AVRO_FILES) as usize).enumerate() {
        write_file(&server, &format!("orders-{index}.avro"), encodings::avro_file(some_ids))?;
    }

    let version = clickhouse.ask(json!({"sql": "SELECT version()"}))?["text"].take();
    let theirs = format!("ClickHouse {}, the same records", version.as_str().unwrap_or_default());
    let mut race = Race::default();
    let in_order = "in order; files synced";
    race.enter("JSON", in_order, server.sides(), async || contest.ingest(&json, ""));
    race.enter("Avro", in_order, server.sides(), async || contest.ingest(&avro, &avro_flags));
    race.enter("Protobuf", in_order, server.sides(), async || contest.ingest(&protobuf, &protobuf_flags));
    race.enter(&theirs, "Avro; any order; file not synced", clickhouse.sides_as_server(None), async || {
        copy_to_parquet(&clickhouse, &server, records)
    });
    let scores = race.run(options).await?;
    report.add_race(&format!("{records} orders into Parquet, by format"), "record", &scores);
    for format in ["Avro", "Protobuf"] {
        let name = format!("{format} into a table: times");
        report.add_aim(&format!("{name} the rate of JSON"), scores.ratio(format, "JSON"), "", Aim::AtLeast(1.5));
        report.add_aim(&format!("{name} ClickHouse's rate"), scores.ratio(format, &theirs), "", Aim::AtLeast(2.0));
    }
    Ok(())
}

/// Times ClickHouse at copying the Avro files in the server's folder to Parquet.
fn copy_to_parquet(clickhouse: &Peer, server: &Server, records: u64) -> Result<Timing> {
    let folder = server.folder().display();
    let parquet = format!("file('{folder}/orders.parquet', Parquet)");
    let copy = format!(
        "INSERT INTO FUNCTION {parquet} SELECT * FROM file('{folder}/orders-*.avro', Avro) \
         SETTINGS engine_file_truncate_on_insert = 1"
    );
    let TimedAnswer { seconds, .. } = clickhouse.ask_timed(json!({"sql": copy}))?;
    let checksum = clickhouse.ask(json!({"sql": format!("SELECT sum(id + 1) FROM {parquet}")}))?["text"].take();
    Timing::checked(checksum.as_str().unwrap_or_default().parse()?, records, seconds)
}

async fn compare_changes(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let changes = options.scaled_count(CHANGES);
    let contest = Contest::new(&server, changes);
    let debezium = Debezium::new();
    let bare = contest.stream_of(|id| NewRecord::new(load::order(id)).key(id.to_string())).await?;
    let wrapped = contest.stream_of(|id| NewRecord::new(debezium.value(id)).key(debezium.key(id))).await?;

    let mut race = Race::default();
    race.enter("bare rows", "about 135 bytes each", server.sides(), async || {
        contest.ingest(&bare, "--upsert --primary-key id")
    });
    race.enter("Debezium", "about 3 KB each", server.sides(), async || contest.ingest(&wrapped, ""));
    let scores = race.run(options).await?;
    report.add_race(&format!("{changes} inserts into an upsert table"), "record", &scores);
    let name = "Debezium's JSON into a table: times the rate of bare rows";
    report.add_aim(name, scores.ratio("Debezium", "bare rows"), "", Aim::AtLeast(0.5));
    Ok(())
}
