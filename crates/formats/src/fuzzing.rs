//! The entry point for the fuzzer in `fuzz/`. It panics if a decoder breaks one of its rules.

use std::sync::Arc;
use std::time::Instant;

use crate::columns::{parse_stored_columns, write_columns};
use crate::{
    Decoding, Envelope, Format, Reader, Schema, SchemaHeaders, SchemaId, SchemaSource, Side, TextDecoder, json,
};

/// Returns a way of decoding in which `schema` has the id 1, as Avro if it is JSON and otherwise as Protobuf.
pub fn decoding_with(schema: &str, envelope: Envelope) -> Decoding {
    let format = if json::is_valid(schema) { Format::Avro } else { Format::Protobuf };
    let compiled = Schema::compile(SchemaSource { format, text: schema.into(), references: Vec::new() });
    let decoding = Decoding { envelope, ..Decoding::default() };
    decoding.known.insert(SchemaId::Number(1), compiled.map(Arc::new), Instant::now());
    decoding
}

/// Decodes each of `bodies` under `schema`, and as Kafka Connect's JSON. Whatever is decoded must be valid JSON, and
/// have columns that the catalog can store.
pub fn decode(schema: &str, bodies: &[&[u8]]) {
    for envelope in [Envelope::Connect, Envelope::Debezium] {
        let decoding = decoding_with(schema, envelope);
        let mut reader = Reader::new(&decoding, Side::Value);
        let mut decoder = TextDecoder::new(&decoding);
        for body in bodies {
            for bytes in [[&[0, 0, 0, 0, 1], *body].concat(), body.to_vec()] {
                decoder.decode(Some(&bytes), Some(&bytes), SchemaHeaders::default());
                decoder.typeable_key(&bytes, None);
                let Ok(Some(decoded)) = reader.read(&bytes, None) else { continue };
                assert!(json::is_valid(&decoded.value.to_json()));
                let columns = decoded.columns();
                if !columns.is_empty() {
                    assert_eq!(parse_stored_columns(&write_columns(&columns)), Ok(columns));
                }
            }
        }
    }
}
