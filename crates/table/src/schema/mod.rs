//! A table's columns and keys.

mod declare;
mod nulls;
mod types;

use arrow::datatypes::SchemaRef;

pub use self::declare::parse_columns;
pub use self::nulls::NullMarkers;
pub use self::types::{Column, Type, is_json, quoted, type_name, write_columns};
use crate::{Error, Result};

pub const MAX_COLUMNS: usize = 1000;
pub const MAX_DEPTH: usize = 16;
pub const NAME_BYTES: usize = 255;

/// Places in [`EXTRAS`].
#[derive(Clone, Copy)]
pub enum Extra {
    Offset = 1,
    Timestamp,
    Key,
    /// Only in an upsert table.
    Deleted,
    /// Only with a version column. A delete has the version of the row that it deletes.
    Version,
}

/// The columns that follow a table's own, in memory and in its files. Queries can name the first four.
const EXTRAS: [(&str, Type); 6] = [
    ("_partition", Type::Integer),
    ("_offset", Type::BigInt),
    ("_timestamp", Type::Timestamp(3)),
    ("_key", Type::Text),
    ("_deleted", Type::Boolean),
    ("_version", Type::BigInt),
];
pub const HIDDEN: [&str; 4] = ["_partition", "_offset", "_timestamp", "_key"];
/// In a query's snapshot of an upsert table, whether a row is the one that its key shows.
pub const SHOWN: &str = "_shown";
const RENAMED_SUFFIX: &str = "_field";

pub fn is_reserved(name: &str) -> bool {
    name == SHOWN || EXTRAS.iter().any(|(extra, _)| *extra == name)
}

/// Gives the name of the column for a field. A field that has the name of an extra column gets another.
pub fn column_for_field(field: &str) -> String {
    if is_reserved(field) { format!("{field}{RENAMED_SUFFIX}") } else { field.into() }
}

/// Gives the field that a column reads if that has another name, as `_key` is for `_key_field`.
pub fn renamed_field(column: &str) -> Option<&str> {
    column.strip_suffix(RENAMED_SUFFIX).filter(|field| is_reserved(field))
}

#[derive(Clone, Debug, Default)]
pub struct Upsert {
    /// If it is empty, the key is the record's.
    pub primary_key: Vec<String>,
    pub version_column: Option<String>,
}

#[derive(Debug)]
pub struct Schema {
    pub columns: Vec<Column>,
    pub(crate) is_upsert: bool,
    pub(crate) primary_key: Vec<usize>,
    pub(crate) version: Option<usize>,
    pub(crate) nulls: NullMarkers,
    /// With the extra columns.
    pub arrow: SchemaRef,
}

impl Schema {
    pub fn new(columns: Vec<Column>, upsert: Option<Upsert>, nulls: NullMarkers) -> Result<Self> {
        if columns.iter().map(|column| column.kind.width()).sum::<usize>() > MAX_COLUMNS {
            return Err(Error::invalid(format!(
                "a table may have {MAX_COLUMNS} columns, nested ones included; declare fewer, or some as JSON"
            )));
        }
        for (at, Column { name, .. }) in columns.iter().enumerate() {
            if is_reserved(name) {
                let renamed = column_for_field(name);
                return Err(Error::invalid(format!(
                    "every table has a column named {name} already; to read a field of that name, call its column {renamed}"
                )));
            }
            if columns[..at].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::invalid(format!("the table has a column named {name:?} already")));
            }
        }
        let find = |name: &String, role: &str, kinds: &str, fits: fn(&Type) -> bool| {
            let names = || columns.iter().take(30).map(|column| &*column.name).collect::<Vec<_>>().join(", ");
            match columns.iter().position(|column| column.name == *name) {
                Some(at) if fits(&columns[at].kind) => Ok(at),
                Some(at) => Err(Error::invalid(format!(
                    "{role} must be {kinds}, and {name} is {}; choose another, or declare the columns",
                    columns[at].kind
                ))),
                None => {
                    Err(Error::invalid(format!("there is no column {name:?} for {role}; the columns are: {}", names())))
                }
            }
        };
        let can_be_key = |kind: &Type| !matches!(kind, Type::Double | Type::Json | Type::List(_) | Type::Struct(_));
        let can_be_version =
            |kind: &Type| matches!(kind, Type::Integer | Type::BigInt | Type::Date | Type::Timestamp(_));
        let (is_upsert, Upsert { primary_key, version_column }) = (upsert.is_some(), upsert.unwrap_or_default());
        let key_kinds = "text, an integer, a decimal, a boolean, a date or a timestamp";
        let primary_key =
            primary_key.iter().take(MAX_COLUMNS).map(|name| find(name, "the primary key", key_kinds, can_be_key));
        let primary_key = primary_key.collect::<Result<_>>()?;
        let version = version_column
            .map(|name| find(&name, "the version", "an integer, a date or a timestamp", can_be_version))
            .transpose()?;
        let extras = &EXTRAS[..HIDDEN.len() + usize::from(is_upsert) + usize::from(version.is_some())];
        let fields = columns.iter().map(|column| column.field(false));
        let fields: Vec<_> = fields.chain(extras.iter().map(|(name, kind)| kind.field(name, false))).collect();
        Ok(Self {
            arrow: arrow::datatypes::Schema::new(fields).into(),
            columns,
            is_upsert,
            primary_key,
            version,
            nulls,
        })
    }

    /// Gives the schema of a table that has only this one's primary key.
    pub(crate) fn of_primary_key(&self) -> Result<Self> {
        let mut columns = Vec::from_iter(self.primary_key.iter().map(|at| self.columns[*at].clone()));
        let primary_key = columns.iter().map(|column| column.name.clone()).collect();
        columns.sort_by(|one, other| one.name.cmp(&other.name));
        columns.dedup();
        Self::new(columns, Some(Upsert { primary_key, version_column: None }), self.nulls.clone())
    }

    pub fn is_upsert(&self) -> bool {
        self.is_upsert
    }

    pub fn described(&self) -> Vec<weirgate_api::Column> {
        let describe = |column: &Column| weirgate_api::Column { name: column.name.clone(), r#type: column.type_name() };
        self.columns.iter().map(describe).collect()
    }

    /// The most that keep a batch within a million values.
    pub(crate) fn batch_rows(&self) -> usize {
        (1 << 20) / self.columns.iter().map(|column| column.kind.width()).sum::<usize>().max(1)
    }

    pub(crate) fn at(&self, extra: Extra) -> usize {
        self.columns.len() + extra as usize
    }
}
