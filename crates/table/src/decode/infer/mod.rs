//! Finds columns that every record of a sample fits. This file has objects and lists, and `scalars` has the rest.

mod numbers;
mod scalars;

use foldhash::HashMap;
use weirgate_api::json::make_valid;
use weirgate_record::RecordRef;

use self::scalars::Scalars;
use super::csv::Csv;
use super::json::{Value, each_part, object_in};
use crate::schema::NullMarkers;
use crate::schema::{Column, MAX_COLUMNS, MAX_DEPTH, NAME_BYTES, Type, column_for_field, quoted};

/// An object with more names than this is a map, and is kept as JSON.
const STRUCT_FIELDS: usize = 200;
const MOST_SHAPES: usize = 50 * MAX_COLUMNS;
const MOST_NOTES: usize = 20;

pub struct Sample {
    top: Shape,
    /// Those that were JSON objects.
    pub records: u64,
    shapes: usize,
    nulls: NullMarkers,
}

/// The columns of a sample, and what their maker should know of them.
pub struct Inferred {
    pub columns: Vec<Column>,
    pub notes: Vec<String>,
}

/// What holds for the record that is being added.
struct Source<'a> {
    offset: u64,
    csv: Option<Csv>,
    nulls: &'a NullMarkers,
    /// How many shapes the sample has.
    shapes: usize,
}

/// What has been seen at one place.
#[derive(Default)]
struct Shape {
    scalars: Scalars,
    item: Option<Box<Shape>>,
    fields: Option<Members>,
    is_too_much: bool,
}

#[derive(Default)]
struct Members {
    in_order: Vec<(String, Shape)>,
    by_name: HashMap<String, usize>,
}

impl Sample {
    pub fn new(nulls: NullMarkers) -> Self {
        Self { top: Shape::default(), records: 0, shapes: 0, nulls }
    }

    pub fn add(&mut self, record: RecordRef<'_>) {
        let Some(object) = record.body.value().and_then(|value| object_in(value).ok()) else { return };
        let is_valid = |object: &str| each_part(object, |_, _| Ok(())).is_ok();
        let made_valid = if is_valid(object) && !object.contains(r"\u") { None } else { make_valid(object) };
        let object = made_valid.as_deref().unwrap_or(object);
        if is_valid(object) {
            let mut source =
                Source { offset: record.offset, csv: Csv::of(record), nulls: &self.nulls, shapes: self.shapes };
            self.top.add(object, 0, &mut source);
            self.shapes = source.shapes;
            self.records += 1;
        }
    }

    /// If there are too many columns, some objects become JSON; and then the rest are left out.
    pub fn infer(&self) -> Inferred {
        let mut notes = Vec::new();
        let mut columns = self.top.fields.as_ref().map_or(Vec::new(), |members| members.columns("", &mut notes));
        let names = Vec::from_iter(columns.iter().map(|column| column.name.clone()));
        notes.extend(notes_on_letter_case(&names));
        columns.retain_mut(|column| {
            let renamed = column_for_field(&column.name);
            if renamed == column.name {
                return true;
            }
            let field = std::mem::replace(&mut column.name, renamed);
            let is_free = !names.contains(&column.name);
            notes.extend(is_free.then(|| {
                format!("every table has a column {field}, so the field of that name is the column {}", column.name)
            }));
            is_free
        });
        columns.truncate(MAX_COLUMNS);
        while columns.iter().map(|column| column.kind.width()).sum::<usize>() > MAX_COLUMNS
            && let Some(widest) = columns.iter_mut().max_by_key(|column| column.kind.width())
        {
            widest.kind = Type::Json;
        }
        notes.truncate(MOST_NOTES);
        Inferred { columns, notes }
    }
}

/// Says which names differ only in letter case, as when a header has changed between two files.
fn notes_on_letter_case(names: &[String]) -> impl Iterator<Item = String> {
    let mut first_spellings = HashMap::default();
    names.iter().filter_map(move |name| {
        let first = *first_spellings.entry(name.to_lowercase()).or_insert(name);
        (first != name).then(|| {
            format!(
                "{first} and {name} are two columns; if they are one, write coalesce(\"{first}\", \"{name}\") in SQL"
            )
        })
    })
}

impl Members {
    /// `path` ends with a dot, unless these are the table's own.
    fn columns(&self, path: &str, notes: &mut Vec<String>) -> Vec<Column> {
        let column = |(name, shape): &(String, Shape)| {
            let (kind, format) = shape.kind(&format!("{path}{}", quoted(name)), notes);
            Column { name: name.clone(), kind, format }
        };
        self.in_order.iter().map(column).collect()
    }
}

impl Shape {
    fn add(&mut self, raw: &str, depth: usize, source: &mut Source<'_>) {
        match Value::of(raw).unwrap_or(Value::Null) {
            _ if self.is_too_much && depth > 0 => {}
            Value::List | Value::Object if depth > MAX_DEPTH => self.is_too_much = true,
            Value::List => {
                let item = self.item.get_or_insert_default();
                let _ = each_part(raw, |_, raw| {
                    item.add(raw, depth + 1, source);
                    Ok(())
                });
            }
            Value::Object => {
                let members = self.fields.get_or_insert_default();
                let most_names = if depth == 0 { MAX_COLUMNS } else { STRUCT_FIELDS };
                let _ = each_part(raw, |name, raw| {
                    let has_room = members.in_order.len() < most_names && (depth == 0 || source.shapes < MOST_SHAPES);
                    if has_room && (1..=NAME_BYTES).contains(&name.len()) && !members.by_name.contains_key(name) {
                        members.by_name.insert(name.into(), members.in_order.len());
                        members.in_order.push((name.into(), Self::default()));
                        source.shapes += 1;
                    }
                    match members.by_name.get(name) {
                        Some(at) => members.in_order[*at].1.add(raw, depth + 1, source),
                        None => self.is_too_much = true,
                    }
                    Ok(())
                });
            }
            scalar => self.scalars.add(scalar, source),
        }
    }

    /// Gives its type, and its format if it needs one. `name` is for the notes.
    fn kind(&self, name: &str, notes: &mut Vec<String>) -> (Type, Option<String>) {
        let kind = match (&self.item, &self.fields) {
            _ if self.is_too_much => Type::Json,
            (None, None) => return self.scalars.kind(name, notes),
            _ if !self.scalars.is_empty() => Type::Json,
            (Some(item), None) => match item.kind(name, notes) {
                (_, Some(_format)) => Type::List(Type::Text.into()),
                (kind, None) => Type::List(kind.into()),
            },
            (None, Some(members)) if !members.in_order.is_empty() => {
                Type::Struct(members.columns(&format!("{name}."), notes))
            }
            _ => Type::Json,
        };
        (kind, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the type of a column with these values, and then its notes. With a delimiter, they are cells of CSV.
    fn inferred(values: &str, delimiter: Option<u8>) -> String {
        let (mut shape, mut notes) = (Shape::default(), Vec::new());
        for (offset, value) in (0..).zip(values.split('|')) {
            let raw = if delimiter.is_some() { serde_json::Value::from(value).to_string() } else { value.into() };
            let csv = delimiter.map(|delimiter| Csv { delimiter });
            shape.add(&raw, 1, &mut Source { offset, csv, nulls: &NullMarkers::Usual, shapes: 0 });
        }
        let (kind, format) = shape.kind("c", &mut notes);
        [vec![Column { name: String::new(), kind, format }.type_name()], notes].concat().join(": ")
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
            ("12|007", b',', "TEXT", r#""007" at offset 1"#),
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
