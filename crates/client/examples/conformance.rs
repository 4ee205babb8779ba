//! This client's driver for the conformance suite. `sdk/conformance/README.md` has the protocol.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};
use tokio::sync::oneshot;
use weirgate_client::{Answer, Bound, Client, NewRecord, OnFailure, Order, Record, Result, Verdict};

type Row = Box<serde_json::value::RawValue>;
type Input = Lines<BufReader<Stdin>>;

async fn read(input: &mut Input) -> Option<Value> {
    serde_json::from_str(&input.next_line().await.ok()??).ok()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn bytes(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?).ok()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn millis(value: &Value) -> Option<Duration> {
    value.as_u64().map(Duration::from_millis)
}

/// Applies a setting, if it is given.
fn with<B, T>(builder: B, given: Option<T>, set: impl Fn(B, T) -> B) -> B {
    given.into_iter().fold(builder, set)
}

#[tokio::main]
async fn main() {
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let order = read(&mut input).await.expect("the first line is the operation");
    match run(&order, input).await {
        Ok(result) => println!(r#"{{"done":{result}}}"#),
        Err(error) => {
            let drained =
                error.drained().map(|left| json!({"held": left.held, "dead": left.dead_letters, "lost": left.lost}));
            let (text, reason) = (error.to_string(), error.reason().name());
            println!("{}", json!({"error": text, "reason": reason, "written": error.written(), "drained": drained}));
        }
    }
    // The runtime would wait for a read of standard input.
    std::process::exit(0);
}

/// Gives JSON as text, since a `Value` would round long decimals.
async fn run(order: &Value, input: Input) -> Result<String> {
    let builder = Client::builder(text(&order["servers"])).token(text(&order["token"]));
    let client = with(builder, order["tls_ca"].as_str(), |builder, file| builder.tls_ca(file)).build()?;
    let stream = text(&order["stream"]);
    let list = |name: &str| order[name].as_array().cloned().unwrap_or_default();
    let result = match text(&order["op"]) {
        "create_stream" => {
            client.create_stream(stream, number(&order["partitions"]).unwrap_or(1)).await.map(|()| json!({}))
        }
        "produce" => {
            let produced = client.produce(stream, list("records").iter().map(new_record)).await?;
            Ok(json!({"records": produced.records, "mark": produced.mark}))
        }
        "work" => work(&client, order, input).await,
        "subscribe" => subscribe(&client, order, input).await.map(|()| json!({})),
        "cursor" => {
            let cursor = client.cursor(stream, text(&order["id"]));
            let cursor = with(cursor, number(&order["partition"]), |cursor, partition| cursor.partition(partition));
            let offset = match text(&order["action"]) {
                "set" => Some(cursor.set(order["offset"].as_u64().unwrap_or(0)).await?),
                "get" => cursor.get().await?,
                _ => cursor.delete().await.map(|()| None)?,
            };
            Ok(json!({"offset": offset}))
        }
        "sql" => {
            return client.sql::<Row>(text(&order["sql"]), &list("params"), bound(order)).await.map(describe_answer);
        }
        "get" => {
            let keys = Vec::from_iter(list("keys").iter().filter_map(bytes));
            return client.lookup::<Row>(text(&order["table"]), keys, bound(order)).await.map(describe_answer);
        }
        other => panic!("{other} is no operation"),
    };
    result.map(|result| result.to_string())
}

fn new_record(given: &Value) -> NewRecord {
    let record = bytes(&given["value"]).map(NewRecord::new).unwrap_or_default();
    let record =
        with(with(record, bytes(&given["key"]), NewRecord::key), given["timestamp"].as_i64(), NewRecord::timestamp);
    given["headers"].as_array().into_iter().flatten().fold(record, |record, header| match bytes(&header[1]) {
        Some(value) => record.header(text(&header[0]), value),
        None => record.null_header(text(&header[0])),
    })
}

fn describe(record: &Record) -> Value {
    let encode = |bytes: Option<&[u8]>| bytes.map(|bytes| BASE64_STANDARD.encode(bytes));
    json!({
        "stream": record.stream(),
        "partition": record.partition(),
        "offset": record.offset(),
        "timestamp": record.timestamp(),
        "key": encode(record.key()),
        "value": encode(record.value()),
        "headers": Vec::from_iter(record.headers().map(|(name, value)| (name, encode(value)))),
        "attempt": record.attempt(),
        "redriven": record.is_redriven(),
    })
}

fn bound(order: &Value) -> Bound {
    let bound = with(Bound::default(), millis(&order["staleness_ms"]), Bound::staleness);
    let bound = if order["staleness_ms"] == -1 { bound.any_staleness() } else { bound };
    let bound = with(bound, order["max_lag"].as_u64(), Bound::max_lag).after(text(&order["after"]));
    with(bound, millis(&order["wait_ms"]), Bound::wait)
}

fn describe_answer<T: serde::Serialize>(Answer { columns, rows, freshness, .. }: Answer<T>) -> String {
    let columns = Vec::from_iter(columns.iter().map(|column| json!({"name": column.name, "type": column.sql_type})));
    let staleness_ms = freshness.staleness.map(|staleness| staleness.as_millis() as u64);
    let freshness = json!({"mark": freshness.mark, "staleness_ms": staleness_ms, "lag": freshness.lag, "tables": freshness.tables, "rejected": freshness.rejected, "complete": freshness.complete});
    let rows = serde_json::to_string(&rows).expect("each row is JSON");
    format!(r#"{{"columns":{},"rows":{rows},"freshness":{freshness}}}"#, json!(columns))
}

/// The client stops a handler by dropping it.
struct Unanswered(u64);

impl Drop for Unanswered {
    fn drop(&mut self) {
        println!("{}", json!({"cancelled": self.0}));
    }
}

async fn work(client: &Client, order: &Value, mut input: Input) -> Result<Value> {
    let orders = [("key", Order::Key), ("partition", Order::Partition), ("none", Order::None)];
    let failures = [("hold", OnFailure::Hold), ("dead-letter", OnFailure::DeadLetter), ("skip", OnFailure::Skip)];
    let (stop, stopped) = oneshot::channel::<()>();
    let group = client.group(text(&order["stream"]), text(&order["group"])).from(text(&order["from"]));
    let group = with(group, orders.iter().find(|(name, _)| order["order"] == *name), |group, (_, it)| group.order(*it));
    let on_failure = failures.iter().find(|(name, _)| order["on_failure"] == *name);
    let group = with(group, on_failure, |group, (_, it)| group.on_failure(*it));
    let group = with(group, number(&order["attempts"]), |group, attempts| group.attempts(attempts));
    let group = with(group, millis(&order["backoff_ms"]), |group, backoff| group.backoff(backoff));
    let group = with(group, millis(&order["timeout_ms"]), |group, timeout| group.timeout(timeout));
    let group =
        with(group, millis(&order["lease_ms"]), |group, lease| group.lease(lease)).until(async { _ = stopped.await });

    let (started, waiting) = (Cell::new(0), RefCell::new(HashMap::<u64, oneshot::Sender<Value>>::new()));
    let handler = async |record: Record| {
        let (id, (answer, answered)) = (started.replace(started.get() + 1), oneshot::channel());
        waiting.borrow_mut().insert(id, answer);
        println!("{}", json!({"start": id, "record": describe(&record)}));
        let unanswered = Unanswered(id);
        let reply: Value = answered.await.unwrap_or_default();
        std::mem::forget(unanswered);
        match (text(&reply["verdict"]), text(&reply["error"]), millis(&reply["delay_ms"])) {
            ("ack", ..) => Verdict::ack(),
            ("retry", error, None) => Verdict::retry(error),
            ("retry", error, Some(delay)) => Verdict::retry_after(delay, error),
            ("reject", error, _) => Verdict::reject(error),
            ("hold", error, _) => Verdict::hold(error),
            (_, error, _) => panic!("{error}"),
        }
    };
    let listen = async {
        let mut stop = Some(stop);
        while let Some(line) = read(&mut input).await {
            match line["id"].as_u64() {
                Some(id) => _ = waiting.borrow_mut().remove(&id).map(|answer| answer.send(line)),
                None => drop(stop.take()),
            }
        }
        drop(stop);
        std::future::pending().await
    };
    let concurrency = number(&order["concurrency"]).unwrap_or(1) as usize;
    let run = async {
        match order["drain"] == true {
            true => group
                .drain(concurrency, handler)
                .await
                .map(|left| json!({"held": left.held, "dead": left.dead_letters})),
            false => group.work(concurrency, handler).await.map(|()| json!({})),
        }
    };
    tokio::select! { result = run => result, never = listen => never }
}

async fn subscribe(client: &Client, order: &Value, mut input: Input) -> Result<()> {
    let subscribe = client.subscribe(text(&order["stream"])).from(text(&order["from"])).cursor(text(&order["cursor"]));
    let subscribe = with(subscribe, number(&order["partition"]), |subscribe, partition| subscribe.partition(partition));
    let subscribe = with(subscribe, bytes(&order["key"]), |subscribe, key| subscribe.key(key));
    let mut subscription = if order["drain"] == true { subscribe.drain() } else { subscribe }.start().await?;
    while let Some(records) = subscription.next().await? {
        for record in records {
            println!("{}", json!({"record": describe(&record)}));
            let line = read(&mut input).await.expect("the suite answers each record");
            subscription.finished(&record);
            if line["stop"] == true {
                return subscription.save().await;
            }
        }
    }
    Ok(())
}
