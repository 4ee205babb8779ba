//! Decides which reader gets which record of one group on one partition. Start at [`Dispatcher`].
//!
//! Invariant: a key's records are out with at most one seat, and go out in offset order.
//! Invariant: a key moves to another seat only once the commit that freed it has counted.
//! Invariant: a record is finished only by a verdict, a seek, or the log no longer having it.
//! Invariant: a record that has not been tried is never held back because others have failed.
//!
//! Nothing here does I/O or reads a clock, so the node and the simulation run the same code.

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

/// Milliseconds on a clock that never goes back, and that started from the time since 1970.
pub type Millis = u64;

/// Numbers a dispatcher's commits, from 1. What changes now goes into the next one.
pub type Ticket = u64;

/// This is the hash by which a key is known. Two keys with one hash would share one order, which is slower for both
/// and wrong for neither.
type KeyId = u64;

/// Hashing is not seeded at random, so that a simulation can be replayed.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;
