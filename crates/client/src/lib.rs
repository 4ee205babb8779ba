//! The Rust client for weirgate, which writes records to partitioned streams, shares them among workers, and queries
//! them with SQL.
//!
//! To process a stream, you supply an async closure and a concurrency. The client renews leases, resends verdicts and
//! reconnects by itself. It runs on [Tokio](https://tokio.rs).
//!
//! # Example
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
//!
//! # Where to start
//!
//! Everything begins with a [`Client`].
//!
//! | to | call |
//! |---|---|
//! | write records to a stream | [`Client::produce`] |
//! | share a stream among many workers, with retries and in order for each key | [`Client::group`] |
//! | read a stream in order, in one process | [`Client::subscribe`] |
//! | store a position in a stream | [`Client::cursor`] |
//! | query tables with SQL | [`Client::sql`] |
//! | read a table's rows by key | [`Client::lookup`] |
//! | connect with TLS or a token | [`Client::builder`] |
//!
//! # Delivery
//!
//! A group, or a subscription that has a cursor, delivers each record at least once. If a process dies after it has
//! handled a record and before the server has stored that fact, the record is delivered again. So make your handlers
//! safe to repeat.
//!
//! # Errors
//!
//! Every call fails with the same [`Error`] type. Its text is for people, and names the cause and the next step. Its
//! [`reason`](Error::reason) is a stable code that programs can match on. Two reasons concern the connection:
//!
//! - [`Reason::Unavailable`] means that the call was not carried out, so it can safely be made again.
//! - [`Reason::Interrupted`] means that the call was cut off, and may or may not have been carried out.
//!
//! The client itself tries a call again a few times if it was not carried out, or if it is safe to repeat. Once a group
//! or a subscription has started, it waits for a server that is away, however long that takes. Only the last save of a
//! cursor has a time limit.
//!
//! # Logging
//!
//! The client logs through [`tracing`], for example when it loses its server. It prints nothing by itself.

mod channel;
mod checkpoints;
mod client;
mod cursor;
mod dial;
mod drain;
mod driver;
mod group;
mod half_close;
mod handler;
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

/// A `Result` whose error is this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// These items are for weirgate's own crates. They are not part of the public API, and any release may change them.
#[doc(hidden)]
pub mod internal {
    pub use crate::channel::{Calls, Channel, explain};
    pub use crate::client::retry_if_interrupted;
    pub use crate::dial::{Address, ConnectFailure, Connection, Dial};
    pub use crate::drain::Drain;
    pub use crate::inbox::{Forecast, Inbox, RunOutcome, Span};
    pub use crate::job::Job;
    pub use crate::reader::Reader;
    pub use crate::security::{Bearer, Trust, certificates, cryptography, read_small};
}
