//! Looks up and changes the catalog's tables and aliases. Letter case does not matter in their names.

use std::sync::Arc;

use weirgate_api::{Alias, Error, Reason, text};
use weirgate_ids::TableId;

use super::content::Content;
use super::{Catalog, CommitKind, EditError, EditResult, TableDef, stored};
use crate::error::Result;

const MAX_ALIASES: usize = 1000;
/// An error quotes only the start of an unknown name that is longer than this.
const MAX_QUOTED_NAME_BYTES: usize = 120;

impl Content {
    /// Makes the error for a name that no table has. The error says so if the name is that of an alias.
    fn no_such_table(&self, name: &str) -> Error {
        let message = match self.aliases.get(&name.to_ascii_lowercase()) {
            Some(alias) => {
                format!("{0} is an alias, not a table; `weirgate table alias {0}` names its tables", alias.name)
            }
            None => format!(
                "there is no table named {}; `weirgate table list` shows those that exist",
                text::cut(name, MAX_QUOTED_NAME_BYTES)
            ),
        };
        Error::new(Reason::NoSuchTable, message)
    }

    /// Finds an alias that has the table `name` among its targets.
    fn alias_that_names(&self, name: &str) -> Option<&Arc<Alias>> {
        self.aliases.values().find(|alias| alias.targets.iter().any(|target| target.table.eq_ignore_ascii_case(name)))
    }
}

impl Catalog {
    /// Replaces the definition `old` with `new`. `None` stands for no table, so this also makes and deletes tables.
    ///
    /// It fails with [`EditError::Conflict`] if the catalog no longer has `old`. It refuses to delete a table that an
    /// alias names, and to make a table with the name of an alias.
    pub async fn put_table(&self, name: &str, old: Option<&TableDef>, new: Option<&TableDef>) -> EditResult<()> {
        let key = name.to_ascii_lowercase();
        let make_payload = |content: &Content| -> EditResult<Option<Vec<u8>>> {
            if content.tables.get(&key).map(|present| &**present) != old {
                return Err(EditError::Conflict);
            }
            if new.is_none()
                && let Some(alias) = content.alias_that_names(name)
            {
                let message = format!(
                    "alias {0} names table {name}; first point it at another table with `weirgate table alias {0} TABLE`, or add --delete",
                    alias.name
                );
                return Err(Error::new(Reason::TableInUse, message).into());
            }
            if old.is_none() && content.aliases.contains_key(&key) {
                let message =
                    format!("{name} is an alias; choose another name, or run `weirgate table alias {name} --delete`");
                return Err(Error::new(Reason::TableExists, message).into());
            }
            Ok(Some(stored::change_of_table(name, new)))
        };
        self.commit(CommitKind::Change, make_payload).await?;
        Ok(())
    }

    pub fn table(&self, name: &str) -> Result<Arc<TableDef>> {
        let content = self.content.read();
        content.tables.get(&name.to_ascii_lowercase()).cloned().ok_or_else(|| content.no_such_table(name))
    }

    /// Returns a table's present definition. It fails if the table has been deleted, or another table has taken its
    /// name.
    pub fn table_with_id(&self, name: &str, id: TableId) -> Result<Arc<TableDef>> {
        let def = self.table(name)?;
        if def.id() != id {
            return Err(Error::new(Reason::Unavailable, format!("table {name} has just been made anew; try again")));
        }
        Ok(def)
    }

    /// Returns a table's partition count, including new partitions that it has not started to read.
    pub fn partition_count_of(&self, def: &TableDef) -> u32 {
        let of_stream = self.seen_stream(def.stream_id()).map_or(0, |stream| stream.layout.partitions);
        of_stream.max(def.starts.len() as u32)
    }

    /// Lists the tables for which `is_wanted` returns true. The catalog is locked while `is_wanted` runs.
    pub fn tables_where(&self, is_wanted: impl Fn(&TableDef) -> bool) -> Vec<Arc<TableDef>> {
        self.content.read().tables.values().filter(|def| is_wanted(def)).cloned().collect()
    }

    pub fn has_tables(&self) -> bool {
        !self.content.read().tables.is_empty()
    }

    /// Makes or replaces an alias, or deletes the alias if it has no targets. Each target must be a table that exists.
    pub async fn put_alias(&self, alias: &Alias) -> Result<()> {
        let make_payload = |content: &Content| -> Result<Option<Vec<u8>>> {
            for target in &alias.targets {
                if !content.tables.contains_key(&target.table.to_ascii_lowercase()) {
                    return Err(content.no_such_table(&target.table));
                }
            }
            let is_full = content.aliases.len() >= MAX_ALIASES;
            if is_full && !content.aliases.contains_key(&alias.name.to_ascii_lowercase()) {
                let message = format!("there are already {MAX_ALIASES} aliases; delete some");
                return Err(Error::new(Reason::LimitReached, message));
            }
            Ok(Some(stored::change_of_alias(alias)))
        };
        self.commit(CommitKind::Change, make_payload).await?;
        Ok(())
    }

    pub fn alias(&self, name: &str) -> Option<Arc<Alias>> {
        let content = self.content.read();
        // A cluster that has no aliases is spared the allocation of the name in lower case.
        if content.aliases.is_empty() {
            return None;
        }
        content.aliases.get(&name.to_ascii_lowercase()).cloned()
    }

    pub fn aliases(&self) -> Vec<Alias> {
        self.content.read().aliases.values().map(|alias| Alias::clone(alias)).collect()
    }
}
