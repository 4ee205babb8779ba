//! Makes a table, and finds its columns in a sample of its stream if none are declared.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{CreateTableRequest, Error, OnLoss, Reason, Table, limits, text};
use weirgate_journal::FeatureLevel;
use weirgate_log::{READ_BYTES, StreamInfo};
use weirgate_peers::ReplicaCommand;
use weirgate_peers::replica_command::Task;
use weirgate_table::{Inferred, NullMarkers, Sample, blocking, parse_columns, write_columns};

use super::host::no_store;
use super::status::{SETTLE_WAIT, errand};
use crate::catalog::{Nulls, TableDef};
use crate::streams::position::{self, Place};
use crate::{Core, Result, from_log};

const MAX_TABLES: usize = 1000;
const MAX_NULL_MARKERS: usize = 32;
const NULL_MARKER_BYTES: usize = 64;
/// A sample is so many reads, spread over the partitions and over each one's offsets.
const SAMPLE_READS: usize = 32;
const PARTITIONS_NAMED: usize = 4;

/// Names the offsets before each of these starts, which come with their partitions.
fn offsets_before(starts: impl Iterator<Item = (u32, u64)>) -> Option<String> {
    let starts = Vec::from_iter(starts.filter(|(_, start)| *start > 0));
    let describe = |(partition, start): &(u32, u64)| format!("0 to {} of partition {partition}", start - 1);
    let mut ranges = Vec::from_iter(starts.iter().take(PARTITIONS_NAMED).map(describe));
    if let others @ 1.. = starts.len() - ranges.len() {
        ranges.push(format!("the first of {}", text::count(others as u64, "more partition")));
    }
    (!ranges.is_empty()).then(|| ranges.join(", "))
}

/// Says which offsets a new table cannot have, if it starts where its stream does and that has been truncated.
fn note_on_removed_offsets(stream: &StreamInfo, places: &[Place]) -> Option<String> {
    let truncated = places.iter().filter(|place| place.offset == place.bounds.start);
    let offsets = offsets_before(truncated.map(|place| (place.partition, place.offset)))?;
    Some(format!("the table lacks offsets {offsets}, which stream {} no longer has", stream.name))
}

/// Says which offsets a table was made without, for whatever reason.
pub(super) fn note_on_starts(def: &TableDef) -> Option<String> {
    offsets_before((0..).zip(def.starts.iter().copied()))
        .map(|offsets| format!("it was made without offsets {offsets}"))
}

impl Core {
    pub(super) async fn create_table(self: Arc<Self>, request: CreateTableRequest) -> Result<Table> {
        let CreateTableRequest { table: name, stream, columns, from, upsert, primary_key, version_column, .. } =
            request;
        // Its stream must not be deleted meanwhile.
        let editing = self.catalog.editing.lock().await;
        self.check_new_name(&name)?;
        if !upsert && (!primary_key.is_empty() || !version_column.is_empty()) {
            return Err(Error::invalid("a primary key and a version column are for an upsert table; add --upsert"));
        }
        let stream = self.fresh_stream(&stream).await?;
        position::check_first(&stream, &from, "table")?;
        let places = self.resolve(&stream, None, &from).await?;
        let mut def = TableDef {
            name,
            stream: stream.name.to_string(),
            is_upsert: upsert,
            primary_key,
            version_column: Some(version_column).filter(|name| !name.is_empty()),
            nulls: self.nulls_for_new_table(request.null_markers)?,
            ..TableDef::default()
        }
        .begun_at(&stream, &places);
        def.settings.set_on_loss(OnLoss::Stop);
        def.set(request.settings.unwrap_or_default())?;
        let (Inferred { columns, mut notes }, sampled) = match columns.trim() {
            "" => self.sample(&stream, &places, def.nulls()).await.map(|sample| (sample.infer(), sample.records))?,
            declared => (Inferred { columns: parse_columns(declared)?, notes: Vec::new() }, 0),
        };
        if columns.is_empty() {
            let message = format!(
                "stream {} has no JSON objects to find columns in; write some first, or give --columns \"id BIGINT, name TEXT\"",
                stream.name
            );
            return Err(Error::invalid(message));
        }
        def.columns = write_columns(&columns);
        self.check_def(&def)?;
        self.claim_store(&def).await?;
        self.put_table(None, &def).await?;
        drop(editing);
        notes.extend(note_on_removed_offsets(&stream, &places));
        if def.nulls.is_none() {
            let markers = def.null_markers().join(", ");
            notes.push(format!("not every node is upgraded, so this table takes {markers} for null even in text"));
        }
        Ok(Table { sampled, notes, ..self.table_status(&def.name, SETTLE_WAIT).await? })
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

    /// Gives `None` while a node of the cluster knows only the markers of feature level 1, since all must read a cell alike.
    fn nulls_for_new_table(&self, markers: Vec<String>) -> Result<Option<Nulls>> {
        if markers.len() > MAX_NULL_MARKERS || markers.iter().any(|marker| marker.len() > NULL_MARKER_BYTES) {
            let message =
                format!("give --null at most {MAX_NULL_MARKERS} markers, of at most {NULL_MARKER_BYTES} bytes");
            return Err(Error::invalid(message));
        }
        if !markers.is_empty() {
            self.require_level(FeatureLevel::SECOND, "--null")?;
        }
        let markers = markers.iter().map(|marker| marker.trim().into()).collect();
        Ok((self.catalog.level() >= FeatureLevel::SECOND).then_some(Nulls { markers }))
    }

    /// Through the node that has had it longest, so that two with different stores do not each claim their own.
    async fn claim_store(self: &Arc<Self>, def: &TableDef) -> Result<()> {
        self.wait_to_join().await;
        let (roster, mut failure) = (self.catalog.roster.borrow().clone(), None);
        for (node, _) in self.hosts(&roster) {
            match self
                .errand_on(
                    node,
                    ReplicaCommand { slice: self.slice(def, node, &[]), ..errand(Task::ClaimStore, Duration::ZERO) },
                )
                .await
            {
                Err(error) if error.is_transient() => failure = Some(error),
                claimed => return claimed.map(drop),
            }
        }
        Err(failure.or(self.check_store().await.err()).unwrap_or_else(no_store))
    }

    /// Of what the table will read; or, if that is nothing yet, of all the stream.
    async fn sample(&self, stream: &StreamInfo, places: &[Place], nulls: NullMarkers) -> Result<Sample> {
        let reads_nothing = places.iter().all(|place| place.offset >= place.bounds.end);
        let span = |place: &Place| {
            (place.partition, if reads_nothing { 0 } else { place.offset }.max(place.bounds.start), place.bounds.end)
        };
        let spans: Vec<_> = places.iter().map(span).filter(|(_, start, end)| start < end).take(SAMPLE_READS).collect();
        let (reads, mut sample) = ((SAMPLE_READS / spans.len().max(1)) as u64, Sample::new(nulls));
        for (partition, start, end) in spans {
            let mut next = start;
            for read in 0..reads {
                let from = next.max(start + (end - start) / reads * read);
                let fetch = match self.log().read(&stream.partition(partition), from.min(end), READ_BYTES).await {
                    Err(weirgate_log::Error::Trimmed { .. }) => continue,
                    fetch => fetch.map_err(from_log)?,
                };
                next = fetch.next;
                let add = move || {
                    fetch.records(from).for_each(|record| sample.add(record));
                    Ok(sample)
                };
                sample = blocking(add).await?;
                if next >= end {
                    break;
                }
            }
        }
        Ok(sample)
    }
}

impl TableDef {
    /// A new table, with these settings.
    pub(super) fn begun_at(self, stream: &StreamInfo, places: &[Place]) -> Self {
        let (stream_id_bytes, starts) =
            (stream.id.0.to_be_bytes().into(), places.iter().map(|place| place.offset).collect());
        Self { id: fastrand::u64(..), stream_id_bytes, starts, ..self }
    }
}
