//! The `weirgate.v1` API: what is generated from the .proto files, and the spellings, limits and
//! errors that both of its ends share.

mod codec;
mod error;
pub mod json;
pub mod limits;
mod mark;
mod position;
mod records;
pub mod text;

pub use codec::Bounded;
pub use error::{Drained, Error, Reason};
pub use generated::*;
pub use mark::Mark;
pub use position::Position;
pub use records::{RecordView, Records, WithRecords};

mod generated {
    tonic::include_proto!("weirgate.v1");

    tonic::include_proto!("with_records");

    /// Of the messages that are [`crate::WithRecords`].
    pub mod rest {
        tonic::include_proto!("weirgate.v1.rest");
    }
}

/// An encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A record made from a CSV row has this header, whose value is the delimiter.
pub const CSV_HEADER: &str = "weirgate-csv";

/// The `key_id` of a record that is in no order with any other.
pub const NO_KEY_ID: u64 = 0;

impl Progress {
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
    /// If not, its end and its lag say nothing.
    pub fn is_known(&self) -> bool {
        self.status() != LagStatus::Unknown
    }

    /// A cursor's is known even when its partition does not answer.
    pub fn position(&self) -> Option<u64> {
        let consumer = self.consumer.as_ref()?;
        (self.is_known() || consumer.kind() == ConsumerKind::Cursor).then_some(consumer.position)
    }
}
