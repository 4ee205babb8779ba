//! The JSON that Kafka Connect writes by default, in which each key and each value has its schema with it.
//!
//! ```text
//! {"schema":{"type":"struct","fields":[{"type":"int32","field":"id"}]},"payload":{"id":7}}
//! ```

mod parse;
mod read;

pub use self::read::{Detail, read, read_untyped_decimal};
use crate::json;
use crate::tree::{Node, Tree};

/// Connect writes a wrapper as these three pieces of text, with the schema and the payload between them.
const BEFORE_SCHEMA: &str = r#"{"schema":"#;
const BEFORE_PAYLOAD: &str = r#","payload":"#;
const AFTER_PAYLOAD: char = '}';

/// A schema that came with a record.
pub struct ConnectSchema {
    /// All that Connect writes before a payload of this schema.
    prefix: String,
    pub tree: Tree,
    pub root: Node,
}

/// The JSON of the two members of a wrapper.
pub struct Wrapper<'a> {
    pub schema: &'a str,
    pub payload: &'a str,
}

impl<'a> Wrapper<'a> {
    /// Returns `None` unless `bytes` is an object whose only members are a schema and a payload.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        match &json::parts_of(json::object_text(bytes).ok()?)?[..] {
            [(first, schema), (second, payload)] | [(second, payload), (first, schema)]
                if first == "schema" && second == "payload" && (schema.starts_with('{') || *schema == "null") =>
            {
                Some(Self { schema, payload })
            }
            _ => None,
        }
    }
}

/// Returns true if `bytes` begins as a wrapper does when Connect has written it.
#[inline]
pub fn starts_like_wrapper(bytes: &[u8]) -> bool {
    bytes.starts_with(BEFORE_SCHEMA.as_bytes())
}

impl ConnectSchema {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (tree, root) = parse::parse(text)?;
        Ok(Self { prefix: format!("{BEFORE_SCHEMA}{text}{BEFORE_PAYLOAD}"), tree, root })
    }

    pub fn text(&self) -> &str {
        &self.prefix[BEFORE_SCHEMA.len()..self.prefix.len() - BEFORE_PAYLOAD.len()]
    }

    /// Returns the payload of a wrapper that has this very schema. That takes one comparison of bytes, where parsing
    /// the schema would take far longer than the rest of the record.
    #[inline]
    pub fn payload_of<'a>(&self, bytes: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(bytes.strip_prefix(self.prefix.as_bytes())?).ok()?.strip_suffix(AFTER_PAYLOAD)
    }
}
