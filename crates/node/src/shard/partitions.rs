//! Keeps the cursors and the committed start of each of a shard's partitions. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;

use weirgate_dispatch::Millis;
use weirgate_ids::Offset;
use weirgate_log::StreamId;

use super::changes::{Changes, SnapshotItem};
use super::stored::{CursorEntry, PartitionEntry};
use crate::meter::Meter;
use crate::partition_key::PartitionKey;

/// A cursor takes about this much in a commit, beyond its id.
const CURSOR_ENTRY_BYTES: usize = 12;
/// A partition takes about this much in a commit, beyond its cursors.
const PARTITION_ENTRY_BYTES: usize = 24;

/// A cursor is a position in one partition that a client has named and set.
///
/// It goes between nodes as JSON, so its fields keep their names.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Cursor {
    pub offset: Offset,
    /// The cursor is deleted if it is not set or renewed for this long. With 0, it lives for ever.
    pub ttl: Millis,
    /// The cursor is deleted at this time, unless `ttl` is 0.
    pub expires: Millis,
    /// A cursor that was made for a whole stream is extended to each partition that is added later. In partition 0,
    /// this says in how many partitions such a cursor has been made so far. In every other case it is 0.
    pub covers: u32,
    /// If the log was found to have gone back behind the cursor, this is where the log then ended.
    pub went_back_to: Option<Offset>,
    /// The meter measures how fast the cursor moves. It is the only field that is not stored in the journal.
    pub meter: Option<Box<Meter>>,
}

impl Cursor {
    /// Returns true if the two cursors differ in nothing that the journal stores.
    fn has_same_stored_form(&self, other: &Self) -> bool {
        self.offset == other.offset
            && self.ttl == other.ttl
            && self.expires == other.expires
            && self.covers == other.covers
            && self.went_back_to == other.went_back_to
    }
}

/// This is a cursor that was deleted because its time was up.
pub struct ExpiredCursor {
    pub partition: PartitionKey,
    pub id: Arc<str>,
    pub offset: Offset,
}

#[derive(Default)]
struct PartitionState {
    /// No consumer may be put before this offset. A truncation commits it first, and then trims the log to it.
    start: Offset,
    cursors: BTreeMap<Arc<str>, Cursor>,
    /// This index has each of `cursors`, so that the earliest and the furthest are quick to find.
    by_offset: BTreeSet<CursorByOffset>,
}

/// This names a cursor within its partition, and sorts by the cursor's offset.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CursorByOffset {
    offset: Offset,
    id: Arc<str>,
}

/// This names a cursor within its shard, and sorts by the time at which the cursor expires.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CursorByExpiry {
    expires: Millis,
    partition: PartitionKey,
    id: Arc<str>,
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

/// These are the starts and the cursors of all of a shard's partitions, with what the next commit must write of them.
#[derive(Default)]
pub struct Partitions {
    /// A partition that starts at 0 and has no cursors need not be here.
    all: BTreeMap<PartitionKey, PartitionState>,
    /// This index has each cursor that has a time to live.
    by_expiry: BTreeSet<CursorByExpiry>,
    cursor_count: usize,
    stored_bytes: usize,
    changes: Changes<ChangeKey>,
}

/// Returns the range of all ids that sort after `id`, or of all ids if `id` is `None`.
fn ids_after(id: Option<&str>) -> (Bound<&str>, Bound<&str>) {
    (id.map_or(Unbounded, Excluded), Unbounded)
}

/// Lists the partitions' starts and cursors in order, beginning at `from`.
fn snapshot_items(
    all: &BTreeMap<PartitionKey, PartitionState>,
    from: ChangeKey,
) -> impl Iterator<Item = SnapshotItem<ChangeKey>> {
    all.range(from.partition..).flat_map(move |(&partition, state)| {
        // If the snapshot resumes among a partition's cursors, it has written that partition's start already.
        let first_cursor = if partition == from.partition { from.cursor.clone() } else { None };
        let start = SnapshotItem { key: ChangeKey::start_of(partition), whole: (), bytes: PARTITION_ENTRY_BYTES };
        let start = first_cursor.is_none().then_some(start);
        let cursors = state.cursors.range(first_cursor.unwrap_or_default()..).map(move |(id, _)| SnapshotItem {
            key: ChangeKey { partition, cursor: Some(id.clone()) },
            whole: (),
            bytes: CURSOR_ENTRY_BYTES + id.len(),
        });
        start.into_iter().chain(cursors)
    })
}

/// Returns the stored form of a cursor. If `cursor` is `None`, it returns the entry that deletes the cursor.
fn cursor_entry(id: &str, cursor: Option<&Cursor>) -> CursorEntry {
    let Some(&Cursor { offset, ttl, expires, covers, went_back_to, .. }) = cursor else {
        return CursorEntry { id: id.into(), ..CursorEntry::default() };
    };
    CursorEntry { id: id.into(), offset: Some(offset), ttl, expires, covers, went_back_to }
}

impl Partitions {
    /// Returns the offset before which no consumer may be put. It is 0 until a truncation moves it.
    pub fn start(&self, key: PartitionKey) -> Offset {
        self.all.get(&key).map_or(0, |state| state.start)
    }

    pub fn set_start(&mut self, key: PartitionKey, start: Offset) {
        if start != self.start(key) {
            self.all.entry(key).or_default().start = start;
            self.changes.mark(ChangeKey::start_of(key));
        }
    }

    /// Lists the partitions whose start a truncation has moved.
    pub fn truncated(&self) -> impl Iterator<Item = PartitionKey> {
        self.all.iter().filter(|(_, state)| state.start > 0).map(|(key, _)| *key)
    }

    pub fn cursor(&self, key: PartitionKey, id: &str) -> Option<&Cursor> {
        self.all.get(&key)?.cursors.get(id)
    }

    /// Returns the cursor that is furthest back in a partition, with its id.
    pub fn earliest(&self, key: PartitionKey) -> Option<(&str, &Cursor)> {
        let id: &str = &self.all.get(&key)?.by_offset.first()?.id;
        Some((id, self.cursor(key, id)?))
    }

    /// Lists each partition that has cursors, with the offset of the cursor that is furthest ahead.
    pub fn furthest(&self) -> impl Iterator<Item = (PartitionKey, Offset)> {
        self.all.iter().filter_map(|(key, state)| Some((*key, state.by_offset.last()?.offset)))
    }

    /// Stops each cursor that is past `end`, which the log has gone back to. Only a seek moves such a cursor again.
    pub fn stop_beyond(&mut self, key: PartitionKey, end: Offset) {
        let Some(state) = self.all.get(&key) else { return };
        let first_beyond = CursorByOffset { offset: end + 1, id: "".into() };
        let ids: Vec<_> = state.by_offset.range(first_beyond..).map(|beyond| beyond.id.clone()).collect();
        for id in ids {
            let Some(mut cursor) = self.cursor(key, &id).cloned() else { continue };
            cursor.went_back_to = cursor.went_back_to.or(Some(end));
            self.put(key, &id, Some(cursor));
        }
    }

    /// Lists this shard's cursors of one stream in order, each as its partition, its id and the cursor itself.
    ///
    /// The list begins in the partition `first`, where it leaves out the ids up to and including `last_id`.
    pub fn cursors<'a>(
        &'a self,
        first: PartitionKey,
        last_id: Option<&'a str>,
    ) -> impl Iterator<Item = (u32, &'a str, &'a Cursor)> {
        self.all.range(first..=PartitionKey::new(first.stream_id, u32::MAX)).flat_map(move |(key, state)| {
            let last_left_out = if *key == first { last_id } else { None };
            let rest = state.cursors.range::<str, _>(ids_after(last_left_out));
            rest.map(|(id, cursor)| (key.index, &**id, cursor))
        })
    }

    pub fn cursor_count(&self) -> usize {
        self.cursor_count
    }

    /// Estimates how many bytes all the cursors would take in a snapshot.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes as u64
    }

    /// Makes or changes a cursor, or deletes it if `cursor` is `None`. Returns true if the cursor existed before.
    ///
    /// The next commit writes the cursor only if its stored form has changed.
    pub fn put(&mut self, key: PartitionKey, id: &str, cursor: Option<Cursor>) -> bool {
        let old = self.cursor(key, id);
        let existed = old.is_some();
        let has_changed = match (old, &cursor) {
            (Some(old), Some(new)) => !old.has_same_stored_form(new),
            (Some(_), None) | (None, Some(_)) => true,
            (None, None) => false,
        };
        let id = self.replace(key, id, cursor);
        if has_changed {
            self.changes.mark(ChangeKey { partition: key, cursor: Some(id) });
        }
        existed
    }

    /// Sets or deletes a cursor in memory, with its indexes and the totals, and marks nothing for the next commit.
    ///
    /// Returns the id as the `Arc` that the indexes share, so that the caller need not allocate another.
    fn replace(&mut self, key: PartitionKey, id: &str, cursor: Option<Cursor>) -> Arc<str> {
        let state = self.all.entry(key).or_default();
        let old = state.cursors.remove_entry(id);
        let id: Arc<str> = match &old {
            Some((shared_id, _)) => shared_id.clone(),
            None => id.into(),
        };
        if let Some((_, old)) = old {
            state.by_offset.remove(&CursorByOffset { offset: old.offset, id: id.clone() });
            self.by_expiry.remove(&CursorByExpiry { expires: old.expires, partition: key, id: id.clone() });
            self.cursor_count -= 1;
            self.stored_bytes -= CURSOR_ENTRY_BYTES + id.len();
        }
        if let Some(cursor) = cursor {
            state.by_offset.insert(CursorByOffset { offset: cursor.offset, id: id.clone() });
            if cursor.ttl > 0 {
                self.by_expiry.insert(CursorByExpiry { expires: cursor.expires, partition: key, id: id.clone() });
            }
            self.cursor_count += 1;
            self.stored_bytes += CURSOR_ENTRY_BYTES + id.len();
            state.cursors.insert(id.clone(), cursor);
        } else if state.start == 0 && state.cursors.is_empty() {
            self.all.remove(&key);
        }
        id
    }

    /// Returns the time at which the next cursor expires, or `None` if no cursor has a time to live.
    pub fn next_expiry(&self) -> Option<Millis> {
        self.by_expiry.first().map(|next| next.expires)
    }

    /// Deletes the cursors whose time is up, and returns each with its last offset.
    pub fn expire(&mut self, now: Millis) -> Vec<ExpiredCursor> {
        let mut expired = Vec::new();
        while let Some(due) = self.by_expiry.first().filter(|next| next.expires <= now).cloned() {
            let CursorByExpiry { partition, id, .. } = due;
            let offset = self.cursor(partition, &id).map_or(0, |cursor| cursor.offset);
            self.put(partition, &id, None);
            expired.push(ExpiredCursor { partition, id, offset });
        }
        expired
    }

    /// Deletes the starts and the cursors of every stream for which `is_gone` returns true.
    pub fn forget_streams(&mut self, is_gone: impl Fn(StreamId) -> bool) {
        let gone: Vec<_> = self.all.keys().copied().filter(|key| is_gone(key.stream_id)).collect();
        for key in gone {
            self.forget_partition(key);
            // The commit then has an entry with no start, which stands for the deletion of the cursors too.
            self.changes.mark(ChangeKey::start_of(key));
        }
    }

    /// Drops a partition's start and cursors from memory, and marks nothing for the next commit.
    fn forget_partition(&mut self, key: PartitionKey) {
        while let Some(id) = self.all.get(&key).and_then(|state| state.cursors.keys().next().cloned()) {
            self.replace(key, &id, None);
        }
        self.all.remove(&key);
    }

    /// Returns true if the next commit has something to write.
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

    /// Adds about `bytes` more of the snapshot to the next commit, and returns true once all of it has been added.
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

    /// Replays an entry from the journal. The entry is stored already, so nothing is marked for the next commit.
    pub fn apply(&mut self, key: PartitionKey, entry: PartitionEntry) {
        let Some(start) = entry.start else {
            self.forget_partition(key);
            return;
        };
        self.all.entry(key).or_default().start = start;
        for CursorEntry { id, offset, ttl, expires, covers, went_back_to } in entry.cursors {
            let cursor = offset.map(|offset| Cursor { offset, ttl, expires, covers, went_back_to, meter: None });
            self.replace(key, &id, cursor);
        }
    }
}

#[test]
fn replay_from_any_finished_snapshot_gives_the_same_state() {
    let state = |partitions: &Partitions| {
        let state_of = |key: PartitionKey| {
            let cursors =
                partitions.cursors(key, None).map(|(index, id, at)| (index, id.to_owned(), at.offset, at.expires));
            (partitions.start(key), cursors.collect::<Vec<_>>(), partitions.earliest(key).map(|(id, _)| id.to_owned()))
        };
        (
            [0, 1].map(|stream| [0, 1].map(|index| state_of(PartitionKey::new(StreamId(stream), index)))),
            partitions.next_expiry(),
            partitions.stored_bytes,
        )
    };
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut live = Partitions::default();
        let mut journal = Vec::new();
        // Both of these are indexes into `journal`, which has one item for each commit.
        let mut open_snapshot_from = None;
        let mut finished_snapshot_from = 0;
        for now in 0..300 {
            let key = PartitionKey::new(StreamId(random.u128(..2)), random.u32(..2));
            let id = random.u8(..12).to_string();
            let cursor =
                Cursor { offset: random.u64(..99), ttl: random.u64(..2), expires: now + 40, ..Cursor::default() };
            match random.u8(..40) {
                0..22 => {
                    live.put(key, &id, Some(cursor));
                }
                22..28 => {
                    live.put(key, &id, None);
                }
                28 => live.set_start(key, now),
                29 if random.u8(..4) == 0 => {
                    live.forget_streams(|stream| stream == key.stream_id);
                    journal.push(live.take_entries());
                }
                30 if open_snapshot_from.is_none() => {
                    open_snapshot_from = Some(journal.len());
                    live.begin_snapshot();
                }
                _ => {
                    live.expire(now);
                    let is_finished = live.continue_snapshot(70);
                    if is_finished && let Some(from) = open_snapshot_from.take() {
                        finished_snapshot_from = from;
                    }
                    journal.push(live.take_entries());
                }
            }
        }
        journal.push(live.take_entries());

        let mut replayed = Partitions::default();
        for entry in journal.drain(finished_snapshot_from..).flatten() {
            let stream_id = crate::catalog::decode_stream_id(&entry.stream_id).unwrap();
            replayed.apply(PartitionKey::new(stream_id, entry.partition), entry);
        }
        assert_eq!(state(&replayed), state(&live), "seed {seed}");
    }
}
