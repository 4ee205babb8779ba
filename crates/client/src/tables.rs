//! Queries tables, with SQL or by key.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weirgate_api::{self as api, LookupRequest, QueryRequest, text};

use crate::channel::explain;
use crate::client::retry_if_interrupted;
use crate::rows::decode;
use crate::{Client, Result};

/// Says how fresh the answer to [`Client::sql`] or [`Client::lookup`] must be.
///
/// A table follows a stream, and may lag behind it. The server waits until the table meets the bound, and only then
/// answers. So a looser bound can be answered sooner, and a tighter one misses fewer records.
///
/// [`Bound::default`] uses each table's own setting. Unless that setting has been changed, the answer then includes
/// every record that was written before the call. Chain the methods to ask for something else. If you set several
/// conditions, the answer meets them all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Bound(api::Bound);

impl Bound {
    /// Requires the answer to include every record that was written at least this long before the call.
    pub fn staleness(self, staleness: Duration) -> Self {
        Self(api::Bound { staleness: format!("{}ms", text::millis(staleness)), ..self.0 })
    }

    /// Accepts an answer however old it is. This replaces any [`staleness`](Self::staleness), and the table's setting.
    pub fn any_staleness(self) -> Self {
        Self(api::Bound { staleness: "any".into(), ..self.0 })
    }

    /// Lets each table be at most this many offsets behind its stream, summed over all its partitions.
    ///
    /// Unless you also set a [`staleness`](Self::staleness), there is then no bound on the answer's age.
    pub fn max_lag(self, offsets: u64) -> Self {
        Self(api::Bound { max_lag: Some(offsets), ..self.0 })
    }

    /// Requires the answer to include all the records up to `mark`.
    ///
    /// Pass [`Produced::mark`](crate::Produced::mark) to read your own writes, or [`Freshness::mark`] to get an answer
    /// that is no older than an earlier one.
    pub fn after(self, mark: impl Into<String>) -> Self {
        Self(api::Bound { after: mark.into(), ..self.0 })
    }

    /// Sets how long the server may wait for the tables to meet this bound. The default is 10 seconds.
    ///
    /// After that time, the call fails with [`Reason::TooStale`](crate::Reason::TooStale).
    pub fn wait(self, wait: Duration) -> Self {
        Self(api::Bound { wait_ms: Some(text::millis(wait)), ..self.0 })
    }
}

/// The result of [`Client::sql`] or [`Client::lookup`]: the rows, and a statement of how fresh they are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer<T> {
    /// The name and type of each column, in order.
    pub columns: Vec<Column>,
    /// The rows. A lookup has one entry for each key, in the order of the keys.
    pub rows: Vec<T>,
    /// How fresh the rows are. If a query read several tables, this describes the worst of them.
    pub freshness: Freshness,
}

/// Describes one column of an [`Answer`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// The column's name, which is also the name of its field in each row.
    pub name: String,
    /// The column's SQL type, such as `BIGINT`.
    pub sql_type: String,
}

/// Says how fresh an [`Answer`] is, and whether any records are missing from it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Freshness {
    /// A *mark*, which names the last offset of each partition that the answer covers.
    ///
    /// Pass it to [`Bound::after`] to make sure that a later answer is no older than this one.
    pub mark: String,
    /// The answer covers every record that was written at least this long before the call.
    ///
    /// It is `None` if the server could not prove any such time.
    pub staleness: Option<Duration>,
    /// The number of offsets that had not yet been read from the stream, or `None` if that is not known.
    pub lag: Option<u64>,
    /// The names of the tables that were read. An alias appears as the table that it chose.
    pub tables: Vec<String>,
    /// The number of records up to the mark that did not fit their table's columns, and that no operator has dismissed.
    pub rejected: u64,
    /// Whether every record up to the mark is in the answer, so that none was rejected, lost or skipped.
    pub complete: bool,
}

impl<T> Answer<T> {
    fn new(columns: Vec<api::Column>, rows: Vec<T>, freshness: Option<api::Freshness>) -> Self {
        let api::Freshness { mark, staleness_ms, lag, tables, rejected, missing, complete, .. } =
            freshness.unwrap_or_default();
        let columns = columns.into_iter().map(|column| Column { name: column.name, sql_type: column.r#type }).collect();
        let staleness = staleness_ms.map(Duration::from_millis);
        // A server of release 0.1.0 does not send `complete`.
        let complete = complete.unwrap_or(missing == 0);
        Self { columns, rows, freshness: Freshness { mark, staleness, lag, tables, rejected, complete } }
    }
}

impl Client {
    /// Runs a SQL query, and returns all its rows.
    ///
    /// `params` are the values of `$1`, `$2` and so on, and `bound` says how fresh the answer must be. Each row arrives
    /// as a JSON object with a field for each column, and is deserialized as a `T`. The whole answer is held in memory.
    /// If the connection breaks, the query is run again.
    ///
    /// # Numbers
    ///
    /// A [`serde_json::Value`] rounds a decimal that has over 15 digits. To keep every digit, use a
    /// [`RawValue`](serde_json::value::RawValue).
    ///
    /// JSON has no number for a double that is not finite, so such a double arrives as one of the strings `"NaN"`,
    /// `"Infinity"` and `"-Infinity"`. A field of type `f64` or `f32` reads that string as the number.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::TooStale`](crate::Reason::TooStale) if a table does not meet `bound` in time, and with
    /// [`Reason::InvalidArgument`](crate::Reason::InvalidArgument) if a row cannot be deserialized as a `T`.
    ///
    /// # Example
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
        retry_if_interrupted(|| self.run_query(request.clone())).await
    }

    /// Makes one try at a query. Its first response has the columns and the freshness, and the others have the rows.
    async fn run_query<T: DeserializeOwned>(&self, request: QueryRequest) -> Result<Answer<T>> {
        let mut call = self.call(request, |request| async { self.tables().query(request).await }).await?;
        let first = call.message().await.map_err(explain)?.unwrap_or_default();
        let mut rows = Vec::new();
        while let Some(response) = call.message().await.map_err(explain)? {
            for row in response.rows.lines() {
                rows.push(decode::<T>(row)?);
            }
        }
        Ok(Answer::new(first.columns, rows, first.freshness))
    }

    /// Reads rows by key from an upsert table, which is a table that keeps only the latest row of each key.
    ///
    /// The answer has one entry for each of `keys`, in the same order. The entry is `None` if the key has no row. Rows
    /// are deserialized as in [`Client::sql`].
    ///
    /// A key is a record's key. If the table has a primary key, it is that column's value instead; or, for several
    /// columns, their values as a CSV row or a JSON object.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::TooStale`](crate::Reason::TooStale) if the table does not meet `bound` in time, and with
    /// [`Reason::InvalidArgument`](crate::Reason::InvalidArgument) if a row cannot be deserialized as a `T`.
    pub async fn lookup<T: DeserializeOwned>(
        &self,
        table: &str,
        keys: impl IntoIterator<Item = impl Into<Bytes>>,
        bound: Bound,
    ) -> Result<Answer<Option<T>>> {
        let keys = keys.into_iter().map(Into::into).collect();
        let request = LookupRequest { table: table.into(), keys, bound: Some(bound.0) };
        let found = self.call_idempotent(request, |request| async { self.tables().lookup(request).await }).await?;
        let mut rows = Vec::with_capacity(found.rows.len());
        for row in &found.rows {
            // The server sends an empty string for a key that has no row.
            let decoded = if row.is_empty() { None } else { Some(decode::<T>(row)?) };
            rows.push(decoded);
        }
        Ok(Answer::new(found.columns, rows, found.freshness))
    }
}
