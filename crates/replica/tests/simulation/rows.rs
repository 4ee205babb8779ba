//! A model of one partition's rows on one node.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use weirgate_manifest::{Manifest, Segment};
use weirgate_replica::OpenRun;

/// A run is closed when it has so many offsets.
const RUN_OFFSETS: u64 = 40;
/// A merge is worthwhile once there are more segments than this.
const FEW_SEGMENTS: usize = 3;

#[derive(Default)]
pub struct Rows {
    /// The next offset to read, once the rows are loaded.
    pub position: Option<u64>,
    pub manifest: Arc<Manifest>,
    /// For each offset that has been passed and not stored, whether its record was read. Otherwise it was lost.
    unsealed: BTreeMap<u64, bool>,
    closed_ends: BTreeSet<u64>,
    /// Where the open run starts, and when it opened.
    open: Option<(u64, Instant)>,
    /// The files of which this node has a copy.
    pub copies: BTreeSet<String>,
    /// The files that it has looked for in the store, in vain.
    pub damaged: BTreeSet<String>,
}

impl Rows {
    fn loaded_position(&self) -> u64 {
        self.position.expect("the rows are not loaded")
    }

    pub fn take(&mut self, offsets: Range<u64>, now: Instant) {
        assert_eq!(self.position, Some(offsets.start), "records are taken at another offset than the position");
        let (run_start, _) = *self.open.get_or_insert((offsets.start, now));
        self.position = Some(offsets.end);
        self.unsealed.extend(offsets.map(|offset| (offset, true)));
        if self.loaded_position() - run_start >= RUN_OFFSETS {
            self.close_run_before(u64::MAX);
        }
    }

    pub fn lose_until(&mut self, start: u64) {
        assert!(self.loaded_position() < start, "a loss moves the position back");
        self.close_run_before(u64::MAX);
        self.unsealed.extend((self.loaded_position()..start).map(|offset| (offset, false)));
        self.position = Some(start);
        self.closed_ends.insert(start);
    }

    pub fn close_run_before(&mut self, offset: u64) {
        if self.open.take_if(|(start, _)| *start < offset).is_some() {
            self.closed_ends.insert(self.loaded_position());
        }
    }

    pub fn open_run(&self) -> Option<OpenRun> {
        self.open.map(|(start, since)| OpenRun { start, end: self.loaded_position(), log_bytes: 0, since })
    }

    pub fn first_closed_end(&self) -> Option<u64> {
        self.closed_ends.first().copied()
    }

    pub fn has_lost_before(&self, end: u64) -> bool {
        self.unsealed.range(..end).any(|(_, is_read)| !is_read)
    }

    /// Gives the rows at these offsets, all of which must have been passed and not stored.
    pub fn unsealed_rows(&self, offsets: Range<u64>) -> Vec<u64> {
        let passed = self.unsealed.range(offsets.clone());
        assert_eq!(passed.clone().count() as u64, offsets.end - offsets.start, "a segment is made of unread offsets");
        passed.filter(|(_, is_read)| **is_read).map(|(offset, _)| *offset).collect()
    }

    pub fn is_damaged(&self, segment: &Segment) -> bool {
        segment.files().any(|file| self.damaged.contains(&file.name))
    }

    pub fn next_to_merge(&self) -> Option<Range<u64>> {
        let segments = Some(&self.manifest.segments).filter(|segments| segments.len() > FEW_SEGMENTS)?;
        let can_merge = |segment: &Segment| !segment.is_skipped && !self.is_damaged(segment);
        segments.windows(2).rfind(|pair| pair.iter().all(can_merge)).map(|pair| pair[0].start..pair[1].end)
    }

    /// Gives the segments of a manifest that the rows do not have.
    pub fn missing_segments<'a>(&self, manifest: &'a Manifest) -> Vec<&'a Segment> {
        let is_known = |segment: &Segment| self.manifest.segments.iter().any(|own| own.has_content_of(segment));
        manifest.segments.iter().filter(|segment| !is_known(segment)).collect()
    }

    pub fn apply(&mut self, manifest: Arc<Manifest>, copies: Vec<String>) {
        if self.position.is_some() {
            assert_eq!(self.manifest.generation, manifest.generation, "rows are kept across a seek");
            assert!(self.manifest.revision <= manifest.revision, "an older manifest is applied");
        }
        let stored = manifest.position;
        let position = self.position.unwrap_or(0).max(stored);
        self.position = Some(position);
        self.unsealed = self.unsealed.split_off(&stored);
        self.closed_ends.retain(|end| *end > stored);
        self.open = self.open.map(|(start, since)| (start.max(stored), since)).filter(|(start, _)| *start < position);
        self.copies.extend(copies);
        self.copies.retain(|name| manifest.files().any(|file| file.name == *name));
        self.manifest = manifest;
    }
}
