//! Protocol Buffers' schemas, and their binary encoding.

mod builtin;
mod compile;
mod nesting;
mod read;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use prost::encoding::WireType;

pub use self::compile::{compile, imports_of};
use crate::logical::Logical;
use crate::tree::Tree;

/// The messages of one `.proto` file, and all that they use.
pub struct Messages {
    pub tree: Tree,
    /// There is one for each of the tree's records.
    layouts: Vec<Layout>,
    /// The file's own messages, in the order in which it declares them.
    declared: Vec<Declared>,
}

/// A message of the file, with those that are declared inside it.
struct Declared {
    /// Its index among the tree's records.
    record: usize,
    nested: Vec<Declared>,
}

/// Says how a message is written.
#[derive(Default)]
struct Layout {
    /// There is one for each of the record's fields.
    fields: Vec<WireField>,
    index_by_number: HashMap<u32, usize>,
    /// The number of `oneof`s that have more than one field.
    oneofs: usize,
    /// This is set for a well-known message, such as `google.protobuf.Timestamp`.
    logical: Option<Logical>,
}

struct WireField {
    number: u32,
    content: Content,
    cardinality: Cardinality,
    /// The index of its `oneof` in the message. Setting the field clears the one of that `oneof` that was set before.
    oneof: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cardinality {
    /// A field that is not written has its type's zero.
    Implicit,
    /// A field that is not written is null.
    Optional,
    List,
    Map,
}

/// The type of a field, or of each of its items.
enum Content {
    Scalar(Scalar),
    /// Holds the names by their numbers.
    Enum(Arc<HashMap<i32, String>>),
    /// Holds the message's index among the tree's records.
    Message(usize),
}

#[derive(Clone, Copy)]
enum Scalar {
    Bool,
    Int32,
    Int64,
    Uint32,
    Uint64,
    Sint32,
    Sint64,
    Fixed32,
    Fixed64,
    Sfixed32,
    Sfixed64,
    Float,
    Double,
    String,
    Bytes,
    /// The enum `google.protobuf.NullValue`.
    Null,
}

impl Content {
    /// Returns the way in which one value is written.
    fn wire_type(&self) -> WireType {
        match self {
            Self::Scalar(Scalar::Fixed32 | Scalar::Sfixed32 | Scalar::Float) => WireType::ThirtyTwoBit,
            Self::Scalar(Scalar::Fixed64 | Scalar::Sfixed64 | Scalar::Double) => WireType::SixtyFourBit,
            Self::Scalar(Scalar::String | Scalar::Bytes) | Self::Message(_) => WireType::LengthDelimited,
            Self::Scalar(_) | Self::Enum(_) => WireType::Varint,
        }
    }
}

impl Messages {
    /// Finds a message by its place in the file: its index, then its index within that message, and so on.
    pub fn at_indexes(&self, indexes: impl IntoIterator<Item = usize>) -> Option<usize> {
        let mut found = None;
        let mut choices = &self.declared;
        for index in indexes {
            let message = choices.get(index)?;
            found = Some(message.record);
            choices = &message.nested;
        }
        found
    }

    /// Finds a message by its name, with or without its package. If `name` is empty, the file must have only one.
    pub fn named(&self, name: &str) -> Result<usize, String> {
        let records = &self.tree.records;
        let name = name.trim_start_matches('.');
        let matching: Vec<usize> = if name.is_empty() {
            self.declared.iter().map(|message| message.record).collect()
        } else if let Some(exact) = records.iter().position(|record| record.name == name) {
            vec![exact]
        } else {
            let suffix = format!(".{name}");
            (0..records.len()).filter(|index| records[*index].name.ends_with(&suffix)).collect()
        };
        if let [only] = matching[..] {
            return Ok(only);
        }
        let names = Vec::from_iter(self.declared.iter().map(|message| &*records[message.record].name)).join(", ");
        Err(match &names[..] {
            "" => "it has no message".into(),
            _ if name.is_empty() => format!("it has several messages; give --message with one of {names}"),
            _ => format!("it has no one message named {name}; give --message with one of {names}"),
        })
    }
}
