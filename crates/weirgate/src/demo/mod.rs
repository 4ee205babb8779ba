//! `weirgate demo`: the real server and real worker processes, on made-up orders in a temporary folder.

mod trace;
pub mod worker;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use console::style;
use indicatif::ProgressBar;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::net::TcpListener;
use weirgate_api::select_records::Selection;
use weirgate_api::text::count;
use weirgate_api::{
    CreateGroupRequest, CreateTableRequest, GetGroupRequest, GetLagRequest, Group, GroupSettings, QueryRequest,
    SelectRecords, TableName, TruncateRequest,
};
use weirgate_client::{Client, NewRecord};
use weirgate_node::Config;

use self::trace::Trace;
use crate::commands::group::describe;
use crate::commands::work::flags::{PipelineFlags, PoolFlags};
use crate::commands::{call, lag, sql, work};
use crate::connect::Connection;
use crate::flags::DEMO_WORKER;
use crate::signals::Signals;
use crate::{Exit, folder, terminal, web};

const STREAM: &str = "orders";
const GROUP: &str = "billing";
const CUSTOMERS: usize = 12;
const ORDERS_EACH: u64 = 100;
const ORDERS: u64 = CUSTOMERS as u64 * ORDERS_EACH;
const WORKERS: usize = 8;
/// A customer, and the number of their order.
const BAD_ORDER: (usize, u64) = (6, 30);
const QUERY: &str =
    "SELECT _key, count(*) AS orders, sum(total) AS spent FROM orders GROUP BY 1 ORDER BY 2, 3 DESC LIMIT 3";
/// About a day, which bounds what a demo that is forgotten puts on the disk.
const STAY_ROUNDS: u64 = 350_000;
const TIME_LIMIT: Duration = Duration::from_secs(50);

fn customer_name(index: usize) -> String {
    format!("customer-{:02}", index + 1)
}

fn order(customer: usize, number: u64, is_bad: bool) -> NewRecord {
    let total = if is_bad { json!("twelve") } else { json!(fastrand::u32(5..500)) };
    NewRecord::new(json!({"customer": customer, "number": number, "total": total}).to_string())
        .key(customer_name(customer))
}

fn orders() -> impl Iterator<Item = NewRecord> {
    (1..=ORDERS_EACH)
        .flat_map(|number| (0..CUSTOMERS).map(move |customer| order(customer, number, (customer, number) == BAD_ORDER)))
}

fn pool(trace: &Path) -> anyhow::Result<weirgate_pool::Settings> {
    let command = vec![std::env::current_exe()?.into(), DEMO_WORKER.into(), trace.into()];
    let mut pipeline = PipelineFlags { stream: STREAM.into(), ..PipelineFlags::default() };
    pipeline.source.group = Some(GROUP.into());
    PoolFlags { command, workers: Some(WORKERS), ..PoolFlags::default() }.to_settings(&[pipeline])
}

fn say(text: impl std::fmt::Display) {
    terminal::above_bars(|| _ = writeln!(std::io::stdout(), "{text}"));
}

fn step(number: u32, text: impl std::fmt::Display) {
    say(format_args!("\n{} {text}", style(format!("{number}.")).cyan().bold()));
}

pub async fn run(stays: bool) -> anyhow::Result<Exit> {
    let signals = Signals::listen()?;
    let folder =
        tempfile::Builder::new().prefix("weirgate-demo-").tempdir().context("cannot make a temporary folder")?;
    let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
    let address = listener.local_addr()?;
    let node = folder::hold(&folder.path().join("data"), Config { bound: Some(address), ..Config::default() }).await?;
    node.serve_tcp(listener, web::routes());
    let connection = Connection::to_own(node);
    say(style("weirgate demo: many workers, each customer's orders in order, nothing lost").bold());
    say(format_args!(
        "The console is at http://{address}{}",
        if stays { "" } else { " until this ends; --stay keeps it open" }
    ));
    let mut result = play(&connection, folder.path().join("trace"), &signals).await;
    if stays && matches!(result, Ok(Exit::Done)) {
        say(format_args!(
            "\nOrders keep coming, and now and then one is bad. Find it at http://{address} and skip it. Ctrl-C ends this."
        ));
        result = stay(&connection, &signals).await;
    }
    connection.close().await;
    result
}

async fn stay(connection: &Connection, signals: &Signals) -> anyhow::Result<Exit> {
    let keep_ordering = async {
        for round in 0..STAY_ROUNDS {
            let (number, bad) = (ORDERS_EACH + 1 + round, (round % 500 == 0).then(|| fastrand::usize(..CUSTOMERS)));
            let customers = (0..CUSTOMERS).filter(|customer| Some(*customer) == bad || fastrand::bool());
            connection
                .client
                .produce(STREAM, customers.map(|customer| order(customer, number, Some(customer) == bad)))
                .await?;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        anyhow::Ok(())
    };
    work::work(connection, pool(Path::new("/dev/null"))?, &Arc::default(), signals, keep_ordering)
        .await
        .map(|_| Exit::Done)
}

async fn play(connection: &Connection, trace: PathBuf, signals: &Signals) -> anyhow::Result<Exit> {
    let client = &connection.client;
    step(
        1,
        format_args!(
            "Writing {} of {CUSTOMERS} customers to one partition. The customer is the key.",
            count(ORDERS, "order")
        ),
    );
    client.produce(STREAM, orders()).await?;
    let settings = Some(GroupSettings { attempts: Some(3), backoff_ms: Some(200), ..GroupSettings::default() });
    call!(client.groups().create_group(CreateGroupRequest {
        stream: STREAM.into(),
        group: GROUP.into(),
        settings,
        ..Default::default()
    }))?;

    step(2, format_args!("Starting {WORKERS} worker processes. One order of {} is bad.", customer_name(BAD_ORDER.0)));
    std::fs::write(&trace, "")?;
    let (settings, mut stage) = (pool(&trace)?, Stage::new(client, trace));
    let story = async { tokio::time::timeout(TIME_LIMIT, stage.tell()).await.context("the demo took too long")? };
    let Some(status) = work::work(connection, settings, &Arc::default(), signals, story).await? else {
        return Ok(Exit::Failed);
    };

    let trace = stage.trace()?;
    drop(stage);
    step(6, format_args!("Keeping the orders as rows: weirgate table create {STREAM} --stream {STREAM} --columns ..."));
    let (table, columns) = (STREAM.to_owned(), "customer INTEGER, number INTEGER, total BIGINT".into());
    call!(client.tables().create_table(CreateTableRequest {
        table: table.clone(),
        stream: STREAM.into(),
        columns,
        ..Default::default()
    }))?;
    let table = call!(client.tables().seal_table(TableName { table }))?;
    say(format_args!("   {}, and {} that did not fit", count(table.rows, "row"), count(table.rejects, "record")));
    step(7, format_args!("Freeing the space of all that is finished: weirgate stream truncate {STREAM}"));
    let cuts =
        call!(client.streams().truncate_stream(TruncateRequest { stream: STREAM.into(), ..Default::default() }))?;
    say(format_args!("   {} removed", count(cuts.partitions.iter().map(|cut| cut.removed).sum(), "order")));
    step(8, "Checking what the workers themselves wrote down:");
    trace.check_complete()?;
    ensure!(
        trace.done == ORDERS - 1 && status.progress.unwrap_or_default().dead == 1,
        "only {} orders were done",
        trace.done
    );
    let ok = style("ok").green().bold();
    say(format_args!(
        "   {ok}  complete: {} done, and the bad one is kept as a dead letter",
        count(trace.done, "order")
    ));
    say(format_args!("   {ok}  in order: each customer's orders ran one at a time, first to last"));
    say(format_args!("   {ok}  parallel: up to {} orders ran at once, from one partition", trace.most_at_once));
    say(format_args!("   {ok}  the kill cost a rerun of {}", count(trace.rerun, "order")));
    step(9, format_args!("The rows outlive the stream's records: weirgate sql \"{QUERY}\""));
    sql::ask(client, QueryRequest { sql: QUERY.into(), ..Default::default() }, sql::Style::FOR_PEOPLE).await?;
    say("\nNow with your own data and code:");
    say("   weirgate produce orders orders.csv --key-field customer --data ./data");
    say("   weirgate work orders --workers 8 --drain --data ./data -- python3 worker.py");
    say("   weirgate table create orders --stream orders --data ./data && weirgate sql --data ./data");
    Ok(Exit::Done)
}

struct Stage<'a> {
    client: &'a Client,
    trace: PathBuf,
    killed: Option<u32>,
    bars: Vec<ProgressBar>,
    /// Without a terminal, progress is told in steps of a quarter.
    quarters_told: u64,
}

impl<'a> Stage<'a> {
    fn new(client: &'a Client, trace: PathBuf) -> Self {
        let bar = |index| {
            let bar =
                terminal::bar("   {prefix} [{bar:40.green}] {pos:>3}/{len} {msg}").with_prefix(customer_name(index));
            bar.set_length(ORDERS_EACH);
            bar
        };
        Self { client, trace, killed: None, bars: (0..CUSTOMERS).map(bar).collect(), quarters_told: 0 }
    }

    async fn tell(&mut self) -> anyhow::Result<Group> {
        let victim =
            self.show_until(|trace, _| trace.customers[0].running.filter(|_| trace.done > ORDERS / 2)).await?.0;
        step(3, format_args!("Killing a worker (process {victim}) with SIGKILL, in the middle of an order."));
        self.killed = Some(victim);
        kill_process(Pid::from_raw(victim as i32).context("no process id")?, Signal::KILL)?;

        let only_held_is_left =
            |_: &Trace, group: &Group| group.progress.filter(|now| now.held == 1 && now.delayed + now.runnable == 0);
        let status = self.show_until(only_held_is_left).await?.1;
        step(4, "The other customers are done. The bad order is held, and only its own customer waits:");
        describe::keys(&status.top_keys).lines().for_each(|line| say(format_args!("   {line}")));
        self.show_lag().await?;

        let (client, key) = (self.client, customer_name(BAD_ORDER.0));
        step(5, format_args!("Setting it aside, so that they go on: weirgate group skip {STREAM} {GROUP} --key {key}"));
        let selection = Some(Selection::Key(key.into()));
        call!(client.groups().skip_records(SelectRecords {
            stream: STREAM.into(),
            group: GROUP.into(),
            partition: None,
            drop: false,
            selection
        }))?;
        Ok(self.show_until(|_, group| group.progress.filter(|now| now.lag == 0)).await?.1)
    }

    async fn show_lag(&self) -> anyhow::Result<()> {
        let client = self.client;
        let mut responses = call!(client.streams().get_lag(GetLagRequest { stream: STREAM.into() }))?;
        let lags = responses.message().await?.context("no lag was reported")?.lags;
        say("\n   `weirgate lag` says so too:");
        lag::describe(&lags)
            .lines()
            .for_each(|line| say(format_args!("   {}", line.split(';').next().unwrap_or(line))));
        Ok(())
    }

    fn trace(&self) -> anyhow::Result<Trace> {
        Trace::read(&std::fs::read_to_string(&self.trace)?, self.killed)
    }

    async fn show_until<T>(&mut self, found: impl Fn(&Trace, &Group) -> Option<T>) -> anyhow::Result<(T, Group)> {
        let client = self.client;
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let status = call!(client.groups().get_group(GetGroupRequest {
                stream: STREAM.into(),
                group: GROUP.into(),
                top_keys: CUSTOMERS as u32,
                for_drain: false
            }))?;
            let trace = self.trace()?;
            self.show(&trace, &status);
            if let Some(found) = found(&trace, &status) {
                return Ok((found, status));
            }
        }
    }

    fn show(&mut self, trace: &Trace, status: &Group) {
        for (index, (bar, customer)) in self.bars.iter().zip(&trace.customers).enumerate() {
            let key = status.top_keys.iter().find(|key| key.key() == customer_name(index).as_bytes());
            bar.set_position(customer.done);
            bar.set_message(match key.map(|key| key.state()) {
                Some(weirgate_api::KeyState::Held) => style("held").for_stderr().red().to_string(),
                Some(weirgate_api::KeyState::Delayed) => style("waiting to retry").for_stderr().yellow().to_string(),
                _ => customer.running.map(|process| format!("process {process}")).unwrap_or_default(),
            });
        }
        if self.bars[0].is_hidden() && 4 * trace.done / ORDERS > self.quarters_told {
            self.quarters_told += 1;
            say(format_args!("   {} done", count(trace.done, "order")));
        }
    }
}
