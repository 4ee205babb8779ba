//! A table's schema: the user's columns, the extra columns that every table adds, and an upsert table's key.

mod declare;
mod nulls;
mod types;

use arrow::datatypes::SchemaRef;

pub use self::declare::parse_columns;
pub use self::nulls::NullMarkers;
pub use self::types::{Column, MAX_DECIMAL_DIGITS, Nesting, Type, is_json, quoted, type_name, write_columns};
use crate::{Error, Result};

/// A table may have this many columns. Each column inside a struct counts as one.
pub const MAX_COLUMNS: usize = 1000;
/// Lists and structs may be nested this deep.
pub const MAX_DEPTH: usize = 16;
pub const MAX_NAME_BYTES: usize = 255;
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
    /// Only a table with a version column has this column. A delete has the version of the row that it deletes.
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

/// The settings of an upsert table, which shows only the latest row of each key.
#[derive(Clone, Debug, Default)]
pub struct Upsert {
    /// The names of the columns that make up a row's key. If there are none, the record's own key is used.
    pub primary_key: Vec<String>,
    /// The column whose greatest value decides which row of a key is the latest.
    pub version_column: Option<String>,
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
    pub(crate) nulls: NullMarkers,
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
    allows: |kind| !matches!(kind, Type::Double | Type::Json | Type::List(_) | Type::Struct(_)),
};

const VERSION_ROLE: ColumnRole = ColumnRole {
    name: "the version",
    allowed_types: "an integer, a date or a timestamp",
    allows: |kind| matches!(kind, Type::Integer | Type::BigInt | Type::Date | Type::Timestamp(_)),
};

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

/// Returns the number of Parquet columns that `columns` take together.
pub fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(|column| column.kind.width()).sum()
}

/// Fails if there are too many columns, or if a name is reserved or is used twice.
fn check_columns(columns: &[Column]) -> Result<()> {
    if total_width(columns) > MAX_COLUMNS {
        return Err(Error::invalid(format!(
            "a table may have {MAX_COLUMNS} columns, nested ones included; declare fewer, or some as JSON"
        )));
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
    pub fn new(columns: Vec<Column>, upsert: Option<Upsert>, nulls: NullMarkers) -> Result<Self> {
        check_columns(&columns)?;
        let is_upsert = upsert.is_some();
        let upsert = upsert.unwrap_or_default();
        let mut primary_key = Vec::new();
        for name in upsert.primary_key.iter().take(MAX_COLUMNS) {
            primary_key.push(find_column(&columns, name, &PRIMARY_KEY_ROLE)?);
        }
        let version_column =
            upsert.version_column.map(|name| find_column(&columns, &name, &VERSION_ROLE)).transpose()?;

        let last_extra = if version_column.is_some() {
            ExtraColumn::Version
        } else if is_upsert {
            ExtraColumn::Deleted
        } else {
            ExtraColumn::Key
        };
        let extra_columns = &EXTRA_COLUMNS[..=last_extra as usize];
        let user_fields = columns.iter().map(|column| column.field(Nesting::TopLevel));
        let extra_fields = extra_columns.iter().map(|(name, kind)| kind.field(name, Nesting::TopLevel));
        let fields: Vec<_> = user_fields.chain(extra_fields).collect();
        let arrow = SchemaRef::new(arrow::datatypes::Schema::new(fields));
        Ok(Self { columns, is_upsert, primary_key, version_column, nulls, arrow })
    }

    /// Returns the schema of an upsert table whose only columns are this table's primary key.
    pub(crate) fn with_only_primary_key(&self) -> Result<Self> {
        let mut columns = Vec::from_iter(self.primary_key.iter().map(|index| self.columns[*index].clone()));
        let primary_key = columns.iter().map(|column| column.name.clone()).collect();
        // A primary key may name a column twice, but a table may not have two columns of one name.
        columns.sort_by(|one, other| one.name.cmp(&other.name));
        columns.dedup();
        Self::new(columns, Some(Upsert { primary_key, version_column: None }), self.nulls.clone())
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
