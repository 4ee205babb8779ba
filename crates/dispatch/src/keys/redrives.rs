//! Redriven records. Each runs by itself under its key, and is read from its dead letter.

use std::collections::BTreeSet;

use weirgate_api::{NO_KEY_ID, Order};
use weirgate_record::{Body, RecordRef};

use super::{Key, Keys, key_hash, key_id};
use crate::KeyId;
use crate::grant_batch::{GrantBatch, RECORD_OVERHEAD};
use crate::{Redrive, Ticket};

#[derive(Default)]
pub struct KeyRedrives {
    offsets: BTreeSet<u64>,
    next: Next,
}

#[derive(Default)]
enum Next {
    #[default]
    Unknown,
    Asked,
    Fetched {
        offset: u64,
        timestamp: i64,
        body: Box<[u8]>,
    },
}

impl KeyRedrives {
    pub(super) fn bytes(&self) -> usize {
        if let Next::Fetched { body, .. } = &self.next { body.len() + RECORD_OVERHEAD } else { 0 }
    }

    /// The offset of the next to run, if it has been fetched.
    pub(super) fn next_or_ask(&mut self, ask: impl FnOnce()) -> Option<u64> {
        match &self.next {
            Next::Fetched { offset, .. } => return Some(*offset),
            Next::Asked => {}
            Next::Unknown => {
                self.next = Next::Asked;
                ask();
            }
        }
        None
    }
}

impl Key {
    pub fn redrives(&self) -> u64 {
        self.redrives.as_ref().map_or(0, |redrives| redrives.offsets.len() as u64)
    }

    /// False if the key has no letter to go first.
    #[inline]
    pub(super) fn grant_redrive(&mut self, batch: &mut GrantBatch) -> bool {
        let Some(redrives) = &mut self.redrives else { return false };
        if let Next::Fetched { offset, timestamp, body } = std::mem::take(&mut redrives.next) {
            batch.push_keyed(self.id, RecordRef { offset, timestamp, body: Body(&body) });
            self.queue.push_out(offset);
        }
        true
    }

    pub(super) fn drop_fetched_redrive(&mut self) {
        if let Some(redrives) = self.redrives.as_mut().filter(|redrives| matches!(redrives.next, Next::Fetched { .. }))
        {
            redrives.next = Next::Unknown;
        }
    }

    #[inline]
    pub(super) fn remove_redrive(&mut self, offset: u64) {
        if self
            .redrives
            .as_mut()
            .is_some_and(|redrives| redrives.offsets.remove(&offset) && redrives.offsets.is_empty())
        {
            self.redrives = None;
        }
    }
}

/// A letter that is in no order still gets a key, of its own, to wait under.
fn redrive_key(order: Order, offset: u64, redrive: &Redrive) -> KeyId {
    match key_id(order, || redrive.key_hash) {
        NO_KEY_ID => key_hash(Some(&offset.to_be_bytes())).rotate_left(1),
        id => id,
    }
}

impl Keys {
    pub fn add_redrive(&mut self, order: Order, offset: u64, redrive: &Redrive, ticket: Ticket) {
        self.change(redrive_key(order, offset, redrive), |key, _| {
            key.redrives.get_or_insert_default().offsets.insert(offset);
            key.close_gate(ticket);
        });
    }

    /// For a letter that is finished while it is neither out nor fetched.
    pub fn remove_redrive(&mut self, order: Order, offset: u64, redrive: &Redrive) {
        self.change(redrive_key(order, offset, redrive), |key, _| key.remove_redrive(offset));
    }

    pub fn wants_redrives(&self) -> bool {
        !self.lists.wanting_redrives.is_empty()
    }

    /// A key, and the offset of its letter to fetch. Each must be followed by [`Self::redrive_arrived`].
    pub fn next_wanted_redrive(&mut self) -> Option<(KeyId, u64)> {
        loop {
            let id = self.lists.wanting_redrives.pop_front()?;
            if let Some(offset) = self.keys.get(id).and_then(|key| key.redrives.as_ref()?.offsets.first()) {
                return Some((id, *offset));
            }
        }
    }

    /// With no record, or one that is no longer wanted, the key asks again.
    pub fn redrive_arrived(&mut self, id: KeyId, offset: u64, record: Option<RecordRef<'_>>) {
        self.change(id, |key, _| {
            if let Some(redrives) = key.redrives.as_mut().filter(|redrives| matches!(redrives.next, Next::Asked)) {
                let record =
                    record.filter(|_| key.queue.out() == 0 && key.blockers == 0 && redrives.offsets.contains(&offset));
                redrives.next = record.map_or(Next::Unknown, |RecordRef { offset, timestamp, body }| Next::Fetched {
                    offset,
                    timestamp,
                    body: body.0.into(),
                });
            }
        });
    }
}
