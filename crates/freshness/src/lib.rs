//! Proves how fresh a replica of a table is. No I/O and no clock. Start at [`Proofs`].
//!
//! A replica notes its monotonic clock, and *then* asks where its stream's partitions end. Once it has read that far, it
//! is complete as of the noted time. So an idle stream is fresh, and no two clocks are compared.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

/// Ends that were asked for longer ago than this say nothing of the lag.
pub const REPORT_LASTS: Duration = Duration::from_secs(1);
/// A probe that failed is not made again sooner.
pub const RETRY_AFTER: Duration = Duration::from_millis(250);
const OPEN_PROBES: usize = 64;

/// What a query asks of a table.
#[derive(Clone, Debug)]
pub struct Bound {
    pub asked_at: Instant,
    pub staleness: Option<Duration>,
    pub max_lag: Option<u64>,
    /// Partitions, each with an offset that must have been read.
    pub after: Vec<(u32, u64)>,
}

/// Where the partitions ended, at some moment after `noted_at`.
#[derive(Clone, Debug)]
pub struct Probe {
    pub noted_at: Instant,
    pub ends: Vec<u64>,
    pub uncommitted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// These are `None` if they are not known, which is not the same as good.
    pub complete_as_of: Option<Instant>,
    pub lag: Option<u64>,
    pub uncommitted: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// With the cause, if a probe has failed.
    EndsUnknown(Option<String>),
    /// Of those that fall short, the one that is furthest from where it must be.
    Behind { partition: u32, position: u64, wanted: u64 },
}

/// For one replica, whose positions only move forward.
#[derive(Default)]
pub struct Proofs {
    complete_as_of: Option<Instant>,
    /// Those that it has yet to reach, from the oldest.
    open: Vec<Probe>,
    /// The last probe, with any greater end that has been heard of since.
    latest: Option<Probe>,
    failure: Option<(Instant, String)>,
}

impl Bound {
    /// Whether it asks for anything that takes a probe to show.
    pub fn needs_ends(&self) -> bool {
        self.staleness.is_some() || self.max_lag.is_some()
    }

    fn is_within(&self, age: Duration, time: Option<Instant>) -> bool {
        // Two readings of a clock can be equal, and then either may have come first.
        time.is_some_and(|time| self.asked_at.checked_duration_since(time).is_none_or(|gap| gap < age))
    }
}

/// A partition that the replica has not found yet is short of any end, even an empty one's.
fn shortfall(positions: &[u64], wanted: impl Iterator<Item = (u32, u64)>) -> Option<Shortfall> {
    let short = wanted.filter_map(|(partition, wanted)| {
        let position = positions.get(partition as usize).copied();
        (position < Some(wanted)).then_some((partition, position.unwrap_or(0), wanted))
    });
    let (partition, position, wanted) = short.max_by_key(|(_, position, wanted)| wanted - position)?;
    Some(Shortfall::Behind { partition, position, wanted })
}

impl Probe {
    fn shortfall(&self, positions: &[u64]) -> Option<Shortfall> {
        shortfall(positions, (0..).zip(self.ends.iter().copied()))
    }

    fn lag(&self, positions: &[u64]) -> u64 {
        let positions = positions.iter().chain(std::iter::repeat(&0));
        self.ends.iter().zip(positions).map(|(end, position)| end.saturating_sub(*position)).sum()
    }
}

impl Proofs {
    /// Probes are made one at a time, so they come in order.
    pub fn handle_probe(&mut self, probe: Probe) {
        // The oldest are kept, or a replica that stays a little behind would never prove anything.
        self.open.truncate(OPEN_PROBES - 1);
        self.open.push(probe.clone());
        (self.latest, self.failure) = (Some(probe), None);
    }

    pub fn handle_failure(&mut self, now: Instant, cause: String) {
        self.failure = Some((now, cause));
    }

    pub fn handle_end(&mut self, partition: u32, end: u64) {
        if let Some(known) = self.latest.as_mut().and_then(|latest| latest.ends.get_mut(partition as usize)) {
            *known = end.max(*known);
        }
    }

    pub fn end_of(&self, partition: u32) -> Option<u64> {
        self.latest.as_ref()?.ends.get(partition as usize).copied()
    }

    /// Whether the query, or its report, needs a newer probe than there is.
    pub fn wants_probe(&self, bound: &Bound, now: Instant) -> bool {
        let age = bound.staleness.unwrap_or(Duration::MAX).min(REPORT_LASTS);
        !bound.is_within(age, self.latest.as_ref().map(|latest| latest.noted_at))
            && self.failure.as_ref().is_none_or(|(time, _)| now.duration_since(*time) >= RETRY_AFTER)
    }

    pub fn judge(&mut self, bound: &Bound, positions: &[u64]) -> Result<Report, Shortfall> {
        if let Some(reached) = self.open.iter().rposition(|probe| probe.shortfall(positions).is_none()) {
            self.complete_as_of = Some(self.open[reached].noted_at);
            self.open.drain(..=reached);
        }
        let unknown = || Shortfall::EndsUnknown(self.failure.as_ref().map(|(_, cause)| cause.clone()));
        if let Some(age) = bound.staleness.filter(|age| !bound.is_within(*age, self.complete_as_of)) {
            let enough = self.open.iter().find(|probe| bound.is_within(age, Some(probe.noted_at)));
            return Err(enough.and_then(|probe| probe.shortfall(positions)).unwrap_or_else(unknown));
        }
        let latest = self.latest.as_ref().filter(|latest| bound.is_within(REPORT_LASTS, Some(latest.noted_at)));
        let lag = latest.map(|latest| latest.lag(positions));
        if bound.max_lag.is_some_and(|most| lag.is_none_or(|lag| lag > most)) {
            return Err(latest.and_then(|latest| latest.shortfall(positions)).unwrap_or_else(unknown));
        }
        let marked = bound.after.iter().map(|(partition, offset)| (*partition, offset.saturating_add(1)));
        let uncommitted = latest.map_or(0, |latest| latest.uncommitted);
        shortfall(positions, marked).map_or(Ok(Report { complete_as_of: self.complete_as_of, lag, uncommitted }), Err)
    }
}
