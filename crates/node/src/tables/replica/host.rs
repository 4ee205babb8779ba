//! Shows one partition's rows, and the node around them, to its state machine.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirgate_api::text::millis;
use weirgate_api::{OnLoss, OnReject};
use weirgate_ids::{NodeId, Offset};
use weirgate_journal::FeatureLevel;
use weirgate_log::StreamLayout;
use weirgate_manifest::Manifest;
use weirgate_replica::{Host, OpenRun, Settings};

use super::{PartitionHandle, Replica};

/// Rows are stored this many times within any limit of age or size, so that retention does not overtake them. That goes
/// for the stream's limits, which remove records, and for the table's, which removes rows.
const SEALS_IN_LIMIT: u64 = 4;
const SHORTEST_SEAL_AGE: Duration = Duration::from_millis(10);

/// This is the node as one partition sees it.
pub struct NodeHost<'a> {
    pub replica: &'a Arc<Replica>,
    pub partition: &'a PartitionHandle,
    /// This has the stream's limits of age and size, once they have been looked up.
    pub stream_layout: Option<StreamLayout>,
}

impl Host for NodeHost<'_> {
    fn settings(&self) -> Settings {
        let def = self.replica.def();
        let settings = def.in_effect();
        let age_limits = [settings.max_age_ms, self.stream_layout.and_then(|layout| layout.max_age)];
        let seal_after_ms =
            age_limits.into_iter().flatten().map(|age| age / SEALS_IN_LIMIT).fold(settings.segment_age_ms(), u64::min);
        Settings {
            role: self.partition.role(),
            is_paused: def.paused,
            seeks: def.seeks,
            stops_at_loss: settings.on_loss() == OnLoss::Stop,
            stops_at_reject: settings.on_reject() == OnReject::Stop,
            seal_after: Duration::from_millis(seal_after_ms).max(SHORTEST_SEAL_AGE),
            seal_at_log_bytes: self.stream_layout.and_then(|layout| layout.max_size).map(|size| size / SEALS_IN_LIMIT),
            max_age: settings.max_age_ms.map(Duration::from_millis),
            can_mark_damage: self.replica.context.catalog.level() >= FeatureLevel::SECOND,
            is_stopping: self.replica.context.lifecycle.is_stopping(),
            has_ended: self.replica.ended.is_cancelled(),
        }
    }

    fn is_alive(&self, node: NodeId) -> bool {
        self.replica.context.catalog.roster().is_alive(node)
    }

    fn may_another_hold(&self) -> bool {
        self.replica.context.reports.may_another_hold(self.replica.loaded.id(), self.partition.index)
    }

    fn known_end(&self) -> Option<Offset> {
        *self.partition.announced_end.lock()
    }

    fn find_room(&self) -> bool {
        let has_room = self.replica.has_room_to_read();
        if !has_room {
            self.replica.seal_if_over_budget();
        }
        has_room
    }

    fn position(&self) -> Option<Offset> {
        self.replica.rows.position(self.partition.index)
    }

    fn applied_manifest(&self) -> Arc<Manifest> {
        self.replica.rows.manifest(self.partition.index)
    }

    fn open_run(&self) -> Option<OpenRun> {
        let run = self.replica.rows.consuming(self.partition.index)?;
        Some(OpenRun { start: run.start, end: run.end, log_bytes: run.log_bytes, since: run.since })
    }

    fn first_closed_end(&self) -> Option<Offset> {
        self.replica.rows.proposed_end(self.partition.index)
    }

    fn has_lost_before(&self, end: Offset) -> bool {
        self.replica.rows.has_lost(self.partition.index, end)
    }

    fn next_to_merge(&self, longest_span: Option<Duration>) -> Option<Range<Offset>> {
        self.replica.rows.next_to_merge(self.partition.index, longest_span.map(millis))
    }

    fn knows_of_damage(&self, manifest: &Manifest) -> bool {
        self.replica.rows.folder.has_damage() && !self.replica.rows.damaged(manifest).is_empty()
    }

    fn close_run_before(&self, offset: Offset) {
        self.replica.rows.close_before(self.partition.index, offset);
    }

    fn lose_until(&self, start: Offset) {
        self.replica.rows.lose_until(self.partition.index, start);
        self.replica.note_pace(self.partition, start);
    }

    fn release(&self) {
        self.replica.rows.release(self.partition.index);
        self.replica.gc_wanted.notify_one();
    }
}
