//! Takes JSON apart one level at a time, and leaves numbers as they were written.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

pub enum Value<'a> {
    Null,
    Boolean,
    Number(&'a str),
    Text(Cow<'a, str>),
    List,
    Object,
}

impl<'a> Value<'a> {
    /// `raw` is one valid JSON value.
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

/// Shows `each` the name and the JSON of every member of an object, or the JSON of every item of a list.
pub fn each_part<'a>(text: &'a str, each: impl FnMut(&str, &'a str) -> Result<(), String>) -> Result<(), String> {
    let (mut input, mut parts) = (serde_json::Deserializer::from_str(text), Parts { each, refusal: None });
    let parsed = input.deserialize_any(&mut parts).and_then(|()| input.end());
    parsed.map_err(|error| parts.refusal.unwrap_or_else(|| format!("the value is not valid JSON: {error}")))
}

struct Parts<F> {
    each: F,
    refusal: Option<String>,
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Parts<F> {
    fn show<E: de::Error>(&mut self, name: &str, raw: &'a RawValue) -> Result<(), E> {
        (self.each)(name, raw.get()).map_err(|refusal| {
            self.refusal = Some(refusal);
            E::custom("")
        })
    }
}

impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Visitor<'a> for &mut Parts<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((Name(name), raw)) = members.next_entry()? {
            self.show(&name, raw)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(raw) = items.next_element()? {
            self.show("", raw)?;
        }
        Ok(())
    }
}

/// A record's value as the text of what may be an object.
pub fn object_in(value: &[u8]) -> Result<&str, String> {
    let text =
        str::from_utf8(value).map_err(|_| "the value is not UTF-8 text")?.trim_start_matches('\u{feff}').trim_ascii();
    match text.as_bytes().first() {
        Some(b'{') => Ok(text),
        Some(_) => Err("the value is not a JSON object".into()),
        None => Err("the value is empty".into()),
    }
}
