//! Waits for a replica to be as fresh as a query asks, and says how fresh it is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{timeout, timeout_at};
use weirgate_api::{self as api, Error, Mark, Reason, text};
use weirgate_freshness::{Bound, Probe, RETRY_AFTER, Report, Shortfall};
use weirgate_log::Freshness;
use weirgate_table::Extent;

use super::replica::Replica;
use crate::catalog::TableDef;
use crate::clock::time_of_day;
use crate::{Core, Result, from_log};

const WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// However short the wait, the log gets this long to say where it ends. If that is only for the report, it gets less.
const PROBE_TIME: Duration = Duration::from_secs(1);
const REPORT_TIME: Duration = Duration::from_millis(100);

/// What one call asks of each table that it reads.
pub struct Wishes {
    asked_at: Instant,
    wait: Duration,
    /// `None` if none was given.
    staleness: Option<Option<Duration>>,
    max_lag: Option<u64>,
    after: Mark,
}

impl Wishes {
    pub fn new(bound: Option<api::Bound>) -> Result<Self> {
        let api::Bound { staleness, max_lag, after, wait_ms } = bound.unwrap_or_default();
        let wait = Some(wait_ms.map_or(WAIT, Duration::from_millis)).filter(|wait| *wait <= LONGEST_WAIT);
        Ok(Self {
            asked_at: Instant::now(),
            wait: wait.ok_or_else(|| Error::invalid("a query may wait for at most 1h"))?,
            staleness: (!staleness.is_empty()).then(|| text::parse_staleness(&staleness)).transpose()?,
            max_lag,
            after: after.parse()?,
        })
    }

    pub fn all_so_far(wait: Duration) -> Self {
        Self {
            asked_at: Instant::now(),
            wait,
            staleness: Some(Some(Duration::ZERO)),
            max_lag: None,
            after: Mark::default(),
        }
    }

    /// A mark that no table takes up would promise nothing, and is most likely a slip.
    pub fn check_mark(&self, defs: &[Arc<TableDef>]) -> Result<()> {
        match self.after.places().next() {
            Some((stream, ..))
                if !self.after.places().any(|(stream, ..)| defs.iter().any(|def| def.stream == stream)) =>
            {
                Err(Error::invalid(format!(
                    "the mark is of stream {}, which no table of this query reads",
                    text::cut(stream, 249)
                )))
            }
            _ => Ok(()),
        }
    }

    fn bound_of(&self, def: &TableDef) -> Result<Bound> {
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
        Ok(Bound { asked_at: self.asked_at, staleness, max_lag: self.max_lag, after })
    }

    /// Of the tables together. Each extent is no earlier than its report.
    pub fn describe<'a>(
        &self,
        core: &Core,
        tables: impl IntoIterator<Item = (&'a TableDef, Report, &'a Extent)>,
    ) -> api::Freshness {
        let mut freshness = api::Freshness { lag: Some(0), nodes: vec![core.me.name.clone()], ..Default::default() };
        let (mut mark, mut as_of) = (Mark::default(), Some(Instant::now()));
        for (def, report, extent) in tables {
            let read = (0..)
                .zip(&extent.positions)
                .filter_map(|(partition, position)| Some((partition, position.checked_sub(1)?)));
            read.for_each(|(partition, offset)| mark.add(&def.stream, def.stream_id(), partition, offset));
            as_of = as_of.min(report.complete_as_of);
            freshness.lag = freshness.lag.zip(report.lag).map(|(one, other)| one.max(other));
            freshness.newest_record = freshness.newest_record.max(extent.newest);
            freshness.uncommitted = freshness.uncommitted.max(report.uncommitted);
            freshness.missing = freshness.missing.max(extent.missing);
            freshness.tables.push(def.name.clone());
        }
        let millis = |time: Duration| time.as_micros().div_ceil(1000) as u64;
        api::Freshness {
            mark: mark.to_string(),
            staleness_ms: as_of.map(|time| millis(self.asked_at.saturating_duration_since(time))),
            complete_as_of: as_of.map(|time| time_of_day() - millis(time.elapsed()) as i64),
            ..freshness
        }
    }
}

impl Core {
    pub(super) async fn fresh_replica(
        self: &Arc<Self>,
        def: &TableDef,
        wishes: &Wishes,
    ) -> Result<(Arc<Replica>, Report)> {
        let (bound, deadline) = (wishes.bound_of(def)?, wishes.asked_at + wishes.wait);
        let too_stale = |cause: String| {
            let (name, waited) = (&def.name, text::duration(text::millis(wishes.wait)));
            let advice = "Allow more with --wait or --staleness; `weirgate lag` says more";
            Error::new(Reason::TooStale, format!("table {name} is not fresh enough after {waited}: {cause}. {advice}"))
        };
        // A producer's own offset is in the stream that has the name now.
        let is_bare = |(stream, id, ..): (&str, Option<&str>, u32, u64)| stream == def.stream && id.is_none();
        if wishes.after.places().any(is_bare)
            && self.log().fresh_stream(&def.stream).await.map_err(from_log)?.id != def.stream_id()
        {
            return Err(too_stale(format!("stream {} was deleted and made again", def.stream)));
        }
        loop {
            let loading = timeout_at(deadline.max(wishes.asked_at + PROBE_TIME).into(), self.replica(def));
            let replica = loading.await.map_err(|_| too_stale("it is still being loaded".into()))??;
            replica.damage.clone().map_or(Ok(()), Err)?;
            match replica.reach(&bound, deadline).await {
                _ if replica.ended.is_cancelled() => {}
                Ok(report) => return Ok((replica, report)),
                Err(shortfall) => return Err(too_stale(replica.explain(shortfall))),
            }
        }
    }
}

impl Replica {
    /// Gives up at the deadline, or when the replica ends.
    async fn reach(self: &Arc<Self>, bound: &Bound, deadline: Instant) -> Result<Report, Shortfall> {
        loop {
            let progress = self.progress.notified();
            if !self.proofs.lock().wants_probe(bound, Instant::now()) {
            } else if bound.needs_ends() {
                let _ = timeout_at(deadline.max(bound.asked_at + PROBE_TIME).into(), self.probe(bound)).await;
            } else if self.probing.try_lock().is_ok() {
                let (replica, bound) = (self.clone(), bound.clone());
                let _ = timeout(REPORT_TIME, tokio::spawn(async move { replica.probe(&bound).await })).await;
            }
            let positions = self.rows.positions();
            let verdict = self.proofs.lock().judge(bound, &positions);
            if verdict.is_ok() || Instant::now() >= deadline || self.ended.is_cancelled() {
                return verdict;
            }
            let _ = timeout_at(deadline.min(Instant::now() + RETRY_AFTER).into(), progress).await;
        }
    }

    async fn probe(&self, bound: &Bound) {
        let _one_at_a_time = self.probing.lock().await;
        if self.proofs.lock().wants_probe(bound, Instant::now()) {
            match self.ask_for_ends().await {
                Ok(probe) => self.proofs.lock().handle_probe(probe),
                Err(cause) => self.proofs.lock().handle_failure(Instant::now(), cause),
            }
        }
    }

    async fn ask_for_ends(&self) -> Result<Probe, String> {
        let (def, positions, noted_at) = (&self.loaded, self.rows.positions(), Instant::now());
        let seek = |cause: String| format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name);
        let stream = self.core.log().fresh_stream(&def.stream).await.map_err(|error| from_log(error).to_string())?;
        if stream.id != def.stream_id() {
            return Err(seek(format!("stream {} was deleted and made again", def.stream)));
        }
        self.core.catalog.see(&stream);
        let mut probe = Probe { noted_at, ends: Vec::new(), uncommitted: 0 };
        for (index, usage) in self
            .core
            .usages(&stream, (0..stream.layout.partitions).collect(), Freshness::Exact)
            .await
            .into_iter()
            .enumerate()
        {
            let usage = usage.map_err(|error| format!("partition {index} cannot be reached: {error}"))?;
            if positions.get(index).is_some_and(|position| *position > usage.bounds.end) {
                self.lanes.read().get(index).into_iter().for_each(|lane| lane.to_read.notify_one());
                return Err(seek(format!("partition {index} has gone back to offset {}", usage.bounds.end)));
            }
            probe.ends.push(usage.bounds.end);
            probe.uncommitted += usage.uncommitted;
        }
        Ok(probe)
    }

    fn explain(&self, shortfall: Shortfall) -> String {
        let (partition, position, wanted) = match shortfall {
            Shortfall::EndsUnknown(cause) => {
                return cause.unwrap_or_else(|| "the log has not said where its partitions end".into());
            }
            Shortfall::Behind { partition, position, wanted } => (partition, position, wanted),
        };
        let (lane, end) = (self.lanes.read().get(partition as usize).cloned(), self.proofs.lock().end_of(partition));
        let cause = match lane.map(|lane| self.condition(&lane).1) {
            None => "the table has not found that partition".into(),
            Some(_) if end.is_some_and(|end| end < wanted) => "the mark is past its end".into(),
            Some(reason) if reason.is_empty() => "it is catching up".into(),
            Some(reason) => reason,
        };
        format!("partition {partition} is {} behind, at {position} ({cause})", text::count(wanted - position, "offset"))
    }
}
