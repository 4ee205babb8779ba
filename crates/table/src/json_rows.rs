//! Writes rows as JSON objects.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, Float64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use weirgate_api::json::write_string;
use weirgate_api::{Column, Error, Reason, limits};

use crate::Result;
use crate::schema::{is_json, type_name};

const RESPONSE_BYTES: usize = 256 << 10;

static OPTIONS: LazyLock<EncoderOptions> =
    LazyLock::new(|| EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Exceptions)));
static PLAIN_OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);

/// Takes over the values that Arrow's encoder would write wrongly.
#[derive(Debug)]
struct Exceptions;

/// Writes a JSON column as the JSON that it holds.
struct JsonColumn<'a>(&'a dyn Array);

/// Writes the doubles that JSON has no number for as `"NaN"`, `"Infinity"` and `"-Infinity"`.
struct Doubles<'a> {
    values: Float64Array,
    finite: NullableEncoder<'a>,
}

/// Writes lists with the field of their items, which says whether those are JSON. Arrow passes the list's own.
struct Lists<'a> {
    offsets: &'a [i32],
    items: NullableEncoder<'a>,
}

impl EncoderFactory for Exceptions {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Utf8 | DataType::Utf8View if is_json(field) => Box::new(JsonColumn(array)),
            kind if kind.is_floating() => {
                let values = arrow::compute::cast(array, &DataType::Float64)?.as_primitive().clone();
                Box::new(Doubles { values, finite: make_encoder(field, array, &PLAIN_OPTIONS)? })
            }
            DataType::List(item) => {
                let lists = array.as_list::<i32>();
                Box::new(Lists { offsets: lists.value_offsets(), items: make_encoder(item, lists.values(), options)? })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

fn encode_or_null(encoder: &mut NullableEncoder<'_>, row: usize, out: &mut Vec<u8>) {
    if encoder.is_null(row) { out.extend_from_slice(b"null") } else { encoder.encode(row, out) }
}

impl Encoder for Doubles<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.values.value(row) {
            value if value.is_finite() => self.finite.encode(row, out),
            f64::INFINITY => write_string(out, "Infinity"),
            f64::NEG_INFINITY => write_string(out, "-Infinity"),
            _ => write_string(out, "NaN"),
        }
    }
}

impl Encoder for Lists<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let (first, end) = (self.offsets[row] as usize, self.offsets[row + 1] as usize);
        out.push(b'[');
        // A row that is too large is refused afterwards. Its items may all share one long text.
        for item in first..end {
            if out.len() > limits::ROWS_BYTES {
                break;
            }
            out.extend((item > first).then_some(b','));
            encode_or_null(&mut self.items, item, out);
        }
        out.push(b']');
    }
}

impl Encoder for JsonColumn<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text =
            self.0.as_string_view_opt().map_or_else(|| self.0.as_string::<i32>().value(row), |texts| texts.value(row));
        // A union can put any text in the column.
        match serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() && !text.contains('\n') {
            true => out.extend_from_slice(text.as_bytes()),
            false => write_string(out, text),
        }
    }
}

pub fn kind_name(kind: &DataType) -> String {
    type_name(&Field::new("", kind.clone(), true))
}

/// DataFusion calls `ship.city` `orders.ship[city]`.
fn short_name(name: &str) -> &str {
    let field = name.strip_suffix(']').filter(|_| !name.contains(['(', ' '])).and_then(|rest| rest.rsplit_once('['));
    // A column that the query did not name, such as `tags[1]`, has its text as its name.
    let is_field = |(path, field): &(&str, &str)| {
        path.contains('.') && !field.starts_with(|first: char| first.is_ascii_digit() || first == '\'')
    };
    field.filter(is_field).map_or(name, |(_, field)| field)
}

/// Rows are objects, so a name that has come before gets a number.
pub fn columns(schema: &Schema) -> Vec<Column> {
    let mut taken = foldhash::HashSet::default();
    let column = |field: &FieldRef| {
        let numbered = (2..)
            .map(|number| format!("{}_{number}", short_name(field.name())))
            .filter(|name| schema.index_of(name).is_err());
        let name = std::iter::once(short_name(field.name()).to_owned())
            .chain(numbered)
            .find(|name| taken.insert(name.clone()));
        Column { name: name.unwrap_or_default(), r#type: type_name(field) }
    };
    schema.fields().iter().map(column).collect()
}

/// Each as `"name":`.
pub fn json_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<Vec<u8>> {
    let with_colon = |name| {
        let mut text = Vec::new();
        write_string(&mut text, name);
        text.push(b':');
        text
    };
    names.map(with_colon).collect()
}

/// Takes enough of `rows` for one response, and gives a line for each, with as many columns as there are names.
pub fn write_rows(names: &[Vec<u8>], batch: &RecordBatch, rows: &mut Range<usize>) -> Result<String> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).take(names.len());
    let encoders = columns.map(|(field, column)| make_encoder(field, column, &OPTIONS)).collect::<Result<Vec<_>, _>>();
    let mut encoders = encoders
        .map_err(|error| Error::invalid(format!("a column cannot be written as JSON ({error}); cast it to TEXT")))?;
    let mut out = Vec::with_capacity(256);
    while out.len() < RESPONSE_BYTES
        && let Some(row) = rows.next()
    {
        out.push(b'{');
        for (at, (name, encoder)) in names.iter().zip(&mut encoders).enumerate() {
            out.extend((at > 0).then_some(b','));
            out.extend_from_slice(name);
            encode_or_null(encoder, row, &mut out);
            if out.len() > limits::ROWS_BYTES {
                return Err(Error::new(Reason::TooLarge, "a row of the answer is over 48MiB; select less of it"));
            }
        }
        out.extend_from_slice(b"}\n");
    }
    String::from_utf8(out).map_err(crate::unexpected)
}
