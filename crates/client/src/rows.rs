//! Deserializes a row of an answer into the caller's type.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::Value;

use crate::{Error, Result};

/// JSON has no number for these doubles, so the server writes them as strings.
const NON_FINITE: [(&str, f64); 3] = [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

/// Deserializes the JSON text of one row as a `T`.
///
/// It first tries plain `serde_json`, which is faster and keeps a `RawValue` exact. Only if that fails does it try to
/// read the strings in [`NON_FINITE`] as floats. If both tries fail, the error is that of the first.
pub fn decode<T: DeserializeOwned>(row: &str) -> Result<T> {
    let error = match serde_json::from_str::<T>(row) {
        Ok(decoded) => return Ok(decoded),
        Err(error) => error,
    };
    if let Ok(value) = serde_json::from_str::<Value>(row)
        && let Ok(decoded) = T::deserialize(NonFiniteDeserializer(value))
    {
        return Ok(decoded);
    }
    Err(Error::invalid(format!("a row is not a {}: {error}", std::any::type_name::<T>())))
}

/// Deserializes a JSON value as `serde_json` does, except that a string in [`NON_FINITE`] becomes a float wherever the
/// target type asks for a float.
struct NonFiniteDeserializer(Value);

impl<'de> Deserializer<'de> for NonFiniteDeserializer {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor),
            Value::Object(fields) => MapDeserializer::new(fields.into_iter().map(|(name, value)| (name, Self(value))))
                .deserialize_any(visitor),
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        match NON_FINITE.iter().find(|(name, _)| self.0 == *name) {
            Some((_, number)) => visitor.visit_f64(*number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, serde_json::Error> for NonFiniteDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[test]
fn a_double_that_is_not_finite_is_read_as_one_and_text_stays_text() {
    use std::collections::BTreeMap;
    let row: BTreeMap<String, (Option<f64>, String, Vec<f32>)> =
        decode(r#"{"a":["-Infinity","NaN",[1.5,"NaN"]]}"#).unwrap();
    assert_eq!(format!("{:?}", row["a"]), r#"(Some(-inf), "NaN", [1.5, NaN])"#);
    assert!(decode::<BTreeMap<String, i64>>(r#"{"a":"NaN"}"#).is_err());
}
