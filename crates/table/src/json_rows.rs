//! Writes rows as JSON objects, for the answers to queries and lookups.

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

/// A response takes no further row once it has this many bytes.
const RESPONSE_BYTES: usize = 256 << 10;
/// The buffer of a response starts at this size.
const INITIAL_BUFFER_BYTES: usize = 256;

static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(CustomEncoders))
});
/// These options have none of the custom encoders, so that [`DoubleEncoder`] can use Arrow's own for finite values.
static PLAIN_OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);

/// Supplies encoders for the types that Arrow's own encoders would write wrongly.
#[derive(Debug)]
struct CustomEncoders;

/// Writes the values of a JSON column as the JSON that they hold, rather than as strings.
struct JsonEncoder<'a> {
    texts: &'a dyn Array,
}

/// Writes the doubles that JSON has no number for as `"NaN"`, `"Infinity"` and `"-Infinity"`.
struct DoubleEncoder<'a> {
    values: Float64Array,
    finite: NullableEncoder<'a>,
}

/// Writes lists. Arrow's encoder writes the items with the list's field, but only the items' own field says whether
/// they are JSON.
struct ListEncoder<'a> {
    /// For each row, the index of its first item. One more index marks the end of the last row.
    offsets: &'a [i32],
    items: NullableEncoder<'a>,
}

/// Writes maps whose keys are text, for the same reason as [`ListEncoder`].
struct MapEncoder<'a> {
    offsets: &'a [i32],
    keys: NullableEncoder<'a>,
    values: NullableEncoder<'a>,
}

/// Writes times of day, of which Arrow cannot write 24:00:00.
struct TimeEncoder<'a> {
    nanos: &'a [i64],
}

/// Writes the values of one column as JSON, one at a time.
pub(crate) struct CellWriter<'a> {
    encoder: NullableEncoder<'a>,
    json: Vec<u8>,
}

impl<'a> CellWriter<'a> {
    pub fn new(field: &'a FieldRef, values: &'a dyn Array) -> Result<Self, ArrowError> {
        Ok(Self { encoder: make_encoder(field, values, &OPTIONS)?, json: Vec::new() })
    }

    pub fn json_of(&mut self, row: usize) -> &str {
        self.json.clear();
        encode_or_null(&mut self.encoder, row, &mut self.json);
        str::from_utf8(&self.json).unwrap_or_default()
    }
}

impl EncoderFactory for CustomEncoders {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Utf8 | DataType::Utf8View if is_json(field) => Box::new(JsonEncoder { texts: array }),
            kind if kind.is_floating() => {
                let values = arrow::compute::cast(array, &DataType::Float64)?.as_primitive().clone();
                Box::new(DoubleEncoder { values, finite: make_encoder(field, array, &PLAIN_OPTIONS)? })
            }
            DataType::List(item) => {
                let lists = array.as_list::<i32>();
                let items = make_encoder(item, lists.values(), options)?;
                Box::new(ListEncoder { offsets: lists.value_offsets(), items })
            }
            DataType::Map(..) if array.as_map().key_type().is_string() => {
                let maps = array.as_map();
                let fields = maps.entries().fields();
                let keys = make_encoder(&fields[0], maps.keys(), &PLAIN_OPTIONS)?;
                let values = make_encoder(&fields[1], maps.values(), options)?;
                Box::new(MapEncoder { offsets: maps.value_offsets(), keys, values })
            }
            DataType::Time64(arrow::datatypes::TimeUnit::Nanosecond) => {
                Box::new(TimeEncoder { nanos: array.as_primitive::<arrow::datatypes::Time64NanosecondType>().values() })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

fn encode_or_null(encoder: &mut NullableEncoder<'_>, row: usize, out: &mut Vec<u8>) {
    if encoder.is_null(row) { out.extend_from_slice(b"null") } else { encoder.encode(row, out) }
}

impl Encoder for DoubleEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.values.value(row) {
            value if value.is_finite() => self.finite.encode(row, out),
            f64::INFINITY => write_string(out, "Infinity"),
            f64::NEG_INFINITY => write_string(out, "-Infinity"),
            _ => write_string(out, "NaN"),
        }
    }
}

impl Encoder for ListEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let first = self.offsets[row] as usize;
        let end = self.offsets[row + 1] as usize;
        out.push(b'[');
        for item in first..end {
            // The items may all share one long text, so their JSON can be far larger than the array. It is safe to
            // stop early, because `write_rows` then refuses the row as too large.
            if out.len() > limits::ROWS_BYTES {
                break;
            }
            if item > first {
                out.push(b',');
            }
            encode_or_null(&mut self.items, item, out);
        }
        out.push(b']');
    }
}

impl Encoder for MapEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let first = self.offsets[row] as usize;
        out.push(b'{');
        for entry in first..self.offsets[row + 1] as usize {
            // It is safe to stop early, as it is in a list.
            if out.len() > limits::ROWS_BYTES {
                break;
            }
            if entry > first {
                out.push(b',');
            }
            self.keys.encode(entry, out);
            out.push(b':');
            encode_or_null(&mut self.values, entry, out);
        }
        out.push(b'}');
    }
}

impl Encoder for TimeEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        write_string(out, &weirgate_formats::times::write_time_of_day(self.nanos[row]));
    }
}

impl Encoder for JsonEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = match self.texts.as_string_view_opt() {
            Some(views) => views.value(row),
            None => self.texts.as_string::<i32>().value(row),
        };
        // A `UNION` with a text column can put any text in a JSON column, and each row must stay on one line.
        let is_json_on_one_line = weirgate_formats::json::is_valid(text) && !text.contains('\n');
        if is_json_on_one_line {
            out.extend_from_slice(text.as_bytes());
        } else {
            write_string(out, text);
        }
    }
}

/// Returns the SQL name of an Arrow type.
pub fn sql_type_name(kind: &DataType) -> String {
    type_name(&Field::new("", kind.clone(), true))
}

/// Shortens the name that DataFusion gives to a field of a struct. It calls `ship.city` `orders.ship[city]`, for which
/// this returns `city`. Any other name is returned as it is.
fn short_name(name: &str) -> &str {
    let Some((path, field)) = name.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')) else { return name };
    // A column that the query did not name, such as `tags[1]`, has the text of its expression as its name.
    let is_expression = name.contains(['(', ' ']);
    let is_subscript = field.starts_with(|first: char| first.is_ascii_digit() || first == '\'');
    if path.contains('.') && !is_expression && !is_subscript { field } else { name }
}

/// Returns the SQL name of the type of an answer's column.
///
/// A query has a column that has been null so far as Arrow's `Null`, with the marks of its field. It gets the name that
/// the table has for it.
fn column_type_name(field: &Field) -> String {
    let as_held = field.clone().with_data_type(DataType::Utf8View);
    type_name(if field.data_type().is_null() && is_json(&as_held) { &as_held } else { field })
}

/// Returns the names and types of an answer's columns.
///
/// Rows are JSON objects, so their names must differ. A name that is already taken gets a number, as in `id_2`.
pub fn columns(schema: &Schema) -> Vec<Column> {
    let mut taken = foldhash::HashSet::<String>::default();
    let mut columns = Vec::with_capacity(schema.fields().len());
    for field in schema.fields().iter() {
        let base = short_name(field.name());
        let numbered = (2..).map(|number| format!("{base}_{number}")).filter(|name| schema.index_of(name).is_err());
        let mut candidates = std::iter::once(base.to_owned()).chain(numbered);
        let name: String = candidates.find(|name| !taken.contains(name)).unwrap_or_default();
        taken.insert(name.clone());
        columns.push(Column { name, r#type: column_type_name(field) });
    }
    columns
}

/// Encodes each name as `"name":`, which is the form that [`write_rows`] takes.
pub fn json_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<Vec<u8>> {
    let with_colon = |name| {
        let mut text = Vec::new();
        write_string(&mut text, name);
        text.push(b':');
        text
    };
    names.map(with_colon).collect()
}

/// Writes enough of `rows` for one response, as one line of JSON each, and advances `rows` past them.
///
/// `names` comes from [`json_names`]. If `batch` has more columns than there are names, the rest are left out.
pub fn write_rows(names: &[Vec<u8>], batch: &RecordBatch, rows: &mut Range<usize>) -> Result<String> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).take(names.len());
    let encoders = columns.map(|(field, column)| make_encoder(field, column, &OPTIONS)).collect::<Result<Vec<_>, _>>();
    let mut encoders = encoders
        .map_err(|error| Error::invalid(format!("a column cannot be written as JSON ({error}); cast it to TEXT")))?;
    let mut out = Vec::with_capacity(INITIAL_BUFFER_BYTES);
    while out.len() < RESPONSE_BYTES
        && let Some(row) = rows.next()
    {
        out.push(b'{');
        for (index, (name, encoder)) in names.iter().zip(&mut encoders).enumerate() {
            if index > 0 {
                out.push(b',');
            }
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
