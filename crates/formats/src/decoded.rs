//! A decoded key or value, together with the part of its schema that gives it types.

use crate::columns::{Column, Type};
use crate::protobuf::Messages;
use crate::tree::{Node, Record, Tree};
use crate::value::Value;

/// A decoded key or value, with the schema that can give it types.
pub struct Decoded<'a> {
    pub value: Value<'a>,
    pub(crate) types: Types<'a>,
}

/// Says where the types of a decoded value are.
#[derive(Clone, Copy)]
pub(crate) enum Types<'a> {
    None,
    /// The value is a struct, whose record is in this tree.
    OfRecord(&'a Tree),
    OfNode(&'a Tree, &'a Node),
    /// Holds the index of the value's message.
    OfMessage(&'a Messages, usize),
}

impl<'a> Decoded<'a> {
    pub fn untyped(json: &'a str) -> Self {
        Self { value: Value::Untyped(json), types: Types::None }
    }

    pub(crate) fn of_record(tree: &'a Tree, value: Value<'a>) -> Self {
        Self { value, types: Types::OfRecord(tree) }
    }

    pub(crate) fn of_node(tree: &'a Tree, node: &'a Node, value: Value<'a>) -> Self {
        Self { value, types: Types::OfNode(tree, node) }
    }

    pub(crate) fn of_message(messages: &'a Messages, record: usize, value: Value<'a>) -> Self {
        Self { value, types: Types::OfMessage(messages, record) }
    }

    pub(crate) fn tree(&self) -> Option<&'a Tree> {
        match self.types {
            Types::None => None,
            Types::OfRecord(tree) | Types::OfNode(tree, _) => Some(tree),
            Types::OfMessage(messages, _) => Some(&messages.tree),
        }
    }

    /// Returns the value's record, if it is a struct that has a schema.
    #[inline]
    pub fn record(&self) -> Option<&'a Record> {
        if let Value::Struct(record, _) = self.value { Some(record) } else { None }
    }

    /// Returns a column for each field of a struct, with the type that its schema gives it. Any other value has none.
    pub fn columns(&self) -> Vec<Column> {
        match (self.record(), self.tree()) {
            (Some(record), Some(tree)) => tree.columns(record.index),
            _ => Vec::new(),
        }
    }

    /// Returns the type that the schema gives the whole value, if it has a schema.
    pub fn own_type(&self) -> Option<Type> {
        match self.types {
            Types::None | Types::OfRecord(_) => None,
            Types::OfNode(tree, node) => Some(tree.type_of(node)),
            Types::OfMessage(messages, record) => Some(messages.tree.type_of(&messages.node_of(record))),
        }
    }
}
