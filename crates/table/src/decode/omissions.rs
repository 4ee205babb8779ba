//! Finds the values that a database's change has left out. `rows::unchanged` fills them in from the key's earlier row.
//!
//! PostgreSQL does not log a large value that an update leaves as it was. Debezium writes a placeholder for it, or for
//! some types a null.

use weirgate_formats::debezium::{Operation, is_placeholder};
use weirgate_formats::{Value, json};

use super::Reject;
use super::builders::ObjectBuilder;
use super::opening::{Content, Opened};
use crate::schema::{Schema, Type};

/// Says what one row needs from an earlier one.
pub struct Omission {
    /// The row's index in its batch.
    pub row: usize,
    pub need: Need,
    /// The row's record, in case it must be rejected. It has no reason yet.
    pub record: Reject,
}

pub enum Need {
    Unchanged {
        /// The columns that had the placeholder, and are null so far.
        columns: Vec<usize>,
        /// The columns that are null, which may stand for the placeholder.
        doubtful_columns: Vec<usize>,
        /// This is set if the change has moved the row from another key.
        moved_from: Option<OldKey>,
    },
    /// The row is the delete of a key that is being changed. It keeps the old row's values, for the new key to find.
    WholeRow,
}

pub struct OldKey {
    pub key: Vec<u8>,
    pub log_position: Option<i64>,
}

/// Returns the reason for rejecting a record whose `column` was left out, and cannot be had.
pub fn explain_unavailable(column: &str) -> String {
    format!(
        "{column}: Debezium left this large value out because it did not change, and the table does not have the earlier \
         one; set REPLICA IDENTITY FULL on the source table, and update the row"
    )
}

/// Returns the reason for rejecting a record whose `column` is a null that may stand for a list which was left out.
pub fn explain_doubtful(column: &str) -> String {
    format!(
        "{column}: this null may be a large array that Debezium left out because it did not change; set REPLICA \
         IDENTITY FULL on the source table, and update the row"
    )
}

/// Returns true if Debezium may have no placeholder for a column of this type, and write null instead. That includes
/// lists of integers and of text: `integer[]` and `text[]` have one, but `smallint[]` and `inet[]` do not.
fn may_lack_placeholder(kind: &Type) -> bool {
    matches!(kind, Type::List(item) if !matches!(**item, Type::Bytes | Type::Date | Type::Json | Type::Uuid))
}

/// Replaces each placeholder in a record's row with null, and returns what the row needs, if anything. A row that is
/// JSON text is written again, in `buffer`.
pub fn take_out<'a>(
    schema: &Schema,
    builder: &ObjectBuilder<'_>,
    opened: &mut Opened<'a>,
    buffer: &'a mut String,
) -> Option<Need> {
    let row = match &mut opened.content {
        Content::Row(decoded) => &mut decoded.value,
        Content::Delete if opened.key_change.leaves_key => return Some(Need::WholeRow),
        _ => return None,
    };
    // With REPLICA IDENTITY FULL a change has the row before it, and nothing is left out.
    let is_update = opened.operation == Some(Operation::Update) && opened.before.is_null();
    let may_hide_as_null = is_update || opened.key_change.old_key.is_some();
    let mut columns = Vec::new();
    let mut doubtful_columns = Vec::new();
    let mut is_left_out = |field: &str, value: &Value<'_>| {
        let is_left_out = is_placeholder(value);
        if is_left_out {
            columns.extend(builder.index_of(field));
        } else if may_hide_as_null && value.is_null() {
            doubtful_columns
                .extend(builder.index_of(field).filter(|index| may_lack_placeholder(&schema.columns[*index].kind)));
        }
        is_left_out
    };
    match row {
        Value::Struct(record, values) => {
            for (name, value) in record.names().zip(values) {
                if is_left_out(name, value) {
                    *value = Value::Null;
                }
            }
        }
        Value::Untyped(object) => {
            let members = json::parts_of(object).unwrap_or_default();
            let left_out = members.iter().filter(|(name, raw)| is_left_out(name, &Value::Untyped(raw)));
            if replace_with_nulls(object, left_out.map(|(_, raw)| *raw), buffer) {
                *object = buffer;
            }
        }
        _ => {}
    }
    if columns.is_empty() && doubtful_columns.is_empty() {
        return None;
    }
    let moved_from = opened.key_change.old_key.map(|key| OldKey { key: key.into(), log_position: opened.log_position });
    Some(Need::Unchanged { columns, doubtful_columns, moved_from })
}

/// Writes `object` to `buffer` with each of `values`, which are slices of it, as null. Returns false if there are none.
fn replace_with_nulls<'a>(object: &'a str, values: impl Iterator<Item = &'a str>, buffer: &mut String) -> bool {
    let mut copied = 0;
    for value in values {
        let start = value.as_ptr().addr() - object.as_ptr().addr();
        buffer.push_str(&object[copied..start]);
        buffer.push_str("null");
        copied = start + value.len();
    }
    if copied > 0 {
        buffer.push_str(&object[copied..]);
    }
    copied > 0
}
