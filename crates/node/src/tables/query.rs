//! Answers queries and lookups from this node's replicas.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use weirgate_api::{Error, LookupRequest, LookupResponse, QueryRequest, QueryResponse, Reason};
use weirgate_table::sql::{Allowance, Query};

use super::proving::Wishes;
use crate::{Core, Result};

const TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
const KEYS_AT_ONCE: usize = 1000;

impl Core {
    pub(super) async fn query_here(
        self: &Arc<Self>,
        request: QueryRequest,
    ) -> Result<BoxStream<'static, Result<QueryResponse>>> {
        let QueryRequest { sql, params, bound, timeout_ms } = request;
        let time = Some(timeout_ms.map_or(TIMEOUT, Duration::from_millis)).filter(|time| *time <= LONGEST_TIMEOUT);
        let time = time.ok_or_else(|| Error::invalid("a query's timeout may be at most 1h"))?;
        let (wishes, query) = (Wishes::new(bound)?, Query::parse(sql).await?);
        let defs = query.tables.iter().map(|name| self.find_table(name)).collect::<Result<Vec<_>>>()?;
        wishes.check_mark(&defs)?;
        let replicas = try_join_all(defs.iter().map(|def| self.fresh_replica(def, &wishes))).await?;
        let snapshots: Vec<_> = replicas.iter().map(|(replica, _)| replica.rows.snapshot()).collect();
        let tables = replicas
            .iter()
            .zip(&snapshots)
            .map(|((replica, report), snapshot)| (&*replica.loaded, *report, &snapshot.extent));
        let (freshness, tables) =
            (wishes.describe(self, tables), query.tables.iter().cloned().zip(snapshots).collect());
        let mut responses = query.run(tables, params, Allowance { memory: self.tables.query_memory, time })?;
        let first = QueryResponse { freshness: Some(freshness), ..responses.try_next().await?.unwrap_or_default() };
        let stopping = self.stopping.clone();
        Ok(Box::pin(async_stream::try_stream! {
            yield first;
            while let Some(response) = stopping.run_until_cancelled(responses.next()).await.ok_or_else(crate::stopping)? {
                yield response?;
            }
        }))
    }

    pub(super) async fn lookup_here(
        self: &Arc<Self>,
        request: LookupRequest,
        wants_columns: bool,
    ) -> Result<LookupResponse> {
        let (wishes, def) = (Wishes::new(request.bound)?, self.find_table(&request.table)?);
        if !def.is_upsert {
            let message = format!(
                "table {0} keeps every row, so it has no keys to look up; make one with --upsert, or use SQL such as: SELECT * FROM {0} WHERE _key = 'k'",
                def.name
            );
            return Err(Error::invalid(message));
        }
        if request.keys.len() > KEYS_AT_ONCE {
            return Err(Error::new(
                Reason::TooLarge,
                format!("a lookup may have {KEYS_AT_ONCE} keys; send them in parts"),
            ));
        }
        wishes.check_mark(std::slice::from_ref(&def))?;
        let (replica, report) = self.fresh_replica(&def, &wishes).await?;
        let (rows, extent) = replica.rows.lookup(&request.keys)?;
        let columns = if wants_columns { replica.rows.schema.described() } else { Vec::new() };
        Ok(LookupResponse { rows, columns, freshness: Some(wishes.describe(self, [(&*def, report, &extent)])) })
    }
}
