//! Keeps each key's redriven records, which are dead letters that an operator has given back to the group.
//!
//! A redriven record is known by its original offset, but is read from its dead letter. It runs under its key, as a
//! run by itself, and before the key's other waiting records.

use std::collections::BTreeSet;

use weirgate_api::{NO_KEY_ID, Order};
use weirgate_ids::Offset;
use weirgate_record::{Body, RecordRef};

use super::{Key, Keys, key_hash, key_id};
use crate::grant_batch::{GrantBatch, RECORD_OVERHEAD};
use crate::{KeyId, Redrive, Ticket};

/// One key's unfinished redriven records. At most one of them is in memory at a time.
#[derive(Default)]
pub struct KeyRedrives {
    offsets: BTreeSet<Offset>,
    next: NextRedrive,
}

/// How far the fetch of a key's next redriven record has come.
#[derive(Default)]
enum NextRedrive {
    #[default]
    NotRequested,
    /// The key is in line for a fetch, or the fetch is under way.
    Requested,
    Fetched {
        offset: Offset,
        timestamp: i64,
        body: Box<[u8]>,
    },
}

/// A redriven record that must be fetched from its dead letter before its key can run.
pub struct WantedRedrive {
    pub key: KeyId,
    /// The record's original offset.
    pub offset: Offset,
}

impl KeyRedrives {
    /// Returns the memory that the fetched record takes, if there is one.
    pub(super) fn bytes(&self) -> usize {
        if let NextRedrive::Fetched { body, .. } = &self.next { body.len() + RECORD_OVERHEAD } else { 0 }
    }

    /// Returns the offset of the next record to run, if that has been fetched. If it has not even been requested, this
    /// calls `request`.
    pub(super) fn fetched_or_request(&mut self, request: impl FnOnce()) -> Option<Offset> {
        match self.next {
            NextRedrive::Fetched { offset, .. } => Some(offset),
            NextRedrive::Requested => None,
            NextRedrive::NotRequested => {
                self.next = NextRedrive::Requested;
                request();
                None
            }
        }
    }
}

impl Key {
    /// Returns how many unfinished redriven records the key has.
    pub fn redrive_count(&self) -> u64 {
        self.redrives.as_ref().map_or(0, |redrives| redrives.offsets.len() as u64)
    }

    /// Moves the key's fetched redriven record into `batch`.
    #[inline]
    pub(super) fn grant_redrive(&mut self, batch: &mut GrantBatch) {
        let Some(redrives) = &mut self.redrives else { return };
        if let NextRedrive::Fetched { offset, timestamp, body } = std::mem::take(&mut redrives.next) {
            batch.push_keyed(self.id, RecordRef { offset, timestamp, body: Body(&body) });
            self.queue.push_out(offset);
        }
    }

    /// Drops the key's fetched redriven record from memory, if it has one. It is fetched again when it is needed.
    pub(super) fn drop_fetched_redrive(&mut self) {
        if let Some(redrives) = &mut self.redrives
            && matches!(redrives.next, NextRedrive::Fetched { .. })
        {
            redrives.next = NextRedrive::NotRequested;
        }
    }

    /// Forgets a redriven record that is finished. Does nothing if `offset` is not one of the key's redriven records.
    #[inline]
    pub(super) fn remove_redrive(&mut self, offset: Offset) {
        let Some(redrives) = &mut self.redrives else { return };
        let was_redriven = redrives.offsets.remove(&offset);
        if was_redriven && redrives.offsets.is_empty() {
            self.redrives = None;
        }
    }
}

/// Returns the key that a redriven record runs under. Redriven records can wait only under a key, so an unordered one
/// gets a key of its own, which is made from its offset.
fn redrive_key(order: Order, offset: Offset, redrive: &Redrive) -> KeyId {
    match key_id(order, || redrive.key_hash) {
        NO_KEY_ID => key_hash(Some(&offset.to_be_bytes())).rotate_left(1),
        id => id,
    }
}

impl Keys {
    /// Adds a redriven record to its key. No seat may have the key until `ticket` is committed.
    pub fn add_redrive(&mut self, order: Order, offset: Offset, redrive: &Redrive, ticket: Ticket) {
        self.change(redrive_key(order, offset, redrive), |key, _| {
            key.redrives.get_or_insert_default().offsets.insert(offset);
            key.wait_for_commit(ticket);
        });
    }

    /// Forgets a redriven record that is finished without running. It must be neither out nor fetched.
    pub fn remove_redrive(&mut self, order: Order, offset: Offset, redrive: &Redrive) {
        self.change(redrive_key(order, offset, redrive), |key, _| key.remove_redrive(offset));
    }

    /// Returns true if some key is in line to have a redriven record fetched.
    pub fn wants_redrives(&self) -> bool {
        !self.schedule.wanting_redrives.is_empty()
    }

    /// Takes the next record to fetch. The caller must answer each with [`Self::handle_redrive_fetched`], even if the
    /// fetch fails, because until then its key will not ask again.
    pub fn next_wanted_redrive(&mut self) -> Option<WantedRedrive> {
        loop {
            let id = self.schedule.wanting_redrives.pop_front()?;
            if let Some(&offset) = self.table.get(id).and_then(|key| key.redrives.as_ref()?.offsets.first()) {
                return Some(WantedRedrive { key: id, offset });
            }
        }
    }

    /// Gives a key the redriven record that it asked for. If there is no record, or the key cannot run it now, the key
    /// asks again when it is free.
    pub fn handle_redrive_fetched(&mut self, id: KeyId, offset: Offset, record: Option<RecordRef<'_>>) {
        self.change(id, |key, _| {
            let is_free = !key.is_running() && !key.is_blocked();
            let Some(redrives) = &mut key.redrives else { return };
            if !matches!(redrives.next, NextRedrive::Requested) {
                return;
            }
            let is_wanted = is_free && redrives.offsets.contains(&offset);
            redrives.next = match record {
                Some(RecordRef { offset, timestamp, body }) if is_wanted => {
                    NextRedrive::Fetched { offset, timestamp, body: body.0.into() }
                }
                _ => NextRedrive::NotRequested,
            };
        });
    }
}
