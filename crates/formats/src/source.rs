//! The text of a schema, as a registry or a file gives it.

use serde::{Deserialize, Serialize};

/// A schema's text, with all that it refers to, may be this large.
pub const MAX_SCHEMA_BYTES: usize = 4 << 20;
/// A schema may refer to this many others, directly or not.
pub const MAX_SCHEMA_FILES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Format {
    Avro,
    Protobuf,
    Json,
}

/// The text of a schema, with all that it refers to. A table keeps this as JSON, so no field may be renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaSource {
    pub format: Format,
    pub text: String,
    /// Each comes after those that it refers to itself.
    pub references: Vec<SchemaFile>,
}

/// A schema that another refers to, by this name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaFile {
    pub name: String,
    pub text: String,
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Avro => "Avro",
            Self::Protobuf => "Protobuf",
            Self::Json => "JSON",
        })
    }
}
