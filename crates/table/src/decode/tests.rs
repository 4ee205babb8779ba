//! Tests the decoder on JSON records: what it counts, and that a table which evolves keeps every value.

use serde_json::{Map, Value, json};
use weirgate_formats::columns::parse_columns;
use weirgate_record::{Chunk, ChunkBuilder};

use super::{Decoder, Obstacle, Source};
use crate::json_rows::{json_names, write_rows};
use crate::recast::conform;
use crate::schema::{ColumnRules, Schema};

const SEEDS: u64 = 100;
const RECORDS_PER_SEED: usize = 25;

fn chunk_of(value: &str) -> Chunk {
    let mut chunk = ChunkBuilder::default();
    chunk.push(0, None, Some(value.as_bytes()), []);
    chunk.finish().unwrap()
}

#[test]
fn a_field_with_no_column_is_counted_once_in_a_record_that_takes_two_tries() {
    let schema = Schema::new(parse_columns("a DOUBLE").unwrap(), None, ColumnRules::default()).unwrap();
    let chunk = chunk_of(r#"{"x":1,"a":NaN,"y":2}"#);
    let mut decoder = Decoder::new(&schema, &Source::default(), 0);
    decoder.push(chunk.records().next().unwrap()).unwrap();
    let decoded = decoder.finish().unwrap();
    assert_eq!(decoded.batch.num_rows(), 1);
    assert_eq!(decoded.unknown_fields.counts, [("x".into(), 1), ("y".into(), 1)].into());
}

/// Returns a value for the field `name`, whose first letter says which kind of value the field has.
fn random_value(random: &mut fastrand::Rng, name: &str, depth: usize) -> Value {
    if random.u8(..5) == 0 {
        return Value::Null;
    }
    let (kind, rest) = name.split_at(1);
    match kind {
        "n" if random.bool() => json!(random.i32(..)),
        "n" => json!(f64::from(random.i16(..)) / 8.0),
        "i" => json!(random.i64(..) >> random.u8(..64)),
        "b" => json!(random.bool()),
        "s" => json!(format!("word {}", random.u8(..))),
        "t" => {
            let times = ["", "T10:20:30Z", "T10:20:30.123Z", "T10:20:30.123456Z", "T10:20:30.123456789Z"];
            json!(format!("2026-01-{}{}", random.u8(10..30), random.choice(times).unwrap()))
        }
        "l" => (0..random.usize(..3)).map(|_| random_value(random, rest, depth + 1)).collect(),
        _ => Value::Object(random_object(random, depth + 1)),
    }
}

fn random_object(random: &mut fastrand::Rng, depth: usize) -> Map<String, Value> {
    let names = ["n", "n2", "i", "b", "s", "t", "ln", "lt", "lli", "o", "o2", "lo"];
    let names = if depth < 3 { &names[..] } else { &names[..6] };
    let field = |_| {
        let name = names[random.usize(..names.len())];
        (name.to_owned(), random_value(random, name, depth))
    };
    (0..3).map(field).collect()
}

/// Returns a value in a form that does not depend on its columns' types: it has no null fields, whole numbers are
/// integers, and dates are times.
fn plain(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| (name.clone(), plain(value))).collect()
        }
        Value::Array(items) => items.iter().map(plain).collect(),
        Value::Number(number) if number.is_f64() => {
            let double = number.as_f64().unwrap();
            if double.fract() == 0.0 { json!(double as i64) } else { value.clone() }
        }
        Value::String(date) if date.starts_with("2026") && !date.contains('T') => json!(format!("{date}T00:00:00Z")),
        _ => value.clone(),
    }
}

/// Decodes a record, and first gives `schema` the columns that the record asks for.
fn decode_evolving(schema: &mut Schema, record: &Value) -> super::Decoded {
    let chunk = chunk_of(&record.to_string());
    let decode = |schema: &Schema| {
        let mut decoder = Decoder::new(schema, &Source::default(), 0);
        decoder.push(chunk.records().next().unwrap()).map(|()| decoder.finish().unwrap())
    };
    if let Err(Obstacle::NeedsColumns(columns)) = decode(schema) {
        *schema = schema.with_columns(columns).unwrap();
    }
    decode(schema).unwrap_or_else(|_| panic!("one change of the columns was not enough for {record}"))
}

#[test]
fn a_table_that_evolves_loses_no_value_and_rejects_only_values_of_another_kind() {
    let mut misfits = 0;
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let rules = ColumnRules { evolves: true, ..ColumnRules::default() };
        let mut schema = Schema::new(parse_columns("s TEXT").unwrap(), None, rules).unwrap();
        let mut stored = Vec::new();
        let mut has_met_number = false;
        for _ in 0..RECORDS_PER_SEED {
            let mut record = Value::Object(random_object(&mut random, 0));
            let is_misfit = has_met_number && random.u8(..8) == 0;
            if is_misfit {
                record["n"] = random.choice([json!("twelve"), json!(true), json!([1]), json!({"n": 1})]).unwrap();
            }
            let columns_before = schema.columns.clone();
            let decoded = decode_evolving(&mut schema, &record);
            assert_eq!(decoded.rejects.len(), usize::from(is_misfit), "seed {seed}: {record}: {:?}", decoded.rejects);
            if is_misfit {
                assert_eq!(schema.columns, columns_before, "seed {seed}: a reject changes no column");
                misfits += 1;
            } else {
                has_met_number |= record["n"].is_number();
                stored.push((record, decoded.batch, schema.columns.clone()));
            }
        }

        let names = json_names(schema.columns.iter().map(|column| &*column.name));
        for (record, batch, columns) in stored {
            let batch = conform(&batch, &columns, &schema).unwrap();
            let row = serde_json::from_str(&write_rows(&names, &batch, &mut (0..1)).unwrap()).unwrap();
            assert_eq!(plain(&row), plain(&record), "seed {seed}");
        }
    }
    assert!(misfits > SEEDS);
}
