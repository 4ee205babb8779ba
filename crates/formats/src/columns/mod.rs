//! The columns of a table, with their SQL types. A writer's schema is turned into these too.

mod declare;

use std::fmt::{self, Write};

pub use self::declare::{PathColumn, parse_columns, parse_path_columns, parse_stored_columns};

/// Lists, maps and structs may be nested this deep.
pub const MAX_DEPTH: usize = 16;
pub const MAX_NAME_BYTES: usize = 255;
/// A decimal has at most this many digits, which is the limit of Arrow's `Decimal128`.
pub const MAX_DECIMAL_DIGITS: u8 = 38;

/// A column of a table or of a struct.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// A `strftime` pattern that the values of a date or timestamp column may follow. ISO 8601 is accepted as well.
    pub format: Option<String>,
    /// In a column of lists or maps, this and `number_digits` are about the innermost values.
    pub guarantee: Option<Guarantee>,
    /// If a timestamp column has widened by itself, this has the digits of its first type. They still say what a number
    /// in a record counts.
    pub number_digits: Option<u8>,
    /// The JSON of the value that the column has in rows from before it was added. Without one, it is null there.
    pub default: Option<String>,
}

/// Says something of every value in a column, beyond what the column's type says.
///
/// A table takes a guarantee back before it reads a value that would break it. So the guarantee shows which wider types
/// would hold every stored value, and nobody has to look at the values on all the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// No number has more digits than this before its point.
    WholeDigits(u8),
    /// Every date or time is one that a `TIMESTAMP(9)` can hold, which is from 1678 to 2261.
    NanosecondRange,
}

/// The SQL type of a column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// Every value so far has been null, so the column can still become any type. Users see it as `JSON`.
    Null,
    Boolean,
    Integer,
    BigInt,
    Double,
    /// Holds the total number of digits, and then how many of them follow the point.
    Decimal(u8, u8),
    Text,
    Json,
    Bytes,
    Uuid,
    Date,
    /// A time of day. It is always held to the nanosecond, and the digits only say what a number in a record counts.
    Time(u8),
    /// Holds the number of fractional digits of a second: 0, 3, 6 or 9. If a record has a number for the column, the
    /// number counts seconds, milliseconds, microseconds or nanoseconds accordingly.
    Timestamp(u8),
    List(Box<Type>),
    /// Holds the type of the values. The keys are text.
    Map(Box<Type>),
    Struct(Vec<Column>),
}

/// Says who a declaration is written for.
#[derive(Clone, Copy, PartialEq)]
enum Audience {
    User,
    /// The catalog also keeps what a table has learnt about its columns.
    Catalog,
}

impl Column {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self { name: name.into(), kind, format: None, guarantee: None, number_digits: None, default: None }
    }

    /// Returns the column's type as a user declares it, with its `FORMAT` clause if it has one.
    pub fn type_name(&self) -> String {
        let mut text = String::new();
        let _ = self.write_type(&mut text, Audience::User);
        text
    }

    /// Returns true if `is_wanted` is true of this column, or of a column inside it.
    pub fn contains(&self, is_wanted: &impl Fn(&Self) -> bool) -> bool {
        is_wanted(self)
            || matches!(self.kind.innermost(), Type::Struct(fields) if fields.iter().any(|field| field.contains(is_wanted)))
    }

    /// Calls `change` on this column, and then on each column inside it.
    pub fn change_all(&mut self, change: &impl Fn(&mut Self)) {
        change(self);
        if let Type::Struct(fields) = self.kind.innermost_mut() {
            for field in fields {
                field.change_all(change);
            }
        }
    }

    fn write_type(&self, out: &mut impl Write, audience: Audience) -> fmt::Result {
        self.kind.write(out, audience)?;
        if let Some(format) = &self.format {
            write!(out, " FORMAT '{}'", format.replace('\'', "''"))?;
        }
        if audience == Audience::User {
            return Ok(());
        }
        match self.guarantee {
            Some(Guarantee::WholeDigits(digits)) => write!(out, " DIGITS {digits}")?,
            Some(Guarantee::NanosecondRange) => out.write_str(" NANOS")?,
            None => {}
        }
        if let Some(digits) = self.number_digits {
            write!(out, " UNIT {digits}")?;
        }
        if let Some(json) = &self.default {
            write!(out, " DEFAULT '{}'", json.replace('\'', "''"))?;
        }
        Ok(())
    }
}

impl Type {
    /// Returns the number of Parquet columns that this type takes.
    pub fn width(&self) -> usize {
        match self {
            Self::List(item) => item.width(),
            Self::Map(value) => 1 + value.width(),
            Self::Struct(columns) => total_width(columns),
            _ => 1,
        }
    }

    /// Returns how many levels of lists, maps and structs this type has.
    pub fn depth(&self) -> usize {
        match self {
            Self::List(inner) | Self::Map(inner) => 1 + inner.depth(),
            Self::Struct(columns) => 1 + columns.iter().map(|column| column.kind.depth()).max().unwrap_or(0),
            _ => 0,
        }
    }

    /// Returns the type of the values inside any lists and maps, which is the type itself if it is neither.
    pub fn innermost(&self) -> &Self {
        match self {
            Self::List(inner) | Self::Map(inner) => inner.innermost(),
            _ => self,
        }
    }

    pub fn innermost_mut(&mut self) -> &mut Self {
        match self {
            Self::List(inner) | Self::Map(inner) => inner.innermost_mut(),
            _ => self,
        }
    }

    fn write(&self, out: &mut impl Write, audience: Audience) -> fmt::Result {
        match self {
            Self::Null if audience == Audience::Catalog => out.write_str("NULL"),
            Self::Null | Self::Json => out.write_str("JSON"),
            Self::Boolean => out.write_str("BOOLEAN"),
            Self::Integer => out.write_str("INTEGER"),
            Self::BigInt => out.write_str("BIGINT"),
            Self::Double => out.write_str("DOUBLE"),
            Self::Decimal(digits, scale) => write!(out, "DECIMAL({digits},{scale})"),
            Self::Text => out.write_str("TEXT"),
            Self::Bytes => out.write_str("BYTES"),
            Self::Uuid => out.write_str("UUID"),
            Self::Date => out.write_str("DATE"),
            Self::Time(6) => out.write_str("TIME"),
            Self::Time(digits) => write!(out, "TIME({digits})"),
            Self::Timestamp(3) => out.write_str("TIMESTAMP"),
            Self::Timestamp(digits) => write!(out, "TIMESTAMP({digits})"),
            Self::List(item) => {
                item.write(out, audience)?;
                out.write_str("[]")
            }
            Self::Map(value) => {
                out.write_str("MAP(TEXT, ")?;
                value.write(out, audience)?;
                out.write_str(")")
            }
            Self::Struct(columns) => {
                out.write_str("STRUCT(")?;
                write_list(out, columns, audience)?;
                out.write_str(")")
            }
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, Audience::User)
    }
}

/// Returns the number of Parquet columns that `columns` take together.
pub fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(|column| column.kind.width()).sum()
}

/// Returns true if a column can have this name.
pub fn is_usable_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
}

/// Returns true if `letter` may appear in a name that has no quotes.
fn is_name_character(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Returns `name` as a declaration writes it, which is in double quotes unless it is a plain identifier.
pub fn quoted(name: &str) -> String {
    let is_identifier = name.chars().all(is_name_character) && name.starts_with(|first: char| !first.is_numeric());
    if is_identifier { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

fn write_list(out: &mut impl Write, columns: &[Column], audience: Audience) -> fmt::Result {
    for (index, column) in columns.iter().enumerate() {
        let separator = if index == 0 { "" } else { ", " };
        write!(out, "{separator}{} ", quoted(&column.name))?;
        column.write_type(out, audience)?;
    }
    Ok(())
}

/// Writes columns as the text that [`parse_stored_columns`] reads. The catalog stores a table's columns in this form.
pub fn write_columns(columns: &[Column]) -> String {
    let mut text = String::new();
    // Writing to a `String` cannot fail.
    let _ = write_list(&mut text, columns, Audience::Catalog);
    text
}
