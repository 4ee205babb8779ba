//! This crate has a type for each kind of number that names something, so that one cannot be passed for another.
//!
//! Protocol Buffers messages, stored or sent, have plain `u64` fields. Code converts where it reads or writes one. In
//! JSON each of these types is a plain number too.

/// This is a record's position in its partition, counted from 0.
///
/// Unlike the ids below it is only another name for `u64`, because offsets are also counted, subtracted, kept in
/// bitmaps and stored in Arrow columns.
pub type Offset = u64;

macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

id_type! {
    /// This names one owner's time with a shard. It is the offset of that owner's claim in the shard's journal.
    Epoch
}

id_type! {
    /// This names one run of one node. A node draws a new one at random each time that it starts.
    NodeId
}

id_type! {
    /// This tells a group from an earlier one of the same name.
    GroupId
}

id_type! {
    /// This tells a table from an earlier one of the same name.
    TableId
}

id_type! {
    /// This names one reader of a group. The reader draws it at random, and keeps it when it connects again.
    ReaderId
}

id_type! {
    /// This names one reader's seat at one partition. The shard's owner draws it at random.
    SeatId
}

#[test]
fn an_id_is_a_plain_number_in_json() {
    assert_eq!(serde_json::to_string(&ReaderId(7)).unwrap(), "7");
}
