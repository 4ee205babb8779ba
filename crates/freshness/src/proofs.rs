//! A replica notes its monotonic clock, and *then* asks where its partitions end. Once it has read that far, it is
//! complete as of the noted time. So an idle stream is fresh, and no two clocks are compared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::{Bound, Proven};

/// Ends that were asked for longer ago than this prove nothing of the lag.
const PROBE_LASTS: Duration = Duration::from_secs(1);
/// A probe that failed is not made again sooner.
pub const PROBE_AGAIN_AFTER: Duration = Duration::from_millis(250);
const OPEN_PROBES: usize = 64;

/// How many partitions there were, and where some ended, at some moment after `noted_at`.
#[derive(Clone, Debug)]
pub struct Probe {
    pub noted_at: Instant,
    pub partitions: u32,
    pub ends: Vec<End>,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub partition: u32,
    pub offset: u64,
    pub uncommitted: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// With the cause, if a probe has failed.
    EndsUnknown(Option<String>),
    /// Of those that fall short, the one that is furthest from where it must be.
    Behind { partition: u32, position: u64, wanted: u64 },
}

/// For one table on one node. They are of the stream alone, so a position that goes back loses what it had proved.
#[derive(Default)]
pub struct Proofs {
    by_partition: BTreeMap<u32, Proof>,
    partitions: u32,
    failure: Option<(Instant, String)>,
}

#[derive(Default)]
struct Proof {
    /// Times and ends, from the last that was reached. Never empty.
    probes: Vec<(Instant, u64)>,
    /// Of the last probe, or any greater one that has been heard of since.
    end: u64,
    uncommitted: u64,
}

impl Proof {
    fn is_as_new_as(&self, bound: &Bound, age: Duration) -> bool {
        self.probes.last().is_some_and(|(time, _)| bound.is_within(age, *time))
    }

    fn complete_as_of(&mut self, position: u64) -> Option<Instant> {
        self.probes.drain(..self.probes.iter().rposition(|(_, end)| *end <= position)?);
        Some(self.probes[0].0)
    }
}

/// Each is a partition, its position, and where it must be.
fn furthest_behind(all: impl Iterator<Item = (u32, u64, u64)>) -> Result<(), Shortfall> {
    let short = all.filter(|(_, position, wanted)| position < wanted);
    match short.max_by_key(|(_, position, wanted)| wanted - position) {
        Some((partition, position, wanted)) => Err(Shortfall::Behind { partition, position, wanted }),
        None => Ok(()),
    }
}

impl Proofs {
    /// Probes are made one at a time, so they come in order.
    pub fn handle_probe(&mut self, Probe { noted_at, partitions, ends }: Probe) {
        for End { partition, offset, uncommitted } in ends {
            let proof = self.by_partition.entry(partition).or_default();
            // The oldest are kept, or a replica that stays a little behind would never prove anything.
            proof.probes.truncate(OPEN_PROBES - 1);
            proof.probes.push((noted_at, offset));
            (proof.end, proof.uncommitted) = (offset, uncommitted);
        }
        (self.partitions, self.failure) = (partitions, None);
    }

    pub fn handle_failure(&mut self, now: Instant, cause: String) {
        self.failure = Some((now, cause));
    }

    pub fn handle_end(&mut self, partition: u32, end: u64) {
        self.by_partition.entry(partition).and_modify(|proof| proof.end = proof.end.max(end));
    }

    /// Gives the last time as of which one partition is complete at this position.
    pub fn complete_as_of(&mut self, partition: u32, position: u64) -> Option<Instant> {
        self.by_partition.get_mut(&partition)?.complete_as_of(position)
    }

    pub fn end_of(&self, partition: u32) -> Option<u64> {
        self.by_partition.get(&partition).map(|proof| proof.end)
    }

    /// Whether a query of these partitions, or its report, needs a newer probe than there is.
    pub fn wants_probe(&self, bound: &Bound, partitions: &[u32], now: Instant) -> bool {
        let age = bound.staleness.unwrap_or(Duration::MAX).min(PROBE_LASTS);
        let is_known = |partition| self.by_partition.get(partition).is_some_and(|proof| proof.is_as_new_as(bound, age));
        !partitions.iter().all(is_known)
            && self.failure.as_ref().is_none_or(|(time, _)| now.duration_since(*time) >= PROBE_AGAIN_AFTER)
    }

    /// `positions` are by rising partition. What the bound asks of other partitions is left to their replicas.
    pub fn judge(&mut self, bound: &Bound, positions: &[(u32, u64)]) -> Result<Proven, Shortfall> {
        let complete_as_of = positions
            .iter()
            .map(|(partition, position)| self.by_partition.get_mut(partition)?.complete_as_of(*position))
            .min()
            .flatten();
        let proofs = positions
            .iter()
            .filter_map(|(partition, position)| Some((*partition, *position, self.by_partition.get(partition)?)));
        let unknown = || Err(Shortfall::EndsUnknown(self.failure.as_ref().map(|(_, cause)| cause.clone())));
        if let Some(age) = bound.staleness.filter(|age| complete_as_of.is_none_or(|time| !bound.is_within(*age, time)))
        {
            let enough = |proof: &Proof| Some(proof.probes.iter().find(|(time, _)| bound.is_within(age, *time))?.1);
            furthest_behind(proofs.filter_map(|(partition, at, proof)| Some((partition, at, enough(proof)?))))?;
            return unknown();
        }
        let recent = proofs.filter(|(.., proof)| proof.is_as_new_as(bound, PROBE_LASTS));
        let lags = recent.clone().map(|(_, position, proof)| proof.end.saturating_sub(position));
        let lag = (recent.clone().count() == positions.len()).then(|| lags.sum());
        if bound.max_lag.is_some_and(|most| lag.is_none_or(|lag| lag > most)) {
            let ends = recent.map(|(partition, position, proof)| (partition, position, proof.end));
            return furthest_behind(ends.filter(|_| lag.is_some())).and_then(|()| unknown());
        }
        furthest_behind(bound.after.iter().filter_map(|(partition, offset)| {
            let at = positions.binary_search_by_key(partition, |(partition, _)| *partition).ok()?;
            Some((*partition, positions[at].1, offset.saturating_add(1)))
        }))?;
        let uncommitted = recent.map(|(.., proof)| proof.uncommitted).sum();
        Ok(Proven { complete_as_of, lag, uncommitted, partitions: self.partitions })
    }
}
