//! A replica's part in a change of its table's columns.
//!
//! A replica reads records into the columns that it was loaded with. A change is committed in the catalog, which ends
//! the table's replicas. Those that take their place read again whatever was not stored, so all make the same rows.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use weirgate_api::{Error, Reason};
use weirgate_formats::columns::{Column, parse_stored_columns};
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_table::Schema;

use super::{PartitionHandle, Replica};
use crate::catalog::TableDef;
use crate::error::Result;

/// After a change of its columns, a replica waits this long to be ended before it looks at a record again.
const END_WAIT: Duration = Duration::from_secs(1);

impl Replica {
    /// Returns the version of this replica's columns, as [`Manifest::columns`] counts it.
    pub(super) fn columns_version(&self) -> u32 {
        self.rows.schema.columns.len() as u32 + self.loaded.column_changes
    }

    /// Fails if a file of `manifest` may have newer columns than this replica, which would lose values in rewriting it.
    pub(super) fn check_knows_columns_of(&self, manifest: &Manifest) -> Result<()> {
        if manifest.columns > self.columns_version() {
            let message = format!("the columns of table {} have just changed; try again", self.loaded.name);
            return Err(Error::new(Reason::Unavailable, message));
        }
        Ok(())
    }

    /// Commits the columns that a record needs, unless the table's columns have changed since this replica was loaded.
    /// In either case the replica is about to end.
    pub(super) async fn evolve(&self, columns: &[Column]) -> Result<()> {
        let loaded = self.loaded.clone();
        let columns = columns.to_vec();
        let change = move |def: &mut TableDef| {
            if def.has_columns_of(&loaded) { def.change_columns(&columns) } else { Ok(()) }
        };
        self.amend_def(change).await?;
        let _ = timeout(END_WAIT, self.ended.cancelled()).await;
        Ok(())
    }

    pub(super) async fn amend_def(&self, change: impl Fn(&mut TableDef) -> Result<()> + Send + 'static) -> Result<()> {
        let context = self.context.clone();
        let table = self.loaded.clone();
        let amend = async move { crate::tables::amend(&context.catalog, &context.cluster, &table, change).await };
        crate::tasks::spawn_for_call("change a table's definition", amend).await?
    }

    /// Fails unless every stored row of these partitions can be given `columns`, which are in their stored form. It
    /// rewrites the older files that would otherwise be converted to other values than the newer ones.
    pub(super) async fn check_rows_fit(&self, partitions: &[Arc<PartitionHandle>], columns: &str) -> Result<()> {
        let new = Arc::new(self.rows.schema.with_columns(parse_stored_columns(columns)?)?);
        for partition in partitions {
            let mut checked_until = 0;
            let mut manifest = self.fetch_manifest(partition).await?;
            while let Some(segment) = manifest.segments.iter().find(|segment| segment.end > checked_until).cloned() {
                self.check_knows_columns_of(&manifest)?;
                match self.check_segment(partition.index, &manifest, &segment, &new).await {
                    Ok(None) => checked_until = segment.end,
                    // Whichever segment has these offsets afterwards is checked next.
                    Ok(Some(segment)) => {
                        let change = Change::Replace { segment, covered_until: 0 };
                        manifest = self.propose(partition, &manifest, change).await?;
                    }
                    Err(error) => manifest = self.manifest_rewritten_since(partition.index, &manifest, error).await?,
                }
            }
        }
        Ok(())
    }

    /// Checks one segment's rows. If it must be rewritten, this returns its replacement, whose files are in the store.
    async fn check_segment(
        &self,
        index: u32,
        manifest: &Arc<Manifest>,
        segment: &Segment,
        new: &Arc<Schema>,
    ) -> Result<Option<Segment>> {
        let _files = self.hold_files(segment).await?;
        let _turn = self.context.resources.writing_turns.acquire().await;
        let manifest = manifest.clone();
        let segment = segment.clone();
        let new = new.clone();
        let draft = self.on_rows(move |rows| rows.check_rows_fit(index, &manifest, &segment, &new)).await?;
        let Some(draft) = draft else { return Ok(None) };
        self.rows.upload(&draft).await?;
        Ok(Some(draft.segment))
    }
}
