//! Gives a new table the stored rows of another. The new table is paused meanwhile, so only this adds segments to it.
//!
//! A copy goes on from wherever the new table's manifest ends, so it may be begun twice.

use std::sync::Arc;

use weirgate_api::{Error, Reason};
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_table::OldTable;

use super::Replica;
use crate::clock::time_of_day;
use crate::error::Result;

/// A change to the new table's manifest is proposed this many times, since a merge or another copy may come between.
const MAX_PROPOSALS: usize = 8;

impl Replica {
    /// Copies the segments that `old` has stored in these partitions.
    pub async fn copy_segments(&self, old: &Replica, indexes: &[u32]) -> Result<()> {
        let source = Arc::new(OldTable { schema: old.loaded.schema()?, folder: old.rows.folder.clone() });
        for index in indexes {
            self.copy_partition(old, &source, *index).await?;
        }
        Ok(())
    }

    async fn copy_partition(&self, old: &Replica, source: &Arc<OldTable>, index: u32) -> Result<()> {
        let mut old_manifest = old.ask_shard(index, &Manifest::default(), None).await?;
        let last_seek = old_manifest.seek;
        let mut manifest = self.ask_shard(index, &Manifest::default(), None).await?;
        while manifest.position < old_manifest.position {
            old.check_knows_columns_of(&old_manifest)?;
            if old_manifest.seek != last_seek {
                let message = format!("table {} was moved while it was being copied; try again", old.loaded.name);
                return Err(Error::invalid(message));
            }
            // The old table has no segment there if all have expired.
            let with_no_rows =
                || Segment { end: old_manifest.position, sealed_at: time_of_day(), ..Segment::default() };
            let next = old_manifest.segments.iter().find(|segment| segment.end > manifest.position);
            let segment = next.cloned().unwrap_or_else(with_no_rows);
            let _files = match old.hold_files(&segment).await {
                Ok(files) => files,
                Err(error) => {
                    old_manifest = old.manifest_rewritten_since(index, &old_manifest, error).await?;
                    continue;
                }
            };
            let source = source.clone();
            let base = manifest.clone();
            let dismissed_until = old_manifest.dismissed_until;
            let draft =
                self.draft_and_upload(move |rows| rows.draft_copied(index, &base, &source, &segment, dismissed_until));
            manifest = self.append(index, manifest, draft.await?.segment).await?;
        }
        self.carry_over_merges(index, manifest, &old_manifest).await
    }

    /// Adds a segment at the end of the manifest. Returns the manifest once it has grown, even if by another copy.
    async fn append(&self, index: u32, mut manifest: Arc<Manifest>, segment: Segment) -> Result<Arc<Manifest>> {
        let generation = manifest.generation;
        for _ in 0..MAX_PROPOSALS {
            let change = if manifest.cut == Some(segment.end) {
                Change::Store(segment.clone())
            } else {
                Change::Cut { end: segment.end, writer: None }
            };
            manifest = self.ask_shard(index, &manifest, Some(change)).await?;
            if manifest.generation != generation {
                break;
            }
            if manifest.position > segment.start {
                return Ok(manifest);
            }
        }
        Err(self.disturbed())
    }

    /// Records how far the old table's merges have dropped rows, since a seek back must not uncover what they lack.
    async fn carry_over_merges(&self, index: u32, mut manifest: Arc<Manifest>, old: &Manifest) -> Result<()> {
        for _ in 0..MAX_PROPOSALS {
            let Some(last) = manifest.segments.last() else { return Ok(()) };
            if manifest.covered_until >= old.covered_until {
                return Ok(());
            }
            let change = Change::Replace { segment: last.clone(), covered_until: old.covered_until };
            manifest = self.ask_shard(index, &manifest, Some(change)).await?;
        }
        Err(self.disturbed())
    }

    fn disturbed(&self) -> Error {
        Error::new(
            Reason::Unavailable,
            format!("table {} was changed while it was being made; try again", self.loaded.name),
        )
    }
}
