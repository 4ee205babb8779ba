//! The lines of JSON that a long-lived worker reads and prints. A URL is sent the same requests.
//!
//! ```text
//! to the worker:    {"id":1000000017,"attempt":1,"group":"billing","stream":"orders",...}
//! from the worker:  {"ack":1000000017,"output":"done"}
//!              or:  {"ack":1000000017,"records":[{"key":"7","value":null,"headers":[["trace","a1"]]}]}
//! ```
//!
//! `docs/workers.md` describes the protocol for users.

mod outputs;
mod records;
mod replies;
mod requests;
#[cfg(test)]
mod tests;

pub use self::outputs::{Destination, parse_outputs};
pub use self::records::parse_records;
pub use self::replies::{OutputJson, ParsedReply, WorkerLine, parse_line};
pub use self::requests::{MIN_REQUEST_ID, write_request};
