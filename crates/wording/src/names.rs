//! Defines the names that the command line, JSON and metrics give to the values of the API's enums.

use weirgate_api::json::BytesAs;
use weirgate_api::{
    Condition, ConsumerKind, CopySource, Envelope, KeyState, LagStatus, OnFailure, OnLoss, OnReject, Order,
    ReplicaState, Retention, SegmentState,
};

/// An enum whose values have the names that the command line uses.
pub trait Named: Copy + PartialEq + 'static {
    /// Each value that has a name, paired with that name.
    const NAMES: &'static [(Self, &'static str)];

    /// Returns this value's name, or `unknown` if [`Self::NAMES`] does not list the value.
    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(value, _)| *value == self).map_or("unknown", |(_, name)| name)
    }

    /// Returns the value that has this name, or `None` if no value has it.
    fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| *known == name).map(|(value, _)| *value)
    }
}

impl Named for Order {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Key, "key"), (Self::Partition, "partition"), (Self::None, "none")];
}

impl Named for OnFailure {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Hold, "hold"), (Self::DeadLetter, "dead-letter"), (Self::Skip, "skip")];
}

impl Named for OnLoss {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Continue, "continue"), (Self::Stop, "stop")];
}

impl Named for OnReject {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Continue, "continue"), (Self::Stop, "stop")];
}

impl Named for Envelope {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Debezium, "debezium"), (Self::Connect, "connect"), (Self::None, "none")];
}

impl Named for KeyState {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Held, "held"), (Self::Delayed, "delayed"), (Self::Running, "running")];
}

impl Named for Condition {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Ok, "ok"),
        (Self::Waiting, "waiting"),
        (Self::Outage, "outage"),
        (Self::KeyBudget, "key-budget"),
        (Self::ReadError, "read-error"),
        (Self::Stopped, "stopped"),
    ];
}

impl Named for Retention {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Limits, "limits"), (Self::Interest, "interest")];
}

impl Named for ConsumerKind {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Cursor, "cursor"),
        (Self::Group, "group"),
        (Self::KafkaGroup, "kafka-group"),
        (Self::Table, "table"),
        (Self::DeadLetters, "dead-letters"),
    ];
}

impl Named for SegmentState {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Consuming, "consuming"),
        (Self::Sealed, "sealed"),
        (Self::Online, "online"),
        (Self::Skipped, "skipped"),
        (Self::Damaged, "damaged"),
    ];
}

impl Named for CopySource {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Uploaded, "uploaded"),
        (Self::Kept, "kept"),
        (Self::CaughtUp, "caught-up"),
        (Self::Downloaded, "downloaded"),
    ];
}

impl Named for ReplicaState {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Serving, "serving"), (Self::Loading, "loading"), (Self::Leaving, "leaving")];
}

impl Named for LagStatus {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Ok, "ok"),
        (Self::NoReaders, "no-readers"),
        (Self::Paused, "paused"),
        (Self::Held, "held"),
        (Self::Retrying, "retrying"),
        (Self::Outage, "outage"),
        (Self::Stopped, "stopped"),
        (Self::Unmatched, "unmatched"),
    ];
}

impl Named for BytesAs {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Auto, "auto"), (Self::Base64, "base64")];
}
