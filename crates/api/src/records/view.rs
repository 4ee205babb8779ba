//! Reads one encoded record in place, and measures a record against the size limit.

use std::fmt;

use super::wire::{FieldValue, HEADER, HEADER_NAME, HEADER_VALUE, KEY, OFFSET, TIMESTAMP, VALUE, take_field};
use crate::Record;

/// Each header adds this much to a record's size, besides its name and its value.
const HEADER_OVERHEAD_BYTES: usize = 8;

/// A header's name, and its value unless that is null.
pub type HeaderView<'a> = (&'a str, Option<&'a [u8]>);

/// A record whose key, value and headers are borrowed from its encoded message.
#[derive(Clone, Copy, Default)]
pub struct RecordView<'a> {
    pub offset: u64,
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The encoded message from its first header to its end, or nothing if it has no header. Other fields may lie
    /// between the headers.
    from_first_header: &'a [u8],
}

/// Parses an encoded `Header`. Returns `None` if it is malformed.
fn parse_header(mut rest: &[u8]) -> Option<HeaderView<'_>> {
    let mut name = "";
    let mut value = None;
    while !rest.is_empty() {
        match take_field(&mut rest)? {
            (HEADER_NAME, FieldValue::Bytes(bytes)) => name = str::from_utf8(bytes).ok()?,
            (HEADER_VALUE, FieldValue::Bytes(bytes)) => value = Some(bytes),
            // A known field with the wrong wire type is an error, and an unknown field is ignored.
            (HEADER_NAME | HEADER_VALUE, _) => return None,
            _ => {}
        }
    }
    Some((name, value))
}

impl<'a> RecordView<'a> {
    /// Parses an encoded `Record`. Returns `None` if the record or any of its headers is malformed.
    #[inline]
    pub(super) fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut record = Self::default();
        while !rest.is_empty() {
            let from_this_field = rest;
            match take_field(&mut rest)? {
                (OFFSET, FieldValue::Varint(offset)) => record.offset = offset,
                (TIMESTAMP, FieldValue::Varint(timestamp)) => record.timestamp = Some(timestamp as i64),
                (KEY, FieldValue::Bytes(key)) => record.key = Some(key),
                (VALUE, FieldValue::Bytes(value)) => record.value = Some(value),
                (HEADER, FieldValue::Bytes(header)) => {
                    // The header is only checked here. `headers` parses it again on demand.
                    parse_header(header)?;
                    if record.from_first_header.is_empty() {
                        record.from_first_header = from_this_field;
                    }
                }
                // A known field with the wrong wire type is an error, and an unknown field is ignored.
                (OFFSET..=HEADER, _) => return None,
                _ => {}
            }
        }
        Some(record)
    }

    /// Returns the name and the value of each header, in order.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = HeaderView<'a>> + Clone + use<'a> {
        let mut rest = self.from_first_header;
        let fields = std::iter::from_fn(move || if rest.is_empty() { None } else { take_field(&mut rest) });
        fields.filter_map(|field| match field {
            (HEADER, FieldValue::Bytes(header)) => parse_header(header),
            _ => None,
        })
    }

    /// Returns the same size as [`Record::size`] does for an owned record.
    #[inline]
    pub fn size(&self) -> usize {
        record_size(self.key, self.value, self.headers())
    }
}

impl fmt::Debug for RecordView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| bytes.escape_ascii().to_string());
        let headers: Vec<_> = self.headers().map(|(name, value)| (name, text(value))).collect();
        f.debug_struct("Record")
            .field("offset", &self.offset)
            .field("timestamp", &self.timestamp)
            .field("key", &text(self.key))
            .field("value", &text(self.value))
            .field("headers", &headers)
            .finish()
    }
}

#[inline]
fn record_size<'a>(key: Option<&[u8]>, value: Option<&[u8]>, headers: impl Iterator<Item = HeaderView<'a>>) -> usize {
    let len = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let header_bytes: usize = headers.map(|(name, value)| HEADER_OVERHEAD_BYTES + name.len() + len(value)).sum();
    len(key) + len(value) + header_bytes
}

impl Record {
    pub(super) fn header_views(&self) -> impl Iterator<Item = HeaderView<'_>> {
        self.headers.iter().map(|header| (header.name.as_str(), header.value.as_deref()))
    }

    /// Returns the number of bytes that count against [`crate::limits::RECORD_BYTES`]: those of the key, the value and
    /// the headers, and 8 more for each header.
    #[inline]
    pub fn size(&self) -> usize {
        record_size(self.key.as_deref(), self.value.as_deref(), self.header_views())
    }
}
