//! Compares the reader with the crate `apache-avro`, on random schemas and values.

use std::collections::HashSet;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Oracle;
use apache_avro::writer::datum::GenericDatumWriter;
use fastrand::Rng;
use num_bigint::BigInt;
use serde_json::{Value as Json, json};

use crate::columns::{parse_stored_columns, write_columns};
use crate::tests::{describe, random_bytes, random_double, random_long, random_text, scalar};
use crate::tree::Kind;

const SCHEMAS: u64 = 400;
const VALUES_PER_SCHEMA: usize = 8;
/// Below this depth, a schema has only single values, and a value has as little in it as its schema allows.
const MAX_DEPTH: usize = 4;
const SYMBOLS: [&str; 3] = ["A", "B", "C"];
const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
/// Each logical type that has no parameters, with the type that it is written as.
const LOGICAL_TYPES: [(&str, &str); 11] = [
    ("date", "int"),
    ("time-millis", "int"),
    ("time-micros", "long"),
    ("timestamp-millis", "long"),
    ("timestamp-micros", "long"),
    ("timestamp-nanos", "long"),
    ("local-timestamp-millis", "long"),
    ("local-timestamp-micros", "long"),
    ("local-timestamp-nanos", "long"),
    ("uuid", "string"),
    ("big-decimal", "bytes"),
];

/// One type of a random schema.
#[derive(Clone)]
enum Shape {
    /// Holds the name of a primitive or a logical type.
    Simple(&'static str),
    Decimal {
        len: usize,
        scale: usize,
    },
    Enum,
    Fixed(usize),
    Array(Box<Shape>),
    Map(Box<Shape>),
    Union(Vec<Shape>),
    /// Holds the record's index in [`Generator::records`].
    Record(usize),
}

/// A type that has been defined, and that later fields may name.
#[derive(Clone)]
struct Named {
    namespace: String,
    name: String,
    shape: Shape,
}

struct Generator {
    random: Rng,
    /// The full name and the fields of each record.
    records: Vec<(String, Vec<Shape>)>,
    finished: Vec<Named>,
    /// The records around the type that is being made.
    open: Vec<Named>,
    names_used: usize,
}

impl Generator {
    fn namespace(&self) -> &str {
        self.open.last().map_or("", |record| &record.namespace)
    }

    /// Names a new type, in one of the three ways in which it can get its namespace.
    fn define(&mut self, shape: Shape, mut schema: Json) -> (Named, Json) {
        self.names_used += 1;
        let name = format!("N{}", self.names_used);
        let mut namespace = self.random.choice(["top", "a.b"]).unwrap().to_owned();
        schema["name"] = json!(name);
        match self.random.u8(..3) {
            0 if !self.open.is_empty() => namespace = self.namespace().into(),
            1 => schema["name"] = json!(format!("{namespace}.{name}")),
            _ => schema["namespace"] = json!(namespace),
        }
        (Named { namespace, name, shape }, schema)
    }

    fn named_scalar(&mut self, shape: Shape, schema: Json) -> (Shape, Json) {
        let (named, schema) = self.define(shape.clone(), schema);
        self.finished.push(named);
        (shape, schema)
    }

    fn refer_to(&mut self, named: Named) -> (Shape, Json) {
        let is_short = named.namespace == self.namespace() && self.random.bool();
        (named.shape, json!(if is_short { named.name } else { format!("{}.{}", named.namespace, named.name) }))
    }

    fn record(&mut self, depth: usize) -> (Shape, Json) {
        let index = self.records.len();
        let (named, mut schema) = self.define(Shape::Record(index), json!({"type": "record"}));
        self.records.push((format!("{}.{}", named.namespace, named.name), Vec::new()));
        self.open.push(named);
        let mut fields = Vec::new();
        for number in 0..self.random.usize(..7) {
            let (shape, field) = self.any_type(depth + 1);
            self.records[index].1.push(shape);
            fields.push(json!({"name": format!("f{number}"), "type": field}));
        }
        schema["fields"] = fields.into();
        self.finished.extend(self.open.pop());
        (Shape::Record(index), schema)
    }

    /// Makes a union. It may have any number of named types, but only one of each other type.
    fn union(&mut self, depth: usize) -> (Shape, Json) {
        let mut branches = Vec::new();
        for kind in ["null", "long", "string", "array", "enum", "record", "record"] {
            if self.random.u8(..3) == 0 || (kind == "null" && self.random.bool()) {
                branches.push(kind);
            }
        }
        if branches.is_empty() {
            branches.push("double");
        }
        self.random.shuffle(&mut branches);
        let (shapes, schemas): (Vec<_>, Vec<_>) = branches.into_iter().map(|kind| self.of_kind(kind, depth)).unzip();
        (Shape::Union(shapes), schemas.into())
    }

    /// Makes a type that holds one of the records around it, in a way that lets a value end.
    fn recursion(&mut self) -> (Shape, Json) {
        let named = self.open[self.random.usize(..self.open.len())].clone();
        let (shape, name) = self.refer_to(named);
        if self.random.bool() {
            (Shape::Union(vec![Shape::Simple("null"), shape]), json!(["null", name]))
        } else {
            (Shape::Array(shape.into()), json!({"type": "array", "items": name}))
        }
    }

    fn any_type(&mut self, depth: usize) -> (Shape, Json) {
        let single = ["primitive", "primitive", "logical", "logical", "decimal", "enum", "fixed", "fixed logical"];
        let nested = ["array", "map", "union", "union", "record", "reference", "recursion"];
        let is_nested = depth < MAX_DEPTH && self.random.bool();
        let kind = if is_nested { self.random.choice(nested) } else { self.random.choice(single) };
        self.of_kind(kind.unwrap(), depth)
    }

    fn of_kind(&mut self, kind: &'static str, depth: usize) -> (Shape, Json) {
        match kind {
            "primitive" => {
                let name = self.random.choice(PRIMITIVES).unwrap();
                (Shape::Simple(name), if self.random.bool() { json!(name) } else { json!({"type": name}) })
            }
            "logical" => {
                let (name, written_as) = self.random.choice(LOGICAL_TYPES).unwrap();
                (Shape::Simple(name), json!({"type": written_as, "logicalType": name}))
            }
            "fixed logical" => {
                let (name, size) = self.random.choice([("uuid", 16), ("duration", 12)]).unwrap();
                self.named_scalar(Shape::Simple(name), json!({"type": "fixed", "size": size, "logicalType": name}))
            }
            "decimal" => {
                let len = self.random.usize(1..=20);
                let scale = self.random.usize(..=2 * len);
                let shape = Shape::Decimal { len, scale };
                let mut schema =
                    json!({"type": "bytes", "logicalType": "decimal", "precision": 2 * len, "scale": scale});
                if self.random.bool() {
                    return (shape, schema);
                }
                schema["type"] = json!("fixed");
                schema["size"] = json!(len);
                self.named_scalar(shape, schema)
            }
            "enum" => self.named_scalar(Shape::Enum, json!({"type": "enum", "symbols": SYMBOLS})),
            "fixed" => {
                let size = self.random.usize(..5);
                self.named_scalar(Shape::Fixed(size), json!({"type": "fixed", "size": size}))
            }
            "array" => {
                let (shape, items) = self.any_type(depth + 1);
                (Shape::Array(shape.into()), json!({"type": "array", "items": items}))
            }
            "map" => {
                let (shape, values) = self.any_type(depth + 1);
                (Shape::Map(shape.into()), json!({"type": "map", "values": values}))
            }
            "union" => self.union(depth),
            "reference" if !self.finished.is_empty() => {
                let named = self.finished[self.random.usize(..self.finished.len())].clone();
                self.refer_to(named)
            }
            "recursion" if !self.open.is_empty() => self.recursion(),
            "record" | "reference" | "recursion" => self.record(depth),
            primitive => (Shape::Simple(primitive), json!(primitive)),
        }
    }

    fn value(&self, random: &mut Rng, shape: &Shape, depth: usize) -> Oracle {
        let items = if depth > MAX_DEPTH { 0 } else { random.usize(..4) };
        match shape {
            Shape::Simple(name) => simple_value(random, name),
            Shape::Decimal { len, .. } => {
                Oracle::Decimal(apache_avro::Decimal::new(random_bytes(random, *len)).unwrap())
            }
            Shape::Enum => {
                let index = random.usize(..SYMBOLS.len());
                Oracle::Enum(index as u32, SYMBOLS[index].into())
            }
            Shape::Fixed(len) => Oracle::Fixed(*len, random_bytes(random, *len)),
            Shape::Array(item) => Oracle::Array((0..items).map(|_| self.value(random, item, depth + 1)).collect()),
            Shape::Map(value) => {
                Oracle::Map((0..items).map(|_| (random_text(random), self.value(random, value, depth + 1))).collect())
            }
            Shape::Union(branches) => {
                let index = if depth > MAX_DEPTH { 0 } else { random.usize(..branches.len()) };
                Oracle::Union(index as u32, self.value(random, &branches[index], depth + 1).into())
            }
            Shape::Record(index) => {
                let fields = self.records[*index].1.iter().enumerate();
                let field = |(number, shape)| (format!("f{number}"), self.value(random, shape, depth + 1));
                Oracle::Record(fields.map(field).collect())
            }
        }
    }

    /// Describes the value that the reader should return where the oracle has returned `value`.
    fn expected(&self, shape: &Shape, value: &Oracle, is_whole: bool) -> Json {
        match (shape, value) {
            (Shape::Decimal { scale, .. }, Oracle::Decimal(decimal)) => {
                let digits = BigInt::from_signed_bytes_be(&Vec::try_from(decimal).unwrap());
                scalar("decimal", format!("{digits}/{scale}"))
            }
            (Shape::Array(item), Oracle::Array(items)) => {
                items.iter().map(|value| self.expected(item, value, false)).collect()
            }
            (Shape::Map(shape), Oracle::Map(entries)) => {
                let entries = entries.iter().map(|(key, value)| (key.clone(), self.expected(shape, value, false)));
                json!({"map": Json::from_iter(entries)})
            }
            (Shape::Union(branches), Oracle::Union(index, value)) => {
                let branch = &branches[*index as usize];
                let expected = self.expected(branch, value, false);
                let records = branches.iter().filter(|branch| matches!(branch, Shape::Record(_))).count();
                match branch {
                    Shape::Record(index) if records > 1 && !is_whole => {
                        json!({"map": {&self.records[*index].0: expected}})
                    }
                    _ => expected,
                }
            }
            (Shape::Record(index), Oracle::Record(fields)) => {
                let fields = fields.iter().zip(&self.records[*index].1);
                let fields = fields.map(|((name, value), shape)| (name, self.expected(shape, value, false)));
                json!({"struct": Vec::from_iter(fields)})
            }
            _ => expected_scalar(value),
        }
    }
}

fn simple_value(random: &mut Rng, name: &str) -> Oracle {
    let long = random_long(random);
    let int = long.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    // The ends of the range of a date or a timestamp stand for the infinities, which have tests of their own.
    let instant = long / 2;
    match name {
        "null" => Oracle::Null,
        "boolean" => Oracle::Boolean(random.bool()),
        "int" => Oracle::Int(int),
        "long" => Oracle::Long(long),
        "float" => Oracle::Float(random_double(random) as f32),
        "double" => Oracle::Double(random_double(random)),
        "bytes" => Oracle::Bytes(random_bytes(random, long.unsigned_abs() as usize % 80)),
        "string" => Oracle::String(random_text(random)),
        "date" => Oracle::Date(int / 2),
        "time-millis" => Oracle::TimeMillis(random.i32(0..86_400_000)),
        "time-micros" => Oracle::TimeMicros(random.i64(0..86_400_000_000)),
        "timestamp-millis" => Oracle::TimestampMillis(instant),
        "timestamp-micros" => Oracle::TimestampMicros(instant),
        "timestamp-nanos" => Oracle::TimestampNanos(long),
        "local-timestamp-millis" => Oracle::LocalTimestampMillis(instant),
        "local-timestamp-micros" => Oracle::LocalTimestampMicros(instant),
        "local-timestamp-nanos" => Oracle::LocalTimestampNanos(long),
        "uuid" => Oracle::Uuid(uuid::Uuid::from_u128(random.u128(..))),
        "big-decimal" => Oracle::BigDecimal(format!("{long}e{}", random.i8(..)).parse().unwrap()),
        "duration" => Oracle::Duration(<[u8; 12]>::try_from(random_bytes(random, 12)).unwrap().into()),
        _ => unreachable!("{name}"),
    }
}

fn expected_scalar(value: &Oracle) -> Json {
    let timestamp = |units: &i64, nanos_per_unit: i128| scalar("timestamp", i128::from(*units) * nanos_per_unit);
    match value {
        Oracle::Null => Json::Null,
        Oracle::Boolean(value) => scalar("boolean", value),
        Oracle::Int(value) => scalar("integer", value),
        Oracle::Long(value) => scalar("integer", value),
        Oracle::Float(value) => scalar("double", format!("{:?}", f64::from(*value))),
        Oracle::Double(value) => scalar("double", format!("{value:?}")),
        Oracle::Bytes(bytes) | Oracle::Fixed(_, bytes) => scalar("bytes", format!("{bytes:?}")),
        Oracle::String(text) | Oracle::Enum(_, text) => scalar("text", text),
        Oracle::Date(days) => scalar("date", days),
        Oracle::TimeMillis(millis) => scalar("time", i64::from(*millis) * 1_000_000),
        Oracle::TimeMicros(micros) => scalar("time", micros * 1_000),
        Oracle::TimestampMillis(units) | Oracle::LocalTimestampMillis(units) => timestamp(units, 1_000_000),
        Oracle::TimestampMicros(units) | Oracle::LocalTimestampMicros(units) => timestamp(units, 1_000),
        Oracle::TimestampNanos(units) | Oracle::LocalTimestampNanos(units) => timestamp(units, 1),
        Oracle::Uuid(id) => scalar("uuid", id),
        Oracle::BigDecimal(decimal) => {
            let (digits, scale) = decimal.as_bigint_and_exponent();
            scalar("decimal", format!("{digits}/{scale}"))
        }
        Oracle::Duration(duration) => json!({"map": {
            "months": scalar("integer", u32::from(duration.months())),
            "days": scalar("integer", u32::from(duration.days())),
            "milliseconds": scalar("integer", u32::from(duration.millis())),
        }}),
        _ => unreachable!("{value:?}"),
    }
}

#[test]
fn random_values_are_read_as_the_oracle_reads_them() {
    let mut kinds_of_whole_values = HashSet::new();
    for seed in 0..SCHEMAS {
        let mut random = Rng::with_seed(seed);
        let mut generator = Generator {
            random: random.fork(),
            records: Vec::new(),
            finished: Vec::new(),
            open: Vec::new(),
            names_used: 0,
        };
        let (shape, schema) = if seed % 2 == 0 { generator.record(0) } else { generator.any_type(0) };
        let text = schema.to_string();
        let oracle_schema = apache_avro::Schema::parse_str(&text).expect(&text);
        let writer = GenericDatumWriter::builder(&oracle_schema).build().unwrap();
        let oracle = GenericDatumReader::builder(&oracle_schema).build().unwrap();
        let (tree, root) = super::parse(&text, &[]).expect(&text);
        kinds_of_whole_values.insert(std::mem::discriminant(&root.kind));

        if let Kind::Record(index) = root.kind
            && let columns @ [_, ..] = &tree.columns(index)[..]
        {
            assert_eq!(parse_stored_columns(&write_columns(columns)).unwrap(), columns, "seed {seed}: {text}");
        }
        for _ in 0..VALUES_PER_SCHEMA {
            let bytes = writer.write_value_to_vec(generator.value(&mut random, &shape, 0)).expect(&text);
            let expected = generator.expected(&shape, &oracle.read_value(&mut &bytes[..]).expect(&text), true);
            let read = |bytes: &[u8]| super::read(&tree, &root, bytes).map(|value| describe(&value));
            assert_eq!(read(&bytes), Ok(expected), "seed {seed}: {text}");
            if !bytes.is_empty() {
                assert!(read(&bytes[..random.usize(..bytes.len())]).is_err(), "seed {seed}: {text}");
            }
        }
    }
    assert!(kinds_of_whole_values.len() >= 12, "{}", kinds_of_whole_values.len());
}

#[test]
fn an_array_or_a_map_may_come_in_several_blocks_with_their_sizes() {
    for (schema, bytes, expected) in [
        (r#"{"type":"array","items":"int"}"#, &b"\x02\x02\x03\x04\x04\x06\0"[..], "[1,2,3]"),
        (r#"{"type":"map","values":"int"}"#, b"\x01\x06\x02b\x02\x04\x02a\x04\x02b\x06\0", r#"{"a":2,"b":3}"#),
    ] {
        let (tree, root) = super::parse(schema, &[]).unwrap();
        assert_eq!(super::read(&tree, &root, bytes).unwrap().to_json(), expected);
    }
}
