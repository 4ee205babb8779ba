//! Debezium's envelope, and its placeholder for an unchanged large value.

use super::{framed, registry, wrapped};
use crate::debezium::{Change, Operation, is_envelope, is_placeholder, outline_of_row, read_untyped_decimal};
use crate::{Decoded, Decoding, Envelope, Format, Reader, SchemaHeaders, TextDecoder, Value};

const CONNECT_ENVELOPE: &str = r#"{"type":"struct","fields":[
    {"field":"before","type":"struct","fields":[{"field":"id","type":"int32"}]},
    {"field":"after","type":"struct","fields":[{"field":"id","type":"int32"}]},
    {"field":"source","type":"struct","fields":[{"field":"lsn","type":"int64"}]},
    {"field":"op","type":"string"}]}"#;
const AVRO_ENVELOPE: &str = r#"{"type":"record","name":"db.Envelope","fields":[
    {"name":"before","type":["null",{"type":"record","name":"Value","fields":[{"name":"id","type":"int"}]}]},
    {"name":"after","type":["null","Value"]},
    {"name":"source","type":{"type":"record","name":"Source","fields":[{"name":"lsn","type":"long"}]}},
    {"name":"op","type":"string"}]}"#;

fn debezium() -> Decoding {
    Decoding { envelope: Envelope::Debezium, ..registry(Format::Avro, &[AVRO_ENVELOPE]) }
}

#[test]
fn a_change_is_the_same_in_json_with_a_schema_without_one_and_in_avro() {
    let decoding = debezium();
    let mut reader = Reader::of_rows(&decoding);
    let mut decoder = TextDecoder::new(&decoding);
    let row = (r#"{"id":7}"#, &b"\x02\x0e"[..]);
    let none = ("null", &b"\0"[..]);
    for (op, (before, avro_before), (after, avro_after), operation) in [
        ("c", none, row, Operation::Insert),
        ("r", none, row, Operation::Insert),
        ("u", row, row, Operation::Update),
        ("d", row, none, Operation::Delete),
        ("t", none, none, Operation::Truncate),
        ("m", none, none, Operation::Other),
    ] {
        let payload = format!(r#"{{"before":{before},"after":{after},"source":{{"lsn":5}},"op":"{op}"}}"#);
        let expected = format!(r#"{{"op":"{op}","before":{before},"after":{after},"source":{{"lsn":5}}}}"#);
        let avro = framed(1, &[avro_before, avro_after, b"\x0a\x02", op.as_bytes()].concat());
        for bytes in [wrapped(CONNECT_ENVELOPE, &payload), avro, payload.clone().into()] {
            let text = decoder.decode(None, Some(&bytes), SchemaHeaders::default());
            assert_eq!((text.value, text.error), (Some(expected.as_bytes()), None));

            let envelope = reader.read(&bytes, None).unwrap().unwrap_or(Decoded::untyped(&payload));
            assert!(is_envelope(&envelope.value));
            let first_column = outline_of_row(&envelope).map(|row| row.columns().remove(0).name);
            assert_eq!(first_column.as_deref(), (bytes != payload.as_bytes()).then_some("id"));
            let change = Change::open(envelope).unwrap();
            assert_eq!((change.operation, change.log_position()), (operation, Some(5)));
            assert_eq!(change.after.value.to_json(), after);
        }
    }
}

#[test]
fn a_null_payload_is_a_tombstone_and_a_plain_row_is_no_change() {
    let mut decoder = TextDecoder::new(&debezium());
    let tombstone = wrapped(CONNECT_ENVELOPE, "null");
    let text = decoder.decode(None, Some(&tombstone), SchemaHeaders::default());
    assert_eq!((text.value, text.error), (None, None));
    let error = decoder.decode(None, Some(br#"{"id":7}"#), SchemaHeaders::default()).error.unwrap();
    assert!(error.starts_with("the value is not a Debezium change"), "{error}");
}

#[test]
fn the_placeholder_is_known_in_each_of_its_forms() {
    let text = r#""__debezium_unavailable_value""#;
    let base64 = r#""X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==""#;
    let numbers = serde_json::to_string(&b"__debezium_unavailable_value").unwrap();
    let hstore = serde_json::to_string(&format!("{{{text}:{text}}}")).unwrap();
    let string = r#"{"type":"string"}"#;
    let json = r#"{"type":"string","name":"io.debezium.data.Json"}"#;
    let uuid = r#"{"type":"string","name":"io.debezium.data.Uuid"}"#;
    let list = |items: &str| format!(r#"{{"type":"array","items":{items}}}"#);
    let mut reader = Reader::of_rows(&debezium());
    for (schema, payload, expected) in [
        (string, text, true),
        (json, text, true),
        (json, &hstore, true),
        (r#"{"type":"bytes"}"#, base64, true),
        (&list(string), &format!("[{text}]"), true),
        (&list(r#"{"type":"bytes"}"#), &format!("[{base64}]"), true),
        (&list(r#"{"type":"int64"}"#), &numbers, true),
        (&list(r#"{"type":"int32","name":"io.debezium.time.Date"}"#), &numbers, true),
        (&list(uuid), r#"["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]"#, true),
        (&list(uuid), r#"["b68a35a7-17ad-35b3-af2a-ae46edb4545b"]"#, false),
        (&list(string), &format!("[{text},{text}]"), false),
        (string, r#""__debezium_unavailable_values""#, false),
        (string, "null", false),
    ] {
        let bytes = wrapped(schema, payload);
        assert_eq!(is_placeholder(&reader.read(&bytes, None).unwrap().unwrap().value), expected, "{payload}");
        assert_eq!(is_placeholder(&Value::Untyped(payload)), expected, "{payload}");
    }
}

#[test]
fn a_decimal_with_no_schema_takes_its_own_scale_or_its_columns() {
    for (raw, expected) in [
        (r#""+y4=""#, Some("-12.34")),
        (r#"{"scale":3,"value":"+y4="}"#, Some("-1.234")),
        (r#""12.34""#, None),
        (r#""""#, None),
        ("1234", None),
    ] {
        assert_eq!(read_untyped_decimal(raw, 2).as_deref(), expected, "{raw}");
    }
}
