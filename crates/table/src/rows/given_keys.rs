//! Hashes the keys that do not come as a record's key, in the same way as the keys of the table's rows. Those are the
//! keys of lookups, and the old keys that Debezium puts in headers.

use arrow::array::{Array, AsArray};
use weirgate_formats::keys::{TypedKey, text_of_bytes};
use weirgate_formats::{Envelope, SchemaId, Side, Value};

use super::index::KeyHash;
use super::{Rows, RowsState};
use crate::decode::builders::{Dialect, RecordContext};
use crate::decode::keys;
use crate::decode::opening::{Key, Opener};
use crate::decode::row_builder::RowBuilder;
use crate::schema::{ExtraColumn, Type};
use crate::{Error, Result};

impl Rows {
    fn hash_of_text(&self, text: &str) -> KeyHash {
        KeyHash::of(text.as_bytes(), self.key_seed)
    }

    /// Hashes the keys that a user gave, each in its likeliest meaning.
    pub(super) fn hash_given_keys(&self, given_keys: &[impl AsRef<[u8]>]) -> Result<Vec<KeyHash>> {
        if self.schema.primary_key.is_empty() {
            return Ok(given_keys.iter().map(|key| self.hash_of_text(&text_of_bytes(key.as_ref()))).collect());
        }
        let mut builder = RowBuilder::new(&self.schema, 0);
        for key in given_keys {
            let as_typed = keys::from_lookup(key.as_ref(), self.schema.primary_key.len());
            let mut context = RecordContext::new(&self.schema.rules.nulls, Dialect::Answer);
            if let Err(reason) = builder.push_key(Key::plain(&as_typed), &mut context) {
                let typed = TypedKey::new(key.as_ref());
                self.push_record_key(&mut builder, typed.bytes()).map_err(|_| Error::invalid(reason))?;
            }
        }
        let (batch, _) = builder.finish()?;
        self.keys_of(&batch)
    }

    /// Adds the primary key that a record with this key would have.
    fn push_record_key(&self, builder: &mut RowBuilder<'_>, bytes: &[u8]) -> Result<(), String> {
        let mut opener = Opener::new(&self.source, true);
        let mut key = opener.open_key(bytes, None).map_err(|_| "it cannot be decoded")?;
        let is_of_bytes =
            matches!(self.schema.primary_key[..], [only] if self.schema.columns[only].kind == Type::Bytes);
        if is_of_bytes && key.decoded.is_none() && !bytes.starts_with(b"{") {
            key.decoded = Some(Value::Bytes(bytes.into()));
        }
        builder.push_key(key, &mut RecordContext::new(&self.schema.rules.nulls, self.source.dialect()))
    }

    /// Returns the hash that a record with this key would have.
    pub(super) fn hash_of_record_key(&self, bytes: &[u8]) -> Option<KeyHash> {
        if self.schema.primary_key.is_empty() {
            let mut opener = Opener::new(&self.source, true);
            return Some(self.hash_of_text(&opener.open_key(bytes, None).ok()?.text(&mut Vec::new())));
        }
        let mut builder = RowBuilder::new(&self.schema, 0);
        self.push_record_key(&mut builder, bytes).ok()?;
        let (batch, _) = builder.finish().ok()?;
        self.keys_of(&batch).ok()?.pop()
    }

    /// Finds a key that the table knows among the other things that a user may have meant by `given`.
    pub(super) fn hash_of_other_spelling(&self, state: &RowsState, given: &[u8]) -> Option<KeyHash> {
        let typed = TypedKey::new(given);
        let may_be_encoded = typed.bytes() != given
            || SchemaId::of(Side::Key, given, None).is_some()
            || (self.source.envelope() != Envelope::None && given.starts_with(b"{"));
        let mut hashes = Vec::new();
        if may_be_encoded {
            hashes.extend(self.hash_of_record_key(typed.bytes()));
        }
        if self.schema.primary_key.is_empty() {
            let drops_zeros = self.source.decoding.as_ref().is_some_and(|decoding| decoding.known.has_protobuf());
            for example in self.example_keys(state) {
                hashes.extend(typed.spellings_like(example, drops_zeros).iter().map(|text| self.hash_of_text(text)));
            }
        }
        hashes.into_iter().find(|hash| state.knows(*hash))
    }

    /// Returns the first and the last key of one partition, which show how the table's keys are spelt.
    fn example_keys<'a>(&self, state: &'a RowsState) -> Vec<&'a str> {
        let column = self.schema.index_of(ExtraColumn::Key);
        let Some(parts) = state.partitions.iter().map(|rows| &rows.parts).find(|parts| !parts.is_empty()) else {
            return Vec::new();
        };
        let first = parts[0].batch.column(column).as_string_view();
        let last = parts[parts.len() - 1].batch.column(column).as_string_view();
        let mut examples = vec![first.value(0), last.value(last.len() - 1)];
        examples.dedup();
        examples
    }
}
