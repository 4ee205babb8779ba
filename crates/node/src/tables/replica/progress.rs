//! Makes the reports that tell other nodes how far this replica's partitions are, and acts on other replicas' reports.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinHandle;
use tokio::time::sleep;
use weirgate_api::{LagStatus, text};
use weirgate_freshness::{END_DUE, PartitionProgress};
use weirgate_ids::Offset;
use weirgate_log::Freshness;

use super::condition::Condition;
use super::{PartitionHandle, Replica};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::tasks;

/// A report has at most this much of the text that says why a partition does not move.
const MAX_REASON_BYTES: usize = 300;

impl Replica {
    /// Returns a partition's last known end, and a time at which that was its end. It makes no call to the log.
    fn known_end(&self, partition: &PartitionHandle) -> Option<(Offset, Instant)> {
        match self.context.log.engine.shared() {
            Some(log) => log.known_end(&self.loaded.stream_info().partition(partition.index)),
            // The embedded log announces every new end, so the last one that it announced still holds.
            None => partition.announced_end.lock().map(|end| (end, Instant::now())),
        }
    }

    /// Returns a report on each partition that is on this node, in order of partition.
    pub fn progress_reports(&self) -> Vec<PartitionProgress> {
        let def = self.def();
        let partitions = self.partitions();
        let held = partitions.iter().filter(|partition| partition.is_here());
        held.map(|partition| self.progress_of(partition, &def)).collect()
    }

    fn progress_of(&self, partition: &Arc<PartitionHandle>, def: &TableDef) -> PartitionProgress {
        let position = self.served_position(partition, def);
        let Condition { status, reason } = self.condition(partition, def);
        let end = if position.is_some() { self.known_end(partition) } else { None };
        let revision = partition.manifest().map_or(0, |manifest| manifest.revision);
        // Until the log has answered a read, retention may have removed records without the replica's knowing.
        let has_lost = !partition.status().has_tried_the_log || self.rows.has_lost(partition.index, Offset::MAX);
        let is_loading = status == LagStatus::Unknown;
        let reason = if is_loading { "" } else { text::cut(&reason, MAX_REASON_BYTES) };
        PartitionProgress {
            partition: partition.index,
            position,
            end,
            revision,
            has_lost,
            trouble: reason.into(),
            is_failing: matches!(status, LagStatus::Retrying | LagStatus::Stopped),
        }
    }

    /// Asks the log for the end of each served partition whose end in `reports` is missing or old. The log remembers
    /// the answers, and the next reports have them.
    ///
    /// Reads bring the ends while records flow, but an idle partition's report would expire, and its lag would then be
    /// unknown to those who choose a replica. [`keep_probing`](super::keep_probing) also asks for ends, to prove
    /// freshness, but too seldom for the reports: it waits several seconds while any partition of the table is busy,
    /// and also slows down as a node gets more tables. This asks only for the ends that are due, and proves nothing.
    ///
    /// Returns the task that asks. Returns `None` if no end is due, or an earlier call is under way or has just failed.
    pub fn learn_ends(&self, reports: &[PartitionProgress]) -> Option<JoinHandle<()>> {
        let is_due = |report: &&PartitionProgress| {
            report.position.is_some() && report.end.is_none_or(|(_, time)| time.elapsed() >= END_DUE)
        };
        let due = Vec::from_iter(reports.iter().filter(is_due).map(|report| report.partition));
        let turn = self.learning_ends.clone().try_lock_owned().ok()?;
        if due.is_empty() {
            return None;
        }
        let log = self.context.log.clone();
        let stream = self.loaded.stream_info();
        Some(tasks::spawn("learn a table's ends", async move {
            let usages = log.usages(&stream, due, Freshness::End).await;
            if usages.iter().any(Result::is_err) {
                // Keeping the turn delays the next try. Another task keeps it, because a caller may wait for this one.
                tasks::spawn("pause before asking for ends", async move {
                    sleep(END_DUE).await;
                    drop(turn);
                });
            }
        }))
    }

    /// Acts on another replica's reports. If one has a newer revision of a manifest than this replica knows, the
    /// partition's task is told that its own manifest is out of date.
    pub fn handle_peer_reports(&self, reports: &[PartitionProgress]) {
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
