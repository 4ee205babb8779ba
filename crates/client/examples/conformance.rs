//! The Rust client's driver for the conformance suite, which holds all of weirgate's clients to the same behaviour.
//!
//! The suite writes one operation to standard input, as a line of JSON. This program carries it out through the
//! client's public API, and prints the result. `sdk/conformance/README.md` describes the protocol.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};
use tokio::sync::oneshot;
use weirgate_client::{Answer, Bound, Client, Error, Group, NewRecord, OnFailure, Order, Record, Result, Verdict};

/// A row is kept as the server wrote it, because a `Value` would round long decimals.
type Row = Box<serde_json::value::RawValue>;
type Input = Lines<BufReader<Stdin>>;
/// For each running call of the handler, by its id, the channel on which that call waits for the suite's reply.
type WaitingHandlers = RefCell<HashMap<u64, oneshot::Sender<Value>>>;

#[tokio::main]
async fn main() {
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let operation = read_line(&mut input).await.expect("the first line is the operation");
    match run(&operation, input).await {
        Ok(result) => println!(r#"{{"done":{result}}}"#),
        Err(error) => println!("{}", describe_error(&error)),
    }
    // Returning would shut the runtime down, and that would wait for any unfinished read of standard input.
    std::process::exit(0);
}

/// Carries out the operation. Returns its result as JSON text, and not as a `Value`, which would round long decimals.
async fn run(operation: &Value, input: Input) -> Result<String> {
    let mut builder = Client::builder(text(&operation["servers"])).token(text(&operation["token"]));
    if let Some(file) = operation["tls_ca"].as_str() {
        builder = builder.tls_ca(file);
    }
    let client = builder.build()?;
    let stream = text(&operation["stream"]);
    let result = match text(&operation["op"]) {
        "create_stream" => {
            client.create_stream(stream, number(&operation["partitions"]).unwrap_or(1)).await?;
            json!({})
        }
        "produce" => {
            let produced = client.produce(stream, list(&operation["records"]).iter().map(new_record)).await?;
            json!({"records": produced.records, "mark": produced.mark})
        }
        "work" => work(&client, operation, input).await?,
        "subscribe" => {
            subscribe(&client, operation, input).await?;
            json!({})
        }
        "cursor" => use_cursor(&client, operation).await?,
        "sql" => {
            let answer =
                client.sql::<Row>(text(&operation["sql"]), list(&operation["params"]), bound(operation)).await?;
            return Ok(describe_answer(answer));
        }
        "get" => {
            let keys: Vec<_> = list(&operation["keys"]).iter().filter_map(bytes).collect();
            let answer = client.lookup::<Row>(text(&operation["table"]), keys, bound(operation)).await?;
            return Ok(describe_answer(answer));
        }
        other => panic!("{other} is no operation"),
    };
    Ok(result.to_string())
}

/// Sets, gets or deletes a cursor.
async fn use_cursor(client: &Client, operation: &Value) -> Result<Value> {
    let mut cursor = client.cursor(text(&operation["stream"]), text(&operation["id"]));
    if let Some(partition) = number(&operation["partition"]) {
        cursor = cursor.partition(partition);
    }
    let offset = match text(&operation["action"]) {
        "set" => Some(cursor.set(operation["offset"].as_u64().unwrap_or(0)).await?),
        "get" => cursor.get().await?,
        _ => {
            cursor.delete().await?;
            None
        }
    };
    Ok(json!({"offset": offset}))
}

/// Works in a group, with a handler that prints each record and returns whatever verdict the suite replies with.
async fn work(client: &Client, operation: &Value, mut input: Input) -> Result<Value> {
    let (stop, stopped) = oneshot::channel::<()>();
    // Nothing is ever sent on this channel. Dropping `stop` closes it, and that stops the work.
    let group = configure_group(client, operation).until(async {
        let _ = stopped.await;
    });

    let next_id = Cell::new(0);
    let waiting = WaitingHandlers::default();
    let handler = async |record: Record| {
        let id: u64 = next_id.get();
        next_id.set(id + 1);
        let (reply_sender, reply_receiver) = oneshot::channel();
        waiting.borrow_mut().insert(id, reply_sender);
        println!("{}", json!({"start": id, "record": describe_record(&record)}));
        let report_on_drop = ReportCancelled { id };
        let reply: Value = reply_receiver.await.unwrap_or_default();
        std::mem::forget(report_on_drop);
        verdict(&reply)
    };
    let listen = async {
        forward_replies(&mut input, &waiting, stop).await;
        std::future::pending().await
    };
    let concurrency = number(&operation["concurrency"]).unwrap_or(1) as usize;
    let run = async {
        if operation["drain"] == true {
            let result = group.drain(concurrency, handler).await;
            result.map(|drained| json!({"held": drained.held, "dead": drained.dead_letters}))
        } else {
            group.work(concurrency, handler).await.map(|()| json!({}))
        }
    };
    tokio::select! { result = run => result, never = listen => never }
}

/// Tells the suite that a call of the handler was cancelled. The client cancels a call by dropping its future, which
/// drops this value.
struct ReportCancelled {
    id: u64,
}

impl Drop for ReportCancelled {
    fn drop(&mut self) {
        println!("{}", json!({"cancelled": self.id}));
    }
}

/// Passes each of the suite's replies to the call of the handler that waits for it, until the input ends.
///
/// It drops `stop` when a line has no id, which is how the suite asks for a stop, or else when the input ends.
async fn forward_replies(input: &mut Input, waiting: &WaitingHandlers, stop: oneshot::Sender<()>) {
    let mut stop = Some(stop);
    while let Some(line) = read_line(input).await {
        let Some(id) = line["id"].as_u64() else {
            drop(stop.take());
            continue;
        };
        let reply_sender = waiting.borrow_mut().remove(&id);
        if let Some(reply_sender) = reply_sender {
            // This fails only if the call has been cancelled.
            let _ = reply_sender.send(line);
        }
    }
}

/// Returns the operation's group, with each setting that the operation gives.
fn configure_group(client: &Client, operation: &Value) -> Group {
    let mut group = client.group(text(&operation["stream"]), text(&operation["group"])).from(text(&operation["from"]));
    group = match text(&operation["order"]) {
        "key" => group.order(Order::Key),
        "partition" => group.order(Order::Partition),
        "none" => group.order(Order::None),
        _ => group,
    };
    group = match text(&operation["on_failure"]) {
        "hold" => group.on_failure(OnFailure::Hold),
        "dead-letter" => group.on_failure(OnFailure::DeadLetter),
        "skip" => group.on_failure(OnFailure::Skip),
        _ => group,
    };
    if let Some(attempts) = number(&operation["attempts"]) {
        group = group.attempts(attempts);
    }
    if let Some(backoff) = millis(&operation["backoff_ms"]) {
        group = group.backoff(backoff);
    }
    if let Some(timeout) = millis(&operation["timeout_ms"]) {
        group = group.timeout(timeout);
    }
    if let Some(lease) = millis(&operation["lease_ms"]) {
        group = group.lease(lease);
    }
    group
}

/// Returns the verdict that the suite's reply names. For any other name, such as `raise`, it panics as a handler might.
fn verdict(reply: &Value) -> Verdict {
    let error = text(&reply["error"]);
    match text(&reply["verdict"]) {
        "ack" => Verdict::ack(),
        "retry" => match millis(&reply["delay_ms"]) {
            Some(delay) => Verdict::retry_after(delay, error),
            None => Verdict::retry(error),
        },
        "reject" => Verdict::reject(error),
        "hold" => Verdict::hold(error),
        _ => panic!("{error}"),
    }
}

/// Prints a subscription's records one at a time, and waits after each for the suite to say that it is finished.
async fn subscribe(client: &Client, operation: &Value, mut input: Input) -> Result<()> {
    let mut builder =
        client.subscribe(text(&operation["stream"])).from(text(&operation["from"])).cursor(text(&operation["cursor"]));
    if let Some(partition) = number(&operation["partition"]) {
        builder = builder.partition(partition);
    }
    if let Some(key) = bytes(&operation["key"]) {
        builder = builder.key(key);
    }
    if operation["drain"] == true {
        builder = builder.drain();
    }
    let mut subscription = builder.start().await?;
    while let Some(records) = subscription.next().await? {
        for record in records {
            println!("{}", json!({"record": describe_record(&record)}));
            let reply = read_line(&mut input).await.expect("the suite answers each record");
            subscription.finished(&record);
            if reply["stop"] == true {
                return subscription.save().await;
            }
        }
    }
    Ok(())
}

/// Builds a record to write from the suite's description of it.
fn new_record(given: &Value) -> NewRecord {
    let mut record = bytes(&given["value"]).map(NewRecord::new).unwrap_or_default();
    if let Some(key) = bytes(&given["key"]) {
        record = record.key(key);
    }
    if let Some(timestamp) = given["timestamp"].as_i64() {
        record = record.timestamp(timestamp);
    }
    for header in list(&given["headers"]) {
        let name = text(&header[0]);
        record = match bytes(&header[1]) {
            Some(value) => record.header(name, value),
            None => record.null_header(name),
        };
    }
    record
}

/// Returns the bound on freshness that a query or a lookup gives.
fn bound(operation: &Value) -> Bound {
    let mut bound = Bound::default().after(text(&operation["after"]));
    if let Some(staleness) = millis(&operation["staleness_ms"]) {
        bound = bound.staleness(staleness);
    }
    // The suite writes -1 to accept any staleness.
    if operation["staleness_ms"] == -1 {
        bound = bound.any_staleness();
    }
    if let Some(max_lag) = operation["max_lag"].as_u64() {
        bound = bound.max_lag(max_lag);
    }
    if let Some(wait) = millis(&operation["wait_ms"]) {
        bound = bound.wait(wait);
    }
    bound
}

fn describe_record(record: &Record) -> Value {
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

/// Returns an answer as JSON text, in which the rows are exactly as the server wrote them.
fn describe_answer<T: serde::Serialize>(answer: Answer<T>) -> String {
    let Answer { columns, rows, freshness, .. } = answer;
    let columns = Vec::from_iter(columns.iter().map(|column| json!({"name": column.name, "type": column.sql_type})));
    let staleness_ms = freshness.staleness.map(|staleness| staleness.as_millis() as u64);
    let freshness = json!({
        "mark": freshness.mark,
        "staleness_ms": staleness_ms,
        "lag": freshness.lag,
        "tables": freshness.tables,
        "rejected": freshness.rejected,
        "complete": freshness.complete,
    });
    let rows = serde_json::to_string(&rows).expect("each row is JSON");
    format!(r#"{{"columns":{},"rows":{rows},"freshness":{freshness}}}"#, json!(columns))
}

fn describe_error(error: &Error) -> Value {
    let drained = error
        .drained()
        .map(|drained| json!({"held": drained.held, "dead": drained.dead_letters, "lost": drained.lost}));
    json!({"error": error.to_string(), "reason": error.reason().name(), "written": error.written(), "drained": drained})
}

/// Reads the suite's next line. Returns `None` at the end of the input, or if the line is not JSON.
async fn read_line(input: &mut Input) -> Option<Value> {
    let line = input.next_line().await.ok().flatten()?;
    serde_json::from_str(&line).ok()
}

/// Returns a JSON string, or the empty string if the value is missing.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items of a JSON list, or no items if the value is missing.
fn list(value: &Value) -> &[Value] {
    value.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// Decodes a JSON string of base64. Returns `None` if the value is null or missing.
fn bytes(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?).ok()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn millis(value: &Value) -> Option<Duration> {
    value.as_u64().map(Duration::from_millis)
}
