//! This crate turns records into a table's rows, as Arrow batches, and keeps them in Parquet files. Start at [`Rows`].

mod decode;
pub mod fuzzing;
pub mod json_rows;
pub mod recast;
mod rows;
mod schema;
mod store;

pub use decode::{KeyForm, Obstacle, Reject, Source, Survey, SurveyRequest, survey};
pub use rows::{
    Draft, Extent, Gaps, Limits, LocalSegment, OldTable, PartitionSummary, RangeFilter, Ranges, Rebuild, Rejects,
    Retake, Retaken, Rows, RunStats, Snapshot, Stop, Summary, TakeRules,
};
pub use schema::widening::stop_evolving;
pub use schema::{
    Certainty, Column, ColumnRules, HIDDEN_COLUMNS, NullMarkers, SHOWN, Schema, Type, Upsert, add_columns,
    alter_columns, is_uuid, notes_on_letter_case,
};
pub use store::formats::COLUMNS_KEY;
pub use store::{FileHandle, Folder, Location, Store, read_error, storage_error};
use weirgate_api::{Error, Reason};

type Result<T, E = Error> = std::result::Result<T, E>;

/// Makes the error for a failure that no input should cause.
pub fn unexpected(error: impl std::fmt::Display) -> Error {
    Error::new(Reason::Unknown, format!("a table's rows could not be handled: {error}"))
}

/// Runs `work` on one of Tokio's threads for blocking calls. A panic in `work` is returned as an error.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let task = tokio::task::spawn_blocking(|| weirgate_tasks::catch_blocking_panic("work on a table's rows", work));
    task.await.map_err(unexpected)?.map_err(unexpected)?
}
