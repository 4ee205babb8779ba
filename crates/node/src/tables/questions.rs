//! What is asked of the shard that has a table's manifest in a partition.

use serde::{Deserialize, Serialize};
use weirgate_manifest::{Change, ManifestDelta, ManifestVersion};

use crate::Result;
use crate::cluster::{At, Question};

#[derive(Serialize, Deserialize)]
pub struct Consult {
    pub id: u64,
    /// How many the caller reads records into.
    pub columns: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Proposal {
    /// Where the table starts, if it is new to the partition.
    pub start: u64,
    pub basis: ManifestVersion,
    pub change: Option<Change>,
}

impl Question for Consult {
    const KIND: &'static str = "consult-table";
    const OUTLIVES_STREAM: bool = true;
    type Input = Proposal;
    type Answer = ManifestDelta;

    fn answer(&self, at: At<'_>, proposal: Proposal) -> Result<ManifestDelta> {
        at.owner.consult_table(self, at.partition, proposal)
    }
}
