//! How fresh a query or a lookup wants its answer to be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::{self as api, Error, Mark, Reason, text};
use weirgate_freshness::Bound;

use crate::catalog::TableDef;
use crate::error::{Result, from_log};
use crate::node_log::NodeLog;

const DEFAULT_WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// No stream has a longer name, so an error quotes no more of a name that the caller gave.
const MAX_STREAM_NAME_BYTES: usize = 249;

/// This is what one call asks of each table that it reads.
pub struct ReadConsistency {
    pub asked_at: Instant,
    /// How long the call waits for a table to become fresh enough, and when that time is up.
    pub wait: Duration,
    pub deadline: Instant,
    staleness: Staleness,
    pub max_lag: Option<u64>,
    /// The writes that the answer must include.
    after: Mark,
    /// This random number chooses among an alias's tables, and among equal replicas.
    pub draw: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Staleness {
    NotGiven,
    Any,
    AtMost(Duration),
}

impl ReadConsistency {
    pub fn new(bound: Option<api::Bound>) -> Result<Self> {
        let api::Bound { staleness, max_lag, after, wait_ms } = bound.unwrap_or_default();
        let wait = wait_ms.map_or(DEFAULT_WAIT, Duration::from_millis);
        if wait > LONGEST_WAIT {
            return Err(Error::invalid("a query may wait for at most 1h"));
        }
        let staleness = if staleness.is_empty() {
            Staleness::NotGiven
        } else {
            text::parse_staleness(&staleness)?.map_or(Staleness::Any, Staleness::AtMost)
        };
        let asked_at = Instant::now();
        Ok(Self {
            asked_at,
            wait,
            deadline: asked_at + wait,
            staleness,
            max_lag,
            after: after.parse()?,
            draw: fastrand::u64(..),
        })
    }

    /// Restarts the wait, for a query that is begun again. Its bound stays as it was.
    pub fn wait_again(&mut self) {
        self.deadline = Instant::now() + self.wait;
    }

    /// Returns true if the call has a mark in the stream that this table reads.
    pub fn has_mark_for(&self, def: &TableDef) -> bool {
        self.after.places().any(|(stream, ..)| def.stream == stream)
    }

    /// Refuses a mark in a stream that none of these tables reads. It would promise nothing, and is most likely a
    /// mistake.
    pub fn check_mark<'a>(&self, mut defs: impl Iterator<Item = &'a Arc<TableDef>>) -> Result<()> {
        if let Some((stream, ..)) = self.after.places().next()
            && !defs.any(|def| self.has_mark_for(def))
        {
            let stream = text::cut(stream, MAX_STREAM_NAME_BYTES);
            return Err(Error::invalid(format!("the mark is of stream {stream}, which no table of this query reads")));
        }
        Ok(())
    }

    /// Makes the error for a table that has not met the bound in time.
    pub fn too_stale(&self, def: &TableDef, cause: &str) -> Error {
        let waited = text::duration(text::millis(self.wait));
        let advice = if self.staleness == Staleness::Any && self.max_lag.is_none() {
            "Wait longer with --wait; `weirgate lag` says more"
        } else {
            "Allow more with --wait or --staleness; `weirgate lag` says more"
        };
        Error::new(
            Reason::TooStale,
            format!("table {} is not fresh enough after {waited}: {cause}. {advice}", def.name),
        )
    }

    /// Returns the bound that one table must meet.
    pub async fn bound_for(&self, def: &TableDef, log: &NodeLog) -> Result<Bound> {
        let staleness = self.staleness_for(def)?;
        let mut after = Vec::new();
        let mut has_bare_offset = false;
        for (_, stream_id, partition, offset) in self.after.places().filter(|(stream, ..)| *stream == def.stream) {
            if stream_id.is_some_and(|id| id != def.stream_id().to_string()) {
                let message = format!(
                    "the mark and table {} are of two streams that have had the name {}; use a newer mark, or `weirgate table seek`",
                    def.name, def.stream
                );
                return Err(Error::new(Reason::StreamReplaced, message));
            }
            has_bare_offset |= stream_id.is_none();
            after.push((partition, offset));
        }
        // A Kafka producer's own offset comes with no stream id, and is in the stream that has the name now.
        if has_bare_offset && log.engine.fresh_stream(&def.stream).await.map_err(from_log)?.id != def.stream_id() {
            return Err(self.too_stale(def, &format!("stream {} was deleted and made again", def.stream)));
        }
        Ok(Bound { asked_at: self.asked_at, staleness, max_lag: self.max_lag, after: after.into_iter().collect() })
    }

    /// Returns the staleness that a table may have, or `None` if any will do.
    /// The table's own setting counts only for a call that gives no bound.
    fn staleness_for(&self, def: &TableDef) -> Result<Option<Duration>> {
        match self.staleness {
            Staleness::AtMost(staleness) => Ok(Some(staleness)),
            Staleness::Any => Ok(None),
            Staleness::NotGiven if self.max_lag.is_some() => Ok(None),
            Staleness::NotGiven => {
                def.settings.staleness.as_deref().map_or(Ok(Some(Duration::ZERO)), text::parse_staleness)
            }
        }
    }
}
