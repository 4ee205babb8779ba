//! Reads a message in the binary encoding of Protocol Buffers.

use std::borrow::Cow;

use prost::encoding::WireType;

use super::{Cardinality, Content, Messages, Scalar, WireField};
use crate::tree::TEXT_BYTES_PER_VALUE;
use crate::tree::{Kind, Node};
use crate::value::{Allowance, MAX_NESTING, MAX_VALUES, Value, too_deep};

const CUT_SHORT: &str = "it ends too soon";
const UNMATCHED_GROUP: &str = "a group ends that has not begun";

/// One field's value as it is written, before its type is applied.
#[derive(Clone, Copy)]
enum Written<'a> {
    /// A varint, or a number of 32 or 64 bits.
    Number(u64),
    /// What follows a length, or lies within a group.
    Bytes(&'a [u8]),
}

struct Decoder<'a> {
    messages: &'a Messages,
    allowance: Allowance,
}

impl Messages {
    /// Reads one message, which is the tree's record number `record`.
    pub fn read<'a>(&'a self, record: usize, bytes: &'a [u8]) -> Result<Value<'a>, String> {
        Decoder { messages: self, allowance: Allowance(MAX_VALUES) }.message(record, &[bytes], 0)
    }

    /// Returns the type of what [`Self::read`] returns for `record`.
    pub fn node_of(&self, record: usize) -> Node {
        Node { kind: Kind::Record(record), logical: self.layouts[record].logical }
    }
}

#[inline(always)]
fn take_varint(rest: &mut &[u8]) -> Result<u64, &'static str> {
    prost::encoding::decode_varint(rest).map_err(|_| "a number is cut short or too long")
}

/// Takes a field's number and wire type from the start of `rest`.
#[inline(always)]
fn take_tag(rest: &mut &[u8]) -> Result<(u32, WireType), &'static str> {
    prost::encoding::decode_key(rest).map_err(|_| "a field's tag is not valid")
}

/// Takes a value of `wire_type` from the start of `rest`. A group needs [`take_group`] instead.
#[inline(always)]
fn take_written<'a>(rest: &mut &'a [u8], wire_type: WireType) -> Result<Written<'a>, &'static str> {
    Ok(match wire_type {
        WireType::Varint => Written::Number(take_varint(rest)?),
        WireType::ThirtyTwoBit => Written::Number(u32::from_le_bytes(take_array(rest)?).into()),
        WireType::SixtyFourBit => Written::Number(u64::from_le_bytes(take_array(rest)?)),
        WireType::LengthDelimited => {
            let len = take_varint(rest)? as usize;
            Written::Bytes(rest.split_off(..len).ok_or(CUT_SHORT)?)
        }
        WireType::StartGroup | WireType::EndGroup => return Err(UNMATCHED_GROUP),
    })
}

#[inline(always)]
fn take_array<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], &'static str> {
    let (bytes, after) = rest.split_first_chunk().ok_or(CUT_SHORT)?;
    *rest = after;
    Ok(*bytes)
}

/// Takes the fields of a group whose first tag has been consumed, and its last tag.
fn take_group<'a>(rest: &mut &'a [u8], number: u32) -> Result<&'a [u8], &'static str> {
    let start = *rest;
    let mut open_groups = 1usize;
    loop {
        let len = start.len() - rest.len();
        let (found, wire_type) = take_tag(rest)?;
        match wire_type {
            WireType::StartGroup => open_groups += 1,
            WireType::EndGroup if open_groups > 1 => open_groups -= 1,
            WireType::EndGroup if found == number => return Ok(&start[..len]),
            _ => {
                take_written(rest, wire_type)?;
            }
        }
    }
}

#[inline(always)]
fn scalar<'a>(scalar: Scalar, written: Written<'a>) -> Result<Value<'a>, &'static str> {
    let bits = match written {
        Written::Number(bits) => bits,
        Written::Bytes(bytes) if matches!(scalar, Scalar::String) => {
            return Ok(Value::Text(str::from_utf8(bytes).map_err(|_| "a string is not UTF-8")?.into()));
        }
        Written::Bytes(bytes) => return Ok(Value::Bytes(bytes.into())),
    };
    let unzigzag = |bits: u64| (bits >> 1) as i64 ^ -((bits & 1) as i64);
    Ok(match scalar {
        Scalar::Bool => Value::Boolean(bits != 0),
        Scalar::Int32 | Scalar::Sfixed32 => Value::Integer((bits as i32).into()),
        Scalar::Int64 | Scalar::Sfixed64 => Value::Integer(bits as i64),
        Scalar::Uint32 | Scalar::Fixed32 => Value::Integer((bits as u32).into()),
        Scalar::Uint64 | Scalar::Fixed64 => Value::Decimal { digits: bits.into(), scale: 0 },
        Scalar::Sint32 => Value::Integer(unzigzag((bits as u32).into())),
        Scalar::Sint64 => Value::Integer(unzigzag(bits)),
        Scalar::Float => Value::Double(f32::from_bits(bits as u32).into()),
        Scalar::Double => Value::Double(f64::from_bits(bits)),
        Scalar::String => Value::Text("".into()),
        Scalar::Bytes => Value::Bytes(Cow::Borrowed(&[])),
        Scalar::Null => Value::Null,
    })
}

/// Adds an item to a slot that is null or holds a list.
fn push_item<'a>(slot: &mut Value<'a>, item: Value<'a>) {
    match slot {
        Value::List(items) => items.push(item),
        _ => *slot = Value::List(vec![item]),
    }
}

impl<'a> Decoder<'a> {
    /// Reads a message from `pieces`. There are several if a field was written more than once, which merges them.
    fn message(&mut self, index: usize, pieces: &[&'a [u8]], depth: usize) -> Result<Value<'a>, String> {
        if depth > MAX_NESTING {
            return Err(too_deep());
        }
        let record = &self.messages.tree.records[index];
        let layout = &self.messages.layouts[index];
        let in_field = |field: usize, cause: String| format!("{}: {cause}", record.fields[field].name);
        self.allowance.spend(1 + record.cost)?;
        let mut slots = Vec::new();
        slots.resize_with(layout.fields.len(), Value::default);

        let mut last_of_oneofs = vec![None; layout.oneofs];
        let mut next = 0;
        for mut rest in pieces.iter().copied() {
            while !rest.is_empty() {
                let (number, wire_type) = take_tag(&mut rest)?;
                let written = match wire_type {
                    WireType::StartGroup => Written::Bytes(take_group(&mut rest, number)?),
                    _ => take_written(&mut rest, wire_type)?,
                };
                let is_next = layout.fields.get(next).is_some_and(|field| field.number == number);
                let found = if is_next { Some(next) } else { layout.index_by_number.get(&number).copied() };
                let Some(found) = found else { continue };
                let field = &layout.fields[found];
                if let Some(oneof) = field.oneof {
                    if let Some(rival) = last_of_oneofs[oneof].filter(|last| *last != found) {
                        slots[rival] = Value::Null;
                    }
                    last_of_oneofs[oneof] = Some(found);
                }
                self.take(field, wire_type, written, &mut slots[found], depth)
                    .map_err(|cause| in_field(found, cause))?;
                next = found + 1;
            }
        }
        for (found, (field, slot)) in layout.fields.iter().zip(&mut slots).enumerate() {
            self.finish(field, slot, depth).map_err(|cause| in_field(found, cause))?;
        }

        let value = Value::Struct(record, slots.into());
        match layout.logical {
            Some(logical) => logical.apply(value, &mut self.allowance),
            None => Ok(value),
        }
    }

    /// Puts one occurrence of a field into its slot. A single message is left as its bytes, for [`Self::finish`].
    #[inline(always)]
    fn take(
        &mut self,
        field: &'a WireField,
        wire_type: WireType,
        written: Written<'a>,
        slot: &mut Value<'a>,
        depth: usize,
    ) -> Result<(), String> {
        let content = &field.content;
        let is_message = matches!(content, Content::Message(_));
        let is_repeated = matches!(field.cardinality, Cardinality::List | Cardinality::Map);
        let is_one_value = wire_type == content.wire_type() || (is_message && wire_type == WireType::StartGroup);
        match written {
            _ if is_one_value && is_repeated => {
                self.allowance.spend(1)?;
                push_item(slot, self.item(content, written, depth)?);
            }
            Written::Bytes(piece) if is_one_value && is_message => {
                if let Value::Bytes(_) = slot {
                    *slot = Value::List(vec![std::mem::take(slot)]);
                }
                match slot {
                    Value::List(pieces) => {
                        self.allowance.spend(1)?;
                        pieces.push(Value::Bytes(piece.into()));
                    }
                    _ => *slot = Value::Bytes(piece.into()),
                }
            }
            _ if is_one_value => *slot = self.item(content, written, depth)?,
            Written::Bytes(mut packed) if is_repeated && wire_type == WireType::LengthDelimited => {
                while !packed.is_empty() {
                    self.allowance.spend(1)?;
                    let written = take_written(&mut packed, content.wire_type())?;
                    push_item(slot, self.item(content, written, depth)?);
                }
            }
            _ => return Err("it is not written as its type is".into()),
        }
        Ok(())
    }

    /// Converts one value. The number zero stands for the zero of any type.
    #[inline(always)]
    fn item(&mut self, content: &'a Content, written: Written<'a>, depth: usize) -> Result<Value<'a>, String> {
        match (content, written) {
            (Content::Scalar(kind), _) => Ok(scalar(*kind, written)?),
            (Content::Message(index), Written::Bytes(bytes)) => self.message(*index, &[bytes], depth + 1),
            (Content::Message(index), Written::Number(_)) => self.message(*index, &[], depth + 1),
            (Content::Enum(names), Written::Number(bits)) => {
                // A writer may use a number that has no name, and that number is then all that is known.
                let number = bits as i32;
                let name = names.get(&number).map_or_else(|| Cow::from(number.to_string()), Cow::from);
                self.allowance.spend(name.len() / TEXT_BYTES_PER_VALUE)?;
                Ok(Value::Text(name))
            }
            (Content::Enum(_), Written::Bytes(_)) => Err("it is not written as its type is".into()),
        }
    }

    /// Turns what a slot has gathered into the field's value.
    #[inline(always)]
    fn finish(&mut self, field: &'a WireField, slot: &mut Value<'a>, depth: usize) -> Result<(), String> {
        *slot = match (field.cardinality, &field.content, &mut *slot) {
            (Cardinality::Implicit, content, Value::Null) => self.item(content, Written::Number(0), depth)?,
            (Cardinality::List, _, Value::Null) => Value::List(Vec::new()),
            (Cardinality::Map, _, Value::Null) => Value::Map(Vec::new()),
            (Cardinality::Map, _, Value::List(entries)) => {
                Value::map(entries.drain(..).filter_map(split_entry).collect())
            }
            (Cardinality::List, ..) => return Ok(()),
            (_, Content::Message(index), Value::Bytes(Cow::Borrowed(piece))) => {
                self.message(*index, &[piece], depth + 1)?
            }
            (_, Content::Message(index), Value::List(pieces)) => {
                let bytes =
                    |piece: &Value<'a>| if let Value::Bytes(Cow::Borrowed(bytes)) = piece { *bytes } else { &[] };
                self.message(*index, &Vec::from_iter(pieces.iter().map(bytes)), depth + 1)?
            }
            _ => return Ok(()),
        };
        Ok(())
    }
}

/// Returns the key, as text, and the value of one of a map's entries.
fn split_entry(entry: Value<'_>) -> Option<(Cow<'_, str>, Value<'_>)> {
    let Value::Struct(_, fields) = entry else { return None };
    let [key, value] = <[Value<'_>; 2]>::try_from(fields.into_vec()).ok()?;
    let key = match key {
        Value::Text(text) => text,
        other => other.to_json().into(),
    };
    Some((key, value))
}
