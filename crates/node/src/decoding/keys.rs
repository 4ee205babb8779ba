//! Says which records of a group have the same key.
//!
//! One key has other bytes under another schema id. So a group compares keys in the way that was chosen when it was
//! made. That never changes, since the journal stores the keys' hashes.

use std::time::Duration;

use tokio::time::timeout;
use weirgate_api::{Error, Reason};
use weirgate_dispatch::key_hash;
use weirgate_formats::{Decoding, Reader, SchemaHeaders, SchemaId, Side, TextDecoder};
use weirgate_log::StreamInfo;
use weirgate_record::RecordRef;

use super::NO_REGISTRY;
use crate::catalog::{GroupDef, KeyComparison};
use crate::error::Result;
use crate::node_log::NodeLog;
use crate::node_log::position::ResolvedPosition;

/// A new group looks at the keys in one read of each of so many partitions.
const PARTITIONS_SAMPLED: usize = 2;
const SAMPLE_BYTES: usize = 64 << 10;
const SAMPLE_WAIT: Duration = Duration::from_secs(2);

/// Hashes keys as one group compares them.
pub struct KeyHasher {
    /// This is `None` if the group compares bytes.
    decoder: Option<Box<TextDecoder>>,
}

impl KeyHasher {
    /// Makes a hasher for keys that name the schemas `ids`. It fails if the group needs those, and they cannot be had.
    pub async fn new(def: &GroupDef, log: &NodeLog, ids: impl FnOnce() -> Vec<SchemaId>) -> Result<Self> {
        if def.key_comparison() == KeyComparison::Bytes {
            return Ok(Self { decoder: None });
        }
        // Nothing else adds to these schemas, so a key's hash does not depend on what others have asked for.
        let decoding = Decoding::default();
        if def.key_comparison() == KeyComparison::Decoded {
            let ids = decoding.known.missing(ids());
            if let (Some(id), None) = (ids.first(), &log.registry) {
                return Err(Error::new(
                    Reason::Unavailable,
                    format!("a key has the schema id {id}, and {NO_REGISTRY}"),
                ));
            }
            super::load_all(&decoding.known, log.registry.as_deref(), ids).await?;
        }
        Ok(Self { decoder: Some(Box::new(TextDecoder::new(&decoding))) })
    }

    /// Returns the ids of the schemas that the keys of `records` name, some of them more than once.
    pub fn ids_in<'a>(records: impl Iterator<Item = RecordRef<'a>>) -> Vec<SchemaId> {
        records.filter_map(|record| SchemaId::in_body(record.body, Side::Key)).collect()
    }

    /// Returns the bytes by which a key is compared. `header` is the value of its record's header for its schema.
    #[inline]
    pub fn comparable<'a>(&'a mut self, key: &'a [u8], header: Option<&'a [u8]>) -> &'a [u8] {
        let may_have_schema = header.is_some() || matches!(key.first(), Some(0 | 1 | b'{'));
        match &mut self.decoder {
            Some(decoder) if may_have_schema => decoder.comparable_key(key, header),
            _ => key,
        }
    }

    #[inline]
    pub fn hash(&mut self, record: RecordRef<'_>) -> u64 {
        let header = self.decoder.as_ref().and_then(|_| SchemaHeaders::of(record.body).key);
        key_hash(record.body.key().map(|key| self.comparable(key, header)))
    }
}

/// Chooses how a new group, which starts at these positions, is to compare keys.
pub async fn choose_key_comparison(
    log: &NodeLog,
    stream: &StreamInfo,
    positions: &[ResolvedPosition],
) -> Result<KeyComparison> {
    let decoding = Decoding::default();
    let mut reader = Reader::new(&decoding, Side::Key);
    let mut has_undecoded_frames = false;
    let mut has_framed_values = false;
    let with_records = positions.iter().filter(|position| position.bounds.start < position.bounds.end);
    for ResolvedPosition { partition, offset, bounds, .. } in with_records.take(PARTITIONS_SAMPLED) {
        let from = (*offset).clamp(bounds.start, bounds.end - 1);
        let partition = stream.partition(*partition);
        // A read that fails here fails for the group too, which then shows why.
        let Ok(Ok(fetch)) = timeout(SAMPLE_WAIT, log.engine.read(&partition, from, SAMPLE_BYTES)).await else {
            continue;
        };
        let ids = decoding.known.missing_in(fetch.records(from), &[Side::Key]);
        super::load_schemas(&decoding.known, ids, |id| super::fetch_from(log.registry.as_deref(), id)).await?;
        for record in fetch.records(from) {
            let is_framed = |side| SchemaId::in_body(record.body, side).is_some();
            has_framed_values |= is_framed(Side::Value);
            let Some(key) = record.body.key().filter(|_| is_framed(Side::Key)) else { continue };
            if reader.read(key, SchemaHeaders::of(record.body).key).is_ok() {
                return Ok(KeyComparison::Decoded);
            }
            has_undecoded_frames = true;
        }
    }
    Ok(if has_undecoded_frames && !has_framed_values {
        // The keys are bytes that only seem to be framed. Without their first bytes, many of them might be alike.
        KeyComparison::Bytes
    } else if has_undecoded_frames || log.registry.is_none() {
        KeyComparison::WithoutSchema
    } else {
        KeyComparison::Decoded
    })
}
