//! Pauses, seals, repairs and deletes tables.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use weirgate_api::{
    Alias, DeleteTableResponse, DismissRejectsResponse, Error, ListRejectsResponse, Reason, Table, TableName,
};
use weirgate_journal::FeatureLevel;
use weirgate_peers::replica_command::Task;

use super::Tables;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, TableDef, run_edit};
use crate::error::Result;
use crate::tables::router::{SEAL_WAIT, SETTLE_WAIT, command, command_without_loading};
use crate::tasks;

impl Tables {
    pub async fn pause(self: &Arc<Self>, caller: &Caller, name: TableName) -> Result<Table> {
        caller.authorize(Operation::PauseTable, &name)?;
        let table = name.table.clone();
        run_edit("pause a table", self, |tables| tables.try_pause(table)).await?;
        self.status(&name.table, Duration::ZERO).await
    }

    async fn try_pause(self: Arc<Self>, name: String) -> EditResult<()> {
        let def = self.catalog.table(&name)?;
        // Each replica first reads what was written before, and so has proved itself complete as of now.
        self.router.send_to_all(&def, &command(Task::Status, SETTLE_WAIT)).await;
        self.put(Some(&def), &TableDef { paused: true, ..TableDef::clone(&def) }).await?;
        // With its rows stored, all replicas stop at one offset, and a restart has the rows. If storing fails, the
        // table's status says so.
        let _ = self.router.run_on_best(&def, &command(Task::Seal, Duration::ZERO)).await;
        self.router.send_to_all(&def, &command_without_loading(Task::Seal)).await;
        self.router.send_to_all(&def, &command_without_loading(Task::Refresh)).await;
        Ok(())
    }

    pub async fn resume(self: &Arc<Self>, caller: &Caller, name: TableName) -> Result<Table> {
        caller.authorize(Operation::ResumeTable, &name)?;
        let table = name.table.clone();
        run_edit("resume a table", self, |tables| tables.try_resume(table)).await?;
        self.status(&name.table, SETTLE_WAIT).await
    }

    async fn try_resume(self: Arc<Self>, name: String) -> EditResult<()> {
        let def = self.catalog.table(&name)?;
        self.put(Some(&def), &TableDef { paused: false, ..TableDef::clone(&def) }).await
    }

    pub async fn seal(self: &Arc<Self>, caller: &Caller, name: TableName) -> Result<Table> {
        caller.authorize(Operation::SealTable, &name)?;
        let def = self.catalog.table(&name.table)?;
        let router = self.router.clone();
        let seal = async move {
            router.run_on_best(&def, &command(Task::Seal, SEAL_WAIT)).await?;
            router.send_to_all(&def, &command_without_loading(Task::Refresh)).await;
            Ok(())
        };
        tasks::spawn_for_call("seal a table", seal).await.flatten()?;
        self.status(&name.table, Duration::ZERO).await
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, name: TableName) -> Result<DeleteTableResponse> {
        caller.authorize(Operation::DeleteTable, &name)?;
        let name = name.table;
        // The catalog refuses to delete a table that an alias names, and its error would give the alias's name away.
        let names_table = |alias: &Alias| alias.targets.iter().any(|target| target.table.eq_ignore_ascii_case(&name));
        if self.catalog.aliases().iter().any(|alias| names_table(alias) && caller.check_table(&alias.name).is_err()) {
            let message = format!("an alias that this token has no right on names table {name}; have it changed first");
            return Err(Error::new(Reason::TableInUse, message));
        }
        run_edit("delete a table", self, |tables| tables.try_delete(name)).await?;
        Ok(DeleteTableResponse {})
    }

    async fn try_delete(self: Arc<Self>, name: String) -> EditResult<()> {
        let def = self.catalog.table(&name)?;
        self.remove(&def).await
    }

    pub(super) async fn remove(&self, def: &TableDef) -> EditResult<()> {
        self.catalog.put_table(&def.name, Some(def), None).await?;
        self.cluster.announce_catalog_change().await;
        self.router.replicas.remove_table(def).await;
        Ok(())
    }

    pub async fn list_rejects(
        &self,
        caller: &Caller,
        name: TableName,
    ) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        caller.authorize(Operation::ListRejects, &name)?;
        self.check_stream_of(caller, &name.table)?;
        self.router.list_rejects(self.catalog.table(&name.table)?).await
    }

    pub async fn dismiss_rejects(&self, caller: &Caller, name: TableName) -> Result<DismissRejectsResponse> {
        caller.authorize(Operation::DismissRejects, &name)?;
        self.cluster.require_level(FeatureLevel::SECOND, "dismissing rejects")?;
        let def = self.catalog.table(&name.table)?;
        let router = self.router.clone();
        let dismiss = async move {
            let results = router.run_on_best(&def, &command(Task::DismissRejects, SETTLE_WAIT)).await?;
            router.send_to_all(&def, &command_without_loading(Task::Refresh)).await;
            Ok(DismissRejectsResponse { dismissed: results.iter().map(|result| result.dismissed).sum() })
        };
        tasks::spawn_for_call("dismiss rejects", dismiss).await?
    }

    /// Has a stream's tables rebuild their lost files. A truncation calls this while the stream still has the records.
    pub async fn repair_files_from(&self, stream: &str) {
        for def in self.catalog.tables_where(|def| def.stream == stream) {
            self.router.send_to_all(&def, &command(Task::CheckFiles, Duration::ZERO)).await;
        }
    }

    pub async fn drop_damaged_segments(&self, caller: &Caller, name: TableName) -> Result<Table> {
        caller.authorize(Operation::DropDamagedSegments, &name)?;
        self.cluster.require_level(FeatureLevel::SECOND, "dropping damaged segments")?;
        let def = self.catalog.table(&name.table)?;
        let router = self.router.clone();
        let drop_damaged = async move {
            // Any replica may have a good copy, so all of them look first.
            router.send_to_all(&def, &command(Task::CheckFiles, Duration::ZERO)).await;
            router.run_on_best(&def, &command(Task::DropDamaged, Duration::ZERO)).await?;
            router.send_to_all(&def, &command(Task::Refresh, Duration::ZERO)).await;
            Ok(())
        };
        tasks::spawn_for_call("drop damaged segments", drop_damaged).await.flatten()?;
        self.status(&name.table, SETTLE_WAIT).await
    }
}
