//! How a record's schema is found: by a frame, by a header, among references, or because the user has given it.

use std::sync::Arc;
use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;
use uuid::Uuid;

use super::{compile, framed, framed_message, json_of, registry};
use crate::{
    Decoding, Failure, Format, Reader, Schema, SchemaFile, SchemaHeaders, SchemaId, SchemaSource, Side, imports_of,
};

const GUID: [u8; 16] = [7; 16];
const MESSAGES: &str = r#"syntax = "proto3"; package p;
    message First { int32 first = 1; map<string, int32> tags = 2; message Inner { int32 inner = 1; } }
    message Second { int32 second = 1; }"#;

/// Returns a way of decoding in which one schema has both the id 1 and [`GUID`].
fn with_guid(format: Format, text: &str) -> Decoding {
    let decoding = registry(format, &[text]);
    let schema = Arc::new(compile(format, text).unwrap());
    decoding.known.insert(SchemaId::Guid(Uuid::from_bytes(GUID)), Ok(schema), Instant::now());
    decoding
}

#[test]
fn an_id_or_a_guid_may_be_before_the_body_or_in_a_header() {
    for (format, schema, indexes, body, expected) in [
        (Format::Avro, r#""long""#, &b""[..], &b"\x0e"[..], "7"),
        (Format::Avro, r#""string""#, b"", b"\x02a", r#""a""#),
        (Format::Avro, r#""bytes""#, b"", b"key", r#""a2V5""#),
        (Format::Json, "{}", b"", br#"{"id":7}"#, r#"{"id":7}"#),
        (Format::Protobuf, MESSAGES, b"\0", b"\x08\x07", r#"{"first":7,"tags":{}}"#),
        (Format::Protobuf, MESSAGES, b"\0", b"", r#"{"first":0,"tags":{}}"#),
        (Format::Protobuf, MESSAGES, b"\x02\0", b"\x08\x07", r#"{"first":7,"tags":{}}"#),
        (Format::Protobuf, MESSAGES, b"\x02\x02", b"\x08\x07", r#"{"second":7}"#),
        (Format::Protobuf, MESSAGES, b"\x04\0\0", b"\x08\x07", r#"{"inner":7}"#),
    ] {
        let decoding = with_guid(format, schema);
        for frame in [framed(1, indexes), [&[1][..], &GUID, indexes].concat()] {
            for side in [Side::Key, Side::Value] {
                let mut reader = Reader::new(&decoding, side);
                let prefixed = [&frame, body].concat();
                assert_eq!(reader.read(&prefixed, None).unwrap().unwrap().value.to_json(), expected);
                assert_eq!(reader.read(body, Some(&frame)).unwrap().unwrap().value.to_json(), expected);
            }
        }
    }
}

#[test]
fn the_indexes_count_the_entry_of_a_map_if_the_schema_declares_it() {
    let file = protox::file::File::from_source("a.proto", MESSAGES).unwrap();
    let descriptor = BASE64_STANDARD.encode(file.file_descriptor_proto().encode_to_vec());
    let source = r#"syntax = "proto3"; message First { repeated TagsEntry tags = 2;
        message TagsEntry { option map_entry = true; string key = 1; int32 value = 2; }
        message Inner { int32 inner = 1; } }"#;
    for schema in [&descriptor, source] {
        let decoding = registry(Format::Protobuf, &[schema]);
        assert_eq!(json_of(&decoding, &framed(1, b"\x04\0\x02\x08\x07")).unwrap(), r#"{"inner":7}"#);
        let with_tag = json_of(&decoding, &framed_message(1, b"\x12\x05\x0a\x01a\x10\x07")).unwrap();
        assert!(with_tag.ends_with(r#""tags":{"a":7}}"#), "{with_tag}");
    }
}

#[test]
fn bytes_that_only_begin_like_a_frame_have_no_id() {
    for (side, bytes) in [
        (Side::Value, &b"\0\0\0\x01"[..]),
        (Side::Value, b"\0\0\0\0\0a"),
        (Side::Value, b"\0\xff\0\0\x01a"),
        (Side::Value, &[1; 16]),
        (Side::Key, &7i64.to_be_bytes()),
        (Side::Key, &(1i64 << 50).to_be_bytes()),
    ] {
        assert_eq!(SchemaId::of(side, bytes, None), None, "{bytes:?}");
    }
}

#[test]
fn the_last_header_of_a_name_counts() {
    let headers = [("__value_schema_id", b"a"), ("__key_schema_id", b"b"), ("__value_schema_id", b"c"), ("x", b"d")];
    let found = SchemaHeaders::among(headers.into_iter().map(|(name, value)| (name, Some(&value[..]))));
    assert_eq!((found.key, found.value), (Some(&b"b"[..]), Some(&b"c"[..])));
}

#[test]
fn an_unknown_id_is_asked_for_and_a_refused_one_is_invalid() {
    let decoding = Decoding::default();
    let id = SchemaId::Number(9);
    let failure = || Reader::new(&decoding, Side::Value).read(&framed(9, b"a"), None).err();
    assert_eq!(failure(), Some(Failure::NeedsSchema(id)));
    decoding.known.insert(id, Err("there is none".into()), Instant::now());
    assert_eq!(failure(), Some("the value has the schema id 9, and there is none".into()));
}

#[test]
fn a_schema_may_use_its_references() {
    let importing = r#"import "a.proto"; import "confluent/meta.proto";
        message M { optional p.Second m = 1 [(confluent.field_meta) = { params: [{ key: "}", value: "b" }] }]; }"#;
    assert_eq!(imports_of("m.proto", importing).unwrap(), ["a.proto"]);
    let record = r#"{"type":"record","name":"p.Second","fields":[{"name":"second","type":"int"}]}"#;
    let referring = r#"{"type":"record","name":"p.M","fields":[{"name":"m","type":"Second"}]}"#;
    for (format, text, referred, bytes) in [
        (Format::Protobuf, importing, MESSAGES, framed_message(1, b"\x0a\x02\x08\x07")),
        (Format::Avro, referring, record, framed(1, b"\x0e")),
    ] {
        assert!(compile(format, text).is_err());
        let references = vec![SchemaFile { name: "a.proto".into(), text: referred.into() }];
        let schema = Schema::compile(SchemaSource { format, text: text.into(), references }).unwrap();
        let decoding = Decoding::default();
        decoding.known.insert(SchemaId::Number(1), Ok(Arc::new(schema)), Instant::now());
        assert_eq!(json_of(&decoding, &bytes).unwrap(), r#"{"m":{"second":7}}"#);
    }
}

#[test]
fn a_given_schema_reads_values_with_and_without_a_frame() {
    for (format, text, message, frame, body, expected) in [
        (Format::Avro, r#""long""#, "", framed(9, b""), &b"\x0e"[..], "7"),
        (Format::Protobuf, MESSAGES, "Second", framed_message(9, b""), b"\x08\x07", r#"{"second":7}"#),
    ] {
        let source = SchemaSource { format, text: text.into(), references: Vec::new() };
        let given = Some(Arc::new(Schema::compile_given(source, message).unwrap()));
        let decoding = Decoding { given, ..Decoding::default() };
        assert_eq!(json_of(&decoding, body).unwrap(), expected);
        assert_eq!(json_of(&decoding, &[&frame, body].concat()).unwrap(), expected);
    }
}
