//! Takes a record's frames and its envelope off, and says what the record does to a table.

use std::borrow::Cow;

use weirgate_formats::debezium::{Change, KeyChange, Operation};
use weirgate_formats::{Decoded, Decoding, Envelope, Failure, Reader, SchemaHeaders, Side, Value, json, keys};
use weirgate_record::RecordRef;

use super::builders::Dialect;
use super::csv::Csv;

/// Debezium's transform that takes the envelope off can mark a delete with this field, in place of a null value.
const DELETED_FIELD: &str = "__deleted";

/// Says how a table decodes its stream's records.
#[derive(Clone, Default)]
pub struct Source {
    /// This is `None` for a table that reads only plain JSON, as all those of release 0.1.0 do.
    pub decoding: Option<Decoding>,
    pub keys: KeyForm,
}

/// Says what a table makes of a key that seems to have a registry's frame. Many keys are bytes that only look so.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KeyForm {
    /// It is decoded if it can be, and is otherwise taken as bytes.
    #[default]
    Unknown,
    /// It must be decoded, if the table is an upsert table.
    Framed,
    /// It is never decoded.
    Bytes,
}

/// A record's key.
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub decoded: Option<Value<'a>>,
}

/// Says what a record does.
pub enum Content<'a> {
    /// The value has no frame or envelope, so it should be a JSON object.
    Plain(&'a [u8]),
    Row(Decoded<'a>),
    Delete,
    Truncate,
}

/// A record whose frames and envelope have been taken off.
pub struct Opened<'a> {
    pub key: Option<Key<'a>>,
    pub content: Content<'a>,
    pub csv: Option<Csv>,
    /// Debezium's operation, if the record had its envelope.
    pub operation: Option<Operation>,
    /// The row before an update or a delete, if the database has logged it. Otherwise this is null.
    pub before: Value<'a>,
    pub key_change: KeyChange<'a>,
    /// Where a change of key is in the database's log.
    pub log_position: Option<i64>,
}

/// Opens the records of one stream.
pub struct Opener {
    /// These read the keys and the values.
    readers: Option<(Reader, Reader)>,
    key_form: KeyForm,
    pub envelope: Envelope,
    is_upsert: bool,
}

impl Source {
    pub fn envelope(&self) -> Envelope {
        self.decoding.as_ref().map_or(Envelope::None, |decoding| decoding.envelope)
    }

    /// Returns the dialect of the records' JSON, where it has no schema.
    pub(crate) fn dialect(&self) -> Dialect {
        if self.envelope() == Envelope::None { Dialect::Plain } else { Dialect::Connect }
    }

    /// Returns the sides of a record whose schemas the table needs.
    pub fn sides(&self) -> Vec<Side> {
        let Some(decoding) = &self.decoding else { return Vec::new() };
        let key = (self.keys != KeyForm::Bytes).then_some(Side::Key);
        let value = decoding.given.is_none().then_some(Side::Value);
        key.into_iter().chain(value).collect()
    }
}

impl<'a> Key<'a> {
    pub fn plain(bytes: &'a [u8]) -> Self {
        Self { bytes, decoded: None }
    }

    /// Returns the key as the `_key` column has it. `buffer` is only working space.
    #[inline]
    pub fn text<'b>(&'b self, buffer: &'b mut Vec<u8>) -> Cow<'b, str> {
        let Some(decoded) = &self.decoded else { return keys::text_of_bytes(self.bytes) };
        buffer.clear();
        keys::write_text(decoded, buffer);
        String::from_utf8_lossy(buffer)
    }

    /// Returns the key in a form that a primary key can be read from.
    pub fn readable(&self) -> Cow<'a, [u8]> {
        self.decoded.as_ref().map_or(self.bytes.into(), |decoded| decoded.to_json().into_bytes().into())
    }
}

impl<'a> Opened<'a> {
    pub fn new(key: Option<Key<'a>>, content: Content<'a>) -> Self {
        let key_change = KeyChange::default();
        Self { key, content, csv: None, operation: None, before: Value::Null, key_change, log_position: None }
    }

    /// Fills in the content from a value that has been decoded.
    #[inline]
    fn set_value(&mut self, decoded: Decoded<'a>, envelope: Envelope, is_upsert: bool) -> Result<(), String> {
        self.content = match envelope {
            _ if decoded.value.is_null() => Content::Delete,
            Envelope::Debezium => self.take_change(Change::open(decoded)?)?,
            Envelope::Connect if is_upsert && is_marked_deleted(&decoded.value) => Content::Delete,
            _ => Content::Row(decoded),
        };
        Ok(())
    }

    fn take_change(&mut self, change: Change<'a>) -> Result<Content<'a>, String> {
        self.operation = Some(change.operation);
        if self.key_change.leaves_key || self.key_change.old_key.is_some() {
            self.log_position = change.log_position();
        }
        self.before = change.before;
        Ok(match change.operation {
            Operation::Insert | Operation::Update => {
                if change.after.record().is_none()
                    && !matches!(change.after.value, Value::Untyped(row) if row.starts_with('{'))
                {
                    return Err("the change has no row as its after".into());
                }
                Content::Row(change.after)
            }
            Operation::Delete => Content::Delete,
            Operation::Truncate => Content::Truncate,
            Operation::Other => return Err("the change is not an insert, an update, a delete or a truncate".into()),
        })
    }
}

fn is_marked_deleted(row: &Value<'_>) -> bool {
    let may_have_mark = !matches!(row, Value::Untyped(object) if !object.contains(DELETED_FIELD));
    may_have_mark && row.field(DELETED_FIELD).is_some_and(|mark| mark.to_plain_text() == "true")
}

impl Opener {
    pub fn new(source: &Source, is_upsert: bool) -> Self {
        let readers =
            source.decoding.as_ref().map(|decoding| (Reader::new(decoding, Side::Key), Reader::of_rows(decoding)));
        Self { readers, key_form: source.keys, envelope: source.envelope(), is_upsert }
    }

    #[inline]
    pub fn open<'a>(&'a mut self, record: RecordRef<'a>) -> Result<Opened<'a>, Failure> {
        let body = record.body;
        let content = body.value().map_or(Content::Delete, Content::Plain);
        let mut opened = Opened::new(body.key().map(Key::plain), content);
        let mut headers = SchemaHeaders::default();
        if body.headers().next().is_some() {
            opened.csv = Csv::of(record);
            headers = SchemaHeaders::of(body);
            if self.envelope != Envelope::None {
                opened.key_change = KeyChange::of(body);
            }
        }
        let Some((keys, values)) = &mut self.readers else { return Ok(opened) };
        if let Some(key) = &mut opened.key {
            key.decoded = decode_key(keys, self.key_form, self.is_upsert, key.bytes, headers.key)?;
        }
        if let Content::Plain(bytes) = opened.content {
            match values.read(bytes, headers.value)? {
                Some(decoded) => opened.set_value(decoded, self.envelope, self.is_upsert)?,
                None if self.envelope == Envelope::None => {}
                None if bytes.trim_ascii() == b"null" => opened.content = Content::Delete,
                None => opened.set_value(Decoded::untyped(json::object_text(bytes)?), self.envelope, self.is_upsert)?,
            }
        }
        Ok(opened)
    }

    /// Opens a key by itself. `header` is its record's `__key_schema_id`.
    pub fn open_key<'a>(&'a mut self, bytes: &'a [u8], header: Option<&'a [u8]>) -> Result<Key<'a>, Failure> {
        let Some((keys, _)) = &mut self.readers else { return Ok(Key::plain(bytes)) };
        Ok(Key { bytes, decoded: decode_key(keys, self.key_form, self.is_upsert, bytes, header)? })
    }
}

#[inline]
fn decode_key<'a>(
    reader: &'a mut Reader,
    form: KeyForm,
    is_upsert: bool,
    bytes: &'a [u8],
    header: Option<&'a [u8]>,
) -> Result<Option<Value<'a>>, Failure> {
    if form == KeyForm::Bytes {
        return Ok(None);
    }
    match reader.read(bytes, header) {
        Ok(decoded) => Ok(decoded.map(|decoded| decoded.value)),
        Err(Failure::Invalid(_)) if form == KeyForm::Unknown || !is_upsert => Ok(None),
        Err(failure) => Err(failure),
    }
}
