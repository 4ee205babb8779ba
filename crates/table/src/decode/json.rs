//! Takes JSON apart one level at a time, and leaves numbers as they were written.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::members::Members;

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

/// Shows `each` the name and the JSON of every member of an object, or the JSON of every item of a list.
pub fn each_part<'a>(text: &'a str, each: impl FnMut(&str, &'a str) -> Result<(), String>) -> Result<(), String> {
    each_part_left(Members::new(text), each)
}

/// The same, without those that `members` has found already.
#[inline]
pub fn each_part_left<'a>(
    mut members: Members<'a>,
    mut each: impl FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<(), String> {
    while let Some((name, raw)) = members.next() {
        each(name, raw)?;
    }
    if members.has_ended() { Ok(()) } else { each_part_after(members.found, members.text, &mut each) }
}

fn each_part_after<'a>(
    shown: usize,
    text: &'a str,
    each: &mut dyn FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<(), String> {
    let (mut input, mut parts) = (serde_json::Deserializer::from_str(text), Parts { each, shown, refusal: None });
    let parsed = input.deserialize_any(&mut parts).and_then(|()| input.end());
    parsed.map_err(|error| parts.refusal.unwrap_or_else(|| format!("the value is not valid JSON: {error}")))
}

struct Parts<F> {
    each: F,
    /// So many more were shown before.
    shown: usize,
    refusal: Option<String>,
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Parts<F> {
    fn show<E: de::Error>(&mut self, name: &str, raw: &'a RawValue) -> Result<(), E> {
        if let Some(fewer) = self.shown.checked_sub(1) {
            self.shown = fewer;
            return Ok(());
        }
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

#[test]
fn the_quick_way_finds_and_refuses_what_the_general_parser_does() {
    let sound = r#"{"id":-120.50,"a long näme, and more":"text that is long", "e\n" : "\u00e9\"" ,"z":0,"t":true,"l":[1,{"b":null}],"x":1e3}"#;
    let pieces = [
        "\"", "\\", ",", ":", "{", "}", "[", "]", " ", "\n", "\u{1}", "\0", "0", "7", "-", ".", "e", "é", "null",
        "\\ud800",
    ];
    let (mut random, mut valid) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let mut text = String::from([sound, r#"{"a":1,"b":"c"}"#, "{}"][random.usize(..3)]);
        for _ in 0..random.usize(..3) {
            let at = text.floor_char_boundary(random.usize(..=text.len()));
            let end = text.ceil_char_boundary((at + random.usize(..3)).min(text.len()));
            text.replace_range(at..end, random.choice(pieces).filter(|_| random.bool()).unwrap_or_default());
        }
        let [mut quick, mut general] = [Vec::new(), Vec::new()];
        let note = |parts: &mut Vec<String>, name: &str, raw: &str| {
            parts.push(format!("{name} is {raw}"));
            Ok(())
        };
        let mut members = Members::new(&text);
        for (at, name) in [["id", "a long näme, and more"], ["a", "b"]][random.usize(..2)].into_iter().enumerate() {
            let Some(raw) = members.next_after(&Members::head(name, at == 0).unwrap()) else { break };
            note(&mut quick, name, raw).unwrap();
        }
        let result = each_part_left(members, |name, raw| note(&mut quick, name, raw));
        assert_eq!(result, each_part_after(0, &text, &mut |name, raw| note(&mut general, name, raw)), "{text}");
        assert_eq!(quick, general, "{text}");
        valid += u32::from(result.is_ok());
    }
    assert!((10_000..40_000).contains(&valid), "{valid}");
}
