//! Changes and deletes tables. The catalog is written first, and replicas follow it.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{Error, OnReject, Reason, Table, UpdateTableRequest};
use weirgate_journal::FeatureLevel;
use weirgate_peers::ReplicaCommand;
use weirgate_peers::replica_command::Task;
use weirgate_table::{Column, Schema, parse_columns, write_columns};

use super::status::{SETTLE_WAIT, errand};
use crate::catalog::TableDef;
use crate::{Core, Result};

const COLUMNS_BYTES: usize = 400 << 10;
/// A seal waits this long to take in what was written before it.
const SEAL_WAIT: Duration = Duration::from_secs(10);

impl Core {
    /// Fails if a table's columns are wrong, or it needs something that an earlier node of the cluster does not know.
    pub(super) fn check_def(&self, def: &TableDef) -> Result<()> {
        if def.columns.len() > COLUMNS_BYTES {
            let message = "the columns' names are too long together; declare fewer with --columns";
            return Err(Error::new(Reason::TooLarge, message));
        }
        if def.schema()?.columns.iter().any(Column::has_format) {
            self.require_level(FeatureLevel::SECOND, "a column with a FORMAT")?;
        }
        if def.settings.on_reject() == OnReject::Stop {
            self.require_level(FeatureLevel::SECOND, "--on-reject stop")?;
        }
        Ok(())
    }

    pub(super) async fn put_table(&self, old: Option<&TableDef>, new: &TableDef) -> Result<()> {
        self.catalog.put_table(&new.name, old, Some(new)).await?;
        self.spread_catalog().await;
        Ok(())
    }

    pub(super) async fn update_table(self: Arc<Self>, request: UpdateTableRequest) -> Result<Table> {
        let old = self.catalog.table(&request.table)?;
        let mut def = TableDef::clone(&old);
        def.set(request.settings.unwrap_or_default())?;
        if !request.add_columns.trim().is_empty() {
            let columns = [parse_columns(&def.columns)?, parse_columns(&request.add_columns)?].concat();
            def.columns = write_columns(&Schema::new(columns, None, def.nulls())?.columns);
        }
        self.check_def(&def)?;
        if def.columns != old.columns {
            // The new columns count from the end of what is stored when a replica first has them.
            self.run_on_best(&old, &errand(Task::Seal, SEAL_WAIT)).await?;
        }
        self.put_table(Some(&old), &def).await?;
        self.table_status(&def.name, SETTLE_WAIT).await
    }

    pub(super) async fn pause_table(self: Arc<Self>, name: String, paused: bool) -> Result<Table> {
        let old = self.catalog.table(&name)?;
        if paused {
            // Each replica reads what was written before, and so has proved itself complete as of now.
            self.errand_on_all(&old, &errand(Task::Status, SETTLE_WAIT)).await;
        }
        self.put_table(Some(&old), &TableDef { paused, ..TableDef::clone(&old) }).await?;
        if paused {
            // So all replicas stop at one offset, and a restart has the rows. If this fails, the status says so.
            let _ = self.run_on_best(&old, &errand(Task::Seal, Duration::ZERO)).await;
            for task in [Task::Seal, Task::Refresh] {
                self.errand_on_all(&old, &ReplicaCommand { load_ms: 0, ..errand(task, Duration::ZERO) }).await;
            }
        }
        self.table_status(&name, if paused { Duration::ZERO } else { SETTLE_WAIT }).await
    }

    pub(super) async fn seal_table(self: Arc<Self>, name: String) -> Result<Table> {
        let def = self.catalog.table(&name)?;
        self.run_on_best(&def, &errand(Task::Seal, SEAL_WAIT)).await?;
        self.errand_on_all(&def, &ReplicaCommand { load_ms: 0, ..errand(Task::Refresh, Duration::ZERO) }).await;
        self.table_status(&name, Duration::ZERO).await
    }

    pub(super) async fn delete_table(self: Arc<Self>, name: String) -> Result<()> {
        let def = self.catalog.table(&name)?;
        self.catalog.put_table(&name, Some(&def), None).await?;
        self.spread_catalog().await;
        self.remove_files(&def).await;
        Ok(())
    }
}
