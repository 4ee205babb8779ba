//! Compares the replicas of an upsert table with a plain model, under random writes, deletes, cuts, merges, seeks and
//! crashes.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use weirgate_api::CopySource;
use weirgate_deadline::Deadline;
use weirgate_ids::{Offset, TableId};
use weirgate_log::Fetch;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_record::ChunkBuilder;

use super::TakeRules;
use super::{Limits, Rows};
use crate::{Location, Schema, Store, Upsert};
use weirgate_formats::columns::parse_columns;

const KEYS: u8 = 6;
const REPLICAS: usize = 3;
const MAX_PARTITIONS: usize = 3;
/// The index of the column `at`, in which each row has its own partition and offset.
const AT_COLUMN: usize = 2;

/// One record in the model's log.
#[derive(Clone, Copy)]
struct Write {
    key: u8,
    timestamp: i64,
    /// A write with no version is a delete.
    version: Option<i64>,
}

/// A key's latest write in one partition, according to the model.
struct ModelWinner {
    write: Write,
    offset: usize,
    /// The version by which the write is ranked. A delete has the version of the row that it deletes.
    version: i64,
}

/// Says what a replica does once it has uploaded a segment.
enum AfterUpload {
    Commit,
    Crash,
}

/// A log, a journal and a store, with the replicas that share them.
struct World {
    /// Each partition's records, by offset. `None` is a gap in the offsets, or a record that a seek skipped.
    log: Vec<Vec<Option<Write>>>,
    /// Each partition's committed manifest.
    journal: Vec<Manifest>,
    replicas: Vec<Rows>,
    /// How many segments the replicas have got in each way.
    sources: BTreeMap<CopySource, u32>,
    _folder: tempfile::TempDir,
}

/// Returns the JSON of a record's value, which is also the JSON that a lookup returns for its row.
fn row(partition: usize, offset: usize, key: u8, version: i64) -> String {
    format!(r#"{{"k":{key},"v":{version},"at":"{partition}:{offset}"}}"#)
}

/// Returns a random write or delete, or sometimes `None` for a gap. Timestamps and versions rise slowly with `step`,
/// so that ties and writes out of order are common.
fn random_write(random: &mut fastrand::Rng, step: i64) -> Option<Write> {
    let timestamp = step / 20 + random.i64(0..3);
    let is_delete = random.u8(..4) == 0;
    let version = if is_delete { None } else { Some(step / 20 + random.i64(0..3)) };
    let is_gap = random.u8(..10) == 0;
    if is_gap { None } else { Some(Write { key: random.u8(..KEYS), timestamp, version }) }
}

impl World {
    async fn new(upsert: Upsert) -> Self {
        let columns = parse_columns("k INT, v BIGINT, at TEXT").unwrap();
        let schema = Arc::new(Schema::new(columns, Some(upsert), Default::default()).unwrap());
        // The store is kept in memory if possible, because syncing a disk would take most of the test's time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let location = Location::folder(folder.path().join("store")).unwrap();
        let mut replicas = Vec::new();
        for _ in 0..REPLICAS {
            let store = Store::new(&location, String::new(), folder.path().join("copies"), true).unwrap();
            store.claim().await.unwrap();
            replicas.push(Rows::new(
                schema.clone(),
                Default::default(),
                store.folder("t", TableId(1)).await.unwrap(),
                Arc::default(),
            ));
        }
        let mut world =
            Self { log: Vec::new(), journal: Vec::new(), replicas, sources: BTreeMap::new(), _folder: folder };
        world.add_partition().await;
        world
    }

    async fn add_partition(&mut self) {
        self.log.push(Vec::new());
        self.journal.push(Manifest::default());
        for replica in 0..REPLICAS {
            self.replicas[replica].grow(self.log.len());
            assert!(self.follow(replica, self.log.len() - 1).await);
        }
    }

    /// Drops a replica's memory, and loads it again from the manifests.
    async fn restart(&mut self, replica: usize) {
        let old = &self.replicas[replica];
        self.replicas[replica] = Rows::new(old.schema.clone(), old.source.clone(), old.folder.clone(), Arc::default());
        self.replicas[replica].grow(self.log.len());
        for partition in 0..self.log.len() {
            assert!(self.follow(replica, partition).await);
        }
    }

    /// Has a replica read up to `max_offsets` more offsets, with segments of `segment_records` records.
    fn read(&self, replica: usize, partition: usize, max_offsets: usize, segment_records: u64) {
        let rows = &self.replicas[replica];
        let from = rows.position(partition as u32).unwrap() as usize;
        let next = self.log[partition].len().min(from + max_offsets);
        let mut chunks = Vec::new();
        for offset in from..next {
            let Some(write) = self.log[partition][offset] else { continue };
            let key = write.key.to_string();
            let value = write.version.map(|version| row(partition, offset, write.key, version));
            let mut chunk = ChunkBuilder::default();
            chunk.push(write.timestamp, Some(key.as_bytes()), value.as_ref().map(String::as_bytes), []);
            chunks.push(chunk.finish().unwrap().placed_at(offset as Offset));
        }
        let fetch = Fetch { chunks, next: next as Offset };
        let limits = Limits { records: segment_records, bytes: 1 << 20 };
        let threads = 1 + max_offsets % 3;
        let rules = TakeRules { limits, threads, stops_at_reject: false, passed_until: 0, may_wait: false };
        rows.take(partition as u32, &fetch, rules).unwrap();
    }

    /// Applies the committed manifest to a replica, as a node would. Returns false if the replica's rows contradict it.
    async fn follow(&mut self, replica: usize, partition: usize) -> bool {
        let rows = &self.replicas[replica];
        let index = partition as u32;
        let manifest = &self.journal[partition];
        let unsealed = rows.manifest(index).position..rows.position(index).unwrap_or(0);
        let mut arrivals = Vec::new();
        for segment in rows.missing_segments(index, manifest) {
            let has_read = unsealed.start <= segment.start && segment.end <= unsealed.end;
            let kept = if has_read {
                let draft = rows.draft(index, segment.start..segment.end, 0).unwrap();
                rows.arrive_as_drafted(&segment, draft, CopySource::Kept).unwrap()
            } else {
                None
            };
            let (source, arrival) = match kept {
                Some(arrival) => (CopySource::Kept, arrival),
                None => (CopySource::Downloaded, rows.arrive_from_store(segment).await.unwrap()),
            };
            *self.sources.entry(source).or_default() += 1;
            arrivals.push(arrival);
        }
        rows.follow(index, manifest.clone().into(), arrivals).unwrap()
    }

    fn commit(&mut self, partition: usize, change: Change) {
        let manifest = &mut self.journal[partition];
        manifest.change(manifest.version(), &change).unwrap();
    }

    /// Has a replica store a segment. It keeps another replica's cut if it has read that far, and makes its own if not.
    async fn seal(&mut self, replica: usize, partition: usize, after_upload: AfterUpload) {
        assert!(self.follow(replica, partition).await);
        let rows = &self.replicas[replica];
        let index = partition as u32;
        let manifest = &self.journal[partition];
        let reached_cut = manifest.cut.filter(|cut| Some(*cut) <= rows.position(index));
        let Some(end) = reached_cut.or(rows.proposed_end(index)) else { return };
        let draft = rows.draft(index, manifest.position..end, 0).unwrap();
        rows.upload(&draft).await.unwrap();
        self.commit(partition, Change::Cut { end, writer: None });
        match after_upload {
            AfterUpload::Commit => self.commit(partition, Change::Store(draft.segment)),
            AfterUpload::Crash => self.restart(replica).await,
        }
    }

    /// Has a replica merge some consecutive segments, of which the partition must have at least one. Returns the number
    /// of rows that the merge dropped.
    async fn merge_at_random(&mut self, replica: usize, partition: usize, random: &mut fastrand::Rng) -> u64 {
        let all_segments = self.journal[partition].segments.clone();
        let first = random.usize(..all_segments.len());
        let last = random.usize(first..all_segments.len());
        let segments = &all_segments[first..=last];
        if segments.iter().any(|segment| segment.is_skipped) || !self.follow(replica, partition).await {
            return 0;
        }
        let rows = &self.replicas[replica];
        let draft = rows.draft_merged(partition as u32, all_segments[first].start..all_segments[last].end).unwrap();
        rows.upload(&draft).await.unwrap();
        let dropped_rows = segments.iter().map(|segment| segment.rows).sum::<u64>() - draft.segment.rows;
        self.commit(partition, Change::Replace { segment: draft.segment, covered_until: draft.covered_until });
        dropped_rows
    }

    /// Has a replica seek to the start, or to an offset that no merge rules out. Every replica is then loaded again.
    async fn seek_at_random(&mut self, replica: usize, partition: usize, random: &mut fastrand::Rng) {
        let manifest = self.journal[partition].clone();
        let any_offset = random.u64(manifest.covered_until..=self.log[partition].len() as Offset);
        let to = if random.u8(..4) == 0 { 0 } else { any_offset };
        let last = if to > manifest.position {
            self.log[partition][manifest.position as usize..to as usize].fill(None);
            Some(Segment { start: manifest.position, end: to, is_skipped: true, ..Segment::default() })
        } else if let Some(cut) = manifest.segments.iter().find(|segment| segment.start < to && to < segment.end) {
            let rows = &self.replicas[replica];
            rows.check_files(&manifest, &(cut.start..to)).await.unwrap();
            let draft = rows.draft_start(partition as u32, &manifest, cut.start..to).unwrap();
            rows.upload(&draft).await.unwrap();
            Some(draft.segment)
        } else {
            None
        };
        self.commit(partition, Change::Seek { id: 0, to, last });
        for replica in 0..REPLICAS {
            self.restart(replica).await;
        }
    }

    /// Returns the model's winner of `key` in each partition that has one, among the offsets before `positions`.
    fn model_winners(&self, key: u8, positions: &[(u32, Offset)]) -> BTreeMap<usize, ModelWinner> {
        let has_versions = self.replicas[0].schema.version_column.is_some();
        let mut winners = BTreeMap::<usize, ModelWinner>::new();
        for (partition, log) in self.log.iter().enumerate() {
            let (_, position) = positions[partition];
            for (offset, write) in log.iter().enumerate().take(position as usize) {
                let Some(write) = write.filter(|write| write.key == key) else { continue };
                let best_version = winners.get(&partition).map_or(i64::MIN, |winner| winner.version);
                let version = if has_versions { write.version.unwrap_or(best_version) } else { 0 };
                if version >= best_version {
                    winners.insert(partition, ModelWinner { write, offset, version });
                }
            }
        }
        winners
    }

    /// Returns the row that the model shows for `key`, or an empty string if it shows none.
    fn expected_row(&self, key: u8, positions: &[(u32, Offset)]) -> String {
        let winners = self.model_winners(key, positions);
        let is_deleted = |timestamp: i64| {
            winners.values().any(|winner| winner.write.version.is_none() && winner.write.timestamp >= timestamp)
        };
        let remaining = winners.iter().filter(|(_, winner)| !is_deleted(winner.write.timestamp));
        match remaining.max_by_key(|(partition, winner)| (winner.version, winner.write.timestamp, **partition)) {
            Some((partition, winner)) => row(*partition, winner.offset, key, winner.write.version.unwrap()),
            None => String::new(),
        }
    }

    /// Checks that a replica's lookups, its snapshot and its count of rows all agree with the model.
    fn check(&self, rows: &Rows, seed: u64) {
        let partitions = Vec::from_iter(0..self.log.len() as u32);
        let keys = Vec::from_iter((0..KEYS).map(|key| key.to_string()));
        let (found, extent) = rows.lookup("t", &partitions, &keys).unwrap().unwrap();
        let mut expected = Vec::from_iter((0..KEYS).map(|key| self.expected_row(key, &extent.positions)));
        assert_eq!(found, expected, "seed {seed}");

        let mut scanned = Vec::new();
        for (batch, shown, _) in rows.snapshot(&partitions).unwrap().batches {
            for (row, at) in batch.column(AT_COLUMN).as_string_view().iter().enumerate() {
                if shown.as_ref().is_some_and(|shown| shown.value(row)) {
                    scanned.push(at.unwrap().to_owned());
                }
            }
        }
        expected.retain(|row| !row.is_empty());
        assert_eq!(scanned.len(), expected.len(), "seed {seed}");
        assert!(scanned.iter().all(|at| expected.iter().any(|row| row.contains(&format!("{at:?}")))), "seed {seed}");
        assert_eq!(rows.summary(&partitions).rows, expected.len() as u64, "seed {seed}");
    }
}

#[tokio::test]
async fn each_replica_of_an_upsert_table_agrees_with_its_model() {
    let _deadline = Deadline::start();
    let mut dropped_by_merges = 0;
    let mut sources = BTreeMap::new();
    for seed in 0..std::env::var("WEIRGATE_SEEDS").map_or(30, |seeds| seeds.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let upsert = Upsert {
            primary_key: if random.bool() { vec!["k".into()] } else { Vec::new() },
            version_column: random.bool().then(|| "v".into()),
            follows_changes: false,
        };
        let mut world = World { sources, ..World::new(upsert).await };
        for step in 0..300 {
            let replica = random.usize(..REPLICAS);
            let partition = random.usize(..world.log.len());
            match random.u8(..80) {
                0..14 => {
                    for _ in 0..random.u8(1..6) {
                        world.log[partition].push(random_write(&mut random, step));
                    }
                }
                14..48 => world.read(replica, partition, random.usize(1..20), random.u64(1..12)),
                48..52 => world.replicas[replica].close_before(partition as u32, Offset::MAX),
                52..64 => {
                    let after_upload = if random.u8(..8) == 0 { AfterUpload::Crash } else { AfterUpload::Commit };
                    world.seal(replica, partition, after_upload).await;
                }
                64..70 => assert!(world.follow(replica, partition).await, "seed {seed}"),
                70..76 if !world.journal[partition].segments.is_empty() => {
                    dropped_by_merges += world.merge_at_random(replica, partition, &mut random).await;
                }
                76 => world.restart(replica).await,
                77 if world.log.len() < MAX_PARTITIONS => world.add_partition().await,
                78 => world.seek_at_random(replica, partition, &mut random).await,
                _ => {}
            }
            world.check(&world.replicas[replica], seed);
        }
        sources = world.sources;
    }
    // The run proves little unless merges dropped rows, and segments were both kept and downloaded.
    assert!(dropped_by_merges > 100 && sources.len() == 2 && sources.values().all(|count| *count > 100), "{sources:?}");
}

#[tokio::test]
async fn rows_that_the_stored_ones_contradict_are_not_kept() {
    let _deadline = Deadline::start();
    let write = |key, version| Some(Write { key, timestamp: 0, version: Some(version) });
    for other in [None, write(1, 9)] {
        let mut world = World::new(Upsert::default()).await;
        world.log[0] = vec![write(0, 0), write(1, 0)];
        world.read(0, 0, 2, 2);
        world.log[0][1] = other;
        world.read(1, 0, 2, 2);
        world.replicas[1].close_before(0, 2);
        world.seal(1, 0, AfterUpload::Commit).await;
        assert!(!world.follow(0, 0).await);
        assert!(world.replicas[0].position(0).is_none());
    }
}

#[tokio::test]
async fn the_start_of_a_segment_does_not_keep_the_losses_of_its_end() {
    let _deadline = Deadline::start();
    let write = |key| Some(Write { key, timestamp: 0, version: Some(0) });
    let mut world = World::new(Upsert::default()).await;
    world.log[0] = vec![write(0), write(1), None, None, write(2)];
    world.read(0, 0, 5, 100);
    world.replicas[0].count_as_lost(0, 2..4);
    world.replicas[0].close_before(0, 5);
    world.seal(0, 0, AfterUpload::Commit).await;
    assert!(world.follow(0, 0).await);
    let lost_before = |end| world.replicas[0].draft_start(0, &world.journal[0], 0..end).unwrap().segment.lost;
    assert_eq!([2, 3, 4].map(lost_before), [0, 1, 2]);
}

#[tokio::test]
async fn a_large_segment_has_the_same_bytes_however_it_was_read() {
    let _deadline = Deadline::start();
    let mut world = World::new(Upsert::default()).await;
    world.log[0] = (0..60_000).map(|at| Some(Write { key: at as u8, timestamp: at, version: Some(at * at) })).collect();
    for (replica, max_offsets) in [(0, 60_000), (1, 777)] {
        for _ in 0..=60_000 / max_offsets {
            world.read(replica, 0, max_offsets, 50_000 + 1000 * replica as u64);
        }
    }
    world.seal(0, 0, AfterUpload::Commit).await;
    assert!(world.follow(1, 0).await);
    assert_eq!(world.sources, [(CopySource::Kept, 1)].into());
}
