//! Aliases, and the choice of one of their tables for a whole query.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::{Alias, AliasTarget, Error, OffsetRange, Reason, Segment, SegmentState, limits, text};
use weirgate_freshness::{NodeId, greatest_lag_beside, least_lag};
use weirgate_peers::{ReadResult, ReplicaRead};

use super::routing::{Answered, Leanings};
use super::wishes::Wishes;
use crate::access::Caller;
use crate::catalog::TableDef;
use crate::{Core, Result};

const MAX_TARGETS: usize = 16;
/// How long one table gets to meet the bound, before the next is tried.
const TURN: Duration = Duration::from_millis(250);

/// Gives each target a percent.
fn share_out(targets: &mut [AliasTarget]) -> Result<()> {
    let given: u64 = targets.iter().map(|target| u64::from(target.percent())).sum();
    let mut open: Vec<_> = targets.iter_mut().filter(|target| target.percent.is_none()).collect();
    if given > 100 || given < 100 && open.is_empty() {
        return Err(Error::invalid(format!(
            "the percents add up to {given}; make that 100, or leave one out to give it the rest"
        )));
    }
    let (rest, count) = (100 - given as u32, open.len() as u32);
    (0..).zip(&mut open).for_each(|(at, target)| target.percent = Some(rest / count + u32::from(at < rest % count)));
    Ok(())
}

/// What could make a query of `one` fail on `other`, or mean something else there.
fn difference(one: &TableDef, other: &TableDef) -> Option<String> {
    let (name, other_name) = (&one.name, &other.name);
    if one.is_upsert && !other.is_upsert {
        return Some(format!("table {name} has the latest row of each key, and {other_name} has every row"));
    }
    let theirs = other.schema().ok()?.described();
    let column = one.schema().ok()?.described().into_iter().find(|column| !theirs.contains(column))?;
    Some(format!("table {name} has the column {} {}, and {other_name} has not", column.name, column.r#type))
}

/// Gives some offsets that another table has, from before a table began. Segments are by partition and offset.
fn first_lacked(def: &TableDef, segments: &[Segment], other_segments: &[Segment]) -> Option<OffsetRange> {
    let first_offset = |segments: &[Segment], partition| {
        let has_rows = |segment: &&Segment| segment.partition == partition && segment.state() != SegmentState::Skipped;
        segments.iter().find(has_rows).map(|segment| segment.start)
    };
    (0..).zip(&def.starts).find_map(|(partition, start)| {
        // A seek may have taken it further back.
        let began = first_offset(segments, partition).map_or(*start, |first| first.min(*start));
        let other_first = first_offset(other_segments, partition)?;
        (other_first < began).then_some(OffsetRange { partition, start: other_first, end: began })
    })
}

impl Core {
    pub(super) async fn set_alias(self: Arc<Self>, mut alias: Alias) -> Result<Alias> {
        limits::check_table_name(&alias.name)?;
        if !(1..=MAX_TARGETS).contains(&alias.targets.len()) {
            return Err(Error::invalid(format!("give an alias from 1 to {MAX_TARGETS} tables")));
        }
        let mut defs = Vec::<Arc<TableDef>>::new();
        for target in &mut alias.targets {
            let def = self.catalog.table(&target.table)?;
            if defs.iter().any(|earlier| earlier.id == def.id) {
                return Err(Error::invalid(format!("table {} is named twice; name it once", def.name)));
            }
            target.table.clone_from(&def.name);
            defs.push(def);
        }
        share_out(&mut alias.targets)?;
        alias.warning.clear();
        if !std::mem::take(&mut alias.force) {
            self.check_histories(&alias.name, &defs).await?;
        }
        self.catalog.put_alias(&alias).await?;
        self.spread_catalog().await;
        let warning = defs.iter().flat_map(|one| defs.iter().filter_map(|other| difference(one, other))).next();
        Ok(Alias { warning: warning.unwrap_or_default(), ..alias })
    }

    /// Fails if a table that is new to an alias began later in its stream than another that the name has, or had, stood for.
    async fn check_histories(self: &Arc<Self>, alias: &str, targets: &[Arc<TableDef>]) -> Result<()> {
        let former = match self.catalog.alias(alias) {
            Some(old) => old.targets.iter().map(|target| self.catalog.table(&target.table)).collect::<Result<_>>()?,
            None => Vec::from_iter(self.catalog.table(alias)),
        };
        let is_former = |def: &TableDef| former.iter().any(|old| old.id == def.id);
        for one in targets {
            let is_to_compare = |other: &&Arc<TableDef>| {
                other.stream_id() == one.stream_id()
                    && other.starts != one.starts
                    && !(is_former(one) && is_former(other))
            };
            for other in targets.iter().chain(&former).filter(is_to_compare) {
                if let Some(lacked) =
                    first_lacked(one, &self.segments_of(&one.name).await?, &self.segments_of(&other.name).await?)
                {
                    let message = format!(
                        "table {} lacks offsets {} to {} of partition {}, which table {} has, so answers would depend on which is read; add --force to set the alias anyway",
                        one.name,
                        lacked.start,
                        lacked.end - 1,
                        lacked.partition,
                        other.name
                    );
                    return Err(Error::new(Reason::HistoriesDiffer, message));
                }
            }
        }
        Ok(())
    }

    pub(super) async fn delete_alias(self: Arc<Self>, name: String) -> Result<()> {
        if self.catalog.alias(&name).is_none() {
            let message =
                format!("there is no alias named {}; `weirgate table alias` lists them", text::cut(&name, 120));
            return Err(Error::new(Reason::NoSuchTable, message));
        }
        self.catalog.put_alias(&Alias { name, ..Alias::default() }).await?;
        self.spread_catalog().await;
        Ok(())
    }

    /// The tables that a name in a query may stand for, in the order in which they are tried.
    pub(super) async fn choices(
        self: &Arc<Self>,
        name: &str,
        caller: &Caller,
        wishes: &Wishes,
    ) -> Result<Vec<Arc<TableDef>>> {
        caller.check_table(name)?;
        let Some(alias) = self.catalog.alias(name) else { return Ok(vec![self.catalog.table(name)?]) };
        let (mut choices, mut until) = (Vec::new(), 0);
        for target in &alias.targets {
            caller.check_table_of_alias(&alias.name, &target.table)?;
            let (def, share) = (self.catalog.table(&target.table)?, until..until + u64::from(target.percent()));
            let lag =
                least_lag(&self.sights_even_alone(&def).await, def.partitions()).filter(|lag| !def.paused || *lag == 0);
            until = share.end;
            choices.push((!share.contains(&(wishes.draw % 100)), std::cmp::Reverse(target.percent()), lag, def));
        }
        // A table of another stream could not honour the mark.
        if choices.iter().any(|(.., def)| wishes.marks(def)) {
            choices.retain(|(.., def)| wishes.marks(def));
        }
        // One that is still catching up gets no query, even with no bound, while another can answer.
        let least = choices.iter().filter_map(|(_, _, lag, _)| *lag).min().unwrap_or(0);
        let allowed = greatest_lag_beside(least, wishes.max_lag);
        choices
            .sort_by_key(|(is_undrawn, percent, lag, _)| (lag.is_none_or(|lag| lag > allowed), *is_undrawn, *percent));
        Ok(choices.into_iter().map(|(.., def)| def).collect())
    }

    /// To the first of `choices` that can meet the bound.
    pub(super) async fn route_to_one<T, F: Future<Output = Result<(ReadResult, T)>>>(
        &self,
        (choices, wishes): (&[Arc<TableDef>], &Wishes),
        leanings: Leanings<'_>,
        visit: &impl Fn(NodeId, ReplicaRead) -> F,
    ) -> Result<Answered<T>> {
        loop {
            let mut errors = Vec::new();
            for def in choices {
                let deadline =
                    if choices.len() == 1 { wishes.deadline } else { wishes.deadline.min(Instant::now() + TURN) };
                match self.route((def, wishes), deadline, leanings, visit).await {
                    Ok(answered) => return Ok(answered),
                    Err(error) => errors.push(error),
                }
            }
            if choices.len() == 1
                || Instant::now() >= wishes.deadline
                || errors.iter().all(|error| error.reason() != Reason::TooStale)
            {
                return Err(errors.swap_remove(0));
            }
            tokio::time::sleep(TURN / 10).await;
        }
    }
}

#[test]
fn targets_with_no_percent_share_the_rest() {
    let shared = |given: &[Option<u32>]| {
        let mut targets: Vec<_> =
            given.iter().map(|percent| AliasTarget { table: String::new(), percent: *percent }).collect();
        share_out(&mut targets).ok().map(|()| Vec::from_iter(targets.iter().map(AliasTarget::percent)))
    };
    assert_eq!([shared(&[None; 3]), shared(&[None, Some(10)])], [Some(vec![34, 33, 33]), Some(vec![90, 10])]);
    assert_eq!([shared(&[Some(99)]), shared(&[Some(u32::MAX), Some(101), None])], [None, None]);
}
