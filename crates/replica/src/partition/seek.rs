//! Moves a partition to another offset. That is one change of the manifest, which begins a new generation.

use std::sync::Arc;

use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest, Segment};

use super::{PartitionReplica, Purpose, Step, Turn};
use crate::Result;
use crate::host::Host;
use crate::messages::{RequestId, SeekTarget, Upload};

/// A seek is worked out again if a segment is stored or merged meanwhile, up to so many times.
const MAX_TRIES: u32 = 20;

/// Refuses a seek back to an offset at which an upsert table would need rows that a merge has dropped.
pub fn check_seek_uncovers_nothing(
    table: &str,
    partition: u32,
    manifest: &Manifest,
    target: &SeekTarget,
) -> Result<()> {
    let SeekTarget { to, log_start, .. } = *target;
    let covered_until = manifest.covered_until;
    let first_stored =
        manifest.segments.iter().find(|segment| !segment.is_skipped).map_or(Offset::MAX, |first| first.start);
    // With no segment left, there is nothing to uncover.
    if to >= covered_until || to <= first_stored {
        return Ok(());
    }
    let other_way = if log_start <= first_stored {
        "or to start"
    } else {
        "or make a new table, which lacks the rows whose records are gone"
    };
    let message = format!(
        "table {table} no longer has the older rows that offset {to} of partition {partition} would uncover; \
         seek to {covered_until} or later, {other_way}"
    );
    Err(Error::new(Reason::OffsetOutOfRange, message))
}

impl PartitionReplica {
    /// Takes the next step of the oldest seek. The rows need not be loaded, so a seek can rescue a damaged table.
    pub(super) fn seek_if_asked(&mut self, step: &Step<'_, impl Host>) -> Turn {
        while let Some(seek) = self.requests.seeks.first_mut() {
            let Some(manifest) = self.fetcher.latest().cloned().filter(|_| self.fetcher.has_done(seek.fetch)) else {
                return Turn::Taken;
            };
            seek.tries += 1;
            let (id, target, tries) = (seek.id, seek.target, seek.tries);
            if manifest.seek == target.id {
                self.reply(id, Ok(()));
            } else if let Err(error) = self.check_seek(&manifest, &target, tries) {
                self.reply(id, Err(error));
            } else {
                return self.begin_seek(step, &manifest, id, target);
            }
        }
        Turn::Free
    }

    fn check_seek(&self, manifest: &Manifest, target: &SeekTarget, tries: u32) -> Result<()> {
        let table = &self.table;
        if manifest.generation != target.generation {
            let message = format!(
                "table {table} was changed by another seek or new columns meanwhile; look at it, and seek again"
            );
            return Err(Error::new(Reason::OffsetOutOfRange, message));
        }
        // The replica that was checked had read further than this one has stored, and those rows must not be skipped.
        if manifest.position < target.from.min(target.to) {
            return Err(self.moving_between_nodes());
        }
        if tries > MAX_TRIES {
            return Err(Error::new(
                Reason::Unavailable,
                format!("table {table} changes too fast for a seek; pause it first"),
            ));
        }
        check_seek_uncovers_nothing(table, self.index, manifest, target)
    }

    fn begin_seek(
        &mut self,
        step: &Step<'_, impl Host>,
        manifest: &Arc<Manifest>,
        id: RequestId,
        target: SeekTarget,
    ) -> Turn {
        let to = target.to;
        if let Some(split) = manifest.segments.iter().find(|segment| segment.start < to && to < segment.end) {
            let first_part = Upload::FirstPart { manifest: manifest.clone(), offsets: split.start..to };
            return self.upload(manifest, Purpose::Seek(id), first_part);
        }
        let skipped = (to > manifest.position).then(|| Segment {
            start: manifest.position,
            end: to,
            sealed_at: step.now.time_of_day,
            is_skipped: true,
            ..Segment::default()
        });
        self.propose(manifest, Purpose::Seek(id), Change::Seek { id: target.id, to, last: skipped })
    }
}
