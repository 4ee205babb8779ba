//! Redriven records. Each runs by itself under its key, and is read from its dead letter.

use std::collections::BTreeSet;

use weirgate_api::{NO_KEY_ID, Order};
use weirgate_record::{Body, RecordRef};

use super::{Key, Keys, key_hash, key_id};
use crate::KeyId;
use crate::parcel::{Parcel, RECORD_OVERHEAD};
use crate::{Letter, Ticket};

#[derive(Default)]
pub struct Letters {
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

impl Letters {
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
    pub fn letters(&self) -> u64 {
        self.letters.as_ref().map_or(0, |letters| letters.offsets.len() as u64)
    }

    /// False if the key has no letter to go first.
    #[inline]
    pub(super) fn grant_letter(&mut self, parcel: &mut Parcel) -> bool {
        let Some(letters) = &mut self.letters else { return false };
        if let Next::Fetched { offset, timestamp, body } = std::mem::take(&mut letters.next) {
            parcel.push_keyed(self.id, RecordRef { offset, timestamp, body: Body(&body) });
            self.queue.push_out(offset);
        }
        true
    }

    pub(super) fn drop_fetched_letter(&mut self) {
        if let Some(letters) = self.letters.as_mut().filter(|letters| matches!(letters.next, Next::Fetched { .. })) {
            letters.next = Next::Unknown;
        }
    }

    #[inline]
    pub(super) fn remove_letter(&mut self, offset: u64) {
        if self.letters.as_mut().is_some_and(|letters| letters.offsets.remove(&offset) && letters.offsets.is_empty()) {
            self.letters = None;
        }
    }
}

/// A letter that is in no order still gets a key, of its own, to wait under.
fn letter_key(order: Order, offset: u64, letter: &Letter) -> KeyId {
    match key_id(order, || letter.key_hash) {
        NO_KEY_ID => key_hash(Some(&offset.to_be_bytes())).rotate_left(1),
        id => id,
    }
}

impl Keys {
    pub fn add_letter(&mut self, order: Order, offset: u64, letter: &Letter, ticket: Ticket) {
        self.change(letter_key(order, offset, letter), |key, _| {
            key.letters.get_or_insert_default().offsets.insert(offset);
            key.close_gate(ticket);
        });
    }

    /// For a letter that is finished while it is neither out nor fetched.
    pub fn remove_letter(&mut self, order: Order, offset: u64, letter: &Letter) {
        self.change(letter_key(order, offset, letter), |key, _| key.remove_letter(offset));
    }

    pub fn wants_letters(&self) -> bool {
        !self.lists.wanting_letters.is_empty()
    }

    /// A key, and the offset of its letter to fetch. Each must be followed by [`Self::letter_arrived`].
    pub fn next_wanted_letter(&mut self) -> Option<(KeyId, u64)> {
        loop {
            let id = self.lists.wanting_letters.pop_front()?;
            if let Some(offset) = self.keys.get(id).and_then(|key| key.letters.as_ref()?.offsets.first()) {
                return Some((id, *offset));
            }
        }
    }

    /// With no record, or one that is no longer wanted, the key asks again.
    pub fn letter_arrived(&mut self, id: KeyId, offset: u64, record: Option<RecordRef<'_>>) {
        self.change(id, |key, _| {
            if let Some(letters) = key.letters.as_mut().filter(|letters| matches!(letters.next, Next::Asked)) {
                let record =
                    record.filter(|_| key.queue.out() == 0 && key.blockers == 0 && letters.offsets.contains(&offset));
                letters.next = record.map_or(Next::Unknown, |RecordRef { offset, timestamp, body }| Next::Fetched {
                    offset,
                    timestamp,
                    body: body.0.into(),
                });
            }
        });
    }
}
