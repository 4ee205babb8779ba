//! Measures values by what a copy of them would take. Arrow's own measures count the buffers that they share instead.

use std::ops::Range;

use datafusion::arrow::array::{Array, AsArray, Int64Array, OffsetSizeTrait, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::ColumnarValue;

/// The size of one entry of a `Utf8View` or `BinaryView` array, apart from the bytes that it points to.
const VIEW_BYTES: usize = 16;

/// Returns true if values of this type can be of any size.
pub fn is_unbounded(kind: &DataType) -> bool {
    !kind.is_primitive() && !matches!(kind, DataType::Null | DataType::Boolean)
}

/// Returns true if copying a value of this type to another row copies all its bytes. A view only points to its text.
pub fn is_copied_whole(kind: &DataType) -> bool {
    is_unbounded(kind) && !matches!(kind, DataType::Utf8View | DataType::BinaryView)
}

/// Returns the range of bytes or items that `rows` cover, in an array that has these `offsets`.
fn span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

fn bytes_of_views(views: &[u128]) -> usize {
    // The low 32 bits of a view are the length of its value.
    views.iter().map(|view| VIEW_BYTES + *view as u32 as usize).sum()
}

fn bytes_of_rows(array: &dyn Array, rows: Range<usize>) -> usize {
    let offset_bytes = size_of::<i32>() * rows.len();
    match array.data_type() {
        DataType::Utf8View => bytes_of_views(&array.as_string_view().views()[rows]),
        DataType::BinaryView => bytes_of_views(&array.as_binary_view().views()[rows]),
        DataType::Utf8 => offset_bytes + span(array.as_string::<i32>().offsets(), &rows).len(),
        DataType::LargeUtf8 => offset_bytes + span(array.as_string::<i64>().offsets(), &rows).len(),
        DataType::Binary => offset_bytes + span(array.as_binary::<i32>().offsets(), &rows).len(),
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            offset_bytes + bytes_of_rows(lists.values(), span(lists.offsets(), &rows))
        }
        DataType::Map(..) => {
            offset_bytes + bytes_of_rows(array.as_map().entries(), span(array.as_map().offsets(), &rows))
        }
        DataType::Struct(fields) => {
            // As text or JSON, each row repeats the names.
            let name_bytes: usize = fields.iter().map(|field| field.name().len()).sum();
            let columns = array.as_struct().columns().iter();
            name_bytes * rows.len() + columns.map(|column| bytes_of_rows(column, rows.clone())).sum::<usize>()
        }
        kind if !is_unbounded(kind) => kind.primitive_width().unwrap_or(1) * rows.len(),
        // No table has the other types, and few functions make them.
        _ => array.get_buffer_memory_size().div_ceil(array.len().max(1)) * rows.len(),
    }
}

pub fn bytes_of_array(array: &dyn Array) -> usize {
    bytes_of_rows(array, 0..array.len())
}

pub fn bytes_of_batch(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| bytes_of_array(column)).sum()
}

/// Returns the size of the array's largest value.
pub fn bytes_of_largest(array: &dyn Array) -> usize {
    (0..array.len()).map(|row| bytes_of_rows(array, row..row + 1)).max().unwrap_or(0)
}

/// Adds up the largest value of each column, leaving out those of a fixed size.
pub fn bytes_of_largest_row(batch: &RecordBatch) -> usize {
    let unbounded = batch.columns().iter().filter(|column| is_unbounded(column.data_type()));
    unbounded.map(|column| bytes_of_largest(column)).sum()
}

pub fn bytes_of_scalar(value: &ScalarValue) -> usize {
    match value {
        ScalarValue::List(list) => bytes_of_array(&**list),
        ScalarValue::Struct(fields) => bytes_of_array(&**fields),
        ScalarValue::Map(map) => bytes_of_array(&**map),
        other => other.size() - size_of::<ScalarValue>() + VIEW_BYTES,
    }
}

/// Returns the size of an argument. A constant is counted once for each of the `rows`, since it may be copied to each.
pub fn bytes_of_value(value: &ColumnarValue, rows: usize) -> usize {
    match value {
        ColumnarValue::Array(array) => bytes_of_array(array),
        ColumnarValue::Scalar(scalar) => bytes_of_scalar(scalar).saturating_mul(rows),
    }
}

/// Casts an argument to an array of text. A constant is repeated for each of the `rows`.
pub fn texts(value: &ColumnarValue, rows: usize) -> Result<StringViewArray> {
    Ok(value.cast_to(&DataType::Utf8View, None)?.to_array(rows)?.as_string_view().clone())
}

/// Casts an argument to an array of integers. A constant is repeated for each of the `rows`.
pub fn integers(value: &ColumnarValue, rows: usize) -> Result<Int64Array> {
    Ok(value.cast_to(&DataType::Int64, None)?.to_array(rows)?.as_primitive().clone())
}

/// Returns the bytes of each row of an argument that is text.
pub fn text_lengths(value: &ColumnarValue, rows: usize) -> Result<Vec<usize>> {
    Ok(texts(value, rows)?.iter().map(|text| text.map_or(0, str::len)).collect())
}

/// Returns the number of items in each row, at the deepest level of its lists.
pub fn item_counts(array: &dyn Array) -> impl Iterator<Item = usize> {
    fn items_in(array: &dyn Array, rows: Range<usize>) -> usize {
        match array.as_list_opt::<i32>() {
            Some(lists) => items_in(lists.values(), span(lists.offsets(), &rows)).max(rows.len()),
            None => rows.len(),
        }
    }
    (0..array.len()).map(|row| items_in(array, row..row + 1))
}

pub fn most_items(array: &dyn Array) -> usize {
    item_counts(array).max().unwrap_or(0)
}
