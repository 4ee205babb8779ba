//! The catalog's tables and aliases. Letter case does not matter in their names.

use std::sync::Arc;

use weirgate_api::{Alias, Error, Reason, text};
use weirgate_ids::TableId;

use super::content::{self, Content};
use super::{Catalog, EditError, EditResult, TableDef};
use crate::error::Result;

const MAX_ALIASES: usize = 1000;

impl Content {
    fn no_such_table(&self, name: &str) -> Error {
        let message = match self.aliases.get(&name.to_ascii_lowercase()) {
            Some(alias) => {
                format!("{0} is an alias, not a table; `weirgate table alias {0}` names its tables", alias.name)
            }
            None => format!(
                "there is no table named {}; `weirgate table list` shows those that exist",
                text::cut(name, 120)
            ),
        };
        Error::new(Reason::NoSuchTable, message)
    }
}

impl Catalog {
    /// Replaces the table `old` with `new`, unless it has changed meanwhile. `None` stands for no table.
    pub async fn put_table(&self, name: &str, old: Option<&TableDef>, new: Option<&TableDef>) -> EditResult<()> {
        let key = name.to_ascii_lowercase();
        let names_it = |alias: &&Arc<Alias>| alias.targets.iter().any(|target| target.table.eq_ignore_ascii_case(name));
        let change = |content: &Content| {
            if content.tables.get(&key).map(|now| &**now) != old {
                return Err(EditError::Conflict);
            }
            if let (None, Some(alias)) = (new, content.aliases.values().find(names_it)) {
                let message = format!(
                    "alias {0} names table {name}; change it first, with `weirgate table alias {0}`",
                    alias.name
                );
                return Err(Error::new(Reason::TableInUse, message).into());
            }
            if old.is_none() && content.aliases.contains_key(&key) {
                let message =
                    format!("{name} is an alias; choose another name, or run `weirgate table alias {name} --delete`");
                return Err(Error::new(Reason::TableExists, message).into());
            }
            Ok(Some(content::change_of_table(name, new)))
        };
        self.commit(false, change).await.map(drop)
    }

    pub fn table(&self, name: &str) -> Result<Arc<TableDef>> {
        let content = self.content.read();
        content.tables.get(&name.to_ascii_lowercase()).cloned().ok_or_else(|| content.no_such_table(name))
    }

    /// Gives a table as it is now, unless it has been deleted or another table has taken its name.
    pub fn table_with_id(&self, name: &str, id: TableId) -> Result<Arc<TableDef>> {
        let def = self.table(name)?;
        if def.id() != id {
            return Err(Error::new(Reason::Unavailable, format!("table {name} has just been made anew; try again")));
        }
        Ok(def)
    }

    /// Gives a table's partition count, including new partitions that it has not started to read.
    pub fn partition_count_of(&self, def: &TableDef) -> u32 {
        let of_stream = self.seen(def.stream_id()).map_or(0, |stream| stream.layout.partitions);
        of_stream.max(def.starts.len() as u32)
    }

    pub fn tables_where(&self, is_wanted: impl Fn(&TableDef) -> bool) -> Vec<Arc<TableDef>> {
        self.content.read().tables.values().filter(|def| is_wanted(def)).cloned().collect()
    }

    pub fn has_tables(&self) -> bool {
        !self.content.read().tables.is_empty()
    }

    /// One with no targets is deleted.
    pub async fn put_alias(&self, alias: &Alias) -> Result<()> {
        let change = |content: &Content| {
            let mut names = alias.targets.iter().map(|target| &target.table);
            if let Some(missing) = names.find(|name| !content.tables.contains_key(&name.to_ascii_lowercase())) {
                return Err(content.no_such_table(missing));
            }
            if content.aliases.len() >= MAX_ALIASES && !content.aliases.contains_key(&alias.name.to_ascii_lowercase()) {
                return Err(Error::new(
                    Reason::LimitReached,
                    format!("there are already {MAX_ALIASES} aliases; delete some"),
                ));
            }
            Ok(Some(content::change_of_alias(alias)))
        };
        self.commit(false, change).await.map(drop)
    }

    pub fn alias(&self, name: &str) -> Option<Arc<Alias>> {
        let aliases = &self.content.read().aliases;
        if aliases.is_empty() { None } else { aliases.get(&name.to_ascii_lowercase()).cloned() }
    }

    pub fn aliases(&self) -> Vec<Alias> {
        self.content.read().aliases.values().map(|alias| Alias::clone(alias)).collect()
    }
}
