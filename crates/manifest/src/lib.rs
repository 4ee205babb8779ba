//! A [`Manifest`] is what the journal keeps of one table in one partition: its segments and their files. This crate does
//! no I/O. The messages are stored, so their tags must never be reused. They also go between nodes as JSON, so their
//! fields keep their names there.

mod origin;

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use serde::{Deserialize, Serialize};

pub use self::origin::Origin;

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// A seek, or an added column, starts a new one. What was read or written for an older one is void.
    #[prost(uint64, tag = "1")]
    pub generation: u64,
    /// All before this is in stored segments, or was never the table's to read.
    #[prost(uint64, tag = "2")]
    pub position: u64,
    /// The end of the segment that is being written.
    #[prost(uint64, optional, tag = "3")]
    pub cut: Option<u64>,
    /// A seek to before this would uncover a row that a merge has dropped.
    #[prost(uint64, tag = "4")]
    pub covered_until: u64,
    /// In order, each starting where the last ends.
    #[prost(message, repeated, tag = "5")]
    pub segments: Vec<Segment>,
    /// These count all changes, and those that may have touched segments which were stored already.
    #[prost(uint64, tag = "6")]
    pub revision: u64,
    #[prost(uint64, tag = "7")]
    pub rewrites: u64,
    /// The node that is to write the segment that is cut. None if whoever cut it would rather leave that to another.
    #[prost(fixed64, optional, tag = "8")]
    pub writer: Option<u64>,
    /// How many columns the records from `position` on are read into.
    #[prost(uint32, tag = "9")]
    pub columns: u32,
    /// The id of the last seek, so that one which is asked for again is known.
    #[prost(fixed64, tag = "10")]
    pub seek: u64,
    /// Where the log ended when it was found to have gone back behind the table, which then needs a seek.
    #[prost(uint64, optional, tag = "11")]
    pub went_back_to: Option<u64>,
    /// The rejects before this offset have been dismissed. This and the next need feature level 2.
    #[prost(uint64, tag = "12")]
    pub dismissed_until: u64,
    /// The start of the first segment whose files are known to be damaged. The log keeps its records for it.
    #[prost(uint64, optional, tag = "13")]
    pub damaged_from: Option<u64>,
}

/// The manifest as the replica that asks for a change knew it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ManifestVersion {
    pub generation: u64,
    pub position: u64,
    pub revision: u64,
    pub rewrites: u64,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
    #[prost(uint64, tag = "3")]
    pub rows: u64,
    /// What its rows and rejects take in memory.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// None if it has no rows.
    #[prost(message, optional, tag = "5")]
    pub file: Option<StoredFile>,
    #[prost(uint64, tag = "6")]
    pub rejects: u64,
    #[prost(message, optional, tag = "7")]
    pub reject_file: Option<StoredFile>,
    #[prost(btree_map = "string, uint64", tag = "8")]
    pub unknown_fields: BTreeMap<String, u64>,
    /// Offsets that retention removed before they were read.
    #[prost(uint64, tag = "9")]
    pub lost: u64,
    /// The greatest timestamp of its records.
    #[prost(int64, optional, tag = "10")]
    pub newest: Option<i64>,
    /// By the server's clock. Of segments that were merged, the latest.
    #[prost(int64, tag = "11")]
    pub sealed_at: i64,
    #[prost(bool, tag = "12")]
    pub is_skipped: bool,
    /// How many of its rejects are before the manifest's `dismissed_until`.
    #[prost(uint64, tag = "13")]
    pub dismissed: u64,
    /// A time of day, in milliseconds, at which the partition had no record at or after `end`; or 0 if none is known.
    #[prost(int64, tag = "14")]
    pub complete_as_of: i64,
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredFile {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// XXH3 of the whole file.
    #[prost(fixed64, tag = "3")]
    pub hash: u64,
}

/// A manifest with only the segments that start in `from..until`, which replace those that did.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct ManifestDelta {
    #[prost(message, required, tag = "1")]
    #[serde(rename = "ledger")]
    manifest: Manifest,
    #[prost(uint64, tag = "2")]
    from: u64,
    #[prost(uint64, tag = "3")]
    until: u64,
}

/// Each may be asked for twice, if its first answer is lost. The second time it is refused, or does no harm.
#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    /// Fixes the end of the next segment, or takes that segment over from a writer that has failed.
    Cut { end: u64, writer: Option<u64> },
    /// Stores that segment. The first that is offered is taken, whoever wrote it.
    Store(Segment),
    /// Stores a segment in place of those that it has merged.
    Replace { segment: Segment, covered_until: u64 },
    /// Drops the segments that end at or before this.
    Expire(u64),
    /// `last` is the range that is skipped, or what is left of the segment that `to` is in.
    Seek { id: u64, to: u64, last: Option<Segment> },
    /// The log has gone back, to this end.
    WentBack(u64),
    /// Makes every merge and seek that is under way void, so that its files can be deleted.
    Bar,
    /// Dismisses the rejects of the segments that end at or before this. This and the next need feature level 2.
    Dismiss(u64),
    /// Says where the first damaged segment starts, or that there is none.
    Damaged(Option<u64>),
}

impl Change {
    /// Gives the segment that the change would add to the manifest.
    pub fn offered_segment(&self) -> Option<&Segment> {
        match self {
            Self::Store(segment) | Self::Replace { segment, .. } => Some(segment),
            Self::Seek { last, .. } => last.as_ref(),
            _ => None,
        }
    }
}

impl Segment {
    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.file.iter().chain(&self.reject_file)
    }

    /// Whether both have the same offsets in the same files.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.start, self.end, self.is_skipped) == (other.start, other.end, other.is_skipped)
            && self.files().eq(other.files())
    }
}

impl Manifest {
    pub const ALL: Range<u64> = 0..u64::MAX;

    pub fn version(&self) -> ManifestVersion {
        ManifestVersion {
            generation: self.generation,
            position: self.position,
            revision: self.revision,
            rewrites: self.rewrites,
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.segments.iter().flat_map(Segment::files)
    }

    /// Gives the first offset that the log must keep for this table.
    pub fn needed_from(&self) -> u64 {
        self.damaged_from.unwrap_or(self.position)
    }

    /// For a replica with so many columns. False if that changes nothing.
    pub fn widen(&mut self, columns: u32) -> bool {
        let is_wider = columns > self.columns;
        if is_wider {
            (self.columns, self.revision) = (columns, self.revision + 1);
            self.start_generation();
        }
        is_wider
    }

    fn start_generation(&mut self) {
        (self.generation, self.cut, self.writer) = (self.generation + 1, None, None);
    }

    /// The places of the segments that start in `offsets`.
    pub fn within(&self, offsets: &Range<u64>) -> Range<usize> {
        let before = |offset| self.segments.partition_point(|segment| segment.start < offset);
        before(offsets.start)..before(offsets.end.max(offsets.start))
    }

    /// Gives the offsets whose segments have changed, or `None` if the change is refused.
    pub fn change(&mut self, known: ManifestVersion, change: &Change) -> Option<Range<u64>> {
        let changed = match change {
            _ if known.generation != self.generation => return None,
            Change::Cut { end, writer } if known == self.version() && *end > self.position => {
                (self.cut, self.writer) = (Some(*end), *writer);
                0..0
            }
            Change::Store(segment) if (segment.start, Some(segment.end)) == (self.position, self.cut) => {
                (self.position, self.cut, self.writer) = (segment.end, None, None);
                self.segments.push(segment.clone());
                segment.start..segment.end
            }
            Change::Replace { segment, covered_until } if known.rewrites == self.rewrites => {
                let (offsets, places) = (segment.start..segment.end, self.within(&(segment.start..segment.end)));
                let old = &self.segments[places.clone()];
                if (old.first()?.start..old.last()?.end) != offsets {
                    return None;
                }
                self.segments.splice(places, [segment.clone()]);
                self.covered_until = self.covered_until.max(*covered_until);
                offsets
            }
            Change::Expire(until) => {
                self.segments.retain(|segment| segment.end > *until);
                0..*until
            }
            Change::Seek { id, to, last } if (known.position, known.rewrites) == (self.position, self.rewrites) => {
                self.segments.retain(|segment| segment.end <= *to);
                self.segments.extend(last.clone());
                (self.seek, self.position, self.covered_until) = (*id, *to, self.covered_until.min(*to));
                self.went_back_to = None;
                self.dismissed_until = self.dismissed_until.min(*to);
                self.damaged_from = self.damaged_from.filter(|start| start < to);
                self.start_generation();
                last.as_ref().map_or(*to, |last| last.start)..u64::MAX
            }
            Change::WentBack(end) if self.went_back_to.is_none() => {
                self.went_back_to = Some(*end);
                0..0
            }
            Change::Bar => 0..0,
            Change::Dismiss(until) => {
                let from = self
                    .segments
                    .iter()
                    .find(|segment| segment.dismissed < segment.rejects)
                    .map_or(*until, |first| first.start);
                for segment in self.segments.iter_mut().filter(|segment| segment.end <= *until) {
                    segment.dismissed = segment.rejects;
                    self.dismissed_until = self.dismissed_until.max(segment.end);
                }
                from..*until
            }
            Change::Damaged(start) if known.rewrites == self.rewrites => {
                self.damaged_from = *start;
                0..0
            }
            _ => return None,
        };
        self.revision += 1;
        self.rewrites += u64::from(!matches!(change, Change::Cut { .. } | Change::Store(_)));
        Some(changed)
    }

    /// What a replica lacks that knew the manifest as `known`.
    pub fn since(&self, known: ManifestVersion) -> ManifestDelta {
        let has_only_grown = (known.generation, known.rewrites) == (self.generation, self.rewrites);
        self.delta(if has_only_grown { known.position..u64::MAX } else { Self::ALL })
    }

    pub fn delta(&self, offsets: Range<u64>) -> ManifestDelta {
        let manifest = Self { segments: self.segments[self.within(&offsets)].to_vec(), ..*self };
        ManifestDelta { manifest, from: offsets.start, until: offsets.end }
    }

    pub fn apply(&mut self, ManifestDelta { manifest, from, until }: ManifestDelta) {
        let (places, mut segments) = (self.within(&(from..until)), std::mem::take(&mut self.segments));
        segments.splice(places, manifest.segments);
        *self = Self { segments, ..manifest };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_counts_only_if_what_it_rests_on_still_holds_and_replay_agrees() {
        let part = |start, end| Segment { start, end, ..Segment::default() };
        let (cut, store) = (|end| Change::Cut { end, writer: None }, |start, end| Change::Store(part(start, end)));
        let merge = |start, end| Change::Replace { segment: part(start, end), covered_until: 0 };
        let (mut manifest, mut replayed, mut history) =
            (Manifest::default(), Manifest::default(), vec![Manifest::default()]);
        // The first number is how many changes its replica has missed.
        for (missed, change, expected) in [
            (0, store(0, 5), None),
            (0, cut(5), Some("")),
            (1, cut(6), None),
            (0, store(0, 6), None),
            (1, store(0, 5), Some("0..5")),
            (1, store(0, 5), None),
            (0, cut(12), Some("0..5")),
            (0, cut(9), Some("0..5")),
            (1, store(5, 12), None),
            (0, store(5, 9), Some("0..5 5..9")),
            (0, merge(0, 7), None),
            (0, cut(12), Some("0..5 5..9")),
            (1, merge(0, 9), Some("0..9")),
            (1, merge(0, 9), None),
            (0, Change::Bar, Some("0..9")),
            (1, merge(0, 9), None),
            (1, Change::Seek { id: 1, to: 20, last: Some(part(9, 20)) }, None),
            (0, Change::Seek { id: 1, to: 20, last: Some(part(9, 20)) }, Some("0..9 9..20")),
            (1, store(9, 12), None),
            (0, Change::Seek { id: 1, to: 3, last: Some(part(0, 3)) }, Some("0..3")),
            (1, Change::Expire(3), None),
            (0, Change::Expire(3), Some("")),
        ] {
            let mut known = history[history.len() - 1 - missed].clone();
            let changed = manifest.change(known.version(), &change);
            let segments = manifest.segments.iter().map(|segment| format!("{:?}", segment.start..segment.end));
            assert_eq!(changed.as_ref().map(|_| segments.collect::<Vec<_>>().join(" ")).as_deref(), expected);
            history.extend(changed.as_ref().map(|_| manifest.clone()));
            changed.into_iter().for_each(|offsets| replayed.apply(manifest.delta(offsets)));
            known.apply(manifest.since(known.version()));
            assert_eq!([&replayed, &known], [&manifest; 2]);
        }
    }

    #[test]
    fn stored_bytes_are_pinned() {
        let file = Some(StoredFile { name: "f".into(), bytes: 5, hash: 6 });
        let segment = Segment {
            start: 1,
            end: 2,
            rows: 3,
            size: 4,
            file,
            rejects: 7,
            reject_file: Some(StoredFile::default()),
            unknown_fields: [("u".into(), 8)].into(),
            lost: 9,
            newest: Some(10),
            sealed_at: 11,
            is_skipped: true,
            dismissed: 0,
            complete_as_of: 0,
        };
        let (cut, segments, writer) = (Some(3), vec![segment], Some(7));
        let manifest = Manifest {
            went_back_to: None,
            dismissed_until: 0,
            damaged_from: None,
            generation: 1,
            position: 2,
            cut,
            covered_until: 4,
            segments,
            revision: 5,
            rewrites: 6,
            writer,
            columns: 8,
            seek: 9,
        };
        #[rustfmt::skip]
        let pinned = [
            10, 77,  8, 1,  16, 2,  24, 3,  32, 4,  42, 43,  8, 1,  16, 2,  24, 3,  32, 4,
            42, 14,  10, 1, b'f',  16, 5,  25, 6, 0, 0, 0, 0, 0, 0, 0,  48, 7,  58, 0,  66, 5, 10, 1, b'u', 16, 8,
            72, 9,  80, 10,  88, 11,  96, 1,  48, 5,  56, 6,  65, 7, 0, 0, 0, 0, 0, 0, 0,  72, 8,
            81, 9, 0, 0, 0, 0, 0, 0, 0,  16, 1,  24, 2,
        ];
        assert_eq!(manifest.delta(1..2).encode_to_vec(), pinned);

        let segments = vec![Segment { dismissed: 1, complete_as_of: 4, ..Segment::default() }];
        let of_level_2 = Manifest { segments, dismissed_until: 2, damaged_from: Some(3), ..Manifest::default() };
        assert_eq!(of_level_2.encode_to_vec(), [42, 4, 104, 1, 112, 4, 96, 2, 104, 3]);
    }
}
