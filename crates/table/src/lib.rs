//! Rows, segments and SQL. This is the only crate that knows Arrow, Parquet and DataFusion. Start at [`Rows`].

mod decode;
pub mod fuzzing;
mod ledger;
mod rows;
mod schema;
pub mod sql;
mod store;

pub use decode::{Reject, Sample};
pub use ledger::{Basis, Change, Ledger, LedgerDelta, Segment, StoredFile};
pub use rows::{Arrival, Consuming, Draft, Extent, Limits, Rejects, Rows, Snapshot, Summary};
pub use schema::{Column, Schema, Upsert, parse_columns, write_columns};
pub use store::{Folder, Location, Origin, Store};
use weirgate_api::{Error, Reason};

type Result<T, E = Error> = std::result::Result<T, E>;

/// For what no input should cause.
fn unexpected(error: impl std::fmt::Display) -> Error {
    Error::new(Reason::Unknown, format!("a table's rows could not be handled: {error}"))
}

/// Runs work that blocks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(unexpected)?
}
