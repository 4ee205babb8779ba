//! Compares an upsert table with a plain model, under random writes, deletes, seals, merges, seeks and crashes.

use std::collections::BTreeMap;

use datafusion::arrow::array::{AsArray, BooleanArray};
use weirgate_log::ChunkBuilder;

use super::*;
use crate::{Change, Segment, Store, Upsert, parse_columns};

const KEYS: u8 = 6;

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
    journal: Vec<Ledger>,
    rows: Rows,
}

fn row(partition: usize, offset: usize, key: u8, version: i64) -> String {
    format!(r#"{{"k":{key},"v":{version},"at":"{partition}:{offset}"}}"#)
}

impl World {
    fn restart(&mut self) {
        self.rows = Rows::new(self.rows.schema.clone(), self.rows.folder.clone());
        self.journal.iter_mut().for_each(Ledger::open);
        self.rows.folder.sweep(&self.journal);
        self.journal.iter().for_each(|ledger| self.rows.add_partition(ledger.clone()).unwrap());
    }

    fn read(&self, partition: usize, most: usize, records: u64) {
        let (from, mut chunks) = (self.rows.position(partition as u32) as usize, Vec::new());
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
        self.rows
            .take(
                partition as u32,
                &Fetch { chunks, next: next as u64 },
                Limits { records, bytes: 1 << 20 },
                1 + most % 3,
            )
            .unwrap();
    }

    fn commit(&mut self, partition: usize, change: Change, written: Option<Written>) {
        let ledger = &mut self.journal[partition];
        ledger.change(ledger.generation, &change).unwrap();
        if !matches!(change, Change::Seek { .. }) {
            self.rows.apply(partition as u32, &change, written).unwrap();
        }
    }

    fn seal(&mut self, partition: usize, crashes: bool) {
        while let Some(offsets) = self.rows.next_to_store(partition as u32) {
            self.commit(partition, Change::Cut(offsets), None);
            let written = self.rows.write_next(partition as u32, 0).unwrap();
            if crashes {
                return self.restart();
            }
            self.commit(partition, written.change(), Some(written));
        }
    }

    fn expected(&self) -> Vec<String> {
        let (has_versions, positions) = (self.rows.schema.version.is_some(), self.rows.positions());
        let shown = |key| {
            let mut winners = BTreeMap::<usize, (i64, Write, usize)>::new();
            for (partition, log) in self.log.iter().enumerate() {
                for (offset, write) in log.iter().enumerate().take(positions[partition] as usize) {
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

    fn check(&self, seed: u64) {
        let (mut expected, keys) = (self.expected(), Vec::from_iter((0..KEYS).map(|key| key.to_string())));
        assert_eq!(self.rows.lookup(&keys).unwrap().0, expected, "seed {seed}");
        let mut scanned = Vec::new();
        for (batch, shown, _) in self.rows.snapshot().batches {
            let is_shown = |(row, _): &(usize, _)| shown.as_ref().is_some_and(|shown: &BooleanArray| shown.value(*row));
            scanned.extend(
                batch
                    .column(2)
                    .as_string_view()
                    .iter()
                    .enumerate()
                    .filter(is_shown)
                    .map(|(_, at)| at.unwrap().to_owned()),
            );
        }
        expected.retain(|row| !row.is_empty());
        assert!(
            scanned.len() == expected.len()
                && scanned.iter().all(|at| expected.iter().any(|row| row.contains(&format!("{at:?}")))),
            "seed {seed}"
        );
        assert_eq!(self.rows.summary().rows, expected.len() as u64, "seed {seed}");
    }
}

#[test]
fn an_upsert_table_agrees_with_its_model() {
    let mut dropped_by_merges = 0;
    for seed in 0..std::env::var("WEIRGATE_SEEDS").map_or(40, |seeds| seeds.parse().unwrap()) {
        let (mut random, folder) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let upsert = Upsert {
            primary_key: Vec::from_iter(random.bool().then(|| "k".into())),
            version_column: random.bool().then(|| "v".into()),
        };
        let schema = Schema::new(parse_columns("k INT, v BIGINT, at TEXT").unwrap(), Some(upsert)).unwrap();
        let rows = Rows::new(schema.into(), Store::new(folder.path(), String::new()).folder("t", 1));
        let mut world = World { log: vec![Vec::new()], journal: vec![Ledger::default()], rows };
        world.restart();
        for step in 0..150 {
            let partition = random.usize(..world.log.len());
            let (index, ledger) = (partition as u32, world.journal[partition].clone());
            match random.u8(..40) {
                0..12 => world.log[partition].extend((0..random.u8(1..6)).map(|_| {
                    let (timestamp, version) =
                        (step / 10 + random.i64(0..3), (random.u8(..4) > 0).then(|| step / 10 + random.i64(0..3)));
                    (random.u8(..10) > 0).then(|| Write { key: random.u8(..KEYS), timestamp, version })
                })),
                12..24 => world.read(partition, random.usize(1..20), random.u64(1..12)),
                24..27 => world.rows.close(index),
                27..32 => world.seal(partition, random.u8(..8) == 0),
                32..36 if !ledger.segments.is_empty() => {
                    let first = random.usize(..ledger.segments.len());
                    let some = &ledger.segments[first..=random.usize(first..ledger.segments.len())];
                    if some.iter().all(|segment| !segment.is_skipped) {
                        let written = world.rows.write_merged(index, some[0].start..some[some.len() - 1].end).unwrap();
                        dropped_by_merges +=
                            some.iter().map(|segment| segment.rows).sum::<u64>() - written.segment.rows;
                        world.commit(partition, written.change(), Some(written));
                    }
                }
                36 => world.restart(),
                37 if world.log.len() < 3 => {
                    _ = (world.log.push(Vec::new()), world.journal.push(Ledger::default()));
                    world.rows.add_partition(Ledger::default()).unwrap();
                }
                38 => {
                    let to = if random.u8(..4) == 0 {
                        0
                    } else {
                        random.u64(ledger.covered_until..=world.log[partition].len() as u64)
                    };
                    let skipped = (to > ledger.position).then(|| Segment {
                        start: ledger.position,
                        end: to,
                        is_skipped: true,
                        ..Segment::default()
                    });
                    skipped
                        .iter()
                        .for_each(|skipped| world.log[partition][skipped.start as usize..to as usize].fill(None));
                    world.commit(
                        partition,
                        Change::Seek { to, last: skipped.or(world.rows.write_until(index, to).unwrap()) },
                        None,
                    );
                    world.restart();
                }
                _ => {}
            }
            world.check(seed);
        }
        world.restart();
        let files = std::fs::read_dir(folder.path())
            .unwrap()
            .flatten()
            .flat_map(|table| std::fs::read_dir(table.path()).unwrap());
        assert_eq!(
            files.count(),
            world.journal.iter().flat_map(|ledger| &ledger.segments).flat_map(Segment::files).count(),
            "seed {seed}"
        );
    }
    assert!(dropped_by_merges > 100);
}
