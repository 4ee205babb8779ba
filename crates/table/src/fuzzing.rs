//! The entry point for the fuzzer in `fuzz/`. It panics if the schema parser or the decoder breaks one of its rules.

use weirgate_api::CSV_HEADER;
use weirgate_formats::columns::{parse_columns, parse_stored_columns, write_columns};
use weirgate_formats::{Decoding, Envelope};
use weirgate_record::{ChunkBuilder, RecordRef};

use crate::decode::{Decoder, Obstacle, columns_for};
use crate::recast::conform;
use crate::{ColumnRules, NullMarkers, Schema, SurveyRequest, survey};

/// Decodes `values` into rows, and checks that each value becomes either a row or a reject.
///
/// The columns are `declared` if that text parses, and are inferred from the first value otherwise. With `as_csv`, the
/// records are marked as having come from a CSV file whose delimiter is a semicolon.
pub fn rows(declared: &str, values: &[&[u8]], as_csv: bool) {
    let mut builder = ChunkBuilder::default();
    let header = as_csv.then_some((CSV_HEADER.as_bytes(), Some(&b";"[..])));
    for value in values {
        builder.push(0, Some(b"k"), Some(*value), header);
    }
    if let Some(chunk) = builder.finish() {
        check(declared, Decoding::default(), &Vec::from_iter(chunk.records()));
    }
}

/// Does the same for `bodies` that were written by `schema`, which is Avro's or Protobuf's.
pub fn typed_rows(schema: &str, bodies: &[&[u8]]) {
    let mut builder = ChunkBuilder::default();
    for body in bodies {
        builder.push(0, Some(b"k"), Some(&[&[0, 0, 0, 0, 1], *body].concat()), []);
    }
    if let Some(chunk) = builder.finish() {
        check("", weirgate_formats::fuzzing::decoding_with(schema, Envelope::None), &Vec::from_iter(chunk.records()));
    }
}

/// Makes a table of the first record, and has it follow the others. Its first rows must still be readable then.
fn check(declared: &str, decoding: Decoding, records: &[RecordRef<'_>]) {
    let columns = parse_columns(declared).ok();
    let request = SurveyRequest {
        decoding: Some(decoding),
        envelope: Some(Envelope::None),
        columns,
        nulls: NullMarkers::Usual,
        evolves: true,
    };
    let Ok(found) = survey(request, &records[..1]) else { return };
    let rules = || ColumnRules { evolves: true, ..ColumnRules::default() };
    let Ok(first) = Schema::new(found.columns.clone(), None, rules()) else { return };
    if first.columns.is_empty() {
        return;
    }
    let decode = |schema: &Schema, records: &[RecordRef<'_>]| {
        let mut decoder = Decoder::new(schema, &found.source, 0);
        let is_whole = records.iter().try_for_each(|record| decoder.push(*record)).map_err(|_: Obstacle| ()).is_ok();
        is_whole.then(|| decoder.finish().expect("what does not fit is a reject"))
    };
    let first_rows = decode(&first, &records[..1]);

    let same = first.with_columns(found.columns.clone()).expect("they were accepted");
    let columns = columns_for(same, &found.source, records).expect("columns only change to usable ones");
    assert_eq!(
        parse_stored_columns(&write_columns(&columns)).as_ref(),
        Ok(&columns),
        "the catalog stores them as text"
    );
    let last = Schema::new(columns, None, ColumnRules::default()).expect("columns only change to usable ones");
    if let Some(decoded) = decode(&last, records) {
        assert_eq!(decoded.batch.num_rows() + decoded.rejects.len(), records.len());
    }
    if let Some(decoded) = first_rows {
        conform(&decoded.batch, &first.columns, &last).expect("a column widens only if it holds its stored values");
    }
}
