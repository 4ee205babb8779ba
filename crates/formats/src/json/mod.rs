//! Takes JSON apart one level at a time. Numbers stay as the text that was written, so no digit is lost.
//!
//! A *part* is a member of an object, or an item of a list.

mod members;

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

pub use self::members::MemberScanner;

/// The type of one JSON value, with its content if it is a number or a string.
pub enum JsonValue<'a> {
    Null,
    Boolean,
    /// Holds the number as it was written.
    Number(&'a str),
    /// Holds the string without its quotes, and with its escapes decoded.
    Text(Cow<'a, str>),
    List,
    Object,
}

impl<'a> JsonValue<'a> {
    /// Classifies `raw`, which must be one valid JSON value. Fails if a string's escapes are not valid Unicode.
    #[inline]
    pub fn of(raw: &'a str) -> Result<Self, String> {
        Ok(match raw.as_bytes().first() {
            Some(b'"') if !raw.contains('\\') => Self::Text(raw[1..raw.len() - 1].into()),
            Some(b'"') => Self::Text(serde_json::from_str(raw).map_err(|_| "it has half of a surrogate pair")?),
            Some(b'{') => Self::Object,
            Some(b'[') => Self::List,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'n') | None => Self::Null,
            Some(_) => Self::Number(raw),
        })
    }
}

/// Calls `visit` with the name and the JSON of each part of an object or a list. A list's items have empty names.
///
/// It stops at the first error from `visit`, or where the JSON is not valid.
pub fn each_part<'a>(text: &'a str, visit: impl FnMut(&str, &'a str) -> Result<(), String>) -> Result<(), String> {
    each_remaining_part(MemberScanner::new(text), visit)
}

/// Returns the name and the JSON of each part of an object or a list. Returns `None` for any other text.
pub fn parts_of(json: &str) -> Option<Vec<(String, &str)>> {
    if !json.starts_with(['{', '[']) {
        return None;
    }
    let mut parts = Vec::new();
    let add = |name: &str, raw| {
        parts.push((name.to_owned(), raw));
        Ok(())
    };
    each_part(json, add).ok()?;
    Some(parts)
}

/// Returns true if `text` is one valid JSON value.
pub fn is_valid(text: &str) -> bool {
    serde_json::from_str::<de::IgnoredAny>(text).is_ok()
}

/// Returns the text of a JSON string, and any other JSON as it is written.
pub fn unquoted(raw: &str) -> Cow<'_, str> {
    let is_string = raw.len() >= 2 && raw.starts_with('"') && raw.ends_with('"');
    if is_string && let Ok(JsonValue::Text(text)) = JsonValue::of(raw) { text } else { raw.into() }
}

/// Works like [`each_part`], but leaves out the members that `scanner` has already returned.
#[inline]
pub fn each_remaining_part<'a>(
    mut scanner: MemberScanner<'a>,
    mut visit: impl FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<(), String> {
    while let Some((name, raw)) = scanner.next_member() {
        visit(name, raw)?;
    }
    if scanner.finish() {
        return Ok(());
    }
    each_part_by_general_parser(scanner.text, scanner.members_found, &mut visit)
}

/// Parses `text` from its start with `serde_json`, and calls `visit` for each part after the first `parts_to_skip`.
fn each_part_by_general_parser<'a>(
    text: &'a str,
    parts_to_skip: usize,
    visit: &mut dyn FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<(), String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let mut visitor = PartVisitor { visit, parts_to_skip, visit_error: None };
    let parsed = parser.deserialize_any(&mut visitor).and_then(|()| parser.end());
    parsed.map_err(|error| visitor.visit_error.unwrap_or_else(|| format!("the value is not valid JSON: {error}")))
}

/// Passes each part that serde finds to the callback `visit`.
struct PartVisitor<F> {
    visit: F,
    /// This many more parts are to be skipped, because the fast scanner has already returned them.
    parts_to_skip: usize,
    /// The error that `visit` returned. It is kept here, because serde would add a line and a column to its text.
    visit_error: Option<String>,
}

/// A member's name, which is borrowed from the input unless it has an escape.
#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> PartVisitor<F> {
    fn visit_part<E: de::Error>(&mut self, name: &str, raw: &'a RawValue) -> Result<(), E> {
        if self.parts_to_skip > 0 {
            self.parts_to_skip -= 1;
            return Ok(());
        }
        if let Err(error) = (self.visit)(name, raw.get()) {
            self.visit_error = Some(error);
            // This error only stops the parser. The caller reports `visit_error` instead.
            return Err(E::custom(""));
        }
        Ok(())
    }
}

impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Visitor<'a> for &mut PartVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((Name(name), raw)) = members.next_entry()? {
            self.visit_part(&name, raw)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(raw) = items.next_element()? {
            self.visit_part("", raw)?;
        }
        Ok(())
    }
}

/// Returns a record's value as text, without a byte order mark or the spaces around it.
///
/// Fails unless the text begins as a JSON object does. The rest of the text is not checked.
pub fn object_text(value: &[u8]) -> Result<&str, String> {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    let text = str::from_utf8(value).map_err(|_| "the value is not UTF-8 text")?;
    let text = text.trim_start_matches(BYTE_ORDER_MARK).trim_ascii();
    match text.as_bytes().first() {
        Some(b'{') => Ok(text),
        Some(_) => Err("the value is not a JSON object".into()),
        None => Err("the value is empty".into()),
    }
}

#[test]
fn the_fast_scanner_finds_and_refuses_what_the_general_parser_does() {
    let sound = r#"{"id":-120.50,"a long näme, and more":"text that is long", "e\n" : "\u00e9\"" ,"z":0,"t":true,"l":[1,{"b":null}],"x":1e3}"#;
    let pieces = [
        "\"", "\\", ",", ":", "{", "}", "[", "]", " ", "\n", "\u{1}", "\0", "0", "7", "-", ".", "e", "é", "null",
        "\\ud800",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut valid = 0;
    for _ in 0..50_000 {
        let mut text = String::from([sound, r#"{"a":1,"b":"c"}"#, "{}"][random.usize(..3)]);
        for _ in 0..random.usize(..3) {
            let at = text.floor_char_boundary(random.usize(..=text.len()));
            let end = text.ceil_char_boundary((at + random.usize(..3)).min(text.len()));
            let piece = random.choice(pieces).unwrap();
            text.replace_range(at..end, if random.bool() { piece } else { "" });
        }
        let mut quick = Vec::new();
        let mut general = Vec::new();
        let note = |parts: &mut Vec<String>, name: &str, raw: &str| {
            parts.push(format!("{name} is {raw}"));
            Ok(())
        };
        let mut scanner = MemberScanner::new(&text);
        for (at, name) in [["id", "a long näme, and more"], ["a", "b"]][random.usize(..2)].into_iter().enumerate() {
            let Some(raw) = scanner.next_value_after(&MemberScanner::prefix(name, at).unwrap()) else { break };
            note(&mut quick, name, raw).unwrap();
        }
        let result = each_remaining_part(scanner, |name, raw| note(&mut quick, name, raw));
        let expected = each_part_by_general_parser(&text, 0, &mut |name, raw| note(&mut general, name, raw));
        assert_eq!(result, expected, "{text}");
        assert_eq!(quick, general, "{text}");
        if result.is_ok() {
            valid += 1;
        }
    }
    assert!((10_000..40_000).contains(&valid), "{valid}");
}
