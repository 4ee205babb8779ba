//! The limits that a client must keep to, and the checks of names and sizes. docs/limits.md lists them all.

use crate::text::{self, MAX_QUOTED_BYTES};
use crate::{Error, Reason};

/// The size limit of a record: its key, value and headers together.
pub const RECORD_BYTES: usize = 4 << 20;
/// The size limit of one request, whether it is sent by gRPC or as JSON.
pub const MESSAGE_BYTES: usize = 16 << 20;
/// The size limit of one response, or of one message between nodes.
pub const RESPONSE_BYTES: usize = 64 << 20;
/// A record that another program wrote to Kafka is sent to a reader only if it is no larger than this.
pub const SENT_RECORD_BYTES: usize = 60 << 20;
/// The size limit of all the rows of one lookup, or of a single row of a query.
pub const ROWS_BYTES: usize = 48 << 20;
/// The most records, headers and other nested items that one request may hold.
pub const REQUEST_PARTS: usize = 1_000_000;
/// A worker's error message is cut to this length before it is kept.
pub const ERROR_BYTES: usize = 1 << 10;
/// The most partitions that a stream may have.
pub const PARTITIONS: u32 = 100_000;
const STREAM_NAME_BYTES: usize = 249;
/// The length limit of the name of a group, a table or a cluster.
const NAME_BYTES: usize = 100;
/// The length limit of a name that may hold any text: a cursor's id, or the name of a Kafka group or of a node.
const FREE_FORM_NAME_BYTES: usize = 255;
/// Kafka's internal topics, without their leading `__`. A cluster's journal is the topic `__NAME`, so a cluster cannot
/// have one of these names.
const KAFKA_INTERNAL_TOPICS: [&str; 4] =
    ["consumer_offsets", "transaction_state", "share_group_state", "cluster_metadata"];

/// Checks a stream's name by Kafka's rules for topics. A name that starts with two underscores is also refused, because
/// weirgate keeps those for itself.
pub fn check_stream_name(name: &str) -> Result<(), Error> {
    check_name("stream", name, STREAM_NAME_BYTES, "._-")?;
    if name == "." || name == ".." || name.starts_with("__") {
        return Err(Error::invalid(format!("the stream name {name:?} is reserved; choose another")));
    }
    Ok(())
}

pub fn check_group_name(name: &str) -> Result<(), Error> {
    check_name("group", name, NAME_BYTES, "_-")
}

pub fn check_table_name(name: &str) -> Result<(), Error> {
    check_name("table", name, NAME_BYTES, "_-")
}

pub fn check_cluster_name(name: &str) -> Result<(), Error> {
    check_name("cluster", name, NAME_BYTES, "_-")?;
    if KAFKA_INTERNAL_TOPICS.contains(&name) {
        return Err(Error::invalid(format!("the topic __{name} is Kafka's own; choose another cluster name")));
    }
    Ok(())
}

pub fn check_cursor_id(id: &str) -> Result<(), Error> {
    check_free_form_name("a cursor's id", id)
}

pub fn check_kafka_group(name: &str) -> Result<(), Error> {
    check_free_form_name("a Kafka group's name", name)
}

pub fn check_node_name(name: &str) -> Result<(), Error> {
    check_free_form_name("a node's name", name)
}

/// Checks a name that may hold anything but control characters. `what` describes the name in the error.
fn check_free_form_name(what: &str, name: &str) -> Result<(), Error> {
    if (1..=FREE_FORM_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    let shown = quoted(name);
    Err(Error::invalid(format!(
        "{shown} is not {what}; use 1 to {FREE_FORM_NAME_BYTES} bytes, with no control characters"
    )))
}

/// Quotes a name for an error message. A long name is cut short, and its full length is added.
fn quoted(name: &str) -> String {
    let start = text::cut(name, MAX_QUOTED_BYTES);
    if start.len() < name.len() { format!("{start:?}... ({} bytes)", name.len()) } else { format!("{name:?}") }
}

/// Checks a name that may hold only ASCII letters, digits and the characters in `punctuation`.
fn check_name(kind: &str, name: &str, max_bytes: usize, punctuation: &str) -> Result<(), Error> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
    if (1..=max_bytes).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    let shown = quoted(name);
    Err(Error::invalid(format!(
        "{shown} is not a {kind} name; use 1 to {max_bytes} ASCII letters, digits and the marks {punctuation}"
    )))
}

/// Fails if a request holds more than [`REQUEST_PARTS`] parts.
pub fn check_parts(parts: usize) -> Result<(), Error> {
    if parts <= REQUEST_PARTS {
        return Ok(());
    }
    Err(Error::new(Reason::TooLarge, "the request holds too many records or other items; send it in parts"))
}

/// Fails if a record's `size`, in bytes, is over [`RECORD_BYTES`].
pub fn check_record_size(size: usize) -> Result<(), Error> {
    if size <= RECORD_BYTES {
        return Ok(());
    }
    let message = format!(
        "a record of {size} bytes is over the limit of {}; split it, or store it elsewhere and send a link",
        text::size(RECORD_BYTES as u64)
    );
    Err(Error::new(Reason::TooLarge, message))
}
