//! Implements `weirgate demo`, which runs a real node and real worker processes on made-up orders in a temporary
//! folder.
//!
//! The demo prints nine numbered steps. Steps 3 to 5 happen while the workers run, and are in the module `narrator`.

mod narrator;
mod orders;
mod trace;
pub mod worker;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use console::style;
use tokio::net::TcpListener;
use weirgate_api::text::count;
use weirgate_api::{
    CreateGroupRequest, CreateTableRequest, Group, GroupSettings, QueryRequest, TableName, TruncateRequest,
};
use weirgate_client::Client;
use weirgate_node::Config;

use self::narrator::Narrator;
use self::orders::{
    BAD_ORDER_CUSTOMER, CUSTOMERS, GROUP, ORDERS_PER_CUSTOMER, STREAM, TOTAL_ORDERS, customer_name, first_orders, order,
};
use self::trace::Trace;
use crate::commands::work::flags::{PipelineFlags, PoolFlags};
use crate::commands::work::run_pool_until;
use crate::commands::{call, sql};
use crate::connect::Connection;
use crate::flags::DEMO_WORKER;
use crate::signals::Signals;
use crate::{Exit, folder, terminal, web};

const WORKERS: usize = 8;
const QUERY: &str =
    "SELECT _key, count(*) AS orders, sum(total) AS spent FROM orders GROUP BY 1 ORDER BY 2, 3 DESC LIMIT 3";
/// The demo fails if its workers have not finished the first orders within this time.
const TIME_LIMIT: Duration = Duration::from_secs(50);
/// `--stay` writes this many rounds of orders, which takes about a day. So a forgotten demo cannot fill the disk.
const STAY_ROUNDS: u64 = 350_000;
const STAY_ROUND_PAUSE: Duration = Duration::from_millis(250);
/// With `--stay`, one round in this many has a bad order.
const ROUNDS_PER_BAD_ORDER: u64 = 500;

/// Prints one line on standard output, above the progress bars.
fn say(text: impl std::fmt::Display) {
    terminal::above_bars(|| {
        let _ = writeln!(std::io::stdout(), "{text}");
    });
}

/// Prints the heading of a numbered step.
fn say_step(number: u32, text: impl std::fmt::Display) {
    say(format_args!("\n{} {text}", style(format!("{number}.")).cyan().bold()));
}

/// Runs the demo. If `stays` is set, it then goes on processing new orders until a signal stops it.
pub async fn run(stays: bool) -> anyhow::Result<Exit> {
    let signals = Signals::listen()?;
    let folder =
        tempfile::Builder::new().prefix("weirgate-demo-").tempdir().context("cannot make a temporary folder")?;
    let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
    let address = listener.local_addr()?;
    let node = folder::hold(&folder.path().join("data"), Config { bound: Some(address), ..Config::default() }).await?;
    node.serve_tcp(listener, web::routes());
    let connection = Connection::to_own_node(node);
    say(style("weirgate demo: many workers, each customer's orders in order, nothing lost").bold());
    say(format_args!(
        "The console is at http://{address}{}",
        if stays { "" } else { " until this ends; --stay keeps it open" }
    ));
    let mut result = run_steps(&connection, folder.path().join("trace"), &signals).await;
    if stays && matches!(result, Ok(Exit::Done)) {
        say(format_args!(
            "\nOrders keep coming, and now and then one is bad. Find it at http://{address} and skip it. Ctrl-C ends this."
        ));
        result = stay(&connection, &signals).await;
    }
    connection.close().await;
    result
}

/// Returns the settings of a pool of demo workers, which append what they do to the file `trace_path`.
fn pool_settings(trace_path: &Path) -> anyhow::Result<weirgate_pool::Settings> {
    let command = vec![std::env::current_exe()?.into(), DEMO_WORKER.into(), trace_path.into()];
    let mut pipeline = PipelineFlags { stream: STREAM.into(), ..PipelineFlags::default() };
    pipeline.source.group = Some(GROUP.into());
    PoolFlags { command, workers: Some(WORKERS), ..PoolFlags::default() }.to_settings(&[pipeline])
}

/// Runs the nine steps. Returns [`Exit::Failed`] if a signal stops the workers before they have finished.
async fn run_steps(connection: &Connection, trace_path: PathBuf, signals: &Signals) -> anyhow::Result<Exit> {
    let client = &connection.client;
    write_first_orders(client).await?;

    let bad_customer = customer_name(BAD_ORDER_CUSTOMER);
    say_step(2, format_args!("Starting {WORKERS} worker processes. One order of {bad_customer} is bad."));
    std::fs::write(&trace_path, "")?;
    let settings = pool_settings(&trace_path)?;
    let mut narrator = Narrator::new(client, trace_path);
    let narration = async { tokio::time::timeout(TIME_LIMIT, narrator.run()).await.context("the demo took too long")? };
    let Some(group) = run_pool_until(connection, settings, &Arc::default(), signals, narration).await? else {
        return Ok(Exit::Failed);
    };
    let trace = narrator.read_trace()?;
    // Dropping the narrator removes its progress bars.
    drop(narrator);

    create_table(client).await?;
    truncate_stream(client).await?;
    check_results(&trace, &group)?;
    query_table(client).await?;
    say("\nNow with your own data and code:");
    say("   weirgate produce orders orders.csv --key-field customer --data ./data");
    say("   weirgate work orders --workers 8 --drain --data ./data -- python3 worker.py");
    say("   weirgate table create orders --stream orders --data ./data && weirgate sql --data ./data");
    Ok(Exit::Done)
}

/// Writes the orders, and creates the group with few and quick retries, so that the bad order is soon held.
async fn write_first_orders(client: &Client) -> anyhow::Result<()> {
    let orders = count(TOTAL_ORDERS, "order");
    say_step(1, format_args!("Writing {orders} of {CUSTOMERS} customers to one partition. The customer is the key."));
    client.produce(STREAM, first_orders()).await?;
    let settings = Some(GroupSettings { attempts: Some(3), backoff_ms: Some(200), ..GroupSettings::default() });
    let request = CreateGroupRequest { stream: STREAM.into(), group: GROUP.into(), settings, ..Default::default() };
    call!(client.groups().create_group(request))?;
    Ok(())
}

/// Creates a table of the orders, and seals it so that its rows no longer need the stream's records.
async fn create_table(client: &Client) -> anyhow::Result<()> {
    say_step(
        6,
        format_args!("Keeping the orders as rows: weirgate table create {STREAM} --stream {STREAM} --columns ..."),
    );
    let request = CreateTableRequest {
        table: STREAM.into(),
        stream: STREAM.into(),
        columns: "customer INTEGER, number INTEGER, total BIGINT".into(),
        ..Default::default()
    };
    call!(client.tables().create_table(request))?;
    let table = call!(client.tables().seal_table(TableName { table: STREAM.into() }))?;
    say(format_args!("   {}, and {} that did not fit", count(table.rows, "row"), count(table.rejects, "record")));
    Ok(())
}

async fn truncate_stream(client: &Client) -> anyhow::Result<()> {
    say_step(7, format_args!("Freeing the space of all that is finished: weirgate stream truncate {STREAM}"));
    let request = TruncateRequest { stream: STREAM.into(), ..Default::default() };
    let truncations = call!(client.streams().truncate_stream(request))?.partitions;
    let removed = truncations.iter().map(|truncation| truncation.removed).sum();
    say(format_args!("   {} removed", count(removed, "order")));
    Ok(())
}

/// Checks that every good order was done and that the bad one is a dead letter, and prints what the trace shows.
/// Reading the trace has already checked that each customer's orders ran in order.
fn check_results(trace: &Trace, group: &Group) -> anyhow::Result<()> {
    say_step(8, "Checking what the workers themselves wrote down:");
    trace.check_complete()?;
    let are_good_orders_done = trace.orders_done == TOTAL_ORDERS - 1;
    let is_bad_order_dead = group.progress.unwrap_or_default().dead == 1;
    ensure!(are_good_orders_done && is_bad_order_dead, "only {} orders were done", trace.orders_done);
    let ok = style("ok").green().bold();
    let done = count(trace.orders_done, "order");
    say(format_args!("   {ok}  complete: {done} done, and the bad one is kept as a dead letter"));
    say(format_args!("   {ok}  in order: each customer's orders ran one at a time, first to last"));
    say(format_args!("   {ok}  parallel: up to {} orders ran at once, from one partition", trace.most_at_once));
    say(format_args!("   {ok}  the kill cost a rerun of {}", count(trace.orders_rerun, "order")));
    Ok(())
}

async fn query_table(client: &Client) -> anyhow::Result<()> {
    say_step(9, format_args!("The rows outlive the stream's records: weirgate sql \"{QUERY}\""));
    sql::run_query(client, QueryRequest { sql: QUERY.into(), ..Default::default() }, sql::Style::TEXT).await
}

/// Runs workers on a steady flow of new orders, for `--stay`. Nothing checks these orders, so no trace is kept.
async fn stay(connection: &Connection, signals: &Signals) -> anyhow::Result<Exit> {
    let settings = pool_settings(Path::new("/dev/null"))?;
    run_pool_until(connection, settings, &Arc::default(), signals, keep_writing_orders(&connection.client)).await?;
    Ok(Exit::Done)
}

/// Writes [`STAY_ROUNDS`] rounds of orders. In each round, about half of the customers place one.
async fn keep_writing_orders(client: &Client) -> anyhow::Result<()> {
    for round in 0..STAY_ROUNDS {
        let number = ORDERS_PER_CUSTOMER + 1 + round;
        let has_bad_order = round.is_multiple_of(ROUNDS_PER_BAD_ORDER);
        let bad_customer = if has_bad_order { Some(fastrand::usize(..CUSTOMERS)) } else { None };
        let mut orders = Vec::new();
        for customer in 0..CUSTOMERS {
            let is_bad = bad_customer == Some(customer);
            if is_bad || fastrand::bool() {
                orders.push(order(customer, number, is_bad));
            }
        }
        client.produce(STREAM, orders).await?;
        tokio::time::sleep(STAY_ROUND_PAUSE).await;
    }
    Ok(())
}
