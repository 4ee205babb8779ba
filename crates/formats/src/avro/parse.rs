//! Parses an Avro schema.

use foldhash::HashMap;
use serde_json::Value as Json;

use crate::logical::Logical;
use crate::resolve::default_json;
use crate::source::SchemaFile;
use crate::tree::{Field, Kind, Node, RecordOrigin, Tree, check_name};
use crate::value::Value;

#[derive(Default)]
struct Parser {
    tree: Tree,
    /// The records, enums and fixed types so far, by their full names.
    named: HashMap<String, Node>,
}

/// Parses a schema, and returns its records and its own type. Each of `references` may use those before it.
pub fn parse(text: &str, references: &[SchemaFile]) -> Result<(Tree, Node), String> {
    let mut parser = Parser::default();
    for reference in references {
        parser.document(&reference.text).map_err(|cause| format!("{}: {cause}", reference.name))?;
    }
    let root = parser.document(text)?;
    Ok((parser.tree, root))
}

fn text_of<'a>(object: &'a Json, attribute: &str) -> Result<&'a str, String> {
    object[attribute].as_str().ok_or_else(|| format!("a type or a field has no \"{attribute}\""))
}

fn list_of<'a>(object: &'a Json, attribute: &str) -> Result<&'a [Json], String> {
    object[attribute].as_array().map(Vec::as_slice).ok_or_else(|| format!("a type has no list of \"{attribute}\""))
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.into() } else { format!("{namespace}.{name}") }
}

impl Parser {
    fn document(&mut self, text: &str) -> Result<Node, String> {
        let json = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        self.node(&json, "")
    }

    fn node(&mut self, json: &Json, namespace: &str) -> Result<Node, String> {
        match json {
            Json::String(name) => self.by_name(name, namespace),
            Json::Array(branches) => {
                let branches = branches.iter().map(|branch| self.node(branch, namespace)).collect::<Result<_, _>>()?;
                Ok(Kind::Union(branches).into())
            }
            Json::Object(_) => self.object(json, namespace),
            _ => Err("a type is missing, or is not a name, a list or an object".into()),
        }
    }

    fn by_name(&self, name: &str, namespace: &str) -> Result<Node, String> {
        let kind = match name {
            "null" => Kind::Null,
            "boolean" => Kind::Boolean,
            "int" => Kind::Int,
            "long" => Kind::Long,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "bytes" => Kind::Bytes,
            "string" => Kind::String,
            _ => {
                let named = self.named.get(&full_name(name, namespace)).or_else(|| self.named.get(name));
                return named.cloned().ok_or_else(|| format!("the type {name} is not defined before it is used"));
            }
        };
        Ok(kind.into())
    }

    fn object(&mut self, object: &Json, namespace: &str) -> Result<Node, String> {
        let mut node = match object["type"].as_str() {
            Some("record" | "error" | "enum" | "fixed") => return self.named_type(object, namespace),
            Some("array") => Kind::Array(self.node(&object["items"], namespace)?.into()).into(),
            Some("map") => Kind::Map(self.node(&object["values"], namespace)?.into()).into(),
            _ => self.node(&object["type"], namespace)?,
        };
        node.logical = logical_type(object, &node.kind).or(node.logical);
        Ok(node)
    }

    fn named_type(&mut self, object: &Json, namespace: &str) -> Result<Node, String> {
        let name = full_name(text_of(object, "name")?, object["namespace"].as_str().unwrap_or(namespace));
        check_name(&name)?;
        let kind = match object["type"].as_str() {
            Some("enum") => {
                let symbols = list_of(object, "symbols")?.iter().map(|symbol| symbol.as_str().map(String::from));
                let symbols = symbols.collect::<Option<Vec<_>>>().ok_or("a symbol is not a string")?;
                symbols.iter().try_for_each(|symbol| check_name(symbol))?;
                Kind::Enum(symbols.into())
            }
            Some("fixed") => Kind::Fixed(object["size"].as_u64().ok_or("a fixed type has no \"size\"")? as usize),
            _ => {
                let is_from_connect = object["connect.name"].is_string();
                let origin = if is_from_connect { RecordOrigin::Connect } else { RecordOrigin::Avro };
                Kind::Record(self.tree.add_record(&name, origin))
            }
        };
        let node = Node { logical: logical_type(object, &kind), kind };
        self.named.insert(name.clone(), node.clone());
        if let Kind::Record(record) = node.kind {
            let own_namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
            for field in list_of(object, "fields")? {
                self.add_field(record, field, own_namespace)?;
            }
        }
        Ok(node)
    }

    fn add_field(&mut self, record: usize, field: &Json, namespace: &str) -> Result<(), String> {
        let name = text_of(field, "name")?;
        let mut node = self.node(&field["type"], namespace).map_err(|cause| format!("{name}: {cause}"))?;
        let mut default = None;
        if self.tree.records[record].is_from_connect() {
            shorten_floats(&mut node);
            default = default_of(&node, &field["default"]);
        }
        self.tree.add_field(record, Field { name: name.into(), node, default, is_zero_if_unwritten: false })
    }
}

/// Returns the logical type that a type's attributes give it. As Avro's specification asks, one that is unknown or does
/// not suit the type is ignored.
fn logical_type(object: &Json, kind: &Kind) -> Option<Logical> {
    let parameter = |name: &str| object["connect.parameters"][name].as_str()?.parse().ok();
    if let Some(logical) = object["connect.name"].as_str().and_then(|name| Logical::of_connect(name, parameter)) {
        return Some(logical);
    }
    Some(match (object["logicalType"].as_str()?, kind) {
        ("decimal", Kind::Bytes | Kind::Fixed(_)) => {
            Logical::decimal(object["precision"].as_i64()?, object["scale"].as_i64().unwrap_or(0))?
        }
        ("big-decimal", Kind::Bytes) => Logical::BigDecimal,
        ("uuid", Kind::String | Kind::Fixed(16)) => Logical::Uuid,
        ("date", Kind::Int) => Logical::Date,
        ("time-millis", Kind::Int) => Logical::Time(3),
        ("time-micros", Kind::Long) => Logical::Time(6),
        ("timestamp-millis" | "local-timestamp-millis", Kind::Long) => Logical::Timestamp(3),
        ("timestamp-micros" | "local-timestamp-micros", Kind::Long) => Logical::Timestamp(6),
        ("timestamp-nanos" | "local-timestamp-nanos", Kind::Long) => Logical::Timestamp(9),
        ("duration", Kind::Fixed(12)) => Logical::Interval,
        _ => return None,
    })
}

/// Makes the floats of a field read as they would from Connect's JSON.
fn shorten_floats(node: &mut Node) {
    match &mut node.kind {
        Kind::Float => node.logical = Some(Logical::ShortFloat),
        Kind::Array(inner) | Kind::Map(inner) => shorten_floats(inner),
        Kind::Union(branches) => {
            for branch in branches {
                shorten_floats(branch);
            }
        }
        _ => {}
    }
}

/// Returns the JSON of a field's default, if that is a single value.
fn default_of(node: &Node, default: &Json) -> Option<String> {
    let written = match (&node.kind, default) {
        (Kind::Union(branches), _) => return default_of(branches.first()?, default),
        (Kind::Boolean, _) => Value::Boolean(default.as_bool()?),
        (Kind::Int | Kind::Long, _) => Value::Integer(default.as_i64()?),
        (Kind::Float | Kind::Double, _) => Value::Double(default.as_f64()?),
        (Kind::String | Kind::Enum(_), Json::String(text)) => Value::Text(text.into()),
        // Each character stands for one byte.
        (Kind::Bytes, Json::String(text)) => Value::Bytes(text.chars().map(|byte| byte as u8).collect()),
        _ => return None,
    };
    default_json(node.logical, written)
}
