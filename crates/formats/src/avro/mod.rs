//! Apache Avro's schemas, and its binary encoding.
//!
//! The crate `apache-avro` is not used, because it drops the attributes of a primitive type, and those are where Kafka
//! Connect says that a `long` is a timestamp. The tests compare this module with it.

mod parse;
mod read;
#[cfg(test)]
mod tests;

pub use self::parse::parse;
pub use self::read::read;
