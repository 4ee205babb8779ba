//! The formats of a segment's two files.
//!
//! A file of rows is plain Parquet, with the key `weirgate.version` in its footer. It has the columns that the table
//! had when the file was written, and then the extra columns of [`crate::schema`]. The rows are in offset order.
//! Once a column of the table has changed, each file also has the key `weirgate.columns`, with its columns as the
//! catalog writes them. Parquet's own types would not say which text is JSON.
//!
//! A file of rejects is one byte of version, and then [`Reject`] messages, each after its length as a varint.

use std::io::{self, BufWriter, Seek};

use arrow::array::{AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::compute::BatchCoalescer;
use arrow::datatypes::{Float64Type, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, Bytes};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use prost::Message;
use weirgate_api::{Error, Reason};
use weirgate_manifest::StoredFile;

use super::Folder;
use super::errors::damaged;
use crate::decode::BATCH_ROWS;
use crate::recast::conform;
use crate::schema::{Column, Schema};
use crate::{Reject, Result, unexpected};
use weirgate_formats::columns::write_columns;

/// The format version of both kinds of file, and of the store's marker.
pub const VERSION: u64 = 1;
const VERSION_KEY: &str = "weirgate.version";
/// The key in a footer whose value is the file's columns.
pub const COLUMNS_KEY: &str = "weirgate.columns";
/// The number of rows in a Parquet row group. A query skips each group that its statistics rule out, and shares the
/// other groups among its threads.
const ROW_GROUP_ROWS: usize = 128 << 10;
/// A column stops using a dictionary once the dictionary has this size, which happens if its values rarely repeat.
const MAX_DICTIONARY_BYTES: usize = 256 << 10;

/// Makes the error for a file whose format version this release does not know.
pub fn unknown_version(file: impl std::fmt::Display, found: impl std::fmt::Display) -> Error {
    let advice = "run the version that wrote it, or a later one";
    Error::new(
        Reason::Damaged,
        format!("{file} has format version {found}, which this weirgate does not know; {advice}"),
    )
}

/// Returns true if column number `column` is a column of doubles, and has a NaN in any of the batches.
fn has_nan(batches: &[RecordBatch], column: usize) -> bool {
    let mut doubles = batches.iter().map_while(|batch| batch.column(column).as_primitive_opt::<Float64Type>());
    doubles.any(|doubles| doubles.iter().flatten().any(f64::is_nan))
}

/// Chooses the Parquet settings for a file that is to hold `batches`.
fn writer_properties(schema: &Schema, batches: &[RecordBatch]) -> WriterProperties {
    let mut footer = vec![KeyValue::new(VERSION_KEY.into(), VERSION.to_string())];
    if schema.has_changed_columns() {
        footer.push(KeyValue::new(COLUMNS_KEY.into(), write_columns(&schema.columns)));
    }
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_dictionary_page_size_limit(MAX_DICTIONARY_BYTES)
        .set_key_value_metadata(Some(footer));
    // These columns mostly rise from row to row, so their differences take less room than a dictionary would.
    for rising in ["_offset", "_timestamp"] {
        properties = properties
            .set_column_dictionary_enabled(rising.into(), false)
            .set_column_encoding(rising.into(), Encoding::DELTA_BINARY_PACKED);
    }
    // Parquet leaves NaN out of a column's least and greatest value. A reader that trusted those would skip rows with
    // NaN, although they pass a filter such as `x > 100`.
    for (column, field) in schema.arrow.fields().iter().enumerate() {
        if has_nan(batches, column) {
            properties =
                properties.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::None);
        }
    }
    properties.build()
}

/// Encodes rows as a Parquet file.
///
/// The same rows give the same bytes, however they are split into batches. So replicas can compare their rows by
/// comparing the hashes of their files.
pub fn encode_rows(schema: &Schema, batches: &[RecordBatch]) -> Result<Vec<u8>> {
    // Arrow's own schema is left out of the footer, because it would name types that older readers lack.
    let options =
        ArrowWriterOptions::new().with_properties(writer_properties(schema, batches)).with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), schema.arrow.clone(), options).map_err(unexpected)?;
    // Where a Parquet page ends depends on where the batches end, so the rows are regrouped into batches of one size.
    let mut coalescer = BatchCoalescer::new(schema.arrow.clone(), BATCH_ROWS);
    for batch in batches {
        coalescer.push_batch(batch.clone()).map_err(unexpected)?;
        write_completed_batches(&mut coalescer, &mut writer)?;
    }
    coalescer.finish_buffered_batch().map_err(unexpected)?;
    write_completed_batches(&mut coalescer, &mut writer)?;
    writer.into_inner().map_err(unexpected)
}

fn write_completed_batches(coalescer: &mut BatchCoalescer, writer: &mut ArrowWriter<Vec<u8>>) -> Result<()> {
    while let Some(batch) = coalescer.next_completed_batch() {
        writer.write(&batch).map_err(unexpected)?;
    }
    Ok(())
}

/// Reads a local file of rows, and converts them to the columns that `schema` has.
pub fn read_rows(folder: &Folder, file: &StoredFile, schema: &Schema) -> Result<Vec<RecordBatch>> {
    let mut batches = Vec::new();
    read_stored_rows(folder, file, schema, |batch, stored| {
        batches.push(conform(&batch, stored, schema).map_err(|error| damaged(folder.describe(file), error))?);
        Ok(())
    })?;
    Ok(batches)
}

/// Calls `visit` with each batch of one of a table's local files as it is stored, and with the file's columns.
pub fn read_stored_rows(
    folder: &Folder,
    file: &StoredFile,
    schema: &Schema,
    mut visit: impl FnMut(RecordBatch, &[Column]) -> Result<()>,
) -> Result<()> {
    let path = &folder.describe(file);
    let reader = ParquetRecordBatchReaderBuilder::try_new(folder.read(file)?).map_err(|error| damaged(path, error))?;
    let footer = reader.metadata().file_metadata().key_value_metadata().cloned().unwrap_or_default();
    let value_of = |key: &str| footer.iter().find(|entry| entry.key == key).and_then(|entry| entry.value.as_deref());
    let version = value_of(VERSION_KEY).unwrap_or_default();
    if version != VERSION.to_string() {
        return Err(unknown_version(path, version));
    }
    let stored = schema.columns_of_file(value_of(COLUMNS_KEY))?;
    for batch in reader.with_batch_size(BATCH_ROWS).build().map_err(|error| damaged(path, error))? {
        visit(batch.map_err(|error| damaged(path, error))?, &stored)?;
    }
    Ok(())
}

/// Encodes a file of rejects.
pub fn encode_rejects(rejects: &[Reject]) -> Vec<u8> {
    std::iter::once(VERSION as u8).chain(rejects.iter().flat_map(Reject::encode_length_delimited_to_vec)).collect()
}

/// Reads a local file of rejects.
pub fn read_rejects(folder: &Folder, file: &StoredFile) -> Result<Vec<Reject>> {
    let path = &folder.describe(file);
    let mut bytes = folder.read(file)?;
    let version = u64::from(bytes.try_get_u8().unwrap_or(0));
    if version != VERSION {
        return Err(unknown_version(path, version));
    }
    let mut rejects = Vec::new();
    while bytes.has_remaining() {
        rejects.push(Reject::decode_length_delimited(&mut bytes).map_err(|error| damaged(path, error))?);
    }
    Ok(rejects)
}

/// Copies batches to a temporary file, and returns the same batches from a memory map of that file.
///
/// The kernel can page the mapped rows out. Unlike rows in Parquet, they can still be read one at a time.
pub fn mapped_copy(
    folder: &Folder,
    schema: &SchemaRef,
    batches: &[RecordBatch],
) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut writer = StreamWriter::try_new(BufWriter::new(folder.temporary_file()?), schema)?;
    let mut batch_ends = Vec::new();
    for batch in batches {
        writer.write(batch)?;
        batch_ends.push(writer.get_mut().stream_position()? as usize);
    }
    let file = writer.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?;
    #[allow(unsafe_code, reason = "FFI")]
    // SAFETY: the file has no name and is written no more, so nothing can change it under the map.
    let map = Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?);

    let mut decoder = StreamDecoder::new();
    let mut mapped = Vec::new();
    let mut start = 0;
    for end in batch_ends.into_iter().chain([map.len()]) {
        // A batch that a query keeps counts against the query's memory with its whole buffer. So each batch gets a
        // buffer of its own, rather than the whole map.
        let mut bytes = Buffer::from(map.slice(start..end));
        while let Some(batch) = decoder.decode(&mut bytes)? {
            mapped.push(batch);
        }
        start = end;
    }
    Ok(mapped)
}

#[test]
fn stored_bytes_are_pinned() {
    let reject = Reject { offset: 2, timestamp: 3, body: "b".into(), reason: "r".into(), decoded_key: None };
    assert_eq!(encode_rejects(&[reject]), [1, 10, 8, 2, 16, 3, 26, 1, b'b', 34, 1, b'r']);
    assert_eq!(encode_rejects(&[Reject { decoded_key: Some("k".into()), ..Reject::default() }]), [1, 3, 42, 1, b'k']);
}
