//! The schemas that have been fetched or parsed so far, which the threads that decode share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};
use weirgate_record::RecordRef;

use crate::connect::ConnectSchema;
use crate::framing::{SchemaId, Side};
use crate::schema::Schema;
use crate::source::Format;

/// At most this many ids are remembered. The cache is emptied when it is full, and fills again with those in use.
const MAX_IDS: usize = 10_000;
/// An id for which there is no usable schema is asked for again after this long, since one may have been registered.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(10);
/// So many of the schemas that Kafka Connect has sent with its records are remembered.
const MAX_CONNECT_SCHEMAS: usize = 64;

/// A cache of schemas. It fetches nothing itself.
#[derive(Default)]
pub struct KnownSchemas {
    by_id: RwLock<HashMap<SchemaId, Entry>>,
    /// The most recently parsed is the last.
    of_connect: Mutex<Vec<Arc<ConnectSchema>>>,
    has_protobuf: AtomicBool,
}

struct Entry {
    /// An error says why records with this id cannot be read.
    schema: Result<Arc<Schema>, String>,
    added_at: Instant,
}

impl KnownSchemas {
    /// Notes the schema that has an id, or the reason why records with that id cannot be read.
    pub fn insert(&self, id: SchemaId, schema: Result<Arc<Schema>, String>, now: Instant) {
        if schema.as_ref().is_ok_and(|schema| schema.source.format == Format::Protobuf) {
            self.note_protobuf();
        }
        self.by_id.write().insert(id, Entry { schema, added_at: now });
    }

    /// Forgets the refusals that are old, and everything if there is no room. Call it before fetching what is missing.
    pub fn expire(&self, now: Instant) {
        let is_current = |entry: &Entry| entry.schema.is_ok() || now.duration_since(entry.added_at) < REFUSAL_LIFETIME;
        let known = self.by_id.read();
        if known.len() < MAX_IDS && known.values().all(is_current) {
            return;
        }
        drop(known);
        let mut known = self.by_id.write();
        known.retain(|_, entry| is_current(entry));
        if known.len() >= MAX_IDS {
            known.clear();
        }
    }

    /// Forgets every id for which there was no usable schema.
    pub fn forget_refusals(&self) {
        self.by_id.write().retain(|_, entry| entry.schema.is_ok());
    }

    /// Returns `None` if the id has not been asked for.
    pub fn get(&self, id: SchemaId) -> Option<Result<Arc<Schema>, String>> {
        self.by_id.read().get(&id).map(|entry| entry.schema.clone())
    }

    /// Returns true if any of the schemas is Protobuf's, or is known to have been.
    pub fn has_protobuf(&self) -> bool {
        self.has_protobuf.load(Relaxed)
    }

    /// Notes that a schema of Protobuf has been used, whether or not it is here.
    pub fn note_protobuf(&self) {
        self.has_protobuf.store(true, Relaxed);
    }

    /// Returns those of `ids` that have not been asked for, each once.
    pub fn missing(&self, ids: impl IntoIterator<Item = SchemaId>) -> Vec<SchemaId> {
        let mut seen = HashSet::default();
        let mut last = None;
        let mut missing = Vec::new();
        for id in ids {
            if last != Some(id) && seen.insert(id) && !self.by_id.read().contains_key(&id) {
                missing.push(id);
            }
            last = Some(id);
        }
        missing
    }

    /// Returns the ids on these `sides` of `records` that have not been asked for, each once.
    pub fn missing_in<'a>(&self, records: impl Iterator<Item = RecordRef<'a>>, sides: &[Side]) -> Vec<SchemaId> {
        self.missing(
            records.flat_map(|record| sides.iter().filter_map(move |side| SchemaId::in_body(record.body, *side))),
        )
    }

    /// Finds the schema that a wrapper begins with, if it is one that has been parsed.
    pub(crate) fn connect_schema_of(&self, wrapper: &[u8]) -> Option<Arc<ConnectSchema>> {
        self.of_connect.lock().iter().rfind(|schema| schema.payload_of(wrapper).is_some()).cloned()
    }

    /// Parses one of Kafka Connect's schemas, unless the same text has been parsed before.
    pub(crate) fn connect_schema(&self, text: &str) -> Result<Arc<ConnectSchema>, String> {
        let mut schemas = self.of_connect.lock();
        if let Some(known) = schemas.iter().rfind(|schema| schema.text() == text) {
            return Ok(known.clone());
        }
        let schema = Arc::new(ConnectSchema::parse(text)?);
        if schemas.len() == MAX_CONNECT_SCHEMAS {
            schemas.remove(0);
        }
        schemas.push(schema.clone());
        Ok(schema)
    }
}
