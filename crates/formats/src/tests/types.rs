//! The value and the column type of each logical type, in each format.

use super::{connect, delimited, framed, framed_message, json_of, long, registry, with_length, wrapped};
use crate::columns::{MAX_DEPTH, parse_stored_columns, write_columns};
use crate::{Decoding, Format, Reader, Side};

/// Decodes a struct whose only field is `v`, and returns that field as `TYPE = JSON`.
fn only_field(decoding: &Decoding, bytes: &[u8]) -> String {
    let mut reader = Reader::new(decoding, Side::Value);
    let decoded = reader.read(bytes, None).unwrap().unwrap();
    let columns = decoded.columns();
    assert_eq!(parse_stored_columns(&write_columns(&columns)).unwrap(), columns);
    format!("{} = {}", columns[0].kind, decoded.value.field("v").unwrap().to_json())
}

fn avro_field(kind: &str, body: &[u8]) -> String {
    let schema =
        format!(r#"{{"type":"record","name":"R","connect.name":"R","fields":[{{"name":"v","type":{kind}}}]}}"#);
    only_field(&registry(Format::Avro, &[&schema]), &framed(1, body))
}

fn connect_field(attributes: &str, json: &str) -> String {
    let schema = format!(r#"{{"type":"struct","fields":[{{"field":"v",{attributes}}}]}}"#);
    only_field(&connect(), &wrapped(&schema, &format!(r#"{{"v":{json}}}"#)))
}

#[test]
fn avro_has_its_logical_types() {
    const ID: &str = "00000000-0000-0000-0000-000000000102";
    let uuid = format!(r#"UUID = "{ID}""#);
    let cents = r#""decimal","precision":12,"scale":2"#;
    let fixed = |size: usize| format!(r#""fixed","name":"F","size":{size}"#);
    let plain = |name: &str| format!("\"{name}\"");
    for (written_as, logical, body, expected) in [
        (plain("bytes"), cents, with_length([0xfb, 0x2e]), "DECIMAL(12,2) = -12.34"),
        (fixed(3), cents, vec![0, 0, 0x80], "DECIMAL(12,2) = 1.28"),
        (fixed(20), cents, vec![0xff; 20], "DECIMAL(12,2) = -0.01"),
        (plain("bytes"), r#""decimal","precision":3"#, with_length([7]), "DECIMAL(3,0) = 7"),
        (
            fixed(17),
            r#""decimal","precision":40,"scale":1"#,
            [&[1][..], &[0; 16]].concat(),
            "TEXT = 34028236692093846346337460743176821145.6",
        ),
        (plain("bytes"), r#""big-decimal""#, with_length([2, 5, 6]), "DECIMAL(38,0) = 0.005"),
        (plain("string"), r#""uuid""#, with_length(ID), &uuid),
        (fixed(16), r#""uuid""#, 0x102u128.to_be_bytes().into(), &uuid),
        (plain("string"), r#""uuid""#, with_length("x"), r#"UUID = "x""#),
        (plain("int"), r#""date""#, long(-1), r#"DATE = "1969-12-31""#),
        (plain("int"), r#""time-millis""#, long(3_723_004), r#"TIME = "01:02:03.004""#),
        (plain("long"), r#""time-micros""#, long(1), r#"TIME = "00:00:00.000001""#),
        (plain("long"), r#""time-micros""#, long(i64::MAX), "TIME = 9223372036854775807"),
        (plain("long"), r#""timestamp-millis""#, long(-1), r#"TIMESTAMP = "1969-12-31T23:59:59.999Z""#),
        (plain("long"), r#""timestamp-micros""#, long(1), r#"TIMESTAMP(6) = "1970-01-01T00:00:00.000001Z""#),
        (plain("long"), r#""timestamp-nanos""#, long(i64::MAX), r#"TIMESTAMP(9) = "2262-04-11T23:47:16.854775807Z""#),
        (plain("long"), r#""local-timestamp-millis""#, long(1_000), r#"TIMESTAMP = "1970-01-01T00:00:01Z""#),
        (plain("long"), r#""local-timestamp-micros""#, long(1_000), r#"TIMESTAMP(6) = "1970-01-01T00:00:00.001Z""#),
        (plain("long"), r#""local-timestamp-nanos""#, long(1_000), r#"TIMESTAMP(9) = "1970-01-01T00:00:00.000001Z""#),
        (
            fixed(12),
            r#""duration""#,
            vec![1, 0, 0, 0, 2, 0, 0, 0, 0, 1, 0, 0],
            r#"MAP(TEXT, BIGINT) = {"days":2,"milliseconds":256,"months":1}"#,
        ),
        // A logical type that is unknown, or does not suit its type, is ignored.
        (plain("long"), r#""weight""#, long(5), "BIGINT = 5"),
        (plain("long"), r#""date""#, long(5), "BIGINT = 5"),
        (plain("bytes"), r#""decimal""#, with_length([7]), r#"BYTES = "Bw==""#),
    ] {
        assert_eq!(avro_field(&format!(r#"{{"type":{written_as},"logicalType":{logical}}}"#), &body), expected);
    }
}

#[test]
fn a_logical_type_does_not_make_a_column_too_deep() {
    let duration = r#"{"type":"fixed","name":"F","size":12,"logicalType":"duration"}"#;
    let lists = r#"{"type":"array","items":"#.repeat(MAX_DEPTH) + duration + &"}".repeat(MAX_DEPTH);
    assert_eq!(avro_field(&lists, &[0]), format!("JSON{} = []", "[]".repeat(MAX_DEPTH)));
}

#[test]
fn debeziums_times_are_the_same_in_json_and_in_avro() {
    for (name, number, expected) in [
        ("Date", 19_782, r#"DATE = "2024-02-29""#),
        ("Date", 2_146_033_979, r#"DATE = "infinity""#),
        ("Date", -2_147_472_691, r#"DATE = "-infinity""#),
        ("Time", 86_400_000, r#"TIME = "24:00:00""#),
        ("MicroTime", 45_296_789_012, r#"TIME = "12:34:56.789012""#),
        ("NanoTime", 1, r#"TIME = "00:00:00.000000001""#),
        ("Timestamp", 1_709_210_096_789, r#"TIMESTAMP = "2024-02-29T12:34:56.789Z""#),
        ("Timestamp", 9_223_372_036_825_200_000, r#"TIMESTAMP = "infinity""#),
        ("Timestamp", -9_223_372_036_832_400_000, r#"TIMESTAMP = "-infinity""#),
        ("MicroTimestamp", -1, r#"TIMESTAMP(6) = "1969-12-31T23:59:59.999999Z""#),
        ("MicroTimestamp", i64::MIN, r#"TIMESTAMP(6) = "-infinity""#),
        ("NanoTimestamp", 1, r#"TIMESTAMP(9) = "1970-01-01T00:00:00.000000001Z""#),
        ("MicroDuration", -5, "BIGINT = -5"),
    ] {
        let name = format!(r#""io.debezium.time.{name}""#);
        assert_eq!(connect_field(&format!(r#""type":"int64","name":{name}"#), &number.to_string()), expected);
        assert_eq!(avro_field(&format!(r#"{{"type":"long","connect.name":{name}}}"#), &long(number)), expected);
    }
}

#[test]
fn debeziums_strings_are_the_same_in_json_and_in_avro() {
    for (name, text, expected) in [
        ("time.ZonedTime", "22:30:00Z", r#"TIME = "22:30:00""#),
        ("time.IsoTime", "01:02:03.5Z", r#"TIME = "01:02:03.500""#),
        ("time.IsoDate", "2024-02-29Z", r#"DATE = "2024-02-29""#),
        ("time.IsoTimestamp", "2024-02-29T01:00:00Z", r#"TIMESTAMP(6) = "2024-02-29T01:00:00Z""#),
        ("time.ZonedTimestamp", "2024-02-29T01:00:00.5+02:00", r#"TIMESTAMP(6) = "2024-02-28T23:00:00.5Z""#),
        ("time.ZonedTimestamp", "infinity", r#"TIMESTAMP(6) = "infinity""#),
        ("data.Uuid", "A0000000-0000-0000-0000-00000000000B", r#"UUID = "a0000000-0000-0000-0000-00000000000b""#),
        ("data.Json", "{\"a\":\n[1.50]}", r#"JSON = {"a":[1.50]}"#),
        ("data.Json", "{", r#"JSON = "{""#),
        ("data.Enum", "happy", r#"TEXT = "happy""#),
    ] {
        let name = format!(r#""io.debezium.{name}""#);
        let json = serde_json::to_string(text).unwrap();
        assert_eq!(connect_field(&format!(r#""type":"string","name":{name}"#), &json), expected);
        assert_eq!(avro_field(&format!(r#"{{"type":"string","connect.name":{name}}}"#), &with_length(text)), expected);
    }
}

#[test]
fn connect_has_its_other_types() {
    let data = |kind: &str, name: &str| format!(r#""type":"{kind}","name":"org.apache.kafka.connect.data.{name}""#);
    let decimal = |parameters: &str| format!(r#"{},"parameters":{{{parameters}}}"#, data("bytes", "Decimal"));
    let bits =
        |length: u32| format!(r#""type":"bytes","name":"io.debezium.data.Bits","parameters":{{"length":"{length}"}}"#);
    let variable = r#""type":"struct","name":"io.debezium.data.VariableScaleDecimal",
        "fields":[{"field":"scale","type":"int32"},{"field":"value","type":"bytes"}]"#;
    let map = |keys: &str| format!(r#""type":"map","keys":{{"type":"{keys}"}},"values":{{"type":"boolean"}}"#);
    for (attributes, json, expected) in [
        (r#""type":"int16""#, "-3", "INTEGER = -3"),
        (r#""type":"int64""#, "null", "BIGINT = null"),
        (r#""type":"float""#, "1.1", "DOUBLE = 1.1"),
        (r#""type":"double""#, r#""-Infinity""#, r#"DOUBLE = "-Infinity""#),
        (r#""type":"bytes""#, r#""AP8=""#, r#"BYTES = "AP8=""#),
        (r#""type":"array","items":{"type":"int32"}"#, "[1, null ]", "INTEGER[] = [1,null]"),
        (&map("string"), r#"{"b":true,"a":null}"#, r#"MAP(TEXT, BOOLEAN) = {"a":null,"b":true}"#),
        (&map("int32"), "[[2,true],[1,false]]", r#"MAP(TEXT, BOOLEAN) = {"1":false,"2":true}"#),
        (&data("int32", "Date"), "1", r#"DATE = "1970-01-02""#),
        (&data("int32", "Time"), "1", r#"TIME = "00:00:00.001""#),
        (&data("int64", "Timestamp"), "1", r#"TIMESTAMP = "1970-01-01T00:00:00.001Z""#),
        (&decimal(r#""scale":"2","connect.decimal.precision":"12""#), r#""+y4=""#, "DECIMAL(12,2) = -12.34"),
        (&decimal(r#""scale":"-2","connect.decimal.precision":"3""#), r#""Bw==""#, "DECIMAL(5,0) = 700"),
        (&decimal(r#""scale":"2""#), r#""/w==""#, "DECIMAL(38,2) = -0.01"),
        (&decimal(r#""scale":"2""#), "1.50", "DECIMAL(38,2) = 1.50"),
        (variable, r#"{"scale":3,"value":"+y4="}"#, "DECIMAL(38,0) = -1.234"),
        (variable, "null", "DECIMAL(38,0) = null"),
        (&bits(10), r#""AwI=""#, r#"TEXT = "1000000011""#),
        (&bits(3), r#""""#, r#"TEXT = "000""#),
        (&bits(2_147_483_647), r#""BQ==""#, r#"TEXT = "101""#),
    ] {
        assert_eq!(connect_field(attributes, json), expected);
    }
    assert_eq!(avro_field(r#"["null","float"]"#, &[&[2][..], &1.1f32.to_le_bytes()].concat()), "DOUBLE = 1.1");
}

#[test]
fn a_default_is_kept_unless_it_is_made_up_or_very_long() {
    let decimal = |scale: u32| {
        format!(r#""type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{{"scale":"{scale}"}}"#)
    };
    for (attributes, default, expected) in [
        (r#""type":"int32""#, "7", Some("7")),
        (r#""type":"string""#, r#""it's""#, Some(r#""it's""#)),
        (&decimal(2), r#""AJY=""#, Some("1.50")),
        (&decimal(16_000), r#""AJY=""#, None),
        (r#""type":"int64","name":"io.debezium.time.MicroTimestamp""#, "0", None),
        (r#""type":"string","name":"io.debezium.data.Uuid""#, r#""00000000-0000-0000-0000-000000000000""#, None),
    ] {
        let schema = format!(r#"{{"type":"struct","fields":[{{"field":"v",{attributes},"default":{default}}}]}}"#);
        let bytes = wrapped(&schema, "{}");
        let columns = Reader::new(&connect(), Side::Value).read(&bytes, None).unwrap().unwrap().columns();
        assert_eq!(columns[0].default.as_deref(), expected);
        assert_eq!(parse_stored_columns(&write_columns(&columns)).unwrap(), columns);
    }
}

#[test]
fn protobuf_has_its_well_known_types() {
    let minus_one = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1];
    let negative_duration = [&[0x08][..], &minus_one, &[0x10], &minus_one].concat();
    let largest = [&[0x08][..], &minus_one].concat();
    let object = delimited(1, &[delimited(1, b"a"), delimited(2, b"\x20\x01")].concat());
    let list = [delimited(1, b"\x08\0"), delimited(1, b"\x1a\x01x")].concat();
    let timestamp = ("google/protobuf/timestamp", "Timestamp");
    let date = ("google/type/date", "Date");
    let time = ("google/type/timeofday", "TimeOfDay");
    for ((file, name), content, expected) in [
        (timestamp, &b"\x08\x01\x10\x05"[..], r#"TIMESTAMP(6) = "1970-01-01T00:00:01.000000005Z""#),
        (timestamp, b"", r#"TIMESTAMP(6) = "1970-01-01T00:00:00Z""#),
        (("google/protobuf/duration", "Duration"), &negative_duration, "DECIMAL(21,9) = -1.000000001"),
        (("google/protobuf/wrappers", "Int32Value"), b"", "INTEGER = 0"),
        (("google/protobuf/wrappers", "UInt64Value"), &largest, "DECIMAL(20,0) = 18446744073709551615"),
        (("google/protobuf/wrappers", "StringValue"), b"\x0a\x01x", r#"TEXT = "x""#),
        (("google/protobuf/struct", "Struct"), &object, r#"JSON = {"a":true}"#),
        (("google/protobuf/struct", "ListValue"), &list, r#"JSON = [null,"x"]"#),
        (("google/protobuf/struct", "Value"), b"\x20\0", "JSON = false"),
        (("google/protobuf/empty", "Empty"), b"", "JSON = {}"),
        (
            ("google/protobuf/any", "Any"),
            b"\x0a\x01t\x12\x01\x07",
            r#"STRUCT(type_url TEXT, value BYTES) = {"type_url":"t","value":"Bw=="}"#,
        ),
        (date, b"\x08\xe8\x0f\x10\x02\x18\x1d", r#"DATE = "2024-02-29""#),
        (date, b"\x10\x02\x18\x1d", r#"DATE = {"year":0,"month":2,"day":29}"#),
        (time, b"\x08\x01\x10\x02\x18\x03\x20\x04", r#"TIME = "01:02:03.000000004""#),
        (time, b"\x10\x5a", r#"TIME = {"hours":0,"minutes":90,"seconds":0,"nanos":0}"#),
        (("confluent/type/decimal", "Decimal"), b"\x0a\x02\xfb\x2e\x10\x04\x18\x02", "DECIMAL(38,0) = -12.34"),
    ] {
        let package = file.rsplit_once('/').unwrap().0.replace('/', ".");
        let schema = format!(r#"syntax = "proto3"; import "{file}.proto"; message M {{ {package}.{name} v = 1; }}"#);
        let decoding = registry(Format::Protobuf, &[&schema]);
        assert_eq!(only_field(&decoding, &framed_message(1, &delimited(1, content))), expected);
        assert_eq!(json_of(&decoding, &framed_message(1, b"")).unwrap(), r#"{"v":null}"#);
    }
}
