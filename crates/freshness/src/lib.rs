//! Decides where a table's replicas are, which of them a query goes to, and how fresh their rows are proved to be. This
//! crate does no I/O and reads no clock.
//!
//! [`place`] puts replicas on nodes. The nodes tell each other how far their replicas have read, each keeps those
//! [`Reports`], and a query's [`Route`] chooses replicas by them. A wrong choice costs only time, because the replica
//! that serves the query checks the query's [`Bound`] itself, against its own [`Proofs`].
//!
//! A *slice* is the unit of placement and routing. It is one partition, or all partitions of a table that must be held
//! whole on one node. A slice has its partition's number, and a whole table is slice 0.

mod placement;
mod proofs;
mod reports;
mod route;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use placement::{is_replaced, place};
pub use proofs::{End, PROBE_AGAIN_AFTER, Probe, Proofs, Shortfall};
pub use reports::{END_DUE, PartitionProgress, REPORT_LASTS, ReplicaStatus, Reports, least_lag};
pub use route::{Ask, ReadOutcome, RoundFailure, Route, Step};
use weirgate_ids::Offset;

/// A replica *keeps up* with another replica, or with its partition's end, if it is at most this many offsets behind.
const KEEP_UP_OFFSETS: u64 = 1000;

/// Returns the greatest lag that still counts as keeping up, when the best alternative has the lag `least`.
///
/// A query's `max_lag` narrows the margin, but never to below `least`, so the best alternative always keeps up.
pub fn greatest_lag_beside(least: u64, max_lag: Option<u64>) -> u64 {
    max_lag.unwrap_or(u64::MAX).clamp(least, least.saturating_add(KEEP_UP_OFFSETS))
}

/// How fresh a query needs a table to be.
#[derive(Clone, Debug)]
pub struct Bound {
    /// When the query was made. Staleness is measured back from this moment.
    pub asked_at: Instant,
    /// The answer must have every record that the log had this long before `asked_at`.
    pub staleness: Option<Duration>,
    /// The most offsets by which the answer may be behind the log, summed over all partitions.
    pub max_lag: Option<u64>,
    /// The query's mark. Each pair is a partition, and the offset of a record in it that must have been read.
    pub after: Vec<(u32, Offset)>,
}

/// How fresh some partitions are proved to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proven {
    /// The partitions have every record that the log had at this time. `None` means that no such time is known.
    pub complete_as_of: Option<Instant>,
    /// The sum of the partitions' lags. `None` means unknown, not zero.
    pub lag: Option<u64>,
    /// The number of offsets that open Kafka transactions keep from being read.
    pub uncommitted: u64,
    /// How many partitions the stream was last seen to have. An answer is whole only if it covers that many.
    pub partitions: u32,
}

impl Bound {
    /// Returns a bound that accepts an answer of any freshness.
    pub fn any(asked_at: Instant) -> Self {
        Self { asked_at, staleness: None, max_lag: None, after: Vec::new() }
    }

    /// Returns true if checking the bound needs a [`Probe`] of where the partitions end.
    pub fn needs_ends(&self) -> bool {
        self.staleness.is_some() || self.max_lag.is_some()
    }

    /// Returns true if `time` is after the query was made, or less than `max_age` before that.
    fn is_recent(&self, time: Instant, max_age: Duration) -> bool {
        // The comparison is strict, because if two readings of a clock are equal, either may have come first.
        self.asked_at.checked_duration_since(time).is_none_or(|age| age < max_age)
    }
}

impl Proven {
    /// Returns the freshness of these partitions and `other`'s together. What is unknown for either stays unknown.
    fn combined_with(self, other: Self) -> Self {
        Self {
            complete_as_of: self.complete_as_of.min(other.complete_as_of),
            lag: sum_if_known(self.lag, other.lag),
            uncommitted: self.uncommitted + other.uncommitted,
            partitions: self.partitions.max(other.partitions),
        }
    }
}

/// Adds two numbers. Returns `None`, which means unknown, if either of them is `None`.
fn sum_if_known(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    Some(one? + other?)
}
