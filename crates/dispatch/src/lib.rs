//! Decides which reader gets which record, for one group on one partition. Start at [`Dispatcher`].
//!
//! Nothing here does I/O or reads a clock, so the node and the simulation run the same code.
//!
//! # Invariants
//!
//! - A key's records are out with at most one seat, and go out in offset order.
//! - A key moves to another seat only after the change that freed it is committed to the journal.
//! - A record is finished only by a verdict, an operator's skip, drop or seek, or the log no longer having it.
//! - A record that has not been tried is never held back because others have failed.
//!
//! # The life of a record
//!
//! 1. The *scan* reads the record for the first time. A record with a key joins that key's queue (`keys`). One that
//!    needs no order stays in its chunk (`unordered`).
//! 2. If the record's key cannot take it yet, or memory is short, the record is *parked*: only its offset is kept.
//!    A *sweep* reads it again when its key can take it.
//! 3. When a reader has credit, the record goes out in a grant. It is then *out* with the reader's *seat* (`seats`),
//!    which holds it under a lease. The records of one key that go out together are a *run*.
//! 4. An ack *finishes* the record. After a failure it is parked again and *blocks* its key, while it waits for its
//!    backoff, for an operator or for its dead letter to be written (`waits`). To *release* a failed record is to
//!    let it run again.
//!
//! # What is durable
//!
//! Only the [`DeliveryState`] is stored in the journal, and a new owner of the shard derives the rest from it. Grants
//! are not normally stored, so the new owner asks each reader what it holds. An effect that must not outrun the
//! journal, such as confirming an ack or moving a key to another seat, waits for the [`Ticket`] of its cause.

mod action;
mod dispatcher;
mod grant_batch;
mod group_wide;
mod keys;
mod offsets;
mod scan;
mod seats;
mod settings;
mod state;
mod unordered;
mod waits;

pub use action::{Action, DeadLetterResults, DeadLetterWrite, IoFailure, IoToken, Reply};
pub use dispatcher::{Dispatcher, Intervention, Selection, Status, Verb};
pub use grant_batch::{GrantBatch, RECORD_OVERHEAD, push_record, to_record};
pub use group_wide::GroupWide;
pub use keys::key_hash;
pub use offsets::Offsets;
pub use seats::{Credit, Link};
pub use settings::{Budget, Settings};
pub use state::{DeliveryState, Delta, Redrive};

/// A time or a duration in milliseconds. Times are on a clock that started from the Unix time and never goes back.
pub type Millis = u64;

/// The number of one of a dispatcher's commits, counted from 1. A change that is made now goes into the next commit.
///
/// A ticket "is committed" once [`Dispatcher::handle_committed`] has been called with it or with a later one.
pub type Ticket = u64;

/// An entry of a queue, whose `item` may be acted on only after `ticket` is committed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AwaitingCommit<T> {
    ticket: Ticket,
    item: T,
}

/// The hash by which a key is known. Two keys with one hash would share one order, which is slower for both and wrong
/// for neither.
type KeyId = u64;

/// A hash map with a fixed seed. Its order is the same in every run, so that a simulation can be replayed.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
/// A hash set with a fixed seed, for the same reason as [`Map`].
type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;
