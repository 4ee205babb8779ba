//! What the nodes share: the clock, the log, the store, the catalog and the journal's manifest.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weirgate_ids::NodeId;
use weirgate_manifest::{Change, Manifest, ManifestVersion, Origin, Segment, StoredFile};
use weirgate_replica::{Now, Settings};

pub type Millis = u64;
/// A row is known by its record's offset, so a file's content is a list of offsets.
pub type Content = Vec<u64>;

/// This is what the catalog says. Each node learns of a change some time later.
#[derive(Clone, Default)]
pub struct Catalog {
    pub settings: Settings,
    pub alive: Vec<NodeId>,
    /// The nodes that the partition is placed on. The first is its lead.
    pub placed: Vec<NodeId>,
}

pub struct World {
    pub now: Millis,
    began_at: Instant,
    pub random: Rng,
    pub has_faults: bool,
    tells_story: bool,
    /// How often each kind of thing has happened.
    pub counts: BTreeMap<&'static str, u64>,

    pub is_upsert: bool,
    pub catalog: Catalog,
    pub manifest: Manifest,
    /// The manifest's generation when the catalog counted each seek. The first is for no seek.
    pub generation_at_seek: Vec<u64>,
    /// The seeks whose callers were told that they had been given up, because the store stalled.
    pub seeks_given_up: BTreeSet<u64>,

    /// The offsets that the log has.
    pub log: Range<u64>,
    /// Whether the log has ever removed a record that the table had not stored.
    pub has_trimmed_too_soon: bool,

    pub store: BTreeSet<String>,
    pub store_is_down_until: Millis,
    /// The content of every file that has ever been made.
    pub contents: BTreeMap<String, Content>,
    /// The files that the store has lost by a fault of its own.
    pub destroyed: BTreeSet<String>,
}

impl World {
    pub fn new(seed: u64, tells_story: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let settings = Settings {
            stops_at_loss: random.u32(..3) == 0,
            seal_after: Duration::from_millis([300, 1500, 5000][random.usize(..3)]),
            max_age: (random.u32(..4) == 0).then_some(Duration::from_secs(20)),
            can_mark_damage: true,
            ..Settings::default()
        };
        Self {
            now: 0,
            began_at: Instant::now(),
            is_upsert: random.u32(..3) == 0,
            random,
            has_faults: true,
            tells_story,
            counts: BTreeMap::new(),
            catalog: Catalog { settings, ..Catalog::default() },
            manifest: Manifest { columns: 1, generation: 1, revision: 1, ..Manifest::default() },
            generation_at_seek: vec![0],
            seeks_given_up: BTreeSet::new(),
            log: 0..0,
            has_trimmed_too_soon: false,
            store: BTreeSet::new(),
            store_is_down_until: 0,
            contents: BTreeMap::new(),
            destroyed: BTreeSet::new(),
        }
    }

    pub fn clock(&self) -> Now {
        Now { instant: self.began_at + Duration::from_millis(self.now), time_of_day: self.now as i64 }
    }

    pub fn millis_at(&self, instant: Instant) -> Millis {
        (instant - self.began_at).as_millis() as Millis
    }

    pub fn note(&mut self, name: &'static str, details: impl Debug) {
        *self.counts.entry(name).or_default() += 1;
        if self.tells_story {
            println!("{:>7} {name} {details:?}", self.now);
        }
    }

    /// This is true about once in `times`, for as long as there are faults.
    pub fn fault(&mut self, times: u32, name: &'static str) -> bool {
        let strikes = self.has_faults && self.random.u32(..times) == 0;
        if strikes {
            self.note(name, ());
        }
        strikes
    }

    /// Gives how long a message or a piece of I/O takes. Some take longer than any replica waits for another.
    pub fn delay(&mut self) -> Millis {
        let longest = match () {
            () if self.fault(300, "something is very late") => 15_000,
            () if self.fault(15, "something is late") => 1000,
            () => 20,
        };
        self.random.u64(1..=longest)
    }

    pub fn does_store_fail(&mut self) -> bool {
        self.now < self.store_is_down_until || self.fault(40, "a call to the store fails")
    }

    /// Makes a segment with these rows. Its other offsets count as lost. Its file is not in the store yet.
    pub fn make_segment(&mut self, origin: &Origin, content: Content, sealed_at: i64) -> Segment {
        let Range { start, end } = origin.offsets;
        let rows = content.len() as u64;
        let name = origin.name("parquet", self.contents.len() as u64);
        self.contents.insert(name.clone(), content);
        let file = (rows > 0).then(|| StoredFile { name, ..StoredFile::default() });
        Segment { start, end, rows, file, lost: end - start - rows, sealed_at, ..Segment::default() }
    }

    pub fn content_of(&self, segment: &Segment) -> &[u64] {
        segment.file.as_ref().map_or(&[], |file| &self.contents[&file.name])
    }

    /// Does what the shard's owner does with a proposal.
    pub fn propose(&mut self, known: ManifestVersion, change: &Change) {
        let old_writer = self.manifest.writer;
        let old_position = self.manifest.position;
        let is_taken = self.manifest.change(known, change).is_some();
        let name = match change {
            _ if !is_taken && change.offered_segment().is_some() => "an offer is refused",
            _ if !is_taken => "a change is refused",
            Change::Cut { writer: None, .. } => "a cut is left to others",
            Change::Cut { .. } if old_writer.is_some() => "a cut is taken over",
            Change::Cut { .. } => "a cut is taken",
            Change::Store(_) => "a segment is stored",
            Change::Replace { .. } => "segments are merged",
            Change::Expire(_) => "segments expire",
            Change::Seek { to, .. } if *to > old_position => "a seek skips",
            Change::Seek { last: Some(_), .. } => "a seek splits a segment",
            Change::Seek { .. } => "a seek goes back",
            Change::WentBack(_) => "a rewind is marked",
            Change::Damaged(_) => "damage is marked",
            Change::Bar | Change::Dismiss(_) => "offers are barred",
        };
        self.note(name, (self.manifest.version(), self.manifest.cut, self.manifest.writer, self.manifest.damaged_from));
    }
}
