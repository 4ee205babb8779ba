//! What a shard keeps of each partition apart from its groups: its committed start, and its cursors. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;

use weirgate_dispatch::Millis;
use weirgate_log::StreamId;

use super::changes::{Changes, SnapshotItem};
use super::stored::{CursorEntry, PartitionEntry};
use crate::meter::Meter;
use crate::partition_key::PartitionKey;

/// About what a cursor takes in a commit, beyond its id.
const ENTRY_BYTES: usize = 12;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Cursor {
    pub offset: u64,
    /// 0 if it lives for ever.
    pub ttl: Millis,
    pub expires: Millis,
    /// In partition 0, for a cursor of the whole stream: in how many partitions it has been made. Else 0.
    pub covers: u32,
    /// Where the log ended when it was found to have gone back behind the cursor.
    pub went_back_to: Option<u64>,
    /// Not stored.
    pub meter: Option<Box<Meter>>,
}

/// This is a cursor that was deleted because its time was up.
pub struct ExpiredCursor {
    pub partition: PartitionKey,
    pub id: Arc<str>,
    pub offset: u64,
}

#[derive(Default)]
struct PartitionState {
    /// No consumer may be put before this. The log's own start follows it.
    start: u64,
    cursors: BTreeMap<Arc<str>, Cursor>,
    by_offset: BTreeSet<(u64, Arc<str>)>,
}

/// This names one thing that a commit can write. A partition's start sorts before its cursors.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ChangeKey {
    partition: PartitionKey,
    /// This is `None` for the partition's start.
    cursor: Option<Arc<str>>,
}

impl ChangeKey {
    fn start_of(partition: PartitionKey) -> Self {
        Self { partition, cursor: None }
    }
}

#[derive(Default)]
pub struct Partitions {
    all: BTreeMap<PartitionKey, PartitionState>,
    expiries: BTreeSet<(Millis, PartitionKey, Arc<str>)>,
    cursor_count: usize,
    stored_bytes: usize,
    changes: Changes<ChangeKey>,
}

fn after(id: Option<&str>) -> (Bound<&str>, Bound<&str>) {
    (id.map_or(Unbounded, Excluded), Unbounded)
}

/// Lists the partitions' starts and cursors in order, beginning at `from`.
fn snapshot_items(
    all: &BTreeMap<PartitionKey, PartitionState>,
    from: ChangeKey,
) -> impl Iterator<Item = SnapshotItem<ChangeKey>> {
    all.range(from.partition..).flat_map(move |(&partition, state)| {
        let first_cursor = if partition == from.partition { from.cursor.clone() } else { None };
        let start = SnapshotItem { key: ChangeKey::start_of(partition), whole: (), bytes: 2 * ENTRY_BYTES };
        let start = first_cursor.is_none().then_some(start);
        let cursors = state.cursors.range(first_cursor.unwrap_or_default()..).map(move |(id, _)| SnapshotItem {
            key: ChangeKey { partition, cursor: Some(id.clone()) },
            whole: (),
            bytes: ENTRY_BYTES + id.len(),
        });
        start.into_iter().chain(cursors)
    })
}

/// Returns the stored form of a cursor, or with `None` that of its deletion.
fn cursor_entry(id: &str, cursor: Option<&Cursor>) -> CursorEntry {
    let Some(&Cursor { offset, ttl, expires, covers, went_back_to, .. }) = cursor else {
        return CursorEntry { id: id.into(), ..CursorEntry::default() };
    };
    CursorEntry { id: id.into(), offset: Some(offset), ttl, expires, covers, went_back_to }
}

impl Partitions {
    pub fn start(&self, key: PartitionKey) -> u64 {
        self.all.get(&key).map_or(0, |state| state.start)
    }

    pub fn set_start(&mut self, key: PartitionKey, start: u64) {
        if start != self.start(key) {
            self.all.entry(key).or_default().start = start;
            self.changes.mark(ChangeKey::start_of(key));
        }
    }

    pub fn truncated(&self) -> impl Iterator<Item = PartitionKey> {
        self.all.iter().filter(|(_, state)| state.start > 0).map(|(key, _)| *key)
    }

    pub fn cursor(&self, key: PartitionKey, id: &str) -> Option<&Cursor> {
        self.all.get(&key)?.cursors.get(id)
    }

    pub fn earliest(&self, key: PartitionKey) -> Option<(&str, &Cursor)> {
        let (_, id) = self.all.get(&key)?.by_offset.first()?;
        Some((id, self.cursor(key, id)?))
    }

    /// The greatest offset of each partition's cursors.
    pub fn furthest(&self) -> impl Iterator<Item = (PartitionKey, u64)> {
        self.all.iter().filter_map(|(key, state)| Some((*key, state.by_offset.last()?.0)))
    }

    pub fn stop_beyond(&mut self, key: PartitionKey, end: u64) {
        let beyond = self.all.get(&key).into_iter().flat_map(|state| state.by_offset.range((end + 1, "".into())..));
        for id in Vec::from_iter(beyond.map(|(_, id)| id.clone())) {
            let stop = |cursor: &Cursor| Cursor { went_back_to: cursor.went_back_to.or(Some(end)), ..cursor.clone() };
            self.put(key, &id, self.cursor(key, &id).map(stop));
        }
    }

    /// A stream's cursors by partition and id, from `first` on and, in that one, after `last_id`.
    pub fn cursors<'a>(
        &'a self,
        first: PartitionKey,
        last_id: Option<&'a str>,
    ) -> impl Iterator<Item = (u32, &'a str, &'a Cursor)> {
        self.all.range(first..=PartitionKey::new(first.stream_id, u32::MAX)).flat_map(move |(key, state)| {
            let rest = state.cursors.range::<str, _>(after(last_id.filter(|_| *key == first)));
            rest.map(|(id, cursor)| (key.index, &**id, cursor))
        })
    }

    pub fn cursor_count(&self) -> usize {
        self.cursor_count
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes as u64
    }

    /// Makes, changes or, with `None`, deletes a cursor. True if there was one.
    pub fn put(&mut self, key: PartitionKey, id: &str, cursor: Option<Cursor>) -> bool {
        let stored = |cursor: &Cursor| (cursor.offset, cursor.ttl, cursor.expires, cursor.covers, cursor.went_back_to);
        let (before, now) = (self.cursor(key, id).map(stored), cursor.as_ref().map(stored));
        let id = self.replace(key, id, cursor);
        if before != now {
            self.changes.mark(ChangeKey { partition: key, cursor: Some(id) });
        }
        before.is_some()
    }

    fn replace(&mut self, key: PartitionKey, id: &str, cursor: Option<Cursor>) -> Arc<str> {
        let state = self.all.entry(key).or_default();
        let old = state.cursors.remove_entry(id);
        let id = old.as_ref().map_or_else(|| id.into(), |(id, _)| id.clone());
        if let Some((_, old)) = old {
            state.by_offset.remove(&(old.offset, id.clone()));
            self.expiries.remove(&(old.expires, key, id.clone()));
            self.cursor_count -= 1;
            self.stored_bytes -= ENTRY_BYTES + id.len();
        }
        if let Some(cursor) = cursor {
            state.by_offset.insert((cursor.offset, id.clone()));
            self.expiries.extend((cursor.ttl > 0).then(|| (cursor.expires, key, id.clone())));
            self.cursor_count += 1;
            self.stored_bytes += ENTRY_BYTES + id.len();
            state.cursors.insert(id.clone(), cursor);
        } else if state.start == 0 && state.cursors.is_empty() {
            self.all.remove(&key);
        }
        id
    }

    pub fn next_expiry(&self) -> Option<Millis> {
        self.expiries.first().map(|(time, ..)| *time)
    }

    /// Deletes the cursors whose time is up, and gives each with its last offset.
    pub fn expire(&mut self, now: Millis) -> Vec<ExpiredCursor> {
        let mut expired = Vec::new();
        while let Some((_, key, id)) = self.expiries.first().filter(|(time, ..)| *time <= now).cloned() {
            let offset = self.cursor(key, &id).map_or(0, |cursor| cursor.offset);
            self.put(key, &id, None);
            expired.push(ExpiredCursor { partition: key, id, offset });
        }
        expired
    }

    pub fn forget_streams(&mut self, is_gone: impl Fn(StreamId) -> bool) {
        for key in self.all.keys().copied().filter(|key| is_gone(key.stream_id)).collect::<Vec<_>>() {
            self.forget(key);
            self.changes.mark(ChangeKey::start_of(key));
        }
    }

    fn forget(&mut self, key: PartitionKey) {
        while let Some(id) = self.all.get(&key).and_then(|state| state.cursors.keys().next().cloned()) {
            self.replace(key, &id, None);
        }
        self.all.remove(&key);
    }

    pub fn has_changed(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Returns the partitions that the next commit changes.
    pub fn changed(&self) -> Vec<PartitionKey> {
        let mut partitions = Vec::from_iter(self.changes.keys().map(|key| key.partition));
        partitions.dedup();
        partitions
    }

    pub fn begin_snapshot(&mut self) {
        self.changes.begin_snapshot(self.all.keys().next().copied().map(ChangeKey::start_of));
    }

    /// Adds about `bytes` more of the state to the next commit, and returns true once all has been added.
    pub fn continue_snapshot(&mut self, bytes: usize) -> bool {
        self.changes.continue_snapshot(bytes, |from| snapshot_items(&self.all, from))
    }

    /// Takes all the changes since the last commit, as one entry for each partition.
    pub fn take_entries(&mut self) -> Vec<PartitionEntry> {
        let mut entries = BTreeMap::new();
        for ChangeKey { partition, cursor } in self.changes.take().into_keys() {
            let state = self.all.get(&partition);
            let entry = entries.entry(partition).or_insert_with(|| PartitionEntry {
                stream_id: partition.stream_id.0.to_be_bytes().into(),
                partition: partition.index,
                start: state.map(|state| state.start),
                cursors: Vec::new(),
            });
            // An entry with no start deletes all of its partition's cursors, so it need not list them.
            if let (Some(state), Some(id)) = (state, cursor) {
                entry.cursors.push(cursor_entry(&id, state.cursors.get(&id)));
            }
        }
        entries.into_values().collect()
    }

    pub fn apply(&mut self, key: PartitionKey, entry: PartitionEntry) {
        let Some(start) = entry.start else { return self.forget(key) };
        self.all.entry(key).or_default().start = start;
        for CursorEntry { id, offset, ttl, expires, covers, went_back_to } in entry.cursors {
            self.replace(
                key,
                &id,
                offset.map(|offset| Cursor { offset, ttl, expires, covers, went_back_to, meter: None }),
            );
        }
    }
}

#[test]
fn replay_from_any_finished_snapshot_gives_the_same_state() {
    let state = |partitions: &Partitions| {
        let of = |key: PartitionKey| {
            let cursors =
                partitions.cursors(key, None).map(|(index, id, at)| (index, id.to_owned(), at.offset, at.expires));
            (partitions.start(key), cursors.collect::<Vec<_>>(), partitions.earliest(key).map(|(id, _)| id.to_owned()))
        };
        (
            [0, 1].map(|stream| [0, 1].map(|index| of(PartitionKey::new(StreamId(stream), index)))),
            partitions.next_expiry(),
            partitions.stored_bytes,
        )
    };
    for seed in 0..200 {
        let (mut random, mut live, mut journal) = (fastrand::Rng::with_seed(seed), Partitions::default(), Vec::new());
        let (mut snapshot_from, mut trimmed) = (None, 0);
        for now in 0..300 {
            let (key, id) =
                (PartitionKey::new(StreamId(random.u128(..2)), random.u32(..2)), random.u8(..12).to_string());
            let cursor =
                Cursor { offset: random.u64(..99), ttl: random.u64(..2), expires: now + 40, ..Cursor::default() };
            match random.u8(..40) {
                0..22 => _ = live.put(key, &id, Some(cursor)),
                22..28 => _ = live.put(key, &id, None),
                28 => live.set_start(key, now),
                29 if random.u8(..4) == 0 => {
                    live.forget_streams(|stream| stream == key.stream_id);
                    journal.push(live.take_entries());
                }
                30 if snapshot_from.is_none() => {
                    snapshot_from = Some(journal.len());
                    live.begin_snapshot();
                }
                _ => {
                    live.expire(now);
                    let is_whole = live.continue_snapshot(70);
                    trimmed = snapshot_from.take_if(|_| is_whole).unwrap_or(trimmed);
                    journal.push(live.take_entries());
                }
            }
        }
        journal.push(live.take_entries());
        let mut replayed = Partitions::default();
        for entry in journal.drain(trimmed..).flatten() {
            replayed
                .apply(PartitionKey::new(crate::catalog::stream_id(&entry.stream_id).unwrap(), entry.partition), entry);
        }
        assert_eq!(state(&replayed), state(&live), "seed {seed}");
    }
}
