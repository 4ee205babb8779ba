//! Compares the replicas of an upsert table with a plain model, under random writes, deletes, cuts, merges, seeks and crashes.

use std::collections::BTreeMap;

use arrow::array::{AsArray, BooleanArray};
use weirgate_deadline::Deadline;
use weirgate_ids::TableId;
use weirgate_manifest::{Change, Segment};
use weirgate_record::ChunkBuilder;

use super::*;
use crate::{Location, Store, Upsert, parse_columns};

const KEYS: u8 = 6;
const REPLICAS: usize = 3;

#[derive(Clone, Copy)]
struct Write {
    key: u8,
    timestamp: i64,
    /// `None` deletes.
    version: Option<i64>,
}

struct World {
    /// By partition and offset. `None` is a gap, or was skipped.
    log: Vec<Vec<Option<Write>>>,
    journal: Vec<Manifest>,
    replicas: Vec<Rows>,
    sources: BTreeMap<CopySource, u32>,
    _folder: tempfile::TempDir,
}

fn row(partition: usize, offset: usize, key: u8, version: i64) -> String {
    format!(r#"{{"k":{key},"v":{version},"at":"{partition}:{offset}"}}"#)
}

impl World {
    async fn new(upsert: Upsert) -> Self {
        let schema = Arc::new(
            Schema::new(parse_columns("k INT, v BIGINT, at TEXT").unwrap(), Some(upsert), Default::default()).unwrap(),
        );
        // Syncing a disk would take most of the time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (location, mut replicas) = (Location::folder(folder.path().join("store")).unwrap(), Vec::new());
        for _ in 0..REPLICAS {
            let store = Store::new(&location, String::new(), folder.path().join("copies"), true).unwrap();
            store.claim().await.unwrap();
            replicas.push(Rows::new(schema.clone(), store.folder("t", TableId(1)).await.unwrap(), Arc::default()));
        }
        let mut world =
            Self { log: Vec::new(), journal: Vec::new(), replicas, sources: BTreeMap::new(), _folder: folder };
        world.add_partition().await;
        world
    }

    async fn add_partition(&mut self) {
        _ = (self.log.push(Vec::new()), self.journal.push(Manifest::default()));
        for replica in 0..REPLICAS {
            self.replicas[replica].grow(self.log.len());
            assert!(self.follow(replica, self.log.len() - 1).await);
        }
    }

    async fn restart(&mut self, replica: usize) {
        let old = &self.replicas[replica];
        self.replicas[replica] = Rows::new(old.schema.clone(), old.folder.clone(), Arc::default());
        self.replicas[replica].grow(self.log.len());
        for partition in 0..self.log.len() {
            assert!(self.follow(replica, partition).await);
        }
    }

    fn read(&self, replica: usize, partition: usize, most: usize, records: u64) {
        let (from, mut chunks) = (self.replicas[replica].position(partition as u32).unwrap() as usize, Vec::new());
        let next = self.log[partition].len().min(from + most);
        for (offset, write) in (from..next).filter_map(|offset| Some((offset, self.log[partition][offset]?))) {
            let (mut chunk, value) =
                (ChunkBuilder::default(), write.version.map(|version| row(partition, offset, write.key, version)));
            chunk.push(
                write.timestamp,
                Some(write.key.to_string().as_bytes()),
                value.as_ref().map(String::as_bytes),
                [],
            );
            chunks.push(chunk.finish().unwrap().placed_at(offset as u64));
        }
        let (fetch, limits) = (Fetch { chunks, next: next as u64 }, Limits { records, bytes: 1 << 20 });
        self.replicas[replica].take(partition as u32, &fetch, limits, 1 + most % 3, None).unwrap();
    }

    async fn follow(&mut self, replica: usize, partition: usize) -> bool {
        let (rows, index, manifest) = (&self.replicas[replica], partition as u32, &self.journal[partition]);
        let (read, mut arrivals) = (rows.manifest(index).position..rows.position(index).unwrap_or(0), Vec::new());
        for segment in rows.lacking(index, manifest) {
            let has_read = read.start <= segment.start && segment.end <= read.end;
            let draft = has_read.then(|| rows.draft(index, segment.start..segment.end, 0).unwrap());
            let kept = draft.and_then(|draft| rows.arrive_as_drafted(&segment, draft, CopySource::Kept).unwrap());
            *self.sources.entry(if kept.is_some() { CopySource::Kept } else { CopySource::Downloaded }).or_default() +=
                1;
            arrivals.push(if let Some(kept) = kept { kept } else { rows.arrive_from_store(segment).await.unwrap() });
        }
        rows.follow(index, manifest.clone().into(), arrivals).unwrap()
    }

    fn commit(&mut self, partition: usize, change: Change) {
        let manifest = &mut self.journal[partition];
        manifest.change(manifest.version(), &change).unwrap();
    }

    /// It stores what another has cut, if it has read that far.
    async fn seal(&mut self, replica: usize, partition: usize, crashes: bool) {
        assert!(self.follow(replica, partition).await);
        let (rows, index, manifest) = (&self.replicas[replica], partition as u32, &self.journal[partition]);
        let Some(end) = manifest.cut.filter(|cut| Some(*cut) <= rows.position(index)).or(rows.proposed_end(index))
        else {
            return;
        };
        let draft = rows.draft(index, manifest.position..end, 0).unwrap();
        rows.upload(&draft).await.unwrap();
        self.commit(partition, Change::Cut { end, writer: None });
        if crashes { self.restart(replica).await } else { self.commit(partition, Change::Store(draft.segment)) }
    }

    fn expected(&self, positions: &[(u32, u64)]) -> Vec<String> {
        let has_versions = self.replicas[0].schema.version.is_some();
        let shown = |key| {
            let mut winners = BTreeMap::<usize, (i64, Write, usize)>::new();
            for (partition, log) in self.log.iter().enumerate() {
                for (offset, write) in log.iter().enumerate().take(positions[partition].1 as usize) {
                    let Some(write) = write.filter(|write| write.key == key) else { continue };
                    let best = winners.get(&partition).map_or(i64::MIN, |(version, ..)| *version);
                    let version = if has_versions { write.version.unwrap_or(best) } else { 0 };
                    winners.extend((version >= best).then_some((partition, (version, write, offset))));
                }
            }
            let hides = |time| winners.values().any(|(_, write, _)| write.version.is_none() && write.timestamp >= time);
            let standing = winners.iter().filter(|(_, (_, write, _))| !hides(write.timestamp));
            let best = standing.max_by_key(|(partition, (version, write, _))| (*version, write.timestamp, **partition));
            best.map_or(String::new(), |(partition, (_, write, offset))| {
                row(*partition, *offset, key, write.version.unwrap())
            })
        };
        (0..KEYS).map(shown).collect()
    }

    fn check(&self, rows: &Rows, seed: u64) {
        let (all, keys) =
            (Vec::from_iter(0..self.log.len() as u32), Vec::from_iter((0..KEYS).map(|key| key.to_string())));
        let (found, extent) = rows.lookup("t", &all, &keys).unwrap().unwrap();
        let (mut expected, mut scanned) = (self.expected(&extent.positions), Vec::new());
        assert_eq!(found, expected, "seed {seed}");
        for (batch, shown, _) in rows.snapshot(&all).unwrap().batches {
            let is_shown = |(row, _): &(usize, _)| shown.as_ref().is_some_and(|shown: &BooleanArray| shown.value(*row));
            let places = batch.column(2).as_string_view().iter().enumerate().filter(is_shown);
            scanned.extend(places.map(|(_, at)| at.unwrap().to_owned()));
        }
        expected.retain(|row| !row.is_empty());
        assert!(
            scanned.len() == expected.len()
                && scanned.iter().all(|at| expected.iter().any(|row| row.contains(&format!("{at:?}")))),
            "seed {seed}"
        );
        assert_eq!(rows.summary(&all).rows, expected.len() as u64, "seed {seed}");
    }
}

#[tokio::test]
async fn each_replica_of_an_upsert_table_agrees_with_its_model() {
    let _deadline = Deadline::start();
    let (mut dropped_by_merges, mut sources) = (0, BTreeMap::new());
    for seed in 0..std::env::var("WEIRGATE_SEEDS").map_or(30, |seeds| seeds.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let upsert = Upsert {
            primary_key: Vec::from_iter(random.bool().then(|| "k".into())),
            version_column: random.bool().then(|| "v".into()),
        };
        let mut world = World { sources, ..World::new(upsert).await };
        for step in 0..300 {
            let (replica, partition) = (random.usize(..REPLICAS), random.usize(..world.log.len()));
            let (index, manifest) = (partition as u32, world.journal[partition].clone());
            match random.u8(..80) {
                0..14 => world.log[partition].extend((0..random.u8(1..6)).map(|_| {
                    let (timestamp, version) =
                        (step / 20 + random.i64(0..3), (random.u8(..4) > 0).then(|| step / 20 + random.i64(0..3)));
                    (random.u8(..10) > 0).then(|| Write { key: random.u8(..KEYS), timestamp, version })
                })),
                14..48 => world.read(replica, partition, random.usize(1..20), random.u64(1..12)),
                48..52 => world.replicas[replica].close_before(index, u64::MAX),
                52..64 => world.seal(replica, partition, random.u8(..8) == 0).await,
                64..70 => assert!(world.follow(replica, partition).await, "seed {seed}"),
                70..76 if !manifest.segments.is_empty() => {
                    let first = random.usize(..manifest.segments.len());
                    let some = &manifest.segments[first..=random.usize(first..manifest.segments.len())];
                    if some.iter().all(|segment| !segment.is_skipped) && world.follow(replica, partition).await {
                        let rows = &world.replicas[replica];
                        let draft = rows.draft_merged(index, some[0].start..some[some.len() - 1].end).unwrap();
                        rows.upload(&draft).await.unwrap();
                        dropped_by_merges += some.iter().map(|segment| segment.rows).sum::<u64>() - draft.segment.rows;
                        world.commit(
                            partition,
                            Change::Replace { segment: draft.segment, covered_until: draft.covered_until },
                        );
                    }
                }
                76 => world.restart(replica).await,
                77 if world.log.len() < 3 => world.add_partition().await,
                78 => {
                    let any = random.u64(manifest.covered_until..=world.log[partition].len() as u64);
                    let (to, rows, mut last) =
                        (if random.u8(..4) == 0 { 0 } else { any }, &world.replicas[replica], None);
                    if to > manifest.position {
                        world.log[partition][manifest.position as usize..to as usize].fill(None);
                        last =
                            Some(Segment { start: manifest.position, end: to, is_skipped: true, ..Segment::default() });
                    } else if let Some(cut) =
                        manifest.segments.iter().find(|segment| segment.start < to && to < segment.end)
                    {
                        rows.check_files(&manifest, &(cut.start..to)).await.unwrap();
                        let draft = rows.draft_start(index, &manifest, cut.start..to).unwrap();
                        last = rows.upload(&draft).await.map(|()| Some(draft.segment)).unwrap();
                    }
                    world.commit(partition, Change::Seek { id: 0, to, last });
                    for replica in 0..REPLICAS {
                        world.restart(replica).await;
                    }
                }
                _ => {}
            }
            world.check(&world.replicas[replica], seed);
        }
        sources = world.sources;
    }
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
        world.seal(1, 0, false).await;
        assert!(!world.follow(0, 0).await && world.replicas[0].position(0).is_none());
    }
}

#[tokio::test]
async fn a_large_segment_has_the_same_bytes_however_it_was_read() {
    let _deadline = Deadline::start();
    let mut world = World::new(Upsert::default()).await;
    world.log[0] = (0..60_000).map(|at| Some(Write { key: at as u8, timestamp: at, version: Some(at * at) })).collect();
    for (replica, most) in [(0, 60_000), (1, 777)] {
        (0..60_000 / most + 1).for_each(|_| world.read(replica, 0, most, 50_000 + 1000 * replica as u64));
    }
    world.seal(0, 0, false).await;
    assert!(world.follow(1, 0).await);
    assert_eq!(world.sources, [(CopySource::Kept, 1)].into());
}
