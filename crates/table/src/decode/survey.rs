//! Finds out from a sample of a stream what a new table of it must be like: its envelope, its key and its columns.

use foldhash::HashSet;
use weirgate_formats::{Decoding, Envelope, Failure, Reader, SchemaHeaders, SchemaId, Side, Value, debezium, json};
use weirgate_record::RecordRef;

use super::builders::{Dialect, RecordContext};
use super::evolve::{self, Evolution, OnConflict};
use super::infer::Sample;
use super::opening::{Content, KeyForm, Opener, Source};
use crate::Result;
use crate::schema::{Column, ColumnRules, NullMarkers, Schema, can_be_key, widening};

/// The envelope and the form of the keys are judged by this many records, spread over the sample.
const RECORDS_LOOKED_AT: usize = 64;

/// Holds what the user has said of a new table.
pub struct SurveyRequest {
    /// This is `None` if the table can read only plain JSON. Its envelope is ignored.
    pub decoding: Option<Decoding>,
    /// This is `None` if the envelope is to be found.
    pub envelope: Option<Envelope>,
    /// This is `None` if the columns are to be found.
    pub columns: Option<Vec<Column>>,
    pub nulls: NullMarkers,
    pub evolves: bool,
}

/// Holds what a sample has shown.
pub struct Survey {
    pub source: Source,
    pub columns: Vec<Column>,
    /// How many records the columns were found in.
    pub records: u64,
    /// The columns that have the names of the fields of the records' keys, if those can be a primary key.
    pub key_columns: Vec<String>,
    /// Whether the sample has records, none of which has a key.
    pub is_keyless: bool,
    /// The reason why the first value that cannot be decoded cannot be, if no value has given a row.
    pub only_failure: Option<String>,
    /// Sentences for the user, such as why a column is text.
    pub notes: Vec<String>,
}

/// Surveys `records`. The schemas that they need must be among the known ones.
pub fn survey(request: SurveyRequest, records: &[RecordRef<'_>]) -> Result<Survey> {
    let step = records.len().div_ceil(RECORDS_LOOKED_AT).max(1);
    let with_values = records.iter().filter(|record| record.body.value().is_some());
    let few = Vec::from_iter(with_values.step_by(step).copied());
    let mut notes = Vec::new();
    let mut source = Source::default();
    if let Some(mut decoding) = request.decoding {
        decoding.envelope = match request.envelope {
            Some(envelope) => envelope,
            None => find_envelope(&decoding, &few, request.columns.as_deref(), &mut notes),
        };
        source = Source { keys: find_key_form(&decoding, records), decoding: Some(decoding) };
    }

    let rows = sample_rows(&source, &request.nulls, records);
    let only_failure = rows.first_failure.clone().filter(|_| rows.count() == 0);
    let mut sampled = 0;
    let is_declared = request.columns.is_some();
    let mut columns = match request.columns {
        Some(declared) => declared,
        None => {
            sampled = rows.count();
            rows.into_columns(&source, &request.nulls, &mut notes)
        }
    };
    if !columns.is_empty() && (request.evolves || !is_declared) {
        columns = fit_values(columns, &source, request.nulls, records)?;
    }
    if !request.evolves {
        for column in &mut columns {
            widening::stop_evolving(column);
        }
    }
    let key_columns = find_key_columns(&source, &few, &columns);
    let is_keyless = !records.is_empty() && records.iter().all(|record| record.body.key().is_none());
    Ok(Survey { source, columns, records: sampled, key_columns, is_keyless, only_failure, notes })
}

/// Returns the envelope that the values' schemas show. Declared columns that name an envelope's own fields ask for
/// those fields, so that envelope is then left on.
fn find_envelope(
    decoding: &Decoding,
    records: &[RecordRef<'_>],
    declared: Option<&[Column]>,
    notes: &mut Vec<String>,
) -> Envelope {
    let declares = |names: &[&str]| declared.into_iter().flatten().any(|column| names.contains(&&*column.name));
    let mut reader = Reader::new(&Decoding { envelope: Envelope::Connect, ..decoding.clone() }, Side::Value);
    let mut has_bare_envelope = false;
    for record in records {
        let bytes = record.body.value().unwrap_or_default();
        let Ok(Some(decoded)) = reader.read(bytes, SchemaHeaders::of(record.body).value) else {
            has_bare_envelope |=
                json::object_text(bytes).is_ok_and(|object| debezium::is_envelope(&Value::Untyped(object)));
            continue;
        };
        let Some(writer) = decoded.record() else { continue };
        let is_envelope = debezium::is_envelope(&decoded.value);
        if declares(&["schema", "payload"]) && bytes.starts_with(b"{") {
            return Envelope::None;
        } else if is_envelope && !declares(&["before", "after", "op"]) {
            return Envelope::Debezium;
        } else if writer.is_from_connect() {
            return Envelope::Connect;
        }
    }
    if has_bare_envelope && declared.is_none() {
        notes.push("the records are Debezium's changes; for a copy of their table, give --envelope debezium".into());
    }
    Envelope::None
}

fn find_key_form(decoding: &Decoding, records: &[RecordRef<'_>]) -> KeyForm {
    let mut reader = Reader::new(decoding, Side::Key);
    let mut form = KeyForm::Unknown;
    for record in records {
        let header = SchemaHeaders::of(record.body).key;
        let Some(key) = record.body.key().filter(|key| SchemaId::of(Side::Key, key, header).is_some()) else {
            continue;
        };
        if reader.read(key, header).is_ok() {
            return KeyForm::Framed;
        }
        form = KeyForm::Bytes;
    }
    // With an envelope the keys may be wrapped, and must be unwrapped.
    if decoding.envelope == Envelope::None { form } else { KeyForm::Unknown }
}

/// Returns the names of the fields of the first key that has any, if those columns can be a primary key.
fn find_key_columns(source: &Source, records: &[RecordRef<'_>], columns: &[Column]) -> Vec<String> {
    let mut opener = Opener::new(source, true);
    let names_in_key = |record: &RecordRef<'_>| {
        let key = opener.open_key(record.body.key()?, SchemaHeaders::of(record.body).key).ok()?.readable();
        let fields = json::parts_of(json::object_text(&key).ok()?)?;
        Some(Vec::from_iter(fields.into_iter().map(|(name, _)| name)))
    };
    let names = records.iter().rev().find_map(names_in_key).unwrap_or_default();
    let is_usable = |name: &String| columns.iter().any(|column| column.name == *name && can_be_key(&column.kind));
    if names.iter().all(is_usable) { names } else { Vec::new() }
}

/// Summarises the rows of a sample.
struct SampledRows {
    untyped: Sample,
    /// The columns of each of the writers' schemas, in the order in which they were met.
    schemas: Vec<Vec<Column>>,
    typed_count: u64,
    first_failure: Option<String>,
}

fn sample_rows(source: &Source, nulls: &NullMarkers, records: &[RecordRef<'_>]) -> SampledRows {
    let mut rows =
        SampledRows { untyped: Sample::new(nulls.clone()), schemas: Vec::new(), typed_count: 0, first_failure: None };
    let outline = source.decoding.as_ref().and_then(|decoding| decoding.given.as_ref()?.outline());
    let outline = match outline {
        Some(envelope) if source.envelope() == Envelope::Debezium => debezium::outline_of_row(&envelope),
        outline => outline,
    };
    rows.schemas.extend(outline.map(|outline| outline.columns()));

    let mut opener = Opener::new(source, false);
    let mut seen_records = HashSet::default();
    for record in records {
        match opener.open(*record).map(|opened| opened.content) {
            Ok(Content::Plain(value)) => rows.untyped.add(*record, value),
            Ok(Content::Row(decoded)) => match decoded.value {
                Value::Untyped(object) => rows.untyped.add(*record, object.as_bytes()),
                _ => {
                    rows.typed_count += 1;
                    if decoded.record().is_none_or(|writer| seen_records.insert(writer.id)) {
                        let columns = evolve::columns_of(&decoded);
                        if rows.schemas.last() != Some(&columns) {
                            rows.schemas.push(columns);
                        }
                    }
                }
            },
            Err(Failure::Invalid(reason)) => {
                rows.first_failure.get_or_insert(reason);
            }
            _ => {}
        }
    }
    rows
}

impl SampledRows {
    fn count(&self) -> u64 {
        self.typed_count + self.untyped.records
    }

    fn into_columns(self, source: &Source, nulls: &NullMarkers, notes: &mut Vec<String>) -> Vec<Column> {
        let inferred = self.untyped.infer();
        notes.extend(inferred.notes);
        if source.envelope() == Envelope::Debezium && self.untyped.records > 0 {
            notes.push(
                "these changes have no schemas, so a decimal is left as base64 and a date or a time as a number; \
                 declare their types with --columns"
                    .into(),
            );
        }
        if self.schemas.is_empty() {
            return inferred.columns;
        }
        let mut columns = Vec::new();
        let mut evolution = Evolution::new(&columns, &RecordContext::new(nulls, Dialect::Plain));
        for wanted in self.schemas.iter().chain([&inferred.columns]) {
            evolution.follow_fields(&mut columns, wanted, 0, OnConflict::Loosen);
        }
        columns
    }
}

/// Gives columns the guarantees that the sample keeps to, and the places and the precision that its values need.
fn fit_values(
    mut columns: Vec<Column>,
    source: &Source,
    nulls: NullMarkers,
    records: &[RecordRef<'_>],
) -> Result<Vec<Column>> {
    for column in &mut columns {
        // A column that came from a schema has its guarantee already, and that allows for its default.
        if column.default.is_none() {
            widening::begin_to_evolve(column);
        }
    }
    let rules = ColumnRules { nulls, evolves: true, first_columns: None };
    super::columns_for(Schema::new(columns, None, rules)?, source, records)
}
