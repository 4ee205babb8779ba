//! Reads `name TYPE, ...`. Tables are stored in this form, so all that it takes must keep its meaning.

use weirgate_api::text::cut;

use super::types::{Column, Type, is_plain};
use super::{MAX_DEPTH, NAME_BYTES};
use crate::times::check_format;
use crate::{Error, Result};

const TYPES: &str = "BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), TEXT, JSON, DATE, TIMESTAMP, TIMESTAMP(0|3|6|9), \
    STRUCT(name TYPE, ...) or TYPE[]";

pub fn parse_columns(text: &str) -> Result<Vec<Column>> {
    let mut parser = Parser(text);
    let parsed = parser.columns(0).and_then(|columns| match parser.0.trim() {
        "" => Ok(columns),
        _ => Err("expected a comma".into()),
    });
    parsed.map_err(|cause| {
        let place = match parser.0.trim() {
            "" => "at their end".into(),
            rest => format!("before {:?}", cut(rest, 30)),
        };
        Error::invalid(format!("the columns cannot be read {place}: {cause}. Write them as \"id BIGINT, name TEXT\""))
    })
}

struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn take(&mut self, mark: &str) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, mark: &str) -> Result<(), String> {
        if self.take(mark) { Ok(()) } else { Err(format!("expected {mark}")) }
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|letter| !is_plain(letter)).unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    fn name(&mut self) -> Result<String, String> {
        if self.take("\"") { self.rest_of_quoted('"') } else { Ok(self.word().into()) }
    }

    /// Reads up to the closing quote. A quote that is doubled is part of the text.
    fn rest_of_quoted(&mut self, quote: char) -> Result<String, String> {
        let mut text = String::new();
        loop {
            let (part, rest) = self.0.split_once(quote).ok_or("a quote is never closed")?;
            text += part;
            self.0 = rest.strip_prefix(quote).unwrap_or(rest);
            if !rest.starts_with(quote) {
                return Ok(text);
            }
            text.push(quote);
        }
    }

    fn format(&mut self, kind: &Type) -> Result<Option<String>, String> {
        if !(self.take("FORMAT") || self.take("format") || self.take("Format")) {
            return Ok(None);
        }
        if !matches!(kind, Type::Date | Type::Timestamp(_)) {
            return Err("only a DATE or a TIMESTAMP has a FORMAT".into());
        }
        let format = self.expect("'").and_then(|()| self.rest_of_quoted('\''))?;
        check_format(&format).map(|()| Some(format))
    }

    fn columns(&mut self, depth: usize) -> Result<Vec<Column>, String> {
        let (mut columns, mut names) = (Vec::new(), std::collections::HashSet::new());
        while columns.is_empty() || self.take(",") {
            let name = self.name()?;
            if !(1..=NAME_BYTES).contains(&name.len()) {
                return Err(format!(
                    "expected a name of up to {NAME_BYTES} bytes, in double quotes if it has other marks than _"
                ));
            }
            if !names.insert(name.clone()) {
                return Err(format!("two are named {name:?}"));
            }
            let kind = self.kind(depth)?;
            columns.push(Column { name, format: self.format(&kind)?, kind });
        }
        Ok(columns)
    }

    /// Those in brackets, if there are any.
    fn numbers(&mut self) -> Result<Vec<u16>, String> {
        let mut numbers = Vec::new();
        while self.take(if numbers.is_empty() { "(" } else { "," }) {
            numbers.push(self.word().parse().map_err(|_| "expected a number")?);
        }
        if numbers.is_empty() { Ok(numbers) } else { self.expect(")").map(|()| numbers) }
    }

    fn kind(&mut self, depth: usize) -> Result<Type, String> {
        let too_deep = || format!("types may be nested {MAX_DEPTH} deep; use JSON");
        let mut kind = match &*self.word().to_uppercase() {
            "BOOLEAN" | "BOOL" => Type::Boolean,
            "INTEGER" | "INT" | "SMALLINT" | "TINYINT" => Type::Integer,
            "BIGINT" | "LONG" => Type::BigInt,
            "DOUBLE" | "FLOAT" | "REAL" => {
                _ = self.take("PRECISION") || self.take("precision");
                Type::Double
            }
            "DECIMAL" | "NUMERIC" => match self.numbers()?[..] {
                [digits @ 1..=38] => Type::Decimal(digits as u8, 0),
                [digits @ 1..=38, scale] if scale <= digits => Type::Decimal(digits as u8, scale as u8),
                _ => {
                    return Err(
                        "give a decimal's digits, up to 38, and how many follow the point: DECIMAL(12,2)".into()
                    );
                }
            },
            "TEXT" | "STRING" | "VARCHAR" => self.numbers().map(|_| Type::Text)?,
            "JSON" | "JSONB" => Type::Json,
            "DATE" => Type::Date,
            "TIMESTAMP" | "TIMESTAMPTZ" | "DATETIME" => match self.numbers()?[..] {
                [] => Type::Timestamp(3),
                [digits @ (0 | 3 | 6 | 9)] => Type::Timestamp(digits as u8),
                _ => return Err("a timestamp has 0, 3, 6 or 9 digits of a second".into()),
            },
            "STRUCT" if depth >= MAX_DEPTH => return Err(too_deep()),
            "STRUCT" => {
                let columns = self.expect("(").and_then(|()| self.columns(depth + 1))?;
                self.expect(")").map(|()| Type::Struct(columns))?
            }
            "" => return Err(format!("expected a type: {TYPES}")),
            other => return Err(format!("{} is not a type; use {TYPES}", cut(other, 30))),
        };
        while self.take("[]") {
            kind = Type::List(kind.into());
            if depth + depth_of(&kind) > MAX_DEPTH {
                return Err(too_deep());
            }
        }
        Ok(kind)
    }
}

fn depth_of(kind: &Type) -> usize {
    match kind {
        Type::List(item) => 1 + depth_of(item),
        Type::Struct(columns) => 1 + columns.iter().map(|column| depth_of(&column.kind)).max().unwrap_or(0),
        _ => 0,
    }
}

#[test]
fn what_is_written_reads_back_and_slips_are_named() {
    let given = r#"Id int,"a ""b""" varchar(9) , at datetime(0), p struct(x numeric(5,2)[], "1" double precision)[]"#;
    let stored = r#"Id INTEGER, "a ""b""" TEXT, at TIMESTAMP(0), p STRUCT(x DECIMAL(5,2)[], "1" DOUBLE)[]"#;
    assert_eq!(super::write_columns(&parse_columns(given).unwrap()), stored);
    assert_eq!(parse_columns(stored), parse_columns(given));
    let formatted = "d DATE FORMAT '%d %b ''%y', t TIMESTAMP(6) FORMAT '%s'";
    assert_eq!(super::write_columns(&parse_columns(formatted).unwrap()), formatted);
    for (text, cause) in [
        ("a", "expected a type"),
        ("first name TEXT", "NAME is not a type"),
        ("a INT b INT", "expected a comma"),
        ("a INT, a INT", "two are named"),
        ("a INT,", "expected a name"),
        ("a DECIMAL", "DECIMAL(12,2)"),
        ("a TEXT FORMAT '%d'", "only a DATE"),
        ("a DATE FORMAT 'DD/MM/YYYY'", "such as '%d/%m/%Y'"),
        ("a DATE FORMAT '%d/%m'", "such as '%d/%m/%Y'"),
        (&"a STRUCT(".repeat(99), "nested"),
        (&format!("a INT{}", "[]".repeat(99)), "nested"),
    ] {
        let error = parse_columns(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
