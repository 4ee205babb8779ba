//! Reads and writes the Protocol Buffers fields of a `Record` directly, so that a record needs no allocation.
//!
//! Each field starts with a *key*: a varint that holds the field's tag above three bits for its wire type.

use prost::encoding::{DecodeContext, WireType, decode_varint, encoded_len_varint, skip_field};

// The tags of the fields of a `Record`.
pub const OFFSET: u32 = 1;
pub const TIMESTAMP: u32 = 2;
pub const KEY: u32 = 3;
pub const VALUE: u32 = 4;
pub const HEADER: u32 = 5;

// The tags of the fields of a `Header`.
pub const HEADER_NAME: u32 = 1;
pub const HEADER_VALUE: u32 = 2;

const WIRE_TYPE_BITS: u32 = 3;
const WIRE_TYPE_MASK: u32 = 0b111;
/// This bit is set in every byte of a varint but the last. The other seven bits hold the number.
const CONTINUATION_BIT: u8 = 0x80;

/// The value of one field, by its wire type.
pub enum FieldValue<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    /// The field has a wire type that no field of a record has, and its value was skipped.
    Skipped,
}

/// Removes a varint from the front of `rest`. Returns `None` if the varint is malformed.
///
/// The one-byte case is handled here, because most numbers in a record have one byte and prost's decoder is not
/// inlined.
#[inline(always)]
fn take_varint(rest: &mut &[u8]) -> Option<u64> {
    match **rest {
        [byte @ ..CONTINUATION_BIT, ref after @ ..] => {
            *rest = after;
            Some(byte.into())
        }
        _ => decode_varint(rest).ok(),
    }
}

/// Removes a field from the front of `rest`, and returns its tag and its value. Returns `None` if the field is
/// malformed or `rest` is empty.
#[inline(always)]
pub fn take_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, FieldValue<'a>)> {
    let key = u32::try_from(take_varint(rest)?).ok()?;
    let tag = key >> WIRE_TYPE_BITS;
    if tag == 0 {
        return None;
    }
    let value = match WireType::try_from(u64::from(key & WIRE_TYPE_MASK)).ok()? {
        WireType::Varint => FieldValue::Varint(take_varint(rest)?),
        WireType::LengthDelimited => {
            let len = take_varint(rest)?.try_into().ok()?;
            FieldValue::Bytes(rest.split_off(..len)?)
        }
        other => {
            skip_field(other, tag, rest, DecodeContext::default()).ok()?;
            FieldValue::Skipped
        }
    };
    Some((tag, value))
}

/// Returns the key of a field. The tag must be under 16, so that the key is one byte.
#[inline]
pub fn one_byte_key(tag: u32, wire_type: WireType) -> u8 {
    (tag << WIRE_TYPE_BITS) as u8 | wire_type as u8
}

/// Appends a field's key and then `number`, which is a varint field's value or a length-delimited field's length.
/// The tag must be under 16.
#[inline]
pub fn put_key_and_varint(out: &mut Vec<u8>, tag: u32, wire_type: WireType, mut number: u64) {
    out.push(one_byte_key(tag, wire_type));
    while number >= u64::from(CONTINUATION_BIT) {
        out.push(number as u8 | CONTINUATION_BIT);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Appends a length-delimited field, unless `bytes` is `None`. The tag must be under 16.
#[inline]
pub fn put_bytes(out: &mut Vec<u8>, tag: u32, bytes: Option<&[u8]>) {
    if let Some(bytes) = bytes {
        put_key_and_varint(out, tag, WireType::LengthDelimited, bytes.len() as u64);
        out.extend_from_slice(bytes);
    }
}

/// Returns the encoded length of a length-delimited field: its one-byte key, its length and its content.
#[inline]
pub fn field_len(content_len: usize) -> usize {
    1 + encoded_len_varint(content_len as u64) + content_len
}
