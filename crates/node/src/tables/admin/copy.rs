//! Makes a table that starts with the rows of another, and reads on from where they end.

use std::time::Duration;

use weirgate_api::{CreateTableRequest, Error, Reason, TableSettings};
use weirgate_formats::columns::{parse_columns, parse_stored_columns, write_columns};
use weirgate_log::StreamInfo;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{ReplicaCommand, TableSlice};
use weirgate_table::stop_evolving;

use super::Tables;
use crate::catalog::{EditError, TableDecoding, TableDef};
use crate::decoding;
use crate::error::Result;
use crate::tables::router::{SEAL_WAIT, command};

/// Fails unless a table that `request` asks for can start with the rows of `old`.
fn check_can_follow(old: &TableDef, request: &CreateTableRequest, stream: &StreamInfo) -> Result<()> {
    let name = &old.name;
    if *stream.name != *old.stream {
        return Err(Error::invalid(format!("table {name} reads stream {}; leave out --stream", old.stream)));
    }
    if stream.id != old.stream_id() {
        let message = format!("stream {} was deleted and made again since table {name} read it", old.stream);
        return Err(Error::new(Reason::StreamReplaced, message));
    }
    if !request.from.is_empty() {
        return Err(Error::invalid("with --from-table, a table reads on from where the other ends; leave out --from"));
    }
    let has_other_key = !request.primary_key.is_empty() && request.primary_key != old.primary_key;
    let has_other_version =
        !request.version_column.is_empty() && Some(&request.version_column) != old.version_column.as_ref();
    if old.is_upsert && (has_other_key || has_other_version) {
        return Err(Error::invalid(format!(
            "table {name} has kept only the latest row of each of its keys, so a table that starts with its rows has \
             the same key and version; leave out --primary-key and --version-column"
        )));
    }
    Ok(())
}

/// Returns the settings that a copy of `old` has unless it is given others. Whether it evolves depends on its columns.
pub(super) fn settings_to_inherit(old: &TableDef, is_upsert: bool) -> TableSettings {
    let max_age_ms = old.settings.max_age_ms.filter(|_| !is_upsert);
    TableSettings { max_age_ms, evolve: None, ..old.settings.clone() }
}

impl Tables {
    /// Completes the definition of a table that is to start with the rows of `old`. It is paused until it has them.
    pub(super) async fn define_copy(
        &self,
        def: &mut TableDef,
        old: &TableDef,
        request: &CreateTableRequest,
        stream: &StreamInfo,
    ) -> Result<()> {
        check_can_follow(old, request, stream)?;
        def.is_copy = true;
        def.paused = true;
        if old.is_upsert {
            def.is_upsert = true;
            def.primary_key = old.primary_key.clone();
            def.version_column = old.version_column.clone();
        }
        if request.null_markers.is_empty() {
            def.nulls = old.nulls.clone();
        }
        let mut decoding = old.decoding.clone().unwrap_or_else(TableDecoding::after_plain_json);
        let given = request.decoding.clone().unwrap_or_default();
        decoding::compile(&given)?;
        if decoding::envelope_of(&given)?.is_some() {
            decoding.chosen.envelope = given.envelope;
        }
        if !given.schema_files.is_empty() {
            decoding.chosen.schema_files = given.schema_files;
            decoding.chosen.message = given.message;
        }
        def.decoding = Some(decoding);

        let is_declared = !request.columns.trim().is_empty();
        let evolves = *def.settings.evolve.get_or_insert(old.settings.evolve() && !is_declared);
        let mut columns =
            if is_declared { parse_columns(&request.columns)? } else { parse_stored_columns(&old.columns)? };
        for column in &mut columns {
            // The old table may yet store rows that break what its columns guarantee now.
            column.change_all(&|column| column.guarantee = None);
            if !evolves {
                stop_evolving(column);
            }
        }
        def.columns = write_columns(&columns);
        self.check_definition(def)?;

        self.router.run_on_best(old, &command(Task::Seal, SEAL_WAIT)).await?;
        let segments = self.segments(old).await?;
        for (partition, start) in (0..).zip(&mut def.starts) {
            let first_segment = segments.get(segments.partition_point(|segment| segment.partition < partition));
            *start = match first_segment {
                Some(segment) if segment.partition == partition => segment.start,
                _ => old.starts.get(partition as usize).copied().unwrap_or(0),
            };
        }
        Ok(())
    }

    /// Gives a new table the rows of `old`, and lets it read on. If they cannot be copied, it deletes the new table.
    pub(super) async fn fill_copy(&self, def: &TableDef, old: &TableDef) -> Result<()> {
        let old_table = Some(TableSlice { table: old.name.clone(), id: old.id().0, ..TableSlice::default() });
        let copy = ReplicaCommand { old_table, ..command(Task::CopySegments, Duration::ZERO) };
        if let Err(error) = self.router.run_on_best(def, &copy).await {
            while let Ok(present) = self.catalog.table_with_id(&def.name, def.id())
                && let Err(EditError::Conflict) = self.remove(&present).await
            {}
            return Err(error);
        }
        self.router.send_to_all(def, &command(Task::Refresh, Duration::ZERO)).await;
        // A later record may leave out a value that one of the rejects has, so they are taken back first.
        let retaken = self.retake_rejects(def).await;
        self.amend(def, |def| def.paused = false).await?;
        retaken
    }
}
