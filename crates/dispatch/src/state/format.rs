//! Defines how a delivery state is stored: as Protocol Buffers messages, whose tags must never be reused.

use prost::Message;

/// A change to a [`crate::DeliveryState`], or all of one. Each set and map is described at that type's field of the
/// same name.
#[derive(Clone, PartialEq, Message)]
pub struct Delta {
    /// Whether the delta replaces the state, rather than changing it.
    #[prost(bool, tag = "1")]
    pub(crate) is_whole: bool,
    #[prost(message, optional, tag = "2")]
    pub(crate) head: Option<Head>,
    #[prost(message, optional, tag = "3")]
    pub(crate) finished: Option<SetChange>,
    #[prost(message, optional, tag = "4")]
    pub(crate) parked: Option<SetChange>,
    #[prost(message, optional, tag = "5")]
    pub(crate) dead: Option<SetChange>,
    #[prost(message, optional, tag = "6")]
    pub(crate) journaled_grants: Option<SetChange>,
    #[prost(message, optional, tag = "7")]
    pub(crate) suspected_once: Option<SetChange>,
    #[prost(message, optional, tag = "8")]
    pub(crate) suspected_twice: Option<SetChange>,
    #[prost(message, repeated, tag = "9")]
    pub(crate) seats: Vec<RowChange>,
    #[prost(message, repeated, tag = "10")]
    pub(crate) backlogs: Vec<RowChange>,
    #[prost(message, repeated, tag = "11")]
    pub(crate) failed_records: Vec<RowChange>,
    #[prost(message, repeated, tag = "12")]
    pub(crate) redrives: Vec<RowChange>,
    #[prost(message, repeated, tag = "13")]
    pub(crate) running_alone: Vec<RowChange>,
    /// This field needs the second feature level.
    #[prost(message, optional, tag = "14")]
    pub(crate) lost_dead_letters: Option<SetChange>,
}

/// A change to a set of offsets. Each field is empty, or a 64-bit Roaring bitmap in its portable format.
#[derive(Clone, PartialEq, Message)]
pub struct SetChange {
    #[prost(bytes, tag = "1")]
    pub added: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub removed: Vec<u8>,
}

/// A change to one row of a map.
#[derive(Clone, PartialEq, Message)]
pub struct RowChange {
    /// A seat's id, a key's id or an offset, depending on the map.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The row's new value, which is one of the messages below in encoded form, or `None` if the row was removed.
    #[prost(bytes, optional, tag = "2")]
    pub value: Option<Vec<u8>>,
}

/// The single values of a delivery state. When any of them changes, the delta has them all.
#[derive(Clone, PartialEq, Message)]
pub struct Head {
    /// Tells a group from an earlier one of the same name. It is 0 once the group is deleted.
    #[prost(fixed64, tag = "1")]
    pub group_id: u64,
    /// The order under which the stored key ids were made.
    #[prost(enumeration = "weirgate_api::Order", tag = "2")]
    pub order: i32,
    /// The lowest unfinished offset.
    #[prost(uint64, tag = "3")]
    pub floor: u64,
    /// How many offsets have been written off, because they were removed before they were finished.
    #[prost(uint64, tag = "4")]
    pub lost: u64,
    /// How many dead letters have ever been written.
    #[prost(uint64, tag = "5")]
    pub dead_total: u64,
    /// Whether any record has ever been acked.
    #[prost(bool, tag = "6")]
    pub succeeded: bool,
    /// Where the log ended when it was found to have gone backwards. While this is set, the group waits for a seek.
    #[prost(uint64, optional, tag = "7")]
    pub shrunk_to: Option<u64>,
    /// Whether the partition is in an outage, which the next owner then goes on with.
    #[prost(bool, tag = "8")]
    pub in_outage: bool,
    /// How many records have been given up with no dead letter.
    #[prost(uint64, tag = "9")]
    pub dropped: u64,
}

/// What the next owner needs to know of a seat: whom to wait for, and for how long. The seat's records are not stored.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct StoredSeat {
    #[prost(fixed64, tag = "1")]
    pub reader: u64,
    /// No lease of this seat runs longer than this past the next owner's claim.
    #[prost(uint64, tag = "2")]
    pub lease_ms: u64,
    /// The sequence number of the last batch of verdicts that took effect, so that a resent batch is applied only once.
    #[prost(uint64, tag = "3")]
    pub applied_sequence: u64,
    /// Whether the seat's verdicts are no longer accepted. Its reader may still be running records.
    #[prost(bool, tag = "4")]
    pub revoked: bool,
}

/// Says where a key's parked records are: all of them lie in `from..=last`, among the records of other keys.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Backlog {
    #[prost(uint64, tag = "1")]
    pub from: u64,
    #[prost(uint64, tag = "2")]
    pub last: u64,
    /// How many parked records the key has. Only the status uses this, as it is too high if the log has dropped some.
    #[prost(uint64, tag = "3")]
    pub count: u64,
}

/// The stored form of a [`super::FailedRecord`].
#[derive(Clone, PartialEq, Message)]
pub struct StoredFailedRecord {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
    #[prost(uint32, tag = "2")]
    pub attempts: u32,
    #[prost(enumeration = "Wait", tag = "3")]
    pub wait: i32,
    /// When the record is next retried automatically, if it ever is.
    #[prost(uint64, optional, tag = "4")]
    pub due_at: Option<u64>,
    #[prost(uint64, tag = "5")]
    pub failed_at: u64,
    #[prost(string, tag = "6")]
    pub error: String,
    /// Whether the record may run again. A released record no longer blocks its key.
    #[prost(bool, tag = "7")]
    pub released: bool,
    /// The number of failures in outages, which used up no attempt. This field needs the second feature level.
    #[prost(uint32, tag = "8")]
    pub free_failures: u32,
    /// This field needs the second feature level.
    #[prost(enumeration = "EarlyTry", tag = "9")]
    pub early_try: i32,
}

/// Says whether a failed record may run before its backoff is over.
///
/// A record that fails in an outage is owed one *early try* when the outage ends. Apart from that, any record that is
/// not `Never` may be tried early as an outage's probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum EarlyTry {
    /// The record's worker chose the delay, or the record is not waiting for a backoff.
    Never = 0,
    /// The record has not failed in an outage.
    NotOwed = 1,
    /// The record is tried when the outage ends.
    Owed = 2,
    /// The record has had its early try.
    Used = 3,
}

/// What a failed record waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Wait {
    /// The record waits for its backoff, or for the delay that its worker chose.
    Delayed = 0,
    /// The record waits for an operator. If its retries ran out, and not by a crash, it is also retried now and then.
    Held = 1,
    /// The record waits for its dead letter to be written.
    DeadLetter = 2,
}

/// Locates the dead letter that a redriven record is to be read from.
#[derive(Clone, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct Redrive {
    #[prost(string, tag = "1")]
    pub stream: String,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// The offset of the dead letter in its own stream, not that of the original record.
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    /// The [`crate::key_hash`] of the record's key.
    #[prost(fixed64, tag = "4")]
    pub key_hash: u64,
    /// Tells one redrive of a record from the next. Release 0.1.0 drops this field, which does no harm.
    #[prost(uint64, tag = "5")]
    #[serde(default)]
    pub redrive_id: u64,
}

/// A record that a reader is running alone, because the record is suspected of crashing readers.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct RunningAlone {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
}
