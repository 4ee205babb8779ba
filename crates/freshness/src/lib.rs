//! Where a table's replicas are, which of them a query goes to, and how fresh they can prove to be. No I/O and no clock.
//!
//! [`place`] puts replicas on nodes. Nodes tell each other where theirs stand, in [`Reports`], and a [`Route`] chooses by
//! those. A wrong choice costs only time, since the replica that serves checks the bound itself, with its [`Proofs`].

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
pub use route::{Ask, Miss, ReadOutcome, Route, Step};

/// A replica that is within so many offsets of another, or of the end, keeps up with it.
const NEAR: u64 = 1000;

/// That still keeps up with the `least` of any rival, for a query with this bound.
pub fn greatest_lag_beside(least: u64, max_lag: Option<u64>) -> u64 {
    max_lag.unwrap_or(u64::MAX).clamp(least, least.saturating_add(NEAR))
}

/// What a query asks of a table.
#[derive(Clone, Debug)]
pub struct Bound {
    pub asked_at: Instant,
    pub staleness: Option<Duration>,
    pub max_lag: Option<u64>,
    /// Partitions, each with an offset that must have been read.
    pub after: Vec<(u32, u64)>,
}

/// How fresh some partitions are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proven {
    /// These are `None` if they are not known, which is not the same as good.
    pub complete_as_of: Option<Instant>,
    pub lag: Option<u64>,
    pub uncommitted: u64,
    /// How many the stream was last seen to have. An answer is whole only if it takes in so many.
    pub partitions: u32,
}

impl Bound {
    pub fn any(asked_at: Instant) -> Self {
        Self { asked_at, staleness: None, max_lag: None, after: Vec::new() }
    }

    /// Whether it asks for anything that takes a probe to show.
    pub fn needs_ends(&self) -> bool {
        self.staleness.is_some() || self.max_lag.is_some()
    }

    fn is_within(&self, age: Duration, time: Instant) -> bool {
        // Two readings of a clock can be equal, and then either may have come first.
        self.asked_at.checked_duration_since(time).is_none_or(|gap| gap < age)
    }
}

impl Proven {
    /// Of these partitions and some others together.
    fn and(self, other: Self) -> Self {
        Self {
            complete_as_of: self.complete_as_of.min(other.complete_as_of),
            lag: self.lag.zip(other.lag).map(|(one, other)| one + other),
            uncommitted: self.uncommitted + other.uncommitted,
            partitions: self.partitions.max(other.partitions),
        }
    }
}
