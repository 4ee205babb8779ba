//! Measures a node that is sent twice as many calls as it can serve.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use weirgate_api::{Error, ProduceRequest, QueryRequest, Reason, Record};
use weirgate_client::Client;

use crate::report::{Report, format_number};
use crate::rig::Server;
use crate::{Engine, Options, load, tables};

const OVERLOAD_SECONDS: u64 = 30;
const CONNECTIONS: usize = 16;
/// While this many calls are unanswered, further calls are held back and never made. They would only wait in the
/// benchmark's own memory.
const MAX_WAITING_CALLS: usize = 8192;
/// The calls that have become due are made this often.
const TICK: Duration = Duration::from_millis(2);

const RECORDS_PER_WRITE: usize = 100;
const VALUE_BYTES: usize = 1000;

const TABLE_ROWS: u64 = 200_000;
const QUERY: &str = "SELECT customer, sum(price) AS spent FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 3";
const QUERY_ROWS: usize = 3;
const QUERY_TIMEOUT_MS: u64 = 5000;

/// What a node served when each connection made one call at a time.
struct Capacity {
    served: u64,
    calls_a_second: f64,
}

/// What became of the calls that were due at a fixed rate.
struct Overload {
    /// The number of calls that were due, including those that were held back.
    offered: u64,
    served: u64,
    /// The number of calls that the node refused or timed out.
    refused: u64,
    /// The time until the last call was answered.
    seconds: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let time = options.scaled_seconds(OVERLOAD_SECONDS);
    let columns = ["", "it can serve, a second", "served at twice that", "refused", "held back", "peak MiB"];
    report.start_table(&format!("Twice the load that a node can serve, for {time:.0?}"), &columns);

    let server_for_writes = Server::start(options, Engine::Embedded)?;
    overload_with_writes(report, &server_for_writes, time).await?;
    let mut server_for_queries = Server::start(options, Engine::Embedded)?;
    overload_with_queries(options, report, &mut server_for_queries, time).await
}

/// Overloads the node with writes, and checks that the stream has exactly the records that were acknowledged.
async fn overload_with_writes(report: &mut Report, server: &Server, time: Duration) -> Result<()> {
    server.run("stream create s --max-size 256MiB")?;
    let record = Record { value: Some(vec![b'x'; VALUE_BYTES].into()), ..Record::default() };
    let records = std::iter::repeat_n(&record, RECORDS_PER_WRITE).collect();
    let mut request = ProduceRequest { records, ..Default::default() };
    request.rest.stream = "s".into();
    let write = async |client: &Client| {
        client.streams().produce(request.clone()).await?;
        Ok::<_, Error>(())
    };
    let (served, row) = offer_twice_capacity(server, time, write).await?;
    let end = server.run("stream show s")?[0]["partitions"][0]["end"].take();
    let acknowledged_records = RECORDS_PER_WRITE as u64 * served;
    ensure!(end == acknowledged_records, "{served} writes were acknowledged, and the stream has {end} records");
    report.add_row("writes of 100 KB", row);
    Ok(())
}

async fn overload_with_queries(
    options: &Options,
    report: &mut Report,
    server: &mut Server,
    time: Duration,
) -> Result<()> {
    let records = options.scaled_count(TABLE_ROWS);
    let stream = load::create_stream(&server.client()?, (0..records).map(load::keyed_order)).await?;
    tables::ingest(server, &stream, "", records, records)?;
    server.restart()?;
    let query = async |client: &Client| {
        let request = QueryRequest { sql: QUERY.into(), timeout_ms: Some(QUERY_TIMEOUT_MS), ..QueryRequest::default() };
        let mut answer = client.tables().query(request).await?.into_inner();
        let mut rows = 0;
        while let Some(part) = answer.message().await? {
            rows += part.rows.lines().count();
        }
        if rows == QUERY_ROWS { Ok(()) } else { Err(Error::invalid("a query gave the wrong rows")) }
    };
    let (_, row) = offer_twice_capacity(server, time, query).await?;
    report.add_row("queries with a timeout of 5s", row);
    Ok(())
}

/// Finds how many calls a second the node can serve, and then makes calls at twice that rate for `time`.
/// Returns how many calls succeeded in both phases together, and the cells of the report's row.
async fn offer_twice_capacity(
    server: &Server,
    time: Duration,
    call: impl AsyncFn(&Client) -> Result<(), Error>,
) -> Result<(u64, [String; 5])> {
    let clients = (0..CONNECTIONS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    let capacity = measure_capacity(&clients, time / 3, &call).await?;
    let Overload { offered, served, refused, seconds } =
        offer_at_rate(&clients, time, 2.0 * capacity.calls_a_second, &call).await?;
    let share_of_offered = |count: u64| format!("{:.0}%", 100.0 * count as f64 / offered as f64);
    let held_back = offered - served - refused;
    let row = [
        format_number(capacity.calls_a_second),
        format_number(served as f64 / seconds),
        share_of_offered(refused),
        share_of_offered(held_back),
        format_number(server.peak_mib()?),
    ];
    Ok((capacity.served + served, row))
}

/// Has each client make one call after another for `time`. Every call must succeed.
async fn measure_capacity(
    clients: &[Client],
    time: Duration,
    call: &impl AsyncFn(&Client) -> Result<(), Error>,
) -> Result<Capacity> {
    let started = Instant::now();
    let served = Cell::new(0_u64);
    let keep_calling = async |client| {
        while started.elapsed() < time {
            call(client).await?;
            served.set(served.get() + 1);
        }
        Ok::<_, Error>(())
    };
    try_join_all(clients.iter().map(keep_calling)).await?;
    let calls_a_second = served.get() as f64 / started.elapsed().as_secs_f64();
    Ok(Capacity { served: served.get(), calls_a_second })
}

/// Makes calls at a fixed rate for `time`, whether or not earlier ones are answered, and then waits for the answers.
/// Fails if a call fails for any reason but overload.
async fn offer_at_rate(
    clients: &[Client],
    time: Duration,
    calls_a_second: f64,
    call: &impl AsyncFn(&Client) -> Result<(), Error>,
) -> Result<Overload> {
    let mut waiting = FuturesUnordered::new();
    let mut ticks = tokio::time::interval(TICK);
    let started = Instant::now();
    let mut offered: usize = 0;
    let mut served = 0;
    let mut refused = 0;
    while started.elapsed() < time || !waiting.is_empty() {
        tokio::select! {
            _ = ticks.tick() => {
                while (offered as f64) < calls_a_second * started.elapsed().min(time).as_secs_f64() {
                    if waiting.len() < MAX_WAITING_CALLS {
                        waiting.push(call(&clients[offered % CONNECTIONS]));
                    }
                    offered += 1;
                }
            }
            Some(result) = waiting.next() => match result {
                Ok(()) => served += 1,
                Err(error) if is_refusal(&error) => refused += 1,
                Err(error) => return Err(error.into()),
            },
        }
    }
    Ok(Overload { offered: offered as u64, served, refused, seconds: started.elapsed().as_secs_f64() })
}

/// Returns true if an overloaded node is allowed to answer with this error.
fn is_refusal(error: &Error) -> bool {
    matches!(error.reason(), Reason::Unavailable | Reason::LimitReached | Reason::TimedOut)
}
