//! Collections that remember what changed since the last commit.

use std::ops::Deref;

use prost::Message;

use super::format::{Row, SetChange};
use crate::offsets::Offsets;
use crate::{Map, Set};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackedOffsets {
    all: Offsets,
    added: Offsets,
    removed: Offsets,
}

impl Deref for TrackedOffsets {
    type Target = Offsets;

    fn deref(&self) -> &Offsets {
        &self.all
    }
}

impl TrackedOffsets {
    pub fn add(&mut self, offsets: &Offsets) {
        self.all |= offsets;
        self.added |= offsets;
        self.removed -= offsets;
    }

    pub fn remove(&mut self, offsets: &Offsets) {
        if !self.all.is_empty() {
            let present = offsets & &self.all;
            self.all -= &present;
            self.added -= &present;
            self.removed |= present;
        }
    }

    /// Not recorded as a change: whoever replays must do the same.
    pub fn forget(&mut self, range: impl std::ops::RangeBounds<u64> + Clone) {
        self.all.remove_range(range.clone());
        self.added.remove_range(range);
    }

    pub fn is_changed(&self) -> bool {
        !self.added.is_empty() || !self.removed.is_empty()
    }

    pub fn take_change(&mut self, whole: bool) -> Option<SetChange> {
        let (mut added, mut removed) = (std::mem::take(&mut self.added), std::mem::take(&mut self.removed));
        let change = match whole {
            true => SetChange { added: encode(&mut self.all), removed: Vec::new() },
            false => SetChange { added: encode(&mut added), removed: encode(&mut removed) },
        };
        (change != SetChange::default()).then_some(change)
    }

    pub fn apply(&mut self, change: Option<SetChange>) -> Result<(), String> {
        if let Some(SetChange { added, removed }) = change {
            self.all -= decode(&removed)?;
            self.all |= &decode(&added)?;
        }
        Ok(())
    }
}

fn encode(offsets: &mut Offsets) -> Vec<u8> {
    let mut bytes = Vec::new();
    if !offsets.is_empty() {
        offsets.optimize();
        offsets.serialize_into(&mut bytes).expect("writing to memory cannot fail");
    }
    bytes
}

fn decode(bytes: &[u8]) -> Result<Offsets, String> {
    if bytes.is_empty() {
        Ok(Offsets::new())
    } else {
        Offsets::deserialize_from(bytes).map_err(|error| error.to_string())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table<V> {
    rows: Map<u64, V>,
    changed: Set<u64>,
}

impl<V> Deref for Table<V> {
    type Target = Map<u64, V>;

    fn deref(&self) -> &Map<u64, V> {
        &self.rows
    }
}

impl<V: Message + Default> Table<V> {
    pub fn insert(&mut self, id: u64, value: V) -> Option<V> {
        self.changed.insert(id);
        self.rows.insert(id, value)
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        self.rows.remove(&id).inspect(|_| _ = self.changed.insert(id))
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        self.rows.get_mut(&id).inspect(|_| _ = self.changed.insert(id))
    }

    /// For changes that a next owner can do without.
    pub fn iter_mut_unrecorded(&mut self) -> impl Iterator<Item = (&u64, &mut V)> {
        self.rows.iter_mut()
    }

    pub fn is_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_change(&mut self, whole: bool) -> Vec<Row> {
        let changed = std::mem::take(&mut self.changed);
        let row = |id: &u64| Row { id: *id, value: self.rows.get(id).map(V::encode_to_vec) };
        if whole { self.rows.keys().map(row).collect() } else { changed.iter().map(row).collect() }
    }

    pub fn apply(&mut self, rows: Vec<Row>) -> Result<(), String> {
        for Row { id, value } in rows {
            match value {
                Some(value) => self.rows.insert(id, V::decode(&*value).map_err(|error| error.to_string())?),
                None => self.rows.remove(&id),
            };
        }
        Ok(())
    }
}
