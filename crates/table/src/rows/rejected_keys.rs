//! Tracks the keys of an upsert table whose newest record was rejected, so that a lookup of such a key fails rather
//! than return an older row.

use foldhash::HashMap;
use weirgate_ids::Offset;

use super::index::{KeyHash, RowId, RowRank};
use super::{Rows, RowsState};
use crate::decode::Reject;
use crate::decode::builders::RecordContext;
use crate::decode::csv::Csv;
use crate::decode::opening::{Content, Key, Opened};
use crate::decode::row_builder::{Position, RowBuilder};
use crate::{Result, Schema};
use weirgate_formats::keys::text_of_bytes;

/// The offset and the timestamp of a reject.
#[derive(Clone, Copy)]
pub struct RejectedAt {
    pub offset: Offset,
    timestamp: i64,
}

/// Each key's last reject in one partition. Rejects that have been dismissed are left out.
#[derive(Default)]
pub struct RejectedKeys {
    last_rejects: HashMap<KeyHash, RejectedAt>,
}

impl RejectedAt {
    fn of(reject: &Reject) -> Self {
        Self { offset: reject.offset, timestamp: reject.timestamp }
    }
}

impl RejectedKeys {
    pub fn add(&mut self, rejects: impl IntoIterator<Item = (KeyHash, RejectedAt)>) {
        for (key, reject) in rejects {
            let last = self.last_rejects.entry(key).or_insert(reject);
            if reject.offset > last.offset {
                *last = reject;
            }
        }
    }

    /// Returns the offset of a key's last reject.
    pub fn last_offset(&self, key: KeyHash) -> Option<Offset> {
        self.last_rejects.get(&key).map(|reject| reject.offset)
    }

    pub fn dismiss_before(&mut self, offset: Offset) {
        self.last_rejects.retain(|_, reject| reject.offset >= offset);
    }
}

impl Rows {
    /// Returns the key of each reject whose key can be read. An append table has no keys, so there it returns none.
    pub(super) fn keys_of_rejects(&self, rejects: &[Reject]) -> Result<Vec<(KeyHash, RejectedAt)>> {
        if !self.schema.is_upsert || rejects.is_empty() {
            Ok(Vec::new())
        } else if self.schema.primary_key.is_empty() {
            Ok(self.record_keys_of_rejects(rejects))
        } else {
            self.primary_keys_of_rejects(rejects)
        }
    }

    fn record_keys_of_rejects(&self, rejects: &[Reject]) -> Vec<(KeyHash, RejectedAt)> {
        let with_key = |reject: &Reject| {
            let key = match &reject.decoded_key {
                Some(text) => text.into(),
                None => text_of_bytes(reject.record().body.key()?),
            };
            Some((KeyHash::of(key.as_bytes(), self.key_seed), RejectedAt::of(reject)))
        };
        rejects.iter().filter_map(with_key).collect()
    }

    /// Reads each reject's primary key from its value if that is possible, and from its record's key otherwise.
    fn primary_keys_of_rejects(&self, rejects: &[Reject]) -> Result<Vec<(KeyHash, RejectedAt)>> {
        // With only the key's columns in the schema, a value that did not fit another column does no harm.
        let schema = self.schema.with_only_primary_key()?;
        let mut builder = RowBuilder::new(&schema, 0);
        let mut decoded_rejects = Vec::new();
        for reject in rejects {
            let record = reject.record();
            let context = || RecordContext {
                csv: Csv::of(record),
                ..RecordContext::new(&schema.rules.nulls, self.source.dialect())
            };
            let key = reject.decoded_key.as_ref().map(String::as_bytes).or(record.body.key());
            let is_in_value = reject.decoded_key.is_none()
                && record.body.value().is_some_and(|value| {
                    let opened = Opened::new(key.map(Key::plain), Content::Plain(value));
                    builder.push(Position::default(), &opened, &mut context()).is_ok()
                });
            if is_in_value || key.is_some_and(|key| builder.push_key(Key::plain(key), &mut context()).is_ok()) {
                decoded_rejects.push(RejectedAt::of(reject));
            }
        }
        let (batch, _) = builder.finish()?;
        let keys = KeyHash::of_rows(&schema, &batch, self.key_seed)?;
        Ok(keys.into_iter().zip(decoded_rejects).collect())
    }
}

impl RowsState {
    /// Returns true if the table has had a row, a delete or a reject of this key.
    pub(super) fn knows(&self, key: KeyHash) -> bool {
        let has_reject = |rows: &super::PartitionRows| rows.rejected_keys.last_rejects.contains_key(&key);
        self.index.winners(key).next().is_some() || self.partitions.iter().any(has_reject)
    }

    /// Finds a reject of `key` that no later row has replaced. Returns `None` if there is no such reject.
    ///
    /// Within the reject's own partition, the offsets say which is later. Between partitions, the timestamps do.
    pub(super) fn unreplaced_reject(&self, schema: &Schema, key: KeyHash) -> Option<RowId> {
        for (partition, rows) in self.partitions.iter().enumerate() {
            let Some(reject) = rows.rejected_keys.last_rejects.get(&key) else { continue };
            let is_later = |winner: RowId| {
                if winner.partition == partition {
                    return winner.offset > reject.offset;
                }
                let parts = &self.partitions[winner.partition].parts;
                RowRank::at_offset(schema, parts, winner.offset).timestamp > reject.timestamp
            };
            if !self.index.winners(key).any(is_later) {
                return Some(RowId { partition, offset: reject.offset });
            }
        }
        None
    }
}
