//! Rows, segments and SQL. This is the only crate that knows Arrow, Parquet and DataFusion. Start at [`Rows`].

mod decode;
mod ledger;
mod rows;
mod schema;
pub mod sql;
mod store;

pub use decode::{Reject, Sample};
pub use ledger::{Change, Ledger, LedgerDelta, Segment, StoredFile};
pub use rows::{Extent, Limits, Rejects, Rows, Snapshot, Summary, Written};
pub use schema::{Column, Schema, Upsert, parse_columns, write_columns};
pub use store::{Folder, Store};
use weirgate_api::{Error, Reason};

type Result<T, E = Error> = std::result::Result<T, E>;

/// For what no input should cause.
fn unexpected(error: impl std::fmt::Display) -> Error {
    Error::new(Reason::Unknown, format!("a table's rows could not be handled: {error}"))
}
