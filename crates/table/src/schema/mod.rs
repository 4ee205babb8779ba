//! A table's schema: the user's columns, the extra columns that every table adds, and an upsert table's key.

mod alter;
mod nulls;
mod types;
pub mod widening;

use std::borrow::Cow;

use arrow::datatypes::SchemaRef;
use foldhash::HashMap;
pub use weirgate_formats::columns::{Column, MAX_DECIMAL_DIGITS, MAX_DEPTH, Type, quoted, total_width};
use weirgate_formats::columns::{parse_stored_columns, write_columns};

pub use self::alter::{Certainty, add_columns, alter_columns};
pub use self::nulls::NullMarkers;
pub use self::types::{Nesting, field_of, field_of_type, is_json, is_uuid, type_name};
use crate::{Error, Result};

/// A table may have this many columns. Each column inside a struct counts as one.
pub const MAX_COLUMNS: usize = 1000;
/// A table's columns may take this much in the catalog.
const MAX_COLUMNS_BYTES: usize = 400 << 10;
/// A batch may hold this many values, counted over all its rows and columns.
const MAX_BATCH_VALUES: usize = 1 << 20;
/// The error for an unknown column lists at most this many of the table's columns.
const MAX_NAMES_IN_ERROR: usize = 30;

/// Names one of the columns that follow the user's. Each variant's value is its index in [`EXTRA_COLUMNS`].
#[derive(Clone, Copy)]
pub enum ExtraColumn {
    Offset = 1,
    Timestamp,
    Key,
    /// Only an upsert table has this column.
    Deleted,
    /// Only a table with a version column has this column, and a delete there has the version of the row that it
    /// deletes. A table that [follows changes](Upsert::follows_changes) has it too. There it is 0, except that a delete
    /// which is part of a change of key has that change's position in the database's log.
    Version,
}

/// The columns that follow the user's, in memory and in the table's files. Queries can name the first four.
const EXTRA_COLUMNS: [(&str, Type); 6] = [
    ("_partition", Type::Integer),
    ("_offset", Type::BigInt),
    ("_timestamp", Type::Timestamp(3)),
    ("_key", Type::Text),
    ("_deleted", Type::Boolean),
    ("_version", Type::BigInt),
];
/// The extra columns that every table has. A query sees one only if it names it.
pub const HIDDEN_COLUMNS: [&str; 4] = ["_partition", "_offset", "_timestamp", "_key"];
/// The name of the column that is added when a query scans an upsert table. It is true for each key's current row.
pub const SHOWN: &str = "_shown";
/// A record's field that has a reserved name goes in a column whose name ends with this suffix.
const RENAMED_SUFFIX: &str = "_field";

/// Returns true if weirgate uses `name` for a column of its own.
pub fn is_reserved(name: &str) -> bool {
    name == SHOWN || EXTRA_COLUMNS.iter().any(|(extra, _)| *extra == name)
}

/// Returns the name of the column for a record's field. It is the field's own name, unless that name is reserved.
pub fn column_for_field(field: &str) -> String {
    if is_reserved(field) { format!("{field}{RENAMED_SUFFIX}") } else { field.into() }
}

/// Returns the field that a renamed column reads, such as `_key` for `_key_field`. Returns `None` for other columns.
pub fn renamed_field(column: &str) -> Option<&str> {
    column.strip_suffix(RENAMED_SUFFIX).filter(|field| is_reserved(field))
}

/// Returns a note for each name that differs from an earlier one only in letter case, as when a header has changed
/// between two files.
pub fn notes_on_letter_case(columns: &[Column]) -> Vec<String> {
    let mut first_spellings = HashMap::<String, &String>::default();
    let mut notes = Vec::new();
    for Column { name, .. } in columns {
        let first = *first_spellings.entry(name.to_lowercase()).or_insert(name);
        if first != name {
            notes.push(format!(
                "{first} and {name} are two columns; if they are one, write coalesce(\"{first}\", \"{name}\") in SQL"
            ));
        }
    }
    notes
}

/// The settings of an upsert table, which shows only the latest row of each key.
#[derive(Clone, Debug, Default)]
pub struct Upsert {
    /// The names of the columns that make up a row's key. If there are none, the record's own key is used.
    pub primary_key: Vec<String>,
    /// The column whose greatest value decides which row of a key is the latest.
    pub version_column: Option<String>,
    /// Whether the records are a database's changes, in which a large value that has not changed may be left out.
    pub follows_changes: bool,
}

/// The settings of a table's columns, other than the columns themselves.
#[derive(Clone, Debug, Default)]
pub struct ColumnRules {
    pub nulls: NullMarkers,
    /// Whether the table adds and widens columns as its records need.
    pub evolves: bool,
    /// If a column has ever changed, these are the columns as they were until then. Each file that was written since
    /// says itself which columns it has.
    pub first_columns: Option<Vec<Column>>,
}

/// A table's columns and keys, which have been checked against each other.
#[derive(Debug)]
pub struct Schema {
    /// The user's columns, without the extra ones.
    pub columns: Vec<Column>,
    pub(crate) is_upsert: bool,
    /// The indexes in `columns` of the primary key. It is empty in an append table, and if the record's key is used.
    pub(crate) primary_key: Vec<usize>,
    /// The index in `columns` of the version column.
    pub(crate) version_column: Option<usize>,
    pub(crate) follows_changes: bool,
    pub(crate) rules: ColumnRules,
    /// The schema of the table's batches, which have the user's columns and then the extra ones.
    pub arrow: SchemaRef,
}

/// A job that a column can have in an upsert table, with the types that suit the job.
struct ColumnRole {
    /// The name of the role, as errors give it.
    name: &'static str,
    /// The types that `allows` accepts, as errors list them.
    allowed_types: &'static str,
    allows: fn(&Type) -> bool,
}

const PRIMARY_KEY_ROLE: ColumnRole = ColumnRole {
    name: "the primary key",
    allowed_types: "text, an integer, a decimal, a boolean, a date or a timestamp",
    allows: can_be_key,
};

const VERSION_ROLE: ColumnRole = ColumnRole {
    name: "the version",
    allowed_types: "an integer, a date or a timestamp",
    allows: |kind| matches!(kind, Type::Integer | Type::BigInt | Type::Date | Type::Timestamp(_)),
};

/// Returns true if a column of this type can be part of a primary key.
pub fn can_be_key(kind: &Type) -> bool {
    kind.depth() == 0 && !matches!(kind, Type::Double | Type::Json | Type::Null)
}

/// Returns the index of the column called `name`. Fails if there is none, or if its type does not suit `role`.
fn find_column(columns: &[Column], name: &str, role: &ColumnRole) -> Result<usize> {
    let Some(index) = columns.iter().position(|column| column.name == name) else {
        let names: Vec<_> = columns.iter().take(MAX_NAMES_IN_ERROR).map(|column| &*column.name).collect();
        let message = format!("there is no column {name:?} for {}; the columns are: {}", role.name, names.join(", "));
        return Err(Error::invalid(message));
    };
    let kind = &columns[index].kind;
    if !(role.allows)(kind) {
        return Err(Error::invalid(format!(
            "{} must be {}, and {name} is {kind}; choose another, or declare the columns",
            role.name, role.allowed_types
        )));
    }
    Ok(index)
}

/// Fails if there are too many columns, or if a name is reserved or is used twice.
fn check_columns(columns: &[Column]) -> Result<()> {
    if total_width(columns) > MAX_COLUMNS {
        return Err(Error::invalid(format!(
            "a table may have {MAX_COLUMNS} columns, nested ones included; declare fewer, or some as JSON"
        )));
    }
    if write_columns(columns).len() > MAX_COLUMNS_BYTES {
        let message = "the columns' names are too long together; declare fewer with --columns";
        return Err(Error::new(weirgate_api::Reason::TooLarge, message));
    }
    for (index, Column { name, .. }) in columns.iter().enumerate() {
        if is_reserved(name) {
            let renamed = column_for_field(name);
            return Err(Error::invalid(format!(
                "every table has a column named {name} already; to read a field of that name, call its column {renamed}"
            )));
        }
        if columns[..index].iter().any(|earlier| earlier.name == *name) {
            return Err(Error::invalid(format!("the table has a column named {name:?} already")));
        }
    }
    Ok(())
}

impl Schema {
    /// Checks the columns and keys, and makes their schema. If `upsert` is `None`, the table is an append table.
    pub fn new(columns: Vec<Column>, upsert: Option<Upsert>, rules: ColumnRules) -> Result<Self> {
        check_columns(&columns)?;
        let is_upsert = upsert.is_some();
        let upsert = upsert.unwrap_or_default();
        let mut primary_key = Vec::new();
        for name in upsert.primary_key.iter().take(MAX_COLUMNS) {
            primary_key.push(find_column(&columns, name, &PRIMARY_KEY_ROLE)?);
        }
        let version_column =
            upsert.version_column.map(|name| find_column(&columns, &name, &VERSION_ROLE)).transpose()?;

        let follows_changes = upsert.follows_changes;
        let last_extra = if version_column.is_some() || follows_changes {
            ExtraColumn::Version
        } else if is_upsert {
            ExtraColumn::Deleted
        } else {
            ExtraColumn::Key
        };
        let extra_columns = &EXTRA_COLUMNS[..=last_extra as usize];
        let user_fields = columns.iter().map(|column| field_of(column, Nesting::TopLevel));
        let extra_fields = extra_columns.iter().map(|(name, kind)| field_of_type(name, kind, Nesting::TopLevel));
        let fields: Vec<_> = user_fields.chain(extra_fields).collect();
        let arrow = SchemaRef::new(arrow::datatypes::Schema::new(fields));
        Ok(Self { columns, is_upsert, primary_key, version_column, follows_changes, rules, arrow })
    }

    /// Returns the schema of the same table with other columns.
    pub fn with_columns(&self, columns: Vec<Column>) -> Result<Self> {
        let upsert = self.is_upsert.then(|| Upsert {
            primary_key: self.key_names().map(String::from).collect(),
            version_column: self.version_column.map(|index| self.columns[index].name.clone()),
            follows_changes: self.follows_changes,
        });
        Self::new(columns, upsert, self.rules.clone())
    }

    /// Returns the names of the primary key's columns.
    pub(crate) fn key_names(&self) -> impl Iterator<Item = &str> {
        self.primary_key.iter().map(|index| &*self.columns[*index].name)
    }

    /// Returns true if some of the table's files may have a column of another type than the table has now.
    pub fn has_changed_columns(&self) -> bool {
        self.rules.first_columns.is_some()
    }

    /// Returns the columns that one of the table's files was written with, given those that its footer names, if any.
    /// The file may still lack the last of them.
    pub fn columns_of_file(&self, in_footer: Option<&str>) -> Result<Cow<'_, [Column]>> {
        Ok(match in_footer {
            Some(text) => parse_stored_columns(text)?.into(),
            None => self.rules.first_columns.as_ref().unwrap_or(&self.columns).into(),
        })
    }

    /// Returns the schema of an upsert table whose only columns are this table's primary key.
    pub(crate) fn with_only_primary_key(&self) -> Result<Self> {
        let mut columns = Vec::from_iter(self.primary_key.iter().map(|index| self.columns[*index].clone()));
        let primary_key = columns.iter().map(|column| column.name.clone()).collect();
        // A primary key may name a column twice, but a table may not have two columns of one name.
        columns.sort_by(|one, other| one.name.cmp(&other.name));
        columns.dedup();
        let rules = ColumnRules { evolves: false, ..self.rules.clone() };
        Self::new(columns, Some(Upsert { primary_key, ..Upsert::default() }), rules)
    }

    pub fn is_upsert(&self) -> bool {
        self.is_upsert
    }

    /// Returns the user's columns in the form that the API sends.
    pub fn described(&self) -> Vec<weirgate_api::Column> {
        let describe = |column: &Column| weirgate_api::Column { name: column.name.clone(), r#type: column.type_name() };
        self.columns.iter().map(describe).collect()
    }

    /// Returns the greatest number of rows that keeps a batch within [`MAX_BATCH_VALUES`].
    pub(crate) fn max_batch_rows(&self) -> usize {
        MAX_BATCH_VALUES / total_width(&self.columns).max(1)
    }

    /// Returns the index of an extra column in the table's batches.
    pub(crate) fn index_of(&self, extra: ExtraColumn) -> usize {
        self.columns.len() + extra as usize
    }
}
