//! Chooses the table that a name in a query stands for. An alias can stand for several, and a query reads one of them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::Reason;
use weirgate_freshness::{greatest_lag_beside, least_lag};
use weirgate_ids::NodeId;
use weirgate_peers::{ReadResult, ReplicaRead};

use super::Queries;
use crate::access::Caller;
use crate::catalog::TableDef;
use crate::error::Result;
use crate::tables::consistency::ReadConsistency;
use crate::tables::router::{RoutingHints, TableRead};

/// One of an alias's tables gets this long to meet the bound, before the next is tried.
const TURN: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ALL_TURNS: Duration = Duration::from_millis(25);

/// This is one of an alias's tables.
struct Candidate {
    def: Arc<TableDef>,
    /// Its share of the alias's queries.
    percent: u32,
    /// Whether the call's random number fell in that share.
    is_drawn: bool,
    /// This is `None` if its lag is not known, or it is paused while it is behind.
    lag: Option<u64>,
}

impl Queries {
    /// Returns the tables that a name may stand for, in the order in which they are tried.
    pub(super) async fn candidates_for(
        &self,
        caller: &Caller,
        name: &str,
        consistency: &ReadConsistency,
    ) -> Result<Vec<Arc<TableDef>>> {
        caller.check_table(name)?;
        let Some(alias) = self.catalog.alias(name) else { return Ok(vec![self.catalog.table(name)?]) };
        let draw = (consistency.draw % 100) as u32;
        let mut candidates = Vec::new();
        let mut share_start = 0;
        for target in &alias.targets {
            caller.check_table_of_alias(&alias.name, &target.table)?;
            let def = self.catalog.table(&target.table)?;
            let percent = target.percent();
            let statuses = self.router.replicas.statuses_even_if_alone(&def).await;
            let lag = least_lag(&statuses, def.partitions()).filter(|lag| !def.paused || *lag == 0);
            candidates.push(Candidate {
                def,
                percent,
                is_drawn: (share_start..share_start + percent).contains(&draw),
                lag,
            });
            share_start += percent;
        }
        // A table of another stream could not honour the mark.
        if candidates.iter().any(|candidate| consistency.has_mark_for(&candidate.def)) {
            candidates.retain(|candidate| consistency.has_mark_for(&candidate.def));
        }
        // A table that is still catching up gets no query, even one with no bound, while another can answer.
        let least = candidates.iter().filter_map(|candidate| candidate.lag).min().unwrap_or(0);
        let allowed_lag = greatest_lag_beside(least, consistency.max_lag);
        candidates.sort_by_key(|candidate| {
            let keeps_up = candidate.lag.is_some_and(|lag| lag <= allowed_lag);
            Reverse((keeps_up, candidate.is_drawn, candidate.percent))
        });
        Ok(candidates.into_iter().map(|candidate| candidate.def).collect())
    }

    /// Reads the first of `candidates` that can meet the bound. If none can, it returns the first one's error.
    pub(super) async fn read_one_of<T, F: Future<Output = Result<(ReadResult, T)>>>(
        &self,
        candidates: &[Arc<TableDef>],
        consistency: &ReadConsistency,
        hints: RoutingHints<'_>,
        read_on: &impl Fn(NodeId, ReplicaRead) -> F,
    ) -> Result<TableRead<T>> {
        let has_choice = candidates.len() > 1;
        loop {
            let mut errors = Vec::new();
            for def in candidates {
                let deadline =
                    if has_choice { consistency.deadline.min(Instant::now() + TURN) } else { consistency.deadline };
                let read = match consistency.bound_for(def, &self.log).await {
                    Ok(bound) => self.router.read(def, bound, consistency, deadline, hints, read_on).await,
                    Err(error) => Err(error),
                };
                match read {
                    Ok(read) => return Ok(read),
                    Err(error) => errors.push(error),
                }
            }
            let may_catch_up = errors.iter().any(|error| error.reason() == Reason::TooStale);
            if !has_choice || !may_catch_up || Instant::now() >= consistency.deadline {
                return Err(errors.swap_remove(0));
            }
            tokio::time::sleep(PAUSE_AFTER_ALL_TURNS).await;
        }
    }
}
