//! What a table's replica asks of a partition's shard.

use serde::{Deserialize, Serialize};
use weirgate_table::{Change, Ledger};

use crate::Result;
use crate::cluster::{At, Question};

/// Gives the ledger, in a generation of the caller's own.
#[derive(Serialize, Deserialize)]
pub struct OpenTable(pub u64);

impl Question for OpenTable {
    const KIND: &'static str = "open-table";
    const OUTLIVES_STREAM: bool = true;
    /// Where it starts, if it is new to the partition.
    type Input = u64;
    type Answer = Ledger;

    fn answer(&self, at: At<'_>, start: u64) -> Result<Ledger> {
        Ok(at.owner.open_table(self.0, at.place(), start))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ChangeTable {
    pub table: u64,
    pub generation: u64,
}

impl Question for ChangeTable {
    const KIND: &'static str = "change-table";
    const OUTLIVES_STREAM: bool = true;
    type Input = Change;
    /// Whether it was taken.
    type Answer = bool;

    fn answer(&self, at: At<'_>, change: Change) -> Result<bool> {
        at.owner.change_table((self.table, self.generation), at.partition, &change)
    }
}
