//! Records and schemas that are broken or far too large. Each must give one short error, and take little memory.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;

use super::{compile, connect, delimited, framed, framed_message, json_of, long, registry, with_length, wrapped};
use crate::{Decoding, Format};

const MAX_ERROR_BYTES: usize = 400;
const TOO_MANY: &str = "it has too many values";
const TOO_DEEP: &str = "it is nested more than 100 deep";
const CUT_SHORT: &str = "it ends too soon";
const PROTO: &str = "message M { optional M next = 1; optional string text = 2; repeated fixed32 numbers = 3;
    repeated M all = 4; optional int32 number = 5; }";

#[track_caller]
fn assert_fails(decoding: &Decoding, bytes: &[u8], ending: &str) {
    let Err(error) = json_of(decoding, bytes) else { panic!("it was decoded, and should end with {ending:?}") };
    assert!(error.ends_with(ending) && error.len() < MAX_ERROR_BYTES, "{error} should end with {ending:?}");
}

fn avro_list(items: &str) -> String {
    format!(r#"{{"type":"array","items":{items}}}"#)
}

fn avro_record(field: &str, kind: &str) -> String {
    format!(r#"{{"type":"record","name":"R","fields":[{{"name":"{field}","type":{kind}}}]}}"#)
}

#[test]
fn no_start_of_a_record_is_decoded() {
    let avro = avro_record("a", &avro_list(r#"["string","double"]"#));
    let schema = r#"{"type":"struct","fields":[{"field":"a","type":"array","items":{"type":"string"}}]}"#;
    let message = delimited(1, &[delimited(2, b"ab"), delimited(3, &[1; 8])].concat());
    for (decoding, record, bytes_in_frame) in [
        (registry(Format::Avro, &[&avro]), framed(1, b"\x04\0\x04ab\x02\0\0\0\0\0\0\0\0\0"), 0),
        // A frame with no body is a message with no fields.
        (registry(Format::Protobuf, &[PROTO]), framed_message(1, &message), 7),
        (connect(), wrapped(schema, r#"{"a":["é\n",null]}"#), 0),
    ] {
        json_of(&decoding, &record).unwrap();
        for len in bytes_in_frame..record.len() {
            assert!(json_of(&decoding, &record[..len]).is_err(), "{:?}", &record[..len]);
        }
    }
}

#[test]
fn broken_avro_is_refused() {
    let empty_record = r#"{"type":"record","name":"R","fields":[]}"#;
    let empty_fixed = r#"{"type":"fixed","name":"F","size":0}"#;
    let big_decimal = r#"{"type":"bytes","logicalType":"big-decimal"}"#;
    let decimal = r#"{"type":"bytes","logicalType":"decimal","precision":9}"#;
    for (schema, body, ending) in [
        (r#""long""#, vec![2, 2], "1 byte left over"),
        (r#""long""#, vec![0xff; 11], "a number is too long"),
        (r#""int""#, long(1 << 31), "an int is too large"),
        (r#""boolean""#, vec![2], "2 is not a boolean"),
        (r#""string""#, long(i64::MAX), CUT_SHORT),
        (r#""string""#, long(-1), "a length is negative"),
        (r#""string""#, with_length([0xff]), "a string is not UTF-8"),
        (r#"{"type":"fixed","name":"F","size":18446744073709551615}"#, vec![1], CUT_SHORT),
        (r#"["null","int"]"#, long(2), "there is no branch 2"),
        (r#"{"type":"enum","name":"E","symbols":["A"]}"#, long(-1), "there is no symbol -1"),
        (&avro_list(r#""long""#), long(1000), CUT_SHORT),
        (&avro_list(r#""long""#), [long(i64::MIN), long(0)].concat(), TOO_MANY),
        (r#"{"type":"map","values":"null"}"#, long(i64::MAX), TOO_MANY),
        (&avro_list(r#""null""#), long(1 << 40), TOO_MANY),
        (&avro_list(empty_record), long(1 << 20), TOO_MANY),
        (&avro_list(empty_fixed), long(1000).repeat(1000), TOO_MANY),
        (&avro_record("next", r#""R""#), vec![], TOO_DEEP),
        (&avro_record("next", r#"["null","R"]"#), vec![2; 100_000], TOO_DEEP),
        (big_decimal, with_length([with_length([1]), long(1 << 40)].concat()), "a decimal has too many digits"),
        (decimal, with_length(vec![1; 100_000]), "a decimal has too many digits"),
    ] {
        assert_fails(&registry(Format::Avro, &[schema]), &framed(1, &body), ending);
    }
}

#[test]
fn broken_protobuf_is_refused() {
    let decoding = registry(Format::Protobuf, &[PROTO]);
    let nested = |number| (0..1000).fold(Vec::new(), |inner, _| delimited(number, &inner));
    for (body, ending) in [
        (b"\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01".into(), CUT_SHORT),
        (delimited(3, &[1; 5]), CUT_SHORT),
        (delimited(2, &[0xff]), "text: a string is not UTF-8"),
        (delimited(5, b"a"), "number: it is not written as its type is"),
        (vec![0x28, 0x80], "a number is cut short or too long"),
        (vec![0, 0], "a field's tag is not valid"),
        (vec![0x4c], "a group ends that has not begun"),
        (vec![0x4b, 0x54], "a group ends that has not begun"),
        (vec![0x4b; 100_000], "a field's tag is not valid"),
        (nested(1), TOO_DEEP),
        (nested(4), TOO_DEEP),
    ] {
        assert_fails(&decoding, &framed_message(1, &body), ending);
    }
    assert_fails(&decoding, &framed(1, &long(i64::MAX)), "its frame is cut short");
    assert_fails(&decoding, &framed(1, b"\x02\x02"), "its frame names a message that the schema does not have");
}

#[test]
fn a_payload_that_does_not_fit_its_schema_is_refused() {
    let schema = r#"{"type":"struct","fields":[{"field":"a","type":"int64"}]}"#;
    let misfit = "is not of the type that its schema gives";
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for (payload, ending) in [
        (r#"{"a":"1"}"#, misfit),
        (r#"{"a":1.5}"#, misfit),
        (r#"{"a":1e999999999}"#, misfit),
        (&deep, misfit),
        (r#"{"b":1}"#, "b is not in its schema"),
    ] {
        assert_fails(&connect(), &wrapped(schema, payload), ending);
    }
    assert_fails(&connect(), &wrapped(r#"{"type":"int128"}"#, "1"), "int128 is not a type");
}

#[test]
fn long_names_cannot_make_the_json_of_a_small_record_huge() {
    const ITEMS: usize = 150_000;
    let name = "n".repeat(1000);

    let avro = registry(Format::Avro, &[&avro_list(&avro_record(&name, r#""null""#))]);
    assert_fails(&avro, &framed(1, &[long(500), long(0)].concat()), TOO_MANY);
    let records = format!(r#"[{{"type":"record","name":"{name}","fields":[]}},{}]"#, avro_record("a", r#""int""#));
    let avro = registry(Format::Avro, &[&avro_list(&records)]);
    assert_fails(&avro, &framed(1, &[long(ITEMS as i64), vec![0; ITEMS + 1]].concat()), TOO_MANY);

    let proto = format!("message M {{ repeated M all = 1; optional int32 {name} = 2; }}");
    assert_fails(&registry(Format::Protobuf, &[&proto]), &framed_message(1, &b"\x0a\0".repeat(ITEMS)), TOO_MANY);

    let schema = avro_list(&format!(r#"{{"type":"struct","fields":[{{"field":"{name}","type":"int32"}}]}}"#));
    assert_fails(&connect(), &wrapped(&schema, &format!("[{}{{}}]", "{},".repeat(ITEMS))), TOO_MANY);
}

#[test]
fn a_schema_that_is_nested_too_deeply_is_refused() {
    const DEPTH: usize = 20_000;
    let option = |opening: &str, closing: &str, depth: usize| {
        let value = opening.repeat(depth) + &closing.repeat(depth);
        format!(
            r#"import "google/protobuf/descriptor.proto"; {PROTO}
            extend google.protobuf.FileOptions {{ optional M m = 5000; }} option (m) = {{ {value} }};"#
        )
    };
    let file = protox::file::File::from_source("a.proto", &option("next {", "}", DEPTH)).unwrap();
    let descriptor = BASE64_STANDARD.encode(file.file_descriptor_proto().encode_to_vec());
    for (format, text, cause) in [
        (Format::Avro, r#"{"type":"array","items":"#.repeat(DEPTH), "recursion limit"),
        (Format::Protobuf, "message M {".repeat(DEPTH), "nested too deeply"),
        (Format::Protobuf, option("next {", "}", DEPTH), "nested too deeply"),
        (Format::Protobuf, option("next <", ">", DEPTH), "nested too deeply"),
        (Format::Protobuf, option("next { /* } */", "}", DEPTH), "nested too deeply"),
        (Format::Protobuf, option("next { // }\n", "}", DEPTH), "nested too deeply"),
        (Format::Protobuf, option("next { # }\n", "}", DEPTH), "nested too deeply"),
        (Format::Protobuf, option(r#"next { text: "\"}" "#, "}", DEPTH), "nested too deeply"),
        (Format::Protobuf, descriptor, "an option that is not compiled"),
    ] {
        let error = compile(format, &text).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
    compile(Format::Protobuf, &format!("// {}\n{}", "{".repeat(100), option("next {", "}", 60))).unwrap();
}

#[test]
fn of_a_very_wide_oneof_only_the_last_field_is_set() {
    let fields = String::from_iter((1..=2000).map(|number| format!("int32 f{number} = {number};")));
    let decoding = registry(Format::Protobuf, &[&format!("message M {{ oneof o {{ {fields} }} }}")]);
    let json = json_of(&decoding, &framed_message(1, &b"\x08\x01\x10\x02".repeat(50_000))).unwrap();
    assert!(json.starts_with(r#"{"f1":null,"f2":2,"f3":null,"#));
}
