//! Tests that decode through the crate's public types, and the setup that all its tests share.

mod bad_input;
mod debezium;
mod framing;
mod keys;
mod types;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use num_bigint::BigInt;
use serde_json::{Value as Json, json};

use crate::{Decoding, Envelope, Failure, Format, Reader, Schema, SchemaId, SchemaSource, Side, Value};

pub fn compile(format: Format, text: &str) -> Result<Schema, String> {
    Schema::compile(SchemaSource { format, text: text.into(), references: Vec::new() })
}

/// Returns a way of decoding in which the schemas have the ids 1, 2 and so on.
pub fn registry(format: Format, schemas: &[&str]) -> Decoding {
    let decoding = Decoding::default();
    for (text, id) in schemas.iter().zip(1..) {
        let schema = compile(format, text).unwrap_or_else(|error| panic!("{error}: {text}"));
        decoding.known.insert(SchemaId::Number(id), Ok(Arc::new(schema)), Instant::now());
    }
    decoding
}

pub fn connect() -> Decoding {
    Decoding { envelope: Envelope::Connect, ..Decoding::default() }
}

pub fn framed(id: u8, body: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, id], body].concat()
}

/// Frames the body of a file's first message.
pub fn framed_message(id: u8, body: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, id, 0], body].concat()
}

pub fn wrapped(schema: &str, payload: &str) -> Vec<u8> {
    format!(r#"{{"schema":{schema},"payload":{payload}}}"#).into()
}

/// Encodes a `long` of Avro.
pub fn long(value: i64) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::encode_varint(((value << 1) ^ (value >> 63)) as u64, &mut out);
    out
}

/// Encodes a `string` or `bytes` of Avro.
pub fn with_length(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&long(bytes.as_ref().len() as i64), bytes.as_ref()].concat()
}

/// Encodes a field of Protobuf that has a length.
pub fn delimited(number: u32, content: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(number, &content.to_vec(), &mut out);
    out
}

/// Decodes a value, and returns its JSON or the reason why it is invalid.
pub fn json_of(decoding: &Decoding, bytes: &[u8]) -> Result<String, String> {
    match Reader::new(decoding, Side::Value).read(bytes, None) {
        Ok(decoded) => Ok(decoded.ok_or("it is not decoded")?.value.to_json()),
        Err(Failure::Invalid(reason)) => Err(reason),
        Err(Failure::NeedsSchema(id)) => Err(format!("it needs schema {id}")),
    }
}

/// Describes a single value by its type and its content, for comparison with [`describe`].
pub fn scalar(kind: &str, content: impl Display) -> Json {
    json!(format!("{kind} {content}"))
}

/// Describes a decoded value in a form that tells every type apart, which its JSON does not.
pub fn describe(value: &Value<'_>) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Boolean(value) => scalar("boolean", value),
        Value::Integer(value) => scalar("integer", value),
        Value::Double(value) => scalar("double", format!("{value:?}")),
        Value::Decimal { digits, scale } => scalar("decimal", format!("{digits}/{scale}")),
        Value::LongDecimal(text) => {
            let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
            let digits: BigInt = format!("{whole}{fraction}").parse().unwrap();
            scalar("decimal", format!("{digits}/{}", fraction.len()))
        }
        Value::Text(text) => scalar("text", text),
        Value::Json(text) => scalar("json", text),
        Value::Untyped(text) => scalar("untyped", text),
        Value::Bytes(bytes) => scalar("bytes", format!("{bytes:?}")),
        Value::Uuid(id) => scalar("uuid", id),
        Value::Date(days) => scalar("date", days),
        Value::Time(nanos) => scalar("time", nanos),
        Value::Timestamp(time) => scalar("timestamp", time.to_nanos()),
        Value::List(items) => items.iter().map(describe).collect(),
        Value::Map(entries) => {
            assert!(entries.is_sorted_by(|(one, _), (other, _)| one < other));
            json!({"map": Json::from_iter(entries.iter().map(|(key, value)| (key.to_string(), describe(value))))})
        }
        Value::Struct(record, values) => {
            json!({"struct": Vec::from_iter(record.names().zip(values.iter().map(describe)))})
        }
    }
}

/// Returns a number of any length, and often one at the end of the range.
pub fn random_long(random: &mut fastrand::Rng) -> i64 {
    match random.u8(..12) {
        0 => i64::MIN,
        1 => i64::MAX,
        2 => 0,
        _ => random.i64(..) >> random.u32(..64),
    }
}

pub fn random_double(random: &mut fastrand::Rng) -> f64 {
    let any = f64::from_bits(random.u64(..));
    let usual = random.f64() * 100.0;
    random.choice([any, usual, usual, 0.0, -0.0, f64::NAN, f64::NEG_INFINITY]).unwrap()
}

pub fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| random.u8(..)).collect()
}

pub fn random_text(random: &mut fastrand::Rng) -> String {
    let len = random.choice([0, 1, 1, 3, 70]).unwrap();
    (0..len).map(|_| random.choice(['a', 'b', '"', '\0', 'é', '🦀']).unwrap()).collect()
}
