//! Makes a table, and finds its columns in a sample of its stream if none are declared.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{CreateTableRequest, Error, OnLoss, Reason, Table, limits, text};
use weirgate_ids::Offset;
use weirgate_journal::FeatureLevel;
use weirgate_log::{PartitionId, READ_BYTES, StreamInfo};
use weirgate_peers::replica_command::Task;
use weirgate_table::{Inferred, NullMarkers, Sample, blocking, parse_columns, write_columns};

use super::Tables;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, Nulls, TableDef, run_edit};
use crate::error::{Result, from_log};
use crate::node_log::position::{self, ResolvedPosition};
use crate::tables::placement::Hosts;
use crate::tables::router::{SETTLE_WAIT, command};

const MAX_TABLES: usize = 1000;
const MAX_NULL_MARKERS: usize = 32;
const NULL_MARKER_BYTES: usize = 64;
/// A sample is so many reads, spread over the partitions and over each one's offsets.
const SAMPLE_READS: usize = 32;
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

/// This is what the making of a table has found out, which its response tells the user.
#[derive(Default)]
struct Findings {
    /// How many records its columns were found in.
    sampled: u64,
    notes: Vec<String>,
}

impl Tables {
    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateTableRequest) -> Result<Table> {
        caller.authorize(Operation::CreateTable, &request)?;
        let name = request.table.clone();
        let Findings { sampled, notes } = run_edit("create a table", self, |tables| tables.try_create(request)).await?;
        Ok(Table { sampled, notes, ..self.status(&name, SETTLE_WAIT).await? })
    }

    async fn try_create(self: Arc<Self>, request: CreateTableRequest) -> EditResult<Findings> {
        // Its stream must not be deleted meanwhile.
        let _editing = self.catalog.editing.lock().await;
        self.check_new_name(&request.table)?;
        if !request.upsert && (!request.primary_key.is_empty() || !request.version_column.is_empty()) {
            let message = "a primary key and a version column are for an upsert table; add --upsert";
            return Err(Error::invalid(message).into());
        }
        let stream = self.log.fresh_stream(&request.stream).await?;
        position::check_start(&stream, &request.from, "table")?;
        let starts = self.log.resolve(&stream, None, &request.from).await?;
        let def = TableDef {
            name: request.table,
            stream: stream.name.to_string(),
            is_upsert: request.upsert,
            primary_key: request.primary_key,
            version_column: Some(request.version_column).filter(|name| !name.is_empty()),
            nulls: self.nulls_for_new_table(request.null_markers)?,
            ..TableDef::default()
        };
        let mut def = def.starting_at(&stream, &starts);
        def.settings.set_on_loss(OnLoss::Stop);
        def.apply_settings(request.settings.unwrap_or_default())?;
        let mut findings = self.choose_columns(&mut def, request.columns.trim(), &stream, &starts).await?;
        self.check_definition(&def)?;
        self.claim_store(&def).await?;
        self.put(None, &def).await?;

        findings.notes.extend(note_on_removed_offsets(&stream, &starts));
        if def.nulls.is_none() {
            let markers = def.null_markers().join(", ");
            findings
                .notes
                .push(format!("not every node is upgraded, so this table takes {markers} for null even in text"));
        }
        Ok(findings)
    }

    /// Sets a table's columns to those that are `declared`, or if there are none, to those that a sample of its stream
    /// has.
    async fn choose_columns(
        &self,
        def: &mut TableDef,
        declared: &str,
        stream: &StreamInfo,
        starts: &[ResolvedPosition],
    ) -> Result<Findings> {
        let (columns, findings) = if declared.is_empty() {
            let sample = self.sample(stream, starts, def.nulls()).await?;
            let Inferred { columns, notes } = sample.infer();
            (columns, Findings { sampled: sample.records, notes })
        } else {
            (parse_columns(declared)?, Findings::default())
        };
        if columns.is_empty() {
            return Err(Error::invalid(format!(
                "stream {} has no JSON objects to find columns in; write some first, or give --columns \"id BIGINT, name TEXT\"",
                stream.name
            )));
        }
        def.columns = write_columns(&columns);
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

    /// Samples what the table will read. If that is nothing yet, it samples all of the stream.
    async fn sample(&self, stream: &StreamInfo, starts: &[ResolvedPosition], nulls: NullMarkers) -> Result<Sample> {
        let reads_nothing = starts.iter().all(|start| start.offset >= start.bounds.end);
        let mut spans = Vec::new();
        for ResolvedPosition { partition, offset, bounds, .. } in starts {
            let first = if reads_nothing { bounds.start } else { bounds.start.max(*offset) };
            if first < bounds.end && spans.len() < SAMPLE_READS {
                spans.push((stream.partition(*partition), first..bounds.end));
            }
        }
        let reads_in_each = (SAMPLE_READS / spans.len().max(1)) as u64;
        let mut sample = Sample::new(nulls);
        for (partition, offsets) in spans {
            sample = self.sample_partition(sample, &partition, offsets, reads_in_each).await?;
        }
        Ok(sample)
    }

    /// Adds to `sample` the records of so many reads, spread evenly over `offsets`.
    async fn sample_partition(
        &self,
        mut sample: Sample,
        partition: &PartitionId,
        offsets: Range<Offset>,
        reads: u64,
    ) -> Result<Sample> {
        let step = (offsets.end - offsets.start) / reads;
        let mut next = offsets.start;
        for read in 0..reads {
            let from = next.max(offsets.start + step * read);
            let fetch = match self.log.engine.read(partition, from.min(offsets.end), READ_BYTES).await {
                Err(weirgate_log::Error::Trimmed { .. }) => continue,
                fetch => fetch.map_err(from_log)?,
            };
            next = fetch.next;
            let add = move || {
                for record in fetch.records(from) {
                    sample.add(record);
                }
                Ok(sample)
            };
            sample = blocking(add).await?;
            if next >= offsets.end {
                break;
            }
        }
        Ok(sample)
    }
}
