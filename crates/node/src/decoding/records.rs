//! Decodes records for a reader, and finds the keys that people type among theirs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use weirgate_api::{DecodeError, RecordView, Records};
use weirgate_formats::keys::TypedKey;
use weirgate_formats::{Decoding, Envelope, SchemaHeaders, SchemaId, Side, TextDecoder};
use weirgate_registry::Registry;

use crate::error::Result;

/// A key that is only to be shown waits this long for its schema. After that it is shown in base64.
const KEY_TEXT_WAIT: Duration = Duration::from_secs(1);

/// Decodes the records of one call. Their schemas must be loaded first.
pub struct RecordDecoder {
    decoding: Decoding,
    registry: Option<Arc<Registry>>,
    decoder: TextDecoder,
}

/// Returns the id of the schema that one side of a record names, if it names any.
fn schema_id(record: &RecordView<'_>, side: Side) -> Option<SchemaId> {
    SchemaHeaders::among(record.headers()).id_of(side, record.key, record.value)
}

impl RecordDecoder {
    /// Makes a decoder for what a request asks for. Unless that says otherwise, Kafka Connect's wrappers are taken off.
    pub fn new(request: &weirgate_api::Decoding, registry: Option<Arc<Registry>>) -> Result<Self> {
        let envelope = super::envelope_of(request)?.unwrap_or(Envelope::Connect);
        Ok(Self::with(Decoding { envelope, ..super::compile(request)? }, registry))
    }

    pub fn for_keys(registry: Option<Arc<Registry>>) -> Self {
        Self::with(Decoding::default(), registry)
    }

    fn with(decoding: Decoding, registry: Option<Arc<Registry>>) -> Self {
        Self { decoder: TextDecoder::new(&decoding), decoding, registry }
    }

    /// Loads the schemas with these ids. It fails if the registry cannot be asked.
    pub async fn load(&mut self, ids: impl IntoIterator<Item = SchemaId>) -> Result<()> {
        let known = &self.decoding.known;
        known.expire(Instant::now());
        let missing = known.missing(ids);
        super::load_all(known, self.registry.as_deref(), missing).await
    }

    /// Loads all the schemas that [`Self::decode`] needs for `records`.
    pub async fn load_for(&mut self, records: &Records) -> Result<()> {
        let sides: &[Side] = if self.decoding.given.is_some() { &[Side::Key] } else { &[Side::Key, Side::Value] };
        let mut ids = Vec::new();
        for side in sides {
            ids.extend(records.iter().filter_map(|record| schema_id(&record, *side)));
        }
        self.load(ids).await
    }

    /// Appends a record to `out` with its key and value decoded. If its value cannot be, it adds to `errors` too.
    pub fn decode(&mut self, record: &RecordView<'_>, out: &mut Records, errors: &mut Vec<DecodeError>) {
        let text = self.decoder.decode(record.key, record.value, SchemaHeaders::among(record.headers()));
        // A header that names a schema would be wrong for the JSON, were a worker to copy it.
        let is_still_true = |(name, _): &(&str, _)| match Side::of_header(name.as_bytes()) {
            Some(Side::Key) => text.key == record.key,
            Some(Side::Value) => text.error.is_some(),
            None => true,
        };
        let index = out.len() as u32;
        out.push((record.offset, record.timestamp), [text.key, text.value], record.headers().filter(is_still_true));
        if let Some(reason) = text.error {
            errors.push(DecodeError { index, reason });
        }
    }

    /// Reads a key that a user has typed. A framed key in base64 is decoded, so that it also names the same key under
    /// other schema ids. It fails if the registry cannot be asked.
    pub async fn read_typed_key(&mut self, typed: &[u8]) -> Result<TypedKey> {
        let key = TypedKey::new(typed);
        let is_in_base64 = key.bytes() != typed;
        let Some(id) = SchemaId::of(Side::Key, key.bytes(), None).filter(|_| is_in_base64) else { return Ok(key) };
        self.load([id]).await?;
        Ok(TypedKey::new(self.decoder.typeable_key(key.bytes(), None).as_bytes()))
    }

    /// Returns true if `typed` names this key. `header` is the value of its record's header for the key's schema.
    pub fn key_matches(&mut self, typed: &TypedKey, key: Option<&[u8]>, header: Option<&[u8]>) -> bool {
        key.is_some_and(|key| self.decoder.key_matches(typed, key, header))
    }

    /// Loads the schema of a record's key if it has one, and returns true if `typed` names that key.
    pub async fn has_key(&mut self, record: &weirgate_api::Record, typed: &TypedKey) -> Result<bool> {
        self.load(super::key_schema_id(record)).await?;
        Ok(self.key_matches(typed, record.key.as_deref(), super::schema_headers(record).key))
    }

    /// Returns each record's key as a person would type it, or nothing if no key has a registry's frame.
    ///
    /// This never fails. If the registry cannot be asked, it is not asked again for a while.
    pub async fn key_texts(&mut self, records: &Records) -> Vec<String> {
        let ids = Vec::from_iter(records.iter().filter_map(|record| schema_id(&record, Side::Key)));
        if ids.is_empty() {
            return Vec::new();
        }
        if !matches!(timeout(KEY_TEXT_WAIT, self.load(ids.clone())).await, Ok(Ok(()))) {
            for id in self.decoding.known.missing(ids) {
                self.decoding.known.insert(id, Err("the registry cannot be reached".into()), Instant::now());
            }
        }
        let text_of = |record: RecordView<'_>| {
            self.decoder.typeable_key(record.key.unwrap_or_default(), SchemaHeaders::among(record.headers()).key)
        };
        records.iter().map(text_of).collect()
    }
}
