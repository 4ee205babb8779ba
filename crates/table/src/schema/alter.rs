//! The changes that a user makes to a table's columns, with `--add-columns` and `--alter-columns`.

use weirgate_formats::columns::{Guarantee, PathColumn, parse_path_columns};

use super::{Column, Type, quoted, widening};
use crate::{Error, Result};

/// Says whether a change of types is known to keep every stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    Certain,
    /// The stored values must be looked at first.
    NeedsCheck,
}

fn path_text(parents: &[String], name: &str) -> String {
    Vec::from_iter(parents.iter().map(String::as_str).chain([name]).map(quoted)).join(".")
}

/// Returns the columns of the struct that `parents` lead to. The way there may go through lists and maps.
fn fields_at<'a>(mut columns: &'a mut Vec<Column>, parents: &[String]) -> Result<&'a mut Vec<Column>> {
    for (depth, name) in parents.iter().enumerate() {
        let parent = columns.iter_mut().find(|column| column.name == *name);
        let Some(Type::Struct(fields)) = parent.map(|parent| parent.kind.innermost_mut()) else {
            let path = path_text(&parents[..depth], name);
            return Err(Error::invalid(format!(
                "the table has no struct named {path}; for a name that has a dot in it, use double quotes"
            )));
        };
        columns = fields;
    }
    Ok(columns)
}

/// Adds the columns that `declared` declares. `evolves` says whether the table does.
pub fn add_columns(columns: &mut Vec<Column>, declared: &str, evolves: bool) -> Result<()> {
    for PathColumn { parents, mut column } in parse_path_columns(declared)? {
        let siblings = fields_at(columns, &parents)?;
        if siblings.iter().any(|sibling| sibling.name == column.name) {
            let name = if parents.is_empty() { column.name } else { path_text(&parents, &column.name) };
            return Err(Error::invalid(format!(
                "the table has a column named {name:?} already; to change its type, use --alter-columns"
            )));
        }
        if evolves {
            widening::begin_to_evolve(&mut column);
        }
        siblings.push(column);
    }
    Ok(())
}

/// Gives columns the types that `declared` declares.
pub fn alter_columns(columns: &mut Vec<Column>, declared: &str) -> Result<Certainty> {
    let mut certainty = Certainty::Certain;
    for PathColumn { parents, column } in parse_path_columns(declared)? {
        let path = path_text(&parents, &column.name);
        let Some(old) = fields_at(columns, &parents)?.iter_mut().find(|old| old.name == column.name) else {
            return Err(Error::invalid(format!("the table has no column named {path}; add one with --add-columns")));
        };
        if old.kind == column.kind && old.format == column.format {
            continue;
        }
        let Some(this_change) = judge(&old.kind, old.guarantee, &column.kind) else {
            return Err(Error::invalid(format!(
                "{path} is {}, which cannot become {} in place; make a new table with --from-table and --columns",
                old.kind, column.kind
            )));
        };
        certainty = certainty.max(this_change);
        *old = Column { default: old.default.take(), ..column };
    }
    Ok(certainty)
}

/// Judges a change of a column's type. Returns `None` if it is not allowed.
///
/// The changes that are allowed are those within numbers, within dates and times, to text, and to or from JSON. The
/// judgement holds only for files that have the type `from`.
fn judge(from: &Type, guarantee: Option<Guarantee>, to: &Type) -> Option<Certainty> {
    let is_number = |kind: &Type| matches!(kind, Type::Integer | Type::BigInt | Type::Double | Type::Decimal(..));
    let is_time = |kind: &Type| matches!(kind, Type::Date | Type::Timestamp(_));
    match (from, to) {
        (Type::List(from), Type::List(to)) | (Type::Map(from), Type::Map(to)) => judge(from, guarantee, to),
        (Type::Struct(old_fields), Type::Struct(new_fields)) => {
            let judge_field = |old: &Column| {
                let new = new_fields.iter().find(|new| new.name == old.name)?;
                judge(&old.kind, old.guarantee, &new.kind)
            };
            old_fields.iter().try_fold(Certainty::Certain, |so_far, old| Some(so_far.max(judge_field(old)?)))
        }
        _ if widening::surely_holds(to, from, guarantee) => Some(Certainty::Certain),
        // Parquet's reader would take the bytes of an older file for text.
        (Type::Bytes, _) => None,
        (_, Type::Json) => Some(Certainty::Certain),
        (Type::Json, _) | (Type::Struct(_), Type::Map(_)) => Some(Certainty::NeedsCheck),
        (_, Type::Text) if from.depth() == 0 => Some(Certainty::Certain),
        _ if (is_number(from) && is_number(to)) || (is_time(from) && is_time(to)) => Some(Certainty::NeedsCheck),
        _ => None,
    }
}
