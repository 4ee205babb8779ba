//! Says whether a replica can serve a read, and why not.

use std::sync::Arc;

use weirgate_api::{Error, Reason, text};
use weirgate_freshness::{Bound, Proven, Shortfall};
use weirgate_table::Extent;

use super::Replica;
use crate::catalog::TableDef;

pub enum Obstacle {
    /// It is not here, or not loaded.
    Unserved(u32),
    Short(Shortfall),
    /// The node may have missed a seek.
    CutOff,
}

impl Obstacle {
    pub fn is_soon_over(&self) -> bool {
        matches!(self, Self::Unserved(_) | Self::Short(Shortfall::EndsUnknown(None)))
    }
}

impl Replica {
    /// An upsert table is read whole, with any partitions that the router does not know of yet.
    pub fn partitions_to_read(&self, indexes: &[u32]) -> Vec<u32> {
        match self.loaded.is_upsert {
            true => (0..self.partitions().len().max(indexes.len()) as u32).collect(),
            false => indexes.to_vec(),
        }
    }

    /// Fails unless these partitions are served here, and meet the bound.
    pub fn check_can_serve(&self, bound: &Bound, indexes: &[u32]) -> Result<(), Obstacle> {
        let extent = self.extent(indexes, &self.def())?;
        self.judge(bound, &extent).map(drop).map_err(Obstacle::Short)
    }

    pub fn judge(&self, bound: &Bound, extent: &Extent) -> Result<Proven, Shortfall> {
        self.proofs.lock().judge(bound, &extent.positions)
    }

    fn extent(&self, indexes: &[u32], def: &Arc<TableDef>) -> Result<Extent, Obstacle> {
        if !self.context.lease.is_held() {
            return Err(Obstacle::CutOff);
        }
        let partitions = self.partitions();
        let is_served = |index: &&u32| {
            partitions.get(**index as usize).is_some_and(|partition| self.served_position(partition, def).is_some())
        };
        let unserved = indexes.iter().find(|index| !is_served(index));
        let extent = (unserved.is_none() && self.is_of(def)).then(|| self.rows.extent(indexes)).flatten();
        extent.ok_or_else(|| Obstacle::Unserved(unserved.or(indexes.first()).copied().unwrap_or(0)))
    }

    pub fn damage_behind(&self, obstacle: &Obstacle) -> Option<Error> {
        let Obstacle::Unserved(partition) = obstacle else { return None };
        let trouble = self.partitions().get(*partition as usize)?.status().failure;
        trouble.filter(|error| error.reason() == Reason::Damaged)
    }

    pub fn explain(&self, obstacle: Obstacle) -> String {
        let def = &self.def();
        let node = if self.context.cluster.can_have_peers() {
            format!(" on node {}", self.context.cluster.me.name)
        } else {
            String::new()
        };
        let partitions = self.partitions();
        let reason = |index: u32| {
            Some(self.condition(partitions.get(index as usize).filter(|partition| partition.is_here())?, def).reason)
        };
        match obstacle {
            Obstacle::CutOff => {
                format!("node {} cannot reach Kafka, and may have missed a seek", self.context.cluster.me.name)
            }
            Obstacle::Unserved(partition) => {
                let cause = reason(partition).filter(|reason| !reason.is_empty());
                format!(
                    "partition {partition} has no replica yet ({}{node})",
                    cause.as_deref().unwrap_or("it is being placed")
                )
            }
            Obstacle::Short(Shortfall::EndsUnknown(cause)) => {
                cause.unwrap_or_else(|| format!("Kafka has not said where its partitions end{node}"))
            }
            Obstacle::Short(Shortfall::Behind { partition, position, wanted }) => {
                let cause = match reason(partition).filter(|reason| !reason.is_empty()) {
                    _ if self.proofs.lock().end_of(partition).is_some_and(|end| end < wanted) => {
                        "the mark is past its end".into()
                    }
                    None => format!("it is catching up{node}"),
                    Some(reason) => reason,
                };
                format!(
                    "partition {partition} is {} behind, at {position} ({cause})",
                    text::count(wanted - position, "offset")
                )
            }
        }
    }
}
