//! Puts into words why a partition does not move, and what to do about it.

use weirgate_api::{LagStatus, Reason, text};
use weirgate_replica::{ReadProblem, Status};

use super::{PartitionHandle, Replica};
use crate::catalog::TableDef;

const REJECT_REASON_BYTES: usize = 160;

/// This is how a partition stands. `reason` is empty if there is nothing to say.
pub struct Condition {
    pub status: LagStatus,
    pub reason: String,
}

impl Condition {
    pub fn new(status: LagStatus, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }
}

fn describe_read_trouble(trouble: ReadProblem, def: &TableDef) -> Condition {
    let table = &def.name;
    let stopped = |cause: String, advice: String| Condition::new(LagStatus::Stopped, format!("{cause}; {advice}"));
    let after_loss = || {
        format!(
            "read what the stream has with `weirgate table seek {table} --to start`, \
             or go on with `weirgate table set {table} --on-loss continue`"
        )
    };
    let seek = || format!("go on with `weirgate table seek {table} --to POS`");
    match trouble {
        ReadProblem::NoRoom => Condition::new(LagStatus::Ok, "it waits for its segments to be stored"),
        ReadProblem::Failed(cause) => Condition::new(LagStatus::Retrying, cause),
        ReadProblem::Lost { offsets } => {
            stopped(format!("retention overtook it, and {} were lost", text::count(offsets, "offset")), after_loss())
        }
        ReadProblem::MayHideDeletes => stopped(
            "it was away for longer than its topic keeps deletes, so it may have rows that were deleted".into(),
            after_loss(),
        ),
        ReadProblem::WentBack { end } => stopped(format!("the log has gone back behind it, to offset {end}"), seek()),
        ReadProblem::StreamDeleted => {
            stopped(format!("stream {} was deleted, so its position means nothing", def.stream), seek())
        }
        ReadProblem::Rejected { offset, reason } => stopped(
            format!("the record at offset {offset} does not fit ({})", text::cut(&reason, REJECT_REASON_BYTES)),
            format!("go past it with `weirgate table rejects {table} --dismiss`"),
        ),
    }
}

impl Replica {
    /// Returns a partition's condition. If several things are wrong, it names the most serious.
    pub(super) fn condition(&self, partition: &PartitionHandle, def: &TableDef) -> Condition {
        let Status { manifest, read_problem, failure, merge_failure, .. } = partition.status();
        let mut read_problem = read_problem.map(|trouble| describe_read_trouble(trouble, def));
        if let Some(error) = failure.as_ref().filter(|error| error.reason() == Reason::Damaged) {
            return Condition::new(LagStatus::Stopped, error.to_string());
        }
        if let Some(stop) = read_problem.take_if(|trouble| trouble.status == LagStatus::Stopped) {
            return stop;
        }
        if let Some(error) = failure {
            return Condition::new(LagStatus::Retrying, error.to_string());
        }
        let Some(position) = self.served_position(partition, def) else {
            return Condition::new(LagStatus::Unknown, "it is being loaded");
        };
        if def.paused {
            let reason = format!("it is paused; `weirgate table resume {}` lets it go on", def.name);
            return Condition::new(LagStatus::Paused, reason);
        }
        if let Some(trouble) = read_problem {
            return trouble;
        }
        if manifest.is_some_and(|manifest| manifest.position > position) {
            return Condition::new(LagStatus::Ok, "it is behind a segment that another replica has stored");
        }
        let reason = merge_failure.map(|error| format!("small segments cannot be merged: {error}"));
        Condition::new(LagStatus::Ok, reason.unwrap_or_default())
    }
}
