//! Has the flags that say how records are decoded, and reads the schema files that they name.

use std::path::{Path, PathBuf};

use weirgate_api::{Decoding, Envelope, Error, SchemaFile};
use weirgate_formats::{MAX_SCHEMA_FILES, imports_of};

use crate::flags::named;
use crate::settings::file::read_text;

#[derive(clap::Args, Clone, Default, PartialEq)]
pub struct DecodingFlags {
    /// The schema of the values, if no registry has it: Avro (.avsc) or Protobuf (.proto)
    #[arg(long, help_heading = "Decoding", value_name = "FILE")]
    schema: Option<PathBuf>,
    /// The message that the values are, if the .proto file has several
    #[arg(long, help_heading = "Decoding", value_name = "NAME", requires = "schema")]
    message: Option<String>,
    /// What Kafka Connect has wrapped the values in
    #[arg(long, help_heading = "Decoding", value_name = "WHAT", value_parser = named::<Envelope>())]
    envelope: Option<Envelope>,
}

impl DecodingFlags {
    /// Reads the schema, and returns what the flags ask for. Returns `None` if none was given.
    pub fn load(&self) -> Result<Option<Decoding>, Error> {
        if *self == Self::default() {
            return Ok(None);
        }
        Ok(Some(Decoding {
            schema_files: self.schema.as_deref().map(read_with_imports).transpose()?.unwrap_or_default(),
            message: self.message.clone().unwrap_or_default(),
            envelope: self.envelope.unwrap_or_default().into(),
        }))
    }
}

/// These are the flags of a command that reads records, and decodes them only if it is asked to.
#[derive(clap::Args, Default)]
pub struct DecodeFlags {
    /// Turn keys and values that have schemas into JSON text. --schema and --envelope imply this
    #[arg(long, help_heading = "Decoding")]
    decode: bool,
    #[command(flatten)]
    how: DecodingFlags,
}

impl DecodeFlags {
    /// Reads the schema, and returns what the flags ask for. Returns `None` if the records are to stay as they are.
    pub fn load(&self) -> Result<Option<Decoding>, Error> {
        Ok(self.how.load()?.or(self.decode.then(Decoding::default)))
    }
}

/// Reads a schema file, and then every file that it imports, directly or not.
fn read_with_imports(path: &Path) -> Result<Vec<SchemaFile>, Error> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    let mut files = vec![SchemaFile { name, text: read_text(path)? }];
    let mut next = 0;
    while let Some(importer) = files.get(next).cloned() {
        next += 1;
        // Avro has no imports, and the node explains what is wrong with a .proto file that cannot be parsed.
        for name in imports_of(&importer.name, &importer.text).unwrap_or_default() {
            if files[1..].iter().any(|file| file.name == name) {
                continue;
            }
            if files.len() > MAX_SCHEMA_FILES {
                return Err(Error::invalid(format!("a schema may import {MAX_SCHEMA_FILES} files; use a registry")));
            }
            let found = find_import(path, &name).ok_or_else(|| {
                Error::invalid(format!(
                    "{} imports {name}, which is not under the folder of {} or any above it; put it there",
                    importer.name,
                    path.display()
                ))
            })?;
            files.push(SchemaFile { text: read_text(&found)?, name });
        }
    }
    Ok(files)
}

/// Finds an imported file. Its name starts from the root of its project, which is the schema's folder or one above.
fn find_import(schema: &Path, name: &str) -> Option<PathBuf> {
    let schema = std::path::absolute(schema).ok()?;
    schema.ancestors().skip(1).map(|folder| folder.join(name)).find(|path| path.is_file())
}
