//! This crate turns the bytes of a record's key or value into a [`Value`]. It does no I/O. Start at [`Reader`].
//!
//! Tables, `consume`, workers and the console all decode through it, in three steps:
//!
//! 1. `framing` finds the id of the writer's schema, before the bytes or in a header.
//! 2. `avro`, `protobuf` or `connect` reads the bytes by that schema. `resolve` turns such things as a count of
//!    microseconds into what they stand for.
//! 3. `debezium` takes a change out of its envelope.
//!
//! A schema that is not among the [`KnownSchemas`] is asked for with [`Failure::NeedsSchema`]. The caller fetches it,
//! and reads the record again.

mod avro;
pub mod cells;
pub mod columns;
mod connect;
pub mod debezium;
mod decoded;
mod framing;
pub mod fuzzing;
pub mod json;
pub mod keys;
mod known;
mod logical;
mod protobuf;
mod reader;
mod resolve;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod text;
pub mod times;
mod tree;
mod value;
mod zigzag;

pub use self::decoded::Decoded;
pub use self::framing::{SchemaHeaders, SchemaId, Side};
pub use self::known::KnownSchemas;
pub use self::protobuf::imports_of;
pub use self::reader::{Decoding, Envelope, Failure, Reader};
pub use self::schema::Schema;
pub use self::source::{Format, MAX_SCHEMA_BYTES, MAX_SCHEMA_FILES, SchemaFile, SchemaSource};
pub use self::text::{RecordText, TextDecoder};
pub use self::tree::{Field, Record};
pub use self::value::{Value, sorted_entries};
