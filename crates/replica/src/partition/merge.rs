//! What only a partition's lead does: it merges small segments, and drops those that are too old.

use std::sync::Arc;
use std::time::Duration;

use weirgate_manifest::{Change, Manifest, Segment};

use super::{PartitionReplica, Purpose, Step, Turn};
use crate::host::{Host, Role};
use crate::messages::Upload;

/// Ages go by the time of day, which can jump. So the oldest segment is looked at again after this long at the latest.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// A merged segment is as young as its youngest part. So parts are merged only within this fraction of the table's age
/// limit.
const MERGES_IN_MAX_AGE: u32 = 4;

impl PartitionReplica {
    /// Begins a merge, or else drops expired segments. The rows must be in line with `manifest`.
    pub(super) fn merge_or_expire_if_due(&mut self, step: &Step<'_, impl Host>, manifest: &Arc<Manifest>) -> Turn {
        if step.settings.role != Role::Lead || step.settings.is_stopping {
            return Turn::Free;
        }
        self.may_merge |= self.has_new_open_run(step);
        if std::mem::take(&mut self.may_merge) {
            match step.host.next_to_merge(step.settings.max_age.map(|age| age / MERGES_IN_MAX_AGE)) {
                Some(offsets) => return self.upload(manifest, Purpose::Merge, Upload::Merged(offsets)),
                None => self.merge_failure = None,
            }
        }
        self.expire_if_due(step, manifest)
    }

    fn expire_if_due(&mut self, step: &Step<'_, impl Host>, manifest: &Arc<Manifest>) -> Turn {
        let Some(max_age) = step.settings.max_age else { return Turn::Free };
        let time_left = |segment: &Segment| {
            let age_ms = step.now.time_of_day.saturating_sub(segment.sealed_at);
            max_age.saturating_sub(Duration::from_millis(age_ms.max(0) as u64))
        };
        if let Some(last) = manifest.segments.iter().take_while(|segment| time_left(segment).is_zero()).last() {
            return self.propose(manifest, Purpose::Expire, Change::Expire(last.end));
        }
        if let Some(oldest) = manifest.segments.first() {
            // This is called only to set the deadline at which the oldest segment is looked at again.
            self.has_come(step.now, step.now.instant + time_left(oldest).min(LONGEST_WAIT));
        }
        Turn::Free
    }
}
