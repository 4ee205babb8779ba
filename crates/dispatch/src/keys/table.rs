//! Holds the keys side by side in a vector, and reuses their slots in the order in which they were freed.
//!
//! Keys that come only once are then read, granted and forgotten in the order of their slots. That misses the cache
//! far less than finding each at random in a large map would.

use std::collections::VecDeque;

use super::Key;
use crate::{KeyId, Map};

/// A key's index in the [`KeyTable`]. The key keeps its slot until it is forgotten or becomes dormant.
pub type Slot = u32;

#[derive(Default)]
pub struct KeyTable {
    slot_of: Map<KeyId, Slot>,
    slots: Vec<Key>,
    /// The slots that have no key, with the one that was freed first at the front.
    free: VecDeque<Slot>,
}

impl KeyTable {
    pub fn is_empty(&self) -> bool {
        self.slot_of.is_empty()
    }

    /// Returns the key in a slot. A free slot has an empty key.
    #[inline]
    pub fn at_mut(&mut self, slot: Slot) -> &mut Key {
        &mut self.slots[slot as usize]
    }

    /// Returns all the slots, including the free ones.
    pub fn slots_mut(&mut self) -> &mut [Key] {
        &mut self.slots
    }

    pub fn get(&self, id: KeyId) -> Option<&Key> {
        self.slot_of.get(&id).map(|slot| &self.slots[*slot as usize])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.slots.iter().filter(|key| key.is_in_use)
    }

    /// Returns a key's slot. A key that has none is added, with no records.
    #[inline]
    pub fn find_or_add(&mut self, id: KeyId) -> Slot {
        *self.slot_of.entry(id).or_insert_with(|| {
            let slot = self.free.pop_front().unwrap_or_else(|| {
                self.slots.push(Key::default());
                self.slots.len() as Slot - 1
            });
            let key = &mut self.slots[slot as usize];
            key.id = id;
            key.is_in_use = true;
            slot
        })
    }

    /// Frees a slot, unless it is free already. The key's queue must be empty. Its memory is kept for the next key.
    #[inline]
    pub fn remove(&mut self, slot: Slot) {
        let key = &mut self.slots[slot as usize];
        if key.is_in_use {
            self.slot_of.remove(&key.id);
            let queue = std::mem::take(&mut key.queue);
            *key = Key { queue, ..Key::default() };
            self.free.push_back(slot);
        }
    }
}
