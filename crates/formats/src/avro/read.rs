//! Reads a value in Avro's binary encoding.

use std::borrow::Cow;

use crate::tree::TEXT_BYTES_PER_VALUE;
use crate::tree::{Kind, Node, Tree};
use crate::value::{Allowance, MAX_NESTING, MAX_VALUES, Value, too_deep};
use crate::zigzag::{CUT_SHORT, take_bytes, take_long};

/// A record may have this many values for each of its bytes. Only nulls and empty records take no bytes at all.
const VALUES_PER_BYTE: usize = 32;
/// It may have this many more, so that a record of nothing but nulls can be read.
const SPARE_VALUES: usize = 1024;

struct Input<'a> {
    tree: &'a Tree,
    rest: &'a [u8],
    allowance: Allowance,
}

/// Reads one value of the type `root`, which must take all of `bytes`.
pub fn read<'a>(tree: &'a Tree, root: &'a Node, bytes: &'a [u8]) -> Result<Value<'a>, String> {
    let allowance = Allowance(MAX_VALUES.min(SPARE_VALUES + VALUES_PER_BYTE * bytes.len()));
    let mut input = Input { tree, rest: bytes, allowance };
    let value = input.value(root, 0)?;
    if !input.rest.is_empty() {
        return Err(format!("{} left over", weirgate_api::text::count(input.rest.len() as u64, "byte")));
    }
    Ok(value)
}

impl<'a> Input<'a> {
    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], &'static str> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(CUT_SHORT)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn text(&mut self) -> Result<&'a str, &'static str> {
        str::from_utf8(take_bytes(&mut self.rest)?).map_err(|_| "a string is not UTF-8")
    }

    /// Takes an index, and returns that one of `choices`.
    #[inline(always)]
    fn choice<T>(&mut self, choices: &'a [T], what: &str) -> Result<&'a T, String> {
        let index = take_long(&mut self.rest)?;
        let chosen = usize::try_from(index).ok().and_then(|index| choices.get(index));
        chosen.ok_or_else(|| format!("there is no {what} {index}"))
    }

    /// Reads one value. It is inlined into the loops over fields and items, so that a scalar costs no call.
    #[inline(always)]
    fn value(&mut self, mut node: &'a Node, depth: usize) -> Result<Value<'a>, String> {
        if let Kind::Union(branches) = &node.kind
            && branches.len() == 2
            && branches.iter().any(|branch| matches!(branch.kind, Kind::Null))
        {
            node = self.choice(branches, "branch")?;
        }
        let value = match &node.kind {
            Kind::Null => Value::Null,
            Kind::Boolean => match self.array()? {
                [byte @ (0 | 1)] => Value::Boolean(byte == 1),
                [byte] => return Err(format!("{byte} is not a boolean")),
            },
            Kind::Int => {
                let value = take_long(&mut self.rest)?;
                Value::Integer(i32::try_from(value).map_err(|_| "an int is too large")?.into())
            }
            Kind::Long => Value::Integer(take_long(&mut self.rest)?),
            Kind::Float => Value::Double(f32::from_le_bytes(self.array()?).into()),
            Kind::Double => Value::Double(f64::from_le_bytes(self.array()?)),
            Kind::Bytes => Value::Bytes(take_bytes(&mut self.rest)?.into()),
            Kind::Fixed(len) => Value::Bytes(self.rest.split_off(..*len).ok_or(CUT_SHORT)?.into()),
            Kind::String => Value::Text(self.text()?.into()),
            Kind::Enum(symbols) => {
                let symbol = self.choice(symbols, "symbol")?;
                self.allowance.spend(symbol.len() / TEXT_BYTES_PER_VALUE)?;
                Value::Text(symbol.into())
            }
            _ if depth > MAX_NESTING => return Err(too_deep()),
            Kind::Array(item) => self.list(item, depth + 1)?,
            Kind::Map(value) => self.map(value, depth + 1)?,
            Kind::Union(branches) => self.union(branches, depth)?,
            Kind::Record(index) => self.record(*index, depth + 1)?,
        };
        match node.logical {
            Some(logical) => logical.apply(value, &mut self.allowance),
            None => Ok(value),
        }
    }

    fn record(&mut self, index: usize, depth: usize) -> Result<Value<'a>, String> {
        let record = &self.tree.records[index];
        self.allowance.spend(record.cost)?;
        let mut values = Vec::with_capacity(record.fields.len());
        for field in &record.fields {
            values.push(self.value(&field.node, depth).map_err(|cause| format!("{}: {cause}", field.name))?);
        }
        Ok(Value::Struct(record, values.into()))
    }

    /// Reads a union that is more than a type or null.
    ///
    /// If it has several records, the value alone might not say which it is. So it is put in a map, under its record's
    /// name. That is not done for a whole key or value, whose fields are to be columns.
    fn union(&mut self, branches: &'a [Node], depth: usize) -> Result<Value<'a>, String> {
        let branch = self.choice(branches, "branch")?;
        let value = self.value(branch, depth + 1)?;
        let records = || branches.iter().filter(|branch| matches!(branch.kind, Kind::Record(_)));
        Ok(match &value {
            Value::Struct(record, _) if depth > 0 && records().nth(1).is_some() => {
                let name: &'a str = &record.name;
                self.allowance.spend(1 + name.len() / TEXT_BYTES_PER_VALUE)?;
                Value::Map(vec![(name.into(), value)])
            }
            _ => value,
        })
    }

    /// Returns the number of items in the next block of an array or a map, which is 0 at its end.
    fn block_len(&mut self) -> Result<usize, String> {
        let count = take_long(&mut self.rest)?;
        if count < 0 {
            let _size_in_bytes = take_long(&mut self.rest)?;
        }
        let count = count.unsigned_abs() as usize;
        self.allowance.spend(count)?;
        Ok(count)
    }

    fn list(&mut self, item: &'a Node, depth: usize) -> Result<Value<'a>, String> {
        let mut items = Vec::new();
        while let count @ 1.. = self.block_len()? {
            for _ in 0..count {
                items.push(self.value(item, depth)?);
            }
        }
        Ok(Value::List(items))
    }

    fn map(&mut self, value: &'a Node, depth: usize) -> Result<Value<'a>, String> {
        let mut entries = Vec::new();
        while let count @ 1.. = self.block_len()? {
            for _ in 0..count {
                let key = Cow::from(self.text()?);
                entries.push((key, self.value(value, depth)?));
            }
        }
        Ok(Value::map(entries))
    }
}
