//! Proves how fresh one replica is, and checks that against a query's bound.
//!
//! A replica makes a *probe*: it notes the time on its monotonic clock, and *then* asks the log where its partitions
//! end. Once it has read up to those ends, it is complete as of the noted time. So a table of an idle stream is fresh
//! however old its last record is, and no two machines' clocks are compared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weirgate_ids::Offset;

use crate::{Bound, Proven};

/// A probe that is older than this when a query is made says nothing about the lag.
const PROBE_LASTS: Duration = Duration::from_secs(1);
/// After a probe has failed, the next one waits this long.
pub const PROBE_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// At most this many probes are remembered for each partition.
const MAX_PROBES_KEPT: usize = 64;

/// The log's answer to one probe. Everything in it was true at some moment after `noted_at`.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The time that the replica noted before it asked.
    pub noted_at: Instant,
    /// How many partitions the stream had.
    pub partitions: u32,
    /// The ends of the partitions that were asked about, which need not be all of them.
    pub ends: Vec<End>,
}

/// Where one partition ended, according to a probe.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub partition: u32,
    pub offset: Offset,
    /// The number of further offsets that open Kafka transactions keep from being read.
    pub uncommitted: u64,
}

/// Why a replica does not meet a bound.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// No probe is recent enough to show where the partitions end. If the last probe failed, this has the cause.
    EndsUnknown(Option<String>),
    /// This partition must be read up to `wanted`. If several partitions are behind, it is the one furthest behind.
    Behind { partition: u32, position: Offset, wanted: Offset },
}

/// What the probes have shown about the stream of one table, on one node.
///
/// It holds only facts about the stream, and the replica's positions are passed in for each check. So when a seek moves
/// a position back, what the old position had proved no longer counts.
#[derive(Default)]
pub struct Proofs {
    by_partition: BTreeMap<u32, PartitionProof>,
    /// How many partitions the stream had at the last successful probe.
    partition_count: u32,
    /// This is set if the last probe failed.
    failure: Option<ProbeFailure>,
}

struct ProbeFailure {
    failed_at: Instant,
    cause: String,
}

/// What the probes have shown about one partition.
#[derive(Default)]
struct PartitionProof {
    /// The probes, oldest first. Those before the last one that the replica has reached are dropped. It is never empty.
    probes: Vec<ProbedEnd>,
    /// The end according to the last probe, or any greater end that the log has announced since.
    end: Offset,
    /// The number of uncommitted offsets according to the last probe.
    uncommitted: u64,
}

/// One probe's result for one partition: a replica that has read up to `end` is complete as of `noted_at`.
struct ProbedEnd {
    noted_at: Instant,
    end: Offset,
}

impl PartitionProof {
    /// Returns true if the last probe was made after the query, or less than `max_age` before it.
    fn has_recent_probe(&self, bound: &Bound, max_age: Duration) -> bool {
        self.probes.last().is_some_and(|probe| bound.is_recent(probe.noted_at, max_age))
    }

    /// Returns the time of the latest probe whose end `position` has reached, or `None` if it has reached none. The
    /// probes before that one are dropped.
    fn complete_as_of(&mut self, position: Offset) -> Option<Instant> {
        let last_reached = self.probes.iter().rposition(|probe| probe.end <= position)?;
        self.probes.drain(..last_reached);
        Some(self.probes[0].noted_at)
    }

    /// Returns the position that a replica must reach to be less than `staleness` stale, or `None` if no probe is
    /// recent enough to tell.
    fn position_needed_for(&self, bound: &Bound, staleness: Duration) -> Option<Offset> {
        let oldest_usable = self.probes.iter().find(|probe| bound.is_recent(probe.noted_at, staleness))?;
        Some(oldest_usable.end)
    }
}

/// A partition's position, and the position that a bound needs it to have.
struct Requirement {
    partition: u32,
    position: Offset,
    wanted: Offset,
}

/// Returns the shortfall of the partition that is furthest from its wanted position, or `None` if none is behind.
fn furthest_behind(requirements: impl Iterator<Item = Requirement>) -> Option<Shortfall> {
    let unmet = requirements.filter(|requirement| requirement.position < requirement.wanted);
    let Requirement { partition, position, wanted } =
        unmet.max_by_key(|requirement| requirement.wanted - requirement.position)?;
    Some(Shortfall::Behind { partition, position, wanted })
}

/// Fails if one of the partitions in `positions` has not read the record that the bound's mark names in it.
fn check_mark(bound: &Bound, positions: &[(u32, Offset)]) -> Result<(), Shortfall> {
    let requirements = bound.after.iter().filter_map(|&(partition, marked_offset)| {
        let index = positions.binary_search_by_key(&partition, |(partition, _)| *partition).ok()?;
        let (_, position) = positions[index];
        Some(Requirement { partition, position, wanted: marked_offset.saturating_add(1) })
    });
    match furthest_behind(requirements) {
        Some(shortfall) => Err(shortfall),
        None => Ok(()),
    }
}

impl Proofs {
    /// Records a successful probe. Probes must come in order, which they do because only one is made at a time.
    pub fn handle_probe(&mut self, Probe { noted_at, partitions, ends }: Probe) {
        for End { partition, offset, uncommitted } in ends {
            let proof = self.by_partition.entry(partition).or_default();
            // A full list drops its newest probe. If it dropped the oldest, a replica that stays a little behind would
            // never reach any probe that is left, and so would never prove anything.
            proof.probes.truncate(MAX_PROBES_KEPT - 1);
            proof.probes.push(ProbedEnd { noted_at, end: offset });
            proof.end = offset;
            proof.uncommitted = uncommitted;
        }
        self.partition_count = partitions;
        self.failure = None;
    }

    /// Records that a probe has failed.
    pub fn handle_failure(&mut self, now: Instant, cause: String) {
        self.failure = Some(ProbeFailure { failed_at: now, cause });
    }

    /// Records an end that was learned outside a probe. It can raise the lag, but proves nothing about staleness.
    pub fn handle_end(&mut self, partition: u32, end: Offset) {
        if let Some(proof) = self.by_partition.get_mut(&partition) {
            proof.end = proof.end.max(end);
        }
    }

    /// Returns the latest time as of which a partition is proved complete at `position`, and drops the older probes.
    pub fn complete_as_of(&mut self, partition: u32, position: Offset) -> Option<Instant> {
        self.by_partition.get_mut(&partition)?.complete_as_of(position)
    }

    /// Returns a partition's last known end, or `None` if the partition has never been probed.
    pub fn end_of(&self, partition: u32) -> Option<Offset> {
        self.by_partition.get(&partition).map(|proof| proof.end)
    }

    /// Returns true if a query of these partitions needs a new probe, to check its bound or to report its lag. Returns
    /// false for [`PROBE_AGAIN_AFTER`] after a probe has failed.
    pub fn wants_probe(&self, bound: &Bound, partitions: &[u32], now: Instant) -> bool {
        let max_age = bound.staleness.unwrap_or(Duration::MAX).min(PROBE_LASTS);
        let has_recent_probe = |partition: &u32| {
            self.by_partition.get(partition).is_some_and(|proof| proof.has_recent_probe(bound, max_age))
        };
        if partitions.iter().all(has_recent_probe) {
            return false;
        }
        self.failure.as_ref().is_none_or(|failure| now.duration_since(failure.failed_at) >= PROBE_AGAIN_AFTER)
    }

    /// Checks some partitions against a bound, and returns how fresh they are if they meet it.
    ///
    /// `positions` pairs each partition with its next offset to read, and must be sorted by partition. What the bound
    /// asks of other partitions is left to their replicas.
    pub fn judge(&mut self, bound: &Bound, positions: &[(u32, Offset)]) -> Result<Proven, Shortfall> {
        // `None` is less than any time, so the result is unknown if it is unknown for any partition.
        let complete_as_of =
            positions.iter().map(|&(partition, position)| self.complete_as_of(partition, position)).min().flatten();
        self.check_staleness(bound, positions, complete_as_of)?;
        let lag = self.total_lag(bound, positions);
        self.check_lag(bound, positions, lag)?;
        check_mark(bound, positions)?;
        let recent_proofs = positions.iter().filter_map(|&(partition, _)| self.recent_proof(bound, partition));
        let uncommitted = recent_proofs.map(|proof| proof.uncommitted).sum();
        Ok(Proven { complete_as_of, lag, uncommitted, partitions: self.partition_count })
    }

    /// Fails if the bound limits staleness, and `complete_as_of` is unknown or too long ago.
    fn check_staleness(
        &self,
        bound: &Bound,
        positions: &[(u32, Offset)],
        complete_as_of: Option<Instant>,
    ) -> Result<(), Shortfall> {
        let Some(staleness) = bound.staleness else { return Ok(()) };
        if complete_as_of.is_some_and(|time| bound.is_recent(time, staleness)) {
            return Ok(());
        }
        let requirements = positions.iter().filter_map(|&(partition, position)| {
            let wanted = self.by_partition.get(&partition)?.position_needed_for(bound, staleness)?;
            Some(Requirement { partition, position, wanted })
        });
        // If no partition is known to be behind, then what is missing is a recent probe.
        Err(furthest_behind(requirements).unwrap_or_else(|| self.ends_unknown()))
    }

    /// Fails if the bound limits the lag, and `lag` is unknown or too great.
    fn check_lag(&self, bound: &Bound, positions: &[(u32, Offset)], lag: Option<u64>) -> Result<(), Shortfall> {
        let Some(max_lag) = bound.max_lag else { return Ok(()) };
        let Some(lag) = lag else { return Err(self.ends_unknown()) };
        if lag <= max_lag {
            return Ok(());
        }
        let requirements = positions.iter().filter_map(|&(partition, position)| {
            Some(Requirement { partition, position, wanted: self.recent_proof(bound, partition)?.end })
        });
        Err(furthest_behind(requirements).unwrap_or_else(|| self.ends_unknown()))
    }

    /// Returns the sum of the partitions' lags, or `None` if any of them has no recent probe.
    fn total_lag(&self, bound: &Bound, positions: &[(u32, Offset)]) -> Option<u64> {
        let mut total = 0;
        for &(partition, position) in positions {
            total += self.recent_proof(bound, partition)?.end.saturating_sub(position);
        }
        Some(total)
    }

    /// Returns a partition's proof, if its last probe is recent enough to show the lag.
    fn recent_proof(&self, bound: &Bound, partition: u32) -> Option<&PartitionProof> {
        self.by_partition.get(&partition).filter(|proof| proof.has_recent_probe(bound, PROBE_LASTS))
    }

    fn ends_unknown(&self) -> Shortfall {
        Shortfall::EndsUnknown(self.failure.as_ref().map(|failure| failure.cause.clone()))
    }
}
