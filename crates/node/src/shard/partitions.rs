//! What a shard keeps of each partition apart from its groups: its committed start, and its cursors. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use weirgate_dispatch::Millis;
use weirgate_log::StreamId;

use super::meter::Meter;
use super::stored::{CursorEntry, PartitionEntry};

pub type Place = (StreamId, u32);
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

#[derive(Default)]
struct Kept {
    /// No consumer may be put before this. The log's own start follows it.
    start: u64,
    cursors: BTreeMap<Arc<str>, Cursor>,
    by_offset: BTreeSet<(u64, Arc<str>)>,
}

#[derive(Default)]
pub struct Partitions {
    all: BTreeMap<Place, Kept>,
    expiries: BTreeSet<(Millis, Place, Arc<str>)>,
    cursor_count: usize,
    stored_bytes: usize,
    /// What the next commit must state.
    changed: BTreeMap<Place, BTreeSet<Arc<str>>>,
    /// In a snapshot, the next place to restate, and the last cursor that was restated there.
    restating: Option<(Place, Option<Arc<str>>)>,
}

fn after(id: Option<&str>) -> (Bound<&str>, Bound<&str>) {
    (id.map_or(Unbounded, Excluded), Unbounded)
}

impl Partitions {
    pub fn start(&self, place: Place) -> u64 {
        self.all.get(&place).map_or(0, |kept| kept.start)
    }

    pub fn set_start(&mut self, place: Place, start: u64) {
        if start != self.start(place) {
            self.all.entry(place).or_default().start = start;
            self.changed.entry(place).or_default();
        }
    }

    pub fn truncated(&self) -> impl Iterator<Item = Place> {
        self.all.iter().filter(|(_, kept)| kept.start > 0).map(|(place, _)| *place)
    }

    pub fn cursor(&self, place: Place, id: &str) -> Option<&Cursor> {
        self.all.get(&place)?.cursors.get(id)
    }

    pub fn earliest(&self, place: Place) -> Option<(&str, &Cursor)> {
        let (_, id) = self.all.get(&place)?.by_offset.first()?;
        Some((id, self.cursor(place, id)?))
    }

    /// The greatest offset of each partition's cursors.
    pub fn furthest(&self) -> impl Iterator<Item = (Place, u64)> {
        self.all.iter().filter_map(|(place, kept)| Some((*place, kept.by_offset.last()?.0)))
    }

    pub fn stop_beyond(&mut self, place: Place, end: u64) {
        let beyond = self.all.get(&place).into_iter().flat_map(|kept| kept.by_offset.range((end + 1, "".into())..));
        for id in Vec::from_iter(beyond.map(|(_, id)| id.clone())) {
            let stop = |cursor: &Cursor| Cursor { went_back_to: cursor.went_back_to.or(Some(end)), ..cursor.clone() };
            self.put(place, &id, self.cursor(place, &id).map(stop));
        }
    }

    /// A stream's cursors by partition and id, from `first` on and, in that one, after `last_id`.
    pub fn cursors<'a>(
        &'a self,
        first: Place,
        last_id: Option<&'a str>,
    ) -> impl Iterator<Item = (u32, &'a str, &'a Cursor)> {
        self.all.range(first..=(first.0, u32::MAX)).flat_map(move |(place, kept)| {
            let rest = kept.cursors.range::<str, _>(after(last_id.filter(|_| *place == first)));
            rest.map(|(id, cursor)| (place.1, &**id, cursor))
        })
    }

    pub fn cursor_count(&self) -> usize {
        self.cursor_count
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes as u64
    }

    /// Makes, changes or, with `None`, deletes a cursor. True if there was one.
    pub fn put(&mut self, place: Place, id: &str, cursor: Option<Cursor>) -> bool {
        let stored = |cursor: &Cursor| (cursor.offset, cursor.ttl, cursor.expires, cursor.covers, cursor.went_back_to);
        let (before, now) = (self.cursor(place, id).map(stored), cursor.as_ref().map(stored));
        let id = self.replace(place, id, cursor);
        if before != now {
            self.changed.entry(place).or_default().insert(id);
        }
        before.is_some()
    }

    fn replace(&mut self, place: Place, id: &str, cursor: Option<Cursor>) -> Arc<str> {
        let kept = self.all.entry(place).or_default();
        let old = kept.cursors.remove_entry(id);
        let id = old.as_ref().map_or_else(|| id.into(), |(id, _)| id.clone());
        if let Some((_, old)) = old {
            kept.by_offset.remove(&(old.offset, id.clone()));
            self.expiries.remove(&(old.expires, place, id.clone()));
            self.cursor_count -= 1;
            self.stored_bytes -= ENTRY_BYTES + id.len();
        }
        if let Some(cursor) = cursor {
            kept.by_offset.insert((cursor.offset, id.clone()));
            self.expiries.extend((cursor.ttl > 0).then(|| (cursor.expires, place, id.clone())));
            self.cursor_count += 1;
            self.stored_bytes += ENTRY_BYTES + id.len();
            kept.cursors.insert(id.clone(), cursor);
        } else if kept.start == 0 && kept.cursors.is_empty() {
            self.all.remove(&place);
        }
        id
    }

    pub fn next_expiry(&self) -> Option<Millis> {
        self.expiries.first().map(|(time, ..)| *time)
    }

    /// Deletes the cursors whose time is up, and gives each with its last offset.
    pub fn expire(&mut self, now: Millis) -> Vec<(Place, Arc<str>, u64)> {
        let mut expired = Vec::new();
        while let Some((_, place, id)) = self.expiries.first().filter(|(time, ..)| *time <= now).cloned() {
            let offset = self.cursor(place, &id).map_or(0, |cursor| cursor.offset);
            self.put(place, &id, None);
            expired.push((place, id, offset));
        }
        expired
    }

    pub fn forget_streams(&mut self, is_gone: impl Fn(StreamId) -> bool) {
        for place in self.all.keys().copied().filter(|place| is_gone(place.0)).collect::<Vec<_>>() {
            self.forget(place);
            self.changed.insert(place, BTreeSet::new());
        }
    }

    fn forget(&mut self, place: Place) {
        while let Some(id) = self.all.get(&place).and_then(|kept| kept.cursors.keys().next().cloned()) {
            self.replace(place, &id, None);
        }
        self.all.remove(&place);
    }

    pub fn changed(&self) -> impl Iterator<Item = Place> {
        self.changed.keys().copied()
    }

    pub fn begin_restating(&mut self) {
        self.restating = Some(((StreamId(0), 0), None));
    }

    /// Adds about `bytes` more of the state to the next commit. True once all has been added.
    pub fn restate(&mut self, mut bytes: usize) -> bool {
        let Some((first, last_id)) = self.restating.take() else { return true };
        for (place, kept) in self.all.range((Included(first), Unbounded)) {
            let changed = self.changed.entry(*place).or_default();
            let mut last_id = last_id.clone().filter(|_| *place == first);
            let mut rest = kept.cursors.range::<str, _>(after(last_id.clone().as_deref())).map(|(id, _)| id);
            bytes = bytes.saturating_sub(2 * ENTRY_BYTES);
            while bytes > 0
                && let Some(id) = rest.next()
            {
                bytes = bytes.saturating_sub(ENTRY_BYTES + id.len());
                changed.insert(last_id.insert(id.clone()).clone());
            }
            if bytes == 0 {
                self.restating = Some((*place, last_id));
                return false;
            }
        }
        true
    }

    pub fn take_entries(&mut self) -> Vec<PartitionEntry> {
        let changed = std::mem::take(&mut self.changed);
        let entry = |(place, ids): (Place, BTreeSet<Arc<str>>)| {
            let kept = self.all.get(&place);
            let cursor = |id: Arc<str>| {
                let found = self.cursor(place, &id);
                let &Cursor { ttl, expires, covers, went_back_to, .. } = found.unwrap_or(&Cursor::default());
                CursorEntry {
                    id: id.to_string(),
                    offset: found.map(|cursor| cursor.offset),
                    ttl,
                    expires,
                    covers,
                    went_back_to,
                }
            };
            PartitionEntry {
                stream_id: place.0.0.to_be_bytes().into(),
                partition: place.1,
                start: kept.map(|kept| kept.start),
                cursors: ids.into_iter().filter(|_| kept.is_some()).map(cursor).collect(),
            }
        };
        changed.into_iter().map(entry).collect()
    }

    pub fn apply(&mut self, place: Place, entry: PartitionEntry) {
        let Some(start) = entry.start else { return self.forget(place) };
        self.all.entry(place).or_default().start = start;
        for CursorEntry { id, offset, ttl, expires, covers, went_back_to } in entry.cursors {
            self.replace(
                place,
                &id,
                offset.map(|offset| Cursor { offset, ttl, expires, covers, went_back_to, meter: None }),
            );
        }
    }
}

#[test]
fn replay_from_any_finished_snapshot_gives_the_same_state() {
    let state = |partitions: &Partitions| {
        let of = |place: Place| {
            let cursors =
                partitions.cursors(place, None).map(|(index, id, at)| (index, id.to_owned(), at.offset, at.expires));
            (
                partitions.start(place),
                cursors.collect::<Vec<_>>(),
                partitions.earliest(place).map(|(id, _)| id.to_owned()),
            )
        };
        (
            [0, 1].map(|stream| [0, 1].map(|index| of((StreamId(stream), index)))),
            partitions.next_expiry(),
            partitions.stored_bytes,
        )
    };
    for seed in 0..200 {
        let (mut random, mut live, mut journal) = (fastrand::Rng::with_seed(seed), Partitions::default(), Vec::new());
        let (mut snapshot_from, mut trimmed) = (None, 0);
        for now in 0..300 {
            let (place, id) = ((StreamId(random.u128(..2)), random.u32(..2)), random.u8(..12).to_string());
            let cursor =
                Cursor { offset: random.u64(..99), ttl: random.u64(..2), expires: now + 40, ..Cursor::default() };
            match random.u8(..40) {
                0..22 => _ = live.put(place, &id, Some(cursor)),
                22..28 => _ = live.put(place, &id, None),
                28 => live.set_start(place, now),
                29 if random.u8(..4) == 0 => {
                    live.forget_streams(|stream| stream == place.0);
                    journal.push(live.take_entries());
                }
                30 if snapshot_from.is_none() => {
                    snapshot_from = Some(journal.len());
                    live.begin_restating();
                }
                _ => {
                    live.expire(now);
                    let is_whole = live.restate(70);
                    trimmed = snapshot_from.take_if(|_| is_whole).unwrap_or(trimmed);
                    journal.push(live.take_entries());
                }
            }
        }
        journal.push(live.take_entries());
        let mut replayed = Partitions::default();
        for entry in journal.drain(trimmed..).flatten() {
            replayed.apply((crate::catalog::stream_id(&entry.stream_id).unwrap(), entry.partition), entry);
        }
        assert_eq!(state(&replayed), state(&live), "seed {seed}");
    }
}
