//! Stores rows as segments.
//!
//! A replica first proposes a *cut*, which fixes where the next segment ends and who is to write it. The writer uploads
//! the files and offers them. If it dies or is slow, another replica takes the segment over. The manifest takes the
//! first offer that fits the cut, whoever made it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_ids::{NodeId, Offset};
use weirgate_manifest::{Change, Manifest};

use super::{PartitionReplica, Purpose, Step, Turn};
use crate::host::Host;
use crate::messages::Upload;

/// A writer that is alive gets this long, before another replica takes its segment over.
const WRITER_TIME: Duration = Duration::from_secs(10);

/// This is the cut that a replica has last had to wait for.
pub struct SeenCut {
    end: Offset,
    writer: Option<NodeId>,
    first_seen_at: Instant,
}

impl PartitionReplica {
    /// Takes the next step toward storing rows. They must be in line with `manifest`.
    pub(super) fn flush_if_due(&mut self, step: &Step<'_, impl Host>, manifest: &Arc<Manifest>) -> Turn {
        self.close_run_if_due(step);
        let position = step.host.position().unwrap_or(0);
        // A replica that has not reached another's cut can only propose its own in its place.
        let reached_cut = manifest.cut.filter(|cut| *cut <= position);
        let Some(end) = reached_cut.or_else(|| step.host.first_closed_end()) else { return Turn::Free };
        if manifest.cut == Some(end) && manifest.writer == Some(self.node.0) {
            return self.upload(manifest, Purpose::Store, Upload::Rows(manifest.position..end));
        }
        // Another replica may have the records that retention took from this one, so that one should write.
        let defers = step.host.has_lost_before(end) && step.host.may_another_hold();
        if !self.have_others_had_their_time(step, manifest, defers) {
            return Turn::Free;
        }
        let leaves_it_to_others = defers && manifest.cut.is_none();
        let writer = if leaves_it_to_others { None } else { Some(self.node.0) };
        self.propose(manifest, Purpose::Cut, Change::Cut { end, writer })
    }

    fn close_run_if_due(&mut self, step: &Step<'_, impl Host>) {
        let Some(run) = step.host.open_run() else { return };
        let is_large = step.settings.seal_at_log_bytes.is_some_and(|limit| run.log_bytes >= limit);
        let is_old = run.since.checked_add(step.settings.seal_after).is_some_and(|time| self.has_come(step.now, time));
        if is_large || is_old {
            step.host.close_run_before(run.end);
        }
    }

    /// Says whether this replica may propose a cut, in place of the manifest's if that has one. A replica that `defers`
    /// would rather have another write the segment, so it waits longer.
    fn have_others_had_their_time(&mut self, step: &Step<'_, impl Host>, manifest: &Manifest, defers: bool) -> bool {
        let Some(end) = manifest.cut else { return true };
        let writer = manifest.writer.map(NodeId);
        self.seen_cut.take_if(|seen| seen.end != end || seen.writer != writer);
        let seen = self.seen_cut.get_or_insert(SeenCut { end, writer, first_seen_at: step.now.instant });
        let mut take_over_at = seen.first_seen_at;
        if writer.is_some_and(|writer| writer != self.node && step.host.is_alive(writer)) {
            take_over_at += WRITER_TIME;
        }
        if defers {
            take_over_at += WRITER_TIME;
        }
        self.has_come(step.now, take_over_at)
    }
}
