//! Finds columns that every record of a sample fits.

use foldhash::HashMap;
use weirgate_record::RecordRef;

use super::cells::{self, Csv, Number};
use super::json::{Value, each_part, object_in};
use crate::schema::{Column, MAX_COLUMNS, MAX_DEPTH, NAME_BYTES, Type, is_reserved};

/// An object with more names than this is a map, and is kept as JSON.
const STRUCT_FIELDS: usize = 200;
/// The digits that survive a trip through a double.
const DOUBLE_DIGITS: i32 = 17;

#[derive(Default)]
pub struct Sample {
    top: Shape,
    /// Those that were JSON objects.
    pub records: u64,
    shapes: usize,
}

/// What has been seen at one place.
#[derive(Default)]
struct Shape {
    is_csv: bool,
    has_boolean: bool,
    has_text: bool,
    numbers: Option<Numbers>,
    /// The most digits of a second, or `None` for dates alone.
    times: Option<Option<u8>>,
    item: Option<Box<Shape>>,
    fields: Option<Members>,
    is_too_much: bool,
}

#[derive(Default)]
struct Members {
    in_order: Vec<(String, Shape)>,
    by_name: HashMap<String, usize>,
}

#[derive(Default)]
struct Numbers {
    has_fraction: bool,
    exceeds_bigint: bool,
    exceeds_double: bool,
    /// The most digits before the point, and after it.
    whole_digits: i32,
    scale: i32,
    /// In a semicolon file, `1.234` is a fraction only if other cells show that a point is a decimal point.
    has_ambiguous_point: bool,
    has_decimal_point: bool,
    has_comma: bool,
}

impl Sample {
    pub fn add(&mut self, record: RecordRef<'_>) {
        let is_whole = |object: &&str| each_part(object, |_, _| Ok(())).is_ok();
        if let Some(object) = record.body.value().and_then(|value| object_in(value).ok()).filter(is_whole) {
            self.records += 1;
            self.top.add(object, super::csv_of(record), 0, &mut self.shapes);
        }
    }

    /// If there are too many, some objects become JSON; and then the rest are left out.
    pub fn columns(&self) -> Vec<Column> {
        let mut columns = self.top.fields.as_ref().map_or(Vec::new(), Members::columns);
        columns.retain(|column| !is_reserved(&column.name));
        columns.truncate(MAX_COLUMNS);
        while columns.iter().map(|column| column.kind.width()).sum::<usize>() > MAX_COLUMNS {
            columns
                .iter_mut()
                .max_by_key(|column| column.kind.width())
                .into_iter()
                .for_each(|widest| widest.kind = Type::Json);
        }
        columns
    }
}

impl Members {
    fn columns(&self) -> Vec<Column> {
        self.in_order.iter().map(|(name, shape)| Column { name: name.clone(), kind: shape.kind() }).collect()
    }
}

impl Shape {
    fn add(&mut self, raw: &str, csv: Option<Csv>, depth: usize, shapes: &mut usize) {
        self.is_csv |= csv.is_some();
        match (Value::of(raw).unwrap_or(Value::Null), csv) {
            _ if self.is_too_much && depth > 0 => {}
            (Value::Null, _) => {}
            (Value::Boolean, _) => self.has_boolean = true,
            (Value::Number(text), _) => self.numbers.get_or_insert_default().add(text),
            (Value::Text(cell), Some(csv)) => self.add_cell(cell.trim(), csv),
            (Value::Text(text), None) => self.add_text(&text),
            _ if depth > MAX_DEPTH => self.is_too_much = true,
            (Value::List, _) => {
                let item = self.item.get_or_insert_default();
                let _ = each_part(raw, |_, raw| {
                    item.add(raw, csv, depth + 1, shapes);
                    Ok(())
                });
            }
            (Value::Object, _) => {
                let (members, most) =
                    (self.fields.get_or_insert_default(), if depth == 0 { MAX_COLUMNS } else { STRUCT_FIELDS });
                let _ = each_part(raw, |name, raw| {
                    let has_room = members.in_order.len() < most && (depth == 0 || *shapes < 50 * MAX_COLUMNS);
                    if has_room && (1..=NAME_BYTES).contains(&name.len()) && !members.by_name.contains_key(name) {
                        members.by_name.insert(name.into(), members.in_order.len());
                        members.in_order.push((name.into(), Self::default()));
                        *shapes += 1;
                    }
                    match members.by_name.get(name) {
                        Some(at) => members.in_order[*at].1.add(raw, csv, depth + 1, shapes),
                        None => self.is_too_much = true,
                    }
                    Ok(())
                });
            }
        }
    }

    fn add_cell(&mut self, cell: &str, csv: Csv) {
        let number = csv.number(cell);
        let digits = number.strip_prefix('-').unwrap_or(&number).as_bytes();
        // Such as 007, +4420, 12E3 and a card's number.
        let is_code = matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..])
            || number.contains(['e', 'E']) && !number.contains(['.', '+', '-'])
            || digits.iter().all(u8::is_ascii_digit) && number.parse::<i64>().is_err();
        if Csv::is_null(cell) {
        } else if !is_code && Number::parse(&number).is_some() {
            let numbers = self.numbers.get_or_insert_default();
            numbers.add(&number);
            numbers.has_comma |= csv.delimiter == b';' && number != cell;
            numbers.has_ambiguous_point |= csv.is_ambiguous(cell);
            numbers.has_decimal_point |= number == cell && cell.contains('.') && !csv.is_ambiguous(cell);
        } else if cell.len() > 1 && cells::boolean(cell).is_some() {
            self.has_boolean = true;
        } else {
            self.add_text(cell);
        }
    }

    fn add_text(&mut self, text: &str) {
        match cells::instant(text)
            .filter(|_| !self.has_text && cells::timestamp(text, 9).or(cells::timestamp(text, 6)).is_some())
        {
            // Records after the sample may be more exact than those in it.
            Some(nanos) => {
                self.times = self.times.max(Some((text.len() > 10).then_some(if nanos % 1000 == 0 { 6 } else { 9 })))
            }
            None => self.has_text = true,
        }
    }

    fn kind(&self) -> Type {
        let plain = [self.has_boolean, self.has_text, self.numbers.is_some(), self.times.is_some()];
        match (&self.item, &self.fields, plain) {
            _ if self.is_too_much => Type::Json,
            (None, None, [false, false, false, false]) if !self.is_csv => Type::Json,
            (None, None, [true, false, false, false]) => Type::Boolean,
            (None, None, [false, false, true, false]) => self.numbers.as_ref().map_or(Type::Text, Numbers::kind),
            (None, None, [false, false, false, true]) => self.times.flatten().map_or(Type::Date, Type::Timestamp),
            (None, None, _) => Type::Text,
            (Some(item), None, [false, false, false, false]) => Type::List(item.kind().into()),
            (None, Some(members), [false, false, false, false]) if !members.in_order.is_empty() => {
                Type::Struct(members.columns())
            }
            _ => Type::Json,
        }
    }
}

impl Numbers {
    fn add(&mut self, text: &str) {
        let number = Number::parse(text);
        let (digits, exponent) =
            number.as_ref().map_or((99, 0), |number| (number.significant_digits(), number.exponent));
        self.has_fraction |= text.contains(['.', 'e', 'E']);
        self.exceeds_bigint |= text.parse::<i64>().is_err();
        self.exceeds_double |= digits > DOUBLE_DIGITS || cells::double(text).is_none();
        (self.whole_digits, self.scale) = (self.whole_digits.max(digits + exponent), self.scale.max(-exponent));
    }

    fn kind(&self) -> Type {
        match self {
            Self { has_ambiguous_point: true, .. } if self.has_comma || !self.has_decimal_point => Type::Text,
            Self { exceeds_bigint: false, .. } => Type::BigInt,
            Self { has_fraction: true, exceeds_double: false, .. } => Type::Double,
            _ if self.whole_digits + self.scale <= 38 => Type::Decimal(38, self.scale as u8),
            _ => Type::Text,
        }
    }
}

#[test]
fn types_are_those_that_lose_nothing() {
    let kind = |values: &str, delimiter: Option<u8>| {
        let mut shape = Shape::default();
        for value in values.split('|') {
            let raw = if delimiter.is_some() { format!("{value:?}") } else { value.into() };
            shape.add(&raw, delimiter.map(|delimiter| Csv { delimiter }), 1, &mut 0);
        }
        shape.kind().to_string()
    };
    for (values, expected) in [
        ("2|null|1.6", "DOUBLE"),
        ("1|9007199254740993", "BIGINT"),
        ("0.5|9007199254740993", "DECIMAL(38,1)"),
        ("18446744073709551615", "DECIMAL(38,0)"),
        (r#"1|"2""#, "TEXT"),
        ("1|[1]", "JSON"),
        ("null", "JSON"),
        ("{}", "JSON"),
        (r#""2026-01-31""#, "DATE"),
        (r#""2026-01-31"|"2026-01-31 09:00:00""#, "TIMESTAMP(6)"),
        (r#"{"a":[]}|{"B":true,"a":[1]}"#, "STRUCT(a BIGINT[], B BOOLEAN)"),
    ] {
        assert_eq!(kind(values, None), expected, "{values}");
    }
    for (values, delimiter, expected) in [
        ("NA| 1 ||-2", b',', "BIGINT"),
        ("1,5|2", b';', "DOUBLE"),
        ("1,5|1.234", b';', "TEXT"),
        ("2.500|12", b';', "TEXT"),
        ("2.500|0.5", b';', "DOUBLE"),
        ("1,5", b',', "TEXT"),
        ("1,234|5", b',', "BIGINT"),
        ("12|007", b',', "TEXT"),
        ("0|0.5|1e-05", b',', "DOUBLE"),
        ("+4420|12E3", b',', "TEXT"),
        ("TRUE|false", b',', "BOOLEAN"),
        ("NA", b',', "TEXT"),
    ] {
        assert_eq!(kind(values, Some(delimiter)), expected, "{values}");
    }
}
