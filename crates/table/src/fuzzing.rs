//! What `fuzz/` calls. It panics if a rule is broken.

use weirgate_api::CSV_HEADER;
use weirgate_record::ChunkBuilder;

use crate::decode::Decoder;
use crate::{NullMarkers, Sample, Schema, parse_columns, write_columns};

/// Makes rows of `values`: with the declared columns if they can be read, and else with inferred ones.
pub fn rows(declared: &str, values: &[&[u8]], as_csv: bool) {
    let (mut builder, mut sample) = (ChunkBuilder::default(), Sample::new(NullMarkers::Usual));
    let header = as_csv.then_some((CSV_HEADER.as_bytes(), Some(&b";"[..])));
    values.iter().for_each(|value| builder.push(0, Some(b"k"), Some(value), header));
    let Some(chunk) = builder.finish() else { return };
    chunk.records().for_each(|record| sample.add(record));
    let columns = parse_columns(declared).unwrap_or_else(|_| sample.infer().columns);
    if columns.is_empty() {
        return;
    }
    assert_eq!(parse_columns(&write_columns(&columns)).as_ref(), Ok(&columns), "the catalog stores them as text");
    let Ok(schema) = Schema::new(columns, None, NullMarkers::Usual) else { return };
    let mut decoder = Decoder::new(&schema, 0);
    chunk.records().for_each(|record| decoder.push(record));
    let decoded = decoder.finish().expect("what does not fit is a reject");
    assert_eq!(decoded.batch.num_rows() + decoded.rejects.len(), values.len());
}
