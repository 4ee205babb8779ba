//! Changes a table's settings and columns, and takes back the rejects that then fit.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use weirgate_api::{Error, OnReject, Reason, Table, UpdateTableRequest};
use weirgate_formats::columns::{Column, Type, parse_stored_columns};
use weirgate_journal::FeatureLevel;
use weirgate_peers::ReplicaCommand;
use weirgate_peers::replica_command::Task;
use weirgate_table::{Certainty, add_columns, alter_columns, stop_evolving};

use super::Tables;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, TableDecoding, TableDef, run_edit};
use crate::error::Result;
use crate::tables::router::{SEAL_WAIT, SETTLE_WAIT, command};
use crate::tasks;

/// A definition must fit one commit of the catalog, even once it also has its first columns.
const MAX_DEFINITION_BYTES: usize = 900 << 10;
/// Taking rejects back is given up after so many passes in a row that were interrupted before they rewrote anything.
const MAX_FRUITLESS_PASSES: usize = 100;

/// Returns true if a node at feature level 1 does not know this column's type.
fn has_new_type(column: &Column) -> bool {
    let mut kind = &column.kind;
    while let Type::List(item) = kind {
        kind = item;
    }
    matches!(kind, Type::Null | Type::Bytes | Type::Uuid | Type::Time(_) | Type::Map(_))
}

/// Returns a table as a request would have it, and whether its stored rows are certain to fit that.
fn updated(old: &TableDef, request: UpdateTableRequest) -> Result<(TableDef, Certainty)> {
    let mut new = old.clone();
    new.apply_settings(request.settings.unwrap_or_default())?;
    let evolves = new.settings.evolve();
    let mut columns = parse_stored_columns(&new.columns)?;
    if !request.add_columns.trim().is_empty() {
        add_columns(&mut columns, &request.add_columns, evolves)?;
    }
    let mut certainty = Certainty::Certain;
    if !request.alter_columns.trim().is_empty() {
        let unaltered = columns.clone();
        certainty = alter_columns(&mut columns, &request.alter_columns)?;
        // Some files may have older types than those by which the change was judged.
        if old.first_columns.is_some() && columns != unaltered {
            certainty = Certainty::NeedsCheck;
        }
    }
    if evolves != old.settings.evolve() {
        new.column_changes += 1;
        new.decoding.get_or_insert_with(TableDecoding::after_plain_json);
    }
    if !evolves {
        for column in &mut columns {
            stop_evolving(column);
        }
    }
    if columns != parse_stored_columns(&old.columns)? {
        new.change_columns(&columns)?;
    }
    Ok((new, certainty))
}

impl Tables {
    /// Fails if a table's columns are wrong, or it needs something that an earlier node of the cluster does not know.
    pub(super) fn check_definition(&self, def: &TableDef) -> Result<()> {
        let columns = def.schema()?.columns;
        if def.encoded_len() > MAX_DEFINITION_BYTES {
            let message = "the table's columns and schema are too long together; declare fewer with --columns";
            return Err(Error::new(Reason::TooLarge, message));
        }
        let any_column = |test: &dyn Fn(&Column) -> bool| columns.iter().any(|column| column.contains(&test));
        let needs_of_level_2 = [
            (any_column(&|column| column.format.is_some()), "a column with a FORMAT"),
            (any_column(&has_new_type), "a column of BYTES, UUID, TIME or MAP"),
            (def.settings.on_reject() == OnReject::Stop, "--on-reject stop"),
            (def.settings.evolve(), "--evolve"),
            (def.column_changes > 0, "a change of a column"),
            (def.is_copy, "--from-table"),
        ];
        match needs_of_level_2.iter().find(|(is_needed, _)| *is_needed) {
            Some((_, what)) => self.cluster.require_level(FeatureLevel::SECOND, what),
            None => Ok(()),
        }
    }

    pub async fn update(self: &Arc<Self>, caller: &Caller, request: UpdateTableRequest) -> Result<Table> {
        caller.authorize(Operation::UpdateTable, &request)?;
        let starts_evolving = request.settings.as_ref().is_some_and(|settings| settings.evolve());
        let retakes = request.retry_rejects || starts_evolving || !request.alter_columns.trim().is_empty();
        if retakes || !request.add_columns.is_empty() {
            self.check_stream_of(caller, &request.table)?;
        }
        if retakes {
            self.cluster.require_level(FeatureLevel::SECOND, "changing a column or taking rejects back")?;
        }
        let name = request.table.clone();
        let tables = self.clone();
        let update = async move {
            let name = request.table.clone();
            run_edit("update a table", &tables, |tables| tables.try_update(request)).await?;
            if retakes {
                let def = tables.catalog.table(&name)?;
                tables.retake_rejects(&def).await?;
            }
            Ok(())
        };
        tasks::spawn_for_call("update a table and its rejects", update).await.flatten()?;
        self.status(&name, SETTLE_WAIT).await
    }

    async fn try_update(self: Arc<Self>, request: UpdateTableRequest) -> EditResult<()> {
        let old = self.catalog.table(&request.table)?;
        let (new, certainty) = updated(&old, request)?;
        self.check_definition(&new)?;
        // A replica with other columns reads on from the end of what is stored. So all is stored first.
        if !new.has_columns_of(&old) {
            self.router.run_on_best(&old, &command(Task::Seal, SEAL_WAIT)).await?;
        }
        match certainty {
            Certainty::Certain => self.put(Some(&old), &new).await,
            Certainty::NeedsCheck => self.put_if_rows_fit(&old, new).await,
        }
    }

    /// Commits `new` if every stored row fits its columns. The table is paused while they are checked.
    async fn put_if_rows_fit(&self, old: &TableDef, mut new: TableDef) -> EditResult<()> {
        // With a new version of the columns, a replica that has not heard of the pause can store nothing more.
        let paused = TableDef { paused: true, column_changes: old.column_changes + 1, ..old.clone() };
        self.put(Some(old), &paused).await?;
        new.column_changes += 1;
        let check = ReplicaCommand { columns: new.columns.clone(), ..command(Task::CheckColumns, Duration::ZERO) };
        let result = match self.router.run_on_best(&paused, &check).await {
            Ok(_) => self.put(Some(&paused), &new).await,
            Err(error) => Err(error.into()),
        };
        if result.is_err() {
            self.amend(old, |def| def.paused = old.paused).await?;
        }
        result
    }

    /// Makes rows of all the table's rejects that fit now. It passes over them until nothing changes, since one
    /// partition's new row may be what a reject of another lacked.
    pub(super) async fn retake_rejects(&self, def: &TableDef) -> Result<()> {
        let mut fruitless_passes = 0;
        while fruitless_passes < MAX_FRUITLESS_PASSES {
            let statuses = self.router.run_on_best(def, &command(Task::Status, SETTLE_WAIT)).await?;
            if statuses.iter().filter_map(|result| result.status.as_ref()).all(|status| status.rejects == 0) {
                return Ok(());
            }
            self.router.run_on_best(def, &command(Task::Seal, Duration::ZERO)).await?;
            let results = self.router.run_on_best(def, &command(Task::RetakeRejects, Duration::ZERO)).await;
            // Some segments may have been replaced even if the pass has failed.
            self.router.send_to_all(def, &command(Task::Refresh, Duration::ZERO)).await;
            let results = results?;
            if results.iter().any(|result| result.rewritten > 0) {
                fruitless_passes = 0;
            } else if results.iter().any(|result| result.was_interrupted) {
                fruitless_passes += 1;
            } else {
                return Ok(());
            }
        }
        let name = &def.name;
        let message = format!("table {name} keeps changing; go on with `weirgate table rejects {name} --retry`");
        Err(Error::new(Reason::Unavailable, message))
    }
}
