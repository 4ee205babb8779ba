//! A node that is offered twice what it can serve.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use weirgate_api::{Error, ProduceRequest, QueryRequest, Reason, Record};
use weirgate_client::Client;

use crate::report::{Report, number};
use crate::rig::Server;
use crate::{Engine, Options, load, tables};

const CONNECTIONS: usize = 16;
/// More calls than this would wait in the benchmark's own memory, so they are not made.
const WAITING_CALLS: usize = 8192;
const QUERY: &str = "SELECT customer, sum(price) AS spent FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 3";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let time = options.seconds(30);
    let columns = ["", "it can serve, a second", "served at twice that", "refused", "held back", "peak MiB"];
    report.table(&format!("Twice the load that a node can serve, for {time:.0?}"), &columns);

    let server = Server::start(options, Engine::Embedded)?;
    server.json("stream create s --max-size 256MiB", "")?;
    let (record, mut request) = (Record { value: Some(vec![b'x'; 1000].into()), ..Record::default() }, <_>::default());
    let ProduceRequest { records, rest } = &mut request;
    (*records, rest.stream) = (std::iter::repeat_n(&record, 100).collect(), "s".into());
    let write = async |client: &Client| Ok(client.streams().produce(request.clone()).await.map(drop)?);
    let (served, row) = offer_twice(&server, time, write).await?;
    let end = server.json("stream show s", "")?[0]["partitions"][0]["end"].take();
    ensure!(end == 100 * served, "{served} writes were acknowledged, and the stream has {end} records");
    report.row("writes of 100 KB", row);

    let (mut server, records) = (Server::start(options, Engine::Embedded)?, options.count(200_000));
    let stream = load::stream(&server.client()?, (0..records).map(load::keyed_order)).await?;
    tables::ingest(&server, &stream, "", [records; 2])?;
    server.restart()?;
    let query = async |client: &Client| {
        let request = QueryRequest { sql: QUERY.into(), timeout_ms: Some(5000), ..QueryRequest::default() };
        let (mut answer, mut rows) = (client.tables().query(request).await?.into_inner(), 0);
        while let Some(part) = answer.message().await? {
            rows += part.rows.lines().count();
        }
        if rows == 3 { Ok(()) } else { Err(Error::invalid("a query gave the wrong rows")) }
    };
    report.row("queries with a timeout of 5s", offer_twice(&server, time, query).await?.1);
    Ok(())
}

/// Gives how many calls succeeded in all, and the row for the report.
async fn offer_twice(
    server: &Server,
    time: Duration,
    call: impl AsyncFn(&Client) -> Result<(), Error>,
) -> Result<(u64, [String; 5])> {
    let clients = (0..CONNECTIONS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    let (started, at_leisure) = (Instant::now(), Cell::new(0));
    let keep_calling = async |client| {
        while started.elapsed() < time / 3 {
            call(client).await?;
            at_leisure.set(at_leisure.get() + 1);
        }
        Ok::<_, Error>(())
    };
    try_join_all(clients.iter().map(keep_calling)).await?;
    let capacity = at_leisure.get() as f64 / started.elapsed().as_secs_f64();

    let (mut waiting, mut ticks) = (FuturesUnordered::new(), tokio::time::interval(Duration::from_millis(2)));
    let (started, mut offered, mut served, mut refused) = (Instant::now(), 0, 0, 0);
    while started.elapsed() < time || !waiting.is_empty() {
        tokio::select! {
            _ = ticks.tick() => while (offered as f64) < 2.0 * capacity * started.elapsed().min(time).as_secs_f64() {
                waiting.extend((waiting.len() < WAITING_CALLS).then(|| call(&clients[offered % CONNECTIONS])));
                offered += 1;
            },
            Some(result) = waiting.next() => match result.map_err(|error| (error.reason(), error)) {
                Ok(()) => served += 1,
                Err((Reason::Unavailable | Reason::LimitReached | Reason::TimedOut, _)) => refused += 1,
                Err((_, error)) => return Err(error.into()),
            },
        }
    }
    let share = |count: u64| format!("{:.0}%", 100.0 * count as f64 / offered as f64);
    let (rate, held_back) = (served as f64 / started.elapsed().as_secs_f64(), offered as u64 - served - refused);
    let row = [number(capacity), number(rate), share(refused), share(held_back), number(server.peak_mib()?)];
    Ok((at_leisure.get() + served, row))
}
