//! Knows which keys of an upsert table have a newest record that did not fit, so that no lookup gives their older rows.

use foldhash::HashMap;

use super::index::{Facts, Key};
use super::{Rows, State};
use crate::decode::{Decoder, key_text};
use crate::{Reject, Result, Schema};

/// Where a key's last reject in one partition is.
#[derive(Clone, Copy)]
pub struct RejectedAt {
    pub offset: u64,
    timestamp: i64,
}

/// The keys of one partition's rejects that have not been dismissed.
#[derive(Default)]
pub struct RejectedKeys(HashMap<Key, RejectedAt>);

impl RejectedKeys {
    pub fn add(&mut self, rejected: impl IntoIterator<Item = (Key, RejectedAt)>) {
        for (key, place) in rejected {
            let last = self.0.entry(key).or_insert(place);
            if place.offset > last.offset {
                *last = place;
            }
        }
    }

    pub fn dismiss_before(&mut self, offset: u64) {
        self.0.retain(|_, place| place.offset >= offset);
    }
}

impl Rows {
    /// Gives the key of each reject that has one. A primary key is read from the value if it can be, or else from the
    /// record's key.
    pub(super) fn keys_of_rejects(&self, rejects: &[Reject]) -> Result<Vec<(Key, RejectedAt)>> {
        let place = |reject: &Reject| RejectedAt { offset: reject.offset, timestamp: reject.timestamp };
        if !self.schema.is_upsert || rejects.is_empty() {
            return Ok(Vec::new());
        }
        if self.schema.primary_key.is_empty() {
            let key_of = |reject: &Reject| Some(Key::of(key_text(reject.record().body.key()?).as_bytes(), self.seed));
            return Ok(rejects.iter().filter_map(|reject| Some((key_of(reject)?, place(reject)))).collect());
        }
        let schema = self.schema.of_primary_key()?;
        let mut decoder = Decoder::new(&schema, 0);
        let has_key = |reject: &&Reject| {
            let record = reject.record();
            decoder.try_push(record).is_ok() || record.body.key().is_some_and(|key| decoder.push_key(key).is_ok())
        };
        let places = Vec::from_iter(rejects.iter().filter(has_key).map(place));
        Ok(Key::of_rows(&schema, &decoder.finish()?.batch, self.seed)?.into_iter().zip(places).collect())
    }
}

impl State {
    /// Gives the partition and the offset of a reject of this key that no later record has replaced.
    pub(super) fn standing_reject(&self, schema: &Schema, key: Key) -> Option<(usize, u64)> {
        self.partitions.iter().enumerate().find_map(|(partition, own)| {
            let reject = own.rejected_keys.0.get(&key)?;
            let is_later = |(other, offset): (usize, u64)| match other == partition {
                true => offset > reject.offset,
                false => Facts::at(schema, &self.partitions[other].parts, offset).timestamp > reject.timestamp,
            };
            (!self.index.winners(key).any(is_later)).then_some((partition, reject.offset))
        })
    }
}
