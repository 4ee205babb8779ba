//! What a replica reports of its partitions, and what it makes of others' reports.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::time::sleep;
use weirgate_api::{LagStatus, text};
use weirgate_freshness::{END_DUE, PartitionProgress};
use weirgate_log::Freshness;

use super::{Lane, Replica};
use crate::error::Result;
use crate::tasks;

const TROUBLE_BYTES: usize = 300;

impl Replica {
    fn known_end(&self, lane: &Lane) -> Option<(u64, Instant)> {
        match self.context.log.engine.shared() {
            Some(log) => log.known_end(&self.loaded.stream_info().partition(lane.index)),
            None => lane.end.lock().map(|end| (end, Instant::now())),
        }
    }

    pub fn progress_reports(&self) -> Vec<PartitionProgress> {
        let def = self.def();
        let standing = |lane: &Arc<Lane>| {
            let (position, (status, reason)) = (self.served_position(lane, &def), self.condition(lane, &def));
            PartitionProgress {
                partition: lane.index,
                position,
                end: position.and_then(|_| self.known_end(lane)),
                revision: lane.manifest.lock().as_ref().map_or(0, |manifest| manifest.revision),
                has_lost: !lane.has_tried_the_log.load(Relaxed) || self.rows.has_lost(lane.index, u64::MAX),
                trouble: if status == LagStatus::Unknown { "" } else { text::cut(&reason, TROUBLE_BYTES) }.into(),
                is_failing: matches!(status, LagStatus::Retrying | LagStatus::Stopped),
            }
        };
        self.lanes().iter().filter(|lane| lane.is_here()).map(standing).collect()
    }

    /// Asks, in one call, for the ends that reads have not brought lately.
    pub fn learn_ends(&self, standings: &[PartitionProgress]) -> Option<tokio::task::JoinHandle<()>> {
        let is_due = |standing: &&PartitionProgress| {
            standing.position.is_some() && standing.end.is_none_or(|(_, time)| time.elapsed() >= END_DUE)
        };
        let due: Vec<_> = standings.iter().filter(is_due).map(|standing| standing.partition).collect();
        let turn = self.learning_ends.clone().try_lock_owned().ok().filter(|_| !due.is_empty())?;
        let (context, stream) = (self.context.clone(), self.loaded.stream_info());
        Some(tasks::spawn("learn a table's ends", async move {
            if context.log.usages(&stream, due, Freshness::End).await.iter().any(Result::is_err) {
                tasks::spawn("pause before asking for ends", async move { (sleep(END_DUE).await, turn) });
            }
        }))
    }

    /// A replica that is further in a manifest shows that this one's is out of date.
    pub fn hear_of_other(&self, others: &[PartitionProgress]) {
        let lanes = self.lanes();
        for (other, lane) in others.iter().filter_map(|other| Some((other, lanes.get(other.partition as usize)?))) {
            if lane.manifest.lock().as_ref().is_some_and(|manifest| manifest.revision < other.revision) {
                lane.is_outdated.store(true, Relaxed);
                lane.to_store.notify_one();
            }
        }
    }
}
