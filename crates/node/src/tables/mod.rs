//! The `Tables` service. Any node takes any call, and turns to the replicas that it needs, here or on other nodes.
//!
//! On a replica's side: `host`, `replica`, `reading`, `compaction`, `following`, `storing`, `unsealed`, `sweeping`,
//! `serving`, `probing`, `lease`, `health` and `errands`. On the caller's side: `routing`, `query`, `aliases`, `status`,
//! `creating` and `manage`. `reporting`, `seek`, `rejects` and `repairing` have both.

mod aliases;
mod compaction;
mod creating;
mod errands;
mod following;
mod health;
mod host;
mod lease;
mod manage;
mod peers;
mod probing;
mod query;
pub mod questions;
mod reading;
mod rejects;
mod repairing;
mod replica;
mod reporting;
mod room;
mod routing;
mod seek;
mod serving;
mod settings;
mod status;
mod storing;
mod sweeping;
mod unsealed;
mod wishes;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Status};
use weirgate_api::tables_server::Tables;
use weirgate_api::*;

pub use self::host::Host;
pub use self::peers::ReplicaService;
use crate::Core;
use crate::access::{Caller, Scope, admit, admit_with_caller};
use crate::streams::Answer;

pub struct Service(pub Arc<Core>);

impl Service {
    fn check_old_alias(&self, name: &str, caller: &Caller) -> crate::Result<()> {
        let Some(alias) = self.0.catalog.alias(name) else { return Ok(()) };
        alias.targets.iter().try_for_each(|target| caller.check_table_of_alias(&alias.name, &target.table))
    }

    /// For a call that gives, or takes into the table, more of the stream than its rows have.
    fn check_its_stream(&self, table: &str, caller: &Caller) -> crate::Result<()> {
        caller.check_stream(&self.0.catalog.table(table)?.stream)
    }
}

#[tonic::async_trait]
impl Tables for Service {
    async fn create_table(&self, request: Request<CreateTableRequest>) -> Answer<Table> {
        let request = admit(request)?;
        Ok(self.0.uninterrupted(|core| core.create_table(request)).await?.into())
    }

    async fn update_table(&self, request: Request<UpdateTableRequest>) -> Answer<Table> {
        let (request, caller) = admit_with_caller(request)?;
        if !request.add_columns.is_empty() {
            self.check_its_stream(&request.table, &caller)?;
        }
        Ok(self.0.uninterrupted(|core| core.update_table(request)).await?.into())
    }

    async fn list_tables(&self, request: Request<ListTablesRequest>) -> Answer<ListTablesResponse> {
        let (_, caller) = admit_with_caller(request)?;
        let defs = self.0.catalog.tables_where(|def| caller.check_table(&def.name).is_ok());
        let statuses = defs.iter().map(|def| self.0.table_status(&def.name, status::SETTLE_WAIT));
        let statuses = futures::future::join_all(statuses).await.into_iter();
        let tables =
            statuses.filter(|status| !status.as_ref().is_err_and(|error| error.reason() == Reason::NoSuchTable));
        Ok(ListTablesResponse { tables: tables.collect::<crate::Result<_>>()? }.into())
    }

    async fn get_table(&self, request: Request<TableName>) -> Answer<Table> {
        Ok(self.0.table_status(&admit(request)?.table, status::SETTLE_WAIT).await?.into())
    }

    async fn delete_table(&self, request: Request<TableName>) -> Answer<DeleteTableResponse> {
        let (TableName { table: name }, caller) = admit_with_caller(request)?;
        let names_it = |alias: &Alias| alias.targets.iter().any(|target| target.table.eq_ignore_ascii_case(&name));
        if self.0.catalog.aliases().iter().any(|alias| names_it(alias) && caller.check_table(&alias.name).is_err()) {
            let message = format!("an alias that this token has no right on names table {name}; have it changed first");
            return Err(Error::new(Reason::TableInUse, message).into());
        }
        self.0.uninterrupted(|core| core.delete_table(name)).await?;
        Ok(DeleteTableResponse {}.into())
    }

    async fn pause_table(&self, request: Request<TableName>) -> Answer<Table> {
        let name = admit(request)?.table;
        Ok(self.0.uninterrupted(|core| core.pause_table(name, true)).await?.into())
    }

    async fn resume_table(&self, request: Request<TableName>) -> Answer<Table> {
        let name = admit(request)?.table;
        Ok(self.0.uninterrupted(|core| core.pause_table(name, false)).await?.into())
    }

    async fn seal_table(&self, request: Request<TableName>) -> Answer<Table> {
        let name = admit(request)?.table;
        Ok(self.0.uninterrupted(|core| core.seal_table(name)).await?.into())
    }

    async fn seek_table(&self, request: Request<SeekTableRequest>) -> Answer<SeekTableResponse> {
        let (request, caller) = admit_with_caller(request)?;
        self.check_its_stream(&request.table, &caller)?;
        Ok(self.0.uninterrupted(|core| core.seek_table(request)).await?.into())
    }

    async fn list_segments(&self, request: Request<TableName>) -> Answer<ListSegmentsResponse> {
        Ok(ListSegmentsResponse { segments: self.0.segments_of(&admit(request)?.table).await? }.into())
    }

    async fn list_replicas(&self, request: Request<TableName>) -> Answer<ListReplicasResponse> {
        Ok(ListReplicasResponse { replicas: self.0.replicas_of(&admit(request)?.table).await? }.into())
    }

    async fn set_alias(&self, request: Request<Alias>) -> Answer<Alias> {
        let (alias, caller) = admit_with_caller(request)?;
        self.check_old_alias(&alias.name, &caller)?;
        Ok(self.0.uninterrupted(|core| core.set_alias(alias)).await?.into())
    }

    async fn list_aliases(&self, request: Request<ListAliasesRequest>) -> Answer<ListAliasesResponse> {
        let ((_, caller), mut aliases) = (admit_with_caller(request)?, self.0.catalog.aliases());
        aliases.retain(|alias| alias.check(&caller).is_ok());
        Ok(ListAliasesResponse { aliases }.into())
    }

    async fn delete_alias(&self, request: Request<DeleteAliasRequest>) -> Answer<DeleteAliasResponse> {
        let (DeleteAliasRequest { name }, caller) = admit_with_caller(request)?;
        self.check_old_alias(&name, &caller)?;
        self.0.uninterrupted(|core| core.delete_alias(name)).await?;
        Ok(DeleteAliasResponse {}.into())
    }

    type ListRejectsStream = BoxStream<'static, Result<ListRejectsResponse, Status>>;

    async fn list_rejects(&self, request: Request<TableName>) -> Answer<Self::ListRejectsStream> {
        let (TableName { table }, caller) = admit_with_caller(request)?;
        self.check_its_stream(&table, &caller)?;
        Ok(self.0.clone().rejects_of(&table).await?.map_err(Status::from).boxed().into())
    }

    async fn dismiss_rejects(&self, request: Request<TableName>) -> Answer<DismissRejectsResponse> {
        let name = admit(request)?.table;
        Ok(DismissRejectsResponse { dismissed: self.0.uninterrupted(|core| core.dismiss_rejects(name)).await? }.into())
    }

    async fn drop_damaged_segments(&self, request: Request<TableName>) -> Answer<Table> {
        let name = admit(request)?.table;
        Ok(self.0.uninterrupted(|core| core.drop_damaged_segments(name)).await?.into())
    }

    type QueryStream = BoxStream<'static, Result<QueryResponse, Status>>;

    async fn query(&self, request: Request<QueryRequest>) -> Answer<Self::QueryStream> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(self.0.query(request, &caller).await?.map_err(Status::from).boxed().into())
    }

    async fn lookup(&self, request: Request<LookupRequest>) -> Answer<LookupResponse> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(self.0.lookup(request, &caller, true).await?.into())
    }
}
