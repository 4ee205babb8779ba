//! How a ledger is stored: Protocol Buffers messages, whose tags must never be reused.

use prost::Message;

/// A change to a ledger, or all of one.
#[derive(Clone, PartialEq, Message)]
pub struct Delta {
    /// Replaces the ledger, rather than changing it.
    #[prost(bool, tag = "1")]
    pub(crate) whole: bool,
    #[prost(message, optional, tag = "2")]
    pub(crate) head: Option<Head>,
    #[prost(message, optional, tag = "3")]
    pub(crate) finished: Option<SetChange>,
    #[prost(message, optional, tag = "4")]
    pub(crate) parked: Option<SetChange>,
    #[prost(message, optional, tag = "5")]
    pub(crate) dead: Option<SetChange>,
    #[prost(message, optional, tag = "6")]
    pub(crate) watched: Option<SetChange>,
    #[prost(message, optional, tag = "7")]
    pub(crate) lost_once: Option<SetChange>,
    #[prost(message, optional, tag = "8")]
    pub(crate) lost_twice: Option<SetChange>,
    #[prost(message, repeated, tag = "9")]
    pub(crate) seats: Vec<Row>,
    #[prost(message, repeated, tag = "10")]
    pub(crate) backlogs: Vec<Row>,
    #[prost(message, repeated, tag = "11")]
    pub(crate) failed_records: Vec<Row>,
    #[prost(message, repeated, tag = "12")]
    pub(crate) redrives: Vec<Row>,
    #[prost(message, repeated, tag = "13")]
    pub(crate) started: Vec<Row>,
    /// This needs the second feature level.
    #[prost(message, optional, tag = "14")]
    pub(crate) lost_dead_letters: Option<SetChange>,
}

/// Each is empty, or a 64-bit Roaring bitmap in its portable format.
#[derive(Clone, PartialEq, Message)]
pub struct SetChange {
    #[prost(bytes, tag = "1")]
    pub added: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub removed: Vec<u8>,
}

/// A table's entry: one of the messages below, or none if it was removed.
#[derive(Clone, PartialEq, Message)]
pub struct Row {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(bytes, optional, tag = "2")]
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Head {
    /// Tells a group from an earlier one of its name. 0 once it is deleted.
    #[prost(fixed64, tag = "1")]
    pub group_id: u64,
    /// The order under which key ids were made.
    #[prost(enumeration = "weirgate_api::Order", tag = "2")]
    pub order: i32,
    #[prost(uint64, tag = "3")]
    pub floor: u64,
    #[prost(uint64, tag = "4")]
    pub lost: u64,
    #[prost(uint64, tag = "5")]
    pub dead_total: u64,
    #[prost(bool, tag = "6")]
    pub succeeded: bool,
    /// Where the log ended when it was found to have gone backwards.
    #[prost(uint64, optional, tag = "7")]
    pub shrunk_to: Option<u64>,
    #[prost(bool, tag = "8")]
    pub in_outage: bool,
    #[prost(uint64, tag = "9")]
    pub dropped: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct SeatEntry {
    #[prost(fixed64, tag = "1")]
    pub reader: u64,
    /// No lease of this seat runs longer than this past the next claim.
    #[prost(uint64, tag = "2")]
    pub lease: u64,
    /// The last batch of verdicts that took effect.
    #[prost(uint64, tag = "3")]
    pub applied: u64,
    /// Its verdicts no longer count, but it may still be running records.
    #[prost(bool, tag = "4")]
    pub revoked: bool,
}

/// All parked records of a key lie in `from..=last`.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Backlog {
    #[prost(uint64, tag = "1")]
    pub from: u64,
    #[prost(uint64, tag = "2")]
    pub last: u64,
    /// For status only: it is too high if the log has dropped some.
    #[prost(uint64, tag = "3")]
    pub count: u64,
}

/// An unfinished record that has failed.
#[derive(Clone, PartialEq, Message)]
pub struct StoredFailedRecord {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
    #[prost(uint32, tag = "2")]
    pub attempts: u32,
    #[prost(enumeration = "Wait", tag = "3")]
    pub wait: i32,
    /// When it is next tried unaided.
    #[prost(uint64, optional, tag = "4")]
    pub due: Option<u64>,
    #[prost(uint64, tag = "5")]
    pub failed_at: u64,
    #[prost(string, tag = "6")]
    pub error: String,
    /// It may run again, and no longer blocks its key.
    #[prost(bool, tag = "7")]
    pub released: bool,
    /// Its failures in outages, which used up no attempt. This and the next field need the second feature level.
    #[prost(uint32, tag = "8")]
    pub free_failures: u32,
    #[prost(enumeration = "EarlyTry", tag = "9")]
    pub early_try: i32,
}

/// This says whether a failed record may run before its wait is over. All but the first may be an outage's probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum EarlyTry {
    /// Its worker chose the delay, or it is not waiting for a backoff.
    Never = 0,
    /// It has not failed in an outage.
    NotOwed = 1,
    /// It is tried when the outage ends.
    Owed = 2,
    /// It has had that try.
    Used = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Wait {
    Delayed = 0,
    Held = 1,
    /// For its dead letter to be written.
    DeadLetter = 2,
}

/// Where a redriven record is to be read from.
#[derive(Clone, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct Redrive {
    #[prost(string, tag = "1")]
    pub stream: String,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    /// By [`crate::key_hash`].
    #[prost(fixed64, tag = "4")]
    pub key_hash: u64,
    /// Tells one redrive of a record from the next. Release 0.1.0 drops it, which does no harm.
    #[prost(uint64, tag = "5")]
    #[serde(default)]
    pub redrive_id: u64,
}

/// A record that a reader is running alone.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Started {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
}
