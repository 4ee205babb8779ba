//! Compares the reader with the crate `prost-reflect`, on random schemas and messages.

use fastrand::Rng;
use prost::Message;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage, Value as Oracle,
};
use protox::file::{File, FileResolver, GoogleFileResolver};
use serde_json::{Value as Json, json};

use crate::tests::{describe, random_bytes, random_double, random_long, random_text, scalar};

const SCHEMAS: u64 = 40;
const VALUES_PER_SCHEMA: usize = 25;
const MESSAGES_PER_SCHEMA: usize = 3;
/// A message that is deeper than this has no fields set.
const MAX_DEPTH: usize = 3;
const KEY_TYPES: [&str; 12] = [
    "bool", "int32", "int64", "uint32", "uint64", "sint32", "sint64", "fixed32", "fixed64", "sfixed32", "sfixed64",
    "string",
];
const OTHER_SCALARS: [&str; 4] = ["float", "double", "bytes", "E"];
const WELL_KNOWN: [&str; 10] = [
    "Timestamp",
    "Duration",
    "Struct",
    "Value",
    "ListValue",
    "BoolValue",
    "UInt64Value",
    "FloatValue",
    "StringValue",
    "BytesValue",
];

fn random_type(random: &mut Rng) -> String {
    match random.u8(..8) {
        0 | 1 => format!("M{}", random.usize(..MESSAGES_PER_SCHEMA)),
        2 => format!("google.protobuf.{}", random.choice(WELL_KNOWN).unwrap()),
        3 | 4 => random.choice(OTHER_SCALARS).unwrap().into(),
        _ => random.choice(KEY_TYPES).unwrap().into(),
    }
}

/// Declares a field, or a `oneof`. It may use `number` and the two numbers after it.
fn random_field(random: &mut Rng, number: u32, is_proto2: bool) -> String {
    let kind = random_type(random);
    let field = format!("{kind} f{number} = {number}");
    let is_packable = !kind.starts_with(['M', 'g']) && kind != "string" && kind != "bytes";
    match random.u8(..9) {
        0 | 1 if is_packable => format!("repeated {field} [packed = {}];", random.bool()),
        0..=2 => format!("repeated {field};"),
        3 => format!("map<{}, {kind}> f{number} = {number};", random.choice(KEY_TYPES).unwrap()),
        4 => {
            let members = (number..number + 3).map(|number| format!("{} f{number} = {number};", random_type(random)));
            format!("oneof o{number} {{ {} }}", String::from_iter(members))
        }
        5 if is_proto2 => {
            let label = random.choice(["optional", "repeated"]).unwrap();
            format!("{label} group G{number} = {number} {{ optional {field}; }}")
        }
        6 if is_proto2 && kind.contains("int") => format!("optional {field} [default = 5];"),
        7 if is_proto2 => format!("required {field};"),
        5 => format!("optional {field};"),
        _ if is_proto2 => format!("optional {field};"),
        _ => format!("{field};"),
    }
}

/// Makes a file. The fields in its comments are known only to the writer.
fn random_file(random: &mut Rng, is_proto2: bool) -> String {
    let mut text = format!("syntax = \"proto{}\"; package p;\n", if is_proto2 { 2 } else { 3 });
    for name in ["timestamp", "duration", "struct", "wrappers"] {
        text += &format!("import \"google/protobuf/{name}.proto\";\n");
    }
    text += "enum E { ZERO = 0; ONE = 1; NEGATIVE = -1; }\n";
    for message in 0..MESSAGES_PER_SCHEMA {
        let mut numbers = [1, 4, 7, 10, 14, 100, 2046, 70_000, 536_870_000];
        random.shuffle(&mut numbers);
        text += &format!("message M{message} {{\n");
        for number in numbers {
            let field = random_field(random, number, is_proto2);
            text += &if random.u8(..5) == 0 { format!("/* {field} */\n") } else { format!("{field}\n") };
        }
        text += "}\n";
    }
    text
}

/// Gives the oracle's compiler one file, by any name that is not Google's.
struct OneFile(String);

impl FileResolver for OneFile {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        GoogleFileResolver::new().open_file(name).or_else(|_| File::from_source(name, &self.0))
    }
}

fn first_message(text: &str) -> MessageDescriptor {
    let mut compiler = protox::Compiler::with_file_resolver(OneFile(text.into()));
    compiler.open_file("test.proto").expect(text);
    compiler.descriptor_pool().get_message_by_name("p.M0").unwrap()
}

fn random_item(random: &mut Rng, field: &FieldDescriptor, depth: usize) -> Oracle {
    let long = random_long(random);
    let int = long.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    match field.kind() {
        _ if field.name() == "nanos" => Oracle::I32(random.i32(0..1_000_000_000)),
        Kind::Bool => Oracle::Bool(random.bool()),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Oracle::I32(int),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Oracle::I64(long),
        Kind::Uint32 | Kind::Fixed32 => Oracle::U32(int as u32),
        Kind::Uint64 | Kind::Fixed64 => Oracle::U64(long as u64),
        Kind::Float => Oracle::F32(random_double(random) as f32),
        Kind::Double => Oracle::F64(random_double(random)),
        Kind::String => Oracle::String(random_text(random)),
        Kind::Bytes => Oracle::Bytes(random_bytes(random, int.unsigned_abs() as usize % 5).into()),
        Kind::Enum(_) => Oracle::EnumNumber(random.i32(-1..=2)),
        Kind::Message(message) => Oracle::Message(random_message(random, &message, depth + 1)),
    }
}

fn random_message(random: &mut Rng, descriptor: &MessageDescriptor, depth: usize) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        if depth > MAX_DEPTH || random.bool() {
            continue;
        }
        let items = 0..random.usize(..4);
        let value = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let random_entry = |_| {
                    let key = random_item(random, &entry.map_entry_key_field(), depth).into_map_key().unwrap();
                    (key, random_item(random, &entry.map_entry_value_field(), depth))
                };
                Oracle::Map(items.map(random_entry).collect())
            }
            _ if field.is_list() => Oracle::List(items.map(|_| random_item(random, &field, depth)).collect()),
            _ => random_item(random, &field, depth),
        };
        message.set_field(&field, value);
    }
    message
}

fn text_of_key(key: &MapKey) -> String {
    match key {
        MapKey::Bool(key) => key.to_string(),
        MapKey::I32(key) => key.to_string(),
        MapKey::I64(key) => key.to_string(),
        MapKey::U32(key) => key.to_string(),
        MapKey::U64(key) => key.to_string(),
        MapKey::String(key) => key.clone(),
    }
}

fn expected_value(kind: &Kind, value: &Oracle) -> Json {
    match value {
        Oracle::Bool(value) => scalar("boolean", value),
        Oracle::I32(value) => scalar("integer", value),
        Oracle::I64(value) => scalar("integer", value),
        Oracle::U32(value) => scalar("integer", value),
        Oracle::U64(value) => scalar("decimal", format!("{value}/0")),
        Oracle::F32(value) => scalar("double", format!("{:?}", f64::from(*value))),
        Oracle::F64(value) => scalar("double", format!("{value:?}")),
        Oracle::String(text) => scalar("text", text),
        Oracle::Bytes(bytes) => scalar("bytes", format!("{:?}", &bytes[..])),
        Oracle::EnumNumber(number) => match kind.as_enum().unwrap() {
            symbols if symbols.name() == "NullValue" => Json::Null,
            symbols => scalar("text", symbols.get_value(*number).map_or(number.to_string(), |it| it.name().into())),
        },
        Oracle::Message(message) => expected_message(message),
        Oracle::List(items) => items.iter().map(|item| expected_value(kind, item)).collect(),
        Oracle::Map(entries) => {
            let kind = kind.as_message().unwrap().map_entry_value_field().kind();
            let entries = entries.iter().map(|(key, value)| (text_of_key(key), expected_value(&kind, value)));
            json!({"map": Json::from_iter(entries)})
        }
    }
}

/// Describes the value that the reader should return where the oracle has returned `message`.
fn expected_message(message: &DynamicMessage) -> Json {
    let descriptor = message.descriptor();
    let expected_field = |field: FieldDescriptor| {
        let is_null = field.supports_presence() && !message.has_field(&field);
        if is_null { Json::Null } else { expected_value(&field.kind(), &message.get_field(&field)) }
    };
    let nanos = || {
        let seconds = message.get_field_by_name("seconds").unwrap().as_i64().unwrap();
        let nanos = message.get_field_by_name("nanos").unwrap().as_i32().unwrap();
        i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
    };
    match descriptor.full_name().strip_prefix("google.protobuf.") {
        Some("Timestamp") => scalar("timestamp", nanos()),
        Some("Duration") => scalar("decimal", format!("{}/9", nanos())),
        Some("Value") => descriptor.fields().find(|field| message.has_field(field)).map_or(Json::Null, expected_field),
        Some(_) => expected_field(descriptor.get_field(1).unwrap()),
        None => {
            let names = descriptor.descriptor_proto().field.iter().map(|field| field.name());
            let fields = names.map(|name| (name, expected_field(descriptor.get_field_by_name(name).unwrap())));
            json!({"struct": Vec::from_iter(fields)})
        }
    }
}

#[test]
fn random_messages_are_read_as_the_oracle_reads_them() {
    for seed in 0..SCHEMAS {
        let mut random = Rng::with_seed(seed);
        let text = random_file(&mut random, seed % 2 == 0);
        // The writer has more fields than the reader, and packs some lists that the reader's file does not.
        let writer = first_message(&text.replace("/*", "").replace("*/", "").replacen("= false", "= true", 2));
        let oracle = first_message(&text);
        let messages = super::compile(&text, &[]).expect(&text);
        let record = messages.named("M0").unwrap();
        for _ in 0..VALUES_PER_SCHEMA {
            // Messages that follow each other are read as one, with their fields merged.
            let pieces = 0..random.usize(1..=3);
            let bytes = Vec::from_iter(pieces.flat_map(|_| random_message(&mut random, &writer, 0).encode_to_vec()));
            // A message may end after any of its fields, so only some of its starts are invalid.
            for bytes in [&bytes[..], &bytes[..random.usize(..=bytes.len())]] {
                let expected = DynamicMessage::decode(oracle.clone(), bytes).map(|message| expected_message(&message));
                let read = messages.read(record, bytes).map(|value| describe(&value));
                assert_eq!(read.ok(), expected.ok(), "seed {seed}: {bytes:02x?} of {text}");
            }
        }
    }
}
