//! Compiles a `.proto` file, and works out how each of its messages is written.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use foldhash::HashMap;
use prost_reflect::{EnumDescriptor, FieldDescriptor, MessageDescriptor};
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::{Cardinality, Content, Declared, Layout, Messages, Scalar, WireField, builtin, nesting};
use crate::logical::Logical;
use crate::source::SchemaFile;
use crate::tree::{Field, Kind, Node, RecordOrigin, Tree, check_name};

/// The name that the schema's own file has in the compiler's messages.
const OWN_NAME: &str = "schema";

/// Gives the compiler the schema's own files, and those that are built in.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match self.0.get(name).cloned().or_else(|| builtin::source_of(name)) {
            Some(text) => parse_file(name, &text),
            None => GoogleFileResolver::new().open_file(name),
        }
    }
}

/// Parses a file's source, or its descriptor in base64, which is what some clients register.
fn parse_file(name: &str, text: &str) -> Result<File, protox::Error> {
    if let Ok(descriptor) = BASE64_STANDARD.decode(text.trim()) {
        let mut file: prost_types::FileDescriptorProto =
            prost::Message::decode(&*descriptor).map_err(protox::Error::new)?;
        nesting::check_descriptor(&file).map_err(protox::Error::new)?;
        file.name = Some(name.into());
        return Ok(File::from_file_descriptor_proto(file));
    }
    nesting::check_source(text).map_err(protox::Error::new)?;
    File::from_source(name, text)
}

/// Returns the names of the files that a `.proto` file imports, without those that are built in.
pub fn imports_of(name: &str, text: &str) -> Result<Vec<String>, String> {
    let file = parse_file(name, text).map_err(|error| format!("{error:?}"))?;
    let is_built_in =
        |name: &str| builtin::source_of(name).is_some() || GoogleFileResolver::new().open_file(name).is_ok();
    Ok(file.file_descriptor_proto().dependency.iter().filter(|name| !is_built_in(name)).cloned().collect())
}

/// Compiles a file, which may import any of `imports` by its name.
pub fn compile(text: &str, imports: &[SchemaFile]) -> Result<Messages, String> {
    let mut files = HashMap::from_iter(imports.iter().map(|file| (file.name.clone(), file.text.clone())));
    files.insert(OWN_NAME.into(), text.into());
    let mut compiler = protox::Compiler::with_file_resolver(Files(files));
    // Only the error's `Debug` has the line and the column.
    compiler.open_file(OWN_NAME).map_err(|error| format!("{error:?}"))?;
    let file = compiler.descriptor_pool().get_file_by_name(OWN_NAME).ok_or("it is empty")?;

    let declares_entries = text.contains("map_entry") || BASE64_STANDARD.decode(text.trim()).is_ok();
    let mut builder = Builder { declares_entries, ..Builder::default() };
    let declared = file.messages().map(|message| builder.declare(&message)).collect();
    let mut layouts = Vec::new();
    // Laying a message out may find further messages.
    while let Some(message) = builder.messages.get(layouts.len()).cloned() {
        layouts.push(builder.lay_out(layouts.len(), &message)?);
    }
    Ok(Messages { tree: builder.tree, layouts, declared })
}

#[derive(Default)]
struct Builder {
    /// This is true if the file declares the entries of its maps as messages, as a descriptor does.
    declares_entries: bool,
    tree: Tree,
    /// There is one for each of the tree's records.
    messages: Vec<MessageDescriptor>,
    records_by_name: HashMap<String, usize>,
    enums_by_name: HashMap<String, Arc<HashMap<i32, String>>>,
}

/// Returns the logical type of a well-known message.
fn logical_type(message: &MessageDescriptor) -> Option<Logical> {
    Some(match message.full_name() {
        "google.protobuf.Timestamp" => Logical::TimestampMessage,
        "google.protobuf.Duration" => Logical::DurationMessage,
        "google.protobuf.Struct" | "google.protobuf.Value" | "google.protobuf.ListValue" => Logical::Dynamic,
        "google.type.Date" => Logical::DateMessage,
        "google.type.TimeOfDay" => Logical::TimeMessage,
        "confluent.type.Decimal" => Logical::VariableDecimal,
        name if name.starts_with("google.protobuf.") && name.ends_with("Value") && message.fields().len() == 1 => {
            Logical::Wrapper
        }
        _ => return None,
    })
}

impl Builder {
    fn record_of(&mut self, message: &MessageDescriptor) -> usize {
        *self.records_by_name.entry(message.full_name().into()).or_insert_with(|| {
            self.messages.push(message.clone());
            self.tree.add_record(message.full_name(), RecordOrigin::Protobuf)
        })
    }

    /// Registers a message and those inside it, which is how a frame's indexes count them.
    ///
    /// The entry of a map is counted in its place only if the file declares it. Otherwise it is moved to the end, since
    /// Confluent's Java serializer does not count it, and it is never a record's value.
    fn declare(&mut self, message: &MessageDescriptor) -> Declared {
        let record = self.record_of(message);
        let mut children = Vec::from_iter(message.child_messages());
        if !self.declares_entries {
            children.sort_by_key(MessageDescriptor::is_map_entry);
        }
        Declared { record, nested: children.iter().map(|child| self.declare(child)).collect() }
    }

    fn lay_out(&mut self, record: usize, message: &MessageDescriptor) -> Result<Layout, String> {
        // The columns are in the order of the file, which need not be that of the numbers.
        let numbers = message.descriptor_proto().field.iter().map(|field| field.number() as u32);
        let fields = Vec::from_iter(numbers.filter_map(|number| message.get_field(number)));
        let index_by_number = HashMap::from_iter(fields.iter().map(FieldDescriptor::number).zip(0..));
        let oneofs = Vec::from_iter(message.oneofs().filter(|oneof| oneof.fields().len() > 1));
        let mut oneof_by_number = HashMap::default();
        for (index, oneof) in oneofs.iter().enumerate() {
            oneof_by_number.extend(oneof.fields().map(|field| (field.number(), index)));
        }
        let mut wire_fields = Vec::new();
        for field in &fields {
            let content = self.content_of(field)?;
            let cardinality = if field.is_map() {
                Cardinality::Map
            } else if field.is_list() {
                Cardinality::List
            } else if field.supports_presence() && !message.is_map_entry() {
                Cardinality::Optional
            } else {
                Cardinality::Implicit
            };
            let node = self.node_of(field)?;
            let is_zero_if_unwritten = !matches!(cardinality, Cardinality::Optional);
            self.tree
                .add_field(record, Field { name: field.name().into(), node, default: None, is_zero_if_unwritten })?;
            let oneof = oneof_by_number.get(&field.number()).copied();
            wire_fields.push(WireField { number: field.number(), content, cardinality, oneof });
        }
        Ok(Layout { fields: wire_fields, index_by_number, oneofs: oneofs.len(), logical: logical_type(message) })
    }

    fn content_of(&mut self, field: &FieldDescriptor) -> Result<Content, String> {
        use prost_reflect::Kind as Declared;
        Ok(Content::Scalar(match field.kind() {
            Declared::Message(message) => return Ok(Content::Message(self.record_of(&message))),
            Declared::Enum(symbols) if symbols.full_name() == "google.protobuf.NullValue" => Scalar::Null,
            Declared::Enum(symbols) => return Ok(Content::Enum(self.names_of(&symbols)?)),
            Declared::Bool => Scalar::Bool,
            Declared::Int32 => Scalar::Int32,
            Declared::Int64 => Scalar::Int64,
            Declared::Uint32 => Scalar::Uint32,
            Declared::Uint64 => Scalar::Uint64,
            Declared::Sint32 => Scalar::Sint32,
            Declared::Sint64 => Scalar::Sint64,
            Declared::Fixed32 => Scalar::Fixed32,
            Declared::Fixed64 => Scalar::Fixed64,
            Declared::Sfixed32 => Scalar::Sfixed32,
            Declared::Sfixed64 => Scalar::Sfixed64,
            Declared::Float => Scalar::Float,
            Declared::Double => Scalar::Double,
            Declared::String => Scalar::String,
            Declared::Bytes => Scalar::Bytes,
        }))
    }

    /// Returns an enum's names by their numbers. Of two names for one number, it takes the first.
    fn names_of(&mut self, symbols: &EnumDescriptor) -> Result<Arc<HashMap<i32, String>>, String> {
        if let Some(names) = self.enums_by_name.get(symbols.full_name()) {
            return Ok(names.clone());
        }
        let mut names = HashMap::default();
        for symbol in &symbols.enum_descriptor_proto().value {
            check_name(symbol.name())?;
            names.entry(symbol.number()).or_insert_with(|| symbol.name().to_owned());
        }
        let names = Arc::new(names);
        self.enums_by_name.insert(symbols.full_name().into(), names.clone());
        Ok(names)
    }

    /// Returns the type of a field's values once they are read.
    fn node_of(&mut self, field: &FieldDescriptor) -> Result<Node, String> {
        if field.is_map() {
            let value = field.kind().as_message().and_then(|entry| entry.get_field(2)).filter(|value| !value.is_map());
            return Ok(Kind::Map(self.node_of(&value.ok_or("a map has no value")?)?.into()).into());
        }
        let item = match self.content_of(field)? {
            Content::Message(index) => Node { kind: Kind::Record(index), logical: logical_type(&self.messages[index]) },
            Content::Enum(_) | Content::Scalar(Scalar::String) => Kind::String.into(),
            Content::Scalar(Scalar::Uint64 | Scalar::Fixed64) => {
                Node { kind: Kind::Long, logical: Some(Logical::Unsigned) }
            }
            Content::Scalar(Scalar::Int32 | Scalar::Sint32 | Scalar::Sfixed32) => Kind::Int.into(),
            Content::Scalar(Scalar::Float | Scalar::Double) => Kind::Double.into(),
            Content::Scalar(Scalar::Bool) => Kind::Boolean.into(),
            Content::Scalar(Scalar::Bytes) => Kind::Bytes.into(),
            Content::Scalar(Scalar::Null) => Kind::Null.into(),
            Content::Scalar(_) => Kind::Long.into(),
        };
        Ok(if field.is_list() { Kind::Array(item.into()).into() } else { item })
    }
}
