//! Parses a declaration of columns, which has the form `name TYPE, ...`.
//!
//! The catalog stores each table's columns in this form, so any text that parses now must keep its meaning for good.

use std::collections::HashSet;

use weirgate_api::Error;
use weirgate_api::text::cut;

use super::{
    Audience, Column, Guarantee, MAX_DECIMAL_DIGITS, MAX_DEPTH, MAX_NAME_BYTES, Type, is_name_character, is_usable_name,
};
use crate::times::check_format;

/// The list of types that errors show.
const TYPES: &str = "BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), TEXT, JSON, BYTES, UUID, DATE, TIME, TIMESTAMP, \
    TIMESTAMP(0|3|6|9), STRUCT(name TYPE, ...), MAP(TEXT, TYPE) or TYPE[]";
/// An error quotes at most this much of the user's text.
const MAX_QUOTED_BYTES: usize = 30;

/// A column that may lie inside structs, as `ship.zip TEXT` declares one.
#[derive(Debug)]
pub struct PathColumn {
    /// The names of the structs around the column, from the outermost in.
    pub parents: Vec<String>,
    pub column: Column,
}

/// Parses a declaration such as `id BIGINT, name TEXT`.
pub fn parse_columns(text: &str) -> Result<Vec<Column>, Error> {
    parse_whole(text, Audience::User, |parser| parser.columns(0))
}

/// Parses what [`super::write_columns`] has written.
pub fn parse_stored_columns(text: &str) -> Result<Vec<Column>, Error> {
    parse_whole(text, Audience::Catalog, |parser| parser.columns(0))
}

/// Parses a declaration whose names may be nested, such as `coupon TEXT, ship.zip TEXT`.
pub fn parse_path_columns(text: &str) -> Result<Vec<PathColumn>, Error> {
    parse_whole(text, Audience::User, |parser| parser.path_columns())
}

/// Runs `parse`, which must consume all of `text`. An error says where in the text the parser stopped, and why.
fn parse_whole<T>(
    text: &str,
    audience: Audience,
    parse: impl FnOnce(&mut Parser<'_>) -> Result<T, String>,
) -> Result<T, Error> {
    let mut parser = Parser { rest: text, audience };
    let cause = match parse(&mut parser) {
        Ok(parsed) if parser.rest.trim().is_empty() => return Ok(parsed),
        Ok(_) => "expected a comma".to_owned(),
        Err(cause) => cause,
    };
    let place = match parser.rest.trim() {
        "" => "at their end".to_owned(),
        rest => format!("before {:?}", cut(rest, MAX_QUOTED_BYTES)),
    };
    Err(Error::invalid(format!("the columns cannot be read {place}: {cause}. Write them as \"id BIGINT, name TEXT\"")))
}

/// A recursive-descent parser. Each method consumes the text that it parses, and an error holds only the cause.
struct Parser<'a> {
    /// The text that has not been parsed yet.
    rest: &'a str,
    audience: Audience,
}

impl<'a> Parser<'a> {
    /// Consumes `token` and returns true, if it comes next after any spaces.
    fn take(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    /// Consumes the first of `spellings` that comes next. Returns false if none does.
    fn take_any(&mut self, spellings: &[&str]) -> bool {
        spellings.iter().any(|spelling| self.take(spelling))
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) { Ok(()) } else { Err(format!("expected {token}")) }
    }

    /// Consumes a run of letters, digits and underscores, which may be empty.
    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let end = text.find(|letter| !is_name_character(letter)).unwrap_or(text.len());
        let (word, rest) = text.split_at(end);
        self.rest = rest;
        word
    }

    /// Parses a column's name, which may be in double quotes.
    fn name(&mut self) -> Result<String, String> {
        let name = if self.take("\"") { self.rest_of_quoted('"')? } else { self.word().into() };
        if !is_usable_name(&name) {
            return Err(format!(
                "expected a name of up to {MAX_NAME_BYTES} bytes, in double quotes if it has anything but letters, digits and _"
            ));
        }
        Ok(name)
    }

    fn number<T: std::str::FromStr>(&mut self) -> Result<T, String> {
        self.word().parse().map_err(|_| "expected a number".into())
    }

    /// Parses quoted text whose opening quote has been consumed. A doubled quote stands for one quote in the text.
    fn rest_of_quoted(&mut self, quote: char) -> Result<String, String> {
        let mut text = String::new();
        loop {
            let (part, rest) = self.rest.split_once(quote).ok_or("a quote is never closed")?;
            text += part;
            let Some(after_doubled_quote) = rest.strip_prefix(quote) else {
                self.rest = rest;
                return Ok(text);
            };
            text.push(quote);
            self.rest = after_doubled_quote;
        }
    }

    /// Parses the `FORMAT '...'` clause of a column of type `kind`. Returns `None` if the column has no such clause.
    fn format(&mut self, kind: &Type) -> Result<Option<String>, String> {
        if !self.take_any(&["FORMAT", "format", "Format"]) {
            return Ok(None);
        }
        if !matches!(kind, Type::Date | Type::Timestamp(_)) {
            return Err("only a DATE or a TIMESTAMP has a FORMAT".into());
        }
        self.expect("'")?;
        let format = self.rest_of_quoted('\'')?;
        check_format(&format)?;
        Ok(Some(format))
    }

    /// Parses one or more columns with commas between them. `depth` is the number of structs that enclose them.
    fn columns(&mut self, depth: usize) -> Result<Vec<Column>, String> {
        let mut columns = Vec::new();
        let mut names = HashSet::new();
        while columns.is_empty() || self.take(",") {
            let name = self.name()?;
            if !names.insert(name.clone()) {
                return Err(format!("two are named {name:?}"));
            }
            columns.push(self.rest_of_column(name, depth)?);
        }
        Ok(columns)
    }

    fn path_columns(&mut self) -> Result<Vec<PathColumn>, String> {
        let mut columns = Vec::new();
        while columns.is_empty() || self.take(",") {
            let mut parents = Vec::new();
            let mut name = self.name()?;
            while self.take(".") {
                parents.push(name);
                name = self.name()?;
            }
            let column = self.rest_of_column(name, parents.len())?;
            columns.push(PathColumn { parents, column });
        }
        Ok(columns)
    }

    /// Parses all that follows a column's name.
    fn rest_of_column(&mut self, name: String, depth: usize) -> Result<Column, String> {
        let mut column = Column::new(name, self.column_type(depth)?);
        column.format = self.format(&column.kind)?;
        if self.audience == Audience::User {
            return Ok(column);
        }
        if self.take("DIGITS") {
            column.guarantee = Some(Guarantee::WholeDigits(self.number()?));
        } else if self.take("NANOS") {
            column.guarantee = Some(Guarantee::NanosecondRange);
        }
        if self.take("UNIT") {
            column.number_digits = Some(self.number()?);
        }
        if self.take("DEFAULT '") {
            column.default = Some(self.rest_of_quoted('\'')?);
        }
        Ok(column)
    }

    /// Parses the numbers that follow a type's name, as in `DECIMAL(12,2)`. Returns none if no bracket comes next.
    fn type_arguments(&mut self) -> Result<Vec<u16>, String> {
        let mut numbers = Vec::new();
        if !self.take("(") {
            return Ok(numbers);
        }
        while numbers.is_empty() || self.take(",") {
            numbers.push(self.number()?);
        }
        self.expect(")")?;
        Ok(numbers)
    }

    /// Parses a type, with each `[]` after it that makes it a list.
    fn column_type(&mut self, depth: usize) -> Result<Type, String> {
        let mut kind = self.base_type(depth)?;
        while self.take("[]") {
            kind = Type::List(kind.into());
            if depth + kind.depth() > MAX_DEPTH {
                return Err(too_deep());
            }
        }
        Ok(kind)
    }

    /// Parses a type that is not a list.
    fn base_type(&mut self, depth: usize) -> Result<Type, String> {
        match &*self.word().to_uppercase() {
            "BOOLEAN" | "BOOL" => Ok(Type::Boolean),
            "INTEGER" | "INT" | "SMALLINT" | "TINYINT" => Ok(Type::Integer),
            "BIGINT" | "LONG" => Ok(Type::BigInt),
            "DOUBLE" | "FLOAT" | "REAL" => {
                self.take_any(&["PRECISION", "precision"]);
                Ok(Type::Double)
            }
            "DECIMAL" | "NUMERIC" => self.rest_of_decimal(),
            "TEXT" | "STRING" | "VARCHAR" => {
                // A length, as in `VARCHAR(9)`, is accepted and ignored.
                self.type_arguments()?;
                Ok(Type::Text)
            }
            "JSON" | "JSONB" => Ok(Type::Json),
            "BYTES" | "BYTEA" | "BLOB" => Ok(Type::Bytes),
            "UUID" => Ok(Type::Uuid),
            "DATE" => Ok(Type::Date),
            "TIME" => Ok(Type::Time(self.second_digits()?.unwrap_or(6))),
            "TIMESTAMP" | "TIMESTAMPTZ" | "DATETIME" => Ok(Type::Timestamp(self.second_digits()?.unwrap_or(3))),
            "MAP" => self.rest_of_map(depth),
            "NULL" if self.audience == Audience::Catalog => Ok(Type::Null),
            "STRUCT" => self.rest_of_struct(depth),
            "" => Err(format!("expected a type: {TYPES}")),
            other => Err(format!("{} is not a type; use {TYPES}", cut(other, MAX_QUOTED_BYTES))),
        }
    }

    fn rest_of_decimal(&mut self) -> Result<Type, String> {
        const MAX_DIGITS: u16 = MAX_DECIMAL_DIGITS as u16;
        match self.type_arguments()?[..] {
            [digits @ 1..=MAX_DIGITS] => Ok(Type::Decimal(digits as u8, 0)),
            [digits @ 1..=MAX_DIGITS, scale] if scale <= digits => Ok(Type::Decimal(digits as u8, scale as u8)),
            _ => Err("give a decimal's digits, up to 38, and how many follow the point: DECIMAL(12,2)".into()),
        }
    }

    /// Parses the digits of a second that may follow `TIME` or `TIMESTAMP`.
    fn second_digits(&mut self) -> Result<Option<u8>, String> {
        match self.type_arguments()?[..] {
            [] => Ok(None),
            [digits @ (0 | 3 | 6 | 9)] => Ok(Some(digits as u8)),
            _ => Err("a time or a timestamp has 0, 3, 6 or 9 digits of a second".into()),
        }
    }

    fn rest_of_map(&mut self, depth: usize) -> Result<Type, String> {
        if depth >= MAX_DEPTH {
            return Err(too_deep());
        }
        let has_text_keys = self.take("(") && self.base_type(depth + 1)? == Type::Text && self.take(",");
        if !has_text_keys {
            return Err("the keys of a map are text, as in MAP(TEXT, BIGINT)".into());
        }
        let value = self.column_type(depth + 1)?;
        self.expect(")")?;
        Ok(Type::Map(value.into()))
    }

    fn rest_of_struct(&mut self, depth: usize) -> Result<Type, String> {
        if depth >= MAX_DEPTH {
            return Err(too_deep());
        }
        self.expect("(")?;
        let columns = self.columns(depth + 1)?;
        self.expect(")")?;
        Ok(Type::Struct(columns))
    }
}

fn too_deep() -> String {
    format!("types may be nested {MAX_DEPTH} deep; use JSON")
}

#[test]
fn written_columns_parse_again_and_mistakes_are_explained() {
    let given = r#"Id int,"a ""b""" varchar(9) , at datetime(0), p struct(x numeric(5,2)[], "1" double precision)[]"#;
    let stored = r#"Id INTEGER, "a ""b""" TEXT, at TIMESTAMP(0), p STRUCT(x DECIMAL(5,2)[], "1" DOUBLE)[]"#;
    assert_eq!(super::write_columns(&parse_columns(given).unwrap()), stored);
    assert_eq!(parse_columns(stored), parse_columns(given));
    let formatted = "d DATE FORMAT '%d %b ''%y', t TIMESTAMP(6) FORMAT '%s'";
    assert_eq!(super::write_columns(&parse_columns(formatted).unwrap()), formatted);
    let newer = "b BYTES, u UUID, t TIME, s TIME(3), m MAP(TEXT, STRUCT(a UUID)[])";
    assert_eq!(super::write_columns(&parse_columns(newer).unwrap()), newer);
    let learnt = "a NULL[], n BIGINT DIGITS 15 DEFAULT '7', t TIMESTAMP(6) NANOS UNIT 3, s TEXT DEFAULT '\"it''s\"'";
    assert_eq!(super::write_columns(&parse_stored_columns(learnt).unwrap()), learnt);
    for (text, cause) in [
        ("a NULL", "NULL is not a type"),
        ("a BIGINT DIGITS 15", "expected a comma"),
        ("a MAP(INT, INT)", "keys of a map are text"),
        (&format!("a {}", "MAP(".repeat(99)), "nested"),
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
