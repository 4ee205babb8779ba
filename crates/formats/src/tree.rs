//! A writer's schema in the one form that every format is parsed into, and the columns that hold its values.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use crate::columns::{Column, MAX_DEPTH, Type, is_usable_name};
use crate::logical::Logical;

/// Text that is not in the record's own bytes, such as a name from its schema, counts as one value for each so many.
pub(crate) const TEXT_BYTES_PER_VALUE: usize = 64;
/// Once this many nested fields have been given types, each further struct is JSON. A small schema that uses each of
/// its records twice would otherwise have billions of columns.
const MAX_TYPED_FIELDS: usize = 10_000;
/// A name in a schema may be this long. Each value of a record repeats it in JSON.
const MAX_SCHEMA_NAME_BYTES: usize = 1024;

/// All the records of one schema. They refer to each other by index, so a record can contain itself.
#[derive(Default)]
pub struct Tree {
    pub records: Vec<Record>,
}

/// A type that has named fields: an Avro record, a Protobuf message or a Connect struct.
#[derive(Debug)]
pub struct Record {
    /// No other record in this process has the same id, so what is worked out about a record can be cached by it.
    pub id: u64,
    pub name: String,
    pub fields: Vec<Field>,
    /// The record's index in its tree.
    pub(crate) index: usize,
    pub(crate) origin: RecordOrigin,
    /// The number of values that the record's fields count as. A long name counts too, since JSON repeats it.
    pub(crate) cost: usize,
    index_by_name: HashMap<String, usize>,
}

/// Says what wrote a record's schema, where that changes the meaning of its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RecordOrigin {
    Avro,
    /// Kafka Connect wrote it, as JSON or as Avro.
    Connect,
    /// Protobuf does not tell a zero from a field that the writer did not know.
    Protobuf,
}

#[derive(Debug)]
pub struct Field {
    pub name: String,
    pub(crate) node: Node,
    /// The JSON of the default that Kafka Connect gives for the field, if there is one that can be believed.
    pub(crate) default: Option<String>,
    /// Whether the field is zero when it is not written, as most of Protobuf's are. Any other is then null.
    pub(crate) is_zero_if_unwritten: bool,
}

/// One type in a schema.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub kind: Kind,
    pub logical: Option<Logical>,
}

/// The way in which a value is written.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    /// Holds the number of bytes.
    Fixed(usize),
    String,
    Enum(Arc<[String]>),
    Array(Box<Node>),
    Map(Box<Node>),
    Union(Vec<Node>),
    /// Holds the record's index in the tree.
    Record(usize),
}

impl From<Kind> for Node {
    fn from(kind: Kind) -> Self {
        Self { kind, logical: None }
    }
}

impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Record {
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.index_by_name.get(name).copied()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| &*field.name)
    }

    /// Returns true if Kafka Connect wrote the record's schema.
    pub fn is_from_connect(&self) -> bool {
        self.origin == RecordOrigin::Connect
    }
}

/// Fails if the name of a field or a symbol is longer than a schema may have.
pub(crate) fn check_name(name: &str) -> Result<(), String> {
    if name.len() > MAX_SCHEMA_NAME_BYTES {
        return Err(format!("a name has more than {MAX_SCHEMA_NAME_BYTES} bytes"));
    }
    Ok(())
}

impl Tree {
    /// Adds a record that has no fields yet, so that its fields can refer to it. Returns its index.
    pub(crate) fn add_record(&mut self, name: &str, origin: RecordOrigin) -> usize {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let index = self.records.len();
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let index_by_name = HashMap::default();
        self.records.push(Record { id, name: name.into(), fields: Vec::new(), index, origin, cost: 0, index_by_name });
        index
    }

    pub(crate) fn add_field(&mut self, record: usize, field: Field) -> Result<(), String> {
        check_name(&field.name)?;
        let record = &mut self.records[record];
        if record.index_by_name.insert(field.name.clone(), record.fields.len()).is_some() {
            return Err(format!("{} has two fields named {}", record.name, field.name));
        }
        record.cost += 1 + field.name.len() / TEXT_BYTES_PER_VALUE;
        record.fields.push(field);
        Ok(())
    }

    /// Returns a column for each field of a record, except for a field whose name no column can have.
    pub(crate) fn columns(&self, record: usize) -> Vec<Column> {
        let mut typing = Typing::new(self);
        let fields = self.records[record].fields.iter().filter(|field| is_usable_name(&field.name));
        let to_column = |field: &Field| Column {
            default: field.default.clone(),
            ..Column::new(&field.name, typing.type_of(&field.node, 0))
        };
        fields.map(to_column).collect()
    }

    /// Returns the type of a column that holds values of `node`.
    pub(crate) fn type_of(&self, node: &Node) -> Type {
        Typing::new(self).type_of(node, 0)
    }

    /// Returns true if a value of the record can contain another value of the same record.
    fn is_recursive(&self, record: usize) -> bool {
        let mut is_reached = vec![false; self.records.len()];
        let mut to_visit = Vec::from_iter(self.records[record].fields.iter().map(|field| &field.node));
        while let Some(node) = to_visit.pop() {
            match &node.kind {
                Kind::Record(index) if *index == record => return true,
                Kind::Record(index) if !is_reached[*index] => {
                    is_reached[*index] = true;
                    to_visit.extend(self.records[*index].fields.iter().map(|field| &field.node));
                }
                Kind::Array(inner) | Kind::Map(inner) => to_visit.push(inner),
                Kind::Union(branches) => to_visit.extend(branches),
                _ => {}
            }
        }
        false
    }
}

/// Works out the types of the columns for one tree.
struct Typing<'a> {
    tree: &'a Tree,
    fields_left: usize,
    is_recursive: HashMap<usize, bool>,
}

impl<'a> Typing<'a> {
    fn new(tree: &'a Tree) -> Self {
        Self { tree, fields_left: MAX_TYPED_FIELDS, is_recursive: HashMap::default() }
    }

    /// `depth` is the number of lists, maps and structs around the node.
    fn type_of(&mut self, node: &Node, depth: usize) -> Type {
        if let Some(kind) = node.logical.and_then(Logical::column_type) {
            return if depth + kind.depth() > MAX_DEPTH { Type::Json } else { kind };
        }
        match &node.kind {
            Kind::Null => Type::Null,
            Kind::Boolean => Type::Boolean,
            Kind::Int => Type::Integer,
            Kind::Long => Type::BigInt,
            Kind::Float | Kind::Double => Type::Double,
            Kind::Bytes | Kind::Fixed(_) => Type::Bytes,
            Kind::String | Kind::Enum(_) => Type::Text,
            Kind::Union(branches) => self.type_of_union(branches, depth),
            Kind::Array(_) | Kind::Map(_) | Kind::Record(_) if depth >= MAX_DEPTH => Type::Json,
            Kind::Array(item) => Type::List(self.type_of(item, depth + 1).into()),
            Kind::Map(value) => Type::Map(self.type_of(value, depth + 1).into()),
            Kind::Record(index) => match self.type_of_record(*index, depth) {
                Type::Struct(mut columns) if node.logical == Some(Logical::Wrapper) => columns.swap_remove(0).kind,
                kind => kind,
            },
        }
    }

    fn type_of_record(&mut self, index: usize, depth: usize) -> Type {
        let tree = self.tree;
        let record = &tree.records[index];
        let Some(fields_left) = self.fields_left.checked_sub(record.fields.len()) else { return Type::Json };
        self.fields_left = fields_left;
        let has_usable_fields = !record.fields.is_empty() && record.names().all(is_usable_name);
        if !has_usable_fields || *self.is_recursive.entry(index).or_insert_with(|| tree.is_recursive(index)) {
            return Type::Json;
        }
        let to_column = |field: &Field| Column::new(&field.name, self.type_of(&field.node, depth + 1));
        Type::Struct(record.fields.iter().map(to_column).collect())
    }

    /// Returns the one type that all the branches but null have, and otherwise JSON.
    fn type_of_union(&mut self, branches: &[Node], depth: usize) -> Type {
        let mut common = Type::Null;
        for branch in branches {
            common = match (common, self.type_of(branch, depth)) {
                (Type::Null, kind) | (kind, Type::Null) => kind,
                (Type::Integer, Type::BigInt) | (Type::BigInt, Type::Integer) => Type::BigInt,
                (one, other) if one == other && one.depth() == 0 => one,
                _ => return Type::Json,
            };
        }
        common
    }
}
