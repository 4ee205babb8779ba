//! Provides a map that remembers what has changed since the last commit, and takes little memory for a million rows.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use weirgate_journal::FeatureLevel;

use super::format::RowChange;
use crate::Set;

/// Room for this many rows is not worth giving back.
const SPARE_ROWS: usize = 64;

/// A value that can be stored in the journal as a row of a [`TrackedMap`].
pub trait Stored: Sized {
    /// Encodes the value, leaving out whatever a node of `level` does not know.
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

/// A map from ids to values, with its uncommitted changes.
///
/// The rows lie side by side in a vector, and the hash table has only their positions. A `HashMap` would take more
/// memory: it can be half empty, and each empty bucket takes as much as a row.
#[derive(Clone, Debug)]
pub struct TrackedMap<V> {
    rows: Vec<Row<V>>,
    /// The index of each row in `rows`, found by the hash of the row's id.
    positions: HashTable<u32>,
    /// The ids of the rows that the next change will write or remove.
    changed: Set<u64>,
    /// During a snapshot, the rows before this position have yet to be added to it.
    snapshot_end: usize,
}

#[derive(Clone, Debug)]
struct Row<V> {
    id: u64,
    value: V,
}

impl<V> Default for TrackedMap<V> {
    fn default() -> Self {
        Self { rows: Vec::new(), positions: HashTable::new(), changed: Set::default(), snapshot_end: 0 }
    }
}

/// Two maps are equal if they have the same rows, in any order and whatever their uncommitted changes.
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
        self.positions.find(hash(id), |at| self.rows[*at as usize].id == id).map(|at| *at as usize)
    }

    #[inline]
    pub fn get(&self, id: u64) -> Option<&V> {
        self.position(id).map(|at| &self.rows[at].value)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.position(id).is_some()
    }

    /// Returns each id with its value, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &V)> {
        self.rows.iter().map(|row| (row.id, &row.value))
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.iter().map(|(id, _)| id)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn insert(&mut self, id: u64, value: V) {
        self.changed.insert(id);
        self.insert_untracked(id, value);
    }

    fn insert_untracked(&mut self, id: u64, value: V) {
        if let Some(at) = self.position(id) {
            self.rows[at].value = value;
            return;
        }
        self.positions.insert_unique(hash(id), self.rows.len() as u32, |at| hash(self.rows[*at as usize].id));
        self.rows.push(Row { id, value });
    }

    pub fn remove(&mut self, id: u64) -> Option<V> {
        let value = self.remove_untracked(id)?;
        self.changed.insert(id);
        Some(value)
    }

    fn remove_untracked(&mut self, id: u64) -> Option<V> {
        let entry = self.positions.find_entry(hash(id), |at| self.rows[*at as usize].id == id).ok()?;
        let (at, _) = entry.remove();
        let removed = self.rows.swap_remove(at as usize);
        // Unless the removed row was the last, the last row has moved into its place.
        let moved_from = self.rows.len() as u32;
        if let Some(moved) = self.rows.get(at as usize)
            && let Some(position) = self.positions.find_mut(hash(moved.id), |position| *position == moved_from)
        {
            *position = at;
        }
        self.shrink_if_sparse();
        Some(removed.value)
    }

    /// Gives memory back once less than about a quarter of it is in use.
    fn shrink_if_sparse(&mut self) {
        if self.rows.capacity() > 4 * self.rows.len() + SPARE_ROWS {
            self.rows.shrink_to(2 * self.rows.len());
            self.positions.shrink_to(2 * self.rows.len(), |at| hash(self.rows[*at as usize].id));
        }
    }

    /// Returns a value to change, and adds its row to the next change whether or not the caller changes it.
    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        let at = self.position(id)?;
        self.changed.insert(id);
        Some(&mut self.rows[at].value)
    }

    /// Returns a value to change, without having it journaled. Use it for a change that the next owner can do without.
    pub fn get_mut_untracked(&mut self, id: u64) -> Option<&mut V> {
        self.position(id).map(|at| &mut self.rows[at].value)
    }

    /// Returns each id with its value, for changes that are not journaled because the next owner can do without them.
    pub fn iter_mut_untracked(&mut self) -> impl Iterator<Item = (u64, &mut V)> {
        self.rows.iter_mut().map(|row| (row.id, &mut row.value))
    }

    pub fn is_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Begins a snapshot of the rows that there are now. Rows that are added later are journaled as ordinary changes.
    pub fn begin_snapshot(&mut self) {
        self.snapshot_end = self.rows.len();
    }

    /// Adds up to `max_rows` more rows of the snapshot to the next change. Returns true once all have been added.
    ///
    /// The snapshot goes from the last row to the first. A removal moves a row only towards the first, so the snapshot
    /// misses no row.
    pub fn continue_snapshot(&mut self, max_rows: usize) -> bool {
        let end = self.snapshot_end.min(self.rows.len());
        self.snapshot_end = end.saturating_sub(max_rows);
        self.changed.extend(self.rows[self.snapshot_end..end].iter().map(|row| row.id));
        self.snapshot_end == 0
    }
}

impl<V: Stored> TrackedMap<V> {
    /// Takes the rows that have changed since the last call, or all rows if `is_whole`.
    pub fn take_change(&mut self, is_whole: bool, level: FeatureLevel) -> Vec<RowChange> {
        let changed = std::mem::take(&mut self.changed);
        let encode = |id: u64| RowChange { id, value: self.get(id).map(|value| value.to_bytes(level)) };
        if is_whole { self.ids().map(encode).collect() } else { changed.into_iter().map(encode).collect() }
    }

    /// Replays changes from the journal, without recording them as new ones.
    pub fn apply(&mut self, changes: Vec<RowChange>) -> Result<(), String> {
        for RowChange { id, value } in changes {
            if let Some(bytes) = value {
                let value = V::from_bytes(&bytes).map_err(|error| error.to_string())?;
                self.insert_untracked(id, value);
            } else {
                self.remove_untracked(id);
            }
        }
        Ok(())
    }
}

#[test]
fn replay_from_a_finished_snapshot_gives_the_same_rows() {
    use std::collections::BTreeMap;

    const SNAPSHOT_AT_STEP: u32 = 300;
    let is_whole = false;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut map = TrackedMap::<u64>::default();
        let mut model = BTreeMap::new();
        let mut replayed = TrackedMap::<u64>::default();
        for step in 0.. {
            let id = random.u64(..300);
            // Removals become more likely with each step, so the map shrinks during the snapshot.
            if random.u32(..500) > step {
                map.insert(id, step.into());
                model.insert(id, u64::from(step));
            } else {
                assert_eq!(map.remove(id), model.remove(&id));
            }
            if step == SNAPSHOT_AT_STEP {
                // Replay never sees the changes from before the snapshot.
                map.take_change(is_whole, FeatureLevel::LATEST);
                map.begin_snapshot();
            }
            if step >= SNAPSHOT_AT_STEP && random.u32(..8) == 0 {
                let is_complete = map.continue_snapshot(2);
                replayed.apply(map.take_change(is_whole, FeatureLevel::LATEST)).unwrap();
                if is_complete {
                    break;
                }
            }
        }
        assert_eq!(BTreeMap::from_iter(replayed.iter().map(|(id, value)| (id, *value))), model);
        assert_eq!(replayed, map);
    }
}
