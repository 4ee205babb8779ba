//! What a shard keeps of tables: a manifest of segments for each table and partition. No I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use weirgate_ids::TableId;
use weirgate_manifest::{Change, Manifest, ManifestDelta, ManifestVersion};

use super::changes::{Changes, SnapshotItem};
use super::stored::TableEntry;

/// This names one table's manifest in one partition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ManifestKey {
    pub table: TableId,
    pub partition: u32,
}

/// About what a manifest, and each of its segments, takes in a commit.
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct Manifests {
    all: BTreeMap<ManifestKey, Manifest>,
    /// For each manifest that has changed, this has the offsets whose segments have.
    changes: Changes<ManifestKey, Range<u64>>,
}

impl Manifests {
    pub fn position(&self, key: ManifestKey) -> Option<u64> {
        self.all.get(&key).map(|manifest| manifest.position)
    }

    pub fn needed_from(&self, key: ManifestKey) -> Option<u64> {
        self.all.get(&key).map(Manifest::needed_from)
    }

    /// By partition.
    pub fn positions(&self, table: TableId) -> impl Iterator<Item = (u32, u64)> {
        let of_table = ManifestKey { table, partition: 0 }..=ManifestKey { table, partition: u32::MAX };
        self.all.range(of_table).map(|(key, manifest)| (key.partition, manifest.position))
    }

    pub fn stop_beyond(&mut self, key: ManifestKey, end: u64) {
        if let Some(manifest) = self.all.get(&key).filter(|manifest| manifest.position > end) {
            self.change(key, manifest.version(), &Change::WentBack(end));
        }
    }

    /// For a replica with so many columns. A manifest that is missing begins at `start`.
    pub fn open(&mut self, key: ManifestKey, start: u64, columns: u32) {
        let is_new = !self.all.contains_key(&key);
        if self.all.entry(key).or_insert_with(|| Manifest { position: start, ..Manifest::default() }).widen(columns)
            || is_new
        {
            self.note(key, 0..0);
        }
    }

    /// False if it is refused.
    pub fn change(&mut self, key: ManifestKey, known: ManifestVersion, change: &Change) -> bool {
        let changed = self.all.get_mut(&key).and_then(|manifest| manifest.change(known, change));
        changed.map(|offsets| self.note(key, offsets)).is_some()
    }

    pub fn since(&self, key: ManifestKey, known: ManifestVersion) -> ManifestDelta {
        self.all.get(&key).unwrap_or(&Manifest::default()).since(known)
    }

    fn note(&mut self, key: ManifestKey, offsets: Range<u64>) {
        let known = self.changes.mark(key);
        if Range::is_empty(known) && !offsets.is_empty() {
            *known = offsets;
        } else if !offsets.is_empty() {
            *known = known.start.min(offsets.start)..known.end.max(offsets.end);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn keep_tables(&mut self, exists: impl Fn(TableId) -> bool) {
        for (key, _) in self.all.extract_if(.., |key, _| !exists(key.table)) {
            *self.changes.mark(key) = Manifest::ALL;
        }
    }

    pub fn has_changed(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn begin_snapshot(&mut self) {
        self.changes.begin_snapshot(self.all.keys().next().copied());
    }

    /// Adds about `bytes` more of the state to the next commit. True once all has been added.
    pub fn continue_snapshot(&mut self, bytes: usize) -> bool {
        let to_item = |(key, manifest): (&ManifestKey, &Manifest)| SnapshotItem {
            key: *key,
            whole: Manifest::ALL,
            bytes: ENTRY_BYTES * (1 + manifest.segments.len()),
        };
        self.changes.continue_snapshot(bytes, |from| self.all.range(from..).map(to_item))
    }

    pub fn take_entries(&mut self) -> Vec<TableEntry> {
        let entry = |(key, offsets): (ManifestKey, _)| TableEntry {
            table: key.table.0,
            partition: key.partition,
            delta: self.all.get(&key).map(|manifest| manifest.delta(offsets)),
        };
        self.changes.take().into_iter().map(entry).collect()
    }

    pub fn apply(&mut self, TableEntry { table, partition, delta }: TableEntry) {
        let key = ManifestKey { table: TableId(table), partition };
        match delta {
            Some(delta) => self.all.entry(key).or_default().apply(delta),
            None => drop(self.all.remove(&key)),
        }
    }
}
