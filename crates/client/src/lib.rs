//! The Rust client for weirgate. A handler is one async closure and a concurrency; leases, resends
//! and reconnects are done for it.
//!
//! ```no_run
//! use weirgate_client::{Client, NewRecord, Verdict};
//!
//! # async fn example() -> Result<(), weirgate_client::Error> {
//! let client = Client::new("http://127.0.0.1:7420")?;
//! client.produce("orders", [NewRecord::new(r#"{"total":12.5}"#).key("c-7")]).await?;
//!
//! let billing = client.group("orders", "billing");
//! billing.work(64, async |order| match order.value() {
//!     Some(_) => Verdict::ack(),
//!     None => Verdict::reject("the order is empty"),
//! }).await?;
//! # Ok(()) }
//! ```

mod channel;
mod checkpoints;
mod client;
mod cursor;
mod dial;
mod drain;
mod driver;
mod group;
mod half_close;
mod inbox;
mod job;
mod reader;
mod reader_state;
mod record;
mod rows;
mod security;
mod subscription;
mod tables;
mod tasks;
mod verdict;

pub use client::{Client, ClientBuilder, Produced};
pub use cursor::Cursor;
pub use group::{Group, OnFailure, Order};
pub use record::{NewRecord, Record};
pub use subscription::{Subscribe, Subscription};
pub use tables::{Answer, Bound, Column, Freshness};
pub use verdict::Verdict;
pub use weirgate_api::{Drained, Error, Reason};

/// The result of a call to the server.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// For weirgate's own crates. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::channel::{Calls, Channel, explain};
    pub use crate::client::repeating;
    pub use crate::dial::{Address, ConnectFailure, Connection, Dial};
    pub use crate::drain::Drain;
    pub use crate::inbox::{Forecast, Inbox, RunOutcome, Span};
    pub use crate::job::Job;
    pub use crate::reader::Reader;
    pub use crate::security::{Bearer, Trust, certificates, cryptography, read_small};
}
