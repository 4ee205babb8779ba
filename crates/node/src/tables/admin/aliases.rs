//! Sets, lists and deletes aliases. An alias is a name for queries that stands for one or more tables.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use weirgate_api::{
    Alias, AliasTarget, DeleteAliasRequest, DeleteAliasResponse, Error, ListAliasesResponse, OffsetRange, Reason,
    Segment, SegmentState, limits, text,
};

use super::Tables;
use crate::access::{Caller, Operation, Scope};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::tasks;

const MAX_TARGETS: usize = 16;
/// An error quotes at most this much of a name that the caller gave.
const QUOTED_NAME_BYTES: usize = 120;

/// Fills in each target's percent. Those that have none share equally what the others leave.
fn share_out(targets: &mut [AliasTarget]) -> Result<()> {
    let given: u64 = targets.iter().map(|target| u64::from(target.percent())).sum();
    let mut open: Vec<_> = targets.iter_mut().filter(|target| target.percent.is_none()).collect();
    if given > 100 || (given < 100 && open.is_empty()) {
        return Err(Error::invalid(format!(
            "the percents add up to {given}; make that 100, or leave one out to give it the rest"
        )));
    }
    let rest = 100 - given as u32;
    let count = open.len() as u32;
    for (index, target) in (0..).zip(&mut open) {
        let gets_one_more = index < rest % count;
        let equal_share = rest / count;
        target.percent = Some(if gets_one_more { equal_share + 1 } else { equal_share });
    }
    Ok(())
}

/// Says what could make a query of `one` fail on `other`, or mean something else there.
fn difference(one: &TableDef, other: &TableDef) -> Option<String> {
    let (name, other_name) = (&one.name, &other.name);
    if one.is_upsert && !other.is_upsert {
        return Some(format!("table {name} has the latest row of each key, and {other_name} has every row"));
    }
    let theirs = other.schema().ok()?.described();
    let column = one.schema().ok()?.described().into_iter().find(|column| !theirs.contains(column))?;
    Some(format!("table {name} has the column {} {}, and {other_name} has not", column.name, column.r#type))
}

/// Returns the first range of offsets that `other_segments` have from before the table `def` began. `segments` are that
/// table's own. Both lists are in order of partition and offset.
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

impl Tables {
    pub fn list_aliases(&self, caller: &Caller) -> Result<ListAliasesResponse> {
        caller.check_operation(Operation::ListAliases)?;
        let mut aliases = self.catalog.aliases();
        aliases.retain(|alias| alias.check_names(caller).is_ok());
        Ok(ListAliasesResponse { aliases })
    }

    /// Fails unless `caller` has a right on every table that the alias stands for now.
    fn check_present_targets(&self, caller: &Caller, name: &str) -> Result<()> {
        let Some(alias) = self.catalog.alias(name) else { return Ok(()) };
        alias.targets.iter().try_for_each(|target| caller.check_table_of_alias(&alias.name, &target.table))
    }

    pub async fn set_alias(self: &Arc<Self>, caller: &Caller, mut alias: Alias) -> Result<Alias> {
        caller.authorize(Operation::SetAlias, &alias)?;
        self.check_present_targets(caller, &alias.name)?;
        limits::check_table_name(&alias.name)?;
        let defs = self.find_targets(&mut alias.targets)?;
        share_out(&mut alias.targets)?;
        if !alias.force {
            self.check_histories(&alias.name, &defs).await?;
        }
        let alias = Alias { force: false, warning: String::new(), ..alias };
        self.put_alias(alias.clone()).await?;
        let warning = defs.iter().find_map(|one| defs.iter().find_map(|other| difference(one, other)));
        Ok(Alias { warning: warning.unwrap_or_default(), ..alias })
    }

    /// Finds each target's table, and spells its name as the table does.
    fn find_targets(&self, targets: &mut [AliasTarget]) -> Result<Vec<Arc<TableDef>>> {
        if !(1..=MAX_TARGETS).contains(&targets.len()) {
            return Err(Error::invalid(format!("give an alias from 1 to {MAX_TARGETS} tables")));
        }
        let mut defs = Vec::<Arc<TableDef>>::new();
        for target in targets {
            let def = self.catalog.table(&target.table)?;
            if defs.iter().any(|earlier| earlier.id() == def.id()) {
                return Err(Error::invalid(format!("table {} is named twice; name it once", def.name)));
            }
            target.table.clone_from(&def.name);
            defs.push(def);
        }
        Ok(defs)
    }

    /// Fails if a table that is new to an alias began later in its stream than another that the name has, or had, stood
    /// for.
    async fn check_histories(&self, alias: &str, targets: &[Arc<TableDef>]) -> Result<()> {
        let former = match self.catalog.alias(alias) {
            Some(old) => old.targets.iter().map(|target| self.catalog.table(&target.table)).collect::<Result<_>>()?,
            None => Vec::from_iter(self.catalog.table(alias)),
        };
        let is_former = |def: &TableDef| former.iter().any(|old| old.id() == def.id());
        let mut segments = HashMap::default();
        for one in targets {
            for other in targets.iter().chain(&former) {
                let may_differ = other.stream_id() == one.stream_id() && other.starts != one.starts;
                if !may_differ || (is_former(one) && is_former(other)) {
                    continue;
                }
                for def in [one, other] {
                    if let Entry::Vacant(entry) = segments.entry(def.id()) {
                        entry.insert(self.segments(def).await?);
                    }
                }
                if let Some(lacked) = first_lacked(one, &segments[&one.id()], &segments[&other.id()]) {
                    return Err(histories_differ(one, other, lacked));
                }
            }
        }
        Ok(())
    }

    pub async fn delete_alias(
        self: &Arc<Self>,
        caller: &Caller,
        request: DeleteAliasRequest,
    ) -> Result<DeleteAliasResponse> {
        caller.authorize(Operation::DeleteAlias, &request)?;
        let name = request.name;
        self.check_present_targets(caller, &name)?;
        if self.catalog.alias(&name).is_none() {
            let message = format!(
                "there is no alias named {}; `weirgate table alias` lists them",
                text::cut(&name, QUOTED_NAME_BYTES)
            );
            return Err(Error::new(Reason::NoSuchTable, message));
        }
        self.put_alias(Alias { name, ..Alias::default() }).await?;
        Ok(DeleteAliasResponse {})
    }

    async fn put_alias(self: &Arc<Self>, alias: Alias) -> Result<()> {
        let tables = self.clone();
        let put = async move {
            tables.catalog.put_alias(&alias).await?;
            tables.cluster.announce_catalog_change().await;
            Ok(())
        };
        tasks::spawn_for_call("change an alias", put).await?
    }
}

fn histories_differ(one: &TableDef, other: &TableDef, OffsetRange { partition, start, end }: OffsetRange) -> Error {
    let last = end - 1;
    let message = format!(
        "table {} lacks offsets {start} to {last} of partition {partition}, which table {} has, so answers would depend on \
         which is read; add --force to set the alias anyway",
        one.name, other.name
    );
    Error::new(Reason::HistoriesDiffer, message)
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
