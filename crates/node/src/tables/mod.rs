//! The `Tables` service. One node hosts the tables, and the others pass calls on to it.

mod host;
mod manage;
mod proving;
mod query;
pub mod questions;
mod reading;
mod replica;
mod seek;
mod settings;
mod status;
mod storing;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};
use weirgate_api::tables_server::Tables;
use weirgate_api::*;

pub use self::host::Host;
use crate::catalog::TableDef;
use crate::cluster::peers;
use crate::streams::Answer;
use crate::{Core, Result};

const PASSED_ON: &str = "weirgate-passed-on";

/// A call is passed on only once, so two nodes that each take the other for the host do not send it round.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Client,
    Node,
}

fn open<T>(request: Request<T>) -> (Caller, T) {
    (if request.metadata().contains_key(PASSED_ON) { Caller::Node } else { Caller::Client }, request.into_inner())
}

/// `pass_on!(core, caller, method(request))` returns the host's answer, unless this node is the host.
macro_rules! pass_on {
    ($core:expr, $caller:expr, $method:ident($request:expr)) => {
        pass_on!($core, $caller, $method($request), |answer| answer)
    };
    ($core:expr, $caller:expr, $method:ident($request:expr), $convert:expr) => {
        if let Some((host, mut client)) = $core.other_host($caller).await? {
            let mut request = Request::new($request);
            request.metadata_mut().insert(PASSED_ON, MetadataValue::from_static("1"));
            let answer = $core.unless_dead(&host, client.$method(request)).await?;
            let answer = answer.map_err(|status| peers::explain(&host.address, status))?;
            return Ok(($convert)(answer.into_inner()).into());
        }
    };
}

fn no_such_table(name: &str) -> Error {
    let message =
        format!("there is no table named {}; `weirgate table list` shows those that exist", text::cut(name, 120));
    Error::new(Reason::NoSuchTable, message)
}

/// Runs work that blocks.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(crate::error::interrupted()))
}

impl Core {
    fn find_table(&self, name: &str) -> Result<Arc<TableDef>> {
        self.catalog.table(name).ok_or_else(|| no_such_table(name))
    }

    pub(crate) async fn get_table(self: &Arc<Self>, caller: Caller, name: TableName) -> Result<Table> {
        pass_on!(self, caller, get_table(name));
        self.table_status(&name.table).await
    }

    /// The first response has the columns and the freshness.
    pub(crate) async fn query(
        self: &Arc<Self>,
        caller: Caller,
        request: QueryRequest,
    ) -> Result<BoxStream<'static, Result<QueryResponse>>> {
        pass_on!(self, caller, query(request), |responses: tonic::Streaming<_>| responses.map_err(Error::from).boxed());
        self.query_here(request).await
    }

    pub(crate) async fn lookup(
        self: &Arc<Self>,
        caller: Caller,
        request: LookupRequest,
        wants_columns: bool,
    ) -> Result<LookupResponse> {
        pass_on!(self, caller, lookup(request));
        self.lookup_here(request, wants_columns).await
    }
}

pub struct Service(pub Arc<Core>);

#[tonic::async_trait]
impl Tables for Service {
    async fn create_table(&self, request: Request<CreateTableRequest>) -> Answer<Table> {
        let (caller, request) = open(request);
        pass_on!(self.0, caller, create_table(request));
        Ok(self.0.uninterrupted(|core| core.create_table(request)).await?.into())
    }

    async fn update_table(&self, request: Request<UpdateTableRequest>) -> Answer<Table> {
        let (caller, request) = open(request);
        pass_on!(self.0, caller, update_table(request));
        Ok(self.0.uninterrupted(|core| core.update_table(request)).await?.into())
    }

    async fn list_tables(&self, request: Request<ListTablesRequest>) -> Answer<ListTablesResponse> {
        let ((caller, request), defs) = (open(request), self.0.catalog.tables_where(|_| true));
        if !defs.is_empty() {
            pass_on!(self.0, caller, list_tables(request));
        }
        let statuses =
            futures::future::join_all(defs.iter().map(|def| self.0.table_status(&def.name))).await.into_iter();
        let tables =
            statuses.filter(|status| !status.as_ref().is_err_and(|error| error.reason() == Reason::NoSuchTable));
        Ok(ListTablesResponse { tables: tables.collect::<Result<_>>()? }.into())
    }

    async fn get_table(&self, request: Request<TableName>) -> Answer<Table> {
        let (caller, name) = open(request);
        Ok(self.0.get_table(caller, name).await?.into())
    }

    async fn delete_table(&self, request: Request<TableName>) -> Answer<DeleteTableResponse> {
        let (caller, name) = open(request);
        // A table whose store is lost can still be deleted.
        if self.0.other_host(caller).await.is_ok() {
            pass_on!(self.0, caller, delete_table(name));
        }
        self.0.uninterrupted(|core| core.delete_table(name.table)).await?;
        Ok(DeleteTableResponse {}.into())
    }

    async fn pause_table(&self, request: Request<TableName>) -> Answer<Table> {
        let (caller, name) = open(request);
        pass_on!(self.0, caller, pause_table(name));
        Ok(self.0.uninterrupted(|core| core.pause_table(name.table, true)).await?.into())
    }

    async fn resume_table(&self, request: Request<TableName>) -> Answer<Table> {
        let (caller, name) = open(request);
        pass_on!(self.0, caller, resume_table(name));
        Ok(self.0.uninterrupted(|core| core.pause_table(name.table, false)).await?.into())
    }

    async fn seal_table(&self, request: Request<TableName>) -> Answer<Table> {
        let (caller, name) = open(request);
        pass_on!(self.0, caller, seal_table(name));
        Ok(self.0.uninterrupted(|core| core.seal_table(name.table)).await?.into())
    }

    async fn seek_table(&self, request: Request<SeekTableRequest>) -> Answer<SeekTableResponse> {
        let (caller, request) = open(request);
        pass_on!(self.0, caller, seek_table(request));
        Ok(SeekTableResponse { partitions: self.0.uninterrupted(|core| core.seek_table(request)).await? }.into())
    }

    async fn list_segments(&self, request: Request<TableName>) -> Answer<ListSegmentsResponse> {
        let (caller, name) = open(request);
        pass_on!(self.0, caller, list_segments(name));
        Ok(ListSegmentsResponse {
            segments: self.0.settled_replica(&name.table, status::SETTLE_WAIT).await?.rows.segments(),
        }
        .into())
    }

    type ListRejectsStream = BoxStream<'static, Result<ListRejectsResponse, Status>>;

    async fn list_rejects(&self, request: Request<TableName>) -> Answer<Self::ListRejectsStream> {
        let (caller, name) = open(request);
        pass_on!(self.0, caller, list_rejects(name), StreamExt::boxed);
        Ok(self.0.rejects_of(&name.table).await?.map_err(Status::from).boxed().into())
    }

    type QueryStream = BoxStream<'static, Result<QueryResponse, Status>>;

    async fn query(&self, request: Request<QueryRequest>) -> Answer<Self::QueryStream> {
        let (caller, request) = open(request);
        Ok(self.0.query(caller, request).await?.map_err(Status::from).boxed().into())
    }

    async fn lookup(&self, request: Request<LookupRequest>) -> Answer<LookupResponse> {
        let (caller, request) = open(request);
        Ok(self.0.lookup(caller, request, true).await?.into())
    }
}
