//! Makes, changes and deletes tables. The catalog is written first, and replicas follow it.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{CreateTableRequest, Error, Reason, Table, UpdateTableRequest, limits};
use weirgate_log::{READ_BYTES, StreamInfo};
use weirgate_peers::Errand;
use weirgate_peers::errand::Task;
use weirgate_table::{Sample, Schema, blocking, parse_columns, write_columns};

use super::host::no_store;
use super::status::{SETTLE_WAIT, errand};
use crate::catalog::TableDef;
use crate::streams::position::{self, Place};
use crate::{Core, Result, from_log};

const MAX_TABLES: usize = 1000;
const COLUMNS_BYTES: usize = 400 << 10;
/// A sample is so many reads, spread over the partitions and over each one's offsets.
const SAMPLE_READS: usize = 32;
/// A seal waits this long to take in what was written before it.
const SEAL_WAIT: Duration = Duration::from_secs(10);

impl Core {
    pub(super) async fn create_table(self: Arc<Self>, request: CreateTableRequest) -> Result<Table> {
        let CreateTableRequest { table: name, stream, columns, from, upsert, primary_key, version_column, settings } =
            request;
        limits::check_table_name(&name)?;
        // Its stream must not be deleted meanwhile.
        let editing = self.catalog.editing.lock().await;
        if let Ok(other) = self.catalog.table(&name) {
            let message =
                format!("table {0} already exists; change it with `weirgate table set {0}`, or delete it", other.name);
            return Err(Error::new(Reason::TableExists, message));
        }
        if self.catalog.tables_where(|_| true).len() >= MAX_TABLES {
            return Err(Error::new(
                Reason::LimitReached,
                format!("there are already {MAX_TABLES} tables; delete some"),
            ));
        }
        if !upsert && (!primary_key.is_empty() || !version_column.is_empty()) {
            return Err(Error::invalid("a primary key and a version column are for an upsert table; add --upsert"));
        }
        let stream = self.fresh_stream(&stream).await?;
        position::check_first(&stream, &from, "table")?;
        let places = self.resolve(&stream, None, &from).await?;
        let (columns, sampled) = match columns.trim() {
            "" => self.sample(&stream, &places).await.map(|sample| (sample.columns(), sample.records))?,
            declared => (parse_columns(declared)?, 0),
        };
        if columns.is_empty() {
            let message = format!(
                "stream {} has no JSON objects to find columns in; write some first, or give --columns \"id BIGINT, name TEXT\"",
                stream.name
            );
            return Err(Error::invalid(message));
        }
        let mut def = TableDef {
            name,
            stream: stream.name.to_string(),
            columns: write_columns(&columns),
            is_upsert: upsert,
            primary_key,
            version_column: Some(version_column).filter(|name| !name.is_empty()),
            ..TableDef::default()
        }
        .begun_at(&stream, &places);
        def.set(settings.unwrap_or_default())?;
        check_columns(&def)?;
        self.claim_store(&def).await?;
        self.put_table(None, &def).await?;
        drop(editing);
        Ok(Table { sampled, ..self.table_status(&def.name, SETTLE_WAIT).await? })
    }

    /// Through the node that has had it longest, so that two with different stores do not each claim their own.
    async fn claim_store(self: &Arc<Self>, def: &TableDef) -> Result<()> {
        self.wait_to_join().await;
        let (roster, mut failure) = (self.catalog.roster.borrow().clone(), None);
        for (node, _) in self.hosts(&roster) {
            match self
                .errand_on(
                    node,
                    Errand { slice: self.slice(def, node, &[]), ..errand(Task::ClaimStore, Duration::ZERO) },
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
    async fn sample(&self, stream: &StreamInfo, places: &[Place]) -> Result<Sample> {
        let reads_nothing = places.iter().all(|place| place.offset >= place.bounds.end);
        let span = |place: &Place| {
            (place.partition, if reads_nothing { 0 } else { place.offset }.max(place.bounds.start), place.bounds.end)
        };
        let spans: Vec<_> = places.iter().map(span).filter(|(_, start, end)| start < end).take(SAMPLE_READS).collect();
        let (reads, mut sample) = ((SAMPLE_READS / spans.len().max(1)) as u64, Sample::default());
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

    pub(super) async fn put_table(&self, old: Option<&TableDef>, new: &TableDef) -> Result<()> {
        self.catalog.put_table(&new.name, old, Some(new)).await?;
        self.spread_catalog().await;
        Ok(())
    }

    pub(super) async fn update_table(self: Arc<Self>, request: UpdateTableRequest) -> Result<Table> {
        let old = self.catalog.table(&request.table)?;
        let mut def = TableDef::clone(&old);
        def.set(request.settings.unwrap_or_default())?;
        if !request.add_columns.trim().is_empty() {
            let columns = [parse_columns(&def.columns)?, parse_columns(&request.add_columns)?].concat();
            def.columns = write_columns(&Schema::new(columns, None)?.columns);
            check_columns(&def)?;
            // The new columns count from the end of what is stored when a replica first has them.
            self.run_on_best(&old, &errand(Task::Seal, SEAL_WAIT)).await?;
        }
        self.put_table(Some(&old), &def).await?;
        self.table_status(&def.name, SETTLE_WAIT).await
    }

    pub(super) async fn pause_table(self: Arc<Self>, name: String, paused: bool) -> Result<Table> {
        let old = self.catalog.table(&name)?;
        if paused {
            // Each replica reads what was written before, and so has proved itself complete as of now.
            self.errand_on_all(&old, &errand(Task::Status, SETTLE_WAIT)).await;
        }
        self.put_table(Some(&old), &TableDef { paused, ..TableDef::clone(&old) }).await?;
        if paused {
            // So all replicas stop at one offset, and a restart has the rows. If this fails, the status says so.
            let _ = self.run_on_best(&old, &errand(Task::Seal, Duration::ZERO)).await;
            for task in [Task::Seal, Task::Refresh] {
                self.errand_on_all(&old, &Errand { load_ms: 0, ..errand(task, Duration::ZERO) }).await;
            }
        }
        self.table_status(&name, if paused { Duration::ZERO } else { SETTLE_WAIT }).await
    }

    pub(super) async fn seal_table(self: Arc<Self>, name: String) -> Result<Table> {
        let def = self.catalog.table(&name)?;
        self.run_on_best(&def, &errand(Task::Seal, SEAL_WAIT)).await?;
        self.errand_on_all(&def, &Errand { load_ms: 0, ..errand(Task::Refresh, Duration::ZERO) }).await;
        self.table_status(&name, Duration::ZERO).await
    }

    pub(super) async fn delete_table(self: Arc<Self>, name: String) -> Result<()> {
        let def = self.catalog.table(&name)?;
        self.catalog.put_table(&name, Some(&def), None).await?;
        self.spread_catalog().await;
        self.remove_files(&def).await;
        Ok(())
    }
}

fn check_columns(def: &TableDef) -> Result<()> {
    if def.columns.len() > COLUMNS_BYTES {
        return Err(Error::new(
            Reason::TooLarge,
            "the columns' names are too long together; declare fewer with --columns",
        ));
    }
    def.schema().map(drop)
}

impl TableDef {
    /// A new table, with these settings.
    pub(super) fn begun_at(self, stream: &StreamInfo, places: &[Place]) -> Self {
        let (stream_id_bytes, starts) =
            (stream.id.0.to_be_bytes().into(), places.iter().map(|place| place.offset).collect());
        Self { id: fastrand::u64(..), stream_id_bytes, starts, ..self }
    }
}
