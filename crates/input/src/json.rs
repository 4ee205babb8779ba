//! JSON values as records. A value keeps its text, so no number is rounded and no field moves.

use std::borrow::Cow;
use std::io::BufRead;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use weirgate_api::Record;
use weirgate_api::json::make_valid;

use crate::text::as_text;
use crate::{Error, ITEM_BYTES, Notes, key, too_long};

pub fn record(bytes: &[u8], key_fields: &[String], notes: &mut Notes) -> Result<Record, String> {
    let parse = |text: &str| -> Result<Record, String> {
        let key = match key_fields {
            [] => serde_json::from_str::<&RawValue>(text).map(|_| None).map_err(not_json)?,
            _ => key_of(text, key_fields)?,
        };
        Ok(Record { key, value: Some(Bytes::copy_from_slice(text.as_bytes())), ..Record::default() })
    };
    let text = as_text(bytes)?;
    parse(text).or_else(|cause| {
        let record = parse(&make_valid(text).ok_or(cause)?)?;
        notes.add_once(
            "JSON has no NaN, Infinity or half of a character, so they are written as \"NaN\", \"Infinity\" and U+FFFD",
        );
        Ok(record)
    })
}

/// Parses one value and keeps nothing of it. It allows for what [`make_valid`] mends.
pub fn check(bytes: &[u8]) -> Result<IgnoredAny, serde_json::Error> {
    serde_json::from_slice(bytes).or_else(|error| match str::from_utf8(bytes).ok().and_then(make_valid) {
        Some(valid) => serde_json::from_str(&valid),
        None => Err(error),
    })
}

/// serde_json's message, without its line number, which counts from the start of the value.
pub fn describe(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

fn not_json(error: serde_json::Error) -> String {
    match error.is_data() {
        true => "it is not a JSON object, so it has no field for --key-field".into(),
        false => format!("it is not JSON ({}); mend it, or give --input lines for plain text", describe(&error)),
    }
}

/// `None` if every key field is null.
pub fn key_of(text: &str, key_fields: &[String]) -> Result<Option<Bytes>, String> {
    let fields: Fields<'_> = serde_json::from_str(text).map_err(not_json)?;
    let values = key_fields.iter().map(|name| key_text(name, fields.find(name)?)).collect::<Result<Vec<_>, _>>()?;
    let has_key = values.iter().any(Option::is_some);
    Ok(has_key.then(|| key::join(&values.into_iter().map(Option::unwrap_or_default).collect::<Vec<_>>())))
}

fn key_text<'a>(name: &str, value: &'a RawValue) -> Result<Option<Cow<'a, str>>, String> {
    match value.get().as_bytes() {
        b"null" => Ok(None),
        [b'"', ..] => serde_json::from_str(value.get()).map(|Text(text)| Some(text)).map_err(not_json),
        [b'{' | b'[', ..] => {
            Err(format!("the key field {name:?} is an object or a list; name a field inside it, as in {name}.id"))
        }
        _ => Ok(Some(value.get().into())),
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's fields, with their values unparsed.
struct Fields<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'a> Fields<'a> {
    /// A name with dots that is no field here leads into nested objects.
    fn find(&self, name: &str) -> Result<&'a RawValue, String> {
        let names = || self.0.iter().map(|(Text(name), _)| &**name);
        if let Some(index) = key::find(names(), name)? {
            return Ok(self.0[index].1);
        }
        if let Some((outer, inner)) = name.split_once('.')
            && let Some(index) = key::find(names(), outer)?
            && let Ok(nested) = serde_json::from_str::<Fields<'a>>(self.0[index].1.get())
        {
            return nested.find(inner);
        }
        Err(key::missing(names(), name))
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

/// Cuts a stream into the elements of its outermost arrays, and any values between those.
/// It only finds where each ends; serde_json then judges it.
pub struct Values<R> {
    input: R,
    line: u64,
    expects: Expects,
    value: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Expects {
    TopValue,
    FirstElement,
    Element,
    Comma,
}

impl<R: BufRead> Values<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: 1, expects: Expects::TopValue, value: Vec::new() }
    }

    fn peek(&mut self) -> Result<Option<u8>, Error> {
        Ok(self.input.fill_buf().map_err(|error| Error::at(self.line, error))?.first().copied())
    }

    fn step(&mut self, byte: u8) {
        self.line += u64::from(byte == b'\n');
        self.input.consume(1);
    }

    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>, Error> {
        loop {
            let Some(byte) = self.peek()? else {
                let is_whole = self.expects == Expects::TopValue;
                return if is_whole {
                    Ok(None)
                } else {
                    Err(Error::at(self.line, "the array has no closing `]`; the file may be cut short"))
                };
            };
            self.expects = match (self.expects, byte) {
                (same, _) if byte.is_ascii_whitespace() => same,
                (Expects::TopValue, b'[') => Expects::FirstElement,
                (Expects::FirstElement | Expects::Comma, b']') => Expects::TopValue,
                (Expects::Comma, b',') => Expects::Element,
                (Expects::Comma, _) => return Err(Error::at(self.line, "a `,` or `]` is missing before this value")),
                (_, b',' | b']' | b'}') => {
                    return Err(Error::at(self.line, format!("a value is missing before `{}`", byte as char)));
                }
                (expects, _) => {
                    self.expects = if expects == Expects::TopValue { expects } else { Expects::Comma };
                    return self.value().map(Some);
                }
            };
            self.step(byte);
        }
    }

    /// Line breaks and indentation are dropped, so that the value is one line.
    fn value(&mut self) -> Result<(u64, &[u8]), Error> {
        let (first_line, mut depth, mut strings) = (self.line, 0usize, Strings::default());
        self.value.clear();
        while let Some(byte) = self.peek()? {
            let is_structure = strings.is_outside(byte);
            if is_structure && depth == 0 && (byte.is_ascii_whitespace() || b",]}".contains(&byte)) {
                break;
            }
            self.step(byte);
            self.value.push(byte);
            if self.value.len() > ITEM_BYTES {
                return Err(Error::at(first_line, too_long()));
            }
            match byte {
                b'{' | b'[' if is_structure => depth += 1,
                b'}' | b']' if is_structure && depth == 1 => break,
                b'}' | b']' if is_structure => depth -= 1,
                _ => {}
            }
        }
        // Only what is valid is squeezed, or `1 2` would become `12`.
        if self.line > first_line && check(&self.value).is_ok() {
            let mut strings = Strings::default();
            self.value.retain(|byte| !(strings.is_outside(*byte) && byte.is_ascii_whitespace()));
        }
        Ok((first_line, &self.value))
    }
}

#[derive(Default)]
struct Strings {
    is_inside: bool,
    is_escaped: bool,
}

impl Strings {
    /// Whether the next byte is no part of a string.
    fn is_outside(&mut self, byte: u8) -> bool {
        let is_quote = byte == b'"' && !self.is_escaped;
        self.is_escaped = self.is_inside && byte == b'\\' && !self.is_escaped;
        self.is_inside ^= is_quote;
        !self.is_inside && !is_quote
    }
}
