//! Reads the payload of Kafka Connect's JSON, by its schema and in one pass.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use weirgate_api::text::cut;

use crate::json::{self, JsonValue, MemberScanner};
use crate::tree::{Kind, Node, Record, Tree};
use crate::value::{Allowance, MAX_VALUES, Value};
use crate::{cells, resolve};

const NOT_JSON: &str = "the payload is not valid JSON";
const MAX_QUOTED_BYTES: usize = 60;

/// Says how much of a payload is given types.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    All,
    /// The `source` in a Debezium envelope stays untyped, which saves time.
    WithoutSource,
}

struct Input<'a> {
    tree: &'a Tree,
    scanner: MemberScanner<'a>,
    allowance: Allowance,
}

/// Reads a payload of the type `root`. A schema is a tree of limited depth, so that limits the recursion.
pub fn read<'a>(tree: &'a Tree, root: &'a Node, payload: &'a str, detail: Detail) -> Result<Value<'a>, String> {
    if !matches!(root.kind, Kind::Record(_) | Kind::Array(_) | Kind::Map(_)) && !json::is_valid(payload) {
        return Err(NOT_JSON.into());
    }
    let mut input = Input { tree, scanner: MemberScanner::new(payload), allowance: Allowance(MAX_VALUES) };
    let value = input.value(root, detail)?;
    if input.scanner.is_at_end() { Ok(value) } else { Err(NOT_JSON.into()) }
}

/// Converts the JSON of one value that is not a list or an object. Returns `None` if it is not of the type `kind`.
#[inline]
pub fn read_scalar<'a>(kind: &Kind, raw: &'a str) -> Option<Value<'a>> {
    Some(match (kind, JsonValue::of(raw).ok()?) {
        (_, JsonValue::Null) => Value::Null,
        (Kind::Boolean, JsonValue::Boolean) => Value::Boolean(raw == "true"),
        (Kind::Int | Kind::Long, JsonValue::Number(text)) => Value::Integer(cells::integer(text)?),
        (Kind::Float | Kind::Double, JsonValue::Number(text)) => Value::Double(text.parse().ok()?),
        (Kind::Float | Kind::Double, JsonValue::Text(text)) => Value::Double(cells::non_finite(&text)?),
        (Kind::String, JsonValue::Text(text)) => Value::Text(text),
        (Kind::Bytes, JsonValue::Text(text)) => Value::Bytes(BASE64_STANDARD.decode(&*text).ok()?.into()),
        // With `decimal.format=NUMERIC`, a decimal is a number, though its schema says bytes.
        (Kind::Bytes, JsonValue::Number(_)) => Value::Untyped(raw),
        _ => return None,
    })
}

/// Reads a decimal that Connect has written with no schema, and returns its digits. `scale` is the column's.
///
/// Returns `None` if `raw` is neither a string of base64, nor an object with such a `value` and its own `scale`.
pub fn read_untyped_decimal(raw: &str, scale: u8) -> Option<String> {
    let value = Value::Untyped(raw);
    let (unscaled, scale) = if raw.starts_with('{') {
        (value.field("value")?.to_plain_text().into_owned(), value.field("scale")?.to_plain_text().parse().ok()?)
    } else {
        (raw.starts_with('"').then(|| json::unquoted(raw))?.into_owned(), i64::from(scale))
    };
    let bytes = BASE64_STANDARD.decode(unscaled).ok().filter(|bytes| !bytes.is_empty())?;
    Some(resolve::decimal(&bytes, scale, &mut Allowance(MAX_VALUES)).ok()?.to_json())
}

impl<'a> Input<'a> {
    #[inline]
    fn raw(&mut self) -> Result<&'a str, &'static str> {
        if self.scanner.take_token("null") { Ok("null") } else { self.scanner.take_value().ok_or(NOT_JSON) }
    }

    #[inline]
    fn takes(&mut self, byte: u8) -> bool {
        self.scanner.take(byte).is_some()
    }

    #[inline]
    fn expect(&mut self, byte: u8) -> Result<(), &'static str> {
        self.scanner.take(byte).ok_or(NOT_JSON)
    }

    /// Calls `read_part` for each part of a list or an object whose opening bracket has been consumed.
    #[inline]
    fn each_part(
        &mut self,
        closing: u8,
        mut read_part: impl FnMut(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        if self.takes(closing) {
            return Ok(());
        }
        loop {
            self.allowance.spend(1)?;
            read_part(self)?;
            if !self.takes(b',') {
                return Ok(self.expect(closing)?);
            }
        }
    }

    /// Reads a member's name, and the colon after it.
    #[inline]
    fn name(&mut self) -> Result<Cow<'a, str>, String> {
        let JsonValue::Text(name) = JsonValue::of(self.raw()?)? else { return Err(NOT_JSON.into()) };
        self.expect(b':')?;
        Ok(name)
    }

    fn value(&mut self, node: &'a Node, detail: Detail) -> Result<Value<'a>, String> {
        let value = match &node.kind {
            Kind::Record(index) if self.takes(b'{') => self.rest_of_struct(&self.tree.records[*index], detail)?,
            Kind::Array(item) if self.takes(b'[') => self.rest_of_list(item)?,
            Kind::Map(value) if self.takes(b'{') => self.rest_of_map(value)?,
            Kind::Map(value) if self.takes(b'[') => self.rest_of_pairs(value)?,
            kind => {
                let raw = self.raw()?;
                let misfit = || format!("{} is not of the type that its schema gives", cut(raw, MAX_QUOTED_BYTES));
                read_scalar(kind, raw).ok_or_else(misfit)?
            }
        };
        match node.logical {
            Some(logical) => logical.apply(value, &mut self.allowance),
            None => Ok(value),
        }
    }

    fn rest_of_struct(&mut self, record: &'a Record, detail: Detail) -> Result<Value<'a>, String> {
        self.allowance.spend(record.cost)?;
        let mut values = vec![Value::Null; record.fields.len()];
        let mut next = 0;
        self.each_part(b'}', |input| {
            let name = input.name()?;
            let is_next = record.fields.get(next).is_some_and(|field| field.name == name);
            let index = if is_next { Some(next) } else { record.index_of(&name) };
            let index = index.ok_or_else(|| format!("{} is not in its schema", cut(&name, MAX_QUOTED_BYTES)))?;
            let node = &record.fields[index].node;
            values[index] = if detail == Detail::WithoutSource && name == "source" {
                Value::Untyped(input.raw()?)
            } else {
                input.value(node, Detail::All).map_err(|cause| format!("{name}: {cause}"))?
            };
            next = index + 1;
            Ok(())
        })?;
        Ok(Value::Struct(record, values.into()))
    }

    fn rest_of_list(&mut self, item: &'a Node) -> Result<Value<'a>, String> {
        let mut items = Vec::new();
        self.each_part(b']', |input| {
            items.push(input.value(item, Detail::All)?);
            Ok(())
        })?;
        Ok(Value::List(items))
    }

    fn rest_of_map(&mut self, value: &'a Node) -> Result<Value<'a>, String> {
        let mut entries = Vec::new();
        self.each_part(b'}', |input| {
            let key = input.name()?;
            entries.push((key, input.value(value, Detail::All)?));
            Ok(())
        })?;
        Ok(Value::map(entries))
    }

    /// Reads a map whose keys are not strings, which Connect writes as a list of pairs.
    fn rest_of_pairs(&mut self, value: &'a Node) -> Result<Value<'a>, String> {
        let mut entries = Vec::new();
        self.each_part(b']', |input| {
            input.expect(b'[')?;
            let key = json::unquoted(input.raw()?);
            input.expect(b',')?;
            entries.push((key, input.value(value, Detail::All)?));
            Ok(input.expect(b']')?)
        })?;
        Ok(Value::map(entries))
    }
}
