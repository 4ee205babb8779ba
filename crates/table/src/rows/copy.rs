//! Makes a new table's first segments from those of another table, and checks stored rows against other columns.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow::error::ArrowError;
use weirgate_ids::Offset;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::part::offsets_of;
use super::{Draft, Rows};
use crate::recast::conform;
use crate::schema::{ExtraColumn, Schema};
use crate::store::formats;
use crate::{Error, Folder, Result};

/// A table whose rows another starts with.
pub struct OldTable {
    pub schema: Schema,
    pub folder: Folder,
}

/// Converts rows of `old` to the columns of `new`. An error names the value that does not fit.
fn convert(batch: &RecordBatch, old: &Schema, new: &Schema) -> Result<RecordBatch> {
    let explain = |error| match error {
        ArrowError::CastError(cause)
        | ArrowError::InvalidArgumentError(cause)
        | ArrowError::ArithmeticOverflow(cause) => {
            Error::invalid(format!("a stored value would be lost ({cause}); choose a wider type"))
        }
        other => crate::unexpected(other),
    };
    conform(batch, &old.columns, new).map_err(explain)
}

/// Fails if a row that is not a delete lacks what an upsert table needs of it.
fn check_keys(schema: &Schema, batch: &RecordBatch) -> Result<()> {
    let deleted = batch.column(schema.index_of(ExtraColumn::Deleted)).as_boolean();
    let record_key = schema.primary_key.is_empty().then(|| schema.index_of(ExtraColumn::Key));
    for column in schema.primary_key.iter().copied().chain(record_key).chain(schema.version_column) {
        let values = batch.column(column);
        if let Some(row) = (0..batch.num_rows()).find(|row| values.is_null(*row) && !deleted.value(*row)) {
            let offset = batch.column(schema.index_of(ExtraColumn::Offset)).as_primitive::<Int64Type>().value(row);
            let name = schema.arrow.field(column).name();
            return Err(Error::invalid(format!(
                "the row of offset {offset} has no {name}, which an upsert table needs"
            )));
        }
    }
    Ok(())
}

impl Rows {
    /// Fails unless every stored row of a segment can be given the columns of `new`. Its files must have been
    /// [checked](Self::check_files).
    ///
    /// A file is converted straight from its own columns, which may be older than the table's. If that would not give
    /// what the table's present values become, as when a stored `1` is now `1.0` and is to be text, this returns a
    /// segment with the present columns. That must take the old one's place before the columns change.
    pub fn check_rows_fit(
        &self,
        partition: u32,
        manifest: &Manifest,
        segment: &Segment,
        new: &Schema,
    ) -> Result<Option<Draft>> {
        let Some(file) = &segment.file else { return Ok(None) };
        let mut needs_rewrite = false;
        formats::read_stored_rows(&self.folder, file, &self.schema, |batch, stored| {
            let present = conform(&batch, stored, &self.schema).map_err(crate::unexpected)?;
            let wanted = convert(&present, &self.schema, new)?;
            if stored != self.schema.columns {
                needs_rewrite |= conform(&batch, stored, new).ok() != Some(wanted);
            }
            Ok(())
        })?;
        if !needs_rewrite {
            return Ok(None);
        }
        let offsets = segment.start..segment.end;
        let origin = Origin { partition, offsets, generation: manifest.generation, rewrites: Some(manifest.rewrites) };
        let batches = formats::read_rows(&self.folder, file, &self.schema)?;
        self.encode(&origin, segment.clone(), batches, &self.stored_rejects(segment)?).map(Some)
    }

    /// Makes the next segment after `manifest` from what `segment` of `old` has from there on. The old segment's files
    /// must have been [checked](Folder::check).
    ///
    /// Rejects are copied as they are, except for those before `dismissed_until`. Of those it keeps only the tombstones
    /// that an append table has rejected, since an upsert table needs them.
    pub fn draft_copied(
        &self,
        partition: u32,
        manifest: &Manifest,
        old: &OldTable,
        segment: &Segment,
        dismissed_until: Offset,
    ) -> Result<Draft> {
        let start = manifest.position;
        let mut batches = Vec::new();
        if let Some(file) = &segment.file {
            for batch in formats::read_rows(&old.folder, file, &old.schema)? {
                let copied_already =
                    offsets_of(&old.schema, &batch).partition_point(|offset| (*offset as Offset) < start);
                let batch = convert(
                    &batch.slice(copied_already, batch.num_rows() - copied_already),
                    &old.schema,
                    &self.schema,
                )?;
                if self.schema.is_upsert {
                    check_keys(&self.schema, &batch)?;
                }
                batches.push(batch);
            }
        }
        let mut rejects = match &segment.reject_file {
            Some(file) => formats::read_rejects(&old.folder, file)?,
            None => Vec::new(),
        };
        let gains_deletes = self.schema.is_upsert && !old.schema.is_upsert;
        let is_tombstone = |value: Option<&[u8]>| value.is_none_or(|value| value.trim_ascii() == b"null");
        rejects.retain(|reject| {
            let is_needed =
                reject.offset >= dismissed_until || (gains_deletes && is_tombstone(reject.record().body.value()));
            reject.offset >= start && is_needed
        });

        let origin = Origin { partition, offsets: start..segment.end, generation: manifest.generation, rewrites: None };
        let mut metadata = Segment { dismissed: 0, lost: segment.lost.min(segment.end - start), ..segment.clone() };
        metadata.unknown_fields.retain(|field, _| self.schema.columns.iter().all(|column| column.name != *field));
        self.encode(&origin, metadata, batches, &rejects)
    }
}
