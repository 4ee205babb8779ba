//! Infers columns that every record of a sample fits.
//!
//! This file handles objects and lists. The module `scalars` handles all other values.

mod numbers;
mod scalars;

use foldhash::HashMap;
use weirgate_api::json::make_valid;
use weirgate_ids::Offset;
use weirgate_record::RecordRef;

pub use self::numbers::{MAX_DOUBLE_DIGITS, starts_like_a_code};
use self::scalars::Scalars;
use super::csv::Csv;
use crate::schema::{
    Column, MAX_COLUMNS, MAX_DEPTH, NullMarkers, Type, column_for_field, notes_on_letter_case, quoted, total_width,
};
use weirgate_formats::columns::is_usable_name;
use weirgate_formats::json::{JsonValue, each_part, object_text};

/// A nested object with more names than this is taken for a map, and is kept as JSON.
pub const MAX_STRUCT_FIELDS: usize = 200;
/// Once a sample has this many members at all depths, it tracks no further nested ones. That bounds its memory.
const MAX_MEMBERS: usize = 50 * MAX_COLUMNS;
const MAX_NOTES: usize = 20;

/// Summarises the records that are added to it, so that columns can be inferred from them.
pub struct Sample {
    /// The shape of the records' values as a whole.
    root: Shape,
    /// How many of the records were JSON objects. The others are ignored.
    pub records: u64,
    /// How many members `root` tracks, at all depths.
    member_count: usize,
    nulls: NullMarkers,
}

/// The columns that were inferred from a sample.
pub struct Inferred {
    pub columns: Vec<Column>,
    /// Sentences for the user who creates the table, such as why a column is text.
    pub notes: Vec<String>,
}

/// What the shapes need to know about the record that is being added to a sample.
struct SampleContext<'a> {
    offset: Offset,
    /// This is set if the record came from a CSV file.
    csv: Option<Csv>,
    nulls: &'a NullMarkers,
    /// How many members the sample tracks, with those that this record has added so far.
    member_count: usize,
}

/// The type that was inferred for one column.
struct InferredType {
    kind: Type,
    /// The format that a column of dates or timestamps needs, if its values are not all ISO 8601.
    format: Option<String>,
}

/// Summarises all the values that have been seen at one path in the records, such as `ship.city`.
#[derive(Default)]
struct Shape {
    scalars: Scalars,
    /// The shape of the items, if a value was a list.
    item: Option<Box<Shape>>,
    /// The shapes of the members, if a value was an object.
    members: Option<MemberShapes>,
    /// This is set if a value was nested too deeply, or had a member that could not be tracked. The column is then
    /// JSON.
    exceeds_limits: bool,
}

/// The shape of each member of the objects at one path.
#[derive(Default)]
struct MemberShapes {
    /// The members' names and shapes, in the order in which they were first seen.
    in_order: Vec<(String, Shape)>,
    index_by_name: HashMap<String, usize>,
}

impl From<Type> for InferredType {
    fn from(kind: Type) -> Self {
        Self { kind, format: None }
    }
}

fn is_valid_json(object: &str) -> bool {
    each_part(object, |_, _| Ok(())).is_ok()
}

impl Sample {
    pub fn new(nulls: NullMarkers) -> Self {
        Self { root: Shape::default(), records: 0, member_count: 0, nulls }
    }

    /// Adds the row of a record to the sample, unless `json` is not an object.
    pub fn add(&mut self, record: RecordRef<'_>, json: &[u8]) {
        let Ok(object) = object_text(json) else { return };
        // The decoder repairs some invalid JSON, so the sample must too. An escape may be half of a surrogate pair,
        // which `is_valid_json` does not notice in a value.
        let may_need_repair = !is_valid_json(object) || object.contains(r"\u");
        let repaired = if may_need_repair { make_valid(object) } else { None };
        let object = repaired.as_deref().unwrap_or(object);
        if !is_valid_json(object) {
            return;
        }
        let mut context = SampleContext {
            offset: record.offset,
            csv: Csv::of(record),
            nulls: &self.nulls,
            member_count: self.member_count,
        };
        self.root.add(object, 0, &mut context);
        self.member_count = context.member_count;
        self.records += 1;
    }

    /// Returns columns that all the sampled records fit.
    pub fn infer(&self) -> Inferred {
        let mut notes = Vec::new();
        let mut columns = match &self.root.members {
            Some(members) => members.infer_columns("", &mut notes),
            None => Vec::new(),
        };
        notes.extend(notes_on_letter_case(&columns));
        columns = rename_reserved(columns, &mut notes);
        fit_column_limit(&mut columns);
        notes.truncate(MAX_NOTES);
        Inferred { columns, notes }
    }
}

/// Infers a column from one valid JSON value. `depth` is the number of lists and structs around it.
pub fn infer_column(name: &str, raw: &str, depth: usize, csv: Option<Csv>, nulls: &NullMarkers) -> Column {
    let mut shape = Shape::default();
    shape.add(raw, depth + 1, &mut SampleContext { offset: 0, csv, nulls, member_count: 0 });
    let InferredType { kind, format } = shape.infer_type(name, &mut Vec::new());
    Column { format, ..Column::new(name, kind) }
}

/// Renames each column whose name is reserved, such as `_key` to `_key_field`, and adds a note of that. A column is
/// left out if another already has its new name.
fn rename_reserved(columns: Vec<Column>, notes: &mut Vec<String>) -> Vec<Column> {
    let field_names = Vec::from_iter(columns.iter().map(|column| column.name.clone()));
    let mut kept = Vec::with_capacity(columns.len());
    for column in columns {
        let field = &column.name;
        let name = column_for_field(field);
        if name != *field {
            if field_names.contains(&name) {
                continue;
            }
            notes.push(format!("every table has a column {field}, so the field of that name is the column {name}"));
        }
        kept.push(Column { name, ..column });
    }
    kept
}

/// Brings the columns within [`MAX_COLUMNS`]. Top-level columns past the limit are left out, and then the widest
/// columns become JSON until the nested ones fit too.
fn fit_column_limit(columns: &mut Vec<Column>) {
    columns.truncate(MAX_COLUMNS);
    while total_width(columns) > MAX_COLUMNS
        && let Some(widest) = columns.iter_mut().max_by_key(|column| column.kind.width())
    {
        widest.kind = Type::Json;
    }
}

impl MemberShapes {
    /// Returns the shape of the member called `name`, and starts to track that member if it is new. Returns `None` if
    /// a new member's name is not usable, or if there is no room for it. `depth` is the depth of the object.
    fn get_or_add(&mut self, name: &str, depth: usize, context: &mut SampleContext<'_>) -> Option<&mut Shape> {
        let has_room = if depth == 0 {
            self.in_order.len() < MAX_COLUMNS
        } else {
            self.in_order.len() < MAX_STRUCT_FIELDS && context.member_count < MAX_MEMBERS
        };
        if has_room && is_usable_name(name) && !self.index_by_name.contains_key(name) {
            self.index_by_name.insert(name.into(), self.in_order.len());
            self.in_order.push((name.into(), Shape::default()));
            context.member_count += 1;
        }
        let index = *self.index_by_name.get(name)?;
        let (_, shape) = &mut self.in_order[index];
        Some(shape)
    }

    /// Returns a column for each member. `path` goes before their names in the notes. It is empty for a table, and ends
    /// with a dot for a struct.
    fn infer_columns(&self, path: &str, notes: &mut Vec<String>) -> Vec<Column> {
        let mut columns = Vec::with_capacity(self.in_order.len());
        for (name, shape) in &self.in_order {
            let InferredType { kind, format } = shape.infer_type(&format!("{path}{}", quoted(name)), notes);
            columns.push(Column { format, ..Column::new(name, kind) });
        }
        columns
    }
}

impl Shape {
    /// Adds the valid JSON value `raw`. `depth` is 0 for a record's whole value, 1 for its members, and so on.
    fn add(&mut self, raw: &str, depth: usize, context: &mut SampleContext<'_>) {
        // A nested value past the limits becomes JSON, whatever else it holds. The record itself cannot, so it goes on.
        if self.exceeds_limits && depth > 0 {
            return;
        }
        match JsonValue::of(raw).unwrap_or(JsonValue::Null) {
            JsonValue::List | JsonValue::Object if depth > MAX_DEPTH => self.exceeds_limits = true,
            JsonValue::List => self.add_list(raw, depth, context),
            JsonValue::Object => self.add_object(raw, depth, context),
            scalar => self.scalars.add(scalar, context),
        }
    }

    fn add_list(&mut self, list: &str, depth: usize, context: &mut SampleContext<'_>) {
        let item = self.item.get_or_insert_default();
        let _ = each_part(list, |_, raw| {
            item.add(raw, depth + 1, context);
            Ok(())
        });
    }

    fn add_object(&mut self, object: &str, depth: usize, context: &mut SampleContext<'_>) {
        let members = self.members.get_or_insert_default();
        let _ = each_part(object, |name, raw| {
            match members.get_or_add(name, depth, context) {
                Some(member) => member.add(raw, depth + 1, context),
                None => self.exceeds_limits = true,
            }
            Ok(())
        });
    }

    /// Returns a type that holds all the values that were seen. `name` is the column's name in the notes.
    fn infer_type(&self, name: &str, notes: &mut Vec<String>) -> InferredType {
        if self.exceeds_limits {
            return Type::Json.into();
        }
        let has_scalars = !self.scalars.is_empty();
        match (&self.item, &self.members) {
            (None, None) => self.scalars.infer_type(name, notes),
            (Some(item), None) if !has_scalars => {
                let InferredType { kind, format } = item.infer_type(name, notes);
                // The items of a list cannot have a format, so dates that need one stay text.
                let item_type = if format.is_some() { Type::Text } else { kind };
                Type::List(Box::new(item_type)).into()
            }
            (None, Some(members)) if !has_scalars && !members.in_order.is_empty() => {
                Type::Struct(members.infer_columns(&format!("{name}."), notes)).into()
            }
            // The values are a mix of scalars, lists and objects, or they are all empty objects.
            _ => Type::Json.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the type that is inferred for `values`, followed by the notes. The values are separated by `|`. They are
    /// CSV cells if there is a delimiter, and JSON otherwise.
    fn inferred(values: &str, delimiter: Option<u8>) -> String {
        let mut shape = Shape::default();
        let mut notes = Vec::new();
        for (offset, value) in (0..).zip(values.split('|')) {
            let raw = if delimiter.is_some() { serde_json::Value::from(value).to_string() } else { value.into() };
            let csv = delimiter.map(|delimiter| Csv { delimiter });
            shape.add(&raw, 1, &mut SampleContext { offset, csv, nulls: &NullMarkers::Usual, member_count: 0 });
        }
        let InferredType { kind, format } = shape.infer_type("c", &mut notes);
        [vec![Column { format, ..Column::new("", kind) }.type_name()], notes].concat().join(": ")
    }

    #[test]
    fn types_are_those_that_lose_nothing() {
        for (values, expected) in [
            ("2|null|1.6", "DOUBLE"),
            ("1|9007199254740993", "BIGINT"),
            ("0.5|9007199254740993", "DECIMAL(38,1)"),
            ("18446744073709551615", "DECIMAL(38,0)"),
            (r#"1|"NaN""#, "DOUBLE"),
            (r#""Nan"|"Inf""#, "TEXT"),
            ("1|[1]", "JSON"),
            ("null", "JSON"),
            ("{}", "JSON"),
            (r#""2026-01-31""#, "DATE"),
            (r#""2026-01-31"|"2026-01-31 09:00:00""#, "TIMESTAMP(6)"),
            (r#"{"a":[]}|{"B":true,"a":[1]}"#, "STRUCT(a BIGINT[], B BOOLEAN)"),
        ] {
            assert_eq!(inferred(values, None), expected, "{values}");
        }
        for (values, delimiter, expected) in [
            ("NA| 1 ||-2", b',', "BIGINT"),
            ("1,5|2", b';', "DOUBLE"),
            ("2.500|0.5", b';', "DOUBLE"),
            ("1,234|5", b',', "BIGINT"),
            ("0|0.5|1e-05", b',', "DOUBLE"),
            ("1|nan|-Inf", b',', "DOUBLE"),
            ("+4420|12E3", b',', "TEXT"),
            ("TRUE|false", b',', "BOOLEAN"),
            ("NA", b',', "TEXT"),
            ("01/02/2026|31/01/2026|", b',', "DATE FORMAT '%d/%m/%Y'"),
            ("1/2/2026|1/31/2026", b',', "DATE FORMAT '%m/%d/%Y'"),
            ("2026/01/02", b',', "DATE FORMAT '%Y/%m/%d'"),
            ("1 May 2026|2 May 2026", b',', "DATE FORMAT '%d %b %Y'"),
            ("1/31/2026 1:05 PM", b',', "TIMESTAMP(6) FORMAT '%m/%d/%Y %I:%M %p'"),
            ("1.2.10|1.3.11", b',', "TEXT: column c"),
        ] {
            let found = inferred(values, Some(delimiter));
            assert!(
                found == expected || expected.contains("column") && found.starts_with(expected),
                "{values}: {found}"
            );
        }
    }

    #[test]
    fn a_note_says_why_a_column_is_text_or_what_it_merges() {
        for (values, delimiter, kind, words) in [
            ("1|#DIV/0!|2", b',', "TEXT", r##""#DIV/0!" at offset 1 is not a number"##),
            ("12|007", b',', "TEXT", r#""007" at offset 1 has a leading zero"#),
            ("2026-01-31|soon", b',', "TEXT", "is not a date"),
            ("1,5|1.234", b';', "TEXT", r#"the point in "1.234""#),
            ("2.500|12", b';', "TEXT", r#"the point in "2.500""#),
            ("01/02/2026|03/04/2026", b',', "TEXT", "DATE FORMAT '%d/%m/%Y' or DATE FORMAT '%m/%d/%Y'"),
            ("£2.50|£3", b',', "TEXT", "DECIMAL"),
            ("$1.50|($45.10)|$ -", b',', "TEXT", "DECIMAL"),
            ("1,5|12", b',', "TEXT", "replace"),
            ("0,75|12", b'\t', "TEXT", "numbers written as text"),
            ("15/03/65|25/12/58", b',', "DATE FORMAT '%d/%m/%y'", "1969 to 2068"),
            ("12%|3.5%", b',', "TEXT", "rtrim"),
            ("yes|No", b',', "TEXT", "BOOLEAN"),
            ("1.10|1.2|1.1", b',', "DOUBLE", r#""1.10" and "1.1" become one value"#),
        ] {
            let found = inferred(values, Some(delimiter));
            assert!(found.starts_with(&format!("{kind}: ")) && found.contains(words), "{values}: {found}");
        }
    }
}
