//! How keys that have schemas are compared, shown and typed.

use super::{framed, framed_message, registry, wrapped};
use crate::keys::TypedKey;
use crate::{Decoding, Format, TextDecoder};

const AVRO_KEYS: [&str; 3] = [
    r#"{"type":"record","name":"K","fields":[{"name":"id","type":"int"}]}"#,
    r#"{"type":"record","name":"L","fields":[{"name":"zone","type":["null","string"]},{"name":"id","type":"long"}]}"#,
    r#"{"type":"record","name":"M","fields":[{"name":"id","type":"long"},{"name":"zone","type":"string"}]}"#,
];
const PROTOBUF_KEYS: [&str; 2] = [
    r#"syntax = "proto3"; message K { int32 id = 1; }"#,
    r#"syntax = "proto3"; message K { uint64 id = 1; string zone = 2; }"#,
];
const CONNECT_KEY: &str = r#"{"type":"struct","fields":[{"field":"id","type":"int32"}]}"#;

/// Returns each way in which the key whose `id` is 7 may be written.
fn keys_with_id_7() -> Vec<(Decoding, Vec<u8>)> {
    let avro = registry(Format::Avro, &AVRO_KEYS);
    let protobuf = registry(Format::Protobuf, &PROTOBUF_KEYS);
    vec![
        (avro.clone(), framed(1, b"\x0e")),
        (avro, framed(2, b"\0\x0e")),
        (protobuf.clone(), framed_message(1, b"\x08\x07")),
        (protobuf, framed_message(2, b"\x08\x07")),
        (registry(Format::Json, &["{}"]), framed(1, br#"{ "zone": null, "id": 7 }"#)),
        (Decoding::default(), wrapped(CONNECT_KEY, r#"{"id":7}"#)),
        (Decoding::default(), wrapped("null", r#"{"id":7}"#)),
        (Decoding::default(), br#"{"id":7}"#.into()),
    ]
}

#[test]
fn one_key_is_the_same_under_each_schema() {
    for (decoding, key) in keys_with_id_7() {
        let mut decoder = TextDecoder::new(&decoding);
        assert_eq!(decoder.comparable_key(&key, None), br#"{"id":7}"#);
        assert_eq!(decoder.typeable_key(&key, None), r#"{"id":7}"#);
    }
}

#[test]
fn a_key_is_named_by_its_json_or_by_its_only_value() {
    for (decoding, key) in keys_with_id_7() {
        let mut decoder = TextDecoder::new(&decoding);
        let mut is_named_by = |typed: &str| decoder.key_matches(&TypedKey::new(typed.as_bytes()), &key, None);
        assert_eq!(["7", r#"{"id":7}"#, r#"{ "id": "7" }"#].map(&mut is_named_by), [true; 3], "{key:?}");
        assert_eq!(["70", "", r#"{"id":8}"#, r#"{"id":7,"zone":"a"}"#].map(&mut is_named_by), [false; 4], "{key:?}");
    }
}

#[test]
fn the_text_of_a_key_never_changes() {
    let avro = registry(Format::Avro, &AVRO_KEYS);
    let protobuf = registry(Format::Protobuf, &PROTOBUF_KEYS);
    let single = registry(Format::Avro, &[r#""string""#, r#""long""#, r#""bytes""#]);
    for (decoding, key, expected) in [
        (&avro, framed(2, b"\x02\x02a\x0e"), r#"{"id":7,"zone":"a"}"#),
        (&avro, framed(3, b"\x0e\x02a"), r#"{"id":7,"zone":"a"}"#),
        (&avro, framed(3, b"\0\0"), r#"{"id":0,"zone":""}"#),
        (&protobuf, framed_message(1, b""), r#"{"id":0}"#),
        (&protobuf, framed_message(2, b""), r#"{"id":0}"#),
        (&single, framed(1, b"\x04u1"), "u1"),
        (&single, framed(2, b"\x0e"), "7"),
        (&single, framed(3, b"\xff\x01"), "base64:/wE="),
    ] {
        let mut decoder = TextDecoder::new(decoding);
        assert_eq!(decoder.comparable_key(&key, None), expected.as_bytes(), "{expected}");
        assert!(decoder.key_matches(&TypedKey::new(expected.as_bytes()), &key, None), "{expected}");
    }
}
