//! Makes a table. `sample` finds what the user has not said of it, unless it starts as a `copy` of another.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{CreateTableRequest, Envelope, Error, OnLoss, Reason, Table, limits, text};
use weirgate_ids::Offset;
use weirgate_journal::FeatureLevel;
use weirgate_log::StreamInfo;
use weirgate_peers::replica_command::Task;

use super::Tables;
use super::copy::settings_to_inherit;
use super::sample::Findings;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, Nulls, TableDef, run_edit};
use crate::error::Result;
use crate::node_log::position::{self, ResolvedPosition};
use crate::tables::placement::Hosts;
use crate::tables::router::{SETTLE_WAIT, command};

const MAX_TABLES: usize = 1000;
const MAX_NULL_MARKERS: usize = 32;
const NULL_MARKER_BYTES: usize = 64;
const PARTITIONS_NAMED: usize = 4;

/// Describes the offsets before each of `starts`, which is a partition and an offset. Returns `None` if there are none.
fn offsets_before(starts: impl Iterator<Item = (u32, Offset)>) -> Option<String> {
    let starts = Vec::from_iter(starts.filter(|(_, start)| *start > 0));
    let describe = |(partition, start): &(u32, Offset)| format!("0 to {} of partition {partition}", start - 1);
    let mut ranges = Vec::from_iter(starts.iter().take(PARTITIONS_NAMED).map(describe));
    if let others @ 1.. = starts.len() - ranges.len() {
        ranges.push(format!("the first of {}", text::count(others as u64, "more partition")));
    }
    (!ranges.is_empty()).then(|| ranges.join(", "))
}

/// Says which offsets a new table cannot have, if it starts where its stream does and that has been truncated.
fn note_on_removed_offsets(stream: &StreamInfo, starts: &[ResolvedPosition]) -> Option<String> {
    let at_stream_start = starts.iter().filter(|start| start.offset == start.bounds.start);
    let offsets = offsets_before(at_stream_start.map(|start| (start.partition, start.offset)))?;
    Some(format!("the table lacks offsets {offsets}, which stream {} no longer has", stream.name))
}

/// Says which offsets a table was made without, for whatever reason.
pub(super) fn note_on_starts(def: &TableDef) -> Option<String> {
    offsets_before((0..).zip(def.starts.iter().copied()))
        .map(|offsets| format!("it was made without offsets {offsets}"))
}

/// Fails if a table has a key or a version that does not suit its kind.
fn check_kind(def: &TableDef) -> Result<()> {
    if !def.is_upsert && (!def.primary_key.is_empty() || def.version_column.is_some()) {
        return Err(Error::invalid("a primary key and a version column are for an upsert table; add --upsert"));
    }
    if def.envelope() == Envelope::Debezium && def.version_column.is_some() {
        return Err(Error::invalid("Debezium's changes come in the database's own order; leave out --version-column"));
    }
    Ok(())
}

impl Tables {
    pub async fn create(self: &Arc<Self>, caller: &Caller, mut request: CreateTableRequest) -> Result<Table> {
        if request.stream.is_empty() && !request.from_table.is_empty() {
            caller.check_operation(Operation::CreateTable)?;
            caller.check_table(&request.from_table)?;
            request.stream = self.catalog.table(&request.from_table)?.stream.clone();
        }
        caller.authorize(Operation::CreateTable, &request)?;
        let name = request.table.clone();
        let Findings { sampled, notes } = run_edit("create a table", self, |tables| tables.try_create(request)).await?;
        Ok(Table { sampled, notes, ..self.status(&name, SETTLE_WAIT).await? })
    }

    async fn try_create(self: Arc<Self>, request: CreateTableRequest) -> EditResult<Findings> {
        // Its stream must not be deleted meanwhile.
        let editing = self.catalog.editing.lock().await;
        self.check_new_name(&request.table)?;
        let old = if request.from_table.is_empty() { None } else { Some(self.catalog.table(&request.from_table)?) };
        let stream = self.log.fresh_stream(&request.stream).await?;
        position::check_start(&stream, &request.from, "table")?;
        let starts = self.log.resolve(&stream, None, &request.from).await?;
        let def = TableDef {
            name: request.table.clone(),
            stream: stream.name.to_string(),
            is_upsert: request.upsert,
            primary_key: request.primary_key.clone(),
            version_column: Some(request.version_column.clone()).filter(|name| !name.is_empty()),
            nulls: self.nulls_for_new_table(request.null_markers.clone())?,
            ..TableDef::default()
        };
        let mut def = def.starting_at(&stream, &starts);
        match &old {
            Some(old) => def.settings = settings_to_inherit(old, request.upsert),
            None => def.settings.set_on_loss(OnLoss::Stop),
        }
        def.apply_settings(request.settings.clone().unwrap_or_default())?;
        let mut findings = Findings::default();
        match &old {
            Some(old) => self.define_copy(&mut def, old, &request, &stream).await?,
            None => findings = self.define_by_sample(&mut def, &request, &stream, &starts).await?,
        }
        check_kind(&def)?;
        // The table may have turned out to be an upsert table, which cannot have every setting.
        def.apply_settings(def.settings.clone())?;
        self.check_definition(&def)?;
        self.claim_store(&def).await?;
        self.put(None, &def).await?;
        drop(editing);

        if let Some(old) = &old {
            self.fill_copy(&def, old).await?;
            findings.notes.extend(note_on_starts(&def));
            return Ok(findings);
        }
        findings.notes.extend(note_on_removed_offsets(&stream, &starts));
        if def.nulls.is_none() {
            let markers = def.null_markers().join(", ");
            findings.notes.push(format!(
                "not every node is upgraded, so this table takes {markers} for null even in text, reads only JSON, \
                 and does not evolve"
            ));
        }
        Ok(findings)
    }

    fn check_new_name(&self, name: &str) -> Result<()> {
        limits::check_table_name(name)?;
        if let Ok(other) = self.catalog.table(name) {
            let message =
                format!("table {0} already exists; change it with `weirgate table set {0}`, or delete it", other.name);
            return Err(Error::new(Reason::TableExists, message));
        }
        if self.catalog.tables_where(|_| true).len() >= MAX_TABLES {
            let message = format!("there are already {MAX_TABLES} tables; delete some");
            return Err(Error::new(Reason::LimitReached, message));
        }
        Ok(())
    }

    /// Checks the null markers of a new table. Returns `None` while a node of the cluster knows only the markers of
    /// feature level 1, since all nodes must read a cell alike.
    fn nulls_for_new_table(&self, markers: Vec<String>) -> Result<Option<Nulls>> {
        if markers.len() > MAX_NULL_MARKERS || markers.iter().any(|marker| marker.len() > NULL_MARKER_BYTES) {
            let message =
                format!("give --null at most {MAX_NULL_MARKERS} markers, of at most {NULL_MARKER_BYTES} bytes");
            return Err(Error::invalid(message));
        }
        if !markers.is_empty() {
            self.cluster.require_level(FeatureLevel::SECOND, "--null")?;
        }
        let markers = markers.iter().map(|marker| marker.trim().into()).collect();
        Ok((self.catalog.level() >= FeatureLevel::SECOND).then_some(Nulls { markers }))
    }

    /// Marks the store as this cluster's, unless that has been done. The node that has had a store longest does it, so
    /// that two nodes with different stores do not each claim their own.
    async fn claim_store(&self, def: &TableDef) -> Result<()> {
        self.cluster.wait_to_join().await;
        let hosts = Vec::from_iter(Hosts::of(&self.cluster, &self.catalog.roster()).ids());
        let mut failure = None;
        for node in hosts {
            match self.router.send_to(node, def, &[], &command(Task::ClaimStore, Duration::ZERO)).await {
                Err(error) if error.is_transient() => failure = Some(error),
                claimed => return claimed.map(drop),
            }
        }
        match failure {
            Some(error) => Err(error),
            None => Err(self.router.why_no_host().await),
        }
    }
}
