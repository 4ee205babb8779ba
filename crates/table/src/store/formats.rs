//! How rows and rejects are written.
//!
//! Rows are plain Parquet, with the key `weirgate.version` in its footer. The table's columns at the time come first,
//! and then the extra ones of [`crate::schema`]. Rows are in the order of their offsets.
//!
//! A file of rejects is one byte of version, and then [`Reject`] messages, each after its length as a varint.

use std::io::{self, BufWriter, Seek};

use arrow::array::{AsArray, RecordBatch, new_null_array};
use arrow::buffer::Buffer;
use arrow::compute::{BatchCoalescer, cast};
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

use super::{Folder, damaged};
use crate::decode::BATCH_ROWS;
use crate::{Reject, Result, unexpected};

pub const VERSION: u64 = 1;
const VERSION_KEY: &str = "weirgate.version";
/// A query skips a group whose statistics rule it out, and shares the others among its threads.
const GROUP_ROWS: usize = 128 << 10;
/// A column whose values rarely repeat gives its dictionary up at this size.
const DICTIONARY_BYTES: usize = 256 << 10;

pub fn unknown_version(file: impl std::fmt::Display, found: impl std::fmt::Display) -> Error {
    let advice = "run the version that wrote it, or a later one";
    Error::new(
        Reason::Damaged,
        format!("{file} has format version {found}, which this weirgate does not know; {advice}"),
    )
}

fn has_nan(batches: &[RecordBatch], column: usize) -> bool {
    let mut doubles = batches.iter().map_while(|batch| batch.column(column).as_primitive_opt::<Float64Type>());
    doubles.any(|doubles| doubles.iter().flatten().any(f64::is_nan))
}

/// The same rows give the same bytes, however they are batched. So a file's hash is a hash of its rows too.
pub fn encode_rows(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Vec<u8>> {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(GROUP_ROWS))
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_key_value_metadata(Some(vec![KeyValue::new(VERSION_KEY.into(), VERSION.to_string())]));
    for rising in ["_offset", "_timestamp"] {
        properties = properties
            .set_column_dictionary_enabled(rising.into(), false)
            .set_column_encoding(rising.into(), Encoding::DELTA_BINARY_PACKED);
    }
    // Parquet leaves NaN out of the least and greatest value, so a reader would skip rows that pass `x > 100`.
    for (_, field) in schema.fields().iter().enumerate().filter(|(column, _)| has_nan(batches, *column)) {
        properties = properties.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::None);
    }
    // Arrow's own schema would name types that older readers lack.
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options).map_err(unexpected)?;
    // Where a page ends depends on where the batches do.
    let mut even = BatchCoalescer::new(schema.clone(), BATCH_ROWS);
    for batch in batches.iter().map(Some).chain([None]) {
        match batch {
            Some(batch) => even.push_batch(batch.clone()),
            None => even.finish_buffered_batch(),
        }
        .map_err(unexpected)?;
        std::iter::from_fn(|| even.next_completed_batch())
            .try_for_each(|batch| writer.write(&batch))
            .map_err(unexpected)?;
    }
    writer.into_inner().map_err(unexpected)
}

/// Columns that were added since the file was written are null.
pub fn read_rows(folder: &Folder, file: &StoredFile, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    let path = &folder.describe(file);
    let reader = ParquetRecordBatchReaderBuilder::try_new(folder.read(file)?).map_err(|error| damaged(path, error))?;
    let mut keys = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let version = keys.find(|key| key.key == VERSION_KEY).and_then(|key| key.value.clone()).unwrap_or_default();
    if version != VERSION.to_string() {
        return Err(unknown_version(path, version));
    }
    let conform = |batch: Result<RecordBatch, ArrowError>| {
        let batch = batch?;
        let columns = schema.fields().iter().map(|field| match batch.column_by_name(field.name()) {
            Some(column) => cast(column, field.data_type()),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        });
        RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)
    };
    let batches = reader.with_batch_size(BATCH_ROWS).build().map_err(|error| damaged(path, error))?;
    batches.map(conform).collect::<Result<_, _>>().map_err(|error| damaged(path, error))
}

pub fn encode_rejects(rejects: &[Reject]) -> Vec<u8> {
    std::iter::once(VERSION as u8).chain(rejects.iter().flat_map(Reject::encode_length_delimited_to_vec)).collect()
}

pub fn read_rejects(folder: &Folder, file: &StoredFile) -> Result<Vec<Reject>> {
    let (path, mut bytes) = (&folder.describe(file), folder.read(file)?);
    match bytes.try_get_u8().unwrap_or(0).into() {
        VERSION => std::iter::from_fn(|| bytes.has_remaining().then(|| Reject::decode_length_delimited(&mut bytes)))
            .collect::<Result<_, _>>()
            .map_err(|error| damaged(path, error)),
        other => Err(unknown_version(path, other)),
    }
}

/// The same rows, in a mapped file that the kernel can page out. They can be read by row, as Parquet cannot.
pub fn mapped(folder: &Folder, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut writer = StreamWriter::try_new(BufWriter::new(folder.scratch()?), schema)?;
    let mut ends = Vec::new();
    for batch in batches {
        writer.write(batch)?;
        ends.push(writer.get_mut().stream_position()? as usize);
    }
    let file = writer.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?;
    #[allow(unsafe_code, reason = "FFI")]
    // SAFETY: the file has no name and is written no more, so nothing can change it under the map.
    let map = Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?);
    let (mut decoder, mut mapped, mut start) = (StreamDecoder::new(), Vec::new(), 0);
    for end in ends.into_iter().chain([map.len()]) {
        // A query is charged for the whole buffer of a batch that it keeps, so each batch gets a buffer of its own.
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
    let reject = Reject { offset: 2, timestamp: 3, body: "b".into(), reason: "r".into() };
    assert_eq!(encode_rejects(&[reject]), [1, 10, 8, 2, 16, 3, 26, 1, b'b', 34, 1, b'r']);
}
