//! Says in the log when a query was slow.

use std::time::{Duration, Instant};

use weirgate_api::text;

/// This is the part of the log that has slow queries.
pub const SLOW_QUERY_LOG: &str = "slow_query";
const SLOW: Duration = Duration::from_secs(5);
const SQL_BYTES_LOGGED: usize = 1000;

/// This times one query until it is dropped, however the query ends.
pub struct QueryTimer {
    began: Instant,
    sql: String,
    /// The names that the query reads, once it has been parsed.
    pub tables: Vec<String>,
}

impl QueryTimer {
    pub fn start(sql: &str) -> Self {
        Self { began: Instant::now(), sql: text::cut(sql, SQL_BYTES_LOGGED).into(), tables: Vec::new() }
    }
}

impl Drop for QueryTimer {
    fn drop(&mut self) {
        let took = self.began.elapsed();
        if took < SLOW {
            return;
        }
        let tables = self.tables.join(",");
        tracing::warn!(target: SLOW_QUERY_LOG, tables, took_ms = text::millis(took), "a query was slow");
        // Its literals may be private, so its text is logged only on request.
        tracing::debug!(target: SLOW_QUERY_LOG, sql = self.sql, "this is the text of the slow query");
    }
}
