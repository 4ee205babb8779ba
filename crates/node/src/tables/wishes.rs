//! How fresh a call wants its answer, and how fresh that turned out to be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::{self as api, Error, Mark, Reason, text};
use weirgate_freshness::Bound;

use super::routing::Answered;
use crate::catalog::TableDef;
use crate::clock::time_of_day;
use crate::{Core, Result, from_log};

const WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What one call asks of each table that it reads.
pub struct Wishes {
    pub asked_at: Instant,
    pub wait: Duration,
    pub deadline: Instant,
    /// `None` if none was given.
    staleness: Option<Option<Duration>>,
    pub max_lag: Option<u64>,
    after: Mark,
    /// Chooses among an alias's tables, and among equal replicas.
    pub draw: u64,
}

impl Wishes {
    pub fn new(bound: Option<api::Bound>) -> Result<Self> {
        let api::Bound { staleness, max_lag, after, wait_ms } = bound.unwrap_or_default();
        let wait = Some(wait_ms.map_or(WAIT, Duration::from_millis)).filter(|wait| *wait <= LONGEST_WAIT);
        let (asked_at, wait) = (Instant::now(), wait.ok_or_else(|| Error::invalid("a query may wait for at most 1h"))?);
        Ok(Self {
            asked_at,
            wait,
            deadline: asked_at + wait,
            staleness: (!staleness.is_empty()).then(|| text::parse_staleness(&staleness)).transpose()?,
            max_lag,
            after: after.parse()?,
            draw: fastrand::u64(..),
        })
    }

    /// For a query that is begun again. Its bound stays as it was.
    pub fn wait_again(&mut self) {
        self.deadline = Instant::now() + self.wait;
    }

    pub fn marks(&self, def: &TableDef) -> bool {
        self.after.places().any(|(stream, ..)| def.stream == stream)
    }

    /// A mark that no table takes up would promise nothing, and is most likely a slip.
    pub fn check_mark<'a>(&self, mut defs: impl Iterator<Item = &'a Arc<TableDef>>) -> Result<()> {
        match self.after.places().next() {
            Some((stream, ..)) if !defs.any(|def| self.marks(def)) => {
                let stream = text::cut(stream, 249);
                Err(Error::invalid(format!("the mark is of stream {stream}, which no table of this query reads")))
            }
            _ => Ok(()),
        }
    }

    pub fn too_stale(&self, def: &TableDef, cause: &str) -> Error {
        let (name, waited) = (&def.name, text::duration(text::millis(self.wait)));
        let advice = match self.staleness == Some(None) && self.max_lag.is_none() {
            true => "Wait longer with --wait; `weirgate lag` says more",
            false => "Allow more with --wait or --staleness; `weirgate lag` says more",
        };
        Error::new(Reason::TooStale, format!("table {name} is not fresh enough after {waited}: {cause}. {advice}"))
    }

    pub async fn bound_of(&self, core: &Core, def: &TableDef) -> Result<Bound> {
        let staleness = match (self.staleness, self.max_lag, &def.settings.staleness) {
            (Some(given), ..) => given,
            (None, Some(_), _) => None,
            (None, None, Some(setting)) => text::parse_staleness(setting)?,
            (None, None, None) => Some(Duration::ZERO),
        };
        let place = |(_, id, partition, offset): (&str, Option<&str>, u32, u64)| match id {
            Some(id) if id != def.stream_id().to_string() => {
                let message = format!(
                    "the mark and table {} are of two streams that have had the name {}; use a newer mark, or `weirgate table seek`",
                    def.name, def.stream
                );
                Err(Error::new(Reason::StreamReplaced, message))
            }
            _ => Ok((partition, offset)),
        };
        let after =
            self.after.places().filter(|(stream, ..)| *stream == def.stream).map(place).collect::<Result<_>>()?;
        // A producer's own offset is in the stream that has the name now.
        let is_bare = |(stream, id, ..): (&str, Option<&str>, u32, u64)| stream == def.stream && id.is_none();
        if self.after.places().any(is_bare)
            && core.log().fresh_stream(&def.stream).await.map_err(from_log)?.id != def.stream_id()
        {
            return Err(self.too_stale(def, &format!("stream {} was deleted and made again", def.stream)));
        }
        Ok(Bound { asked_at: self.asked_at, staleness, max_lag: self.max_lag, after })
    }

    /// Of the tables together.
    pub fn describe<T>(&self, core: &Core, tables: &[Answered<T>]) -> api::Freshness {
        let mut freshness = api::Freshness { lag: Some(0), ..Default::default() };
        let (mut mark, mut as_of, mut nodes) = (Mark::default(), Some(Instant::now()), Vec::new());
        let mut is_complete = true;
        for Answered { def, proven, shares } in tables {
            let is_new = !freshness.tables.contains(&def.name);
            for (node, served, _) in shares {
                for place in served.positions.iter().filter(|place| place.offset > 0) {
                    mark.add(&def.stream, def.stream_id(), place.partition, place.offset - 1);
                }
                freshness.newest_record = freshness.newest_record.max(served.newest);
                nodes.extend((!nodes.contains(node)).then_some(*node));
                // A node of release 0.1.0 does not count rejects, so its share is not known to be complete.
                is_complete &= served.missing == 0 && served.rejected == Some(0);
                if is_new {
                    freshness.missing += served.missing;
                    freshness.rejected += served.rejected();
                }
            }
            as_of = as_of.min(proven.complete_as_of);
            freshness.lag = freshness.lag.zip(proven.lag).map(|(one, other)| one.max(other));
            freshness.uncommitted = freshness.uncommitted.max(proven.uncommitted);
            freshness.tables.extend(is_new.then(|| def.name.clone()));
        }
        nodes.extend(tables.is_empty().then_some(core.me.id));
        freshness.nodes = nodes.into_iter().map(|node| core.name_of(node)).collect();
        freshness.nodes.sort_unstable();
        let millis = |time: Duration| time.as_micros().div_ceil(1000) as u64;
        api::Freshness {
            mark: mark.to_string(),
            complete: Some(is_complete),
            staleness_ms: as_of.map(|time| millis(self.asked_at.saturating_duration_since(time))),
            complete_as_of: as_of.map(|time| time_of_day() - millis(time.elapsed()) as i64),
            ..freshness
        }
    }
}
