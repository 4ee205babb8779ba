//! Makes rows of the stored rejects that now fit, as they may after a change of the columns.
//!
//! Each segment that has such rejects is replaced, as in a merge. The replica is told only at the end, because an
//! upsert table is loaded again when it finds stored rows that it has not had.

use std::sync::Arc;

use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_peers::CommandResult;
use weirgate_table::{Draft, Obstacle, Retake, Retaken};

use super::{PartitionHandle, Replica};
use crate::error::Result;

/// Says what has come of decoding one segment's rejects again.
enum Attempt {
    NothingFits,
    Uploaded(Box<Draft>),
    /// This replica has ended, or is about to.
    Interrupted,
}

impl Replica {
    /// Makes one pass over the stored segments of these partitions.
    pub(super) async fn retake_rejects(&self, partitions: &[Arc<PartitionHandle>]) -> Result<CommandResult> {
        self.forget_refused_schemas();
        let mut result = CommandResult::default();
        for partition in partitions {
            self.retake_in(partition.index, &mut result).await?;
            if result.was_interrupted {
                break;
            }
        }
        Ok(result)
    }

    async fn retake_in(&self, index: u32, result: &mut CommandResult) -> Result<()> {
        let mut manifest = self.ask_shard(index, &self.rows.manifest(index), None).await?;
        self.check_knows_columns_of(&manifest)?;
        let generation = manifest.generation;
        let mut retake = Retake::default();
        let mut done_until: Offset = 0;
        let is_due = |segment: &Segment, done_until| segment.end > done_until && segment.dismissed < segment.rejects;
        while let Some(segment) = manifest.segments.iter().find(|segment| is_due(segment, done_until)).cloned() {
            done_until = segment.end;
            let is_done = match self.decode_again(&mut retake, index, &manifest, &segment).await {
                Ok(Attempt::NothingFits) => true,
                Ok(Attempt::Uploaded(draft)) => {
                    let change = Change::Replace { segment: draft.segment.clone(), covered_until: draft.covered_until };
                    manifest = self.ask_shard(index, &manifest, Some(change)).await?;
                    let is_stored = manifest.generation == generation && manifest.segments.contains(&draft.segment);
                    result.rewritten += u64::from(is_stored);
                    is_stored
                }
                Ok(Attempt::Interrupted) => false,
                Err(error) => {
                    self.manifest_rewritten_since(index, &manifest, error).await?;
                    false
                }
            };
            if !is_done {
                result.was_interrupted = true;
                break;
            }
        }
        Ok(())
    }

    /// Decodes a segment's rejects again. If any fits, it uploads the files of a segment that can take that one's
    /// place.
    async fn decode_again(
        &self,
        retake: &mut Retake,
        index: u32,
        manifest: &Arc<Manifest>,
        segment: &Segment,
    ) -> Result<Attempt> {
        let _files = self.hold_files(segment).await?;
        let stored = segment.clone();
        let rejects = Arc::new(self.on_rows(move |rows| rows.stored_rejects(&stored)).await?);
        loop {
            let turn = self.context.resources.writing_turns.acquire().await;
            let draft = {
                let mut retake = std::mem::take(retake);
                let manifest = manifest.clone();
                let segment = segment.clone();
                let rejects = rejects.clone();
                self.on_rows(move |rows| {
                    let retaken = rows.draft_retaken(&mut retake, index, &manifest, &segment, &rejects)?;
                    Ok((retake, retaken))
                })
            };
            let (so_far, retaken) = draft.await?;
            *retake = so_far;
            drop(turn);
            // A value that a record has left out is taken from the rows, which are not whole once the replica has
            // ended.
            if self.ended.is_cancelled() || self.rows.position(index).is_none() {
                return Ok(Attempt::Interrupted);
            }
            match retaken {
                Retaken::Nothing => return Ok(Attempt::NothingFits),
                Retaken::Draft(draft) => {
                    self.rows.upload(&draft).await?;
                    return Ok(Attempt::Uploaded(draft));
                }
                Retaken::Stopped(Obstacle::NeedsSchema(id)) => {
                    let later = self.missing_schemas(rejects.iter().map(|reject| reject.record()));
                    self.load_needed_schema(id, later).await?;
                }
                Retaken::Stopped(Obstacle::NeedsColumns(columns)) => {
                    self.evolve(&columns).await?;
                    return Ok(Attempt::Interrupted);
                }
            }
        }
    }
}
