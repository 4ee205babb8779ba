//! SQL and lookups.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weirgate_api::{self as api, LookupRequest, QueryRequest, text};

use crate::channel::explain;
use crate::client::repeating;
use crate::rows::decode;
use crate::{Client, Result};

/// How fresh an answer must be. By default that is as its table says: mostly, all that was written before the call.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Bound(api::Bound);

impl Bound {
    /// All that was written this long before the call must be in the answer.
    pub fn staleness(self, staleness: Duration) -> Self {
        Self(api::Bound { staleness: format!("{}ms", text::millis(staleness)), ..self.0 })
    }

    /// No bound on time.
    pub fn any_staleness(self) -> Self {
        Self(api::Bound { staleness: "any".into(), ..self.0 })
    }

    /// A table may be this many offsets behind. Alone, it sets no bound on time.
    pub fn max_lag(self, offsets: u64) -> Self {
        Self(api::Bound { max_lag: Some(offsets), ..self.0 })
    }

    /// These records must be in the answer: a mark from [`Client::produce`], or from an answer.
    pub fn after(self, mark: impl Into<String>) -> Self {
        Self(api::Bound { after: mark.into(), ..self.0 })
    }

    /// How long to wait for all that, before the call fails with [`crate::Reason::TooStale`]. The default is 10 seconds.
    pub fn wait(self, wait: Duration) -> Self {
        Self(api::Bound { wait_ms: Some(text::millis(wait)), ..self.0 })
    }
}

/// What a query or a lookup gave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer<T> {
    /// In order.
    pub columns: Vec<Column>,
    /// Of a lookup, one for each key.
    pub rows: Vec<T>,
    /// With several tables, the worst of them.
    pub freshness: Freshness,
}

/// One of an answer's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// As in each row.
    pub name: String,
    /// Such as `BIGINT`.
    pub sql_type: String,
}

/// How fresh an answer is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Freshness {
    /// Pass it to [`Bound::after`], and no later answer is older.
    pub mark: String,
    /// All that was written this long before the call is in the answer. `None` if no time is proved.
    pub staleness: Option<Duration>,
    /// Offsets that had not been read. `None` if that is not known.
    pub lag: Option<u64>,
    /// Those that were read; for an alias, the one that it chose.
    pub tables: Vec<String>,
    /// Records up to the mark that did not fit their table, and have not been dismissed.
    pub rejected: u64,
    /// Whether every record up to the mark is in the answer: none was rejected, lost or skipped.
    pub complete: bool,
}

impl<T> Answer<T> {
    fn new(columns: Vec<api::Column>, rows: Vec<T>, freshness: Option<api::Freshness>) -> Self {
        let api::Freshness { mark, staleness_ms, lag, tables, rejected, missing, complete, .. } =
            freshness.unwrap_or_default();
        let columns = columns.into_iter().map(|column| Column { name: column.name, sql_type: column.r#type }).collect();
        let (staleness, complete) = (staleness_ms.map(Duration::from_millis), complete.unwrap_or(missing == 0));
        Self { columns, rows, freshness: Freshness { mark, staleness, lag, tables, rejected, complete } }
    }
}

impl Client {
    /// Runs a query, with `params` as `$1`, `$2` and so on. Each row is a JSON object, read as a `T`.
    /// A `Value` rounds a decimal of over 15 digits, and a `RawValue` does not. A double that is not finite is one of
    /// the strings `"NaN"`, `"Infinity"` and `"-Infinity"`, which a field of type `f64` reads as that number.
    ///
    /// ```no_run
    /// # async fn example(client: weirgate_client::Client) -> weirgate_client::Result<()> {
    /// use weirgate_client::Bound;
    ///
    /// let query = "SELECT item, total FROM orders WHERE customer = $1";
    /// let answer = client.sql::<serde_json::Value>(query, &["c-7".into()], Bound::default()).await?;
    /// println!("{:?}, as of {:?} ago", answer.rows, answer.freshness.staleness);
    /// # Ok(()) }
    /// ```
    pub async fn sql<T: DeserializeOwned>(&self, query: &str, params: &[Value], bound: Bound) -> Result<Answer<T>> {
        let params = params.iter().map(Value::to_string).collect();
        let request = QueryRequest { sql: query.into(), params, bound: Some(bound.0), timeout_ms: None };
        repeating(|| self.run_query(request.clone())).await
    }

    async fn run_query<T: DeserializeOwned>(&self, request: QueryRequest) -> Result<Answer<T>> {
        let mut call = self.call(request, |request| async { self.tables().query(request).await }).await?;
        let (first, mut rows) = (call.message().await.map_err(explain)?.unwrap_or_default(), Vec::new());
        while let Some(more) = call.message().await.map_err(explain)? {
            more.rows.lines().try_for_each(|row| decode(row).map(|row| rows.push(row)))?;
        }
        Ok(Answer::new(first.columns, rows, first.freshness))
    }

    /// Finds the rows of an upsert table by key. A key with no row gives `None`.
    pub async fn lookup<T: DeserializeOwned>(
        &self,
        table: &str,
        keys: impl IntoIterator<Item = impl Into<Bytes>>,
        bound: Bound,
    ) -> Result<Answer<Option<T>>> {
        let keys = keys.into_iter().map(Into::into).collect();
        let request = LookupRequest { table: table.into(), keys, bound: Some(bound.0) };
        let found = self.call_safely(request, |request| async { self.tables().lookup(request).await }).await?;
        let rows = found.rows.iter().map(|row| (!row.is_empty()).then(|| decode(row)).transpose());
        Ok(Answer::new(found.columns, rows.collect::<Result<_>>()?, found.freshness))
    }
}
