//! Remembers which parts of a shard's state the next commit must write.

use std::collections::BTreeMap;

/// These are the keys of an ordered map that have changed since the last commit, each with a detail of its change.
///
/// A snapshot goes through the same list: step by step it marks every key as changed, so ordinary commits write it.
pub struct Changes<K, D = ()> {
    changed: BTreeMap<K, D>,
    /// While a snapshot is under way, this is the first key of its next step.
    snapshot_resumes_at: Option<K>,
}

impl<K, D> Default for Changes<K, D> {
    fn default() -> Self {
        Self { changed: BTreeMap::new(), snapshot_resumes_at: None }
    }
}

/// This is one key that a snapshot has yet to write.
pub struct SnapshotItem<K, D = ()> {
    pub key: K,
    /// This detail of a change says that all of the key's value must be written.
    pub whole: D,
    /// The key adds about this much to a commit.
    pub bytes: usize,
}

impl<K: Ord, D: Default> Changes<K, D> {
    /// Marks a key as changed, and returns its detail for the caller to widen.
    pub fn mark(&mut self, key: K) -> &mut D {
        self.changed.entry(key).or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.changed.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.changed.keys()
    }

    /// Takes all the changes for one commit, in the order of their keys.
    pub fn take(&mut self) -> BTreeMap<K, D> {
        std::mem::take(&mut self.changed)
    }

    /// Begins a snapshot at the map's first key, which is `None` if the map is empty.
    pub fn begin_snapshot(&mut self, first_key: Option<K>) {
        self.snapshot_resumes_at = first_key;
    }

    /// Adds about `budget_bytes` more of the snapshot to the next commit, and returns true once all has been added.
    ///
    /// `items_from` lists the map in the order of its keys, from the given key on.
    pub fn continue_snapshot<I: Iterator<Item = SnapshotItem<K, D>>>(
        &mut self,
        budget_bytes: usize,
        items_from: impl FnOnce(K) -> I,
    ) -> bool {
        let Some(from) = self.snapshot_resumes_at.take() else { return true };
        let mut added_bytes = 0;
        for SnapshotItem { key, whole, bytes } in items_from(from) {
            if added_bytes >= budget_bytes {
                self.snapshot_resumes_at = Some(key);
                return false;
            }
            added_bytes += bytes;
            self.changed.insert(key, whole);
        }
        true
    }
}
