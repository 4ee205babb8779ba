//! A decoded key or value, and its JSON.

use std::borrow::Cow;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use uuid::Uuid;
use weirgate_api::json::write_string;

use crate::json;
use crate::times::{self, UnixTime};
use crate::tree::Record;

/// Values may be nested this deep.
pub(crate) const MAX_NESTING: usize = 100;
/// One record may have this many values, at all depths.
pub(crate) const MAX_VALUES: usize = 2 << 20;

/// A decoded value. It borrows from the record's bytes, and from the writer's schema.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    #[default]
    Null,
    Boolean(bool),
    Integer(i64),
    Double(f64),
    /// The number is `digits` divided by ten to the power of `scale`.
    Decimal {
        digits: i128,
        scale: i32,
    },
    /// The text of a decimal that is too long for [`Self::Decimal`].
    LongDecimal(String),
    Text(Cow<'a, str>),
    /// The valid JSON in a field whose type is JSON.
    Json(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Uuid(Uuid),
    /// Holds days since 1970.
    Date(i64),
    /// Holds nanoseconds since midnight.
    Time(i64),
    Timestamp(UnixTime),
    List(Vec<Self>),
    /// The entries are sorted by key, and no key comes twice.
    Map(Vec<(Cow<'a, str>, Self)>),
    /// Holds one value for each of the record's fields.
    Struct(&'a Record, Box<[Self]>),
    /// JSON for which the writer gave no types. It may not have been checked yet.
    Untyped(&'a str),
}

/// Counts down the values that one record may still have, so that a small record cannot take much memory or time.
pub(crate) struct Allowance(pub usize);

impl Allowance {
    #[inline]
    pub fn spend(&mut self, values: usize) -> Result<(), String> {
        self.0 = self.0.checked_sub(values).ok_or("it has too many values")?;
        Ok(())
    }
}

pub(crate) fn too_deep() -> String {
    format!("it is nested more than {MAX_NESTING} deep")
}

/// Sorts a map's entries by key. Of two entries with one key, it keeps the later.
pub fn sorted_entries<K: Ord, V>(mut entries: Vec<(K, V)>) -> Vec<(K, V)> {
    entries.reverse();
    entries.sort_by(|(one, _), (other, _)| one.cmp(other));
    entries.dedup_by(|(one, _), (other, _)| one == other);
    entries
}

/// Writes a number whose digits, with their sign, are to be divided by ten to the power of `scale`.
pub(crate) fn decimal_text(digits: &str, scale: i32) -> String {
    let Ok(places @ 1..) = usize::try_from(scale) else {
        let zeros = if digits == "0" { 0 } else { scale.unsigned_abs() as usize };
        return format!("{digits}{}", "0".repeat(zeros));
    };
    let (sign, unsigned) = digits.strip_prefix('-').map_or(("", digits), |unsigned| ("-", unsigned));
    let padded = "0".repeat((places + 1).saturating_sub(unsigned.len())) + unsigned;
    let (whole, fraction) = padded.split_at(padded.len() - places);
    format!("{sign}{whole}.{fraction}")
}

impl<'a> Value<'a> {
    pub fn map(entries: Vec<(Cow<'a, str>, Self)>) -> Self {
        Self::Map(sorted_entries(entries))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::Untyped("null"))
    }

    /// Returns a field of a struct, or a member of an untyped object.
    pub fn field(&self, name: &str) -> Option<Cow<'_, Self>> {
        match self {
            Self::Struct(record, values) => Some(Cow::Borrowed(&values[record.index_of(name)?])),
            Self::Untyped(object) => {
                let (_, raw) = json::parts_of(object)?.into_iter().rfind(|(member, _)| member == name)?;
                Some(Cow::Owned(Self::Untyped(raw)))
            }
            _ => None,
        }
    }

    pub fn to_json(&self) -> String {
        let mut out = Vec::new();
        self.write_json(&mut out);
        String::from_utf8(out).expect("only text is written")
    }

    /// Returns the text of a value that JSON writes as a string, and the JSON of any other.
    pub fn to_plain_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Untyped(raw) => json::unquoted(raw),
            _ => json::unquoted(&self.to_json()).into_owned().into(),
        }
    }

    /// Appends the value as JSON. Numbers keep every digit, bytes are in base64, and dates and times are in ISO 8601.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        // Writing to a `Vec` cannot fail.
        let _ = self.try_write_json(out);
    }

    fn try_write_json(&self, out: &mut Vec<u8>) -> std::io::Result<()> {
        match self {
            Self::Null => out.extend_from_slice(b"null"),
            Self::Boolean(value) => serde_json::to_writer(out, value)?,
            Self::Integer(value) => serde_json::to_writer(out, value)?,
            Self::Double(value) if value.is_finite() => serde_json::to_writer(out, value)?,
            Self::Double(f64::INFINITY) => write_string(out, "Infinity"),
            Self::Double(f64::NEG_INFINITY) => write_string(out, "-Infinity"),
            Self::Double(_) => write_string(out, "NaN"),
            Self::Decimal { digits, scale } => out.extend(decimal_text(&digits.to_string(), *scale).bytes()),
            Self::LongDecimal(text) => out.extend_from_slice(text.as_bytes()),
            Self::Text(text) => write_string(out, text),
            Self::Json(text) => write_on_one_line(out, text),
            Self::Untyped(text) => write_on_one_line(out, text),
            Self::Bytes(bytes) => write!(out, "\"{}\"", BASE64_STANDARD.encode(bytes))?,
            Self::Uuid(id) => write!(out, "\"{id}\"")?,
            Self::Date(days) => match times::date_of(*days) {
                Some(date) => write!(out, "\"{date}\"")?,
                None => write!(out, "\"{days} days from 1970\"")?,
            },
            Self::Time(nanos) => write_string(out, &times::write_time_of_day(*nanos)),
            Self::Timestamp(time) => write!(out, "\"{time}\"")?,
            Self::List(items) => write_list(out, items),
            Self::Map(entries) => write_object(out, entries.iter().map(|(key, value)| (&**key, value))),
            Self::Struct(record, values) => write_object(out, record.names().zip(values)),
        }
        Ok(())
    }
}

/// Appends JSON without its line breaks, which can only be spacing.
fn write_on_one_line(out: &mut Vec<u8>, json: &str) {
    out.extend(json.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
}

fn write_list(out: &mut Vec<u8>, items: &[Value<'_>]) {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        item.write_json(out);
    }
    out.push(b']');
}

pub(crate) fn write_object<'v, 'a: 'v>(out: &mut Vec<u8>, members: impl IntoIterator<Item = (&'v str, &'v Value<'a>)>) {
    out.push(b'{');
    for (index, (name, value)) in members.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_string(out, name);
        out.push(b':');
        value.write_json(out);
    }
    out.push(b'}');
}

#[test]
fn a_decimal_is_written_with_all_its_places() {
    let written = [("-1234", 2), ("5", 3), ("-5", 1), ("12", 0), ("12", -2), ("0", -2), ("1230", 2)];
    assert_eq!(
        written.map(|(digits, scale)| decimal_text(digits, scale)),
        ["-12.34", "0.005", "-0.5", "12", "1200", "0", "12.30"]
    );
}
