//! Confluent's framing, which says which of a registry's schemas a key or a value was written with.
//!
//! ```text
//! 00  ID, 4 bytes, big-endian    [indexes]  body
//! 01  GUID, 16 bytes             [indexes]  body
//! ```
//!
//! Only Protobuf has the indexes, which choose a message of the schema's file. They are zigzag varints: a count, and
//! then that many indexes. A count of 0 stands for the first message. All that comes before the body may be in a header
//! instead.

use std::fmt;

use uuid::Uuid;
use weirgate_record::Body;

use crate::zigzag::take_long;

/// Kafka's own serializers write a long in 8 bytes, and a UUID may be written in 16. Such a key may well begin with a
/// zero, so it is taken for a frame only if its id is below this.
const MAX_ID_IN_LOOKALIKE_KEY: u32 = 1 << 24;

/// Names a schema in a registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid(Uuid),
}

/// Says whether some bytes are a record's key or its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Key,
    Value,
}

/// The headers in which a record may have its frames.
#[derive(Clone, Copy, Default)]
pub struct SchemaHeaders<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

/// A key or a value, with the id of its schema.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub id: SchemaId,
    /// What follows the id, if that is in a header.
    rest_of_header: Option<&'a [u8]>,
    /// The body, which still begins with any indexes that are not in a header.
    pub body: &'a [u8],
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

impl Side {
    /// Returns the side whose schema a header of this name gives, or `None` for any other header.
    #[inline]
    pub fn of_header(name: &[u8]) -> Option<Self> {
        match name {
            b"__key_schema_id" => Some(Self::Key),
            b"__value_schema_id" => Some(Self::Value),
            _ => None,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Key { "key" } else { "value" })
    }
}

impl<'a> SchemaHeaders<'a> {
    #[inline]
    pub fn of(body: Body<'a>) -> Self {
        Self::among(body.headers())
    }

    /// Finds the headers by their names. As in Kafka's clients, the last of a name counts.
    #[inline]
    pub fn among(headers: impl Iterator<Item = (impl AsRef<[u8]>, Option<&'a [u8]>)>) -> Self {
        let mut found = Self::default();
        for (name, value) in headers {
            match Side::of_header(name.as_ref()) {
                Some(Side::Key) => found.key = value,
                Some(Side::Value) => found.value = value,
                None => {}
            }
        }
        found
    }

    /// Returns the id that one side of a record names, if any. The record has these headers, this key and this value.
    #[inline]
    pub fn id_of(&self, side: Side, key: Option<&[u8]>, value: Option<&[u8]>) -> Option<SchemaId> {
        match side {
            Side::Key => SchemaId::of(side, key?, self.key),
            Side::Value => SchemaId::of(side, value?, self.value),
        }
    }
}

/// Splits an id from the start of `bytes`. No registry gives a schema the id 0, or a negative one.
#[inline]
fn split_id(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    match bytes.split_first()? {
        (0, rest) => {
            let (id, rest) = rest.split_first_chunk()?;
            let id = i32::from_be_bytes(*id);
            (id > 0).then_some((SchemaId::Number(id as u32), rest))
        }
        (1, rest) => rest.split_first_chunk().map(|(guid, rest)| (SchemaId::Guid(Uuid::from_bytes(*guid)), rest)),
        _ => None,
    }
}

impl SchemaId {
    /// Returns the id in the frame of a key or a value, if it has one. `header` is that side's schema header.
    #[inline]
    pub fn of(side: Side, bytes: &[u8], header: Option<&[u8]>) -> Option<Self> {
        Frame::of(side, bytes, header).map(|frame| frame.id)
    }

    /// Returns the id that one side of a stored record names, if any.
    #[inline]
    pub fn in_body(body: Body<'_>, side: Side) -> Option<Self> {
        SchemaHeaders::of(body).id_of(side, body.key(), body.value())
    }
}

impl<'a> Frame<'a> {
    /// Returns `None` if the key or value is not framed.
    #[inline]
    pub fn of(side: Side, bytes: &'a [u8], header: Option<&'a [u8]>) -> Option<Self> {
        if let Some((id, rest)) = header.and_then(split_id) {
            return Some(Self { id, rest_of_header: Some(rest), body: bytes });
        }
        let (id, body) = split_id(bytes)?;
        let is_lookalike = side == Side::Key
            && matches!(bytes.len(), 8 | 16)
            && matches!(id, SchemaId::Number(number) if number >= MAX_ID_IN_LOOKALIKE_KEY);
        (!is_lookalike).then_some(Self { id, rest_of_header: None, body })
    }

    pub fn is_in_header(&self) -> bool {
        self.rest_of_header.is_some()
    }

    /// Returns the indexes of a Protobuf message, and the body that follows them. The first message has none.
    #[inline]
    pub fn split_indexes(&self) -> Option<(Vec<usize>, &'a [u8])> {
        let mut rest = self.rest_of_header.unwrap_or(self.body);
        let count = if rest.is_empty() { 0 } else { usize::try_from(take_long(&mut rest).ok()?).ok()? };
        let mut indexes = Vec::new();
        // Each index takes a byte, so a false count soon fails.
        for _ in 0..count {
            indexes.push(take_long(&mut rest).ok()?.try_into().ok()?);
        }
        Some((indexes, if self.is_in_header() { self.body } else { rest }))
    }
}
