//! Debezium's envelope, which says what happened to one row of a database.

use uuid::{Uuid, uuid};
use weirgate_record::Body;

pub use crate::connect::read_untyped_decimal;
use crate::decoded::{Decoded, Types};
use crate::json;
use crate::tree::{Kind, Node, Record};
use crate::value::{Value, write_object};

/// Debezium writes this in place of a large value that an update has not changed, since PostgreSQL does not log it.
const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// These are its forms in bytes that have no schema, in an `hstore`, and in a list of UUIDs.
const PLACEHOLDER_IN_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const PLACEHOLDER_IN_HSTORE: &str = r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#;
const PLACEHOLDER_UUID: Uuid = uuid!("b68a35a7-17ad-35b3-af2a-ae46edb4545a");
/// The fields of an envelope, in the order in which [`Change::write_json`] writes them.
const FIELDS: [&str; 4] = ["op", "before", "after", "source"];
const NOT_A_CHANGE: &str = "the value is not a Debezium change, which has an op, a source, and a before or an after";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// A row was inserted, or was read by a snapshot.
    Insert,
    Update,
    Delete,
    Truncate,
    /// This is a message, or anything else that changes no row.
    Other,
}

/// One of Debezium's changes.
pub struct Change<'a> {
    pub operation: Operation,
    op: Value<'a>,
    pub before: Value<'a>,
    /// The row as it now is, or null.
    pub after: Decoded<'a>,
    source: Value<'a>,
}

/// The headers that Debezium gives the records of an update that changes a primary key. It writes such an update as a
/// delete of the old key, a tombstone, and an insert of the new key.
#[derive(Clone, Copy, Default)]
pub struct KeyChange<'a> {
    /// This is true for the delete and the tombstone.
    pub leaves_key: bool,
    /// The insert has the old key, as JSON.
    pub old_key: Option<&'a [u8]>,
}

impl<'a> KeyChange<'a> {
    pub fn of(body: Body<'a>) -> Self {
        let mut change = Self::default();
        for (name, value) in body.headers() {
            match name {
                b"__debezium.newkey" => change.leaves_key = true,
                b"__debezium.oldkey" => change.old_key = value,
                _ => {}
            }
        }
        change
    }
}

/// Returns true if a value has the fields of an envelope.
pub fn is_envelope(value: &Value<'_>) -> bool {
    FIELDS.iter().all(|name| value.field(name).is_some())
}

/// Returns the record that an envelope's schema gives the row, so that its columns are known even from a delete.
pub fn outline_of_row<'a>(envelope: &Decoded<'a>) -> Option<Decoded<'a>> {
    let (record, tree) = (envelope.record()?, envelope.tree()?);
    let after = &record.fields[record.index_of("after")?].node;
    let branches = if let Kind::Union(branches) = &after.kind { &branches[..] } else { std::slice::from_ref(after) };
    let as_record = |node: &Node| if let Kind::Record(index) = node.kind { Some(&tree.records[index]) } else { None };
    let row: &Record = branches.iter().find_map(as_record)?;
    Some(Decoded::of_record(tree, Value::Struct(row, vec![Value::Null; row.fields.len()].into())))
}

impl<'a> Change<'a> {
    /// Takes a change out of its envelope.
    #[inline]
    pub fn open(envelope: Decoded<'a>) -> Result<Self, String> {
        let types = envelope.tree().map_or(Types::None, Types::OfRecord);
        let mut parts: [Value<'a>; 4] = Default::default();
        let mut keep = |name: &str, value: Value<'a>| {
            if let Some(index) = FIELDS.iter().position(|field| *field == name) {
                parts[index] = value;
            }
        };
        match envelope.value {
            Value::Struct(record, values) => {
                for (name, value) in record.names().zip(values) {
                    keep(name, value);
                }
            }
            Value::Untyped(object) if object.starts_with('{') => json::each_part(object, |name, raw| {
                keep(name, Value::Untyped(raw));
                Ok(())
            })?,
            _ => {}
        }
        let [op, before, after, source] = parts;
        let operation = match &*op.to_plain_text() {
            _ if op.is_null() => return Err(NOT_A_CHANGE.into()),
            "c" | "r" => Operation::Insert,
            "u" => Operation::Update,
            "d" => Operation::Delete,
            "t" => Operation::Truncate,
            _ => Operation::Other,
        };
        Ok(Self { operation, op, before, after: Decoded { value: after, types }, source })
    }

    /// Returns where the change is in PostgreSQL's log. The records of one change of key have the same position.
    pub fn log_position(&self) -> Option<i64> {
        self.source.field("lsn")?.to_plain_text().parse().ok()
    }

    /// Appends the change as `{"op":...,"before":...,"after":...,"source":...}`.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        write_object(out, FIELDS.into_iter().zip([&self.op, &self.before, &self.after.value, &self.source]));
    }
}

/// Returns true if a column's value is Debezium's placeholder for an unchanged large value, in any of its forms.
#[inline]
pub fn is_placeholder(value: &Value<'_>) -> bool {
    match value {
        Value::Text(text) => text == PLACEHOLDER,
        Value::Bytes(bytes) => **bytes == *PLACEHOLDER.as_bytes(),
        Value::Json(text) => text == PLACEHOLDER_IN_HSTORE,
        Value::List(items) => is_placeholder_list(items),
        Value::Map(entries) => matches!(&entries[..], [(key, _)] if key == PLACEHOLDER),
        Value::Untyped(raw) => is_untyped_placeholder(raw),
        _ => false,
    }
}

/// A list has one placeholder as its item, or has the placeholder's bytes as its numbers.
fn is_placeholder_list(items: &[Value<'_>]) -> bool {
    let is_byte = |(item, byte): (&Value<'_>, u8)| match item {
        Value::Integer(number) | Value::Date(number) => *number == i64::from(byte),
        Value::Untyped(raw) => raw.parse() == Ok(byte),
        _ => false,
    };
    match items {
        [Value::Uuid(id)] => *id == PLACEHOLDER_UUID,
        [only @ Value::Untyped(_)] if Uuid::try_parse(&only.to_plain_text()) == Ok(PLACEHOLDER_UUID) => true,
        [only] => is_placeholder(only),
        _ => items.len() == PLACEHOLDER.len() && items.iter().zip(PLACEHOLDER.bytes()).all(is_byte),
    }
}

fn is_untyped_placeholder(raw: &str) -> bool {
    // No form of the placeholder is shorter than its text, or much longer than its bytes as a list.
    if !(PLACEHOLDER.len()..8 * PLACEHOLDER.len()).contains(&raw.len()) {
        return false;
    }
    if raw.starts_with('[') {
        let items = json::parts_of(raw).unwrap_or_default();
        return is_placeholder_list(&Vec::from_iter(items.into_iter().map(|(_, item)| Value::Untyped(item))));
    }
    [PLACEHOLDER, PLACEHOLDER_IN_BASE64, PLACEHOLDER_IN_HSTORE].contains(&&*json::unquoted(raw))
}
