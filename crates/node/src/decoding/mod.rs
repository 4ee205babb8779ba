//! The node's side of decoding. `weirgate-formats` decodes, and this fetches the schemas that it needs.
//!
//! This file compiles a request's `Decoding`. `records` decodes for readers, and `keys` compares a group's keys.

mod keys;
mod records;

use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use weirgate_api::{Error, Reason, text};
use weirgate_formats::{
    Decoding, Envelope, Format, KnownSchemas, Schema, SchemaFile, SchemaHeaders, SchemaId, SchemaSource, Side,
};

use weirgate_registry::Registry;

pub use self::keys::{KeyHasher, choose_key_comparison};
pub use self::records::RecordDecoder;
use crate::error::Result;

/// The files of a schema that a user gives may be this large together, since a table keeps them in the catalog.
const MAX_GIVEN_SCHEMA_BYTES: u64 = 256 << 10;
/// One call of [`load_schemas`] fetches at most this many schemas.
const MAX_SCHEMAS_LOADED: usize = 256;
const SCHEMAS_FETCHED_AT_ONCE: usize = 8;
/// This completes the sentence "the value has the schema id 7, and ...".
pub const NO_REGISTRY: &str = "the node has no schema registry; start it with --schema-registry URL";

/// Either a schema, or the reason why records with its id cannot be read.
pub type SchemaOrRefusal = std::result::Result<Arc<Schema>, String>;

/// Returns the envelope that a request names, or `None` if it leaves that open.
pub fn envelope_of(request: &weirgate_api::Decoding) -> Result<Option<Envelope>> {
    let named = weirgate_api::Envelope::try_from(request.envelope)
        .map_err(|_| Error::invalid("the server does not know that envelope; upgrade it"))?;
    Ok(match named {
        weirgate_api::Envelope::Unspecified => None,
        weirgate_api::Envelope::None => Some(Envelope::None),
        weirgate_api::Envelope::Connect => Some(Envelope::Connect),
        weirgate_api::Envelope::Debezium => Some(Envelope::Debezium),
    })
}

pub fn envelope_in_api(envelope: Envelope) -> weirgate_api::Envelope {
    match envelope {
        Envelope::None => weirgate_api::Envelope::None,
        Envelope::Connect => weirgate_api::Envelope::Connect,
        Envelope::Debezium => weirgate_api::Envelope::Debezium,
    }
}

/// Checks a request's decoding and compiles its schema. No schema of a registry is known to the result yet.
pub fn compile(request: &weirgate_api::Decoding) -> Result<Decoding> {
    let envelope = envelope_of(request)?.unwrap_or_default();
    Ok(Decoding { given: compile_given(request)?, envelope, known: Arc::default() })
}

fn compile_given(request: &weirgate_api::Decoding) -> Result<Option<Arc<Schema>>> {
    let [main, imports @ ..] = &request.schema_files[..] else {
        if request.message.is_empty() {
            return Ok(None);
        }
        return Err(Error::invalid("--message names a message of a .proto file; give that with --schema"));
    };
    let bytes: usize = request.schema_files.iter().map(|file| file.name.len() + file.text.len()).sum();
    if bytes as u64 > MAX_GIVEN_SCHEMA_BYTES {
        let limit = text::size(MAX_GIVEN_SCHEMA_BYTES);
        let message = format!("a schema may have {limit}, with all that it imports; put a larger one in a registry");
        return Err(Error::new(Reason::TooLarge, message));
    }
    let is_json = main.text.trim_start().starts_with(['{', '[', '"']);
    let format = if is_json || main.name.ends_with(".avsc") { Format::Avro } else { Format::Protobuf };
    let references = imports.iter().map(|file| SchemaFile { name: file.name.clone(), text: file.text.clone() });
    let source = SchemaSource { format, text: main.text.clone(), references: references.collect() };
    let schema = Schema::compile_given(source, &request.message)
        .map_err(|cause| Error::invalid(format!("{} cannot be used as a schema of {format}: {cause}", main.name)))?;
    Ok(Some(Arc::new(schema)))
}

/// Asks the node's registry for a schema. A node with no registry refuses every id.
pub async fn fetch_from(registry: Option<&Registry>, id: SchemaId) -> Result<SchemaOrRefusal> {
    match registry {
        Some(registry) => registry.fetch(id).await,
        None => Ok(Err(NO_REGISTRY.into())),
    }
}

/// Makes sure that each of `ids` is among the `known` ones, with its schema or with a refusal.
async fn load_all(known: &KnownSchemas, registry: Option<&Registry>, ids: Vec<SchemaId>) -> Result<()> {
    for some in ids.chunks(MAX_SCHEMAS_LOADED) {
        load_schemas(known, some.into(), |id| fetch_from(registry, id)).await?;
    }
    Ok(())
}

/// Fetches the first [`MAX_SCHEMAS_LOADED`] of `ids` in order, and adds them to `known`. It stops at the first error.
pub async fn load_schemas<F: Future<Output = Result<SchemaOrRefusal>>>(
    known: &KnownSchemas,
    mut ids: Vec<SchemaId>,
    fetch: impl Fn(SchemaId) -> F,
) -> Result<()> {
    ids.truncate(MAX_SCHEMAS_LOADED);
    let fetches = Vec::from_iter(ids.iter().copied().map(fetch));
    let mut fetched = futures::stream::iter(fetches).buffered(SCHEMAS_FETCHED_AT_ONCE).zip(futures::stream::iter(ids));
    while let Some((schema, id)) = fetched.next().await {
        known.insert(id, schema?, Instant::now());
    }
    Ok(())
}

/// Returns those of a record's headers that name its schemas.
pub fn schema_headers(record: &weirgate_api::Record) -> SchemaHeaders<'_> {
    SchemaHeaders::among(record.headers.iter().map(|header| (&header.name, header.value.as_deref())))
}

/// Returns the id of the schema that a record's key names, if it names any.
pub fn key_schema_id(record: &weirgate_api::Record) -> Option<SchemaId> {
    schema_headers(record).id_of(Side::Key, record.key.as_deref(), record.value.as_deref())
}
