//! The `weirgate.v1` API. This crate has the code that is generated from the .proto files, and the errors, limits and
//! text formats that clients and servers share.

mod codec;
mod error;
pub mod json;
pub mod limits;
mod mark;
mod position;
mod records;
pub mod text;

pub use codec::{Bounded, MessageTypes, Protocol};
pub use error::{Drained, Error, Reason};
pub use generated::*;
pub use mark::Mark;
pub use position::Position;
pub use records::{RecordView, Records, WithRecords};

mod generated {
    tonic::include_proto!("weirgate.v1");

    // `build.rs` writes this file, which has an alias of `WithRecords` for each message that holds records.
    tonic::include_proto!("with_records");

    /// For each message that is a [`crate::WithRecords`], this module has a struct of all its fields but `records`.
    pub mod rest {
        tonic::include_proto!("weirgate.v1.rest");
    }
}

/// An encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A record made from a CSV row has this header, whose value is the delimiter.
pub const CSV_HEADER: &str = "weirgate-csv";

/// The `key_id` of an unordered record, which need not run before or after any other.
pub const NO_KEY_ID: u64 = 0;

impl Progress {
    /// Adds the counts of `other` to these, as when summing a group's partitions.
    pub fn add(&mut self, other: &Self) {
        self.lag += other.lag;
        self.runnable += other.runnable;
        self.runnable_keys += other.runnable_keys;
        self.running += other.running;
        self.redriven += other.redriven;
        self.delayed += other.delayed;
        self.held += other.held;
        self.dead += other.dead;
        self.dropped += other.dropped;
        self.lost += other.lost;
        self.at_risk += other.at_risk;
        self.dead_total += other.dead_total;
        self.redriving += other.redriving;
        self.succeeded |= other.succeeded;
    }
}

impl Lag {
    /// Returns false if the status is `Unknown`. The fields `end` and `lag` then have no meaning.
    pub fn is_known(&self) -> bool {
        self.status() != LagStatus::Unknown
    }

    /// Returns the consumer's position, or `None` if it is not known. A cursor's position is known even when its
    /// partition does not answer.
    pub fn position(&self) -> Option<u64> {
        let consumer = self.consumer.as_ref()?;
        let has_position = self.is_known() || consumer.kind() == ConsumerKind::Cursor;
        has_position.then_some(consumer.position)
    }
}
