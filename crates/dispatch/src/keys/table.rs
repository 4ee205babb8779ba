//! Holds the keys side by side, and uses their slots again in turn.
//!
//! Keys that come once are then read, granted and forgotten in the order of their slots, which is far quicker than
//! finding each at random in a large map.

use std::collections::VecDeque;

use super::Key;
use crate::KeyId;
use crate::Map;

/// It is a key's for as long as anything is left of that key.
pub type Slot = u32;

#[derive(Default)]
pub struct KeyTable {
    slot_of: Map<KeyId, Slot>,
    slots: Vec<Key>,
    free: VecDeque<Slot>,
}

impl KeyTable {
    pub fn is_empty(&self) -> bool {
        self.slot_of.is_empty()
    }

    pub fn slots(&mut self) -> &mut [Key] {
        &mut self.slots
    }

    pub fn get(&self, id: KeyId) -> Option<&Key> {
        self.slot_of.get(&id).map(|slot| &self.slots[*slot as usize])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.slots.iter().filter(|key| key.has_slot)
    }

    #[inline]
    pub fn find_or_add(&mut self, id: KeyId) -> Slot {
        *self.slot_of.entry(id).or_insert_with(|| {
            let slot = self.free.pop_front().unwrap_or_else(|| {
                self.slots.push(Key::default());
                self.slots.len() as Slot - 1
            });
            let key = &mut self.slots[slot as usize];
            (key.id, key.has_slot) = (id, true);
            slot
        })
    }

    /// Does nothing to a slot that is free. The queue's memory is kept for the next key.
    #[inline]
    pub fn remove(&mut self, slot: Slot) {
        let key = &mut self.slots[slot as usize];
        if key.has_slot {
            self.slot_of.remove(&key.id);
            *key = Key { queue: std::mem::take(&mut key.queue), ..Key::default() };
            self.free.push_back(slot);
        }
    }
}
