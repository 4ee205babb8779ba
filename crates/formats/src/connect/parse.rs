//! Parses a schema of Kafka Connect.

use serde_json::Value as Json;

use super::read::read_scalar;
use crate::logical::Logical;
use crate::resolve::default_json;
use crate::tree::{Field, Kind, Node, RecordOrigin, Tree};

/// Parses a schema, and returns its structs and its own type.
pub fn parse(text: &str) -> Result<(Tree, Node), String> {
    let json = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let mut tree = Tree::default();
    let root = node(&mut tree, &json)?;
    Ok((tree, root))
}

fn node(tree: &mut Tree, schema: &Json) -> Result<Node, String> {
    let name = schema["name"].as_str().unwrap_or_default();
    let kind = match schema["type"].as_str().ok_or("a schema has no \"type\"")? {
        "boolean" => Kind::Boolean,
        "int8" | "int16" | "int32" => Kind::Int,
        "int64" => Kind::Long,
        "float" | "float32" => Kind::Float,
        "double" | "float64" => Kind::Double,
        "bytes" => Kind::Bytes,
        "string" => Kind::String,
        "array" => Kind::Array(node(tree, &schema["items"])?.into()),
        "map" => Kind::Map(node(tree, &schema["values"])?.into()),
        "struct" => {
            let record = tree.add_record(name, RecordOrigin::Connect);
            for field in schema["fields"].as_array().ok_or("a struct has no \"fields\"")? {
                let field = parse_field(tree, field)?;
                tree.add_field(record, field)?;
            }
            Kind::Record(record)
        }
        other => return Err(format!("{other} is not a type")),
    };
    let parameter = |parameter: &str| schema["parameters"][parameter].as_str()?.parse().ok();
    Ok(Node { kind, logical: Logical::of_connect(name, parameter) })
}

fn parse_field(tree: &mut Tree, schema: &Json) -> Result<Field, String> {
    let name = schema["field"].as_str().ok_or("a field has no name")?;
    let node = node(tree, schema).map_err(|cause| format!("{name}: {cause}"))?;
    let written = schema["default"].to_string();
    let default = read_scalar(&node.kind, &written).and_then(|value| default_json(node.logical, value));
    Ok(Field { name: name.into(), node, default, is_zero_if_unwritten: false })
}
