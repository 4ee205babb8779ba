//! Limits that a client must keep to. docs/limits.md lists them all.

use crate::{Error, Reason};

/// A record's key, value and headers together.
pub const RECORD_BYTES: usize = 4 << 20;
/// One request, by gRPC or as JSON.
pub const MESSAGE_BYTES: usize = 16 << 20;
/// One response, or one message between nodes.
pub const RESPONSE_BYTES: usize = 64 << 20;
/// A record that another program wrote to Kafka is sent to a reader only if it is no larger than this.
pub const SENT_RECORD_BYTES: usize = 60 << 20;
/// The rows of one lookup, or one row of a query.
pub const ROWS_BYTES: usize = 48 << 20;
/// The records, headers and other parts of one request.
pub const REQUEST_PARTS: usize = 1_000_000;
/// A worker's error, as it is kept.
pub const ERROR_BYTES: usize = 1 << 10;
pub const PARTITIONS: u32 = 100_000;
const STREAM_NAME_LEN: usize = 249;
const GROUP_NAME_LEN: usize = 100;
const TEXT_LEN: usize = 255;

/// Kafka's rules; and names that start with two underscores are weirgate's own.
pub fn check_stream_name(name: &str) -> Result<(), Error> {
    check_name("stream", name, STREAM_NAME_LEN, "._-")?;
    if name == "." || name == ".." || name.starts_with("__") {
        return Err(Error::invalid(format!("the stream name {name:?} is reserved; choose another")));
    }
    Ok(())
}

pub fn check_group_name(name: &str) -> Result<(), Error> {
    check_name("group", name, GROUP_NAME_LEN, "_-")
}

pub fn check_table_name(name: &str) -> Result<(), Error> {
    check_name("table", name, GROUP_NAME_LEN, "_-")
}

pub fn check_cluster_name(name: &str) -> Result<(), Error> {
    check_name("cluster", name, GROUP_NAME_LEN, "_-")?;
    match ["consumer_offsets", "transaction_state", "share_group_state", "cluster_metadata"].contains(&name) {
        true => Err(Error::invalid(format!("the topic __{name} is Kafka's own; choose another cluster name"))),
        false => Ok(()),
    }
}

pub fn check_cursor_id(id: &str) -> Result<(), Error> {
    check_text("a cursor's id", id)
}

pub fn check_kafka_group(name: &str) -> Result<(), Error> {
    check_text("a Kafka group's name", name)
}

pub fn check_node_name(name: &str) -> Result<(), Error> {
    check_text("a node's name", name)
}

fn check_text(what: &str, id: &str) -> Result<(), Error> {
    if (1..=TEXT_LEN).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    let shown = quoted(id);
    Err(Error::invalid(format!("{shown} is not {what}; use 1 to {TEXT_LEN} bytes, with no control characters")))
}

fn quoted(name: &str) -> String {
    match crate::text::cut(name, 60) {
        start if start.len() < name.len() => format!("{start:?}... ({} bytes)", name.len()),
        whole => format!("{whole:?}"),
    }
}

fn check_name(kind: &str, name: &str, max_len: usize, marks: &str) -> Result<(), Error> {
    if (1..=max_len).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c)) {
        return Ok(());
    }
    let shown = quoted(name);
    Err(Error::invalid(format!(
        "{shown} is not a {kind} name; use 1 to {max_len} ASCII letters, digits and the marks {marks}"
    )))
}

pub fn check_parts(parts: usize) -> Result<(), Error> {
    match parts {
        ..=REQUEST_PARTS => Ok(()),
        _ => Err(Error::new(Reason::TooLarge, "the request holds too many records or other items; send it in parts")),
    }
}

pub fn check_record_size(size: usize) -> Result<(), Error> {
    if size <= RECORD_BYTES {
        return Ok(());
    }
    let message = format!(
        "a record of {size} bytes is over the limit of {}; split it, or store it elsewhere and send a link",
        crate::text::size(RECORD_BYTES as u64)
    );
    Err(Error::new(Reason::TooLarge, message))
}
