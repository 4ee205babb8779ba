//! What a replica reports of its partitions, and what it makes of others' reports.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::sleep;
use weirgate_api::{LagStatus, text};
use weirgate_freshness::{END_DUE, PartitionProgress};
use weirgate_log::Freshness;

use super::condition::Condition;
use super::{PartitionHandle, Replica};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::tasks;

const TROUBLE_BYTES: usize = 300;

impl Replica {
    /// Gives a partition's end, and a time at which that was its end.
    fn known_end(&self, partition: &PartitionHandle) -> Option<(u64, Instant)> {
        match self.context.log.engine.shared() {
            Some(log) => log.known_end(&self.loaded.stream_info().partition(partition.index)),
            None => partition.announced_end.lock().map(|end| (end, Instant::now())),
        }
    }

    pub fn progress_reports(&self) -> Vec<PartitionProgress> {
        let def = self.def();
        let partitions = self.partitions();
        let held = partitions.iter().filter(|partition| partition.is_here());
        held.map(|partition| self.progress_of(partition, &def)).collect()
    }

    fn progress_of(&self, partition: &Arc<PartitionHandle>, def: &TableDef) -> PartitionProgress {
        let position = self.served_position(partition, def);
        let Condition { status, reason } = self.condition(partition, def);
        PartitionProgress {
            partition: partition.index,
            position,
            end: position.and_then(|_| self.known_end(partition)),
            revision: partition.manifest().map_or(0, |manifest| manifest.revision),
            has_lost: !partition.status().has_tried_the_log || self.rows.has_lost(partition.index, u64::MAX),
            trouble: if status == LagStatus::Unknown { "" } else { text::cut(&reason, TROUBLE_BYTES) }.into(),
            is_failing: matches!(status, LagStatus::Retrying | LagStatus::Stopped),
        }
    }

    /// Asks, in one call, for the ends that reads have not brought lately.
    pub fn learn_ends(&self, reports: &[PartitionProgress]) -> Option<tokio::task::JoinHandle<()>> {
        let is_due = |report: &&PartitionProgress| {
            report.position.is_some() && report.end.is_none_or(|(_, time)| time.elapsed() >= END_DUE)
        };
        let due = Vec::from_iter(reports.iter().filter(is_due).map(|report| report.partition));
        let turn = self.learning_ends.clone().try_lock_owned().ok().filter(|_| !due.is_empty())?;
        let log = self.context.log.clone();
        let stream = self.loaded.stream_info();
        Some(tasks::spawn("learn a table's ends", async move {
            if log.usages(&stream, due, Freshness::End).await.iter().any(Result::is_err) {
                tasks::spawn("pause before asking for ends", async move {
                    sleep(END_DUE).await;
                    drop(turn);
                });
            }
        }))
    }

    /// Takes in another replica's report. One that is further in a manifest shows that this one's is out of date.
    pub fn hear_of_other(&self, reports: &[PartitionProgress]) {
        let partitions = self.partitions();
        for report in reports {
            if let Some(partition) = partitions.get(report.partition as usize)
                && partition.is_here()
                && partition.manifest().is_none_or(|manifest| manifest.revision < report.revision)
            {
                partition.note_revision(report.revision);
            }
        }
    }
}
