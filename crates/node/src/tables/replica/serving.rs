//! Decides whether a replica can serve a read now, and explains to the user why it cannot.

use std::sync::Arc;

use weirgate_api::{Error, Reason, text};
use weirgate_freshness::{Bound, Proven, Shortfall};
use weirgate_table::Extent;

use super::Replica;
use crate::catalog::TableDef;

/// Says why a replica cannot serve a read now.
pub enum Obstacle {
    /// The partition with this index is not on this node, or has not been loaded.
    Unserved(u32),
    /// The replica cannot prove that it meets the read's bound.
    NotFreshEnough(Shortfall),
    /// The node does not hold its [`SeekLease`](crate::tables::lease::SeekLease), so it may have missed a seek.
    NoLease,
}

impl Obstacle {
    /// Returns true if the read only waits for a partition to load, or for a probe that has not failed.
    pub fn is_likely_brief(&self) -> bool {
        matches!(self, Self::Unserved(_) | Self::NotFreshEnough(Shortfall::EndsUnknown(None)))
    }
}

impl Replica {
    /// Returns the partitions that a read of `indexes` must cover. An upsert table is read whole, including any
    /// partitions that the router does not know of yet.
    pub fn partitions_to_read(&self, indexes: &[u32]) -> Vec<u32> {
        if self.loaded.is_upsert {
            let partition_count = self.partitions().len().max(indexes.len()) as u32;
            (0..partition_count).collect()
        } else {
            indexes.to_vec()
        }
    }

    /// Fails unless these partitions are served on this node, and meet the bound.
    pub fn check_can_serve(&self, bound: &Bound, indexes: &[u32]) -> Result<(), Obstacle> {
        let extent = self.served_extent(indexes, &self.def())?;
        self.judge(bound, &extent).map_err(Obstacle::NotFreshEnough)?;
        Ok(())
    }

    /// Returns how fresh the rows up to `extent` are proved to be, or how they fall short of `bound`.
    pub fn judge(&self, bound: &Bound, extent: &Extent) -> Result<Proven, Shortfall> {
        self.proofs.lock().judge(bound, &extent.positions)
    }

    /// Returns how far these partitions have read, if this replica may serve all of them.
    fn served_extent(&self, indexes: &[u32], def: &Arc<TableDef>) -> Result<Extent, Obstacle> {
        if !self.context.lease.is_held() {
            return Err(Obstacle::NoLease);
        }
        let partitions = self.partitions();
        for &index in indexes {
            let position = partitions.get(index as usize).and_then(|partition| self.served_position(partition, def));
            if position.is_none() {
                return Err(Obstacle::Unserved(index));
            }
        }
        if self.is_of(def)
            && let Some(extent) = self.rows.extent(indexes)
        {
            return Ok(extent);
        }
        // No one partition is known to be the cause, so the first is named.
        Err(Obstacle::Unserved(indexes.first().copied().unwrap_or(0)))
    }

    /// Returns the partition's error, if `obstacle` is a partition that is not served because of a damaged file.
    pub fn damage_causing(&self, obstacle: &Obstacle) -> Option<Error> {
        let Obstacle::Unserved(partition) = obstacle else { return None };
        let failure = self.partitions().get(*partition as usize)?.status().failure;
        failure.filter(|error| error.reason() == Reason::Damaged)
    }

    /// Puts an obstacle into words, as the cause in an error that says that the table is not fresh enough.
    pub fn explain(&self, obstacle: Obstacle) -> String {
        let def = self.def();
        let cluster = &self.context.cluster;
        let on_node = if cluster.can_have_peers() { format!(" on node {}", cluster.me.name) } else { String::new() };
        match obstacle {
            Obstacle::NoLease => format!("node {} cannot reach Kafka, and may have missed a seek", cluster.me.name),
            Obstacle::Unserved(partition) => {
                let reason = self.condition_reason(partition, &def);
                let cause = reason.as_deref().unwrap_or("it is being placed");
                format!("partition {partition} has no replica yet ({cause}{on_node})")
            }
            Obstacle::NotFreshEnough(Shortfall::EndsUnknown(cause)) => {
                cause.unwrap_or_else(|| format!("Kafka has not said where its partitions end{on_node}"))
            }
            Obstacle::NotFreshEnough(Shortfall::Behind { partition, position, wanted }) => {
                let reason = self.condition_reason(partition, &def);
                let is_mark_past_end = self.proofs.lock().end_of(partition).is_some_and(|end| end < wanted);
                let cause = if is_mark_past_end {
                    "the mark is past its end".to_string()
                } else {
                    reason.unwrap_or_else(|| format!("it is catching up{on_node}"))
                };
                let distance = text::count(wanted - position, "offset");
                format!("partition {partition} is {distance} behind, at {position} ({cause})")
            }
        }
    }

    /// Returns the reason in a partition's condition, or `None` if that is empty or the partition is not on this node.
    fn condition_reason(&self, index: u32, def: &TableDef) -> Option<String> {
        let partitions = self.partitions();
        let partition = partitions.get(index as usize).filter(|partition| partition.is_here())?;
        let reason = self.condition(partition, def).reason;
        if reason.is_empty() { None } else { Some(reason) }
    }
}
