//! The `weirgate.v1` API: what is generated from the .proto files, and the spellings, limits and
//! errors that both of its ends share.

mod codec;
mod error;
pub mod json;
pub mod limits;
mod mark;
mod position;
pub mod text;

pub use error::{Error, Reason};
pub use generated::*;
pub use mark::Mark;
pub use position::Position;

mod generated {
    tonic::include_proto!("weirgate.v1");

    pub mod peers {
        tonic::include_proto!("weirgate.v1.peers");
    }
}

/// An encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The same, with the calls between nodes.
pub const DESCRIPTORS_WITH_PEERS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all-descriptors.bin"));

/// A record made from a CSV row has this header, whose value is the delimiter.
pub const CSV_HEADER: &str = "weirgate-csv";

/// The `key_id` of a record that is in no order with any other.
pub const NO_KEY_ID: u64 = 0;

impl Record {
    /// The bytes that count against [`limits::RECORD_BYTES`]: its content, and 8 for each header.
    pub fn size(&self) -> usize {
        let len = |bytes: &Option<bytes::Bytes>| bytes.as_ref().map_or(0, bytes::Bytes::len);
        let headers = self.headers.iter().map(|header| 8 + header.name.len() + len(&header.value));
        len(&self.key) + len(&self.value) + headers.sum::<usize>()
    }
}

impl Progress {
    pub fn add(&mut self, other: &Self) {
        self.lag += other.lag;
        self.runnable += other.runnable;
        self.running += other.running;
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
