//! A map that remembers what changed since the last commit, and takes little memory for a million rows.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use weirgate_journal::FeatureLevel;

use super::format::Row;
use crate::Set;

/// A value that can be a table's row in the journal.
pub trait Stored: Sized {
    /// Leaves out whatever a node of `level` does not know.
    fn to_bytes(&self, level: FeatureLevel) -> Vec<u8>;
    fn from_bytes(bytes: &[u8]) -> Result<Self, prost::DecodeError>;
}

impl<M: prost::Message + Default> Stored for M {
    fn to_bytes(&self, _: FeatureLevel) -> Vec<u8> {
        self.encode_to_vec()
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, prost::DecodeError> {
        Self::decode(bytes)
    }
}

/// The rows lie side by side, and the hash table has only their positions. A `HashMap` can be half empty, and each
/// empty bucket of one would take as much as a row.
#[derive(Clone, Debug)]
pub struct TrackedMap<V> {
    rows: Vec<(u64, V)>,
    positions: HashTable<u32>,
    changed: Set<u64>,
    /// In a snapshot, the rows before this position have yet to be restated.
    snapshot_end: usize,
}

impl<V> Default for TrackedMap<V> {
    fn default() -> Self {
        Self { rows: Vec::new(), positions: HashTable::new(), changed: Set::default(), snapshot_end: 0 }
    }
}

impl<V: PartialEq> PartialEq for TrackedMap<V> {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(id, value)| other.get(id) == Some(value))
    }
}

fn hash(id: u64) -> u64 {
    FixedState::default().hash_one(id)
}

impl<V> TrackedMap<V> {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    #[inline]
    fn position(&self, id: u64) -> Option<usize> {
        self.positions.find(hash(id), |at| self.rows[*at as usize].0 == id).map(|at| *at as usize)
    }

    #[inline]
    pub fn get(&self, id: u64) -> Option<&V> {
        self.position(id).map(|at| &self.rows[at].1)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.position(id).is_some()
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &V)> {
        self.rows.iter().map(|(id, value)| (*id, value))
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.iter().map(|(id, _)| id)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn insert(&mut self, id: u64, value: V) {
        self.changed.insert(id);
        self.insert_unrecorded(id, value);
    }

    fn insert_unrecorded(&mut self, id: u64, value: V) {
        if let Some(at) = self.position(id) {
            self.rows[at].1 = value;
            return;
        }
        self.positions.insert_unique(hash(id), self.rows.len() as u32, |at| hash(self.rows[*at as usize].0));
        self.rows.push((id, value));
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        let value = self.remove_unrecorded(id)?;
        self.changed.insert(id);
        Some(value)
    }

    fn remove_unrecorded(&mut self, id: u64) -> Option<V> {
        let (at, _) = self.positions.find_entry(hash(id), |at| self.rows[*at as usize].0 == id).ok()?.remove();
        let (_, value) = self.rows.swap_remove(at as usize);
        let last = self.rows.len() as u32;
        if let Some((moved, _)) = self.rows.get(at as usize)
            && let Some(position) = self.positions.find_mut(hash(*moved), |position| *position == last)
        {
            *position = at;
        }
        if self.rows.capacity() > 4 * self.rows.len() + 64 {
            self.rows.shrink_to(2 * self.rows.len());
            self.positions.shrink_to(2 * self.rows.len(), |at| hash(self.rows[*at as usize].0));
        }
        Some(value)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        let at = self.position(id)?;
        self.changed.insert(id);
        Some(&mut self.rows[at].1)
    }

    /// For a change that a next owner can do without.
    pub fn get_mut_unrecorded(&mut self, id: u64) -> Option<&mut V> {
        self.position(id).map(|at| &mut self.rows[at].1)
    }

    /// For changes that a next owner can do without.
    pub fn iter_mut_unrecorded(&mut self) -> impl Iterator<Item = (u64, &mut V)> {
        self.rows.iter_mut().map(|(id, value)| (*id, value))
    }

    pub fn is_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn begin_snapshot(&mut self) {
        self.snapshot_end = self.rows.len();
    }

    /// Adds up to `most` more rows to the next change. True once all have been added.
    ///
    /// It goes from the last row to the first. A removal moves a row only towards the first, so none is missed.
    pub fn continue_snapshot(&mut self, most: usize) -> bool {
        let end = self.snapshot_end.min(self.rows.len());
        self.snapshot_end = end.saturating_sub(most);
        self.changed.extend(self.rows[self.snapshot_end..end].iter().map(|(id, _)| *id));
        self.snapshot_end == 0
    }
}

impl<V: Stored> TrackedMap<V> {
    pub fn take_change(&mut self, whole: bool, level: FeatureLevel) -> Vec<Row> {
        let changed = std::mem::take(&mut self.changed);
        let row = |id: u64| Row { id, value: self.get(id).map(|value| value.to_bytes(level)) };
        if whole { self.ids().map(row).collect() } else { changed.into_iter().map(row).collect() }
    }

    pub fn apply(&mut self, rows: Vec<Row>) -> Result<(), String> {
        for Row { id, value } in rows {
            match value {
                Some(bytes) => self.insert_unrecorded(id, V::from_bytes(&bytes).map_err(|error| error.to_string())?),
                None => drop(self.remove_unrecorded(id)),
            }
        }
        Ok(())
    }
}

#[test]
fn replay_from_a_finished_snapshot_gives_the_same_rows() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut table, mut model) = (TrackedMap::<u64>::default(), std::collections::BTreeMap::new());
        let mut replayed = TrackedMap::<u64>::default();
        for step in 0.. {
            let id = random.u64(..300);
            if random.u32(..500) > step {
                table.insert(id, step.into());
                model.insert(id, u64::from(step));
            } else {
                assert_eq!(table.remove(id), model.remove(&id));
            }
            if step == 300 {
                table.take_change(false, FeatureLevel::LATEST);
                table.begin_snapshot();
            }
            if step >= 300 && random.u32(..8) == 0 {
                let is_whole = table.continue_snapshot(2);
                replayed.apply(table.take_change(false, FeatureLevel::LATEST)).unwrap();
                if is_whole {
                    break;
                }
            }
        }
        assert_eq!(std::collections::BTreeMap::from_iter(replayed.iter().map(|(id, value)| (id, *value))), model);
        assert_eq!(replayed, table);
    }
}
