//! The entry point for the fuzzer in `fuzz/`. It panics if the schema parser or the decoder breaks one of its rules.

use weirgate_api::CSV_HEADER;
use weirgate_record::ChunkBuilder;

use crate::decode::Decoder;
use crate::{NullMarkers, Sample, Schema, parse_columns, write_columns};

/// Decodes `values` into rows, and checks that each value becomes either a row or a reject.
///
/// The columns are `declared` if that text parses, and are inferred from the values otherwise. With `as_csv`, the
/// records are marked as having come from a CSV file whose delimiter is a semicolon.
pub fn rows(declared: &str, values: &[&[u8]], as_csv: bool) {
    let mut builder = ChunkBuilder::default();
    let header = as_csv.then_some((CSV_HEADER.as_bytes(), Some(&b";"[..])));
    for value in values {
        builder.push(0, Some(b"k"), Some(*value), header);
    }
    let Some(chunk) = builder.finish() else { return };

    let mut sample = Sample::new(NullMarkers::Usual);
    for record in chunk.records() {
        sample.add(record);
    }
    let columns = parse_columns(declared).unwrap_or_else(|_| sample.infer().columns);
    if columns.is_empty() {
        return;
    }
    assert_eq!(parse_columns(&write_columns(&columns)).as_ref(), Ok(&columns), "the catalog stores them as text");

    let Ok(schema) = Schema::new(columns, None, NullMarkers::Usual) else { return };
    let mut decoder = Decoder::new(&schema, 0);
    for record in chunk.records() {
        decoder.push(record);
    }
    let decoded = decoder.finish().expect("what does not fit is a reject");
    assert_eq!(decoded.batch.num_rows() + decoded.rejects.len(), values.len());
}
