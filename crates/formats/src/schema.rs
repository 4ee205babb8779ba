//! A writer's schema, from a registry or from a file.

use crate::decoded::Decoded;
use crate::framing::Frame;
use crate::protobuf::Messages;
use crate::source::{Format, SchemaSource};
use crate::tree::{Kind, Node, Tree};
use crate::value::Value;
use crate::{avro, json, protobuf};

/// A schema that records can be read by.
pub struct Schema {
    pub source: SchemaSource,
    compiled: Compiled,
}

enum Compiled {
    Avro {
        tree: Tree,
        root: Node,
    },
    /// `chosen` is the message that the user has named. Without one, each frame names its own.
    Protobuf {
        messages: Messages,
        chosen: Option<usize>,
    },
    /// A JSON Schema is not needed to read JSON.
    Json,
}

impl Schema {
    /// Compiles a registry's schema.
    pub fn compile(source: SchemaSource) -> Result<Self, String> {
        let compiled = match source.format {
            Format::Avro => {
                let (tree, root) = avro::parse(&source.text, &source.references)?;
                Compiled::Avro { tree, root }
            }
            Format::Protobuf => {
                Compiled::Protobuf { messages: protobuf::compile(&source.text, &source.references)?, chosen: None }
            }
            Format::Json => Compiled::Json,
        };
        Ok(Self { source, compiled })
    }

    /// Compiles a schema that a user has given. `message` names one of a `.proto` file's messages, or is empty.
    pub fn compile_given(source: SchemaSource, message: &str) -> Result<Self, String> {
        let mut schema = Self::compile(source)?;
        match &mut schema.compiled {
            Compiled::Protobuf { messages, chosen } => *chosen = Some(messages.named(message)?),
            _ if !message.is_empty() => return Err("--message is for a .proto file; leave it out".into()),
            _ => {}
        }
        Ok(schema)
    }

    /// Returns what a value that is not framed would be read as, with no value in it. Only a given schema has that.
    pub fn outline(&self) -> Option<Decoded<'_>> {
        let (tree, root) = match &self.compiled {
            Compiled::Avro { tree, root } => (tree, root.clone()),
            Compiled::Protobuf { messages, chosen } => (&messages.tree, messages.node_of((*chosen)?)),
            Compiled::Json => return None,
        };
        let Node { kind: Kind::Record(index), logical: None } = root else { return None };
        let record = &tree.records[index];
        Some(Decoded::of_record(tree, Value::Struct(record, vec![Value::Null; record.fields.len()].into())))
    }

    /// Reads a key or a value whose frame names this schema.
    #[inline]
    pub(crate) fn read_framed<'a>(&'a self, frame: Frame<'a>) -> Result<Decoded<'a>, String> {
        match &self.compiled {
            // Confluent's serializers write plain bytes with no length before them.
            Compiled::Avro { tree, root: root @ Node { kind: Kind::Bytes, logical: None } } => {
                Ok(Decoded::of_node(tree, root, Value::Bytes(frame.body.into())))
            }
            Compiled::Avro { tree, root } => Ok(Decoded::of_node(tree, root, avro::read(tree, root, frame.body)?)),
            Compiled::Protobuf { messages, chosen } => {
                let (indexes, body) = frame.split_indexes().ok_or("its frame is cut short")?;
                let in_frame =
                    || if indexes.is_empty() { messages.at_indexes([0]) } else { messages.at_indexes(indexes) };
                let record =
                    chosen.or_else(in_frame).ok_or("its frame names a message that the schema does not have")?;
                Ok(Decoded::of_message(messages, record, messages.read(record, body)?))
            }
            Compiled::Json => {
                let text = str::from_utf8(frame.body).map_err(|_| "it is not UTF-8 text")?.trim_ascii();
                // A table checks an object as it reads it.
                if !text.starts_with('{') && !json::is_valid(text) {
                    return Err("it is not valid JSON".into());
                }
                Ok(Decoded::untyped(text))
            }
        }
    }

    /// Reads a value by a schema that the user has given. The value may have a frame, whose id is then ignored.
    #[inline]
    pub(crate) fn read_given<'a>(&'a self, bytes: &'a [u8], frame: Option<Frame<'a>>) -> Result<Decoded<'a>, String> {
        match (&self.compiled, frame) {
            (Compiled::Avro { tree, root }, None) => Ok(Decoded::of_node(tree, root, avro::read(tree, root, bytes)?)),
            // Avro with no frame may begin as a frame does, so only reading it both ways can tell.
            (Compiled::Avro { .. }, Some(frame)) if !frame.is_in_header() => {
                match (self.read_given(bytes, None), self.read_framed(frame)) {
                    (Ok(_), Ok(_)) => Err("it can be read both with a registry's frame and without one".into()),
                    (Ok(bare), Err(_)) => Ok(bare),
                    (Err(_), framed) => framed,
                }
            }
            (Compiled::Protobuf { messages, chosen: Some(record) }, None) => {
                Ok(Decoded::of_message(messages, *record, messages.read(*record, bytes)?))
            }
            (_, Some(frame)) => self.read_framed(frame),
            (_, None) => Err("it has no frame".into()),
        }
    }
}
