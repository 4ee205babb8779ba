//! Keeps a shard's manifests, which list the segments of each table in each of the shard's partitions. It does no I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use weirgate_ids::{Offset, TableId};
use weirgate_manifest::{Change, Manifest, ManifestDelta, ManifestVersion};

use super::changes::{Changes, SnapshotItem};
use super::stored::ManifestEntry;

/// A manifest, and each of its segments, takes about this much in a commit.
const ENTRY_BYTES: usize = 128;
/// A change that touches a manifest's own fields and none of its segments has this empty range of offsets.
const NO_SEGMENTS: Range<Offset> = 0..0;

/// This names one table's manifest in one partition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ManifestKey {
    pub table: TableId,
    pub partition: u32,
}

/// These are all the manifests of one shard, with what the next commit must write of them.
#[derive(Default)]
pub struct Manifests {
    all: BTreeMap<ManifestKey, Manifest>,
    /// Each manifest that has changed is here with a range of offsets, in which all its changed segments start.
    changes: Changes<ManifestKey, Range<Offset>>,
}

impl Manifests {
    /// Returns the offset at which a table's next segment will start, or `None` if there is no such manifest.
    pub fn position(&self, key: ManifestKey) -> Option<Offset> {
        self.all.get(&key).map(|manifest| manifest.position)
    }

    /// Returns the first offset that the log must keep for a table, or `None` if there is no such manifest.
    pub fn needed_from(&self, key: ManifestKey) -> Option<Offset> {
        self.all.get(&key).map(Manifest::needed_from)
    }

    /// Lists each partition in which this shard has a manifest of `table`, with that manifest's position.
    pub fn positions(&self, table: TableId) -> impl Iterator<Item = (u32, Offset)> {
        let of_table = ManifestKey { table, partition: 0 }..=ManifestKey { table, partition: u32::MAX };
        self.all.range(of_table).map(|(key, manifest)| (key.partition, manifest.position))
    }

    /// Stops a table whose position is past `end`, which the log has gone back to. Only a seek moves the table again.
    pub fn stop_beyond(&mut self, key: ManifestKey, end: Offset) {
        if let Some(manifest) = self.all.get(&key).filter(|manifest| manifest.position > end) {
            self.change(key, manifest.version(), &Change::WentBack(end));
        }
    }

    /// Prepares a manifest for a replica that reads records into this version of the columns.
    ///
    /// If there is no manifest yet, it makes one that begins at `start`. If the manifest has an older version, it
    /// widens the manifest, which starts a new generation.
    pub fn open(&mut self, key: ManifestKey, start: Offset, columns: u32) {
        let is_new = !self.all.contains_key(&key);
        let manifest = self.all.entry(key).or_insert_with(|| Manifest { position: start, ..Manifest::default() });
        let was_widened = manifest.widen(columns);
        if is_new || was_widened {
            self.mark_changed(key, NO_SEGMENTS);
        }
    }

    /// Applies a change from a replica that knew the manifest at the version `known`.
    ///
    /// Returns false if there is no such manifest, or if the manifest refuses the change.
    pub fn change(&mut self, key: ManifestKey, known: ManifestVersion, change: &Change) -> bool {
        let Some(manifest) = self.all.get_mut(&key) else { return false };
        let Some(changed_offsets) = manifest.change(known, change) else { return false };
        self.mark_changed(key, changed_offsets);
        true
    }

    /// Returns what a replica lacks that knew the manifest at the version `known`. A missing manifest counts as empty.
    pub fn since(&self, key: ManifestKey, known: ManifestVersion) -> ManifestDelta {
        self.all.get(&key).unwrap_or(&Manifest::default()).since(known)
    }

    /// Has the next commit write a manifest's own fields, and its segments that start in `offsets`.
    fn mark_changed(&mut self, key: ManifestKey, offsets: Range<Offset>) {
        let marked = self.changes.mark(key);
        if offsets.is_empty() {
            return;
        }
        if Range::is_empty(marked) {
            *marked = offsets;
        } else {
            *marked = marked.start.min(offsets.start)..marked.end.max(offsets.end);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Deletes the manifests of every table for which `exists` returns false.
    pub fn retain_tables(&mut self, exists: impl Fn(TableId) -> bool) {
        for (key, _) in self.all.extract_if(.., |key, _| !exists(key.table)) {
            *self.changes.mark(key) = Manifest::ALL;
        }
    }

    /// Returns true if the next commit has something to write.
    pub fn has_changed(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn begin_snapshot(&mut self) {
        self.changes.begin_snapshot(self.all.keys().next().copied());
    }

    /// Adds about `bytes` more of the snapshot to the next commit, and returns true once all of it has been added.
    pub fn continue_snapshot(&mut self, bytes: usize) -> bool {
        let to_item = |(key, manifest): (&ManifestKey, &Manifest)| SnapshotItem {
            key: *key,
            whole: Manifest::ALL,
            bytes: ENTRY_BYTES * (1 + manifest.segments.len()),
        };
        self.changes.continue_snapshot(bytes, |from| self.all.range(from..).map(to_item))
    }

    /// Takes all the changes since the last commit, as one entry for each manifest.
    pub fn take_entries(&mut self) -> Vec<ManifestEntry> {
        let to_entry = |(key, offsets): (ManifestKey, _)| ManifestEntry {
            table: key.table.0,
            partition: key.partition,
            delta: self.all.get(&key).map(|manifest| manifest.delta(offsets)),
        };
        self.changes.take().into_iter().map(to_entry).collect()
    }

    /// Replays an entry from the journal. The entry is stored already, so nothing is marked for the next commit.
    pub fn apply(&mut self, ManifestEntry { table, partition, delta }: ManifestEntry) {
        let key = ManifestKey { table: TableId(table), partition };
        if let Some(delta) = delta {
            self.all.entry(key).or_default().apply(delta);
        } else {
            self.all.remove(&key);
        }
    }
}
